"""The stored state from which a restarted daemon restores a grant's network. It has no secret."""

from contextlib import suppress
from pathlib import Path

import msgspec

from gateway.system.private_files import make_private_directory, write_private_file


class KeyRecord(msgspec.Struct):
    """A hidden key, as it was set up at the launch that first had it."""

    variable: str
    hosts: tuple[str, ...]
    headers: tuple[str, ...]
    fingerprint: str


class Stored(msgspec.Struct):
    """The content of a grant's `network.json`."""

    namespace: int = 0  # Its inode.
    published: dict[int, int] = {}  # The host's port, by the one inside.
    keys: dict[str, KeyRecord] = {}
    proxies: dict[str, str] = {}  # The user's variables, without their passwords.
    bundles: dict[str, str] = {}  # The user's variables that name certificate authorities.


class NetworkRecord:
    """One grant's folder of network state, in the state directory.

    It is not synced to disk, since a namespace does not outlast a crash of the machine.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._file = folder, folder / "network.json"
        self.stored, self._saved = Stored(), b""
        with suppress(OSError, msgspec.DecodeError):
            self._saved = self._file.read_bytes()
            self.stored = msgspec.json.decode(self._saved, type=Stored)

    def save(self) -> None:
        if (content := msgspec.json.encode(self.stored)) != self._saved:
            make_private_directory(self.folder)
            write_private_file(self._file, content)
            self._saved = content
