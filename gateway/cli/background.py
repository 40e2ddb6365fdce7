"""`gatewayd start` and `restart`, which bring up the daemon in the background.

However many commands try at once, only one daemon is started.
"""

import os
import select
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from gateway.cli.daemon import stop
from gateway.cli.serve import (
    READY_VARIABLE,
    ConfigFile,
    NebulaTcp,
    Strict,
    Workspaces,
    default_workspaces,
    print_summary,
)
from gateway.client import AdminClient, ClientError, NotRunning
from gateway.core.config_file import load_config
from gateway.planes.admin.wire import Launched, WorkspaceInfo
from gateway.system import inotify
from gateway.system.errors import HostError
from gateway.system.lock import folder_lock, lock_holder
from gateway.system.paths import GRANT_DIR_VARIABLE, GRANT_KEY_VARIABLE, Paths
from gateway.system.private_files import make_private_directory
from gateway.system.programs import Programs
from gateway.system.writable_places import WritablePlaces

START_SECONDS = 120
_OTHER_DAEMON_SECONDS = 20  # For a daemon that something else is starting or stopping.
_APPEAR_SECONDS = 5  # For a unit that does not report when it is ready.
# Git sets these for a hook. In a daemon that a hook started, they would reach every later pane.
_GIT_HOOK_VARIABLES = frozenset(
    [
        "GIT_AUTHOR_DATE",
        "GIT_AUTHOR_EMAIL",
        "GIT_AUTHOR_NAME",
        "GIT_COMMON_DIR",
        "GIT_CONFIG_PARAMETERS",
        "GIT_DIR",
        "GIT_EDITOR",
        "GIT_EXEC_PATH",
        "GIT_INDEX_FILE",
        "GIT_PREFIX",
        "GIT_REFLOG_ACTION",
        "GIT_WORK_TREE",
    ]
)


def start(
    *,
    workspace: Workspaces = (),
    config: ConfigFile = None,
    nebula_tcp: NebulaTcp = False,
    strict: Strict = False,
) -> None:
    """Start the daemon in the background. If one is running already, add this workspace to it."""
    workspaces = [os.path.realpath(path) for path in workspace] or default_workspaces()
    admin, paths = AdminClient(), Paths()
    wanted = Launched(str(config.resolve()) if config else None, nebula_tcp, strict).arguments()
    with startup_lock(paths):
        if not is_serving(paths):
            spawn(paths, [*(f"--workspace={path}" for path in workspaces), *wanted])
        else:
            if not set(wanted) <= set(admin.call("launched", {}, Launched).arguments()):
                raise ClientError(
                    "already_running", "gatewayd is running; stop it to change its options"
                )
            for path in workspaces:
                admin.call("workspace.add", {"path": path}, WorkspaceInfo)
    print_summary(admin.status())


def restart() -> None:
    """Stop the daemon, and start it in the background with the same options. Panes keep running."""
    admin, paths = AdminClient(), Paths()
    try:
        launched = admin.call("launched", {}, Launched)
    except NotRunning as error:
        if not (holder := lock_holder(paths.state)):
            start()
            return
        _require_no_options(holder.pid, error)
        launched = Launched(None, nebula_tcp=False, strict=False)
    # A mistake must show while the old daemon still serves.
    load_config(
        Path(launched.config_file or paths.config_file), required=bool(launched.config_file)
    )
    if launched.by_systemd:
        os.execv(systemctl(paths), ["systemctl", "--user", "restart", "gatewayd"])
    with startup_lock(paths):  # Or a first use in between would start one without the options.
        stop()
        if not is_serving(paths):
            spawn(paths, launched.arguments())
    print_summary(admin.status())


def _require_no_options(pid: int, cause: NotRunning) -> None:
    """Refuse to restart a daemon that has options and does not answer: they would be lost."""
    words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
    if any(word.startswith((b"--config", b"--strict", b"--nebula-tcp")) for word in words):
        message = f"gatewayd (pid {pid}) does not answer; run `gatewayd stop`, and start it again"
        raise ClientError(cause.code, message)


@contextmanager
def startup_lock(paths: Paths) -> Iterator[None]:
    """Hold the lock on starting a daemon. Other commands wait, and then find the daemon up."""
    make_private_directory(paths.state)
    with folder_lock(paths.state):
        yield


def is_serving(paths: Paths, *, expected: bool = False) -> bool:
    """Whether a daemon answers.

    This waits for one that is starting or stopping, or that is `expected` to start.
    """
    began = time.monotonic()
    with inotify.Watch() as watch:
        watch.add(paths.state, inotify.APPEARED | inotify.CLOSED)
        while True:
            try:
                AdminClient(timeout=_OTHER_DAEMON_SECONDS).call("launched", {}, Launched)
            except NotRunning:
                waited = time.monotonic() - began
                if not lock_holder(paths.state) and not (expected and waited < _APPEAR_SECONDS):
                    return False
                if waited > _OTHER_DAEMON_SECONDS:
                    raise
                watch.wait(1)  # A daemon of an earlier release touches nothing when it is ready.
            else:
                return True


def systemctl(paths: Paths) -> str:
    return Programs(WritablePlaces(paths.writable_places)).require("systemctl")


def start_service(paths: Paths) -> bool:
    """Start the systemd unit, and say whether the daemon came up.

    WSL and containers often have a unit and no systemd to run it.
    """
    with suppress(HostError, OSError, subprocess.SubprocessError):
        command = [systemctl(paths), "--user", "start", "gatewayd.service"]
        subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=START_SECONDS,
            check=True,
        )
        return is_serving(paths, expected=True)
    return False


def spawn(paths: Paths, arguments: Sequence[str]) -> None:
    """Start `gatewayd ARGUMENTS`, and return when it is serving."""
    if GRANT_DIR_VARIABLE in os.environ:
        raise ClientError("owner_only", "gatewayd is not running, and a grant cannot start it")
    errors = paths.state / "stderr"
    ready, theirs = os.pipe()
    env = _daemon_environment(os.environ) | {READY_VARIABLE: str(theirs)}
    if paths.home:  # It may have been given as a relative path.
        env["GATEWAYD_HOME"] = str(paths.home)
    with errors.open("wb") as output:
        subprocess.run(
            [sys.executable, "-P", "-m", "gateway", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd="/",
            env=env,
            pass_fds=[theirs],
            start_new_session=True,
            preexec_fn=_fork_and_exit_parent,
        )
    os.close(theirs)
    with open(ready, "rb", buffering=0) as pipe:
        if not select.select([pipe], [], [], START_SECONDS)[0]:
            raise ClientError("not_ready", f"the daemon is not serving yet; see {errors}")
        if not pipe.read(1):
            said = errors.read_text(errors="replace").strip().removeprefix("gatewayd: ")
            raise ClientError("not_started", said or "the daemon was killed as it started")


def _fork_and_exit_parent() -> None:
    """Fork, so that the daemon is no descendant of this command and does not end with it."""
    if os.fork():
        os._exit(0)


def _daemon_environment(environ: Mapping[str, str]) -> dict[str, str]:
    unwanted = {GRANT_KEY_VARIABLE, "NOTIFY_SOCKET"}
    if "GIT_EXEC_PATH" in environ:  # Git sets it for all that it runs.
        unwanted |= _GIT_HOOK_VARIABLES
    return {name: value for name, value in environ.items() if name not in unwanted}
