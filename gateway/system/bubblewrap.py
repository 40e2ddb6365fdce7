"""The translation of a `Sandbox` into bubblewrap's options, with the seccomp filter."""

import errno
import os
import stat
import struct
from contextlib import ExitStack
from typing import NamedTuple

from gateway.system import libc
from gateway.system.errors import HostError
from gateway.system.paths import SANDBOX_MARK
from gateway.system.reasons import Reason
from gateway.system.sandbox import Mount, Sandbox

_PINS = "/.pinned"
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _KILL, _REFUSE = 0x7FFF0000, 0x80000000, 0x00050000 | errno.EPERM
# Offsets in `struct seccomp_data`. The kernel reads only the low half of an ioctl's request.
_NUMBER, _ARCHITECTURE, _REQUEST = 0, 4, 24
_TIOCSTI, _TIOCLINUX = 0x5412, 0x541C
_X32 = 0x40000000


class _Abi(NamedTuple):
    """The numbers of the filtered system calls in one of a processor's calling conventions."""

    architecture: int
    ioctl: tuple[int, ...]
    key_ring: tuple[int, ...]


_ABIS = {
    "x86_64": (
        _Abi(
            0xC000003E,
            ioctl=(16, _X32 + 16, _X32 + 514),
            key_ring=(248, 249, 250, *range(_X32 + 248, _X32 + 251)),
        ),
        _Abi(0x40000003, ioctl=(54,), key_ring=(286, 287, 288)),
    ),
    "aarch64": (
        _Abi(0xC00000B7, ioctl=(29,), key_ring=(217, 218, 219)),
        _Abi(0x40000028, ioctl=(54,), key_ring=(309, 310, 311)),
    ),
}


def _instruction(code: int, value: int, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, 0, skip_if_false, value)


def _if_equal(value: int, instructions: list[bytes]) -> list[bytes]:
    return [_instruction(_JUMP_IF_EQUAL, value, len(instructions)), *instructions]


def _seccomp_filter() -> bytes:
    """The seccomp filter of every sandbox, as a BPF program.

    A sandbox shares its terminal with the shell outside, because a session of its own would break
    Ctrl-C, Ctrl-Z and resizing. So the calls that type into a terminal are refused. So is the
    kernel's key ring, which no namespace separates.
    """
    machine = os.uname().machine
    if machine not in _ABIS:
        raise HostError(Reason.SANDBOX_UNAVAILABLE, f"there is no sandbox for {machine} processors")
    allow, refuse = [_instruction(_RETURN, _ALLOW)], [_instruction(_RETURN, _REFUSE)]
    ioctl = [
        _instruction(_LOAD, _REQUEST),
        *_if_equal(_TIOCSTI, refuse),
        *_if_equal(_TIOCLINUX, refuse),
        *allow,
    ]
    instructions = [_instruction(_LOAD, _ARCHITECTURE)]
    for abi in _ABIS[machine]:
        rules = [each for number in abi.ioctl for each in _if_equal(number, ioctl)]
        rules += [each for number in abi.key_ring for each in _if_equal(number, refuse)]
        instructions += _if_equal(abi.architecture, [_instruction(_LOAD, _NUMBER), *rules, *allow])
    return b"".join([*instructions, _instruction(_RETURN, _KILL)])


class _Descriptors:
    """The file descriptors that the options name. They stay open as long as `resources` does."""

    def __init__(self, resources: ExitStack) -> None:
        self._resources = resources
        self.numbers: list[int] = []

    def keep(self, fd: int) -> str:
        self._resources.callback(os.close, fd)
        self.numbers.append(fd)
        return str(fd)

    def holding(self, content: bytes) -> str:
        fd = libc.memfd_create(b"gatewayd")
        kept = self.keep(fd)
        os.pwrite(fd, content, 0)
        return kept


