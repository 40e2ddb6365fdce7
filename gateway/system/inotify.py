"""A thin wrapper of inotify, by which the kernel reports changes to a directory's entries."""

import os
import select
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from gateway.system import libc

WRITTEN = 0x002 | 0x080 | 0x100  # IN_MODIFY, IN_MOVED_TO, IN_CREATE
APPEARED = 0x004 | 0x080 | 0x100  # IN_ATTRIB, IN_MOVED_TO, IN_CREATE
REMOVED = 0x040 | 0x200 | 0x400 | 0x800  # IN_MOVED_FROM, IN_DELETE, IN_DELETE_SELF, IN_MOVE_SELF
CLOSED = 0x008  # IN_CLOSE_WRITE
_ADD_TO_EARLIER = 0x20000000  # IN_MASK_ADD


class Watch:
    """An inotify descriptor. It is readable from a change until `acknowledge`."""

    def __init__(self) -> None:
        try:
            self.fd = libc.call("inotify_init1", os.O_CLOEXEC | os.O_NONBLOCK)
        except OSError as error:
            raise OSError(error.errno, f"cannot watch for changes: {error.strerror}") from None

    def add(self, directory: Path, events: int) -> int:
        """Watch a directory. Returns the number for `remove`, the same for the same directory."""
        try:
            mask = events | _ADD_TO_EARLIER
            return libc.call("inotify_add_watch", self.fd, bytes(directory), mask)
        except OSError as error:
            message = f"cannot watch for changes: {error.strerror}"
            raise OSError(error.errno, message, str(directory)) from None

    def remove(self, number: int) -> None:
        with suppress(OSError):  # It went with its directory.
            libc.call("inotify_rm_watch", self.fd, number)

    def acknowledge(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.fd, 1 << 16)

    def wait(self, seconds: float | None = None) -> None:
        """Block until a change, and acknowledge it."""
        poller = select.poll()
        poller.register(self.fd, select.POLLIN)
        poller.poll(None if seconds is None else 1000 * seconds)
        self.acknowledge()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)


@contextmanager
def with_mount_changes(watch: Watch) -> Iterator[select.epoll]:
    """An epoll that is readable when `watch` is, or after a mount or unmount until it is polled."""
    with select.epoll() as either, open("/proc/self/mountinfo", "rb") as mounts:
        either.register(watch.fd, select.EPOLLIN)
        either.register(mounts, select.EPOLLIN | select.EPOLLET)  # It is always readable.
        either.poll(0)
        yield either
