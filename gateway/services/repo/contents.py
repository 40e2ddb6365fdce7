"""Read-only queries of a repository: its lists of files, its objects, and what has changed."""

import hashlib
import os
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import trio

from gateway.core.errors import Refused, invalid_params
from gateway.services.repo import changed_paths, config_entries
from gateway.services.repo.changed_paths import Changed
from gateway.services.repo.config_reader import UserConfigs
from gateway.services.repo.for_sandboxes import as_the_user, read_daemon_settings, room_for_lfs
from gateway.services.repo.git import SECONDS, Git, complaint, split_rows
from gateway.services.repo.pointers import Checkout
from gateway.system import nofollow, processes
from gateway.system.paths import is_within
from gateway.system.reasons import Reason
from gateway.system.sandbox import Mount, guarded

_MAX_NAMED_PATHS = 256  # Above this it is quicker to list the whole index.
Receiver = Callable[[bytes | bytearray], object]
_EMPTY_TREE = "git hash-object -t tree /dev/null"
_RAW = "--raw -z --no-renames --no-abbrev --ignore-submodules=dirty"
_DIFF_TREES = f'git diff-tree -r {_RAW} "${{1:-$({_EMPTY_TREE})}}" "${{2:-$({_EMPTY_TREE})}}"'
_DIFF_INDEX = f"""
head=$(git rev-parse --verify --quiet HEAD || {_EMPTY_TREE})
git diff-index --cached --relative --ita-invisible-in-index {_RAW} "$head" --
"""
# `status` runs the filters that the config names, where they could read a secret and spell it out
# in which files count as changed. An agent may write that config, so this Git directory has the
# user's in its place.
_STATUS = """
mkdir /tmp/git
ln -s "$(git rev-parse --git-common-dir)"/* /tmp/git
ln -sf "$GIT_DIR"/index "$GIT_DIR"/sharedindex.* /tmp/git
rm -f /tmp/git/config /tmp/git/commondir /tmp/git/HEAD /tmp/git/refs /tmp/git/packed-refs
mkdir /tmp/git/refs
cat >/tmp/git/config
git rev-parse --verify --quiet HEAD >/tmp/git/HEAD || echo 'ref: refs/heads/none' >/tmp/git/HEAD
export GIT_DIR=/tmp/git
git status --porcelain=v2 -z --untracked-files=all --no-renames --ignore-submodules=dirty -- .
"""
_NOT_FOR_STATUS = (
    "core.worktree",
    "core.bare",
    "extensions.refstorage",
    "extensions.worktreeconfig",
)
# In a partial clone `cat-file` dies at an object that is missing, so it is asked only for the rest.
_CAT_PRESENT = """
git rev-list --objects --no-object-names --ignore-missing --missing=allow-any --stdin |
    git cat-file --batch
"""


def is_object(content: bytes, object_id: str) -> bool:
    algorithm = "sha1" if len(object_id) == 40 else "sha256"
    return hashlib.new(algorithm, b"blob %d\0" % len(content) + content).hexdigest() == object_id


def parse_rows(rows: Sequence[str], id_column: int) -> dict[str, str]:
    """The id of each regular file, by path, in the rows of a tree or of the index."""
    objects = {}
    for row in rows:
        head, _, path = row.partition("\t")
        if head.startswith("100"):  # Neither a symlink nor a submodule.
            objects[path] = head.split()[id_column]
    return objects


class PrivateView(NamedTuple):
    """The Git directory that a caller's sandboxes have in place of the user's."""

    mounts: list[Mount]
    git_dir: str  # Where it is on disk.


