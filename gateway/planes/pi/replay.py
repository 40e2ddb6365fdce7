"""Remembered outcomes of writes and edits, so that a repeated call is done only once."""

import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import msgspec
import trio

from gateway.core.errors import GatewayError, Invalid, NotFound, Refused
from gateway.system.reasons import Reason


@dataclass
class _Outcome:
    request: bytes  # A digest of its parameters.
    expires: float
    lock: trio.Lock = field(default_factory=trio.Lock)
    result: object = None
    error: tuple[type[GatewayError], Reason, str] | None = (
        None  # No traceback, which holds content.
    )


class Replays:
    """One session's outcomes, by idempotency key.

    At the limit the oldest key is forgotten: refusing would stop a long session for good.
    """

    def __init__(self, max_keys: int, ttl_seconds: float) -> None:
        self._max_keys, self._ttl = max_keys, ttl_seconds
        self._outcomes: OrderedDict[str, _Outcome] = OrderedDict()

    async def once(self, key: str, params: object, work: Callable[[], Awaitable[object]]) -> object:
        outcome = self._find(key, hashlib.blake2b(msgspec.msgpack.encode(params)).digest())
        async with outcome.lock:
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

    def _find(self, key: str, request: bytes) -> _Outcome:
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
