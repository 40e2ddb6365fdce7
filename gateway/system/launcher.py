"""The one place where programs are started in a sandbox, or for a trusted grant without one.

There are three possible parents. The daemon is that of execs, providers and Git, which end with
the call that started them. tmux is that of panes, and the `gatewayd run` command that of its
program. Those two outlive the daemon, so their processes first enter themselves in their grant's
records (see `process_records`), and do not start if that fails.
"""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from gateway.system import processes
from gateway.system.command import Command
from gateway.system.errors import HostError
from gateway.system.launch_command import RESTORE_SIGNALS, Find, command_for, nsenter_words
from gateway.system.process_records import ENLIST_IN_BASH
from gateway.system.reasons import Reason
from gateway.system.sandbox import LaunchPlan, Mount, Sandbox, SharedNetwork
from gateway.system.sandbox_remedies import remedy_for
from gateway.system.system_mounts import system_mounts

_OTHERWISE = "Without a sandbox only `--profile trusted` gets terminals, and it is not confined."
_NOT_EXECUTED = (126, 127)
_HELPER_SECONDS = 20


class StartFailure(NamedTuple):
    """Why a program did not start in its sandbox."""

    in_chdir: bool
    cause: str


class Launcher:
    """The starter of programs for the daemon and for tmux."""

    def __init__(self, find: Find) -> None:
        self._find = find
        self._sandbox_works = False  # A failure is not remembered: the user may mend it.

    def programs_for(self, plan: LaunchPlan) -> dict[str, str]:
        """The paths of the programs that `gatewayd run` needs for this plan, by name."""
        names = ["env"]
        if isinstance(plan, Sandbox):
            names += ["bwrap", "prlimit"]
            if plan.shared_network:
                names.append("nsenter")
        return {name: self._find(name) for name in names}

    @asynccontextmanager
    async def spawn(
        self, plan: LaunchPlan, argv: Sequence[str], cwd: str
    ) -> AsyncIterator[processes.Child]:
        """Start a child of this process, which ends with the block."""
        with ExitStack() as resources:
            async with processes.spawn(
                command_for(self._find, plan, argv, cwd, resources)
            ) as child:
                resources.close()
                yield child

    async def run(
        self,
        plan: LaunchPlan,
        argv: Sequence[str],
        cwd: str,
        *,
        seconds: float,
        limit: int,
    ) -> processes.Finished:
        return await processes.finish(self.spawn(plan, argv, cwd), seconds, limit)

    async def run_in_network(
        self, network: SharedNetwork | None, argv: Sequence[str], fd: int
    ) -> None:
        """Run a helper of our own in that network namespace, or in a new one. It inherits `fd`.

        bubblewrap makes the namespace, because AppArmor may let no other program do that. It must
        be allowed further user namespaces, since each sandbox is one.
        """
        if network:
            words = nsenter_words(self._find, network)
        else:
            words = [self._find("bwrap"), "--unshare-user", "--unshare-net", "--die-with-parent"]
            words += ["--dev-bind", "/", "/", "--"]
        command = Command([*words, *argv], env={}, cwd="/", pass_fds=[fd])
        done = await processes.run(command, seconds=_HELPER_SECONDS, limit=1024)
        if done.status != 0:
            said = done.stderr.text.strip() or f"no answer in {_HELPER_SECONDS} s"
            raise HostError(
                Reason.NETWORK_UNAVAILABLE,
                f"a network namespace cannot be {'entered' if network else 'made'} ({said}). "
                f"{remedy_for(said, self._find('bwrap'))}",
            )

    def for_tmux(
        self,
        plan: LaunchPlan,
        argv: Sequence[str],
        cwd: str,
        records: Path,
        resources: ExitStack,
    ) -> Command:
        """What tmux must start. `argv` may begin with assignments, as for `env`.

        tmux cannot inherit our descriptors, so a shell opens them again through /proc.
        """
        if isinstance(plan, Sandbox):
            inner = command_for(
                self._find,
                plan,
                [self._find("env"), *RESTORE_SIGNALS, *argv],
                cwd,
                resources,
            )
            reopened = " ".join(f"{fd}</proc/{os.getpid()}/fd/{fd}" for fd in inner.pass_fds)
            script = f'trap "" INT QUIT; exec {reopened} || exit; {ENLIST_IN_BASH}; '
            script += 'printf %s "$2" >&2; exec -c "${@:3}"'
            words = ["".join(f"gatewayd: {text}\n" for text in plan.notices), *inner.argv]
            env = {}
        else:
            script = f'{ENLIST_IN_BASH}; exec "${{@:2}}"'
            env = plan.env
            # tmux would expand formats in `-c`. It overrides TERM_PROGRAM, and bash unsets prompts.
            lost = ("TERM_PROGRAM", "TERM_PROGRAM_VERSION", "PS1", "PS2")
            restored = [f"{name}={env[name]}" for name in lost if name in env]
            words = [self._find("env"), "-C", cwd, f"PWD={cwd}", *restored, *argv]
        # With -p it reads no start-up file, whatever the environment says.
        shell = [self._find("bash"), "--norc", "-p", "-c", script, "gatewayd", str(records)]
        return Command([*shell, *words], env)

    async def require_sandbox(self) -> None:
        """Fail unless a trial sandbox starts.

        Finding bubblewrap proves nothing: some systems forbid the namespaces that it needs.
        """
        if self._sandbox_works:
            return
        mounts = [*system_mounts(), Mount("read", "/usr", guarded=True)]
        try:
            env = self._find("env")  # The one program that even NixOS has in /usr/bin.
            argv = [env, *RESTORE_SIGNALS, env]
            done = await self.run(Sandbox(mounts, {}), argv, "/", seconds=10, limit=1024)
        except HostError as error:
            raise HostError(Reason.SANDBOX_UNAVAILABLE, f"{error}. {_OTHERWISE}") from None
        if done.status != 0:
            said = done.stderr.text.strip()
            remedy = remedy_for(said, self._find("bwrap"))
            message = f"the sandbox does not work ({said}). {remedy}\n{_OTHERWISE}"
            raise HostError(Reason.SANDBOX_UNAVAILABLE, message)
        self._sandbox_works = True


def start_failure(done: processes.Finished, argv: Sequence[str]) -> StartFailure | None:
    """Why a program did not start in its sandbox. None if it did."""
    by_bubblewrap = done.status == 1 and done.stderr.head.startswith((b"bwrap: ", b"nsenter: "))
    by_prlimit = done.status in _NOT_EXECUTED and done.stderr.head.startswith(b"prlimit: ")
    if not (by_bubblewrap or (by_prlimit and argv[0] in done.stderr.text)):
        return None
    said = done.stderr.text.strip()
    return StartFailure(by_bubblewrap and "chdir" in said, said.rpartition(": ")[2])
