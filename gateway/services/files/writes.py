"""Writes and edits. Each replaces a file atomically and durably, one at a time for each file.

Only the methods of `Writer` that are async run on the event loop. The rest blocks.
"""

import errno
import hashlib
import os
import stat
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import trio

from gateway.core.authority import Authority
from gateway.core.errors import NotFound, Refused
from gateway.core.grants import Grant
from gateway.services.files.paths import STAGING_PREFIX, translate_os_errors
from gateway.system import directories
from gateway.system.reasons import Reason

MAX_EDITED_BYTES = 16 << 20
_SLOT_BYTES = 12288  # A root, and a path under it.


class TemporaryNames:
    """A note of each temporary file that exists, so that a restart can remove it after a crash.

    The names go into reused slots of one file, which costs far less than a file for each.
    """

    def __init__(self, notes: Path) -> None:
        self._notes = os.open(notes, os.O_RDWR | os.O_CREAT, 0o600)
        self._free: deque[int] = deque()
        self._unused = count(0, _SLOT_BYTES)

    @contextmanager
    def temporary_name(self, folder: str) -> Iterator[str]:
        name = f"{STAGING_PREFIX}{os.urandom(8).hex()}.tmp"
        try:
            slot = self._free.pop()
        except IndexError:
            slot = next(self._unused)
        try:
            os.pwrite(self._notes, os.fsencode(f"{folder}/{name}\0"), slot)
            yield name
        finally:
            self._free.append(slot)

    def sweep(self) -> None:
        while slot := os.read(self._notes, _SLOT_BYTES):
            path = os.fsdecode(slot.partition(b"\0")[0])
            if os.path.basename(path).startswith(STAGING_PREFIX):
                with suppress(OSError):
                    os.unlink(path)


def current_status(authority: Authority, path: str) -> os.stat_result | None:
    try:
        return directories.require_regular(directories.stat_beneath(authority.root.fd, path))
    except FileNotFoundError:
        return None


class Staged:
    """New content, on disk beside the file that it will replace."""

    def __init__(
        self, parent: int, temporary: str, path: str, before: os.stat_result | None
    ) -> None:
        self.parent, self._temporary, self._path, self._before = parent, temporary, path, before
        self._name = path.rpartition("/")[2]
        self.published = False

    def require_unchanged(self) -> None:
        """The per-file lock keeps other grants out; this notices an editor or a shell."""
        try:
            now = directories.signature(os.lstat(self._name, dir_fd=self.parent))
        except FileNotFoundError:
            now = None
        if now != (self._before and directories.signature(self._before)):
            raise Refused(
                Reason.CHANGED_MEANWHILE, f"another program changed {self._path} meanwhile"
            )

    def publish(self) -> None:
        os.rename(self._temporary, self._name, src_dir_fd=self.parent, dst_dir_fd=self.parent)
        self.published = True

    def remove_target(self) -> None:
        os.unlink(self._name, dir_fd=self.parent)


@contextmanager
def stage(
    authority: Authority,
    names: TemporaryNames,
    path: str,
    content: bytes,
    before: os.stat_result | None,
    like: os.stat_result | None = None,
) -> Iterator[Staged]:
    """Write `content` durably under a temporary name, which is gone when the block ends.

    It gets the mode of `before`, or for a new file that of `like`.
    """

    def make_directory(parent: int, name: str) -> None:
        with authority.committing(path), suppress(FileExistsError):
            os.mkdir(name, dir_fd=parent)
        os.fsync(parent)

    folder, _, name = path.rpartition("/")
    parent = directories.open_directory(authority.root.fd, folder, make_directory)
    try:
        # A rename would ignore the file's own mode.
        if before and not os.access(name, os.W_OK, dir_fd=parent):
            raise PermissionError(errno.EACCES, "is read-only")
        with names.temporary_name(f"{authority.root.path}/{folder}") as temporary:
            staged = Staged(parent, temporary, path, before)
            try:
                _write(parent, temporary, content, before or like)
                yield staged
            finally:
                if not staged.published:
                    with suppress(FileNotFoundError):
                        os.unlink(temporary, dir_fd=parent)
            os.fsync(parent)
    finally:
        os.close(parent)


