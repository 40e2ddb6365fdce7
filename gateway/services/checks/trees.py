"""Baselines: the working tree, the index or HEAD."""

import hashlib
import hmac
import os
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import trio

from gateway.core.authority import Authority
from gateway.core.errors import Refused
from gateway.core.workspaces import Root
from gateway.services.checks.asp import Baseline, blob_id
from gateway.services.checks.hashing import Hashed, hash_all
from gateway.services.files.paths import is_clean
from gateway.services.repo.contents import Contents, Receiver, parse_rows
from gateway.services.repo.service import Repositories
from gateway.system import directories, processes
from gateway.system.command import Command
from gateway.system.errors import HostError
from gateway.system.launcher import Launcher
from gateway.system.programs import Programs
from gateway.system.timestamps import timestamp

MAX_FILES = 200_000
MAX_BLOB_BYTES = 4 << 20
_KEPT_BASELINES = 8
_LISTING_SECONDS = 120
_MAX_LISTING_BYTES = 256 << 20


@dataclass(eq=False)
class Tree:
    baseline: Baseline
    root: str
    objects: dict[str, str]  # Git's id of each path's content.
    blobs: dict[str, str]  # Complete for a working tree; for Git's, filled in on demand.
    source: Contents | None  # Where Git's objects are read from. None for a working tree.

    def __post_init__(self) -> None:
        # No message can carry these paths, so no provider can judge a change to them.
        self.unnameable = {p: name for p, name in self.objects.items() if not is_clean(p)}
        for path in self.unnameable:
            del self.objects[path]
            self.blobs.pop(path, None)
        self._paths: dict[str, list[str]] = {}
        self.learn(dict(self.blobs))

    @property
    def on_disk(self) -> bool:
        return self.source is None

    def learn(self, blobs: dict[str, str]) -> None:
        self.blobs.update(blobs)
        for path, blob in blobs.items():
            self._paths.setdefault(blob, []).append(path)

    def paths_of(self, blob: str) -> list[str]:
        return self._paths.get(blob, [])


def _stamp(rev: str) -> Baseline:
    return Baseline(rev, stamped_at=timestamp())


def _rows(listing: bytes) -> list[str]:
    if listing.count(b"\0") > MAX_FILES:
        raise Refused("too_many_files", f"checks take at most {MAX_FILES} files; ignore some")
    return os.fsdecode(listing).split("\0")[:-1]


def _git_tree(root: Root, source: Contents, rev: str, listing: bytes, id_column: int) -> Tree:
    return Tree(_stamp(rev), root.path, parse_rows(_rows(listing), id_column), {}, source)


