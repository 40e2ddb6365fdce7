"""A scratch copy of part of a project, for linters that want files on disk."""

import os
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from gateway.providers.server import Host

Files = dict[str, str]  # The blob id at each path.
EMPTY = ""  # In place of a blob id, for a linter that only asks what exists.
MAX_PROJECT_BYTES = 160 << 20


class LinterFailed(Exception):
    """The error that a linter has not judged all that it was given, in the linter's own words."""


class Workbench:
    """The scratch tree. It is kept between requests, and only what differs is written."""

    def __init__(self, root: str | None) -> None:
        self.root = Path(root or tempfile.mkdtemp())
        self._laid: Files = {}

    def lay(self, host: Host, files: Files, project: Files | None = None) -> None:
        """Make the tree hold just these files.

        One of `project` is left out if too large to read.
        """
        wanted = (project or {}) | files
        for path in [path for path, blob in self._laid.items() if wanted.get(path) != blob]:
            self.remove(path)
        new = {path: blob for path, blob in files.items() if path not in self._laid}
        host.fetch(filter(None, new.values()))
        for path, blob in new.items():
            self._write(path, blob, host.read(blob) if blob else b"")
        host.blobs_read.update(filter(None, files.values()))
        places = defaultdict(list)
        size = 0
        for path in wanted.keys() - self._laid.keys():
            places[wanted[path]].append(path)
        for blob, content in host.read_some(places):
            size += len(content)
            if size > MAX_PROJECT_BYTES:
                raise LinterFailed(
                    f"`project_files` hold over {MAX_PROJECT_BYTES} bytes; narrow them"
                )
            for path in places[blob]:
                self._write(path, blob, content)

    @property
    def file_count(self) -> int:
        return len(self._laid)

    def holds(self, path: str) -> bool:
        return path in self._laid

    def _write(self, path: str, blob: str, content: bytes) -> None:
        file = self.root / path
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            self._laid[path] = EMPTY  # So that a half-written file is removed later.
            file.write_bytes(content)
        except OSError as error:
            raise LinterFailed(
                f"{path} cannot be laid out for the linter: {error.strerror}"
            ) from None
        if content.startswith(b"#!"):  # ASP carries no modes, and some linters ask for this one.
            file.chmod(0o755)
        self._laid[path] = blob

    def remove(self, path: str) -> None:
        del self._laid[path]
        with suppress(OSError):  # At the first folder that is not empty.
            (self.root / path).unlink(missing_ok=True)
            for folder in Path(path).parents[:-1]:
                (self.root / folder).rmdir()

    def run(
        self,
        command: Sequence[str],
        *,
        folder: str = "",
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
    ) -> subprocess.CompletedProcess[bytes]:
        try:
            done = subprocess.run(
                command, cwd=self.root / folder, input=stdin, env=env, capture_output=True
            )
        except FileNotFoundError:
            raise LinterFailed(
                f"{command[0]} is neither on the daemon's PATH nor among `dependencies` that the "
                "caller may read"
            ) from None
        except OSError as error:
            raise LinterFailed(f"{command[0]}: {error.strerror}") from None
        if done.returncode < 0:
            raise failure(done, f"it was ended by signal {-done.returncode}")
        return done


def failure(done: subprocess.CompletedProcess[bytes], what: str = "") -> LinterFailed:
    said = " ".join((done.stderr or done.stdout).decode(errors="replace").split())
    if len(said) > 900:  # The cause is at the start of some traces, and at the end of others.
        said = f"{said[:450]} … {said[-450:]}"
    return LinterFailed(
        f"{what or f'it exited with status {done.returncode}'}: {said}".rstrip(": ")
    )


def as_arguments(paths: Sequence[str] | Files) -> list[str]:
    """The paths with a leading `./`, so that none is taken for an option."""
    return [f"./{path}" for path in paths]


def folders_above(paths: Iterable[str]) -> set[str]:
    """Every folder above any of the paths. The root is the empty path."""
    folders = {os.path.dirname(path) for path in paths}
    parents = {str(parent) for folder in folders for parent in PurePath(folder).parents}
    return (folders | parents | {""}) - {"."}
