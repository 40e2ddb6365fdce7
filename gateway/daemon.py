"""The daemon's wiring: it starts the parts in order, serves, and stops them in reverse order."""

import signal
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import trio

from gateway import __version__, health, schemas
from gateway.core.audit import AuditLog
from gateway.core.config import Config
from gateway.core.config_file import load_config, refuse_config_inside
from gateway.core.dispatcher import Dispatcher
from gateway.core.errors import GatewayError
from gateway.core.grants import Grant
from gateway.core.host_policy import HostPolicy
from gateway.core.log_file import LogFile
from gateway.core.registry import GrantObserver, Registry, open_registry
from gateway.core.settings import Settings
from gateway.core.state import State
from gateway.core.tasks import open_tasks
from gateway.planes.admin.context import AdminServices
from gateway.planes.admin.daemon import status_of
from gateway.planes.admin.plane import AdminPlane
from gateway.planes.admin.wire import Launched, Status
from gateway.planes.channel import Inspector
from gateway.planes.connections import Connections
from gateway.planes.ee.plane import EePlane
from gateway.planes.endpoints import Endpoints, open_endpoints
from gateway.planes.nebula.plane import NebulaPlane
from gateway.planes.nebula.tcp import TcpEndpoint, stock_port_file
from gateway.planes.net.plane import NetPlane
from gateway.planes.pi.plane import PiPlane
from gateway.services.agents.merge_and_discard import MergeAndDiscard
from gateway.services.agents.service import Agents, open_agents
from gateway.services.checks.process import ProviderServices
from gateway.services.checks.service import Checks, open_checks
from gateway.services.files.writes import Writer
from gateway.services.grant_processes import open_grant_processes
from gateway.services.grants.service import Grants, open_grants
from gateway.services.grants.workspaces import Workspaces
from gateway.services.history.service import History, open_history
from gateway.services.memory.service import Memories, open_memories
from gateway.services.network.service import Networks, open_networks
from gateway.services.notices import open_notices
from gateway.services.repo.service import open_repositories
from gateway.services.sandbox.daemon_access import DaemonAccess
from gateway.services.sandbox.service import open_sandboxes
from gateway.services.sandbox.watch import SandboxWatch, open_sandbox_watch
from gateway.services.terminal.service import Terminals, open_terminals
from gateway.system import heap, inotify, installation, runtime_directory
from gateway.system.clock import WallClock
from gateway.system.errors import HostError
from gateway.system.folder_events import open_folder_events
from gateway.system.launcher import Launcher
from gateway.system.lock import daemon_lock
from gateway.system.paths import Paths
from gateway.system.private_files import make_private_directory, write_private_file
from gateway.system.sockets import Connection, Listener, allow_descriptors, check_socket_path
from gateway.system.systemd import Supervision
from gateway.upkeep import Upkeep

DRAIN_SECONDS = 5
_WANTED_DESCRIPTORS = 16384  # Each grant listens on two sockets.


@dataclass(frozen=True)
class Options:
    """The options that the daemon is started with."""

    workspaces: Sequence[str] = ()
    config_file: Path | None = None
    strict: bool = False
    nebula_tcp: bool = False
    supervision: Supervision = field(default_factory=Supervision.take_from_environment)

    def load_config(self, paths: Paths) -> Config:
        return load_config(self.config_file or paths.config_file, required=bool(self.config_file))

    def refuse_config_inside(self, workspace: str, paths: Paths) -> None:
        if self.config_file:
            refuse_config_inside(self.config_file, workspace, paths)

    def inspector(self, plane: str) -> Inspector | None:
        return schemas.inspector(plane) if self.strict else None


class _Core(NamedTuple):
    """The parts that every service and plane is built on."""

    settings: Settings
    log_file: LogFile
    log: AuditLog
    state: State
    dispatcher: Dispatcher
    registry: Registry


class _Services(NamedTuple):
    """The services that the planes and the upkeep use."""

    workspaces: Workspaces
    daemon_access: DaemonAccess
    sandbox_watch: SandboxWatch
    terminals: Terminals
    grants: Grants
    memories: Memories
    agents: Agents
    checks: Checks
    writer: Writer
    history: History
    merge_and_discard: MergeAndDiscard
    networks: Networks


class _Tcp(NamedTuple):
    """The loopback listener for stock Nebula clients, with `--nebula-tcp`."""

    endpoint: TcpEndpoint
    listener: Listener


def serve(options: Options, on_ready: Callable[[Status], None]) -> None:
    """Serve until a signal or `gatewayd stop`."""
    paths = Paths()
    config = options.load_config(paths)
    check_socket_path(paths.grant_directory("0" * 12).control_socket)
    for directory in (paths.state, paths.data):
        make_private_directory(directory)
    descriptors = allow_descriptors(_WANTED_DESCRIPTORS)
    heap.keep_compact()
    with daemon_lock(paths.state), inotify.Watch() as watch:
        paths = runtime_directory.paths_to_serve(paths)
        make_private_directory(paths.runtime)
        trio.run(_run, options, paths, config, descriptors, watch, on_ready)


