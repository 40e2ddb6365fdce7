"""The rules for what happens to each ref, and to HEAD, when the sides differ. They do no I/O."""

import re
from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.services.repo.private.ledger import Ledger, Sides
from gateway.services.repo.ref_names import mistaken_for

HEADS, TAGS, KEPT = "refs/heads/", "refs/tags/", "refs/gatewayd/"
SYMBOLIC = "ref: "
# Refs of which each side has its own.
NOT_SHARED = ("refs/stash", "refs/bisect/", "refs/rewritten/", "refs/worktree/", "refs/prefetch/")
# Refs that are only copied in. The sandbox's changes to them stay inside, and count as no work.
_INWARD_ONLY = ("refs/remotes/", KEPT)
IsAncestor = Callable[[str, str], Awaitable[bool]]


class Refs(NamedTuple):
    """The refs and HEAD of one side."""

    values: dict[str, str]
    head: str
    stashes: list[str] = []  # Only inside.
    elsewhere: dict[str, str] = {}  # Only outside: the other worktrees' folders, by their branch.
    returns_to: str = ""  # Only outside: the branch that a rebase or a bisect has detached from.

    @property
    def branch(self) -> str:
        """The full name of the branch that is checked out. Empty if HEAD is detached."""
        return self.head.removeprefix(SYMBOLIC) if self.head.startswith(SYMBOLIC) else ""

    @property
    def commit(self) -> str | None:
        value = self.values.get(self.branch, "") if self.branch else self.head
        if value.startswith(SYMBOLIC):  # Git lists the end of a chain of symbolic refs.
            value = self.values.get(value.removeprefix(SYMBOLIC), "")
        return value if value.isalnum() else None

    @property
    def is_on_plain_branch(self) -> bool:
        """Whether HEAD names a branch, and not another kind of ref or another name for one."""
        is_symbolic = self.values.get(self.branch, "").startswith(SYMBOLIC)
        return self.branch.startswith(HEADS) and not is_symbolic


@dataclass
class Plan:
    """The new values of the refs and of HEAD on each side. None deletes a ref."""

    keep: dict[str, str | None] = field(default_factory=dict)  # Outside, under refs/gatewayd/.
    outward: dict[str, str | None] = field(default_factory=dict)
    inward: dict[str, str | None] = field(default_factory=dict)
    # The refs that stay different on the two sides, each with the name that it is kept as.
    apart: dict[str, str] = field(default_factory=dict)
    stashes: list[str] = field(default_factory=list)  # The refs that keep the sandbox's stashes.
    head_outward: str | None = None
    head_inward: str | None = None
    reports: list[str] = field(default_factory=list)


def differing(first: dict[str, str], second: dict[str, str]) -> list[str]:
    return sorted({name for name, _ in first.items() ^ second.items()})


def changed_by_sandbox(ledger: Ledger, inside: Refs, outside: Refs) -> list[str]:
    """The refs that the sandbox has made, moved or deleted, apart from those that stay inside."""
    return [
        ref
        for ref in differing(inside.values, outside.values)
        if (value := inside.values.get(ref)) != ledger.refs.get(ref)
        and not _stays_inside(ref, value)
    ]


def may_rewrite(ledger: Ledger, inside: Refs, outside: Refs) -> set[str]:
    """The sandbox's own refs, with the new branches that will be its own once they are out."""
    new = inside.values.keys() - ledger.refs.keys()
    accepted = {
        ref for ref in new if ref.startswith(HEADS) and not _name_clash(ref, ledger, outside)
    }
    return (ledger.own | accepted) - (outside.values.keys() - ledger.refs.keys())


def wanted_outside(ledger: Ledger, inside: Refs, outside: Refs, name: str) -> set[str]:
    """The objects that the user's repository needs for any plan."""
    changed = changed_by_sandbox(ledger, inside, outside)
    wanted = {inside.values[ref] for ref in changed if ref in inside.values}
    if inside.commit and not inside.is_on_plain_branch and inside.head != outside.head:
        wanted.add(inside.commit)
    return wanted | {
        s for s in inside.stashes if _kept_name(name, "stash", s) not in outside.values
    }


def _stays_inside(ref: str, value: str | None) -> bool:
    return ref.startswith(_INWARD_ONLY) or (value or "").startswith(SYMBOLIC)


def _name_clash(ref: str, ledger: Ledger, outside: Refs) -> str | None:
    return mistaken_for(ref, lambda name: name in outside.values and name not in ledger.made)


