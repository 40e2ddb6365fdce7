"""The wiring of an agent to gatewayd at launch: hooks and tools, with no edit to its settings."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gateway.core.config import AgentKind
from gateway.core.grants import Grant
from gateway.services.repo.for_sandboxes import CONFIG_FILE
from gateway.system.agent_commands import BRIEFED, HOOK_SECONDS, TOOL_SECONDS, hook_line, mcp_server
from gateway.system.paths import GRANT_DIR_VARIABLE, PANE_VARIABLE, Paths

_HERE = Path(__file__).parent
_CLAUDE_EVENTS = (
    "SessionStart",
    "SessionEnd",
    "UserPromptSubmit",
    "PreToolUse",
    "PostToolUse",
    "PostToolUseFailure",
    "PermissionRequest",
    "Notification",
    "Stop",
    "StopFailure",
)
# With their timeouts, which Codex caps for two.
_CODEX_EVENTS = dict.fromkeys(
    ("SessionStart", "UserPromptSubmit", "PreToolUse", "PostToolUse", "PermissionRequest", "Stop"),
    HOOK_SECONDS,
) | {"Interrupt": 3, "SessionEnd": 3}
_PI_COMMANDS = ("install", "remove", "uninstall", "update", "list", "config", "auth", "mcp")
_MCP_VARIABLES = (GRANT_DIR_VARIABLE, PANE_VARIABLE)


class AgentLaunch(NamedTuple):
    """The additions to an agent's command line and environment."""

    arguments: list[str] = []
    env: dict[str, str] = {}