async def _run(
    options: Options,
    paths: Paths,
    config: Config,
    descriptors: int,
    watch: inotify.Watch,
    on_ready: Callable[[Status], None],
) -> None:
    with _open_signals() as signals:
        async with _open_core(options, paths, config) as core:
            connections = Connections(core.log, descriptors)
            serving = trio.CancelScope()
            async with (
                _open_tcp(options, core) as tcp,
                _open_services(core, tcp, descriptors) as services,
                open_endpoints(core.log, connections) as endpoints,
            ):
                sockets = _Sockets(
                    options, core, services, tcp, connections, endpoints, serving, watch
                )
                with core.registry.observed_by(sockets), core.registry.observed_by(sockets.upkeep):
                    for directory in options.workspaces:
                        await services.workspaces.add(directory)
                    sockets.upkeep.open_missing()
                    sockets.open_spare()
                    await sockets.upkeep.restore()
                    core.log.info("daemon.started", version=__version__)
                    _save_options(paths, sockets.host.launched)
                    runtime_directory.note_served(paths)
                    options.supervision.report_ready()
                    on_ready(status_of(sockets.host, None))
                    with serving:
                        async with open_tasks(core.log) as tasks:
                            tasks.spawn("keeping the sockets in place", sockets.upkeep.run)
                            while await anext(signals) == signal.SIGHUP:
                                _reload_on_signal(sockets.host.reload)
                    endpoints.stop_all()
                    services.networks.stop()
                    with trio.move_on_after(DRAIN_SECONDS):
                        await core.dispatcher.drain()


def _open_signals() -> AbstractContextManager[AsyncIterator[int]]:
    """Receive SIGINT, SIGTERM and SIGHUP, and ignore those that come while the daemon stops.

    Trio would hand such a signal to the handler from before, and the default handler would kill a
    daemon that is stopping cleanly.
    """
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    for number in numbers:
        signal.signal(number, signal.SIG_IGN)
    return trio.open_signal_receiver(*numbers)


@asynccontextmanager
async def _open_core(options: Options, paths: Paths, config: Config) -> AsyncIterator[_Core]:
    port_file = stock_port_file(paths) if options.nebula_tcp else None
    more_own_places = [str(port_file)] if port_file else []
    clock = WallClock()
    settings = Settings(config, paths, more_own_places, by_systemd=options.supervision.by_our_unit)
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
                settings=settings,
                log_file=log_file,
                log=log,
                state=state,
                dispatcher=Dispatcher(settings, log_file, clock),
                registry=registry,
            )
        log.info("daemon.stopped")


@asynccontextmanager
async def _open_tcp(options: Options, core: _Core) -> AsyncIterator[_Tcp | None]:
    """Listen on loopback, if asked to. This comes early, because every pane is told the port."""
    if not options.nebula_tcp:
        yield None
        return
    endpoint = TcpEndpoint(core.settings.paths, core.registry.credentials)
    with ExitStack() as stack:
        listener = stack.enter_context(closing(await endpoint.listen(core.state)))
        stack.callback(endpoint.withdraw)
        stack.enter_context(core.registry.observed_by(endpoint))
        yield _Tcp(endpoint, listener)


@asynccontextmanager
async def _open_services(
    core: _Core, tcp: _Tcp | None, descriptors: int
) -> AsyncIterator[_Services]:
    """Start the services in order, each with those before it that it needs.

    Only the host of the check providers is given the dispatcher.
    """
    settings, _, log, state, dispatcher, registry = core
    common = settings, log, registry, state
    launcher = Launcher(settings.programs.require)
    port = tcp.endpoint.port if tcp else None
    hosts = HostPolicy(settings, state)
    net = NetPlane(dispatcher)
    async with (
        open_grant_processes(settings.paths, registry, log) as processes,
        open_folder_events() as events,
        open_notices(settings, log) as notices,
        open_networks(*common, hosts, launcher, notices, processes, net, descriptors) as networks,
        open_repositories(*common, launcher, events, notices) as repositories,
        open_history(settings, log, registry, repositories, notices) as history,
        open_sandbox_watch(
            settings, log, registry, repositories, events, notices, history
        ) as watch,
        open_sandboxes(
            *common, launcher, repositories, watch, history, networks, port
        ) as sandboxes,
        open_terminals(*common, launcher, repositories, sandboxes, watch, processes) as terminals,
        open_grants(*common, launcher, sandboxes, processes, terminals, history) as grants,
        open_memories(settings, log, registry.credentials.is_token) as memories,
        open_agents(
            *common, launcher, terminals, sandboxes, repositories, memories, watch, notices, history
        ) as agents,
        open_tasks(log) as providers,
        open_checks(
            ProviderServices(settings, log, dispatcher, registry, launcher, networks, providers),
            repositories,
        ) as checks,
        open_tasks(log) as merges,
    ):
        writer = Writer(settings.paths.state / "staged", checks.gate_write, history.before_write)
        merge_and_discard = MergeAndDiscard(
            settings, log, registry, repositories, agents, checks, history, merges
        )
        with registry.observed_by(memories):
            workspaces = Workspaces(*common, repositories, sandboxes, memories, history, hosts)
            await workspaces.restore()
            daemon_access = DaemonAccess(settings, log, registry, processes)
            yield _Services(
                workspaces=workspaces,
                daemon_access=daemon_access,
                sandbox_watch=watch,
                terminals=terminals,
                grants=grants,
                memories=memories,
                agents=agents,
                checks=checks,
                writer=writer,
                history=history,
                merge_and_discard=merge_and_discard,
                networks=networks,
            )


