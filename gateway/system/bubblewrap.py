"""A sandbox's description as options for bubblewrap."""

import os
import stat
from contextlib import ExitStack

from gateway.system import libc, seccomp
from gateway.system.errors import HostError
from gateway.system.paths import SANDBOX_MARK
from gateway.system.sandbox import Mount, Sandbox

_PINS = "/.pinned"


class _Descriptors:
    """Those that the options name. They stay open as long as `resources` does."""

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
    words += ["--cap-drop", "ALL", "--seccomp", fds.holding(seccomp.program())]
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
    source, bind = mount.source or mount.path, "--bind" if mount.kind == "write" else "--ro-bind"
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
    """A folder cannot be renamed while it is a mount point in any view. This view is then covered.

    Mounts in the real one would make `git mv` out of the folder fail with EXDEV.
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
    raise HostError("sandbox_changed", f"{path} is missing, or goes through a symlink")
