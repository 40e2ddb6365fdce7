"""One comparison of the two sides, and the changes that bring them into step."""

import os
import shlex
from collections.abc import Callable, Collection
from functools import partial

import trio

from gateway.core.errors import Refused
from gateway.core.tasks import together
from gateway.services.repo import operations
from gateway.services.repo.private import index, ref_store, refs, settings
from gateway.services.repo.private.directory import PrivateDirectory
from gateway.services.repo.private.index import Changes, IndexCopy
from gateway.services.repo.private.ledger import Ledger, Sides
from gateway.services.repo.private.objects import ObjectTransfer
from gateway.services.repo.private.refs import Plan, Refs
from gateway.system import nofollow
from gateway.system.reasons import Reason

MAX_CHANGED_REFS = 10_000  # By the sandbox, between two comparisons.
MAX_REF_LENGTH, MAX_REF_DEPTH = 1024, 32
MAX_TRIED_ALONE = 64  # Of the commits that did not pass the check together.
_MAX_NAMED = 8
_MAX_COPIED_REFLOG_BYTES = 1 << 20
Report = Callable[[str, str], None]  # Takes the event and the text.
in_thread = trio.to_thread.run_sync


class Comparison:
    """One pass that reads both sides, and carries each side's changes to the other.

    Any step may fail because a side has moved on. The ledger is then still true, as it is after a
    crash, and the caller compares again.
    """

    def __init__(self, directory: PrivateDirectory, ledger: Ledger, report: Report) -> None:
        self._directory, self._ledger, self._report = directory, ledger, report
        self._inside_index = IndexCopy(directory, "inside", ledger.object_format)
        self._outside_index = IndexCopy(directory, "outside", ledger.object_format)
        self.refs: dict[str, Refs] = {}
        self.rejected: set[str] = set()  # Objects that did not pass the check.
        self.under_way_inside: list[str] = []  # Operations that could not come out.

    async def read(self, known: dict[str, Refs], *, as_of_one_moment: bool) -> None:
        """Read the refs and the index of both sides.

        `known` has the refs of each side that has not changed since they were read.
        """
        self.refs = dict(known)
        noted = self._ledger.index

        async def read_refs(side: str) -> None:
            if side == "inside":
                self.refs[side] = await ref_store.read_inside(self._directory, self._ledger)
            else:
                self.refs[side] = await ref_store.read_outside(self._directory)

        await together(
            *(partial(read_refs, side) for side in ("inside", "outside") if side not in known),
            partial(self._inside_index.read, noted.inside),
            partial(self._outside_index.read, noted.outside),
        )
        indexes = self._inside_index, self._outside_index
        if as_of_one_moment and any(copy.is_outdated() for copy in indexes):
            raise Refused(Reason.GIT_BUSY, "an index is changing")

    async def fill(self) -> None:
        """Make a new directory's side the same as the user's."""
        directory, ledger = self._directory, self._ledger
        inside, outside = self._inside_index, self._outside_index
        await self.read({"inside": Refs({}, "")}, as_of_one_moment=False)
        theirs = self.refs["outside"]

        def copy() -> Changes:
            ref_store.fill_inside(directory, theirs)
            log = nofollow.read(f"{directory.checkout.git_dir}/logs/HEAD", _MAX_COPIED_REFLOG_BYTES)
            nofollow.write(f"{directory.git_dir}/logs/HEAD", log or b"")
            inside.start_from(outside)
            return index.inward(directory, inside, outside) if directory.prefix else Changes()

        beyond_root = await in_thread(copy)
        if beyond_root.paths or any(directory.workshop.glob("sharedindex.*")):
            await inside.build(beyond_root.paths, beyond_root.rows, refresh=False)
        await in_thread(inside.install)
        ledger.refs, ledger.head = dict(theirs.values), Sides(theirs.head, theirs.head)
        ledger.chosen = theirs.branch or theirs.returns_to
        self._note_gitlinks()
        ledger.index = Sides(
            await in_thread(inside.note, set()), await in_thread(outside.note, set())
        )
        self.refs["inside"] = Refs(theirs.values, theirs.head)

    async def apply(self) -> None:
        """Carry the sandbox's changes out, as far as they are allowed, and then the user's in."""
        directory, ledger = self._directory, self._ledger
        inside, outside = self.refs["inside"], self.refs["outside"]
        _require_within_limits(await in_thread(refs.changed_by_sandbox, ledger, inside, outside))
        ledger.shape = await in_thread(settings.copy_shallow_and_sparse, directory, ledger.shape)
        ours = await in_thread(operations.read, directory.git_dir)
        theirs = await in_thread(operations.read, directory.checkout.git_dir)
        outgoing, incoming = await in_thread(self._plan_operations, ours, theirs)
        is_sparse = bool(self._inside_index.changed) and await index.is_sparse(directory)
        staged, withheld = await in_thread(
            index.outward, directory, self._inside_index, self._outside_index, is_sparse
        )
        beyond = {path for path in staged.paths if not index.is_in_root(directory, path)}
        edited = set[bytes]()
        if beyond:
            top = directory.checkout.top
            edited = await in_thread(index.edited_by_user, top, beyond, self._outside_index)
        tips = refs.wanted_outside(ledger, inside, outside, directory.name)
        changed = refs.differing(inside.values, outside.values)
        known = {outside.commit or "", *(outside.values.get(ref, "") for ref in changed)}
        transfer = ObjectTransfer(
            directory, [commit for commit in known if commit.strip("0").isalnum()]
        )
        mentioned = {name for unit in outgoing.values() for name in operations.objects_in(unit)}
        send = partial(self._send_objects, transfer, tips, staged.objects(), mentioned)
        try:
            await together(send, partial(self._build_outside_index, staged))
            visited = ref_store.visited_branches(directory, inside) if tips else set()
            planner = refs.Planner(
                directory.name, ledger, inside, outside, visited, self.rejected, self._is_ancestor
            )
            plan = await planner.plan()
            # Without its commit, the sandbox's index would look like work staged on another.
            is_held = self.rejected & {*staged.objects(), inside.commit}
            unsent = self._inside_index.changed if is_held else set()
            if unsent:
                staged = Changes()
                self._outside_index.drop_build()
            await self._change_outside(plan, staged, unsent, outgoing, ours)
        finally:
            await transfer.finish()
        if not unsent:
            self._report_gitlinks(withheld)
            self._report_beyond_root(beyond - edited, edited)
        await self._change_inside(plan, unsent, incoming)

    def _plan_operations(
        self, ours: dict[str, operations.Unit], theirs: dict[str, operations.Unit]
    ) -> tuple[dict[str, operations.Unit], dict[str, operations.Unit]]:
        """The files of merges and rebases that are to go out, and those that are to come in."""
        ledger = self._ledger
        outgoing, incoming = {}, {}
        own = refs.may_rewrite(ledger, self.refs["inside"], self.refs["outside"])
        for name, unit in ours.items():
            before = ledger.operations.get(name, Sides())
            is_harmless = operations.is_harmless(unit, own)
            if unit == theirs[name]:
                digest = operations.digest(unit)
                ledger.operations[name] = Sides(inside=digest, outside=digest)
            elif operations.digest(theirs[name]) != before.outside:
                incoming[name] = theirs[name]
            elif operations.digest(unit) != before.inside:
                outgoing[name] = unit if is_harmless else {}
            if unit != theirs[name] and name in operations.FOLDERS and not is_harmless:
                self.under_way_inside.append(name)
        return outgoing, incoming

    async def _send_objects(
        self, transfer: ObjectTransfer, tips: set[str], blobs: set[str], mentioned: set[str]
    ) -> None:
        """Send objects out together, or else one commit at a time.

        One bad commit must not keep the others in.
        """
        if not await transfer.send(tips, blobs, mentioned):
            return
        parts = [({tip}, set[str]()) for tip in sorted(tips)[:MAX_TRIED_ALONE]]
        self.rejected.update(sorted(tips)[MAX_TRIED_ALONE:])
        for tip, staged in [*parts, (set(), blobs)]:
            if complaint := await transfer.send(tip, staged, set()):
                self.rejected |= tip | staged
                names = [r for r, value in self.refs["inside"].values.items() if value in tip]
                what = ", ".join(names[:_MAX_NAMED] or tip) or "what is staged"
                if settings.is_shallower(self._directory):
                    complaint += ". If it builds on a shallow fetch, make the same fetch outside"
                self._report("git.rejected", f"{what} stays in the sandbox's Git: {complaint}")
        await transfer.send(set(), set(), mentioned)

    async def _build_outside_index(self, staged: Changes) -> None:
        if staged.paths:
            copy = self._outside_index
            before = await in_thread(index.gitlinks, copy.rows())
            await copy.build(staged.paths, staged.rows)
            # `git add -N` makes one of a file that has become a repository meanwhile.
            if set(await in_thread(index.gitlinks, copy.rows())).difference(before):
                raise Refused(
                    Reason.GIT_BUSY, "a file became a repository while it was being staged"
                )

    async def _is_ancestor(self, older: str, newer: str) -> bool:
        if older == newer:
            return True
        done = await self._directory.outside('git merge-base --is-ancestor "$@"', older, newer)
        return done.status == 0

    async def _change_outside(
        self,
        plan: Plan,
        staged: Changes,
        unsent: set[bytes],
        outgoing: dict[str, operations.Unit],
        ours: dict[str, operations.Unit],
    ) -> None:
        """Change the user's side, the index first.

        A commit that the user makes in between then has what is staged, and cannot undo the
        sandbox's commit unnoticed.
        """
        directory, ledger, outside = self._directory, self._ledger, self.refs["outside"]
        if staged.paths:
            await in_thread(self._outside_index.install)
        if staged.paths or self._outside_index.changed:
            self._report_embedded(self._note_gitlinks())
        for name, unit in outgoing.items():
            await in_thread(operations.write, directory.checkout.git_dir, name, unit)
            ledger.operations[name] = Sides(operations.digest(ours[name]), operations.digest(unit))

        async def note_indexes() -> None:
            ledger.index = Sides(
                await in_thread(self._inside_index.note, unsent),
                await in_thread(self._outside_index.note, self._outside_index.changed),
            )

        async def change_refs() -> None:
            if not (plan.keep or plan.outward or plan.head_outward):
                return
            ledger.made |= {ref for ref in plan.outward if ref not in outside.values}
            ledger.sent = {ref: value for ref, value in plan.outward.items() if value}
            if plan.head_outward:
                ledger.sent["HEAD"] = plan.head_outward
            ledger.stashes = sorted({*ledger.stashes, *plan.stashes})
            ledger.store(directory.ledger_file)
            await ref_store.change_outside(
                directory, outside, plan.keep, plan.outward, plan.head_outward
            )

        await together(note_indexes, change_refs)
        self._note_refs(plan.outward)
        ledger.made -= {ref for ref, value in plan.outward.items() if value is None}
        ledger.sent, ledger.stashes = {}, plan.stashes
        ledger.kept_as = plan.apart
        if not plan.head_inward:
            ledger.head = Sides(self.refs["inside"].head, plan.head_outward or outside.head)
        for text in plan.reports:
            self._report("git.kept", text)

    async def _change_inside(
        self, plan: Plan, unsent: set[bytes], incoming: dict[str, operations.Unit]
    ) -> None:
        directory, ledger = self._directory, self._ledger
        inside, outside = self._inside_index, self._outside_index
        if outside.changed:
            theirs = await in_thread(index.inward, directory, inside, outside)
            if theirs.paths:
                await inside.build(theirs.paths, theirs.rows)
                await in_thread(inside.install)
            ledger.index = Sides(
                await in_thread(inside.note, unsent - outside.changed),
                await in_thread(outside.note, set()),
            )
        await ref_store.change_inside(
            directory, self.refs["inside"], plan.inward | plan.keep, plan.head_inward
        )
        if plan.head_inward:
            ledger.head = Sides(plan.head_inward, plan.head_inward)
        for name, unit in incoming.items():
            unsigned = operations.without_signing(unit)
            await in_thread(operations.write, directory.git_dir, name, unsigned)
            ledger.operations[name] = Sides(operations.digest(unsigned), operations.digest(unit))
        before = ledger.refs
        ledger.refs = dict(self.refs["outside"].values)
        self._note_refs(plan.outward | plan.keep | {ref: before.get(ref) for ref in plan.apart})

    def _note_refs(self, values: dict[str, str | None]) -> None:
        for ref, value in values.items():
            if value is None:
                self._ledger.refs.pop(ref, None)
            else:
                self._ledger.refs[ref] = value

    def _note_gitlinks(self) -> set[str]:
        """Note the user's submodules. Returns the new ones that already have a `.git`."""
        ledger, top = self._ledger, self._directory.checkout.top
        before = ledger.gitlinks
        ledger.gitlinks = index.gitlinks(self._outside_index.rows())
        new = set(ledger.gitlinks).difference(before)
        filled = {path for path in new if os.path.lexists(f"{top}/{path}/.git")}
        ledger.embedded |= filled
        ledger.embedded.intersection_update(ledger.gitlinks)
        return filled

    def _report_embedded(self, paths: set[str]) -> None:
        """Nothing tells a repository that the user has added from one that was lying in wait."""
        checkout = self._directory.checkout
        if doubted := [path for path in paths if not checkout.keeps_submodule(path)]:
            self._report(
                "sandbox.hazard",
                f"{_named(doubted)} has entered your index in {checkout.top} with a repository of "
                "its own, whose config your `git status` now obeys. If you did not make that "
                "repository, move its `.git` away first",
            )

    def _report_gitlinks(self, withheld: dict[str, str]) -> None:
        if withheld:
            command = ["git", "update-index", "--add"]
            for path in sorted(withheld)[:_MAX_NAMED]:
                command += ["--cacheinfo", f"160000,{withheld[path]},{path}"]
            self._report(
                "git.withheld",
                f"Git in the sandbox has added or changed a submodule, {_named(withheld)}. It is "
                "not in your index, since `git status` would run what that repository's config "
                "names; so a commit of yours would undo the change. Look at it, and then take it "
                f"with `{shlex.join(command)}` in {self._directory.checkout.top}",
            )

    def _report_beyond_root(self, untouched: set[bytes], edited: set[bytes]) -> None:
        advice = (
            (untouched, "Finish with `git restore` and those names"),
            (edited, "They hold edits of yours, which `git restore` would erase. See `git diff`"),
        )
        for paths, what_to_do in advice:
            if paths:
                self._report(
                    "git.left_behind",
                    "the sandbox's Git could not update files beyond its folder: "
                    f"{_named(list(map(os.fsdecode, paths)))}. "
                    f"{what_to_do} in {self._directory.checkout.top}",
                )


def _require_within_limits(changed: Collection[str]) -> None:
    if len(changed) > MAX_CHANGED_REFS:
        raise Refused(Reason.TOO_MANY_REFS, f"the sandbox has changed over {MAX_CHANGED_REFS} refs")
    for ref in changed:
        if len(ref) > MAX_REF_LENGTH or ref.count("/") >= MAX_REF_DEPTH:
            raise Refused(
                Reason.TOO_MANY_REFS,
                f"the sandbox's ref {ref[:80]}... has over {MAX_REF_LENGTH} characters or "
                f"{MAX_REF_DEPTH} parts",
            )


def _named(paths: Collection[str]) -> str:
    more = f" and {len(paths) - _MAX_NAMED} more" if len(paths) > _MAX_NAMED else ""
    return shlex.join(sorted(paths)[:_MAX_NAMED]) + more
