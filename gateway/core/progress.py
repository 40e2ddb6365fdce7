"""The callback through which long work reports its progress to whoever is waiting for it."""

from collections.abc import Awaitable, Callable

# It takes text as for a terminal, with its line ends.
Progress = Callable[[str], Awaitable[None]]


async def no_progress(_text: str) -> None:
    """Discard the progress, for a caller whose protocol has no room for it."""
