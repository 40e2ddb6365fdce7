"""The inspection and removal of a fork whose agent is done."""

import os
import stat
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import trio

from gateway.core.errors import Refused
from gateway.core.policy import PathPolicy
from gateway.core.workspaces import Root
from gateway.services.repo import layout
from gateway.services.repo.for_sandboxes import shared_mounts
from gateway.services.repo.forks import MARK
from gateway.services.repo.git import AS_GATEWAYD, SCRATCH, Git, join_rows, output
from gateway.services.repo.merge import Tip
from gateway.services.repo.model import Worktree
from gateway.services.repo.private.service import PrivateDirectories
from gateway.services.repo.states import OBJECTS_ASIDE, GitStates
from gateway.services.repo.worktrees import Worktrees
from gateway.system import nofollow
from gateway.system.reasons import Reason
from gateway.system.sandbox import guarded

_COMMIT = f"""{OBJECTS_ASIDE}
git read-tree HEAD
git update-index --force-remove -z --stdin <{SCRATCH}/deleted
git update-index --add --remove --replace -z --stdin
commit=$(git commit-tree --no-gpg-sign -p HEAD -m "$1" "$(git write-tree)")
echo "$commit"
printf '%s\\n^HEAD\\n' "$commit" | git pack-objects -q --revs --local --stdout"""


class Uncommitted(NamedTuple):
    """The paths of a worktree that differ from its HEAD."""

    files: list[str]
    left_out: dict[str, str]  # Those that can go into no commit, each with what is lost.


