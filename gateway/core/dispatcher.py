"""The dispatcher: the one check that every request passes, and the one event that it ends in.

A plane opens a `Call`, asks it to `admit` a method, and runs what that returns. Nothing else
makes an `Authority`, and import-linter keeps this module from the services.
"""

import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any, Generic, NamedTuple, NoReturn, Self, TypeVar

import msgspec
import trio

from gateway.core.audit import AuditLog, Plane, RequestEvent, fault
from gateway.core.authority import Authority, owner_only
from gateway.core.errors import (
    Cancelled,
    Denied,
    Ended,
    GatewayError,
    InternalError,
    Rule,
    Unavailable,
    explain,
)
from gateway.core.grants import Grant, GrantRecord
from gateway.core.log_file import NO_GRANT, LogFile, now
from gateway.core.methods import Effect, Method, Who
from gateway.core.settings import Settings
from gateway.core.workspaces import Root
from gateway.system.clock import Clock
from gateway.system.peers import Peer
from gateway.system.reasons import Reason

T = TypeVar("T")
Context = TypeVar("Context")
_MAX_LOGGED_TEXT = 1024


class User(NamedTuple):
    """The caller on the admin socket, who is the owner of every workspace.

    `locate` finds, from a call's parameters, the owner's grant and any other root that is meant.
    """

    locate: Callable[[Any], tuple[Grant, Root | None]]


class Dispatcher:
    """The entry point of every plane: it opens their calls, and counts those under way."""

    def __init__(self, settings: Settings, log_file: LogFile, clock: Clock) -> None:
        self._settings, self._log_file, self._clock = settings, log_file, clock
        self._log = AuditLog(log_file)
        self.uid = os.geteuid()
        self.stopping = trio.Event()
        self._in_flight = 0
        self._drained = trio.Event()

    def call(self, plane: Plane, peer: Peer, method: str = "unknown") -> "Call":
        return Call(self, plane, peer, method)

    def authorize(self, grant: Grant, root: Root | None = None) -> Authority:
        """The check of workspace, generation and expiry, for work that no request asked for."""
        grant.require_in_place()
        return self._authority(grant, root)

    def _authority(self, grant: Grant, root: Root | None) -> Authority:
        return Authority._issue(grant, root or grant.root, self._settings.policy, self._clock)

    async def drain(self) -> None:
        """Refuse new requests, and wait for those under way."""
        self.stopping.set()
        if self._in_flight:
            await self._drained.wait()

    async def while_wanted(
        self, client_left: Callable[[], Awaitable[object]], work: Callable[[], Awaitable[T]]
    ) -> T:
        """Give long work up when its client leaves, or the daemon stops."""
        async with trio.open_nursery() as nursery:
            left = Cancelled(Reason.CONNECTION_CLOSED, "the client has gone")
            nursery.start_soon(_fail_after, client_left, left)
            nursery.start_soon(_fail_after, self.stopping.wait, _shutting_down())
            result = await work()
            nursery.cancel_scope.cancel()
        return result


