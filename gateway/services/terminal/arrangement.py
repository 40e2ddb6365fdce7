"""Windows, tabs and splits, as one grant sees them."""

from gateway.core.authority import Authority
from gateway.core.errors import NotFound, Refused, invalid_params
from gateway.core.text import CONTROL_CHARACTER
from gateway.services.terminal import layout
from gateway.services.terminal.lifecycle import Lifecycle, fit_terminals, require_open
from gateway.services.terminal.mirror import Mirror
from gateway.services.terminal.pane import Pane, Tab
from gateway.services.terminal.world import last_used, require_own

MAX_LABEL_BYTES = 256


class Arrangement:
    def __init__(self, mirror: Mirror, lifecycle: Lifecycle) -> None:
        self._mirror, self._lifecycle = mirror, lifecycle
        self._world, self._server = mirror.world, mirror.server

    async def new_tab(
        self, authority: Authority, window_id: int | None, cwd: str | None, shell: str | None = None
    ) -> Pane:
        window_id = self.window_for(authority, window_id)
        pane = await self._lifecycle.open_tab(authority, window_id, cwd, shell)
        self._world.activate(pane.tab)
        return pane

    def window_for(self, authority: Authority, window_id: int | None) -> int | None:
        """Where a new tab goes: the given window, else the one last used, else a new one."""
        try:
            return self._world.tabs_of(authority, window_id)[0].window
        except NotFound:
            if window_id is not None:
                raise
            return None

    def default_pane(
        self, authority: Authority, window_id: int | None, pane_id: int | None
    ) -> Pane:
        """The pane that is named, else the focused one of the window's active tab."""
        if pane_id is not None:
            return self._world.find_own(authority, pane_id, window_id)
        tab = last_used(self._world.tabs_of(authority, window_id))
        return require_own(authority, self._world.focused_pane(authority, tab))

    def tab_at(self, authority: Authority, window_id: int | None, index: int) -> Tab:
        tabs = self._world.tabs_of(authority, window_id)
        if index >= len(tabs):
            raise NotFound("target_not_found", f"window {tabs[0].window} has no tab {index}")
        return tabs[index]

    def _own_panes(self, authority: Authority, tabs: list[Tab]) -> list[Pane]:
        return [
            require_own(authority, p)
            for tab in tabs
            for p in self._world.visible_panes(authority, tab)
        ]

    async def close_tabs(self, authority: Authority, tabs: list[Tab], details: object) -> None:
        """Panes that the grant cannot see stay."""
        await self.close_panes(self._own_panes(authority, tabs), details)

    async def close_panes(self, panes: list[Pane], details: object) -> None:
        if busy := await self._lifecycle.busy_with(panes):
            message = f"pane {busy[0].id} is running {busy[1]}; end that first"
            raise Refused("confirmation_required", message, details)
        await self._lifecycle.close(panes)

    async def rename(self, authority: Authority, tab: Tab, name: str) -> str | None:
        if len(name.encode()) > MAX_LABEL_BYTES or CONTROL_CHARACTER.search(name):
            raise invalid_params(f"a name is at most {MAX_LABEL_BYTES} bytes, without controls")
        self._own_panes(authority, [tab])
        async with self._mirror.changing():
            if tab not in self._world.tabs:  # A new tmux server may have given its id to another.
                raise NotFound("target_not_found", "the tab has closed")
            await self._server.run(
                ["set-option", "-w", "-t", tab.tmux_id, "@gatewayd_name", name.strip()],
                ["set-option", "-wu", "-t", tab.tmux_id, "automatic-rename"],
            )
        return name.strip() or None

    async def move(self, authority: Authority, tab: Tab, onto: Tab) -> None:
        self._own_panes(authority, [tab])
        async with self._mirror.changing():
            order = self._world.tabs
            if tab is not onto and tab in order and onto in order:
                side = "-a" if order.index(tab) < order.index(onto) else "-b"
                await self._server.run(
                    ["move-window", "-d", side, "-s", tab.tmux_id, "-t", onto.tmux_id]
                )
                self._mirror.ignore_next_selection()

    async def focus(self, pane: Pane, *, keep_zoom: bool = False) -> None:
        """The one call that moves the view of a person who is attached."""
        await self._select(
            pane, pane.tab.zoomed and keep_zoom, ["select-window", "-t", pane.tmux_id]
        )

    async def zoom(self, pane: Pane, zoomed: bool) -> None:
        if zoomed and len(pane.tab.panes) == 1:
            raise Refused("invalid_state", "a pane that is alone in its tab cannot be zoomed")
        await self._select(pane, zoomed)

    async def _select(self, pane: Pane, zoomed: bool, *also: list[str]) -> None:
        async with self._mirror.changing():
            await self._mirror.sync()
            require_open(pane)
            toggle = ["resize-pane", "-Z", "-t", pane.tmux_id]
            select = ["select-pane", "-t", pane.tmux_id]
            await self._server.run(*[toggle] * pane.tab.zoomed, select, *[toggle] * zoomed, *also)
        if not pane.end:
            fit_terminals(pane)
            self._world.activate(pane.tab)

    async def resize(self, pane: Pane, share: float) -> None:
        async with self._mirror.changing():
            await self._mirror.sync()
            require_open(pane)
            if isinstance(pane.tab.layout, layout.Leaf):
                raise Refused("invalid_state", "a pane that is not split cannot be resized")
            tree = layout.with_share(pane.tab.layout, pane.tmux_id, share)
            await self._server.run(["select-layout", "-t", pane.tmux_id, layout.render(tree)])
        if not pane.end:
            fit_terminals(pane)