def _write(parent: int, name: str, content: bytes, before: os.stat_result | None) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    fd = os.open(name, flags, 0o600 if before else 0o666, dir_fd=parent)
    try:
        rest = memoryview(content)
        while rest:
            rest = rest[os.write(fd, rest) :]
        if before:
            with suppress(PermissionError):
                os.fchown(fd, before.st_uid, before.st_gid)
            os.fchmod(fd, stat.S_IMODE(before.st_mode) & 0o777)
        os.fsync(fd)
    finally:
        os.close(fd)


class Written(NamedTuple):
    """The outcome of a write or an edit."""

    created: bool
    size: int
    digest: str


class _Plan(NamedTuple):
    before: os.stat_result | None
    content: bytes
    guarded: bool  # Whether the content depends on what the file held.


class FileChange(NamedTuple):
    """One file's part in a change of several files."""

    path: str
    expected_digest: str | None  # None for a file that must be absent.
    content: bytes | None  # None deletes it.
    like: str | None = None  # The file whose mode a new one gets.


# Refuses unless the checks allow a path to hold some content.
Judge = Callable[[Authority, str, bytes], Awaitable[None]]


class Writer:
    """The one maker of changes to files.

    `judge` is asked for the grants with `gate_writes`. `before_write` returns once the grant has a
    checkpoint.
    """

    def __init__(
        self, leftovers: Path, judge: Judge, before_write: Callable[[Grant], Awaitable[None]]
    ) -> None:
        self._judge, self._before_write = judge, before_write
        self._names = TemporaryNames(leftovers)
        self._names.sweep()
        self._locks: WeakValueDictionary[str, trio.StrictFIFOLock] = WeakValueDictionary()

    async def write(
        self,
        authority: Authority,
        path: str,
        content: str,
        *,
        create: bool = True,
        overwrite: bool = True,
        expected_digest: str | None = None,
    ) -> Written:
        def plan() -> _Plan:
            before = current_status(authority, path)
            if before is None and (expected_digest or not create):
                raise NotFound(Reason.NOT_FOUND, f"{path} does not exist")
            if before and not overwrite:
                raise Refused(Reason.ALREADY_EXISTS, f"{path} exists, and overwrite is false")
            if expected_digest:
                fd, _ = directories.open_file(authority.root.fd, path)
                with open(fd, "rb") as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()
                _require_digest(path, digest, expected_digest)
            guarded = bool(expected_digest) or not (create and overwrite)
            return _Plan(before, content.encode(), guarded)

        return await self._change(authority, path, plan)

    async def edit(
        self,
        authority: Authority,
        path: str,
        edits: Sequence[tuple[str, str]],
        expected_digest: str | None = None,
    ) -> Written:
        def plan() -> _Plan:
            before = current_status(authority, path)
            content = directories.read_file(authority.root.fd, path, MAX_EDITED_BYTES)
            if expected_digest:
                _require_digest(path, hashlib.sha256(content).hexdigest(), expected_digest)
            return _Plan(before, apply_edits(path, content, edits), True)

        authority.require_read(path)  # Whether an edit matches tells what the file holds.
        return await self._change(authority, path, plan)

    def _lock(self, authority: Authority, path: str) -> trio.StrictFIFOLock:
        return self._locks.setdefault(f"{authority.root.path}/{path}", trio.StrictFIFOLock())

    async def _change(self, authority: Authority, path: str, plan: Callable[[], _Plan]) -> Written:
        authority.require_write(path)
        async with self._lock(authority, path):
            await self._before_write(authority.grant)
            with translate_os_errors(path):
                if authority.rules.gate_writes:
                    judged = (await trio.to_thread.run_sync(plan))._replace(guarded=True)
                    await self._judge(authority, path, judged.content)
                    return await trio.to_thread.run_sync(self._commit, authority, path, judged)
                return await trio.to_thread.run_sync(lambda: self._commit(authority, path, plan()))

    async def apply(self, authority: Authority, changes: Sequence[FileChange]) -> None:
        """Make all of the changes or none. The caller has had them judged."""
        async with AsyncExitStack() as locks:
            for path in sorted(change.path for change in changes):
                authority.require_write(path)
                await locks.enter_async_context(self._lock(authority, path))
            await self._before_write(authority.grant)
            await trio.to_thread.run_sync(self._commit_all, authority, changes)

    def _commit_all(self, authority: Authority, changes: Sequence[FileChange]) -> None:
        with ExitStack() as staged:
            steps = [self._stage_both_ways(authority, change, staged) for change in changes]
            trio.from_thread.check_cancelled()
            with authority.committing(*(c.path for c in changes)), ExitStack() as rollback:
                for file, _, _ in steps:
                    file.require_unchanged()
                for _, do, undo in steps:
                    do()
                    rollback.callback(undo)
                rollback.pop_all()

    def _stage_both_ways(
        self, authority: Authority, change: FileChange, staged: ExitStack
    ) -> tuple[Staged, Callable[[], None], Callable[[], None]]:
        """The old content is staged too, so that undoing needs no room on the disk."""
        path, old, new = change.path, None, None
        with translate_os_errors(path):
            before = current_status(authority, path)
            content = (
                directories.read_file(authority.root.fd, path, MAX_EDITED_BYTES) if before else None
            )
            digest = None if content is None else hashlib.sha256(content).hexdigest()
            if digest != change.expected_digest:
                raise Refused(Reason.CHANGED_MEANWHILE, f"another program changed {path} meanwhile")
            if content is not None:
                old = staged.enter_context(stage(authority, self._names, path, content, before))
            if change.content is not None:
                like = current_status(authority, change.like) if change.like else None
                new = staged.enter_context(
                    stage(authority, self._names, path, change.content, before, like)
                )
        file = new or old
        assert file
        return (
            file,
            new.publish if new else file.remove_target,
            old.publish if old else file.remove_target,
        )

    def _commit(self, authority: Authority, path: str, plan: _Plan) -> Written:
        with stage(authority, self._names, path, plan.content, plan.before) as staged:
            trio.from_thread.check_cancelled()
            with authority.committing(path):
                if plan.guarded:
                    staged.require_unchanged()
                staged.publish()
        digest = hashlib.sha256(plan.content).hexdigest()
        return Written(plan.before is None, len(plan.content), digest)


