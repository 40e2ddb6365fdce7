"""The I/O on the refs and HEAD of either side."""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress

from gateway.core.errors import Refused
from gateway.services.repo.git import output
from gateway.services.repo.locks import locked
from gateway.services.repo.private.directory import PrivateDirectory
from gateway.services.repo.private.ledger import Ledger
from gateway.services.repo.private.refs import HEADS, NOT_SHARED, SYMBOLIC, Refs
from gateway.system import nofollow
from gateway.system.reasons import Reason

MAX_STASHES = 1024
MAX_EXTRA_REFS = 100_000  # A fetch inside may bring many, which stay there.
_MAX_HEAD_BYTES = 4096
_MAX_REFLOG_BYTES = 1 << 20
_LIST = "git for-each-ref --format='%(refname) %(objectname) %(symref)'"
_WORKTREE = re.compile(r"worktree (.*?)\n(?:bare|HEAD (\w+)(?:\nbranch ([^\n]+))?)\n", re.DOTALL)
_HEAD = re.compile(r"ref: refs/[^\x00-\x20]+|[0-9a-f]{40}|[0-9a-f]{64}")
_SWITCH = re.compile(r"\tcheckout: moving from (\S+) to (\S+)|returning to refs/heads/(\S+)")
# A rebase or a bisection detaches HEAD, and will come back to the branch that one of these names.
_COMES_BACK_TO = ("rebase-merge/head-name", "rebase-apply/head-name", "BISECT_START")
_PLAIN_SWITCH = re.compile(r"\t(checkout: moving from \w[\w./@+-]* to \w[\w./@~^+-]*)\n")
_RECENT_BYTES = 64 << 10
_FROM_INSIDE, _FROM_OUTSIDE = "gatewayd: from the sandbox", "gatewayd: from outside"
_UPDATE = 'git update-ref --no-deref -m "$1" --stdin >/dev/null'
# `git symbolic-ref` takes no old value, so HEAD is looked at once more, as late as can be.
_SET_HEAD = """
if [ -n "$2" ] && [ "$(git symbolic-ref -q HEAD || git rev-parse HEAD)" != "${4#ref: }" ]; then
    echo "your HEAD is changing" >&2; exit 1
fi
case $2 in
"") ;;
ref:*) git symbolic-ref -m "$3" HEAD "${2#ref: }" ;;
*) git update-ref --no-deref -m "$3" HEAD "$2" ;;
esac"""


def _parse(listing: str) -> dict[str, str]:
    rows = (line.split(" ") for line in listing.split("\n") if line)
    return {
        name: SYMBOLIC + target if target else object_id
        for name, object_id, target in rows
        if not name.startswith(NOT_SHARED)
    }


async def read_outside(directory: PrivateDirectory) -> Refs:
    done = await directory.outside(f"git worktree list --porcelain; printf '\\0'; {_LIST}")
    worktrees, _, listing = os.fsdecode(output(done)).partition("\0")
    checkout = directory.checkout
    head = ""
    elsewhere = {}
    for number, (folder, commit, branch) in enumerate(_WORKTREE.findall(worktrees)):
        is_ours = (os.path.realpath(folder) == checkout.top) if checkout.is_linked else number == 0
        if is_ours:
            head = SYMBOLIC + branch if branch else commit
        elif branch:
            elsewhere[branch] = folder
    if not head:
        raise Refused(Reason.NOT_A_GIT_WORKTREE, f"Git does not list {checkout.top} as a worktree")
    for git_dir in {checkout.common, *checkout.linked_git_directories()}:
        if git_dir != checkout.git_dir and (branch := _returns_to(git_dir)):
            elsewhere.setdefault(branch, git_dir)
    return Refs(
        _parse(listing), head, elsewhere=elsewhere, returns_to=_returns_to(checkout.git_dir)
    )


def _returns_to(git_dir: str) -> str:
    for file in _COMES_BACK_TO:
        if name := os.fsdecode(nofollow.read(f"{git_dir}/{file}", _MAX_HEAD_BYTES) or b""):
            return HEADS + name.strip().removeprefix(HEADS)
    return ""


async def read_inside(directory: PrivateDirectory, ledger: Ledger) -> Refs:
    head = _inside_head(directory)
    listing = await _list_inside(directory, ledger.refs)
    if listing is None:  # After a crash the ledger may lack many of the user's refs.
        listing = await _list_inside(directory, (await read_outside(directory)).values)
    if listing is None:
        raise Refused(
            Reason.TOO_MANY_REFS, f"the sandbox has over {MAX_EXTRA_REFS} refs more than you have"
        )
    if head != _inside_head(directory) or not _HEAD.fullmatch(head):
        raise Refused(Reason.GIT_QUERY_FAILED, "the sandbox's HEAD is changing, or is damaged")
    log = nofollow.read_end(f"{directory.folder}/logs/refs/stash", _MAX_REFLOG_BYTES)
    stashes = re.findall(r"^[0-9a-f]+ ([0-9a-f]{40,64}) ", os.fsdecode(log), re.MULTILINE)
    return Refs(_parse(listing), head, stashes[-MAX_STASHES:])


async def _list_inside(directory: PrivateDirectory, users_refs: Mapping[str, str]) -> str | None:
    """Git's list of the sandbox's refs. None if it is too long to compare on the event loop."""
    most = len(users_refs) + MAX_EXTRA_REFS
    listing = output(await directory.inside(f'{_LIST} --count="$1"', str(most + 1)))
    return os.fsdecode(listing) if listing.count(b"\n") <= most else None


def _inside_head(directory: PrivateDirectory) -> str:
    return os.fsdecode(nofollow.read(f"{directory.git_dir}/HEAD", _MAX_HEAD_BYTES) or b"").strip()


