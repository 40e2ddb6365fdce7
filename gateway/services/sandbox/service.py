"""The sandbox service: the launch plans with which a grant's programs start."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

import gateway
from gateway.core.audit import AuditLog
from gateway.core.authority import Authority
from gateway.core.config import Action
from gateway.core.errors import Denied, GatewayError, Refused, Rule
from gateway.core.grants import Grant
from gateway.core.registry import GrantObserver, Registry
from gateway.core.settings import Settings
from gateway.core.state import State
from gateway.core.tasks import Tasks, open_tasks
from gateway.services.history.service import History
from gateway.services.network.service import Networks
from gateway.services.repo import layout
from gateway.services.repo.service import Repositories
from gateway.services.sandbox import private, shell_access
from gateway.services.sandbox.briefing import write_briefing
from gateway.services.sandbox.planner import Planner
from gateway.services.sandbox.shell_access import ShellAccess
from gateway.services.sandbox.watch import SandboxWatch
from gateway.system.errors import HostError
from gateway.system.launcher import Launcher
from gateway.system.paths import GRANT_DIR_VARIABLE, GRANT_KEY_VARIABLE, is_within
from gateway.system.private_files import make_private_directory
from gateway.system.reasons import Reason
from gateway.system.removal import remove_folder
from gateway.system.sandbox import LaunchPlan, Sandbox, Unconfined

TERMINAL_TYPE = "tmux-256color"
_TERMINAL_PREFIXES = ("TMUX", "TERM_", "PEBREL_", "NEBULA_", "GATEWAYD_GRANT", "GATEWAYD_NEBULA")
_SET_BY_SHELLS = frozenset({"TERM", "PWD", "OLDPWD", "SHLVL", "COLUMNS", "LINES", "_"})


def without_terminal(environ: Mapping[str, str]) -> dict[str, str]:
    """`environ` without the variables that describe the terminal that it comes from."""
    return {
        name: value
        for name, value in environ.items()
        if name not in _SET_BY_SHELLS and not name.startswith(_TERMINAL_PREFIXES)
    }


def start_directory(authority: Authority, cwd: str | None) -> str:
    """The real directory to start in: one in the grant's root or, unsandboxed, in any worktree."""
    root, is_trusted = authority.root.path, authority.rules.trusted
    if cwd is None:
        return root
    path = os.path.realpath(os.path.join(root, cwd.replace("\0", "?")))
    may_roam = is_trusted and layout.checkout_within(authority.grant.workspace.path, path)
    if not is_within(path, root) and not may_roam:
        raise Denied(
            Reason.OUTSIDE_WORKSPACE,
            f"{cwd} is outside {root} (rule: a grant's terminals start in its root); "
            "use a grant of that workspace",
            Rule("root", subject=cwd),
        )
    if path != root and not is_trusted:
        authority.require_read(os.path.relpath(path, root), directory=True)
    if not os.path.isdir(path):
        raise Refused(Reason.ACTION_FAILED, f"{cwd} is not a directory")
    return path