def options(sandbox: Sandbox, cwd: str, resources: ExitStack) -> tuple[list[str], list[int]]:
    """The words for bubblewrap's command line, and the descriptors that it must inherit."""
    fds = _Descriptors(resources)
    words = ["--unshare-all"]
    if sandbox.ends_with_parent:
        words.append("--die-with-parent")
    if sandbox.network or sandbox.shared_network:
        words.append("--share-net")
    # A mount point holds only against processes of its own mount namespace, so allow no other.
    words += ["--unshare-user", "--disable-userns"]
    words += ["--cap-drop", "ALL", "--seccomp", fds.holding(_seccomp_filter())]
    words += ["--proc", "/proc", "--dev", "/dev", "--dir", SANDBOX_MARK]
    words += ["--size", str(sandbox.limits.shared_memory_bytes), "--tmpfs", "/dev/shm"]
    # Of two mounts at one path, the later wins. Parents come first.
    mounts = sorted({m.path: m for m in sandbox.mounts}.values(), key=lambda m: m.path.count("/"))
    for mount in mounts:
        words += _mount_words(mount, fds)
    # These are folders in memory with no size, so nothing may be written in them.
    sealed = ["/", "/dev", *(mount.path for mount in mounts if mount.kind == "hide-folder")]
    if sandbox.pinned:
        words += _pin_words(sandbox.pinned, fds)
        sealed.append(_PINS)
    words += [word for path in sealed for word in ("--remount-ro", path)]
    words += ["--clearenv", "--chdir", cwd]
    words += [word for name, value in sandbox.env.items() for word in ("--setenv", name, value)]
    # Through a descriptor, because any user can read a command line and these hold a token.
    return ["--args", fds.holding(os.fsencode("\0".join([*words, ""])))], fds.numbers


def _mount_words(mount: Mount, fds: _Descriptors) -> list[str]:
    source = mount.source or mount.path
    bind = "--bind" if mount.kind == "write" else "--ro-bind"
    if mount.kind == "link":
        return ["--symlink", source, mount.path]
    if mount.kind == "hide-file":  # Empty and regular: Git cannot add a device.
        return ["--perms", "0400", "--ro-bind-data", fds.holding(b""), mount.path]
    if mount.kind == "text":
        content = fds.holding(os.fsencode(mount.content))
        return ["--perms", "0444", "--ro-bind-data", content, mount.path]
    if mount.kind == "hide-folder":
        return ["--tmpfs", mount.path]
    if mount.kind == "scratch":
        return ["--size", str(mount.size), "--tmpfs", mount.path]
    if mount.guarded:
        return [f"{bind}-fd", fds.keep(_open_without_symlinks(source)), mount.path]
    return [f"{bind}-try", source, mount.path]


def _pin_words(pinned: list[str], fds: _Descriptors) -> list[str]:
    """The options that keep the `pinned` folders from being renamed.

    A folder cannot be renamed while it is a mount point in any view. So the mounts are made in a
    second view, which is then covered. Mounts in the real view would make `git mv` out of the
    folder fail with EXDEV.
    """
    words: list[str] = []
    for base, paths in _by_top_folder(pinned).items():
        view = f"{_PINS}/{len(words)}"
        words += ["--ro-bind-fd", fds.keep(_open_without_symlinks(base)), view]
        for path in sorted(paths, reverse=True):
            words += ["--tmpfs", f"{view}/{os.path.relpath(path, base)}"]
    return [*words, "--tmpfs", _PINS]


def _by_top_folder(pinned: list[str]) -> dict[str, list[str]]:
    """The pinned folders, grouped by the nearest folder above them that is not pinned itself."""
    groups: dict[str, list[str]] = {}
    every = set(pinned)
    for path in pinned:
        base = path
        while base in every:
            base = os.path.dirname(base)
        groups.setdefault(base, []).append(path)
    return groups


def _open_without_symlinks(path: str) -> int:
    fd = os.open("/", os.O_PATH)
    try:
        for name in path.strip("/").split("/"):
            child = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=fd)
            os.close(fd)
            fd = child
        mode = os.fstat(fd).st_mode
        if stat.S_ISDIR(mode) or stat.S_ISREG(mode):
            return os.dup(fd)
    except (FileNotFoundError, NotADirectoryError):
        pass
    finally:
        os.close(fd)
    raise HostError(Reason.SANDBOX_CHANGED, f"{path} is missing, or goes through a symlink")
