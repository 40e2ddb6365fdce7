"""The watch for files that a sandbox leaves in its root and that would run outside it.

Such a file, a hazard, is a Git hook or an agent's settings, for example. The user is told of it.
"""

import json
import os
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import msgspec
import trio

from gateway.core.errors import GatewayError
from gateway.core.grants import Grant
from gateway.core.registry import GrantObserver
from gateway.core.settings import Settings
from gateway.core.tasks import Tasks
from gateway.core.workspaces import Root
from gateway.services.notices import Notices, Place
from gateway.services.repo.hazards import Hazards, Start
from gateway.services.repo.service import Repositories
from gateway.services.sandbox.protection import Search, walk
from gateway.system import nofollow
from gateway.system.errors import HostError
from gateway.system.fingerprints import fingerprint
from gateway.system.folder_events import FolderEvents, PathEvents
from gateway.system.paths import workspace_hash
from gateway.system.private_files import make_private_directory, write_private_file

MAX_NAMED = 12  # In one report.
_REST_SECONDS = 0.05  # Between two checks of the Git directory.
_REST_FACTOR = 10  # A search in the background takes at most a tenth of the time.
_MIN_SEARCH_REST_SECONDS = 2
_HEADLINE = "Something that an agent could write may run outside its sandbox"


class _Record(msgspec.Struct):
    """What was last seen of a root. It is stored, so that what happens with no daemon is found."""

    workspace: str
    root: str
    start: Start | None = None
    repositories: list[str] = []  # Those that were there at the start.
    pinned_folders: list[str] = []  # No sandbox can change what is in them.
    of_settings: Hazards = {}
    of_tree: Hazards = {}


class _RootWatch:
    """The watch on one root, from its first sandbox until its last grant has ended."""

    def __init__(
        self,
        record: _Record,
        file: Path,
        settings: Settings,
        repositories: Repositories,
        events: FolderEvents,
        notices: Notices,
    ) -> None:
        self.record, self._file, self._settings = record, file, settings
        self._repositories, self._notices = repositories, notices
        self.grants: set[Grant] = set()
        self.has_begun = False
        self.lock, self._git_lock = trio.StrictFIFOLock(), trio.StrictFIFOLock()
        self.following = trio.CancelScope()
        self._changed, self.wants_search = trio.Event(), trio.Event()
        self._paths = PathEvents(events, lambda: self._changed.set())  # noqa: PLW0108
        self._events = events
        self._own_thread = trio.CapacityLimiter(1)

    async def begin(self, search: Search | None) -> None:
        """Record the root as it is before any sandbox runs, to compare with later."""
        record = self.record
        record.start = await self._repositories.note_start(record.workspace, record.root)
        search = search or await self._search()
        record.repositories = search.repositories
        checkout = record.start and record.start.checkout
        if not checkout or (not checkout.is_linked and checkout.top == record.root):
            paths = (f"{record.root}/{path}" for path in search.protection.read_only)
            record.pinned_folders = list(filter(nofollow.is_folder, paths))
        await self.check_git(is_first=True)
        record.of_tree = await self._of_tree(search)
        self._store()
        self.has_begun = True

    async def follow(self) -> None:
        with self.following:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._search_when_asked)
                while True:
                    await self._changed.wait()
                    await self.reporting_failure(self.check_git)
                    await trio.sleep(_REST_SECONDS)

    async def _search_when_asked(self) -> None:
        while True:
            await self.wants_search.wait()
            self.wants_search, began = trio.Event(), trio.current_time()
            async with self.lock:
                await self.reporting_failure(self.check_whole_root)
            took = trio.current_time() - began
            await trio.sleep(max(_MIN_SEARCH_REST_SECONDS, _REST_FACTOR * took))

    def close(self) -> None:
        self.following.cancel()
        self._paths.watch(())

    def may_have_changed(self) -> bool:
        self._events.deliver()
        return self._changed.is_set() or self._git_lock.locked() or not self._paths.is_complete

    async def check_git(self, *, is_first: bool = False) -> None:
        record = self.record
        git = self._repositories.hazards(record.root, record.start)
        async with self._git_lock:
            if self._changed.is_set():
                self._changed = trio.Event()
            top = record.start.checkout.common if record.start else ""
            for _ in range(3):  # A folder may have been made before its parent was watched.
                places = await trio.to_thread.run_sync(git.places, limiter=self._own_thread)
                if self.following.cancel_called or not self._paths.watch((top, p) for p in places):
                    break
            for line in await git.set_aside():
                self._report(line)
            before, record.of_settings = record.of_settings, await git.of_settings()
            if not is_first:
                self._report_changes(before, record.of_settings)

    async def check_whole_root(self) -> None:
        """Check the Git directory and search the files. The caller holds `lock`."""
        record = self.record
        if os.path.isdir(record.root):
            await self.check_git()
            before, record.of_tree = record.of_tree, await self._of_tree(await self._search())
            self._report_changes(before, record.of_tree)

    async def _search(self) -> Search:
        def search() -> Search:
            with closing(Root(self.record.root)) as root:
                return walk(self._settings.policy, root, [root.path])

        return await trio.to_thread.run_sync(search, limiter=self._own_thread)

    async def _of_tree(self, search: Search) -> Hazards:
        record = self.record

        def of_protected_paths() -> Hazards:
            paths = (
                f"{record.root}/{p}" for p in (*search.protection.read_only, *search.symlinked)
            )
            found = {path: fingerprint(path) for path in paths if path not in record.pinned_folders}
            unlisted = (f"{record.root}/{path}" for path in search.protection.unlisted)
            return found | {f"{path}, which cannot be searched": "closed" for path in unlisted}

        git = self._repositories.hazards(record.root, record.start)
        found = await git.of_tree(search.repositories)
        found |= await git.entered_by_status(but=record.repositories)
        if any((search.protection.read_only, search.protection.unlisted, search.symlinked)):
            found |= await trio.to_thread.run_sync(of_protected_paths, limiter=self._own_thread)
        return found

    def _report_changes(self, before: Hazards, now: Hazards) -> None:
        changed = [name for name, value in now.items() if before.get(name) != value]
        if changed:
            more = f"; and {len(changed) - MAX_NAMED} more" if len(changed) > MAX_NAMED else ""
            self._report(
                "this changed while a sandbox ran, and can run code at your next Git command or "
                f"agent start: {'; '.join(changed[:MAX_NAMED])}{more}. Check it, unless it was you"
            )
        if before != now:
            self._store()

    async def reporting_failure(self, check: Callable[[], Awaitable[None]]) -> None:
        try:
            await check()
        except (GatewayError, HostError, OSError) as error:
            self._report(
                f"{self.record.root} could not be checked for what a sandbox left: {error}"
            )

    def _report(self, text: str) -> None:
        place = Place(self.record.workspace, self.record.root)
        self._notices.report(place, "sandbox.hazard", text, headline=_HEADLINE)

    def _store(self) -> None:
        with suppress(OSError):  # A full disk must not stop a launch.
            make_private_directory(self._file.parent)
            # Unlike msgspec, the standard library carries a name that is not UTF-8.
            write_private_file(self._file, json.dumps(msgspec.to_builtins(self.record)).encode())


