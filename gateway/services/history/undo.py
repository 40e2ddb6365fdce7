"""The undo itself: it takes a checkpoint first, then restores the files, and then Git.

The steps are stored with that checkpoint, so the next daemon finishes what a crash cuts short.
"""

import errno
import hashlib
import os
import shlex
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import msgspec
import trio

from gateway.core.errors import GatewayError, NotFound, Refused
from gateway.core.text import listed
from gateway.services.history import undo_plans, views
from gateway.services.history.diffs import shown
from gateway.services.history.records import Checkpoint, PendingUndo, Restore, Series
from gateway.services.history.review import no_checkpoints
from gateway.services.history.trees import Change, Entry, is_folder, object_id
from gateway.services.history.undo_plans import GitPosition, UndoOptions, UndoPlanner
from gateway.services.history.workspace import WorkspaceHistory, new_checkpoint
from gateway.services.repo import index_rows
from gateway.services.repo.locks import busy, is_locked
from gateway.services.repo.states import GitStates
from gateway.system import directories
from gateway.system.errors import HostError
from gateway.system.reasons import Reason

_PAUSES_SECONDS = (0, 0.2, 1.5)
_MEANWHILE = "it changed while the undo ran"

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class Undoer:
    """The runner of an undo in the root of `series`, which is the newest of its name there."""

    def __init__(self, history: WorkspaceHistory, series: Series) -> None:
        self._history, self._store, self._series = history, history.store, series
        self._repositories, self.snapshots = history.repositories, history.snapshots_of(series)

    async def run(
        self,
        all_series: Sequence[Series],
        to: int | None,
        wanted: UndoOptions,
        *,
        dry_run: bool,
        confirmed: str | None,
        require_at_rest: Callable[[], None],
    ) -> views.Undo:
        """Plan an undo and, unless it is a dry run, carry it out.

        `confirmed` is the digest of the list that the user was shown.
        """
        series, in_thread = self._series, self._history.in_thread
        if not os.path.isdir(series.root):
            raise Refused(
                Reason.ROOT_GONE,
                f"{series.root} is no longer there. What was discarded with it is under "
                "refs/gatewayd/checkpoints/, which `git for-each-ref` lists",
            )
        async with self.snapshots.lock:
            require_at_rest()
            keys = {each.key for each in all_series if each.root == series.root}
            known = [c for c in await in_thread(self._store.checkpoints) if c.series in keys]
            target = self._target(known, to)
            since = [checkpoint for checkpoint in known if checkpoint.id >= target.id]
            now = await self.snapshots.take([target.snapshot, since[-1].snapshot], for_undo=True)
            planner = UndoPlanner(self._store, since, now, wanted)
            await in_thread(planner.plan_files, series.root)
            states, _ = await self._repositories.for_checkpoints(series.workspace, series.root)
            await in_thread(planner.plan_git, await self._git_position(states if now.git else None))
            steps = planner.steps
            changes = await in_thread(undo_plans.describe, steps)
            digest = await in_thread(lambda: object_id(msgspec.msgpack.encode(steps)).hex())
            done = views.Undo(
                name=series.name,
                to=target.id,
                description=_describe(target),
                changes=changes,
                skipped=planner.skipped,
                digest=digest,
                warning=planner.warning,
            )
            if not changes and (unknown := await in_thread(planner.unknown_paths)):
                raise NotFound(Reason.NOT_FOUND, f"no checkpoint has {listed(unknown)}")
            if not changes:
                done.hint = _hint(series.name, known, target)
            if dry_run or not changes:
                return done
            if confirmed not in (None, digest):
                raise Refused(
                    Reason.CHANGED_MEANWHILE,
                    "the list has changed since it was shown; run it again",
                )
            require_at_rest()
            if states and steps.staged and is_locked(index := f"{states.checkout.git_dir}/index"):
                raise busy(index)
            before = new_checkpoint(series, "undo", now, begins_work=True)
            pending = PendingUndo(
                before=before,
                target=target.snapshot,
                steps=steps,
                was_at_work=since[-1].begins_work,
                staging_name=f".gatewayd-undo-{os.urandom(6).hex()}",
            )
            await in_thread(self._store.begin_undo, pending)
            done.checkpoint = before.id
            done.failed = await self.carry_out(pending)
        return done

    async def _git_position(self, states: GitStates | None) -> GitPosition:
        workspace, root = self._series.workspace, self._series.root
        if states is None:
            return GitPosition(prefix=".", is_linked=False, elsewhere=(), fork_prefix=b"")
        return GitPosition(
            prefix=os.path.relpath(root, states.checkout.top),
            is_linked=states.checkout.is_linked,
            elsewhere=await self._repositories.branches_elsewhere(workspace, root),
            fork_prefix=os.fsencode(f"refs/heads/{self._repositories.fork_prefix}"),
        )

    def _target(self, known: list[Checkpoint], to: int | None) -> Checkpoint:
        series = self._series
        listing = f"`gatewayd checkpoints {shlex.quote(series.name)}`"
        if not known:
            raise no_checkpoints(series.name)
        if to is not None:
            chosen = [checkpoint for checkpoint in known if checkpoint.id == to]
            problem = f"{series.name!r} has no checkpoint {to}; {listing} lists them"
        else:
            its = [checkpoint for checkpoint in known if checkpoint.series == series.key]
            if series.turns:
                chosen = [c for c in its if c.reason == "turn" and c.turn == series.turns]
            else:
                chosen = [checkpoint for checkpoint in its if checkpoint.reason == "start"]
            problem = (
                f"there is no checkpoint from before the last turn or run of {series.name!r}. "
                f"Choose another from {listing}, with `--to`"
            )
        if not chosen:
            raise NotFound(Reason.NO_CHECKPOINTS, problem)
        return chosen[0]

    async def carry_out(self, undo: PendingUndo) -> list[views.UndoItem]:
        """Do the stored steps, and return those that failed. The caller holds the root's lock."""
        series, snapshots = self._series, self.snapshots
        try:
            with closing(snapshots.open_root()) as root:
                failures = await snapshots.in_thread(
                    _restore_files, root.fd, undo.steps.files, self._store.load, undo.staging_name
                )
            failed = [views.UndoItem("file", shown(path), why) for path, why in failures.items()]
            if undo.steps.touches_git:
                failed += await self._restore_git_with_retries(undo)
                await self._repositories.bring_in(series.root)
            now = await snapshots.take([undo.before.snapshot, undo.target], for_undo=True)
            after = new_checkpoint(series, "undone", now, begins_work=undo.was_at_work)
        except Exception:  # Not when the daemon stops: then the next one goes on.
            await self._history.in_thread(self._store.finish_undo, undo, None)
            raise
        await self._history.in_thread(self._store.finish_undo, undo, after)
        return failed

    async def _restore_git_with_retries(self, undo: PendingUndo) -> list[views.UndoItem]:
        """Restore Git's state, trying again after a failure.

        An editor's Git, or one that outlived the last daemon, may hold a lock for a moment.
        """
        for pause in _PAUSES_SECONDS:
            await trio.sleep(pause)
            try:
                return await self._restore_git(undo)
            except (GatewayError, HostError, OSError) as error:
                why = str(error)
        return [views.UndoItem("head", "HEAD", why)]

    async def _restore_git(self, undo: PendingUndo) -> list[views.UndoItem]:
        series, steps, in_thread = self._series, undo.steps, self._history.in_thread
        states, _ = await self._repositories.for_checkpoints(series.workspace, series.root)
        if states is None:
            raise Refused(Reason.NOT_A_GIT_WORKTREE, f"{series.root} is no longer a Git checkout")
        lost = await self._bring_back_objects(states, undo)
        now = await states.read(with_index=bool(steps.staged))
        failed, branches = [], {}
        for name, (old, new) in steps.branches.items():
            if name in lost:
                failed.append(views.UndoItem("branch", shown(name), "Git has lost its commits"))
            elif now.branches.get(name) == old:
                branches[name] = old, new
            elif now.branches.get(name) != new:
                failed.append(views.UndoItem("branch", shown(name), _MEANWHILE))
        if steps.head and now.head not in steps.head:
            failed.append(views.UndoItem("head", "HEAD", _MEANWHILE))
        head = steps.head[1] if steps.head and now.head == steps.head[0] else None
        await self._history.keep_commits(series, undo.before, _commits(steps, side=0))
        if steps.staged:
            paths, rows, changed = await in_thread(_still_to_stage, steps, now.index_listing or b"")
            failed += [views.UndoItem("index", shown(path), _MEANWHILE) for path in changed]
            if paths:
                await states.set_index(paths, rows)
        if branches or head:
            await states.set_refs(branches, f"gatewayd undo {series.name}", head)
        await states.set_operations(steps.operations)
        return failed

    async def _bring_back_objects(self, states: GitStates, undo: PendingUndo) -> list[bytes]:
        """Put back the Git objects that the undo needs, which a `git gc` may have removed.

        Returns the branches, other than the one checked out, whose commits are lost.
        """
        steps, in_thread = undo.steps, self._history.in_thread
        rows = (row for _, rows in steps.staged.values() for row in rows)
        staged = {index_rows.object_of(row) for row in rows if _needs_content(row)}
        if await states.has(staged | _commits(steps, side=1)):
            return []
        saved = await in_thread(self._store.load_git, undo.target.git)
        assert saved
        for pack in saved.packs:
            await states.unpack(await in_thread(self._store.load, pack))
        if not await states.has(staged | set(filter(None, [saved.commit]))):
            raise Refused(
                Reason.OBJECTS_MISSING,
                "the repository has lost commits of which no checkpoint has a copy, so the branch "
                "and the index stay. Fetch them again, and then repeat the undo",
            )
        wanted = {name: new.decode() for name, (_, new) in steps.branches.items() if new}
        return [name for name, commit in wanted.items() if not await states.has([commit])]


