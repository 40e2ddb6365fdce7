"""Running a program beside a pane: with its directory and rights, but not in its terminal."""

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

import trio

from gateway.core.authority import Authority
from gateway.core.errors import Refused, invalid_params
from gateway.core.text import CONTROL_CHARACTER, readable
from gateway.services.sandbox.service import Sandboxes
from gateway.services.terminal.pane import PlannedSandbox, Shell
from gateway.system.launcher import Launcher, start_failure
from gateway.system.processes import Finished
from gateway.system.reasons import Reason
from gateway.system.sandbox import LaunchPlan, Sandbox

MAX_ARGV_BYTES = 32768


class Executed(NamedTuple):
    """The result of one `pane.exec`."""

    done: Finished
    seconds: float
    execution: dict[str, str]  # Where it ran, in the protocol's words.


class Executor:
    """The runner of `pane.exec` programs."""

    def __init__(self, launcher: Launcher, sandboxes: Sandboxes) -> None:
        self._launcher, self._sandboxes = launcher, sandboxes

    async def execute(
        self, caller: Authority, shell: Shell, argv: Sequence[str], seconds: float, limit: int
    ) -> Executed:
        if sum(len(word.encode()) + 1 for word in argv) > MAX_ARGV_BYTES or "\0" in "".join(argv):
            raise invalid_params(f"argv is at most {MAX_ARGV_BYTES} bytes, without NUL")
        if not argv[0].strip() or CONTROL_CHARACTER.search(argv[0]):
            raise invalid_params("argv[0] is blank or has a control character")
        shell.require_open()
        cwd = shell.cwd
        execution = {"environment": "host", "cwd": readable(cwd)}
        if shell.grant.rules.trusted and not os.path.isdir(cwd):
            raise _no_directory(cwd)
        # The program has the pane's rights, so it ends with the pane's grant as well as ours.
        with shell.grant.hold("pane.exec"):
            plan = await self._launch_plan(caller.as_descendant(shell.grant), shell)
            await trio.lowlevel.checkpoint_if_cancelled()
            started = time.monotonic()
            try:
                done = await self._launcher.run(plan, argv, cwd, seconds=seconds, limit=limit)
            except OSError as error:
                raise _not_started(argv, execution, error.strerror) from None
        if isinstance(plan, Sandbox) and (failure := start_failure(done, argv)):
            if failure.in_chdir:
                raise _no_directory(cwd)
            raise _not_started(argv, execution, failure.cause)
        return Executed(done, time.monotonic() - started, execution)

    async def _launch_plan(self, holder: Authority, shell: Shell) -> LaunchPlan:
        """The shell's own plan while it is valid: the same files, and no new search for secrets."""
        planned, rules = shell.planned, holder.rules
        if planned and planned.rules is rules and self._sandboxes.prepare_relaunch(planned.sandbox):
            return planned.sandbox
        found = await self._sandboxes.plan_launch(
            holder, self._sandboxes.environment_of(holder.grant), pane_id=shell.pane.id
        )
        if isinstance(found, Sandbox):
            shell.planned = PlannedSandbox(found, rules)
        return found


def _no_directory(cwd: str) -> Refused:
    shown = readable(cwd)
    return Refused(Reason.EXEC_CWD_UNAVAILABLE, f"{shown} is not a directory", {"cwd": shown})


def _not_started(argv: Sequence[str], execution: dict[str, str], cause: str | None) -> Refused:
    details = {"argv": argv, "execution": execution}
    return Refused(Reason.EXEC_SPAWN_FAILED, f"the program cannot start: {cause}", details)
