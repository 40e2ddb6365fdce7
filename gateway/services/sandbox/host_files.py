"""What a sandbox is given of the machine beyond its root.

That is the system, the profile's mounts, toolchains and the programs on the PATH, environment
variables, and an agent's own files.
"""

import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import trio

from gateway.core.authority import Authority
from gateway.core.config import Action, AgentKind
from gateway.core.registry import Registry
from gateway.core.rules import Rules
from gateway.core.settings import Settings
from gateway.services.sandbox import agent_files, host_secrets, interpreters, private
from gateway.services.sandbox.followed_files import Followed
from gateway.services.sandbox.host_view import MAX_LINKS_FOLLOWED, HostView, is_usable
from gateway.services.sandbox.stores import Stores
from gateway.services.sandbox.tool_settings import ToolSettings
from gateway.system import credential_filter, installation, toolchains
from gateway.system.paths import is_within
from gateway.system.sandbox import Mount
from gateway.system.system_mounts import is_system

_URL_WITH_PASSWORD = re.compile(r"://[^/\s]*@")
_NAMES_CERTIFICATES = re.compile(r"CERT|CA_BUNDLE|CAINFO")
_NAMES_PROXY = re.compile(r"(?i)^(https?|all)_proxy$")  # An agent cannot reach its model without.
_NAMES_REGISTRY = re.compile(r"(?i)INDEX|REGISTRY|GOPROXY")
# The variables that name a toolchain's prefix, and those that name a version manager's folder.
_PREFIXES = ("JAVA_HOME", "GOROOT", "CONDA_PREFIX", "VIRTUAL_ENV")
_MANAGERS = ("PYENV_ROOT", "RBENV_ROOT", "RUSTUP_HOME", "ASDF_DIR", "ASDF_DATA_DIR", "VOLTA_HOME")
_NVM_PARTS = ("versions", "alias", "nvm.sh", "nvm-exec")


class HostPart(NamedTuple):
    """The part of a sandbox's description that does not depend on its root's files."""

    mounts: list[Mount]
    env: dict[str, str]
    shared: list[str]  # The user's own places that the sandbox can write.
    notices: list[str]
    followed: Followed


class HostFiles:
    """The planner of what a sandbox is shown of the system, toolchains and the user's home."""

    def __init__(self, settings: Settings, registry: Registry) -> None:
        self._settings, self._paths, self._registry = settings, settings.paths, registry
        self._home = str(Path.home())

    async def plan(
        self,
        authority: Authority,
        environ: Mapping[str, str],
        kind: AgentKind | None,
        programs: Sequence[str],
    ) -> HostPart:
        """`programs` are the absolute paths that Git's hooks and filters name."""
        workspaces = list(self._registry.owners)
        view = HostView(self._settings, self._home, authority.root.path, workspaces)
        return await trio.to_thread.run_sync(self._plan, view, authority, environ, kind, programs)

    def _plan(
        self,
        view: HostView,
        authority: Authority,
        environ: Mapping[str, str],
        kind: AgentKind | None,
        programs: Sequence[str],
    ) -> HostPart:
        rules, grant = authority.rules, authority.grant
        env = self._environment(rules, environ, kind)
        chosen = [*rules.mounts, *rules.writable_mounts]
        path_entries = toolchains.path_entries(env.get("PATH", ""))
        reads_all = Action.FILES_READ in rules.actions and not rules.read
        main_checkout = grant.workspace.path if reads_all else None

        view.put_system()
        for mount in private.private_mounts(self._paths, grant, self._home):
            view.put(mount)
        _show_profile_mounts(view, rules, reads_all=reads_all)
        folder = private.stores_of(self._paths, grant, rules)
        hidden_key = env.get(agent_files.CLAUDE_KEY_VARIABLE) if rules.is_filtered else None
        agent = agent_files.AgentFiles(view, kind or AgentKind(), folder, hidden_key)
        agent.show(environ)
        settings = ToolSettings(view, environ, env)
        stores = Stores(view, folder, environ, chosen, settings.texts)
        self._show_toolchains(view, stores, env, path_entries)
        interpreters.show_for_root(view, path_entries)
        _show_writable_path_entries(view, path_entries, main_checkout)
        interpreters.show_programs(view, programs, main_checkout)
        stores.show_caches(path_entries)
        stores.show_pnpm_store()
        settings.show(private.home_of(self._paths, grant), chosen)
        env = stores.env | agent.login_variables | env | agent.env
        return HostPart(
            mounts=view.mounts(),
            env=env,
            shared=view.shared,
            notices=view.notices(),
            followed=agent.followed,
        )

    def _environment(
        self, rules: Rules, environ: Mapping[str, str], kind: AgentKind | None
    ) -> dict[str, str]:
        usual = self._settings.config.sandbox.pass_env
        asked = (*rules.pass_env, *(kind.pass_env if kind else ()))
        env = {}
        for name, value in environ.items():
            if any(fnmatchcase(name, pattern) for pattern in asked):
                env[name] = value
            elif any(fnmatchcase(name, pattern) for pattern in usual):
                if _NAMES_REGISTRY.search(name):
                    if len(value) <= credential_filter.MAX_LINE:
                        env[name] = credential_filter.scrub_urls(value)
                elif not _URL_WITH_PASSWORD.search(value) or (kind and _NAMES_PROXY.search(name)):
                    env[name] = value
        # uv warns at each install that it cannot link from its cache, which is another mount.
        return env | {"HOME": self._home, "UV_LINK_MODE": "copy", **rules.env}

    def _show_toolchains(
        self, view: HostView, stores: Stores, env: Mapping[str, str], path_entries: list[str]
    ) -> None:
        named = {name: toolchains.normalized(v) for name, v in env.items() if is_usable(v)}
        folders = [os.path.expanduser(path) for path in self._settings.config.sandbox.toolchains]
        folders += [named[name] for name in _MANAGERS if name in named]
        folders += [f"{named['NVM_DIR']}/{part}" for part in _NVM_PARTS if "NVM_DIR" in named]
        folders = [path for path in map(toolchains.normalized, folders) if os.path.exists(path)]
        entries = [*path_entries, *(f"{named[name]}/bin" for name in _PREFIXES if name in named)]
        closed = [*view.checkouts, *self._paths.own]
        agents_write = [*closed, *self._settings.writable.given()]
        tools = toolchains.for_path(":".join(entries), self._home, agents_write) + folders
        tools += [path for name, path in named.items() if _NAMES_CERTIFICATES.search(name)]
        tools = [path for path in tools if not any(is_within(path, place) for place in closed)]

        managed = list(stores.places.values())
        unmanaged = [path for path in tools if not any(is_within(path, m) for m in managed)]
        own = [path for path in installation.needed_paths() if not is_within(path, view.root)]
        for path in toolchains.outermost(unmanaged, self._home):
            view.show_tool(path)
        stores.show_managers(tools)
        for path in toolchains.outermost(own, self._home):
            view.show_tool(path, os.path.realpath(path), is_own=True)
        for path in sorted(set(tools) - set(unmanaged) - set(managed)):
            view.show_tool(path)
        for folder in folders:
            inside = view.resolve_inside(folder)
            if folder not in managed and (real := view.on_host(inside)) and not is_system(real):
                view.show_linked_tools(inside, agent_files.links_in(real, 2))


