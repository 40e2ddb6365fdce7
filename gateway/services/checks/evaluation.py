"""The evaluation of a change: asking each provider, and deciding from their assessments."""

import trio

from gateway.core.audit import AuditLog
from gateway.core.settings import Settings
from gateway.services.checks import asp
from gateway.services.checks.callbacks import Job
from gateway.services.checks.check_input import CheckInput
from gateway.services.checks.process import Running
from gateway.services.checks.provider import Provider
from gateway.services.checks.sanitize import (
    Failure,
    malformed,
    read_reply,
    sanitize_diagnostic,
    sanitize_text,
)
from gateway.services.checks.verdicts import (
    ISOLATED,
    CallSite,
    Decision,
    Finding,
    ReceiptBuilder,
    Report,
)

NO_PROVIDER = (
    "no check provider is enrolled: install ruff, or add one under [providers] in the config"
)


def deadline_for(settings: Settings, call_site: CallSite, seconds: float | None = None) -> float:
    """The request's deadline. A caller may shorten the call site's budget, but not lengthen it."""
    budget: float = getattr(settings.config.checks, f"{call_site}_seconds")
    return trio.current_time() + min(seconds or budget, budget)


def require_fresh(
    running: Running, job: Job, valid: asp.ValidAsOf, changeset_digest: str | None
) -> None:
    """Fail unless the answer is about this baseline, this changeset and the blobs served.

    A warm provider may also name blobs that it cached, but only ones that it could read now.
    """
    check_input, authority = job.check_input, running.callbacks.authority_for(job)
    if (
        valid.baseline != check_input.tree.baseline
        or (valid.changeset_digest or None) != changeset_digest
    ):
        raise Failure("stale", "contract", "its answer is about another baseline or changeset")
    cached = set(valid.blobs) - job.served - job.uploads.keys()
    readable = all(
        any(running.callbacks.may_read(authority, job, p) for p in check_input.paths_of(b))
        for b in cached
    )
    if not (job.served <= set(valid.blobs) and readable):
        raise Failure("stale", "contract", "its answer names other blobs than it was given")


def _visible(running: Running, job: Job) -> asp.ChangeSet:
    """The changeset without the paths that the provider may not read."""
    authority, check_input = running.callbacks.authority_for(job), job.check_input
    changes = []
    for change in check_input.changes:
        if running.callbacks.may_read(authority, job, change.path):
            if change.source and not running.callbacks.may_read(authority, job, change.source):
                change = asp.Change(change.path, "create", after=change.after or change.before)  # noqa: PLW2901
            changes.append(change)
    return asp.ChangeSet(check_input.tree.baseline, changes)


async def assess(
    provider: Provider, check_input: CheckInput, comparison: asp.Comparison, deadline: float
) -> asp.Assessment | None:
    """One provider's validated assessment, or None if the provider offers no checks."""
    job, settings = Job(check_input), provider.settings
    async with provider.working(job, deadline) as running:
        assert running.hello
        capability = running.hello.capabilities.check
        assessment = None
        if capability and comparison in capability.comparisons and "changeset" in capability.scopes:
            changeset = _visible(running, job)
            params = {"changeset": changeset, "scope": "changeset", "comparison": comparison}
            if settings.configuration:
                params["configuration"] = settings.configuration
            reply = await running.link.request("check/evaluate", params)
            assessment = read_reply(reply, asp.Assessment)
            require_fresh(running, job, assessment.valid_as_of, asp.digest(changeset))
            _require_consistent(assessment, changeset, comparison, settings.config_digest)
            sources = capability.diagnostic_sources
            assessment.diagnostics = [
                sanitize_diagnostic(d, provider.name, sources) for d in assessment.diagnostics
            ]
    if capability and not assessment:
        raise Failure("unsupported", "health", f"it cannot compare a changeset by `{comparison}`")
    return assessment


def _require_consistent(
    assessment: asp.Assessment, changeset: asp.ChangeSet, comparison: str, pinned_digest: str
) -> None:
    coverage, paths = assessment.coverage, {change.path for change in changeset.changes}
    whole = coverage.covered == coverage.requested and not (
        coverage.truncated or coverage.degraded or coverage.unsupported
    )
    complete = assessment.status == "complete"
    for holds, otherwise in (
        (assessment.provider.capability_version == "check/1.0", "it is not check/1.0"),
        (
            pinned_digest in ("", assessment.provider.config_digest),
            "its configDigest is not the pinned one",
        ),
        (coverage.requested.comparison == comparison, "it made another comparison"),
        (coverage.requested.scope == "changeset", "it covered another scope"),
        (
            coverage.exhaustive == complete and (whole or not complete),
            "its coverage belies its status",
        ),
        (
            all(d.location.path in paths for d in assessment.diagnostics),
            "a finding is outside the changeset",
        ),
        (
            comparison == "all" or all(d.introduced for d in assessment.diagnostics),
            "a finding is not `introduced`",
        ),
    ):
        if not holds:
            raise malformed(otherwise)


def _finding(provider: Provider, evidence: asp.Json, diagnostic: asp.Diagnostic) -> Finding:
    blocking = ("error", "warning") if provider.settings.warnings_block else ("error",)
    if not (provider.settings.required and diagnostic.severity in blocking):
        return Finding(diagnostic, evidence, "advisory")
    if diagnostic.help:
        return Finding(diagnostic, evidence, "gating", diagnostic.help, "server")
    step = f"Fix {diagnostic.code} in {diagnostic.location.path}."
    return Finding(diagnostic, evidence, "gating", step, "synthesized")


