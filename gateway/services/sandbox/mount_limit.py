"""The fallback for a root that has more protected paths than a sandbox can have mounts.

Refusing would let any agent shut the others out, and leaving secrets unmasked would let it uncover
them. So the folder that holds most of them is replaced by one that has only its other entries,
those that Git tracks first. They work as before, but nothing can be added beside them.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from gateway.services.sandbox.protection import Protection
from gateway.system.paths import is_within

MAX_PROTECTED_PATHS = 512  # Each is a mount, and their cost grows with the square.
MAX_FOLDERS_ABOVE = 2048  # Each is pinned, and bubblewrap takes 9,000 arguments.
MAX_MOUNTS_KEPT = 256  # For the entries that are kept in crowded folders.


class CrowdedFolder(NamedTuple):
    """A folder with too many protected paths, of which a sandbox sees only some entries."""

    path: str
    kept: list[str]  # The names of the entries that are still shown.
    missing: int
    misses_tracked: bool  # Git would take those for deleted.

    def leaves_out(self, path: str) -> bool:
        name = os.path.relpath(path, self.path).partition("/")[0]
        return is_within(path, self.path) and name not in self.kept

    @property
    def notice(self) -> str:
        return (
            f"{self.path!a} has too many protected paths to mask each one. In this sandbox "
            f"{self.missing} of its entries are missing, and none can be added or renamed. Remove "
            "some, or exclude them under [protected] in the config"
        )


def is_crowded(found: Protection) -> bool:
    return not _fits(_all_of(found))


def fit(root: str, found: Protection, tracked: list[str]) -> tuple[Protection, list[CrowdedFolder]]:
    """The protected paths that get a mount each, and the crowded folders that hold the rest."""
    if is_crowded(found):  # An empty file has nothing to hide.
        found = found._replace(secrets=[p for p in found.secrets if not _is_empty(f"{root}/{p}")])
    paths = _all_of(found)
    crowded: list[str] = []
    while not _fits(paths):
        folder = _most_crowded(paths)
        crowded = [*(other for other in crowded if not other.startswith(folder)), folder]
        paths = [*(path for path in paths if not path.startswith(folder)), folder]
    folders, shown = [], set(paths)
    for folder in crowded:
        inside = _by_entry(folder, _all_of(found))
        covered = {*found.secrets, *found.unlisted}
        in_git = set(_by_entry(folder, tracked))
        names, missing = _entries_to_keep(root, folder, inside, covered, in_git, len(crowded))
        place = f"{root}/{folder}".removesuffix("/")
        folders.append(
            CrowdedFolder(
                place, kept=names, missing=len(missing), misses_tracked=bool(missing & in_git)
            )
        )
        shown.update(path for name in names for path in inside[name])
    return Protection(*([path for path in kind if path in shown] for kind in found)), folders


def _all_of(found: Protection) -> list[str]:
    return [path for kind in found for path in kind]


def _is_empty(path: str) -> bool:
    with suppress(OSError):
        return os.lstat(path).st_size == 0
    return False


def _folders_above(path: str) -> Iterator[str]:
    """The folders that hold `path`. Each ends in a slash, apart from the root, which is empty."""
    yield ""
    end = -1
    while (end := path.find("/", end + 1)) >= 0:
        yield path[: end + 1]


def _count_folders(paths: Iterable[str]) -> Counter[str]:
    return Counter(folder for path in paths for folder in _folders_above(path))


def _fits(paths: list[str]) -> bool:
    return len(paths) <= MAX_PROTECTED_PATHS and len(_count_folders(paths)) <= MAX_FOLDERS_ABOVE


def _most_crowded(paths: list[str]) -> str:
    """The deepest folder that holds over half of the paths."""
    return max((f for f, count in _count_folders(paths).items() if 2 * count > len(paths)), key=len)


def _by_entry(folder: str, paths: list[str]) -> dict[str, list[str]]:
    inside = defaultdict(list)
    for path in paths:
        if path.startswith(folder):
            inside[path.removeprefix(folder).partition("/")[0]].append(path)
    return inside


def _entries_to_keep(
    root: str,
    folder: str,
    inside: dict[str, list[str]],
    covered: set[str],
    tracked: set[str],
    sharing: int,
) -> tuple[list[str], set[str]]:
    """The names in a crowded folder that stay visible, and the names that do not.

    Tracked entries come first, then those that take the fewest mounts, then folders before files.
    `sharing` is the number of crowded folders that share the mounts.
    """

    def cost(name: str) -> int:
        paths = [path.removeprefix(folder) for path in inside.get(name, ())]
        return max(1, len(paths) + len(_count_folders(paths)) - 1)

    with os.scandir(f"{root}/{folder}") as scan:
        entries = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in scan]
    ranked = sorted(
        (n not in tracked, cost(n), not is_dir, n)
        for n, is_dir in entries
        if folder + n not in covered
    )
    kept, room = [], MAX_MOUNTS_KEPT // sharing
    for _, mounts, _, name in ranked:
        if mounts <= room:
            kept.append(name)
            room -= mounts
    return kept, {name for name, _ in entries}.difference(kept)
