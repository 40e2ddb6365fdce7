"""The repository service: what the other services may ask of a workspace's Git."""

import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from functools import partial

import trio

from gateway.core.audit import AuditLog
from gateway.core.authority import Authority
from gateway.core.errors import GatewayError, Refused
from gateway.core.grants import Grant
from gateway.core.registry import Registry
from gateway.core.settings import Settings
from gateway.core.state import State
from gateway.core.tasks import Tasks, open_tasks
from gateway.core.workspaces import Root
from gateway.services.notices import Notices, Place
from gateway.services.repo import for_sandboxes, index_file, layout, patches
from gateway.services.repo.config_reader import UserConfigs
from gateway.services.repo.contents import Contents, PrivateView, parse_rows
from gateway.services.repo.finished_forks import FinishedFork
from gateway.services.repo.for_sandboxes import GitPart
from gateway.services.repo.fork_plans import plan_fork
from gateway.services.repo.forks import Abandon, Forks
from gateway.services.repo.git import Git, split_rows
from gateway.services.repo.hazards import GitHazards, Start, note_start
from gateway.services.repo.ignored_files import IgnoredFiles
from gateway.services.repo.included_files import copy_included
from gateway.services.repo.merge import Merger
from gateway.services.repo.model import ForkRequest, Survey, Worktree
from gateway.services.repo.named_files import NamedFiles
from gateway.services.repo.patches import Pair
from gateway.services.repo.pointers import Checkout, Pointers
from gateway.services.repo.private.service import PrivateDirectories
from gateway.services.repo.private.settings import rights_of
from gateway.services.repo.states import GitStates
from gateway.services.repo.user_config import UserConfig
from gateway.services.repo.worktree_cleanup import survey
from gateway.services.repo.worktrees import Worktrees
from gateway.system.errors import HostError
from gateway.system.folder_events import FolderEvents
from gateway.system.launcher import Launcher
from gateway.system.paths import is_within
from gateway.system.sandbox import Mount, guarded

# What is said once for each workspace, by the kind of record that remembers it.
_SAID_ONCE = {
    "told-of-signing": "commits and tags made in a sandbox are unsigned, since your key is hidden "
    "from it",
    "told-of-submodules": "`submodule.recurse` is off in a sandbox, where submodules are read-only."
    " After a switch or merge there, run `git submodule update` outside",
}


