"""`gatewayd run`: one command in this terminal, in a sandbox, under a grant of its own."""

import os
import signal
import termios
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec

from gateway.cli.first_use import on_first_use
from gateway.cli.network import publish_at_launch
from gateway.cli.notices import print_notices
from gateway.cli.options import (
    AllowedSecrets,
    Hosts,
    Json,
    Mounts,
    Ports,
    ProfileName,
    ReadGlobs,
    Ttl,
    Workspace,
    WriteGlobs,
    environment,
    extras_params,
    refuse_stray_words,
    ttl_seconds,
)
from gateway.cli.output import complain, print_json, print_table, show_progress
from gateway.client import AdminClient, NotRunning
from gateway.core.errors import invalid_params
from gateway.core.text import readable
from gateway.planes.admin.wire import RunPlan
from gateway.system.errors import HostError
from gateway.system.paths import is_within
from gateway.system.sandbox import LaunchPlan, Sandbox

_SEARCH_SECONDS = 20
_UNCHECKED = (
    "the daemon has stopped, so what the sandbox did to Git has been neither checked nor brought "
    "out. Run `gatewayd start` before your next Git command"
)
_ACCESS_OF_MOUNT = {"read": "read", "write": "write", "hide-file": "masked", "hide-folder": "empty"}


def run(
    *command: str,
    name: str | None = None,
    profile: ProfileName = None,
    read: ReadGlobs = (),
    write: WriteGlobs = (),
    allow_secret: AllowedSecrets = (),
    mount: Mounts = (),
    host: Hosts = (),
    publish: Ports = (),
    ttl: Ttl = None,
    replace: bool = False,
    dry_run: bool = False,
    workspace: Workspace = ".",
    json: Json = False,
) -> int:
    """Run a command here, sandboxed, under a grant that ends with it. Exits with its status.

    Args:
        command: The program and its arguments, after `--`.
        name: The grant's name. By default `run`, or `run-2` while that is taken.
        replace: End an earlier grant of that name even if it has something running.
        dry_run: Print what would be visible and writable, and run nothing.
    """
    refuse_stray_words(command)
    if not command and not dry_run:
        raise invalid_params("give a command, as in `gatewayd run -- bash`")
    admin = AdminClient(workspace, on_progress=show_progress)
    params = {
        "name": name,
        **({} if profile is None else {"profile": profile}),
        **extras_params(allow_secret, mount, host, publish),
        "read": read,
        "write": write,
        "ttl_seconds": ttl_seconds(ttl),
        "replace": replace,
        "program": command[0] if command else "",
        **({"dry_run": True} if dry_run else {}),
        "environment": environment(),
        "arguments": [readable(word) for word in command[1:2]],
    }
    began = time.time()
    begin = partial(admin.call_here, "run.begin", params, RunPlan, meanwhile=_load_launcher)
    plan = on_first_use(workspace, begin)
    launch_plan = _launch_plan_of(plan)
    status, failure = 0, None
    printed = plan.warnings + (launch_plan.notices if isinstance(launch_plan, Sandbox) else [])
    try:
        for notice in printed:
            complain(notice)
        if dry_run:
            _describe(launch_plan, plan.hosts, json=json)
        else:
            publish_at_launch(workspace, plan.name, publish)
            status = _launch(plan, launch_plan, [command[0], *plan.arguments, *command[1:]])
    except HostError as error:
        status, failure = 1, error
    finally:
        try:
            if not admin.call("run.end", {"key": plan.key}, bool):
                nothing_ran = ", so the command was not started" if failure else ""
                complain(f"the grant {plan.name!r} was revoked or has expired{nothing_ran}")
                failure = None
            print_notices(began, plan.root, wait_seconds=_SEARCH_SECONDS, but=printed)
        except NotRunning:  # The next daemon will see that we have gone.
            if isinstance(launch_plan, Sandbox):
                complain(_UNCHECKED)
    if failure:
        raise failure
    return status


def _load_launcher() -> None:
    """Loading these takes a tenth of a short run, so it is done while the daemon plans."""
    import json  # noqa: F401

    import gateway.system.launch_command  # noqa: F401


def _launch_plan_of(plan: RunPlan) -> LaunchPlan:
    from json import loads

    launch_plan: LaunchPlan = msgspec.convert(loads(plan.surroundings), LaunchPlan)
    return launch_plan


def _launch(plan: RunPlan, launch_plan: LaunchPlan, argv: Sequence[str]) -> int:
    from gateway.system.launch_command import start_in_this_terminal

    cwd = os.getcwd() if is_within(os.getcwd(), plan.root) else plan.root
    for keyboard_signal in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(keyboard_signal, signal.SIG_IGN)
    find = plan.programs.__getitem__  # Our own PATH may lead into the workspace.
    with _terminal_restored():
        status = start_in_this_terminal(find, launch_plan, argv, cwd, Path(plan.records)).wait()
    return status if status >= 0 else 128 - status


@contextmanager
def _terminal_restored() -> Iterator[None]:
    """Restore the terminal's settings and foreground job after the block.

    A program that is killed leaves the terminal raw, and a shell in a PID namespace cannot name the
    job that it should hand the terminal back to.
    """
    settings = None
    with suppress(OSError, termios.error):
        if os.tcgetpgrp(0) == os.getpgrp():
            settings = termios.tcgetattr(0)
    yield
    if settings:
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        with suppress(OSError, termios.error):
            if os.tcgetpgrp(0) != os.getpgrp():
                try:
                    os.killpg(os.tcgetpgrp(0), 0)
                    return  # We were put in the background, and the terminal is another job's.
                except ProcessLookupError:
                    os.tcsetpgrp(0, os.getpgrp())
            termios.tcsetattr(0, termios.TCSADRAIN, settings)


def _describe(launch_plan: LaunchPlan, hosts: list[str] | None, *, json: bool) -> None:
    box = launch_plan if isinstance(launch_plan, Sandbox) else None
    mounts = (
        {mount.path: mount for mount in box.mounts if mount.kind in _ACCESS_OF_MOUNT} if box else {}
    )
    rows = [
        {
            "access": _ACCESS_OF_MOUNT[mount.kind],
            "path": readable(path),
            "private": bool(mount.source),
        }
        for path, mount in sorted(mounts.items())
    ]
    names = sorted(launch_plan.env)
    network = not box or box.network or hosts is not None
    if json:
        print_json(
            {
                "sandboxed": bool(box),
                "mounts": rows,
                "network": network,
                "environment": names,
                "hosts": hosts,
            }
        )
    elif not box:
        print("This profile is trusted: there is no sandbox, and all that you can reach is open.")
    else:
        print_table(
            (row["access"], row["path"], "(private)" if row["private"] else "") for row in rows
        )
        reach = "on" if network else "off"
        if hosts is not None:
            reach = f"filtered, with the hosts: {' '.join(hosts) or 'none yet'}"
        print(f"\nnetwork: {reach}\nenvironment: {' '.join(names)}")
