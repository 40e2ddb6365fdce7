"""The baselines that have been issued in one workspace, and the hashes behind them."""

import hmac
import os
from collections import OrderedDict
from functools import partial
from typing import TypeVar

import trio

from gateway.core.authority import Authority
from gateway.core.errors import Refused
from gateway.services.checks.asp import Baseline
from gateway.services.checks.blob_ids import Hashed, hash_all
from gateway.services.checks.trees import MAX_FILES, DiskTree, GitTree, Snapshot, Tree, rows_of
from gateway.services.files.paths import is_clean
from gateway.services.repo.contents import Contents
from gateway.services.repo.service import Repositories
from gateway.system import processes
from gateway.system.command import Command
from gateway.system.errors import HostError
from gateway.system.launcher import Launcher
from gateway.system.programs import Programs
from gateway.system.reasons import Reason

T = TypeVar("T")
_KEPT = 8  # Baselines, and roots whose hashes are kept.
_LISTING_SECONDS = 120
_MAX_LISTING_BYTES = 256 << 20


def _remember(recent: OrderedDict[object, T], key: object, value: T) -> T:
    """Add to a least-recently-used cache. Returns the key's earlier value if it had one."""
    value = recent.setdefault(key, value)
    recent.move_to_end(key)
    if len(recent) > _KEPT:
        recent.popitem(last=False)
    return value


class Baselines:
    """The maker and cache of one workspace's trees.

    A tree with the same content keeps its timestamp, and the blob ids that were worked out for it.
    """

    def __init__(self, repositories: Repositories, launcher: Launcher, programs: Programs) -> None:
        self._repositories, self._launcher, self._programs = repositories, launcher, programs
        self._hashed: OrderedDict[object, dict[str, Hashed]] = OrderedDict()
        self._blob_of_object: dict[str, str] = {}
        self._key = os.urandom(32)  # So that a `rev` confirms no guess at a secret's content.
        self._issued: OrderedDict[object, GitTree | Snapshot] = OrderedDict()

    def issued(self, caller: Authority, baseline: Baseline) -> Tree:
        tree = self._issued.get((caller.root.path, baseline.rev))
        if tree is None or tree.baseline != baseline:
            raise Refused(
                Reason.STALE_BASELINE, "that baseline is not known; get one from host/status"
            )
        if isinstance(tree, GitTree):
            return tree.seen_through(caller.root, self.repository(caller))
        return tree.seen_from(caller.root)

    def repository(self, caller: Authority) -> Contents:
        if contents := self._repositories.contents(caller):
            return contents
        raise Refused(
            Reason.NOT_A_GIT_WORKTREE, f"{caller.root.path} is not an ordinary Git checkout"
        )

    def stored(self, caller: Authority, contents: Contents, tree_id: str = "") -> GitTree:
        """A tree in Git's store. Without an id it is empty, and can be given objects."""
        if len(self._blob_of_object) > MAX_FILES:
            self._blob_of_object = {}
        return GitTree(caller.root, contents, tree_id, self._blob_of_object)

    async def committed(self, caller: Authority, contents: Contents, commit: str) -> GitTree:
        new = self.stored(caller, contents, await contents.tree_id(commit))
        tree = _remember(self._issued, (caller.root.path, new.baseline.rev), new)
        assert isinstance(tree, GitTree)
        return tree.seen_through(caller.root, contents)

    def on_disk(self, caller: Authority) -> DiskTree:
        """The working tree, hashed only where it is read. Its baseline holds for one request."""
        rev = f"disk:{os.urandom(16).hex()}"
        lister = partial(self._list_files, caller)
        return DiskTree(caller.root, rev, lister, self._hashes_of(caller))

    async def snapshot(self, caller: Authority) -> Tree:
        root = caller.root
        known = self._hashes_of(caller)
        lister = partial(self._list_files, caller)
        listing = await lister()

        def scan() -> tuple[dict[str, Hashed], Snapshot]:
            hashed = hash_all(root, sorted(filter(is_clean, set(rows_of(listing)))), known)
            blobs = {path: entry.blob for path, entry in hashed.items()}
            contents = "\0".join(f"{path}\0{blob}" for path, blob in blobs.items()).encode()
            rev = hmac.digest(self._key, contents, "sha256").hex()
            return hashed, Snapshot(root, f"sha256:{rev}", lister, blobs)

        hashed, new = await trio.to_thread.run_sync(scan)
        if root.path in self._hashed:
            self._hashed[root.path] = hashed
        tree = _remember(self._issued, (root.path, new.baseline.rev), new)
        return self.issued(caller, tree.baseline)

    def _hashes_of(self, caller: Authority) -> dict[str, Hashed]:
        hashed = _remember(self._hashed, caller.root.path, {})
        if len(hashed) > MAX_FILES:
            hashed.clear()
        return hashed

    async def _list_files(self, caller: Authority) -> bytes:
        """A NUL-separated list of the files that Git tracks or would add."""
        contents = self._repositories.contents(caller)
        if contents and await self._has_sandbox():
            return await contents.list_working()
        options = "--no-config", "--files", "-0", "--hidden", "--no-require-git", "--glob=!.git"
        argv = [self._programs.require("rg"), *options]
        env = self._programs.environment()
        found = await processes.run(
            Command(argv, env, caller.root.path), seconds=_LISTING_SECONDS, limit=_MAX_LISTING_BYTES
        )
        if found.timed_out or found.stdout.truncated:
            raise Refused(Reason.TOO_MANY_FILES, "the files could not all be listed; ignore some")
        return bytes(found.stdout.head)

    async def _has_sandbox(self) -> bool:
        """Whether sandboxes work.

        If not, neither Git nor a provider runs, but `host/status` must.
        """
        try:
            await self._launcher.require_sandbox()
        except HostError:
            return False
        return True
