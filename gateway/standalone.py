"""Memory without a daemon: the same check, log and service, in this process, as the owner."""

import os
from contextlib import ExitStack, closing
from typing import Any

import msgspec
import trio

from gateway.core.audit import AuditLog, Plane
from gateway.core.config import BUILT_IN_PROFILES
from gateway.core.config_file import load_config
from gateway.core.dispatcher import Dispatcher
from gateway.core.errors import NotFound
from gateway.core.grants import OWNER, Grant, GrantRecord
from gateway.core.log_file import LogFile
from gateway.core.methods import Method
from gateway.core.settings import Settings
from gateway.core.state import State, fingerprint
from gateway.core.workspaces import Root
from gateway.planes.admin.plane import METHODS as ADMIN_METHODS
from gateway.planes.ee import methods as ee
from gateway.planes.ee.statistics import Statistics
from gateway.services.memory.service import open_memories
from gateway.services.repo import layout
from gateway.system.clock import WallClock
from gateway.system.lock import taking_turns
from gateway.system.paths import Paths, is_within
from gateway.system.peers import Peer
from gateway.system.private_files import make_private_directory

WARM_UP_SECONDS = 5
_SEMANTIC_METHODS = ("ee.daemon.search", "ee.daemon.context")


def call(directory: str, default_workspace: str | None, method: str, params: dict[str, Any]) -> Any:
    """The result of an ee or `memory.*` method, as plain data."""
    return msgspec.to_builtins(trio.run(_call, directory, default_workspace, method, params))


async def _call(directory: str, default: str | None, name: str, params: dict[str, Any]) -> object:
    paths = Paths()
    for folder in (paths.state, paths.data):
        make_private_directory(folder)
    config = load_config(paths.config_file)
    method: Method[Any] = ee.METHODS.get(name) or ADMIN_METHODS.find(name)
    with ExitStack() as stack:
        known = await stack.enter_context(closing(State(paths.state_store))).live_grants()
        tokens = {digest for _, hashes in known for digest in hashes}
        owner, root = _owner_at(directory, default, [record for record, _ in known], paths)
        stack.enter_context(taking_turns(paths.data))  # Or two would number their events alike.
        log_file = stack.enter_context(
            closing(LogFile(paths.log_file, paths.log_position, config.log))
        )
        settings = Settings(config, paths)
        dispatcher = Dispatcher(settings, log_file, WallClock())
        if "workspacePath" in params:
            params = params | {"workspacePath": owner.root.path}
        plane: Plane = "ee" if name in ee.METHODS else "admin"
        with dispatcher.call(plane, Peer(os.geteuid(), os.getpid()), name) as request:
            given = msgspec.Raw(msgspec.json.encode(params))
            admitted = request.admit(method, owner, given, root=root)
            async with open_memories(
                settings,
                AuditLog(log_file),
                lambda t: fingerprint(t) in tokens,
                in_background=False,
            ) as memories:
                if name in _SEMANTIC_METHODS and params.get("mode") != "lexical":
                    with trio.move_on_after(WARM_UP_SECONDS):
                        await memories.warm_up(admitted.authority)
                context = ee.Context(request, memories, Statistics(), "cli", admitted.granted)
                result = await admitted.run(context)
    return result


def _owner_at(
    directory: str, default: str | None, records: list[GrantRecord], paths: Paths
) -> tuple[Grant, Root | None]:
    """Of the workspace that the daemon would choose, and the worktree if it is in one."""
    owners = {record.root: record for record in records if record.parent is None}
    top = layout.top_level(directory)
    main = layout.main_checkout(top) if top else None
    around = [path for path in owners if is_within(directory, path)]
    if main and main != top and (main in owners or not around):
        path, worktree = main, top
    elif around or default:
        path, worktree = max(around, key=len, default=default or ""), None
    else:
        raise NotFound("unknown_workspace", "run it in a project, or name one with `--workspace`")
    root = Root(path)
    record = owners.get(path) or GrantRecord(
        key="",
        name=OWNER,
        generation=1,
        workspace=path,
        root=path,
        root_identity=root.identity,
        parent=None,
        profile_name="trusted",
        profile=BUILT_IN_PROFILES["trusted"],
        created_at=0,
        expires_at=None,
    )
    return Grant(record, root, None, paths), Root(worktree) if worktree else None
