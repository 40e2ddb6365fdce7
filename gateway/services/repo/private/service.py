"""The service that makes, mounts and removes the private Git directories of all roots."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import trio

from gateway.core.audit import AuditLog
from gateway.core.errors import GatewayError
from gateway.core.grants import Grant
from gateway.core.registry import GrantObserver
from gateway.core.settings import Settings
from gateway.core.tasks import Tasks
from gateway.services.notices import Notices
from gateway.services.repo.config_reader import UserConfigs
from gateway.services.repo.git import Git
from gateway.services.repo.named_files import NamedResources
from gateway.services.repo.pointers import Checkout, Pointers
from gateway.services.repo.private import objects
from gateway.services.repo.private import settings as private_settings
from gateway.services.repo.private.directory import PrivateDirectory
from gateway.services.repo.private.ledger import Ledger
from gateway.services.repo.private.sync import Sync
from gateway.services.repo.user_config import UserConfig
from gateway.services.repo.worktrees import LOCK_REASON, is_branch_of_fork
from gateway.system import nofollow
from gateway.system.directories import DirectoryId
from gateway.system.errors import HostError
from gateway.system.folder_events import FolderEvents
from gateway.system.kill import END_SECONDS
from gateway.system.paths import is_within, workspace_hash
from gateway.system.private_files import make_private_directory
from gateway.system.removal import remove_folder
from gateway.system.sandbox import Mount, guarded

# How long a revoke waits for the grant's work to come out. The sync then goes on by itself.
RELEASE_SECONDS = END_SECONDS - 2
MAX_EMPTY_SUBMODULES = 256  # Each is a mount. The rest are only watched.


@dataclass
class _InUse:
    sync: Sync
    grants: set[Grant] = field(default_factory=set)
    linked_hooks: Mapping[str, str] = field(default_factory=dict)


class PrivateDirectories(GrantObserver):
    """The private Git directories of all roots.

    Each is kept in step with the user's from a grant's first sandbox in its root until the last
    such grant ends.
    """

    def __init__(
        self,
        settings: Settings,
        log: AuditLog,
        git: Git,
        configs: UserConfigs,
        pointers: Pointers,
        events: FolderEvents,
        notices: Notices,
        tasks: Tasks,
    ) -> None:
        self._settings, self._log, self._git, self._configs = settings, log, git, configs
        self._pointers, self._events, self._notices, self._tasks = pointers, events, notices, tasks
        self._all = settings.paths.private_git_directories
        self._in_use: dict[str, _InUse] = {}
        self._locks: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()

    def _folder(self, root: str) -> Path:
        return self._all / workspace_hash(root)

    def _lock_for(self, root: str) -> trio.Lock:
        return self._locks.setdefault(root, trio.Lock())

    def exists(self, root: str) -> bool:
        return self._folder(root).exists()

    def holds_work(self, root: str) -> bool:
        """Whether a sandbox may have left something that is not in the user's repository."""
        return (self._folder(root) / "in-use").exists()

    def is_out_of_step(self, root: str) -> bool:
        """Whether something could not come out. Unlike `holds_work`, not merely while in use."""
        used = self._in_use.get(root)
        return used.sync.holds_work if used else self.holds_work(root)

    def used_by(self, grant: Grant) -> PrivateDirectory | None:
        used = self._in_use.get(grant.root.path)
        return used.sync.directory if used and grant in used.grants else None

    async def prepare_for_launch(
        self, grant: Grant, checkout: Checkout, config: UserConfig, named: NamedResources
    ) -> tuple[list[Mount], list[str]]:
        """Bring the directory of a grant's root up to date for a launch.

        Returns its mounts, and the empty submodules.
        """
        root, rights = grant.root.path, private_settings.rights_of(grant)

        async def prepare() -> tuple[list[Mount], list[str]]:
            async with self._lock_for(root):
                used = self._open(grant.workspace.path, root, checkout)
                used.grants.add(grant)
                used.linked_hooks = named.hooks
                sync = used.sync
                sync.ledger.lfs_storage = sync.directory.lfs_storage = named.lfs_storage
                try:
                    return await self._prepare(sync, rights, config, write=grant.rules.may_commit)
                finally:
                    if grant.ended:  # It may have been released before it was noted here.
                        self._tasks.spawn("releasing a Git directory", self.release, grant)

        return await self._tasks.run_to_completion("preparing a Git directory", prepare)

    async def _prepare(
        self, sync: Sync, rights: str, config: UserConfig, *, write: bool
    ) -> tuple[list[Mount], list[str]]:
        directory = sync.directory
        async with sync.lock:
            named = config.last("extensions.objectformat")
            sync.ledger.object_format = "sha256" if named and named.value == "sha256" else "sha1"
            await trio.to_thread.run_sync(directory.lay_out, sync.ledger.object_format)
            if not sync.ledger.head.outside:
                await sync.synchronize()
                prefix, chosen = self._settings.config.agents.branch_prefix, sync.ledger.chosen
                sync.ledger.made.update(_branch_of_fork(directory.checkout, chosen, prefix))
                sync.ledger.packs = objects.users_packs(directory)
                sync.ledger.store(directory.ledger_file)
        await sync.settle("inside", "outside")
        async with sync.lock:
            await sync.repair_after_gc()
            if write:
                directory.in_use.touch()
            hooks = self._in_use[directory.root].linked_hooks
            await private_settings.update(directory, rights, config, hooks)
            sync.rights.add(rights)
            private_settings.show_other_worktrees(directory, rights, sync.elsewhere)
        mounts = await trio.to_thread.run_sync(
            partial(directory.sandbox_mounts, rights, write=write)
        )
        top, empty = directory.checkout.top, []
        for path in sync.ledger.gitlinks[:MAX_EMPTY_SUBMODULES]:
            if is_within(f"{top}/{path}", directory.root):
                is_empty = not os.path.lexists(f"{top}/{path}/.git")
                mounts += guarded(f"{top}/{path}" if is_empty else f"{top}/{path}/.git")
                if is_empty:
                    empty.append(path)
        return mounts, empty

    def _open(self, workspace: str, root: str, checkout: Checkout) -> _InUse:
        folder, identity = self._folder(root), _identity(checkout)
        if used := self._in_use.get(root):
            if used.sync.ledger.identity == identity:
                return used
            self._in_use.pop(root).sync.close()
        make_private_directory(self._all)
        ledger = Ledger.load(folder / "ledger.json")
        if ledger and ledger.identity != identity:
            self._discard(folder)
            ledger = None
        ledger = ledger or Ledger(workspace, root, checkout.git_dir, identity)
        ledger.workspace = workspace
        directory = PrivateDirectory(self._git, folder, checkout, root)
        directory.lfs_storage = ledger.lfs_storage
        sync = Sync(
            directory, ledger, self._events, self._notices, self._tasks, self._update_settings
        )
        self._in_use[root] = used = _InUse(sync)
        after_each_try = partial(self._release_if_unused, used)
        self._tasks.spawn("following a Git directory", sync.follow, after_each_try)
        return used

    def _release_if_unused(self, used: _InUse) -> None:
        """Release a directory that no grant uses any more.

        One whose work could not come out is followed past its last grant, until that work has come
        out.
        """
        if not used.grants and not (used.sync.failure and _is_in_place(used.sync)):
            self._tasks.spawn("releasing a Git directory", self._release, used, None)

    async def _update_settings(self, sync: Sync) -> None:
        directory = sync.directory
        config = await self._configs.read(directory.checkout)
        if used := self._in_use.get(directory.root):
            for rights in list(sync.rights):
                await private_settings.update(directory, rights, config, used.linked_hooks)

    async def settle(self, root: str, *sides: str) -> None:
        if used := self._in_use.get(root):
            await used.sync.settle(*sides)

    async def release(self, grant: Grant) -> None:
        root = grant.root.path
        if not (used := self._in_use.get(root)) or grant not in used.grants:
            return
        with trio.move_on_after(RELEASE_SECONDS):
            await self._tasks.run_to_completion(
                "releasing a Git directory", partial(self._release, used, grant)
            )
            return
        used.sync.report("git.out_of_step", f"the work of {grant.name!r} is still on its way out")

    async def _release(self, used: _InUse, grant: Grant | None) -> None:
        sync, root = used.sync, used.sync.directory.root
        async with self._lock_for(root):
            used.grants.discard(grant)
            if self._in_use.get(root) is not used:
                return
            is_there = _is_in_place(sync)
            if used.grants:
                await sync.settle("inside")
                return
            try:
                if is_there:
                    await sync.finish()
                    if not sync.holds_work:
                        sync.directory.in_use.unlink(missing_ok=True)
            finally:
                async with sync.lock:
                    if not (is_there and sync.failure):
                        self._in_use.pop(root).sync.close()

    def restore(self, grants: list[Grant]) -> None:
        """Reopen the directories of live grants, and bring out what ended grants have left."""
        for folder in sorted(self._all.glob("*")):
            try:
                ledger = Ledger.load(folder / "ledger.json")
                if ledger and folder == self._folder(ledger.root):
                    self._restore(ledger, [g for g in grants if g.root.path == ledger.root])
                elif folder.suffix == ".old":
                    self._tasks.spawn("removing a Git directory", self._remove, folder)
            except (GatewayError, HostError, OSError) as error:  # One must not stop the others.
                self._log.report_fault(f"restoring the Git directory {folder}", error)

    def _restore(self, ledger: Ledger, grants: list[Grant]) -> None:
        folder = self._folder(ledger.root)
        users = {g for g in grants if (folder / "rights" / private_settings.rights_of(g)).exists()}
        if not os.path.exists(ledger.git_dir):
            # Without the folder above its repository, the disk may just not be mounted.
            is_mounted = os.path.exists(os.path.dirname(ledger.workspace))
            if is_mounted and not self.holds_work(ledger.root):
                self._discard(folder)
            return
        if not (users or self.holds_work(ledger.root)):
            return
        checkout = self._pointers.checkout(ledger.workspace, ledger.root)
        if checkout is None or _identity(checkout) != ledger.identity:
            return
        used = self._open(ledger.workspace, ledger.root, checkout)
        used.sync.directory.clear_after_crash()
        used.grants |= users
        used.sync.rights.update(map(private_settings.rights_of, users))
        if users:
            self._tasks.spawn("bringing Git into step", used.sync.settle, "inside", "outside")
        else:
            self._tasks.spawn("releasing a Git directory", self._release, used, None)

    async def forget(self, root: str) -> None:
        """Drop the directory of a root whose worktree has been removed."""
        async with self._lock_for(root):
            if used := self._in_use.pop(root, None):
                used.sync.close()
            if self.exists(root):
                self._discard(self._folder(root))

    def _discard(self, folder: Path) -> None:
        """Remove a directory. One that may hold work is only renamed."""
        holds_work = (folder / "in-use").exists()
        suffix = ".orphan" if holds_work else ".old"
        moved = folder.rename(folder.with_name(f"{folder.name}-{os.urandom(4).hex()}{suffix}"))
        if holds_work:
            self._log.warning("git.orphaned", target=str(moved))
        else:
            self._tasks.spawn("removing a Git directory", self._remove, moved)

    async def _remove(self, folder: Path) -> None:
        await remove_folder(self._settings.programs, str(folder))


def _is_in_place(sync: Sync) -> bool:
    return _identity(sync.directory.checkout) == sync.ledger.identity


def _identity(checkout: Checkout) -> str:
    """A string that tells a checkout from a later one at the same path.

    Git writes a worktree's `commondir` once, so its time serves. An inode number alone would not,
    since those are reused at once.
    """
    if checkout.is_linked:
        found = nofollow.status(f"{checkout.git_dir}/commondir")
        return f"{checkout.git_dir} {found.st_mtime_ns if found else None}"
    return f"{checkout.git_dir} {DirectoryId.at(checkout.git_dir)}"


def _branch_of_fork(checkout: Checkout, branch: str, prefix: str) -> list[str]:
    """A list with `branch` if a fork made it for this worktree, else an empty one.

    That branch stays the worktree's own when the user switches to another.
    """
    reason = nofollow.read(f"{checkout.git_dir}/locked", 256) or b""
    is_its_own = is_branch_of_fork(branch.removeprefix("refs/heads/"), checkout.top, prefix)
    return [branch] if reason.strip() == LOCK_REASON.encode() and is_its_own else []