def visited_branches(directory: PrivateDirectory, inside: Refs) -> set[str]:
    """The branches that the sandbox has had checked out, even if only between two comparisons."""
    log = os.fsdecode(nofollow.read_end(f"{directory.git_dir}/logs/HEAD", _MAX_REFLOG_BYTES))
    return {inside.branch, *(HEADS + name for row in _SWITCH.findall(log) for name in row if name)}


def _transactions(now: Mapping[str, str], *steps: Mapping[str, str | None]) -> bytes:
    """The input for `git update-ref --stdin`, with one transaction for each step.

    A change is made only if the ref is as it was seen, and all of its step arrives.
    """
    lines = []
    for step in filter(None, steps):
        lines.append("start")
        for ref, value in step.items():
            old = now.get(ref, "")
            if value is None:
                lines.append(f"delete {ref}" if old.startswith(SYMBOLIC) else f"delete {ref} {old}")
            elif old.startswith(SYMBOLIC):
                lines.append(f"update {ref} {value}")
            else:
                lines.append(f"update {ref} {value} {old}" if old else f"create {ref} {value}")
        lines.append("commit")
    return os.fsencode("".join(f"{line}\n" for line in lines))


def _in_steps(changes: Mapping[str, str | None]) -> list[dict[str, str | None]]:
    """Split changes into deletions and then the rest.

    Git cannot delete `a` and make `a/b` in one transaction.
    """
    return [
        {ref: value for ref, value in changes.items() if value is None},
        {ref: value for ref, value in changes.items() if value is not None},
    ]


async def change_outside(
    directory: PrivateDirectory,
    now: Refs,
    keep: Mapping[str, str | None],
    changes: Mapping[str, str | None],
    head: str | None,
) -> None:
    steps = _transactions(now.values, keep, *_in_steps(changes))
    switch = _new_switch(directory.git_dir, directory.checkout.git_dir) if head else None
    arguments = _FROM_INSIDE, head or "", switch or _FROM_INSIDE, now.head
    output(await directory.outside(_UPDATE + _SET_HEAD, *arguments, stdin=steps, write=True))


async def change_inside(
    directory: PrivateDirectory, now: Refs, changes: Mapping[str, str | None], head: str | None
) -> None:
    plain = {ref: v for ref, v in changes.items() if not (v or "").startswith(SYMBOLIC)}
    if steps := _transactions(now.values, *_in_steps(plain)):
        output(await directory.inside(_UPDATE, _FROM_OUTSIDE, stdin=steps, holds_locks=True))
    for ref in changes.keys() - plain.keys():
        nofollow.write(f"{directory.folder}/{ref}", os.fsencode(f"{changes[ref]}\n"))
    if head:
        with locked(f"{directory.git_dir}/HEAD"):
            if _inside_head(directory) != now.head:
                raise Refused(Reason.GIT_QUERY_FAILED, "the sandbox's HEAD is changing")
            nofollow.write(f"{directory.git_dir}/HEAD", os.fsencode(f"{head}\n"))
    values = {**now.values, **{ref: value or "" for ref, value in changes.items()}}
    commit = Refs(values, head or now.head).commit
    if now.commit and commit and (head or commit != now.commit):
        with suppress(OSError):  # A sandbox that breaks its reflog loses only that.
            _log_head_inside(directory, now.commit, commit)


def _log_head_inside(directory: PrivateDirectory, old: str, new: str) -> None:
    """Add a move of HEAD to the sandbox's reflog.

    Each of the user's steps is copied, so that `HEAD@{1}` is the same commit on both sides.
    """

    def line(start: str, end: str, message: str) -> str:
        return f"{start} {end} gatewayd <gatewayd@localhost> {int(time.time())} +0000\t{message}\n"

    users_log = nofollow.read_end(f"{directory.checkout.git_dir}/logs/HEAD", _RECENT_BYTES)
    steps = re.findall(r"(?m)^(\w+) (\w+) [^\t\n]*\t(.*)$", os.fsdecode(users_log))
    first = max((n for n, step in enumerate(steps) if step[0] == old), default=len(steps))
    steps = steps[first:]
    if not steps or steps[-1][1] != new:
        steps = [(old, new, _FROM_OUTSIDE)]
    switch = _new_switch(directory.checkout.git_dir, directory.git_dir)
    if switch and all(message != switch for _, _, message in steps):
        steps.insert(0, (old, old, switch))
    lines = "".join(line(*step) for step in steps)
    nofollow.append(f"{directory.git_dir}/logs/HEAD", os.fsencode(lines))


def _new_switch(git_dir: str, other_git_dir: str) -> str | None:
    """The last switch in one reflog, if the other lacks it. `git status` and `switch -` read it."""
    logs = (nofollow.read_end(f"{d}/logs/HEAD", _RECENT_BYTES) for d in (git_dir, other_git_dir))
    ours, theirs = (_PLAIN_SWITCH.findall(os.fsdecode(log))[-1:] for log in logs)
    return ours[0] if ours and ours != theirs else None


def fill_inside(directory: PrivateDirectory, outside: Refs) -> None:
    """Give a new directory the user's refs, in one file. It blocks."""
    packed = []
    for ref, value in outside.values.items():
        if value.startswith(SYMBOLIC):
            nofollow.write(f"{directory.folder}/{ref}", os.fsencode(f"{value}\n"))
        else:
            packed.append(f"{value} {ref}\n")
    content = "".join(["# pack-refs with: sorted \n", *packed])  # Git listed them in order.
    nofollow.write(f"{directory.folder}/packed/packed-refs", os.fsencode(content))
    nofollow.write(f"{directory.git_dir}/HEAD", os.fsencode(f"{outside.head}\n"))
