"""How long work tells whoever is waiting for it how far it has got."""

from collections.abc import Awaitable, Callable

# It takes text as for a terminal, with its line ends.
Progress = Callable[[str], Awaitable[None]]


async def untold(_text: str) -> None:
    """For a caller whose protocol has no room for progress."""
