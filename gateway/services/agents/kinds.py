"""Telling agent programs apart, and the command lines that start them."""

import os
import re
from collections.abc import Sequence

from gateway.core.config import AgentKind, Config
from gateway.core.errors import Refused, invalid_params
from gateway.system.reasons import Reason

# No leading dash, which would make it an option.
SESSION_ID = re.compile(r"[A-Za-z0-9._][A-Za-z0-9._-]{0,63}")
_RUNNER = re.compile(r"env|node|npx|bunx?|deno|uvx?|python[\d.]*|(ba|da|z)?sh")


def kind_called(config: Config, name: str) -> str | None:
    name = name.lower()
    return next((k for k, kind in config.kinds.items() if name == k or name in kind.aliases), None)


def identify(config: Config, argv: Sequence[str]) -> str | None:
    """The kind of agent that a command line runs, looking through interpreters."""
    for word in argv:
        name = os.path.basename(word)
        if word.startswith("-") or "=" in word or _RUNNER.fullmatch(name):
            continue
        package = []
        if "/node_modules/" in word:
            package = word.split("/node_modules/")[-1].split("/")[:2]
        return next(filter(None, (kind_called(config, n) for n in (name, *package))), None)
    return None


def launch_command(config: Config, name: str, session_id: str | None) -> tuple[str, list[str]]:
    """The kind's proper name, and the words that start or resume it."""
    found = kind_called(config, name)
    if found is None:
        known = ", ".join(k for k, kind in config.kinds.items() if kind.command)
        raise invalid_params(f"the agent kinds are: {known}")
    kind: AgentKind = config.kinds[found]
    if not kind.command:
        raise Refused(
            Reason.AGENT_LAUNCH_UNSUPPORTED, f"set kinds.{found}.command to start {found}"
        )
    if session_id is None:
        return found, list(kind.command)
    if not kind.resume or not SESSION_ID.fullmatch(session_id):
        raise Refused(
            Reason.AGENT_RESUME_UNSUPPORTED, f"{found} cannot resume a session with that id"
        )
    return found, [*kind.command, *(word.replace("{id}", session_id) for word in kind.resume)]
