"""The removal of a folder that an agent has filled."""

import math
import os

from gateway.system import processes
from gateway.system.command import Command
from gateway.system.errors import HostError
from gateway.system.programs import Programs
from gateway.system.reasons import Reason


async def remove_folder(programs: Programs, folder: str) -> None:
    """Remove it with `rm`, which takes any depth. Python's walks recurse, and hold up threads."""

    async def run(name: str, *options: str) -> processes.Finished:
        command = Command([programs.require(name), *options, "--", folder], {}, "/")
        return await processes.run(command, seconds=math.inf, limit=512)

    if (await run("rm", "-rf")).status != 0 and not os.path.islink(folder):
        await run("chmod", "-R", "u+rwX")  # Package caches leave folders that cannot be written.
        if (done := await run("rm", "-rf")).status != 0:
            raise HostError(
                Reason.NOT_REMOVED, f"{folder} could not be removed: {done.stderr.text}"
            )
