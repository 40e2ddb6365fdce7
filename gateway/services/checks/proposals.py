"""Edit plans: asked for, held, and applied only on request and only if the checks allow."""

import secrets
from collections import OrderedDict
from dataclasses import dataclass

import msgspec
import trio

from gateway.core.audit import AuditLog
from gateway.core.authority import Authority
from gateway.core.errors import GatewayError, Invalid, NotFound, Refused
from gateway.core.grants import Grant
from gateway.core.settings import Settings
from gateway.services.checks import asp
from gateway.services.checks.baselines import Baselines
from gateway.services.checks.callbacks import Job
from gateway.services.checks.containment import Failure, contain_all, malformed, read_reply
from gateway.services.checks.editing import Unfit, resolve
from gateway.services.checks.judging import deadline_for, judge, require_fresh
from gateway.services.checks.material import Material
from gateway.services.checks.provider import Provider
from gateway.services.checks.trees import Tree
from gateway.services.checks.verdicts import APPLYING, Account, CallSite
from gateway.services.files.writing import FileChange, Writer

MAX_HELD = 32
MAX_HELD_BYTES = 256 << 20
_REFUSALS = {
    "stale_baseline": "conflict",
    "changed_meanwhile": "conflict",
    "invalid_changeset": "malformed",
}


@dataclass
class _Proposal:
    plan: asp.EditPlan
    root: str
    scope: list[str]
    uploads: dict[str, bytes]
    applied: asp.Json | None = None


class Proposals:
    """The edit plans that are waiting to be applied in one workspace."""

    def __init__(self, settings: Settings, log: AuditLog, baselines: Baselines) -> None:
        self._settings, self._log, self._baselines = settings, log, baselines
        self._held: OrderedDict[tuple[Grant, str], _Proposal] = OrderedDict()
        self._applying = trio.StrictFIFOLock()

    async def request(
        self, providers: list[Provider], material: Material, call_site: CallSite, params: asp.Json
    ) -> asp.Json:
        """From the first provider that may edit and knows the operation."""
        params = params | {"baseline": material.tree.baseline}
        params.setdefault("proposalId", f"proposal-{secrets.token_hex(8)}")
        account = Account(params, providers, call_site)
        key = material.caller.grant, params["proposalId"]
        if key in self._held:
            raise Invalid("proposal_exists", "that proposal id is in use")
        deadline = deadline_for(self._settings, call_site)
        for provider in (provider for provider in providers if provider.settings.edit):
            job = Job(material)
            try:
                plan = await self._propose(provider, job, params, deadline)
            except Failure as failure:
                account.degrade(provider.name, failure.reason, str(failure), provider.state)
                continue
            if plan:
                root, scope = material.caller.root.path, params["scope"]["paths"]
                self._hold(key, _Proposal(plan, root, scope, job.uploads))
                account.coverage.ran.append(provider.name)
                receipt = account.receipt(
                    "edit-request", "edit", plan.baseline, proposalId=plan.proposal_id
                )
                return {"proposal": _shown(plan), "receipt": receipt}
        why = "; ".join(f"{gap.source}: {gap.reason}" for gap in account.coverage.degraded)
        raise Refused(
            "no_edit_provider",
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
            len(self._held) > 1
            and sum(len(b) for p in self._held.values() for b in p.uploads.values())
            > MAX_HELD_BYTES
        ):
            self._held.popitem(last=False)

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
        """Baselines that a client can name later cost a look at every file."""

        async def working_tree() -> Tree:
            if names_baselines:
                return await self._baselines.snapshot(caller)
            return self._baselines.on_disk(caller)

        proposal = self._held.get((caller.grant, proposal_id))
        if proposal is None or proposal.root != caller.root.path:
            raise NotFound("unknown_proposal", "this grant holds no such proposal")
        async with self._applying:
            if proposal.applied:
                return proposal.applied
            account = Account([call_site, proposal_id], providers, call_site)
            tree = await working_tree()
            material = Material(caller, tree)
            outcome: asp.Json = {"applied": False, "proposalId": proposal_id, "assurance": APPLYING}
            outcome |= {"baselineBefore": tree.baseline, "baselineAfter": None}
            try:
                writes = await self._judged(proposal, edit, providers, material, call_site, outcome)
                await writer.apply(caller, writes)
                outcome |= {"applied": True, "baselineAfter": (await working_tree()).baseline}
                proposal.applied, proposal.uploads = outcome, {}
            except Unfit as unfit:
                outcome["refusal"] = {"reason": unfit.reason, "detail": str(unfit)}
            except GatewayError as error:
                if error.reason not in _REFUSALS:
                    raise
                outcome["refusal"] = {"reason": _REFUSALS[error.reason], "detail": str(error)}
            if verdict := outcome.get("decision"):
                account.coverage = verdict.coverage
            outcome["receipt"] = account.receipt(
                "apply-attempt", "edit", tree.baseline, proposalId=proposal_id
            )
            return outcome

    async def _judged(
        self,
        proposal: _Proposal,
        edit: asp.WorkspaceEdit | None,
        providers: list[Provider],
        material: Material,
        call_site: CallSite,
        outcome: asp.Json,
    ) -> list[FileChange]:
        """The writes that the plan means, if the checks allow them."""
        plan = proposal.plan
        if plan.status != "complete" or not plan.workspace_edit:
            raise Unfit("unsupported", f"the plan is `{plan.status}`")
        if edit not in (None, plan.workspace_edit):
            raise Unfit("malformed", "`edit` is not the plan's")
        changes, writes = await resolve(
            plan.workspace_edit, proposal.scope, proposal.uploads, material
        )
        await material.lay_over(changes)
        # A grant whose writes are gated cannot fail open by calling itself interactive.
        site = "gate" if material.caller.rules.gate_writes else call_site
        verdict = await judge(self._settings, self._log, providers, material, site)
        outcome["decision"] = verdict.for_asp()
        if not verdict.passed:
            reason = (
                "validation-denied" if verdict.decision == "deny" else "validation-indeterminate"
            )
            raise Unfit(reason, "the checks did not allow the change")
        return writes


def _shown(plan: asp.EditPlan) -> asp.Json:
    """All of its text is contained but the edit, which is content and must come back exactly."""
    edit = plan.workspace_edit
    shown: asp.Json = contain_all(
        msgspec.to_builtins(msgspec.structs.replace(plan, workspace_edit=msgspec.UNSET))
    )
    if edit:
        for step in edit.document_changes:
            step.annotations = contain_all(step.annotations)
        shown["workspaceEdit"] = edit
    return shown


def _matches(plan: asp.EditPlan, edit: asp.WorkspaceEdit) -> bool:
    def named(steps: list[asp.Touched] | list[asp.DocumentChange]) -> set[tuple[str, str]]:
        return {(step.path, step.kind) for step in steps}

    return named(plan.touched_resources) == named(edit.document_changes)
