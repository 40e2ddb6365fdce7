"""Changes in many folders, for many subscribers, through one inotify descriptor."""

import errno
import os
import struct
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from gateway.system import inotify

_EVENT = struct.Struct("iIII")
_ONLY_REAL_FOLDERS = 0x01000000 | 0x02000000  # IN_ONLYDIR, IN_DONT_FOLLOW
_WANTED = inotify.APPEARED | inotify.REMOVED | inotify.CLOSED | _ONLY_REAL_FOLDERS
_OVERFLOWED = -1
_MAX_READS = 16  # Of 64 KiB, at one time. A sandbox can make events as fast as they are read.
_REST_SECONDS = 0.005
# Gets the folder and the name in it. Both are empty if events have been lost.
OnChange = Callable[[str, str], None]


class Subscription:
    """The folders that one subscriber watches."""

    def __init__(self, events: "FolderEvents", on_change: OnChange) -> None:
        self._events, self.on_change = events, on_change
        self.folders: dict[int, str] = {}
        self.is_complete = True  # False while the kernel has no watch to spare for some.

    def watch(self, folders: Iterable[str]) -> bool:
        """Watch just these, where they exist. Returns whether any of them is new."""
        before, self.folders = self.folders, {}
        self.is_complete = True
        for folder in folders:
            try:
                self.folders[self._events.add(self, folder)] = folder
            except OSError as error:
                self.is_complete &= error.errno not in (errno.ENOSPC, errno.ENOMEM)
        for number in before.keys() - self.folders.keys():
            self._events.remove(self, number)
        return not self.folders.keys() <= before.keys()


class PathEvents:
    """A subscription to some paths, which need not exist. `FOLDER/*` stands for any entry."""

    def __init__(self, events: "FolderEvents", on_change: Callable[[], None]) -> None:
        self._subscription, self._on_change = events.subscribe(self._filter), on_change
        self._wanted: set[str] = set()

    @property
    def is_complete(self) -> bool:
        return self._subscription.is_complete

    def watch(self, paths: Iterable[tuple[str, str]]) -> bool:
        """Watch just these paths, each paired with a folder above it that is never replaced.

        Call it again after each change, since a folder on the way may be another one now. Returns
        whether some folder is newly watched.
        """
        self._wanted = set()
        for top, path in paths:
            step = path
            while len(step) > len(top):
                self._wanted.add(step)
                step = os.path.dirname(step)
        return self._subscription.watch(set(map(os.path.dirname, self._wanted)))

    def _filter(self, folder: str, name: str) -> None:
        if not name or f"{folder}/{name}" in self._wanted or f"{folder}/*" in self._wanted:
            self._on_change()


class FolderEvents:
    """The daemon's one inotify descriptor, and its subscribers.

    A user may have only 128 such descriptors, so this one is shared.
    """

    def __init__(self, watch: inotify.Watch) -> None:
        self._watch = watch
        self._subscribers: defaultdict[int, set[Subscription]] = defaultdict(set)

    def subscribe(self, on_change: OnChange) -> Subscription:
        """A new subscription. To end it, have it watch nothing."""
        return Subscription(self, on_change)

    def add(self, subscription: Subscription, folder: str) -> int:
        number = self._watch.add(Path(folder), _WANTED)
        self._subscribers[number].add(subscription)
        return number

    def remove(self, subscription: Subscription, number: int) -> None:
        self._subscribers[number].discard(subscription)
        if not self._subscribers[number]:
            del self._subscribers[number]
            self._watch.remove(number)

    def deliver(self) -> None:
        """Tell the subscribers now of every change that was made before this call."""
        found: set[tuple[int, bytes]] = set()
        for _ in range(_MAX_READS):
            try:
                data, start = os.read(self._watch.fd, 1 << 16), 0
            except BlockingIOError:
                break
            while start < len(data):
                number, _, _, size = _EVENT.unpack_from(data, start)
                start += _EVENT.size + size
                found.add((number, data[start - size : start].rstrip(b"\0")))
        else:
            found = {(_OVERFLOWED, b"")}
        for number, name in found:
            if number == _OVERFLOWED:
                for subscription in set().union(*self._subscribers.values()):
                    subscription.on_change("", "")
            for subscription in self._subscribers.get(number, ()):
                subscription.on_change(subscription.folders[number], os.fsdecode(name))

    async def run(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._watch.fd)
            self.deliver()
            await trio.sleep(_REST_SECONDS)


@asynccontextmanager
async def open_folder_events() -> AsyncIterator[FolderEvents]:
    with inotify.Watch() as watch:
        async with trio.open_nursery() as nursery:
            events = FolderEvents(watch)
            nursery.start_soon(events.run)
            yield events
            nursery.cancel_scope.cancel()
