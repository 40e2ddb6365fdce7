"""Commands about the running daemon."""

from gateway.cli.grants import print_grants
from gateway.cli.options import Json
from gateway.cli.output import print_json, say
from gateway.cli.serve import print_summary
from gateway.client import AdminClient, ClientError, NotRunning
from gateway.planes.admin.wire import Stopping
from gateway.system.lock import wait_exited

_STOP_SECONDS = 60


def status(*, json: Json = False) -> None:
    """Show the sockets, workspaces and grants. Fails when no daemon is serving."""
    found = AdminClient().status()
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
    try:
        pid = AdminClient().call("stop", {}, Stopping).pid
    except NotRunning:
        print("gatewayd is not running")
        return
    if not wait_exited(pid, _STOP_SECONDS):
        raise ClientError("still_running", f"pid {pid} is still running after {_STOP_SECONDS} s")
    print(f"stopped gatewayd (pid {pid})")
