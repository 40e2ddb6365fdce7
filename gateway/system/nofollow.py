"""Files in folders that a sandbox can write, by absolute path. No symlink is ever followed."""

import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import BinaryIO

from gateway.system import directories

_STEP = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


@contextmanager
def parent_of(path: str, *, create: bool = False) -> Iterator[tuple[int, str]]:
    """A descriptor of the folder that holds `path`, and its name there."""
    *folders, name = path.strip("/").split("/")
    fd = os.open("/", _STEP)
    try:
        for folder in folders:
            try:
                child = os.open(folder, _STEP, dir_fd=fd)
            except FileNotFoundError:
                if not create:
                    raise
                with suppress(FileExistsError):
                    os.mkdir(folder, dir_fd=fd)
                child = os.open(folder, _STEP, dir_fd=fd)
            os.close(fd)
            fd = child
        yield fd, name
    finally:
        os.close(fd)


def status(path: str) -> os.stat_result | None:
    with suppress(OSError), parent_of(path) as (folder, name):
        return os.lstat(name, dir_fd=folder)
    return None


def is_folder(path: str) -> bool:
    return (found := status(path)) is not None and stat.S_ISDIR(found.st_mode)


def open_regular(path: str) -> BinaryIO:
    with parent_of(path) as (folder, name):
        return open(directories.open_file(folder, name)[0], "rb")


def read(path: str, limit: int) -> bytes | None:
    """A file's content. None unless it is a regular file of at most `limit` bytes."""
    with suppress(OSError), parent_of(path) as (folder, name):
        return directories.read_file(folder, name, limit)
    return None


def read_end(path: str, limit: int) -> bytes:
    """A file's last `limit` bytes. Empty unless it is a regular file."""
    with suppress(OSError), open_regular(path) as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - limit))
        return file.read(limit)
    return b""


def names(path: str, limit: int) -> list[str]:
    """At most `limit` names in a folder, sorted. Empty for what is not a folder."""
    with suppress(OSError), parent_of(path) as (parent, name):
        fd = os.open(name, directories.DIRECTORY_FLAGS, dir_fd=parent)
        try:
            with os.scandir(fd) as entries:
                return sorted(entry.name for entry in islice(entries, limit))
        finally:
            os.close(fd)
    return []


def _staging_name() -> str:
    return f".gatewayd-{os.urandom(6).hex()}.lock"  # Git passes over such names.


def is_staging_name(name: str) -> bool:
    """Whether `replacing` or `create` gives a file this name until it is whole."""
    return bool(re.fullmatch(r"\.gatewayd-[0-9a-f]{12}\.lock", name))


@contextmanager
def replacing(path: str, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` in one step, unless the block fails."""
    with parent_of(path, create=True) as (folder, name):
        staged = _staging_name()
        try:
            with open(os.open(staged, _NEW_FILE, mode, dir_fd=folder), "wb") as file:
                yield file
            if is_folder(path):
                remove(path)
            os.rename(staged, name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(staged, dir_fd=folder)


def write(path: str, content: bytes, mode: int = 0o666) -> None:
    if read(path, len(content)) != content:
        with replacing(path, mode) as file:
            file.write(content)


def append(path: str, content: bytes) -> None:
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    with parent_of(path, create=True) as (folder, name):
        fd = os.open(name, flags, 0o666, dir_fd=folder)
    with open(fd, "wb", buffering=0) as file:
        file.write(content)


def link(path: str, target: str) -> None:
    """Make `path` a symlink, whatever it is now."""
    with parent_of(path, create=True) as (folder, name):
        with suppress(OSError):
            if os.readlink(name, dir_fd=folder) == target:
                return
        remove(path)
        os.symlink(target, name, dir_fd=folder)


def make_folder(path: str) -> None:
    """Make `path` a folder, whatever it is now."""
    if not is_folder(path):
        remove(path)
        with parent_of(path, create=True) as (folder, name), suppress(FileExistsError):
            os.mkdir(name, dir_fd=folder)


def create(path: str, content: bytes) -> None:
    """Make a small file that a crash does not leave empty. FileExistsError if one is there."""
    with parent_of(path) as (folder, name):
        staged = _staging_name()
        try:
            with open(os.open(staged, _NEW_FILE, 0o666, dir_fd=folder), "wb") as file:
                file.write(content)
            try:
                os.link(staged, name, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
            except PermissionError:  # The file system has no hard links.
                with open(os.open(name, _NEW_FILE, 0o666, dir_fd=folder), "wb") as file:
                    file.write(content)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(staged, dir_fd=folder)


def rename(path: str, new_name: str) -> None:
    with parent_of(path) as (folder, name):
        os.rename(name, new_name, src_dir_fd=folder, dst_dir_fd=folder)


def remove(path: str) -> None:
    with suppress(FileNotFoundError, NotADirectoryError), parent_of(path) as (folder, name):
        try:
            os.unlink(name, dir_fd=folder)
        except IsADirectoryError:
            try:
                shutil.rmtree(name, dir_fd=folder)
            except RecursionError:
                raise OSError(f"{path} is too deep to remove") from None


def walk(path: str, limit: int) -> Iterator[os.DirEntry[str]]:
    """At most `limit` entries beneath a folder.

    A symlink that is swapped in meanwhile can lead the walk astray, so use only their names.
    """
    folders = [path] if is_folder(path) else []
    while folders and limit:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in islice(entries, limit):
                limit -= 1
                yield entry
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)


def walk_all(path: str, limit: int) -> list[os.DirEntry[str]] | None:
    """All entries beneath a folder. None if they are over `limit`, or some cannot be listed.

    `names` and `walk` stop in silence, so a check that must not miss anything uses this.
    """
    entries = list(walk(path, limit + 1))
    folders = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    folders += [path] if is_folder(path) else []
    is_closed = any(os.path.lexists(f) and not os.access(f, os.R_OK | os.X_OK) for f in folders)
    return None if is_closed or len(entries) > limit else entries
