"""The one place that turns a description of a sandbox into a bubblewrap command."""

import os
import stat
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Literal

import msgspec

from gateway.system import seccomp
from gateway.system.command import Command
from gateway.system.errors import HostError
from gateway.system.programs import require_program

SYSTEM_DIRECTORIES = (
    *("/usr", "/etc", "/opt", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"),
    *("/nix/store", "/sys/devices/system/cpu"),
)
# Root needs no capability to read these, since it owns them.
_SECRETS_OF_ROOT = ("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/ssh",
                    "/etc/ssl/private")  # fmt: skip
# bubblewrap must ignore these, or Ctrl-C would end the whole sandbox. The command must not.
RESTORE_SIGNALS = ("env", "--default-signal=INT,QUIT", "--")
_PINS = "/.pinned"


class Mount(msgspec.Struct, frozen=True):
    kind: Literal["read", "write", "hide-file", "hide-folder", "scratch", "link"]
    path: str
    source: str = ""  # By default, `path`.
    # For a source that a sandbox could swap for a symlink: it is opened without following any.
    guarded: bool = False
    size: int = 0  # The most that a scratch folder holds, if there is a limit.


class Sandbox(msgspec.Struct, frozen=True):
    """Nothing is visible but `mounts`, and nothing is set but `env`."""

    mounts: list[Mount]
    env: dict[str, str]
    network: bool = False
    pinned: list[str] = []  # Folders that cannot be renamed.


def hidden(path: str) -> Mount:
    return Mount("hide-folder" if os.path.isdir(path) else "hide-file", path)


def system_mounts() -> list[Mount]:
    mounts = [
        Mount("link", path, os.readlink(path)) if os.path.islink(path) else Mount("read", path)
        for path in SYSTEM_DIRECTORIES
        if os.path.exists(path)
    ]
    resolver = os.path.realpath("/etc/resolv.conf")
    if not resolver.startswith("/etc/") and os.path.exists(resolver):
        mounts.append(Mount("read", resolver))
    if os.geteuid() == 0:
        mounts += [hidden(path) for path in _SECRETS_OF_ROOT if os.path.exists(path)]
    return mounts


def build(sandbox: Sandbox, argv: Sequence[str], cwd: str, resources: ExitStack) -> Command:
    """`resources` must stay open until the command has started."""
    fds: list[int] = []

    def keep(fd: int) -> str:
        resources.callback(os.close, fd)
        fds.append(fd)
        return str(fd)

    words = ["--unshare-all", *["--share-net"] * sandbox.network, "--die-with-parent"]
    # A mount point holds only against processes of its own mount namespace, so allow no other.
    words += ["--unshare-user", "--disable-userns"]
    words += ["--cap-drop", "ALL", "--seccomp", keep(_in_memory(seccomp.program()))]
    words += ["--proc", "/proc", "--dev", "/dev"]
    sealed = ["/"]
    # Parents first. Of two mounts at one path, the later wins.
    mounts = {mount.path: mount for mount in sandbox.mounts}
    for mount in sorted(mounts.values(), key=lambda mount: mount.path.count("/")):
        source, bind = (
            mount.source or mount.path,
            "--bind" if mount.kind == "write" else "--ro-bind",
        )
        if mount.kind == "link":
            words += ["--symlink", source, mount.path]
        elif mount.kind == "hide-file":  # Empty and regular: Git cannot add a device.
            words += ["--perms", "0400", "--ro-bind-data", keep(_in_memory(b"")), mount.path]
        elif mount.kind in ("hide-folder", "scratch"):
            words += [*["--size", str(mount.size)] * bool(mount.size), "--tmpfs", mount.path]
            sealed += [mount.path] * (mount.kind == "hide-folder")
        elif mount.guarded:
            words += [f"{bind}-fd", keep(_open_without_symlinks(source)), mount.path]
        else:
            words += [f"{bind}-try", source, mount.path]
    if sandbox.pinned:
        # A folder cannot be renamed while it is a mount point in any view. This view is then
        # covered. Mounts in the real one would make `git mv` out of the folder fail with EXDEV.
        base = os.path.commonpath([os.path.dirname(path) for path in sandbox.pinned])
        words += ["--ro-bind-fd", keep(_open_without_symlinks(base)), _PINS]
        for path in sorted(sandbox.pinned, reverse=True):
            words += ["--tmpfs", f"{_PINS}/{os.path.relpath(path, base)}"]
        words += ["--tmpfs", _PINS]
        sealed.append(_PINS)
    words += [word for path in sealed for word in ("--remount-ro", path)]
    words += ["--clearenv", "--chdir", cwd]
    words += [word for name, value in sandbox.env.items() for word in ("--setenv", name, value)]
    # Through a descriptor, because any user can read a command line and these hold a token.
    options = keep(_in_memory(b"".join(os.fsencode(word) + b"\0" for word in words)))
    return Command([require_program("bwrap"), "--args", options, "--", *argv], {}, "/", fds, True)


def for_another_parent(command: Command) -> Command:
    """For tmux to start. It cannot inherit our descriptors, so a shell opens them again."""
    opened = " ".join(f"{fd}</proc/{os.getpid()}/fd/{fd}" for fd in command.pass_fds)
    script = f'trap "" INT QUIT; exec {opened} && exec "$@"'
    shell = [require_program("bash"), "--norc", "-c", script, "gatewayd"]
    return Command(["env", "-i", *shell, *command.argv], sandboxed=True)


def _in_memory(content: bytes) -> int:
    fd = os.memfd_create("gatewayd")
    os.pwrite(fd, content, 0)
    return fd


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
