"""A provider's command line, sandbox and resource limits."""

import math
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec
import trio

from gateway.core.config import Config, ProviderSettings
from gateway.core.settings import Settings
from gateway.services.checks.asp import Limit
from gateway.services.checks.containment import Failure
from gateway.system import installation, process_trees, toolchains
from gateway.system.paths import is_within
from gateway.system.sandbox import Limits, Mount, Sandbox

SAMPLE_SECONDS = 0.25
_MIB = 1 << 20
_TOOLCHAIN_VARIABLES = ("PATH", "PYENV_ROOT", "PYENV_VERSION", "RUSTUP_HOME")


def enrolled(config: Config) -> dict[str, ProviderSettings]:
    """The built-in ruff entry counts only where ruff is installed."""
    return {
        name: settings
        for name, settings in config.providers.items()
        if settings.enabled and (settings.ruff != "ruff" or shutil.which("ruff"))
    }


def _program(word: str) -> str:
    if found := shutil.which(os.path.expanduser(word)):
        return os.path.abspath(found)
    raise Failure("missing", "health", f"{word} is not installed, or not on the daemon's PATH")


def _shipped(module: str, *args: str) -> list[str]:
    return [sys.executable, "-P", "-m", f"gateway.providers.{module}", *args]


def launch_of(
    name: str, settings: ProviderSettings, host: Settings, closed: Sequence[str]
) -> tuple[Sandbox, list[str]]:
    """Its sandbox and its command line. `closed` are the workspaces and gatewayd's directories."""
    words = settings.command or settings.sarif or (settings.ruff,)
    program, home = _program(words[0]), str(Path.home())
    if settings.command and any(is_within(os.path.realpath(program), place) for place in closed):
        raise Failure(
            "missing-authority",
            "policy",
            f"{program} is in a workspace, where an agent could change it",
        )
    argv = [program, *words[1:]]
    if settings.sarif:
        wrapped = {"command": argv, "files": settings.files, "settings": settings.settings_files}
        argv = _shipped("sarif", name, msgspec.json.encode(wrapped).decode())
    elif settings.ruff and not settings.command:
        argv = _shipped("ruff", name, program, *settings.settings_files)

    env = {key: os.environ[key] for key in _TOOLCHAIN_VARIABLES if key in os.environ}
    path = f"{os.path.dirname(program)}:{env.get('PATH', '')}"
    tools = toolchains.for_path(path, home, [*closed, *host.writable.given()])
    named = map(os.path.expanduser, (*host.config.sandbox.toolchains, *settings.mounts))
    tools += filter(host.targets.follow, named)  # Unless an agent chose where one leads.
    tools = [path for path in tools if not any(is_within(path, place) for place in closed)]
    mounts = toolchains.base_mounts([*tools, *installation.needed_paths(), program], home, closed)
    memory = settings.memory_mb * _MIB
    mounts.append(Mount("scratch", "/tmp", size=memory))
    env |= {"HOME": home, "XDG_CACHE_HOME": "/tmp/cache", "LANG": "C.UTF-8"} | settings.env
    limits = Limits(shared_memory_bytes=memory, data_bytes=memory, descriptors=settings.descriptors)
    return Sandbox(mounts, env, limits=limits), argv


def claimed_limits(settings: ProviderSettings) -> dict[Limit, int]:
    """Only what is enforced as ASP means it."""
    wallclock = round(settings.wallclock_seconds * 1000)
    return {"wallclockMs": wallclock, "memoryMb": settings.memory_mb, "fd": settings.descriptors}


def enforced_limits(settings: ProviderSettings) -> dict[str, str]:
    """How each limit is kept, in words for `host/status`."""
    budget = _cpu_budget(settings)
    return {
        "wallclockMs": "enforced",
        "fd": "enforced for each process",
        "memoryMb": "enforced for each process, and sampled in total",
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
    await trio.sleep(SAMPLE_SECONDS)
    first, _ = await trio.to_thread.run_sync(process_trees.usage, pid)
    last = -math.inf
    while True:
        await trio.sleep(SAMPLE_SECONDS)
        seconds, resident = await trio.to_thread.run_sync(process_trees.usage, pid)
        if resident > settings.memory_mb * _MIB:
            return Failure("crashed", "health", f"it used over {settings.memory_mb} MiB")
        if seconds - first > _cpu_budget(settings):
            return Failure(
                "timed-out", "health", f"it used over {_cpu_budget(settings):g} s of CPU"
            )
        if until_quiet and seconds <= last:
            return None
        last = seconds
