"""Edit plans: asking a provider for one, holding it, and turning it into writes.

A plan is applied only on request, and only if the checks allow it.
"""

import re
import secrets
from collections import OrderedDict
from dataclasses import dataclass
from itertools import pairwise

import msgspec
import trio
from msgspec import UNSET

from gateway.core.audit import AuditLog
from gateway.core.authority import Authority
from gateway.core.errors import GatewayError, Invalid, NotFound, Refused
from gateway.core.grants import Grant
from gateway.core.settings import Settings
from gateway.services.checks import asp
from gateway.services.checks.baselines import Baselines
from gateway.services.checks.callbacks import Job
from gateway.services.checks.check_input import CheckInput
from gateway.services.checks.evaluation import deadline_for, judge, require_fresh
from gateway.services.checks.provider import Provider
from gateway.services.checks.sanitize import Failure, malformed, read_reply, sanitize_json
from gateway.services.checks.trees import MAX_BLOB_BYTES, Tree
from gateway.services.checks.verdicts import APPLYING, CallSite, ReceiptBuilder
from gateway.services.files.paths import is_clean
from gateway.services.files.writes import FileChange, Writer
from gateway.system.reasons import Reason

MAX_HELD = 32
MAX_HELD_BYTES = 256 << 20
_REFUSALS = {
    "stale_baseline": "conflict",
    "changed_meanwhile": "conflict",
    "invalid_changeset": "malformed",
}
MAX_PLAN_FILES = 1000
MAX_PLAN_BYTES = 256 << 20


