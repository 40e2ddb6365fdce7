"""Typing into a pane. Calls on one pane take turns, so their text never mixes."""

import re
from collections.abc import Callable

import trio

from gateway.core.authority import Authority
from gateway.core.errors import Refused, invalid_params
from gateway.core.text import CONTROL_CHARACTER
from gateway.services.terminal.keys import encode_key
from gateway.services.terminal.lifecycle import require_open
from gateway.services.terminal.mirror import Mirror
from gateway.services.terminal.pane import Pane
from gateway.services.terminal.views import Snapshot
from gateway.services.terminal.world import World
from gateway.system import ttys

MAX_TEXT_BYTES = 32768
FIRST_PROMPT_SECONDS = 10  # After this the start-up files may be waiting for input themselves.
_LINE_EDITOR_SECONDS = 0.5
_ECHO_SECONDS = 0.5
# Agents take an Enter that follows text more closely than this for part of a paste.
_QUIET_SECONDS = 0.15
_NOT_PASTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def check_line(text: str, *, blank_ok: bool = True) -> None:
    if not 1 <= len(text.encode()) <= MAX_TEXT_BYTES or CONTROL_CHARACTER.search(text):
        raise invalid_params(
            f"the text must be one line of 1 to {MAX_TEXT_BYTES} bytes, no controls"
        )
    if not blank_ok and not text.strip():
        raise invalid_params("the text is blank")


async def first_prompt(world: World, pane: Pane) -> None:
    """Start-up files can swallow what is typed ahead, so input waits for the shell."""
    with trio.move_on_after(FIRST_PROMPT_SECONDS):
        await world.until(lambda: True if pane.ready or pane.end else None)
    require_open(pane)
    pane.ready = True


class Keyboard:
    """A submit returns the snapshot in which the pane began running. Any later one might already
    show the end, and a wait after its `state_change_seq` would hang."""

    def __init__(self, mirror: Mirror) -> None:
        self._world, self._server, self._activity = mirror.world, mirror.server, mirror.activity

    async def prompt(
        self,
        viewer: Authority,
        pane: Pane,
        text: str,
        *,
        submit: bool = True,
        guard: Callable[[], None] = lambda: None,
        on_submit: Callable[[], None] = lambda: None,
    ) -> Snapshot:
        """`guard` may refuse just before the text is written, and again before Enter."""
        check_line(text)
        async with pane.typing:
            await first_prompt(self._world, pane)
            await _line_editor(pane)
            await self._require_room(pane, len(text.encode()))
            return await self._type(viewer, pane, text.encode(), submit, guard, on_submit)

    async def paste(
        self,
        viewer: Authority,
        pane: Pane,
        text: str,
        *,
        submit: bool,
        guard: Callable[[], None] = lambda: None,
    ) -> Snapshot:
        if len(text.encode()) > MAX_TEXT_BYTES or not text.strip() or _NOT_PASTABLE.search(text):
            raise invalid_params(
                f"a paste is not blank, at most {MAX_TEXT_BYTES} bytes, "
                "and has no control characters but line ends and tabs"
            )
        body = text.replace("\r\n", "\r").replace("\n", "\r").encode()
        async with pane.typing:
            await first_prompt(self._world, pane)
            if not pane.busy:  # The line editor turns the mode on just after the prompt's mark.
                await _printed_until(pane, lambda: pane.bracketed_paste)
            if not pane.bracketed_paste:
                raise Refused("unsafe_input_mode", "the program has not turned bracketed paste on")
            data = b"\x1b[200~" + body + b"\x1b[201~"
            await self._require_room(pane, max(map(len, data.split(b"\r"))))
            return await self._type(viewer, pane, data, submit, guard, lambda: None)

    async def press(
        self, pane: Pane, key: str, repeat: int, *, shift: bool, alt: bool, control: bool
    ) -> int:
        """Returns the number of bytes sent."""
        async with pane.typing:
            await first_prompt(self._world, pane)
            query = ["display-message", "-p", "-t", pane.tmux_id, "#{keypad_cursor_flag}"]
            application = await self._server.run(query) == [[b"1"]]
            data = encode_key(key, shift=shift, alt=alt, control=control, application=application)
            await self._server.write(pane.tmux_id, data * repeat)
        return len(data) * repeat

    async def _require_room(self, pane: Pane, line_bytes: int) -> None:
        if line_bytes >= ttys.MAX_CANONICAL_LINE:
            await _printed_until(pane, lambda: not ttys.reads_by_line(pane.tty))
            if ttys.reads_by_line(pane.tty):
                raise Refused(
                    "unsafe_input_mode",
                    f"the program reads whole lines, and its terminal would cut this one at "
                    f"{ttys.MAX_CANONICAL_LINE} bytes",
                )

    async def _type(
        self,
        viewer: Authority,
        pane: Pane,
        data: bytes,
        submit: bool,
        guard: Callable[[], None],
        on_submit: Callable[[], None],
    ) -> Snapshot:
        require_open(pane)
        guard()
        if not submit:
            await self._server.write(pane.tmux_id, data)
            return self._world.snapshot(viewer)
        if pane.busy or pane.agent:
            pane.printed = trio.Event()
            await self._server.write(pane.tmux_id, data)
            await _echo_settled(pane)
            require_open(pane)
            guard()
            data = b""
        pane.busy, pane.prompted_at, pane.submitted_at = True, None, trio.current_time()
        on_submit()
        self._world.observer.on_submit(pane)
        self._world.update(pane)
        snapshot = self._world.snapshot(viewer)
        with trio.CancelScope(shield=True):  # The pane is marked as running, so it must be.
            await self._server.write(pane.tmux_id, data + b"\r")
        pane.submitted_at = trio.current_time()  # Writing may have taken a while.
        self._activity.inspect_soon(pane)
        return snapshot


async def _line_editor(pane: Pane) -> None:
    """It takes the terminal after the prompt's mark. What is typed before is echoed twice."""
    if pane.stored.integrated and not (pane.busy or pane.nested or pane.agent):
        if pane.edits_lines:
            await _printed_until(pane, lambda: pane.busy or not ttys.reads_by_line(pane.tty))
        pane.edits_lines = not ttys.reads_by_line(pane.tty)


async def _printed_until(pane: Pane, condition: Callable[[], bool]) -> None:
    with trio.move_on_after(_LINE_EDITOR_SECONDS):
        while not condition():
            pane.printed = trio.Event()
            await pane.printed.wait()


async def _echo_settled(pane: Pane) -> None:
    """Bounded, so that a program which echoes nothing, or never rests, still gets its Enter."""
    with trio.move_on_after(_ECHO_SECONDS):
        await pane.printed.wait()
        while pane.printed.is_set():
            pane.printed = trio.Event()
            await trio.sleep(_QUIET_SECONDS)
