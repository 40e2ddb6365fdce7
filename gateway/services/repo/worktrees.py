"""The Git commands that list, check out and remove worktrees, and fill their submodules.

Each runs in a sandbox.
"""

import errno
import os
import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import trio

from gateway.core.config import DEFAULT_BRANCH_PREFIX
from gateway.core.errors import Refused
from gateway.services.repo import changed_paths, config_entries, layout
from gateway.services.repo.config_reader import UserConfigs
from gateway.services.repo.for_sandboxes import (
    WORKTREE_SETTINGS,
    as_the_user,
    room_for_lfs,
    shared_mounts,
)
from gateway.services.repo.git import Git, complaint, join_rows, output, split_rows
from gateway.services.repo.pointers import Checkout, Pointers
from gateway.services.repo.user_config import why_withheld
from gateway.system import nofollow
from gateway.system.directories import DIRECTORY_FLAGS, read_file
from gateway.system.paths import is_within
from gateway.system.processes import Finished
from gateway.system.programs import Programs
from gateway.system.reasons import Reason
from gateway.system.removal import remove_folder
from gateway.system.sandbox import Mount, guarded

# Locked, or a `git worktree prune` that cannot see it would unregister it. It marks ours, too.
LOCK_REASON = "made by gatewayd"
MAX_DETAIL = 4096
HOLDS_REPOSITORY = "holds another repository"
# The index comes first, so that a recovery can tell half a checkout from work.
_CHECK_OUT = """
git read-tree HEAD
git read-tree --reset -u HEAD
if GIT_LITERAL_PATHSPECS=0 git ls-files ':(attr:filter=lfs)' | grep -q .; then
    git lfs ls-files || true
fi
"""
_UNFINISHED = ("rebase-merge", "rebase-apply", "sequencer", "MERGE_HEAD")

MAX_SUBMODULES = 256
_MAX_GITMODULES_BYTES = 1 << 20
_CLONED = "gatewayd-cloned"  # In its Git directory: what its refs were before any agent came.
_SUBMODULE_REFS = 'git --git-dir="$1" for-each-ref; git --git-dir="$1" rev-parse HEAD'
# The origin is set last, so that git-lfs takes its content from the local copy.
_CLONE_SUBMODULE = f"""
mkdir -p "${{1%/*}}"
git clone --quiet --no-checkout --separate-git-dir="$1" -- "$2" "$3"
git -C "$3" checkout --quiet --detach "$4"
if origin=$(git --git-dir="$2" config remote.origin.url); then
    git -C "$3" config remote.origin.url "$origin"
fi
git -C "$3" submodule --quiet init || true
{{ {_SUBMODULE_REFS}; }} >"$1/{_CLONED}"
"""
_SUBMODULES_ARE_UNTOUCHED = f"""
export GIT_WORK_TREE=/tmp
for git_dir; do
    set -- "$git_dir"
    {{ {_SUBMODULE_REFS}; }} | cmp -s - "$1/{_CLONED}"
done"""


def require_success(done: Finished, reason: Reason, **context: str) -> str:
    if done.status != 0:
        stdout, stderr = done.stdout.text[:MAX_DETAIL], done.stderr.text[:MAX_DETAIL]
        details = {"status": done.status, "stdout": stdout, "stderr": stderr, "context": context}
        raise Refused(
            reason, f"git failed ({reason.replace('_', ' ')}): {complaint(done)}", details
        )
    return done.stdout.text.rstrip("\n")


def _without_files(checkout: Checkout) -> list[Mount]:
    mounts, dot_git = shared_mounts(checkout, write=False), f"{checkout.top}/.git"
    if os.path.islink(dot_git) and not any(is_within(dot_git, mount.path) for mount in mounts):
        mounts.append(Mount("link", dot_git, checkout.git_dir))
    return mounts


class ListedWorktree(NamedTuple):
    """One entry of `git worktree list`. It is `ours` if gatewayd made it."""

    path: str
    branch: str | None
    head: str
    ours: bool


