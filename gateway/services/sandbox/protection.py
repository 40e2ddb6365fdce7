"""The search for a root's protected paths: secrets to mask, and settings to make read-only.

Mounts cover only what exists at launch.
"""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import PurePath
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec
import trio

from gateway.core.authority import Authority
from gateway.core.errors import GatewayError, Refused
from gateway.core.globs import quick_test
from gateway.core.policy import PathPolicy
from gateway.core.state import State
from gateway.core.workspaces import Root
from gateway.services.repo.contents import is_object, parse_rows
from gateway.services.repo.layout import follow_pointer, is_git_directory
from gateway.services.repo.service import Repositories
from gateway.system import nofollow
from gateway.system.directories import read_file
from gateway.system.errors import HostError
from gateway.system.paths import is_within
from gateway.system.reasons import Reason

# A deeper or longer folder is not searched: a mount's path must fit the kernel's limit.
MAX_DEPTH = 64
MAX_FOLDER_BYTES = 2048
NOT_SEARCHED = frozenset({".git", "node_modules", "site-packages", "__pycache__"})
_REPOSITORY_MARKS = frozenset({".git", "HEAD"})
_HOOK_MANAGER_FOLDERS = (".husky", ".githooks")
_NAMES_AT_ONCE = 1024
_MAX_ENTRIES = 4096
_RECORD_KIND = "masked-secrets"
_MAX_COMPARED_BYTES = 1 << 20


class Protection(NamedTuple):
    """The protected paths of a root, relative to it."""

    secrets: list[str]
    read_only: list[str]
    unlisted: list[str]  # Folders that could not be searched, so may hold anything.


class Search(NamedTuple):
    """What one walk of a root has found."""

    protection: Protection
    repositories: list[str]  # The folders that hold a `.git`, or are a Git directory. Absolute.
    symlinked: list[str]  # Relative paths that should be read-only, and are symlinks.


class _Masked(msgspec.Struct):
    """The stored record of the secrets that were masked at a root's last launch."""

    root: str
    paths: list[str]


@dataclass
class _Searches:
    """The searches of one root. It exists for as long as some launch is waiting for one."""

    lock: trio.StrictFIFOLock = field(default_factory=trio.StrictFIFOLock)
    own_thread: trio.CapacityLimiter = field(default_factory=lambda: trio.CapacityLimiter(1))
    begun: int = 0
    latest: dict[object, tuple[int, Search]] = field(default_factory=dict)


class ProtectedPaths:
    """The finder of the protected paths of all roots.

    Launches that come together share one search, in a thread of their root's own.
    """

    def __init__(self, state: State, repositories: Repositories) -> None:
        self._state, self._repositories = state, repositories
        self._by_root: WeakValueDictionary[str, _Searches] = WeakValueDictionary()

    async def find(self, authority: Authority, readable: list[str]) -> Search:
        """The protected paths in the `readable` folders, by a search that began after this call."""
        searches = self._by_root.setdefault(authority.root.path, _Searches())
        begun_before, key = searches.begun, (authority.policy, *readable)
        async with searches.lock:
            if key not in searches.latest or searches.latest[key][0] <= begun_before:
                searches.begun += 1
                found = await self._search(authority, readable, searches.own_thread)
                searches.latest[key] = searches.begun, found
            return searches.latest[key][1]

    async def _search(
        self, authority: Authority, readable: list[str], thread: trio.CapacityLimiter
    ) -> Search:
        root = authority.root
        search = await trio.to_thread.run_sync(
            walk, authority.policy, root, readable, limiter=thread
        )
        found = search.protection
        if not found.secrets:
            return search
        index = b""
        with suppress(GatewayError, HostError):  # Then nothing counts as tracked.
            if contents := self._repositories.contents(authority):
                index = await contents.list_tracked(found.secrets)
        stored = await self._state.find_record(_RECORD_KIND, root.path)
        secrets, record = await trio.to_thread.run_sync(
            _choose_masks, root, readable, found.secrets, index, stored, limiter=thread
        )
        if record != stored:
            await self._state.put_record(_RECORD_KIND, root.path, record)
        return search._replace(protection=found._replace(secrets=secrets))


def _choose_masks(
    root: Root, readable: list[str], secrets: list[str], index: bytes, stored: bytes | None
) -> tuple[list[str], bytes]:
    """The secrets to mask, and the record of that for the next launch.

    A mask on a tracked file would get committed as an empty file. But a sandbox can make any path
    tracked, so one that was masked before is unmasked only when Git has its content anyway.
    """
    before = set(msgspec.json.decode(stored, type=_Masked).paths if stored else ())
    tracked = parse_rows(os.fsdecode(index).split("\0")[:-1], 1)
    masked = [
        path
        for path in secrets
        if path not in tracked
        or (ascii(path) in before and not _is_in_git(root, path, tracked[path]))
    ]
    # A search of only some folders says nothing of the others.
    kept = set() if root.path in readable else before - set(map(ascii, secrets))
    return masked, msgspec.json.encode(_Masked(root.path, sorted({*kept, *map(ascii, masked)})))


