"""The text that tells an agent of the memories at its start, and of changed rules at each turn."""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

from gateway.core.authority import Authority
from gateway.core.config import Action
from gateway.core.grants import Grant
from gateway.services.memory import packs
from gateway.services.memory.model import Memory
from gateway.services.memory.service import Memories

BUDGET = 800  # In tokens, for other grants' rules and the recent memories.
INSTRUCTIONS_BUDGET = 8000
MAX_SESSIONS = 64  # Of one grant. A session that has dropped out is told all rules again.
_TOO_MANY = (
    "The user has more rules than fit here. Read them: `gatewayd memory list --kind rule`.\n"
)
_READING = """\
This workspace has a memory that outlasts you, shared with other agents. In a shell:
- `gatewayd memory search 'QUERY'` before you investigate something.
- `gatewayd memory recall PATH` before you change a file.
"""
_WRITING = """\
- `gatewayd memory remember 'TEXT' --kind fact|rule|decision|failure --anchor PATH` for what the \
next agent should know. Never store a credential.
"""


class Briefings:
    """The writer of agents' briefings, which remembers the rules that each session was told."""

    def __init__(self, memories: Memories) -> None:
        self._memories = memories
        self._told: WeakKeyDictionary[Grant, dict[Hashable, set[str]]] = WeakKeyDictionary()

    async def first(self, authority: Authority, session: Hashable) -> str:
        """A session's opening text: how to use the memory, the rules, and recent memories."""
        actions = authority.rules.actions
        if Action.MEMORY_READ not in actions:
            return ""
        instructions = await self._memories.instructions(authority, INSTRUCTIONS_BUDGET)
        notes = await self._memories.orientation(authority, BUDGET, instructions=False)
        rules = await self._memories.rules_of_grants(authority, BUDGET)
        self._record_told(authority.grant, session, instructions.items + rules.items)
        usage = _READING + (_WRITING if Action.MEMORY_WRITE in actions else "")
        parts = usage, instructions.text, _TOO_MANY if instructions.truncated else "", notes.text
        return "\n".join(filter(None, parts))

    async def rule_changes(self, authority: Authority, session: Hashable) -> str:
        """The rules that have come or gone since the session was last told."""
        if Action.MEMORY_READ not in authority.rules.actions:
            return ""
        instructions = await self._memories.instructions(authority, INSTRUCTIONS_BUDGET)
        rules = (await self._memories.rules_of_grants(authority, BUDGET)).items
        told = self._told.get(authority.grant, {}).get(session, set())
        now = self._record_told(authority.grant, session, instructions.items + rules)
        # An agent needs no word of a rule that its own grant wrote.
        rules = [rule for rule in rules if rule.grant != authority.grant.name]
        text = packs.as_text(rule for rule in instructions.items + rules if rule.id not in told)
        if text and instructions.truncated:
            text += _TOO_MANY
        if gone := await self._memories.withdrawn(authority, sorted(told - now)):
            text += f"These rules no longer hold: {', '.join(gone)}.\n"
        return text

    def _record_told(self, grant: Grant, session: Hashable, rules: list[Memory]) -> set[str]:
        sessions = self._told.setdefault(grant, {})
        sessions.pop(session, None)
        sessions[session] = {rule.id for rule in rules}
        if len(sessions) > MAX_SESSIONS:
            del sessions[next(iter(sessions))]
        return sessions[session]
