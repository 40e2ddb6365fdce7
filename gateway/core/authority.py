"""The proof that a request passed the check. Services ask it about each path."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from gateway.core.config import Action, Profile
from gateway.core.errors import Denied, Rule
from gateway.core.grants import Grant
from gateway.core.policy import PathPolicy
from gateway.core.rules import Rules
from gateway.core.workspaces import Root
from gateway.system.clock import Clock
from gateway.system.reasons import Reason


class Authority:
    """A live grant, as a request that passed the check may use it.

    Only the dispatcher makes one. From one, a service can get those of its descendants, and never
    that of an ancestor.
    """

    __slots__ = ("_checked_rules", "_clock", "grant", "policy", "root")
    _checked_rules: Rules
    _clock: Clock
    grant: Grant
    policy: PathPolicy
    root: Root

    def __init__(self, *_: NoReturn) -> None:
        raise TypeError("an Authority comes from the dispatcher, for a request that it admitted")

    @classmethod
    def _issue(cls, grant: Grant, root: Root, policy: PathPolicy, clock: Clock) -> "Authority":
        grant.require_live(clock.now())
        self = object.__new__(cls)
        self.grant, self.root, self.policy, self._clock = grant, root, policy, clock
        self._checked_rules = grant.rules
        return self

    def as_descendant(self, grant: Grant) -> "Authority":
        """The authority of a grant that this one governs, which is never more than its own."""
        if not self.grant.governs(grant):
            raise Denied(
                Reason.NOT_A_DESCENDANT,
                f"{self.grant.name!r} cannot act for {grant.name!r} (rule: no way up)",
                Rule("no_way_up", subject=grant.name),
            )
        grant.require_in_place()
        return self._issue(grant, grant.root, self.policy, self._clock)

    def require_live(self) -> None:
        """Ask again after a wait, just before an act that cannot be cancelled."""
        self.grant.require_live(self._clock.now())

    @property
    def rules(self) -> Rules:
        return self.grant.rules

    def require(self, action: Action) -> None:
        if action not in self.grant.rules.actions:
            holder = self.grant.holder_of(lambda profile: action not in profile.actions)
            example = ", such as `read-only`" if action is Action.TERMINAL else ""
            raise Denied(
                Reason.ACTION_NOT_ALLOWED,
                f"{holder.name!r} may not use {action} (rule profiles."
                f"{holder.record.profile_name}.actions); to allow it, grant again with a profile "
                f"that has it{example}",
                Rule("actions", holder.name, action),
            )

    def require_owner(self, what: str) -> None:
        if not self.grant.is_owner:
            raise owner_only(what)

    def require_kind(self, kind: str) -> None:
        """Refuse unless the grant may start this kind of agent."""

        def lacks_it(limited: Rules | Profile) -> bool:
            return limited.agent_kinds is not None and kind not in limited.agent_kinds

        if lacks_it(self.rules):
            holder = self.grant.holder_of(lacks_it)
            raise Denied(
                Reason.ACTION_NOT_ALLOWED,
                f"{holder.name!r} may not start {kind} (rule profiles."
                f"{holder.record.profile_name}.agent_kinds); add it there and grant again",
                Rule("agent_kinds", holder.name, "start", kind),
            )

    def can_read(self, path: str, *, directory: bool = False) -> bool:
        return Action.FILES_READ in self.grant.rules.actions and not self.policy.read_denial(
            self.grant.rules, self.root, path, directory=directory
        )

    def require_read(self, path: str, *, directory: bool = False) -> None:
        self.require(Action.FILES_READ)
        if against := self.policy.read_denial(
            self.grant.rules, self.root, path, directory=directory
        ):
            raise against()

    def require_write(self, path: str) -> None:
        self.require(Action.FILES_WRITE)
        if against := self.policy.write_denial(self.grant.rules, self.root, path):
            raise against()

    @contextmanager
    def committing(self, *paths: str) -> Iterator[None]:
        """Hold this, in a worker thread, around the step that makes a change to `paths` visible."""
        with self.grant.commit_lock:
            self.require_live()
            if self.grant.rules is not self._checked_rules:  # They were amended meanwhile.
                for path in paths:
                    self.require_write(path)
            yield


def owner_only(what: str) -> Denied:
    return Denied(
        Reason.OWNER_ONLY,
        f"{what} is for the owner (rule: no way up); run it outside this grant",
        Rule("no_way_up", operation=what),
    )
