"""`gatewayd pi`: opening, prompting and closing sessions on a running Pi Daemon.

A session has the name and the generation of its grant.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from gateway.cli.arguments import Parameter
from gateway.cli.grants import describe_ended
from gateway.cli.options import (
    Json,
    ProfileName,
    ReadGlobs,
    Timeout,
    Ttl,
    Workspace,
    WriteGlobs,
    seconds,
    ttl_seconds,
)
from gateway.cli.output import complain, print_json, say
from gateway.client import AdminClient, ClientError
from gateway.client.pi_daemon import PiDaemon
from gateway.core.errors import invalid_params
from gateway.planes.admin.wire import Granted, GrantInfo

Socket = Annotated[
    str | None,
    Parameter(
        help="Pi Daemon's control socket. By default `$GATEWAYD_PI_DAEMON_SOCKET`, or else the one "
        "in its usual places."
    ),
]
_MAX_GENERATIONS_BEHIND = 256


def _connect(socket: str | None) -> PiDaemon:
    return PiDaemon(socket or os.environ.get("GATEWAYD_PI_DAEMON_SOCKET"))


def _check_session_grant(admin: AdminClient, name: str, generation: int | None) -> GrantInfo | None:
    """The session's grant, if that is live. A session of another workspace is refused."""
    here = admin.access().workspace
    live = {
        g.workspace: g
        for g in admin.status().grants
        if (g.name, g.generation) == (name, generation)
    }
    if live and here not in live:
        raise ClientError(
            "session_taken",
            f"Pi's session {name!r} belongs to {min(live)}; work there, or use another name",
        )
    return live.get(here)


def _open_at_newer_generation(
    made: Granted, known: int, grant: Callable[[], Granted], open_: Callable[[Granted], bool]
) -> Granted:
    """Open the session at a generation later than any that Pi knows.

    Generations count up by one, so the name is granted again until it is past `known`.
    """
    limit = made.generation + _MAX_GENERATIONS_BEHIND
    for _ in range(3):
        if known >= limit:
            break
        while made.generation <= known:
            made = grant()
        known = made.generation
        try:
            if open_(made):
                return made
        except ClientError as error:
            if error.code not in ("stale_generation", "session_policy_conflict"):
                raise
            known = error.details.get("currentGeneration", known)
    raise ClientError(
        "stale_generation",
        f"Pi stays ahead of this grant, at generation {known} of {made.name!r}; use another name",
    )


def open_session(
    name: str,
    /,
    *,
    model: str | None = None,
    new: bool = False,
    profile: ProfileName = None,
    read: ReadGlobs = (),
    write: WriteGlobs = (),
    ttl: Ttl = None,
    replace: bool = False,
    socket: Socket = None,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Make a grant, and open or reopen the Pi session that has its files as tools.

    Args:
        name: The name of both the session and the grant.
        model: The model, as `PROVIDER/ID`. By default, Pi's choice.
        new: Start another conversation. By default the session's last one goes on.
        replace: End an earlier grant of that name even if it has live panes.
    """
    provider, _, model_id = (model or "").partition("/")
    if model is not None and not (provider and model_id):
        raise invalid_params("give the model as PROVIDER/ID")
    chosen = {"provider": provider, "id": model_id} if model else None
    admin = AdminClient(workspace)
    pi = _connect(socket)
    options: dict[str, Any] = {"profile": profile, "read": read, "write": write, "replace": replace}
    options |= {"ttl_seconds": ttl_seconds(ttl), "pi_host": pi.handshake()}
    grant = partial(admin.grant, name, **options)
    known = pi.generation(name)
    _check_session_grant(admin, name, known)
    try:  # A mistake must show while the earlier session is still open.
        admin.call_here("grant.vet", options | {"name": name}, object)
    except ClientError as error:
        if error.code != "method_not_found":  # An older daemon.
            raise
    if known is not None:  # Pi refuses this during a turn, which then keeps its grant.
        pi.close(name, known, retain=True)

    def open_(made: Granted) -> bool:
        if made.pi is None:
            raise invalid_params("that profile allows no files, and Pi uses no more")
        return pi.open(made.pi, made.root, "new" if new else "continue", chosen)

    first = grant()
    try:
        made = _open_at_newer_generation(first, known or 0, grant, open_)
    except BaseException:
        with suppress(ClientError):  # Do not hide why the session did not open.
            admin.revoke(name)
        raise
    if json:
        print_json({"name": made.name, "generation": made.generation, "root": made.root})
    else:
        say(f"opened {made.name}, generation {made.generation}, in {made.root}")


def prompt(
    name: str,
    text: Annotated[str, Parameter(may_start_with_dash=True)],
    /,
    *,
    timeout: Timeout = "1h",
    socket: Socket = None,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Give the session a prompt, and print its answer.

    Args:
        name: The session's name.
        text: The prompt, or `-` to read it from standard input.
    """
    pi = _connect(socket)
    wait = max(0.001, seconds(timeout))
    if (generation := pi.generation(name)) is None:
        raise ClientError(
            "session_not_found",
            f"Pi has no open session {name!r}; `gatewayd pi open` opens or reopens it",
        )
    grant = _check_session_grant(AdminClient(workspace), name, generation)
    if grant is None:  # The model would see every tool fail, and not be told why.
        raise ClientError(
            "grant_ended", f"the grant of {name!r} has ended; reopen it with `gatewayd pi open`"
        )
    if grant.pi_bound is False:  # A restart of gatewayd ends every binding.
        complain(f"{name!r} has lost its file tools; reopen it with `gatewayd pi open`")
    result = pi.prompt(name, generation, sys.stdin.read() if text == "-" else text, wait)
    if json:
        print_json(result)
    else:
        say(result.get("text", ""))


def close(
    name: str,
    /,
    *,
    delete: bool = False,
    socket: Socket = None,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Revoke the session's grant, and close the session.

    Args:
        name: The session's name.
        delete: Also have Pi delete the stored conversation.
    """
    admin, revoked = AdminClient(workspace), None
    try:  # First, so that the grant ends even if Pi is busy or gone.
        revoked = admin.revoke(name)
    except ClientError as error:
        if error.code != "unknown_grant":
            raise
    if revoked and not json:
        say(f"revoked {name}, generation {revoked.generation}: {describe_ended(revoked)}")
    pi = _connect(socket)
    generation = pi.generation(name)
    _check_session_grant(admin, name, generation)
    if generation is None and (delete or not revoked):
        raise ClientError(
            "session_not_found",
            f"Pi has no open session {name!r}" + ("; open it again to delete it" if delete else ""),
        )
    closed = generation is not None and pi.close(name, generation, retain=not delete)
    if json:
        print_json({"name": name, "closed": closed, "revoked": revoked})
    else:
        say(f"closed {name}" if closed else f"{name} was not open in Pi")
