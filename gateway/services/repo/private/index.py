"""The sync of the sandbox's index with the user's, entry by entry.

The sandbox's index file is never copied out. It could hold a path in `.git`, a cached tree that is
not what its entries say, or times that hide a change. So Git lists it, and applies the entries that
have changed to the user's own.
"""

import hashlib
import os
import shutil
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import trio

from gateway.core.errors import Refused
from gateway.services.repo import index_file
from gateway.services.repo.contents import file_is_object
from gateway.services.repo.git import output
from gateway.services.repo.index_rows import (
    APPLY,
    GITLINK,
    LIST,
    MAX_INDEX_BYTES,
    MAX_NAMED_PATHS,
    Rows,
    mode_of,
    object_of,
    parse,
    path_of,
    prepare_apply,
    rows_at,
)
from gateway.services.repo.private.directory import WORKSHOP, PrivateDirectory
from gateway.system import nofollow
from gateway.system.paths import is_within
from gateway.system.private_files import write_private_file
from gateway.system.reasons import Reason

_MAX_NAMES = 4096
Side = Literal["inside", "outside"]
_FILE_MODES = (b"100644", b"100755", b"120000")


class IndexCopy:
    """One side's index as it was at one moment. Git works on a copy of it, in the workshop."""

    def __init__(self, directory: PrivateDirectory, side: Side, object_format: str) -> None:
        self._directory, self._side, self._object_format = directory, side, object_format
        self._empty_tree = hashlib.new(object_format, b"tree 0\0").hexdigest()
        git_dir = directory.git_dir if side == "inside" else directory.checkout.git_dir
        self._git_dir, self._file = git_dir, f"{git_dir}/index"
        self.copy = directory.workshop / f"{side}-index"
        self._noted_file = directory.folder / f"{side}.entries"
        self._env = {"GIT_INDEX_FILE": f"{WORKSHOP}/{side}-index"}
        if side == "outside":  # The sandbox's objects need not be what their names say.
            self._env["GIT_OBJECT_DIRECTORY"] = f"{WORKSHOP}/users-objects"
        self.signature = index_file.version_of(git_dir)
        self._is_copied = False
        self._rows: Rows | None = None
        self._is_noted = True
        self._before_build: tuple[Rows | None, bool] | None = None
        self.changed: set[bytes] = set()  # Paths, since the entries were last noted.

    def is_outdated(self) -> bool:
        return index_file.version_of(self._git_dir) != self.signature

    def _make_copy(self, *, as_it_is_now: bool = False) -> None:
        self._is_copied = True
        self.copy.unlink(missing_ok=True)
        for shared in nofollow.names(self._git_dir, _MAX_NAMES):
            if shared.startswith("sharedindex."):
                content = nofollow.read(f"{self._git_dir}/{shared}", MAX_INDEX_BYTES)
                # Both sides' files go to one folder, where a forged one could replace the user's.
                if content and (self._side == "outside" or shared == self._true_name(content)):
                    (self._directory.workshop / shared).write_bytes(content)
        if self.signature == "none":
            return
        copied = index_file.copy_out(self._git_dir, self.copy)
        if not as_it_is_now and copied != self.signature:
            raise Refused(Reason.GIT_BUSY, f"{self._file} is changing")
        self.signature = copied

    def _true_name(self, shared_index: bytes) -> str:
        """Git names the shared part of a split index after the checksum with which it ends."""
        checksum = hashlib.new(self._object_format)
        checksum.update(shared_index[: -checksum.digest_size])
        return f"sharedindex.{checksum.hexdigest()}"

    def _noted(self) -> Rows:
        listing = self._noted_file.read_bytes() if self._noted_file.exists() else b""
        return set(filter(None, listing.split(b"\0")))

    def rows(self) -> Rows:
        """The entries as they were last read or built, or else as they were noted. It may block."""
        if self._rows is None:
            self._rows = self._noted()
        return self._rows

    async def read(self, noted_signature: str) -> None:
        """List the index and work out `changed`, unless its signature is still the noted one."""
        if self.signature == noted_signature:
            return
        await trio.to_thread.run_sync(partial(self._make_copy, as_it_is_now=True))
        listing = b""
        if self.signature != "none":
            listing = output(await self._directory.inside(LIST, self._empty_tree, env=self._env))

        def compare() -> None:
            self._rows = parse(listing)
            self.changed = set(map(path_of, self._rows ^ self._noted()))
            self._is_noted = not self.changed

        await trio.to_thread.run_sync(compare)

    async def build(self, paths: set[bytes], rows: Rows, *, refresh: bool = True) -> None:
        """Give these paths these rows, in the copy."""

        def prepare() -> bytes:
            if not self._is_copied:
                self._make_copy()
            top, id_length = self._directory.checkout.top, len(self._empty_tree)
            return prepare_apply(self.copy, top, paths, rows, id_length, refresh=refresh)

        lines = await trio.to_thread.run_sync(prepare)
        refresh_all = refresh and len(paths) > MAX_NAMED_PATHS
        arguments = self._empty_tree, "all" if refresh_all else ""
        done = await self._directory.inside(
            APPLY + LIST, *arguments, stdin=lines, env=self._env, with_files=True
        )
        self._before_build = self._rows, self._is_noted
        self._rows = await trio.to_thread.run_sync(parse, output(done))
        self._is_noted = False

    def drop_build(self) -> None:
        """Forget the last `build`, which will not be installed and so must not be noted."""
        if self._before_build:
            self._rows, self._is_noted = self._before_build

    def start_from(self, other: "IndexCopy") -> None:
        """Start from the other side's copy, with its knowledge of which files are unchanged."""
        self._rows = other.rows()
        self._is_copied = True
        self._is_noted = False
        self.copy.unlink(missing_ok=True)
        if other.copy.exists():
            shutil.copy2(other.copy, self.copy)

    def install(self) -> None:
        """Put the copy in the index's place, unless that has changed meanwhile. It blocks."""
        if self.copy.exists():
            self.signature = index_file.install(self.copy, self._git_dir, self.signature)

    def note(self, but: set[bytes]) -> str:
        """Store the entries as those that later ones are compared with, `but` for some paths.

        Returns the signature to pass to `read`. It blocks.
        """
        if not self._is_noted:
            rows = self.rows()
            if but:
                rows = rows - rows_at(rows, but) | rows_at(self._noted(), but)
            write_private_file(self._noted_file, b"\0".join(rows))
            self._is_noted = not but
        return "" if but else self.signature


