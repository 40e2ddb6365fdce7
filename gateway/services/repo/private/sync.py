"""The loop that keeps one private Git directory in step with the user's while it is in use."""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import trio

from gateway.core.errors import GatewayError, Refused
from gateway.core.tasks import Tasks
from gateway.services.notices import Notices, Place
from gateway.services.repo import layout, operations
from gateway.services.repo.private import objects, settings
from gateway.services.repo.private.comparison import Comparison
from gateway.services.repo.private.directory import PrivateDirectory
from gateway.services.repo.private.ledger import Ledger
from gateway.services.repo.private.refs import Refs
from gateway.system import nofollow
from gateway.system.errors import HostError
from gateway.system.folder_events import FolderEvents
from gateway.system.reasons import Reason

MAX_WATCHED_FOLDERS = 1024  # For each side. Past it, changes are found only when a call ends.
_MAX_ENTRIES = 200_000
_QUIET_SECONDS = 0.005  # One Git command changes several files.
_RETRY_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.5)
_STRICT_TRIES = 2  # After these, a side that is never still is taken as it comes.
_MAX_REMEMBERED = 1024
_SIDES = ("inside", "outside")
_IN_COMMON_DIRECTORY = ("HEAD", "packed-refs", "shallow", "refs", "worktrees", "reftable", "")
_HEADLINES = {
    "git.kept": "An agent's Git work was set aside",
    "git.rejected": "An agent's Git work could not come out",
    "git.withheld": "An agent has changed a submodule",
    "sandbox.hazard": "An agent may have planted a repository",
}


