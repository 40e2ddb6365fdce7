"""The swap of placeholders for keys in a request's headers, and their masking in the response."""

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
_PREFIX_BYTES = 4


async def with_keys(
    headers: Headers, swaps: list[Swap], keys: HiddenKeys
) -> tuple[Headers, set[bytes]]:
    """Replace placeholders with keys. Returns the headers to send, and the secrets now in them."""
    swapped, secrets = [], set()
    for name, given in headers:
        value = given
        for swap in (s for s in swaps if not s.headers or name.lower() in s.headers):
            if swap.placeholder in value:
                key = await keys.value_of(swap.name)
                secrets.add(key)
                value = value.replace(swap.placeholder, key)
            elif basic := _BASIC.fullmatch(value):  # Git sends a token as a Basic login.
                login = _decoded(basic[2])
                if swap.placeholder in login:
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
    """A filter that stars out the secrets that a host repeats, as in an error.

    It changes no length.
    """

    def __init__(self, secrets: Collection[bytes]) -> None:
        searched = (secret for secret in secrets if len(secret) >= SHORTEST_SEARCHED)
        self._secrets = sorted(searched, key=len, reverse=True)
        self._held = b""

    def whole(self, text: bytes) -> bytes:
        for secret in self._secrets:
            text = text.replace(secret, b"*" * len(secret))
        return text

    def feed(self, data: bytes) -> bytes:
        """Mask more of a body, and return what can be passed on.

        An ending that may be the start of a secret is held back until the rest comes.
        """
        text = self.whole(self._held + data)
        at = min((_possible_start(text, secret) for secret in self._secrets), default=len(text))
        self._held = text[at:]
        return text[:at]

    def finish(self) -> bytes:
        held, self._held = self._held, b""
        return held


def _possible_start(text: bytes, secret: bytes) -> int:
    """The offset from which the end of `text` may be the start of `secret`, or else its length.

    Only the secret's first bytes are compared. Otherwise what is held back would confirm guesses at
    the secret, a byte at a time.
    """
    word = _LAST_WORD.match(text[: -len(secret) : -1])
    assert word
    start, prefix = len(text) - word.end(), secret[:_PREFIX_BYTES]
    if (found := text.find(prefix, start)) >= 0:
        return found
    ends = range(max(start, len(text) - len(prefix) + 1), len(text))
    return next((at for at in ends if prefix.startswith(text[at:])), len(text))
