"""Wiring: starts the parts in order, serves the sockets, and stops in the reverse order."""

import os
import signal
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import trio

from gateway import __version__, schemas
from gateway.core.audit import AuditLog
from gateway.core.config import Config
from gateway.core.config_file import load_config, refuse_config_inside
from gateway.core.dispatcher import Dispatcher
from gateway.core.errors import GatewayError
from gateway.core.grants import Grant
from gateway.core.log_file import LogFile
from gateway.core.registry import Follower, Registry, open_registry
from gateway.core.settings import Settings
from gateway.core.state import State
from gateway.core.tasks import open_tasks
from gateway.planes.admin.context import Host
from gateway.planes.admin.daemon import status_of
from gateway.planes.admin.plane import AdminPlane
from gateway.planes.admin.wire import Launched, Status
from gateway.planes.channel import Inspector
from gateway.planes.connections import Connections
from gateway.planes.ee.plane import EePlane
from gateway.planes.endpoints import Endpoints, open_endpoints
from gateway.planes.nebula.plane import NebulaPlane
from gateway.planes.nebula.tcp import TcpEndpoint, stock_port_file
from gateway.planes.pi.plane import PiPlane
from gateway.services.agents.service import Agents, open_agents
from gateway.services.checks.process import Services as ProviderServices
from gateway.services.checks.service import Checks, open_checks
from gateway.services.files.writing import Writer
from gateway.services.grants.service import Grants, open_grants
from gateway.services.memory.service import Memories, open_memories
from gateway.services.repo.service import open_repositories
from gateway.services.sandbox.processes import open_grant_processes
from gateway.services.sandbox.service import Sandboxes, open_sandboxes
from gateway.services.terminal.service import Terminals, open_terminals
from gateway.system import changes, heap
from gateway.system.clock import WallClock
from gateway.system.errors import HostError
from gateway.system.launcher import Launcher
from gateway.system.lock import daemon_lock
from gateway.system.paths import Paths
from gateway.system.private_files import make_private_directory
from gateway.system.sockets import Listener, allow_descriptors, check_socket_path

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

    def refuse_config_inside(self, workspace: str, paths: Paths) -> None:
        if self.config_file:
            refuse_config_inside(self.config_file, workspace, paths)

    def inspector(self, plane: str) -> Inspector | None:
        return schemas.inspector(plane) if self.strict else None


class _Core(NamedTuple):
    settings: Settings
    log_file: LogFile
    log: AuditLog
    state: State
    dispatcher: Dispatcher
    registry: Registry


class _Services(NamedTuple):
    sandboxes: Sandboxes
    terminals: Terminals
    grants: Grants
    memories: Memories
    agents: Agents
    checks: Checks
    writer: Writer


class _Tcp(NamedTuple):
    endpoint: TcpEndpoint
    listener: Listener


def serve(options: Options, on_ready: Callable[[Status], None]) -> None:
    """Serve until a signal or `gatewayd stop`."""
    paths = Paths()
    config = options.load_config(paths)
    check_socket_path(paths.grant_directory("0" * 12).control_socket)
    for directory in (paths.runtime, paths.state, paths.data):
        make_private_directory(directory)
    descriptors = allow_descriptors(_WANTED_DESCRIPTORS)
    heap.keep_compact()
    with daemon_lock(paths.state):
        trio.run(_run, options, paths, config, descriptors, on_ready)


async def _run(
    options: Options,
    paths: Paths,
    config: Config,
    descriptors: int,
    on_ready: Callable[[Status], None],
) -> None:
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with _open_core(options, paths, config) as core:
            connections, serving = Connections(core.log, descriptors), trio.CancelScope()
            async with (
                _open_tcp(options, core) as tcp,
                _open_services(core, tcp) as services,
                open_endpoints(core.log, connections) as endpoints,
            ):
                sockets = _Sockets(options, core, services, tcp, connections, endpoints, serving)
                with core.registry.followed_by(sockets):
                    for directory in options.workspaces:
                        await services.grants.add_workspace(directory)
                    sockets.open_missing()
                    core.log.info("daemon.started", version=__version__)
                    on_ready(status_of(sockets.host, None))
                    with serving:
                        async with open_tasks(core.log) as upkeep:
                            upkeep.spawn("keeping the sockets in place", sockets.keep_in_place)
                            while await anext(signals) == signal.SIGHUP:
                                _reload(options, core)
                    endpoints.stop_all()
                    with trio.move_on_after(DRAIN_SECONDS):
                        await core.dispatcher.drain()