class PlanRejected(Exception):
    """The error that a plan cannot be applied. `reason` is ASP's word for why."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def apply_text_edits(content: bytes, edits: list[asp.TextEdit]) -> bytes:
    """The content after the edits. All ranges refer to `content`, and count UTF-16 units."""
    try:
        lines = [
            line.encode("utf-16-le")
            for line in re.split(r"(?<=\n)|(?<=\r)(?!\n)", content.decode())
        ]
        starts = [0]
        for line in lines:
            starts.append(starts[-1] + len(line))

        def offset(position: asp.Position) -> int:
            if 2 * position.char > len(lines[position.line]):
                raise IndexError
            return starts[position.line] + 2 * position.char

        spans = sorted(
            ((offset(e.range.start), offset(e.range.end), e.new_text) for e in edits),
            key=lambda s: s[:2],
        )
        is_reversed = any(start > end for start, end, _ in spans)
        if is_reversed or any(a[1] > b[0] for a, b in pairwise(spans)):
            raise IndexError
        whole = b"".join(lines)
        at = 0
        pieces = []
        for start, end, text in spans:
            pieces += [whole[at:start].decode("utf-16-le"), text]
            at = end
        return "".join([*pieces, whole[at:].decode("utf-16-le")]).encode()
    except (IndexError, UnicodeError):
        raise PlanRejected(
            "malformed", "a range overlaps another, splits a character or leaves the file"
        ) from None


async def resolve_plan(
    edit: asp.WorkspaceEdit, scope: list[str], uploads: dict[str, bytes], check_input: CheckInput
) -> tuple[list[asp.Change], list[FileChange]]:
    """The plan as a changeset over `check_input`, and as the writes that it means.

    Nothing is written here.
    """
    if len(edit.document_changes) > MAX_PLAN_FILES:
        raise PlanRejected("unsupported", f"a plan changes at most {MAX_PLAN_FILES} files")
    changes, writes = [], []
    tree = check_input.tree
    asked = set(scope)
    size = 0
    named = {path for step in edit.document_changes for path in (step.path, step.to or step.path)}
    await tree.identify(list(filter(is_clean, named)))
    for step in edit.document_changes:
        moves = step.kind in ("rename", "move")
        target = step.to or step.path
        for path in (step.path, target):
            if not is_clean(path) or asked.isdisjoint(_with_folders(path)):
                raise PlanRejected("malformed", "a path lies outside the scope that was asked for")
            check_input.caller.require_write(path)
            check_input.caller.require_read(path)  # A refusal tells of what the file holds.
        contents = bool(step.after) + bool(step.edits)
        allowed = {"create": (1,), "modify": (1,), "delete": (0,)}.get(step.kind, (0, 1))
        if (
            contents not in allowed
            or moves != bool(step.to)
            or (step.kind == "create" and step.edits)
        ):
            raise PlanRejected("malformed", f"the {step.kind} of {step.path} has the wrong fields")
        before = tree.blobs.get(step.path)
        if step.kind == "create":
            expected = asp.Precondition(expected_absence=True)
        else:
            expected = asp.Precondition(expected_digest=before or "")
        would_overwrite = target in tree.blobs and (moves or step.kind == "create")
        if step.precondition != expected or would_overwrite:
            raise PlanRejected("precondition-failed", f"{target} is not as the plan expects")
        content = await _new_content(step, before, uploads, check_input)
        size += len(content or b"")
        if size > MAX_PLAN_BYTES:
            raise PlanRejected("unsupported", f"a plan writes at most {MAX_PLAN_BYTES} bytes")
        await trio.lowlevel.checkpoint()
        digest = before and before.rpartition(":")[2]
        after = UNSET if content is None else check_input.supply(content)
        if step.kind == "rename" or step.kind == "move":
            assert before
            changes.append(asp.Change(target, "rename", before, after, step.path))
            writes += [
                FileChange(target, None, content, like=step.path),
                FileChange(step.path, digest, None),
            ]
        else:
            changes.append(asp.Change(target, step.kind, before or UNSET, after))
            writes.append(FileChange(target, digest, content))
    return changes, writes


def _with_folders(path: str) -> list[str]:
    """The path and every folder above it. The root is the empty path."""
    names = path.split("/")
    return ["/".join(names[:end]) for end in range(len(names) + 1)]


async def _new_content(
    step: asp.DocumentChange, before: str | None, uploads: dict[str, bytes], check_input: CheckInput
) -> bytes | None:
    if step.kind == "delete":
        return None
    source = uploads if step.after else await check_input.read([before or ""], MAX_BLOB_BYTES)
    content = source.get(step.after or before or "")
    if content is None:
        raise PlanRejected("missing-blob", f"the content for {step.path} is not there")
    if any(edit.range_basis != before for edit in step.edits or ()):
        raise PlanRejected(
            "precondition-failed", f"an edit of {step.path} is based on other content"
        )
    if step.edits:
        return await trio.to_thread.run_sync(apply_text_edits, content, step.edits)
    return content


@dataclass
class _Proposal:
    plan: asp.EditPlan
    root: str
    scope: list[str]
    uploads: dict[str, bytes]
    applied: asp.Json | None = None


class EditPlans:
    """The edit plans that are waiting to be applied in one workspace."""

    def __init__(self, settings: Settings, log: AuditLog, baselines: Baselines) -> None:
        self._settings, self._log, self._baselines = settings, log, baselines
        self._held: OrderedDict[tuple[Grant, str], _Proposal] = OrderedDict()
        self._applying = trio.StrictFIFOLock()

    async def request(
        self,
        providers: list[Provider],
        check_input: CheckInput,
        call_site: CallSite,
        params: asp.Json,
    ) -> asp.Json:
        """Get and hold a plan from the first provider that may edit and knows the operation."""
        params = params | {"baseline": check_input.tree.baseline}
        params.setdefault("proposalId", f"proposal-{secrets.token_hex(8)}")
        builder = ReceiptBuilder(params, providers, call_site)
        key = check_input.caller.grant, params["proposalId"]
        if key in self._held:
            raise Invalid(Reason.PROPOSAL_EXISTS, "that proposal id is in use")
        deadline = deadline_for(self._settings, call_site)
        for provider in (provider for provider in providers if provider.settings.edit):
            job = Job(check_input)
            try:
                plan = await self._propose(provider, job, params, deadline)
            except Failure as failure:
                builder.degrade(provider.name, failure.reason, str(failure), provider.state)
                continue
            if plan:
                root, scope = check_input.caller.root.path, params["scope"]["paths"]
                self._hold(key, _Proposal(plan, root, scope, job.uploads))
                builder.coverage.ran.append(provider.name)
                receipt = builder.receipt(
                    "edit-request", "edit", plan.baseline, proposalId=plan.proposal_id
                )
                return {"proposal": _shown(plan), "receipt": receipt}
        why = "; ".join(f"{gap.source}: {gap.reason}" for gap in builder.coverage.degraded)
        raise Refused(
            Reason.NO_EDIT_PROVIDER,
            f"no provider offers that edit ({why or 'none has `edit = true` and the operation'})",
        )

    async def _propose(
        self, provider: Provider, job: Job, params: asp.Json, deadline: float
    ) -> asp.EditPlan | None:
        plan = None
        async with provider.working(job, deadline) as running:
            capability = running.hello.capabilities.edit if running.hello else None
            if capability and params["operation"] in capability.operations:
                job.may_upload = running.granted.write
                plan = read_reply(
                    await running.link.request("edit/propose", params), asp.EditPlan, is_edit=True
                )
                require_fresh(running, job, plan.valid_as_of, None)
                edit = plan.workspace_edit
                if (plan.proposal_id, plan.baseline) != (params["proposalId"], params["baseline"]):
                    raise malformed("its plan is for another proposal or baseline")
                if plan.status == "complete" and not (
                    edit and edit.baseline == plan.baseline and _matches(plan, edit)
                ):
                    raise malformed(
                        "its workspaceEdit is missing, or is not what it says it touches"
                    )
        return plan

    def _hold(self, key: tuple[Grant, str], proposal: _Proposal) -> None:
        self._held[key] = proposal
        while len(self._held) > MAX_HELD or (
            len(self._held) > 1 and self._held_bytes() > MAX_HELD_BYTES
        ):
            self._held.popitem(last=False)

    def _held_bytes(self) -> int:
        return sum(len(blob) for held in self._held.values() for blob in held.uploads.values())

    async def apply(
        self,
        providers: list[Provider],
        caller: Authority,
        call_site: CallSite,
        proposal_id: str,
        edit: asp.WorkspaceEdit | None,
        writer: Writer,
        *,
        names_baselines: bool,
    ) -> asp.Json:
        """Check a held plan, and write it if the checks allow.

        With `names_baselines` the outcome has baselines that a client can name later, which costs a
        look at every file.
        """

        async def working_tree() -> Tree:
            if names_baselines:
                return await self._baselines.snapshot(caller)
            return self._baselines.on_disk(caller)

        proposal = self._held.get((caller.grant, proposal_id))
        if proposal is None or proposal.root != caller.root.path:
            raise NotFound(Reason.UNKNOWN_PROPOSAL, "this grant holds no such proposal")
        async with self._applying:
            if proposal.applied:
                return proposal.applied
            builder = ReceiptBuilder([call_site, proposal_id], providers, call_site)
            tree = await working_tree()
            check_input = CheckInput(caller, tree)
            outcome: asp.Json = {"applied": False, "proposalId": proposal_id, "assurance": APPLYING}
            outcome |= {"baselineBefore": tree.baseline, "baselineAfter": None}
            try:
                writes = await self._checked_writes(
                    proposal, edit, providers, check_input, call_site, outcome
                )
                await writer.apply(caller, writes)
                outcome |= {"applied": True, "baselineAfter": (await working_tree()).baseline}
                proposal.applied, proposal.uploads = outcome, {}
            except PlanRejected as rejection:
                outcome["refusal"] = {"reason": rejection.reason, "detail": str(rejection)}
            except GatewayError as error:
                if error.reason not in _REFUSALS:
                    raise
                outcome["refusal"] = {"reason": _REFUSALS[error.reason], "detail": str(error)}
            if verdict := outcome.get("decision"):
                builder.coverage = verdict.coverage
            outcome["receipt"] = builder.receipt(
                "apply-attempt", "edit", tree.baseline, proposalId=proposal_id
            )
            return outcome

    async def _checked_writes(
        self,
        proposal: _Proposal,
        edit: asp.WorkspaceEdit | None,
        providers: list[Provider],
        check_input: CheckInput,
        call_site: CallSite,
        outcome: asp.Json,
    ) -> list[FileChange]:
        """The writes that the plan means, if the checks allow them."""
        plan = proposal.plan
        if plan.status != "complete" or not plan.workspace_edit:
            raise PlanRejected("unsupported", f"the plan is `{plan.status}`")
        if edit not in (None, plan.workspace_edit):
            raise PlanRejected("malformed", "`edit` is not the plan's")
        changes, writes = await resolve_plan(
            plan.workspace_edit, proposal.scope, proposal.uploads, check_input
        )
        await check_input.lay_over(changes)
        # A grant whose writes are gated cannot fail open by calling itself interactive.
        site = "gate" if check_input.caller.rules.gate_writes else call_site
        verdict = await judge(self._settings, self._log, providers, check_input, site)
        outcome["decision"] = verdict.for_asp()
        if not verdict.passed:
            reason = (
                "validation-denied" if verdict.decision == "deny" else "validation-indeterminate"
            )
            raise PlanRejected(reason, "the checks did not allow the change")
        return writes


def _shown(plan: asp.EditPlan) -> asp.Json:
    """The plan for the caller, all sanitized but the edit itself, which must come back exactly."""
    edit = plan.workspace_edit
    shown: asp.Json = sanitize_json(
        msgspec.to_builtins(msgspec.structs.replace(plan, workspace_edit=msgspec.UNSET))
    )
    if edit:
        for step in edit.document_changes:
            step.annotations = sanitize_json(step.annotations)
        shown["workspaceEdit"] = edit
    return shown


def _matches(plan: asp.EditPlan, edit: asp.WorkspaceEdit) -> bool:
    def named(steps: list[asp.Touched] | list[asp.DocumentChange]) -> set[tuple[str, str]]:
        return {(step.path, step.kind) for step in steps}

    return named(plan.touched_resources) == named(edit.document_changes)
