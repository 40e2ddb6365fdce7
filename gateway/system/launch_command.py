"""The part of the launcher that `gatewayd run` needs too, and can load without Trio."""

import os
import re
import resource
import subprocess
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import msgspec

from gateway.system import bubblewrap
from gateway.system.command import Command
from gateway.system.errors import HostError
from gateway.system.process_records import enlist
from gateway.system.reasons import Reason
from gateway.system.sandbox import LaunchPlan, Limits, Mount, Sandbox, SharedNetwork
from gateway.system.system_mounts import is_system

# Gives the path of a program that is safe to run outside a sandbox.
Find = Callable[[str], str]
# bubblewrap must ignore these, or Ctrl-C would end the whole sandbox. The command must not.
RESTORE_SIGNALS = ("--default-signal=INT,QUIT", "--")


def command_for(
    find: Find, surroundings: LaunchPlan, argv: Sequence[str], cwd: str, resources: ExitStack
) -> Command:
    """`resources` must stay open until the command has started."""
    if not isinstance(surroundings, Sandbox):
        return Command(argv, surroundings.env, cwd)
    # Set before bubblewrap, the limit on processes would count all that the user has.
    prlimit, sandbox = os.path.realpath(find("prlimit")), surroundings
    if not is_system(prlimit):
        mounts = [*sandbox.mounts, Mount("read", prlimit)]
        sandbox = msgspec.structs.replace(sandbox, mounts=mounts)
    options, fds = bubblewrap.options(sandbox, cwd, resources)
    limited = [prlimit, *_limit_options(sandbox.limits), "--", *argv]
    joining = entering(find, sandbox.shared_network) if sandbox.shared_network else []
    return Command([*joining, find("bwrap"), *options, "--", *limited], {}, "/", fds, True)


def entering(find: Find, network: SharedNetwork) -> list[str]:
    """The words before a command that is to run in that namespace."""
    namespaces = f"--user={network.user}", f"--net={network.net}"
    return [find("nsenter"), *namespaces, "--preserve-credentials", "--"]


def start_in_this_terminal(
    find: Find, surroundings: LaunchPlan, argv: Sequence[str], cwd: str, records: Path
) -> subprocess.Popen[bytes]:
    """Start a child with our own streams. The caller has one thread, and ignores Ctrl-C."""
    if re.match(r"[^=]*/.*=", argv[0]):  # A path, which `env` would take for an assignment.
        argv = ["/bin/sh", "-c", 'exec "$0" "$@"', *argv]
    with ExitStack() as resources:
        command = command_for(
            find, surroundings, [find("env"), *RESTORE_SIGNALS, *argv], cwd, resources
        )
        try:
            return subprocess.Popen(
                command.argv,
                env=command.env,
                cwd=command.cwd,
                pass_fds=command.pass_fds,
                preexec_fn=partial(enlist, records),  # noqa: PLW1509
            )
        except subprocess.SubprocessError:
            message = f"the command was not started, since it cannot be recorded in {records}"
            raise HostError(Reason.NOT_STARTED, message) from None


def _limit_options(limits: Limits) -> list[str]:
    options = []
    if _counts_processes_by_sandbox():
        _, hard = resource.getrlimit(resource.RLIMIT_NPROC)
        most = limits.processes if hard == resource.RLIM_INFINITY else min(limits.processes, hard)
        options.append(f"--nproc={most}")
    if not limits.core_files:
        options.append("--core=0")
    if limits.descriptors:
        options.append(f"--nofile={limits.descriptors}")
    return options


@cache
def _counts_processes_by_sandbox() -> bool:
    """Before Linux 5.14 the limit counts all of the user's processes, wherever it is set."""
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 14)