class FinishedFork:
    """The worktree and branch of a fork that is to be merged or discarded.

    The user may have removed either since the fork was made, or made it anew.
    """

    def __init__(
        self, git: Git, worktrees: Worktrees, private: PrivateDirectories, made: Worktree
    ) -> None:
        self._git, self._worktrees, self._private = git, worktrees, private
        self._workspace, self.path, self.branch = made.repo_root, made.path, made.branch
        top = layout.top_level(made.repo_root) or ""
        self.root = made.path + made.repo_root.removeprefix(top)

    async def tip(self) -> Tip | None:
        """The HEAD of the worktree, once its sandboxes' Git work has come out.

        None if the worktree has been removed.
        """
        await self._private.settle(self.root, "inside")
        listed = await self._worktrees.listed(self._workspace)
        entry = next((entry for entry in listed if entry.path == self.path), None)
        if os.path.lexists(self.path) and not (entry and entry.ours):
            message = (
                f"{self.path} is no longer the worktree that gatewayd made, so it is left alone"
            )
            raise Refused(Reason.NOT_A_GIT_WORKTREE, message)
        if entry is None:
            return None
        return Tip(entry.branch, entry.head if entry.head.strip("0") else None)

    async def branch_commit(self) -> str | None:
        """The commit of the fork's branch. None if the branch has gone."""
        states = GitStates(self._git, self._worktrees.checkout(self._workspace, self._workspace))
        branches = (await states.read(with_index=False)).branches
        return branches.get(os.fsencode(f"refs/heads/{self.branch}"), b"").decode() or None

    async def reason_to_keep_branch(self) -> str | None:
        listed = await self._worktrees.listed(self._workspace)
        for entry in listed:
            if entry.branch == self.branch and entry.path != self.path:
                return f"it is checked out in {entry.path}"
        reflog = await self._worktrees.reflog_messages(self._workspace, self.branch)
        is_ours = reflog.rstrip("\n").rpartition("\n")[2].startswith(MARK)
        return None if is_ours else "its reflog does not show that gatewayd made it"

    async def uncommitted(self, gitlinks: Sequence[str]) -> list[str]:
        """The paths that `git status` lists, apart from these gitlinks."""
        if self._private.is_out_of_step(self.root):
            raise Refused(
                Reason.UNCOMMITTED_WORK,
                "some of its Git work has not come out of the sandbox; `gatewayd logs` says why",
            )
        if (rows := await self._worktrees.uncommitted(self._workspace, self.path)) is None:
            raise Refused(Reason.GIT_QUERY_FAILED, f"`git status` fails in {self.path}")
        but = await trio.to_thread.run_sync(self._still_gitlinks, gitlinks)
        return [row[3:] for row in rows if row[3:].removesuffix("/") not in but]

    def _still_gitlinks(self, gitlinks: Sequence[str]) -> set[str]:
        """Those of the paths at which no ordinary work lies now. It blocks."""

        def holds_work(path: str) -> bool:
            if not nofollow.is_folder(path):
                return os.path.lexists(path)
            return bool(nofollow.names(path, 1)) and not os.path.lexists(f"{path}/.git")

        return {path for path in gitlinks if not holds_work(f"{self.path}/{path}")}

    async def files_to_keep(self, policy: PathPolicy, max_file_bytes: int) -> Uncommitted:
        """The uncommitted files, without nested repositories and files over the limit."""
        found = Uncommitted(files=[], left_out={})
        if not os.path.isdir(self.path):
            return found
        rows = await self._worktrees.uncommitted(
            self._workspace, self.path, "--untracked-files=all"
        )
        if rows is None:
            raise Refused(Reason.GIT_QUERY_FAILED, f"`git status` fails in {self.path}")

        def sort_out() -> None:
            with closing(Root(self.path)) as root:
                for state, path in ((row[:2], row[3:]) for row in rows if not row.endswith("/")):
                    status = nofollow.status(f"{self.path}/{path}")
                    if state == "??" and policy.is_secret(root, path):
                        found.left_out[path] = "a secret"
                    elif status is None and "D" in state:
                        found.files.append(path)
                    elif status is None:
                        found.left_out[path] = "any change to it, since it cannot be read"
                    elif stat.S_ISDIR(status.st_mode):
                        if nofollow.status(f"{self.path}/{path}/.git"):
                            found.left_out[path] = "the changes in this submodule"
                    elif status.st_size <= max_file_bytes:
                        found.files.append(path)

        await trio.to_thread.run_sync(sort_out)
        deleted = {row[3:] for row in rows if row[1] == "D"}
        written = [path for path in found.files if path not in deleted]
        unfiltered = await self._worktrees.lacking_filter(self._workspace, self.path, written)
        files = [path for path in found.files if path not in unfiltered]
        return Uncommitted(files, found.left_out | unfiltered)

    async def commit_aside(self, paths: list[str], message: str) -> str:
        """Make a commit on top of HEAD that has these paths as they are. No ref leads to it yet."""
        checkout = self._worktrees.checkout(self._workspace, self.path)
        mounts, env = await self._worktrees.as_the_user(checkout)
        env |= {name.replace("COMMITTER", "AUTHOR"): value for name, value in AS_GATEWAYD.items()}
        env |= {"GIT_INDEX_FILE": f"{SCRATCH}/index", **AS_GATEWAYD}
        # Git refuses to look for a file beneath what has become a symlink.
        deleted = await trio.to_thread.run_sync(_missing, self.path, paths)
        names = join_rows(path for path in dict.fromkeys(paths) if path not in deleted)
        async with self._git.scratch() as (folder, scratch):
            await trio.Path(folder / "deleted").write_bytes(join_rows(deleted))
            mounts = [*guarded(self.path), *shared_mounts(checkout, write=False), *mounts, scratch]
            done = await self._git.script(mounts, self.path, _COMMIT, message, env=env, stdin=names)
        commit, _, pack = output(done).partition(b"\n")
        await GitStates(self._git, checkout).unpack(pack)
        return commit.decode()

    async def work_left(self, gitlinks: Sequence[str] = ()) -> str | None:
        """What removing the worktree would lose, apart from these gitlinks."""
        if not os.path.lexists(self.path):
            return None
        but = await trio.to_thread.run_sync(self._still_gitlinks, gitlinks)
        return await self._worktrees.work_in(self._workspace, self.path, but=but)

    async def remove(self, *, has_worktree: bool, branch_at: str | None) -> None:
        """Remove the worktree, and the branch if it is still at the commit `branch_at`."""
        async with self._worktrees.lock_for(self._workspace):
            if has_worktree:
                await self._worktrees.remove(self._workspace, self.path)
            for root in {self.path, self.root}:
                await self._private.forget(root)
            if branch_at:
                await self._worktrees.delete_branch(self._workspace, self.branch, branch_at)


def _missing(top: str, paths: list[str]) -> set[str]:
    return {path for path in paths if not nofollow.status(f"{top}/{path}")}
