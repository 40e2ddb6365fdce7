"""The live workspaces and grants: how they begin, and how they end."""

import os
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

import trio

from gateway.core.config import BUILT_IN_PROFILES, Profile
from gateway.core.credentials import Credentials, new_token
from gateway.core.errors import (
    Denied,
    GatewayError,
    NotFound,
    Refused,
    Rule,
    StorageError,
    explain,
    invalid_params,
)
from gateway.core.gate import Gate
from gateway.core.grants import OWNER, Closer, Grant, GrantRecord, Tally, check_name
from gateway.core.state import State, fingerprint
from gateway.core.text import readable
from gateway.core.workspaces import Root
from gateway.system import repository
from gateway.system.errors import HostError
from gateway.system.paths import Paths, is_within
from gateway.system.private_files import make_private_directory
from gateway.system.sockets import require_unserved

MAX_GRANTS = 4096
MAX_WORKSPACES = 256
MAX_DEPTH = 16


@dataclass
class _Ending:
    tally: Tally = field(default_factory=Tally)
    failure: GatewayError | None = None


class Registry:
    """`openers` run for each grant as it goes live, and `closers` as it ends."""

    def __init__(self, gate: Gate, state: State, paths: Paths, nursery: trio.Nursery) -> None:
        self.credentials = Credentials(state)
        self.openers: list[Callable[[Grant], None]] = []
        self.closers: list[Closer] = []
        self.owners: dict[str, Grant] = {}
        self._gate, self._state, self._paths, self._nursery = gate, state, paths, nursery
        self._by_key: dict[str, Grant] = {}
        self._by_name: dict[tuple[str, str], Grant] = {}
        self._adding_workspace = trio.Lock()
        # One for each name: ending the earlier generation may take long, and holds up no other.
        self._naming: WeakValueDictionary[tuple[str, str], trio.Lock] = WeakValueDictionary()
        self._coming: set[tuple[str, str]] = set()  # Being made, so counted towards the limit.
        self._expiry_timer = trio.CancelScope()

    def grants(self) -> list[Grant]:
        return [grant for grant in self._by_key.values() if not grant.ended]

    def by_key(self, key: str) -> Grant | None:
        grant = self._by_key.get(key)
        return grant if grant and not grant.ended else None

    def by_name(self, owner: Grant, name: str) -> Grant | None:
        """Includes a grant that is still ending, so that a second revoke waits for the first."""
        return self._by_name.get((owner.root.path, name))

    def locate(self, directory: str) -> tuple[Grant, str]:
        """The owner of the workspace that holds `directory`, and the root that it lies in."""
        directory = os.path.realpath(directory)
        top = repository.top_level(directory)
        while directory not in self.owners:
            if directory == top and (main := repository.main_checkout(top)) in self.owners:
                return self.owners[main], top
            if directory == "/":
                raise NotFound(
                    "unknown_workspace",
                    "this directory is in no workspace; add it with `gatewayd workspace add`",
                )
            directory = os.path.dirname(directory)
        return self.owners[directory], directory

    async def restore(self) -> None:
        """Bring back the stored grants. Each then needs `open`."""
        # A daemon with other state may be using this runtime directory, which is swept below.
        require_unserved(self._paths.admin_socket)
        self._make_directories()
        for record, hashes in await self._state.live_grants():
            parent = self._by_key.get(record.parent or "")
            expired = record.expires_at is not None and record.expires_at <= self._gate.clock.now()
            if expired or (record.parent and not parent):
                await self._state.end_grants([record.key], "expired")
            else:
                root = _root_for(parent, record.root, record.root_identity)
                await self._enroll(self._make_live(record, root, parent), hashes, None)
        for name in set(os.listdir(self._paths.grants)) - set(self._by_key):
            shutil.rmtree(self._paths.grants / name, ignore_errors=True)
        self._nursery.start_soon(self._end_expired)

    def open(self, grant: Grant) -> None:
        """Put the grant's directory and sockets in place, if they are not."""
        self._make_directories(grant.directory.path)
        self.credentials.write_token_file(grant)
        for opener in self.openers:
            opener(grant)

    def _make_directories(self, *more: Path) -> None:
        """From the top each time: a cleaner of /tmp may have left the name to another user."""
        for directory in (self._paths.runtime, self._paths.grants, *more):
            make_private_directory(directory)

    async def add_workspace(self, directory: str) -> Grant:
        path = repository.main_checkout(os.path.realpath(directory))
        if not os.path.isdir(path):
            raise NotFound("not_a_directory", f"{directory} is not a directory")
        if readable(path) != path:
            raise invalid_params("the path of a workspace must be UTF-8")
        if any(is_within(path, own) for own in self._gate.policy.own_places):
            raise Refused("gatewayd_directory", f"{path} belongs to gatewayd itself")
        async with self._adding_workspace:
            if known := self.owners.get(path):
                if known.root.is_in_place() and not known.ended:
                    for grant in known.family():
                        if not grant.ended:
                            self.open(grant)
                    return known
                await self.end(known, "replaced")
            if len(self.owners) >= MAX_WORKSPACES:
                raise Refused("too_many_workspaces", f"at most {MAX_WORKSPACES} workspaces")
            return await self._create(None, OWNER, "trusted", BUILT_IN_PROFILES["trusted"], path)

    async def grant(
        self,
        parent: Grant,
        name: str,
        profile_name: str,
        profile: Profile,
        root: str,
        ttl: float | None = None,
        *,
        agent_kind: str | None = None,
    ) -> Grant:
        """Make the next generation of `name`, ending the earlier one if `parent` governs it."""
        check_name(name)
        if len(parent.lineage) >= MAX_DEPTH:
            raise Refused("too_deep", f"grants nest at most {MAX_DEPTH} deep")
        full_name = parent.workspace.path, name
        async with self._naming.setdefault(full_name, trio.Lock()):
            earlier = self.by_name(parent.owner, name)
            if earlier and (earlier is parent or not parent.governs(earlier)):
                raise Denied(
                    "name_taken",
                    f"the name {name!r} is taken; choose another",
                    Rule("no_way_up", subject=name),
                )
            only_coming = sum(other not in self._by_name for other in self._coming)
            if not earlier and len(self._by_name) + only_coming >= MAX_GRANTS:
                raise Refused("too_many_grants", f"at most {MAX_GRANTS} grants; revoke some")
            self._coming.add(full_name)
            try:
                if earlier:
                    await self.end(earlier, "replaced")
                return await self._create(
                    parent, name, profile_name, profile, root, ttl, agent_kind
                )
            finally:
                self._coming.remove(full_name)

    async def _create(
        self,
        parent: Grant | None,
        name: str,
        profile_name: str,
        profile: Profile,
        path: str,
        ttl: float | None = None,
        agent_kind: str | None = None,
    ) -> Grant:
        root, token, now = _root_for(parent, path), new_token(), self._gate.clock.now()
        draft = GrantRecord(
            key=secrets.token_hex(6),
            name=name,
            generation=0,
            workspace=parent.workspace.path if parent else path,
            root=path,
            root_identity=root.identity,
            parent=parent.record.key if parent else None,
            profile_name=profile_name,
            profile=profile,
            created_at=now,
            expires_at=None if ttl is None else now + ttl,
            agent_kind=agent_kind,
        )
        with trio.CancelScope(shield=True):  # What is stored must also go live, or end.
            try:
                record = await self._state.add_grant(draft, token)
            except Exception:
                _release(root, parent)
                raise
            grant = self._make_live(record, root, parent)
            try:
                if parent:
                    parent.require_live(now)
                    with suppress(HostError):  # Brings back an ee endpoint that was shut down.
                        self.open(grant.owner)
                await self._enroll(grant, [fingerprint(token)], token)
                self.open(grant)
            except Exception:
                await self.end(grant, "revoked")
                raise
        if ttl is not None:
            self._expiry_timer.cancel()
        self._gate.log.info("grant.made", **_identify(grant), profile=profile_name)
        return grant

    def _make_live(self, record: GrantRecord, root: Root, parent: Grant | None) -> Grant:
        grant = Grant(record, root, parent, self._paths)
        self._by_key[record.key] = self._by_name[record.workspace, record.name] = grant
        if parent:
            parent.children[grant] = None
        else:
            self.owners[record.workspace] = grant
        return grant

    async def _enroll(self, grant: Grant, hashes: list[bytes], token: str | None) -> None:
        self._make_directories(grant.directory.path)
        await self.credentials.enroll(grant, hashes, token)

    async def end(self, grant: Grant, why: str) -> Tally:
        """End `grant` and its descendants. It goes on to the end even if the caller does not."""
        ending = self.begin_ending(grant, why)
        await grant.closed.wait()
        if ending.failure:
            raise ending.failure
        return ending.tally

    def begin_ending(self, grant: Grant, why: str) -> _Ending:
        """Not async, so that no call is admitted halfway through."""
        ending = _Ending()
        if not grant.ended:
            family = grant.family()
            fresh = [member for member in family if not member.ended]
            for member in fresh:
                member.ended = why
            self._nursery.start_soon(self._close, family, fresh, why, ending)
        return ending

    async def _close(
        self, family: list[Grant], fresh: list[Grant], why: str, ending: _Ending
    ) -> None:
        with trio.CancelScope(shield=True):  # A stopping daemon still finishes a revoke.
            try:
                await self._state.end_grants([grant.record.key for grant in fresh], why)
            except Exception as error:
                ending.failure = StorageError(
                    "not_persisted",
                    f"the grant has ended, but would return after a restart: {explain(error)}",
                )
            for grant in fresh:
                grant.cancel_holds()
            for grant in reversed(family):
                if grant in fresh:
                    await self._close_one(grant, ending)
                await grant.closed.wait()

    async def _close_one(self, grant: Grant, ending: _Ending) -> None:
        await grant.wait_released()
        # A sandbox cannot start without this directory, so none can slip past the closers.
        shutil.rmtree(grant.directory.path, ignore_errors=True)
        for closer in self.closers:
            try:
                ending.tally += await closer(grant)
            except Exception as error:
                self._gate.report_fault("closing a grant", error)
                ending.failure = explain(error)
        ending.tally["grants"] += 1
        self.credentials.withdraw(grant)
        del self._by_key[grant.record.key]
        del self._by_name[grant.record.workspace, grant.name]
        if grant.parent:
            del grant.parent.children[grant]
        else:
            del self.owners[grant.record.workspace]
        _release(grant.root, grant.parent)
        self._gate.log.info("grant.ended", **_identify(grant), reason=grant.ended)
        grant.closed.set()

    async def _end_expired(self) -> None:
        clock = self._gate.clock
        while True:
            with trio.CancelScope() as self._expiry_timer:
                due = [g.expires_at for g in self.grants() if g.expires_at is not None]
                if not due:
                    await trio.sleep_forever()
                await clock.sleep_until(min(due))
            for grant in self.grants():
                if grant.expires_at is not None and grant.expires_at <= clock.now():
                    self.begin_ending(grant, "expired")


def _root_for(parent: Grant | None, path: str, expected: str | None = None) -> Root:
    if parent and path == parent.workspace.path:
        return parent.workspace
    return Root(path, expected)


def _release(root: Root, parent: Grant | None) -> None:
    if not parent or root is not parent.workspace:
        root.close()


def _identify(grant: Grant) -> dict[str, object]:
    return {
        "workspace": grant.record.workspace,
        "grant": grant.name,
        "generation": grant.generation,
    }