def _kept_name(worktree: str, ref: str, value: str) -> str:
    """The name under `refs/gatewayd/` for a value that may not replace the user's.

    The name is flat, so that no two can clash, and is the same if it is worked out again.
    """
    folder, label = (re.sub(r"[^A-Za-z0-9_]+", "-", text)[:80] for text in (worktree, _short(ref)))
    return f"{KEPT}{folder}/{label}-{value[:10]}"


def _short(ref: str) -> str:
    return re.sub(r"^refs/(heads/|tags/)?", "", ref)


class Planner:
    """The maker of one `Plan`, which compares both sides with the ledger.

    It also brings the ledger's record of which refs the sandbox owns up to date.
    """

    def __init__(
        self,
        name: str,
        ledger: Ledger,
        inside: Refs,
        outside: Refs,
        visited: Container[str],
        rejected: Container[str],
        is_ancestor: IsAncestor,
    ) -> None:
        """`visited` are the branches that the sandbox has checked out, and `rejected` the objects
        that did not pass the check."""
        self._name, self._ledger, self._inside, self._outside = name, ledger, inside, outside
        self._visited, self._rejected, self._is_ancestor = visited, rejected, is_ancestor
        self._plan = Plan()
        self._staying: set[str] = set()
        self._folders: set[str] | None = None

    async def plan(self) -> Plan:
        self._note_what_was_sent()
        self._give_up_what_the_user_took()
        self._follow_the_users_head()
        for ref in differing(self._inside.values, self._outside.values):
            await self._plan_ref(ref)
        self._make_way_inside()
        self._plan_stashes()
        if self._plan.head_inward is None:
            self._plan_outside_head()
        return self._plan

    def _note_what_was_sent(self) -> None:
        ledger, outside = self._ledger, self._outside
        for ref, value in ledger.sent.items():
            if ref == "HEAD":
                if outside.head == value:
                    ledger.head = Sides(ledger.head.inside, value)
            elif outside.values.get(ref) == value:
                ledger.refs[ref] = value
        ledger.sent = {}

    def _give_up_what_the_user_took(self) -> None:
        """A ref that the user has changed is theirs, unless they did so in this worktree."""
        ledger, outside = self._ledger, self._outside
        for ref in ledger.own:
            now, before = outside.values.get(ref), ledger.refs.get(ref)
            if now == before:
                continue
            is_checked_out = ref in (outside.branch, outside.returns_to)
            if not is_checked_out or None in (now, before):
                ledger.made.discard(ref)
            if not is_checked_out and ref == ledger.chosen:
                ledger.chosen = ""

    def _follow_the_users_head(self) -> None:
        ledger, inside, outside = self._ledger, self._inside, self._outside
        if outside.head == ledger.head.outside:
            return
        ledger.chosen = outside.branch or outside.returns_to or ledger.chosen
        if inside.head == outside.head:
            return
        if not inside.branch and inside.head != ledger.head.inside:
            if inside.head in self._rejected:
                return
            self._keep("HEAD", inside.head, "you moved HEAD while the sandbox's was detached")
        self._plan.head_inward = outside.head

    async def _plan_ref(self, ref: str) -> None:
        plan, before = self._plan, self._ledger.refs.get(ref)
        ours, theirs = self._inside.values.get(ref), self._outside.values.get(ref)
        is_current = ref == self._inside.branch and plan.head_inward is None
        if ours in self._rejected:
            plan.apart[ref] = ""
        elif ours == before and not (theirs is None and is_current):
            plan.inward[ref] = theirs
        elif _stays_inside(ref, ours):
            if theirs != before:
                plan.inward[ref] = theirs
        elif not (reason := await self._reason_to_refuse(ref, ours, theirs, before)):
            plan.outward[ref] = ours
        else:
            await self._refuse(ref, reason, is_current=is_current)

    async def _reason_to_refuse(
        self, ref: str, ours: str | None, theirs: str | None, before: str | None
    ) -> str | None:
        """Why the sandbox's change to a ref may not be made outside."""
        if not ref.startswith((HEADS, TAGS)) or (theirs or "").startswith(SYMBOLIC):
            return "only branches and tags come out"
        if folder := self._outside.elsewhere.get(ref):
            return f"it is checked out in {folder}"
        if ours is None and ref == self._inside.branch:
            return "it is checked out"
        if theirs is None and before in (None, ours):
            clash = self._folder_clash(ref) or _name_clash(ref, self._ledger, self._outside)
            return f"its name can be mistaken for {clash}" if clash else None
        is_own = ref in self._ledger.made or ref == self._ledger.chosen
        if is_own and theirs == before:
            return None
        may_add = ref.startswith(HEADS) and (is_own or ref in self._visited)
        if may_add and ours and theirs and before:
            was_reset = not await self._is_ancestor(before, theirs)  # This would undo that.
            if not was_reset and await self._is_ancestor(theirs, ours):
                return None
        if theirs != before:
            return "you changed it too"
        return "it is not the sandbox's own, which can only add commits to it while on it"

    def _folder_clash(self, ref: str) -> str | None:
        """The user's ref that rules out this name, since Git cannot have both `a` and `a/b`."""
        if self._folders is None:
            staying = self._outside.values.keys() - (self._ledger.own - self._inside.values.keys())
            self._staying = staying
            self._folders = {up for name in staying for up in _above(name)}
        if ref in self._folders:
            return f"a ref under {ref}/"
        return next((name for name in _above(ref) if name in self._staying), None)

    async def _refuse(self, ref: str, reason: str, *, is_current: bool) -> None:
        plan, before = self._plan, self._ledger.refs.get(ref)
        ours, theirs = self._inside.values.get(ref), self._outside.values.get(ref)
        user_moved_it = theirs != before
        if is_current:  # Its files are in use, so it is reset only if the user has changed them.
            stays = not (user_moved_it and self._outside.branch == ref)
        else:
            stays = not user_moved_it and (theirs is None or not ref.startswith((HEADS, TAGS)))
        stays = stays and ours is not None and not (theirs is None and self._folder_clash(ref))
        kept_as = ""
        if ours and not (theirs and await self._is_ancestor(ours, theirs)):
            kept_as = self._keep(ref, ours, reason)
        elif not user_moved_it and ref not in self._ledger.kept_as:
            verb = "moved" if ours else "deleted"
            plan.reports.append(f"the sandbox {verb} {_short(ref)}; yours is unchanged: {reason}")
        if stays:
            plan.apart[ref] = kept_as
        else:
            plan.inward[ref] = theirs

    def _keep(self, ref: str, value: str, why: str) -> str:
        name = self._ledger.kept_as.get(ref) or _kept_name(self._name, ref, value)
        if self._outside.values.get(name) != value:
            self._plan.keep[name] = value
            self._plan.reports.append(
                f"the sandbox's {_short(ref)} is kept as {name}, and yours is unchanged: {why}"
            )
        return name

    def _make_way_inside(self) -> None:
        """Delete the refs that stay inside, where their names rule out one that comes in."""
        inside, inward = self._inside.values, self._plan.inward
        arriving = {ref for ref, value in inward.items() if value and ref not in inside}
        if not arriving:
            return
        folders = {up for ref in arriving for up in _above(ref)}
        for ref in inside.keys() - self._outside.values.keys():
            is_in_the_way = ref in folders or not arriving.isdisjoint(_above(ref))
            if is_in_the_way and _stays_inside(ref, inside[ref]):
                inward[ref] = None

    def _plan_stashes(self) -> None:
        """Keep the sandbox's stashes as refs under `refs/gatewayd/`.

        They do not join the user's list, where the next `git stash pop` would take one.
        """
        wanted = {_kept_name(self._name, "stash", stash): stash for stash in self._inside.stashes}
        for name, stash in wanted.items():
            if name not in self._outside.values and stash not in self._rejected:
                self._plan.keep[name] = stash
        for name in self._ledger.stashes:
            if name not in wanted and name in self._outside.values:
                self._plan.keep[name] = None
        self._plan.stashes = list(wanted)

    def _plan_outside_head(self) -> None:
        inside, wanted = self._inside, self._inside.head
        if inside.branch != self._outside.branch or inside.branch in self._plan.apart:
            is_users = inside.branch in self._outside.elsewhere or inside.branch in self._plan.apart
            if inside.branch and (is_users or not inside.is_on_plain_branch):
                wanted = inside.commit or self._outside.head
        if wanted != self._outside.head and wanted not in self._rejected:
            self._plan.head_outward = wanted


def _above(ref: str) -> list[str]:
    return [ref[: slash.start()] for slash in re.finditer("/", ref)][2:]
