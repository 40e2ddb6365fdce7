"""The terminal service: finding and opening panes for a grant, and following all of them."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from typing import NamedTuple, TypeVar

import trio

from gateway.core.audit import AuditLog
from gateway.core.authority import Authority
from gateway.core.errors import Hidden, NotFound, Rule
from gateway.core.grants import Grant
from gateway.core.registry import Registry
from gateway.core.settings import Settings
from gateway.core.state import State
from gateway.core.tasks import open_tasks
from gateway.services.grant_processes import GrantProcesses
from gateway.services.repo.service import Repositories
from gateway.services.sandbox.service import Sandboxes
from gateway.services.sandbox.watch import SandboxWatch
from gateway.services.terminal.arrangement import Arrangement
from gateway.services.terminal.events import TerminalEvent
from gateway.services.terminal.execution import Executor
from gateway.services.terminal.handles import PaneControl, PanePrompter, PaneReader, TerminalParts
from gateway.services.terminal.keyboard import Keyboard
from gateway.services.terminal.lifecycle import PaneLifecycle
from gateway.services.terminal.pane import Shell
from gateway.services.terminal.pane_table import EndedPane, require_own
from gateway.services.terminal.screen import visible_screen
from gateway.services.terminal.server import SESSION
from gateway.services.terminal.tmux_sync import TmuxSync
from gateway.services.terminal.views import AgentView, Snapshot, TaskState
from gateway.services.terminal.waits import Waits
from gateway.system.launcher import Launcher
from gateway.system.reasons import Reason
from gateway.system.tmux import TmuxGone

T = TypeVar("T")
_ANSWER_SECONDS = 5


class Window(NamedTuple):
    """The window in which a grant may put a new tab. Without an id, that is a new window."""

    id: int | None


class Observation:
    """A view of every grant's shells, through which a subscriber may read and label them."""

    def __init__(self, tmux_sync: TmuxSync) -> None:
        self._tmux_sync, self._table = tmux_sync, tmux_sync.table

    def subscribed(
        self, subscriber: Callable[[TerminalEvent], None]
    ) -> AbstractContextManager[None]:
        return self._table.subscribed(subscriber)

    def when_adopted(self, then: Callable[[], None]) -> None:
        """Call `then` once the panes that outlived the last daemon are known, which may be now."""
        self._tmux_sync.when_adopted(then)

    def shells(self) -> dict[int, Shell]:
        """All shells, by the id of their pane."""
        self._table.require_known()
        return {pane_id: pane.shell for pane_id, pane in self._table.panes.items()}

    async def screen(self, shell: Shell) -> tuple[list[str], str]:
        """The rows that are on view, without scrollback, and the title that goes with them."""
        return await visible_screen(self._tmux_sync.server, shell)

    def inspect_soon(self, shell: Shell) -> None:
        self._tmux_sync.activity.inspect_soon(shell)

    def show_agent(self, shell: Shell, agent: AgentView | None, state: TaskState = "idle") -> None:
        """While a shell has an agent, the agent's state is the pane's."""
        shell.agent, shell.agent_state = agent, state
        if not shell.has_ended:
            self._table.update(shell.pane)


