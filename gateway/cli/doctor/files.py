"""The doctor's checks of gatewayd's own directories, stores, installation and config."""

import os
import shlex
import sqlite3
import stat
import sys
import tempfile
from pathlib import Path

import trio

from gateway.cli.doctor.daemon import served_workspaces
from gateway.cli.doctor.findings import Failed, Note
from gateway.cli.serve import default_workspaces
from gateway.core.config_file import load_config, refuse_config_inside
from gateway.core.errors import GatewayError
from gateway.core.state import examine_state
from gateway.services.memory.store import MIGRATIONS
from gateway.services.terminal.shells import find_shell
from gateway.system import installation
from gateway.system.database import examine, is_damage
from gateway.system.errors import HostError
from gateway.system.paths import MAX_SOCKET_PATH, Paths
from gateway.system.programs import Programs
from gateway.system.sockets import check_socket_path
from gateway.system.writable_places import WritablePlaces


async def check_directory(path: Path) -> str:
    return await trio.to_thread.run_sync(_try_directory, path)


def _try_directory(path: Path) -> str:
    nearest = next(p for p in (path, *path.parents) if os.path.lexists(p))
    if nearest == path:
        found = path.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise Failed(
                f"{path} is not a directory that you own",
                "remove it, or set GATEWAYD_HOME to another place",
            )
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:  # It never has a name.
            file.write(b"\0")
    except OSError as error:
        raise Failed(f"cannot write in {nearest}: {error.strerror}") from None
    return str(path) if nearest == path else f"{path} can be made"


async def check_socket_paths(paths: Paths) -> str:
    sockets = paths.grant_directory("0" * 12).control_socket, paths.ee_socket("/")
    longest = max(sockets, key=lambda path: len(bytes(path)))
    check_socket_path(longest)
    return f"the longest is {len(bytes(longest))} bytes of {MAX_SOCKET_PATH}"


async def check_state_store(paths: Paths) -> str:
    try:
        examine_state(paths.state_store)
    except GatewayError as error:
        detail, _, remedy = str(error).rpartition("). ")
        raise Failed(f"{detail})", remedy) from None
    return "every page reads" if paths.state_store.exists() else "none yet"


async def check_memory_stores(paths: Paths) -> str:
    stores = sorted(paths.memory_stores.glob("*.db"))
    for store in stores:
        try:
            examine(store, len(MIGRATIONS), every_page=True)
        except sqlite3.DatabaseError as error:
            remedy = (
                f"stop the daemon, and put back a copy or run `rm {shlex.quote(str(store))}*`, "
                "which loses that workspace's memories"
            )
            raise Failed(str(error), remedy if is_damage(error) else None) from None
    return f"{len(stores)}, and every page reads" if stores else "none yet"


async def check_installation(writable: WritablePlaces) -> str:
    if exposed := installation.exposed_import_paths(writable):
        raise Failed(
            f"agents can write {os.path.abspath(exposed[0])}, from which Python loads code for "
            "each `gatewayd` command"
        )
    if place := writable.holding(sys.executable):
        if os.path.realpath(sys.prefix) != sys.prefix or sys.prefix == place:
            raise Failed(f"agents can replace {sys.executable}, through {place}")
        raise Note(f"{sys.prefix} is in {place}, so it is read-only in sandboxes")
    return "out of every agent's reach"


async def check_config(programs: Programs, paths: Paths, given: Path | None) -> str:
    file = given or paths.config_file
    config = load_config(file, required=given is not None)
    if given:
        for workspace in served_workspaces() or default_workspaces():
            refuse_config_inside(file, workspace, paths)
    try:
        shell = find_shell(programs, None, config.terminal.shell)
    except (GatewayError, HostError) as error:
        raise Failed(str(error), f"set `terminal.shell` in {file}, or $SHELL") from None
    return f"{file if file.exists() else 'the defaults'}, with the shell {shell}"