def _needs_content(row: bytes) -> bool:
    """Whether an index row needs its blob.

    An intent to add, a sparse entry or a gitlink does not.
    """
    return row[:1] in b"HhMm" and index_rows.mode_of(row) != index_rows.GITLINK


def _commits(steps: Restore, side: int) -> set[str]:
    """The commits that the refs have now, on side 0, or will have, on side 1."""
    values = [values[side] for values in (*steps.branches.values(), *filter(None, [steps.head]))]
    return {value.decode() for value in values if value and not value.startswith(b"refs/")}


def _still_to_stage(steps: Restore, listing: bytes) -> tuple[set[bytes], set[bytes], list[bytes]]:
    """The paths that are as they were planned for, their new rows, and the paths that are not."""
    now: dict[bytes, list[bytes]] = {path: [] for path in steps.staged}
    for row in sorted(index_rows.rows_at(index_rows.parse(listing), set(now))):
        now[index_rows.path_of(row)].append(row)
    paths = {path for path, (old, _) in steps.staged.items() if now[path] == old}
    changed = [path for path, sides in steps.staged.items() if now[path] not in sides]
    return paths, {row for path in paths for row in steps.staged[path][1]}, changed


def _describe(checkpoint: Checkpoint) -> str:
    turn = checkpoint.turn
    return {
        "start": "before it started",
        "turn": f"before turn {turn}",
        "end": f"after turn {turn}" if turn else "after it ended",
        "undo": "before an undo",
        "undone": "after an undo",
    }[checkpoint.reason]


