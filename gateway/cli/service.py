"""`gatewayd service`: the systemd user unit."""

import os
import re
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import platformdirs

from gateway.cli.output import say
from gateway.system.paths import Paths

UNIT = """\
[Unit]
Description=gatewayd: files, terminals, memory and checks for coding agents

[Service]
Type=notify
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
    """Quote a word for systemd, which expands `%` even inside quotes."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "%": "%%", "\n": "\\n"})
    return f'"{word.translate(escapes)}"'


def unit_file() -> Path:
    return platformdirs.user_config_path("systemd") / "user" / "gatewayd.service"


def unit_settings(key: str) -> list[str]:
    """The words of each line of the installed unit that sets `key`."""
    words = []
    for line in unit_file().read_text(errors="replace").splitlines():
        name, _, value = line.partition("=")
        if name.strip() == key:
            with suppress(ValueError):  # systemd passes over such a line too.
                words += [_expanded(word) for word in shlex.split(value)]
    return words


def _expanded(word: str) -> str:
    return re.sub("%[%h]", lambda code: "%" if code[0] == "%%" else str(Path.home()), word)


def is_installed_for(paths: Paths) -> bool:
    """Whether there is a unit, and its daemon would be the one that these paths lead to."""
    if not unit_file().is_file():
        return False
    given = dict(setting.partition("=")[::2] for setting in unit_settings("Environment"))
    return Paths(given).home == paths.home


def install() -> None:
    """Write the systemd user unit for this installation and PATH. It is not enabled or started."""
    unit = unit_file()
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
    say(f"wrote {unit}")
    say("Next: gatewayd stop; systemctl --user enable --now gatewayd")
    say("To keep it and its panes running after you log out: loginctl enable-linger")
