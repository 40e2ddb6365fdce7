"""The registry of live workspaces and grants, which makes, amends and ends them."""

import os
import secrets
import shutil
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec
import trio

from gateway.core.audit import AuditLog
from gateway.core.authority import Authority
from gateway.core.config import BUILT_IN_PROFILES, Action, Profile
from gateway.core.credentials import Credentials, new_token
from gateway.core.errors import (
    Denied,
    GatewayError,
    Hidden,
    NotFound,
    Refused,
    Rule,
    StorageError,
    explain,
    invalid_params,
)
from gateway.core.grants import OWNER, Amendment, Grant, GrantRecord, Tally, check_name
from gateway.core.settings import Settings
from gateway.core.state import State, fingerprint
from gateway.core.tasks import Tasks, open_tasks
from gateway.core.text import readable
from gateway.core.workspaces import Root
from gateway.system import installation
from gateway.system.clock import Clock
from gateway.system.errors import HostError
from gateway.system.kill import END_SECONDS
from gateway.system.paths import is_within
from gateway.system.private_files import make_private_directory
from gateway.system.reasons import Reason
from gateway.system.sockets import require_unserved

MAX_GRANTS = 4096
MAX_WORKSPACES = 256
MAX_DEPTH = 16
_KILL_RETRY_SECONDS = 1


class GrantObserver:
    """The base of the parts of the daemon that are told when grants begin and end.

    Each method does nothing by default. When a grant ends, the order is `cut_off`, `kill`,
    `release`.
    """

    def opened(self, grant: Grant) -> None:
        """Called when the grant is live, and again whenever its sockets may be missing."""

    def cut_off(self, grant: Grant) -> Tally:
        """Called first when the grant has ended. It cannot wait for anything."""
        return Tally()

    async def kill(self, grants: Sequence[Grant]) -> Tally:
        """Kill the grants' processes, and return when they have gone. It is retried if it fails."""
        return Tally()

    def survivors(self, grant: Grant) -> list[str]:
        """What `kill` is still waiting for, in words."""
        return []

    async def release(self, grant: Grant) -> None:
        """Free what was kept for the grant, of which nothing runs any more."""


class NewGrant(NamedTuple):
    """The values from which a grant is made."""

    name: str
    profile_name: str
    profile: Profile
    root: str
    ttl: float | None = None
    agent_kind: str | None = None
    amendment: Amendment = Amendment()
    ceilings: tuple[Profile, ...] = ()
    run_kind: str | None = None


@dataclass
class _Ending:
    """The result of ending a family of grants: what was closed, and any failure."""

    tally: Tally = field(default_factory=Tally)
    failure: GatewayError | None = None


