"""Keeping the pane table the same as tmux, which a person may change at any time."""

from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
import trio

from gateway.core.errors import explain
from gateway.core.grants import Grant, Tally
from gateway.core.registry import GrantObserver, Registry
from gateway.core.settings import Settings
from gateway.core.state import State
from gateway.core.tasks import Tasks
from gateway.services.grant_processes import GrantProcesses
from gateway.services.repo.service import Repositories
from gateway.services.terminal import layout
from gateway.services.terminal.activity import Activity, set_root_command, store_record_command
from gateway.services.terminal.events import ShellEnded
from gateway.services.terminal.pane import NewShell, Pane, PaneRecord, Shell, Tab
from gateway.services.terminal.pane_table import PaneTable, last_used
from gateway.services.terminal.server import PERSON_MARK, TmuxServer
from gateway.services.terminal.tmux_panes import Row, list_panes
from gateway.system.kill import Targets, end_processes
from gateway.system.process_identity import identify
from gateway.system.tmux import TmuxGone, TmuxRefused
from gateway.system.tmux_protocol import Notice, Output

T = TypeVar("T")
ADOPT_SECONDS = 3
_EARLY_OUTPUTS = 64
_STRAY_SECONDS = 1
_IRRELEVANT = ("%begin", "%end", "%paste-buffer", "%pane-mode", "%client")


