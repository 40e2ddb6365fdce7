"""Opening and closing panes."""

import os
import secrets
from collections.abc import Sequence
from contextlib import suppress

import trio

from gateway.core.authority import Authority
from gateway.core.config import Action
from gateway.core.errors import GatewayError, NotFound, Refused
from gateway.core.gate import Gate
from gateway.core.grants import Grant, Tally
from gateway.core.state import State
from gateway.core.text import readable
from gateway.services.terminal import layout
from gateway.services.terminal.activity import store_record
from gateway.services.terminal.launcher import KEY_VARIABLE, Launch, Launcher
from gateway.services.terminal.listing import list_panes
from gateway.services.terminal.mirror import Mirror
from gateway.services.terminal.pane import Pane, PaneRecord
from gateway.services.terminal.server import SESSION
from gateway.services.terminal.shells import SHELLS, find_shell, integrate
from gateway.system import process_trees, ttys
from gateway.system.tmux import TmuxGone, TmuxRefused

MAX_PANES = 512
MAX_PANES_PER_GRANT = 256
MAX_PANES_PER_TAB = 64
_NOT_BUSY = SHELLS | {"git"}
_START_ATTEMPTS = 3


class Lifecycle:
    def __init__(self, gate: Gate, state: State, mirror: Mirror, launcher: Launcher) -> None:
        self._gate, self._state, self._mirror, self._launcher = gate, state, mirror, launcher
        self._world, self._server = mirror.world, mirror.server

    async def _prepare(
        self, authority: Authority, cwd: str | None, shell: str | None, pane_id: int | None = None
    ) -> tuple[PaneRecord, Launch]:
        authority.require(Action.TERMINAL)
        grant = authority.grant
        cwd, mark = self._launcher.directory_for(authority, cwd), secrets.token_hex(6)
        started = integrate(find_shell(shell, self._gate.config.terminal.shell), mark, os.environ)
        pane_id = pane_id or await self._state.next_number("pane")
        launch = await self._launcher.for_pane(grant, pane_id, started.argv, started.env, cwd)
        return PaneRecord(
            pane_id, grant.record.key, mark, started.integrated, readable(cwd)
        ), launch

    def _require_room(self, grant: Grant) -> None:
        """Asked while changing tmux, or calls made at once would all find room."""
        panes = self._world.panes.values()
        if len(panes) >= MAX_PANES or sum(p.grant is grant for p in panes) >= MAX_PANES_PER_GRANT:
            message = f"at most {MAX_PANES} panes, and {MAX_PANES_PER_GRANT} for one grant"
            raise Refused("too_many_panes", message)

    def _started(self, record: PaneRecord, launch: Launch) -> Pane:
        if record.id not in self._world.panes:
            raise Refused("action_failed", "the shell exited as soon as it started")
        pane = self._world.panes[record.id]
        pane.sandbox = launch.sandbox
        pane.launch_resources.push(launch.resources.pop_all())
        return pane

    async def open_tab(
        self,
        authority: Authority,
        window_id: int | None,
        cwd: str | None = None,
        shell: str | None = None,
    ) -> Pane:
        """Without `window_id`, in a new window."""
        record, launch = await self._prepare(authority, cwd, shell)
        with launch.resources:
            window = str(window_id or await self._state.next_number("window"))
            for attempts_left in reversed(range(_START_ATTEMPTS)):
                try:
                    async with self._mirror.changing():
                        self._require_room(authority.grant)
                        tmux_id = await self._new_window(launch, window)
                        self._mirror.expect(tmux_id, record, authority.grant)
                    break
                except TmuxGone:  # The server was leaving with its last pane.
                    if not attempts_left:
                        raise
            return self._started(record, launch)

    async def _new_window(self, launch: Launch, window: str) -> str:
        server, is_first = self._server, not self._world.panes
        await server.connect(create=True)
        create = ["new-window", "-d", "-a", "-t", f"={SESSION}:{{end}}", "-P", "-F", "#{pane_id}"]
        ((tmux_id,),) = await server.run([*create, *_launch_words(launch)])
        with suppress(TmuxRefused):
            await server.run(["set-option", "-w", "-t", tmux_id, "@gatewayd_window", window])
        for row in await list_panes(server) if is_first else ():
            if row.is_placeholder:
                await server.run(["kill-pane", "-t", row.pane])
        return tmux_id.decode()

    async def split(self, authority: Authority, source: Pane, *, across: bool) -> Pane:
        record, launch = await self._prepare(authority, self.inherited_cwd(authority, source), None)
        with launch.resources:
            async with self._mirror.changing():
                await self._mirror.sync()
                require_open(source)
                self._require_room(authority.grant)
                if len(source.tab.panes) >= MAX_PANES_PER_TAB:
                    raise Refused("too_many_panes", f"at most {MAX_PANES_PER_TAB} panes in a tab")
                before, way = source.tab.layout, "-h" if across else "-v"
                create = ["split-window", way, "-t", source.tmux_id, "-P", "-F", "#{pane_id}"]
                ((tmux_id,),) = await self._server.run([*create, *_launch_words(launch)])
                self._mirror.expect(tmux_id.decode(), record, authority.grant)
                tree = layout.with_split(before, source.tmux_id, tmux_id.decode(), across=across)
                with suppress(TmuxRefused):  # A pane has exited meanwhile.
                    await self._server.run(["select-layout", "-t", tmux_id, layout.render(tree)])
            pane = self._started(record, launch)
        fit_terminals(pane)
        self._world.activate(pane.tab)
        return pane

    def inherited_cwd(self, authority: Authority, source: Pane) -> str | None:
        """The source's directory, where the grant may start there."""
        try:
            return self._launcher.directory_for(authority, source.cwd)
        except GatewayError:
            return None

    async def hand_over(self, authority: Authority, pane: Pane) -> None:
        """Replace the pane's shell with one of this grant. The pane keeps its id."""
        cwd = self.inherited_cwd(authority, pane)
        record, launch = await self._prepare(authority, cwd, None, pane.id)
        with launch.resources:
            async with self._mirror.changing():
                require_open(pane)
                self._mirror.detach(pane)
                await self._server.run(
                    ["respawn-pane", "-k", "-t", pane.tmux_id, *_launch_words(launch)],
                    # What the last owner's shell showed is not this grant's to read.
                    ["clear-history", "-t", pane.tmux_id],
                    ["select-pane", "-t", pane.tmux_id, "-T", ""],
                )
                self._mirror.expect(pane.tmux_id, record, authority.grant)
                pane.stored = record
                await store_record(self._server, pane)
            self._started(record, launch)

    async def busy_with(self, panes: Sequence[Pane]) -> tuple[Pane, str] | None:
        """A pane that runs something other than shells and Git, and that program's name."""
        for pane in panes:
            if pane.ready:  # Before that it runs only its start-up files.
                for process in (await trio.to_thread.run_sync(process_trees.tree, pane.pid))[1:]:
                    if process.name not in _NOT_BUSY:
                        return pane, readable(process.name)
        return None

    async def close(self, panes: Sequence[Pane], *, marker: tuple[str, str] | None = None) -> int:
        """Returns how many processes had to be killed."""
        killed = 0
        async with self._mirror.changing():
            panes = [pane for pane in panes if not pane.end]
            for pane in panes:
                pane.closing = True
            # An unsandboxed shell that is merely closed gets its hang-up, and saves its history.
            roots = [pane.pid for pane in panes if marker or not pane.grant.rules.trusted]
            if roots or marker:
                killed = await process_trees.end_processes(roots, marker=marker)
            for pane in panes:
                with suppress(TmuxRefused, TmuxGone):  # It went with its shell.
                    await self._server.run(["kill-pane", "-t", pane.tmux_id])
        return killed

    async def close_with(self, grant: Grant) -> Tally:
        panes = [pane for pane in self._world.panes.values() if pane.grant is grant]
        marker = (KEY_VARIABLE, grant.record.key) if grant.rules.trusted else None
        if not panes and not marker:
            return Tally()
        return Tally(processes=await self.close(panes, marker=marker), panes=len(panes))


def require_open(pane: Pane) -> None:
    if pane.end:
        raise NotFound("target_not_found", f"pane {pane.id} has {pane.end.event}")


def fit_terminals(pane: Pane) -> None:
    """Give the terminals of the pane's tab their sizes now."""
    tab = pane.tab
    sizes = {leaf.pane: leaf for leaf in layout.leaves(tab.layout)}
    for member in tab.panes:
        size = tab.layout if tab.zoomed and member.tmux_id == tab.focused else sizes[member.tmux_id]
        ttys.set_size(member.tty, size.width, size.height)


def _launch_words(launch: Launch) -> list[str]:
    """Values of `-e` are inert, and with several words tmux starts no shell to read them."""
    variables = (launch.command.env or {}).items()
    options = [word for name, value in variables for word in ("-e", f"{name}={value}")]
    return [*options, "--", *launch.command.argv]
