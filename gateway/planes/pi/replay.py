"""Remembered outcomes of writes and edits, so that a repeated call is done only once."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import msgspec
import trio

from gateway.core.errors import GatewayError, Invalid, NotFound, Refused
from gateway.system.reasons import Reason
from gateway.system.turns import acquired_without_checkpoint


@dataclass
class _Outcome:
    request: int
    expires: float
    turn: trio.Lock = field(default_factory=trio.Lock)
    result: object = None
    error: tuple[type[GatewayError], Reason, str] | None = (
        None  # No traceback, which holds content.
    )


def _fingerprint(value: object) -> int:
    """64 bits tell a client's mistake from its retry, and need no copy of a large text."""
    match value:
        case msgspec.Struct():
            return _fingerprint(msgspec.structs.astuple(value))
        case list() | tuple():
            return hash(tuple(map(_fingerprint, value)))
        case str():  # Two narrow characters hash as the wide one with the same bytes.
            return hash((value, len(value)))
    return hash(value)


class Replays:
    """One session's outcomes, by idempotency key.

    At the limit the oldest key is forgotten: refusing would stop a long session for good.
    """

    def __init__(self, max_keys: int, ttl_seconds: float) -> None:
        self._max_keys, self._ttl = max_keys, ttl_seconds
        self._outcomes: OrderedDict[str, _Outcome] = OrderedDict()

    async def once(self, key: str, params: object, work: Callable[[], Awaitable[object]]) -> object:
        outcome = self._find(key, _fingerprint(params))
        async with acquired_without_checkpoint(outcome.turn):
            if outcome.error:
                kind, reason, message = outcome.error
                raise kind(reason, message)
            if outcome.result is None:
                try:
                    outcome.result = await work()
                except (Invalid, NotFound, Refused) as error:  # Others may pass: try those again.
                    outcome.error = type(error), error.reason, str(error)
                    raise
            return outcome.result

    def _find(self, key: str, request: int) -> _Outcome:
        outcomes, now = self._outcomes, trio.current_time()
        while outcomes and next(iter(outcomes.values())).expires <= now:
            outcomes.popitem(last=False)
        if key not in outcomes:
            if len(outcomes) >= self._max_keys:
                outcomes.popitem(last=False)
            outcomes[key] = _Outcome(request, now + self._ttl)
        if outcomes[key].request != request:
            raise Invalid(Reason.IDEMPOTENCY_CONFLICT, "this key was used with another payload")
        return outcomes[key]
