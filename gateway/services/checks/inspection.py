"""Questions about code, put to each provider that offers them."""

from gateway.core.errors import Denied, Rule
from gateway.core.settings import Settings
from gateway.services.checks import asp
from gateway.services.checks.callbacks import Job
from gateway.services.checks.check_input import Material
from gateway.services.checks.evaluation import deadline_for
from gateway.services.checks.provider import Provider
from gateway.services.checks.sanitize import Failure, contain_all, read_reply
from gateway.services.checks.verdicts import Account, CallSite


async def inspect(
    settings: Settings,
    providers: list[Provider],
    material: Material,
    call_site: CallSite,
    method: str,
    params: asp.Json,
    seconds: float | None,
) -> asp.Json:
    if scopes := material.caller.rules.read:  # A warm provider remembers what others let it read.
        raise Denied(
            "out_of_scope",
            "an inspection needs the whole root (rule: no `--read` globs)",
            Rule("read", scopes[0].holder, "read", "."),
        )
    baseline, results = material.tree.baseline, []
    account = Account([method, params], providers, call_site)
    deadline = deadline_for(settings, call_site, seconds)
    for provider in account.providers:
        try:
            result = await _ask(provider, material, method, params, deadline)
        except Failure as failure:
            account.degrade(provider.name, failure.reason, str(failure), provider.state)
            continue
        if result is not None:
            results.append({"provider": provider.name, "result": contain_all(result)})
            account.coverage.ran.append(provider.name)
    if not results:  # A gap must not look like an empty answer.
        account.degrade("host", "unsupported", f"no provider answered {method}")
    return {
        "data": {"results": results},
        "validAsOf": {"rev": baseline.rev},
        "coverage": account.coverage,
        "receipt": account.receipt("inspect", "inspect", baseline),
    }


async def _ask(
    provider: Provider, material: Material, method: str, params: asp.Json, deadline: float
) -> asp.Json | None:
    """None from a provider that does not offer the verb."""
    baseline, verb, result = material.tree.baseline, method.removeprefix("sense/"), None
    async with provider.working(Job(material), deadline) as running:
        assert running.hello
        offered = running.hello.capabilities.inspect or asp.InspectCapability()
        if params.get("verb") in offered.query if verb == "query" else verb in offered.verbs:
            reply = await running.link.request(method, params | {"baseline": baseline})
            result = read_reply(reply, asp.Json)
            if read_reply(result.get("validAsOf"), asp.Revision).rev != baseline.rev:
                raise Failure("stale", "contract", "its answer is about another baseline")
    return result
