"""The choice of runtime directory, which stays the same while panes and sandboxes use it.

`su`, cron and some SSH servers set no `$XDG_RUNTIME_DIR`, so the next daemon may be told another.
"""

import os
from contextlib import suppress
from pathlib import Path

from gateway.system.paths import MAX_SOCKET_PATH, Paths, can_make
from gateway.system.private_files import write_private_file
from gateway.system.process_records import ProcessRecords


def paths_to_serve(paths: Paths) -> Paths:
    """`paths`, or the same with the last daemon's runtime directory if that is still in use."""
    # Commands then find the daemon only through the spare socket.
    if paths.home or len(bytes(paths.spare_admin_socket)) > MAX_SOCKET_PATH:
        return paths
    with suppress(FileNotFoundError):
        last = Path(os.fsdecode(paths.last_runtime_directory.read_bytes()))
        records = ProcessRecords(paths.process_records)
        if last.is_absolute() and can_make(last) and any(map(records.running, records.keys())):
            return Paths(kept=last)
    return paths


def note_served(paths: Paths) -> None:
    """Record the runtime directory. This also wakes the commands that wait for the daemon."""
    with suppress(OSError):  # A full disk must not keep it from starting.
        write_private_file(paths.last_runtime_directory, bytes(paths.runtime))
