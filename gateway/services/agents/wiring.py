"""What an agent is given at launch: hooks and tools, and nothing in the user's settings."""

import shlex
from importlib.util import find_spec
from pathlib import Path

import msgspec

from gateway.core.config import AgentKind
from gateway.core.grants import Grant
from gateway.system.paths import GRANT_DIR_VARIABLE, PANE_VARIABLE, Paths
from gateway.system.private_files import write_private_file

_CLAUDE_EVENTS = (
    *("SessionStart", "SessionEnd", "UserPromptSubmit", "PreToolUse", "PostToolUse"),
    *("PostToolUseFailure", "PermissionRequest", "Notification", "Stop", "StopFailure"),
)
_CODEX_MCP = {
    "env_vars": [GRANT_DIR_VARIABLE, PANE_VARIABLE],  # Codex passes on only those that are named.
    "startup_timeout_sec": 30,
    "tool_timeout_sec": 960,  # Longer than any tool waits.
}


class Wiring:
    """The options that connect each kind of agent to gatewayd."""

    def __init__(self, paths: Paths) -> None:
        self._hook = paths.hook
        self._mcp = {"command": str(paths.command), "args": ["mcp"]} if find_spec("mcp") else None

    def arguments(self, name: str, kind: AgentKind, grant: Grant) -> list[str]:
        hook = [str(self._hook), name]
        match kind.wiring:
            case "claude":
                run = [{"hooks": [{"type": "command", "command": shlex.join(hook), "timeout": 10}]}]
                settings = {"hooks": dict.fromkeys(_CLAUDE_EVENTS, run)}
                words = ["--settings", _write(grant, "claude-settings.json", settings)]
                if self._mcp:  # Last, since the option takes all the words that follow it.
                    servers = {"mcpServers": {"gatewayd": self._mcp}}
                    words += ["--mcp-config", _write(grant, "claude-mcp.json", servers)]
                return words
            case "codex":
                words = _codex_setting("notify", hook)
                if self._mcp:
                    for key, value in (self._mcp | _CODEX_MCP).items():
                        words += _codex_setting(f"mcp_servers.gatewayd.{key}", value)
                return words
            case "pi":
                return ["-e", str(Path(__file__).with_name("pi-extension.ts"))]
        return []


def _codex_setting(key: str, value: object) -> list[str]:
    """The value is TOML, of which JSON's strings, numbers and arrays are a part."""
    return ["-c", f"{key}={msgspec.json.encode(value).decode()}"]


def _write(grant: Grant, name: str, content: object) -> str:
    write_private_file(grant.directory.path / name, msgspec.json.encode(content))
    return str(grant.directory.path / name)
