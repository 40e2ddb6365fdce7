"""Keeping real credentials out of memory. A note that only talks about them is fine."""

import re
from collections.abc import Callable, Iterable

from gateway.core.errors import Refused
from gateway.core.secret_formats import name_of_secret_in

# A token looks like any short hash, so each candidate is looked up.
_MAYBE_TOKEN = re.compile(r"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])")


def refuse_credentials(texts: Iterable[str], is_token: Callable[[str], bool]) -> None:
    text = "\n".join(texts)
    found = name_of_secret_in(text)
    if not found and any(map(is_token, _MAYBE_TOKEN.findall(text))):
        found = "a gatewayd token"
    if found:
        raise Refused("secret_refused", f"the memory holds {found}; say where it is kept instead")