def _is_in_git(root: Root, path: str, object_id: str) -> bool:
    try:
        return is_object(read_file(root.fd, path, _MAX_COMPARED_BYTES), object_id)
    except OSError:
        return False


def is_too_deep(folder: str) -> bool:
    return folder.count("/") > MAX_DEPTH or len(os.fsencode(folder)) > MAX_FOLDER_BYTES


def walk(policy: PathPolicy, root: Root, readable: list[str]) -> Search:
    """Search the `readable` folders of a root for protected paths and repositories. It blocks."""
    is_candidate = quick_test(policy.secrets, policy.key_files, policy.read_only)

    def is_readable(path: str) -> bool:
        return any(is_within(f"{root.path}/{path}", folder) for folder in readable)

    def leads_to_readable(path: str) -> bool:
        return any(is_within(folder, f"{root.path}/{path}") for folder in readable)

    found = Protection(secrets=[], read_only=[], unlisted=[])
    folders = [""]
    marked: set[str] = set()  # The folders that may be repositories.
    symlinked = []
    while folders:
        trio.from_thread.check_cancelled()
        folder = folders.pop()
        try:
            if is_too_deep(folder):
                raise PermissionError
            entries = os.scandir(f"{root.path}/{folder}")
        except (FileNotFoundError, NotADirectoryError):
            continue
        except PermissionError:
            if not folder:
                raise Refused(Reason.SANDBOX_UNAVAILABLE, f"{root.path} cannot be listed") from None
            # What can be read beneath it would be mounted all the same, unsearched.
            beneath = [f for f in readable if is_within(f, f"{root.path}/{folder}".rstrip("/"))]
            found.unlisted.extend(os.path.relpath(path, root.path) for path in beneath)
            if is_readable(folder):
                found.unlisted.append(folder.removesuffix("/"))
            continue
        with entries:
            for entry in _without_plain_files(entries, folder, is_candidate):
                path = folder + entry.name
                if entry.name in _REPOSITORY_MARKS:
                    marked.add(f"{root.path}/{folder}".removesuffix("/"))
                if entry.is_dir(follow_symlinks=False):
                    if entry.name in NOT_SEARCHED or f"{root.path}/{path}" in policy.own_places:
                        continue
                    if not (is_readable(path) or leads_to_readable(path)):
                        continue
                    folders.append(path + "/")
                    is_protected = policy.read_only.covers(path + "/")
                elif not is_candidate(path) or not is_readable(path):
                    continue
                elif entry.is_file(follow_symlinks=False) and entry.name != ".git":
                    if policy.is_secret(root, path):
                        found.secrets.append(path)
                        continue
                    is_protected = policy.read_only.covers(path)
                else:
                    if entry.name != ".git" and policy.read_only.covers(path):
                        symlinked.append(path)
                    continue
                if is_protected and not (folder and policy.read_only.covers(folder)):
                    found.read_only.append(path)
    repositories = [f for f in marked if os.path.lexists(f"{f}/.git") or is_git_directory(f)]
    protection = Protection(*(sorted(set(paths)) for paths in found))
    return Search(protection, sorted(repositories), sorted(symlinked))


def _without_plain_files(
    entries: Iterator[os.DirEntry[str]], folder: str, is_candidate: Callable[[str], bool]
) -> Iterator[os.DirEntry[str]]:
    """The entries that may matter. Testing many names in one go halves the time of a walk."""
    while batch := list(islice(entries, _NAMES_AT_ONCE)):
        names = [entry.name for entry in batch]
        if is_candidate(folder + "/".join(names)) or not _REPOSITORY_MARKS.isdisjoint(names):
            yield from batch
        else:
            yield from (entry for entry in batch if entry.is_dir(follow_symlinks=False))


def with_submodule_pointers(root: str, search: Search) -> Protection:
    """The protected paths, with each submodule's `.git` file read-only too. It blocks.

    That file says which config the user's `git status` obeys.
    """
    pointers = [
        os.path.relpath(f"{folder}/.git", root)
        for folder in search.repositories
        if folder != root and "/modules/" in (follow_pointer(folder, ".git", "gitdir: ") or "")
    ]
    return search.protection._replace(read_only=[*search.protection.read_only, *pointers])


def untracked_among(root: str, paths: list[str], tracked: Collection[str]) -> list[str]:
    """The parts of the read-only `paths` that Git does not track. It blocks.

    Only these are pinned in a root in which Git must be free to change what it tracks.
    """
    holding_tracked = {str(folder) for path in tracked for folder in PurePath(path).parents}
    pins, ahead = [], []
    for path in paths:  # Hook managers write to their folder each time they set themselves up.
        if os.path.basename(path) not in _HOOK_MANAGER_FOLDERS:
            ahead.append((path, True))
    while ahead:
        path, is_outermost = ahead.pop()
        if (is_outermost or path in holding_tracked) and nofollow.is_folder(f"{root}/{path}"):
            names = nofollow.names(f"{root}/{path}", _MAX_ENTRIES)
            ahead += [(f"{path}/{name}", False) for name in names]
        elif path not in tracked:
            pins.append(path)
    return sorted(pins)
