"""The arrangement of windows, tabs and splits, as one grant sees it."""

from gateway.core.authority import Authority
from gateway.core.errors import NotFound, Refused, invalid_params
from gateway.core.text import CONTROL_CHARACTER
from gateway.services.terminal import layout
from gateway.services.terminal.lifecycle import fit_terminals
from gateway.services.terminal.pane import Pane, Shell, Tab
from gateway.services.terminal.pane_table import last_used, require_own
from gateway.services.terminal.tmux_sync import TmuxSync
from gateway.system.reasons import Reason

MAX_LABEL_BYTES = 256


class Arrangement:
    """The operations that find a tab by its position, and move, name, zoom or resize things."""

    def __init__(self, tmux_sync: TmuxSync) -> None:
        self._tmux_sync, self._table, self._server = tmux_sync, tmux_sync.table, tmux_sync.server

    def window_for(self, authority: Authority, window_id: int | None) -> int | None:
        """Where a new tab goes: the given window, else the one last used, else a new one."""
        try:
            return self._table.tabs_of(authority, window_id)[0].window
        except NotFound:
            if window_id is not None:
                raise
            return None

    def focused_pane(self, authority: Authority, window_id: int | None) -> Pane:
        """The focused pane of the window's active tab."""
        tab = last_used(self._table.tabs_of(authority, window_id))
        return self._table.focused_pane(authority, tab)

    def tab_at(self, authority: Authority, window_id: int | None, index: int) -> Tab:
        tabs = self._table.tabs_of(authority, window_id)
        if index >= len(tabs):
            raise NotFound(Reason.TARGET_NOT_FOUND, f"window {tabs[0].window} has no tab {index}")
        return tabs[index]

    def own_shells(self, authority: Authority, tabs: list[Tab]) -> list[Shell]:
        """The shells that the grant sees in the tabs. Refused if it cannot drive one of them."""
        visible = (pane for tab in tabs for pane in self._table.visible_panes(authority, tab))
        return [require_own(authority, pane).shell for pane in visible]

    async def rename(self, authority: Authority, tab: Tab, name: str) -> str | None:
        if len(name.encode()) > MAX_LABEL_BYTES or CONTROL_CHARACTER.search(name):
            raise invalid_params(f"a name is at most {MAX_LABEL_BYTES} bytes, without controls")
        self.own_shells(authority, [tab])

        async def set_name() -> None:
            # A new tmux server may have given this tab's id to another tab.
            if tab not in self._table.tabs or not self.own_shells(authority, [tab]):
                raise NotFound(Reason.TARGET_NOT_FOUND, "the tab has closed")
            await self._server.run(
                ["set-option", "-w", "-t", tab.tmux_id, "@gatewayd_name", name.strip()],
                ["set-option", "-wu", "-t", tab.tmux_id, "automatic-rename"],
            )

        await self._tmux_sync.change(set_name)
        return name.strip() or None

    async def move(self, authority: Authority, tab: Tab, onto: Tab) -> None:
        self.own_shells(authority, [tab])

        async def move_window() -> None:
            order = self._table.tabs
            if tab is not onto and tab in order and onto in order:
                side = "-a" if order.index(tab) < order.index(onto) else "-b"
                await self._server.run(
                    ["move-window", "-d", side, "-s", tab.tmux_id, "-t", onto.tmux_id]
                )
                self._tmux_sync.ignore_next_selection()

        await self._tmux_sync.change(move_window)

    async def focus(self, shell: Shell, *, keep_zoom: bool) -> None:
        """Select the shell's pane. No other call moves the view of a person who is attached."""
        pane = shell.pane
        await self._select(
            shell, pane.tab.zoomed and keep_zoom, ["select-window", "-t", pane.tmux_id]
        )

    async def zoom(self, shell: Shell, zoomed: bool) -> None:
        if zoomed and len(shell.pane.tab.panes) == 1:
            raise Refused(Reason.INVALID_STATE, "a pane that is alone in its tab cannot be zoomed")
        await self._select(shell, zoomed)

    async def _select(self, shell: Shell, zoomed: bool, *also: list[str]) -> None:
        pane = shell.pane

        async def select() -> None:
            await self._tmux_sync.sync()
            shell.require_open()
            toggle = ["resize-pane", "-Z", "-t", pane.tmux_id]
            commands = [toggle] if pane.tab.zoomed else []
            commands.append(["select-pane", "-t", pane.tmux_id])
            if zoomed:
                commands.append(toggle)
            await self._server.run(*commands, *also)

        await self._tmux_sync.change(select)
        if not pane.end:
            fit_terminals(pane)
            self._table.activate(pane.tab)

    async def resize(self, shell: Shell, share: float) -> None:
        pane = shell.pane

        async def lay_out() -> None:
            await self._tmux_sync.sync()
            shell.require_open()
            if not pane.tab.layout.is_exact:
                raise Refused(
                    Reason.INVALID_STATE, "no pane can be resized while one in its tab floats"
                )
            if isinstance(pane.tab.layout.tree, layout.Leaf):
                raise Refused(Reason.INVALID_STATE, "a pane that is not split cannot be resized")
            tree = layout.with_share(pane.tab.layout.tree, pane.tmux_id, share)
            await self._server.run(["select-layout", "-t", pane.tmux_id, layout.render(tree)])

        await self._tmux_sync.change(lay_out)
        if not pane.end:
            fit_terminals(pane)
