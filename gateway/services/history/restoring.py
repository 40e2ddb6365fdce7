"""Giving files the content that an undo has planned. It runs in a worker thread.

Every folder is opened from the one above, so no symlink leads out of the root. A file is replaced
only while it still is what was saved, and by a rename, so nothing is written through a hard link.
Each step can be done twice, which is how an undo is finished after a crash.
"""

import errno
import hashlib
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from gateway.services.history.trees import Change, Entry, is_folder, object_id
from gateway.system import directories

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class _ChangedMeanwhile(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EBUSY, "it changed while the undo ran")


def restore(
    root: int, steps: Sequence[Change], load: Callable[[bytes], bytes], staged: str
) -> dict[bytes, str]:
    """`steps` are sorted by path. Returns why, for each path that could not be restored."""
    failures: dict[bytes, str] = {}

    def each(changes: Sequence[Change], do: Callable[[int, str, Change], None]) -> None:
        for change in (change for change in changes if change.path not in failures):
            folder, _, name = os.fsdecode(change.path).rpartition("/")
            try:
                with _writable(root, folder) as parent:
                    do(parent, name, change)
            except OSError as error:
                is_gone = error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
                if not (is_gone and do is _remove):
                    failures[change.path] = error.strerror or str(error)

    def put(parent: int, name: str, change: Change) -> None:
        assert change.after
        if change.after.kind != "folder":
            _put_file(parent, name, change.before, change.after, load, staged)
        elif not _is(parent, name, change.after):
            os.mkdir(name, 0o700, dir_fd=parent)

    each([change for change in reversed(steps) if _must_go_first(change)], _remove)
    each([change for change in steps if change.after], put)
    each([change for change in reversed(steps) if is_folder(change.after)], _set_mode)
    return failures


def _must_go_first(change: Change) -> bool:
    _, now, then = change
    return now is not None and (then is None or is_folder(now) != is_folder(then))


@contextmanager
def _writable(root: int, folder: str) -> Iterator[int]:
    fd = directories.open_directory(root, folder)
    try:
        mode = stat.S_IMODE(os.fstat(fd).st_mode)
        if not mode & stat.S_IWUSR:
            os.fchmod(fd, mode | stat.S_IWUSR)
        try:
            yield fd
        finally:
            if not mode & stat.S_IWUSR:
                os.fchmod(fd, mode)
    finally:
        os.close(fd)


def _is(parent: int, name: str, entry: Entry | None) -> bool:
    """For a folder only the kind counts."""
    try:
        mode = os.lstat(name, dir_fd=parent).st_mode
    except FileNotFoundError:
        return entry is None
    if entry is None or entry.kind == "folder":
        return entry is not None and stat.S_ISDIR(mode)
    if entry.kind == "link":
        return stat.S_ISLNK(mode) and entry.id == object_id(
            os.readlink(os.fsencode(name), dir_fd=parent)
        )
    if mode != stat.S_IFREG | entry.mode:
        return False
    with open(directories.open_file(parent, name)[0], "rb") as file:
        return hashlib.file_digest(file, "sha256").digest() == entry.id


def _remove(parent: int, name: str, change: Change) -> None:
    if _is(parent, name, change.before):
        (os.rmdir if is_folder(change.before) else os.unlink)(name, dir_fd=parent)
    elif not (_is(parent, name, None) or _is(parent, name, change.after)):
        raise _ChangedMeanwhile


def _put_file(
    parent: int,
    name: str,
    now: Entry | None,
    then: Entry,
    load: Callable[[bytes], bytes],
    staged: str,
) -> None:
    with suppress(FileNotFoundError):  # A crash has left it.
        os.unlink(staged, dir_fd=parent)
    if _is(parent, name, then):
        return
    try:
        if then.kind == "link":
            os.symlink(load(then.id), staged, dir_fd=parent)
        else:
            with open(os.open(staged, _NEW_FILE, 0o600, dir_fd=parent), "wb") as file:
                file.write(load(then.id))
                file.flush()  # A write would clear the set-user-ID bit.
                os.fchmod(file.fileno(), then.mode)
        if not (_is(parent, name, None) or _is(parent, name, now)):
            raise _ChangedMeanwhile
        os.rename(staged, name, src_dir_fd=parent, dst_dir_fd=parent)
    except BaseException:
        with suppress(OSError):
            os.unlink(staged, dir_fd=parent)
        raise


def _set_mode(parent: int, name: str, change: Change) -> None:
    assert change.after
    fd = os.open(name, directories.DIRECTORY_FLAGS, dir_fd=parent)
    try:
        os.fchmod(fd, change.after.mode)
    finally:
        os.close(fd)