class Worktrees:
    """The Git commands on worktrees that forking, merging and cleaning are made of."""

    def __init__(
        self, git: Git, configs: UserConfigs, pointers: Pointers, programs: Programs
    ) -> None:
        self._git, self._configs, self._pointers, self._programs = git, configs, pointers, programs
        self._locks: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()
        self.under_way: set[str] = set()  # Made, and with no agent in them yet.

    def checkout(self, workspace: str, root: str) -> Checkout:
        if checkout := self._pointers.checkout(workspace, root):
            return checkout
        details = {"context": {"cwd": root}}
        raise Refused(Reason.NOT_A_GIT_WORKTREE, f"{root} is not in a Git checkout", details)

    def lock_for(self, workspace: str) -> trio.Lock:
        """The lock on changes to a repository.

        Git fails rather than waits when two commands change its files.
        """
        return self._locks.setdefault(workspace, trio.Lock())

    async def read(self, root: str, workspace: str, *args: str) -> Finished:
        """Run a read-only Git command without the working tree.

        A symlink in `.git` could otherwise have Git quote one of the tree's secrets.
        """
        checkout = self.checkout(workspace, root)
        return await self._git.run(_without_files(checkout), checkout.top, *args)

    async def read_with_files(
        self, root: str, workspace: str, *args: str, read_only: bool = True
    ) -> Finished:
        """Run a Git command that only reads. Without `read_only`, git-lfs may use its store."""
        checkout = self.checkout(workspace, root)
        mounts, env = await self.as_the_user(checkout, read_only=read_only)
        mounts = [*guarded(checkout.top), *shared_mounts(checkout, write=False), *mounts]
        async with room_for_lfs(self._git, self._configs, checkout) as room:
            return await self._git.run(mounts + room, root, *args, env=env)

    async def as_the_user(
        self, checkout: Checkout, *, read_only: bool = False
    ) -> tuple[list[Mount], dict[str, str]]:
        """The user's settings and filters. A filter finds no credential but its own."""
        config = (await self._configs.read(checkout)).for_daemon
        mounts, env = await as_the_user(self._git, self._configs, checkout, read_only=read_only)
        return mounts + config.flattened(checkout), env

    async def lacking_filter(self, workspace: str, path: str, files: list[str]) -> dict[str, str]:
        """Those of a worktree's files whose filter may not run, each with the reason."""
        checkout = self.checkout(workspace, path)
        withheld = {e.subsection: e for e in (await self._configs.read(checkout)).withheld_filters}
        if not (withheld and files):
            return {}
        mounts, env = await self.as_the_user(checkout, read_only=True)
        mounts = [*guarded(path), *shared_mounts(checkout, write=False), *mounts]
        command = "check-attr", "-z", "--stdin", "filter"
        done = await self._git.run(mounts, path, *command, env=env, stdin=join_rows(files))
        fields = split_rows(output(done))
        filters = zip(fields[::3], fields[2::3], strict=True)
        return {file: why_withheld(withheld[name]) for file, name in filters if name in withheld}

    async def has_other_filter_than_lfs(self, root: str, workspace: str) -> bool:
        config = await self._configs.read(self.checkout(workspace, root))
        return bool(config_entries.filters_turned_off(config.entries))

    async def status_before_fork(self, root: str, workspace: str, *, is_trusted: bool) -> Finished:
        """Run `git status`, but not in nested repositories, whose filters an agent can set."""
        config = await self._configs.read(self.checkout(workspace, root))
        off = [] if is_trusted else config_entries.filters_turned_off(config.entries)
        settings = [word for entry in off for word in ("-c", f"{entry.key}={entry.value}")]
        options = "--porcelain", "--untracked-files=normal", "--ignore-submodules=dirty"
        return await self.read_with_files(root, workspace, *settings, "status", *options, "--", ".")

    async def change(self, workspace: str, *args: str, also: Sequence[Mount] = ()) -> Finished:
        """Run a Git command that changes the repository.

        Most of `.git` is writable to it, so this is only for commands that run no filter.
        """
        checkout = self.checkout(workspace, workspace)
        mounts = [*_without_files(checkout), *checkout.writable_mounts(), *also]
        # Relative paths need an extension in the config, which Git cannot write here.
        absolute = "-c", "worktree.useRelativePaths=false"
        return await self._git.run(mounts, checkout.top, *absolute, *args)

    async def tracks(self, workspace: str, root: str) -> bool:
        """Whether a folder of a larger checkout is a part of it, and does not merely lie there."""
        top = self.checkout(workspace, root).top
        if is_within(os.path.realpath(Path.home()), top):  # A repository of dotfiles.
            return False
        listed = await self.read(root, workspace, "ls-files", "--", os.path.relpath(root, top))
        return bool(listed.stdout.total)

    async def listed(self, workspace: str) -> list[ListedWorktree]:
        """The repository's worktrees, with the main checkout first."""
        done = await self.read(workspace, workspace, "worktree", "list", "--porcelain")
        found = []
        for block in require_success(done, Reason.NOT_A_GIT_WORKTREE, cwd=workspace).split("\n\n"):
            fields = dict(line.partition(" ")[::2] for line in block.split("\n"))
            branch = fields.get("branch", "").removeprefix("refs/heads/") or None
            ours = fields.get("locked") == LOCK_REASON
            found.append(
                ListedWorktree(fields.get("worktree", ""), branch, fields.get("HEAD", ""), ours)
            )
        return found

    async def reflog_messages(self, workspace: str, branch: str) -> str:
        """The messages in a branch's reflog, one on each line, newest first."""
        log = "log", "--walk-reflogs", "--no-show-signature", "--format=%gs"
        done = await self.read(workspace, workspace, *log, f"refs/heads/{branch}", "--")
        return done.stdout.text

    async def uncommitted(self, workspace: str, path: str, *more: str) -> list[str] | None:
        """The rows of `git status`, and one for each path that it cannot read. None if it fails."""
        options = "--porcelain", "-z", "--untracked-files=normal", "--ignore-submodules=none"
        done = await self.read_with_files(
            path, workspace, "status", *options, "--no-renames", *more
        )
        if done.status != 0 or done.stdout.truncated or done.stderr.truncated:
            return None
        closed = changed_paths.from_warnings(done.stderr.text, "")
        unread = [
            f" M {name}" if state.on_disk else f"?? {name}/" for name, state in closed.items()
        ]
        return unread + split_rows(bytes(done.stdout.head))

    async def work_in(
        self, workspace: str, path: str, *, unused: bool = False, but: Container[str] = ()
    ) -> str | None:
        """What removing the folder would lose, `but` for changes to some paths.

        In an `unused` one an ignored file is work, and a missing or half-written one is not.
        """
        # An agent can write the list of worktrees, so it may name any folder.
        linked = layout.linked_worktree(path)
        if linked is None or layout.main_checkout(path) != layout.top_level(workspace):
            return "not a worktree of this repository"
        if any(os.path.lexists(f"{linked.git_dir}/{name}") for name in _UNFINISHED):
            return "unfinished merge or rebase"
        nested = await trio.to_thread.run_sync(_repositories_in, path)
        modules = f"{linked.git_dir}/modules"
        if nested is None or not await _submodules_are_untouched(self._git, modules, nested):
            return HOLDS_REPOSITORY
        options = ["--ignored"] if unused else []
        found = await self.uncommitted(workspace, path, *options)
        rows = [row for row in found or () if row[3:].removesuffix("/") not in but]
        if unused:
            rows = [row for row in rows if not row.startswith(" D ")]
            cut_short = os.path.lexists(f"{linked.git_dir}/index.lock")  # The checkout held it.
            while cut_short and rows and await self._is_half_written(workspace, path, rows[-1]):
                rows.pop()
        if found is None or rows:
            return "uncommitted changes"
        index = await self.read_with_files(path, workspace, "ls-files", "-v", "-z")
        unwatched = re.findall(rb"(?:^|\0)[a-zS] ([^\0]+)", index.stdout.head)
        present = (os.path.lexists(f"{path}/{os.fsdecode(name)}") for name in unwatched)
        if index.status != 0 or await trio.to_thread.run_sync(any, present):
            return "files that Git is told not to check"
        return None

    async def _is_half_written(self, workspace: str, path: str, row: str) -> bool:
        """Whether the file in a row of `git status` is only the start of what a checkout writes."""
        state, name = row[:3], row[3:]
        if state != " M ":
            return False
        command = "cat-file", "--filters", f"HEAD:{name}"
        whole = await self.read_with_files(path, workspace, *command, read_only=False)
        return whole.status == 0 and await trio.to_thread.run_sync(
            _falls_short_of, whole.stdout.head, path, name
        )

    async def check_out(self, workspace: str, path: str, branch: str) -> list[str]:
        """Write a new worktree's files and submodules. Returns notices for the user."""
        checkout = self.checkout(workspace, path)
        mounts, env = await self.as_the_user(checkout)
        git_dir = checkout.git_dir
        mounts = [
            *guarded(path, write=True),
            *shared_mounts(checkout, write=False),
            *guarded(git_dir, write=True),
            *(mount for name in WORKTREE_SETTINGS for mount in guarded(f"{git_dir}/{name}")),
            *mounts,
        ]
        done = await self._git.script(mounts, path, _CHECK_OUT, env=env)
        require_success(done, Reason.WORKTREE_CREATE_FAILED, path=path, branch=branch)
        notices = await _fill_submodules(
            self._git, checkout, self.checkout(workspace, workspace), mounts, env
        )
        if withheld := (await self._configs.read(checkout)).withheld_filters:
            notices.append(f"in {path}, {why_withheld(withheld[0])}")
        if pointers := re.findall(r"^\w+ - (.*)$", done.stdout.text, re.MULTILINE):
            notices.append(
                f"{len(pointers)} LFS files in {path}, such as {pointers[0]}, are only pointers, "
                "since their content is not on this machine. Run `git lfs pull` there"
            )
        return notices

    async def remove_folder(self, path: str) -> None:
        await remove_folder(self._programs, path)

    async def remove(self, workspace: str, path: str) -> None:
        await self.remove_folder(path)
        done = await self.change(workspace, "worktree", "remove", "--force", "--force", "--", path)
        require_success(done, Reason.WORKTREE_ROLLBACK_FAILED, path=path)

    async def delete_branch(self, workspace: str, branch: str, commit: str) -> None:
        """Delete a branch, if it is still at `commit` and nobody has it checked out."""
        if all(entry.branch != branch for entry in await self.listed(workspace)):
            delete = "update-ref", "--no-deref", "-d", f"refs/heads/{branch}", commit
            done = await self.change(workspace, *delete)
            require_success(done, Reason.BRANCH_ROLLBACK_FAILED, branch=branch)


