"""The results of the doctor's checks, and the helpers that run a check or a program."""

import re
import sqlite3
from collections.abc import Awaitable, Callable
from typing import Literal

import msgspec

from gateway.client import ClientError
from gateway.core.errors import GatewayError
from gateway.system import processes
from gateway.system.command import Command
from gateway.system.errors import HostError
from gateway.system.programs import Programs

SECONDS = 10  # For each program, and for the daemon's answer.
_OUTPUT_BYTES = 1024


class Finding(msgspec.Struct):
    """The result of one check, which is one row of the doctor's report."""

    check: str
    result: Literal["ok", "note", "failed"]
    detail: str
    fix: str | None = None


class Failed(Exception):
    """A failed check, with the fix to suggest if the check knows one."""

    def __init__(self, detail: str, fix: str | None = None) -> None:
        super().__init__(detail)
        self.fix = fix


class Note(Failed):
    """A result that is worth knowing, although nothing is broken."""


async def attempt(name: str, check: Callable[[], Awaitable[str]], fix: str) -> Finding:
    """Run a check, and turn its result or failure into a finding. `fix` is the default advice."""
    try:
        return Finding(name, "ok", await check())
    except Failed as error:
        result: Literal["note", "failed"] = "note" if isinstance(error, Note) else "failed"
        return Finding(name, result, str(error), error.fix or fix)
    except HostError as error:  # Its message ends in the remedy.
        detail, *remedy = re.split(r"; (?=run: |set )|(?<=\))\. ", str(error), maxsplit=1)
        return Finding(name, "failed", detail, remedy[0] if remedy else fix)
    except (GatewayError, ClientError, OSError, sqlite3.Error) as error:
        return Finding(name, "failed", str(error), fix)


async def output_of(programs: Programs, *argv: str, stdin: bytes = b"", cwd: str = "/") -> str:
    # The doctor may be run from a Git hook, with GIT_DIR and the like set.
    env = {
        k: v
        for k, v in programs.environment().items()
        if not k.startswith("GIT_") or "CONFIG_" in k
    }
    command = Command(argv, env, cwd)
    done = await processes.run(command, seconds=SECONDS, limit=_OUTPUT_BYTES, stdin=stdin)
    if done.timed_out:
        raise Failed(f"{command.argv[0]} did not finish within {SECONDS} s")
    if done.status != 0:
        said = done.stderr.text.strip().partition("\n")[0]
        raise Failed(f"{command.argv[0]} ended with status {done.status}: {said}")
    return done.stdout.text.strip()
