"""Protected paths in a shell. Mounts cover only what exists at launch, so this is best effort."""

import hashlib
import os
from typing import NamedTuple

import msgspec
import trio

from gateway.core.errors import Refused
from gateway.core.globs import quick_test
from gateway.core.policy import PathPolicy
from gateway.core.state import State
from gateway.core.workspaces import Root
from gateway.system import git
from gateway.system.directories import read_file
from gateway.system.errors import HostError

MAX_PROTECTED_PATHS = 256  # Each is a mount, and their cost grows with the square.
_NOT_SEARCHED = frozenset({".git", "node_modules", "site-packages", "__pycache__"})
_RECORD_KIND = "masked-secrets"
_MAX_COMPARED_BYTES = 1 << 20


class Protection(NamedTuple):
    """Paths relative to the root."""

    secrets: list[str]
    read_only: list[str]
    unlisted: list[str]  # Folders that could not be searched, so may hold anything.


class _Masked(msgspec.Struct):
    root: str
    paths: list[str]


async def find_protected(policy: PathPolicy, root: Root, state: State) -> Protection:
    found = await trio.to_thread.run_sync(_walk, policy, root)
    if sum(map(len, found)) > MAX_PROTECTED_PATHS:
        example = max(found, key=len)[-1]
        raise Refused(
            "too_many_protected_paths",
            f"{root.path} has over {MAX_PROTECTED_PATHS} protected paths, such as {example}; "
            "exclude some under [protected] in the config",
        )
    if not found.secrets:
        return found
    # A mask on a tracked file would get committed as an empty file. But a sandbox can make any
    # path tracked, so one that was masked before is unmasked only when Git has its content anyway.
    records = (msgspec.json.decode(raw, type=_Masked) for raw in await state.records(_RECORD_KIND))
    before = next((record.paths for record in records if record.root == root.path), [])
    tracked = await _tracked(root, found.secrets)
    secrets = [
        path
        for path in found.secrets
        if path not in tracked
        or (ascii(path) in before and not _is_blob(root, path, tracked[path]))
    ]
    if (now := [ascii(path) for path in secrets]) != before:
        await state.put_record(
            _RECORD_KIND, root.path, msgspec.json.encode(_Masked(root.path, now))
        )
    return found._replace(secrets=secrets)


def _walk(policy: PathPolicy, root: Root) -> Protection:
    is_candidate = quick_test(policy.secrets, policy.key_files, policy.read_only)
    found, folders = Protection([], [], []), [""]
    while folders:
        trio.from_thread.check_cancelled()
        folder = folders.pop()
        try:
            entries = os.scandir(f"{root.path}/{folder}")
        except (FileNotFoundError, NotADirectoryError):
            continue
        except PermissionError:
            if not folder:
                raise Refused("sandbox_unavailable", f"{root.path} cannot be listed") from None
            found.unlisted.append(folder.removesuffix("/"))
            continue
        with entries:
            for entry in entries:
                path = folder + entry.name
                if entry.is_dir(follow_symlinks=False):
                    if entry.name in _NOT_SEARCHED or f"{root.path}/{path}" in policy.own_places:
                        continue
                    folders.append(path + "/")
                    is_protected = policy.read_only.covers(path + "/")
                elif not is_candidate(path):
                    continue
                elif entry.is_file(follow_symlinks=False) and entry.name != ".git":
                    if policy.is_secret(root, path):
                        found.secrets.append(path)
                        continue
                    is_protected = policy.read_only.covers(path)
                else:
                    continue
                if is_protected and not (folder and policy.read_only.covers(folder)):
                    found.read_only.append(path)
    return Protection(*map(sorted, found))


async def _tracked(root: Root, paths: list[str]) -> dict[str, str]:
    """The blob id of each path that is in the index."""
    try:
        done = await git.plumbing(root.path, "ls-files", "--stage", "-z", "--", *paths)
    except HostError:
        return {}
    rows = [os.fsdecode(bytes(row)).split("\t", 1) for row in done.stdout.head.split(b"\0")[:-1]]
    return {path: entry.split()[1] for entry, path in rows}


def _is_blob(root: Root, path: str, blob_id: str) -> bool:
    try:
        content = read_file(root.fd, path, _MAX_COMPARED_BYTES)
    except OSError:
        return False
    algorithm = "sha1" if len(blob_id) == 40 else "sha256"
    return hashlib.new(algorithm, b"blob %d\0%s" % (len(content), content)).hexdigest() == blob_id
