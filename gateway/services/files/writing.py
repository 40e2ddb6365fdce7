"""Writes and edits, one at a time for each file."""

import hashlib
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import trio

from gateway.core.authority import Authority
from gateway.core.errors import NotFound, Refused
from gateway.core.grants import Grant
from gateway.services.files.edits import MAX_EDITED_BYTES, apply_edits
from gateway.services.files.paths import about
from gateway.services.files.staging import Leftovers, Staged, current_status, stage
from gateway.system import directories
from gateway.system.turns import promptly


class Written(NamedTuple):
    created: bool
    size: int
    digest: str


class _Plan(NamedTuple):
    before: os.stat_result | None
    content: bytes
    guarded: bool  # Whether the content depends on what the file held.


class FileChange(NamedTuple):
    path: str
    expected_digest: str | None  # None for a file that must be absent.
    content: bytes | None  # None deletes it.
    like: str | None = None  # The file whose mode a new one gets.


# Refuses unless the checks allow a path to hold some content.
Judge = Callable[[Authority, str, bytes], Awaitable[None]]


class Writer:
    """All changes to files go through here. `judge` is asked for the grants with `gate_writes`.

    `before_write` returns once the grant has a checkpoint.
    """

    def __init__(
        self, leftovers: Path, judge: Judge, before_write: Callable[[Grant], Awaitable[None]]
    ) -> None:
        self._judge, self._before_write = judge, before_write
        self._leftovers = Leftovers(leftovers)
        self._leftovers.sweep()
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
                raise NotFound("not_found", f"{path} does not exist")
            if before and not overwrite:
                raise Refused("already_exists", f"{path} exists, and overwrite is false")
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
        async with promptly(self._lock(authority, path)):
            await self._before_write(authority.grant)
            with about(path):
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
        with about(path):
            before = current_status(authority, path)
            content = (
                directories.read_file(authority.root.fd, path, MAX_EDITED_BYTES) if before else None
            )
            digest = None if content is None else hashlib.sha256(content).hexdigest()
            if digest != change.expected_digest:
                raise Refused("changed_meanwhile", f"another program changed {path} meanwhile")
            if content is not None:
                old = staged.enter_context(stage(authority, self._leftovers, path, content, before))
            if change.content is not None:
                like = current_status(authority, change.like) if change.like else None
                new = staged.enter_context(
                    stage(authority, self._leftovers, path, change.content, before, like)
                )
        file = new or old
        assert file
        return (
            file,
            new.publish if new else file.remove_target,
            old.publish if old else file.remove_target,
        )

    def _commit(self, authority: Authority, path: str, plan: _Plan) -> Written:
        with stage(authority, self._leftovers, path, plan.content, plan.before) as staged:
            trio.from_thread.check_cancelled()
            with authority.committing(path):
                if plan.guarded:
                    staged.require_unchanged()
                staged.publish()
        digest = hashlib.sha256(plan.content).hexdigest()
        return Written(plan.before is None, len(plan.content), digest)


def _require_digest(path: str, actual: str, expected: str) -> None:
    if actual != expected:
        raise Refused("digest_mismatch", f"{path} has changed since that digest was taken")
