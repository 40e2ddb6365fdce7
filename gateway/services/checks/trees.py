"""Baselines: the working tree, the index or HEAD.

Git is asked only for lists and objects. `status` and `diff` would run the repository's filters.
"""

import hmac
import os
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import trio

from gateway.core.errors import Refused, invalid_params
from gateway.core.workspaces import Root
from gateway.services.checks.asp import Baseline, blob_id
from gateway.services.checks.hashing import Hashed, hash_all, hash_objects
from gateway.services.files.paths import is_clean
from gateway.system import directories, git, processes, repository
from gateway.system.command import Command
from gateway.system.paths import is_within
from gateway.system.programs import require_program
from gateway.system.timestamps import timestamp

MAX_FILES = 200_000
MAX_BLOB_BYTES = 4 << 20
_KEPT_BASELINES = 8


@dataclass(eq=False)
class Tree:
    baseline: Baseline
    root: str
    objects: dict[str, str]  # Git's id of each path's content.
    blobs: dict[str, str]  # Complete for a working tree; for Git's, filled in on demand.
    on_disk: bool

    def __post_init__(self) -> None:
        # No message can carry these paths, so no provider can judge a change to them.
        self.unnameable = {p: name for p, name in self.objects.items() if not is_clean(p)}
        for path in self.unnameable:
            del self.objects[path]
            self.blobs.pop(path, None)
        self._paths: dict[str, list[str]] = {}
        self.learn(dict(self.blobs))

    def learn(self, blobs: dict[str, str]) -> None:
        self.blobs.update(blobs)
        for path, blob in blobs.items():
            self._paths.setdefault(blob, []).append(path)

    def paths_of(self, blob: str) -> list[str]:
        return self._paths.get(blob, [])


def _stamp(rev: str) -> Baseline:
    return Baseline(rev, stamped_at=timestamp())


async def _output(command: Command, stdin: bytes = b"") -> bytes:
    done = await processes.run(
        command, seconds=git.SECONDS, limit=git.MAX_OUTPUT_BYTES, stdin=stdin
    )
    if done.status != 0 or done.stdout.truncated:
        raise Refused("git_query_failed", f"git failed: {done.stderr.text[:500].strip()}")
    return bytes(done.stdout.head)


def _rows(listing: bytes) -> list[str]:
    if listing.count(b"\0") > MAX_FILES:
        raise Refused("too_many_files", f"checks take at most {MAX_FILES} files; ignore some")
    return os.fsdecode(listing).split("\0")[:-1]


def _git_tree(root: Root, rev: str, listing: bytes, id_column: int) -> Tree:
    objects = {}
    for row in _rows(listing):
        head, _, path = row.partition("\t")
        if head.startswith("100"):  # Neither a symlink nor a submodule.
            objects[path] = head.split()[id_column]
    return Tree(_stamp(rev), root.path, objects, {}, False)


async def _require_own_index(root: Root, file: str) -> None:
    """Git would take a missing file for an empty index, in which there is nothing to deny."""
    found = await _output(git.command(root.path, "rev-parse", "--absolute-git-dir"))
    git_dir = os.fsdecode(found).removesuffix("\n")
    if not (is_within(os.path.realpath(file), git_dir) and os.path.isfile(file)):
        raise invalid_params("GIT_INDEX_FILE names no file in this checkout's Git directory")


async def _list_working(root: Root) -> tuple[bytes, str]:
    """The paths, and the hash by which Git names content here."""
    if repository.top_level(root.path):
        listing = await _output(git.command(root.path, "ls-files", "-coz", "--exclude-standard"))
        found = await git.plumbing(root.path, "rev-parse", "--show-object-format")
        return listing, "sha256" if "sha256" in found.stdout.text else "sha1"
    argv = [require_program("rg"), "--no-config", "--files", "-0", "--hidden", "--no-require-git"]
    found = await processes.run(
        Command(argv, cwd=root.path), seconds=git.SECONDS, limit=git.MAX_OUTPUT_BYTES
    )
    if found.timed_out or found.stdout.truncated:
        raise Refused("too_many_files", "the files could not all be listed; ignore some")
    return bytes(found.stdout.head), "sha1"


class Trees:
    """Those of one workspace."""

    def __init__(self) -> None:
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

    async def head(self, root: Root) -> Tree:
        top = repository.top_level(root.path)
        if top is None or os.path.lexists(f"{top}/.git/commondir"):
            raise Refused("not_a_git_worktree", f"{root.path} is not an ordinary Git checkout")
        found = await git.plumbing(root.path, "rev-parse", "--verify", "--quiet", "HEAD:./")
        tree_id = found.stdout.text.strip()  # Empty before the first commit.
        if known := self._issued.get((root.path, f"git:tree:{tree_id}")):
            return self._issue(known)
        listing = (
            await _output(git.command(root.path, "ls-tree", "--full-tree", "-rz", tree_id))
            if tree_id
            else b""
        )
        rev = f"git:tree:{tree_id}"
        return self._issue(await trio.to_thread.run_sync(_git_tree, root, rev, listing, 2))

    async def index(self, root: Root, file: str | None) -> Tree:
        command = git.command(root.path, "ls-files", "--stage", "-z")
        if file:
            await _require_own_index(root, file)
            command = command._replace(env={**(command.env or {}), "GIT_INDEX_FILE": file})
        return await trio.to_thread.run_sync(_git_tree, root, "index", await _output(command), 1)

    async def working(self, root: Root, also: Iterable[str] = ()) -> Tree:
        """The files that Git tracks or would add, and those of `also` even if it ignores them."""
        listing, algorithm = await _list_working(root)
        known = self._hashed.get(root.path, {})

        def scan() -> Tree:
            paths = sorted({*_rows(listing), *also})
            hashed = self._hashed[root.path] = hash_all(root, paths, known, algorithm)
            blobs = {path: entry.blob for path, entry in hashed.items()}
            contents = os.fsencode("\0".join(f"{path}\0{blob}" for path, blob in blobs.items()))
            rev = hmac.digest(self._key, contents, "sha256").hex()
            objects = {path: entry.git_object for path, entry in hashed.items()}
            return Tree(_stamp(f"sha256:{rev}"), root.path, objects, blobs, True)

        return self._issue(await trio.to_thread.run_sync(scan))

    async def identify(self, tree: Tree, paths: Iterable[str]) -> None:
        """See that `tree.blobs` has these paths."""
        missing = [path for path in paths if path not in tree.blobs]
        if len(self._blob_of_object) > 2 * MAX_FILES:
            self._blob_of_object = {}
        known = self._blob_of_object
        if unknown := list({tree.objects[path] for path in missing} - known.keys()):
            await hash_objects(tree.root, unknown, known)
        tree.learn({path: known[tree.objects[path]] for path in missing})

    async def read(self, root: Root, tree: Tree, path: str) -> bytes | None:
        """None if it is too large or unreadable, or is no longer what the baseline says."""
        content = None
        if tree.on_disk:
            with suppress(OSError):
                content = await trio.to_thread.run_sync(
                    directories.read_file, root.fd, path, MAX_BLOB_BYTES
                )
        else:
            command = git.command(root.path, "cat-file", "blob", tree.objects[path])
            done = await processes.run(command, seconds=git.SECONDS, limit=MAX_BLOB_BYTES)
            content = bytes(done.stdout.head)
        return content if content is not None and blob_id(content) == tree.blobs[path] else None
