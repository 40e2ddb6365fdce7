"""The other programs that gatewayd runs."""

import shutil

from gateway.system.errors import HostError

_PACKAGES = {"rg": "ripgrep", "bwrap": "bubblewrap"}
_INSTALLERS = {
    "apt-get": "apt-get install",
    "dnf": "dnf install",
    "pacman": "pacman -S",
    "zypper": "zypper install",
    "apk": "apk add",
}


def require_program(name: str) -> str:
    """The path of `name`, or an error that gives the command to install it."""
    if found := shutil.which(name):
        return found
    package = _PACKAGES.get(name, name)
    installer = next((v for k, v in _INSTALLERS.items() if shutil.which(k)), "apt-get install")
    raise HostError(
        "program_missing", f"{package} is not installed; run: sudo {installer} {package}"
    )
