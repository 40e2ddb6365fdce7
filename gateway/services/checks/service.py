"""Each workspace's providers, and the questions that can be put to them."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import msgspec
import trio

from gateway.core.authority import Authority
from gateway.core.config import Action
from gateway.core.errors import Denied, Refused, Rule
from gateway.core.grants import Grant
from gateway.core.registry import GrantObserver
from gateway.services.checks import asp, sandbox
from gateway.services.checks.baselines import Baselines
from gateway.services.checks.callbacks import Job
from gateway.services.checks.check_input import CheckInput
from gateway.services.checks.edit_plans import EditPlans
from gateway.services.checks.evaluation import judge
from gateway.services.checks.inspection import inspect
from gateway.services.checks.process import PROFILE_NAME, ProviderServices
from gateway.services.checks.provider import Provider
from gateway.services.checks.sanitize import Failure
from gateway.services.checks.trials import Trial, try_out
from gateway.services.checks.verdicts import CallSite, ReceiptBuilder, Report, policy_digest
from gateway.services.files.writes import Writer
from gateway.services.repo.changed_paths import Changed
from gateway.services.repo.contents import Contents
from gateway.services.repo.service import Repositories
from gateway.system.reasons import Reason

Uncommitted = Callable[[Contents], Awaitable[Changed]]


@dataclass
class _WorkspaceChecks:
    baselines: Baselines
    edit_plans: EditPlans
    providers: dict[str, Provider]


class Checked(msgspec.Struct):
    """The outcome of `gatewayd check`."""

    verdict: Report
    fixed: list[str]
    not_fixed_because: str | None


class Checks(GrantObserver):
    """The checks service, which holds each workspace's providers, baselines and edit plans.

    A method that changes files is passed the `Writer`, because the writer itself calls this service
    for `gate_writes`.
    """

    def __init__(self, services: ProviderServices, repositories: Repositories) -> None:
        self._services, self._repositories = services, repositories
        self._settings, self._log = services.settings, services.log
        self._by_workspace: dict[Grant, _WorkspaceChecks] = {}

    async def release(self, grant: Grant) -> None:
        self._by_workspace.pop(grant, None)

    def _checks_for(self, authority: Authority) -> _WorkspaceChecks:
        owner = authority.grant.owner
        if owner not in self._by_workspace:
            settings, launcher = self._settings, self._services.launcher
            baselines = Baselines(self._repositories, launcher, settings.programs)
            self._by_workspace[owner] = _WorkspaceChecks(
                baselines, EditPlans(settings, self._log, baselines), {}
            )
        return self._by_workspace[owner]

    def providers(self, authority: Authority) -> list[Provider]:
        """The providers that the config enrols now. One whose settings changed starts afresh."""
        known = self._checks_for(authority).providers
        enrolled = sandbox.enrolled(self._settings.config)
        for name in [name for name in known if known[name].settings != enrolled.get(name)]:
            known.pop(name).retire()
        for name in enrolled.keys() - known.keys():
            known[name] = Provider(name, enrolled[name], authority.grant.owner, self._services)
        return [known[name] for name in enrolled]

    def require_policy(self, authority: Authority, expected: str | None) -> None:
        if expected not in (None, policy_digest(self.providers(authority))):
            raise Refused(Reason.STALE_BASELINE, "the policy has changed since `basePolicyDigest`")

    async def check_input(
        self, authority: Authority, baseline: asp.Baseline | None = None
    ) -> CheckInput:
        """An input over a baseline that was issued, or else over the working tree as it is now."""
        baselines = self._checks_for(authority).baselines
        if baseline:
            return CheckInput(authority, baselines.issued(authority, baseline))
        return CheckInput(authority, await baselines.snapshot(authority))

    def _on_disk(self, authority: Authority) -> CheckInput:
        return CheckInput(authority, self._checks_for(authority).baselines.on_disk(authority))

    async def _changed(
        self, authority: Authority, base: str, tip: str, uncommitted: Uncommitted | None = None
    ) -> CheckInput:
        """What the commit `tip`, with anything uncommitted on top of it, changes in `base`."""
        baselines = self._checks_for(authority).baselines
        contents = baselines.repository(authority)
        tree = await baselines.committed(authority, contents, base)
        changed = Changed()
        if tip != base:
            changed = await contents.changed_between(tree.tree_id, await contents.tree_id(tip))
        if uncommitted:
            changed |= await uncommitted(contents)
        check_input = CheckInput(authority, tree)
        await check_input.take_from_git(
            changed, baselines.on_disk(authority), baselines.stored(authority, contents)
        )
        return check_input

    async def judge(
        self,
        check_input: CheckInput,
        call_site: CallSite,
        comparison: asp.Comparison = "introduced",
        seconds: float | None = None,
    ) -> Report:
        return await judge(
            self._settings,
            self._log,
            self.providers(check_input.caller),
            check_input,
            call_site,
            comparison,
            seconds,
        )

    async def inspect(
        self,
        check_input: CheckInput,
        call_site: CallSite,
        method: str,
        params: asp.Json,
        seconds: float | None,
    ) -> asp.Json:
        providers = self.providers(check_input.caller)
        return await inspect(
            self._settings, providers, check_input, call_site, method, params, seconds
        )

    async def plan_edit(
        self, check_input: CheckInput, call_site: CallSite, asked: asp.Json
    ) -> asp.Json:
        edit_plans = self._checks_for(check_input.caller).edit_plans
        return await edit_plans.request(
            self.providers(check_input.caller), check_input, call_site, asked
        )

    async def apply(
        self,
        authority: Authority,
        call_site: CallSite,
        proposal_id: str,
        edit: asp.WorkspaceEdit | None,
        writer: Writer,
    ) -> asp.Json:
        edit_plans, providers = self._checks_for(authority).edit_plans, self.providers(authority)
        return await edit_plans.apply(
            providers, authority, call_site, proposal_id, edit, writer, names_baselines=True
        )

    async def check(
        self,
        authority: Authority,
        *,
        staged: bool,
        index_file: str | None,
        base: str | None,
        fix_with: Writer | None,
    ) -> Checked:
        """Judge what is uncommitted, or all since `base`. Given a writer, first apply the fixes."""
        authority.require(Action.FILES_READ)
        start = "HEAD"
        if base:
            contents = self._checks_for(authority).baselines.repository(authority)
            start = await contents.merge_base(base)

        def uncommitted(contents: Contents) -> Awaitable[Changed]:
            return contents.changed_in_index(index_file) if staged else contents.changed_on_disk()

        async def judge_changes() -> Report:
            check_input = await self._changed(authority, start, "HEAD", uncommitted)
            return await self.judge(check_input, "gate")

        verdict = await judge_changes()
        if not (fix_with and verdict.findings):
            return Checked(verdict, [], None)
        fixed, problem = await self._fix(authority, verdict, fix_with)
        if fixed and not staged:
            verdict = await judge_changes()
        return Checked(verdict, fixed, problem)

    async def try_providers(self, authority: Authority) -> list[Trial]:
        """Have each provider lint a few files of the working tree, to see whether it works."""
        return [
            await try_out(self._settings, provider, self._on_disk(authority))
            for provider in self.providers(authority)
        ]

    async def check_commits(self, authority: Authority, base: str, tip: str) -> Report | None:
        """Judge what the second commit introduces. None if no provider is enrolled."""
        if not self.providers(authority):
            return None
        return await self.judge(await self._changed(authority, base, tip), "gate")

    async def _fix(
        self, authority: Authority, verdict: Report, writer: Writer
    ) -> tuple[list[str], str | None]:
        """Apply the fixes for the files with findings. Returns those changed, or else why none."""
        paths = sorted({finding.diagnostic.location.path for finding in verdict.findings})
        asked = {"operation": "text-edit", "scope": {"paths": paths}}
        try:
            plan = (await self.plan_edit(self._on_disk(authority), "gate", asked))["proposal"]
        except Refused as error:
            return [], str(error)
        edit_plans, providers = self._checks_for(authority).edit_plans, self.providers(authority)
        outcome = await edit_plans.apply(
            providers, authority, "gate", plan["proposalId"], None, writer, names_baselines=False
        )
        if not outcome["applied"]:
            return [], outcome["refusal"]["detail"]
        return [touched["path"] for touched in plan["touchedResources"]], None

    async def gate_write(self, authority: Authority, path: str, content: bytes) -> None:
        """Refuses unless the checks allow `path` to hold `content`."""
        authority.require_read(path)  # Or the providers would not be shown it.
        check_input = self._on_disk(authority)
        await check_input.tree.identify([path])
        before = check_input.tree.blobs.get(path)
        after = check_input.supply(content)
        check_input.adopt(
            [asp.Change(path, "modify" if before else "create", before or msgspec.UNSET, after)]
        )
        verdict = await self.judge(check_input, "gate")
        if verdict.decision == "deny":
            found = [f.diagnostic for f in verdict.findings if f.disposition == "gating"]
            places = [
                f"{d.code} on line {d.location.range.start.line + 1 if d.location.range else 1}"
                for d in found[:5]
            ]
            raise Denied(
                Reason.CHECK_DENIED,
                f"the change to {path} would introduce {', '.join(places)} (rule: the profile's "
                "`gate_writes`); write it without those",
                Rule("gate_writes", None, "write", path),
            )
        if not verdict.passed:
            gaps = ", ".join(f"{gap.source}: {gap.reason}" for gap in verdict.coverage.degraded)
            raise Denied(
                Reason.CHECK_INDETERMINATE,
                f"the change to {path} could not be checked ({gaps}; rule: the profile's "
                "`gate_writes`); `gatewayd check` says more",
                Rule("gate_writes", None, "write", path),
            )

    async def warm(self, check_input: CheckInput) -> ReceiptBuilder:
        """Start every provider, so that what is said of them is known and not assumed."""
        builder = ReceiptBuilder("status", self.providers(check_input.caller))
        deadline = trio.current_time() + self._settings.config.checks.interactive_seconds

        async def start(provider: Provider) -> None:
            try:
                is_up = provider.running and provider.running.is_usable
                if not (is_up and provider.state in ("initialized", "active")):
                    async with provider.working(Job(check_input), deadline, counts=False):
                        pass
                builder.coverage.ran.append(provider.name)
            except Failure as failure:
                builder.degrade(provider.name, failure.reason, str(failure), provider.state)

        async with trio.open_nursery() as nursery:
            for provider in builder.providers:
                nursery.start_soon(start, provider)
        builder.coverage.required = [p.name for p in builder.providers if p.settings.required]
        builder.coverage.enrolled = builder.coverage.required
        return builder


@asynccontextmanager
async def open_checks(
    services: ProviderServices, repositories: Repositories
) -> AsyncIterator[Checks]:
    registry, checks = services.registry, Checks(services, repositories)
    with registry.observed_by(checks):
        for grant in registry.grants():  # Providers do not outlive the daemon, nor their grants.
            if grant.record.profile_name == PROFILE_NAME:
                await registry.end(grant, "finished")
        yield checks
