"""The merge of a commit into the user's checkout, made so that a failure changes nothing.

Git merges in a scratch repository, with the user's settings and no hooks. Only a finished commit
is brought over, and the checkout is then moved forward to it. Merge drivers and filters never find
the user's Git directory writable.
"""

import os
import shlex
from typing import NamedTuple

import trio

from gateway.core.errors import Refused
from gateway.core.text import listed
from gateway.services.repo import config_entries, index_file, operations
from gateway.services.repo.config_entries import Entry
from gateway.services.repo.config_reader import UserConfigs
from gateway.services.repo.for_sandboxes import shared_mounts
from gateway.services.repo.git import SCRATCH, Git, complaint, output, split_rows
from gateway.services.repo.locks import busy, is_locked
from gateway.services.repo.pointers import Checkout
from gateway.services.repo.states import ChangedPath, GitStates, commit_of
from gateway.services.repo.user_config import why_withheld
from gateway.services.repo.worktrees import Worktrees
from gateway.system import nofollow
from gateway.system.reasons import Reason
from gateway.system.sandbox import Mount, guarded

_CONFLICT = 3
_CONFIG = "/.gatewayd-git/repository"
# These settings describe the user's repository, and would be wrong for the scratch one.
_NOT_FOR_SCRATCH = (
    "core.worktree",
    "core.bare",
    "core.repositoryformatversion",
    "core.sparsecheckout",
    "core.splitindex",
    "extensions.",
    "index.",
    "remote.",
)
_MERGE = f"""
common=$1 target=$2 onto=$3 source=$4 tip=$5 squash=$6
git init -q --template= --object-format="$7" .
for key in commit.gpgsign rerere.enabled submodule.recurse maintenance.auto core.sparsecheckout; do
    git config $key false
done
git config gc.auto 0
mkdir -p .git/info
printf '%s/objects\\n' "$common" >.git/objects/info/alternates
for file in shallow info/attributes; do
    if [ -f "$common/$file" ]; then cp "$common/$file" .git/$file; fi
done
git update-ref "$target" "$onto"
git symbolic-ref HEAD "$target"
name=$tip
if [ "$source" ] && [ "refs/heads/$source" != "$target" ]; then
    git update-ref "refs/heads/$source" "$tip"
    # The name is only for the message. One such as heads/main means another commit.
    if [ "$(git rev-parse --verify --end-of-options "$source")" = "$tip" ]; then name=$source; fi
fi
git read-tree HEAD
GIT_LITERAL_PATHSPECS=0 git ls-files -z ':(glob)**/.gitattributes' | git checkout-index -uz --stdin
if [ "$squash" ]; then set -- --ff --squash; else set -- --no-squash --commit --no-edit; fi
if ! git merge -q --no-autostash "$@" -- "$name" >&2; then
    git diff --name-only -z --diff-filter=U --cached >.git/conflicts
    if [ -s .git/conflicts ]; then cat .git/conflicts; exit {_CONFLICT}; fi
    exit 1
fi
if [ "$squash" ] && ! git diff --cached --quiet; then
    (echo "Merge $source, squashed"; echo; cat .git/SQUASH_MSG) | git commit -q --file - >&2
fi
git rev-parse HEAD
printf 'HEAD\\n^%s\\n^%s\\n' "$onto" "$tip" | git pack-objects -q --revs --local --stdout"""
_MOVE_FORWARD = """
git update-index -q --no-split-index --ignore-submodules --refresh || true
git read-tree --no-recurse-submodules -m -u "$@"
"""
_NUMBERS = 'git diff-tree -r -z --numstat --ignore-submodules=none "$@" --'


class Tip(NamedTuple):
    """Where a checkout's HEAD is."""

    branch: str | None
    commit: str | None


class Merged(NamedTuple):
    """A merge that has been made in a scratch repository, and is not yet in the user's."""

    commit: str
    objects: bytes  # A pack of those that the user lacks.
    is_unsigned: bool  # Although the user's settings ask for a signature.


