"""What a Git that was killed in the middle of a fork leaves in `.git`, and cannot remove itself.

Agents write there too, so no symlink is followed.
"""

import os
import shutil
from pathlib import Path

from gateway.services.repo.model import Worktree
from gateway.services.repo.worktrees import LOCK_REASON
from gateway.system.directories import DIRECTORY_FLAGS, open_directory, read_file, stat_beneath

_MAX_NOTE_BYTES = 8192


def names_in(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.lexists(folder) else []


def remove_leftovers(common: str, worktree: Worktree, mark: str) -> None:
    """It blocks. `mark` is the reflog message with which the branch was being made."""
    git_dir = os.open(common, DIRECTORY_FLAGS)
    try:
        _unlock_branch(git_dir, worktree, mark)
        if not _lacks(git_dir, "worktrees") and set(names_in(worktree.path)) <= {".git"}:
            _unregister_unused(git_dir, common, worktree)
    finally:
        os.close(git_dir)


def _unlock_branch(git_dir: int, worktree: Worktree, mark: str) -> None:
    """Git fills the lock with the commit, writes the reflog, and renames the lock to the branch."""
    lock, reflog = f"refs/heads/{worktree.branch}.lock", f"logs/refs/heads/{worktree.branch}"
    locked_for = _text(git_dir, lock)
    if locked_for not in ("", worktree.base_commit):
        return
    history = _text(git_dir, reflog)
    if locked_for and history is not None and history.partition("\t")[2] in ("", mark):
        _remove(git_dir, reflog)
    _remove(git_dir, lock)


def _unregister_unused(git_dir: int, common: str, worktree: Worktree) -> None:
    """Remove our entry if no checkout began. Half of one can make every `git worktree` fail."""
    path = worktree.path
    entries = os.open("worktrees", DIRECTORY_FLAGS, dir_fd=git_dir)
    try:
        for name in os.listdir(entries):
            reason, pointer = _text(entries, f"{name}/locked"), _text(entries, f"{name}/gitdir")
            if reason == LOCK_REASON:
                entry = f"{common}/worktrees/{name}"  # A pointer may be relative.
                ours = not pointer or os.path.normpath(Path(entry, pointer)) == f"{path}/.git"
            else:  # Git makes the folder, and then `locked` before anything else.
                ours = name == os.path.basename(path) and not reason and pointer is None
            if ours and _lacks(entries, f"{name}/index"):
                if pointer:
                    Path(path, ".git").unlink(missing_ok=True)
                shutil.rmtree(name, dir_fd=entries)
    finally:
        os.close(entries)


def _text(folder: int, path: str) -> str | None:
    try:
        return os.fsdecode(read_file(folder, path, _MAX_NOTE_BYTES)).removesuffix("\n")
    except OSError:
        return None


def _lacks(folder: int, path: str) -> bool:
    try:
        stat_beneath(folder, path)
    except FileNotFoundError:
        return True
    return False


def _remove(folder: int, path: str) -> None:
    above, name = os.path.split(path)
    parent = open_directory(folder, above)
    try:
        os.unlink(name, dir_fd=parent)
    finally:
        os.close(parent)
