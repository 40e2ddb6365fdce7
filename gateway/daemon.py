"""Wiring: builds the parts, opens the sockets, and stops in order."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trio

from gateway import __version__, schemas
from gateway.core.audit import LogFile
from gateway.core.config import Config
from gateway.core.config_file import load_config, refuse_config_inside
from gateway.core.errors import GatewayError
from gateway.core.gate import Gate
from gateway.core.grants import Grant, Tally
from gateway.core.registry import Registry
from gateway.core.state import State
from gateway.planes.admin.context import Host
from gateway.planes.admin.daemon import status_of
from gateway.planes.admin.plane import AdminPlane
from gateway.planes.admin.wire import Launched, Status
from gateway.planes.channel import Inspector
from gateway.planes.ee.plane import EePlane
from gateway.planes.endpoints import Endpoints
from gateway.planes.nebula.plane import NebulaPlane
from gateway.planes.nebula.tcp import TcpEndpoint, stock_port_file
from gateway.planes.pi.plane import PiPlane
from gateway.services.agents.service import Agents
from gateway.services.checks.process import Services
from gateway.services.checks.service import Checks
from gateway.services.files.writing import Writer
from gateway.services.memory.embedding import Embedder
from gateway.services.memory.service import Memories
from gateway.services.terminal.service import Terminals
from gateway.system import changes, heap
from gateway.system.clock import WallClock
from gateway.system.errors import HostError
from gateway.system.lock import daemon_lock
from gateway.system.paths import Paths
from gateway.system.private_files import make_private_directory
from gateway.system.sockets import allow_descriptors, check_socket_path

DRAIN_SECONDS = 5
_DELETION_SECONDS = 0.5  # For whoever deletes the directory to finish.
_WANTED_DESCRIPTORS = 16384  # Each grant listens on two sockets.


@dataclass(frozen=True)
class Options:
    workspaces: Sequence[str] = ()
    config_file: Path | None = None
    strict: bool = False
    nebula_tcp: bool = False

    def load_config(self, paths: Paths) -> Config:
        return load_config(self.config_file or paths.config_file, required=bool(self.config_file))


def serve(options: Options, on_ready: Callable[[Status], None]) -> None:
    """Serve until a signal or `gatewayd stop`."""
    paths = Paths()
    config = options.load_config(paths)
    check_socket_path(paths.grant_directory("0" * 12).control_socket)
    for directory in (paths.runtime, paths.state, paths.data):
        make_private_directory(directory)
    allow_descriptors(_WANTED_DESCRIPTORS)
    heap.keep_compact()
    with daemon_lock(paths.state):
        trio.run(_run, options, paths, config, on_ready)


async def _run(
    options: Options, paths: Paths, config: Config, on_ready: Callable[[Status], None]
) -> None:
    with ExitStack() as stack:
        signals = stack.enter_context(
            trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        )
        state = stack.enter_context(closing(State(paths.state / "state.db")))
        log_file = stack.enter_context(closing(LogFile(paths.log_file, config.log)))
        port_file = stock_port_file(paths) if options.nebula_tcp else None
        own = (*paths.own, str(port_file)) if port_file else paths.own
        gate = Gate(config, own, log_file, WallClock())
        async with trio.open_nursery() as nursery:
            daemon = _Daemon(options, paths, gate, state, nursery, stack)
            await daemon.start()
            gate.log.info("daemon.started", version=__version__)
            on_ready(status_of(daemon.host, None))
            with daemon.serving:
                async with trio.open_nursery() as upkeep:
                    upkeep.start_soon(daemon.keep_sockets_in_place)
                    while await anext(signals) == signal.SIGHUP:
                        daemon.reload()
                    daemon.serving.cancel()
            daemon.endpoints.stop_all()
            with trio.move_on_after(DRAIN_SECONDS):
                await gate.drain()
            nursery.cancel_scope.cancel()
        gate.log.info("daemon.stopped")


class _Daemon:
    def __init__(
        self,
        options: Options,
        paths: Paths,
        gate: Gate,
        state: State,
        nursery: trio.Nursery,
        stack: ExitStack,
    ) -> None:
        self._options, self._paths, self._gate = options, paths, gate
        self._state, self._stack = state, stack
        self.serving = trio.CancelScope()
        self.endpoints = Endpoints(gate, nursery)
        stack.callback(self.endpoints.stop_all)
        self._registry = registry = Registry(gate, state, paths, nursery)

        writer = Writer(paths.state / "staged")
        memories = Memories(
            paths.data / "memory", Embedder(gate, nursery), registry.credentials.is_token
        )
        stack.callback(memories.close)

        self._terminals = terminals = Terminals(gate, registry, state, paths, nursery)

        self._agents = agents = Agents(gate, registry, state, paths, terminals, nursery)
        services = Services(gate, registry, terminals.planner.probe, nursery)
        self._checks = checks = Checks(services, writer)
        writer.gate = checks.gate_write

        credentials = registry.credentials
        self._pi = PiPlane(gate, credentials, str(paths.pi_socket), writer, self._inspector("pi"))
        self._nebula = NebulaPlane(gate, credentials, terminals, agents, self._inspector("nebula"))
        self._tcp = TcpEndpoint(paths, credentials) if options.nebula_tcp else None
        self._ee = EePlane(gate, memories, self._inspector("ee"))
        self.host = Host(
            gate=gate,
            registry=registry,
            paths=paths,
            memories=memories,
            terminals=terminals,
            agents=agents,
            checks=checks,
            describe_pi=self._pi.describe,
            is_pi_bound=self._pi.is_bound,
            port_file=self._tcp.port_file if self._tcp else None,
            launched=Launched(
                str(options.config_file) if options.config_file else None,
                options.nebula_tcp,
                options.strict,
                by_systemd=bool(os.environ.pop("GATEWAYD_SERVICE", "")),
            ),
            stop=self.serving.cancel,
        )
        self._admin = AdminPlane(self.host, self._inspector("admin"))
        registry.closers += [self._close_sockets_of, memories.close_with, checks.close_with]

    def _inspector(self, plane: str) -> Inspector | None:
        return schemas.inspector(plane) if self._options.strict else None

    async def start(self) -> None:
        registry = self._registry
        await registry.restore()
        for directory in (*registry.owners, *self._options.workspaces):
            self._refuse_config_inside(directory)
        await self._terminals.restore()
        await self._agents.restore()
        await self._checks.restore()
        if self._tcp:
            await self._listen_on_tcp(self._tcp)
        registry.openers.append(self._open_sockets_of)
        for directory in self._options.workspaces:
            await registry.add_workspace(directory)
        self._open_sockets()

    def _open_sockets(self) -> None:
        """Those that are missing. The admin socket is last: once it answers, all of them do."""
        registry, paths = self._registry, self._paths
        make_private_directory(paths.runtime)
        self.endpoints.open(paths.pi_socket, self._pi.serve)
        self.endpoints.open(paths.nebula_socket, self._nebula.serve)
        self._terminals.launcher.install_command()
        self._agents.wiring.install_hook()
        for grant in registry.grants():
            try:
                registry.open(grant)
            except (GatewayError, HostError) as error:  # One workspace must not stop the others.
                self._gate.report_fault(f"opening the sockets of {grant.workspace.path}", error)
        self.endpoints.open(paths.admin_socket, partial(self._admin.serve, None))

    def reload(self) -> None:
        try:
            self._gate.configure(self._options.load_config(self._paths))
        except GatewayError as error:
            self._gate.log.error("config.rejected", detail=str(error))
            with suppress(OSError):  # The signal may have meant that our terminal has gone.
                print(f"gatewayd: keeping the old config: {error}", file=sys.stderr)
        else:
            self._gate.log.info("config.reloaded")

    async def keep_sockets_in_place(self) -> None:
        """Cleaners of temporary files may delete the runtime directory under a live daemon."""
        try:
            while self._paths.state.exists():
                make_private_directory(self._paths.runtime)
                # The watch comes first, so that no deletion falls between it and the look.
                with changes.watching(self._paths.runtime, changes.REMOVED) as watch:
                    await self._restore_sockets()
                    await _until_deletions_end(watch)
        except Exception as error:
            self._gate.report_fault("keeping the sockets in place", error)

    async def _restore_sockets(self) -> None:
        try:
            if not self._sockets_are_in_place():
                self._open_sockets()
                self._gate.log.warning("sockets.restored")
            await self._terminals.server.restore_socket()
        except (OSError, HostError) as error:  # The next deletion brings another try.
            self._gate.report_fault("restoring the sockets", error)

    def _sockets_are_in_place(self) -> bool:
        """An ee socket says nothing, since its client may have shut it down."""
        controls = [grant.control_socket for grant in self._registry.grants()]
        shared = self._paths.admin_socket, self._paths.pi_socket, self._paths.nebula_socket
        return all(path.is_socket() for path in (*shared, *controls))

    async def _listen_on_tcp(self, tcp: TcpEndpoint) -> None:
        self.endpoints.serve(Path("tcp"), await tcp.listen(self._state), self._nebula.serve, None)
        self._terminals.launcher.tcp_port = tcp.port
        self._registry.openers.append(tcp.publish)
        self._registry.closers.append(tcp.close_with)
        self._stack.callback(tcp.withdraw)

    def _refuse_config_inside(self, workspace: str) -> None:
        if self._options.config_file:
            refuse_config_inside(self._options.config_file, workspace, self._paths)

    def _open_sockets_of(self, grant: Grant) -> None:
        if grant.is_owner:
            self._refuse_config_inside(grant.root.path)
        else:
            control = partial(self._admin.serve, grant)
            self.endpoints.open(grant.control_socket, control, grant)
        self._ee.track(grant)
        close = partial(self.endpoints.close, grant.ee_socket)
        self.endpoints.open(grant.ee_socket, partial(self._ee.serve, grant, close), grant)

    async def _close_sockets_of(self, grant: Grant) -> Tally:
        self.endpoints.close(grant.ee_socket)
        if not grant.is_owner:
            self.endpoints.close(grant.control_socket)
        return Tally()


async def _until_deletions_end(watch: int) -> None:
    with trio.CancelScope() as quiet:
        while True:
            await trio.lowlevel.wait_readable(watch)
            changes.acknowledge(watch)
            quiet.relative_deadline = _DELETION_SECONDS
