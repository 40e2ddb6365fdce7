"""Git commands that may run a repository's filters, or write through what an agent left in it."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

from gateway.services.sandbox import toolchains
from gateway.services.sandbox.planner import Planner
from gateway.system import git, processes, sandbox
from gateway.system.programs import require_program
from gateway.system.sandbox import Mount, Sandbox


async def confined_git(
    planner: Planner, mounts: Sequence[Mount], directory: str, *args: str
) -> processes.Finished:
    """It sees only `mounts` and the user's global ignore file, and has no network."""
    await planner.probe.require_sandbox()
    program, home = require_program("git"), planner.home
    tools = toolchains.outermost(toolchains.installation(os.path.dirname(program), home), home)
    ignore = await git.plumbing("/", "config", "--global", "--type=path", "core.excludesFile")
    ignore_file = ignore.stdout.text.strip() or f"{home}/.config/git/ignore"
    visible = [
        *sandbox.system_mounts(),
        Mount("scratch", "/tmp"),
        Mount("read", "/ignore", ignore_file),
    ]
    env = git.SAFE_ENVIRONMENT | {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp"}
    box = Sandbox([*visible, *(Mount("read", path) for path in tools), *mounts], env)
    argv = [program, *git.SAFE_OPTIONS, "-c", "core.excludesFile=/ignore", *args]
    with ExitStack() as resources:
        command = sandbox.build(box, argv, directory, resources)
        return await processes.run(command, seconds=git.SECONDS, limit=git.MAX_OUTPUT_BYTES)
