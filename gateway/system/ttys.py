"""The pseudo-terminal behind a pane."""

import fcntl
import os
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress

MAX_CANONICAL_LINE = 4095  # The kernel silently drops the rest of a longer one.


@contextmanager
def _opened(tty: str) -> Iterator[int]:
    fd = os.open(tty, os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
    try:
        yield fd
    finally:
        os.close(fd)


def reads_by_line(tty: str) -> bool:
    with suppress(OSError, termios.error), _opened(tty) as fd:
        return bool(termios.tcgetattr(fd)[3] & termios.ICANON)
    return False


def has_unread_input(tty: str) -> bool:
    with suppress(OSError), _opened(tty) as fd:
        return any(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))
    return False


def set_size(tty: str, columns: int, rows: int) -> None:
    """Set the terminal's size now. tmux sets the same, but up to a third of a second later."""
    with suppress(OSError, termios.error), _opened(tty) as fd:
        termios.tcsetwinsize(fd, (rows, columns))
