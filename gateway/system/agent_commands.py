"""The two commands through which an agent reaches gatewayd: its hook, and its MCP server."""

import shlex
from importlib.util import find_spec
from typing import Any

from gateway.system.paths import BRIEFED_VARIABLE, Paths

HOOK_SECONDS = 10
TOOL_SECONDS = 960  # Longer than any tool waits.
BRIEFED = {BRIEFED_VARIABLE: "1"}


def hook_line(paths: Paths, kind: str) -> str:
    """For a shell. It never fails, although a logout removes the file itself."""
    return f"{shlex.join([str(paths.hook), kind])} || true"


def mcp_server(paths: Paths) -> dict[str, Any]:
    """Empty without the `mcp` extra."""
    if not find_spec("mcp"):
        return {}
    return {"command": str(paths.command), "args": ["mcp"], "env": BRIEFED}