def _falls_short_of(whole: bytearray, root: str, name: str) -> bool:
    folder = os.open(root, DIRECTORY_FLAGS)
    try:
        return whole.startswith(read_file(folder, name, len(whole) - 1))
    except OSError:
        return False
    finally:
        os.close(folder)


def _repositories_in(root: str) -> list[str] | None:
    """The nested repositories in a worktree, or None if a folder is too deep to look into.

    Their commits are in no branch of ours, and `git status` is silent if one is ignored or added.
    """
    found, folders = [], [root]
    while folders:
        trio.from_thread.check_cancelled()
        folder = folders.pop()
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name == ".git":
                        if folder != root:
                            found.append(folder)
                    elif entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                return None
    return found


def is_branch_of_fork(branch: str, path: str, prefix: str) -> bool:
    """Whether a branch has the name that a fork gives to that of the worktree at `path`.

    A prefix such as `feature/` is also on the user's branches, so the rest must match too.
    """
    return branch.startswith(DEFAULT_BRANCH_PREFIX) or branch == prefix + os.path.basename(path)


async def _fill_submodules(
    git: Git, fork: Checkout, source: Checkout, mounts: Sequence[Mount], env: Mapping[str, str]
) -> list[str]:
    """Give a fork its submodules, from the copies that this machine has.

    Returns a notice for each that stays empty. `mounts` let Git write the fork.
    """
    env = {**env, "GIT_ALLOW_PROTOCOL": "file"}
    notices = []
    checkouts = [(fork.top, fork.git_dir, [source.git_dir, source.common])]
    for top, git_dir, lenders in checkouts:  # It grows as it goes.
        for path, name, commit in await _submodules_in(git, top, mounts, env):
            folder, target = f"{top}/{path}", f"{git_dir}/modules/{name}"
            copies = [f"{lender}/modules/{name}" for lender in lenders]
            copies.append(f"{source.top}{folder.removeprefix(fork.top)}/.git")
            copy = next((c for c in copies if nofollow.status(f"{c}/HEAD")), None)
            why = "this machine has no copy of it"
            if len(checkouts) > MAX_SUBMODULES:
                why = f"a fork gets at most {MAX_SUBMODULES}"
            elif copy:
                done = await git.script(
                    [*mounts, *guarded(copy)],
                    top,
                    _CLONE_SUBMODULE,
                    target,
                    copy,
                    folder,
                    commit,
                    env=env,
                )
                if done.status == 0:
                    checkouts.append((folder, target, [copy]))
                    continue
                why = complaint(done)
                for made in (target, *(f"{folder}/{n}" for n in nofollow.names(folder, 1 << 16))):
                    nofollow.remove(made)
            notices.append(
                f"the submodule {folder} is empty: {why}. To fill it, run "
                f"`git submodule update --init` in {top}, outside the sandbox"
            )
    return notices


