"""The text that tells an agent about its sandbox, so that it need not guess from errors."""

import json
import shlex
from contextlib import suppress

from gateway.core.authority import Authority
from gateway.core.config import Action
from gateway.core.grants import Grant

_FILE = "briefing.txt"  # Among the grant's files.
_MAX_NAMED = 6
_FILTERED_NETWORK = (
    "- Only some hosts can be reached. A connection to another may wait for the user, and then "
    "fails. `gatewayd why {0} connect HOST:PORT` gives the command with which the user allows it. "
    "The user reaches a server of yours after `gatewayd publish {0}`."
)


def write_briefing(authority: Authority, masked: list[str]) -> None:
    rules = authority.rules
    # Whoever can write the root chooses these names, so they are quoted.
    named = ", ".join(json.dumps(path[:80]) for path in masked[:_MAX_NAMED])
    more = f" and {len(masked) - _MAX_NAMED} more" if len(masked) > _MAX_NAMED else ""
    globs = " and ".join(" ".join(globs.patterns) or "nothing" for _, globs in rules.write)
    writes = f"only {globs}" if globs else "all"
    lines = [
        f"You run in a gatewayd sandbox, as the grant {authority.grant.name!r}.",
        f"- You can write {writes} of {json.dumps(authority.root.path)}, except for Git hooks and "
        "the settings of agents and editors."
        if Action.FILES_WRITE in rules.actions
        else f"- {json.dumps(authority.root.path)} is read-only.",
        "- Other projects and the user's home, with its keys and Git credentials, are hidden. "
        "Your home and /tmp are your own.",
        f"- Secrets read as empty: {named}{more}." if masked else "",
        "" if rules.network else "- There is no network.",
        _FILTERED_NETWORK.format(shlex.quote(authority.grant.name)) if rules.is_filtered else "",
        "" if rules.may_commit else "- Git is read-only.",
        "If that is in your way, do not work around it. Ask the user, who can change the grant.",
    ]
    authority.grant.files.write(_FILE, "\n".join(filter(None, lines)).encode())


def read_briefing(grant: Grant) -> str:
    """The text that `write_briefing` stored. Empty for a grant that has no sandbox."""
    with suppress(OSError):
        return grant.files.read(_FILE).decode()
    return ""
