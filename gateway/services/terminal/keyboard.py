"""Typing into a pane. Calls on one shell hold its `typing_lock`, so their text never mixes."""

import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import trio

from gateway.core.authority import Authority
from gateway.core.errors import Refused, invalid_params
from gateway.core.text import CONTROL_CHARACTER
from gateway.services.terminal.events import Submitted
from gateway.services.terminal.keys import NAMES, encode_key
from gateway.services.terminal.pane import Shell
from gateway.services.terminal.shell_state import Run
from gateway.services.terminal.tmux_sync import TmuxSync
from gateway.services.terminal.views import Snapshot
from gateway.system import ttys
from gateway.system.reasons import Reason

MAX_TEXT_BYTES = 32768
FIRST_PROMPT_SECONDS = 10  # After this the start-up files may be waiting for input themselves.
_LINE_EDITOR_SECONDS = 0.5
_ECHO_SECONDS = 0.5
# Agents take an Enter that follows text more closely than this for part of a paste.
_QUIET_SECONDS = 0.15
_OTHER_NAMES = {"esc": "escape", "return": "enter"}
_NOT_PASTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


class Typing(NamedTuple):
    """The options and callbacks for typing one text."""

    submit: bool = True
    guard: Callable[[], None] = lambda: None  # May refuse before the text, and again before Enter.
    on_submit: Callable[[], Run | None] = lambda: None  # A run that it returns gets the exit code.
    before_enter: Callable[[], Awaitable[None]] | None = None  # May wait, and may refuse.


class Key(NamedTuple):
    """One key press, with its modifiers."""

    name: str
    shift: bool = False
    alt: bool = False
    control: bool = False
    is_character: bool = False  # Then `name` is what it types.


def parse_key(word: str) -> Key:
    """The key for a word that a person writes: `enter`, `ctrl-c`, `shift+tab`, `2` or `y`."""
    if word.lower() == "space" or (len(word) == 1 and word.isprintable()):
        return Key(word if len(word) == 1 else " ", is_character=True)
    *held, name = word.lower().replace("+", "-").replace("ctrl-", "control-").split("-")
    name = _OTHER_NAMES.get(name, name)
    if name not in NAMES or not set(held) <= {"shift", "alt", "control"}:
        raise invalid_params(
            f"{word!r} is no key; give one character, or a name such as enter, escape, up, down, "
            "left, right, tab, space or ctrl-c"
        )
    key = Key(name, shift="shift" in held, alt="alt" in held, control="control" in held)
    _encoded(key, application=False)  # Refuse it now, and not after the keys before it.
    return key


def check_line(text: str, *, blank_ok: bool = True) -> None:
    if not 1 <= len(text.encode()) <= MAX_TEXT_BYTES or CONTROL_CHARACTER.search(text):
        raise invalid_params(
            f"the text must be one line of 1 to {MAX_TEXT_BYTES} bytes, no controls"
        )
    if not blank_ok and not text.strip():
        raise invalid_params("the text is blank")


def check_paste(text: str) -> None:
    if len(text.encode()) > MAX_TEXT_BYTES or not text.strip() or _NOT_PASTABLE.search(text):
        raise invalid_params(
            f"a paste is not blank, at most {MAX_TEXT_BYTES} bytes, "
            "and has no control characters but line ends and tabs"
        )


