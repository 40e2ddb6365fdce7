"""JSON-RPC with one running provider."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count

import msgspec
import trio
from msgspec import UNSET

from gateway.core.lines import FrameTooLarge, Lines
from gateway.services.checks import asp
from gateway.services.checks.containment import Failure, malformed
from gateway.system.processes import Child

MAX_FRAME_BYTES = 8 << 20
MAX_FRAMES_PER_REQUEST = 25_000
MAX_NOTIFICATIONS = 1000  # From the start of one request to the start of the next.
MAX_STDERR_BYTES = 1 << 20
_HEALTH_CODES = {
    -32010: "unavailable",
    -32011: "stale-baseline",
    -32015: "unavailable",
    -32016: "cancelled",
}
_frames = msgspec.json.Decoder(asp.Frame)


class Link:
    def __init__(self, child: Child, on_call: Callable[[asp.Frame], Awaitable[asp.Json]]) -> None:
        self._child, self._on_call = child, on_call
        self._ids = count(1)
        self._sending = trio.StrictFIFOLock()
        self.pending: int | None = None
        self._replies: dict[int, asp.Frame] = {}
        self._answered = trio.Event()
        self._frames = self._notifications = self._stderr_bytes = 0
        self._stderr_tail = b""
        self.failure: Failure | None = None

    def fail(self, failure: Failure) -> None:
        self.failure = self.failure or failure
        self._answered.set()

    async def pump(self) -> None:
        """Until the provider exits or breaks the protocol. Then `failure` says which."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._drain_stderr)
                await self._read_frames()
                nursery.cancel_scope.relative_deadline = 0.2  # For its last words.
        except* Failure as failures:
            assert isinstance(failures.exceptions[0], Failure)
            self.fail(failures.exceptions[0])
        said = self._stderr_tail.decode(errors="replace").strip()
        self.fail(Failure("crashed", "health", f"it exited: {said}" if said else "it exited"))

    async def _drain_stderr(self) -> None:
        while data := await self._child.stderr.receive_some(65536):
            self._stderr_tail = (self._stderr_tail + data)[-500:]
            self._stderr_bytes += len(data)
            if self._stderr_bytes > MAX_STDERR_BYTES:
                raise malformed("it floods its standard error")

    async def _read_frames(self) -> None:
        lines = Lines(MAX_FRAME_BYTES)
        while data := await self._child.stdout.receive_some(65536):
            lines.feed(data)
            self._count(data.count(b"\n") + len(data) // 65536)  # Blank and long lines too.
            try:
                while (line := lines.next_frame()) is not None:
                    await self._take(_frames.decode(line))
            except (FrameTooLarge, ValueError, RecursionError) as error:
                raise malformed(f"it sent a line that is no frame: {error}") from None

    def _count(self, frames: int = 0, notifications: int = 0) -> None:
        self._frames += frames
        self._notifications += notifications
        if self._frames > MAX_FRAMES_PER_REQUEST or self._notifications > MAX_NOTIFICATIONS:
            raise malformed("it floods the host")

    async def _take(self, frame: asp.Frame) -> None:
        self._count(notifications=frame.id is UNSET)
        if frame.method is not UNSET:
            await trio.lowlevel.checkpoint()
            answer = await self._on_call(frame)
            if frame.id is not UNSET:
                await self._send({"id": frame.id, **answer})
        elif (frame.result is UNSET) == (frame.error is UNSET):
            raise malformed("a reply needs either `result` or `error`")
        elif self.pending is not None and frame.id == self.pending:
            self._replies[self.pending], self.pending = frame, None
            self._answered.set()
        else:
            raise malformed("it answered a request that was not made")

    async def _send(self, frame: asp.Json) -> None:
        async with self._sending:
            # If it has exited, the reader will find that.
            with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                await self._child.stdin.send_all(
                    msgspec.json.encode({"jsonrpc": "2.0", **frame}) + b"\n"
                )

    async def notify(self, method: str, params: object) -> None:
        await self._send({"method": method, "params": params})

    async def request(self, method: str, params: object) -> object:
        self._frames = self._notifications = self._stderr_bytes = 0
        self.pending = request_id = next(self._ids)
        if request_id > 1:  # What it said earlier was about another caller's files.
            self._stderr_tail = b""
        if not self.failure:
            self._answered = trio.Event()
            await self._send({"id": request_id, "method": method, "params": params})
            await self._answered.wait()
        reply = self._replies.pop(request_id, None)
        if reply is None:
            assert self.failure
            raise self.failure
        if reply.error:
            raise _failure_of(reply.error)
        return reply.result

    async def cancel(self) -> None:
        """Ask it to give up the pending request, and wait until it has."""
        if (request_id := self.pending) is not None and not self.failure:
            await self.notify("$/cancelRequest", {"id": request_id})
            await self._answered.wait()
        self._replies.clear()


def _failure_of(error: asp.RpcError) -> Failure:
    """`health` fails open, so the provider's word for it is taken only with a code that fits."""
    claimed = error.data.get("failClass")
    if error.code == -32014:
        return Failure("skewed", "contract", f"it does not speak {asp.VERSION}: {error.message}")
    if claimed == "health" and error.code in _HEALTH_CODES:
        return Failure(_HEALTH_CODES[error.code], "health", error.message)
    return Failure(
        "error", claimed if claimed in ("policy", "input") else "contract", error.message
    )
