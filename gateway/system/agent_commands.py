"""The two commands through which an agent reaches gatewayd: its hook, and its MCP server."""

import shlex
from importlib.util import find_spec
from typing import Any

from gateway.system.paths import BRIEFED_VARIABLE, Paths

HOOK_SECONDS = 10
TOOL_SECONDS = 960  # Longer than any tool waits.
BRIEFED = {BRIEFED_VARIABLE: "1"}


def hook_line(paths: Paths, kind: str) -> str:
    """The shell command that runs the hook.

    It never fails, even after a logout removed the file.
    """
    return f"{shlex.join([str(paths.hook), kind])} || true"


def mcp_server(paths: Paths) -> dict[str, Any]:
    """An agent's settings entry for gatewayd's MCP server. Empty without the `mcp` extra."""
    if not find_spec("mcp"):
        return {}
    return {"command": str(paths.command), "args": ["mcp"], "env": BRIEFED}
