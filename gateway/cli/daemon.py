"""`gatewayd status`, `stop` and `reload`: the commands that act on the running daemon."""

import os
import signal
from contextlib import suppress

from gateway.cli.grants import print_grants
from gateway.cli.options import Json
from gateway.cli.output import print_json, say
from gateway.cli.serve import print_summary
from gateway.client import AdminClient, ClientError, NotRunning
from gateway.planes.admin.wire import Launched, Stopping
from gateway.system.paths import Paths, is_inside_a_grant

_STOP_SECONDS = 60
_ANSWER_SECONDS = 10


def status(*, json: Json = False) -> None:
    """Show the sockets, workspaces and grants. Fails when no daemon is serving."""
    found = AdminClient(timeout=_ANSWER_SECONDS).status()
    if not os.path.exists(found.sockets.nebula):
        raise ClientError(
            "sockets_missing",
            f"gatewayd (pid {found.pid}) is running, but {os.path.dirname(found.sockets.admin)} "
            "has been removed; `gatewayd doctor` says what to do",
        )
    if json:
        print_json(found)
    else:
        print_summary(found)
        print()
        print_grants(found.grants)
        for grant in found.ending:
            say(f"{grant.name} has ended, but may still have something running; revoke it to see")


def stop() -> None:
    """Stop the daemon, and return when it has gone. Panes keep running."""
    from gateway.system.lock import lock_holder, wait_exited  # `status` need not load ctypes.

    try:
        pid = AdminClient(timeout=_ANSWER_SECONDS).call("stop", {}, Stopping).pid
    except ClientError as error:
        is_unanswered = error.code in ("not_running", "no_reply")
        if is_unanswered and not is_inside_a_grant() and (holder := lock_holder(Paths().state)):
            pid = holder.pid
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGCONT)
        elif isinstance(error, NotRunning):
            print("gatewayd is not running")
            return
        else:
            raise
    if not wait_exited(pid, _STOP_SECONDS):
        raise ClientError("still_running", f"pid {pid} is still running after {_STOP_SECONDS} s")
    print(f"stopped gatewayd (pid {pid})")


def reload() -> None:
    """Have the daemon read its config again. A file with a mistake is refused."""
    launched = AdminClient().call("reload", {}, Launched)
    say(f"reloaded {launched.config_file or Paths().config_file}")
