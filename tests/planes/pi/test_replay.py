import itertools

import pytest
import trio

from gateway.core.errors import Invalid, Refused, Unavailable
from gateway.planes.pi.replay import Replays
from gateway.planes.pi.wire import Replacement


def counting():
    numbers = itertools.count(1)

    async def work():
        await trio.sleep(1)
        return next(numbers)

    return work


async def test_a_key_is_forgotten_after_its_time(autojump_clock):
    replays, work = Replays(8, 60), counting()
    assert await replays.once("k", "p", work) == 1
    await trio.sleep(58)
    assert await replays.once("k", "p", work) == 1
    await trio.sleep(2)
    assert await replays.once("k", "other", work) == 2


async def test_texts_with_the_same_bytes_in_memory_are_different_payloads(autojump_clock):
    replays = Replays(8, 60)
    await replays.once("k", [Replacement("old", "ab")], counting())
    with pytest.raises(Invalid, match="another payload"):
        await replays.once("k", [Replacement("old", "\u6261")], counting())


async def test_a_repeat_waits_for_the_first_and_takes_over_if_that_is_aborted(autojump_clock):
    replays, work, results = Replays(8, 60), counting(), []

    async def call(start, seconds):
        await trio.sleep(start)
        with trio.move_on_after(seconds):
            results.append(await replays.once("k", "p", work))

    async with trio.open_nursery() as calls:
        for timing in ((0, 0.5), (0.1, 9), (0.2, 9)):
            calls.start_soon(call, *timing)
    assert results == [1, 1]


async def test_a_refusal_is_replayed_and_a_passing_failure_is_not(autojump_clock):
    replays = Replays(8, 60)
    for kind in (Refused, Unavailable):

        async def fail(kind=kind):
            raise kind("reason", "message")

        with pytest.raises(kind):
            await replays.once(kind.__name__, "p", fail)
    with pytest.raises(Refused):
        await replays.once("Refused", "p", counting())
    assert await replays.once("Unavailable", "p", counting()) == 1
