"""The repair of pins and masks that running sandboxes lose.

A pin is a read-only mount on a protected path, and a mask is an empty file mounted over a secret.
Linux drops either when the user's Git or editor replaces the file outside.
"""

import json
from contextlib import suppress

import trio

from gateway.core.grants import Grant
from gateway.core.registry import GrantObserver
from gateway.services.notices import Notices, Place
from gateway.services.repo.service import Repositories
from gateway.system.errors import HostError
from gateway.system.folder_events import FolderEvents, PathEvents
from gateway.system.lifted_mounts import Pin, find_lifted, pins_among
from gateway.system.sandbox import Sandbox
from gateway.system.stale_mounts import Changes, remount

_FILE = "pins.json"  # Among the grant's files, for the next daemon.
_AT_ONCE = 8
_SETTING_UP_SECONDS = 0.4  # A sandbox that was being set up at the first check is running by then.


class Pins(GrantObserver):
    """The pins and masks of each grant's latest launch, kept in place in all of its sandboxes."""

    def __init__(self, repositories: Repositories, events: FolderEvents, notices: Notices) -> None:
        self._repositories, self._events, self._notices = repositories, events, notices
        self._pins: dict[Grant, list[Pin]] = {}
        self._watches: dict[Grant, PathEvents] = {}
        self._touched: set[Grant] = set()
        self._woken = trio.Event()
        self._own_thread, self._scripts = trio.CapacityLimiter(1), trio.CapacityLimiter(_AT_ONCE)

    def keep(self, grant: Grant, sandbox: Sandbox) -> None:
        pins = pins_among(sandbox.mounts)
        if not grant.ended and pins != self._pins.get(grant):
            grant.files.write(_FILE, json.dumps(pins).encode())
            self._follow(grant, pins)

    def paths(self, grant: Grant) -> list[str]:
        return [pin.path for pin in self._pins.get(grant, ())]

    def restore(self, grants: list[Grant]) -> None:
        for grant in grants:
            with suppress(OSError, ValueError, TypeError):
                self._follow(grant, [Pin(*row) for row in json.loads(grant.files.read(_FILE))])
                self._touch(grant)

    def _follow(self, grant: Grant, pins: list[Pin]) -> None:
        self._pins[grant] = pins
        if grant not in self._watches:
            self._watches[grant] = PathEvents(self._events, lambda: self._touch(grant))
        self._watch(grant)
        if not self._watches[grant].is_complete:
            self._report(
                grant, "the kernel has no watch to spare; raise fs.inotify.max_user_watches"
            )

    def _watch(self, grant: Grant) -> None:
        self._watches[grant].watch((pin.shown, pin.on_host) for pin in self._pins[grant])

    def _touch(self, grant: Grant) -> None:
        self._touched.add(grant)
        self._woken.set()

    async def release(self, grant: Grant) -> None:
        if self._pins.pop(grant, None) is not None:
            self._watches.pop(grant).watch(())

    async def run(self) -> None:
        again: set[Grant] = set()
        while True:
            with trio.move_on_after(_SETTING_UP_SECONDS if again else float("inf")):
                await self._woken.wait()
            fresh, self._touched = self._touched, set()
            self._woken = trio.Event()
            await self._put_back([grant for grant in fresh | again if grant in self._pins])
            again = fresh

    async def _put_back(self, grants: list[Grant]) -> None:
        for grant in grants:
            self._watch(grant)
        by_mark = {str(grant.directory.path): grant for grant in grants}
        pins = {mark: self._pins[grant] for mark, grant in by_mark.items()}
        try:
            lifted = await trio.to_thread.run_sync(find_lifted, pins, limiter=self._own_thread)
        except OSError as error:
            for grant in grants:
                self._report(grant, str(error))
            return
        async with trio.open_nursery() as nursery:
            for mark, changes in lifted:
                nursery.start_soon(self._apply, by_mark[mark], changes)

    async def _apply(self, grant: Grant, changes: Changes) -> None:
        async with self._scripts:
            try:
                paths = [path for _, path in changes.steps]
                covers = await self._repositories.config_covers(grant, paths, changes.covers)
                await remount(changes._replace(covers=covers))
            except (OSError, HostError) as error:
                # The file may have been replaced again just then, which brings another try.
                self._events.deliver()
                if grant not in self._touched and changes.inside.exists():
                    self._report(grant, str(error))

    def _report(self, grant: Grant, why: str) -> None:
        self._notices.report(
            Place(grant.workspace.path, grant.root.path),
            "sandbox.unpinned",
            f"a protected file that you replace is open to {grant.name!r} until it is launched "
            f"again: {why}",
            headline="An agent's sandbox may have lost a pin",
        )
