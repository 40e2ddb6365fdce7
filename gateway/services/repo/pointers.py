"""The record of which of Git's pointers are believed, that is, safe to follow.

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
from gateway.core.registry import GrantObserver
from gateway.core.settings import Settings
from gateway.core.workspaces import Root
from gateway.services.repo import layout
from gateway.system import nofollow
from gateway.system.directories import DirectoryId
from gateway.system.paths import is_within, workspace_hash
from gateway.system.private_files import make_private_directory, write_private_file
from gateway.system.reasons import Reason
from gateway.system.sandbox import Mount, guarded

MAX_WORKTREES = 1024
# The entries of a Git directory that make Git run programs, or that lead to such entries.
SETTINGS = ("commondir", "config", "config.worktree", "hooks", "modules")
_MAY_BE_SHARED = ("objects", "refs", "logs", "logs/refs", "lfs", "reftable", "rr-cache")


class _Noted(msgspec.Struct):
    identity: str  # Of the workspace's directory.
    top: str | None
    targets: list[str]

    def is_of(self, root: Root) -> bool:
        return DirectoryId.parse(self.identity).matches(DirectoryId.of(root.fd))


class Checkout(NamedTuple):
    """A checkout, and the places beyond it that are believed to hold its repository."""

    top: str
    git_dir: str
    common: str  # What its worktrees share. It is `git_dir`, except in a linked worktree.
    elsewhere: list[str]

    @property
    def is_linked(self) -> bool:
        return self.common != self.git_dir

    def believed(self, path: str) -> str | None:
        """The real path of `path` if that is a part of the repository, else None."""
        real = os.path.realpath(path)
        configs = f"{self.common}/config", f"{self.git_dir}/config.worktree"
        if real != path and path not in configs and not self._may_link(path, real):
            return None
        return real if any(is_within(real, p) for p in (self.git_dir, *self.elsewhere)) else None

    def _may_link(self, path: str, real: str) -> bool:
        """Whether a symlink may lead from `path` to `real`.

        A config holds credentials, and so may a file of any name that it includes. So a link may
        lead only to a part of the same name, to a hook, or to a folder that was noted.
        """
        name = os.path.basename(real)
        has_config = layout.is_git_directory(real) or is_within(self.git_dir, real)
        if name in ("config", "config.worktree") or has_config:
            return False
        return (
            name == os.path.basename(path)
            or is_within(real, os.path.realpath(f"{self.common}/hooks"))
            or (real in self.elsewhere and os.path.isdir(real))
        )

    def keeps_submodule(self, path: str) -> bool:
        """Whether the repository at `path` in the checkout lies in this Git directory."""
        git_dir = layout.direct_git_directory(f"{self.top}/{path}") or "/"
        return git_dir.startswith(f"{self.git_dir}/modules/")

    def linked_git_directories(self) -> list[str]:
        """The Git directories of all of the repository's linked worktrees."""
        folder = f"{self.common}/worktrees"
        return [f"{folder}/{name}" for name in nofollow.names(folder, MAX_WORKTREES)]

    def lender_of_refs(self) -> str | None:
        """Where a `commondir` that the user wrote into a main checkout's `.git` leads."""
        target = None if self.is_linked else layout.follow_pointer(self.git_dir, "commondir")
        return target if target in self.elsewhere and not is_within(target, self.git_dir) else None

    def writable_mounts(self) -> list[Mount]:
        """Mounts of the repository, writable apart from its settings. Without the working tree."""
        stores = [self.common, *filter(None, [self.lender_of_refs()])]
        # Some tools share a repository through symlinks. Git locks the real `packed-refs`.
        if packed := self.believed(f"{self.common}/packed-refs"):
            stores += filter(layout.is_git_directory, {os.path.dirname(packed)} - {self.common})
        parts = filter(None, (self.believed(f"{self.common}/{name}") for name in _MAY_BE_SHARED))
        linked = [path for path in parts if not is_within(path, self.common)]
        mounts = self.repository_mounts()
        mounts += [
            m for path in (*stores, self.git_dir, *linked) for m in guarded(path, write=True)
        ]
        mounts += [m for store in stores for name in SETTINGS for m in guarded(f"{store}/{name}")]
        return mounts

    def repository_mounts(self) -> list[Mount]:
        """The mounts of the repository, read-only and without the working tree."""
        mounts = guarded(self.git_dir)
        for path in self.elsewhere:
            real = os.path.realpath(path)
            if real == path:
                mounts += guarded(path)
            elif real in self.elsewhere and not any(is_within(path, m.path) for m in mounts):
                mounts.append(Mount("link", path, real))
        return mounts


