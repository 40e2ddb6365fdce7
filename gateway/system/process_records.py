"""The records of each grant's processes, which a revoke can read when nothing else works.

Each grant has a folder, and each pane or `gatewayd run` an empty file in it, named for its first
process. That process makes the file itself, and goes on only if the folder is still there
afterwards. A revoke renames the folder and then lists it. So either the revoke sees the process, or
the process sees the revoke.
"""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

from gateway.system.private_files import make_private_directory, write_private_file
from gateway.system.process_identity import START_TIME, Identity, boot_id, identify

_SEALED = ".ended"
_LABEL = "grant.json"
_RECORD = re.compile(r"(\d+)-(\d+)")

# `enlist` for a shell that has the folder as $1. The third field of the line follows the name.
ENLIST_IN_BASH = (
    "read -r stat </proc/$$/stat; fields=(${stat##*) }); "
    f': >"$1/$$-${{fields[{START_TIME - 3}]}}" && [[ -d $1 ]] || exit'
)


def enlist(folder: Path) -> None:
    """Record the calling process. It must not go on if this fails."""
    _record(folder, *identify([os.getpid()]))
    folder.stat()


def _file_name(process: Identity) -> str:
    return f"{process.pid}-{process.started}"


def _record(folder: Path, process: Identity) -> None:
    (folder / _file_name(process)).touch(0o600)


class Label(msgspec.Struct):
    """The grant that a folder of records belongs to, for when the state store cannot say."""

    name: str
    generation: int
    is_owner: bool


class ProcessRecords:
    """The folders of process records of this boot, by the key of their grant."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory / boot_id()

    def forget_earlier_boots(self) -> None:
        for folder in self._directory.parent.glob("*"):
            if folder != self._directory:
                shutil.rmtree(folder, ignore_errors=True)

    def keys(self) -> set[str]:
        return {folder.name.removesuffix(_SEALED) for folder in self._directory.glob("*")}

    def folder_for(self, key: str, label: Label) -> Path:
        """Where a live grant's process enlists. Records of those that have gone are dropped."""
        folder = self._directory / key
        if not (folder / _LABEL).exists():
            make_private_directory(folder)
            write_private_file(folder / _LABEL, msgspec.json.encode(label))
        for process in _listed(folder):
            if not process.exists():
                (folder / _file_name(process)).unlink(missing_ok=True)
        return folder

    def add(self, key: str, label: Label, process: Identity) -> None:
        """Record a process that did not enlist, such as one that an earlier release started."""
        if not (self._directory / key / _file_name(process)).exists():
            _record(self.folder_for(key, label), process)

    def running(self, key: str) -> list[Identity]:
        return [process for process in _listed(self._directory / key) if process.exists()]

    def label(self, key: str) -> Label | None:
        for folder in self._folders(key):
            with suppress(OSError, msgspec.DecodeError):
                return msgspec.json.decode((folder / _LABEL).read_bytes(), type=Label)
        return None

    def is_sealed(self, key: str) -> bool:
        return self._folders(key)[1].exists()

    def seal(self, key: str) -> list[Identity]:
        """Let no further process of the grant start, and return those that have."""
        folder, sealed = self._folders(key)
        with suppress(OSError):  # What cannot be renamed cannot be written either.
            folder.rename(sealed)
        return [*_listed(folder), *_listed(sealed)]

    def remove(self, key: str) -> None:
        for folder in self._folders(key):
            shutil.rmtree(folder, ignore_errors=True)

    def _folders(self, key: str) -> tuple[Path, Path]:
        return self._directory / key, self._directory / f"{key}{_SEALED}"


def _listed(folder: Path) -> list[Identity]:
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    return [Identity(int(m[1]), int(m[2])) for name in names if (m := _RECORD.fullmatch(name))]