class Trees:
    """The baselines that have been issued in one workspace, and the hashes behind them."""

    def __init__(self, repositories: Repositories, launcher: Launcher, programs: Programs) -> None:
        self._repositories, self._launcher, self._programs = repositories, launcher, programs
        self._hashed: dict[str, dict[str, Hashed]] = {}
        self._blob_of_object: dict[str, str] = {}
        self._key = os.urandom(32)  # So that a `rev` confirms no guess at a secret's content.
        self._issued: OrderedDict[tuple[str, str], Tree] = OrderedDict()

    def issued(self, root: Root, baseline: Baseline) -> Tree:
        tree = self._issued.get((root.path, baseline.rev))
        if tree is None or tree.baseline != baseline:
            raise Refused("stale_baseline", "that baseline is not known; get one from host/status")
        return tree

    def _issue(self, tree: Tree) -> Tree:
        """The same content keeps its stamp."""
        key = tree.root, tree.baseline.rev
        tree = self._issued.setdefault(key, tree)
        self._issued.move_to_end(key)
        while len(self._issued) > _KEPT_BASELINES:
            (root, _), _ = self._issued.popitem(last=False)
            if all(other != root for other, _ in self._issued):
                self._hashed.pop(root, None)
        return tree

    def _repository(self, caller: Authority) -> Contents:
        if contents := self._repositories.contents(caller):
            return contents
        raise Refused("not_a_git_worktree", f"{caller.root.path} is not an ordinary Git checkout")

    async def committed(self, caller: Authority, commit: str = "HEAD") -> Tree:
        root, contents = caller.root, self._repository(caller)
        tree_id = await contents.tree_id(commit)
        rev = f"git:tree:{tree_id}"
        if known := self._issued.get((root.path, rev)):
            return self._issue(known)
        listing = await contents.list_tree(tree_id) if tree_id else b""
        return self._issue(
            await trio.to_thread.run_sync(_git_tree, root, contents, rev, listing, 2)
        )

    async def index(self, caller: Authority, file: str | None) -> Tree:
        contents = self._repository(caller)
        listing = await contents.list_index(file)
        return await trio.to_thread.run_sync(_git_tree, caller.root, contents, "index", listing, 1)

    async def _list_working(self, caller: Authority) -> tuple[bytes, str]:
        """The paths, and the hash by which Git names content here."""
        contents = self._repositories.contents(caller)
        if contents and await self._has_sandbox():
            return await contents.list_working(), await contents.hash_algorithm()
        options = "--no-config", "--files", "-0", "--hidden", "--no-require-git", "--glob=!.git"
        argv, env = [self._programs.require("rg"), *options], self._programs.environment()
        found = await processes.run(
            Command(argv, env, caller.root.path), seconds=_LISTING_SECONDS, limit=_MAX_LISTING_BYTES
        )
        if found.timed_out or found.stdout.truncated:
            raise Refused("too_many_files", "the files could not all be listed; ignore some")
        return bytes(found.stdout.head), "sha1"

    async def _has_sandbox(self) -> bool:
        """Without one neither Git nor any provider runs, but `host/status` can still say so."""
        try:
            await self._launcher.require_sandbox()
        except HostError:
            return False
        return True

    async def working(self, caller: Authority, also: Iterable[str] = ()) -> Tree:
        """The files that Git tracks or would add, and those of `also` even if it ignores them."""
        root, (listing, algorithm) = caller.root, await self._list_working(caller)
        known = self._hashed.get(root.path, {})

        def scan() -> Tree:
            paths = sorted({*_rows(listing), *also})
            hashed = self._hashed[root.path] = hash_all(root, paths, known, algorithm)
            blobs = {path: entry.blob for path, entry in hashed.items()}
            contents = os.fsencode("\0".join(f"{path}\0{blob}" for path, blob in blobs.items()))
            rev = hmac.digest(self._key, contents, "sha256").hex()
            objects = {path: entry.git_object for path, entry in hashed.items()}
            return Tree(_stamp(f"sha256:{rev}"), root.path, objects, blobs, None)

        return self._issue(await trio.to_thread.run_sync(scan))

    async def identify(self, tree: Tree, paths: Iterable[str]) -> None:
        """See that `tree.blobs` has these paths."""
        missing = [path for path in paths if path not in tree.blobs]
        if len(self._blob_of_object) > 2 * MAX_FILES:
            self._blob_of_object = {}
        known = self._blob_of_object
        if unknown := list({tree.objects[path] for path in missing} - known.keys()):
            assert tree.source, "a working tree has all of its blobs"
            digests = {name: hashlib.sha256() for name in unknown}
            await tree.source.stream_objects(unknown, lambda name, _size: digests[name].update)
            known |= {name: f"blob:sha256:{found.hexdigest()}" for name, found in digests.items()}
        tree.learn({path: known[tree.objects[path]] for path in missing})

    async def read(self, root: Root, tree: Tree, path: str) -> bytes | None:
        """None if it is too large or unreadable, or is no longer what the baseline says."""
        if not tree.on_disk:
            return (await self.read_committed(tree, [path], MAX_BLOB_BYTES)).get(path)
        with suppress(OSError):
            content = await trio.to_thread.run_sync(
                directories.read_file, root.fd, path, MAX_BLOB_BYTES
            )
            return content if blob_id(content) == tree.blobs[path] else None
        return None

    async def read_committed(self, tree: Tree, paths: list[str], limit: int) -> dict[str, bytes]:
        """The content of as many of the paths as fit in `limit` bytes, from one run of Git."""
        assert tree.source
        contents: dict[str, bytearray] = {}

        def begin(name: str, size: int) -> Receiver:
            nonlocal limit
            if size > min(limit, MAX_BLOB_BYTES):
                return len  # It is passed over.
            limit -= size
            return contents.setdefault(name, bytearray()).extend

        await tree.source.stream_objects(list({tree.objects[path] for path in paths}), begin)
        found = {p: bytes(contents[tree.objects[p]]) for p in paths if tree.objects[p] in contents}
        return {path: data for path, data in found.items() if blob_id(data) == tree.blobs[path]}
