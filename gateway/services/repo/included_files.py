"""The copying of the untracked files that the config or the project lists for a new worktree."""

import os
import shutil
import stat
from collections.abc import Sequence
from pathlib import PurePosixPath

import trio

from gateway.core.authority import Authority
from gateway.core.errors import Refused
from gateway.core.text import listed
from gateway.core.workspaces import Root
from gateway.services.repo.ignored_files import IgnoredFiles
from gateway.system import nofollow
from gateway.system.reasons import Reason

INCLUDE_FILE = ".worktreeinclude"
MAX_INCLUDE_FILE_BYTES = 64 << 10
MAX_FILES, MAX_BYTES = 200_000, 4 << 30


async def copy_included(
    caller: Authority,
    ignored_files: IgnoredFiles,
    source: Root,
    target: str,
    configured: Sequence[str],
) -> list[str]:
    """Copy the listed files from `source` to `target`, and return notices for the user.

    An agent can write the project's list, so no secret is copied because of that list.
    """
    policy = caller.policy
    wanted: set[str] = set()
    notices = []
    if configured:
        wanted.update(await ignored_files.untracked_matching(os.fsencode("\n".join(configured))))
    patterns = nofollow.read(f"{source.path}/{INCLUDE_FILE}", MAX_INCLUDE_FILE_BYTES)
    if patterns is None and os.path.lexists(f"{source.path}/{INCLUDE_FILE}"):
        notices.append(f"{INCLUDE_FILE} is not used, since it is no plain file of up to 64 KiB")
    matching = await ignored_files.untracked_matching(patterns) if patterns else []
    ignored = await ignored_files.ignored([""]) if matching else set()

    def is_ignored(path: str) -> bool:
        return path in ignored or any(str(up) in ignored for up in PurePosixPath(path).parents)

    def copy() -> None:
        included = {path for path in matching if path not in wanted and is_ignored(path)}
        if len(wanted) + len(included) > MAX_FILES:
            raise _too_much()
        if secrets := sorted(path for path in included if policy.is_secret(source, path)):
            notices.append(
                f"{INCLUDE_FILE} names secrets, which it cannot have copied: {listed(secrets)}. "
                "List them under `copy` and `allow_secrets` for this workspace in your config"
            )
        paths = sorted(wanted | included.difference(secrets))
        readable = [p for p in paths if not policy.read_denial(caller.rules, source, p)]
        if refused := sorted(set(paths).difference(readable)):
            notices.append(
                f"not copied, since {caller.grant.name!r} may not read: {listed(refused)}"
            )
        if repositories := [path for path in readable if path.endswith("/")]:
            notices.append(f"not copied, since they are repositories: {listed(repositories)}")
        _copy(source.path, target, [path for path in readable if not path.endswith("/")])

    if wanted or matching:
        await trio.to_thread.run_sync(copy)
    return notices


def _copy(source: str, target: str, paths: list[str]) -> None:
    statuses = {path: nofollow.status(f"{source}/{path}") for path in paths}
    if sum(found.st_size for found in statuses.values() if found) > MAX_BYTES:
        raise _too_much()
    for path, found in statuses.items():
        trio.from_thread.check_cancelled()
        if not found or os.path.lexists(f"{target}/{path}"):  # The new branch tracks it.
            continue
        if stat.S_ISLNK(found.st_mode):
            with nofollow.parent_of(f"{source}/{path}") as (folder, name):
                nofollow.link(f"{target}/{path}", os.readlink(name, dir_fd=folder))
        elif stat.S_ISREG(found.st_mode):
            with (
                nofollow.open_regular(f"{source}/{path}") as original,
                nofollow.replacing(f"{target}/{path}", found.st_mode & 0o777) as copy,
            ):
                shutil.copyfileobj(original, copy)


def _too_much() -> Refused:
    return Refused(
        Reason.TOO_MANY_FILES,
        f"a new worktree gets copies of at most {MAX_FILES} files and {MAX_BYTES >> 30} GiB; "
        f"shorten `copy` or {INCLUDE_FILE}, and have `setup` make the rest",
    )
