"""The comparison of two snapshots: changed files, line counts, commits and a patch."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from gateway.core.errors import GatewayError, Refused
from gateway.core.policy import PathPolicy
from gateway.core.text import readable
from gateway.services.history import risks
from gateway.services.history.records import SavedGit, Series, Snapshot
from gateway.services.history.store import LineCount
from gateway.services.history.trees import SURPRISING, WHY_LEFT_OUT, Change, Entry, Trees, is_folder
from gateway.services.history.views import Changes, CommitInfo, Diffstat, FileChange, Noted
from gateway.services.history.workspace import WorkspaceHistory
from gateway.services.repo import index_rows
from gateway.services.repo.patches import Pair, Version
from gateway.system.errors import HostError
from gateway.system.paths import is_within
from gateway.system.reasons import Reason

# For one patch, or one count of lines. The size is that in the store.
MAX_COMPARED_FILES, MAX_COMPARED_BYTES = 20_000, 64 << 20


def shown(name: bytes) -> str:
    return readable(os.fsdecode(name))


def is_among(path: str, chosen: Sequence[str]) -> bool:
    """Whether `path` is at or under one of the `chosen` relative paths, of which `.` is the root.

    If none is chosen, every path counts.
    """
    return not chosen or any(each == "." or is_within(path, each) for each in chosen)


def describe_head(git: SavedGit) -> str:
    commit = git.commit[:10] if git.commit else "no commit"
    return f"{shown(git.branch).removeprefix('refs/heads/')} at {commit}" if git.branch else commit


class Comparer:
    """The comparer of the snapshots of one series."""

    def __init__(self, history: WorkspaceHistory, policy: PathPolicy, series: Series) -> None:
        self._history, self._policy, self._series = history, policy, series
        self._store, self._trees = history.store, Trees(history.store.load)

    def _differences(
        self, before: Snapshot, after: Snapshot, chosen: Sequence[str]
    ) -> list[Change]:
        found = self._trees.differences(before.tree, after.tree)
        return [change for change in found if is_among(os.fsdecode(change.path), chosen)]

    async def files(
        self, before: Snapshot, after: Snapshot, chosen: Sequence[str] = ()
    ) -> list[Change]:
        """The changed files and symlinks of which both versions are saved."""
        return await self._history.in_thread(
            lambda: _file_changes(self._differences(before, after, chosen))
        )

    async def line_counts(self, files: Iterable[Change]) -> dict[bytes, LineCount]:
        """The lines added and removed, by `_version_key`. What cannot be counted is missing."""
        by_key = {_version_key(change): change for change in files}
        counts = await self._history.in_thread(self._store.line_counts, by_key)
        missing = {key: change for key, change in by_key.items() if key not in counts}
        with suppress(Refused, HostError):  # They are too many, or there is no Git.
            if pairs := await self._pairs(list(missing.values())):
                new = await self._history.repositories.count_lines(pairs)
                counted = dict(zip(missing, new, strict=True))
                counts |= counted
                await self._history.in_thread(self._store.add_line_counts, counted)
        return counts

    async def _pairs(self, files: Sequence[Change]) -> list[Pair]:
        ids = [entry.id for change in files for entry in change[1:] if isinstance(entry, Entry)]
        if len(files) > MAX_COMPARED_FILES or (
            await self._history.in_thread(self._store.stored_size, ids) > MAX_COMPARED_BYTES
        ):
            raise Refused(
                Reason.TOO_MANY_FILES,
                f"a patch has at most {MAX_COMPARED_FILES} files and {MAX_COMPARED_BYTES >> 20} "
                "MiB; use `--stat`, or name some paths",
            )
        return [
            Pair(os.fsdecode(path), self._version(before), self._version(after))
            for path, before, after in files
        ]

    def _version(self, entry: Entry | None) -> Version | None:
        if entry is None:
            return None
        read = partial(self._store.load, entry.id)
        is_executable, is_link = bool(entry.mode & 0o100), entry.kind == "link"
        return Version(read, is_executable, is_link)

    async def patch(self, files: Sequence[Change], first: set[str], *, binary: bool) -> bytes:
        """The patch of `files`, with the paths in `first` at its top."""
        ordered = sorted(files, key=lambda change: shown(change.path) not in first)
        return await self._history.repositories.patch(await self._pairs(ordered), binary=binary)

    async def commits(self, old: SavedGit | None, new: SavedGit | None) -> list[CommitInfo]:
        """The commits that HEAD has gained, as far as the repository still has them."""
        if new and new.commit and old and old.commit != new.commit:
            with suppress(GatewayError, HostError):
                if states := self._history.repositories.states(self._series.workspace):
                    found = await states.commits(old.commit, new.commit)
                    return [CommitInfo(*commit) for commit in found or ()]
        return []

    async def git_of(self, *snapshots: Snapshot) -> list[SavedGit | None]:
        load = self._store.load_git
        return await self._history.in_thread(lambda: [load(each.git) for each in snapshots])

    async def changes(
        self, before: Snapshot, after: Snapshot, chosen: Sequence[str] = ()
    ) -> Changes:
        """Everything that differs between two snapshots. `chosen` limits the lists of files."""
        in_thread = self._history.in_thread
        differences = await in_thread(self._differences, before, after, chosen)
        files = await in_thread(_file_changes, differences)
        counts = await self.line_counts(files)
        old, new = await self.git_of(before, after)
        commits = await self.commits(old, new)
        head = None
        committed: list[str] = []
        gitlinks: set[str] = set()
        if old and new and old != new:
            committed, gitlinks = await self._committed(old, new)
            if old.branch != new.branch or await self.commits(new, old) or not commits:
                is_same = (old.head, old.commit) == (new.head, new.commit)
                head = None if is_same else f"{describe_head(old)} -> {describe_head(new)}"
        elif old and not new:
            head = f"{describe_head(old)} -> nothing: the repository has gone, or is damaged"

        def describe() -> Changes:
            touched = (c for c in differences if not (is_folder(c.after) or _is_opaque(c)))
            paths = sorted({*(os.fsdecode(change.path) for change in touched), *committed})
            flagged = [Noted(readable(path), risks.GITLINK) for path in sorted(gitlinks)]
            flagged += [
                Noted(shown(change.path), risks.NESTED_REPOSITORY)
                for change in differences
                if change.after and change.after.kind == "repository"
            ]
            if new and not old:
                flagged.append(Noted(".git", risks.NEW_REPOSITORY))
            flagged += risks.flag(self._policy, paths)
            listed = [_describe(change, counts) for change in files]
            return Changes(
                diffstat=diffstat(files, counts),
                flagged=flagged,
                files=listed,
                not_saved=_not_saved(differences),
                commits=commits,
                head=head,
            )

        return await in_thread(describe)

    async def _committed(self, old: SavedGit, new: SavedGit) -> tuple[list[str], set[str]]:
        """The paths that commits changed, and the gitlinks that are new there or in the index."""

        def staged_gitlinks() -> set[str]:
            before, after = (index_rows.parse(self._store.load(git.index)) for git in (old, new))
            rows = (row for row in after - before if index_rows.mode_of(row) == index_rows.GITLINK)
            return {os.fsdecode(index_rows.path_of(row)) for row in rows}

        gitlinks = (
            await self._history.in_thread(staged_gitlinks) if old.index != new.index else set()
        )
        if new.commit and old.commit != new.commit:
            with suppress(GatewayError, HostError):  # The commits have been pruned.
                if states := self._history.repositories.states(self._series.workspace):
                    changed = await states.changed_paths(old.commit, new.commit)
                    gitlinks |= {change.path for change in changed if change.is_gitlink}
                    return [change.path for change in changed], gitlinks
        return [], gitlinks


def _is_opaque(change: Change) -> bool:
    """Whether it is a change inside something ignored or a nested `.git`, which is not known."""
    kinds = {entry.kind if entry else None for entry in (change.before, change.after)}
    return kinds == {"ignored"} or "repository" in kinds


def _file_changes(differences: list[Change]) -> list[Change]:
    saved = (change for change in differences if change.is_saved)
    files = (Change(path, *(None if is_folder(e) else e for e in sides)) for path, *sides in saved)
    return [change for change in files if change.before or change.after]


def _version_key(change: Change) -> bytes:
    return b"".join(entry.id if entry else bytes(32) for entry in (change.before, change.after))


def diffstat(files: Sequence[Change], counts: dict[bytes, LineCount]) -> Diffstat:
    keys = [_version_key(change) for change in files]
    if any(key not in counts for key in keys):
        return Diffstat(len(files), None, None)
    lines = [counts[key] or (0, 0) for key in keys]
    return Diffstat(len(files), sum(more for more, _ in lines), sum(less for _, less in lines))


def _describe(change: Change, counts: dict[bytes, LineCount]) -> FileChange:
    path, before, after = change
    more, less = counts.get(_version_key(change)) or (None, None)
    if not (before and after):
        return FileChange(shown(path), "added" if after else "deleted", more, less)
    modes = [f"{entry.mode:o}" if entry.kind == "file" else "symlink" for entry in (before, after)]
    mode = " -> ".join(modes) if modes[0] != modes[1] else None
    return FileChange(shown(path), "modified", more, less, mode)


def _not_saved(differences: list[Change]) -> list[Noted]:
    """The changes whose content no checkpoint has. Ignored files count only when they have gone."""
    noted = []
    for path, before, after in differences:
        if before and not before.is_saved and not after:
            noted.append(Noted(shown(path), f"deleted, and was {WHY_LEFT_OUT[before.kind]}"))
        elif after and after.kind in (*SURPRISING, "secret"):
            verb = "changed" if before else "added"
            noted.append(Noted(shown(path), f"{verb}, and is {WHY_LEFT_OUT[after.kind]}"))
        elif before and before.kind in SURPRISING:
            noted.append(Noted(shown(path), f"changed, and was {WHY_LEFT_OUT[before.kind]}"))
        elif before and after and before.is_saved and not after.is_saved:
            noted.append(Noted(shown(path), f"is now {WHY_LEFT_OUT[after.kind]}"))
    return noted


def left_out_of(snapshot: Snapshot) -> list[Noted]:
    return [Noted(shown(path), WHY_LEFT_OUT[kind]) for path, kind in snapshot.left_out]
