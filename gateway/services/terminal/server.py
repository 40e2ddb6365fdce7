"""The private tmux server. It starts with the first pane, ends with the last, and outlives us."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress

import trio

from gateway.core.errors import Refused
from gateway.core.settings import Settings
from gateway.core.tasks import Tasks
from gateway.services.sandbox.service import TERMINAL_TYPE, without_terminal
from gateway.services.terminal.shells import find_shell, integrate
from gateway.system import processes, tmux_server
from gateway.system.command import Command
from gateway.system.errors import HostError
from gateway.system.kill import is_running, wait_gone
from gateway.system.private_files import make_private_directory
from gateway.system.process_identity import Identity
from gateway.system.sockets import is_served
from gateway.system.tmux import ControlClient, TmuxGone, TmuxSilent
from gateway.system.tmux_protocol import Notice, Output, Word

SESSION = "gatewayd"
PERSON_MARK = "person"  # Of the shells that a person starts while attached.
# A session needs a window, and a pane's first output is lost unless we are attached already.
PLACEHOLDER_SECONDS = "59.017"  # A placeholder pane is recognised by this number.
FIRST_SESSION = "$0"  # The id of the session that we start the server with.
_LEAVING_SECONDS = 2  # What a server may need to exit after its last pane.
_IN_OWN_SCOPE = ("--user", "--scope", "--quiet", "--collect", "--description=gatewayd's panes")
ROOT_OPTION = "@gatewayd_root"
_NEW_SHELLS = {"c": ("new-window",), '"': ("split-window",), "%": ("split-window", "-h")}
_OPTIONS = {
    "default-terminal": TERMINAL_TYPE,
    "renumber-windows": "on",
    "escape-time": "10",
    "extended-keys": "on",
    "mouse": "on",
    "status-interval": "0",
    "status-left": "",
    "status-right": " C-b d detaches ",
    # Option values are never expanded again, which makes this the safe way to show a label.
    "automatic-rename-format": "#{?@gatewayd_name,#{@gatewayd_name},#{b:pane_current_path}}",
    # What a pane prints must not reach beyond the pane.
    "allow-rename": "off",
    "allow-passthrough": "off",
    "set-clipboard": "off",
}


class TmuxServer:
    """The control connection to the private tmux server.

    tmux itself gets no search path that an agent can write.
    """

    def __init__(
        self, settings: Settings, tasks: Tasks, on_event: Callable[[Output | Notice], None]
    ) -> None:
        self._settings = settings
        self._socket = settings.paths.tmux_socket
        self._tasks = tasks
        self._on_event = on_event
        self._client: ControlClient | None = None
        self._process: Identity | None = None
        self._has_looked = False  # For a server that outlived the last daemon.
        self._program = ""  # The tmux program that the client runs.
        self._is_configured = False
        self._paste_options = ["-d", "-r"]
        self.escapes_dollars = False
        self.default_shell_is_integrated = False

    @property
    def connected(self) -> bool:
        return self._client is not None and not self._client.gone

    def command_line(self, *words: str) -> list[str]:
        """A tmux command line with our socket and no config file, so the user's is untouched."""
        return [self._program, "-u", "-S", str(self._socket), "-f", os.devnull, *words]

    def placeholder(self) -> list[str]:
        """A command that holds a pane open, and does nothing with its input."""
        return [self._settings.programs.require("sleep"), PLACEHOLDER_SECONDS]

    async def run(self, *commands: Sequence[Word]) -> list[list[bytes]]:
        if self._client is None:
            raise TmuxGone
        try:
            return await self._client.run(*commands)
        except TmuxSilent:
            raise TmuxSilent(self.describe_silence()) from None

    def describe_silence(self) -> str:
        server = self._process
        if server is None or not is_running(server):
            return "tmux does not answer"
        return (
            f"tmux (pid {server.pid}) does not answer; run: kill -CONT {server.pid}, in case it is "
            f"stopped, or else kill -9 {server.pid}, which ends its panes"
        )

    async def write(self, pane: str, data: bytes) -> None:
        """Send input to a pane as a pasted buffer, which arrives exactly, even in copy mode.

        A buffer can also have any size.
        """
        await self.run(
            ["set-buffer", "-b", SESSION, "--", data],
            ["paste-buffer", *self._paste_options, "-b", SESSION, "-t", pane],
        )

    async def connect(self, *, create: bool) -> bool:
        """Attach to the server that is there, else start one if `create`."""
        if not self.connected:
            await self._attach_to_running()
        if not self.connected and create:
            await self._start()
        if self._client and self.connected and not self._is_configured:
            await self._wait_attached(self._client)
            await self._configure()
        return self.connected

    async def restore_socket(self) -> None:
        """Have a running server make its socket again, if that has been deleted.

        Otherwise a second server would be started, and would hide the first.
        """
        if not self._has_looked:
            await self._look_for_earlier_server()
        if not is_served(self._socket) and self._process and is_running(self._process):
            await tmux_server.reopen_socket(self._process, self._socket)

    async def _look_for_earlier_server(self) -> None:
        """Find the last daemon's server, whose runtime directory may have been another."""
        socket = tmux_server.last_socket(self._settings.paths)
        found = await trio.to_thread.run_sync(tmux_server.started_for, socket)
        if found and not self._has_looked:
            self._process, self._socket = found, socket
        self._has_looked = True

    async def _attach_to_running(self) -> None:
        await self.restore_socket()
        self._process = server = tmux_server.serving(self._socket) or self._process
        if server is None or not is_running(server):
            return
        programs = self._programs_for(server) if is_served(self._socket) else []
        for program in programs:
            client = await self._attach(program, "attach-session", "-E", "-t", f"={SESSION}")
            if client.has_answered and not self.connected:  # A person may have renamed the session.
                client = await self._attach(program, "attach-session", "-E", "-t", FIRST_SESSION)
            if client.has_answered:  # It refuses if our session has ended and another keeps it up.
                return
        with trio.move_on_after(_LEAVING_SECONDS):
            await wait_gone(server)
            return
        raise TmuxSilent(self.describe_silence())

    def _programs_for(self, server: Identity) -> list[str]:
        """The tmux programs to attach with, the server's own first.

        After an upgrade, the installed one may hang on the older server.
        """
        installed = self._settings.programs.find("tmux")
        programs = [installed] if installed else []
        if own := tmux_server.program_of(server):
            link, origin = own
            with suppress(OSError):
                is_installed = installed and os.path.samefile(link, installed)
                if not is_installed and not self._settings.writable.holding(origin):
                    programs.insert(0, link)
        return programs or [self._settings.programs.require("tmux")]

    async def _start(self) -> None:
        self._socket = self._settings.paths.tmux_socket
        make_private_directory(self._socket.parent)
        tmux_server.note_socket(self._settings.paths)
        tmux = self._settings.programs.require("tmux")
        words = "new-session", "-s", SESSION, "--", *self.placeholder()
        # A tmux built for systemd ties its panes to the unit that it runs in, which would be ours.
        if self._settings.by_systemd and (run := self._settings.programs.find("systemd-run")):
            await self._attach(tmux, *words, through=[run, *_IN_OWN_SCOPE])
        if not self.connected:
            await self._attach(tmux, *words)
        if not self.connected:
            raise TmuxGone("tmux would not start; `gatewayd doctor` may say why")
        self._process = tmux_server.serving(self._socket)

    async def _attach(
        self, program: str, *words: str, through: Sequence[str] = ()
    ) -> ControlClient:
        self._program, self._is_configured = program, False
        env = self._settings.programs.environment(without_terminal(os.environ))
        # An orphaned client can wait for ever to deliver its output, and keeps the server alive.
        command = Command([*through, *self.command_line("-C", *words)], env, "/", dies_with_us=True)
        client = await self._tasks.start("reading from tmux", self._serve, command)
        assert isinstance(client, ControlClient)
        self._client = client
        await self._wait_attached(client)
        return client

    async def _wait_attached(self, client: ControlClient) -> None:
        try:
            await client.wait_attached()
        except TmuxSilent:
            raise TmuxSilent(self.describe_silence()) from None

    async def _configure(self) -> None:
        usage, (version,), *_ = await self.run(
            ["list-commands", "paste-buffer"],
            ["display-message", "-p", "#{version} $x"],
            *self._options(),
        )
        # Newer versions would show control characters as text.
        escapes = b"S" in b"".join(usage).partition(b"]")[0]
        self._paste_options = ["-d", "-r", "-S"] if escapes else ["-d", "-r"]
        self.escapes_dollars = version.endswith(b"\\$x")  # As 3.4 does, in all that it prints.
        if re.match(rb"3\.2\D", version):  # It sizes windows for us, as for a screen of 80 by 24.
            terminal = self._settings.config.terminal
            size = f"{terminal.columns}x{terminal.rows}"
            await self.run(["refresh-client", "-f", "ignore-size"], ["refresh-client", "-C", size])
        self._is_configured = True

    async def _serve(self, command: Command, started: Callable[[ControlClient], None]) -> None:
        async with processes.spawn(command) as child:
            client = ControlClient(child)
            started(client)
            try:
                await client.pump(self._on_event)
            finally:
                if client.has_attached:  # Or each refusal would bring another try.
                    self._on_event(Notice("%exit"))

    def _options(self) -> list[list[str]]:
        terminal = self._settings.config.terminal
        options = _OPTIONS | {
            "history-limit": str(terminal.history_lines),
            "default-size": f"{terminal.columns}x{terminal.rows}",
        }
        programs, host = self._settings.programs, without_terminal(os.environ)
        try:
            shell = integrate(find_shell(programs, None, terminal.shell), PERSON_MARK, os.environ)
            self.default_shell_is_integrated = shell.integrated
            # A person's own shell gets the search paths whole.
            env = dict(host.items() - programs.environment(host).items()) | shell.env
            assignments = [f"{name}={value}" for name, value in env.items()]
            words = [programs.require("env"), *assignments, *shell.argv]
            options["default-command"] = shlex.join(["exec", *words])
        except (Refused, HostError):
            pass  # A client that names another shell can still work.
        commands = [["set-option", "-gq", name, value] for name, value in options.items()]
        there = "-c", f"#{{{ROOT_OPTION}}}"
        return commands + [["bind-key", key, *words, *there] for key, words in _NEW_SHELLS.items()]
