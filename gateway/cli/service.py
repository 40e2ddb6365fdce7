"""`gatewayd service`: the systemd user unit."""

import os
import sys

import platformdirs
from cyclopts import App

from gateway.cli.output import say

app = App(name="service", help="Install the systemd user unit.")
UNIT = """\
[Unit]
Description=gatewayd: files, terminals, memory and checks for coding agents

[Service]
ExecStart={command}
ExecReload=kill -HUP $MAINPID
Environment=GATEWAYD_SERVICE=1{environment}
# Only the daemon is signalled, so the tmux server and its panes outlive a restart.
KillMode=process
Restart=on-failure

[Install]
WantedBy=default.target
"""


def _quoted(word: str) -> str:
    """For systemd, which expands `%` even inside quotes."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "%": "%%", "\n": "\\n"})
    return f'"{word.translate(escapes)}"'


@app.command
def install() -> None:
    """Write the unit, with this installation and this PATH. It is not enabled or started."""
    unit = platformdirs.user_config_path("systemd") / "user" / "gatewayd.service"
    kept = [
        name
        for name in os.environ
        if name in ("PATH", "GATEWAYD_HOME", "SHELL", "LANG")
        or (name.endswith("_HOME") and name.startswith("XDG_"))
    ]
    environment = "".join(f"\nEnvironment={_quoted(f'{name}={os.environ[name]}')}" for name in kept)
    unit.parent.mkdir(parents=True, exist_ok=True)
    unit.write_text(
        UNIT.format(command=f"{_quoted(sys.executable)} -P -m gateway", environment=environment)
    )
    say(f"wrote {unit}\nNext: systemctl --user enable --now gatewayd")
