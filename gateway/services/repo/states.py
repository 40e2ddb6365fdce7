"""A checkout's Git state, for checkpoints: reading HEAD, branches and the index, and setting them.

Reading changes nothing in the repository. Git never sees the working tree here, so no hook or
filter has anything to run on.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import trio

from gateway.services.repo import index_file, index_rows, operations
from gateway.services.repo.git import AS_GATEWAYD, SCRATCH, Git, output
from gateway.services.repo.index_rows import Rows
from gateway.services.repo.pointers import Checkout
from gateway.system import nofollow
from gateway.system.directories import signature
from gateway.system.processes import Finished

MAX_PACK_BYTES = 128 << 20
MAX_COMMITS = 1000  # The most that `GitStates.commits` lists.
_MAX_ENTRIES = 4096
_EMPTY_TREE = 'set -- "$(git hash-object -t tree /dev/null)" "$@"'
_READ = f"""
git rev-parse --git-dir >/dev/null
git symbolic-ref -q HEAD || git rev-parse --verify HEAD
git for-each-ref --format='%(refname) %(objectname)' refs/heads
printf '\\0'
[ "$1" ] || exit 0
{_EMPTY_TREE}
{index_rows.LIST}"""
# The list has ids of zeros and of submodules' commits too, which count as missing.
_PACK = f"""
base=$(git rev-parse -q --verify HEAD || git hash-object -t tree /dev/null)
{{ cat; git diff-index --cached "$base" | cut -d' ' -f4; git ls-files -u | cut -d' ' -f2; }} |
    git rev-list --objects --ignore-missing --missing=allow-any --stdin --not --remotes "$@" \\
    >/tmp/.gatewayd-objects
[ -s /tmp/.gatewayd-objects ] || exit 0
git pack-objects -q --window=0 --delta-base-offset --stdout </tmp/.gatewayd-objects \\
    >/tmp/.gatewayd-pack
