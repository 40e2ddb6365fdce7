"""Helpers that make text from clients, files and programs safe to print or to encode."""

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
    """The name with its non-UTF-8 bytes replaced. File names may have those, and JSON may not."""
    return name.encode(errors="surrogateescape").decode(errors="replace")


def encodable(text: str) -> str:
    """The text with lone surrogates replaced. A client's JSON can hold those, and UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def listed(names: Sequence[str], most: int = 8) -> str:
    """The first few names, and how many more there are, for a message."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(readable(name)[:200] for name in names[:most]) + more
