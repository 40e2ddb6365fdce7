"""The proof that a request passed the check. Services ask it about each path."""

from collections.abc import Iterator
from contextlib import contextmanager

from gateway.core.config import Action
from gateway.core.errors import Denied
from gateway.core.grants import Grant
from gateway.core.policy import PathPolicy
from gateway.core.workspaces import Root
from gateway.system.clock import Clock


class Authority:
    """Made by `Gate.authorize` and nowhere else."""

    __slots__ = ("_clock", "grant", "policy", "root")

    def __init__(self, grant: Grant, root: Root, policy: PathPolicy, clock: Clock) -> None:
        self.grant, self.root, self.policy, self._clock = grant, root, policy, clock

    def require(self, action: Action) -> None:
        if action not in self.grant.actions:
            holder = next(g for g in self.grant.lineage if action not in g.profile.actions)
            profile = holder.record.profile_name
            raise Denied(
                "action_not_allowed",
                f"{holder.name!r} may not use {action} (rule profiles.{profile}.actions); "
                "to allow it, grant again with a profile that has it",
            )

    def can_read(self, path: str, *, directory: bool = False) -> bool:
        return Action.FILES_READ in self.grant.actions and not self.policy.against_reading(
            self.grant, self.root, path, directory=directory
        )

    def require_read(self, path: str, *, directory: bool = False) -> None:
        self.require(Action.FILES_READ)
        if against := self.policy.against_reading(self.grant, self.root, path, directory=directory):
            raise against()

    def require_write(self, path: str) -> None:
        self.require(Action.FILES_WRITE)
        if against := self.policy.against_writing(self.grant, self.root, path):
            raise against()

    @contextmanager
    def committing(self) -> Iterator[None]:
        """Hold this, in a worker thread, around the step that makes a change visible."""
        with self.grant.commit_lock:
            self.grant.require_live(self._clock.now())
            yield
