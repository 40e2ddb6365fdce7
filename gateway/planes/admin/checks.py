"""ASP's `host/*` methods, and `check`."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from gateway.core.config import Action
from gateway.core.errors import Refused
from gateway.planes.admin import wire
from gateway.planes.admin.context import METHODS, Context
from gateway.services.checks import asp, confinement
from gateway.services.checks.provider import Provider
from gateway.services.checks.verdicts import APPLYING, HOST, ISOLATED, Account, CallSite, Verdict
from gateway.services.files.paths import parse_path

Json = dict[str, Any]
Timeout = Annotated[int, Meta(ge=1)] | None
_FAMILIES = ("inspect", "check", "edit")


class HostParams(wire.InWorkspace, rename="camel"):
    call_site: CallSite


class EvaluateParams(HostParams):
    changeset: asp.ChangeSet
    blobs: list[asp.Upload] = []  # gatewayd's way to take in the `after` contents.
    comparison: Literal["introduced", "all"] = "introduced"
    timeout_ms: Timeout = None
    base_policy_digest: str | None = None


class Inspection(asp.Closed):
    method: Annotated[
        str, Meta(pattern="^sense/(references|callers|callees|symbols|impact|query)$")
    ]
    params: Json


class InspectParams(HostParams):
    request: Inspection
    baseline: asp.Baseline | None = None
    timeout_ms: Timeout = None


class EditScope(asp.Closed):
    paths: Annotated[list[str], Meta(max_length=asp.MAX_ITEMS)]


class EditParams(HostParams):
    operation: str
    baseline: asp.Baseline
    scope: EditScope
    args: Json | None = None
    proposal_id: Annotated[str, Meta(pattern=r"^[\w.:-]{1,128}$")] | None = None


class ApplyParams(HostParams):
    proposal_id: str
    intent: Literal["user", "agent", "harness"]
    proposal: Json | None = None  # Only the plan that the host holds is ever applied.
    edit: asp.WorkspaceEdit | None = None
    base_policy_digest: str | None = None


class CheckParams(wire.InWorkspace):
    staged: bool
    fix: bool
    index_file: wire.Directory | None = None


class Checked(msgspec.Struct):
    verdict: Verdict
    fixed: list[str]
    not_fixed_because: str | None


def _families(provider: Provider) -> list[str]:
    hello = provider.running.hello if provider.running else None
    offered: list[str] = list(hello.capability_families) if hello else []
    return [family for family in offered if family != "edit" or provider.settings.edit]


def _capabilities(account: Account) -> Json:
    having = {f: [p.name for p in account.providers if f in _families(p)] for f in _FAMILIES}
    return {
        family: {"available": bool(names), "providers": names} for family, names in having.items()
    }


def _describe(provider: Provider, *, is_owner: bool) -> Json:
    running = provider.running
    described = {
        "id": provider.name,
        "state": provider.state,
        "required": provider.settings.required,
        "capabilityFamilies": _families(provider),
        "grantedPermissions": running.granted if running else None,
        "limits": confinement.enforced_limits(provider.settings),
        "metrics": {
            "requests": provider.requests,
            "failures": provider.failures,
            "lastMs": provider.last_ms,
        },
    }
    if running and is_owner:  # They may quote any file.
        described |= {
            "messages": list(running.callbacks.messages),
            "diagnostics": dict(running.callbacks.published),
        }
    return described


def _require_policy(context: Context, expected: str | None) -> None:
    if expected not in (
        None,
        Account("", context.host.checks.providers(context.authority)).policy_digest,
    ):
        raise Refused("stale_baseline", "the policy has changed since `basePolicyDigest`")


@METHODS.add("host/status", Action.CHECKS)
async def status(context: Context, params: wire.InWorkspace) -> Json:
    checks, authority = context.host.checks, context.authority
    material = await checks.material(authority)
    account, baseline = await checks.warm(material), material.tree.baseline
    coverage, budgets = account.coverage, context.host.gate.config.checks
    state = "unavailable" if not coverage.ran else "degraded" if coverage.degraded else "ready"
    return {
        "host": HOST | {"state": state},
        "workspace": {"root": authority.root.path, "baseline": baseline},
        "policy": {"digest": account.policy_digest},
        "servers": [_describe(p, is_owner=context.caller is None) for p in account.providers],
        "gates": {
            site: {
                "required": coverage.required,
                "budgetMs": round(getattr(budgets, f"{site}_seconds") * 1000),
            }
            for site in ("interactive", "gate", "sweep")
        },
        "capabilities": _capabilities(account),
        "assuranceCapabilities": {"evaluate": ISOLATED, "apply": APPLYING},
        "receipt": account.receipt("status", "check", baseline),
    }


@METHODS.add("host/capabilities", Action.CHECKS)
async def capabilities(context: Context, params: wire.InWorkspace) -> Json:
    material = await context.host.checks.material(context.authority)
    account = await context.host.checks.warm(material)
    return {
        "capabilities": _capabilities(account),
        "sources": account.coverage.ran,
        "coverage": account.coverage,
        "receipt": account.receipt("capabilities", "check", material.tree.baseline),
    }


@METHODS.add("host/evaluateChangeset", Action.CHECKS)
async def evaluate(context: Context, params: EvaluateParams) -> Verdict:
    checks = context.host.checks
    _require_policy(context, params.base_policy_digest)
    material = await checks.material(context.authority, params.changeset.baseline)
    for upload in params.blobs:
        material.supply(upload.content())
    await material.lay_over(params.changeset.changes)
    seconds = params.timeout_ms and params.timeout_ms / 1000
    verdict = await checks.judge(material, params.call_site, params.comparison, seconds)
    context.call.target = f"{params.call_site}: {verdict.decision}"
    return verdict


@METHODS.add("host/queryInspect", Action.CHECKS)
async def inspect(context: Context, params: InspectParams) -> Json:
    checks, request = context.host.checks, params.request
    context.authority.require(Action.FILES_READ)
    material = await checks.material(context.authority, params.baseline)
    seconds = params.timeout_ms and params.timeout_ms / 1000
    return await checks.inspect(material, params.call_site, request.method, request.params, seconds)


@METHODS.add("host/requestEditPlan", Action.CHECKS)
async def request_edit(context: Context, params: EditParams) -> Json:
    checks, authority = context.host.checks, context.authority
    material = await checks.material(authority, params.baseline)
    asked: Json = {
        "operation": params.operation,
        "scope": {"paths": [parse_path(p) for p in params.scope.paths]},
    }
    asked |= {k: v for k, v in (("args", params.args), ("proposalId", params.proposal_id)) if v}
    return await checks.proposals(authority).request(
        checks.providers(authority), material, params.call_site, asked
    )


@METHODS.add("host/applyProposal", Action.CHECKS, changes=True)
async def apply(context: Context, params: ApplyParams) -> Json:
    checks, authority = context.host.checks, context.authority
    _require_policy(context, params.base_policy_digest)
    outcome = await checks.proposals(authority).apply(
        checks.providers(authority), authority, params.call_site, params.proposal_id, params.edit
    )
    context.call.target = (
        f"{params.proposal_id}: {outcome.get('refusal', {}).get('reason', 'applied')}"
    )
    return outcome


@METHODS.add("check", Action.CHECKS)
async def check(context: Context, params: CheckParams) -> Checked:
    checks, authority = context.host.checks, context.authority
    material = await checks.uncommitted(
        authority, staged=params.staged, index_file=params.index_file
    )
    verdict = await checks.judge(material, "gate")
    fixed, problem = list[str](), None
    if params.fix and verdict.findings:
        context.call.require_log()
        fixed, problem = await _fix(
            context, sorted({f.diagnostic.location.path for f in verdict.findings})
        )
        if fixed and not params.staged:
            material = await checks.uncommitted(authority, staged=False, index_file=None)
            verdict = await checks.judge(material, "gate")
    context.call.target = f"gate: {verdict.decision}"
    return Checked(verdict, fixed, problem)


async def _fix(context: Context, paths: list[str]) -> tuple[list[str], str | None]:
    checks, authority = context.host.checks, context.authority
    proposals, providers = checks.proposals(authority), checks.providers(authority)
    asked = {"operation": "text-edit", "scope": {"paths": paths}}
    try:
        plan = (
            await proposals.request(providers, await checks.material(authority), "gate", asked)
        )["proposal"]
    except Refused as error:
        return [], str(error)
    outcome = await proposals.apply(providers, authority, "gate", plan["proposalId"], None)
    if not outcome["applied"]:
        return [], outcome["refusal"]["detail"]
    return [touched["path"] for touched in plan["touchedResources"]], None
