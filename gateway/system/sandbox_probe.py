"""Finding bubblewrap proves nothing: some systems forbid the namespaces that it needs."""

from contextlib import ExitStack

from gateway.system import processes, sandbox
from gateway.system.errors import HostError

_OTHERWISE = "Without a sandbox only `--profile trusted` gets terminals, and it is not confined."


class Probe:
    def __init__(self) -> None:
        self._works = False  # A failure is not remembered: the user may mend it at any time.

    async def require_sandbox(self) -> None:
        if not self._works:
            await _try_sandbox()
            self._works = True


async def _try_sandbox() -> None:
    mounts = [*sandbox.system_mounts(), sandbox.Mount("read", "/usr", guarded=True)]
    trial = sandbox.Sandbox(mounts, {"PATH": "/usr/bin:/bin"})
    with ExitStack() as resources:
        try:
            command = sandbox.build(trial, [*sandbox.RESTORE_SIGNALS, "true"], "/", resources)
        except HostError as error:
            raise HostError("sandbox_unavailable", f"{error}. {_OTHERWISE}") from None
        done = await processes.run(command, seconds=10, limit=1024)
    if done.status != 0:
        said = done.stderr.text.strip()
        if "nknown option" in said or "nrecognized option" in said:
            remedy = "Upgrade to bubblewrap 0.10 and coreutils 8.31, or later."
        else:
            remedy = (
                "Allow unprivileged user namespaces: set the sysctl user.max_user_namespaces above "
                "0, and kernel.unprivileged_userns_clone to 1 where it exists. On Ubuntu, give "
                "bwrap an AppArmor profile that allows `userns`."
            )
        raise HostError(
            "sandbox_unavailable", f"the sandbox does not work ({said}). {remedy} {_OTHERWISE}"
        )
