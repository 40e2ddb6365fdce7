"""`gatewayd allow`, `deny`, `hosts`, `keys` and `publish`."""

import shlex
from collections.abc import Sequence

from gateway.cli.first_use import on_first_use
from gateway.cli.options import Json, Workspace, checked_ports, environment
from gateway.cli.output import complain, print_json, print_table, say
from gateway.client import AdminClient
from gateway.planes.admin.wire import HostChange, NetworkStatus, Published


def allow(
    name: str, host: str, /, *, always: bool = False, workspace: Workspace = ".", json: Json = False
) -> None:
    """Let a live grant, and the agents that it starts, reach a host.

    Connections that are waiting for this answer go ahead.

    Args:
        name: The grant's name.
        host: `HOST` or `*.DOMAIN`, for ports 80 and 443, or either with `:PORT`.
        always: Remember the host for every filtered grant of this workspace, even if this grant has
            ended.
    """
    params = {"name": name, "host": host, "always": always}
    admin = AdminClient(workspace)
    done = admin.call_here("hosts.allow", params, HostChange)
    if json:
        print_json(done)
        return
    if done.amended:
        say(f"{done.name} may reach {done.host}")
    if done.remembered:
        undo = _forget_command(done.host)
        say(f"{done.host} is remembered for this workspace; `{undo}` takes that back")


def _forget_command(host: str) -> str:
    return shlex.join(["gatewayd", "hosts", "--remove", host])


def deny(name: str, host: str, /, *, workspace: Workspace = ".", json: Json = False) -> None:
    """Stop a grant from reaching a host, and from asking for it.

    Its open connections to the host are cut.

    Args:
        name: The grant's name.
        host: `HOST` or `*.DOMAIN`, for every port, or either with `:PORT`.
    """
    params = {"name": name, "host": host}
    done = AdminClient(workspace).call_here("hosts.deny", params, HostChange)
    if json:
        print_json(done)
    else:
        say(f"{done.name} may not reach {done.host}")
    if done.remembered:
        undo = _forget_command(done.host)
        complain(f"it is still remembered for the other grants; `{undo}` ends that")


def _status(workspace: str) -> NetworkStatus:
    admin = AdminClient(workspace)
    return on_first_use(workspace, lambda: admin.call_here("network", {}, NetworkStatus))


def hosts(*, remove: str | None = None, workspace: Workspace = ".", json: Json = False) -> None:
    """List the hosts remembered for this workspace, each filtered grant's, and open questions.

    Args:
        remove: Forget a host that `allow --always` remembered.
    """
    if remove is not None:
        admin = AdminClient(workspace)
        on_first_use(workspace, lambda: admin.call_here("hosts.forget", {"host": remove}, object))
    found = _status(workspace)
    if json:
        print_json({"always": found.always, "questions": found.questions, "grants": found.grants})
        return
    say(f"Remembered for this workspace: {' '.join(found.always) or 'none'}")
    if found.grants:
        say("")
        print_table(
            [("GRANT", "HOSTS"), *((g.name, " ".join(g.hosts) or None) for g in found.grants)]
        )
    if found.questions:
        say("")
        waiting = ((q.grant, q.target, q.command) for q in found.questions)
        print_table([("WAITING", "FOR", "TO ALLOW IT"), *waiting])


def keys(*, supply: bool = False, workspace: Workspace = ".", json: Json = False) -> int:
    """List the keys that are hidden from this workspace's grants. Exits with 1 if one is lost.

    Args:
        supply: Give the daemon the keys that it lost in a restart, from this shell's variables.
    """
    found = _status(workspace).keys
    if supply:
        wanted = {key.variable for key in found if key.lost}
        given = {name: value for name, value in environment().items() if name in wanted}
        AdminClient(workspace).call_here("keys.supply", {"environment": given}, object)
        found = _status(workspace).keys
    if json:
        print_json(found)
    else:
        rows = [
            (k.grant, k.key, k.variable, "lost" if k.lost else "hidden", " ".join(k.hosts))
            for k in found
        ]
        print_table([("GRANT", "KEY", "VARIABLE", "STATE", "HOSTS"), *rows])
    if lost := sorted({key.variable for key in found if key.lost}):
        complain(f"set {' and '.join(lost)}, and run `gatewayd keys --supply`")
    return 1 if lost else 0


def _publish(workspace: str, name: str, ports: Sequence[int], remove: bool) -> list[Published]:
    params = {"name": name, "ports": checked_ports(ports), "remove": remove}
    return AdminClient(workspace).call_here("publish", params, list[Published])


def _describe_published(name: str, published: Published) -> str:
    return f"port {published.port} of {name} is at http://127.0.0.1:{published.host_port}"


def publish(
    name: str,
    port: int | None = None,
    /,
    *,
    remove: bool = False,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Offer a server of a filtered grant on the host's 127.0.0.1, at the same port if that is free.

    Args:
        name: The grant's name.
        port: The server's port in the sandbox, where nothing need listen yet. By default, every
            port that is listening.
        remove: Stop offering that port or, if none is given, all of them.
    """
    found = _publish(workspace, name, [] if port is None else [port], remove)
    if json:
        print_json(found)
        return
    for each in found:
        say(
            f"port {each.port} of {name} is no longer published"
            if remove
            else _describe_published(name, each)
        )
    if not found:
        say(f"{name} has nothing {'published' if remove else 'listening'}")


def publish_at_launch(workspace: str, name: str, ports: Sequence[int]) -> None:
    """Publish the ports of `--publish`.

    This prints to stderr, which leaves stdout to the program or to JSON.
    """
    if ports:
        for each in _publish(workspace, name, ports, remove=False):
            complain(_describe_published(name, each))