class Registry:
    """The grants of every workspace. Making or amending one takes an authority."""

    def __init__(
        self, settings: Settings, log: AuditLog, state: State, clock: Clock, tasks: Tasks
    ) -> None:
        self.credentials = Credentials(state, clock)
        self.owners: dict[str, Grant] = {}
        self._settings, self._log, self._state, self._clock = settings, log, state, clock
        self._paths, self._tasks = settings.paths, tasks
        self._followers: list[GrantObserver] = []
        self._by_key: dict[str, Grant] = {}
        self._by_name: dict[tuple[str, str], Grant] = {}
        self._endings: dict[Grant, _Ending] = {}  # A second revoke gets the first one's result.
        self._workspace_lock = trio.Lock()
        self._amend_lock = trio.Lock()
        # One for each name: ending the earlier generation may take long, and holds up no other.
        self._name_locks: WeakValueDictionary[tuple[str, str], trio.Lock] = WeakValueDictionary()
        self._being_made: set[tuple[str, str]] = set()  # They count towards the limit.
        self._expiry_timer = trio.CancelScope()

    @contextmanager
    def observed_by(self, follower: GrantObserver) -> Iterator[None]:
        """Tell `follower` of grants during the block. Followers are told in the order of entry."""
        self._followers.append(follower)
        try:
            yield
        finally:
            self._followers.remove(follower)

    def grants(self) -> list[Grant]:
        return [grant for grant in self._by_key.values() if not grant.ended]

    def ending_grants(self) -> list[Grant]:
        """The grants that have ended, and of which something may still be running."""
        return [grant for grant in self._by_key.values() if grant.ended]

    def by_key(self, key: str) -> Grant | None:
        grant = self._by_key.get(key)
        return grant if grant and not grant.ended else None

    def by_name(self, owner: Grant, name: str) -> Grant | None:
        """The workspace's grant of that name.

        It may be one that is still ending, so that a second revoke waits for the first.
        """
        return self._by_name.get((owner.root.path, name))

    def governed_by(self, caller: Authority, name: str) -> Grant:
        """The caller's own grant or descendant of that name."""
        grant = self.by_name(caller.grant.owner, name)
        message = f"no live grant here is called {name!r}"
        if grant is None:
            raise NotFound(Reason.UNKNOWN_GRANT, message)
        if not caller.grant.governs(grant):
            raise Hidden(Reason.UNKNOWN_GRANT, message, Rule("no_way_up", subject=name))
        return grant

    def first_unused(self, owner: Grant, names: Iterable[str]) -> str:
        """The first free name. It stays free if `grant` is called before anything is awaited."""
        full_names = ((owner.root.path, name) for name in names)
        return next(
            n[1] for n in full_names if n not in self._by_name and n not in self._name_locks
        )

    async def _restore(self) -> None:
        """Bring back the stored grants. Each then needs `open`."""
        # A daemon with other state may be using this runtime directory, which is swept below.
        require_unserved(self._paths.admin_socket)
        self._make_directories()
        revokes_all = self._paths.pending_revoke.exists()
        for record, hashes in await self._state.live_grants():
            parent = self._by_key.get(record.parent or "")
            expired = record.expires_at is not None and record.expires_at <= self._clock.now()
            if record.parent and (revokes_all or expired or not parent):
                why = "revoked" if revokes_all else "expired"
                await self._state.end_grants([record.key], why)
                self._log.info("grant.ended", **_identify(record), reason=why)
            else:
                root = _root_for(parent, record.root, record.root_identity)
                grant = self._make_live(record, root, parent)
                await self._enroll(grant, hashes, None)
                with suppress(OSError):  # A full disk must not keep the daemon from starting.
                    self._note_writable(grant)
                    grant.files.adopt(but=grant.directory.token_file)
        self._paths.pending_revoke.unlink(missing_ok=True)
        for folder in (*self._paths.grants.glob("*"), *self._paths.grant_file_copies.glob("*")):
            if folder.name not in self._by_key:
                shutil.rmtree(folder, ignore_errors=True)
        self._tasks.spawn("ending expired grants", self._end_expired)

    def open(self, grant: Grant) -> None:
        """Put the grant's directory and sockets in place, if they are not."""
        self._make_directories(grant.directory.path)
        self.credentials.write_token_file(grant)
        grant.files.restore_missing()
        for follower in self._followers:
            follower.opened(grant)

    def _make_directories(self, *more: Path) -> None:
        """Make the runtime directories, checking each from the top every time.

        A cleaner of /tmp may have removed one, and another user may have taken its name.
        """
        for directory in (self._paths.runtime, self._paths.grants, *more):
            make_private_directory(directory)

    def _note_writable(self, grant: Grant) -> None:
        """Record that agents can write the root, so that nothing in it is run outside a sandbox."""
        writable = self._settings.writable
        try:
            if grant.is_owner:
                writable.suspect([grant.root.path])
            elif not grant.rules.trusted and Action.FILES_WRITE in grant.rules.actions:
                writable.remember([grant.root.path])
        finally:
            installation.forget_exposed_import_paths(writable)

    def vet_workspace(self, path: str) -> None:
        if not os.path.isdir(path):
            raise NotFound(Reason.NOT_A_DIRECTORY, f"{path} is not a directory")
        if readable(path) != path:
            raise invalid_params("the path of a workspace must be UTF-8")
        if any(is_within(path, own) for own in self._settings.policy.own_places):
            raise Refused(Reason.GATEWAYD_DIRECTORY, f"{path} belongs to gatewayd itself")

    async def add_workspace(self, path: str) -> Grant:
        """Serve a directory, and return its owner's grant.

        `path` must be canonical, and not a linked worktree.
        """
        self.vet_workspace(path)
        async with self._workspace_lock:
            if known := self.owners.get(path):
                if known.root.is_in_place() and not known.ended:
                    for grant in known.family():
                        if not grant.ended:
                            self.open(grant)
                    return known
                await self.end(known, "replaced")
            if len(self.owners) >= MAX_WORKSPACES:
                raise Refused(Reason.TOO_MANY_WORKSPACES, f"at most {MAX_WORKSPACES} workspaces")
            owner = NewGrant(OWNER, "trusted", BUILT_IN_PROFILES["trusted"], path)
            return await self._create(None, owner)

    async def grant(
        self,
        maker: Authority,
        new: NewGrant,
        validate: Callable[[Grant], None] = lambda earlier: None,
    ) -> Authority:
        """Make the next generation of a name, as a child of `maker`.

        The earlier generation is ended first, if `maker` governs it and `validate` does not refuse.
        """
        parent = maker.grant
        check_name(new.name)
        new.amendment.check()
        if len(parent.lineage) >= MAX_DEPTH:
            raise Refused(Reason.TOO_DEEP, f"grants nest at most {MAX_DEPTH} deep")
        full_name = parent.workspace.path, new.name
        async with self._name_locks.setdefault(full_name, trio.Lock()):
            if earlier := self.by_name(parent.owner, new.name):
                validate(earlier)
                if earlier is parent or not parent.governs(earlier):
                    message = f"the name {new.name!r} is taken; choose another"
                    raise Denied(Reason.NAME_TAKEN, message, Rule("no_way_up", subject=new.name))
            new_names = sum(other not in self._by_name for other in self._being_made)
            if not earlier and len(self._by_name) + new_names >= MAX_GRANTS:
                raise Refused(Reason.TOO_MANY_GRANTS, f"at most {MAX_GRANTS} grants; revoke some")
            self._being_made.add(full_name)
            try:
                if earlier:
                    await self.end(earlier, "replaced")
                grant = await self._create(parent, new)
            finally:
                self._being_made.remove(full_name)
        try:
            return maker.as_descendant(grant)
        except Denied:  # Its root has been replaced, or it has expired, in this very moment.
            self.begin_ending(grant, "revoked")
            raise

    async def _create(self, parent: Grant | None, new: NewGrant) -> Grant:
        root = _root_for(parent, new.root)
        token = new_token()
        now = self._clock.now()
        draft = GrantRecord(
            key=secrets.token_hex(6),
            name=new.name,
            generation=0,
            workspace=parent.workspace.path if parent else new.root,
            root=new.root,
            root_identity=root.identity,
            parent=parent.record.key if parent else None,
            profile_name=new.profile_name,
            profile=new.profile,
            created_at=now,
            expires_at=None if new.ttl is None else now + new.ttl,
            agent_kind=new.agent_kind,
            amendment=new.amendment,
            ceilings=new.ceilings,
            run_kind=new.run_kind,
        )
        with trio.CancelScope(shield=True):  # What is stored must also go live, or end.
            try:
                record = await self._state.add_grant(draft, token)
            except Exception:
                _close_root(root, parent)
                raise
            grant = self._make_live(record, root, parent)
            try:
                if parent:
                    parent.require_live(now)
                    with suppress(HostError):  # Brings back an ee endpoint that was shut down.
                        self.open(grant.owner)
                self._note_writable(grant)
                await self._enroll(grant, [fingerprint(token)], token)
                self.open(grant)
            except Exception:
                await self.end(grant, "revoked")
                raise
        if new.ttl is not None:
            self._expiry_timer.cancel()
        self._log.info("grant.made", **_identify(record), profile=new.profile_name)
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

    async def amend(self, owner: Authority, name: str, changes: Amendment) -> Grant:
        """Change a live grant's rules, and so its descendants'.

        When it returns the change is stored, and no write that it forbids can still land.
        """
        owner.require_owner("amending a grant")
        async with self._amend_lock:
            grant = self.governed_by(owner, name)
            if grant.is_owner:
                raise Refused(Reason.OWNER_GRANT, "the owner's grant cannot be amended")
            grant.require_live(self._clock.now())
            changes.check()
            if changes.read and changes.write is None:  # As it would in a new grant.
                write = grant.profile.narrowed(changes.read, ()).write
                changes = msgspec.structs.replace(changes, write=write)
            (amendment := changes.applied_to(grant.record.amendment)).check()
            record = msgspec.structs.replace(grant.record, amendment=amendment)
            with trio.CancelScope(shield=True):  # What is stored must also take effect.
                await self._state.update_grant(record)
                grant.record = record
                for member in grant.family():
                    member.derive_rules()
                self._log.info("grant.amended", **_identify(record), **msgspec.to_builtins(changes))
        for member in grant.family():
            await member.wait_committed()
        return grant

    async def end(self, grant: Grant, why: str) -> Tally:
        """End `grant` and its descendants. The ending goes on even if the caller is cancelled."""
        ending = self.begin_ending(grant, why)
        with trio.move_on_after(END_SECONDS):
            await grant.closed.wait()
        if not grant.closed.is_set():
            raise self._still_running(grant)
        if ending.failure:
            raise ending.failure
        return ending.tally

    def _still_running(self, grant: Grant) -> Refused:
        left = []
        for member in grant.family():
            left += [what for follower in self._followers for what in follower.survivors(member)]
            left += member.holds
        listed = ", ".join(dict.fromkeys(left)) or "a write to disk"
        return Refused(
            Reason.STILL_RUNNING,
            f"{grant.name!r} can make no more calls, but its end is not confirmed after "
            f"{END_SECONDS} s. Still running: {listed}. gatewayd keeps trying; revoke it again",
        )

    def begin_ending(self, grant: Grant, why: str) -> _Ending:
        """Mark `grant` and its descendants as ended, and start the task that closes them.

        It is not async, so that no call is admitted halfway through.
        """
        ending = self._endings.get(grant) or _Ending()
        if not grant.ended:
            family = grant.family()
            fresh = [member for member in family if not member.ended]
            for member in fresh:
                member.ended = why
                self._endings[member] = ending
                member.cancel_holds()
            self._tasks.spawn("ending a grant", self._close, family, fresh, why, ending)
        return ending

    async def _close(
        self, family: list[Grant], fresh: list[Grant], why: str, ending: _Ending
    ) -> None:
        """Kill the processes, store the ending, and wait for calls.

        These go on concurrently, so that none holds up another.
        """
        followers = list(self._followers)
        async with _shielded_from_stop():
            for grant in fresh:
                for follower in followers:
                    with self._noting_failure(ending):
                        ending.tally += follower.cut_off(grant)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._store_ending, fresh, why, ending)
                for follower in followers:
                    await self._kill(follower, fresh, ending)
            for grant in reversed(family):
                if grant in fresh:
                    await self._close_one(grant, followers, ending)
                await grant.closed.wait()

    async def _store_ending(self, grants: list[Grant], why: str, ending: _Ending) -> None:
        try:
            await self._state.end_grants([grant.record.key for grant in grants], why)
        except Exception as error:
            ending.failure = StorageError(
                Reason.NOT_PERSISTED,
                f"the grant has ended, but would return after a restart: {explain(error)}",
            )

    async def _kill(self, follower: GrantObserver, grants: list[Grant], ending: _Ending) -> None:
        while True:
            try:
                ending.tally += await follower.kill(grants)
                return
            except Exception as error:  # Such as having no descriptor left, which no event undoes.
                self._log.report_fault("killing a grant's processes", error)
            await trio.sleep(_KILL_RETRY_SECONDS)

    async def _close_one(
        self, grant: Grant, followers: list[GrantObserver], ending: _Ending
    ) -> None:
        await grant.wait_released()
        grant.files.remove()
        for follower in followers:
            if follower in self._followers:  # Else the daemon is stopping, and the next one sweeps.
                with self._noting_failure(ending):
                    await follower.release(grant)
        ending.tally["grants"] += 1
        self.credentials.withdraw(grant)
        del self._by_key[grant.record.key], self._endings[grant]
        del self._by_name[grant.record.workspace, grant.name]
        if grant.parent:
            del grant.parent.children[grant]
        else:
            del self.owners[grant.record.workspace]
        _close_root(grant.root, grant.parent)
        self._log.info("grant.ended", **_identify(grant.record), reason=grant.ended)
        grant.closed.set()

    @contextmanager
    def _noting_failure(self, ending: _Ending) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._log.report_fault("closing a grant", error)
            ending.failure = explain(error)

    async def _end_expired(self) -> None:
        while True:
            with trio.CancelScope() as self._expiry_timer:
                due = [g.expires_at for g in self.grants() if g.expires_at is not None]
                if not due:
                    await trio.sleep_forever()
                await self._clock.sleep_until(min(due))
            for grant in self.grants():
                if grant.expires_at is not None and grant.expires_at <= self._clock.now():
                    self.begin_ending(grant, "expired")


