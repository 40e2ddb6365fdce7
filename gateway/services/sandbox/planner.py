"""The planning of a sandbox: from a grant's rules to mounts, variables and limits."""

import os
import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import trio

from gateway.core.authority import Authority
from gateway.core.config import AgentKind
from gateway.core.errors import Refused
from gateway.core.registry import Registry
from gateway.core.settings import Settings
from gateway.core.state import State
from gateway.core.tasks import both
from gateway.core.text import CONTROL_CHARACTER, listed, readable
from gateway.services.repo import for_sandboxes
from gateway.services.repo.for_sandboxes import GitPart
from gateway.services.repo.service import Repositories
from gateway.services.sandbox import private
from gateway.services.sandbox.followed_files import Followed
from gateway.services.sandbox.host_files import HostFiles
from gateway.services.sandbox.mount_limit import is_crowded
from gateway.services.sandbox.project_settings import with_private_settings
from gateway.services.sandbox.protection import (
    ProtectedPaths,
    Protection,
    Search,
    untracked_among,
    with_submodule_pointers,
)
from gateway.services.sandbox.shell_access import nearest_mount
from gateway.services.sandbox.tree import RootAccess, folders_above, mount_tree
from gateway.system import installation
from gateway.system.launcher import Launcher
from gateway.system.paths import is_within
from gateway.system.reasons import Reason
from gateway.system.sandbox import Limits, Mount, Sandbox, guarded, hidden

_MAX_NAMED = 4


class Plan(NamedTuple):
    """A sandbox's description, and what was learned on the way to it."""

    sandbox: Sandbox
    search: Search | None  # None unless the whole root was searched.
    writes_root: bool
    followed: Followed
    masked: list[str]  # The secrets that read as empty, relative to the root.


class Planner:
    """The planner of the mounts, variables and limits of a grant's sandbox."""

    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        state: State,
        launcher: Launcher,
        repositories: Repositories,
    ) -> None:
        self._settings, self._paths = settings, settings.paths
        self._host_files = HostFiles(settings, registry)
        self._launcher, self._repositories = launcher, repositories
        self._protected = ProtectedPaths(state, repositories)
        self._home = str(Path.home())

    async def plan(
        self, authority: Authority, environ: Mapping[str, str], kind: AgentKind | None
    ) -> Plan:
        """The allowed variables come from `environ`. An agent's `kind` adds its own needs."""
        grant, rules, root = authority.grant, authority.rules, authority.root.path
        if is_within(os.path.realpath(self._home), root):
            raise Refused(
                Reason.SANDBOX_UNAVAILABLE,
                f"{root} holds your home directory, so a sandbox would hide nothing; "
                "use a project's folder as the workspace",
            )
        access = RootAccess.of(root, rules)
        await self._launcher.require_sandbox()
        git = await self._repositories.for_sandbox(
            authority, sees_whole_root=root in access.readable
        )
        search, host = await both(
            partial(self._protected.find, authority, access.readable),
            partial(self._host_files.plan, authority, environ, kind, git.programs),
        )
        protected = await self._to_protect(authority, search, git)
        tracked = await self._repositories.tracked_paths(authority) if is_crowded(protected) else []
        tree = await trio.to_thread.run_sync(
            mount_tree, access, protected, git.directories, tracked
        )

        root_mounts = tree.mounts
        if kind and kind.project_writable:
            stores = private.stores_of(self._paths, grant, rules)
            root_mounts = await trio.to_thread.run_sync(
                with_private_settings, root_mounts, kind, root, stores, host.followed
            )
        is_traced = bool(git.directories and protected.read_only and rules.may_commit)
        env = host.env | for_sandboxes.environment(grant, git, tree.masked, traced=is_traced)
        users_git = [m.path for m in git.directories if m.kind == "write" and not m.source]
        self._settings.writable.remember([*host.shared, *users_git])
        mounts, pinned = _with_installation_read_only(
            host.mounts + git.other_mounts + root_mounts, [root, *host.shared]
        )
        mounts += _masks(mounts, [*authority.policy.own_places, *self._key_files()])
        mounts.append(Mount("read", str(self._paths.api)))
        mounts.append(Mount("read", str(grant.directory.path), guarded=True))
        limits = Limits(rules.max_processes, rules.shared_memory_mb << 20)
        notices = [*_notices_of_masks(tree.masked), *tree.notices, *host.notices, *git.notices]
        has_host_network = rules.network and not rules.is_filtered
        sandbox = Sandbox(
            mounts,
            env,
            network=has_host_network,
            pinned=sorted({*tree.pinned, *pinned}),
            limits=limits,
            notices=notices,
        )
        return Plan(
            sandbox,
            search=search if root in access.readable else None,
            writes_root=bool(access.writable),
            followed=host.followed,
            masked=tree.masked,
        )

    def _key_files(self) -> list[str]:
        files = (key.file for key in self._settings.config.keys.values() if key.file)
        return [os.path.realpath(os.path.expanduser(file)) for file in files]

    async def _to_protect(self, authority: Authority, search: Search, git: GitPart) -> Protection:
        root, paths = authority.root.path, search.protection.read_only
        secrets = [p for p in search.protection.secrets if not authority.rules.allows_secret(p)]
        search = search._replace(protection=search.protection._replace(secrets=secrets))
        if git.is_private and git.directories and paths:
            tracked = await self._repositories.index_entries(authority.grant, paths)
            paths = await trio.to_thread.run_sync(untracked_among, root, paths, tracked)
            search = search._replace(protection=search.protection._replace(read_only=paths))
        if search.repositories in ([], [root]):
            return search.protection
        return await trio.to_thread.run_sync(with_submodule_pointers, root, search)


def _notices_of_masks(masked: list[str]) -> list[str]:
    if not masked:
        return []
    names = [CONTROL_CHARACTER.sub("?", readable(path)) for path in masked[:_MAX_NAMED]]
    return [
        f"hiding {listed([*names, *masked[_MAX_NAMED:]], _MAX_NAMED)}. To let one in, add "
        f"`--allow-secret {shlex.quote(names[0][:200])}`, or set `allow_secrets` for the workspace"
    ]


def _with_installation_read_only(
    mounts: list[Mount], areas: list[str]
) -> tuple[list[Mount], list[str]]:
    """Make gatewayd's own files in the writable `areas` read-only.

    Returns the new mounts, and the folders to pin.
    """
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
    """Whether the mounts let a sandbox write the host's own file at the real `path`."""
    nearest = nearest_mount(mounts, path)
    return nearest is not None and nearest.kind == "write" and not nearest.source


def _masks(mounts: list[Mount], places: Sequence[str]) -> list[Mount]:
    """The mounts that hide those of `places` that some mount would show."""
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
