"""From a grant to the description of its sandbox."""

import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec
import trio

from gateway.core.authority import Authority
from gateway.core.config import AgentKind
from gateway.core.errors import Refused
from gateway.core.registry import Registry
from gateway.core.rules import Rules
from gateway.core.settings import Settings
from gateway.core.state import State
from gateway.services.repo.service import Repositories
from gateway.services.sandbox import private
from gateway.services.sandbox.crowding import is_crowded
from gateway.services.sandbox.protection import ProtectedPaths
from gateway.services.sandbox.tree import Reach, folders_above, mount_tree
from gateway.system import installation, toolchains
from gateway.system.launcher import Launcher
from gateway.system.paths import is_within
from gateway.system.sandbox import Limits, Mount, Sandbox, guarded, hidden

_URL_WITH_PASSWORD = re.compile(r"://[^/\s]*@")
_NAMES_CERTIFICATES = re.compile(r"CERT|CA_BUNDLE|CAINFO")


class Planner:
    """It decides the mounts, variables and limits of a grant's sandbox."""

    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        state: State,
        launcher: Launcher,
        repositories: Repositories,
    ) -> None:
        self._settings, self._paths, self._registry = settings, settings.paths, registry
        self._launcher, self._repositories = launcher, repositories
        self._protected = ProtectedPaths(state, repositories)
        self._home = str(Path.home())

    async def plan(
        self, authority: Authority, environ: Mapping[str, str], kind: AgentKind | None
    ) -> Sandbox:
        """The allowed variables come from `environ`. An agent's `kind` adds its own needs."""
        grant, rules, root = authority.grant, authority.rules, authority.root.path
        if is_within(os.path.realpath(self._home), root):
            raise Refused(
                "sandbox_unavailable",
                f"{root} holds your home directory, so a sandbox would hide nothing; "
                "use a project's folder as the workspace",
            )
        reach = Reach.of(root, rules)
        await self._launcher.require_sandbox()
        protected = await self._protected.find(authority, reach.readable)
        git = self._repositories.sandbox_mounts(authority) if root in reach.readable else []
        tracked = await self._repositories.tracked_paths(authority) if is_crowded(protected) else []
        tree = await trio.to_thread.run_sync(mount_tree, reach, protected, git, tracked)

        env = self._environment(rules, environ, kind)
        env |= await self._repositories.sandbox_environment(authority, tree.masked)
        owners = list(self._registry.owners)
        mounts = await trio.to_thread.run_sync(self._base_mounts, root, owners, env)
        outside = [*(_agent_state_mounts(kind) if kind else ()), *_profile_mounts(rules)]
        self._settings.writable.remember(m.path for m in (*outside, *git) if m.kind == "write")
        mounts += [*private.private_mounts(self._paths, grant, self._home), *outside, *tree.mounts]
        areas = [root, *(mount.path for mount in outside if mount.kind == "write")]
        mounts, pinned = _with_installation_read_only(mounts, areas)
        mounts += _masks(mounts, authority.policy.own_places)
        mounts.append(Mount("read", str(self._paths.api)))
        mounts.append(Mount("read", str(grant.directory.path), guarded=True))
        limits = Limits(rules.max_processes, rules.shared_memory_mb << 20)
        return Sandbox(
            mounts, env, rules.network, sorted({*tree.pinned, *pinned}), limits, tree.notices
        )

    def _environment(
        self, rules: Rules, environ: Mapping[str, str], kind: AgentKind | None
    ) -> dict[str, str]:
        usual = self._settings.config.sandbox.pass_env
        asked = (*rules.pass_env, *(kind.pass_env if kind else ()))
        env = {
            name: value
            for name, value in environ.items()
            if any(fnmatchcase(name, pattern) for pattern in asked)
            or (any(fnmatchcase(name, p) for p in usual) and not _URL_WITH_PASSWORD.search(value))
        }
        # uv warns at each install that it cannot link from its cache, which is another mount.
        env |= {"HOME": self._home, "UV_LINK_MODE": "copy", **rules.env}
        if kind and (moved := os.environ.get(kind.state_variable)):
            env[kind.state_variable] = os.path.abspath(moved)
        return env

    def _base_mounts(self, root: str, workspaces: list[str], env: Mapping[str, str]) -> list[Mount]:
        forks = (f"{workspace}-worktrees" for workspace in workspaces)
        agents_write = [*workspaces, *forks, root, *self._paths.own]
        tools = toolchains.for_path(env.get("PATH", ""), self._home, agents_write)
        tools += [os.path.expanduser(path) for path in self._settings.config.sandbox.toolchains]
        tools += [v for k, v in env.items() if _NAMES_CERTIFICATES.search(k) and v.startswith("/")]
        tools = [p for p in tools if not any(is_within(p, place) for place in agents_write)]
        tools += [path for path in installation.needed_paths() if not is_within(path, root)]
        closed = [*(path for path in workspaces if path != root), f"{self._home}/.ssh"]
        return toolchains.base_mounts(tools, self._home, closed)


def _profile_mounts(rules: Rules) -> list[Mount]:
    mounts = [Mount("read", path) for path in rules.mounts]
    mounts += [Mount("write", path) for path in rules.writable_mounts]
    return [mount for mount in mounts if os.path.exists(mount.path)]


def _agent_state_mounts(kind: AgentKind) -> list[Mount]:
    places = [os.path.expanduser(place) for place in kind.state]
    if moved := os.environ.get(kind.state_variable):
        places = [os.path.abspath(moved) + "/"]
    mounts = []
    for place in places:
        if place.endswith("/"):  # Made now, so that a first login is kept too.
            os.makedirs(place, 0o700, exist_ok=True)
        if os.path.exists(place):
            mounts.append(Mount("write", place.rstrip("/")))
            mounts += [m for name in kind.state_read_only for m in guarded(place + name)]
    return mounts


def _with_installation_read_only(
    mounts: list[Mount], areas: list[str]
) -> tuple[list[Mount], list[str]]:
    """With gatewayd's own files in the writable `areas` read-only; and the folders to pin."""
    pinned = []
    for area in areas:
        real_area = os.path.realpath(area)
        for real in installation.protected_inside(real_area):
            path = area + real.removeprefix(real_area)
            mounts = [
                msgspec.structs.replace(mount, kind="read")
                if mount.kind == "write" and is_within(mount.path, path)
                else mount
                for mount in mounts
            ]
            if _is_writable(mounts, path) and os.path.exists(real):
                mounts.append(Mount("read", path, "" if real == path else real, guarded=True))
                pinned += folders_above([real], [real_area])
    return mounts, pinned


def _is_writable(mounts: list[Mount], path: str) -> bool:
    """Whether the real `path` is. The nearest mount decides, and of two at one place the later."""
    above = [mount for mount in reversed(mounts) if is_within(path, mount.path)]
    nearest = max(above, key=lambda mount: len(mount.path), default=None)
    return nearest is not None and nearest.kind == "write" and not nearest.source


def _masks(mounts: list[Mount], places: Sequence[str]) -> list[Mount]:
    """Hide those of `places` that some mount would show."""
    shown = [m.path for m in mounts if m.kind in ("read", "write") and not m.source]
    masks = []
    for place in filter(os.path.exists, places):
        if any(is_within(place, path) for path in shown):
            masks.append(hidden(place))
            # Renaming a folder above it would carry it out from under the next mask.
            for folder in map(str, Path(place).parents):
                if folder not in shown and _is_writable(mounts, folder):
                    masks += guarded(folder, write=True)
    return masks
