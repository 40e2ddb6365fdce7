"""The search for secrets and symlinks in a folder that is mounted outside the root."""

import os
from collections import Counter
from collections.abc import Container
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple

import trio

from gateway.core.policy import PathPolicy
from gateway.services.sandbox.protection import NOT_SEARCHED, is_too_deep
from gateway.system.toolchains import read_real_file

_MAX_KEY_FILE_BYTES = 1 << 20


class Found(NamedTuple):
    """What a search found, as paths relative to its folder. Those of folders end in a slash."""

    secrets: list[str]
    unlisted: list[str]  # Folders that could not be searched, so may hold anything.
    links: list[str]


def is_secret(policy: PathPolicy, real: str, *names: str) -> bool:
    """Whether the policy covers what is at `real`, by that path or by one of its other `names`."""
    paths = [path.lstrip("/") for path in (real, *names)]
    if os.path.isdir(real):
        return any(policy.secrets.covers(f"{path}/") for path in paths)
    if any(map(policy.secrets.covers, paths)):
        return True
    if not any(map(policy.key_files.covers, paths)):
        return False
    try:
        return b"PRIVATE KEY-----" in read_real_file(real, _MAX_KEY_FILE_BYTES)
    except OSError:
        return True


def search(
    policy: PathPolicy, real: str, named: str, skipped: Container[str], levels: int | None = None
) -> Found:
    """Search the folder `real`, which the user knows as `named`, to `levels` folders down.

    It runs in a worker thread, and ends when the launch is cancelled.
    """
    all_are_candidates = policy.may_be_secret(real) or policy.may_be_secret(named)
    found = Found(secrets=[], unlisted=[], links=[])
    folders = [""]
    while folders:
        trio.from_thread.check_cancelled()
        folder = folders.pop()
        try:
            if is_too_deep(folder):
                raise PermissionError
            entries = os.scandir(f"{real}/{folder}")
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            found.unlisted.append(folder)
            continue
        with entries:
            for entry in entries:
                path = folder + entry.name
                is_folder = entry.is_dir(follow_symlinks=False)
                if entry.is_symlink():
                    found.links.append(path)
                elif entry.path in skipped or not (is_folder or entry.is_file()):
                    continue
                elif (all_are_candidates or policy.may_be_secret(path)) and is_secret(
                    policy, entry.path, path, f"{named}/{path}"
                ):
                    found.secrets.append(f"{path}/" if is_folder else path)
                elif is_folder and entry.name not in NOT_SEARCHED and folder.count("/") != levels:
                    folders.append(path + "/")
    return found


def folders_above(path: str) -> list[str]:
    """The folders that hold a relative path, without the top one. Each ends in a slash."""
    return [f"{folder}/" for folder in PurePosixPath(path).parents[:-1]]


def fit(real: str, masks: list[str], room: int) -> tuple[list[str], list[str]]:
    """Reduce `masks` to at most `room` mounts, counting the folders above them.

    Returns the masks, and those of them that hide a whole folder in place of many secrets.
    """

    def is_over() -> bool:
        return len({*masks, *(up for path in masks for up in folders_above(path))}) > max(room, 1)

    if is_over():
        masks = [path for path in masks if not _is_empty_file(f"{real}/{path}")]
    crowded: list[str] = []
    while is_over():
        counts = Counter(up for path in masks for up in folders_above(path))
        # The deepest folder that holds over half of them, or else the top.
        folder = max((up for up, n in counts.items() if 2 * n > len(masks)), key=len, default="")
        masks = [*(path for path in masks if not path.startswith(folder)), folder]
        crowded.append(folder)
    return masks, [folder for folder in crowded if folder in masks]


def _is_empty_file(path: str) -> bool:
    with suppress(OSError):
        return not path.endswith("/") and os.lstat(path).st_size == 0
    return False