class Pointers(GrantObserver):
    """The places that each workspace's Git pointers led to before any agent came.

    They are kept in the state directory, in a file for each workspace.
    """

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
        if (given or is_shared) and stored and stored.is_of(grant.root):
            self._noted[workspace] = stored
            return
        with_alternates = bool(given or not is_shared)
        targets = layout.pointer_targets(top, with_alternates=with_alternates) if top else []
        if given and given != workspace:  # An agent could write it as part of a larger place.
            targets = [path for path in targets if is_within(path, given)]
        self._noted[workspace] = noted = _Noted(grant.root.identity, top, targets)
        if noted != stored:
            _store(file, noted)

    def carry_over(self, old: str, new: str) -> None:
        """Move the record of a workspace to its new path.

        A move does not make a planted pointer believed. What was believed may move along.
        """
        stored, top = _load(self._folder / workspace_hash(old)), layout.top_level(new)
        if stored and top and (identity := DirectoryId.at(new)):
            moved = [os.path.normpath(f"{new}/{os.path.relpath(t, old)}") for t in stored.targets]
            targets = [
                target
                for target in layout.pointer_targets(top, with_alternates=True)
                if target in (*stored.targets, *moved) or is_within(target, new)
            ]
            _store(self._folder / workspace_hash(new), _Noted(str(identity), top, targets))

    async def release(self, grant: Grant) -> None:
        if grant.is_owner:
            self._noted.pop(grant.root.path, None)

    def checkout(self, workspace: str, directory: str) -> Checkout | None:
        """The checkout that holds a directory of the workspace. None outside Git."""
        top = layout.top_level(directory)
        if top is None:
            return None
        noted, git_dir = self._noted.get(workspace), layout.git_directory(top)
        main = noted.top if noted and noted.top else workspace
        is_worktree = top != main and layout.main_checkout(top) == main
        elsewhere = [f"{main}/.git"] if is_worktree and os.path.isdir(f"{main}/.git") else []
        if noted and (is_worktree or top == noted.top):
            elsewhere += noted.targets
        if not any(is_within(git_dir, place) for place in (top, workspace, *elsewhere)):
            raise Refused(
                Reason.NOT_A_GIT_WORKTREE,
                f"{top}/.git leads out of the workspace, and did not when agents were first let "
                f"in, so it is not followed; if that was your doing, remove "
                f"{self._folder / workspace_hash(workspace)} and add the workspace again",
            )
        linked = layout.linked_worktree(top)
        common = linked.common_dir if linked else git_dir
        if is_within(common, top) or is_within(common, workspace):
            elsewhere.append(common)
        is_believed = any(is_within(common, place) for place in elsewhere)
        return Checkout(top, git_dir, common if is_believed else git_dir, elsewhere)


def _store(file: Path, noted: _Noted) -> None:
    make_private_directory(file.parent)
    # Unlike msgspec, the standard library carries a name that is not UTF-8.
    write_private_file(file, json.dumps(msgspec.to_builtins(noted)).encode())


def _load(file: Path) -> _Noted | None:
    with suppress(FileNotFoundError):
        try:
            return msgspec.convert(json.loads(file.read_bytes()), _Noted)
        except ValueError:
            raise Refused(Reason.STORAGE_ERROR, f"{file} is damaged; remove it") from None
    return None
