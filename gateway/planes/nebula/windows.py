"""`window.*` and `tab.*`."""

from gateway.core.config import Action
from gateway.planes.nebula import wire
from gateway.planes.nebula.context import METHODS, Context
from gateway.planes.nebula.wire import Acted


@METHODS.add("window.create", Action.TERMINAL, changes=True)
async def create_window(context: Context, params: wire.NewTabParams) -> Acted[wire.Place]:
    lifecycle = context.terminals.lifecycle
    pane = await lifecycle.open_tab(context.authority, None, params.cwd, params.shell)
    return context.acted(wire.Place(*context.place(pane)))


@METHODS.add("window.close", Action.TERMINAL, changes=True)
async def close_window(context: Context, params: wire.NewTabParams) -> Acted[wire.WindowClosed]:
    tabs = context.terminals.world.tabs_of(context.authority, params.window_id)
    window = tabs[0].window
    context.call.target = f"window {window}"
    details = {"target": "window", "window_id": window}
    await context.terminals.arrangement.close_tabs(context.authority, tabs, details)
    return context.acted(wire.WindowClosed(window, True, len(tabs)))


@METHODS.add("window.focus", Action.TERMINAL, changes=True)
async def focus_window(context: Context, params: wire.FocusParams) -> Acted[wire.Focused]:
    arrangement = context.terminals.arrangement
    pane = arrangement.default_pane(context.authority, params.window_id, params.pane_id)
    await arrangement.focus(pane, keep_zoom=params.pane_id is None)
    return context.acted(wire.Focused(context.place(pane)[0], params.pane_id))


@METHODS.add("tab.new", Action.TERMINAL, changes=True)
async def new_tab(context: Context, params: wire.NewTabParams) -> Acted[wire.Place]:
    arrangement = context.terminals.arrangement
    pane = await arrangement.new_tab(context.authority, params.window_id, params.cwd, params.shell)
    return context.acted(wire.Place(*context.place(pane)))


@METHODS.add("tab.close", Action.TERMINAL, changes=True)
async def close_tab(context: Context, params: wire.TabParams) -> Acted[wire.TabClosed]:
    arrangement = context.terminals.arrangement
    tab = arrangement.tab_at(context.authority, params.window_id, params.tab_index)
    context.call.target = f"window {tab.window} tab {params.tab_index}"
    details = {"target": "tab", "window_id": tab.window, "tab_index": params.tab_index}
    await arrangement.close_tabs(context.authority, [tab], details)
    return context.acted(wire.TabClosed(tab.window, params.tab_index, True))


@METHODS.add("tab.rename", Action.TERMINAL, changes=True)
async def rename_tab(context: Context, params: wire.RenameParams) -> Acted[wire.TabRenamed]:
    arrangement = context.terminals.arrangement
    tab = arrangement.tab_at(context.authority, params.window_id, params.tab_index)
    name = await arrangement.rename(context.authority, tab, params.name)
    return context.acted(wire.TabRenamed(tab.window, params.tab_index, name))


@METHODS.add("tab.move", Action.TERMINAL, changes=True)
async def move_tab(context: Context, params: wire.MoveParams) -> Acted[wire.TabMoved]:
    arrangement, authority = context.terminals.arrangement, context.authority
    tab = arrangement.tab_at(authority, params.window_id, params.tab_index)
    await arrangement.move(
        authority, tab, arrangement.tab_at(authority, tab.window, params.to_index)
    )
    return context.acted(wire.TabMoved(tab.window, params.tab_index, params.to_index))
