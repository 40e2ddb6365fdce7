"""The private tmux server. It starts with the first pane, ends with the last, and outlives us."""

import os
import shlex
import signal
from collections.abc import Callable, Sequence

import trio

from gateway.core.errors import Refused
from gateway.core.settings import Settings
from gateway.core.tasks import Tasks
from gateway.services.sandbox.service import TERMINAL_TYPE, host_environment
from gateway.services.terminal.shells import find_shell, integrate
from gateway.system import processes
from gateway.system.command import Command
from gateway.system.errors import HostError
from gateway.system.private_files import make_private_directory
from gateway.system.sockets import is_served
from gateway.system.tmux import REPLY_SECONDS, ControlClient, TmuxGone
from gateway.system.tmux_protocol import Notice, Output, Word

SESSION = "gatewayd"
PERSON_MARK = "person"  # Of the shells that a person starts while attached.
# A session needs a window, and a pane's first output is lost unless we are attached already.
PLACEHOLDER_SECONDS = "59.017"  # It is known by this number.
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


class Server:
    """Our control connection to it. tmux itself gets no search path that an agent can write."""

    def __init__(
        self, settings: Settings, tasks: Tasks, on_event: Callable[[Output | Notice], None]
    ) -> None:
        self._settings, self._socket, self._tasks = settings, settings.paths.tmux_socket, tasks
        self._on_event = on_event
        self._client: ControlClient | None = None
        self._paste_options = ["-d", "-r"]
        self.default_shell_is_integrated = False

    @property
    def connected(self) -> bool:
        return self._client is not None and not self._client.gone

    def command_line(self, *words: str) -> list[str]:
        """Its own socket and no config file: the user's tmux is never touched."""
        return [
            self._settings.programs.require("tmux"),
            "-u",
            "-S",
            str(self._socket),
            "-f",
            os.devnull,
            *words,
        ]

    def placeholder(self) -> list[str]:
        """A command that holds a pane open, and does nothing with its input."""
        return [self._settings.programs.require("sleep"), PLACEHOLDER_SECONDS]

    async def run(self, *commands: Sequence[Word]) -> list[list[bytes]]:
        if self._client is None:
            raise TmuxGone
        return await self._client.run(*commands)

    async def write(self, pane: str, data: bytes) -> None:
        """A pasted buffer arrives exactly, whatever its size and even in copy mode."""
        await self.run(
            ["set-buffer", "-b", SESSION, "--", data],
            ["paste-buffer", *self._paste_options, "-b", SESSION, "-t", pane],
        )

    async def connect(self, *, create: bool) -> bool:
        """Attach to the server that is there, else start one if `create`."""
        if not self.connected and is_served(self._socket):
            await self._attach("attach-session", "-E", "-t", f"={SESSION}")
        if not self.connected and create:
            make_private_directory(self._socket.parent)
            await self._attach("new-session", "-s", SESSION, "--", *self.placeholder())
            if not self.connected:
                raise TmuxGone("tmux would not start; `gatewayd doctor` may say why")
        return self.connected

    async def restore_socket(self) -> None:
        """On this signal tmux makes its socket again."""
        if self.connected and not self._socket.exists():
            ((pid,),) = await self.run(["display-message", "-p", "#{pid}"])
            os.kill(int(pid), signal.SIGUSR1)

    async def _attach(self, *words: str) -> None:
        # An orphaned client can wait for ever to deliver its output, and keeps the server alive.
        env = self._settings.programs.environment(host_environment())
        command = Command(self.command_line("-C", *words), env, "/", dies_with_us=True)
        client = await self._tasks.start("reading from tmux", self._serve, command)
        assert isinstance(client, ControlClient)
        with trio.move_on_after(REPLY_SECONDS):
            await client.attached.wait()
        self._client = client
        if self.connected:
            usage, *_ = await self.run(["list-commands", "paste-buffer"], *self._options())
            # Newer versions would show control characters as text.
            escapes = b"S" in b"".join(usage).partition(b"]")[0]
            self._paste_options = ["-d", "-r", *["-S"] * escapes]

    async def _serve(self, command: Command, started: Callable[[ControlClient], None]) -> None:
        async with processes.spawn(command) as child:
            client = ControlClient(child)
            started(client)
            try:
                await client.pump(self._on_event)
            finally:
                self._on_event(Notice("%exit"))

    def _options(self) -> list[list[str]]:
        terminal = self._settings.config.terminal
        options = _OPTIONS | {
            "history-limit": str(terminal.history_lines),
            "default-size": f"{terminal.columns}x{terminal.rows}",
        }
        programs, host = self._settings.programs, host_environment()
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
        return [["set-option", "-gq", name, value] for name, value in options.items()]
