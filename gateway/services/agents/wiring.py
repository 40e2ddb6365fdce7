"""What an agent is given at launch: hooks, tools, its state, and nothing in the user's settings."""

import os
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import msgspec

import gateway
from gateway.core.config import AgentKind
from gateway.core.grants import Grant
from gateway.services.sandbox.tree import guarded
from gateway.services.terminal.launcher import PANE_VARIABLE, Needs
from gateway.system.paths import GRANT_DIR_VARIABLE, Paths
from gateway.system.private_files import make_private_directory, write_private_file
from gateway.system.sandbox import Mount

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
    def __init__(self, paths: Paths) -> None:
        self._hook = paths.api / "bin" / "gatewayd-hook"
        server = {"command": str(paths.api / "bin" / "gatewayd"), "args": ["mcp"]}
        self._mcp = server if find_spec("mcp") else None

    def install_hook(self) -> None:
        script = Path(gateway.__file__).with_name("hook.py")
        line = shlex.join([os.path.realpath(sys.executable), "-I", "-S", str(script)])
        make_private_directory(self._hook.parent)
        write_private_file(self._hook, os.fsencode(f'#!/bin/sh\nexec {line} "$@"\n'), 0o700)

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

    def needs(self, grant: Grant, kind: AgentKind | None) -> Needs:
        env = {f"{prefix}_HOOK_EXE": str(self._hook) for prefix in ("PEBREL", "NEBULA")}
        env["GATEWAYD_CONTROL_SOCKET"] = str(grant.control_socket)
        if kind is None or grant.rules.trusted:
            return Needs(env=env)
        places = [os.path.expanduser(place) for place in kind.state]
        if moved := os.environ.get(kind.state_variable):
            env[kind.state_variable] = os.path.abspath(moved)
            places = [os.path.abspath(moved) + "/"]
        mounts = []
        for place in places:
            if place.endswith("/"):  # Made now, so that a first login is kept too.
                os.makedirs(place, 0o700, exist_ok=True)
            if os.path.exists(place):
                mounts.append(Mount("write", place.rstrip("/")))
                mounts += [m for name in kind.state_read_only for m in guarded(place + name)]
        return Needs(mounts, kind.pass_env, env)


def _codex_setting(key: str, value: object) -> list[str]:
    """The value is TOML, of which JSON's strings, numbers and arrays are a part."""
    return ["-c", f"{key}={msgspec.json.encode(value).decode()}"]


def _write(grant: Grant, name: str, content: object) -> str:
    write_private_file(grant.directory.path / name, msgspec.json.encode(content))
    return str(grant.directory.path / name)
