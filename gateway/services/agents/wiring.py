"""What an agent is given at launch: hooks, its own state, and nothing in the user's settings."""

import os
import shlex
import sys
from pathlib import Path

import msgspec

import gateway
from gateway.core.config import AgentKind
from gateway.core.grants import Grant
from gateway.services.sandbox.tree import guarded
from gateway.services.terminal.launcher import Needs
from gateway.system.paths import Paths, make_private_directory, write_private_file
from gateway.system.sandbox import Mount

_CLAUDE_EVENTS = (
    *("SessionStart", "SessionEnd", "UserPromptSubmit", "PreToolUse", "PostToolUse"),
    *("PostToolUseFailure", "PermissionRequest", "Notification", "Stop", "StopFailure"),
)


class Wiring:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._hook = paths.api / "bin" / "gatewayd-hook"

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
                return ["--settings", _write(grant, "claude-settings.json", settings)]
            case "codex":
                return ["-c", f"notify={msgspec.json.encode(hook).decode()}"]
            case "pi":
                return ["-e", str(Path(__file__).with_name("pi-extension.ts"))]
        return []

    def needs(self, grant: Grant, kind: AgentKind | None) -> Needs:
        socket = (
            self._paths.admin_socket if grant is grant.owner else grant.directory.control_socket
        )
        env = {f"{prefix}_HOOK_EXE": str(self._hook) for prefix in ("PEBREL", "NEBULA")}
        env["GATEWAYD_CONTROL_SOCKET"] = str(socket)
        if kind is None or grant.trusted:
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


def _write(grant: Grant, name: str, content: object) -> str:
    write_private_file(grant.directory.path / name, msgspec.json.encode(content))
    return str(grant.directory.path / name)
