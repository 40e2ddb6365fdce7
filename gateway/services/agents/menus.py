"""Choosing in an agent's menu. Typing `no` and Enter there would choose what is selected: yes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

SHORT_ANSWER = re.compile(r"y|yes|n|no|\d", re.IGNORECASE)
_ROWS = 24
_SELECTED = re.compile(r"[\s│]*[❯›→●>] +(?=\S)")
_NUMBER = re.compile(r"\d+\. +")
_NO = re.compile(r"(no|don't|do not|deny|reject|cancel|block)\b", re.IGNORECASE)
_YES = re.compile(r"(yes|allow|approve|accept|trust|proceed|continue)\b", re.IGNORECASE)


class Menu(NamedTuple):
    """The choices, one to a row, and the index of the selected one."""

    choices: list[str]
    selected: int

    def index_for(self, answer: str) -> int | None:
        if answer.isdigit():
            return int(answer) - 1 if 1 <= int(answer) <= len(self.choices) else None
        meaning = _YES if answer.lower().startswith("y") else _NO
        return next((at for at, choice in enumerate(self.choices) if meaning.match(choice)), None)


def menu_on(screen: Sequence[str]) -> Menu | None:
    """The lowest one. Its other choices are the adjoining rows that begin in the same column."""
    rows = "\n".join(screen).rstrip().split("\n")[-_ROWS:]
    marks = [(at, mark) for at, row in enumerate(rows) if (mark := _SELECTED.match(row))]
    if not marks:
        return None
    at, column = marks[-1][0], marks[-1][1].end()
    selected = rows[at][column:]

    def adjoining(side: Sequence[str]) -> list[str]:
        found = []
        for row in side:
            if row[:column].strip(" │") or not row[column:].strip(" │"):
                break
            is_numbered_alike = bool(_NUMBER.match(row, column)) == bool(_NUMBER.match(selected))
            if row[column] != " " and is_numbered_alike:  # Else it is a choice's second row.
                found.append(row[column:])
        return found

    before, after = adjoining(rows[:at][::-1])[::-1], adjoining(rows[at + 1 :])
    choices = [_NUMBER.sub("", row, 1).strip(" │") for row in (*before, selected, *after)]
    return Menu(choices, len(before)) if len(choices) > 1 else None
