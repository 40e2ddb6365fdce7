"""Text from clients, files and programs: what in it is unsafe to pass on."""

import re
from collections.abc import Sequence

# For character classes.
CONTROLS = "\x00-\x1f\x7f-\x9f"
DIRECTIONS = "\u202a-\u202e\u2066-\u2069"  # They reorder what a person sees.
SEPARATORS = "\u2028\u2029"

CONTROL_CHARACTER = re.compile(f"[{CONTROLS}]")
_LEFT_RAW_BY_JSON = re.compile(f"[\x7f-\x9f{SEPARATORS}{DIRECTIONS}]")


def inert_json(encoded: str) -> str:
    """The same JSON, with escapes for all that could drive a terminal."""
    return _LEFT_RAW_BY_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", encoded)


def readable(name: str) -> str:
    """File and program names need not be UTF-8, but JSON must."""
    return name.encode(errors="surrogateescape").decode(errors="replace")


def encodable(text: str) -> str:
    """Without the halves of characters that a client's JSON can hold."""
    return text.encode(errors="replace").decode()


def listed(names: Sequence[str], most: int = 8) -> str:
    """For a message: the first few, and how many more there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(readable(name)[:200] for name in names[:most]) + more