class Call:
    """One request. Leaving the block logs it, and turns any failure into a `GatewayError`."""

    def __init__(self, dispatcher: Dispatcher, plane: Plane, peer: Peer, method: str) -> None:
        self._dispatcher, self._plane, self._peer = dispatcher, plane, peer
        self._start = 0
        self._postponed = self._was_served = self._is_owners_read = False
        self._grant: Grant | None = None
        self._parent_request: str | None = None
        self.method = method
        self.request_id: str | None = None
        self.record: GrantRecord | None = None  # Of the grant that the log names.
        self.target: str | None = None
        self.traffic: tuple[int, int] | None = None  # The bytes sent and received.
        self.secret = ""  # The caller's credential, kept out of the log wherever it was put.

    def __enter__(self) -> Self:
        self._dispatcher._in_flight += 1
        self._start = time.perf_counter_ns()
        return self

    def step(self, step_id: str, method: str) -> "Call":
        """One step of this call's workflow, which is checked and logged as a call of its own."""
        step = Call(self._dispatcher, self._plane, self._peer, method)
        step.request_id, step._parent_request = f"{self.request_id}/{step_id}", self.request_id
        step.record, step.secret = self.record, self.secret
        return step

    def check_peer(self) -> None:
        """The first step of the check. A plane may take it early, before it reads anything."""
        if self._peer.uid != self._dispatcher.uid:
            raise Denied(
                Reason.PEER_UID,
                f"uid {self._peer.uid} does not own this daemon (rule: same user only); "
                "start a gatewayd of your own",
                Rule("peer_uid"),
            )

    def admit(
        self,
        method: Method[Context],
        caller: Grant | User,
        params: object,
        *,
        root: Root | None = None,
        also: Callable[[Authority], None] | None = None,
    ) -> "Admitted[Context]":
        """The check: peer UID, workspace, generation, expiry, who may call, and the log's room.

        `params` is raw JSON, or else what that would decode to. `also` is whatever more the
        plane's protocol has to say about the grant.
        """
        dispatcher, effect, authority = self._dispatcher, method.effect, None
        grant, user = (None, caller) if isinstance(caller, User) else (caller, None)
        if grant:
            self._grant, self.record = grant, grant.record
        self.check_peer()
        if dispatcher.stopping.is_set() and effect is not Effect.ENDS:
            raise _shutting_down()
        if grant and method.who is not Who.PEER:
            authority = self._authorize(method, grant, root, also)
        if isinstance(params, msgspec.Raw):
            params = method.decode(params)
        if user and method.who in (Who.ANY_GRANT, Who.OWNER):
            authority = self._authorize(method, *user.locate(params), also)
        if effect is Effect.CHANGES or (method.changes_if and method.changes_if(params)):
            self.require_log()
        elif not (user and effect is Effect.ENDS):  # Nothing stops a revoke.
            dispatcher._log_file.require_room_for_call(self._grant_key)
            self._is_owners_read = effect is Effect.READS and (not grant or grant.is_owner)
        self._was_served = True
        return Admitted(dispatcher, method, authority, params)

    def _authorize(
        self,
        method: Method[Any],
        grant: Grant,
        root: Root | None,
        also: Callable[[Authority], None] | None,
    ) -> Authority:
        self._grant, self.record = grant, grant.record
        if method.effect is not Effect.ENDS:
            grant.require_in_place()
        authority = self._dispatcher._authority(grant, root)
        if also:
            also(authority)
        if method.action:
            authority.require(method.action)
        elif method.who is Who.OWNER:
            authority.require_owner(method.name)
        elif method.who is Who.USER:
            raise owner_only(method.name)
        return authority

    def require_log(self) -> None:
        """What cannot be logged is not changed. `admit` asks this for a method that says so."""
        self._dispatcher._log_file.require_room_for_change()

    def reject(self, error: GatewayError) -> None:
        """Log input that failed before it could be read as a request."""
        with suppress(GatewayError), self:
            raise error

    def postpone(self) -> None:
        """Nothing was done, and the request will be taken up again as another `Call`."""
        self._postponed = True

    @property
    def _grant_key(self) -> str:
        return self.record.key if self.record else NO_GRANT

    def __exit__(
        self, _kind: object, error: BaseException | None, _traceback: TracebackType | None
    ) -> None:
        dispatcher = self._dispatcher
        dispatcher._in_flight -= 1
        if not dispatcher._in_flight and dispatcher.stopping.is_set():
            dispatcher._drained.set()
        if self._postponed:
            return
        record = self.record
        event = RequestEvent(
            event="request",
            timestamp=now(),
            level="info",
            plane=self._plane,
            method=self._clean(self.method),
            request_id=self.request_id and self._clean(self.request_id),
            peer_uid=self._peer.uid,
            peer_pid=self._peer.pid,
            workspace=record.workspace if record else None,
            grant=record.name if record else None,
            generation=record.generation if record else None,
            outcome="ok",
            duration_ms=(time.perf_counter_ns() - self._start) // 1000 / 1000,
            target=self.target and self._clean(self.target),
            parent_request=self._parent_request and self._clean(self._parent_request),
        )
        event.owner_read = self._is_owners_read
        if self.traffic:
            event.bytes_sent, event.bytes_received = self.traffic
        problem = self._note_failure(event, error) if error is not None else None
        dispatcher._log.request(event, self._grant_key, was_served=self._was_served)
        if problem and problem is not error:
            raise problem from error

    def _note_failure(self, event: RequestEvent, error: BaseException) -> GatewayError | None:
        """Returns what the caller is told: nothing, if its task was cancelled."""
        if not isinstance(error, Exception):
            event.outcome, event.reason = "cancelled", "connection_closed"
            if self._grant and self._grant.ended:
                event.reason = f"grant_{self._grant.ended}"
            elif self._dispatcher.stopping.is_set():
                event.reason = "shutting_down"
            return None
        problem = explain(error)
        event.reason, event.detail = problem.reason, self._clean(str(problem))
        if isinstance(problem, Ended | Cancelled):
            event.outcome = "cancelled"
        elif isinstance(problem, Denied):
            subject = problem.rule.subject and self._clean(problem.rule.subject)
            event.outcome, event.level = "denied", "warning"
            event.rule = msgspec.structs.replace(problem.rule, subject=subject)
        elif isinstance(problem, InternalError):
            event.outcome, event.level, found = "error", "error", fault(error)
            event.exception, event.stack = found["exception"], found["stack"]
        else:
            event.outcome, event.level = "error", "warning"
        return problem

    def _clean(self, text: str) -> str:
        if self.secret:
            text = text.replace(self.secret, "[credential]")
        return text[:_MAX_LOGGED_TEXT]


class Admitted(Generic[Context]):
    """A call that has passed the check, and is ready to run."""

    __slots__ = ("_dispatcher", "_method", "granted", "params")

    def __init__(
        self,
        dispatcher: Dispatcher,
        method: Method[Context],
        granted: Authority | None,
        params: Any,
    ) -> None:
        self._dispatcher, self._method = dispatcher, method
        self.granted, self.params = granted, params

    @property
    def authority(self) -> Authority:
        assert self.granted, f"{self._method.name} is declared to need no grant"
        return self.granted

    async def run(
        self, context: Context, client_left: Callable[[], Awaitable[object]] | None = None
    ) -> Any:
        """Run the handler so that the end of the grant cancels it, and then waits for it."""
        method = self._method
        work: Callable[[], Awaitable[Any]] = partial(method.handler, context, self.params)
        if client_left and method.waits_if and method.waits_if(self.params):
            work = partial(self._dispatcher.while_wanted, client_left, work)
        if self.granted is None:
            return await work()
        with self.granted.grant.hold(method.name):
            return await work()

    def run_at_once(self, context: Context) -> Awaitable[Any]:
        """For a handler that never waits, so that there is nothing to cancel. It saves the hold."""
        return self._method.handler(context, self.params)


def _shutting_down() -> Unavailable:
    return Unavailable(Reason.SHUTTING_DOWN, "the daemon is stopping")


async def _fail_after(event: Callable[[], Awaitable[object]], error: GatewayError) -> NoReturn:
    await event()
    raise error