class TmuxSync(GrantObserver):
    """The synchronizer of the `PaneTable` with tmux.

    It makes one change to tmux at a time, under the tmux lock, and then reads back whatever tmux
    shows.
    """

    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        state: State,
        repositories: Repositories,
        processes: GrantProcesses,
        tasks: Tasks,
    ) -> None:
        self._registry = registry
        self._state = state
        self._processes = processes
        self._tasks = tasks
        self.table = PaneTable()
        self.server = TmuxServer(settings, tasks, self._on_event)
        self.activity = Activity(self.table, self.server, repositories, tasks, self._sync_soon)
        self._by_tmux_id: dict[str, Pane] = {}
        self._expected: dict[str, NewShell] = {}
        # What a shell printed before we knew of it.
        self._early_output: defaultdict[str, deque[Output]] = defaultdict(
            lambda: deque(maxlen=_EARLY_OUTPUTS)
        )
        self._lock = trio.Semaphore(1)  # Unlike a `trio.Lock`, another task can release it.
        self._sync_due = False
        self._after_adoption: list[Callable[[], None]] = []
        self._current_tab = ""
        self._shape: object = []

    def _on_event(self, event: Output | Notice) -> None:
        if isinstance(event, Notice):
            if not event.name.startswith(_IRRELEVANT):
                self._sync_soon()
        elif (pane := self._by_tmux_id.get(event.pane)) and not pane.shell.has_ended:
            self.activity.on_output(pane.shell, event)
        else:
            self._early_output[event.pane].append(event)

    def _sync_soon(self) -> None:
        if not self._sync_due:
            self._sync_due = True
            self._tasks.spawn("following tmux", self._sync_in_background)

    async def _sync_in_background(self) -> None:
        async with self._lock:
            self._sync_due = False
            await self.sync()

    async def adopt(self) -> None:
        """Take in the panes that outlived the last daemon.

        If tmux fails or is slow, the daemon starts without them. Calls about panes are then
        refused with the cause, until tmux answers.
        """
        self.table.unknown_because = self.server.describe_silence
        tried = trio.Event()

        async def first_sync() -> None:
            try:
                await self._sync_in_background()
            finally:
                tried.set()

        self._tasks.spawn("adopting the panes", first_sync)
        with trio.move_on_after(ADOPT_SECONDS):
            await tried.wait()

    async def restore_socket(self) -> None:
        await self.server.restore_socket()
        if self.table.unknown_because and not self.server.connected:
            self._sync_soon()

    def when_adopted(self, then: Callable[[], None]) -> None:
        if self.table.unknown_because:
            self._after_adoption.append(then)
        else:
            then()

    async def refresh(self) -> None:
        await self._with_lock(self.sync)

    async def change(self, work: Callable[[], Awaitable[T]]) -> T:
        """Change tmux, then take in the result.

        Once begun it goes on without a caller that is cancelled. So no pane is left half made, and
        a tmux that does not answer holds up no revoke.
        """

        async def change_and_sync() -> T:
            if not self.server.connected or self.table.unknown_because:
                await self.sync()
            try:
                return await work()
            finally:
                await self.sync()

        return await self._with_lock(change_and_sync)

    async def _with_lock(self, work: Callable[[], Awaitable[T]]) -> T:
        async def run() -> T:
            try:
                return await work()
            finally:
                self._lock.release()

        if not self._lock.value:  # The adoption may be what holds it.
            self.table.require_known()
        await self._lock.acquire()
        return await self._tasks.run_to_completion("changing tmux", run)

    def expect(self, tmux_id: str, shell: NewShell) -> None:
        """Announce a shell that was just started, for the next sync to take in."""
        self._expected[tmux_id] = shell

    def end_shell(self, shell: Shell) -> None:
        """End a shell whose pane is about to get another. From now on no handle on it works."""
        shell.end()
        self.table.announce(ShellEnded(shell))
        self.table.notify()

    def cut_off(self, grant: Grant) -> Tally:
        """Drop an ended grant's panes from the table. tmux loses them once they are killed."""
        panes = [pane for pane in self.table.panes.values() if pane.shell.grant is grant]
        for pane in panes:
            self.table.remove(pane)
        if panes:
            self.table.publish()
            self._sync_soon()
        return Tally(panes=len(panes))

    def ignore_next_selection(self) -> None:
        """Do not count tmux's next change of current tab, a side effect, as a person's choice."""
        self._current_tab = "moved"

    async def sync(self) -> None:
        """Update the table from tmux. Call it only within `change`, or with the lock held."""
        try:
            await self._read_all_panes()
        except Exception as error:
            if self.table.unknown_because:
                self.table.unknown_because = partial(str, explain(error))
            raise
        self.table.unknown_because = None
        while self._after_adoption:
            self._after_adoption.pop(0)()

    async def _read_all_panes(self) -> None:
        rows = await self._rows()
        known = {pane.tmux_id: pane for pane in self.table.panes.values()}
        tabs = {tab.tmux_id: tab for tab in self.table.tabs}
        fresh: dict[str, Pane] = {}
        for row in rows:
            # A pane that is parked has a record, and a session's first window has none.
            if row.pane not in known and (row.record or not row.is_placeholder):
                with suppress(TmuxGone, TmuxRefused):  # It has gone again.
                    if pane := await self._pane_for(row, tabs):
                        fresh[row.pane] = pane
            elif row.pane in known and row.tab not in tabs:  # A person broke it out.
                await self._make_tab(row, known[row.pane].tab.window, tabs)
        self._apply(rows, known | fresh, tabs)

    async def _rows(self) -> list[Row]:
        for _ in range(2):  # If only our client was ended, the second try attaches again.
            with suppress(TmuxGone, TmuxRefused):
                is_there = await self.server.connect(create=False)
                return await list_panes(self.server) if is_there else []
        return []

    async def _pane_for(self, row: Row, tabs: dict[str, Tab]) -> Pane | None:
        """The `Pane` for a row that is not in the table. A pane of no live grant is killed."""
        neighbours = tabs[row.tab].panes if row.tab in tabs else []
        last = last_used(self.table.tabs) if self.table.tabs else None
        new = self._expected.get(row.pane)
        if new is None and row.record:
            try:
                record = msgspec.json.decode(bytes.fromhex(row.record), type=PaneRecord)
            except ValueError:  # Nothing says whose it is. Its grant's end still kills it.
                return None
            grant = self._registry.by_key(record.grant)
            new = NewShell(record, grant) if grant else None
        elif new is None and not row.is_ours:  # Or else the daemon died while making it.
            # A person's shell is not sandboxed, so it is never given to anyone but an owner.
            near = [pane.shell.grant.owner for pane in neighbours or (last.panes if last else [])]
            owner = next(iter(near or self._registry.owners.values()), None)
            if owner is None:
                return None
            new = NewShell(await self._record_for_person(owner), owner)
        # A pane can also have ended for us in the middle of a hand-over.
        if (
            not new
            or new.grant.ended
            or any(p.end.pane_id == new.record.id for p in self.table.ended)
        ):
            with trio.move_on_after(_STRAY_SECONDS):  # Everyone else is waiting for the lock.
                await end_processes(Targets(identify([row.pid])))
            await self.server.run(["kill-pane", "-t", row.pane])
            return None
        if row.tab not in tabs:
            window = last.window if last else 0
            if row.window.isdigit():
                window = int(row.window)
            await self._make_tab(row, window or await self._state.next_number("window"), tabs)
        pane = Pane(new, row.pane, tabs[row.tab])
        pane.pid = row.pid
        if not row.record:
            await self.server.run(
                store_record_command(row.pane, new.record), set_root_command(row.pane, new.grant)
            )
        elif row.pane not in self._expected:
            self.activity.adopt(pane)
        return pane

    async def _record_for_person(self, owner: Grant) -> PaneRecord:
        return PaneRecord(
            id=await self._state.next_number("pane"),
            grant=owner.record.key,
            mark=PERSON_MARK,
            integrated=self.server.default_shell_is_integrated,
            cwd=owner.root.path,
        )

    async def _make_tab(self, row: Row, window: int, tabs: dict[str, Tab]) -> None:
        tabs[row.tab] = Tab(row.tab, window, _layout_of([row]))
        if row.window != str(window):
            with suppress(TmuxGone, TmuxRefused):
                await self.server.run(
                    ["set-option", "-w", "-t", row.tab, "@gatewayd_window", str(window)]
                )

    def _apply(self, rows: list[Row], panes: dict[str, Pane], tabs: dict[str, Tab]) -> None:
        """Write the rows into the table. Not async, so that nobody sees it half changed."""
        table = self.table
        for tmux_id in self._expected.keys() & panes.keys():
            pane, new = panes[tmux_id], self._expected[tmux_id]
            if pane.shell.has_ended and not pane.end:
                pane.shell = Shell(pane, new)
        # A grant may have ended while tmux was being asked.
        alive = {key for key, pane in panes.items() if not (pane.end or pane.shell.grant.ended)}
        if len(alive) < len(panes):
            self._sync_soon()
        rows = [row for row in rows if row.pane in alive]
        shape = [(r.pane, r.tab, r.layout, r.focused, r.zoomed, r.bell, r.name) for r in rows]
        changed = shape != self._shape
        self._shape = shape
        if changed:
            self._arrange(rows, panes, tabs)
        self._by_tmux_id = {row.pane: panes[row.pane] for row in rows}
        for row in rows:
            pane = panes[row.pane]
            if (expected := self._expected.pop(row.pane, None)) or pane.id not in table.panes:
                table.panes[pane.id] = pane
                self._processes.add(pane.shell.grant, row.pid)
                self.activity.move_to(pane.shell, pane.shell.cwd)
            if expected or not pane.view or pane.title != row.title:
                pane.title = row.title
                changed |= pane.refresh_view()
            pane.pid, pane.tty, pane.width, pane.height = row.pid, row.tty, row.width, row.height
        for pane in [p for p in table.panes.values() if p.tmux_id not in self._by_tmux_id]:
            table.remove(pane)
            self._processes.forget_exited(pane.shell.grant)
        if changed:
            table.publish()
        current = next((row.tab for row in rows if row.current), "")
        if current != self._current_tab:
            # tmux also moves on when its tab closes, and that is nobody's choice.
            if current and (not self._current_tab or any(r.tab == self._current_tab for r in rows)):
                table.activate(tabs[current])
            self._current_tab = current
        while self._expected:  # These shells ended before a sync saw them.
            if resources := self._expected.popitem()[1].launch_resources:
                resources.close()
        for tmux_id in [key for key in self._early_output if key in self._by_tmux_id]:
            for output in self._early_output.pop(tmux_id):
                self.activity.on_output(self._by_tmux_id[tmux_id].shell, output)
        newest = max((int(row.pane[1:]) for row in rows), default=None)
        for tmux_id in [
            key for key in self._early_output if newest is None or int(key[1:]) < newest
        ]:
            del self._early_output[tmux_id]  # The pane ended before a sync saw it.

    def _arrange(self, rows: list[Row], panes: dict[str, Pane], tabs: dict[str, Tab]) -> None:
        self.table.tabs = []
        by_tab = defaultdict(list)
        for row in rows:
            by_tab[row.tab].append(row)
        for row in rows:
            tab, pane = tabs[row.tab], panes[row.pane]
            if not self.table.tabs or self.table.tabs[-1] is not tab:
                self.table.tabs.append(tab)
                tab.panes, tab.layout = [], _layout_of(by_tab[row.tab])
                tab.name, tab.bell, tab.zoomed = row.name, row.bell, row.zoomed
            tab.panes.append(pane)
            pane.tab = tab
            if row.focused:
                tab.focused = row.pane


def _layout_of(rows: list[Row]) -> layout.Layout:
    """The layout of the tab that has these panes."""
    return layout.of_tab(rows[0].layout, [layout.Leaf(r.width, r.height, r.pane) for r in rows])
