"""The last hook that an agent sent while no daemon was running. `gateway/hook.py` leaves it."""

import os
from contextlib import suppress

from gateway.core.errors import GatewayError
from gateway.core.grants import Grant
from gateway.hook import MAX_MISSED_BYTES, missed_name
from gateway.services.agents.hooks import Report, read_report
from gateway.services.sandbox import private
from gateway.system import nofollow
from gateway.system.paths import Paths


def take_missed(paths: Paths, grant: Grant, pane_id: int) -> Report | None:
    folder = grant.directory.path if grant.rules.trusted else private.tmp_of(paths, grant)
    file = f"{os.path.realpath(folder)}/{missed_name(pane_id)}"
    with suppress(OSError, GatewayError):
        if payload := nofollow.read(file, MAX_MISSED_BYTES):
            nofollow.remove(file)
            return read_report(payload)
    return None