class Repositories:
    """The repositories of all workspaces."""

    def __init__(
        self,
        settings: Settings,
        log: AuditLog,
        state: State,
        launcher: Launcher,
        pointers: Pointers,
        events: FolderEvents,
        notices: Notices,
        tasks: Tasks,
    ) -> None:
        self._settings, self._state, self._notices = settings, state, notices
        self._pointers, self._git = pointers, Git(settings, launcher)
        self._configs = UserConfigs(settings, self._git)
        self._worktrees = Worktrees(self._git, self._configs, pointers, settings.programs)
        self._forks = Forks(log, state, self._worktrees, tasks)
        self._private = PrivateDirectories(
            settings, log, self._git, self._configs, pointers, events, notices, tasks
        )

    @contextmanager
    def following(self, registry: Registry) -> Iterator[None]:
        with registry.observed_by(self._private):
            self._private.restore(registry.grants())
            yield

    def _checkout(self, authority: Authority) -> Checkout | None:
        return self._pointers.checkout(authority.grant.workspace.path, authority.root.path)

    @property
    def fork_prefix(self) -> str:
        """The prefix of the names of forks' branches."""
        return self._settings.config.agents.branch_prefix

    def carry_over(self, old: str, new: str) -> None:
        """Keep the believed pointers of a workspace that has moved.

        Call it before the workspace is added at its new path.
        """
        self._pointers.carry_over(old, new)

    def contents(self, authority: Authority) -> Contents | None:
        """The repository as seen from the caller's root. None for a root that is not in Git."""
        return self._contents(authority.grant, authority.root.path)

    def _contents(self, grant: Grant, root: str) -> Contents | None:
        if (checkout := self._pointers.checkout(grant.workspace.path, root)) is None:
            return None
        view = None
        if directory := self._private.used_by(grant):
            # A hook's `gatewayd check --staged` is about an index that has not come out yet.
            mounts = directory.sandbox_mounts(rights_of(grant), write=False)
            view = PrivateView(mounts, directory.git_dir)
        is_trusted = grant.rules.trusted
        return Contents(self._git, self._configs, checkout, root, view, is_trusted=is_trusted)

    async def tracked_paths(self, authority: Authority) -> list[str]:
        """The paths that Git tracks, relative to the root. There are none if Git cannot say."""
        with suppress(GatewayError, HostError):
            if contents := self.contents(authority):
                return await contents.tracked_paths()
        return []

    def branch_at(self, grant: Grant, directory: str) -> str:
        """The branch that a shell of the grant is on; empty outside Git, or when it is detached."""
        if grant.rules.trusted:
            top = layout.top_level(directory)
            return layout.branch(layout.git_directory(top)) if top else ""
        # A sandbox can make any path its own, and must learn nothing of the real one.
        if is_within(directory, grant.root.path):
            with suppress(Refused):
                if checkout := self._pointers.checkout(grant.workspace.path, directory):
                    private = self._private.used_by(grant)
                    is_its_own = private and private.checkout.top == checkout.top
                    return layout.branch(
                        private.git_dir if private and is_its_own else checkout.git_dir
                    )
        return ""

    async def for_sandbox(self, authority: Authority, *, sees_whole_root: bool) -> GitPart:
        """Git's part of a sandbox: the user's settings, and the Git directories.

        Only a sandbox that sees its whole root gets the directories.
        """
        root = authority.root.path
        checkout = None
        notices = []
        try:
            checkout = self._checkout(authority)
            if (
                checkout
                and checkout.top != root
                and not await self._is_part_of(authority.grant.workspace.path, root)
            ):
                if checkout.top != os.path.realpath(os.path.expanduser("~")):  # Dotfiles.
                    notices.append(f"Git does not work here: {checkout.top} tracks no file in it")
                checkout = None
        except Refused as error:
            notices.append(f"Git does not work here: {error}")
        config = UserConfig()
        with suppress(HostError):  # Git is not installed.
            config = await self._configs.read(checkout)
        files = NamedFiles(self._configs, config, checkout)
        named = await trio.to_thread.run_sync(
            files.for_sandbox, root, partial(_is_project_file, authority, checkout)
        )
        is_private = bool(checkout and (checkout.is_linked or checkout.top != root))
        mounts = named.mounts
        if not sees_whole_root:
            directories = []
        elif checkout is None:
            directories = guarded(f"{root}/.git") + for_sandboxes.bare_mounts(root)
        elif is_private:
            directories, empty = await self._private.prepare_for_launch(
                authority.grant, checkout, config, named
            )
            if empty:
                notices.append(
                    f"the submodule {empty[0]} is empty, and read-only here. To fill it, run "
                    "`git submodule update --init` outside the sandbox"
                )
            # Some folders of the user's Git directory are shown too, and may hold an included file.
            shown = [m.path for m in directories if m.kind == "read" and not m.source]
            directories += [
                Mount("text", file, content=text)
                for file, text in config.covers(checkout).items()
                if any(is_within(file, folder) for folder in shown)
            ]
        else:
            directories = for_sandboxes.shared_mounts(checkout, write=authority.rules.may_commit)
            if named.lfs_storage and not is_within(named.lfs_storage, checkout.common):
                directories += guarded(named.lfs_storage, write=authority.rules.may_commit)
            shown = [root, *(mount.path for mount in directories)]
            directories += [
                Mount("text", file, content=text) for file, text in config.covers(checkout).items()
            ]
            included = config.included_by_repository()
            mounts += [m for m in included if not any(is_within(m.path, place) for place in shown)]
        ignored = files.rules("core.excludesfile", "ignore")
        attributes = files.rules("core.attributesfile", "attributes")
        off = for_sandboxes.switched_off(config, checkout)
        notices += [*config.notices, *files.notices, *await self._say_once(authority, off)]
        return GitPart(
            directories=directories,
            is_private=is_private,
            other_mounts=mounts,
            programs=named.programs,
            notices=notices,
            config=config,
            ignored=ignored,
            attributes=attributes,
            switched_off=off,
        )

    async def config_covers(
        self, grant: Grant, replaced: Sequence[str], covers: Mapping[str, str]
    ) -> Mapping[str, str]:
        """`covers`, brought up to date for the `replaced` files that are the user's Git config."""
        with suppress(GatewayError, HostError):  # Then the old ones are better than none.
            checkout = self._pointers.checkout(grant.workspace.path, grant.root.path)
            if checkout and any(is_within(path, checkout.common) for path in replaced):
                config = await self._configs.read(checkout)
                others = {path: text for path, text in covers.items() if path not in config.files}
                return others | config.covers(checkout)
        return covers

    async def _is_part_of(self, workspace: str, root: str) -> bool:
        """Whether a root that lies in a larger checkout is given its history."""
        try:
            return self._private.exists(root) or await self._worktrees.tracks(workspace, root)
        except HostError:  # Git is not installed.
            return False

    async def _say_once(self, authority: Authority, switched_off: list[str]) -> list[str]:
        if not authority.rules.may_commit:
            return []
        workspace, notices = authority.grant.workspace.path, []
        for key in switched_off:
            kind = "told-of-signing" if key in for_sandboxes.SIGNING else "told-of-submodules"
            if not await self._state.find_record(kind, workspace):
                await self._state.put_record(kind, workspace, b"true")
                notices.append(_SAID_ONCE[kind])
        return notices

    async def bring_out(self, root: str) -> None:
        """Wait until the Git work of the root's sandboxes is in the user's repository.

        If it cannot get there, the user is told why.
        """
        await self._private.settle(root, "inside")

    async def bring_in(self, root: str) -> None:
        """Wait until the user's Git work is in the root's private Git directory."""
        await self._private.settle(root, "outside")

    async def note_start(self, workspace: str, root: str) -> Start | None:
        """How the root's Git directory is now, for `hazards`."""
        with suppress(Refused):
            if checkout := self._pointers.checkout(workspace, root):
                return await trio.to_thread.run_sync(note_start, checkout)
        return None

    def hazards(self, root: str, start: Start | None) -> GitHazards:
        return GitHazards(self._git, self._configs, root, start)

    async def index_entries(self, grant: Grant, paths: Sequence[str]) -> dict[str, str]:
        """The object ids of the files at and beneath these paths. Empty if Git cannot say."""
        with suppress(GatewayError, HostError):
            if contents := self._contents(grant, grant.root.path):
                rows = await contents.list_tracked(paths)
                return parse_rows(split_rows(rows), id_column=1)
        return {}

    def states(self, workspace: str) -> GitStates | None:
        """Access to the commits and refs that a workspace's worktrees share. None outside Git."""
        checkout = self._pointers.checkout(workspace, workspace)
        return GitStates(self._git, checkout) if checkout else None

    async def for_checkpoints(
        self, workspace: str, root: str
    ) -> tuple[GitStates | None, IgnoredFiles]:
        """The Git state and the ignore rules of a root.

        A root that merely lies in a checkout, or whose `.git` leads to a place that is not
        believed, has no Git state.
        """
        checkout = None
        with suppress(Refused):
            found = self._pointers.checkout(workspace, root)
            if found and (found.top == root or await self._is_part_of(workspace, root)):
                checkout = found
        ignored_files = IgnoredFiles(self._git, self._configs, checkout, root)
        return GitStates(self._git, checkout) if checkout else None, ignored_files

    async def branches_elsewhere(self, workspace: str, root: str) -> set[bytes]:
        """The full names of the branches that other worktrees are on."""
        top = layout.top_level(root)
        main, *linked = await self._worktrees.listed(workspace)
        is_linked = self._worktrees.checkout(workspace, root).is_linked
        others = [entry for entry in linked if entry.path != top] + ([main] if is_linked else [])
        return {os.fsencode(f"refs/heads/{entry.branch}") for entry in others if entry.branch}

    async def count_lines(self, pairs: Sequence[Pair]) -> list[tuple[int, int] | None]:
        return await patches.count_lines(self._git, pairs)

    async def patch(self, pairs: Sequence[Pair], *, binary: bool) -> bytes:
        return await patches.patch(self._git, pairs, binary=binary)

    def merger_for(self, owner: Authority, root: str) -> Merger:
        owner.require_owner("merging")
        return Merger(self._git, self._configs, self._worktrees, owner.grant.workspace.path, root)

    def fork(self, owner: Authority, worktree: Worktree) -> FinishedFork:
        owner.require_owner("merging or discarding a fork")
        return FinishedFork(self._git, self._worktrees, self._private, worktree)

    @asynccontextmanager
    async def forking(
        self, caller: Authority, name: str, source: str, request: ForkRequest
    ) -> AsyncIterator[tuple[Worktree, str]]:
        """Make a branch and a worktree. If the block fails or the daemon dies, both go.

        It yields the worktree, and the workspace's counterpart in it.
        """
        workspace = caller.grant.workspace.path
        await self.bring_out(layout.checkout_within(workspace, source) or source)
        worktree = await plan_fork(self._worktrees, caller, name, source, request, self.fork_prefix)
        root = worktree.path + workspace.removeprefix(layout.top_level(workspace) or "")
        async with self._forks.creating(worktree) as notices:
            _, ignored_files = await self.for_checkpoints(workspace, worktree.source_root)
            configured = self._settings.config.project(workspace).copy
            with closing(Root(worktree.source_root)) as original:
                notices.extend(
                    await copy_included(caller, ignored_files, original, root, configured)
                )
            yield worktree, root
        for text in notices:
            self._notices.report(Place(workspace, worktree.source_root), "fork.incomplete", text)

    async def undo_interrupted_forks(self, abandon: Abandon) -> None:
        await self._forks.undo_interrupted(abandon)

    async def survey_worktrees(
        self, owner: Authority, in_use: Callable[[], list[str]], *, clean: bool
    ) -> list[Survey]:
        owner.require_owner("listing and cleaning worktrees")
        workspace = owner.grant.workspace.path
        return await survey(
            self._worktrees, self._private, workspace, in_use, self.fork_prefix, clean=clean
        )