@asynccontextmanager
async def open_registry(
    settings: Settings, log: AuditLog, state: State, clock: Clock
) -> AsyncIterator[Registry]:
    """Open the registry, with the stored grants live again.

    Leaving the block finishes the endings that are under way.
    """
    async with open_tasks(log) as tasks:
        registry = Registry(settings, log, state, clock, tasks)
        await registry._restore()
        yield registry


@asynccontextmanager
async def _shielded_from_stop() -> AsyncIterator[None]:
    """Shield the block from the daemon's stop, for `END_SECONDS` in case a process will not die."""

    async def lower_shield() -> None:
        await trio.sleep(END_SECONDS)
        nursery.cancel_scope.shield = False

    async with trio.open_nursery() as nursery:
        nursery.cancel_scope.shield = True
        nursery.start_soon(lower_shield)
        yield
        nursery.cancel_scope.cancel()


def _root_for(parent: Grant | None, path: str, expected: str | None = None) -> Root:
    if parent and path == parent.workspace.path:
        return parent.workspace
    return Root(path, expected)


def _close_root(root: Root, parent: Grant | None) -> None:
    if not parent or root is not parent.workspace:
        root.close()


def _identify(record: GrantRecord) -> dict[str, object]:
    return {"workspace": record.workspace, "grant": record.name, "generation": record.generation}
