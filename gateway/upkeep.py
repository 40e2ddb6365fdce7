"""The daemon's repair of its own sockets and files.

A logout, a cleaner of temporary files or a reinstall can remove them while it runs.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import trio

from gateway.core.audit import AuditLog
from gateway.core.grants import Grant
from gateway.core.registry import GrantObserver, Registry
from gateway.planes.endpoints import Endpoints
from gateway.services.sandbox.daemon_access import DaemonAccess
from gateway.services.terminal.service import Terminals
from gateway.system import inotify
from gateway.system.errors import HostError
from gateway.system.paths import Paths, nearest_existing

_QUIET_SECONDS = 0.5  # For whoever is deleting or installing to finish.
_LONGEST_WAIT_SECONDS = 3  # Grants that keep ending must not put the check off for ever.


class Upkeep(GrantObserver):
    """The task that puts the daemon's sockets, files and mounts back when they go missing.

    It sleeps until one of the daemon's folders, or the table of mounts, changes. Only root can make
    `/run/user/UID`, so after a logout it waits for the next login to do that.
    """

    def __init__(
        self,
        paths: Paths,
        log: AuditLog,
        registry: Registry,
        endpoints: Endpoints,
        daemon_access: DaemonAccess,
        terminals: Terminals,
        open_missing: Callable[[], dict[str, str]],
        watch: inotify.Watch,
    ) -> None:
        self._paths, self._log, self._registry = paths, log, registry
        self._endpoints, self._daemon_access, self._terminals = endpoints, daemon_access, terminals
        self._open_missing, self._watch = open_missing, watch
        self._folders = paths.runtime, paths.api, paths.command.parent
        self._lock = trio.Lock()
        self._appearance_watches: set[int] = set()  # On folders where something must appear.
        self._mounted: object = None  # What running sandboxes were last given.
        self.failure: OSError | HostError | None = None  # Of the last try.
        self.unopened: dict[str, str] = {}  # Why, by workspace. It is tried again at each change.

    def opened(self, grant: Grant) -> None:
        self._watch_for_removals(grant.directory.path, grant.ee_socket.parent)

    def open_missing(self) -> None:
        self.unopened = self._open_missing()
        self._watch_for_removals(*self._folders)

    def reopen(self) -> None:
        """Open the sockets again. Running sandboxes get the new folders at the next `restore`."""
        self.open_missing()
        self._mounted = None
        self._log.warning("sockets.restored")

    async def run(self) -> None:
        with inotify.with_mount_changes(self._watch) as events:
            while self._paths.state.exists():
                await self.restore()
                await trio.lowlevel.wait_readable(events)
                with trio.move_on_after(_LONGEST_WAIT_SECONDS):
                    while events.poll(0):
                        self._watch.acknowledge()
                        await trio.sleep(_QUIET_SECONDS)

    async def restore(self) -> None:
        """Put back whatever is missing. It watches first and then checks, to miss no change."""
        async with self._lock:
            earlier = self.failure
            self.failure = await self._try_restore()
            if self._watch_for_missing():  # It may have come before the watch did.
                self.failure = await self._try_restore()
            if self.failure and str(self.failure) != str(earlier):
                self._log.report_fault("restoring the sockets", self.failure)

    async def _try_restore(self) -> OSError | HostError | None:
        try:
            self._watch_for_removals(*self._folders)
            if not await self._is_all_in_place():
                self.reopen()
            elif self.unopened:
                self.open_missing()
            if (installed := _inodes(self._daemon_access.installed)) != self._mounted:
                self._mounted = installed
                await self._daemon_access.renew_mounts()
            await self._terminals.restore_socket()
        except (OSError, HostError) as error:
            return error
        return None

    async def _is_all_in_place(self) -> bool:
        """Whether every socket and file is there.

        An ee socket that its client has shut down has no listener, so it does not count, and stays
        shut.
        """
        paths = self._paths
        grants = self._registry.grants()
        listeners = self._endpoints.listeners()
        listeners.pop(paths.spare_admin_socket, None)
        shared = (
            paths.admin_socket,
            paths.pi_socket,
            paths.nebula_socket,
            *self._daemon_access.files,
        )

        def look() -> tuple[set[Path], list[Grant]]:
            lost = {path for path, listener in listeners.items() if not listener.is_reachable()}
            lost.update(file for file in shared if not os.path.exists(file))
            return lost, [grant for grant in grants if not _has_its_files(grant)]

        lost, lacking = await trio.to_thread.run_sync(look)
        for grant in grants:
            if grant.ended:  # It ended while the thread was looking.
                lost -= {grant.ee_socket, grant.directory.control_socket}
        return not lost and all(grant.ended for grant in lacking)

    def _watch_for_removals(self, *folders: Path) -> None:
        for folder in folders:
            with suppress(OSError):  # It is missing, or the user has no watches left.
                self._watch.add(folder, inotify.REMOVED)

    def _watch_for_missing(self) -> bool:
        """Watch where the installation is, and what could not be made. True if a watch is new."""
        wanted = [Path(path).parent for path in self._daemon_access.installed]
        if self.failure:
            place = getattr(self.failure, "filename", None) or self._paths.runtime
            wanted += Path(os.fsdecode(place)).parent, self._paths.runtime.parent
        awaited = set()
        for folder in wanted:
            with suppress(OSError):
                events = inotify.APPEARED | inotify.REMOVED
                awaited.add(self._watch.add(nearest_existing(folder), events))
        for number in self._appearance_watches - awaited:
            self._watch.remove(number)
        has_new = bool(awaited - self._appearance_watches)
        self._appearance_watches = awaited
        return has_new


def _has_its_files(grant: Grant) -> bool:
    needed = grant.control_socket, grant.directory.token_file
    return all(map(os.path.exists, needed)) and not grant.files.missing()


def _inodes(paths: list[str]) -> dict[str, tuple[int, int]]:
    found = {}
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            found[path] = status.st_dev, status.st_ino
    return found