async def judge(
    settings: Settings,
    log: AuditLog,
    providers: list[Provider],
    check_input: CheckInput,
    call_site: CallSite,
    comparison: asp.Comparison = "introduced",
    seconds: float | None = None,
) -> Report:
    """Ask all providers at once about the changes, and decide."""
    deadline = deadline_for(settings, call_site, seconds)
    builder = ReceiptBuilder([call_site, comparison, check_input.changeset], providers, call_site)
    outcomes: dict[str, asp.Assessment | Failure | None] = {}

    async def ask(provider: Provider) -> None:
        try:
            outcomes[provider.name] = await assess(provider, check_input, comparison, deadline)
        except Failure as failure:
            outcomes[provider.name] = failure

    async with trio.open_nursery() as nursery:
        for provider in providers:
            nursery.start_soon(ask, provider)

    findings: list[Finding] = []
    blobs: set[str] = set()
    checked: dict[str, list[str]] = {}
    for provider in providers:
        if isinstance(outcome := outcomes[provider.name], asp.Assessment):
            evidence = builder.evidence(provider)
            findings += [_finding(provider, evidence, d) for d in outcome.diagnostics]
            blobs.update(outcome.valid_as_of.blobs)
            if outcome.status == "complete":
                checked[provider.name] = checked_paths(outcome, check_input.changes)
    gaps = _fill_coverage(builder, outcomes)
    present = {change.path for change in check_input.changes if change.kind != "delete"}
    unchecked = sorted(present.difference(*checked.values()).union(check_input.not_files))
    builder.coverage.exhaustive &= not (unchecked or check_input.withheld)
    decision = _decide(log, builder, findings, gaps)
    changeset_digest, baseline = asp.digest(check_input.changeset), check_input.tree.baseline
    receipt = builder.receipt("evaluate", "check", baseline, changesetDigest=changeset_digest)
    return Report(
        passed=decision == "allow",
        decision=decision,
        call_site=call_site,
        request_digest=builder.request_digest,
        changeset_digest=changeset_digest,
        findings=findings,
        coverage=builder.coverage,
        policy_digest=builder.policy_digest,
        authority_evidence=receipt["authorityEvidence"],
        valid_as_of={"rev": baseline.rev, "blobs": sorted(blobs)},
        assurance=ISOLATED,
        receipt=receipt,
        checked=checked,
        unchecked=unchecked,
        withheld=check_input.withheld,
    )


def checked_paths(assessment: asp.Assessment, changes: list[asp.Change]) -> list[str]:
    """The changed files that a provider says it has checked, or else those that it has read."""
    blobs = set(assessment.valid_as_of.blobs)
    read = [c.path for c in changes if c.kind != "delete" and (c.after or c.before) in blobs]
    for evidence in assessment.evidence:
        match evidence:
            case {"id": asp.CHECKED_FILES, "data": {"paths": list(paths)}}:
                named = {path for path in paths if isinstance(path, str)}
                return [path for path in read if path in named]
    return read


def _fill_coverage(
    builder: ReceiptBuilder, outcomes: dict[str, asp.Assessment | Failure | None]
) -> list[tuple[str, Failure]]:
    """Fill in the coverage. Returns the gaps in what is required."""
    coverage, gaps = builder.coverage, []
    for provider in builder.providers:
        name, required = provider.name, provider.settings.required
        if (outcome := outcomes[name]) is None:
            continue
        if required:
            coverage.required.append(name)
        gap = outcome if isinstance(outcome, Failure) else shortfall(outcome)
        if gap is None:
            coverage.ran.append(name)
        elif required:
            builder.degrade(name, gap.reason, str(gap), provider.state)
            gaps.append((name, gap))
        else:
            detail = sanitize_text(f"{gap.reason}: {gap}")
            builder.degrade(name, "optional-degraded", detail, provider.state)
    if not coverage.required:
        builder.degrade("host", "missing-required-provider", NO_PROVIDER)
        gaps.append(("host", Failure("missing", "health", NO_PROVIDER)))
    coverage.enrolled = coverage.required
    return gaps


def shortfall(assessment: asp.Assessment) -> Failure | None:
    """Why the assessment is not complete, or None if it is."""
    status, coverage = assessment.status, assessment.coverage
    if status == "complete":
        return None
    details = "; ".join(gap.detail for gap in (*coverage.degraded, *coverage.unsupported))
    return Failure(status, "health", details or f"its answer is `{status}`")


def _decide(
    log: AuditLog, builder: ReceiptBuilder, findings: list[Finding], gaps: list[tuple[str, Failure]]
) -> Decision:
    blockers = dict.fromkeys(f.diagnostic.source for f in findings if f.disposition == "gating")
    for source in blockers:
        builder.degrade(source, "blocking-diagnostic", "it reports a finding that blocks")
    if blockers:
        return "deny"
    if gaps and (
        builder.call_site != "interactive" or any(f.fail_class != "health" for _, f in gaps)
    ):
        return "indeterminate"
    for name, failure in gaps:
        builder.degrade(
            name, "fail-open", "allowed without this check, because the call is interactive"
        )
        log.warning(
            "check.fail_open", provider=name, fail_class=failure.fail_class, call_site="interactive"
        )
    return "allow"
