"""Git outside a sandbox, on a tree that an agent may have written.

Only commands that run no code of the repository's may go through here. `status`, `diff` and any
checkout run its filters, whatever the options: those go through `services.sandbox`.
"""

import os

from gateway.system import processes
from gateway.system.command import Command
from gateway.system.programs import require_program

SECONDS = 120
MAX_OUTPUT_BYTES = 256 << 20
SAFE_OPTIONS = ("-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null", "--no-pager")
# Looking up a missing object in a partial clone would run the remote's transport.
SAFE_ENVIRONMENT = {
    "GIT_ALLOW_PROTOCOL": "none",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_LITERAL_PATHSPECS": "1",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_TERMINAL_PROMPT": "0",
    "LC_ALL": "C",
}
_PLUMBING = frozenset(
    """cat-file check-ref-format config for-each-ref ls-files ls-tree merge-base rev-list rev-parse
    update-ref worktree""".split()  # noqa: SIM905
)


def command(directory: str, *args: str) -> Command:
    assert args[0] in _PLUMBING, args[0]
    # The daemon may have been started from a hook, with GIT_DIR and the like set.
    env = {k: v for k, v in os.environ.items() if not k.startswith("GIT_") or "CONFIG_" in k}
    return Command(
        [require_program("git"), *SAFE_OPTIONS, *args], env | SAFE_ENVIRONMENT, directory
    )


async def plumbing(directory: str, *args: str, stdin: bytes = b"") -> processes.Finished:
    return await processes.run(
        command(directory, *args), seconds=SECONDS, limit=MAX_OUTPUT_BYTES, stdin=stdin
    )
