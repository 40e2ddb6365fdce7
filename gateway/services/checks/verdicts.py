"""What the host says to its callers: verdicts and receipts."""

import secrets
import time
from typing import Literal

import msgspec
from msgspec import UNSET, UnsetType

from gateway import __version__
from gateway.services.checks.asp import Baseline, Closed, Degradation, Diagnostic, Json, digest
from gateway.services.checks.provider import Provider
from gateway.services.checks.sanitize import sanitize_text
from gateway.system.timestamps import timestamp

CallSite = Literal["interactive", "gate", "sweep"]
Decision = Literal["allow", "deny", "indeterminate"]
HOST = {"name": "gatewayd", "version": __version__}
ISOLATED = {"mode": "isolated", "transactionGuarantee": "none"}
# Files are renamed into place one by one, so a crash can leave only some of them changed.
APPLYING = {"mode": "isolated", "transactionGuarantee": "rollback_attempted"}


class Finding(Closed):
    """A provider's diagnostic, with the host's ruling on whether it blocks."""

    diagnostic: Diagnostic
    authority: Json
    disposition: Literal["gating", "advisory"]
    next_step: str | UnsetType = UNSET
    next_step_origin: Literal["server", "synthesized"] | UnsetType = UNSET


class HostCoverage(Closed):
    """The providers that were required and that ran, and the gaps in what was checked."""

    exhaustive: bool = True
    required: list[str] = []
    enrolled: list[str] = []
    ran: list[str] = []
    degraded: list[Degradation] = []


class Verdict(Closed):
    """The host's decision about a changeset, in ASP's form."""

    passed: bool = msgspec.field(name="pass")
    decision: Decision
    call_site: CallSite
    request_digest: str
    changeset_digest: str
    findings: list[Finding]
    coverage: HostCoverage
    policy_digest: str
    authority_evidence: list[Json]
    valid_as_of: Json
    assurance: dict[str, str]
    receipt: Json


class Report(Verdict):
    """A verdict, with the files that it rests on. ASP's own form has no place for those."""

    checked: dict[str, list[str]]  # The changed files that each provider has looked at.
    unchecked: list[str]  # Those that none has.
    withheld: int  # How many more have changed, which the caller may not read.

    def for_asp(self) -> Verdict:
        return Verdict(*(getattr(self, name) for name in Verdict.__struct_fields__))


def policy_digest(providers: list[Provider]) -> str:
    return digest({provider.name: provider.settings for provider in providers})


class ReceiptBuilder:
    """A collector of what happens during one request, for its receipt."""

    def __init__(
        self, request: object, providers: list[Provider], call_site: CallSite | None = None
    ) -> None:
        self.providers, self.call_site = providers, call_site
        self.request_digest = digest(request)
        self.policy_digest = policy_digest(providers)
        self.coverage = HostCoverage()
        self._started, self._started_at = time.monotonic(), timestamp()

    def degrade(
        self, source: str, reason: str, detail: str, state: str | UnsetType = UNSET
    ) -> None:
        self.coverage.degraded.append(Degradation(source, reason, detail, provider_state=state))
        self.coverage.exhaustive &= reason == "blocking-diagnostic"

    def evidence(self, provider: Provider) -> Json:
        """A provider's authority evidence.

        Its authority comes from the user's config. Its fingerprint is only the provider's own
        claim.
        """
        hello = provider.hello
        identity, integrity = provider.name, "unknown"
        if hello:
            identity = sanitize_text(f"{provider.name}@{hello.server_info.version}")
            integrity = sanitize_text(f"self-reported {hello.server_info.fingerprint}")
        authority = {
            "granted": provider.settings.required,
            "requirement": provider.name,
            "policyDigest": self.policy_digest,
        }
        if self.call_site:
            authority["callSite"] = self.call_site
        return {
            "identity": identity,
            "integrity": integrity,
            "conformance": "not assessed",
            "isolation": "isolated",
            "authority": authority,
        }

    def receipt(self, kind: str, family: str, baseline: Baseline, **more: str) -> Json:
        evidence = [self.evidence(provider) for provider in self.providers]
        ended = timestamp()
        provenance = [
            {"provider": provider.name, "capability": family}
            | {key: e[key] for key in ("identity", "integrity")}
            for provider, e in zip(self.providers, evidence, strict=True)
        ]
        elapsed = round((time.monotonic() - self._started) * 1000)
        return {
            "receiptId": f"receipt-{secrets.token_hex(8)}",
            "issuedAt": ended,
            "kind": kind,
            "host": HOST,
            "capabilityFamily": family,
            "requestDigest": self.request_digest,
            "providerIds": [provider.name for provider in self.providers],
            "providerProvenance": provenance,
            "policyDigest": self.policy_digest,
            "baseline": baseline,
            "validAsOf": {"rev": baseline.rev},
            "coverage": self.coverage,
            "authorityEvidence": evidence,
            "assurance": APPLYING if kind == "apply-attempt" else ISOLATED,
            "timing": {"startedAt": self._started_at, "endedAt": ended, "elapsedMs": elapsed},
            "failures": self.coverage.degraded,
            "privateOnly": True,
            "experimental": True,
            "trustArtifact": False,
            **({"callSite": self.call_site} if self.call_site else {}),
            **more,
        }
