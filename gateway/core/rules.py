"""The effective rights of a grant, as one value."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gateway.core.config import Action, Profile
from gateway.core.globs import Globs, compiled
from gateway.core.hosts import HostRule
from gateway.system.paths import is_within


class Scope(NamedTuple):
    """Globs that a path must match, with the name of the grant that has them."""

    holder: str
    globs: Globs


class HostScope(NamedTuple):
    """Rules that a connection must pass, with the name of the grant that has them."""

    holder: str
    rules: tuple[HostRule, ...]
    model_hosts: bool


@dataclass(frozen=True, slots=True)
class Rules:
    """The rights of a profile, or those that several profiles have in common.

    The fields are a profile's keys. Globs cannot be merged, so a path must pass every scope.
    """

    actions: frozenset[Action]
    read: tuple[Scope, ...]
    write: tuple[Scope, ...]
    trusted: bool
    siblings: bool
    gate_writes: bool
    agent_kinds: frozenset[str] | None
    network: bool
    git_read_only: bool
    mounts: tuple[str, ...]
    writable_mounts: tuple[str, ...]
    pass_env: tuple[str, ...]
    env: Mapping[str, str]
    max_processes: int
    shared_memory_mb: int
    allow_secrets: tuple[Scope, ...]  # With no scope, no secret is allowed; unlike for `read`.
    checkpoints: bool
    hosts: tuple[HostScope, ...]  # Innermost first. With none, the network is open or off.
    ask: bool
    keys: tuple[str, ...]

    @classmethod
    def of(cls, holder: str, profile: Profile) -> "Rules":
        hosts = tuple(map(HostRule.parse, profile.hosts or ()))
        secrets = profile.allow_secrets
        return cls(
            actions=frozenset(profile.actions),
            read=_scopes(holder, profile.read),
            write=_scopes(holder, profile.write),
            trusted=profile.trusted,
            siblings=profile.siblings,
            gate_writes=profile.gate_writes,
            agent_kinds=None if profile.agent_kinds is None else frozenset(profile.agent_kinds),
            network=profile.network,
            git_read_only=profile.git_read_only,
            mounts=tuple(map(_expanded, profile.mounts)),
            writable_mounts=tuple(map(_expanded, profile.writable_mounts)),
            pass_env=profile.pass_env,
            env=profile.env,
            max_processes=profile.max_processes,
            shared_memory_mb=profile.shared_memory_mb,
            allow_secrets=(Scope(holder, compiled(secrets)),) if secrets else (),
            checkpoints=profile.checkpoints,
            hosts=(HostScope(holder, hosts, profile.model_hosts),) if profile.has_filter else (),
            ask=profile.ask,
            keys=profile.keys,
        )

    @property
    def is_filtered(self) -> bool:
        """Whether its sandboxes reach the network through the daemon."""
        return self.network and bool(self.hosts)

    @property
    def may_commit(self) -> bool:
        """Whether it may commit, which takes the right to read and write the whole root.

        That is because a commit can hold any file.
        """
        whole_root = all("" in (globs.subtrees() or ()) for _, globs in self.read + self.write)
        files = {Action.FILES_READ, Action.FILES_WRITE}
        return whole_root and files <= self.actions and not self.git_read_only

    def allows_secret(self, path: str) -> bool:
        scopes = self.allow_secrets
        return bool(scopes) and all(
            globs.covers(path) or (path.endswith("/") and globs.reaches(path[:-1]))
            for _, globs in scopes
        )

    def within(self, outer: "Rules") -> "Rules":
        """The rights that both allow. A trusted `outer` has no sandbox, so puts no bound on one."""
        bound = self if outer.trusted else outer
        if self.agent_kinds is None or outer.agent_kinds is None:
            kinds = outer.agent_kinds if self.agent_kinds is None else self.agent_kinds
        else:
            kinds = self.agent_kinds & outer.agent_kinds
        writable = _inside(self.writable_mounts, bound.writable_mounts)
        only_readable = (*self.mounts, *(p for p in self.writable_mounts if p not in writable))
        secrets = self.allow_secrets + (() if outer.trusted else outer.allow_secrets)
        return Rules(
            actions=self.actions & outer.actions,
            read=self.read + outer.read,
            write=self.write + outer.write,
            trusted=self.trusted and outer.trusted,
            siblings=self.siblings and bound.siblings,
            gate_writes=self.gate_writes or outer.gate_writes,
            agent_kinds=kinds,
            network=self.network and outer.network,
            git_read_only=self.git_read_only or outer.git_read_only,
            mounts=_inside(only_readable, bound.mounts + bound.writable_mounts),
            writable_mounts=writable,
            pass_env=tuple(name for name in self.pass_env if name in bound.pass_env),
            env=self.env,
            max_processes=min(self.max_processes, bound.max_processes),
            shared_memory_mb=min(self.shared_memory_mb, bound.shared_memory_mb),
            allow_secrets=secrets if self.allow_secrets and bound.allow_secrets else (),
            checkpoints=self.checkpoints,
            hosts=self.hosts + outer.hosts,
            ask=self.ask and outer.ask,
            keys=tuple(name for name in self.keys if name in bound.keys),
        )


def _scopes(holder: str, patterns: tuple[str, ...]) -> tuple[Scope, ...]:
    globs = compiled(patterns)
    return () if globs.everything else (Scope(holder, globs),)


def _expanded(path: str) -> str:
    return os.path.normpath(os.path.expanduser(path))


def _inside(paths: tuple[str, ...], folders: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(path for path in paths if any(is_within(path, folder) for folder in folders))
