"""From a grant to the description of its sandbox."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import trio

import gateway
from gateway.core.authority import Authority
from gateway.core.errors import Refused
from gateway.core.gate import Gate
from gateway.core.grants import Grant, Tally
from gateway.core.registry import Registry
from gateway.core.state import State
from gateway.services.sandbox import private, toolchains, tree
from gateway.services.sandbox.git_identity import write_git_config
from gateway.services.sandbox.protection import Protection, find_protected
from gateway.system.paths import Paths, is_within
from gateway.system.private_files import remove_folders
from gateway.system.sandbox import Mount, Sandbox, hidden, system_mounts
from gateway.system.sandbox_probe import Probe

_URL_WITH_PASSWORD = re.compile(r"://[^/\s]*@")
_NAMES_CERTIFICATES = re.compile(r"CERT|CA_BUNDLE|CAINFO")


def own_installation() -> list[str]:
    """What the `gatewayd` command needs in order to run."""
    home = str(Path.home())
    prefixes = sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)
    needed = [p for prefix in prefixes for p in toolchains.installation(f"{prefix}/bin", home)]
    needed += toolchains.for_path(os.path.dirname(sys.executable), home, ())
    return [*needed, os.path.dirname(gateway.__file__)]


def _folders_above(protected: Protection, root: str, writable: list[str]) -> list[str]:
    """Renaming one would carry a protected path to where the next launch does not look."""
    above = {str(up) for paths in protected for path in paths for up in Path(root, path).parents}
    return sorted(f for f in above if any(f != w and is_within(f, w) for w in writable))


class Planner:
    def __init__(self, gate: Gate, registry: Registry, state: State, paths: Paths) -> None:
        self._gate, self._registry, self._state, self._paths = gate, registry, state, paths
        self.probe = Probe()
        self.home = str(Path.home())

    async def plan(
        self,
        authority: Authority,
        environ: Mapping[str, str],
        extra: Sequence[Mount] = (),
        pass_env: Sequence[str] = (),
    ) -> Sandbox:
        """`environ` is where the allowed variables, and the PATH, are taken from."""
        grant, root = authority.grant, authority.grant.root.path
        if is_within(os.path.realpath(self.home), root):
            raise Refused(
                "sandbox_unavailable",
                f"{root} holds your home directory, so a sandbox would hide nothing; "
                "use a project's folder as the workspace",
            )
        of_root = tree.root_mounts(grant)
        await self.probe.require_sandbox()
        env = self._environment(grant, environ, pass_env)
        protected = await find_protected(authority.policy, grant.root, self._state)
        env["GIT_CONFIG_SYSTEM"] = await write_git_config(grant, self.home, protected.secrets)

        mounts = system_mounts() + await trio.to_thread.run_sync(self._tool_mounts, grant, env)
        mounts += self._masks(mounts, [*self._registry.owners, f"{self.home}/.ssh"], but=root)
        mounts += [*private.private_mounts(self._paths, grant, self.home), *extra]
        mounts += self._profile_mounts(grant) + of_root
        readable, writable = tree.scope(grant)
        for path in (f"{root}/{path}" for path in protected.read_only):
            mounts += tree.guarded(path) if any(is_within(path, w) for w in writable) else []
        for path in (f"{root}/{path}" for path in protected.secrets):
            mounts += [Mount("hide-file", path)] * any(is_within(path, r) for r in readable)
        for path in (f"{root}/{path}" for path in protected.unlisted):
            mounts += [Mount("hide-folder", path)] * any(is_within(path, r) for r in readable)
        mounts += self._masks(mounts, authority.policy.own_places)
        mounts += [Mount("read", str(self._paths.api)), Mount("read", str(grant.directory.path))]
        network = grant.rules.network
        return Sandbox(mounts, env, network, _folders_above(protected, root, writable))

    def _environment(
        self, grant: Grant, environ: Mapping[str, str], also: Sequence[str]
    ) -> dict[str, str]:
        usual, asked = self._gate.config.sandbox.pass_env, (*grant.rules.pass_env, *also)
        env = {
            name: value
            for name, value in environ.items()
            if any(fnmatchcase(name, pattern) for pattern in asked)
            or (any(fnmatchcase(name, p) for p in usual) and not _URL_WITH_PASSWORD.search(value))
        }
        # uv warns at each install that it cannot link from its cache, which is another mount.
        return env | {"HOME": self.home, "UV_LINK_MODE": "copy", **grant.rules.env}

    def _tool_mounts(self, grant: Grant, env: Mapping[str, str]) -> list[Mount]:
        agents_write = [*self._registry.owners, grant.root.path, *self._paths.own]
        paths = toolchains.for_path(env.get("PATH", ""), self.home, agents_write)
        paths += [os.path.expanduser(path) for path in self._gate.config.sandbox.toolchains]
        paths += [v for k, v in env.items() if _NAMES_CERTIFICATES.search(k) and v.startswith("/")]
        paths = [p for p in paths if not any(is_within(p, place) for place in agents_write)]
        paths += [path for path in own_installation() if not is_within(path, grant.root.path)]
        return [Mount("read", path) for path in toolchains.outermost(paths, self.home)]

    def _profile_mounts(self, grant: Grant) -> list[Mount]:
        profile = grant.rules
        mounts = [Mount("read", os.path.expanduser(path)) for path in profile.mounts]
        mounts += [Mount("write", os.path.expanduser(path)) for path in profile.writable_mounts]
        return [mount for mount in mounts if os.path.exists(mount.path)]

    def _masks(self, mounts: list[Mount], places: Sequence[str], but: str = "") -> list[Mount]:
        """Hide those of `places` that some mount would show."""
        shown = [m for m in mounts if m.kind in ("read", "write") and not m.source]
        masks = []
        for place in filter(os.path.exists, places):
            for mount in (m for m in shown if place != but and is_within(place, m.path)):
                masks.append(hidden(place))
                # Renaming a folder above it would carry it out from under the next mask.
                between = [str(p) for p in Path(place).parents if is_within(str(p), mount.path)]
                for folder in between[:-1] if mount.kind == "write" else ():
                    masks += tree.guarded(folder, write=True)
        return masks

    def is_current(self, sandbox: Sandbox) -> bool:
        """Whether a plan can be launched again: a mask on an absent path would create it."""
        return all(os.path.lexists(m.path) for m in sandbox.mounts if m.guarded or "hide" in m.kind)

    async def close_with(self, grant: Grant) -> Tally:
        tmp = private.tmp_of(self._paths, grant)
        if tmp.exists():
            await trio.to_thread.run_sync(remove_folders, [tmp])
        return Tally()

    async def sweep(self) -> None:
        """Remove the /tmp of grants that ended while no daemon was running."""
        folders = (self._paths.cache / "tmp").glob("*")
        ended = [folder for folder in folders if not self._registry.by_key(folder.name)]
        if ended:
            await trio.to_thread.run_sync(remove_folders, ended)