def _save_options(paths: Paths, launched: Launched) -> None:
    """Save the options, so that a daemon started on first use does not get a laxer config."""
    with suppress(OSError):  # A full disk must not keep the daemon from starting.
        write_private_file(paths.last_options, msgspec.json.encode(launched))


def _reload(options: Options, core: _Core, history: History) -> None:
    """Read the config again. A bad file is refused, and the old config stays."""
    try:
        config = options.load_config(core.settings.paths)
        core.settings.configure(config)
    except GatewayError as error:
        core.log.error("config.rejected", detail=str(error))
        error.args = (f"keeping the old config: {error}",)
        raise
    core.log_file.settings = config.log
    history.prune_now()
    core.log.info("config.reloaded")


def _reload_on_signal(reload: Callable[[], None]) -> None:
    try:
        reload()
    except GatewayError as error:
        with suppress(OSError):  # The signal may have meant that our terminal has gone.
            print(f"gatewayd: {error}", file=sys.stderr)


class _Sockets(GrantObserver):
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
        watch: inotify.Watch,
    ) -> None:
        settings, dispatcher = core.settings, core.dispatcher
        self._log, self._registry = core.log, core.registry
        self._options, self._paths = options, settings.paths
        self._services, self._tcp, self._endpoints = services, tcp, endpoints
        shared = (dispatcher, self._registry.credentials, connections)
        inspector = options.inspector
        self._pi = PiPlane(settings, *shared, services.writer, inspector("pi"))
        self._nebula = NebulaPlane(
            *shared, services.terminals, services.agents, inspector("nebula")
        )
        self._ee = EePlane(dispatcher, services.memories, inspector("ee"))
        self.upkeep = Upkeep(
            self._paths,
            self._log,
            self._registry,
            endpoints,
            services.daemon_access,
            services.terminals,
            self._open_missing,
            watch,
        )
        code = installation.code_digest()
        self.host = AdminServices(
            settings=settings,
            registry=self._registry,
            workspaces=services.workspaces,
            grants=services.grants,
            memories=services.memories,
            sandbox_watch=services.sandbox_watch,
            terminals=services.terminals,
            agents=services.agents,
            checks=services.checks,
            writer=services.writer,
            history=services.history,
            merge_and_discard=services.merge_and_discard,
            networks=services.networks,
            describe_pi=self._pi.describe,
            is_pi_bound=self._pi.is_bound,
            tcp_port=tcp.endpoint.port if tcp else None,
            port_file=tcp.endpoint.port_file if tcp else None,
            launched=Launched(
                config_file=str(options.config_file) if options.config_file else None,
                nebula_tcp=options.nebula_tcp,
                strict=options.strict,
                by_systemd=settings.by_systemd,
            ),
            stop=serving.cancel,
            reload=partial(_reload, options, core, services.history),
            examine=partial(
                health.examine,
                settings,
                self.upkeep,
                services.daemon_access,
                services.terminals,
                code,
            ),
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

    def _open_missing(self) -> dict[str, str]:
        """Open the sockets that are missing; the admin socket last, so if it answers, all do.

        Returns the reason for each workspace of which some socket could not be opened.
        """
        endpoints, paths = self._endpoints, self._paths
        make_private_directory(paths.runtime)
        endpoints.open_shared(paths.pi_socket, self._pi.serve)
        endpoints.open_shared(paths.nebula_socket, self._nebula.serve)
        if self._tcp:
            endpoints.open_shared(Path("tcp"), self._nebula.serve, self._tcp.listener)
        self._services.daemon_access.install_commands()
        unopened = {}
        for grant in self._registry.grants():
            try:
                self._registry.open(grant)
            except (GatewayError, HostError) as error:  # One workspace must not stop the others.
                unopened[grant.workspace.path] = str(error)
                if grant.workspace.path not in self.upkeep.unopened:
                    self._log.report_fault(f"opening the sockets of {grant.workspace.path}", error)
        endpoints.open_for(None, paths.admin_socket, partial(self._admin.serve, None))
        return unopened

    def open_spare(self) -> None:
        """Open a second admin socket in the state directory, which a logout does not remove.

        If that directory cannot hold a socket, `stop` still works, by the pid in the lock.
        """

        async def serve(connection: Connection) -> None:
            if not self._paths.admin_socket.exists():  # The command is about to need the others.
                with suppress(OSError, HostError):
                    self.upkeep.reopen()
            await self._admin.serve(None, connection)

        with suppress(OSError, HostError):
            self._endpoints.open_for(None, self._paths.spare_admin_socket, serve)