class Contents:
    """The repository as seen from one root. Paths are relative to that, and rows end in NUL.

    Git quotes what it cannot parse, and a symlink in `.git` can have it parse a secret. So its
    complaints are passed on only to a caller that `is_trusted`.
    """

    def __init__(
        self,
        git: Git,
        configs: UserConfigs,
        checkout: Checkout,
        root: str,
        private: PrivateView | None,
        *,
        is_trusted: bool,
    ) -> None:
        self._git, self._configs = git, configs
        self._checkout, self._root = checkout, root
        self._private, self._is_trusted = private, is_trusted
        # Named, so that Git looks for no other repository in what an agent can write.
        self._env = {"GIT_DIR": checkout.git_dir, "GIT_WORK_TREE": checkout.top}

    async def tree_id(self, commit: str) -> str:
        """The id of the root's tree in a commit. Empty before the first commit."""
        if os.path.lexists(f"{self._checkout.top}/.git/commondir"):
            raise Refused(
                Reason.NOT_A_GIT_WORKTREE, f"{self._root} is not an ordinary Git checkout"
            )
        done = await self._run("rev-parse", "--verify", "--quiet", f"{commit}:./")
        return "" if done.status == 1 else self._output(done).decode().strip()

    async def merge_base(self, name: str) -> str:
        """The commit at which HEAD parted from the branch, tag or commit `name`."""
        done = await self._run("merge-base", "--end-of-options", name, "HEAD")
        if done.status != 0:
            raise Refused(
                Reason.UNKNOWN_BASE,
                f"{name!r} names no commit that shares a history with HEAD here",
            )
        return self._output(done).decode().strip()

    async def list_tree(self, tree_id: str, paths: Sequence[str] | None = None) -> bytes:
        """The rows of a tree's files and folders: all of them, or at least those at `paths`."""
        which = ["-r", tree_id] if paths is None else [tree_id, "--", *paths]
        return self._output(await self._run("ls-tree", "--full-tree", "-tz", *which))

    async def changed_between(self, old_tree: str, new_tree: str) -> Changed:
        rows = self._output(await self._script(_DIFF_TREES, old_tree, new_tree))
        return await trio.to_thread.run_sync(changed_paths.from_diff, rows)

    async def changed_on_disk(self) -> Changed:
        """The paths that have changed since HEAD, as the user's `git status` sees them."""
        config = (await self._configs.read(self._checkout)).for_daemon
        mounts, env = await as_the_user(self._git, self._configs, self._checkout, read_only=True)
        own = [entry for entry in config.for_filters if entry.key not in _NOT_FOR_STATUS]
        if not self._is_trusted:
            own += config_entries.filters_turned_off(config.entries)
        async with room_for_lfs(self._git, self._configs, self._checkout) as room:
            done = await self._script(
                _STATUS,
                env=env | self._index_variables(None),
                also=mounts + room,
                stdin=os.fsencode(config_entries.render(own)),
            )
        prefix = f"{self._root}/".removeprefix(f"{self._checkout.top}/")
        rows = self._output(done)
        if done.stderr.truncated and "Permission denied" in done.stderr.text:
            raise Refused(Reason.GIT_QUERY_FAILED, "too many files are closed by their permissions")
        changed = await trio.to_thread.run_sync(changed_paths.from_status, rows, prefix)
        return changed_paths.from_warnings(done.stderr.text, prefix) | changed

    async def changed_in_index(self, file: str | None = None) -> Changed:
        """The paths that are staged.

        `file` is another index than the usual one, such as Git gives to a hook.
        """
        rows = self._output(await self._script(_DIFF_INDEX, env=self._index_variables(file)))
        return await trio.to_thread.run_sync(changed_paths.from_diff, rows)

    def _index_variables(self, file: str | None) -> dict[str, str]:
        # Git would take a file that it cannot see for an empty index, with nothing in it to deny.
        env, git_dir = {}, self._checkout.git_dir
        on_disk = self._private.git_dir if self._private else git_dir
        usual = f"{on_disk}/index"
        if file:
            env["GIT_INDEX_FILE"] = file = os.path.realpath(file)
            found = nofollow.status(on_disk + file.removeprefix(git_dir))
            if not (is_within(file, git_dir) and found and stat.S_ISREG(found.st_mode)):
                raise invalid_params(
                    "GIT_INDEX_FILE names no file in this checkout's Git directory"
                )
        elif os.path.islink(usual) and os.path.realpath(usual) not in self._checkout.elsewhere:
            raise Refused(Reason.GIT_QUERY_FAILED, f"{usual} is a symlink, which is not followed")
        return env

    async def list_working(self) -> bytes:
        """The files that Git tracks or would add."""
        mounts, env = await read_daemon_settings(self._configs, self._checkout)
        options = "-coz", "--exclude-standard"
        return self._output(await self._run("ls-files", *options, env=env, also=mounts))

    async def list_tracked(self, paths: Sequence[str]) -> bytes:
        """The index's rows for at least these paths. Empty if Git cannot read the index."""
        named = paths if len(paths) <= _MAX_NAMED_PATHS else ()
        return bytes((await self._run("ls-files", "--stage", "-z", "--", *named)).stdout.head)

    async def tracked_paths(self) -> list[str]:
        return split_rows(self._output(await self._run("ls-files", "-z")))

    async def stream_objects(
        self, ids: Sequence[str], begin: Callable[[str, int], Receiver]
    ) -> None:
        """Read objects in pieces, so that a large one costs no memory.

        `begin(id, size)` returns the function that takes an object's pieces. It is not called for
        an object that is missing, as many are in a partial clone.
        """
        starting = await self._git.start_script(self._mounts(), self._root, _CAT_PRESENT, self._env)
        async with starting as child, trio.open_nursery() as nursery:

            async def ask() -> None:
                with suppress(trio.BrokenResourceError):  # The reader finds that it has exited.
                    await child.stdin.send_all("".join(f"{name}\n" for name in ids).encode())
                child.stdin.close()

            nursery.start_soon(ask)
            buffer, wanted = bytearray(), set(ids)

            async def fill(*, may_end: bool = False) -> bool:
                with trio.move_on_after(SECONDS):
                    data = await child.stdout.receive_some(1 << 16)
                    buffer.extend(data)
                    if data or may_end:
                        return bool(data)
                raise Refused(Reason.GIT_QUERY_FAILED, "git could not read the baseline's objects")

            while buffer or await fill(may_end=True):
                while (end := buffer.find(b"\n")) < 0:
                    await fill()
                name, *_, size = buffer[:end].decode().split()
                if name not in wanted or not size.isdigit():
                    raise Refused(Reason.GIT_QUERY_FAILED, f"the object {name} is not a file's")
                del buffer[: end + 1]
                left, receive = int(size), begin(name, int(size))
                while len(buffer) <= left:
                    receive(buffer)
                    left -= len(buffer)
                    buffer.clear()
                    await fill()
                receive(buffer[:left])
                del buffer[: left + 1]

    def _mounts(self) -> list[Mount]:
        if self._private:
            return [*guarded(self._root), *self._private.mounts]
        return [*guarded(self._checkout.top), *self._checkout.repository_mounts()]

    async def _run(
        self, *args: str, env: Mapping[str, str] = {}, also: Sequence[Mount] = ()
    ) -> processes.Finished:
        mounts = [*self._mounts(), *also]
        return await self._git.run(mounts, self._root, *args, env={**self._env, **env})

    async def _script(
        self,
        script: str,
        *args: str,
        env: Mapping[str, str] = {},
        also: Sequence[Mount] = (),
        stdin: bytes = b"",
    ) -> processes.Finished:
        mounts, env = [*also, *self._mounts()], {**self._env, **env}
        return await self._git.script(mounts, self._root, script, *args, env=env, stdin=stdin)

    def _output(self, done: processes.Finished) -> bytes:
        if done.status != 0 or done.stdout.truncated:
            said = complaint(done) if self._is_trusted else "`git status` may say why"
            raise Refused(Reason.GIT_QUERY_FAILED, f"git failed: {said}")
        return bytes(done.stdout.head)


def file_is_object(path: str, object_id: str) -> bool:
    """Whether a file has the content of a Git object, apart from its line ends.

    A file of over 1 MiB counts as different. It blocks.
    """
    content = nofollow.read(path, 1 << 20)
    if content is None:
        return False
    return is_object(content, object_id) or is_object(content.replace(b"\r\n", b"\n"), object_id)
