"""What a grant's sandbox gets of Git: its directories, and a little of the user's config."""

import os
import re
from contextlib import suppress
from pathlib import Path

from gateway.core.grants import Grant
from gateway.services.repo import layout
from gateway.system.private_files import write_private_file
from gateway.system.sandbox import Mount, guarded

# The rest of the config may hold credentials.
PASSED_ON = r"^(user\.(name|email)|init\.defaultbranch|core\.(autocrlf|eol)|pull\.rebase)$"
# What tells Git to run programs, or where to find that.
_GIT_SETTINGS = ("config", "config.worktree", "hooks", "modules", "worktrees")
_WORKTREE_SETTINGS = ("commondir", "gitdir", "config.worktree")
_SHARED_BY_WORKTREES = ("objects", "refs", "logs", "lfs", "reftable")


def git_mounts(root: str, workspace: str, *, write: bool) -> list[Mount]:
    """`.git` is a mount point even when writable, so that it cannot be renamed away."""
    dot_git = f"{root}/.git"
    if os.path.isdir(dot_git):
        if not write:
            return guarded(dot_git)
        if not os.path.islink(dot_git):
            with suppress(OSError):
                os.mkdir(f"{dot_git}/hooks")  # Or the sandbox could make it.
        settings = [mount for name in _GIT_SETTINGS for mount in guarded(f"{dot_git}/{name}")]
        return guarded(dot_git, write=True) + settings
    linked = layout.linked_worktree(root)
    if linked is None or (linked.main_checkout or root) != workspace:
        return guarded(dot_git)
    mounts = guarded(dot_git) + guarded(linked.common_dir)
    if write:
        writable = [linked.git_dir, *(f"{linked.common_dir}/{n}" for n in _SHARED_BY_WORKTREES)]
        mounts += [mount for path in writable for mount in guarded(path, write=True)]
        mounts += [m for name in _WORKTREE_SETTINGS for m in guarded(f"{linked.git_dir}/{name}")]
    return mounts


def write_ignore_file(grant: Grant, masked: list[str]) -> Path:
    """Masked secrets are ignored, so that `git add -A` does not commit one as an empty file."""
    patterns = ["/" + re.sub(r"[^\w/.-]", r"\\\g<0>", path) for path in masked if "\n" not in path]
    personal, file = b"", grant.directory.path / "gitignore"
    with suppress(OSError):
        personal = (Path.home() / ".config/git/ignore").read_bytes()
    write_private_file(file, personal + os.fsencode("\n" + "\n".join(patterns) + "\n"))
    return file


def write_config(file: Path, ignore_file: Path, users: dict[str, str]) -> None:
    """It serves as Git's system config, which a repository's own overrides."""
    settings = {"include.path": "/etc/gitconfig", "core.excludesFile": str(ignore_file), **users}
    write_private_file(file, os.fsencode("".join(map(_setting, settings.items()))))


def _setting(item: tuple[str, str]) -> str:
    section, key = item[0].split(".")
    value = item[1].replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'[{section}]\n\t{key} = "{value}"\n'
