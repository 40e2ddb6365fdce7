"""Parsers for the changed paths in the output of `git status` and of Git's raw diffs."""

import os
import re
from typing import NamedTuple

from gateway.core.errors import Refused
from gateway.system.reasons import Reason

_ABSENT = "000000"


class ChangedPathState(NamedTuple):
    """What a changed path holds now."""

    exists: bool
    object_id: str = ""  # If it is a regular file whose content Git has.
    on_disk: bool = False  # Whether the file on disk overrides what Git has.


Changed = dict[str, ChangedPathState]


def _in_git(mode: str, object_id: str, *, on_disk: bool = False) -> ChangedPathState:
    return ChangedPathState(mode != _ABSENT, object_id if mode.startswith("100") else "", on_disk)


def from_diff(output: bytes) -> Changed:
    """Parse a diff that was made with `--raw -z --no-renames`."""
    fields, changed = os.fsdecode(output).split("\0"), {}
    for head, path in zip(fields[0::2], fields[1::2], strict=False):
        _, mode, _, object_id, letter = head.split()
        if letter == "U":
            raise Refused(Reason.GIT_QUERY_FAILED, "the index has conflicts; resolve them first")
        changed[path] = _in_git(mode, object_id)
    return changed


def from_status(output: bytes, prefix: str) -> Changed:
    """Parse `git status --porcelain=v2 -z --no-renames`, whose paths start with `prefix`."""
    changed: Changed = {}
    for row in os.fsdecode(output).split("\0"):
        if row.startswith("1 "):
            _, letters, _, _, staged_mode, mode, _, staged, path = row.split(" ", 8)
            if letters[1] == ".":  # A sparse checkout may have it only in the index.
                version = _in_git(staged_mode, staged, on_disk=staged_mode != _ABSENT)
            else:
                version = ChangedPathState(mode != _ABSENT, on_disk=mode != _ABSENT)
        elif row.startswith(("u ", "? ")):  # The untracked come last, after a `git rm --cached`.
            path = row.split(" ", 10 if row[0] == "u" else 1)[-1].removesuffix("/")
            version = ChangedPathState(exists=True, on_disk=True)
        else:
            continue
        if path.startswith(prefix):
            changed[path.removeprefix(prefix)] = version
    return changed


def from_warnings(warnings: str, prefix: str) -> Changed:
    """The paths that `git status` could not read.

    It warns of them, and goes on as if they were unchanged.
    """
    place = r"warning: could not open directory '(.*)/'|(?!warning: )(.*)"
    return {
        path.removeprefix(prefix): ChangedPathState(exists=True, on_disk=bool(file))
        for folder, file in re.findall(rf"(?m)^(?:{place}): Permission denied$", warnings)
        if (path := folder or file).startswith(prefix)
    }
