"""A script that changes the mounts of a running sandbox: `remount.py FD (WHAT PATH)...`.

FD is the sandbox's mount namespace. WHAT is `pin` to make PATH read-only, `cover` to put a file
over it, or the id of a read-only mount at PATH, to replace that by what PATH is outside now.
Standard input has the content of each cover, and a NUL after it.

It is a process of its own because only one with a single thread can change its user namespace. It
needs no privilege: the user who made a namespace has every right in it.
"""

import ctypes
import fcntl
import os
import struct
import sys

_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442  # The same on every architecture.
_NS_GET_USERNS = 0xB701
_CLONE_NEWNS = 0x20000
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH, _MOVE_MOUNT_T_EMPTY_PATH = 1, 4, 0x40
_READ_ONLY_NOSUID_NODEV, _MS_PRIVATE = 1 | 2 | 4, 1 << 18
_MNT_DETACH, _UMOUNT_NOFOLLOW = 2, 8
_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: int | bytes) -> int:
    widened = (ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)
    result: int = getattr(_libc, function)(*widened)
    if result < 0:
        sys.exit(f"{function}{arguments[:1]}: {os.strerror(ctypes.get_errno())}")
    return result


def _read_only_copy(path: bytes, at: int = _AT_FDCWD) -> int:
    flags = _OPEN_TREE_CLONE | _AT_RECURSIVE | _AT_EMPTY_PATH
    tree = _call("syscall", _OPEN_TREE, at, path, flags)
    change = struct.pack("4Q", _READ_ONLY_NOSUID_NODEV, 0, _MS_PRIVATE, 0)
    _call("syscall", _MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH | _AT_RECURSIVE, change, len(change))
    return tree


def _replace(path: bytes, mount_id: str, tree: int, fdinfo: int) -> None:
    """Put `tree` in the place of the mount at `path`.

    The sandbox can move the folders above `path`, so what is there is checked once it is held.
    Otherwise the sandbox could have a mask unmounted in its place. It cannot rename a mount point
    itself.
    """
    folder, name = os.path.split(path)
    os.chdir(folder)
    found = os.open(name, os.O_PATH | os.O_NOFOLLOW)
    if f"\nmnt_id:\t{mount_id}\n".encode() not in os.read(
        os.open(str(found), 0, dir_fd=fdinfo), 999
    ):
        sys.exit(f"{os.fsdecode(path)} has been moved in the sandbox")
    _call("umount2", name, _MNT_DETACH | _UMOUNT_NOFOLLOW)
    _call("syscall", _MOVE_MOUNT, tree, b"", _AT_FDCWD, name, _MOVE_MOUNT_F_EMPTY_PATH)


def _file_holding(content: bytes) -> int:
    _call("mount", b"tmpfs", b"/proc", b"tmpfs", 0, 0)  # Any folder will do, in this view.
    with open(os.open("/proc/cover", os.O_CREAT | os.O_WRONLY, 0o400), "wb") as file:
        file.write(content)
    return _read_only_copy(b"/proc/cover")


def _cover(path: bytes, mask: int | None) -> None:
    """Mount `mask` over `path`, or without one make `path` read-only.

    Whatever the sandbox has put there meanwhile, this only takes rights away.
    """
    try:
        found = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except (FileNotFoundError, NotADirectoryError):
        return
    tree = _read_only_copy(b"", found) if mask is None else mask
    flags = _MOVE_MOUNT_F_EMPTY_PATH | _MOVE_MOUNT_T_EMPTY_PATH
    _call("syscall", _MOVE_MOUNT, tree, b"", found, b"", flags)


def main() -> None:
    namespace = int(sys.argv[1])
    steps = list(zip(sys.argv[2::2], map(os.fsencode, sys.argv[3::2]), strict=True))
    fdinfo = os.open("/proc/self/fdinfo", os.O_RDONLY)  # The sandbox's /proc does not show us.
    _call("setns", fcntl.ioctl(namespace, _NS_GET_USERNS), 0)
    _call("unshare", _CLONE_NEWNS)  # A view of the outside in which we may copy mounts.
    trees = {path: _read_only_copy(path) for what, path in steps if what.isdigit()}
    contents = iter(sys.stdin.buffer.read().split(b"\0"))
    trees |= {path: _file_holding(next(contents)) for what, path in steps if what == "cover"}
    _call("setns", namespace, 0)  # From here on, every file is the sandbox's: import nothing.
    failure = None
    for what, path in steps:
        try:
            if what.isdigit():
                _replace(path, what, trees[path], fdinfo)
            else:
                _cover(path, trees.get(path))
        except (OSError, SystemExit) as error:  # One failed step must not stop the others.
            failure = f"{os.fsdecode(path)}: {error}"
    sys.exit(failure)


if __name__ == "__main__":
    main()
