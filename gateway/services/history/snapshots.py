"""The snapshots of one root, whose files and Git state are read concurrently."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import cache, partial
from typing import NamedTuple, TypeVar

import msgspec
import trio

from gateway.core.errors import GatewayError, Refused
from gateway.core.settings import Settings
from gateway.core.tasks import together
from gateway.core.workspaces import Root
from gateway.services.history.records import SavedGit, Snapshot
from gateway.services.history.scan import SaveOptions, Scan
from gateway.services.history.store import Store
from gateway.services.history.trees import Trees
from gateway.services.repo import index_rows
from gateway.services.repo.ignored_files import IgnoredFiles
from gateway.services.repo.service import Repositories
from gateway.services.repo.states import GitStates, State, commit_of
from gateway.system.errors import HostError
from gateway.system.reasons import Reason

T = TypeVar("T")
MAX_NAMED = 100  # Of the files that a snapshot left out.
MAX_PACKS = 64  # Each holds what is new since the last. After these, one holds it all again.
GIT_SECONDS = 30
_QUICK_PASS_SECONDS = 0.02


class _FromGit(NamedTuple):
    """What Git last said, and how its files were then."""

    times: object = None
    index_version: str = ""
    ignored: set[str] = set()
    saved: SavedGit | None = None
    id: bytes | None = None


class _Taken(NamedTuple):
    """A snapshot, with what decides who else can use it."""

    snapshot: Snapshot
    number: int  # What `Snapshots.begun` became with it.
    earlier: Sequence[bytes]
    ignored: Mapping[bytes, set[bytes]]

    def fits(self, store: Store, earlier: Sequence[bytes]) -> bool:
        """Whether `earlier` leads to this snapshot too.

        Earlier trees matter only where they have saved something that is ignored now.
        """
        both, saved_names = {*earlier, *self.earlier}, Trees(store.load).saved_names
        return earlier == self.earlier or not any(
            names & saved_names(both, folder) for folder, names in self.ignored.items()
        )


class Snapshots:
    """The taker of one root's snapshots.

    Whoever takes a snapshot, or changes the root back to one, holds `lock`.
    """

    def __init__(
        self,
        settings: Settings,
        repositories: Repositories,
        store: Store,
        workspace: str,
        root: str,
    ) -> None:
        self._settings, self._repositories, self._store = settings, repositories, store
        self._workspace, self.root = workspace, root
        self.lock = trio.StrictFIFOLock()
        self.begun = 0
        self.scan: Scan | None = None  # The scan under way.
        self.problems: list[str] = []  # What the last snapshot lacks, in words.
        self._own_thread = trio.CapacityLimiter(2)  # A large root holds up no other.
        self._last: _Taken | None = None
        self._git = _FromGit()

    async def in_thread(self, work: Callable[..., T], *args: object) -> T:
        return await trio.to_thread.run_sync(work, *args, limiter=self._own_thread)

    def open_root(self) -> Root:
        if os.path.realpath(self.root) != self.root or not os.path.isdir(self.root):
            raise Refused(Reason.ROOT_GONE, f"{self.root} is no longer there")
        return Root(self.root)

    async def take(
        self, earlier: Sequence[Snapshot], *, after: int | None = None, for_undo: bool = False
    ) -> Snapshot:
        """Take a snapshot. What the `earlier` ones have is saved even if it is ignored now.

        Callers that ask at the same time share one, if each passes as `after` the value that
        `begun` had when it asked.
        """
        trees = sorted({snapshot.tree for snapshot in earlier})
        last = self._last
        is_recent = after is not None and last is not None and last.number > after
        if last and is_recent and await self.in_thread(last.fits, self._store, trees):
            return last.snapshot
        self.begun += 1
        await self._repositories.bring_out(self.root)
        if earlier and not self._git.saved:
            self._git = _FromGit(saved=await self.in_thread(self._store.load_git, earlier[-1].git))
        with closing(self.open_root()) as root:
            limit = self._settings.config.checkpoints.max_file_mb << 20
            scan = await self.in_thread(Scan, self._store, root, self._settings.policy, limit)
            self.scan = scan
            try:
                snapshot = await self._take(scan, trees, for_undo=for_undo)
            finally:
                self.scan = None
        self._last = _Taken(snapshot, self.begun, trees, scan.ignored)
        return snapshot

    async def _take(self, scan: Scan, earlier: list[bytes], *, for_undo: bool) -> Snapshot:
        states, ignored_files = await self._repositories.for_checkpoints(self._workspace, self.root)
        git = self._git
        state: State | None = None
        compared = trio.Event()
        tree = b""
        self.problems = []
        self._git = git._replace(times=None)  # In case this one is cut short.

        async def compare_times() -> None:
            await self.in_thread(scan.compare_times)
            compared.set()

        async def ask_git() -> None:
            """Ask Git for its state, unless a small root soon turns out to be unchanged."""
            nonlocal git, state
            times = await self._git_times(states, ignored_files)
            with trio.move_on_after(_QUICK_PASS_SECONDS):
                await compared.wait()
            is_same = compared.is_set() and scan.is_unchanged and not scan.repositories
            if not (is_same and times is not None and times == git.times):
                git, state = await self._ask_git(states, ignored_files, scan.repositories, times)

        @cache
        def tracked() -> index_rows.TrackedPaths:
            listing = state.index_listing if state else None
            if listing is None:
                listing = self._store.load(git.saved.index) if git.saved else b""
            prefix = os.path.relpath(self.root, states.checkout.top) if states else "."
            start = b"" if prefix == "." else os.fsencode(prefix + "/")
            return index_rows.TrackedPaths(listing, start)

        def ignored_in(repository: str) -> Iterable[str]:
            return trio.from_thread.run(self._ignored, ignored_files, [repository])

        async def save_files() -> None:
            nonlocal tree
            limit = self._settings.config.checkpoints.max_store_mb << 20
            room = limit - await self.in_thread(self._store.size)
            options = SaveOptions(
                ignored=git.ignored,
                ignored_in=ignored_in,
                tracked=tracked,
                earlier=earlier,
                room=room,
                earlier_always_fit=for_undo,
            )
            tree = await self.in_thread(scan.save, options)

        async def save_git() -> None:
            nonlocal git
            if states and state:
                git = await self._save_git(states, state, git)

        await together(compare_times, ask_git)
        await together(save_files, save_git)
        self._git = git._replace(times=None) if self.problems else git
        left_out = sorted(scan.left_out)
        return Snapshot(tree, git.id, left_out[:MAX_NAMED], len(left_out))

    async def _git_times(self, states: GitStates | None, ignored_files: IgnoredFiles) -> object:
        times = await self.in_thread(states.file_signatures) if states else []
        rules = await self._ask_or_default(ignored_files.users_rules, b"", "")
        return None if times is None else (times, rules)

    async def _ask_git(
        self,
        states: GitStates | None,
        ignored_files: IgnoredFiles,
        nested: list[str],
        times: object,
    ) -> tuple[_FromGit, State | None]:
        before = self._git
        ignored: set[str] = set()
        state: State | None = None
        version = states.index_version() if states else ""

        async def list_ignored() -> None:
            ignored.update(await self._ignored(ignored_files, ["", *nested]))

        async def read_state() -> None:
            nonlocal state
            if states:
                is_new = not before.saved or version != before.index_version
                read = partial(states.read, with_index=is_new)
                state = await self._ask_or_default(
                    read, None, "the branch and the index are not in it"
                )

        await together(list_ignored, read_state)
        saved = before.saved if state else None
        return _FromGit(times=times, index_version=version, ignored=ignored, saved=saved), state

    async def _ignored(self, ignored_files: IgnoredFiles, repositories: list[str]) -> set[str]:
        ask = partial(ignored_files.ignored, repositories)
        return await self._ask_or_default(ask, set[str](), "ignored files are in it too")

    async def _ask_or_default(self, ask: Callable[[], Awaitable[T]], default: T, lack: str) -> T:
        """Git's answer, or else `default`: the files are worth saving even when Git cannot help.

        `lack` says what the snapshot then lacks, for `problems`.
        """
        why = f"Git did not answer in {GIT_SECONDS} s"
        with trio.move_on_after(GIT_SECONDS):
            try:
                return await ask()
            except (GatewayError, HostError) as error:
                why = str(error)
        if lack and os.path.lexists(f"{self.root}/.git"):
            self.problems.append(f"{lack}: {why}")
        return default

    async def _save_git(self, states: GitStates, state: State, git: _FromGit) -> _FromGit:
        before, commit = git.saved, commit_of(state.head, state.branches)
        if state.index_listing is None:
            assert before
            index = before.index
        else:
            index = await self.in_thread(self._store.add, state.index_listing)
        packs = before.packs if before else []
        if not before or (before.commit, before.index) != (commit, index):
            known = before.commit if before and len(packs) < MAX_PACKS else None
            packs = packs if len(packs) < MAX_PACKS else []
            pack = await self._ask_or_default(partial(states.pack, commit, known), None, "")
            limit = self._settings.config.checkpoints.max_store_mb << 20
            if pack and len(pack) < (limit - await self.in_thread(self._store.size)) // 2:
                packs = list(dict.fromkeys([*packs, await self.in_thread(self._store.add, pack)]))
        saved = SavedGit(
            head=state.head,
            branches=state.branches,
            operations=state.operations,
            index=index,
            packs=packs,
        )
        id = await self.in_thread(self._store.add, msgspec.msgpack.encode(saved))
        return git._replace(saved=saved, id=id)
