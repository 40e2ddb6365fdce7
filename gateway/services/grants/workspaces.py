"""The workspaces: adding, finding and removing them, and recognizing one that has moved."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import trio

from gateway.core.audit import AuditLog
from gateway.core.errors import NotFound, Refused
from gateway.core.grants import Grant, Tally
from gateway.core.host_policy import HostPolicy
from gateway.core.registry import Registry
from gateway.core.settings import Settings
from gateway.core.state import State
from gateway.services.history.service import History
from gateway.services.memory.service import Memories
from gateway.services.repo import layout
from gateway.services.repo.service import Repositories
from gateway.services.sandbox.service import Sandboxes
from gateway.system.directories import DirectoryId
from gateway.system.paths import is_within
from gateway.system.reasons import Reason

_RECORD_KIND = "workspace"


class _Known(msgspec.Struct):
    """The stored record by which a workspace is recognized at another path.

    It outlasts `remove`.
    """

    path: str
    identity: str
    clone_id: int | None = msgspec.field(name="birthmark")  # As it is stored.
    # A plain folder that nobody asked for. It does not take in the repositories beneath it.
    is_by_first_use: bool = False
    displaced: "_Known | None" = None  # What was at this path before, and may turn up elsewhere.

    def is_at(self, path: str) -> bool:
        """Whether this workspace, or a copy of it, is at `path`."""
        return self.is_itself_at(path) or (self.clone_id or 0) == layout.clone_id(path)

    def is_in_place(self) -> bool:
        return _is_real_directory(self.path) and self.is_at(self.path)

    def is_itself_at(self, path: str) -> bool:
        return DirectoryId.parse(self.identity).matches_anywhere(DirectoryId.at(path))


class _Former(NamedTuple):
    """Where a workspace was."""

    path: str
    # Otherwise it may be a copy of one whose disk is not mounted, so the old memories stay too.
    is_certain: bool


class Workspaces:
    """The service that adds, finds and removes workspaces.

    When a workspace turns up at a new path, its memories follow it. Its grants end, because their
    sandboxes have the old path.
    """

    def __init__(
        self,
        settings: Settings,
        log: AuditLog,
        registry: Registry,
        state: State,
        repositories: Repositories,
        sandboxes: Sandboxes,
        memories: Memories,
        history: History,
        hosts: HostPolicy,
    ) -> None:
        self._settings, self._paths, self._log = settings, settings.paths, log
        self._registry, self._state = registry, state
        self._repositories, self._sandboxes, self._memories = repositories, sandboxes, memories
        self._history, self._hosts = history, hosts
        self._known: dict[str, _Known] = {}
        self._adding = trio.Lock()

    async def restore(self) -> None:
        for raw in await self._state.records(_RECORD_KIND):
            known = msgspec.json.decode(raw, type=_Known)
            self._known[known.path] = known
        try:
            for path in self._known.keys() - self._registry.owners.keys():
                if not self._paths.memory_store(path).exists():
                    await self._forget(path)
            for path, owner in list(self._registry.owners.items()):
                if owner.root.is_in_place():
                    before = self._known.get(path)
                    await self._note(owner, by_first_use=bool(before and before.is_by_first_use))
        except Exception as error:  # A full disk must not keep the daemon from starting.
            self._log.report_fault("noting the workspaces", error)

    def locate(self, directory: str, *, for_revoke: bool = False) -> tuple[Grant, str]:
        """The owner of the workspace that holds `directory`, and the root that it lies in."""
        owners = self._registry.owners
        found = layout.locate(directory, owners)
        if found and (for_revoke or not self._leaves_out(found[0], directory)):
            return owners[found[0]], found[1]
        here = Path(directory).resolve()
        if for_revoke:
            for place in (here, *here.parents):
                if owner := self._owner_moved_to(str(place)):
                    return owner, owner.root.path
        raise NotFound(
            Reason.UNKNOWN_WORKSPACE,
            "this directory is in no workspace; add it with `gatewayd workspace add`",
        )

    def _leaves_out(self, workspace: str, directory: str) -> bool:
        """Whether `directory` is in a repository beneath a workspace added by first use."""
        known = self._known.get(workspace)
        if not (known and known.is_by_first_use):
            return False
        top = layout.top_level(os.path.realpath(directory))
        return top is not None and top != workspace and is_within(top, workspace)

    def named(self, path: str) -> Grant:
        owners = self._registry.owners
        if owner := owners.get(path) or owners.get(os.path.realpath(path)):
            return owner
        raise NotFound(Reason.UNKNOWN_WORKSPACE, f"{path} is not a workspace")

    async def add(
        self, directory: str, moved_from: str | None = None, *, by_first_use: bool = False
    ) -> tuple[Grant, str | None]:
        """Add a workspace. For a worktree, its main checkout is added.

        Returns the owner's grant and, if the workspace has moved, its old path.
        """
        path = layout.main_checkout(os.path.realpath(directory))
        self._registry.vet_workspace(path)
        async with self._adding:
            earlier = self._registry.owners.get(path)
            former = None
            if moved_from:
                self._require_vacated(moved_from, path)
                former = _Former(moved_from, is_certain=True)
            elif not (earlier and earlier.root.is_in_place()):
                former = self._former_place_of(path)
            if former:
                await self._carry_over(former, path)
            owner = await self._registry.add_workspace(path)
            await self._note(owner, by_first_use=by_first_use)
        return owner, former.path if former else None

    async def remove(self, owner: Grant, *, with_homes: bool) -> Tally:
        ended = await self._registry.end(owner, "revoked")
        if with_homes:
            self._sandboxes.discard_homes(owner.root.path)
        return ended

    def _owner_moved_to(self, path: str) -> Grant | None:
        owners = self._registry.owners.values()
        return next((owner for owner in owners if owner.root.has_moved_to(path)), None)

    def _former_place_of(self, path: str) -> _Former | None:
        """Where the workspace at `path` was before, if it has moved.

        A copy is no move, for as long as the original is in its place.
        """
        if owner := self._owner_moved_to(path):
            return _Former(owner.root.path, is_certain=True)
        displaced = [known.displaced for known in self._known.values() if known.displaced]
        for known in (*self._known.values(), *displaced):
            if known.path != path and known.is_at(path) and not known.is_in_place():
                return _Former(known.path, is_certain=known.is_itself_at(path))
        return None

    def _require_vacated(self, old: str, new: str) -> None:
        owner = self._registry.owners.get(old)
        if old == new or (owner and owner.root.is_in_place() and _is_real_directory(old)):
            raise Refused(
                Reason.WORKSPACE_IN_PLACE,
                f"{old} is still there; to copy its memories, use `gatewayd memory export`",
            )
        if not owner and not self._paths.memory_store(old).exists():
            raise NotFound(Reason.UNKNOWN_WORKSPACE, f"{old} is no workspace, and has no memories")

    async def _carry_over(self, former: _Former, new: str) -> None:
        """Move a workspace's data to its new path. After a crash, the next `add` does it again."""
        old, owners = former.path, self._registry.owners
        is_taken = _is_real_directory(old)  # As by a fresh clone, which has the memories too.
        if (owner := owners.get(old)) and not (is_taken and owner.root.is_in_place()):
            # It may have moved before any daemon had noted it.
            await self._store(
                self._known.get(old) or _Known(old, owner.root.identity, clone_id=None)
            )
            await self._registry.end(owner, "moved")
        if (replaced := owners.get(new)) and not replaced.root.is_in_place():
            await self._registry.end(replaced, "replaced")
        self._settings.writable.remember([new])  # What agents wrote has come along.
        self._repositories.carry_over(old, new)
        await self._state.carry_generations(old, new)
        keep_old = is_taken or not former.is_certain
        await self._memories.carry_over(old, new, keep_old=keep_old)
        await self._hosts.carry_over(old, new, keep_old=keep_old)
        if not keep_old:
            await self._history.carry_over(old, new)
            with suppress(OSError):  # It had no homes, or the new path has some already.
                self._paths.sandbox_homes(old).rename(self._paths.sandbox_homes(new))
        if old not in owners:
            await self._forget(old)
        elif known := self._known.get(old):
            await self._store(msgspec.structs.replace(known, displaced=None))
        self._log.info("workspace.moved", workspace=new, detail=old)

    async def _note(self, owner: Grant, *, by_first_use: bool) -> None:
        path, before = owner.root.path, self._known.get(owner.root.path)
        displaced = before.displaced if before else None
        if before and not before.is_in_place() and before.identity != owner.root.identity:
            displaced = msgspec.structs.replace(before, displaced=None)
        clone_id = layout.clone_id(path)
        await self._store(
            _Known(
                path=path,
                identity=owner.root.identity,
                clone_id=clone_id,
                is_by_first_use=by_first_use,
                displaced=displaced,
            )
        )

    async def _store(self, known: _Known) -> None:
        if known != self._known.get(known.path):
            await self._state.put_record(_RECORD_KIND, known.path, msgspec.json.encode(known))
            self._known[known.path] = known

    async def _forget(self, path: str) -> None:
        await self._state.delete_record(_RECORD_KIND, path)
        self._known.pop(path, None)


def _is_real_directory(path: str) -> bool:
    """Whether `path` is a directory, and not a symlink left in the place of one that moved."""
    return os.path.isdir(path) and os.path.realpath(path) == path
