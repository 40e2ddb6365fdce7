"""Reading an agent's state from its screen. The patterns are config."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from gateway.core.config import AgentKind, Agents

ROWS = 12
_WORKING_ROWS, _IDLE_ROWS, _HINT_ROWS, _MENU_ROWS = 10, 4, 3, 16
_EMPTY_PROMPT = re.compile(r"[\s│]*[❯›>][\s│]*")
_RULE = re.compile(r"^ *╹▀+", re.MULTILINE)
_FLAGS = re.IGNORECASE | re.MULTILINE


class Sighting(NamedTuple):
    """What one look at the screen has shown."""

    state: Literal["attention", "running", "idle"]
    rule: str
    typed: str | None = None  # What is in the input box, or its hint. None if no box is on view.
    above: str = ""  # The conversation above the box.
    failure: str | None = None  # The error with which that ends.
    was_interrupted: bool = False  # Or that it ends with such a note.
    is_panel: bool = False
    is_shell: bool = False  # What goes into the box would be run as a command, unasked.


def _on_a_row(patterns: Sequence[str], rows: Sequence[str]) -> str | None:
    return next((p for p in patterns if any(re.search(p, row, re.I) for row in rows)), None)


def _anywhere(patterns: Sequence[str], text: str) -> re.Match[str] | None:
    return next(filter(None, (re.search(pattern, text, _FLAGS) for pattern in patterns)), None)


def classify(
    common: Agents, kind: AgentKind, screen: Sequence[str], title: str = ""
) -> Sighting | None:
    rows = [row for row in screen if row.strip()]
    whole, working = "\n".join(rows), (*kind.working, *common.working)
    if _anywhere(kind.loading, whole):
        return None
    if found := _anywhere(kind.panels, whole):
        return Sighting("idle", f"panels: {found.re.pattern}", is_panel=True)
    if found := _anywhere(kind.overlays, whole):
        return Sighting("attention", f"overlays: {found.re.pattern}")
    if kind.input_box and (box := re.search(kind.input_box, whole, _FLAGS)):
        return _beside_box(common, kind, box, title)
    prompts = [at for at, row in enumerate(rows) if _EMPTY_PROMPT.fullmatch(row)]
    # A question is live only below the input box and beside the way to answer it. Else it is prose.
    live = rows[prompts[-1] + 1 :] if prompts else rows
    asks = _on_a_row(common.key_hints, live[-_HINT_ROWS:]) or _on_a_row(common.questions, live[-1:])
    if asks and (rule := _on_a_row((*kind.blocked, *common.blocked), live[-ROWS:])):
        return Sighting("attention", f"blocked: {rule}")
    if kind.input_box and (rule := _on_a_row(common.dialogs, live[-_MENU_ROWS:])):
        return Sighting("attention", f"dialogs: {rule}")
    if rule := _on_a_row(working, rows[-_WORKING_ROWS:]):
        return Sighting("running", f"working: {rule}")
    if rule := _on_a_row(kind.idle, rows[-_IDLE_ROWS:]):
        return Sighting("idle", f"idle: {rule}")
    return None


def _beside_box(common: Agents, kind: AgentKind, box: re.Match[str], title: str) -> Sighting:
    rule_below = _RULE.search(box.string, box.end("text"))  # Beyond its end is a sidebar.
    width = len(rule_below[0]) if rule_below else None
    inside = " ".join(row[:width] for row in box["text"].split("\n"))
    typed = " ".join(re.sub("[│┃]", " ", inside).split())
    is_shell = box.groupdict().get("shell") is not None
    above = box.string[: box.start()].rstrip("\n")
    frame = box.string[box.start() : box.start("text")] + "\n" + box.string[box.end("text") :]
    near = [*above.split("\n")[-_WORKING_ROWS:], *frame.split("\n"), f"title: {title}"]
    if rule := _on_a_row((*kind.working, *common.working), near):
        return Sighting("running", f"working: {rule}", typed, is_shell=is_shell)
    failed = _anywhere(kind.failed, above)
    failure = " ".join(failed[1 if failed.re.groups else 0].split()) if failed else None
    was_interrupted = bool(_on_a_row(common.interrupted, above.split("\n")[-_IDLE_ROWS:]))
    return Sighting("idle", "input_box", typed, above, failure, was_interrupted, is_shell=is_shell)
