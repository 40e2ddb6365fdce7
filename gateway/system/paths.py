"""Where gatewayd keeps its sockets and files."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

# Pi refuses a longer endpoint, and the kernel's own limit is only 7 bytes more.
MAX_SOCKET_PATH = 100
# Names the directory of the grant that a pane or `gatewayd run` belongs to.
GRANT_DIR_VARIABLE = "GATEWAYD_GRANT_DIR"
# Lets a revoke find the unsandboxed processes of a grant that have left their pane.
GRANT_KEY_VARIABLE = "GATEWAYD_GRANT_KEY"
BRIEFED_VARIABLE = "GATEWAYD_BRIEFED"  # Set for `gatewayd mcp` where a hook gives the memories.
PANE_VARIABLE = "PEBREL_PANE_ID"
# An empty folder that every sandbox has. Unlike a variable, it cannot be lost on the way.
SANDBOX_MARK = "/.gatewayd-sandbox"


class GrantDirectory:
    """The private directory of one generation of a grant, with its sockets and token."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.ee_socket = path / "ee.sock"
        self.control_socket = path / "control.sock"
        self.token_file = path / "token"


class Paths:
    """The paths of gatewayd's sockets and files.

    Everything is under `$GATEWAYD_HOME` when that is set, else in the XDG directories.
    """

    def __init__(self, environ: Mapping[str, str] = os.environ, kept: Path | None = None) -> None:
        """`kept` is an earlier daemon's runtime directory, to go on using."""
        home, runtime = environ.get("GATEWAYD_HOME"), environ.get("XDG_RUNTIME_DIR")
        self.home = Path(home).expanduser().resolve() if home else None
        if self.home:
            self.runtime, self.ee = self.home / "run", self.home / "ee"
        elif runtime and can_make(Path(runtime)):  # Not after `su`, or a logout.
            base = Path(runtime).resolve()
            self.runtime, self.ee = base / "gatewayd", base / "ee"
        else:
            base = Path(environ.get("TMPDIR") or "/tmp").resolve()
            self.runtime, self.ee = base / f"gatewayd-{os.geteuid()}", base / f"ee-{os.geteuid()}"
        if not self.home and len(bytes(self.ee / f"d-{0:016}.sock")) > MAX_SOCKET_PATH:
            self.ee = Path("/tmp").resolve() / f"ee-{os.geteuid()}"
        self.runtime = kept or self.runtime
        self.admin_socket = self.runtime / "admin.sock"
        self.tmux_socket = self.runtime / "tmux.sock"
        # Sandboxes see this directory, so it holds only sockets that ask for a credential.
        self.api = self.runtime / "api"
        self.pi_socket = self.api / "pi.sock"
        self.nebula_socket = self.api / "nebula.sock"
        self.command = self.api / "bin" / "gatewayd"
        self.hook = self.api / "bin" / "gatewayd-hook"
        self.hook_program = self.api / "hook.py"
        self.grants = self.runtime / "g"

    def _directory(self, kind: str) -> Path:
        if self.home:
            return self.home / kind
        import platformdirs

        directory: Path = getattr(platformdirs, f"user_{kind}_path")("gatewayd")
        return directory.resolve()

    @cached_property
    def state(self) -> Path:
        return self._directory("state")

    @cached_property
    def data(self) -> Path:
        return self._directory("data")

    @cached_property
    def cache(self) -> Path:
        return self._directory("cache")

    @cached_property
    def config_file(self) -> Path:
        return (self.home or self._directory("config")) / "config.toml"

    @property
    def spare_admin_socket(self) -> Path:
        """A second admin socket, for a command that cannot find the daemon's runtime directory."""
        return self.state / "admin.sock"

    @property
    def last_runtime_directory(self) -> Path:
        return self.state / "runtime-directory"

    @property
    def last_options(self) -> Path:
        return self.state / "options.json"

    @property
    def last_tmux_socket(self) -> Path:
        return self.state / "tmux-socket"

    @property
    def log_file(self) -> Path:
        return self.state / "log" / "gatewayd.jsonl"

    @property
    def log_position(self) -> Path:
        return self.state / "log-position"

    @property
    def state_store(self) -> Path:
        return self.state / "state.db"

    @property
    def memory_stores(self) -> Path:
        return self.data / "memory"

    @property
    def private_git_directories(self) -> Path:
        return self.data / "git"

    @property
    def history_stores(self) -> Path:
        return self.data / "history"

    @property
    def scratch(self) -> Path:
        return self.cache / "scratch"

    @property
    def hazard_records(self) -> Path:
        return self.state / "hazards"

    @property
    def process_records(self) -> Path:
        return self.state / "running"

    @property
    def grant_file_copies(self) -> Path:
        return self.state / "grant-files"

    @property
    def network_records(self) -> Path:
        return self.state / "networks"

    @property
    def authority_key(self) -> Path:
        """The key of the proxy's certificate authority."""
        return self.state / "proxy-ca.key"

    @property
    def writable_places(self) -> Path:
        return self.state / "writable-places"

    @property
    def recorded_targets(self) -> Path:
        return self.state / "recorded-targets.json"

    @property
    def git_pointers(self) -> Path:
        return self.state / "git-pointers"

    @property
    def pending_revoke(self) -> Path:
        """Exists from a `revoke --all` without a daemon until the next daemon has stored it."""
        return self.state / "revoke-all"

    @cached_property
    def own(self) -> tuple[str, ...]:
        """gatewayd's own places, which no file call and no sandbox may reach."""
        config = self.config_file if self.home else self.config_file.parent
        places = self.runtime, self.ee, self.state, self.data, self.cache, config
        return tuple(map(str, (*places, self.config_file.resolve())))

    def ee_socket(self, workspace: str) -> Path:
        return self.ee / f"d-{workspace_hash(workspace)}.sock"

    def memory_store(self, workspace: str) -> Path:
        return self.memory_stores / f"{workspace_hash(workspace)}.db"

    def history_store(self, workspace: str) -> Path:
        return self.history_stores / f"{workspace_hash(workspace)}.db"

    def sandbox_homes(self, workspace: str) -> Path:
        return self.cache / "homes" / workspace_hash(workspace)

    def grant_directory(self, key: str) -> GrantDirectory:
        return GrantDirectory(self.grants / key)


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if os.path.exists(place))


def can_make(directory: Path) -> bool:
    """Whether this user can write in it, or can make it."""
    return os.access(nearest_existing(directory), os.W_OK | os.X_OK)


def workspace_hash(workspace: str) -> str:
    import hashlib

    return hashlib.sha256(os.fsencode(workspace)).hexdigest()[:16]


def is_within(path: str, directory: str) -> bool:
    """Whether `path` is `directory` or lies under it. Both must be normalized."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def is_inside_a_grant() -> bool:
    """Whether this process runs in a sandbox, or in a pane that is not the owner's."""
    return GRANT_DIR_VARIABLE in os.environ or os.path.isdir(SANDBOX_MARK)


def split_mounts(given: Iterable[str], start: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Split `DIR` and `DIR:rw` into read-only and writable paths, relative ones from `start`."""
    read_only, writable = list[str](), list[str]()
    for mount in given:
        path = os.path.expanduser(mount[:-3] if mount.endswith((":rw", ":ro")) else mount)
        path = os.path.normpath(os.path.join(start, path))
        if mount.endswith(":rw"):
            writable.append(path)
        else:
            read_only.append(path)
    return tuple(read_only), tuple(writable)
