"""`gatewayd grant`, `grants`, `amend` and `revoke`."""

import os
import time

from gateway.cli.network import publish_at_launch
from gateway.cli.notices import print_notices
from gateway.cli.options import (
    AllowedSecrets,
    Hosts,
    Json,
    Mounts,
    Ports,
    ProfileName,
    ReadGlobs,
    Ttl,
    Workspace,
    WriteGlobs,
    extras_params,
    ttl_seconds,
)
from gateway.cli.output import complain, counted, print_json, print_table, say
from gateway.client import AdminClient, ClientError, NotRunning
from gateway.core.errors import invalid_params
from gateway.planes.admin.wire import Amended, Granted, GrantInfo, Revoked, Status
from gateway.system.paths import GRANT_DIR_VARIABLE, Paths

_REVOKES_AT_ONCE = 32
_ANSWER_SECONDS = 5  # After which `revoke --all` takes the daemon for hung.


def grant(
    name: str,
    /,
    *,
    profile: ProfileName = None,
    read: ReadGlobs = (),
    write: WriteGlobs = (),
    allow_secret: AllowedSecrets = (),
    mount: Mounts = (),
    host: Hosts = (),
    publish: Ports = (),
    ttl: Ttl = None,
    pi_host: str = "local",
    replace: bool = False,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Make a grant and print its credentials. Granting a name again ends the earlier grant.

    Args:
        name: The name by which the log and `revoke` know the grant.
        pi_host: The `hostInstanceId` of the Pi Daemon that will bind.
        replace: End the earlier grant even if it has live panes.
    """
    params = {
        "name": name,
        **({} if profile is None else {"profile": profile}),
        **extras_params(allow_secret, mount, host, publish),
        "read": read,
        "write": write,
        "ttl_seconds": ttl_seconds(ttl),
        "pi_host": pi_host,
        "replace": replace,
    }
    made = AdminClient(workspace).call_here("grant", params, Granted)
    publish_at_launch(workspace, name, publish)
    if json:
        print_json(made)
        return
    say(f"granted {made.name}, generation {made.generation}, in {made.root}")
    print_table(
        [
            ("  terminals", made.nebula.socket),
            ("  token", made.nebula.token),
            ("  memory", made.ee.socket),
            ("  files", "grant with --json to get the Pi descriptor"),
        ]
    )


def grants(*, json: Json = False) -> None:
    """List the live grants of every workspace."""
    found = AdminClient().status().grants
    if json:
        print_json(found)
    else:
        print_grants(found)


def amend(
    name: str,
    /,
    *,
    read: tuple[str, ...] = (),
    write: tuple[str, ...] = (),
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Change what a live grant, and so its descendants, may read or write. Its credentials stay.

    Args:
        name: The grant's name.
        read: Its new read globs, in place of those that it has. Repeatable.
        write: Its new write globs, in place of those that it has. Repeatable.
    """
    if not read and not write:
        raise invalid_params("give `--read` or `--write`")
    params = {"name": name, "read": read or None, "write": write or None}
    amended = AdminClient(workspace).call_here("amend", params, Amended)
    now = amended.grant
    if json:
        print_json(now)
    else:
        reads, writes = (" ".join(globs) or "nothing" for globs in (now.read, now.write))
        say(f"amended {now.name}, generation {now.generation}: reads {reads}, writes {writes}")
    if now.parent != "owner":
        complain(f"the limits of {now.parent!r} still hold for it too")
    if now.trusted:
        complain("its terminals have no sandbox, so the change holds only for file calls")
    elif amended.has_running:
        complain(
            "what is running keeps the mounts that it was started with; "
            "the change holds for file calls, and for the panes and execs that start from now on"
        )


def revoke(
    name: str | None = None,
    /,
    *,
    all: bool = False,
    forget: bool = False,
    workspace: str | None = None,
    json: Json = False,
) -> None:
    """End a grant, its descendants and all that they have running. Returns when that is done.

    Args:
        name: The grant's name.
        all: End every grant but the owners', in every workspace unless `--workspace` names one.
            Without other options, this also works when no daemon is running.
        forget: Also withdraw the memories that the grants wrote. `memory restore` brings them back.
        workspace: A directory in the workspace. By default, the current one.
    """
    if all == (name is not None):
        raise invalid_params("give either a grant's name or `--all`")
    began = time.time()
    is_plain_all = all and not workspace and not forget
    try:
        if name is not None:
            ended = [AdminClient(workspace or ".").revoke(name, forget=forget)]
        else:
            ended = _revoke_all(workspace, forget)
    except ClientError as error:
        is_unanswered = error.code in ("not_running", "no_reply")
        if not is_unanswered or GRANT_DIR_VARIABLE in os.environ or not Paths().state.exists():
            raise
        if not is_plain_all:
            message = f"{error}. Plain `gatewayd revoke --all` ends every sandbox without it"
            raise type(error)(error.code, message) from None
        ended = _revoke_all_without_daemon(error)
        if not ended and not json:
            say("no grant had anything running")
            return
    else:
        print_notices(began, wait_seconds=1)
    if json:
        print_json(ended if all else ended[0])
        return
    if not ended:
        say("there is no grant to revoke")
    for revoked in ended:
        say(f"revoked {revoked.name}, generation {revoked.generation}: {describe_ended(revoked)}")
        if revoked.forgotten is not None:
            say(f"memories withdrawn: {revoked.forgotten}; see `gatewayd memory list --forgotten`")


def _revoke_all(workspace: str | None, forget: bool) -> list[Revoked]:
    """Revoke the caller's children concurrently, so that a slow or failing one spares no other."""
    from concurrent.futures import ThreadPoolExecutor

    try:  # `status` comes first, since a daemon of an earlier release has no `revoke.targets`.
        status = AdminClient(timeout=_ANSWER_SECONDS).status()
    except ClientError as error:
        if error.code != "log_unavailable":
            raise
        status = AdminClient().call("revoke.targets", {}, Status)
    live = [*status.grants, *status.ending]  # The caller's own comes first.
    only = None if workspace is None else AdminClient(workspace).access().workspace
    children = [g for g in live if g.parent == live[0].name and only in (None, g.workspace)]
    with ThreadPoolExecutor(_REVOKES_AT_ONCE) as pool:
        calls = [
            pool.submit(AdminClient(g.workspace).revoke, g.name, forget=forget) for g in children
        ]
    ended, failures = [], []
    for call in calls:
        try:
            ended.append(call.result())
        except ClientError as error:
            if error.code != "unknown_grant":  # That one has ended by itself.
                failures.append(error)
    if failures:
        first = failures[0]
        raise type(first)(first.code, "\n".join(dict.fromkeys(map(str, failures))), first.details)
    return ended


def _revoke_all_without_daemon(cause: ClientError) -> list[Revoked]:
    import trio

    from gateway.services.grant_processes import end_all_without_daemon, kill_all
    from gateway.system.lock import lock_holder

    if not isinstance(cause, NotRunning) or lock_holder(Paths().state):
        killed = sum(count for _, count in trio.run(kill_all, Paths()))
        raise ClientError(
            cause.code,
            f"{cause}, so the grants may still be live. All that they had running was killed "
            f"({counted(killed, 'processes')}). Kill the daemon, and run this again",
        )
    ended = trio.run(end_all_without_daemon, Paths())
    complain("gatewayd is not running; the next one that starts ends the other grants")
    return [
        Revoked(label.name, label.generation, {"grants": 1, "processes": killed})
        for label, killed in ended
    ]


def describe_ended(revoked: Revoked) -> str:
    return "ended " + ", ".join(counted(n, what) for what, n in sorted(revoked.ended.items()))


def print_grants(grants: list[GrantInfo]) -> None:
    rows = [
        (g.name, g.generation, g.profile, g.parent, " ".join(g.write) or None, g.expires_at, g.root)
        for g in grants
    ]
    print_table([("GRANT", "GEN", "PROFILE", "PARENT", "WRITES", "EXPIRES", "ROOT"), *rows])