class Sandboxes(GrantObserver):
    """The service that plans each launch of a grant, and removes its /tmp when it ends."""

    def __init__(
        self,
        settings: Settings,
        log: AuditLog,
        registry: Registry,
        planner: Planner,
        watch: SandboxWatch,
        history: History,
        networks: Networks,
        tasks: Tasks,
        tcp_port: int | None,
    ) -> None:
        self._settings, self._paths, self._log = settings, settings.paths, log
        self._credentials, self._planner, self._tasks = registry.credentials, planner, tasks
        self._watch, self._history, self._tcp_port = watch, history, tcp_port
        self._networks = networks
        self._trash = self._paths.cache / "trash"
        self._removing = trio.CapacityLimiter(2)
        self._environments: dict[Grant, dict[str, str]] = {}  # Never stored: they hold keys.

    def remember_environment(self, grant: Grant, environ: Mapping[str, str]) -> None:
        """Keep the owner's environment from when the grant was made. Descendants use it too."""
        if not grant.ended:
            self._environments[grant] = without_terminal(environ)

    def environment_of(self, grant: Grant) -> dict[str, str]:
        """The environment that launches are planned from: a remembered one, or the daemon's."""
        known = (self._environments[each] for each in grant.lineage if each in self._environments)
        return next(known, None) or without_terminal(os.environ)

    async def plan_launch(
        self,
        authority: Authority,
        environ: Mapping[str, str],
        *,
        pane_id: int | None = None,
        agent_kind: str | None = None,
    ) -> LaunchPlan:
        """The plan for a launch: the grant's sandbox, or for a trusted grant its environment.

        A pane may begin to work at once, so for one this waits for the grant's first checkpoint.
        """
        authority.require(Action.TERMINAL)
        grant = authority.grant
        warnings = await self._history.before_work(grant) if pane_id is not None else []
        if authority.rules.trusted:
            if grant.record.agent_kind:  # We choose its program, and so the interpreter of that.
                environ = self._settings.programs.environment(environ)
            env = {**environ, **authority.rules.env}
            return Unconfined(env | self._grant_variables(grant, pane_id, env))
        kind = self._settings.config.kinds.get(agent_kind or grant.record.agent_kind or "")
        plan = await self._planner.plan(authority, environ, kind)
        await self._watch.before_launch(grant, plan)
        if kind:
            write_briefing(authority, plan.masked)
        sandbox = plan.sandbox
        if authority.rules.is_filtered:
            sandbox = await self._networks.confine(grant, sandbox, environ)
        elif authority.rules.hosts:  # With no network, it has no use for a key.
            sandbox = self._networks.without_keys(grant, sandbox)
        sandbox.notices.extend(warnings)
        shell_access.note_mounts(grant, sandbox.mounts)
        sandbox.env.update(self._grant_variables(grant, pane_id, sandbox.env))
        private.clear_mount_points(sandbox.mounts)
        return sandbox

    async def explain_shell(
        self, authority: Authority, operation: str, path: str, *, is_running: bool
    ) -> ShellAccess | None:
        """What the grant's sandboxes can do with `path` or, if none runs, a new one could.

        None if the grant gets no shell.
        """
        if Action.TERMINAL not in authority.rules.actions:
            return None
        if authority.rules.trusted:
            return ShellAccess(allowed=True, rule="it has no sandbox")
        launches = shell_access.noted_mounts(authority.grant) if is_running else []
        if not launches:
            kind = self._settings.config.kinds.get(authority.grant.record.agent_kind or "")
            try:
                plan = await self._planner.plan(
                    authority, self.environment_of(authority.grant), kind
                )
            except (GatewayError, HostError):
                return None
            launches = [plan.sandbox.mounts]
        root = authority.root.path
        return max(shell_access.decide(mounts, root, operation, path) for mounts in launches)

    def prepare_relaunch(self, sandbox: Sandbox) -> bool:
        """Prepare an earlier plan for another launch.

        False if a masked or guarded path has gone, since a mask on an absent path would create it.
        """
        if not all(
            os.path.lexists(m.path) for m in sandbox.mounts if m.guarded or "hide" in m.kind
        ):
            return False
        private.clear_mount_points(sandbox.mounts)
        return True

    def _grant_variables(
        self, grant: Grant, pane_id: int | None, env: Mapping[str, str]
    ) -> dict[str, str]:
        """The variables that tell a program which grant it has, and how to reach gatewayd."""
        token, command = self._credentials.token_of(grant), self._paths.command
        path = [str(command.parent), *env.get("PATH", os.defpath).split(":")]
        variables = {
            "PATH": ":".join(dict.fromkeys(path)),
            GRANT_KEY_VARIABLE: grant.record.key,
            "GATEWAYD_WORKSPACE": grant.workspace.path,
            "GATEWAYD_NEBULA_SOCKET": str(self._paths.nebula_socket),
            "GATEWAYD_NEBULA_TOKEN": token,
            "GATEWAYD_EE_SOCKET": str(grant.ee_socket),
            "GATEWAYD_CONTROL_SOCKET": str(grant.control_socket),
            "PEBREL_PROCESS_ID": str(os.getpid()),
            "PEBREL_HOOK_EXE": str(self._paths.hook),
            "NEBULA_HOOK_EXE": str(self._paths.hook),
        }
        if not grant.is_owner:
            variables[GRANT_DIR_VARIABLE] = str(grant.directory.path)
        if self._tcp_port:
            variables["PEBREL_RUNTIME_ENDPOINT"] = f"{self._tcp_port} {token}"
        if pane_id is not None:
            variables |= {"TERM": TERMINAL_TYPE, "TERM_PROGRAM": "pebrel"}
            variables["TERM_PROGRAM_VERSION"] = gateway.__version__
            for prefix in ("PEBREL_", "NEBULA_"):
                variables[prefix + "PANE_ID"] = str(pane_id)
                variables[prefix + "CLI"] = str(command)
                variables[prefix + "BIN_DIR"] = str(command.parent)
        return variables

    async def release(self, grant: Grant) -> None:
        self._environments.pop(grant, None)
        self._discard(private.tmp_of(self._paths, grant))

    def discard_homes(self, workspace: str) -> None:
        self._discard(self._paths.sandbox_homes(workspace))

    def _discard(self, folder: Path) -> None:
        """Remove a folder in the background, since an agent may have made it very large."""
        if folder.exists():
            with suppress(OSError):  # On a full disk it is removed where it is.
                make_private_directory(self._trash)
                folder = folder.rename(self._trash / folder.name)
            self._tasks.spawn(f"removing {folder}", self._remove, folder)

    async def _remove(self, folder: Path) -> None:
        async with self._removing:
            await remove_folder(self._settings.programs, str(folder))

    def sweep(self, registry: Registry) -> None:
        """Remove what the last daemon left: ended grants' /tmp, and its scratch folders."""
        places = self._trash, self._paths.cache / "tmp", self._paths.scratch
        for folder in [folder for place in places for folder in place.glob("*")]:
            is_in_use = folder.name.startswith(f"{os.getpid()}-")  # By an undo that is finishing.
            if not is_in_use and not registry.by_key(folder.name):
                self._discard(folder)


@asynccontextmanager
async def open_sandboxes(
    settings: Settings,
    log: AuditLog,
    registry: Registry,
    state: State,
    launcher: Launcher,
    repositories: Repositories,
    watch: SandboxWatch,
    history: History,
    networks: Networks,
    tcp_port: int | None,
) -> AsyncIterator[Sandboxes]:
    planner = Planner(settings, registry, state, launcher, repositories)
    async with open_tasks(log) as tasks:
        sandboxes = Sandboxes(
            settings, log, registry, planner, watch, history, networks, tasks, tcp_port
        )
        with registry.observed_by(sandboxes):
            sandboxes.sweep(registry)
            yield sandboxes
