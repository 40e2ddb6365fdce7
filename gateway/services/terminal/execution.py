"""Running a program beside a pane: with its directory and rights, but not in its terminal."""

import os
import time
from collections.abc import Sequence

from gateway.core.errors import Refused, invalid_params
from gateway.core.text import CONTROL_CHARACTER, readable
from gateway.services.terminal.launcher import Launcher
from gateway.services.terminal.pane import Pane
from gateway.system import processes

MAX_ARGV_BYTES = 32768


def execution_of(pane: Pane) -> dict[str, str]:
    return {"environment": "host", "cwd": readable(pane.cwd)}


async def execute(
    launcher: Launcher, pane: Pane, argv: Sequence[str], seconds: float, limit: int
) -> tuple[processes.Finished, float]:
    """Returns the outcome, and how many seconds it took."""
    if sum(len(word.encode()) + 1 for word in argv) > MAX_ARGV_BYTES or "\0" in "".join(argv):
        raise invalid_params(f"argv is at most {MAX_ARGV_BYTES} bytes, without NUL")
    if not argv[0].strip() or CONTROL_CHARACTER.search(argv[0]):
        raise invalid_params("argv[0] is blank or has a control character")
    if pane.grant.rules.trusted and not os.path.isdir(pane.cwd):
        raise _no_directory(pane)
    # The program has the pane's rights, so it ends with the pane's grant as well as ours.
    with pane.grant.hold():
        launch = await launcher.for_exec(pane, argv)
        started = time.monotonic()
        try:
            with launch.resources:
                done = await processes.run(launch.command, seconds=seconds, limit=limit)
        except OSError as error:
            raise _not_started(pane, argv, error.strerror) from None
    if launch.sandbox and done.status == 1 and done.stderr.head.startswith(b"bwrap: "):
        said = done.stderr.text.strip()
        raise (
            _no_directory(pane)
            if "chdir" in said
            else _not_started(pane, argv, said.rpartition(": ")[2])
        )
    return done, time.monotonic() - started


def _no_directory(pane: Pane) -> Refused:
    cwd = readable(pane.cwd)
    return Refused("exec_cwd_unavailable", f"{cwd} is not a directory", {"cwd": cwd})


def _not_started(pane: Pane, argv: Sequence[str], cause: str | None) -> Refused:
    details = {"argv": argv, "execution": execution_of(pane)}
    return Refused("exec_spawn_failed", f"the program cannot start: {cause}", details)