class Terminals:
    """The terminal service, which gives out handles on panes.

    Each method that takes an authority sees only what that grant may.
    """

    def __init__(self, tmux_sync: TmuxSync, parts: TerminalParts) -> None:
        self._tmux_sync, self._table, self._parts = tmux_sync, tmux_sync.table, parts
        self._arrangement = parts.arrangement

    def reader(self, viewer: Authority, pane_id: int, window_id: int | None = None) -> PaneReader:
        return PaneReader(viewer, self._table.find(viewer, pane_id, window_id).shell, self._parts)

    def prompter(self, delegator: Authority, pane_id: int) -> PanePrompter:
        """A handle for typing a delegation, which is the one thing that a sibling may type."""
        return PanePrompter(delegator, self._table.find(delegator, pane_id).shell, self._parts)

    def control(
        self, driver: Authority, pane_id: int | None, window_id: int | None = None
    ) -> PaneControl:
        """The pane that is named, else the focused one of the window's active tab."""
        if pane_id is None:
            pane = self._arrangement.focused_pane(driver, window_id)
        else:
            pane = self._table.find(driver, pane_id, window_id)
        return PaneControl(driver, require_own(driver, pane).shell, self._parts)

    def ended(self, viewer: Authority, pane_id: int) -> EndedPane | None:
        return next((p for p in self._table.ended_panes(viewer) if p.end.pane_id == pane_id), None)

    def workspace_owner_of(self, pane_id: int) -> Grant:
        """The owner of a pane's workspace, for admin calls that name only the pane."""
        if pane := self._table.panes.get(pane_id):
            return pane.shell.grant.owner
        raise NotFound(Reason.TARGET_NOT_FOUND, f"there is no pane {pane_id}")

    def own_pane_reader(self, authority: Authority, pane_id: int) -> PaneReader:
        """A pane of the grant itself, and not of a descendant."""
        pane = self.reader(authority, pane_id)
        if pane.grant is not authority.grant:
            rule = Rule("own_panes", subject=f"pane {pane_id}")
            raise Hidden(Reason.TARGET_NOT_FOUND, f"there is no pane {pane_id}", rule)
        return pane

    def has_panes(self, grant: Grant) -> bool:
        """Whether the grant or a descendant has a pane. True too until the panes are adopted."""
        holders = (pane.shell.grant for pane in self._table.panes.values())
        return bool(self._table.unknown_because) or any(map(grant.governs, holders))

    async def new_window(
        self, opener: Authority, cwd: str | None, shell: str | None
    ) -> PaneControl:
        started = await self._parts.lifecycle.open_tab(opener, None, cwd, shell)
        return PaneControl(opener, started, self._parts)

    def window_for(self, viewer: Authority, window_id: int | None) -> Window:
        """The given window, else the one last used, else a new one."""
        return Window(self._arrangement.window_for(viewer, window_id))

    async def new_tab(
        self, opener: Authority, window_id: int | None, cwd: str | None, shell: str | None
    ) -> PaneControl:
        return await self.new_tab_in(self.window_for(opener, window_id), opener, cwd, shell)

    async def new_tab_in(
        self, window: Window, holder: Authority, cwd: str | None, shell: str | None = None
    ) -> PaneControl:
        """Open a tab in `window`, which may have been found for an ancestor, or have closed."""
        started = await self._parts.lifecycle.open_tab(holder, window.id, cwd, shell)
        self._table.activate(started.pane.tab)
        return PaneControl(holder, started, self._parts)

    def find_window(self, viewer: Authority, window_id: int | None) -> int:
        """The id of the given window, or of the one last used."""
        return self._table.tabs_of(viewer, window_id)[0].window

    async def close_window(self, driver: Authority, window_id: int) -> int:
        """Returns how many tabs it had. Panes that the grant cannot see stay."""
        tabs = self._table.tabs_of(driver, window_id)
        details = {"target": "window", "window_id": window_id}
        await self._parts.lifecycle.close(self._arrangement.own_shells(driver, tabs), details)
        return len(tabs)

    async def close_tab(self, driver: Authority, window_id: int, index: int) -> None:
        tab = self._arrangement.tab_at(driver, window_id, index)
        details = {"target": "tab", "window_id": window_id, "tab_index": index}
        await self._parts.lifecycle.close(self._arrangement.own_shells(driver, [tab]), details)

    async def rename_tab(
        self, driver: Authority, window_id: int, index: int, name: str
    ) -> str | None:
        tab = self._arrangement.tab_at(driver, window_id, index)
        return await self._arrangement.rename(driver, tab, name)

    async def move_tab(self, driver: Authority, window_id: int, index: int, to_index: int) -> None:
        tab, onto = (self._arrangement.tab_at(driver, window_id, i) for i in (index, to_index))
        await self._arrangement.move(driver, tab, onto)

    async def attach_command(self, owner: Authority, pane_id: int | None) -> list[str]:
        """The command that shows all panes in a person's terminal, beginning with this one."""
        owner.require_owner("attach")
        await self.control(owner, pane_id).focus(keep_zoom=pane_id is None)
        return self._parts.server.command_line("attach-session", "-E", "-t", f"={SESSION}")

    @property
    def revision(self) -> int:
        return self._table.revision

    def snapshot(self, viewer: Authority) -> Snapshot:
        return self._table.snapshot(viewer)

    async def fresh_snapshot(self, viewer: Authority) -> Snapshot:
        await self._tmux_sync.refresh()
        return self._table.snapshot(viewer)

    def snapshots(
        self, viewer: Authority, since_revision: int | None
    ) -> AbstractContextManager[trio.MemoryReceiveChannel[Snapshot]]:
        return self._parts.waits.subscribe(viewer, since_revision)

    async def until(self, check: Callable[[], T | None]) -> T:
        """The first value that `check` gives, now or when any pane changes."""
        return await self._table.until(check)

    def observation(self) -> Observation:
        return Observation(self._tmux_sync)

    async def restore_socket(self) -> None:
        await self._tmux_sync.restore_socket()

    async def require_working(self) -> None:
        """Fail, with the remedy, unless tmux answers soon."""
        with trio.move_on_after(_ANSWER_SECONDS):
            await self._tmux_sync.refresh()
            return
        raise TmuxGone(self._parts.server.describe_silence())


@asynccontextmanager
async def open_terminals(
    settings: Settings,
    log: AuditLog,
    registry: Registry,
    state: State,
    launcher: Launcher,
    repositories: Repositories,
    sandboxes: Sandboxes,
    watch: SandboxWatch,
    processes: GrantProcesses,
) -> AsyncIterator[Terminals]:
    """Run the service. It adopts the last daemon's panes, and at the end leaves all running."""
    async with open_tasks(log) as tasks:
        tmux_sync = TmuxSync(settings, registry, state, repositories, processes, tasks)
        keyboard = Keyboard(tmux_sync)
        parts = TerminalParts(
            server=tmux_sync.server,
            lifecycle=PaneLifecycle(
                settings, state, tmux_sync, launcher, sandboxes, processes, tasks
            ),
            arrangement=Arrangement(tmux_sync),
            keyboard=keyboard,
            waits=Waits(tmux_sync, keyboard),
            executor=Executor(launcher, sandboxes),
            watch=watch,
        )
        with registry.observed_by(tmux_sync):
            await tmux_sync.adopt()
            yield Terminals(tmux_sync, parts)
