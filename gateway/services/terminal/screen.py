"""Reading what a pane shows."""

from gateway.core.errors import NotFound
from gateway.services.terminal.pane import Shell
from gateway.services.terminal.server import TmuxServer
from gateway.services.terminal.views import PaneRead
from gateway.system.reasons import Reason
from gateway.system.tmux import TmuxGone, TmuxRefused

MAX_LINES = 2000
MAX_TEXT_BYTES = 1 << 20
_BLANK_ROWS_SCANNED = 200


async def read_pane(server: TmuxServer, shell: Shell, lines: int) -> PaneRead:
    """The last `lines` rows, counted from the bottom of the screen, with wrapped ones joined."""
    pane, height = shell.pane, 0
    while height != pane.height:  # Again, if it was resized under us.
        shell.require_open()
        height = pane.height
        try:
            rows, (sizes,) = await server.run(
                ["capture-pane", "-p", "-J", "-t", pane.tmux_id, "-S", str(height - lines)],
                ["display-message", "-p", "-t", pane.tmux_id, "#{history_size} #{pane_height}"],
            )
        except (TmuxRefused, TmuxGone):
            raise NotFound(Reason.TARGET_NOT_FOUND, f"pane {pane.id} has ended") from None
        history, pane.height = map(int, sizes.split())
    returned = min(lines, history + height)
    text = b"\n".join([row.rstrip(b" ") for row in rows])
    cut = len(text) > MAX_TEXT_BYTES
    if cut:
        kept = text[-MAX_TEXT_BYTES:]
        text = kept.partition(b"\n")[2] or kept
        returned = min(returned, text.count(b"\n") + 1)
    return PaneRead(
        window_id=pane.tab.window,
        pane_id=pane.id,
        text=text.decode(errors="ignore"),
        requested_lines=lines,
        returned_lines=returned,
        history_available=history,
        truncated=cut or history + height > lines,
        task_state=pane.task_state,
        exited=False,
    )


async def last_lines(server: TmuxServer, shell: Shell, lines: int) -> tuple[list[str], int]:
    """The last `lines` lines above the blank rows at the bottom, and how many rows were read."""
    read = await read_pane(server, shell, min(lines + _BLANK_ROWS_SCANNED, MAX_LINES))
    return read.text.rstrip().splitlines()[-lines:], read.returned_lines


async def visible_screen(server: TmuxServer, shell: Shell) -> tuple[list[str], str]:
    """The screen's rows, with wrapped ones joined, and the pane's title at the same moment."""
    shell.require_open()
    try:
        rows, title = await server.run(
            ["capture-pane", "-p", "-J", "-t", shell.pane.tmux_id],
            ["display-message", "-p", "-t", shell.pane.tmux_id, "#{pane_title}"],
        )
    except (TmuxRefused, TmuxGone):
        raise NotFound(Reason.TARGET_NOT_FOUND, f"pane {shell.pane.id} has ended") from None
    texts = [row.decode(errors="ignore").rstrip() for row in (*rows, b"".join(title))]
    return texts[:-1], texts[-1]
