"""The parser of agents' hook payloads, and the replies to them.

There are three dialects, and any agent may speak any: the programs' native hooks, Codex's `notify`,
and that of gatewayd's own extensions.
"""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from gateway.core.errors import invalid_params
from gateway.core.text import encodable
from gateway.services.agents.kinds import SESSION_ID

Effect = Literal[
    "start",
    "prompt",
    "work",
    "background",  # It is at its input box, and will go on when a task of its own ends.
    "attention",
    "answered",  # A question between turns has gone.
    "done",
    "failed",
    "interrupted",
    "ended",  # A turn has ended, and the hook does not say how.
    "end",
    "none",
]

_NATIVE: dict[str, Effect] = {
    "SessionStart": "start",
    "UserPromptSubmit": "prompt",
    "PreToolUse": "work",
    "PostToolUse": "work",
    "PostToolUseFailure": "work",
    "PermissionResult": "work",
    "PermissionRequest": "attention",
    "Stop": "done",
    "StopFailure": "failed",
    "Interrupt": "interrupted",
    "SessionEnd": "end",
    # Gemini CLI's names.
    "BeforeAgent": "prompt",
    "BeforeTool": "work",
    "AfterTool": "work",
    "AfterAgent": "ended",
}
_EXTENSION: dict[str, Effect] = {
    "session-start": "start",
    "prompt": "prompt",
    "answered": "answered",
    "tool-complete": "work",
    "attention": "attention",
    "done": "done",
    "session-end": "end",
}
_BEFORE_A_TOOL = ("PreToolUse", "BeforeTool")
_QUESTION_TOOLS = ("AskUserQuestion", "request_user_input", "ask_user")


class ToolUse(NamedTuple):
    """A tool that the agent is about to call."""

    name: str
    command: str | None
    path: str | None


class HookReport(NamedTuple):
    """The meaning of one hook, in any dialect."""

    effect: Effect
    session_id: str | None
    message: str  # A prompt, or at the end of a turn the agent's last words or its error.
    native: bool  # Of the dialect of the programs' own hooks.
    keeps_state: bool = False
    replaces_session: bool = False  # Its session is the pane's from now on, even within a turn.
    is_resumed: bool = False
    tool: ToolUse | None = None
    transcript: str = ""  # The path of the session's transcript.
    only_asks: bool = False  # It only asks for new memory rules, before a turn.
    event: str = ""  # The hook's name, in the native dialect.


def read_report(payload: bytes) -> HookReport:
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
        source = text("source") if effect == "start" else ""
        message = text("last_assistant_message", "prompt_response", "error_details", "error")
        return HookReport(
            effect,
            session_id,
            text("prompt") if effect == "prompt" else message,
            native=True,
            keeps_state=source == "compact",
            replaces_session=source in ("clear", "compact"),
            is_resumed=source == "resume",
            tool=_tool_use(fields) if name in _BEFORE_A_TOOL else None,
            transcript=text("transcript_path"),
            event=name,
        )
    if text("type") == "agent-turn-complete":
        effect = "done"
    else:
        effect = _EXTENSION.get(text("kind"), "none")
    if effect == "done" and (reason := text("stop_reason")) not in ("", "stop"):
        effect = "interrupted" if reason == "aborted" else "failed"
    return HookReport(
        effect,
        session_id,
        text("message", "last-assistant-message"),
        native=False,
        replaces_session="replaces_session" in fields,
        tool=_tool_use(fields) if text("kind") == "tool" else None,
        transcript=text("transcript_path"),
        only_asks=text("kind") == "news",
    )


def _tool_use(fields: dict[str, Any]) -> ToolUse | None:
    name, given = fields.get("tool_name"), fields.get("tool_input")

    def argument(*keys: str) -> str | None:
        values = (given.get(key) for key in keys) if isinstance(given, dict) else ()
        return next((encodable(value) for value in values if isinstance(value, str)), None)

    if not isinstance(name, str):
        return None
    path = argument("file_path", "filePath", "notebook_path", "path", "dir_path")
    return ToolUse(encodable(name), argument("command", "cmd"), path)


def _native_effect(name: str, fields: dict[str, Any]) -> Effect:
    if name in _BEFORE_A_TOOL and fields.get("tool_name") in _QUESTION_TOOLS:
        return "attention"
    if name == "Notification":
        kind = str(fields.get("notification_type")).lower()
        return "attention" if any(w in kind for w in ("permission", "input", "elicit")) else "none"
    if name == "Stop" and fields.get("background_tasks"):
        return "background"
    if name == "SessionEnd" and fields.get("reason") in ("clear", "resume"):
        return "none"  # The program stays, and its next SessionStart replaces the session.
    return _NATIVE.get(name, "none")


def reply_with(report: HookReport, context: str, warnings: Sequence[str]) -> bytes:
    """What a hook prints, in the dialect that the report came in.

    `context` is for the agent. `warnings` are for the user, where the dialect has room for them.
    """
    if not report.native:
        return context.encode()
    reply: dict[str, object] = {}
    if context:
        reply["hookSpecificOutput"] = {"hookEventName": report.event, "additionalContext": context}
    if warnings:
        reply["systemMessage"] = "\n".join(f"gatewayd: {warning}" for warning in warnings)
    return msgspec.json.encode(reply) if reply else b""
