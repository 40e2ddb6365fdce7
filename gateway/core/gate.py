"""The one check that every request passes, and the one log event that it ends in."""

import os
import time
from contextlib import suppress
from types import TracebackType
from typing import Self

import trio
from structlog.typing import FilteringBoundLogger

from gateway.core.audit import LogFile, fault, make_logger
from gateway.core.authority import Authority
from gateway.core.config import Action, Config
from gateway.core.errors import (
    Cancelled,
    Denied,
    Ended,
    GatewayError,
    InternalError,
    Unavailable,
    explain,
)
from gateway.core.grants import Grant, GrantRecord
from gateway.core.policy import PathPolicy
from gateway.core.workspaces import Root
from gateway.system.clock import Clock
from gateway.system.peers import Peer

_MAX_LOGGED_TEXT = 1024


class Gate:
    def __init__(
        self, config: Config, own_places: tuple[str, ...], log_file: LogFile, clock: Clock
    ) -> None:
        self.log_file = log_file
        self.log: FilteringBoundLogger = make_logger(log_file)
        self.uid = os.geteuid()
        self.clock = clock
        self.config = config
        self.policy = PathPolicy(config.protected, own_places)
        self.stopping = trio.Event()
        self._in_flight = 0
        self._drained = trio.Event()

    def configure(self, config: Config) -> None:
        self.config = config
        self.policy = PathPolicy(config.protected, self.policy.own_places)
        self.log_file.settings = config.log

    def call(self, plane: str, peer: Peer, method: str = "unknown") -> "Call":
        return Call(self, plane, peer, method)

    def authorize(
        self, grant: Grant, action: Action | None = None, root: Root | None = None
    ) -> Authority:
        """Workspace, generation, expiry, action. For a request, use `Call.authorize`."""
        if not grant.ended:  # The roots of an ended grant are closed.
            grant.workspace.require_in_place()
            if grant.root is not grant.workspace:
                grant.root.require_in_place()
        grant.require_live(self.clock.now())
        authority = Authority(grant, root or grant.root, self.policy, self.clock)
        if action:
            authority.require(action)
        return authority

    async def drain(self) -> None:
        """Refuse new requests, and wait for those under way."""
        self.stopping.set()
        if self._in_flight:
            await self._drained.wait()

    def report_fault(self, where: str, error: BaseException) -> None:
        problem = explain(error)
        if isinstance(problem, InternalError):
            self.log.error("fault", where=where, **fault(error))
        else:
            self.log.error("fault", where=where, reason=problem.reason, detail=str(problem))


class Call:
    """One request. Leaving the block logs it, and turns any failure into a `GatewayError`."""

    def __init__(self, gate: Gate, plane: str, peer: Peer, method: str) -> None:
        self._gate, self._plane, self._peer = gate, plane, peer
        self._start = 0.0
        self._postponed = False
        self._grant: Grant | None = None
        self.method = method
        self.request_id: str | None = None
        self.record: GrantRecord | None = None
        self.target: str | None = None
        self.secret = ""  # The caller's credential, kept out of the log wherever it was put.

    def __enter__(self) -> Self:
        self._gate._in_flight += 1
        self._start = time.perf_counter()
        return self

    def admit(self) -> None:
        """The first step of the check, and the only one for requests that need no grant."""
        if self._peer.uid != self._gate.uid:
            raise Denied(
                "peer_uid",
                f"uid {self._peer.uid} does not own this daemon (rule: same user only); "
                "start a gatewayd of your own",
            )
        if self._gate.stopping.is_set():
            raise Unavailable("shutting_down", "the daemon is stopping")

    def authorize(
        self, grant: Grant, action: Action | None = None, root: Root | None = None
    ) -> Authority:
        self._grant, self.record = grant, grant.record
        self.admit()
        return self._gate.authorize(grant, action, root)

    def require_log(self) -> None:
        """Call before a change: what cannot be logged is not done."""
        self._gate.log_file.require_room()

    def reject(self, error: GatewayError) -> None:
        """Log input that failed before it could be read as a request."""
        with suppress(GatewayError), self:
            raise error

    def postpone(self) -> None:
        """Nothing was done, and the request will be taken up again as another `Call`."""
        self._postponed = True

    def __exit__(
        self, _kind: object, error: BaseException | None, _traceback: TracebackType | None
    ) -> None:
        gate = self._gate
        gate._in_flight -= 1
        if not gate._in_flight and gate.stopping.is_set():
            gate._drained.set()
        if self._postponed:
            return
        record = self.record
        fields: dict[str, object] = {
            "plane": self._plane,
            "method": self._clean(self.method),
            "request_id": self.request_id and self._clean(self.request_id),
            "peer_uid": self._peer.uid,
            "peer_pid": self._peer.pid,
            "workspace": record and record.workspace,
            "grant": record and record.name,
            "generation": record and record.generation,
            "outcome": "ok",
            "duration_ms": round((time.perf_counter() - self._start) * 1000, 3),
        }
        if self.target is not None:
            fields["target"] = self._clean(self.target)
        if error is None:
            gate.log.info("request", **fields)
        elif not isinstance(error, Exception):
            cause = "shutting_down" if gate.stopping.is_set() else "connection_closed"
            if self._grant and self._grant.ended:
                cause = f"grant_{self._grant.ended}"
            gate.log.info("request", **fields | {"outcome": "cancelled", "reason": cause})
        else:
            problem = explain(error)
            self._log_failure(fields, problem, error)
            if problem is not error:
                raise problem from error

    def _log_failure(
        self, fields: dict[str, object], problem: GatewayError, error: Exception
    ) -> None:
        log = self._gate.log
        fields |= {"reason": problem.reason, "detail": self._clean(str(problem))}
        if isinstance(problem, Ended | Cancelled):
            log.info("request", **fields | {"outcome": "cancelled"})
        elif isinstance(problem, Denied):
            log.warning("request", **fields | {"outcome": "denied"})
        elif isinstance(problem, InternalError):
            log.error("request", **fields | {"outcome": "error"}, **fault(error))
        else:
            log.warning("request", **fields | {"outcome": "error"})

    def _clean(self, text: str) -> str:
        if self.secret:
            text = text.replace(self.secret, "[credential]")
        return text[:_MAX_LOGGED_TEXT]