def _require_digest(path: str, actual: str, expected: str) -> None:
    if actual != expected:
        raise Refused(Reason.DIGEST_MISMATCH, f"{path} has changed since that digest was taken")


def apply_edits(path: str, content: bytes, edits: Sequence[tuple[str, str]]) -> bytes:
    """Replace exact texts. It works on bytes, so that all the rest stays as it was."""
    for number, (old_text, new_text) in enumerate(edits, 1):
        old = old_text.encode()
        at = content.find(old)
        which = f"the old text of edit {number}"
        if at < 0 and old.replace(b"\r\n", b"\n") in content.replace(b"\r\n", b"\n"):
            raise Refused(
                Reason.LINE_ENDINGS_DIFFER,
                f"{which} matches {path} except for its line endings (CRLF against LF)",
            )
        if at < 0:
            raise Refused(Reason.TEXT_NOT_FOUND, f"{which} is not in {path}")
        if content.find(old, at + 1) >= 0:
            raise Refused(Reason.TEXT_NOT_UNIQUE, f"{which} is in {path} more than once")
        content = b"".join((content[:at], new_text.encode(), content[at + len(old) :]))
        if len(content) > MAX_EDITED_BYTES:
            raise Refused(Reason.FILE_TOO_LARGE, f"{path} would be over {MAX_EDITED_BYTES} bytes")
    return content
