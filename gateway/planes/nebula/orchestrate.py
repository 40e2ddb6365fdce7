"""`runtime.orchestrate`: several methods in one request, each able to use an earlier one's pane."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import msgspec
import trio
from msgspec import UNSET, UnsetType

from gateway.core.config import Action
from gateway.core.errors import GatewayError, Invalid, Refused, explain, invalid_params
from gateway.core.grants import check_name
from gateway.planes.nebula import agent_wire as steps
from gateway.planes.nebula import agents, panes, windows, wire
from gateway.planes.nebula.context import METHODS, WAITS, Context, wire_error
from gateway.services.agents.kinds import launch_command
from gateway.services.agents.roster import Agent
from gateway.services.terminal.keyboard import check_line
from gateway.services.terminal.pane import Pane
from gateway.services.terminal.screen import last_lines
from gateway.services.terminal.views import Snapshot
from gateway.system.errors import HostError

MAX_PARAMS_BYTES = 65536
MAX_TAIL_BYTES = 4096
_FAILURE_TAIL_LINES = 40
_workflow_ids = count(1)
Json = dict[str, Any]


def _check(context: Context, params: steps.OrchestrateParams) -> None:
    """All that can be refused before anything has run."""
    if len(msgspec.json.encode(params)) > MAX_PARAMS_BYTES:
        raise invalid_params(f"the steps are larger than {MAX_PARAMS_BYTES} bytes")
    earlier: set[str] = set()
    for step in params.steps:
        if step.id in earlier:
            raise invalid_params(f"two steps are called {step.id}")
        target = getattr(step, "target", UNSET)
        if target and target.step and target.step not in earlier:
            raise _bad_reference(step.id, target.step, "is not an earlier step")
        earlier.add(step.id)
        match step:
            case steps.SplitStep() if step.target and step.window_id is not None:
                raise invalid_params("a split takes `window_id` or `target`, not both")
            case steps.PromptStep():
                check_line(step.text)
            case steps.RunStep():
                check_line(step.command, blank_ok=False)
                if step.tail_lines and not step.wait:
                    raise invalid_params("`tail_lines` needs `wait`")
            case steps.LaunchStep():
                check_name(step.name)
                check_line(step.initial_prompt)
                launch_command(context.agents.gate.config, step.kind, step.resume_session_id)


def _bad_reference(step: str, referenced: str, problem: str) -> Invalid:
    details = {"step": step, "referenced_step": referenced}
    return Invalid("invalid_reference", f"{referenced}, which {step} refers to, {problem}", details)


def _pane_state(snapshot: Snapshot, pane_id: int) -> Json:
    if pane := snapshot.pane(pane_id):
        return {"state_change_seq": pane.state_change_seq, "task_state": pane.task_state}
    return {"state_change_seq": None, "task_state": None}


def _action(action: object, snapshot: Snapshot) -> Json:
    fields: Json = msgspec.to_builtins(action)
    seq = _pane_state(snapshot, fields["pane_id"])["state_change_seq"]
    return fields | {"state_change_seq": seq}


class _Workflow:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.receipts: dict[str, steps.StepReceipt] = {}
        self._unready: dict[str, tuple[steps.LaunchStep, Agent, float]] = {}
        self.tails: list[Json] = []

    async def run(self, step: steps.Step) -> None:
        receipt = self.receipts[step.id] = steps.StepReceipt(
            step.id, str(step.__struct_config__.tag)
        )
        with _recorded_in(receipt):
            self._context.call.authorize(self._context.authority.grant, Action.TERMINAL)
            receipt.action = await self._perform(step)

    async def finish_launches(self) -> None:
        async with trio.open_nursery() as nursery:
            for step_id in list(self._unready):
                nursery.start_soon(self._finish_launch, step_id)

    async def _resolve(self, step_id: str, target: steps.Target) -> tuple[Json, int | None]:
        """The target's pane, and the `state_change_seq` that a wait on it must get past."""
        if target.step is UNSET:
            window_id = None if target.window_id is UNSET else target.window_id
            return {"window_id": window_id, "pane_id": target.pane_id}, None
        if target.step in self._unready:
            await self._finish_launch(target.step)
        earlier = self.receipts[target.step]
        if not earlier.ok or not earlier.action:
            raise _bad_reference(step_id, target.step, "has failed")
        place = {key: earlier.action[key] for key in ("window_id", "pane_id")}
        return place, earlier.action.get("state_change_seq")

    async def _perform(self, step: steps.Step) -> Json:
        context = self._context
        if isinstance(step, steps.NewTabStep):
            opened = await windows.new_tab(
                context, wire.NewTabParams(step.cwd, window_id=step.window_id)
            )
            return _action(opened.action, opened.snapshot)
        place, seq = await self._resolve(step.id, step.target) if step.target else ({}, None)
        acted: wire.Acted[Any]
        match step:
            case steps.FocusStep():
                acted = await windows.focus_window(context, wire.FocusParams(**place))
            case steps.SplitStep():
                where = place or {"window_id": step.window_id}
                acted = await panes.split(context, wire.SplitParams(step.direction, **where))
            case steps.PromptStep():
                acted = await panes.prompt(
                    context, wire.TextParams(text=step.text, submit=step.submit, **place)
                )
            case steps.RunStep():
                return await self._run_command(step, place)
            case steps.WaitStep():
                return await self._wait(step, place, seq)
            case steps.LaunchStep():
                return await self._launch(step, place)
        return _action(acted.action, acted.snapshot)

    async def _run_command(self, step: steps.RunStep, place: Json) -> Json:
        params = wire.RunParams(
            command=step.command, wait=step.wait, timeout_ms=step.timeout_ms, **place
        )
        try:
            result = await panes.run(self._context, params)
        except Refused as error:
            error.details = (error.details or {}) | await self._tail(place, step.tail_lines)
            raise
        action = _action(result.run or result.action, result.snapshot)
        return action | await self._tail(place, step.tail_lines)

    async def _wait(self, step: steps.WaitStep, place: Json, seq: int | None) -> Json:
        params = wire.WaitParams(
            state=step.state, timeout_ms=step.timeout_ms, after_seq=seq, **place
        )
        pane = self._context.terminals.world.find_even_ended(self._context.authority, **place)
        try:
            snapshot = await panes.wait(self._context, params)
        except Refused as error:
            states = {"expected_state": step.state, "observed_state": pane.state}
            tail = await self._tail(place, max(step.tail_lines or 0, _FAILURE_TAIL_LINES))
            error.details = msgspec.to_builtins(error.details) | states | tail
            raise
        assert isinstance(pane, Pane), "a wait for an ended pane fails"
        tail = await self._tail(place, step.tail_lines)
        return pane.place | _pane_state(snapshot, pane.id) | tail

    async def _launch(self, step: steps.LaunchStep, place: Json) -> Json:
        params = steps.StartParams(
            name=step.name, kind=step.kind, resume_session_id=step.resume_session_id, **place
        )
        started = (await agents.start(self._context, params)).action.agent
        agent = self._context.agents.roster.select(self._context.authority, started.agent_id, None)
        self._unready[step.id] = step, agent, trio.current_time() + step.ready_timeout_ms / 1000
        keys = "window_id", "pane_id", "agent_id", "generation", "name", "kind", "session_id"
        return {key: getattr(agent, key) for key in keys}

    async def _finish_launch(self, step_id: str) -> None:
        (step, agent, deadline), receipt = self._unready.pop(step_id), self.receipts[step_id]
        talking = self._context.agents.talking
        with _recorded_in(receipt):
            assert receipt.action
            try:
                await talking.wait_ready(agent, deadline)
                snapshot = await talking.type(self._context.authority, agent, step.initial_prompt)
            except Refused as error:
                tail = await self._tail({"pane_id": agent.pane_id}, _FAILURE_TAIL_LINES)
                error.details = msgspec.to_builtins(error.details or {}) | tail
                raise
            seq = _pane_state(snapshot, agent.pane_id)["state_change_seq"]
            receipt.action |= {"session_id": agent.session_id, "ready_state": "idle"}
            receipt.action |= {"submitted": True, "state_change_seq": seq}

    async def _tail(self, place: Json, lines: int | UnsetType) -> Json:
        terminals = self._context.terminals
        with suppress(GatewayError, HostError):  # The pane may be gone.
            if lines:
                pane = terminals.world.find(self._context.authority, place["pane_id"])
                rows, scanned = await last_lines(terminals.server, pane, lines)
                counts = {
                    "returned_lines": len(rows),
                    "requested_lines": lines,
                    "scanned_lines": scanned,
                }
                self.tails.append({"text": "\n".join(rows), **counts})
                return {"tail": self.tails[-1]}
        return {}


