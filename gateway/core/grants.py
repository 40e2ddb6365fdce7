"""One generation of one name: what it may do, and what must end with it."""

import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import msgspec
import trio

from gateway.core.config import Action, Profile
from gateway.core.errors import Denied, Ended, invalid_params
from gateway.core.globs import Globs, compiled
from gateway.core.text import CONTROL_CHARACTER
from gateway.core.workspaces import Root
from gateway.system.paths import Paths

OWNER = "owner"
MAX_NAME_BYTES = 64
Tally = Counter[str]  # What an ending closed, such as {"panes": 2}.
Closer = Callable[["Grant"], Awaitable[Tally]]

_ENDINGS = {
    "revoked": "was revoked",
    "expired": "has expired",
    "replaced": "was replaced by a newer generation",
    "finished": "ended with its command",
}


class GrantRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The stored form. Changing it means a migration of the state."""

    key: str  # Unique among all generations; it names the private directory.
    name: str
    generation: int
    workspace: str
    root: str
    root_identity: str
    parent: str | None
    profile_name: str
    profile: Profile
    created_at: float
    expires_at: float | None
    for_agent: bool = False  # Then a restart that finds no such agent ends it.


def check_name(name: str) -> None:
    size = len(name.encode())
    if not 1 <= size <= MAX_NAME_BYTES or name != name.strip() or CONTROL_CHARACTER.search(name):
        raise invalid_params(
            f"a name is 1 to {MAX_NAME_BYTES} bytes, without control characters or outer spaces"
        )


def ending_denial(record: GrantRecord, why: str, kind: type[Denied] = Denied) -> Denied:
    return kind(
        f"grant_{why}",
        f"generation {record.generation} of {record.name!r} {_ENDINGS[why]}; "
        "make a new one with `gatewayd grant`",
    )


class Grant:
    def __init__(
        self, record: GrantRecord, root: Root, parent: "Grant | None", paths: Paths
    ) -> None:
        self.record, self.root, self.parent = record, root, parent
        self.directory = paths.grant_directory(record.key)
        # The admin socket and the workspace's well-known ee socket speak for the owner.
        self.control_socket = self.directory.control_socket if parent else paths.admin_socket
        self.ee_socket = self.directory.ee_socket if parent else paths.ee_socket(record.workspace)
        self.name, self.generation, self.profile = record.name, record.generation, record.profile
        self.children: dict[Grant, None] = {}

        # A call must pass every ancestor's rules, and they never change, so they are joined here.
        self.lineage: tuple[Grant, ...] = (self, *(parent.lineage if parent else ()))
        self.owner, self.is_owner = self.lineage[-1], parent is None
        self.workspace = self.owner.root
        self.trusted = all(g.profile.trusted for g in self.lineage)
        self.gates_writes = any(g.profile.gate_writes for g in self.lineage)
        self.actions = frozenset(
            a for a in Action if all(a in g.profile.actions for g in self.lineage)
        )
        self.expires_at = min(
            (g.record.expires_at for g in self.lineage if g.record.expires_at), default=None
        )
        self.read_limits = self._limits("read")
        self.write_limits = self._limits("write")

        self.ended: str | None = None  # Why; a key of _ENDINGS.
        self.closed = trio.Event()
        self.commit_lock = threading.Lock()
        self._holds: set[trio.CancelScope] = set()
        self._released = trio.Event()

    def _limits(self, operation: str) -> list[tuple["Grant", Globs]]:
        scopes = [(g, compiled(getattr(g.profile, operation))) for g in self.lineage]
        return [(g, globs) for g, globs in scopes if not globs.everything]

    def family(self) -> list["Grant"]:
        """This grant and its descendants, parents first."""
        return [self, *(g for child in self.children for g in child.family())]

    def governs(self, other: "Grant") -> bool:
        return self in other.lineage

    def require_live(self, now: float) -> None:
        if self.ended:
            raise ending_denial(self.record, self.ended)
        if self.expires_at is not None and now >= self.expires_at:
            raise ending_denial(self.record, "expired")

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Run a call or a connection that the grant's end cancels, and then waits for."""
        if not self.ended:
            with trio.CancelScope() as scope:
                self._holds.add(scope)
                try:
                    yield
                    return
                finally:
                    self._holds.remove(scope)
                    if self.ended and not self._holds:
                        self._released.set()
        assert self.ended
        raise ending_denial(self.record, self.ended, Ended)

    def cancel_holds(self) -> None:
        for scope in self._holds:
            scope.cancel()

    async def wait_released(self) -> None:
        """Worker threads are never abandoned, so this also waits for a commit under way."""
        if self._holds:
            await self._released.wait()
        if self.commit_lock.locked():
            await trio.to_thread.run_sync(self._pass_commit_lock)

    def _pass_commit_lock(self) -> None:
        with self.commit_lock:
            pass
