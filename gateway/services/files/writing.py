"""Writes and edits, one at a time for each file."""

import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import trio

from gateway.core.authority import Authority
from gateway.core.errors import NotFound, Refused
from gateway.services.files.edits import MAX_EDITED_BYTES, apply_edits
from gateway.services.files.paths import about
from gateway.services.files.staging import Leftovers, current_status, stage
from gateway.system import directories


class Written(NamedTuple):
    created: bool
    size: int
    digest: str


class _Plan(NamedTuple):
    before: os.stat_result | None
    content: bytes
    guarded: bool  # Whether the content depends on what the file held.


class Writer:
    def __init__(self, leftovers: Path) -> None:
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
        async with self._lock(authority, path):
            with about(path):
                return await trio.to_thread.run_sync(lambda: self._commit(authority, path, plan()))

    def _commit(self, authority: Authority, path: str, plan: _Plan) -> Written:
        with stage(authority, self._leftovers, path, plan.content, plan.before) as staged:
            trio.from_thread.check_cancelled()
            with authority.committing():
                if plan.guarded:
                    staged.require_unchanged()
                staged.publish()
        digest = hashlib.sha256(plan.content).hexdigest()
        return Written(plan.before is None, len(plan.content), digest)


def _require_digest(path: str, actual: str, expected: str) -> None:
    if actual != expected:
        raise Refused("digest_mismatch", f"{path} has changed since that digest was taken")
