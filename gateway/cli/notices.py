"""The notices that a command prints as it ends: what the daemon found in sandboxes meanwhile."""

import os
from collections.abc import Container
from contextlib import suppress

from gateway.cli.output import complain
from gateway.client import AdminClient, ClientError
from gateway.system.paths import GRANT_DIR_VARIABLE


def print_notices(
    since: float, root: str | None = None, *, wait_seconds: float = 0, but: Container[str] = ()
) -> None:
    """Print the notices since a Unix time, leaving out those in `but`."""
    if GRANT_DIR_VARIABLE not in os.environ:  # They are the user's to read.
        params = {"since": since, "root": root, "wait_seconds": wait_seconds}
        with suppress(ClientError):  # The log has them too.
            for notice in AdminClient().call("notices", params, list[str]):
                if notice not in but:
                    complain(notice)
