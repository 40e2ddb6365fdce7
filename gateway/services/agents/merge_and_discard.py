"""The two ends of an agent's fork: merging its branch, or discarding it."""

import shlex
from contextlib import suppress
from functools import partial

import msgspec
import trio

from gateway.core.audit import AuditLog
from gateway.core.authority import Authority
from gateway.core.errors import Refused, explain
from gateway.core.grants import Grant
from gateway.core.registry import Registry
from gateway.core.settings import Settings
from gateway.core.tasks import Tasks
from gateway.core.text import listed, readable
from gateway.services.agents.roster import Agent
from gateway.services.agents.service import Agents
from gateway.services.checks.service import Checks
from gateway.services.checks.verdicts import Report
from gateway.services.history import risks
from gateway.services.history.service import History
from gateway.services.history.views import CommitInfo, Diffstat, FileChange, Noted, Summary
from gateway.services.repo.finished_forks import FinishedFork
from gateway.services.repo.merge import Merged, Merger, Tip
from gateway.services.repo.service import Repositories
from gateway.services.repo.states import ChangedPath
from gateway.services.repo.worktrees import HOLDS_REPOSITORY
from gateway.system.paths import is_within
from gateway.system.reasons import Reason
from gateway.system.timestamps import timestamp_of


class Removal(msgspec.Struct, kw_only=True):
    """What becomes, or has become, of an agent's worktree and branch."""

    name: str
    worktree: str
    branch: str
    worktree_removed: bool = False
    branch_removed: bool = False
    kept_because: str | None = None  # Why one of them stays.
    checkpoint: int | None = None  # The last one.
    kept_refs: list[str] = []


class Discard(Removal, kw_only=True):
    """The result, or the plan, of discarding a fork."""

    changes: Summary | None = None
    uncommitted: str | None = None  # A commit of what it had not committed.
    lost: list[Noted] = []  # What the last checkpoint cannot hold, apart from ignored files.


class Obstacle(msgspec.Struct):
    """The reason why a merge would be refused."""

    code: str
    message: str


class Merge(Removal, kw_only=True):
    """The result, or the plan, of merging a fork."""

    workspace: str
    started_at: str  # Of the agent.
    into: str  # A branch,
    onto: str  # at this commit.
    tip: str
    commits: list[CommitInfo]
    diffstat: Diffstat
    files: list[FileChange]
    flagged: list[Noted]
    check: Report | None = None  # None if no provider is enrolled, or it did not come to that.
    obstacle: Obstacle | None = None  # Only in a dry run. Otherwise it is the error.
    commit: str | None = None  # Where `into` is after the merge.
    is_unsigned: bool = False  # Although the user's settings ask for a signature.


class MergeOptions(msgspec.Struct, frozen=True):
    """The user's choices for one merge."""

    squash: bool = False
    allow_gitlinks: bool = False
    skip_checks: bool = False
    dry_run: bool = False
    confirmed: tuple[str, str] | None = None  # The `onto` and `tip` that the user was shown.


