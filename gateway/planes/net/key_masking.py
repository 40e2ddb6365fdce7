"""Putting keys into a request's headers, and keeping them out of the response."""

import base64
import binascii
import re
from collections.abc import Collection

from gateway.core.errors import Invalid
from gateway.services.network.keys import SHORTEST_SEARCHED, HiddenKeys, Swap
from gateway.services.network.upstream import Headers
from gateway.system.reasons import Reason

MAX_SECRETS = 16  # In one request. Each is looked for in all of the response.
_BASIC = re.compile(rb"(?i)(basic +)(\S+)")
_LAST_WORD = re.compile(rb"[!-~]*")  # Of a reversed text.
_TELLING_BYTES = 4


async def with_keys(
    headers: Headers, swaps: list[Swap], keys: HiddenKeys
) -> tuple[Headers, set[bytes]]:
    """The headers to send, and the secrets that are now in them."""
    swapped, secrets = [], set()
    for name, given in headers:
        value = given
        for swap in (s for s in swaps if not s.headers or name.lower() in s.headers):
            if swap.placeholder in value:
                secrets.add(key := await keys.value_of(swap.name))
                value = value.replace(swap.placeholder, key)
            elif (basic := _BASIC.fullmatch(value)) and swap.placeholder in (
                login := _decoded(basic[2])
            ):  # As Git sends a token.
                key = await keys.value_of(swap.name)
                encoded = base64.b64encode(login.replace(swap.placeholder, key))
                secrets |= {key, encoded}
                value = basic[1] + encoded
        swapped.append((name, value))
    if len(secrets) > MAX_SECRETS:
        raise Invalid(
            Reason.INVALID_REQUEST, f"a request carries at most {MAX_SECRETS} keys and logins"
        )
    return swapped, secrets


def _decoded(login: bytes) -> bytes:
    try:
        return base64.b64decode(login)
    except binascii.Error:
        return b""


class Mask:
    """It stars out the secrets that a host repeats, as in an error. No length changes."""

    def __init__(self, secrets: Collection[bytes]) -> None:
        searched = (secret for secret in secrets if len(secret) >= SHORTEST_SEARCHED)
        self._secrets = sorted(searched, key=len, reverse=True)
        self._held = b""

    def whole(self, text: bytes) -> bytes:
        for secret in self._secrets:
            text = text.replace(secret, b"*" * len(secret))
        return text

    def feed(self, data: bytes) -> bytes:
        """What can be passed on. An end that may be the start of a secret waits for the rest."""
        text = self.whole(self._held + data)
        at = min((_possible_start(text, secret) for secret in self._secrets), default=len(text))
        self._held = text[at:]
        return text[:at]

    def finish(self) -> bytes:
        held, self._held = self._held, b""
        return held


def _possible_start(text: bytes, secret: bytes) -> int:
    """By its first bytes alone. Or what is held back would confirm guesses, a byte at a time."""
    word = _LAST_WORD.match(text[: -len(secret) : -1])
    assert word
    start, telling = len(text) - word.end(), secret[:_TELLING_BYTES]
    if (found := text.find(telling, start)) >= 0:
        return found
    ends = range(max(start, len(text) - len(telling) + 1), len(text))
    return next((at for at in ends if telling.startswith(text[at:])), len(text))
