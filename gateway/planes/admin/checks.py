"""The admin methods for checks: ASP's `host/*` methods, `check` and `providers.try`."""

from typing import Annotated, Literal

from msgspec import Meta

from gateway.core.config import Action
from gateway.core.methods import Effect, always
from gateway.planes.admin import wire
from gateway.planes.admin.context import METHODS, Context
from gateway.services.checks import asp, reports
from gateway.services.checks.asp import Json
from gateway.services.checks.service import Checked
from gateway.services.checks.trials import Trial
from gateway.services.checks.verdicts import CallSite, Verdict
from gateway.services.files.paths import parse_path

Timeout = Annotated[int, Meta(ge=1)] | None


class HostParams(wire.InWorkspace, rename="camel"):
    """The parameters that ASP's `host/*` methods share."""

    call_site: CallSite


class EvaluateParams(HostParams):
    """The parameters of `host/evaluateChangeset`."""

    changeset: asp.ChangeSet
    blobs: list[asp.Upload] = []  # gatewayd's way to take in the `after` contents.
    comparison: Literal["introduced", "all"] = "introduced"
    timeout_ms: Timeout = None
    base_policy_digest: str | None = None


class Inspection(asp.Closed):
    """A `sense/*` request to pass on to a provider."""

    method: Annotated[
        str, Meta(pattern="^sense/(references|callers|callees|symbols|impact|query)$")
    ]
    params: Json


class InspectParams(HostParams):
    """The parameters of `host/queryInspect`."""

    request: Inspection
    baseline: asp.Baseline | None = None
    timeout_ms: Timeout = None


class EditScope(asp.Closed):
    """The paths that an edit plan is asked for."""

    paths: Annotated[list[str], Meta(max_length=asp.MAX_ITEMS)]


class EditParams(HostParams):
    """The parameters of `host/requestEditPlan`."""

    operation: str
    baseline: asp.Baseline
    scope: EditScope
    args: Json | None = None
    proposal_id: Annotated[str, Meta(pattern=r"^[\w.:-]{1,128}$")] | None = None


class ApplyParams(HostParams):
    """The parameters of `host/applyProposal`."""

    proposal_id: str
    intent: Literal["user", "agent", "harness"]
    proposal: Json | None = None  # Only the plan that the host holds is ever applied.
    edit: asp.WorkspaceEdit | None = None
    base_policy_digest: str | None = None


class CheckParams(wire.InWorkspace):
    """The parameters of `check`."""

    staged: bool
    fix: bool
    index_file: wire.Directory | None = None
    base: Annotated[str, Meta(pattern=r"^[^\x00]{1,1024}$")] | None = None


# A check holds its providers while it runs, so each of these is given up when its client leaves.
@METHODS.add("host/status", Action.CHECKS, Effect.READS, waits_if=always)
async def status(context: Context, params: wire.InWorkspace) -> Json:
    checks, budgets = context.host.checks, context.host.settings.config.checks
    check_input = await checks.check_input(context.authority)
    return reports.status(await checks.warm(check_input), check_input, budgets)


@METHODS.add("host/capabilities", Action.CHECKS, Effect.READS, waits_if=always)
async def capabilities(context: Context, params: wire.InWorkspace) -> Json:
    check_input = await context.host.checks.check_input(context.authority)
    return reports.capabilities(await context.host.checks.warm(check_input), check_input)


@METHODS.add("host/evaluateChangeset", Action.CHECKS, Effect.READS, waits_if=always)
async def evaluate(context: Context, params: EvaluateParams) -> Verdict:
    checks = context.host.checks
    checks.require_policy(context.authority, params.base_policy_digest)
    check_input = await checks.check_input(context.authority, params.changeset.baseline)
    for upload in params.blobs:
        check_input.supply(upload.content())
    await check_input.lay_over(params.changeset.changes)
    seconds = params.timeout_ms / 1000 if params.timeout_ms else None
    verdict = await checks.judge(check_input, params.call_site, params.comparison, seconds)
    context.call.target = f"{params.call_site}: {verdict.decision}"
    return verdict.for_asp()


@METHODS.add("host/queryInspect", Action.CHECKS, Effect.READS, waits_if=always)
async def inspect(context: Context, params: InspectParams) -> Json:
    checks, request = context.host.checks, params.request
    context.authority.require(Action.FILES_READ)
    check_input = await checks.check_input(context.authority, params.baseline)
    seconds = params.timeout_ms / 1000 if params.timeout_ms else None
    return await checks.inspect(
        check_input, params.call_site, request.method, request.params, seconds
    )


@METHODS.add("host/requestEditPlan", Action.CHECKS, Effect.READS, waits_if=always)
async def request_edit(context: Context, params: EditParams) -> Json:
    checks, authority = context.host.checks, context.authority
    check_input = await checks.check_input(authority, params.baseline)
    asked: Json = {
        "operation": params.operation,
        "scope": {"paths": [parse_path(p) for p in params.scope.paths]},
    }
    if params.args:
        asked["args"] = params.args
    if params.proposal_id:
        asked["proposalId"] = params.proposal_id
    return await checks.plan_edit(check_input, params.call_site, asked)


@METHODS.add("host/applyProposal", Action.CHECKS, Effect.CHANGES, waits_if=always)
async def apply(context: Context, params: ApplyParams) -> Json:
    checks, authority = context.host.checks, context.authority
    checks.require_policy(context.authority, params.base_policy_digest)
    outcome = await checks.apply(
        authority, params.call_site, params.proposal_id, params.edit, context.host.writer
    )
    result = "applied" if outcome["applied"] else outcome["refusal"]["reason"]
    context.call.target = f"{params.proposal_id}: {result}"
    return outcome


@METHODS.add(
    "check", Action.CHECKS, Effect.READS, changes_if=lambda params: params.fix, waits_if=always
)
async def check(context: Context, params: CheckParams) -> Checked:
    checked = await context.host.checks.check(
        context.authority,
        staged=params.staged,
        index_file=params.index_file,
        base=params.base,
        fix_with=context.host.writer if params.fix else None,
    )
    context.call.target = f"gate: {checked.verdict.decision}"
    return checked


@METHODS.add("providers.try", Action.CHECKS, Effect.READS, waits_if=always)
async def try_providers(context: Context, params: wire.InWorkspace) -> list[Trial]:
    context.authority.require(Action.FILES_READ)
    return await context.host.checks.try_providers(context.authority)
