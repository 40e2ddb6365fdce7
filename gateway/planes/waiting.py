"""Giving up a long call when nobody wants its answer any more."""

from collections.abc import Awaitable, Callable
from typing import NoReturn, TypeVar

import trio

from gateway.core.errors import Cancelled, GatewayError, Unavailable
from gateway.core.gate import Gate
from gateway.system.sockets import Connection

T = TypeVar("T")


async def while_wanted(gate: Gate, connection: Connection, work: Callable[[], Awaitable[T]]) -> T:
    """A client that has only closed its sending side still wants the answer."""
    async with trio.open_nursery() as nursery:
        left = Cancelled("connection_closed", "the client has gone")
        stopping = Unavailable("shutting_down", "the daemon is stopping")
        nursery.start_soon(_fail_after, connection.wait_hung_up, left)
        nursery.start_soon(_fail_after, gate.stopping.wait, stopping)
        result = await work()
        nursery.cancel_scope.cancel()
    return result


async def _fail_after(event: Callable[[], Awaitable[object]], error: GatewayError) -> NoReturn:
    await event()
    raise error
