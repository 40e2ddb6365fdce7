"""The proof that a request passed the check. Services ask it about each path."""

from collections.abc import Iterator
from contextlib import contextmanager

from gateway.core.config import Action, Profile
from gateway.core.errors import Denied, Rule
from gateway.core.grants import Grant
from gateway.core.policy import PathPolicy
from gateway.core.rules import Rules
from gateway.core.workspaces import Root
from gateway.system.clock import Clock


class Authority:
    """Made by `Gate.authorize` and nowhere else."""

    __slots__ = ("_clock", "grant", "policy", "root")

    def __init__(self, grant: Grant, root: Root, policy: PathPolicy, clock: Clock) -> None:
        self.grant, self.root, self.policy, self._clock = grant, root, policy, clock

    @property
    def rules(self) -> Rules:
        return self.grant.rules

    def require(self, action: Action) -> None:
        if action not in self.grant.rules.actions:
            holder = self.grant.holder_of(lambda profile: action not in profile.actions)
            raise Denied(
                "action_not_allowed",
                f"{holder.name!r} may not use {action} (rule profiles."
                f"{holder.record.profile_name}.actions); to allow it, grant again with a profile "
                "that has it",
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
                "action_not_allowed",
                f"{holder.name!r} may not start {kind} (rule profiles."
                f"{holder.record.profile_name}.agent_kinds); add it there and grant again",
                Rule("agent_kinds", holder.name, "start", kind),
            )

    def can_read(self, path: str, *, directory: bool = False) -> bool:
        return Action.FILES_READ in self.grant.rules.actions and not self.policy.against_reading(
            self.grant.rules, self.root, path, directory=directory
        )

    def require_read(self, path: str, *, directory: bool = False) -> None:
        self.require(Action.FILES_READ)
        if against := self.policy.against_reading(
            self.grant.rules, self.root, path, directory=directory
        ):
            raise against()

    def require_write(self, path: str) -> None:
        self.require(Action.FILES_WRITE)
        if against := self.policy.against_writing(self.grant.rules, self.root, path):
            raise against()

    @contextmanager
    def committing(self) -> Iterator[None]:
        """Hold this, in a worker thread, around the step that makes a change visible."""
        with self.grant.commit_lock:
            self.grant.require_live(self._clock.now())
            yield


def owner_only(what: str) -> Denied:
    return Denied(
        "owner_only",
        f"{what} is for the owner (rule: no way up); run it outside this grant",
        Rule("no_way_up", operation=what),
    )
