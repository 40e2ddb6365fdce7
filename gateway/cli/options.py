"""Options that several commands take."""

import re
from typing import Annotated

from cyclopts import Parameter

from gateway.core.errors import invalid_params

Json = Annotated[bool, Parameter(help="Print JSON.")]
Workspace = Annotated[
    str, Parameter(help="A directory in the workspace. By default, the current one.")
]
ProfileName = Annotated[
    str, Parameter(help="`agent` (the default), `reviewer`, `trusted` or one from the config.")
]
ReadGlobs = Annotated[tuple[str, ...], Parameter(help="Read only what matches. Repeatable.")]
WriteGlobs = Annotated[
    tuple[str, ...], Parameter(help="Write only what matches. Repeatable. By default, as `--read`.")
]
Ttl = Annotated[str | None, Parameter(help="End the grant after this long: `90s`, `30m`, `8h`.")]
Timeout = Annotated[str, Parameter(help="How long to wait, such as `30s` or `1h`.")]

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_LONGEST = 100 * 366 * 86400
_PART = r"(\d+(?:\.\d+)?)(ms|[smhdw]|$)"


def seconds(duration: str) -> float:
    """`8h`, `1h30m`, or a bare number of seconds."""
    if not re.fullmatch(f"(?:{_PART})+", duration):
        raise invalid_params(f"{duration!r} is not a duration such as 90s, 30m, 8h or 2d")
    total = sum(float(number) * _UNITS[unit or "s"] for number, unit in re.findall(_PART, duration))
    if total > _LONGEST:
        raise invalid_params(f"{duration!r} is over a hundred years")
    return total


def milliseconds(duration: str) -> int:
    return max(1, round(seconds(duration) * 1000))
