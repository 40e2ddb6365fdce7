"""The lookup of the other programs that gatewayd runs outside a sandbox."""

import os
import re
import shutil
from collections.abc import Mapping

from gateway.system.errors import HostError
from gateway.system.reasons import Reason
from gateway.system.writable_places import WritablePlaces

_PACKAGES = {"rg": "ripgrep", "bwrap": "bubblewrap"}
# Every system has these, so they are found even when the PATH leaves the system's folders out.
_BASIC = {
    "prlimit": "util-linux",
    "nsenter": "util-linux",
    "env": "coreutils",
    "sleep": "coreutils",
    "rm": "coreutils",
    "chmod": "coreutils",
}
_INSTALLERS = {
    "apt-get": "apt-get install",
    "dnf": "dnf install",
    "pacman": "pacman -S",
    "zypper": "zypper install",
    "apk": "apk add",
}
# The variables that say where programs, libraries and start-up scripts are loaded from.
_SEARCH_PATHS = (
    "PATH",
    "LD_LIBRARY_PATH",
    "PYTHONPATH",
    "PYTHONHOME",
    "PERL5LIB",
    "RUBYLIB",
    "NODE_PATH",
    "BASH_ENV",
    "ENV",
    "GCONV_PATH",
    "SHELL",
)
_LIBRARY_LISTS = ("LD_PRELOAD", "LD_AUDIT")  # A bare name in these is no relative path.


class Programs:
    """A lookup of programs like a shell's, which takes none that an agent could have written."""

    def __init__(self, writable: WritablePlaces) -> None:
        self._writable = writable

    def find(self, name: str) -> str | None:
        """The path of a program, or None. `name` is looked for on the PATH, unless it is a path."""
        # Ubuntu 25.10 keeps GNU's under this name, and its own `env` cannot restore signals.
        if name == "env" and (gnu := shutil.which("gnuenv", path=os.defpath)):
            return gnu
        folders = [""] if "/" in name else os.get_exec_path()
        if name in _BASIC:
            folders = [*os.defpath.split(":"), *folders]
        for folder in folders:
            path = os.path.join(folder, name)
            if os.access(path, os.X_OK) and not os.path.isdir(path) and self._is_safe(path):
                return path
        return None

    def require(self, name: str) -> str:
        """The path of `name`, or an error that says how to install it."""
        if found := self.find(name):
            return found
        self.refuse_planted(name)
        package = (_PACKAGES | _BASIC).get(name, name)
        installer = next((v for k, v in _INSTALLERS.items() if shutil.which(k)), "apt-get install")
        raise HostError(
            Reason.PROGRAM_MISSING, f"{package} is not installed; run: sudo {installer} {package}"
        )

    def refuse_planted(self, name: str) -> None:
        """Fail if what a shell would run for `name` is a program that an agent could change."""
        found = shutil.which(name)
        if found and (place := self._writable.holding(os.path.abspath(found))):
            raise HostError(
                Reason.PROGRAM_MISSING,
                f"{found} is not run outside a sandbox, because agents can write in {place}; "
                f"install {name} somewhere else",
            )

    def environment(self, environ: Mapping[str, str] = os.environ) -> dict[str, str]:
        """`environ`, with no search path that leads to what an agent could have written."""
        env = dict(environ)
        for name in env.keys() & _SEARCH_PATHS:
            env[name] = ":".join(filter(self._is_safe, env[name].split(":")))
        for name in env.keys() & _LIBRARY_LISTS:
            entries = re.split("[: ]", env[name])
            env[name] = ":".join(e for e in entries if "/" not in e or self._is_safe(e))
        # An empty search path stands for the current directory.
        env = {name: value for name, value in env.items() if value or name not in _SEARCH_PATHS}
        return {"PATH": os.defpath} | env

    def _is_safe(self, path: str) -> bool:
        return path.startswith("/") and not self._writable.holding(path)
