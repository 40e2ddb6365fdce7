"""A grant: its stored record, its live form, and the files in its directory.

A grant is one generation of one name. It says what its holder may do, and knows the calls and
connections that must end with it.
"""

import hashlib
import os
import re
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import trio

from gateway.core import hosts
from gateway.core.config import Extras, Profile
from gateway.core.errors import Denied, Ended, Rule, invalid_params
from gateway.core.globs import compiled
from gateway.core.rules import Rules
from gateway.core.text import CONTROL_CHARACTER
from gateway.core.workspaces import Root
from gateway.system.paths import Paths
from gateway.system.private_files import make_private_directory, write_private_file
from gateway.system.reasons import Reason

OWNER = "owner"
UNNAMED_RUN = re.compile(r"run(-\d+)?")  # What a `gatewayd run` is called, unless it is told.
MAX_NAME_BYTES = 64
Amendable = TypeVar("Amendable", Profile, "Amendment")
Tally = Counter[str]  # What an ending closed, such as {"panes": 2}.

_ENDINGS = {
    "revoked": "was revoked",
    "expired": "has expired",
    "replaced": "was replaced by a newer generation",
    "finished": "ended with its command",
    "moved": "ended when its workspace was moved",
}


class GrantFiles:
    """The files that a grant's programs read from its directory, such as its Git config.

    Each has a copy in the state directory, since a logout empties the runtime directory.
    """

    def __init__(self, directory: Path, copies: Path) -> None:
        self._directory, self._copies = directory, copies

    def write(self, name: str, content: bytes) -> Path:
        """Write a file and its copy. `content` must hold no secret."""
        write_private_file(self._directory / name, content)
        with suppress(OSError):  # A full disk must not stop a launch.
            make_private_directory(self._copies)
            write_private_file(self._copies / name, content)
        return self._directory / name

    def read(self, name: str) -> bytes:
        return (self._copies / name).read_bytes()

    def adopt(self, but: Path) -> None:
        """Make copies of the files that an earlier release wrote, since it kept none."""
        if not self._copies.exists():
            for file in self._directory.glob("[!.]*"):
                if file != but and file.is_file():
                    self.write(file.name, file.read_bytes())

    def missing(self) -> list[str]:
        with suppress(FileNotFoundError):
            names = (name for name in os.listdir(self._copies) if not name.startswith("."))
            return [name for name in names if not (self._directory / name).exists()]
        return []

    def restore_missing(self) -> None:
        for name in self.missing():
            write_private_file(self._directory / name, (self._copies / name).read_bytes())

    def remove(self) -> None:
        for folder in (self._directory, self._copies):
            shutil.rmtree(folder, ignore_errors=True)


class Amendment(msgspec.Struct, frozen=True, omit_defaults=True):
    """The owner's changes to one grant's profile. None leaves a key as it is."""

    read: tuple[str, ...] | None = None
    write: tuple[str, ...] | None = None
    extras: Extras = Extras()
    hosts: tuple[str, ...] = ()  # From `allow` and `deny`. They never turn the filter on.

    def check(self) -> None:
        """Refuse a bad glob or host rule."""
        hosts.parsed(self.hosts)
        hosts.parsed(self.extras.hosts)
        for patterns in (self.read, self.write, self.extras.allow_secrets):
            compiled(patterns or ())

    def applied_to(self, earlier: Amendable) -> Amendable:
        globs = {"read": self.read, "write": self.write}
        changes: dict[str, object] = {key: v for key, v in globs.items() if v is not None}
        if isinstance(earlier, Amendment):
            changes["extras"] = self.extras.added_to(earlier.extras)
            # `hosts` apply after `extras`, so a new `--host` goes there too, to have the last word.
            later = (*self.extras.hosts, *self.hosts) if earlier.hosts else self.hosts
            changes["hosts"] = hosts.appended(earlier.hosts, later)
            return msgspec.structs.replace(earlier, **changes)
        profile = self.extras.added_to(msgspec.structs.replace(earlier, **changes))
        return profile.with_hosts(self.hosts) if profile.has_filter else profile

    def without_hosts(self) -> "Amendment":
        return msgspec.structs.replace(self, hosts=())


