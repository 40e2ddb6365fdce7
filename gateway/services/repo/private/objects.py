"""The transfer of the sandbox's objects into the user's repository, with a check of each."""

import hashlib
import os
import re
from collections.abc import Collection
from contextlib import suppress

import trio

from gateway.services.repo.git import complaint, output
from gateway.services.repo.private.directory import PrivateDirectory
from gateway.system import nofollow

MAX_LFS_OBJECTS = 1_000_000
_MAX_PACK_FILES = 65536
_UNPACK_LIMIT = 100  # As in `git fetch`: fewer objects than this are stored loose.
_KEEP = "gatewayd"
_PACK = """
git rev-list --objects --ignore-missing --missing=allow-any --stdin >/tmp/objects
git pack-objects --quiet --local --delta-base-offset --stdout </tmp/objects >"$GIT_DIR/pack"
"""
# The check is a step of its own, since Git stores objects before it has checked a `.gitmodules`.
_CHECK = 'ln -s /pack /tmp/new.pack; git index-pack "$1" /tmp/new.pack >/dev/null; shift'
_UNPACK = "git unpack-objects -q </pack"
_STORE_AS_PACK = f"git index-pack --stdin --keep={_KEEP} </pack >/dev/null"
_CONNECTED = 'git rev-list --objects --quiet --stdin "$@"'
# After the user's `git gc`, a reflog inside may lead to a commit whose parents have gone.
_REPAIR_REFLOGS = """
git rev-list --objects --quiet --missing=allow-promisor --reflog --not --all ||
    git reflog expire --stale-fix --expire=never --expire-unreachable=never --all
"""


def users_packs(directory: PrivateDirectory) -> list[str]:
    return nofollow.names(f"{directory.users_objects}/pack", _MAX_PACK_FILES)


class ObjectTransfer:
    """The objects sent out during one comparison. Call `finish` once the refs hold them."""

    def __init__(self, directory: PrivateDirectory, known: Collection[str]) -> None:
        """`known` are commits that the user has, at which Git's walks can stop."""
        self._directory, self._known = directory, known
        self._packs = users_packs(directory)
        self._is_partial = any(name.endswith(".promisor") for name in self._packs)
        self._went_in_loose = False  # The pack that is in the workshop now.
        self._has_kept = False

    def _is_collecting(self) -> bool:
        return os.path.lexists(f"{self._directory.checkout.common}/gc.pid")

    async def send(self, tips: set[str], blobs: set[str], mentioned: set[str]) -> str | None:
        """Copy objects to the user's repository, and return Git's complaint if they fail the check.

        Those that are only `mentioned` need not exist.
        """
        if not (tips or blobs or mentioned):
            return None
        directory, stop_at = self._directory, [f"^{commit}" for commit in self._known]
        self._went_in_loose = False
        packed = await directory.inside(_PACK, stdin=_lines([*tips, *blobs, *mentioned, *stop_at]))
        if packed.status != 0:
            return complaint(packed)
        with open(directory.workshop / "pack", "rb") as pack:
            count = int.from_bytes(pack.read(12)[8:], "big")
        if not count:
            store = "true"
        elif count < _UNPACK_LIMIT and not (self._is_partial or self._is_collecting()):
            store = _UNPACK
        else:
            store, self._has_kept = _STORE_AS_PACK, True
        # A partial clone lacks blobs by design, and only Git knows which it may lack.
        needed = _lines([*tips, *(() if self._is_partial else blobs), *stop_at])
        options = (
            ["--fsck-objects", "--missing=allow-promisor"] if self._is_partial else ["--strict"]
        )
        script = f"{_CHECK}\n{store}\n{_CONNECTED}"
        done = await directory.outside(script, *options, stdin=needed, write=True)
        if done.status != 0:
            return complaint(done)
        self._went_in_loose = store == _UNPACK
        await trio.to_thread.run_sync(_copy_lfs_objects, directory)
        return None

    async def finish(self) -> None:
        """Protect the objects from a concurrent `git gc`, and remove our `.keep` files.

        A `git gc --prune=now` deletes the loose objects that nothing held when it began. It never
        deletes a pack that came later, so if one may have been running, the objects go in again as
        a pack.
        """
        directory = self._directory
        if self._went_in_loose and (self._is_collecting() or users_packs(directory) != self._packs):
            output(await directory.outside(_STORE_AS_PACK, write=True))
            self._has_kept = True
        if not self._has_kept:
            return
        for name in users_packs(directory):
            path = f"{directory.users_objects}/pack/{name}"
            if name.endswith(".keep") and nofollow.read(path, 64) == f"{_KEEP}\n".encode():
                nofollow.remove(path)


async def repair_reflogs(directory: PrivateDirectory) -> None:
    await directory.inside(_REPAIR_REFLOGS, with_checkout=True, holds_locks=True)


def _lines(words: list[str]) -> bytes:
    return "".join(f"{word}\n" for word in words).encode()


def _copy_lfs_objects(directory: PrivateDirectory) -> None:
    """Copy the LFS objects that the user lacks, if their hashes match their names. It blocks."""
    store = directory.users_lfs()
    if not store:
        return
    for entry in nofollow.walk(f"{directory.folder}/objects/lfs/objects", MAX_LFS_OBJECTS):
        name = entry.name
        target = f"{store}/objects/{name[:2]}/{name[2:4]}/{name}"
        is_new = re.fullmatch("[0-9a-f]{64}", name) and not os.path.lexists(target)
        if is_new and entry.is_file(follow_symlinks=False):
            with suppress(_HashMismatch):
                _copy_checked(entry.path, target)


class _HashMismatch(Exception):
    """The content of an LFS object has another hash."""


def _copy_checked(path: str, target: str) -> None:
    found = hashlib.sha256()
    with nofollow.open_regular(path) as source, nofollow.replacing(target) as copy:
        while chunk := source.read(1 << 20):
            trio.from_thread.check_cancelled()
            found.update(chunk)
            copy.write(chunk)
        if found.hexdigest() != os.path.basename(target):
            raise _HashMismatch