@contextmanager
def _recorded_in(receipt: steps.StepReceipt) -> Iterator[None]:
    started = time.monotonic()
    try:
        yield
    except (GatewayError, HostError, OSError) as error:
        receipt.ok, receipt.error = False, wire_error(explain(error))
    receipt.duration_ms += round((time.monotonic() - started) * 1000)


def _share_budget(tails: list[Json]) -> None:
    texts = [tail["text"].encode() for tail in tails]
    if sum(map(len, texts)) > MAX_TAIL_BYTES:
        share = MAX_TAIL_BYTES // len(tails)
        for tail, text in zip(tails, texts, strict=True):
            if len(text) > share:
                kept = text[-share:].decode(errors="ignore")
                sizes = {"original_bytes": len(text), "returned_bytes": len(kept.encode())}
                tail.update(sizes, text=kept, truncated=True)


@METHODS.add("runtime.orchestrate", Action.TERMINAL, WAITS, changes=True)
async def orchestrate(context: Context, params: steps.OrchestrateParams) -> steps.Receipt:
    _check(context, params)
    workflow, started = _Workflow(context), time.monotonic()
    for step in params.steps:
        await workflow.run(step)
        if params.on_error == "stop" and not all(r.ok for r in workflow.receipts.values()):
            break
    await workflow.finish_launches()
    _share_budget(workflow.tails)
    receipts = list(workflow.receipts.values())
    failed = [receipt.id for receipt in receipts if not receipt.ok]
    workflow_id = context.call.target = f"workflow-{os.getpid()}-{next(_workflow_ids)}"
    return steps.Receipt(
        workflow_id=workflow_id,
        ok=not failed,
        duration_ms=round((time.monotonic() - started) * 1000),
        partial=0 < len(failed) < len(receipts),
        completed=len(receipts) - len(failed),
        failed_step=failed[0] if failed else None,
        steps=receipts,
    )