class GrantRecord(msgspec.Struct, frozen=True, kw_only=True):
    """A grant as it is stored. Changing its fields needs a migration of the state store."""

    key: str  # Unique among all generations; it names the private directory.
    name: str
    generation: int
    workspace: str
    root: str
    root_identity: str
    parent: str | None
    profile_name: str
    profile: Profile  # As it was when the grant was made.
    created_at: float
    expires_at: float | None
    agent_kind: str | None = None  # If it was made for an agent, and so ends with that one's pane.
    amendment: Amendment = Amendment()
    ceilings: tuple[Profile, ...] = ()  # Further profiles that it must keep within.
    run_kind: str | None = None  # If it was made for a `gatewayd run` of a known agent.


def check_name(name: str) -> None:
    size = len(name.encode())
    if not 1 <= size <= MAX_NAME_BYTES or name != name.strip() or CONTROL_CHARACTER.search(name):
        raise invalid_params(
            f"a name is 1 to {MAX_NAME_BYTES} bytes, without control characters or outer spaces"
        )


def ending_denial(record: GrantRecord, why: str, kind: type[Denied] = Denied) -> Denied:
    return kind(
        Reason(f"grant_{why}"),
        f"generation {record.generation} of {record.name!r} {_ENDINGS[why]}; "
        "make a new one with `gatewayd grant`",
        Rule("expiry" if why == "expired" else "generation", record.name),
    )