def _hint(name: str, known: list[Checkpoint], target: Checkpoint) -> str | None:
    """Other checkpoints that the user may have meant, for when there is nothing to undo."""
    command = f"`gatewayd undo {shlex.quote(name)} --to"
    hints = []
    earlier = [
        checkpoint
        for checkpoint in known
        if checkpoint.id < target.id and checkpoint.reason in ("start", "turn")
        if not checkpoint.snapshot.is_like(target.snapshot)
    ]
    if earlier:
        hints.append(f"{command} {earlier[-1].id}` goes back to {_describe(earlier[-1])}")
    if undos := [c for c in known if c.id > target.id and c.reason == "undo"]:
        hints.append(f"{command} {undos[-1].id}` takes back the last undo")
    return "; ".join(hints) or None


class _ChangedMeanwhile(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EBUSY, _MEANWHILE)


def _restore_files(
    root: int, steps: Sequence[Change], load: Callable[[bytes], bytes], staged: str
) -> dict[bytes, str]:
    """Give files the content that an undo has planned. It runs in a worker thread.

    `steps` are sorted by path. Returns the reason for each path that could not be restored.

    Every folder is opened from the one above, so no symlink leads out of the root. A file is
    replaced only while it still is what was saved, and by a rename, so nothing is written through a
    hard link. Each step can be done twice, which is how an undo is finished after a crash.
    """
    failures: dict[bytes, str] = {}

    def each(changes: Sequence[Change], do: Callable[[int, str, Change], None]) -> None:
        for change in (change for change in changes if change.path not in failures):
            folder, _, name = os.fsdecode(change.path).rpartition("/")
            try:
                with _open_writable(root, folder) as parent:
                    do(parent, name, change)
            except OSError as error:
                is_gone = error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
                if not (is_gone and do is _remove):
                    failures[change.path] = error.strerror or str(error)

    def put(parent: int, name: str, change: Change) -> None:
        assert change.after
        if change.after.kind != "folder":
            _put_file(parent, name, change.before, change.after, load, staged)
        elif not _matches(parent, name, change.after):
            os.mkdir(name, 0o700, dir_fd=parent)

    each([change for change in reversed(steps) if _needs_removal(change)], _remove)
    each([change for change in steps if change.after], put)
    each([change for change in reversed(steps) if is_folder(change.after)], _set_mode)
    return failures