def _show_profile_mounts(view: HostView, rules: Rules, *, reads_all: bool) -> None:
    wanted = dict.fromkeys(rules.mounts, False) | dict.fromkeys(rules.writable_mounts, True)
    links = {}
    for path in sorted(wanted):  # Outer ones first, so that an inner one can lift a mask.
        if not os.path.isdir(path) and not os.path.isfile(path):
            if os.path.exists(path) and not view.settings.writable.can_be_swapped(path):
                view.put(Mount("write" if wanted[path] else "read", path))  # A socket, say.
            continue
        real = view.follow(path)
        inside = real and view.show(path, real, write=wanted[path])
        if not real or not inside or (reads_all and is_within(inside, view.root)):
            continue
        # To name a secret itself is the way to let it in.
        if not host_secrets.is_secret(view.settings.policy, real, path):
            links[inside] = view.mask_secrets(inside)
    for inside, found in links.items():
        view.show_link_targets(inside, found)


def _show_writable_path_entries(
    view: HostView, entries: list[str], main_checkout: str | None
) -> None:
    """Show the part of the PATH that leads through places where agents can write.

    The programs of those `entries` are made to work, as far as no agent chose where they lead.
    """
    # What this sandbox is about to be given counts too, so that its symlinks are recorded in time.
    writable = [*view.checkouts, *view.settings.writable.given(), *view.shared]
    links: list[str] = []
    for entry in entries:
        if not os.path.isdir(entry) or view.is_off_limits(os.path.realpath(entry)):
            continue
        if not any(map(view.is_in_checkout, toolchains.spellings(entry))):
            if view.settings.writable.holding(entry) and view.follow(entry):
                for part in toolchains.installation(entry, view.home):
                    view.show_tool(part)
            if view.has(entry):
                links += toolchains.unfollowed_links(entry, writable)
        elif not view.has(entry) and not (
            main_checkout and interpreters.show_environment(view, f"{entry}/any", main_checkout)
        ):
            view.note_missing(entry, "agents can write it, though it is on the PATH")
    for link in links[:MAX_LINKS_FOLLOWED]:
        if os.path.isfile(link) and os.access(link, os.X_OK):
            _show_linked_program(view, link)


def _show_linked_program(view: HostView, link: str) -> None:
    real = view.follow(link, quietly=True)
    if real and not host_secrets.is_secret(view.settings.policy, real):
        if not view.is_in_checkout(real) and not is_system(real):
            for part in toolchains.toolchain_of(real, view.home):
                view.show_tool(part)
        if not view.has(link) and not view.is_off_limits(real):
            view.show(link, real)
    interpreters.show_recognised(view, link)
