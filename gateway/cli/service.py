"""`gatewayd service`: the systemd user unit."""

import os
import shutil
import sys

import platformdirs
from cyclopts import App

from gateway.cli.output import say
from gateway.system.paths import Paths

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
    kept = {
        name: value
        for name, value in os.environ.items()
        if name in ("PATH", "SHELL", "LANG") or (name.endswith("_HOME") and name.startswith("XDG_"))
    }
    if home := Paths().home:  # It may have been given as a relative path.
        kept["GATEWAYD_HOME"] = str(home)
    environment = "".join(f"\nEnvironment={_quoted(f'{k}={v}')}" for k, v in kept.items())
    text = UNIT.format(command=f"{_quoted(sys.executable)} -P -m gateway", environment=environment)
    unit.parent.mkdir(parents=True, exist_ok=True)
    if unit.exists() and unit.read_bytes() != os.fsencode(text):
        say(f"kept the earlier unit as {shutil.copy(unit, f'{unit}.bak')}")
    unit.write_bytes(os.fsencode(text))
    say(f"wrote {unit}\nNext: gatewayd stop; systemctl --user enable --now gatewayd")
