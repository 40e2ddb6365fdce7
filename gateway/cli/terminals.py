"""Helpers for reading and typing into panes, shared by the pane, agent and MCP commands."""

from typing import Any

from gateway.client import AdminClient, TerminalClient


def terminals(workspace: str) -> TerminalClient:
    return TerminalClient(AdminClient(workspace).access().nebula)


def pane_in(snapshot: dict[str, Any], pane: int) -> dict[str, Any]:
    panes = (p for window in snapshot["windows"] for tab in window["tabs"] for p in tab["panes"])
    found: dict[str, Any] = next(p for p in panes if p["id"] == pane)
    return found


def rows_for(lines: int) -> int:
    """Enough rows to find `lines` lines above the blank end of the screen."""
    return min(2000, lines + 200)


def last_lines(read: dict[str, Any], lines: int) -> str:
    return "\n".join(read["text"].rstrip().splitlines()[-lines:])


def typing_method(text: str) -> str:
    """The last word of the method that sends this text. Several lines, or tabs, must be pasted."""
    return "prompt" if text.isprintable() else "paste"
