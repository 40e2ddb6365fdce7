"""`pane.*`."""

import codecs

import msgspec
import trio

from gateway.core.config import Action
from gateway.planes.nebula import wire
from gateway.planes.nebula.context import METHODS, WAITS, Context
from gateway.planes.nebula.wire import Acted
from gateway.services.terminal.execution import execute, execution_of
from gateway.services.terminal.screen import read_pane
from gateway.services.terminal.views import PaneRead, Snapshot
from gateway.system.processes import Capture


@METHODS.add("pane.split", Action.TERMINAL, changes=True)
async def split(context: Context, params: wire.SplitParams) -> Acted[wire.PaneSplit]:
    terminals, authority = context.terminals, context.authority
    source = terminals.arrangement.default_pane(authority, params.window_id, params.pane_id)
    pane = await terminals.lifecycle.split(
        authority, source, across=params.direction == "left_right"
    )
    return context.acted(wire.PaneSplit(*context.place(pane), source.id))


@METHODS.add("pane.close", Action.TERMINAL, changes=True)
async def close(context: Context, params: wire.PaneParams) -> Acted[wire.PaneClosed]:
    pane = context.own_pane(params)
    await context.terminals.arrangement.close_panes([pane], {"target": "pane", **pane.place})
    return context.acted(wire.PaneClosed(*context.place(pane), True))


@METHODS.add("pane.zoom", Action.TERMINAL, changes=True)
async def zoom(context: Context, params: wire.ZoomParams) -> Acted[wire.PaneZoomed]:
    pane = context.own_pane(params)
    await context.terminals.arrangement.zoom(pane, params.zoomed)
    return context.acted(wire.PaneZoomed(*context.place(pane), params.zoomed))


@METHODS.add("pane.resize", Action.TERMINAL, changes=True)
async def resize(context: Context, params: wire.ResizeParams) -> Acted[wire.PaneResized]:
    pane = context.own_pane(params)
    await context.terminals.arrangement.resize(pane, params.ratio)
    return context.acted(wire.PaneResized(*context.place(pane), params.ratio))


@METHODS.add("pane.prompt", Action.TERMINAL, changes=True)
async def prompt(context: Context, params: wire.TextParams) -> Acted[wire.Typed]:
    pane, keyboard = context.own_pane(params), context.terminals.keyboard
    snapshot = await keyboard.prompt(context.authority, pane, params.text, submit=params.submit)
    return Acted(wire.Typed(*context.place(pane), params.submit), snapshot)


@METHODS.add("pane.paste", Action.TERMINAL, changes=True)
async def paste(context: Context, params: wire.TextParams) -> Acted[wire.Typed]:
    pane, keyboard = context.own_pane(params), context.terminals.keyboard
    snapshot = await keyboard.paste(context.authority, pane, params.text, submit=params.submit)
    return Acted(wire.Typed(*context.place(pane), params.submit, "paste"), snapshot)


@METHODS.add("pane.send_key", Action.TERMINAL, changes=True)
async def send_key(context: Context, params: wire.KeyParams) -> Acted[wire.KeySent]:
    pane, modifiers = context.own_pane(params), msgspec.structs.asdict(params.modifiers)
    sent = await context.terminals.keyboard.press(pane, params.key, params.repeat, **modifiers)
    return context.acted(wire.KeySent(*context.place(pane), params.key, params.repeat, sent))


@METHODS.add("pane.read", Action.TERMINAL)
async def read(context: Context, params: wire.ReadParams) -> PaneRead:
    return await read_pane(context.terminals.server, context.pane(params), params.lines)


@METHODS.add("pane.procs", Action.TERMINAL)
async def procs(context: Context, params: wire.PaneParams) -> wire.Processes:
    pane = context.pane(params)
    rows = await context.agents.processes_in(pane)
    return wire.Processes(*context.place(pane), rows[0].pid, rows)


@METHODS.add("pane.run", Action.TERMINAL, WAITS, changes=True)
async def run(context: Context, params: wire.RunParams) -> wire.RunResult:
    pane, waits = context.own_pane(params), context.terminals.waits
    begun, snapshot = await waits.start_run(context.authority, pane, params.command)
    if not params.wait:
        return wire.RunResult(snapshot, action=wire.RunBegun(*context.place(pane), begun.id))
    outcome = await waits.finish_run(pane, begun, trio.current_time() + params.timeout_ms / 1000)
    ended = wire.RunEnded(
        **msgspec.structs.asdict(outcome), window_id=pane.tab.window, pane_id=pane.id
    )
    return wire.RunResult(context.snapshot(), run=ended)


@METHODS.add("pane.wait", Action.TERMINAL, WAITS)
async def wait(context: Context, params: wire.WaitParams) -> Snapshot:
    terminals, authority = context.terminals, context.authority
    context.call.target = f"pane {params.pane_id}"
    pane = terminals.world.find_even_ended(authority, params.pane_id, params.window_id)
    seconds = params.timeout_ms / 1000
    return await terminals.waits.for_state(authority, pane, params.state, params.after_seq, seconds)


@METHODS.add("pane.exec", Action.TERMINAL, changes=True)
async def exec_(context: Context, params: wire.ExecParams) -> wire.ExecResult:
    pane, launcher = context.own_pane(params), context.terminals.launcher
    execution = execution_of(pane)
    done, seconds = await execute(
        launcher, pane, params.argv, params.timeout_ms / 1000, params.max_output_bytes
    )
    (stdout, out), (stderr, err) = _decode(done.stdout), _decode(done.stderr)
    return wire.ExecResult(
        argv=params.argv,
        execution=execution,
        exit_code=done.status if done.status >= 0 else None,
        success=done.status == 0 and not done.timed_out,
        timed_out=done.timed_out,
        duration_ms=round(seconds * 1000),
        stdout=stdout,
        stderr=stderr,
        capture={"stdout": out, "stderr": err},
    )


def _decode(capture: Capture) -> tuple[str, wire.Captured]:
    """A character that the limit cut in two is left out."""
    try:
        text, size = codecs.utf_8_decode(capture.head, "strict", not capture.truncated)
        return text, wire.Captured("utf-8", capture.total, size, capture.truncated)
    except UnicodeDecodeError:
        size = len(capture.head)
        return capture.text, wire.Captured("utf-8-lossy", capture.total, size, capture.truncated)
