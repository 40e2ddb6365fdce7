"""Which of Git's pointers are believed.

A `.git` file, `commondir`, `alternates` or a symlink can send Git anywhere, and a sandbox can
write them. So where they led is noted before any agent is given the workspace, and Git is shown
only those places. A pointer that is planted later leads to nothing.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from gateway.core.errors import Refused
from gateway.core.grants import Grant
from gateway.core.registry import Follower
from gateway.core.settings import Settings
from gateway.services.repo import layout
from gateway.system.paths import is_within, workspace_hash
from gateway.system.private_files import make_private_directory, write_private_file
from gateway.system.sandbox import Mount, guarded


class _Noted(msgspec.Struct):
    identity: str  # Of the workspace's directory.
    top: str | None
    targets: list[str]


class Checkout(NamedTuple):
    """A checkout, and the places beyond it that are believed to hold its repository."""

    top: str
    git_dir: str
    elsewhere: list[str]

    def repository_mounts(self) -> list[Mount]:
        """Read-only, and without the working tree."""
        mounts = guarded(self.git_dir)
        for path in self.elsewhere:
            real = os.path.realpath(path)
            if real == path:
                mounts += guarded(path)
            elif real in self.elsewhere and not any(is_within(path, m.path) for m in mounts):
                mounts.append(Mount("link", path, real))
        return mounts


class Pointers(Follower):
    """What was noted of each workspace. It is kept in the state directory, a file for each."""

    def __init__(self, settings: Settings) -> None:
        self._writable, self._folder = settings.writable, settings.paths.git_pointers
        self._noted: dict[str, _Noted] = {}

    def opened(self, grant: Grant) -> None:
        if not grant.is_owner or not grant.root.is_in_place():
            return
        workspace, file = grant.root.path, self._folder / workspace_hash(grant.root.path)
        stored, given = _load(file), self._writable.given_with(workspace)
        top = layout.top_level(workspace)
        # An agent in another worktree of the repository can write its objects, and so `alternates`.
        is_shared = top and self._writable.given_with(layout.objects_directory(top))
        if (given or is_shared) and stored and stored.identity == grant.root.identity:
            self._noted[workspace] = stored
            return
        with_alternates = bool(given or not is_shared)
        targets = layout.pointer_targets(top, with_alternates=with_alternates) if top else []
        if given and given != workspace:  # An agent could write it as part of a larger place.
            targets = [path for path in targets if is_within(path, given)]
        self._noted[workspace] = noted = _Noted(grant.root.identity, top, targets)
        if noted != stored:
            make_private_directory(self._folder)
            # Unlike msgspec, the standard library carries a name that is not UTF-8.
            write_private_file(file, json.dumps(msgspec.to_builtins(noted)).encode())

    async def release(self, grant: Grant) -> None:
        if grant.is_owner:
            self._noted.pop(grant.root.path, None)

    def checkout(self, workspace: str, directory: str) -> Checkout | None:
        """The checkout that holds a directory of the workspace. None outside Git."""
        top = layout.top_level(directory)
        if top is None:
            return None
        noted, git_dir = self._noted.get(workspace), layout.git_directory(top)
        is_worktree = top != workspace and layout.main_checkout(top) == workspace
        elsewhere = [f"{workspace}/.git"] if is_worktree else []
        if noted and (is_worktree or top == noted.top):
            elsewhere += noted.targets
        if not any(is_within(git_dir, place) for place in (top, workspace, *elsewhere)):
            raise Refused(
                "not_a_git_worktree",
                f"{top}/.git leads out of the workspace, and did not when agents were first let "
                f"in, so it is not followed; if that was your doing, remove "
                f"{self._folder / workspace_hash(workspace)} and add the workspace again",
            )
        common = layout.common_directory(git_dir)
        if is_within(common, top) or is_within(common, workspace):
            elsewhere.append(common)
        return Checkout(top, git_dir, elsewhere)


def _load(file: Path) -> _Noted | None:
    with suppress(FileNotFoundError):
        try:
            return msgspec.convert(json.loads(file.read_bytes()), _Noted)
        except ValueError:
            raise Refused("storage_error", f"{file} is damaged; remove it") from None
    return None