class Grant:
    """One live generation of a name, with its rights and its place among the other grants.

    `rules` are its own, cut down to those of every ancestor. `lineage` is the grant and its
    ancestors, nearest first. Its holds are the calls and connections that its end cancels.
    """

    def __init__(
        self, record: GrantRecord, root: Root, parent: "Grant | None", paths: Paths
    ) -> None:
        self.record, self.root, self.parent = record, root, parent
        self.directory = paths.grant_directory(record.key)
        self.files = GrantFiles(self.directory.path, paths.grant_file_copies / record.key)
        # The admin socket and the workspace's well-known ee socket speak for the owner.
        self.control_socket = self.directory.control_socket if parent else paths.admin_socket
        self.ee_socket = self.directory.ee_socket if parent else paths.ee_socket(record.workspace)
        self.name, self.generation = record.name, record.generation
        self.kind = record.agent_kind or record.run_kind
        self.children: dict[Grant, None] = {}
        self.lineage: tuple[Grant, ...] = (self, *(parent.lineage if parent else ()))
        self.owner = self.lineage[-1]
        self.is_owner = parent is None
        # The ancestor that the owner made. Its descendants draw on its share of what is limited.
        self.head = self.lineage[-2] if parent else self
        self.workspace = self.owner.root
        self.expires_at = min(
            (g.record.expires_at for g in self.lineage if g.record.expires_at), default=None
        )
        self.sibling_group = _sibling_group(record)
        self.derive_rules()

        self.ended: str | None = None  # Why; a key of _ENDINGS.
        self.closed = trio.Event()
        self.commit_lock = threading.Lock()
        self._holds: dict[trio.CancelScope, str] = {}
        self._released = trio.Event()

    def derive_rules(self) -> None:
        """Work out `profile` and `rules`, at first and after an amendment here or above."""
        record, parent = self.record, self.parent
        base = record.profile
        # A profile that was passed on follows its source, so an amendment reaches the children.
        if parent and not parent.is_owner and base == parent.record.profile:
            base = parent.profile
        # The hosts follow too, even if the globs differ or a flag or ceiling turned the filter on.
        if parent and parent.rules.hosts and record.profile.hosts == parent.record.profile.hosts:
            inherited = tuple(map(str, parent.rules.hosts[0].rules))
            base = msgspec.structs.replace(base, hosts=inherited, trusted=False)
        self.profile: Profile = record.amendment.applied_to(base)
        rules = Rules.of(self.name, self.profile)
        for ceiling in record.ceilings:
            rules = rules.within(Rules.of(self.name, record.amendment.applied_to(ceiling)))
        self.rules: Rules = rules.within(parent.rules) if parent else rules

    def holder_of(self, lacks: Callable[[Profile], bool]) -> "Grant":
        """The nearest of this grant and its ancestors whose own profile `lacks` something."""
        return next(g for g in self.lineage if any(map(lacks, (g.profile, *g.record.ceilings))))

    def is_sibling_of(self, other: "Grant") -> bool:
        """Whether these two agents may watch each other and delegate to each other."""
        return (
            bool(self.sibling_group)
            and self.sibling_group == other.sibling_group
            and self.rules.siblings
            and other.rules.siblings
            # With different amendments, the narrower agent could have the wider one act for it.
            # Hosts do not count: answering one agent's question must not separate the two.
            and self.record.amendment.without_hosts() == other.record.amendment.without_hosts()
            and self.record.ceilings == other.record.ceilings
        )

    def could_address(self, lineage: Sequence[str], sibling_group: str) -> bool:
        """Whether this grant may know of an ended pane or agent with these grant keys and group."""
        is_sibling = (
            self.rules.siblings and bool(sibling_group) and sibling_group == self.sibling_group
        )
        return is_sibling or self.record.key in lineage

    def family(self) -> list["Grant"]:
        """This grant and its descendants, parents first."""
        return [self, *(g for child in self.children for g in child.family())]

    def governs(self, other: "Grant") -> bool:
        return self in other.lineage

    def require_in_place(self) -> None:
        if not self.ended:  # The roots of an ended grant are closed.
            self.workspace.require_in_place()
            if self.root is not self.workspace:
                self.root.require_in_place()

    def require_live(self, now: float) -> None:
        if self.ended:
            raise ending_denial(self.record, self.ended)
        if self.expires_at is not None and now >= self.expires_at:
            raise ending_denial(self.record, "expired")

    @contextmanager
    def hold(self, what: str) -> Iterator[None]:
        """Run a call or a connection that the grant's end cancels, and then waits for."""
        if not self.ended:
            with trio.CancelScope() as scope:
                self._holds[scope] = what
                try:
                    yield
                    return
                finally:
                    del self._holds[scope]
                    if self.ended and not self._holds:
                        self._released.set()
        assert self.ended
        raise ending_denial(self.record, self.ended, Ended)

    @property
    def holds(self) -> list[str]:
        return list(self._holds.values())

    def cancel_holds(self) -> None:
        for scope in self._holds:
            scope.cancel()

    async def wait_released(self) -> None:
        """Wait until the grant's calls and connections have ended.

        Worker threads are never abandoned, so this also waits for a commit under way.
        """
        if self._holds:
            await self._released.wait()
        await self.wait_committed()

    async def wait_committed(self) -> None:
        """Wait until any commit that was checked before now has landed.

        The wait has a thread of its own, so it does not depend on a free shared one.
        """
        if self.commit_lock.locked():
            await trio.to_thread.run_sync(
                self._wait_for_commit_lock, limiter=trio.CapacityLimiter(1)
            )

    def _wait_for_commit_lock(self) -> None:
        with self.commit_lock:
            pass


def _sibling_group(record: GrantRecord) -> str:
    """An id that agents share if one parent started them with one profile. Otherwise empty."""
    if not (record.agent_kind and record.profile.siblings):
        return ""
    made_from = msgspec.json.encode([record.parent, record.profile_name, record.profile.identity()])
    return hashlib.sha256(made_from).hexdigest()[:32]
