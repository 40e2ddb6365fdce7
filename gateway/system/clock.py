"""Wall-clock time. Trio's own clock stands still while the machine is suspended."""

import ctypes
import math
import os
import struct
import time
from typing import Protocol

import trio

_libc = ctypes.CDLL(None, use_errno=True)
_TIMER_ABSTIME = 1


class Clock(Protocol):
    """A source of wall-clock time, in seconds since the epoch."""

    def now(self) -> float: ...
    async def sleep_until(self, moment: float) -> None: ...


class WallClock:
    """The system's real-time clock."""

    def now(self) -> float:
        return time.time()

    async def sleep_until(self, moment: float) -> None:
        """Wait on an absolute timer, which fires on time across a suspend or a clock step."""
        timer = _libc.timerfd_create(time.CLOCK_REALTIME, os.O_CLOEXEC | os.O_NONBLOCK)
        if timer < 0:  # Out of descriptors. Every call still checks the expiry itself.
            await trio.sleep(max(0, moment - self.now()))
            return
        try:
            fraction, seconds = math.modf(moment)
            setting = struct.pack("4l", 0, 0, int(seconds), int(fraction * 1e9))
            _libc.timerfd_settime(timer, _TIMER_ABSTIME, setting, None)
            await trio.lowlevel.wait_readable(timer)
        finally:
            os.close(timer)