class MergeAndDiscard:
    """The service behind merging and discarding an agent's fork.

    Once either has begun to change something, it goes on even if the caller leaves.
    """

    def __init__(
        self,
        settings: Settings,
        log: AuditLog,
        registry: Registry,
        repositories: Repositories,
        agents: Agents,
        checks: Checks,
        history: History,
        tasks: Tasks,
    ) -> None:
        self._settings = settings
        self._log = log
        self._registry = registry
        self._repositories = repositories
        self._agents = agents
        self._checks = checks
        self._history = history
        self._tasks = tasks
        self._lock = trio.Lock()

    def _find(self, owner: Authority, name: str) -> tuple[Agent, FinishedFork]:
        agent = self._agents.select(owner, name, None, closed_too=True)
        if not agent.worktree:
            raise Refused(
                Reason.NOT_A_FORK,
                f"{agent.name!r} has no worktree of its own: its work is in {agent.cwd} already. "
                "`gatewayd undo` takes that back, and `gatewayd agent stop` ends the agent",
            )
        if self._agents.last_in_worktree(owner, agent.worktree.path) is not agent:
            raise Refused(Reason.NOT_A_FORK, f"{agent.worktree.path} is another agent's now")
        return agent, self._repositories.fork(owner, agent.worktree)

    def _grant_of(self, agent: Agent) -> Grant | None:
        ending = (g for g in self._registry.ending_grants() if g.record.key == agent.grant_key)
        return self._registry.by_key(agent.grant_key) or next(ending, None)

    def _require_alone(self, agent: Agent, fork: FinishedFork) -> None:
        folders = self._agents.folders_in_use(but=self._grant_of(agent))
        if any(is_within(folder, fork.path) for folder in folders):
            message = f"another grant or pane is in {fork.path}; end that first"
            raise Refused(Reason.WORKTREE_IN_USE, message)

    async def _stop(self, agent: Agent) -> None:
        if grant := self._grant_of(agent):
            await self._registry.end(grant, "revoked")

    async def _remove(
        self,
        owner: Authority,
        fork: FinishedFork,
        removal: Removal,
        *,
        merged: str | None = None,
        also: str | None = None,
    ) -> None:
        """Remove the worktree and branch of a fork whose agent has stopped.

        Refs are made to keep its commits, apart from `merged`, and to keep the commit `also`.
        """
        tip, branch_at = await fork.tip(), await fork.branch_commit()
        commits = {commit for commit in (tip and tip.commit, branch_at, also) if commit} - {merged}
        removal.checkpoint, removal.kept_refs = await self._history.last_checkpoint(
            owner, removal.name, fork.root, commits
        )
        removal.kept_because = await fork.reason_to_keep_branch() if branch_at else None
        branch_at = None if removal.kept_because else branch_at
        await fork.remove(has_worktree=bool(tip), branch_at=branch_at)
        removal.worktree_removed, removal.branch_removed = bool(tip), bool(branch_at)

    async def discard(self, owner: Authority, name: str, *, dry_run: bool) -> Discard:
        agent, fork = self._find(owner, name)
        self._require_alone(agent, fork)
        tip, branch_at = await fork.tip(), await fork.branch_commit()
        done = Discard(name=agent.name, worktree=fork.path, branch=fork.branch)
        done.kept_because = await fork.reason_to_keep_branch() if branch_at else None
        if not (tip or self._grant_of(agent) or (branch_at and not done.kept_because)):
            raise Refused(
                Reason.NOT_A_FORK, f"nothing that gatewayd made for {agent.name!r} is left"
            )
        summaries = await self._history.summaries(owner, {agent.name: fork.root})
        done.changes = summaries.get(agent.name)
        done.lost = await self._history.would_be_lost(owner, agent.name, fork.root)
        limit = self._settings.config.checkpoints.max_file_mb << 20
        with suppress(Refused):  # `carry_out` reports it if the files cannot be kept.
            left_out = (await fork.files_to_keep(owner.policy, limit)).left_out
            done.lost += [Noted(readable(path), why) for path, why in left_out.items()]
        if await fork.work_left() == HOLDS_REPOSITORY:
            done.lost.append(Noted(".git", "the history of each repository inside it"))

        async def carry_out() -> None:
            async with self._lock:
                await self._stop(agent)
                try:
                    if files := (await fork.files_to_keep(owner.policy, limit)).files:
                        message = f"What {agent.name} had not committed"
                        done.uncommitted = await fork.commit_aside(files, message)
                except Refused as error:  # A worktree that is broken must still go.
                    done.lost.append(
                        Noted(".", f"its uncommitted changes are in no commit: {error}")
                    )
                await self._remove(owner, fork, done, also=done.uncommitted)
            self._log.info("agent.discarded", workspace=agent.workspace, grant=agent.name)

        if not dry_run:
            await self._tasks.run_to_completion("discarding a fork", carry_out)
        return done

    async def merge(self, owner: Authority, name: str, options: MergeOptions) -> Merge:
        """Merge a fork into the caller's checkout.

        If that is the fork's own, it is merged into the checkout that it was made from.
        """
        agent, fork = self._find(owner, name)
        assert agent.worktree
        root = agent.worktree.source_root if owner.root.path == fork.root else owner.root.path
        await self._repositories.bring_out(root)
        merger = self._repositories.merger_for(owner, root)
        source, target = await fork.tip(), await merger.tip()
        if not (source and source.commit):
            message = (
                f"the worktree of {agent.name!r} has gone. If its branch is left, use `git merge`"
            )
            raise Refused(Reason.NOT_A_FORK, message)
        if not (target.branch and target.commit):
            raise Refused(
                Reason.MERGE_FAILED, f"{root} is on no branch, so nothing can be merged into it"
            )
        if not (base := await merger.base_of(target.commit, source.commit)):
            raise Refused(Reason.MERGE_FAILED, f"it has no commit in common with {target.branch}")
        if options.confirmed not in (None, (target.commit, source.commit)):
            message = "a branch has moved since the changes were shown; run it again"
            raise Refused(Reason.CHANGED_MEANWHILE, message)
        changed = await merger.states.changed_paths(base, source.commit)
        counts = await merger.line_counts(base, source.commit)
        commits = await merger.states.commits(target.commit, source.commit) or []
        lines = [count or (0, 0) for count in counts.values()]
        started_at = await self._history.started_at(owner, agent.name)
        plan = Merge(
            workspace=agent.workspace,
            started_at=timestamp_of(started_at, "microseconds"),
            name=agent.name,
            worktree=fork.path,
            branch=fork.branch,
            into=readable(target.branch),
            onto=target.commit,
            tip=source.commit,
            commits=[CommitInfo(*commit) for commit in commits],
            diffstat=Diffstat(len(changed), sum(n for n, _ in lines), sum(n for _, n in lines)),
            files=[_describe(change, counts.get(change.path)) for change in changed],
            flagged=[Noted(readable(path), risks.GITLINK) for path in _gitlinks(changed)]
            + await trio.to_thread.run_sync(risks.flag, owner.policy, [c.path for c in changed]),
        )
        try:
            _require_allowed(changed, options)
            await self._require_committed(agent, fork, merger, source, _gitlinks(changed))
            merged = await merger.merge_aside(target, source, squash=options.squash)
            if not options.skip_checks:
                plan.check = await self._checks.check_commits(owner, base, source.commit)
            if plan.check and not plan.check.passed:
                raise Refused(
                    Reason.CHECK_FAILED,
                    f"the checks say `{plan.check.decision}` of its commits. Nothing was changed. "
                    "Have that mended and committed, or merge with `--skip-checks`",
                )
        except Refused as error:
            if not options.dry_run:
                raise
            plan.obstacle = Obstacle(error.reason, readable(str(error)))
        if not options.dry_run:
            work = partial(
                self._carry_out_merge, owner, agent, fork, merger, target, merged, plan, options
            )
            await self._tasks.run_to_completion("merging a fork", work)
            await self._repositories.bring_in(root)
        return plan

    async def _require_committed(
        self, agent: Agent, fork: FinishedFork, merger: Merger, source: Tip, gitlinks: list[str]
    ) -> None:
        """Refuse if the merge would leave out work, or the target has uncommitted changes.

        `gitlinks` are ignored. A fork's gitlinks are never brought out into the user's index, so
        they always look like changes there.
        """
        assert source.commit
        self._require_alone(agent, fork)
        if names := await fork.uncommitted(gitlinks):
            raise Refused(
                Reason.UNCOMMITTED_WORK,
                f"{fork.path} has uncommitted changes: {listed(names)}. Nothing was changed. Have "
                "the agent commit or remove them, or do so there, and then merge again",
            )
        if (work := await fork.work_left(gitlinks)) not in (None, HOLDS_REPOSITORY):
            message = f"{fork.path} has {work}. Nothing was changed. See `git status` there"
            raise Refused(Reason.UNCOMMITTED_WORK, message)
        branch_at = await fork.branch_commit()
        if branch_at and await merger.base_of(branch_at, source.commit) != branch_at:
            raise Refused(
                Reason.MERGE_FAILED,
                f"its worktree has left {fork.branch}, which has commits that would be left out. "
                f"Nothing was changed. Run `git merge {shlex.quote(fork.branch)}` there first",
            )
        await merger.require_clean()

    async def _carry_out_merge(
        self,
        owner: Authority,
        agent: Agent,
        fork: FinishedFork,
        merger: Merger,
        target: Tip,
        merged: Merged,
        plan: Merge,
        options: MergeOptions,
    ) -> None:
        async with self._lock:
            if await merger.tip() != target:
                raise Refused(Reason.CHANGED_MEANWHILE, f"{plan.into} has moved; run it again")
            await merger.take_in(merged)
            changed = await merger.states.changed_paths(plan.onto, merged.commit)
            _require_allowed(changed, options)
            await merger.require_room_for(changed)
            with trio.CancelScope(shield=True):  # A daemon that stops must not leave half of it.
                if merged.commit != plan.onto:
                    await merger.move_forward(target, merged.commit, f"gatewayd merge {agent.name}")
            plan.commit, plan.is_unsigned = merged.commit, merged.is_unsigned
            self._log.info(
                "agent.merged", workspace=agent.workspace, grant=agent.name, target=merged.commit
            )
            try:
                await self._stop(agent)
                tip = await fork.tip()
                if tip and tip.commit != plan.tip:
                    plan.kept_because = "it has made more commits since; merge again"
                elif work := await fork.work_left(
                    [f.path for f in plan.flagged if f.why == risks.GITLINK]
                ):
                    plan.kept_because = f"it has work that is in no commit ({work})"
                else:
                    await self._remove(
                        owner, fork, plan, merged=None if options.squash else plan.tip
                    )
            except Exception as error:
                problem = explain(error)
                problem.args = (
                    f"it is merged, and {plan.into} is at {merged.commit[:10]}. But {fork.path} "
                    f"was not removed: {problem}",
                )
                raise problem from error


def _gitlinks(changed: list[ChangedPath]) -> list[str]:
    return [change.path for change in changed if change.is_gitlink]


def _require_allowed(changed: list[ChangedPath], options: MergeOptions) -> None:
    if (gitlinks := _gitlinks(changed)) and not options.allow_gitlinks:
        raise Refused(
            Reason.GITLINK_CHANGED,
            f"it changes the submodule {listed(gitlinks)}, whose config your Git would obey. "
            "Nothing was changed. Look at it, and then merge with `--allow-gitlinks`",
        )


def _describe(change: ChangedPath, count: tuple[int, int] | None) -> FileChange:
    more, less = count or (None, None)
    path = readable(change.path)
    if change.status in "AD":
        return FileChange(path, "added" if change.status == "A" else "deleted", more, less)
    return FileChange(path, "modified", more, less)
