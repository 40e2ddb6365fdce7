"""Room set aside for the ends of grants, so that a revoke can be stored on a full disk."""

import os
from collections.abc import Mapping
from pathlib import Path

_SLOT_BYTES = 32  # Divides a sector, so a crash tears no entry.
_FILE_BYTES = 8192 * _SLOT_BYTES  # More slots than there can be live grants.


class SpareEndings:
    """Overwritten in place. Space that was merely freed, the log or anyone else could take."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, _FILE_BYTES)

    def read(self) -> dict[str, str]:
        """Why each grant ended, by its key. The database may have caught up since."""
        lines = self._path.read_bytes().replace(b"\0", b"").decode().splitlines()
        return dict(line.split() for line in lines)

    def write(self, endings: Mapping[str, str]) -> None:
        slots = (f"{key} {why}".ljust(_SLOT_BYTES - 1) + "\n" for key, why in endings.items())
        with self._path.open("r+b") as file:
            file.write("".join(slots).encode())
            file.flush()
            os.fsync(file)
