"""The commands' output functions.

Text from clients and files passes through `plain`, so that it cannot drive the terminal.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import msgspec

from gateway.core.text import CONTROLS, DIRECTIONS, SEPARATORS, inert_json

_UNPRINTABLE = re.compile(f"[{CONTROLS}{SEPARATORS}{DIRECTIONS}\ud800-\udfff]")


def plain(text: object, *, keep: str = "") -> str:
    """Show control and direction characters as escapes, apart from those in `keep`."""
    return _UNPRINTABLE.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], str(text))


def say(text: str) -> None:
    """Print a result to stdout."""
    print(plain(text, keep="\n\t"))


def complain(message: str) -> None:
    """Print an error, a warning or a notice to stderr."""
    print("gatewayd:", plain(message, keep="\n"), file=sys.stderr)


def show_progress(text: str) -> None:
    print(plain(text, keep="\n\t\r"), end="", file=sys.stderr, flush=True)


@contextmanager
def working(on_what: str) -> Iterator[None]:
    """Show the seconds that the block has taken, if stderr is a terminal.

    The count appears after the first second. The block must not print.
    """
    if not os.isatty(2):
        yield
        return
    import threading

    done = threading.Event()

    def count_seconds() -> None:
        seconds = 0
        while not done.wait(1):
            seconds += 1
            os.write(2, f"\r{on_what}... {seconds} s".encode())
        if seconds:
            os.write(2, b"\r\x1b[K")

    counter = threading.Thread(target=count_seconds)
    counter.start()
    try:
        yield
    finally:
        done.set()
        counter.join()


@contextmanager
def ignoring_broken_pipe() -> Iterator[None]:
    """End the block quietly if its reader, such as `head`, closes the pipe.

    The exit status stays what it would have been.
    """
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        with suppress(OSError):
            sys.stdout.flush()
        # Or Python would try what is left again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise


def print_json(value: object) -> None:
    print(inert_json(msgspec.json.encode(value).decode()))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[plain("-" if cell is None else cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def counted(count: int, plural: str) -> str:
    """The count with its noun, such as `1 file` or `2 files`."""
    singular = plural[:-2] if plural.endswith("sses") else plural.removesuffix("s")
    return f"{count} {singular if count == 1 else plural}"
