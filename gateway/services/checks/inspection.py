"""Questions about code, put to each provider that offers them."""

from gateway.core.errors import Denied, Rule
from gateway.core.settings import Settings
from gateway.services.checks import asp
from gateway.services.checks.callbacks import Job
from gateway.services.checks.check_input import CheckInput
from gateway.services.checks.evaluation import deadline_for
from gateway.services.checks.provider import Provider
from gateway.services.checks.sanitize import Failure, read_reply, sanitize_json
from gateway.services.checks.verdicts import CallSite, ReceiptBuilder
from gateway.system.reasons import Reason


async def inspect(
    settings: Settings,
    providers: list[Provider],
    check_input: CheckInput,
    call_site: CallSite,
    method: str,
    params: asp.Json,
    seconds: float | None,
) -> asp.Json:
    # A warm provider remembers what other callers let it read.
    if scopes := check_input.caller.rules.read:
        raise Denied(
            Reason.OUT_OF_SCOPE,
            "an inspection needs the whole root (rule: no `--read` globs)",
            Rule("read", scopes[0].holder, "read", "."),
        )
    baseline = check_input.tree.baseline
    results = []
    builder = ReceiptBuilder([method, params], providers, call_site)
    deadline = deadline_for(settings, call_site, seconds)
    for provider in builder.providers:
        try:
            result = await _ask(provider, check_input, method, params, deadline)
        except Failure as failure:
            builder.degrade(provider.name, failure.reason, str(failure), provider.state)
            continue
        if result is not None:
            results.append({"provider": provider.name, "result": sanitize_json(result)})
            builder.coverage.ran.append(provider.name)
    if not results:  # A gap must not look like an empty answer.
        builder.degrade("host", "unsupported", f"no provider answered {method}")
    return {
        "data": {"results": results},
        "validAsOf": {"rev": baseline.rev},
        "coverage": builder.coverage,
        "receipt": builder.receipt("inspect", "inspect", baseline),
    }


async def _ask(
    provider: Provider, check_input: CheckInput, method: str, params: asp.Json, deadline: float
) -> asp.Json | None:
    """One provider's answer, or None if it does not offer the verb."""
    baseline = check_input.tree.baseline
    verb = method.removeprefix("sense/")
    result = None
    async with provider.working(Job(check_input), deadline) as running:
        assert running.hello
        offered = running.hello.capabilities.inspect or asp.InspectCapability()
        if verb == "query":
            is_offered = params.get("verb") in offered.query
        else:
            is_offered = verb in offered.verbs
        if is_offered:
            reply = await running.link.request(method, params | {"baseline": baseline})
            result = read_reply(reply, asp.Json)
            if read_reply(result.get("validAsOf"), asp.Revision).rev != baseline.rev:
                raise Failure("stale", "contract", "its answer is about another baseline")
    return result
