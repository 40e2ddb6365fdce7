"""The addresses that stand for host names inside a grant's namespace.

Each name gets a loopback address of its own, without any look-up outside. A program that knows
nothing of proxies connects to that, and so tells the daemon which name it means.
"""

from contextlib import suppress
from ipaddress import IPv4Address
from pathlib import Path

from gateway.core.hosts import LOCALHOST
from gateway.system.sockets import LOOPBACK

MAX_NAMES = 16384
# With no other address than 127.0.0.1, the C library takes IPv4 for absent and resolves nothing.
OWN_ADDRESS = "127.77.0.1"
_FIRST = int(IPv4Address(OWN_ADDRESS)) + 1


class Names:
    """`file` has one name a line, since programs keep their addresses across a restart."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._names: list[str] = []
        with suppress(OSError):
            self._names = file.read_text("ascii", "replace").split("\n")[:-1]
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self._size = sum(len(name) + 1 for name in self._names)

    def address_of(self, name: str) -> str | None:
        """None if there is no room for another name."""
        if name == LOCALHOST:
            return LOOPBACK
        if name not in self._numbers:
            if len(self._names) >= MAX_NAMES or not self._store(name):
                return None
            self._numbers[name] = len(self._names)
            self._names.append(name)
        return str(IPv4Address(_FIRST + self._numbers[name]))

    def name_at(self, address: str) -> str | None:
        number = int(IPv4Address(address)) - _FIRST
        return self._names[number] if 0 <= number < len(self._names) else None

    def _store(self, name: str) -> bool:
        """An address that is not stored could stand for another name after a restart."""
        with suppress(OSError):
            with self._file.open("a", encoding="ascii") as file:
                file.truncate(self._size)  # A full disk may have left half a line.
                file.write(f"{name}\n")
            self._size += len(name) + 1
            return True
        return False
