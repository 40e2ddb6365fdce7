"""What `host/status` and `host/capabilities` say of the providers."""

from gateway.core.config import CheckBudgets
from gateway.services.checks import sandbox
from gateway.services.checks.asp import Json
from gateway.services.checks.check_input import CheckInput
from gateway.services.checks.provider import Provider
from gateway.services.checks.verdicts import APPLYING, HOST, ISOLATED, ReceiptBuilder

_FAMILIES = ("inspect", "check", "edit")


def _families(provider: Provider) -> list[str]:
    hello = provider.hello
    offered: list[str] = list(hello.capability_families) if hello else []
    return [family for family in offered if family != "edit" or provider.settings.edit]


def _offers(builder: ReceiptBuilder) -> Json:
    having = {f: [p.name for p in builder.providers if f in _families(p)] for f in _FAMILIES}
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
        "limits": sandbox.enforced_limits(provider.settings),
        "metrics": {
            "requests": provider.requests,
            "failures": provider.failures,
            "lastMs": provider.last_ms,
        },
    }
    if running and is_owner:  # Messages and diagnostics may quote any file.
        described |= {
            "messages": list(running.callbacks.messages),
            "diagnostics": dict(running.callbacks.published),
        }
    return described


def status(builder: ReceiptBuilder, check_input: CheckInput, budgets: CheckBudgets) -> Json:
    caller, baseline, coverage = check_input.caller, check_input.tree.baseline, builder.coverage
    if not coverage.ran:
        state = "unavailable"
    elif coverage.degraded:
        state = "degraded"
    else:
        state = "ready"
    return {
        "host": HOST | {"state": state},
        "workspace": {"root": caller.root.path, "baseline": baseline},
        "policy": {"digest": builder.policy_digest},
        "servers": [_describe(p, is_owner=caller.grant.is_owner) for p in builder.providers],
        "gates": {
            site: {
                "required": coverage.required,
                "budgetMs": round(getattr(budgets, f"{site}_seconds") * 1000),
            }
            for site in ("interactive", "gate", "sweep")
        },
        "capabilities": _offers(builder),
        "assuranceCapabilities": {"evaluate": ISOLATED, "apply": APPLYING},
        "receipt": builder.receipt("status", "check", baseline),
    }


def capabilities(builder: ReceiptBuilder, check_input: CheckInput) -> Json:
    return {
        "capabilities": _offers(builder),
        "sources": builder.coverage.ran,
        "coverage": builder.coverage,
        "receipt": builder.receipt("capabilities", "check", check_input.tree.baseline),
    }