def _needs_removal(change: Change) -> bool:
    _, now, then = change
    return now is not None and (then is None or is_folder(now) != is_folder(then))


@contextmanager
def _open_writable(root: int, folder: str) -> Iterator[int]:
    fd = directories.open_directory(root, folder)
    try:
        mode = stat.S_IMODE(os.fstat(fd).st_mode)
        if not mode & stat.S_IWUSR:
            os.fchmod(fd, mode | stat.S_IWUSR)
        try:
            yield fd
        finally:
            if not mode & stat.S_IWUSR:
                os.fchmod(fd, mode)
    finally:
        os.close(fd)


def _matches(parent: int, name: str, entry: Entry | None) -> bool:
    """Whether what is at `name` is what `entry` describes. For a folder only the kind counts."""
    try:
        mode = os.lstat(name, dir_fd=parent).st_mode
    except FileNotFoundError:
        return entry is None
    if entry is None or entry.kind == "folder":
        return entry is not None and stat.S_ISDIR(mode)
    if entry.kind == "link":
        return stat.S_ISLNK(mode) and entry.id == object_id(
            os.readlink(os.fsencode(name), dir_fd=parent)
        )
    if mode != stat.S_IFREG | entry.mode:
        return False
    with open(directories.open_file(parent, name)[0], "rb") as file:
        return hashlib.file_digest(file, "sha256").digest() == entry.id


def _remove(parent: int, name: str, change: Change) -> None:
    if _matches(parent, name, change.before):
        if is_folder(change.before):
            os.rmdir(name, dir_fd=parent)
        else:
            os.unlink(name, dir_fd=parent)
    elif not (_matches(parent, name, None) or _matches(parent, name, change.after)):
        raise _ChangedMeanwhile


def _put_file(
    parent: int,
    name: str,
    now: Entry | None,
    then: Entry,
    load: Callable[[bytes], bytes],
    staged: str,
) -> None:
    with suppress(FileNotFoundError):  # A crash has left it.
        os.unlink(staged, dir_fd=parent)
    if _matches(parent, name, then):
        return
    try:
        if then.kind == "link":
            os.symlink(load(then.id), staged, dir_fd=parent)
        else:
            with open(os.open(staged, _NEW_FILE, 0o600, dir_fd=parent), "wb") as file:
                file.write(load(then.id))
                file.flush()  # A write would clear the set-user-ID bit.
                os.fchmod(file.fileno(), then.mode)
        if not (_matches(parent, name, None) or _matches(parent, name, now)):
            raise _ChangedMeanwhile
        os.rename(staged, name, src_dir_fd=parent, dst_dir_fd=parent)
    except BaseException:
        with suppress(OSError):
            os.unlink(staged, dir_fd=parent)
        raise


def _set_mode(parent: int, name: str, change: Change) -> None:
    assert change.after
    fd = os.open(name, directories.DIRECTORY_FLAGS, dir_fd=parent)
    try:
        os.fchmod(fd, change.after.mode)
    finally:
        os.close(fd)