class HazardWatch(GrantObserver):
    """The watches on all roots that sandboxes can write.

    A Git directory is checked whenever it changes. The rest of a root is searched when a grant
    ends, and in the background after commands and turns.
    """

    def __init__(
        self,
        settings: Settings,
        repositories: Repositories,
        events: FolderEvents,
        notices: Notices,
        tasks: Tasks,
    ) -> None:
        self._folder, self._tasks = settings.paths.hazard_records, tasks
        self._parts = settings, repositories, events, notices
        self._by_root: dict[str, _RootWatch] = {}
        self._final_checks: dict[trio.Event, str] = {}  # Those under way, with their root.

    def _open(self, record: _Record) -> _RootWatch:
        watch = _RootWatch(record, self._folder / workspace_hash(record.root), *self._parts)
        self._by_root[record.root] = watch
        self._tasks.spawn("watching a root", watch.follow)
        return watch

    async def before_launch(self, grant: Grant, search: Search | None) -> None:
        """Start watching the grant's root. `search` is a recent search of the whole root."""
        root = grant.root.path
        if grant.ended:
            return
        watch = self._by_root.get(root) or self._open(_Record(grant.workspace.path, root))
        watch.grants.add(grant)
        if not watch.has_begun:
            async with watch.lock:
                if not watch.has_begun:
                    await watch.begin(search)

    async def after_command(self, root: str) -> None:
        if (watch := self._by_root.get(root)) and watch.has_begun:
            watch.wants_search.set()
            if watch.may_have_changed():
                check = partial(watch.reporting_failure, watch.check_git)
                await self._tasks.run_to_completion("looking at a Git directory", check)

    async def release(self, grant: Grant) -> None:
        """Check the root in the background, since an agent may have made it very large."""
        if (watch := self._by_root.get(grant.root.path)) and grant in watch.grants:
            watch.grants.remove(grant)
            self._start_final_check(watch)

    def _start_final_check(self, watch: _RootWatch) -> None:
        async def check() -> None:
            try:
                async with watch.lock:
                    # Of the grants that end together, the last one's search does for all.
                    if watch.has_begun and done is self._latest(root):
                        await watch.reporting_failure(watch.check_whole_root)
                    is_open = self._by_root.get(root) is watch  # A later check may have run first.
                    if is_open and not watch.grants and done is self._latest(root):
                        self._by_root.pop(root).close()
                        (self._folder / workspace_hash(root)).unlink(missing_ok=True)
            finally:
                del self._final_checks[done]
                done.set()

        root, done = watch.record.root, trio.Event()
        self._final_checks[done] = root
        self._tasks.spawn("searching a root", check)

    def _latest(self, root: str) -> trio.Event:
        return next(done for done, its in reversed(self._final_checks.items()) if its == root)

    async def wait_for_final_checks(self, root: str | None) -> None:
        """Wait until what ended grants left in this root, or in any if None, has been reported."""
        for _ in range(2):  # One of them may have left its search to a later one.
            for done in [d for d, its in self._final_checks.items() if root in (None, its)]:
                await done.wait()

    def restore(self, grants: list[Grant]) -> None:
        for file in self._folder.glob("[!.]*"):
            try:
                record = msgspec.convert(json.loads(file.read_bytes()), _Record)
            except (OSError, ValueError):  # The next launch there makes a new one.
                continue
            watch = self._open(record)
            watch.has_begun = True
            watch.grants = {g for g in grants if g.root.path == record.root and not g.rules.trusted}
            self._start_final_check(watch)