[ "$(wc -c </tmp/.gatewayd-pack)" -le {MAX_PACK_BYTES} ]
cat /tmp/.gatewayd-pack"""
_SET_REFS = """
git update-ref --no-deref -m "$1" --stdin
case $2 in
"") ;;
refs/*) git symbolic-ref -m "$1" HEAD "$2" ;;
*) git update-ref --no-deref -m "$1" HEAD "$2" ;;
esac"""
# New objects go to the scratch folder, since the user's are read-only.
OBJECTS_ASIDE = f"""
mkdir {SCRATCH}/objects
export GIT_ALTERNATE_OBJECT_DIRECTORIES="$(git rev-parse --git-path objects)"
export GIT_OBJECT_DIRECTORY={SCRATCH}/objects"""


class State(NamedTuple):
    """A checkout's HEAD, branches, unfinished operations and index at one moment."""

    head: bytes  # The full name of a branch, or the id of a commit.
    branches: dict[bytes, bytes]
    operations: dict[str, operations.Unit]  # A merge or a rebase under way.
    index_listing: bytes | None  # For `index_rows.parse`, unless it was not asked for.


class Commit(NamedTuple):
    """The id and the subject line of a commit."""

    id: str
    subject: str


class ChangedPath(NamedTuple):
    """A path that differs between two commits."""

    path: str
    status: str  # A, D, M or T.
    is_gitlink: bool  # In either.


def commit_of(head: bytes, branches: Mapping[bytes, bytes]) -> str | None:
    """The commit that HEAD is at. None before a branch's first commit."""
    commit = branches.get(head) if head.startswith(b"refs/") else head
    return commit.decode() if commit else None


class GitStates:
    """The reader and writer of one checkout's Git state."""

    def __init__(self, git: Git, checkout: Checkout) -> None:
        self._git, self.checkout = git, checkout

    async def _run(
        self, script: str, *args: str, stdin: bytes = b"", write: bool = False
    ) -> Finished:
        checkout = self.checkout
        mounts = checkout.writable_mounts() if write else checkout.repository_mounts()
        env = {"GIT_DIR": checkout.git_dir, "GIT_WORK_TREE": "/tmp", **AS_GATEWAYD}
        env["GIT_INDEX_FILE"] = f"{checkout.git_dir}/index"
        return await self._git.script(
            mounts, "/", script, *args, env=env, stdin=stdin, holds_locks=write
        )

    def file_signatures(self) -> list[tuple[int, int, int, int]] | None:
        """The signatures of the files that hold the state. None if they are too many. It blocks."""
        git_dir, common = self.checkout.git_dir, self.checkout.common
        paths = [f"{git_dir}/{name}" for name in ("HEAD", "index", *operations.FOLDERS)]
        paths += [f"{common}/{name}" for name in ("packed-refs", "info/exclude", "config")]
        paths += [f"{folder}/{name}" for folder in (git_dir, common) for name in (".", "reftable")]
        heads = os.path.realpath(f"{self.checkout.lender_of_refs() or common}/refs/heads")
        paths += [heads, *(entry.path for entry in nofollow.walk(heads, _MAX_ENTRIES))]
        if len(paths) >= _MAX_ENTRIES:
            return None
        return [signature(os.stat(path)) for path in paths if os.path.exists(path)]

    def index_version(self) -> str:
        return index_file.version_of(self.checkout.git_dir)

    async def read(self, *, with_index: bool) -> State:
        listing = output(await self._run(_READ, "yes" if with_index else ""))
        refs, _, index = listing.partition(b"\0")
        head, *lines = refs.split(b"\n")[:-1]
        branches = {name: commit for name, _, commit in (row.rpartition(b" ") for row in lines)}
        found = await trio.to_thread.run_sync(operations.read, self.checkout.git_dir)
        under_way = {
            name: {path: content for path, content in unit.items() if path.isascii()}
            for name, unit in found.items()
            if unit and name != "ORIG_HEAD"
        }
        return State(head, branches, under_way, index if with_index else None)

    async def pack(self, commit: str | None, known: str | None) -> bytes | None:
        """A pack of what is staged, and of the history that neither `known` nor a remote has.

        None if that is over the limit, or cannot be read.
        """
        wanted = [f"{commit}\n" if commit else "", f"^{known}\n" if known else ""]
        others = ["main-worktree/HEAD"] if self.checkout.is_linked else []
        done = await self._run(_PACK, *others, stdin="".join(wanted).encode())
        return bytes(done.stdout.head) if done.status == 0 else None

    async def has(self, objects: Collection[str]) -> bool:
        """Whether the repository has these objects, with all that they lead to."""
        lines = "".join(f"{name}\n" for name in objects).encode()
        if b" missing\n" in output(await self._run("git cat-file --batch-check", stdin=lines)):
            return False  # With `--missing`, a later Git lets that pass below.
        check = "git rev-list --objects --quiet --missing=allow-promisor --stdin --not --all"
        return (await self._run(check, stdin=lines)).status == 0

    async def unpack(self, pack: bytes) -> None:
        output(await self._run("git index-pack --stdin", stdin=pack, write=True))

    async def set_refs(
        self,
        changes: Mapping[bytes, tuple[bytes | None, bytes | None]],
        message: str,
        head: bytes | None = None,
    ) -> None:
        """Move each ref from its first value to its second, all or none. None means no ref."""
        lines = [
            b"update %b %b %b\n" % (ref, new or b'""', old or b'""')
            for ref, (old, new) in changes.items()
        ]
        arguments = message, os.fsdecode(head or b"")
        output(await self._run(_SET_REFS, *arguments, stdin=b"".join(lines), write=True))

    async def keep(self, commits: Mapping[str, str]) -> None:
        """Make these refs, so that `git gc` spares their commits."""
        lines = [f"update {ref} {commit}\n" for ref, commit in commits.items()]
        await self._update_refs(lines)

    async def delete_refs(self, refs: Sequence[str]) -> None:
        await self._update_refs([f"delete {ref}\n" for ref in refs])

    async def _update_refs(self, lines: Sequence[str]) -> None:
        if lines:
            stdin = "".join(lines).encode()
            output(await self._run(_SET_REFS, "gatewayd", "", stdin=stdin, write=True))

    async def set_index(self, paths: set[bytes], rows: Rows) -> None:
        """Give these paths these rows, and leave all others as they are."""
        git_dir = self.checkout.git_dir
        id_length = len(output(await self._run("git hash-object -t tree /dev/null")).strip())
        async with self._git.scratch() as (folder, scratch):
            copy, tree = folder / "index", os.path.realpath(folder / "tree")

            def prepare() -> tuple[str, bytes]:
                _make_stand_ins(tree, rows)
                lines = index_rows.prepare_apply(copy, tree, paths, rows, id_length, refresh=False)
                return index_file.copy_out(git_dir, copy), lines

            version, lines = await trio.to_thread.run_sync(prepare)
            env = {"GIT_DIR": git_dir, "GIT_WORK_TREE": ".", "GIT_INDEX_FILE": f"{SCRATCH}/index"}
            mounts, script = self.checkout.repository_mounts(), OBJECTS_ASIDE + index_rows.APPLY
            output(
                await self._git.script(
                    [*mounts, scratch], f"{SCRATCH}/tree", script, env=env, stdin=lines
                )
            )
            await trio.to_thread.run_sync(index_file.install, copy, git_dir, version)

    async def set_operations(self, units: Mapping[str, operations.Unit]) -> None:
        for name, unit in units.items():
            await trio.to_thread.run_sync(operations.write, self.checkout.git_dir, name, unit)

    async def commits(self, after: str | None, until: str) -> list[Commit] | None:
        """The commits from `after` to `until`, oldest first.

        None if the repository has lost them.
        """
        log = (
            f"git log --no-show-signature --format='%H %<(200,trunc)%s' -n {MAX_COMMITS} \"$@\" --"
        )
        done = await self._run(log, until, *([f"^{after}"] if after else []))
        rows = (row.partition(" ") for row in reversed(done.stdout.text.split("\n")) if row)
        return None if done.status else [Commit(id, text.rstrip()) for id, _, text in rows]

    async def changed_paths(self, before: str | None, after: str) -> list[ChangedPath]:
        script = f'{_EMPTY_TREE}\ngit diff-tree -r -z --ignore-submodules=none "${{2:-$1}}" "$3" --'
        fields = os.fsdecode(output(await self._run(script, before or "", after))).split("\0")
        return [
            ChangedPath(path, row[-1], index_rows.GITLINK.decode() in row[1:].split()[:2])
            for row, path in zip(fields[::2], fields[1::2], strict=False)
        ]


def _make_stand_ins(tree: str, rows: Rows) -> None:
    """Make an empty file for each entry that is merely intended.

    Only `git add -N` makes such an entry, and it needs a file for that.
    """
    os.mkdir(tree)
    for row in (row for row in rows if row[:1] == b"N"):
        path, mode = os.fsdecode(index_rows.path_of(row)), index_rows.mode_of(row)
        if ".." not in path.split("/"):  # A sandbox may have written the index.
            with suppress(OSError):
                if mode == b"120000":
                    nofollow.link(f"{tree}/{path}", "stand-in")
                else:
                    nofollow.write(f"{tree}/{path}", b"", 0o700 if mode == b"100755" else 0o600)
