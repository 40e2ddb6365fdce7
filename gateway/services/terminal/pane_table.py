"""The table of all tabs and panes: who may see which, and waiting for them to change."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple, TypeVar

import msgspec
import trio

from gateway import __version__
from gateway.core.authority import Authority
from gateway.core.errors import Denied, GatewayError, Hidden, NotFound, Rule
from gateway.core.text import readable
from gateway.services.terminal import views
from gateway.services.terminal.events import ShellEnded, TerminalEvent
from gateway.services.terminal.layout import Leaf, Node
from gateway.services.terminal.pane import Pane, Tab
from gateway.system.reasons import Reason
from gateway.system.tmux import TmuxGone

T = TypeVar("T")
MAX_LIFECYCLES = 256


class EndedPane(NamedTuple):
    """What is kept of a pane that has ended. A `Pane` would keep its grant and tab alive too."""

    end: views.Lifecycle
    state: views.TaskState
    lineage: tuple[str, ...]  # The keys of its grant and of that grant's ancestors.
    sibling_group: str


class PaneTable:
    """The tabs and panes that tmux holds, as last seen. Only the terminal service touches it."""

    def __init__(self) -> None:
        self.tabs: list[Tab] = []
        self.panes: dict[int, Pane] = {}
        self.ended: deque[EndedPane] = deque(maxlen=MAX_LIFECYCLES)
        self.revision = 1
        # Why the panes that outlived the last daemon are not known yet. None once they are.
        self.unknown_because: Callable[[], str] | None = None
        self._watchers: dict[Callable[[], None], None] = {}
        self._subscribers: list[Callable[[TerminalEvent], None]] = []
        self._uses, self._endings = count(1), count(1)

    def require_known(self) -> None:
        """Refuse until the panes are adopted, or a running pane would be reported as gone."""
        if self.unknown_because:
            raise TmuxGone(self.unknown_because())

    def sees(self, viewer: Authority, pane: Pane) -> bool:
        holder = pane.shell.grant
        return viewer.grant.governs(holder) or viewer.grant.is_sibling_of(holder)

    def find(self, viewer: Authority, pane_id: int, window_id: int | None = None) -> Pane:
        """A pane that `viewer` may look at."""
        self.require_known()
        pane = self.panes.get(pane_id)
        message = f"there is no pane {pane_id}"
        if pane and not self.sees(viewer, pane):
            raise Hidden(
                Reason.TARGET_NOT_FOUND, message, Rule("own_panes", subject=f"pane {pane_id}")
            )
        if not pane or window_id not in (None, pane.tab.window):
            raise NotFound(Reason.TARGET_NOT_FOUND, message)
        return pane

    def ended_panes(self, viewer: Authority) -> list[EndedPane]:
        return [p for p in self.ended if viewer.grant.could_address(p.lineage, p.sibling_group)]

    def visible_panes(self, viewer: Authority, tab: Tab) -> list[Pane]:
        return [pane for pane in tab.panes if self.sees(viewer, pane)]

    def tabs_of(self, viewer: Authority, window_id: int | None) -> list[Tab]:
        """The visible tabs of a window; by default, of the one last used."""
        self.require_known()
        tabs = [tab for tab in self.tabs if self.visible_panes(viewer, tab)]
        if tabs and window_id is None:
            window_id = last_used(tabs).window
        if tabs := [tab for tab in tabs if tab.window == window_id]:
            return tabs
        which = "" if window_id is None else f" {window_id}"
        if any(tab.window == window_id and tab.panes for tab in self.tabs):
            rule = Rule("own_panes", subject=f"window{which}")
            raise Hidden(Reason.TARGET_NOT_FOUND, f"there is no window{which}", rule)
        raise NotFound(Reason.TARGET_NOT_FOUND, f"there is no window{which}")

    def focused_pane(self, viewer: Authority, tab: Tab) -> Pane:
        return _focused(tab, self.visible_panes(viewer, tab))

    def activate(self, tab: Tab) -> None:
        if tab is not last_used(self.tabs) or not tab.used:
            tab.used = next(self._uses)
            self.publish()

    def remove(self, pane: Pane) -> None:
        """Record that the pane has ended. The caller publishes."""
        del self.panes[pane.id]
        if pane in pane.tab.panes:
            pane.tab.panes.remove(pane)
        grant = pane.shell.grant
        event = "closed" if pane.closing or grant.ended else "exited"
        pane.end = msgspec.convert(
            {"sequence": next(self._endings), "event": event, **pane.place}, views.Lifecycle
        )
        pane.shell.end()
        lineage = tuple(holder.record.key for holder in grant.lineage)
        self.ended.append(EndedPane(pane.end, pane.task_state, lineage, grant.sibling_group))
        self.announce(ShellEnded(pane.shell))

    @contextmanager
    def subscribed(self, subscriber: Callable[[TerminalEvent], None]) -> Iterator[None]:
        self._subscribers.append(subscriber)
        try:
            yield
        finally:
            self._subscribers.remove(subscriber)

    def announce(self, event: TerminalEvent) -> None:
        for subscriber in self._subscribers:
            subscriber(event)

    def update(self, pane: Pane) -> None:
        if pane.refresh_view():
            self.publish()

    def publish(self) -> None:
        self.revision += 1
        self.notify()

    def notify(self) -> None:
        """Run the watchers at once, so that none misses a state that passes quickly."""
        for watcher in list(self._watchers):
            watcher()

    @contextmanager
    def watching(self, watcher: Callable[[], None]) -> Iterator[None]:
        self._watchers[watcher] = None
        try:
            yield
        finally:
            del self._watchers[watcher]

    async def until(self, check: Callable[[], T | None]) -> T:
        """The first value that `check` gives, now or at a change. Its error ends the wait too."""
        outcome: list[T | GatewayError] = []
        done = trio.Event()

        def watcher() -> None:
            try:
                if not outcome and (value := check()) is not None:
                    outcome.append(value)
            except GatewayError as error:
                outcome.append(error)
            if outcome:
                done.set()

        with self.watching(watcher):
            watcher()
            if not outcome:
                await done.wait()
        if isinstance(outcome[0], GatewayError):
            raise outcome[0]
        return outcome[0]

    def snapshot(self, viewer: Authority) -> views.Snapshot:
        self.require_known()
        windows: dict[int, dict[Tab, list[Pane]]] = {}
        for tab in self.tabs:
            if panes := self.visible_panes(viewer, tab):
                windows.setdefault(tab.window, {})[tab] = panes
        tabs = [tab for window in windows.values() for tab in window]
        focused = last_used(tabs).window if tabs else None
        ends = [pane.end for pane in self.ended_panes(viewer)]
        return views.Snapshot(
            revision=self.revision,
            process_id=os.getpid(),
            app_version=__version__,
            protocol_version=1,
            detached_windows=0,
            windows=[_window_view(id, windows[id], id == focused) for id in sorted(windows)],
            pane_lifecycles=ends or msgspec.UNSET,
        )


def require_own(viewer: Authority, pane: Pane) -> Pane:
    if not viewer.grant.governs(pane.shell.grant):
        raise Denied(
            Reason.TARGET_NOT_FOUND,
            f"pane {pane.id} is a sibling's (rule: siblings only read, wait and delegate); "
            "drive it from the grant that started both",
            Rule("siblings", subject=f"pane {pane.id}"),
        )
    return pane


def last_used(tabs: list[Tab]) -> Tab:
    return max(tabs, key=lambda tab: tab.used)


def _focused(tab: Tab, panes: list[Pane]) -> Pane:
    return next((pane for pane in panes if pane.tmux_id == tab.focused), panes[0])


def _window_view(window_id: int, tabs: dict[Tab, list[Pane]], focused: bool) -> views.WindowView:
    active = last_used(list(tabs))
    shown = [_tab_view(index, tab, tabs[tab], tab is active) for index, tab in enumerate(tabs)]
    current = next(tab for tab in shown if tab.active)
    return views.WindowView(
        id=window_id,
        focused=focused,
        session_exempt=False,
        active_tab=current.index,
        focused_pane_id=current.focused_pane_id,
        tabs=shown,
    )


def _tab_view(index: int, tab: Tab, panes: list[Pane], active: bool) -> views.TabView:
    focused = _focused(tab, panes)
    return views.TabView(
        index=index,
        active=active,
        label=tab.name or readable(os.path.basename(focused.shell.cwd)) or "/",
        kind="shell",
        bell=tab.bell,
        focused_pane_id=focused.id,
        zoomed_pane_id=focused.id if tab.zoomed and focused.tmux_id == tab.focused else None,
        layout=_layout_view(tab.layout.tree, {pane.tmux_id: pane.id for pane in panes}),
        panes=[
            pane.view if pane is focused else msgspec.structs.replace(pane.view, active=False)
            for pane in panes
            if pane.view
        ],
    )


def _layout_view(node: Node, ids: dict[str, int]) -> views.PaneLayout | views.SplitLayout | None:
    """The layout of the panes in `ids`. A split with a hidden side is shown as its other side."""
    if isinstance(node, Leaf):
        return views.PaneLayout(ids[node.pane]) if node.pane in ids else None
    first, second = _layout_view(node.first, ids), _layout_view(node.second, ids)
    if first and second:
        return views.SplitLayout(
            "left_right" if node.across else "top_bottom", node.ratio, first, second
        )
    return first or second
