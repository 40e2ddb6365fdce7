"""Trio's locks, without the turns of the event loop that they spend on fairness.

A turn costs about as much as a small read. This suits a caller that will wait for something anyway.
"""

from typing import Protocol

import trio


class Lock(Protocol):
    def acquire_nowait(self) -> None: ...

    async def acquire(self) -> None: ...

    def release(self) -> None: ...


class acquired_without_checkpoint:
    """As `async with lock`, but a lock that is free is taken at once."""

    def __init__(self, lock: Lock) -> None:
        self._lock = lock

    async def __aenter__(self) -> None:
        try:
            self._lock.acquire_nowait()
        except trio.WouldBlock:
            await self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()
