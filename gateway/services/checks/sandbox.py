"""A provider's command line, sandbox and resource limits."""

import math
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec
import trio

from gateway.core.config import Config, ProviderSettings
from gateway.core.settings import Settings
from gateway.services.checks.asp import Limit
from gateway.services.checks.sanitize import Failure
from gateway.system import installation, process_trees, toolchains
from gateway.system.paths import is_within
from gateway.system.sandbox import Limits, Mount, Sandbox
from gateway.system.writable_places import WritablePlaces

SAMPLE_SECONDS = 0.25
_MIB = 1 << 20
_TOOLCHAIN_VARIABLES = ("PATH", "PYENV_ROOT", "PYENV_VERSION", "RUSTUP_HOME")
_USERS_RUFF_SETTINGS = "~/.config/ruff"


def enrolled(config: Config) -> dict[str, ProviderSettings]:
    """The enabled providers. The built-in ruff entry counts only where ruff is installed."""
    return {
        name: settings
        for name, settings in config.providers.items()
        if settings.enabled and (settings.ruff != "ruff" or shutil.which("ruff"))
    }


def _program(word: str, settings: ProviderSettings) -> str:
    """The path of a provider's program.

    A linter that is not found is no failure yet: it may be among the project's dependencies, and is
    needed only for some files.
    """
    if found := shutil.which(os.path.expanduser(word)):
        return os.path.abspath(found)
    if not settings.command and (settings.linter or settings.dependencies):
        return word
    raise Failure("missing", "health", f"{word} is not installed, or not on the daemon's PATH")


def _shipped(module: str, name: str, settings: ProviderSettings, **more: object) -> list[str]:
    """The command line of one of the providers in `gateway.providers`."""
    keys = "files", "settings_files", "project_files"
    told = msgspec.json.encode({key: getattr(settings, key) for key in keys} | more).decode()
    return [*installation.module_command(f"gateway.providers.{module}"), name, told]


def why_dropped(mount: str, closed: Sequence[str], writable: WritablePlaces) -> str | None:
    """Why an entry of `mounts` is left out. `closed` are as for `launch_of`."""
    path = os.path.expanduser(mount)
    real = os.path.realpath(path)
    if place := next((p for p in closed if is_within(path, p) or is_within(real, p)), None):
        return f"it is in {place}; a project's own folders go under `dependencies`"
    if not os.path.exists(path):
        return "it does not exist"
    if is_within(str(Path.home()), real) or real == "/tmp":
        return "it would show all of the home directory or /tmp"
    if writable.resolve(path)[1]:
        return "an agent may have chosen where it leads"
    return None


def launch_of(
    name: str,
    settings: ProviderSettings,
    host: Settings,
    closed: Sequence[str],
    project: Sequence[Mount],
) -> tuple[Sandbox, list[str]]:
    """A provider's sandbox and command line.

    `closed` are the workspaces and gatewayd's directories. `project` mounts its dependencies.
    """
    words = settings.command or settings.sarif or (settings.linter or settings.ruff,)
    program = _program(words[0], settings)
    home = str(Path.home())
    if settings.command and any(is_within(os.path.realpath(program), place) for place in closed):
        raise Failure(
            "missing-authority",
            "policy",
            f"{program} is in a workspace, where an agent could change it",
        )
    argv = [program, *words[1:], *settings.arguments]
    if not settings.command:
        if settings.sarif:
            module = "sarif"
        elif settings.linter:
            module = "linters"
        else:
            module = "ruff"
        root = project[0].path if project else None
        mounted = [os.path.relpath(mount.path, root) for mount in project[1:]]
        argv = _shipped(module, name, settings, command=argv, root=root, dependencies=mounted)

    env = {key: os.environ[key] for key in _TOOLCHAIN_VARIABLES if key in os.environ}
    path = f"{os.path.dirname(program)}:{env.get('PATH', '')}"
    tools = toolchains.for_path(path, home, [*closed, *host.writable.given()])
    named = [*host.config.sandbox.toolchains, *settings.mounts]
    if settings.ruff:
        named.append(_USERS_RUFF_SETTINGS)
    # A path is left out if an agent chose where it leads.
    tools += filter(host.targets.follow, map(os.path.expanduser, named))
    tools = [path for path in tools if not any(is_within(path, place) for place in closed)]
    tools += installation.needed_paths()
    if os.path.isabs(program) and not any(is_within(program, m.path) for m in project[1:]):
        tools.append(program)
    memory = settings.memory_mb * _MIB
    mounts = [Mount("scratch", path, size=memory) for path in {"/tmp", home} - {"/"}]
    mounts += [*toolchains.base_mounts(tools, home, closed), *project]
    env |= {"HOME": home, "XDG_CACHE_HOME": "/tmp/cache", "LANG": "C.UTF-8"} | settings.env
    # Memory is sampled. The kernel's limits count address space, which runtimes reserve freely.
    limits = Limits(shared_memory_bytes=memory, descriptors=settings.descriptors, core_files=False)
    return Sandbox(mounts, env, limits=limits), argv


def claimed_limits(settings: ProviderSettings) -> dict[Limit, int]:
    """The limits to declare to a provider: only those that are enforced as ASP means them."""
    wallclock = round(settings.wallclock_seconds * 1000)
    return {"wallclockMs": wallclock, "memoryMb": settings.memory_mb, "fd": settings.descriptors}


def enforced_limits(settings: ProviderSettings) -> dict[str, str]:
    """How each limit is kept, in words for `host/status`."""
    budget = _cpu_budget(settings)
    return {
        "wallclockMs": "enforced",
        "fd": "enforced for each process",
        "memoryMb": "sampled, as what its processes hold together",
        "cpuPct": f"not enforced as a rate (no cgroup); sampled as {budget:g} s a request",
    }


def _cpu_budget(settings: ProviderSettings) -> float:
    return settings.wallclock_seconds * settings.cpu_percent / 100


async def watch_usage(
    pid: int, settings: ProviderSettings, *, until_quiet: bool = False
) -> Failure | None:
    """Returns when a limit is passed or, if asked, once the provider has gone quiet.

    It samples, because without a cgroup no event tells of a process tree's use.
    """
    first, last = math.inf, -math.inf
    while True:
        await trio.sleep(SAMPLE_SECONDS)
        seconds, resident = await trio.to_thread.run_sync(process_trees.usage, pid)
        first = min(first, seconds)
        if resident > settings.memory_mb * _MIB:
            return Failure("crashed", "health", f"it used over {settings.memory_mb} MiB")
        if seconds - first > _cpu_budget(settings):
            return Failure(
                "timed-out", "health", f"it used over {_cpu_budget(settings):g} s of CPU"
            )
        if until_quiet and seconds <= last:
            return None
        last = seconds
