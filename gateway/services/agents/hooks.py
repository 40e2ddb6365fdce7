"""What a hook's payload means. There are three dialects, and any agent may speak any."""

import json
from typing import Any, Literal, NamedTuple

import msgspec

from gateway.core.errors import invalid_params
from gateway.core.text import encodable
from gateway.services.agents.kinds import SESSION_ID

Effect = Literal["start", "work", "attention", "done", "failed", "interrupted", "end", "none"]

_NATIVE: dict[str, Effect] = {
    "SessionStart": "start",
    "UserPromptSubmit": "work",
    "PreToolUse": "work",
    "PostToolUse": "work",
    "PostToolUseFailure": "work",
    "PermissionResult": "work",
    "PermissionRequest": "attention",
    "Stop": "done",
    "StopFailure": "failed",
    "Interrupt": "interrupted",
    "SessionEnd": "end",
}
_EXTENSION: dict[str, Effect] = {
    "session-start": "start",
    "prompt": "work",
    "tool-complete": "work",
    "attention": "attention",
    "done": "done",
    "session-end": "end",
}
_QUESTION_TOOLS = ("AskUserQuestion", "request_user_input")


class Report(NamedTuple):
    effect: Effect
    session_id: str | None
    message: str  # The agent's last words, at the end of a turn.
    native: bool  # Of the dialect that reports everything, so that the screen can be ignored.
    keeps_state: bool = False


def read_report(payload: bytes) -> Report:
    try:
        fields = json.loads(payload)  # Unlike msgspec it takes half of an emoji, which agents send.
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise invalid_params("a hook's payload is a JSON object")

    def text(*keys: str) -> str:
        return encodable(next((fields[k] for k in keys if isinstance(fields.get(k), str)), ""))

    session = text("session_id", "thread-id")
    session_id = session if SESSION_ID.fullmatch(session) else None
    if name := text("hook_event_name"):
        effect = _native_effect(name, fields)
        compacted = effect == "start" and fields.get("source") == "compact"
        return Report(effect, session_id, text("last_assistant_message"), True, compacted)
    effect = (
        "done" if text("type") == "agent-turn-complete" else _EXTENSION.get(text("kind"), "none")
    )
    if effect == "done" and (reason := text("stop_reason")) not in ("", "stop"):
        effect = "interrupted" if reason == "aborted" else "failed"
    return Report(effect, session_id, text("message", "last-assistant-message"), False)


def _native_effect(name: str, fields: dict[str, Any]) -> Effect:
    if name == "PreToolUse" and fields.get("tool_name") in _QUESTION_TOOLS:
        return "attention"
    if name == "Notification":
        kind = str(fields.get("notification_type"))
        return "attention" if any(w in kind for w in ("permission", "input", "elicit")) else "none"
    if name == "Stop" and fields.get("background_tasks"):
        return "work"
    if name == "SessionEnd" and fields.get("reason") in ("clear", "resume"):
        return "none"  # The program stays, and its next SessionStart replaces the session.
    return _NATIVE.get(name, "none")


def reply_with(report: Report, context: str) -> bytes:
    """What a hook prints to give its agent some text, in the dialect that the report came in."""
    if not report.native:
        return context.encode()
    output = {"hookEventName": "SessionStart", "additionalContext": context}
    return msgspec.json.encode({"hookSpecificOutput": output})