@asynccontextmanager
async def _open_core(options: Options, paths: Paths, config: Config) -> AsyncIterator[_Core]:
    port_file = stock_port_file(paths) if options.nebula_tcp else None
    settings, clock = Settings(config, paths, [str(port_file)] if port_file else []), WallClock()
    settings.writable.suspect(options.workspaces)
    with (
        closing(State(paths.state_store)) as state,
        closing(LogFile(paths.log_file, paths.log_position, config.log)) as log_file,
    ):
        log = AuditLog(log_file)
        async with open_registry(settings, log, state, clock) as registry:
            for directory in (*registry.owners, *options.workspaces):
                options.refuse_config_inside(directory, paths)
            yield _Core(
                settings, log_file, log, state, Dispatcher(settings, log_file, clock), registry
            )
        log.info("daemon.stopped")


@asynccontextmanager
async def _open_tcp(options: Options, core: _Core) -> AsyncIterator[_Tcp | None]:
    """The port is chosen early, because every pane is told of it."""
    if not options.nebula_tcp:
        yield None
        return
    endpoint = TcpEndpoint(core.settings.paths, core.registry.credentials)
    with ExitStack() as stack:
        listener = stack.enter_context(closing(await endpoint.listen(core.state)))
        stack.callback(endpoint.withdraw)
        stack.enter_context(core.registry.followed_by(endpoint))
        yield _Tcp(endpoint, listener)


@asynccontextmanager
async def _open_services(core: _Core, tcp: _Tcp | None) -> AsyncIterator[_Services]:
    """Each is given those above it. Only the providers' host is given the dispatcher."""
    settings, _, log, state, dispatcher, registry = core
    common = settings, log, registry, state
    launcher, port = Launcher(settings.programs.require), tcp.endpoint.port if tcp else None
    async with (
        open_grant_processes(settings.paths, registry, log) as processes,
        open_repositories(*common, launcher) as repositories,
        open_sandboxes(*common, launcher, repositories, port) as sandboxes,
        open_terminals(*common, launcher, repositories, sandboxes, processes) as terminals,
        open_grants(*common, launcher, sandboxes, processes, terminals) as grants,
        open_memories(settings, log, registry.credentials.is_token) as memories,
        open_agents(*common, terminals, repositories, memories) as agents,
        open_tasks(log) as providers,
        open_checks(
            ProviderServices(settings, log, dispatcher, registry, launcher, providers), repositories
        ) as checks,
    ):
        writer = Writer(settings.paths.state / "staged", checks.gate_write)
        with registry.followed_by(memories):
            yield _Services(sandboxes, terminals, grants, memories, agents, checks, writer)


def _reload(options: Options, core: _Core) -> None:
    try:
        config = options.load_config(core.settings.paths)
        core.settings.configure(config)
    except GatewayError as error:
        core.log.error("config.rejected", detail=str(error))
        with suppress(OSError):  # The signal may have meant that our terminal has gone.
            print(f"gatewayd: keeping the old config: {error}", file=sys.stderr)
    else:
        core.log_file.settings = config.log
        core.log.info("config.reloaded")


