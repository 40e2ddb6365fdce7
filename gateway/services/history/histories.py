"""The histories of all workspaces: opening their stores, pruning them, and moving one."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from gateway.core.audit import AuditLog
from gateway.core.registry import Registry
from gateway.core.settings import Settings
from gateway.core.tasks import Tasks
from gateway.services.history.workspace import WorkspaceHistory
from gateway.services.repo.service import Repositories
from gateway.system.private_files import make_private_directory

PRUNE_EVERY_SECONDS = 6 * 3600


class Histories:
    """The `WorkspaceHistory` of each workspace.

    A store is opened when it is first used, and stays open while its workspace is served.
    """

    def __init__(
        self, settings: Settings, log: AuditLog, repositories: Repositories, tasks: Tasks
    ) -> None:
        self._settings, self._paths, self._log = settings, settings.paths, log
        self._repositories, self._tasks = repositories, tasks
        self._open: dict[Path, WorkspaceHistory] = {}
        self._opening, self._until_pruning = trio.Lock(), trio.CancelScope()

    async def _history_in(self, file: Path) -> WorkspaceHistory:
        if file not in self._open:
            async with self._opening:
                if file not in self._open:
                    make_private_directory(file.parent)
                    parts = self._settings, self._log, self._repositories, self._tasks
                    self._open[file] = await trio.to_thread.run_sync(WorkspaceHistory, *parts, file)
        return self._open[file]

    @asynccontextmanager
    async def using(self, workspace: str) -> AsyncIterator[WorkspaceHistory]:
        file = self._paths.history_store(workspace)
        if (known := self._open.get(file)) and known.is_idle and not file.exists():
            self._open.pop(file).store.close()  # The user has removed it.
        history = await self._history_in(file)
        async with history.using():
            yield history

    def files_scanned(self, workspace: str, root: str) -> int:
        """How many files the scan under way in `root` has seen. 0 if there is none."""
        history = self._open.get(self._paths.history_store(workspace))
        return (history.files_scanned(root) if history else None) or 0

    def prune_now(self) -> None:
        """End the wait for the next pruning, since the limits may have changed."""
        self._until_pruning.cancel()

    async def prune_regularly(self, registry: Registry) -> None:
        while True:
            self._until_pruning = trio.CancelScope()
            for file in sorted(self._paths.history_stores.glob("*.db")):
                try:
                    await self._prune(file, registry)
                except Exception as error:
                    self._log.report_fault(f"pruning {file}", error)
            with self._until_pruning:
                await trio.sleep(PRUNE_EVERY_SECONDS)

    async def _prune(self, file: Path, registry: Registry) -> None:
        """Prune one store. It is deleted if it is empty and its workspace is no longer served."""
        history = await self._history_in(file)
        history.prune_soon()
        async with history.using():
            is_empty = not await history.in_thread(history.store.series)
        if history.is_idle and file not in map(self._paths.history_store, registry.owners):
            self._open.pop(file).store.close()
            if is_empty:
                file.unlink()

    async def carry_over(self, old: str, new: str) -> None:
        """Move the history of a workspace that has moved, unless its new path has one."""
        source, target = self._paths.history_store(old), self._paths.history_store(new)
        if not source.exists() or target.exists():
            return
        async with self.using(old) as history:
            for series in await history.in_thread(history.store.series):
                if series.root == old:
                    series.root = new
                series.workspace = new
                await history.in_thread(history.store.save, series)
        async with history.using():  # Leaving the block above may have begun a pruning.
            pass
        if history.is_idle:
            self._open.pop(source).store.close()
            source.rename(target)
        else:
            detail = f"the store was in use; once gatewayd has stopped, rename it to {target}"
            self._log.error("fault", where=f"moving {source}", detail=detail)

    def close(self) -> None:
        for history in self._open.values():
            history.store.close()
