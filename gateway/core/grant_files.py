"""The files that a grant's programs read from its directory, such as its Git config."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from gateway.system.private_files import make_private_directory, write_private_file


class GrantFiles:
    """Each has a copy in the state directory, since a logout empties the runtime directory."""

    def __init__(self, directory: Path, copies: Path) -> None:
        self._directory, self._copies = directory, copies

    def write(self, name: str, content: bytes) -> Path:
        """`content` holds no secret."""
        write_private_file(self._directory / name, content)
        with suppress(OSError):  # A full disk must not stop a launch.
            make_private_directory(self._copies)
            write_private_file(self._copies / name, content)
        return self._directory / name

    def read(self, name: str) -> bytes:
        return (self._copies / name).read_bytes()

    def adopt(self, but: Path) -> None:
        """Copy those that an earlier release wrote, which kept no copies."""
        if not self._copies.exists():
            for file in self._directory.glob("[!.]*"):
                if file != but and file.is_file():
                    self.write(file.name, file.read_bytes())

    def missing(self) -> list[str]:
        with suppress(FileNotFoundError):
            names = (name for name in os.listdir(self._copies) if not name.startswith("."))
            return [name for name in names if not (self._directory / name).exists()]
        return []

    def put_back(self) -> None:
        for name in self.missing():
            write_private_file(self._directory / name, (self._copies / name).read_bytes())

    def remove(self) -> None:
        for folder in (self._directory, self._copies):
            shutil.rmtree(folder, ignore_errors=True)
