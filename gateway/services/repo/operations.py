"""A merge, cherry-pick or rebase under way: the files in which Git keeps it, on either side.

With these a conflict that began on one side can be resolved on the other. The user's Git obeys
them, so the sandbox's come out only if they name no command, no strategy and no ref but its own.
"""

import hashlib
import os
import re
import stat
from collections.abc import Container

from gateway.system import nofollow

MAX_FILE_BYTES = 16 << 20
MAX_FILES = 1024
_ID_FILES = (
    "MERGE_HEAD",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "REBASE_HEAD",
    "ORIG_HEAD",
    "MERGE_AUTOSTASH",
)
_TEXT_FILES = ("MERGE_MSG", "MERGE_MODE", "SQUASH_MSG")
FOLDERS = ("rebase-merge", "rebase-apply", "sequencer")
_HARMLESS_IN_FOLDER = frozenset(
    [
        "allow_rerere_autoupdate",
        "amend",
        "author-script",
        "autostash",
        "cdate_is_adate",
        "current-fixups",
        "done",
        "drop_redundant_commits",
        "end",
        "git-rebase-todo.backup",
        "ignore_date",
        "interactive",
        "keep_redundant_commits",
        "message",
        "message-fixup",
        "message-squash",
        "msgnum",
        "no-reschedule-failed-exec",
        "onto",
        "orig-head",
        "patch",
        "quiet",
        "rewritten-list",
        "rewritten-pending",
        "signoff",
        "stopped-sha",
        "verbose",
        "abort-safety",
        "head",
    ]
)
_IDS = re.compile(rb"(?:[0-9a-f]{40,64}\n)++")
_TODO_LINE = re.compile(
    rb"\s*+(#.*|noop|break|b|(pick|p|reword|r|edit|e|squash|s|fixup|f|drop|d|revert) .*)?\s*+"
)
_EXEC_LINE = re.compile(rb"(?m)^[^\S\n]*+(exec|x)\s")
_OPTION_LINE = re.compile(
    rb"(\[options\]|\t(no-commit|edit|allow-[a-z-]+|keep-redundant-commits|drop-redundant-commits"
    rb"|signoff|record-origin|mainline|default-msg-cleanup) = \w+)?"
)
# One of the files or folders named above, which is copied as a whole: the content of each file in
# it, by its path beneath the Git directory. Empty if it is absent.
Unit = dict[str, bytes]


def read(git_dir: str) -> dict[str, Unit]:
    """The files of every operation in a Git directory, by the name of its file or folder.

    It blocks.
    """
    units: dict[str, Unit] = {}
    for name in (*_ID_FILES, *_TEXT_FILES, *FOLDERS):
        paths = [name] if os.path.lexists(f"{git_dir}/{name}") else []
        if name in FOLDERS and paths:
            paths = [f"{name}/{file}" for file in nofollow.names(f"{git_dir}/{name}", MAX_FILES)]
        units[name] = {}
        room = MAX_FILE_BYTES
        for path in paths:
            content = None if path.endswith(".lock") else nofollow.read(f"{git_dir}/{path}", room)
            if content is not None:
                units[name][path] = content
                room -= len(content)
    return units


def is_partly_unread(git_dir: str, name: str) -> bool:
    """Whether that folder has something that Git would read and `read` passes over. It blocks."""
    folder = f"{git_dir}/{name}"
    if os.path.islink(folder) or (entries := nofollow.walk_all(folder, MAX_FILES)) is None:
        return True
    found = [status for entry in entries if (status := nofollow.status(entry.path))]
    has_link = any(stat.S_ISLNK(status.st_mode) for status in found)
    return has_link or sum(status.st_size for status in found) > MAX_FILE_BYTES


def write(git_dir: str, name: str, unit: Unit) -> None:
    """Make the file or folder `name` hold exactly the files of `unit`. It blocks."""
    for path, content in unit.items():
        nofollow.write(f"{git_dir}/{path}", content)
    if not unit:
        nofollow.remove(f"{git_dir}/{name}")
    for file in nofollow.names(f"{git_dir}/{name}", MAX_FILES):
        if f"{name}/{file}" not in unit:
            nofollow.remove(f"{git_dir}/{name}/{file}")


def without_signing(unit: Unit) -> Unit:
    """The files without their signing options, for a sandbox, which has no key."""
    return {
        path: re.sub(rb"\tgpg-sign .*\n", b"", content) if path.endswith("/opts") else content
        for path, content in unit.items()
        if not path.endswith("/gpg_sign_opt")
    }


def digest(unit: Unit) -> str:
    return hashlib.sha256(repr(sorted(unit.items())).encode()).hexdigest()[:32] if unit else ""


def is_harmless(unit: Unit, own_branches: Container[str]) -> bool:
    return all(_is_harmless(path, content, own_branches) for path, content in unit.items())


def runs_programs(unit: Unit) -> bool:
    """Whether an operation in the user's own directory names a command or a merge strategy."""
    for path, content in unit.items():
        name = os.path.basename(path)
        if name in ("git-rebase-todo", "todo") and _EXEC_LINE.search(content):
            return True
        if name == "strategy" or (name == "opts" and b"strategy" in content.lower()):
            return True
    return False


def _is_harmless(path: str, content: bytes, own_branches: Container[str]) -> bool:
    folder, _, name = path.rpartition("/")
    if not folder:
        return path in _TEXT_FILES or bool(_IDS.fullmatch(content))
    if folder == "rebase-apply":
        return False
    if name == "head-name":
        return content.strip() == b"detached HEAD" or os.fsdecode(content.strip()) in own_branches
    if name in ("git-rebase-todo", "todo"):
        return all(map(_TODO_LINE.fullmatch, content.split(b"\n")))
    if name == "opts":
        return all(map(_OPTION_LINE.fullmatch, content.split(b"\n")))
    return name in _HARMLESS_IN_FOLDER


def objects_in(unit: Unit) -> set[str]:
    """The object ids that an operation may need. Some may be mere words of a message."""
    text = b"\n".join(content for path, content in unit.items() if not path.endswith("/patch"))
    return {found.decode() for found in re.findall(rb"\b[0-9a-f]{40}(?:[0-9a-f]{24})?\b", text)}
