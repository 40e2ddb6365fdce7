"""Keeps the world the same as tmux, which a person may change at any time."""

from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec
import trio

from gateway.core.gate import Gate
from gateway.core.grants import Grant
from gateway.core.registry import Registry
from gateway.core.state import State
from gateway.services.terminal import layout
from gateway.services.terminal.activity import Activity, store_record
from gateway.services.terminal.listing import Row, list_panes
from gateway.services.terminal.pane import Pane, PaneRecord, Tab
from gateway.services.terminal.server import PERSON_MARK, Server
from gateway.services.terminal.world import World, last_used
from gateway.system import process_trees
from gateway.system.paths import Paths
from gateway.system.tmux import TmuxGone, TmuxRefused
from gateway.system.tmux_protocol import Notice, Output

_EARLY_OUTPUTS = 64
_IRRELEVANT = ("%begin", "%end", "%paste-buffer", "%pane-mode", "%client")


class Mirror:
    def __init__(
        self, gate: Gate, registry: Registry, state: State, paths: Paths, nursery: trio.Nursery
    ) -> None:
        self._gate, self._registry, self._state, self._nursery = gate, registry, state, nursery
        self.world = World()
        self.server = Server(gate, paths, nursery, self._on_event)
        self.activity = Activity(gate, self.world, self.server, nursery, self._sync_soon)
        self._by_tmux_id: dict[str, Pane] = {}
        self._expected: dict[str, tuple[PaneRecord, Grant]] = {}
        # What a pane printed before we knew of it.
        self._early: defaultdict[str, deque[Output]] = defaultdict(
            lambda: deque(maxlen=_EARLY_OUTPUTS)
        )
        self._lock = trio.StrictFIFOLock()
        self._sync_due = False
        self._current_tab = ""
        self._shape: object = []

    def _on_event(self, event: Output | Notice) -> None:
        if isinstance(event, Notice):
            if not event.name.startswith(_IRRELEVANT):
                self._sync_soon()
        elif pane := self._by_tmux_id.get(event.pane):
            self.activity.on_output(pane, event)
        else:
            self._early[event.pane].append(event)

    def _sync_soon(self) -> None:
        if not self._sync_due:
            self._sync_due = True
            self._nursery.start_soon(self._sync_in_background)

    async def _sync_in_background(self) -> None:
        try:
            async with self._lock:
                self._sync_due = False
                await self.sync()
        except Exception as error:
            self._gate.report_fault("following tmux", error)

    async def refresh(self) -> None:
        async with self._lock:
            await self.sync()

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        """Change tmux, then take in the result. Not cancellable: no pane is left half made."""
        async with self._lock:
            with trio.CancelScope(shield=True):
                if not self.server.connected:
                    await self.sync()
                try:
                    yield
                finally:
                    await self.sync()

    def expect(self, tmux_id: str, record: PaneRecord, grant: Grant) -> None:
        """Announce a shell that was just started, for the next sync to take in."""
        self._expected[tmux_id] = record, grant

    def detach(self, pane: Pane) -> None:
        """Hold back the output of a pane whose shell is being replaced."""
        self._by_tmux_id.pop(pane.tmux_id, None)

    def ignore_next_selection(self) -> None:
        """For a command that makes tmux change its current tab as a side effect."""
        self._current_tab = "moved"

    async def sync(self) -> None:
        """The lock must be held."""
        rows = await self._rows()
        known = {pane.tmux_id: pane for pane in self.world.panes.values()}
        tabs = {tab.tmux_id: tab for tab in self.world.tabs}
        fresh: dict[str, Pane] = {}
        for row in rows:
            if row.pane not in known and not row.is_placeholder:
                with suppress(TmuxGone, TmuxRefused):  # It has gone again.
                    if pane := await self._take_in(row, tabs):
                        fresh[row.pane] = pane
            elif row.pane in known and row.tab not in tabs:  # A person broke it out.
                await self._make_tab(row, known[row.pane].tab.window, tabs)
        self._apply(rows, known | fresh, tabs)

    async def _rows(self) -> list[Row]:
        with suppress(TmuxGone, TmuxRefused):
            if self.server.connected:
                return await list_panes(self.server)
        with suppress(TmuxGone, TmuxRefused):
            if await self.server.connect(create=False):  # Only our client may have been ended.
                return await list_panes(self.server)
        return []

    async def _take_in(self, row: Row, tabs: dict[str, Tab]) -> Pane | None:
        neighbours = tabs[row.tab].panes if row.tab in tabs else []
        last = last_used(self.world.tabs) if self.world.tabs else None
        grant: Grant | None
        if row.pane in self._expected:
            record, grant = self._expected[row.pane]
        elif row.record:
            record = msgspec.json.decode(bytes.fromhex(row.record), type=PaneRecord)
            grant = self._registry.by_key(record.grant)
        elif row.is_ours:
            grant = None  # The daemon died while making it.
        else:
            # A person's shell is not sandboxed, so it is never given to anyone but an owner.
            near = [pane.grant.owner for pane in neighbours or (last.panes if last else [])]
            grant = next(iter(near or self._registry.owners.values()), None)
            if grant is None:
                return None
            record = await self._record_for_person(grant)
        if grant is None:
            await process_trees.end_processes([row.pid])
            await self.server.run(["kill-pane", "-t", row.pane])
            return None
        if row.tab not in tabs:
            window = int(row.window) if row.window.isdigit() else last.window if last else 0
            await self._make_tab(row, window or await self._state.next_number("window"), tabs)
        pane = Pane(record, grant, row.pane, tabs[row.tab])
        pane.pid = row.pid
        if not row.record:
            await store_record(self.server, pane)
        elif row.pane not in self._expected:
            self.activity.adopt(pane)
        return pane

    async def _record_for_person(self, owner: Grant) -> PaneRecord:
        pane_id = await self._state.next_number("pane")
        integrated = self.server.default_shell_is_integrated
        return PaneRecord(pane_id, owner.record.key, PERSON_MARK, integrated, owner.root.path)

    async def _make_tab(self, row: Row, window: int, tabs: dict[str, Tab]) -> None:
        tabs[row.tab] = Tab(row.tab, window, layout.parse(row.layout))
        if row.window != str(window):
            with suppress(TmuxGone, TmuxRefused):
                await self.server.run(
                    ["set-option", "-w", "-t", row.tab, "@gatewayd_window", str(window)]
                )

    def _apply(self, rows: list[Row], panes: dict[str, Pane], tabs: dict[str, Tab]) -> None:
        """Not async, so that nobody sees the world half changed."""
        world = self.world
        rows = [row for row in rows if row.pane in panes]
        shape = [(r.pane, r.tab, r.layout, r.focused, r.zoomed, r.bell, r.name) for r in rows]
        changed, self._shape = shape != self._shape, shape
        if changed:
            self._arrange(rows, panes, tabs)
        self._by_tmux_id = {row.pane: panes[row.pane] for row in rows}
        for row in rows:
            pane = world.panes[panes[row.pane].id] = panes[row.pane]
            if expected := self._expected.get(row.pane):
                pane.begin(*expected)
                self.activity.move_to(pane, pane.cwd)
            if expected or not pane.view or pane.title != row.title:
                pane.title = row.title
                changed |= pane.refresh_view()
            pane.pid, pane.tty, pane.height = row.pid, row.tty, row.height
        for pane in [p for p in world.panes.values() if p.tmux_id not in self._by_tmux_id]:
            world.remove(pane)
        if changed:
            world.publish()
        current = next((row.tab for row in rows if row.current), "")
        if current != self._current_tab:
            # tmux also moves on when its tab closes, and that is nobody's choice.
            if current and (not self._current_tab or any(r.tab == self._current_tab for r in rows)):
                world.activate(tabs[current])
            self._current_tab = current
        self._expected.clear()
        for tmux_id in [key for key in self._early if key in self._by_tmux_id]:
            for output in self._early.pop(tmux_id):
                self.activity.on_output(self._by_tmux_id[tmux_id], output)
        newest = max((int(row.pane[1:]) for row in rows), default=None)
        for tmux_id in [key for key in self._early if newest is None or int(key[1:]) < newest]:
            del self._early[tmux_id]  # It ended before we knew it.

    def _arrange(self, rows: list[Row], panes: dict[str, Pane], tabs: dict[str, Tab]) -> None:
        self.world.tabs = []
        for row in rows:
            tab, pane = tabs[row.tab], panes[row.pane]
            if not self.world.tabs or self.world.tabs[-1] is not tab:
                self.world.tabs.append(tab)
                tab.panes, tab.layout = [], layout.parse(row.layout)
                tab.name, tab.bell, tab.zoomed = row.name, row.bell, row.zoomed
            tab.panes.append(pane)
            pane.tab = tab
            if row.focused:
                tab.focused = row.pane