class Merger:
    """The steps of a merge into one checkout of a workspace."""

    def __init__(
        self, git: Git, configs: UserConfigs, worktrees: Worktrees, workspace: str, root: str
    ) -> None:
        self._git, self._configs, self._worktrees = git, configs, worktrees
        self._workspace, self._checkout = workspace, worktrees.checkout(workspace, root)
        self._root, self.states = root, GitStates(git, self._checkout)

    async def tip(self) -> Tip:
        head, branches, *_ = await self.states.read(with_index=False)
        name = os.fsdecode(head)
        branch = name.removeprefix("refs/heads/") if name.startswith("refs/") else None
        return Tip(branch, commit_of(head, branches))

    async def require_clean(self) -> None:
        top, git_dir = self._checkout.top, self._checkout.git_dir
        unfinished = (*operations.FOLDERS, "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD")
        if any(os.path.lexists(f"{git_dir}/{name}") for name in unfinished):
            message = f"a merge or rebase is under way in {top}; finish or abort it first"
            raise Refused(Reason.UNCOMMITTED_WORK, message)
        options = "--porcelain", "-z", "-uno", "--no-renames", "--ignore-submodules=dirty"
        done = await self._worktrees.read_with_files(
            self._root, self._workspace, "status", *options
        )
        if names := [row[3:] for row in split_rows(output(done))]:
            message = f"{top} has uncommitted changes: {listed(names)}. Commit or stash them first"
            raise Refused(Reason.UNCOMMITTED_WORK, message)

    async def base_of(self, first: str, second: str) -> str | None:
        """The merge base of two commits. None if they have none."""
        done = await self._worktrees.read(self._root, self._workspace, "merge-base", first, second)
        return done.stdout.text.strip() if done.status == 0 else None

    async def line_counts(self, before: str, after: str) -> dict[str, tuple[int, int] | None]:
        """What each path gained and lost. None for a binary file."""
        env = {"GIT_DIR": self._checkout.git_dir, "GIT_WORK_TREE": "/tmp"}
        mounts = self._checkout.repository_mounts()
        listing = output(await self._git.script(mounts, "/", _NUMBERS, before, after, env=env))
        rows = (row.split("\t", 2) for row in split_rows(listing))
        return {path: None if more == "-" else (int(more), int(less)) for more, less, path in rows}

    async def merge_aside(self, target: Tip, source: Tip, *, squash: bool) -> Merged:
        assert target.commit and source.commit
        checkout = self._checkout
        users = await self._configs.read(checkout)
        config = users.for_merge
        mounts, env = await self._worktrees.as_the_user(checkout)
        own = [entry for entry in config.for_filters if not entry.key.startswith(_NOT_FOR_SCRATCH)]
        mounts.append(Mount("text", _CONFIG, content=config_entries.render(own)))
        env |= {"GIT_CONFIG_GLOBAL": _CONFIG, "GIT_EDITOR": "true"}
        arguments = (
            checkout.common,
            f"refs/heads/{target.branch}",
            target.commit,
            source.branch or "",
            source.commit,
            "yes" if squash else "",
            "sha1" if len(target.commit) == 40 else "sha256",
        )
        async with self._git.scratch() as (_, scratch):
            mounts = [*checkout.repository_mounts(), *mounts, scratch]
            done = await self._git.script(mounts, SCRATCH, _MERGE, *arguments, env=env)
        if done.status == _CONFLICT:
            paths = split_rows(bytes(done.stdout.head))
            raise Refused(
                Reason.MERGE_CONFLICT,
                f"it conflicts with {target.branch} in {listed(paths)}. Nothing was changed. Have "
                f"the agent run `git merge {shlex.quote(target.branch or '')}` and resolve that, "
                "or do so in its worktree, and then merge again"
                + _cause(users.withheld_merge_drivers),
            )
        if done.status != 0 or done.stdout.truncated:
            said = complaint(done) + _cause(users.withheld_filters)
            raise Refused(Reason.MERGE_FAILED, f"nothing was changed. Git says: {said}")
        line, _, pack = bytes(done.stdout.head).partition(b"\n")
        commit = line.decode()
        is_new = commit not in (target.commit, source.commit)
        is_unsigned = is_new and config_entries.is_true(config.last("commit.gpgsign"))
        return Merged(commit, pack, is_unsigned)

    async def take_in(self, merged: Merged) -> None:
        """Add the merge's objects to the user's repository. No ref leads to them yet."""
        if int.from_bytes(merged.objects[8:12], "big"):  # The pack's count of objects.
            await self.states.unpack(merged.objects)

    async def require_room_for(self, changes: list[ChangedPath]) -> None:
        """Refuse a merge that would overwrite untracked files.

        Git would overwrite an ignored file, such as the user's `.env`, without a word.
        """
        if names := await trio.to_thread.run_sync(_in_the_way, self._checkout, changes):
            raise Refused(
                Reason.UNCOMMITTED_WORK,
                f"the merge would overwrite {listed(names)}, which Git does not track in "
                f"{self._checkout.top}. Nothing was changed. Move that away first",
            )

    async def move_forward(self, target: Tip, commit: str, message: str) -> None:
        """Move the checkout to `commit`: the files, the index and then the branch.

        The caller must shield this from cancellation.
        """
        assert target.commit
        checkout, git_dir = self._checkout, self._checkout.git_dir
        mounts, env = await self._worktrees.as_the_user(checkout)
        env |= {"GIT_DIR": git_dir, "GIT_WORK_TREE": checkout.top}
        env["GIT_INDEX_FILE"] = f"{SCRATCH}/index"
        if is_locked(f"{git_dir}/index"):
            raise busy(f"{git_dir}/index")
        async with self._git.scratch() as (folder, scratch):
            version = await trio.to_thread.run_sync(index_file.copy_out, git_dir, folder / "index")
            tree = [*guarded(checkout.top, write=True), *shared_mounts(checkout, write=False)]
            try:
                done = await self._git.script(
                    [*tree, *mounts, scratch],
                    checkout.top,
                    _MOVE_FORWARD,
                    target.commit,
                    commit,
                    env=env,
                    holds_locks=True,
                )
                output(done)
                await trio.to_thread.run_sync(
                    index_file.install, folder / "index", git_dir, version
                )
                branch = os.fsencode(f"refs/heads/{target.branch}")
                await self.states.set_refs(
                    {branch: (target.commit.encode(), commit.encode())}, message
                )
            except Refused as error:
                raise Refused(
                    Reason.MERGE_FAILED,
                    f"{target.branch} was not moved to the merge, {commit[:12]}: {error}. Some "
                    f"files may have its content already; see `git status` in {checkout.top}",
                ) from None


def _cause(withheld: list[Entry]) -> str:
    return f". {why_withheld(withheld[0])}" if withheld else ""


def _in_the_way(checkout: Checkout, changes: list[ChangedPath]) -> list[str]:
    """Untracked things at the paths that are added, or at the folders above those."""
    leaving = {change.path for change in changes if change.status == "D"}
    found = {  # A submodule that becomes a file is deleted with all that is in it.
        change.path
        for change in changes
        if change.status == "T" and nofollow.names(f"{checkout.top}/{change.path}", 1)
    }
    for change in (change for change in changes if change.status == "A"):
        path = change.path
        if not change.is_gitlink:
            beneath = nofollow.walk_all(f"{checkout.top}/{path}", len(leaving) * 64 + 64)
            if beneath is None:  # It holds more than the tracked files that are leaving.
                found.add(path)
            files = (e.path for e in beneath or () if not e.is_dir(follow_symlinks=False))
            found |= {os.path.relpath(file, checkout.top) for file in files} - leaving
        while path:
            whole = f"{checkout.top}/{path}"
            if path not in leaving and nofollow.status(whole) and not nofollow.is_folder(whole):
                found.add(path)
            path = os.path.dirname(path)
    return sorted(found)
