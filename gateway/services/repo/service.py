"""The repository service: what the other services may ask of a workspace's Git."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from gateway.core.audit import AuditLog
from gateway.core.authority import Authority
from gateway.core.errors import GatewayError, Refused
from gateway.core.grants import Grant
from gateway.core.registry import Registry
from gateway.core.settings import Settings
from gateway.core.state import State
from gateway.core.tasks import Tasks, open_tasks
from gateway.services.repo import for_sandboxes, layout
from gateway.services.repo.cleaning import survey
from gateway.services.repo.contents import Contents
from gateway.services.repo.fork_plans import plan_fork
from gateway.services.repo.forks import Forks
from gateway.services.repo.git import Git
from gateway.services.repo.model import ForkRequest, Survey, Worktree
from gateway.services.repo.pointers import Checkout, Pointers
from gateway.services.repo.worktrees import Worktrees
from gateway.system.errors import HostError
from gateway.system.launcher import Launcher
from gateway.system.paths import is_within
from gateway.system.sandbox import Mount


class Repositories:
    """The repositories of all workspaces."""

    def __init__(
        self,
        settings: Settings,
        log: AuditLog,
        state: State,
        launcher: Launcher,
        pointers: Pointers,
        tasks: Tasks,
    ) -> None:
        self._pointers, self._git = pointers, Git(settings, launcher)
        self._worktrees = Worktrees(self._git, settings.programs)
        self._forks = Forks(log, state, self._worktrees, tasks)

    def _checkout(self, authority: Authority) -> Checkout | None:
        return self._pointers.checkout(authority.grant.workspace.path, authority.root.path)

    def contents(self, authority: Authority) -> Contents | None:
        """None for a root that is not in Git."""
        if (checkout := self._checkout(authority)) is None:
            return None
        root, is_trusted = authority.root.path, authority.rules.trusted
        return Contents(self._git, checkout, root, quotes_git=is_trusted)

    async def tracked_paths(self, authority: Authority) -> list[str]:
        """Relative to the root. There are none if Git cannot say."""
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
                    return layout.branch(checkout.git_dir)
        return ""

    def sandbox_mounts(self, authority: Authority) -> list[Mount]:
        """The Git directories, for a sandbox that can read its whole root."""
        root, workspace = authority.root.path, authority.grant.workspace.path
        return for_sandboxes.git_mounts(root, workspace, write=authority.rules.may_commit)

    async def sandbox_environment(self, authority: Authority, masked: list[str]) -> dict[str, str]:
        """The variables that give Git in a sandbox the user's name, and have it ignore masks."""
        config = authority.grant.directory.path / "gitconfig"
        ignore_file = for_sandboxes.write_ignore_file(authority.grant, masked)
        if not config.exists():
            checkout, users = None, {}
            with suppress(GatewayError):
                checkout = self._checkout(authority)
            with suppress(HostError):  # Git is not installed.
                users = await self._git.user_settings(checkout, for_sandboxes.PASSED_ON)
            for_sandboxes.write_config(config, ignore_file, users)
        return {"GIT_CONFIG_SYSTEM": str(config)}

    @asynccontextmanager
    async def forking(
        self, caller: Authority, name: str, source: str, request: ForkRequest
    ) -> AsyncIterator[Worktree]:
        """Make a branch and a worktree. If the block fails or the daemon dies, both go."""
        worktree = await plan_fork(self._worktrees, caller, name, source, request)
        async with self._forks.creating(worktree):
            yield worktree

    async def undo_interrupted_forks(self, in_use: set[str]) -> None:
        await self._forks.undo_interrupted(in_use)

    async def survey_worktrees(
        self, owner: Authority, in_use: Callable[[], list[str]], *, clean: bool
    ) -> list[Survey]:
        owner.require_owner("listing and cleaning worktrees")
        return await survey(self._worktrees, owner.grant.workspace.path, in_use, clean=clean)


@asynccontextmanager
async def open_repositories(
    settings: Settings, log: AuditLog, registry: Registry, state: State, launcher: Launcher
) -> AsyncIterator[Repositories]:
    pointers = Pointers(settings)
    for owner in registry.owners.values():
        try:
            pointers.opened(owner)
        except (GatewayError, OSError) as error:  # One workspace must not stop the others.
            log.report_fault(f"noting where the Git of {owner.root.path} is", error)
    async with open_tasks(log) as tasks:
        with registry.followed_by(pointers):
            yield Repositories(settings, log, state, launcher, pointers, tasks)
