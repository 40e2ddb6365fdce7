"""Reading an agent's state from the bottom of its screen. The patterns are config."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from gateway.core.config import AgentKind, Agents

ROWS = 12
_WORKING_ROWS, _IDLE_ROWS, _HINT_ROWS = 10, 4, 3
_EMPTY_PROMPT = re.compile(r"[\s│]*[❯›>][\s│]*")


class Sighting(NamedTuple):
    state: Literal["attention", "running", "idle"]
    rule: str


def _match(patterns: Sequence[str], rows: Sequence[str]) -> str | None:
    return next((p for p in patterns if any(re.search(p, row, re.I) for row in rows)), None)


def classify(common: Agents, kind: AgentKind, screen: Sequence[str]) -> Sighting | None:
    rows = [row for row in screen if row.strip()][-ROWS:]
    prompts = [at for at, row in enumerate(rows) if _EMPTY_PROMPT.fullmatch(row)]
    # A question is live only below the input box and beside the way to answer it. Else it is prose.
    live = rows[prompts[-1] + 1 :] if prompts else rows
    asks = _match(common.key_hints, live[-_HINT_ROWS:]) or _match(common.questions, live[-1:])
    if asks and (rule := _match((*kind.blocked, *common.blocked), live)):
        return Sighting("attention", f"blocked: {rule}")
    if rule := _match((*kind.working, *common.working), rows[-_WORKING_ROWS:]):
        return Sighting("running", f"working: {rule}")
    if rule := _match(kind.idle, rows[-_IDLE_ROWS:]):
        return Sighting("idle", f"idle: {rule}")
    return None
