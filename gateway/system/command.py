"""The description of a child process, in a module that can be loaded without Trio."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Command(NamedTuple):
    """A program to start, with its arguments, environment and directory."""

    argv: Sequence[str]
    env: Mapping[str, str] | None = None
    cwd: str | None = None
    pass_fds: Sequence[int] = ()
    sandboxed: bool = False
    dies_with_us: bool = False  # Even if we are killed. What it has forked lives on.