class _Sockets(Follower):
    """The planes, and the sockets on which they are served: the shared ones, and each grant's."""

    def __init__(
        self,
        options: Options,
        core: _Core,
        services: _Services,
        tcp: _Tcp | None,
        connections: Connections,
        endpoints: Endpoints,
        serving: trio.CancelScope,
    ) -> None:
        settings, _, self._log, _, dispatcher, self._registry = core
        self._options, self._paths = options, settings.paths
        self._services, self._tcp, self._endpoints = services, tcp, endpoints
        shared, inspector = (dispatcher, self._registry.credentials, connections), options.inspector
        self._pi = PiPlane(settings, *shared, services.writer, inspector("pi"))
        self._nebula = NebulaPlane(
            *shared, services.terminals, services.agents, inspector("nebula")
        )
        self._ee = EePlane(dispatcher, services.memories, inspector("ee"))
        self.host = Host(
            settings=settings,
            registry=self._registry,
            grants=services.grants,
            memories=services.memories,
            terminals=services.terminals,
            agents=services.agents,
            checks=services.checks,
            writer=services.writer,
            describe_pi=self._pi.describe,
            is_pi_bound=self._pi.is_bound,
            tcp_port=tcp.endpoint.port if tcp else None,
            port_file=tcp.endpoint.port_file if tcp else None,
            launched=Launched(
                str(options.config_file) if options.config_file else None,
                options.nebula_tcp,
                options.strict,
                by_systemd=bool(os.environ.pop("GATEWAYD_SERVICE", "")),
            ),
            stop=serving.cancel,
        )
        self._admin = AdminPlane(dispatcher, self.host, inspector("admin"))

    def opened(self, grant: Grant) -> None:
        endpoints = self._endpoints
        if grant.is_owner:
            self._options.refuse_config_inside(grant.root.path, self._paths)
        else:
            endpoints.open_for(grant, grant.control_socket, partial(self._admin.serve, grant))
        self._ee.track(grant)
        close = partial(endpoints.close, grant.ee_socket)
        endpoints.open_for(grant, grant.ee_socket, partial(self._ee.serve, grant, close))

    async def release(self, grant: Grant) -> None:
        self._endpoints.close(grant.ee_socket)
        if not grant.is_owner:
            self._endpoints.close(grant.control_socket)

    def open_missing(self) -> None:
        """The admin socket is last: once it answers, all of them do."""
        endpoints, paths = self._endpoints, self._paths
        make_private_directory(paths.runtime)
        endpoints.open_shared(paths.pi_socket, self._pi.serve)
        endpoints.open_shared(paths.nebula_socket, self._nebula.serve)
        if self._tcp:
            endpoints.open_shared(Path("tcp"), self._nebula.serve, self._tcp.listener)
        self._services.sandboxes.install_commands()
        for grant in self._registry.grants():
            try:
                self._registry.open(grant)
            except (GatewayError, HostError) as error:  # One workspace must not stop the others.
                self._log.report_fault(f"opening the sockets of {grant.workspace.path}", error)
        endpoints.open_for(None, paths.admin_socket, partial(self._admin.serve, None))

    async def keep_in_place(self) -> None:
        """Cleaners of temporary files may delete the runtime directory under a live daemon."""
        while self._paths.state.exists():
            make_private_directory(self._paths.runtime)
            # The watch comes first, so that no deletion falls between it and the look.
            with changes.watching(self._paths.runtime, changes.REMOVED) as watch:
                await self._restore()
                await _until_deletions_end(watch)

    async def _restore(self) -> None:
        try:
            if not self._are_in_place():
                self.open_missing()
                self._log.warning("sockets.restored")
            await self._services.terminals.restore_socket()
        except (OSError, HostError) as error:  # The next deletion brings another try.
            self._log.report_fault("restoring the sockets", error)

    def _are_in_place(self) -> bool:
        """An ee socket says nothing, since its client may have shut it down."""
        controls = [grant.control_socket for grant in self._registry.grants()]
        shared = self._paths.admin_socket, self._paths.pi_socket, self._paths.nebula_socket
        return all(path.is_socket() for path in (*shared, *controls))


async def _until_deletions_end(watch: int) -> None:
    with trio.CancelScope() as quiet:
        while True:
            await trio.lowlevel.wait_readable(watch)
            changes.acknowledge(watch)
            quiet.relative_deadline = _DELETION_SECONDS
