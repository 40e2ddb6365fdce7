"""Commands that make and end grants."""

from gateway.cli.options import Json, ProfileName, ReadGlobs, Ttl, Workspace, WriteGlobs, seconds
from gateway.cli.output import counted, print_json, print_table, say
from gateway.client import AdminClient
from gateway.planes.admin.wire import GrantInfo, Revoked


def grant(
    name: str,
    /,
    *,
    profile: ProfileName = "agent",
    read: ReadGlobs = (),
    write: WriteGlobs = (),
    ttl: Ttl = None,
    pi_host: str = "local",
    replace: bool = False,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Make a grant and print its credentials. Granting a name again ends the earlier grant.

    Args:
        name: What the log and `revoke` call it.
        pi_host: The `hostInstanceId` of the Pi Daemon that will bind.
        replace: End the earlier grant even if it has live panes.
    """
    made = AdminClient(workspace).grant(
        name,
        profile=profile,
        read=read,
        write=write,
        ttl_seconds=None if ttl is None else seconds(ttl),
        pi_host=pi_host,
        replace=replace,
    )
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


def revoke(
    name: str, /, *, forget: bool = False, workspace: Workspace = ".", json: Json = False
) -> None:
    """End a grant, its descendants and all that they have running. Returns when that is done.

    Args:
        name: The grant's name.
        forget: Also withdraw the memories that they wrote. `memory restore` brings them back.
    """
    revoked = AdminClient(workspace).revoke(name, forget=forget)
    if json:
        print_json(revoked)
        return
    say(f"revoked {revoked.name}, generation {revoked.generation}: {describe_ended(revoked)}")
    if revoked.forgotten is not None:
        say(f"memories withdrawn: {revoked.forgotten}; see `gatewayd memory list --forgotten`")


def describe_ended(revoked: Revoked) -> str:
    return "ended " + ", ".join(counted(n, what) for what, n in sorted(revoked.ended.items()))


def print_grants(grants: list[GrantInfo]) -> None:
    rows = [
        (g.name, g.generation, g.profile, g.parent, " ".join(g.write) or None, g.expires_at, g.root)
        for g in grants
    ]
    print_table([("GRANT", "GEN", "PROFILE", "PARENT", "WRITES", "EXPIRES", "ROOT"), *rows])
