"""The handlers of the `pane.*` methods."""

import codecs

import msgspec

from gateway.core.config import Action
from gateway.core.methods import Effect, always
from gateway.planes.nebula import wire
from gateway.planes.nebula.context import METHODS, Context
from gateway.planes.nebula.wire import Acted
from gateway.services.terminal.keyboard import Key, Typing
from gateway.services.terminal.views import PaneRead, Snapshot
from gateway.services.terminal.waits import pane_ended_error
from gateway.system.processes import Capture


@METHODS.add("pane.split", Action.TERMINAL, Effect.CHANGES)
async def split(context: Context, params: wire.SplitParams) -> Acted[wire.PaneSplit]:
    source = context.controlled_pane(params)
    pane = await source.split(across=params.direction == "left_right")
    return context.acted(wire.PaneSplit(*context.place(pane), source.id))


@METHODS.add("pane.close", Action.TERMINAL, Effect.CHANGES)
async def close(context: Context, params: wire.PaneParams) -> Acted[wire.PaneClosed]:
    pane = context.controlled_pane(params)
    await pane.close()
    return context.acted(wire.PaneClosed(*context.place(pane), True))


@METHODS.add("pane.zoom", Action.TERMINAL, Effect.CHANGES)
async def zoom(context: Context, params: wire.ZoomParams) -> Acted[wire.PaneZoomed]:
    pane = context.controlled_pane(params)
    await pane.zoom(params.zoomed)
    return context.acted(wire.PaneZoomed(*context.place(pane), params.zoomed))


@METHODS.add("pane.resize", Action.TERMINAL, Effect.CHANGES)
async def resize(context: Context, params: wire.ResizeParams) -> Acted[wire.PaneResized]:
    pane = context.controlled_pane(params)
    await pane.resize(params.ratio)
    return context.acted(wire.PaneResized(*context.place(pane), params.ratio))


@METHODS.add("pane.prompt", Action.TERMINAL, Effect.CHANGES)
async def prompt(context: Context, params: wire.TextParams) -> Acted[wire.Typed]:
    pane = context.controlled_pane(params)
    snapshot = await pane.prompt(params.text, Typing(params.submit))
    return Acted(wire.Typed(*context.place(pane), params.submit), snapshot)


@METHODS.add("pane.paste", Action.TERMINAL, Effect.CHANGES)
async def paste(context: Context, params: wire.TextParams) -> Acted[wire.Typed]:
    pane = context.controlled_pane(params)
    snapshot = await pane.paste(params.text, Typing(params.submit))
    return Acted(wire.Typed(*context.place(pane), params.submit, "paste"), snapshot)


@METHODS.add("pane.send_key", Action.TERMINAL, Effect.CHANGES)
async def send_key(context: Context, params: wire.KeyParams) -> Acted[wire.KeySent]:
    pane = context.controlled_pane(params)
    modifiers = msgspec.structs.asdict(params.modifiers)
    sent = await pane.press(Key(params.key, **modifiers), params.repeat)
    return context.acted(wire.KeySent(*context.place(pane), params.key, params.repeat, sent))


@METHODS.add("pane.read", Action.TERMINAL, Effect.READS)
async def read(context: Context, params: wire.ReadParams) -> PaneRead:
    return await context.pane(params).read(params.lines)


@METHODS.add("pane.procs", Action.TERMINAL, Effect.READS)
async def procs(context: Context, params: wire.PaneParams) -> wire.Processes:
    pane = context.pane(params)
    rows = await context.agents.processes_in(pane)
    return wire.Processes(*context.place(pane), rows[0].pid, rows)


@METHODS.add("pane.run", Action.TERMINAL, Effect.CHANGES, waits_if=lambda params: params.wait)
async def run(context: Context, params: wire.RunParams) -> wire.RunResult:
    pane = context.controlled_pane(params)
    begun, snapshot = await pane.start_run(params.command)
    if not params.wait:
        return wire.RunResult(snapshot, action=wire.RunBegun(*context.place(pane), begun.id))
    outcome = await pane.finish_run(begun, params.timeout_ms / 1000)
    ended = wire.RunEnded(
        **msgspec.structs.asdict(outcome), window_id=pane.window_id, pane_id=pane.id
    )
    return wire.RunResult(context.snapshot(), run=ended)


@METHODS.add("pane.wait", Action.TERMINAL, Effect.READS, waits_if=always)
async def wait(context: Context, params: wire.WaitParams) -> Snapshot:
    context.call.target = f"pane {params.pane_id}"
    if ended := context.terminals.ended(context.authority, params.pane_id):
        raise pane_ended_error(ended.end)
    return await context.pane(params).wait(params.state, params.after_seq, params.timeout_ms / 1000)


@METHODS.add("pane.exec", Action.TERMINAL, Effect.CHANGES)
async def exec_(context: Context, params: wire.ExecParams) -> wire.ExecResult:
    done, seconds, execution = await context.controlled_pane(params).execute(
        params.argv, params.timeout_ms / 1000, params.max_output_bytes
    )
    stdout, stdout_capture = _decode(done.stdout)
    stderr, stderr_capture = _decode(done.stderr)
    return wire.ExecResult(
        argv=params.argv,
        execution=execution,
        exit_code=done.status if done.status >= 0 else None,
        success=done.status == 0 and not done.timed_out,
        timed_out=done.timed_out,
        duration_ms=round(seconds * 1000),
        stdout=stdout,
        stderr=stderr,
        capture={"stdout": stdout_capture, "stderr": stderr_capture},
    )


def _decode(capture: Capture) -> tuple[str, wire.Captured]:
    """The text of a captured stream, and its sizes.

    A character that the limit cut in two is left out.
    """
    try:
        text, size = codecs.utf_8_decode(capture.head, "strict", not capture.truncated)
        return text, wire.Captured("utf-8", capture.total, size, capture.truncated)
    except UnicodeDecodeError:
        size = len(capture.head)
        return capture.text, wire.Captured("utf-8-lossy", capture.total, size, capture.truncated)