@dataclass
class Changes:
    """The paths that are to change in one side's index, and their new rows."""

    paths: set[bytes] = field(default_factory=set)
    rows: Rows = field(default_factory=set)

    def objects(self) -> set[str]:
        return {object_of(row) for row in self.rows if mode_of(row) != GITLINK}


def _only_real(wanted: Rows, paths: set[bytes], target: IndexCopy) -> Changes:
    real = set(map(path_of, wanted ^ rows_at(target.rows(), paths))) if paths else set()
    return Changes(real, rows_at(wanted, real))


def inward(directory: PrivateDirectory, inside: IndexCopy, outside: IndexCopy) -> Changes:
    """The user's changes that the sandbox's index is to get.

    What lies beyond the root is marked as in a sparse checkout. It blocks.
    """
    if not outside.changed:
        return Changes()
    rows = rows_at(outside.rows(), outside.changed)
    rows = {row if is_in_root(directory, path_of(row)) else _skipped(row) for row in rows}
    return _only_real(rows, outside.changed, inside)


def _skipped(row: bytes) -> bytes:
    return row if row[:1] in b"Mm" else b"S" + row[1:]


def is_in_root(directory: PrivateDirectory, path: bytes) -> bool:
    return not directory.prefix or is_within(os.fsdecode(path), directory.prefix)


async def is_sparse(directory: PrivateDirectory) -> bool:
    """Whether the user's checkout is sparse. `git sparse-checkout disable` leaves the patterns."""
    if not os.path.exists(f"{directory.checkout.git_dir}/info/sparse-checkout"):
        return False
    setting = await directory.outside("git config --bool --default false core.sparseCheckout")
    return output(setting).strip() == b"true"


def outward(
    directory: PrivateDirectory, inside: IndexCopy, outside: IndexCopy, is_sparse: bool
) -> tuple[Changes, dict[str, str]]:
    """The sandbox's changes that the user's index is to get.

    Also returns the gitlinks that are withheld: their commits, by their paths. It blocks.
    """
    paths, top = inside.changed - outside.changed, directory.checkout.top
    if not paths:
        return Changes(), {}
    users_rows = rows_at(outside.rows(), paths)
    theirs = {row[2:] for row in users_rows}
    # The skip-worktree flag would hide the sandbox's changes from `git status`, also later ones.
    # So a file gets it only if the user has set it, or if it is missing from a sparse checkout,
    # where Git clears the flag once the file is there.
    skipped_by_user = {path_of(row) for row in users_rows if row[:1] in b"Ss"}
    rows: Rows = set()
    withheld = {}
    for row in rows_at(inside.rows(), paths):
        path, tag = path_of(row), row[:1].upper()
        if mode_of(row) not in _FILE_MODES and row[2:] not in theirs:
            withheld[path] = object_of(row)
        is_there = not is_in_root(directory, path) or os.path.lexists(f"{top}/{os.fsdecode(path)}")
        may_skip = not is_there if is_sparse else path in skipped_by_user
        rows.add((b"H" if tag == b"S" and not may_skip else tag) + row[1:])
    paths -= withheld.keys()
    changes = _only_real(rows_at(rows, paths), paths, outside)
    return changes, {os.fsdecode(path): commit for path, commit in withheld.items()}


def edited_by_user(top: str, paths: set[bytes], outside: IndexCopy) -> set[bytes]:
    """Those of the paths whose files are not what the user's index has. It blocks."""
    staged = {path_of(row): object_of(row) for row in rows_at(outside.rows(), paths)}

    def is_edited(path: bytes) -> bool:
        file = f"{top}/{os.fsdecode(path)}"
        return not file_is_object(file, staged[path]) if path in staged else os.path.lexists(file)

    return set(filter(is_edited, paths))


def gitlinks(rows: Rows) -> list[str]:
    """The paths of the submodule entries among the rows."""
    return sorted({os.fsdecode(path_of(row)) for row in rows if row[2:8] == GITLINK})