class Keyboard:
    """The sender of text, pastes and keys to shells.

    A submit returns the snapshot in which the pane began running. Any later one might already show
    the end, and a wait after its `state_change_seq` would hang.
    """

    def __init__(self, tmux_sync: TmuxSync) -> None:
        self._table = tmux_sync.table
        self._server = tmux_sync.server
        self._activity = tmux_sync.activity

    async def prompt(self, typist: Authority, shell: Shell, text: str, how: Typing) -> Snapshot:
        check_line(text)
        async with shell.typing_lock:
            await self._wait_for_first_prompt(shell)
            await _wait_for_line_editor(shell)
            await _require_line_fits(shell, len(text.encode()))
            return await self._type(typist, shell, text.encode(), how)

    async def paste(self, typist: Authority, shell: Shell, text: str, how: Typing) -> Snapshot:
        check_paste(text)
        body = text.replace("\r\n", "\r").replace("\n", "\r").encode()
        async with shell.typing_lock:
            await self._wait_for_first_prompt(shell)
            if not shell.state.busy:  # The line editor turns the mode on just after the prompt.
                await _watch_output_until(shell, lambda: shell.state.bracketed_paste)
            if not shell.state.bracketed_paste:
                raise Refused(
                    Reason.UNSAFE_INPUT_MODE, "the program has not turned bracketed paste on"
                )
            data = b"\x1b[200~" + body + b"\x1b[201~"
            await _require_line_fits(shell, max(map(len, data.split(b"\r"))))
            return await self._type(typist, shell, data, how)

    async def press(self, typist: Authority, shell: Shell, key: Key, repeat: int) -> int:
        """Returns the number of bytes sent."""
        async with shell.typing_lock:
            await self._wait_for_first_prompt(shell)
            query = ["display-message", "-p", "-t", shell.pane.tmux_id, "#{keypad_cursor_flag}"]
            application = await self._server.run(query) == [[b"1"]]
            data = repeat * _encoded(key, application=application)
            _require_can_type(typist, shell)
            await self._server.write(shell.pane.tmux_id, data)
        return len(data)

    async def _wait_for_first_prompt(self, shell: Shell) -> None:
        """Wait for the shell's first prompt: start-up files can swallow what is typed ahead."""
        with trio.move_on_after(FIRST_PROMPT_SECONDS):
            await self._table.until(lambda: True if shell.state.ready or shell.has_ended else None)
        shell.require_open()
        shell.state.gave_up_on_first_prompt()

    async def _type(self, typist: Authority, shell: Shell, data: bytes, how: Typing) -> Snapshot:
        tmux_id = shell.pane.tmux_id
        _require_can_type(typist, shell)
        how.guard()
        if not how.submit:
            await self._server.write(tmux_id, data)
            return self._table.snapshot(typist)
        if shell.state.busy or shell.agent:
            shell.printed = trio.Event()
            await self._server.write(tmux_id, data)
            await _wait_for_echo(shell)
            if how.before_enter:
                await how.before_enter()
            _require_can_type(typist, shell)
            how.guard()
            data = b""
        return await self._submit(typist, shell, data + b"\r", how)

    async def confirm(self, typist: Authority, shell: Shell, key: Key, how: Typing) -> Snapshot:
        """Press the key that ends a dialog, which counts as a submit."""
        async with shell.typing_lock:
            _require_can_type(typist, shell)
            how.guard()
            return await self._submit(typist, shell, _encoded(key, application=False), how)

    async def _submit(self, typist: Authority, shell: Shell, data: bytes, how: Typing) -> Snapshot:
        shell.state.submitted(trio.current_time(), how.on_submit())
        self._table.announce(Submitted(shell))
        self._table.update(shell.pane)
        snapshot = self._table.snapshot(typist)
        try:
            await self._server.write(shell.pane.tmux_id, data)
        finally:  # It is sent even if we are cancelled.
            shell.state.enter_arrived(trio.current_time())
            self._activity.inspect_soon(shell)
        return snapshot


def _encoded(key: Key, *, application: bool) -> bytes:
    if key.is_character:
        return key.name.encode()
    return encode_key(
        key.name, shift=key.shift, alt=key.alt, control=key.control, application=application
    )


def _require_can_type(typist: Authority, shell: Shell) -> None:
    """Refuse unless both the grant and the shell are live.

    Nothing may be awaited between this and the write, so that the input reaches this shell or none.
    """
    typist.require_live()
    shell.require_open()


async def _require_line_fits(shell: Shell, line_bytes: int) -> None:
    if line_bytes >= ttys.MAX_CANONICAL_LINE:
        await _watch_output_until(shell, lambda: not ttys.reads_by_line(shell.pane.tty))
        if ttys.reads_by_line(shell.pane.tty):
            raise Refused(
                Reason.UNSAFE_INPUT_MODE,
                f"the program reads whole lines, and its terminal would cut this one at "
                f"{ttys.MAX_CANONICAL_LINE} bytes",
            )


async def _wait_for_line_editor(shell: Shell) -> None:
    """Wait for the shell's line editor, which takes the terminal only after the prompt's mark.

    What is typed before that is echoed twice.
    """
    state, tty = shell.state, shell.pane.tty
    if state.reports and not (state.busy or shell.agent):
        if state.edits_lines:
            await _watch_output_until(shell, lambda: state.busy or not ttys.reads_by_line(tty))
        state.line_editor_seen(on=not ttys.reads_by_line(tty))


async def _watch_output_until(shell: Shell, condition: Callable[[], bool]) -> None:
    with trio.move_on_after(_LINE_EDITOR_SECONDS):
        while not condition():
            shell.printed = trio.Event()
            await shell.printed.wait()


async def _wait_for_echo(shell: Shell) -> None:
    """Wait until the program has echoed the text and gone quiet.

    The wait is bounded, so that a program which echoes nothing, or never stops printing, still gets
    its Enter.
    """
    with trio.move_on_after(_ECHO_SECONDS):
        await shell.printed.wait()
        while shell.printed.is_set():
            shell.printed = trio.Event()
            await trio.sleep(_QUIET_SECONDS)
