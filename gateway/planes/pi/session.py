"""One bound connection. Pi drops it for good on any reply that it does not expect."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import trio

from gateway.core.authority import Authority
from gateway.core.dispatcher import Admitted, Call, Dispatcher
from gateway.core.errors import Cancelled, Denied, GatewayError, Invalid, Refused, Rule, Unavailable
from gateway.core.grants import Grant
from gateway.core.methods import Effect, MethodTable, Who
from gateway.core.text import encodable
from gateway.planes.channel import Channel
from gateway.planes.pi import wire
from gateway.planes.pi.codec import decode_request, has_lone_surrogate
from gateway.planes.pi.operations import OPERATIONS, SLOW, Context, shorten
from gateway.planes.pi.replay import Replays
from gateway.services.files.reads import WouldBlock
from gateway.services.files.search import Searcher
from gateway.services.files.writes import Writer
from gateway.system.reasons import Reason

_MAX_MESSAGE = 512  # Characters, so at most the 1,024 UTF-16 units that Pi allows.
_MAX_ABORTS_PER_CALL = 16
_MAX_WINDING_DOWN = 64  # Aborted calls that may linger without counting against the window.


@dataclass
class _Running:
    scope: trio.CancelScope
    aborts: list[wire.Abort] = field(default_factory=list)


# Taking work back, and giving a binding up, need no authority.
WINDING_DOWN: MethodTable[dict[str, _Running]] = MethodTable()


@WINDING_DOWN.add("abort", Who.PEER, Effect.ENDS)
async def abort_call(running: dict[str, _Running], params: wire.Abort) -> bool:
    """Whether the call was still running. Its own task then answers."""
    if target := running.get(params.target_request_id):
        target.aborts.append(params)
        target.scope.cancel()
    return target is not None


@WINDING_DOWN.add("revoke", Who.PEER, Effect.ENDS)
async def revoke_binding(running: dict[str, _Running], params: wire.Revoke) -> wire.Revoked:
    return wire.Revoked(*params.identity())


class Session:
    """The connection of one bound Pi client.

    Small reads are answered in the loop that receives them. The rest get a task each.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        grant: Grant,
        channel: Channel,
        bind: wire.Bind,
        searcher: Searcher,
        writer: Writer,
    ) -> None:
        self._dispatcher, self._grant, self._channel, self._bind = dispatcher, grant, channel, bind
        self._searcher, self._writer = searcher, writer
        self._identity, self._limits = bind.identity(), bind.limits
        self._handle = bind.capability_handle.encode()
        self._slots = trio.CapacityLimiter(bind.limits.max_concurrent_requests)
        self._running: dict[str, _Running] = {}
        self._unbound = OPERATIONS.keys() - bind.operations
        self._replays = Replays(
            bind.limits.max_idempotency_keys, bind.limits.idempotency_ttl_ms / 1000
        )

    async def serve(self) -> None:
        with suppress(GatewayError):  # A revoke has no frame that refuses it.
            if revoke := await self._serve_calls():
                with self._call("revoke") as call:
                    admitted = call.admit(WINDING_DOWN["revoke"], self._grant, revoke)
                    reply = self._channel.encode(await admitted.run(self._running))
                await self._channel.send(reply)

    async def _serve_calls(self) -> wire.Revoke | None:
        """Returns when the binding is over, with the frame if Pi revoked it."""
        async with trio.open_nursery() as tasks:
            while (frame := await self._next_frame()) and not isinstance(frame, wire.Revoke):
                if isinstance(frame, wire.Abort):
                    if not await self._abort(frame):
                        break
                elif reply := await self._answer_at_once(frame):
                    self._channel.send_soon(reply)
                else:
                    deadline = trio.current_time() + self._limits.request_timeout_ms / 1000
                    running = _Running(trio.CancelScope(deadline=deadline))
                    self._running[frame.request_id] = running
                    tasks.start_soon(self._answer_in_task, frame, running)
            if frame is None:
                await self._channel.flush()
            tasks.cancel_scope.cancel()
        return frame if isinstance(frame, wire.Revoke) else None

    async def _next_frame(self) -> wire.Invoke | wire.Abort | wire.Revoke | None:
        """No frame can refuse a broken one, so that ends the binding."""
        try:
            line = await self._channel.receive()
            if line is None:
                return None
            frame = decode_request(line)
            if frame.identity() != self._identity or isinstance(frame, wire.Bind):
                raise Denied(
                    Reason.BINDING_MISMATCH,
                    "the frame does not belong to this binding",
                    Rule("credential"),
                )
            if isinstance(frame, wire.Invoke) and frame.request_id in self._running:
                raise Invalid(Reason.DUPLICATE_REQUEST_ID, "a call with this id is still running")
            if isinstance(frame, wire.Abort):
                target = self._running.get(frame.target_request_id)
                if target and len(target.aborts) >= _MAX_ABORTS_PER_CALL:
                    raise Invalid(Reason.TOO_MANY_ABORTS, "one call was aborted again and again")
            return frame
        except GatewayError as error:
            self._call("unknown").reject(error)
            return None

    def _call(self, method: str, request_id: str | None = None) -> Call:
        call = self._dispatcher.call("pi", self._channel.peer, method)
        call.request_id, call.record = request_id, self._grant.record
        call.secret = self._bind.capability_handle
        return call

    def _is_full(self) -> bool:
        """Pi reuses the slot of an aborted call at once, before that call has wound down."""
        window = self._limits.max_concurrent_requests + self._limits.max_queued_requests
        if len(self._running) < window:
            return False
        aborted = sum(bool(running.aborts) for running in self._running.values())
        return len(self._running) - min(aborted, _MAX_WINDING_DOWN) >= window

    async def _answer_at_once(self, invoke: wire.Invoke) -> bytes | None:
        """The reply, or None when the call has to wait for something, and is begun anew in a task.

        With a task for every call, a stat takes 65% longer and a small read 32%.
        """
        full = self._is_full()
        if not full and (invoke.operation in SLOW or not self._slots.available_tokens):
            return None
        try:
            with self._call(invoke.operation, invoke.request_id) as call:
                admitted, context = self._admit(call, invoke, may_wait=False)
                if full:
                    raise Unavailable(Reason.OVERLOADED, "too many calls are running and queued")
                try:
                    return self._success(invoke, await admitted.run_at_once(context))
                except WouldBlock:
                    call.postpone()
                    return None
        except GatewayError as error:
            return self._failure(invoke, error)

    async def _answer_in_task(self, invoke: wire.Invoke, running: _Running) -> None:
        stopped = False
        try:
            with self._call(invoke.operation, invoke.request_id) as call:
                admitted, context = self._admit(call, invoke, may_wait=True)
                with running.scope:
                    work = partial(self._run, admitted, context)
                    if OPERATIONS[invoke.operation].effect is Effect.CHANGES:
                        key = invoke.idempotency_key
                        data = await self._replays.once(key, admitted.params, work)
                    else:
                        data = await work()
                if running.scope.cancelled_caught:
                    stopped = bool(running.aborts)
                    if stopped:
                        raise Cancelled(Reason.ABORTED, "the client aborted the call")
                    raise Unavailable(Reason.TIMEOUT, "the call ran past requestTimeoutMs")
                reply = self._success(invoke, data)
                del data  # The send may wait long on a client that does not read.
        except GatewayError as error:
            reply = b"" if stopped else self._failure(invoke, error)
        if self._grant.ended:
            return
        # A result may come before `aborted`, never after. One send keeps that order.
        for abort in running.aborts:
            reply += self._acknowledge(abort, stopped=stopped)
        running.aborts.clear()
        await self._channel.send(reply)
        del self._running[invoke.request_id]
        for abort in running.aborts:
            await self._channel.send(self._acknowledge(abort, stopped=False))

    async def _run(self, admitted: Admitted[Context], context: Context) -> object:
        async with self._slots:
            return await admitted.run(context)

    def _admit(
        self, call: Call, invoke: wire.Invoke, *, may_wait: bool
    ) -> tuple[Admitted[Context], Context]:
        operation = invoke.operation
        also = partial(_refuse_unbound, operation) if operation in self._unbound else None
        try:
            admitted = call.admit(OPERATIONS[operation], self._grant, invoke.payload, also=also)
        except Invalid:
            if has_lone_surrogate(invoke.payload):
                raise Invalid(Reason.LONE_SURROGATE, "a string holds half of a character") from None
            raise
        call.target = admitted.params.path
        size = self._limits.max_response_bytes
        return admitted, Context(admitted.authority, self._searcher, self._writer, size, may_wait)

    async def _abort(self, abort: wire.Abort) -> bool:
        """False if it was refused. No frame can say so, but ending the binding stops every call."""
        try:
            with self._call("abort", abort.request_id) as call:
                call.target = abort.target_request_id
                admitted = call.admit(WINDING_DOWN["abort"], self._grant, abort)
                was_running = await admitted.run(self._running)
        except GatewayError:
            return False
        if not was_running:
            await self._channel.send(self._acknowledge(abort, stopped=False))
        return True

    def _acknowledge(self, abort: wire.Abort, *, stopped: bool) -> bytes:
        frame = wire.Aborted(*self._identity, abort.request_id, abort.target_request_id, stopped)
        return self._channel.encode(frame)

    def _result(self, invoke: wire.Invoke, ok: bool) -> wire.Result:
        return wire.Result(
            *self._identity, invoke.request_id, invoke.idempotency_key, invoke.operation, ok
        )

    def _success(self, invoke: wire.Invoke, data: object) -> bytes:
        result, limit = self._result(invoke, True), self._limits.max_response_bytes
        result.data = data
        while len(line := self._channel.encode(result, invoke.operation)) > limit:
            result.data = shorten(result.data, 0.98 * limit / len(line))
        if self._handle in line:
            raise Refused(Reason.HOLDS_HANDLE, "the result holds this session's capability handle")
        return line

    def _failure(self, invoke: wire.Invoke, error: GatewayError) -> bytes:
        result = self._result(invoke, False)
        message = str(error).replace(self._bind.capability_handle, "[handle]")[:_MAX_MESSAGE]
        for text in (encodable(message), error.reason, "!"):
            result.error = wire.Error(error.reason, text, isinstance(error, Unavailable))
            line = self._channel.encode(result)
            if len(line) <= self._limits.max_response_bytes and self._handle not in line:
                return line
        raise ConnectionAbortedError("the call's own ids cannot be sent back")


def _refuse_unbound(operation: str, authority: Authority) -> None:
    if action := OPERATIONS[operation].action:  # That refusal comes first, and says more.
        authority.require(action)
    rule = Rule("credential", operation=operation)
    raise Denied(Reason.ACTION_NOT_ALLOWED, f"{operation} was not bound", rule)