class Wiring:
    """The options that connect one launch of an agent to gatewayd."""

    def __init__(self, paths: Paths, grant: Grant, name: str, environ: Mapping[str, str]) -> None:
        self._grant = grant
        self._environ = environ
        self._is_sandboxed = not grant.rules.trusted
        self._hook = [str(paths.hook), name]
        self._hook_line = hook_line(paths, name)
        self._mcp = mcp_server(paths)

    def of(self, kind: AgentKind, arguments: Sequence[str] = ()) -> AgentLaunch:
        """The additions for this kind of agent. The user's own `arguments` will follow them."""
        match kind.wiring:
            case "claude":
                return self._claude(is_last=not arguments)
            case "codex":
                return self._codex()
            case "opencode":
                return self._opencode()
            case "gemini":
                return self._gemini()
            # A subcommand of Pi's must be its first argument, so nothing can be put before one.
            case "pi" if not arguments or arguments[0] not in _PI_COMMANDS:
                return self._pi()
        return AgentLaunch()

    def _write(self, name: str, content: object) -> str:
        return str(self._grant.files.write(name, msgspec.json.encode(content)))

    def _hooks(self, events: Sequence[str], timeout: int) -> dict[str, object]:
        run = {"type": "command", "command": self._hook_line, "timeout": timeout}
        return {event: [{"hooks": [run]}] for event in events}

    def _claude(self, *, is_last: bool) -> AgentLaunch:
        hooks = self._hooks(_CLAUDE_EVENTS, HOOK_SECONDS)
        # Set with the hooks, so that the server gives the memories if the user's replace these.
        settings: dict[str, object] = {"hooks": hooks, "env": BRIEFED}
        if self._is_sandboxed:
            settings["sandbox"] = {"enabled": False}
        words = ["--settings", self._write("claude-settings.json", settings)]
        if not self._mcp:
            return AgentLaunch(words)
        server = {key: self._mcp[key] for key in ("command", "args")}
        tools = [
            "--mcp-config",
            self._write("claude-mcp.json", {"mcpServers": {"gatewayd": server}}),
        ]
        # `--mcp-config` takes all the plain words that follow it.
        return AgentLaunch(words + tools if is_last else tools + words)

    def _codex(self) -> AgentLaunch:
        settings: dict[str, object] = {"notify": self._hook}  # For a Codex that runs no hooks.
        trusted = {}
        for event, timeout in _CODEX_EVENTS.items():
            settings[f"hooks.{event}"] = self._hooks([event], timeout)[event]
            label = re.sub(r"\B(?=[A-Z])", "_", event).lower()
            digest = _codex_hook_digest(label, self._hook_line, timeout)
            trusted[f"/<session-flags>/config.toml:{label}:0:0"] = {"trusted_hash": digest}
        settings["hooks.state"] = trusted
        if self._mcp:
            limits = {"startup_timeout_sec": 30, "tool_timeout_sec": TOOL_SECONDS}
            server = self._mcp | limits | {"env_vars": _MCP_VARIABLES}
            settings["mcp_optional_startup_grace_ms"] = 10_000  # Or its first turn lacks the tools.
            settings |= {f"mcp_servers.gatewayd.{key}": value for key, value in server.items()}
        if self._is_sandboxed:
            # Codex starts no sandbox for a profile that allows everything. Unlike with
            # `danger-full-access`, it still asks wherever the user's approval policy says so.
            everything = {"filesystem": {":root": "write"}, "network": {"enabled": True}}
            settings["allow_login_shell"] = False  # /etc/profile would replace the sandbox's PATH.
            settings |= {"default_permissions": "gatewayd", "permissions.gatewayd": everything}
        return AgentLaunch(
            [w for key, value in settings.items() for w in ("-c", f"{key}={_toml(value)}")]
        )

    def _opencode(self) -> AgentLaunch:
        config: dict[str, object] = {"plugin": [(_HERE / "opencode-plugin.js").as_uri()]}
        if mcp := self._mcp:
            server = {"type": "local", "command": [mcp["command"], *mcp["args"]]}
            more = {"environment": mcp["env"], "timeout": TOOL_SECONDS * 1000}
            config["mcp"] = {"gatewayd": server | more}
        # With any plugin it waits for an `npm install`, which offline would retry for minutes.
        env = {"npm_config_fetch_retries": "0"}
        if "OPENCODE_CONFIG_CONTENT" in self._environ:
            env["OPENCODE_CONFIG"] = self._write("opencode.json", config)
        else:
            env["OPENCODE_CONFIG_CONTENT"] = json.dumps(config)
        for_its_commands = {name: self._environ.get(name, "") for name in env}
        return AgentLaunch([], env | {"GATEWAYD_OPENCODE_VARIABLES": json.dumps(for_its_commands)})

    def _fork_of(self) -> str | None:
        """The project whose trust extends to the agent's fork of it. Only a sandbox allows that."""
        workspace = self._grant.workspace.path
        return workspace if self._is_sandboxed and self._grant.root.path != workspace else None

    def _pi(self) -> AgentLaunch:
        where = {"root": self._grant.root.path, "fork_of": self._fork_of()}
        self._write("pi.json", {"mcp": self._mcp or None, **where})
        return AgentLaunch(["-e", str(_HERE / "pi-extension.ts")])

    def _gemini(self) -> AgentLaunch:
        """Only variables: its hooks and tools come with the sandbox (`sandbox/agent_files.py`)."""
        if not self._is_sandboxed:
            return AgentLaunch()
        # Its shell tool turns Git's system config off, which is where a sandbox has the user's.
        git_config = str(self._grant.directory.path / CONFIG_FILE)
        env = {"GEMINI_SANDBOX": "false", "GIT_CONFIG_GLOBAL": git_config}
        if (project := self._fork_of()) and _gemini_trusts(project):
            env["GEMINI_CLI_TRUST_WORKSPACE"] = "true"
        return AgentLaunch([], env)


def _codex_hook_digest(event: str, line: str, timeout: int) -> str:
    """The hash by which Codex is told to trust one hook.

    Codex runs no hook without it. Its switch for trusting all hooks would run a project's too.
    """
    hook = {"async": False, "command": line, "timeout": timeout, "type": "command"}
    identity = msgspec.json.encode({"event_name": event, "hooks": [hook]}, order="sorted")
    return f"sha256:{hashlib.sha256(identity).hexdigest()}"


def _toml(value: object) -> str:
    """The value as TOML on one line. JSON's strings, numbers and booleans are TOML too."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_toml(key)}={_toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_toml, value)) + "]"
    return msgspec.json.encode(value).decode()


def _json_object(file: Path) -> dict[str, Any]:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(file.read_bytes(), type=dict[str, Any])
    return {}


def _gemini_trusts(project: str) -> bool:
    """Whether the user has told Gemini CLI to trust the project. The nearest rule decides."""
    rules = _json_object(Path.home() / ".gemini/trustedFolders.json")
    covering = {
        len(path): level != "DO_NOT_TRUST"
        for path, level in rules.items()
        if Path(project).is_relative_to(Path(path).parent if level == "TRUST_PARENT" else path)
    }
    return bool(covering) and covering[max(covering)]