def _is_project_file(authority: Authority, checkout: Checkout | None, path: str) -> bool:
    workspace = authority.grant.workspace
    tops = [checkout.top] if checkout else []
    top = next((top for top in (workspace.path, *tops) if is_within(path, top)), None)
    if top is None or (checkout and is_within(path, checkout.common)):
        return False
    return not authority.policy.is_secret(workspace, os.path.relpath(path, top))


@asynccontextmanager
async def open_repositories(
    settings: Settings,
    log: AuditLog,
    registry: Registry,
    state: State,
    launcher: Launcher,
    events: FolderEvents,
    notices: Notices,
) -> AsyncIterator[Repositories]:
    pointers = Pointers(settings)
    for owner in registry.owners.values():
        try:
            pointers.opened(owner)
        except (GatewayError, OSError) as error:  # One workspace must not stop the others.
            log.report_fault(f"noting where the Git of {owner.root.path} is", error)
        with suppress(GatewayError, OSError):  # It may have gone, or be read-only.
            if checkout := pointers.checkout(owner.root.path, owner.root.path):
                for git_dir in {checkout.git_dir, *checkout.linked_git_directories()}:
                    index_file.clear_after_crash(git_dir)
    async with open_tasks(log) as tasks:
        repositories = Repositories(
            settings, log, state, launcher, pointers, events, notices, tasks
        )
        with registry.observed_by(pointers), repositories.following(registry):
            yield repositories