class Sync:
    """The synchronizer of one private Git directory with the user's.

    It compares the two sides whenever one has changed, and whenever a caller must be sure.
    """

    def __init__(
        self,
        directory: PrivateDirectory,
        ledger: Ledger,
        events: FolderEvents,
        notices: Notices,
        tasks: Tasks,
        update_settings: Callable[["Sync"], Awaitable[None]],
    ) -> None:
        self.directory = directory
        self.ledger = ledger
        self._events = events
        self._notices = notices
        self._tasks = tasks
        self._update_settings = update_settings
        self.rights: set[str] = set()  # Of the sandboxes that it has served.
        self.lock = trio.Lock()
        self._watches = {s: events.subscribe(partial(self._on_change, s)) for s in _SIDES}
        self._stale = set(_SIDES)
        self._settings_are_stale = False
        self._refs: dict[str, Refs] = {}
        self._woken, self._following = trio.Event(), trio.CancelScope()
        self._begun = 0
        self._reported: set[str] = set()
        self._last: Comparison | None = None
        self.failure: str | None = None  # Why the last try did not bring them into step.

    @property
    def holds_work(self) -> bool:
        """Whether some of the sandbox's work has not reached the user's repository."""
        return bool(self.failure or (self._last and self._last.rejected))

    @property
    def elsewhere(self) -> dict[str, str]:
        return self._last.refs["outside"].elsewhere if self._last else {}

    def _on_change(self, side: str, folder: str, name: str) -> None:
        checkout = self.directory.checkout
        if name.endswith(".lock"):  # What held up the last try may have gone.
            if self.failure and not self.lock.locked():
                self._woken.set()
            return
        if side == "outside" and (
            name in ("config", "config.worktree", "")
            or folder in (f"{checkout.common}/hooks", f"{checkout.common}/info")
        ):
            self._settings_are_stale = True
        elif folder == checkout.common or os.path.dirname(folder) == f"{checkout.common}/worktrees":
            if folder != checkout.git_dir and name not in _IN_COMMON_DIRECTORY:
                return
        elif side == "inside" and folder and not folder.startswith(str(self.directory.folder)):
            is_about_gitlink = name == ".git" or f"{folder}/{name}" in self._paths_to_gitlinks()
            if not is_about_gitlink:
                return
        self._stale.add(side)
        self._woken.set()

    def _paths_to_gitlinks(self) -> set[str]:
        top, paths = self.directory.checkout.top, set()
        for gitlink in self.ledger.gitlinks[:MAX_WATCHED_FOLDERS]:
            path = gitlink
            while path:
                paths.add(f"{top}/{path}")
                path = os.path.dirname(path)
        return paths | {top} if paths else set()

    async def follow(self, after_each_try: Callable[[], None]) -> None:
        """Synchronize after each change, until `close` is called."""
        with self._following:
            while True:
                await self._woken.wait()
                await trio.sleep(_QUIET_SECONDS)
                self._woken = trio.Event()
                with self._tasks.logging_failure("following a Git directory"):
                    await self.settle(*_SIDES, in_background=True)
                after_each_try()

    def close(self) -> None:
        self._following.cancel()
        for watch in self._watches.values():
            watch.watch(())

    async def settle(self, *sides: str, in_background: bool = False) -> None:
        """Wait until these sides' changes are on the other, or the user has been told why not."""
        self._events.deliver()
        is_changed = any(s in self._stale or not self._watches[s].is_complete for s in sides)
        if is_changed or self.lock.locked():
            work = partial(self._settle, sides, self._begun, in_background)
            await self._tasks.run_to_completion("bringing Git into step", work)

    async def _settle(self, sides: tuple[str, ...], begun_before: int, in_background: bool) -> None:
        async with self.lock:
            self._stale.update(s for s in _SIDES if not self._watches[s].is_complete)
            is_done = self._begun > begun_before and not self.failure
            if is_done or self._following.cancel_called or self._stale.isdisjoint(sides):
                return
            self._begun += 1
            try:
                await self.synchronize()
            except (GatewayError, HostError, OSError) as error:
                is_busy = isinstance(error, Refused) and error.reason == Reason.GIT_BUSY
                if not (in_background and is_busy):
                    self.report(
                        "git.out_of_step",
                        f"Git in the sandbox and Git outside are not in step: {error}. The "
                        "sandbox's work is safe, and comes out once that is mended",
                        again=not in_background,
                    )

    async def synchronize(self) -> None:
        """Compare the sides and apply the changes, with retries. The caller holds the lock."""
        pauses = _RETRY_SECONDS[:1] if self.failure else _RETRY_SECONDS
        for tries, pause in enumerate((*pauses, None)):
            try:
                await self._compare(as_of_one_moment=tries < min(_STRICT_TRIES, len(pauses)))
            except Exception as error:  # Even after a bug, the work must not count as being out.
                self._stale.update(_SIDES)
                self.failure = str(error) or type(error).__name__
                if pause is None:
                    raise
                await trio.sleep(pause)
            else:
                self.failure = None
                return
            finally:  # Also after a failure, which the sandbox can bring about.
                if self.ledger.gitlinks:
                    await self._watch("inside")
                    await trio.to_thread.run_sync(self._move_planted_aside)

    async def _compare(self, *, as_of_one_moment: bool) -> None:
        directory, ledger = self.directory, self.ledger
        self._events.deliver()
        stale, self._stale = self._stale, set()
        is_new = not ledger.head.outside and not (directory.folder / "rights").exists()
        # No sandbox has a new one yet, and filling it is no change that must be looked at.
        for side in ["outside"] if is_new else stale:
            await self._watch(side)
            self._refs.pop(side, None)
        comparison = Comparison(directory, ledger, self.report)
        if is_new:
            await comparison.fill()
            await self._watch("inside")
            self._refs = comparison.refs
            comparison = Comparison(directory, ledger, self.report)
        await comparison.read(self._refs, as_of_one_moment=as_of_one_moment)
        self._refs = dict(comparison.refs)
        try:
            await comparison.apply()
        finally:
            ledger.store(directory.ledger_file)
        before = self.elsewhere
        self._last = comparison
        if self.elsewhere != before:
            for rights in self.rights:
                with suppress(OSError):  # A sandbox that breaks these loses only a warning.
                    settings.show_other_worktrees(directory, rights, self.elsewhere)
        if self._settings_are_stale:
            await self._update_settings(self)
            self._settings_are_stale = False

    async def _watch(self, side: str) -> None:
        """Watch the folders of one side.

        A folder may be made just before its parent is watched, so this looks until none is new.
        """
        watch = self._watches[side]
        for _ in range(4):
            folders = await trio.to_thread.run_sync(self._folders, side)
            is_any_new = watch.watch(folders[:MAX_WATCHED_FOLDERS])
            watch.is_complete &= len(folders) <= MAX_WATCHED_FOLDERS
            if not is_any_new:
                return
        watch.is_complete = False

    def _folders(self, side: str) -> list[str]:
        directory, checkout = self.directory, self.directory.checkout
        if side == "inside":
            git_dir, refs = directory.git_dir, f"{directory.folder}/refs"
            folders = [f"{directory.folder}/{name}" for name in ("packed", "logs/refs")]
            folders += sorted(self._paths_to_gitlinks())
        else:
            git_dir, common = checkout.git_dir, checkout.common
            refs = checkout.believed(f"{common}/refs") or f"{common}/refs"
            folders = [common, f"{git_dir}/reftable"]
            folders += [f"{common}/{name}" for name in ("reftable", "hooks", "info", "worktrees")]
            others = nofollow.names(f"{common}/worktrees", MAX_WATCHED_FOLDERS // 2)
            folders += [f"{common}/worktrees/{name}" for name in others]
        folders += [git_dir, refs, *(f"{git_dir}/{name}" for name in operations.FOLDERS)]
        found = nofollow.walk(refs, _MAX_ENTRIES)
        return folders + [entry.path for entry in found if entry.is_dir(follow_symlinks=False)]

    def _move_planted_aside(self) -> None:
        """Rename any `.git` that was planted in a submodule's folder.

        The user's `git status` enters each submodule in their index, and obeys its config.
        """
        checkout = self.directory.checkout
        for path in set(self.ledger.gitlinks) - self.ledger.embedded:
            planted = f"{checkout.top}/{path}/.git"
            if nofollow.status(planted) and not checkout.keeps_submodule(path):
                aside = layout.name_aside(".git")
                try:
                    nofollow.rename(planted, aside)
                    outcome = f"It is now {aside}"
                except OSError as error:
                    outcome = f"Move it away before you run Git there; gatewayd cannot: {error}"
                text = f"{planted} appeared in a submodule's folder. {outcome}"
                trio.from_thread.run_sync(self.report, "sandbox.hazard", text)

    async def repair_after_gc(self) -> None:
        """Repair the sandbox's reflogs if the user's packs have changed.

        The caller holds the lock.
        """
        packs = objects.users_packs(self.directory)
        if packs != self.ledger.packs:
            await objects.repair_reflogs(self.directory)
            self.ledger.packs = packs
            self.ledger.store(self.directory.ledger_file)

    async def finish(self) -> None:
        """Synchronize a last time, and report unfinished operations.

        No sandbox runs any more, so any lock file is one that a killed Git left, and is removed.
        """
        async with self.lock:
            await trio.to_thread.run_sync(self._remove_locks)
        if self.holds_work:
            self._stale.update(_SIDES)
            self._reported.clear()
        await self.settle("inside")
        if nofollow.status(f"{self.directory.git_dir}/BISECT_START"):
            self.report(
                "git.unfinished",
                "a bisect is under way in the sandbox's Git, so HEAD is detached. End it with "
                f"`gatewayd run -- git bisect reset` in {self.directory.root}",
            )
        for name in self._last.under_way_inside if self._last else ():
            what = "cherry-pick or revert" if name == "sequencer" else "rebase or `git am`"
            self.report(
                "git.unfinished",
                f"a {what} is under way in the sandbox's Git, with steps that may not run outside. "
                f"Finish or abort it with `gatewayd run -- git ...` in {self.directory.root}",
            )

    def _remove_locks(self) -> None:
        folder = self.directory.folder
        entries = [
            e
            for n in ("checkout", "packed", "refs")
            for e in nofollow.walk(f"{folder}/{n}", _MAX_ENTRIES)
        ]
        locks = [entry.path for entry in entries if entry.name.endswith(".lock")]
        locks += [str(lock) for lock in folder.glob("rights/*/*.lock")]
        for lock in locks:
            with suppress(OSError):
                nofollow.remove(lock)

    def report(self, event: str, text: str, *, again: bool = False) -> None:
        if again or text not in self._reported:
            if len(self._reported) >= _MAX_REMEMBERED:
                self._reported.clear()
            self._reported.add(text)
            place = Place(self.ledger.workspace, self.directory.root)
            self._notices.report(place, event, text, headline=_HEADLINES.get(event))
