"""The listing of panes that tmux gives, and the format that asks for it."""

import re
import secrets

import msgspec

from gateway.services.terminal.server import FIRST_SESSION, PLACEHOLDER_SECONDS, SESSION, TmuxServer
from gateway.system.paths import PANE_VARIABLE
from gateway.system.tmux import TmuxRefused


class Row(msgspec.Struct):
    """One pane as tmux lists it. The fields are in the order of `_FORMATS`."""

    pane: str
    pid: int
    tty: str
    width: int
    height: int
    focused: bool
    record: str
    is_ours: bool  # Started by gatewayd, whether or not it has a record yet.
    is_placeholder: bool
    title: str
    tab: str
    window: str
    layout: str
    current: bool
    zoomed: bool
    bell: bool
    name: str


_FORMATS = (
    "#{pane_id}",
    "#{pane_pid}",
    "#{pane_tty}",
    "#{pane_width}",
    "#{pane_height}",
    "#{pane_active}",
    "#{@gatewayd_pane}",
    f"#{{m:*{PANE_VARIABLE}=*,#{{pane_start_command}}}}",
    f"#{{m:*sleep* {PLACEHOLDER_SECONDS},#{{pane_start_command}}}}",
    "#{?#{==:#{pane_title},#{host}},,#{pane_title}}",
    "#{window_id}",
    "#{@gatewayd_window}",
    "#{window_layout}",
    "#{window_active}",
    "#{window_zoomed_flag}",
    "#{window_bell_flag}",
    # A person's own renaming turns the automatic name off.
    "#{?automatic-rename,#{@gatewayd_name},#{window_name}}",
)
_SEPARATOR = f"|{secrets.token_hex(4)}|"  # A pane chooses its title, but cannot guess this.
_ESCAPED_DOLLAR = re.compile(rb"\\\$(?=[A-Za-z_{])")
_FORMAT = _SEPARATOR.join(_FORMATS)


async def list_panes(server: TmuxServer) -> list[Row]:
    listing = ["list-panes", "-s", "-t", f"={SESSION}:", "-F", _FORMAT]
    try:
        (lines,) = await server.run(listing)
    except TmuxRefused:  # A person has renamed the session, and all our commands go by its name.
        await server.run(["rename-session", "-t", FIRST_SESSION, SESSION])
        (lines,) = await server.run(listing)
    if server.escapes_dollars:
        lines = [_ESCAPED_DOLLAR.sub(b"$", line) for line in lines]
    rows = [line.decode(errors="replace").split(_SEPARATOR) for line in lines]
    fields = [
        dict(zip(Row.__struct_fields__, r, strict=True)) for r in rows if len(r) == len(_FORMATS)
    ]
    return msgspec.convert(fields, list[Row], strict=False)
