"""Running a project's `setup` command in a new worktree, in the sandbox of the agent to come."""

import codecs

import trio
from trio.lowlevel import FdStream

from gateway.core.authority import Authority
from gateway.core.config import Project
from gateway.core.errors import Refused
from gateway.core.progress import Progress
from gateway.services.sandbox.service import Sandboxes
from gateway.system.launcher import Launcher

_KEPT_CHARACTERS = 2000  # Of its output, for a caller who was not shown that.
_PIPE_GRACE_SECONDS = 0.5


async def run_setup(
    launcher: Launcher, sandboxes: Sandboxes, agent: Authority, project: Project, progress: Progress
) -> None:
    """Whatever it leaves running ends with it."""
    surroundings = await sandboxes.surroundings(agent, sandboxes.environment_of(agent.grant))
    last_words = ""

    async def pass_on(stream: FdStream) -> None:
        nonlocal last_words
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        while chunk := await stream.receive_some():
            text = decoder.decode(chunk)
            last_words = (last_words + text)[-_KEPT_CHARACTERS:]
            async with one_at_a_time:
                with trio.CancelScope(shield=child.has_exited()):  # Not half of a frame.
                    await progress(text)

    await progress(f"gatewayd: setting up {agent.root.path}: {project.setup}\n")
    argv, one_at_a_time = ["/bin/sh", "-c", project.setup], trio.Lock()
    async with (
        launcher.spawn(surroundings, argv, agent.root.path) as child,
        trio.open_nursery() as pipes,
    ):
        child.stdin.close()
        pipes.start_soon(pass_on, child.stdout)
        pipes.start_soon(pass_on, child.stderr)
        with trio.move_on_after(project.setup_seconds) as timer:
            await child.wait_exited()
        child.kill_group()
        async with one_at_a_time:
            pipes.cancel_scope.relative_deadline = _PIPE_GRACE_SECONDS
    if timer.cancelled_caught or child.status:
        how = f"exited with {child.status}"
        if timer.cancelled_caught:
            how = f"took over {project.setup_seconds:g} s (`setup_seconds`)"
        message = f"the workspace's `setup` command {how}, so the agent was not started"
        raise Refused("setup_failed", message, {"output": last_words})
