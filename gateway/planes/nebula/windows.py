"""The handlers of the `window.*` and `tab.*` methods."""

from gateway.core.config import Action
from gateway.core.methods import Effect
from gateway.planes.nebula import wire
from gateway.planes.nebula.context import METHODS, Context
from gateway.planes.nebula.wire import Acted


@METHODS.add("window.create", Action.TERMINAL, Effect.CHANGES)
async def create_window(context: Context, params: wire.NewTabParams) -> Acted[wire.Place]:
    pane = await context.terminals.new_window(context.authority, params.cwd, params.shell)
    return context.acted(wire.Place(*context.place(pane)))


@METHODS.add("window.close", Action.TERMINAL, Effect.CHANGES)
async def close_window(context: Context, params: wire.NewTabParams) -> Acted[wire.WindowClosed]:
    window = context.terminals.find_window(context.authority, params.window_id)
    context.call.target = f"window {window}"
    tabs = await context.terminals.close_window(context.authority, window)
    return context.acted(wire.WindowClosed(window, True, tabs))


@METHODS.add("window.focus", Action.TERMINAL, Effect.CHANGES)
async def focus_window(context: Context, params: wire.FocusParams) -> Acted[wire.Focused]:
    pane = context.controlled_pane(params)
    await pane.focus(keep_zoom=params.pane_id is None)
    return context.acted(wire.Focused(context.place(pane)[0], params.pane_id))


@METHODS.add("tab.new", Action.TERMINAL, Effect.CHANGES)
async def new_tab(context: Context, params: wire.NewTabParams) -> Acted[wire.Place]:
    pane = await context.terminals.new_tab(
        context.authority, params.window_id, params.cwd, params.shell
    )
    return context.acted(wire.Place(*context.place(pane)))


def _window_of(context: Context, params: wire.TabParams) -> int:
    window = context.terminals.find_window(context.authority, params.window_id)
    context.call.target = f"window {window} tab {params.tab_index}"
    return window


@METHODS.add("tab.close", Action.TERMINAL, Effect.CHANGES)
async def close_tab(context: Context, params: wire.TabParams) -> Acted[wire.TabClosed]:
    window = _window_of(context, params)
    await context.terminals.close_tab(context.authority, window, params.tab_index)
    return context.acted(wire.TabClosed(window, params.tab_index, True))


@METHODS.add("tab.rename", Action.TERMINAL, Effect.CHANGES)
async def rename_tab(context: Context, params: wire.RenameParams) -> Acted[wire.TabRenamed]:
    window, index = _window_of(context, params), params.tab_index
    name = await context.terminals.rename_tab(context.authority, window, index, params.name)
    return context.acted(wire.TabRenamed(window, index, name))


@METHODS.add("tab.move", Action.TERMINAL, Effect.CHANGES)
async def move_tab(context: Context, params: wire.MoveParams) -> Acted[wire.TabMoved]:
    window, index = _window_of(context, params), params.tab_index
    await context.terminals.move_tab(context.authority, window, index, params.to_index)
    return context.acted(wire.TabMoved(window, index, params.to_index))
