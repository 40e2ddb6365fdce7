"""The decoding of a peer's JSON, which reports every failure as `Invalid`."""

from typing import TypeVar

import msgspec

from gateway.core.errors import Invalid
from gateway.system.reasons import Reason

T = TypeVar("T")


def decode_json(
    decoder: msgspec.json.Decoder[T],
    data: bytes | msgspec.Raw,
    reason: Reason = Reason.INVALID_REQUEST,
) -> T:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Invalid(reason, str(error)[:512]) from None
    except RecursionError:
        raise Invalid(reason, "the JSON is nested too deeply") from None