async def _submodules_in(
    git: Git, top: str, mounts: Sequence[Mount], env: Mapping[str, str]
) -> list[tuple[str, str, str]]:
    """The path, name and commit of each submodule that is checked out as a folder."""
    if not (content := nofollow.read(f"{top}/.gitmodules", _MAX_GITMODULES_BYTES)):
        return []
    parsed = await git.parse_config("--file", "-", content=content)
    names = {
        entry.value: entry.key.removeprefix("submodule.").removesuffix(".path")
        for entry in config_entries.parse(parsed.stdout.head)
        if entry.key.startswith("submodule.") and entry.key.endswith(".path")
    }
    index = await git.run(mounts, top, "ls-files", "--stage", "-z", env=env)
    found = []
    for row in os.fsdecode(bytes(index.stdout.head)).split("\0"):
        if row.startswith("160000 "):
            head, _, path = row.partition("\t")
            name = names.get(path, path)
            is_plain = os.path.normpath(f"/{name}") == f"/{name}" and not name.startswith("/")
            if is_plain and nofollow.is_folder(f"{top}/{path}"):
                found.append((path, name, head.split()[1]))
    return found


async def _submodules_are_untouched(git: Git, modules: str, nested: list[str]) -> bool:
    """Whether a worktree holds only repositories from `_fill_submodules`, with no new commit."""
    git_dirs = [layout.follow_pointer(folder, ".git", "gitdir: ") or "/" for folder in nested]
    if not all(is_within(git_dir, modules) for git_dir in git_dirs):
        return False
    folders = [modules]
    for folder in folders:  # One may have lost its files. A name such as `libs/a` has two levels.
        for name in nofollow.names(folder, MAX_SUBMODULES):
            path = f"{folder}/{name}"
            if not any(is_within(git_dir, path) for git_dir in git_dirs):
                return False
            folders.append(f"{path}/modules" if path in git_dirs else path)
    if not git_dirs:
        return True
    return (
        await git.script(guarded(modules), "/", _SUBMODULES_ARE_UNTOUCHED, *git_dirs)
    ).status == 0
