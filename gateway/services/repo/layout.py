"""The shape of a Git checkout, read from its files. No Git process and no repository code runs."""

import os
import re
from collections.abc import Container
from contextlib import suppress
from typing import NamedTuple

from gateway.system import nofollow
from gateway.system.directories import DIRECTORY_FLAGS, read_file
from gateway.system.paths import is_within

_MAX_POINTER_BYTES = 8192
_MAX_ALTERNATES = 32
FORKS_SUFFIX = "-worktrees"  # Forks are made beside a checkout, in a folder with this suffix.
# A record for HEAD in a reftable: its name and type, an update index, and what it holds.
_HEAD_RECORD = re.compile(rb"\x00(?:\x21HEAD|\x23HEAD[\x80-\xff]*[\0-\x7f]([\0-\x7f]))")


class LinkedWorktree(NamedTuple):
    """The Git directory of a linked worktree, and the one that it shares with the others."""

    git_dir: str  # COMMON/worktrees/NAME
    common_dir: str


def top_level(directory: str) -> str | None:
    """The nearest directory at or above `directory` that is a checkout."""
    while not (os.path.isfile(f"{directory}/.git/HEAD") or os.path.isfile(f"{directory}/.git")):
        if directory == "/":
            return None
        directory = os.path.dirname(directory)
    return directory


def linked_worktree(top: str) -> LinkedWorktree | None:
    """The Git directories of `top`, if it is a linked worktree.

    That is believed only when the repository points back: anyone can write a `.git` file.
    """
    git_dir = follow_pointer(top, ".git", "gitdir: ")
    if git_dir is None or follow_pointer(git_dir, "gitdir") != os.path.join(top, ".git"):
        return None
    worktrees = os.path.dirname(git_dir)
    if os.path.basename(worktrees) != "worktrees":
        return None
    return LinkedWorktree(git_dir, os.path.dirname(worktrees))


def is_git_directory(path: str) -> bool:
    """Whether Git, started in it, would take it for a repository."""
    parts = ("commondir",) if os.path.lexists(f"{path}/commondir") else ("objects", "refs")
    return all(os.path.lexists(f"{path}/{name}") for name in ("HEAD", *parts))


def main_checkout(top: str) -> str:
    """The checkout that `top` is a linked worktree of, else `top` itself.

    A Git directory that is not called `.git` does not say where its checkout is, and a bare one
    has none. Then only a fork is known, by the folder that it lies in.
    """
    if (linked := linked_worktree(top)) is None:
        return top
    parent, name = os.path.split(linked.common_dir)
    if name == ".git":
        return parent
    source, is_fork, rest = os.path.dirname(top).rpartition(FORKS_SUFFIX)
    if is_fork and not rest and common_directory(git_directory(source)) == linked.common_dir:
        return source
    return top


def checkout_within(workspace: str, path: str) -> str | None:
    """The root that holds `path`: the workspace, or its counterpart in a linked worktree."""
    top = top_level(path)
    if top is None or (main := main_checkout(top)) != top_level(workspace):
        return None
    root = top + workspace.removeprefix(main)
    return root if is_within(path, root) else None


def locate(directory: str, workspaces: Container[str]) -> tuple[str, str] | None:
    """The workspace that `directory` belongs to, and the root of it in which it lies."""
    directory = os.path.realpath(directory)
    top = top_level(directory)
    main = main_checkout(top) if top else None
    while directory not in workspaces:
        counterpart = f"{main}{directory.removeprefix(top or '')}"
        if top and is_within(directory, top) and counterpart in workspaces:
            return counterpart, directory
        if directory == "/":
            return None
        directory = os.path.dirname(directory)
    return directory, directory


def follow_pointer(directory: str, name: str, prefix: str = "") -> str | None:
    """The real path that one of Git's one-line files names."""
    line = _pointer_text(directory, name)
    if not line or not line.startswith(prefix) or "\0" in line:
        return None
    return os.path.realpath(os.path.join(directory, line.removeprefix(prefix)))


def _pointer_text(directory: str, name: str) -> str:
    return _text(directory, name).rstrip("\r\n")  # To Git, all the rest is part of the path.


def direct_git_directory(top: str) -> str | None:
    """What a `.git` file names, unless by a detour that could later be led elsewhere."""
    real = follow_pointer(top, ".git", "gitdir: ")
    named = _pointer_text(top, ".git").removeprefix("gitdir: ")
    return real if real and named in (real, os.path.relpath(real, top)) else None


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
    if with_alternates:
        targets += alternate_stores(f"{common}/objects")
    return sorted({*targets, *map(os.path.realpath, targets)})


def alternate_stores(objects: str) -> list[str]:
    """The object stores that the store `objects` borrows from, through `alternates`."""
    stores = [objects]
    for store in stores:  # It grows as it goes.
        for line in _text(os.path.realpath(f"{store}/info"), "alternates").splitlines():
            alternate = os.path.normpath(os.path.join(store, line.replace("\0", "")))
            is_path = line and not line.startswith("#")
            if is_path and len(stores) <= _MAX_ALTERNATES and alternate not in stores:
                stores.append(alternate)
    return stores[1:]


def name_aside(name: str) -> str:
    """What a planted file is renamed to, so that Git no longer finds it and the user still can."""
    return f"{name}.set-aside-by-gatewayd-{os.urandom(3).hex()}"


def clone_id(top: str) -> int | None:
    """A number that tells one clone from all others, even after `mv` copies it to another disk.

    It is the nanosecond at which Git wrote a file that it never writes again.
    """
    with suppress(OSError):
        written = os.lstat(f"{top}/.git/description").st_mtime_ns
        if written % 1_000_000:  # Archives and some file systems round it, and then it is common.
            return written
    return None


def branch(git_dir: str) -> str:
    """The branch that is checked out; empty when HEAD is detached."""
    kind, _, name = _first_line(git_dir, "HEAD").partition("refs/heads/")
    if name == ".invalid":
        name = _head_in_reftable(f"{git_dir}/reftable").removeprefix("refs/heads/")
    return os.fsencode(name).decode(errors="replace") if kind == "ref: " else ""


def _head_in_reftable(folder: str) -> str:
    """The ref that HEAD points to in a reftable.

    Names are sorted, so HEAD is among the first records of the newest table that has it.
    """
    for table in reversed(_text(folder, "tables.list").split()):
        if "/" not in table:
            with suppress(OSError), nofollow.open_regular(f"{folder}/{table}") as file:
                start = file.read(1024)
                if found := _HEAD_RECORD.search(start):
                    return os.fsdecode(start[found.end() :][: ord(found[1] or b"\0")])
    return ""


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
