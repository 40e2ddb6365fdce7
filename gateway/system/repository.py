"""The shape of a Git checkout, read from its files. No Git process and no repository code runs."""

import os
from typing import NamedTuple

from gateway.system.directories import DIRECTORY_FLAGS, read_file

_MAX_POINTER_BYTES = 8192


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


def follow_pointer(directory: str, name: str, prefix: str = "") -> str | None:
    """The real path that one of Git's one-line files names."""
    line = _first_line(directory, name)
    if not line or not line.startswith(prefix) or "\0" in line:
        return None
    return os.path.realpath(os.path.join(directory, line.removeprefix(prefix)))


def branch(directory: str) -> str:
    """The branch that is checked out at `directory`; empty outside Git or when detached."""
    top = top_level(directory)
    if top is None:
        return ""
    head = _first_line(follow_pointer(top, ".git", "gitdir: ") or f"{top}/.git", "HEAD")
    kind, _, name = head.partition("refs/heads/")
    return os.fsencode(name).decode(errors="replace") if kind == "ref: " else ""


def _first_line(directory: str, name: str) -> str:
    try:
        fd = os.open(directory, DIRECTORY_FLAGS)
        try:
            return os.fsdecode(read_file(fd, name, _MAX_POINTER_BYTES)).partition("\n")[0].strip()
        finally:
            os.close(fd)
    except OSError:
        return ""
