"""A connection on which requests are answered one after another, as on ee and admin sockets."""

from collections.abc import Awaitable, Callable

from gateway.core.audit import Plane
from gateway.core.dispatcher import Call, Dispatcher
from gateway.core.errors import GatewayError
from gateway.core.grants import Grant
from gateway.planes.channel import Channel

IDLE_SECONDS = 3600


async def converse(
    dispatcher: Dispatcher,
    plane: Plane,
    grant: Grant | None,
    channel: Channel,
    answer: Callable[[Call, bytes], Awaitable[bool]],
    refusal: Callable[[GatewayError], object],
) -> None:
    """`answer` replies to a frame, and returns whether to go on.

    `refusal` makes the last reply, for input that is no frame.
    """
    while True:
        call = dispatcher.call(plane, channel.peer)
        call.record = grant.record if grant else None
        try:
            frame = await channel.receive(IDLE_SECONDS)
        except GatewayError as error:
            call.reject(error)
            await channel.send(channel.encode(refusal(error)))
            return
        if frame is None:
            return
        # A stranger gets one refusal.
        if not await answer(call, frame) or channel.peer.uid != dispatcher.uid:
            return
