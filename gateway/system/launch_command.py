"""The command line that starts a program by a `LaunchPlan`.

This is the part of the launcher that `gatewayd run` needs too, and can load without Trio.
"""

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
    find: Find, plan: LaunchPlan, argv: Sequence[str], cwd: str, resources: ExitStack
) -> Command:
    """The command that runs `argv` by the plan. `resources` must stay open until it has started."""
    if not isinstance(plan, Sandbox):
        return Command(argv, plan.env, cwd)
    # Set before bubblewrap, the limit on processes would count all that the user has.
    prlimit = os.path.realpath(find("prlimit"))
    sandbox = plan
    if not is_system(prlimit):
        mounts = [*sandbox.mounts, Mount("read", prlimit)]
        sandbox = msgspec.structs.replace(sandbox, mounts=mounts)
    options, fds = bubblewrap.options(sandbox, cwd, resources)
    limited = [prlimit, *_limit_options(sandbox.limits), "--", *argv]
    joining = nsenter_words(find, sandbox.shared_network) if sandbox.shared_network else []
    return Command(
        [*joining, find("bwrap"), *options, "--", *limited],
        env={},
        cwd="/",
        pass_fds=fds,
        sandboxed=True,
    )


def nsenter_words(find: Find, network: SharedNetwork) -> list[str]:
    """The words before a command that is to run in that namespace."""
    namespaces = f"--user={network.user}", f"--net={network.net}"
    return [find("nsenter"), *namespaces, "--preserve-credentials", "--"]


def start_in_this_terminal(
    find: Find, plan: LaunchPlan, argv: Sequence[str], cwd: str, records: Path
) -> subprocess.Popen[bytes]:
    """Start a child with our own streams. The caller has one thread, and ignores Ctrl-C."""
    if re.match(r"[^=]*/.*=", argv[0]):  # A path, which `env` would take for an assignment.
        argv = ["/bin/sh", "-c", 'exec "$0" "$@"', *argv]
    with ExitStack() as resources:
        command = command_for(find, plan, [find("env"), *RESTORE_SIGNALS, *argv], cwd, resources)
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
