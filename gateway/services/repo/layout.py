"""The shape of a Git checkout, read from its files. No Git process and no repository code runs."""

import os
from collections.abc import Container
from contextlib import suppress
from typing import NamedTuple

from gateway.system.directories import DIRECTORY_FLAGS, read_file

_MAX_POINTER_BYTES = 8192
_MAX_ALTERNATES = 32


class LinkedWorktree(NamedTuple):
    git_dir: str  # COMMON/worktrees/NAME
    common_dir: str

    @property
    def main_checkout(self) -> str | None:
        """None for the worktree of a bare repository."""
        parent, name = os.path.split(self.common_dir)
        return parent if name == ".git" else None


def top_level(directory: str) -> str | None:
    """The nearest directory at or above `directory` that is a checkout."""
    while not (os.path.isfile(f"{directory}/.git/HEAD") or os.path.isfile(f"{directory}/.git")):
        if directory == "/":
            return None
        directory = os.path.dirname(directory)
    return directory


def linked_worktree(top: str) -> LinkedWorktree | None:
    """Believed only when the repository points back: anyone can write a `.git` file."""
    git_dir = follow_pointer(top, ".git", "gitdir: ")
    if git_dir is None or follow_pointer(git_dir, "gitdir") != os.path.join(top, ".git"):
        return None
    worktrees = os.path.dirname(git_dir)
    if os.path.basename(worktrees) != "worktrees":
        return None
    return LinkedWorktree(git_dir, os.path.dirname(worktrees))


def main_checkout(top: str) -> str:
    """The main checkout of the repository that `top` is a worktree of, else `top` itself."""
    linked = linked_worktree(top)
    return (linked and linked.main_checkout) or top


def checkout_within(workspace: str, path: str) -> str | None:
    """The workspace's own checkout, or the worktree of it, that holds `path`."""
    top = top_level(path)
    return top if top and main_checkout(top) == workspace else None


def locate(directory: str, workspaces: Container[str]) -> tuple[str, str] | None:
    """The workspace that `directory` belongs to, and the root of it in which it lies."""
    directory = os.path.realpath(directory)
    top = top_level(directory)
    while directory not in workspaces:
        if directory == top and (main := main_checkout(top)) in workspaces:
            return main, top
        if directory == "/":
            return None
        directory = os.path.dirname(directory)
    return directory, directory


def follow_pointer(directory: str, name: str, prefix: str = "") -> str | None:
    """The real path that one of Git's one-line files names."""
    line = _first_line(directory, name)
    if not line or not line.startswith(prefix) or "\0" in line:
        return None
    return os.path.realpath(os.path.join(directory, line.removeprefix(prefix)))


def git_directory(top: str) -> str:
    """The real path of a checkout's Git directory, wherever its `.git` may lead."""
    return follow_pointer(top, ".git", "gitdir: ") or os.path.realpath(f"{top}/.git")


def common_directory(git_dir: str) -> str:
    return follow_pointer(git_dir, "commondir") or git_dir


def objects_directory(top: str) -> str:
    return os.path.realpath(f"{common_directory(git_directory(top))}/objects")


def pointer_targets(top: str, *, with_alternates: bool) -> list[str]:
    """Every place that Git is sent to from a checkout, as it is named and as it really is."""
    git_dir = git_directory(top)
    common = common_directory(git_dir)
    targets = [git_dir, common]
    for folder in {git_dir, common}:  # Some tools share a repository through symlinks.
        with suppress(OSError), os.scandir(folder) as entries:
            links = [entry.path for entry in entries if entry.is_symlink()]
            targets += [os.path.normpath(os.path.join(folder, os.readlink(p))) for p in links]
    borrowers = [f"{common}/objects"] if with_alternates else []
    for objects in borrowers:  # It grows as it goes.
        for line in _text(os.path.realpath(f"{objects}/info"), "alternates").splitlines():
            lender = os.path.normpath(os.path.join(objects, line.replace("\0", "")))
            if line and not line.startswith("#") and len(borrowers) <= _MAX_ALTERNATES:
                borrowers += [lender] if lender not in borrowers else []
    targets += borrowers[1:]
    return sorted({*targets, *map(os.path.realpath, targets)})


def branch(git_dir: str) -> str:
    """The branch that is checked out; empty when HEAD is detached."""
    kind, _, name = _first_line(git_dir, "HEAD").partition("refs/heads/")
    return os.fsencode(name).decode(errors="replace") if kind == "ref: " else ""


def _first_line(directory: str, name: str) -> str:
    return _text(directory, name).partition("\n")[0].strip()


def _text(directory: str, name: str) -> str:
    try:
        fd = os.open(directory, DIRECTORY_FLAGS)
        try:
            return os.fsdecode(read_file(fd, name, _MAX_POINTER_BYTES))
        finally:
            os.close(fd)
    except OSError:
        return ""
