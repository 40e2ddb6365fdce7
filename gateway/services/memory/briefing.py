"""What an agent is told of the workspace's memory when it starts."""

from gateway.core.authority import Authority
from gateway.core.config import Action
from gateway.services.memory.service import Memories

BUDGET = 800
_READING = """\
This workspace has a memory that outlasts you, shared with other agents. In a shell:
- `gatewayd memory search 'QUERY'` before you investigate something.
- `gatewayd memory recall PATH` before you change a file.
"""
_WRITING = """\
- `gatewayd memory remember 'TEXT' --kind fact|rule|decision|failure --anchor PATH` for what the \
next agent should know. Never store a credential.
"""


async def briefing(memories: Memories, authority: Authority) -> str:
    actions = authority.rules.actions
    if Action.MEMORY_READ not in actions:
        return ""
    known = (await memories.orientation(authority, BUDGET)).text
    return "\n".join(filter(None, [_READING + _WRITING * (Action.MEMORY_WRITE in actions), known]))
