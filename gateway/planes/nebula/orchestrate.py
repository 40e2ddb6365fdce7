"""The handler of `runtime.orchestrate`, which runs several methods in one request.

A step can use the pane of an earlier step.
"""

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
from gateway.core.dispatcher import Call
from gateway.core.errors import Ended, GatewayError, InternalError, Invalid, Refused, invalid_params
from gateway.core.grants import check_name
from gateway.core.methods import Effect, always
from gateway.planes.nebula import agent_wire as steps
from gateway.planes.nebula import wire
from gateway.planes.nebula.context import METHODS, Context, wire_error
from gateway.services.agents.roster import Agent
from gateway.services.terminal.keyboard import check_line
from gateway.services.terminal.views import Snapshot
from gateway.system.errors import HostError
from gateway.system.reasons import Reason

MAX_PARAMS_BYTES = 65536
MAX_TAIL_BYTES = 4096
_FAILURE_TAIL_LINES = 40
_workflow_ids = count(1)
_METHOD_OF_STEP = {
    steps.NewTabStep: "tab.new",
    steps.FocusStep: "window.focus",
    steps.SplitStep: "pane.split",
    steps.PromptStep: "pane.prompt",
    steps.RunStep: "pane.run",
    steps.WaitStep: "pane.wait",
    steps.LaunchStep: "agent.start",
}
Json = dict[str, Any]


def _check(context: Context, params: steps.OrchestrateParams) -> None:
    """Refuse whatever can be found wrong with the steps before any of them has run."""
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
                context.agents.check_kind(step.kind, step.resume_session_id)


def _bad_reference(step: str, referenced: str, problem: str) -> Invalid:
    details = {"step": step, "referenced_step": referenced}
    return Invalid(
        Reason.INVALID_REFERENCE, f"{referenced}, which {step} refers to, {problem}", details
    )


def _pane_state(snapshot: Snapshot, pane_id: int) -> Json:
    if pane := snapshot.pane(pane_id):
        return {"state_change_seq": pane.state_change_seq, "task_state": pane.task_state}
    return {"state_change_seq": None, "task_state": None}


def _action(action: object, snapshot: Snapshot) -> Json:
    fields: Json = msgspec.to_builtins(action)
    seq = _pane_state(snapshot, fields["pane_id"])["state_change_seq"]
    return fields | {"state_change_seq": seq}


class _Workflow:
    """One run of a list of steps.

    Each step is a call of its own: the dispatcher checks it, and it ends in its own log event.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self.receipts: dict[str, steps.StepReceipt] = {}
        self._unready: dict[str, tuple[steps.LaunchStep, Agent, float]] = {}
        self.tails: list[Json] = []

    async def run(self, step: steps.Step) -> None:
        receipt = self.receipts[step.id] = steps.StepReceipt(
            step.id, str(step.__struct_config__.tag)
        )
        call = self._context.call.step(step.id, _METHOD_OF_STEP[type(step)])
        with _recorded_in(receipt), call:
            receipt.action = await self._perform(call, step)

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

    async def _perform(self, call: Call, step: steps.Step) -> Json:
        params: object
        if isinstance(step, steps.NewTabStep):
            params = wire.NewTabParams(step.cwd, window_id=step.window_id)
        else:
            place, seq = await self._resolve(step.id, step.target) if step.target else ({}, None)
            match step:
                case steps.FocusStep():
                    params = wire.FocusParams(**place)
                case steps.SplitStep():
                    where = place or {"window_id": step.window_id}
                    params = wire.SplitParams(step.direction, **where)
                case steps.PromptStep():
                    params = wire.TextParams(text=step.text, submit=step.submit, **place)
                case steps.RunStep():
                    return await self._run_command(call, step, place)
                case steps.WaitStep():
                    return await self._wait(call, step, place, seq)
                case steps.LaunchStep():
                    return await self._launch(call, step, place)
        acted: wire.Acted[Any] = await self._context.perform(call, params)
        return _action(acted.action, acted.snapshot)

    async def _run_command(self, call: Call, step: steps.RunStep, place: Json) -> Json:
        params = wire.RunParams(
            command=step.command, wait=step.wait, timeout_ms=step.timeout_ms, **place
        )
        try:
            result: wire.RunResult = await self._context.perform(call, params)
        except Refused as error:
            error.details = (error.details or {}) | await self._tail(place, step.tail_lines)
            raise
        action = _action(result.run or result.action, result.snapshot)
        return action | await self._tail(place, step.tail_lines)

    async def _wait(self, call: Call, step: steps.WaitStep, place: Json, seq: int | None) -> Json:
        context, pane_id = self._context, place["pane_id"]
        params = wire.WaitParams(
            state=step.state, timeout_ms=step.timeout_ms, after_seq=seq, **place
        )
        try:
            snapshot: Snapshot = await context.perform(call, params)
        except Refused as error:
            ended = context.terminals.ended(context.authority, pane_id)
            seen = ended.state if ended else _pane_state(context.snapshot(), pane_id)["task_state"]
            states = {"expected_state": step.state, "observed_state": seen}
            tail = await self._tail(place, max(step.tail_lines or 0, _FAILURE_TAIL_LINES))
            error.details = msgspec.to_builtins(error.details or {}) | states | tail
            raise
        window = next(
            w for w in snapshot.windows for t in w.tabs for p in t.panes if p.id == pane_id
        )
        found = {"window_id": window.id, "pane_id": pane_id} | _pane_state(snapshot, pane_id)
        return found | await self._tail(place, step.tail_lines)

    async def _launch(self, call: Call, step: steps.LaunchStep, place: Json) -> Json:
        params = steps.StartParams(
            name=step.name, kind=step.kind, resume_session_id=step.resume_session_id, **place
        )
        started: steps.Started = (await self._context.perform(call, params)).action
        agent = self._context.agents.select(self._context.authority, started.agent.agent_id, None)
        self._unready[step.id] = step, agent, trio.current_time() + step.ready_timeout_ms / 1000
        keys = "window_id", "pane_id", "agent_id", "generation", "name", "kind", "session_id"
        return {key: getattr(agent, key) for key in keys}

    async def _finish_launch(self, step_id: str) -> None:
        step, agent, deadline = self._unready.pop(step_id)
        receipt = self.receipts[step_id]
        context = self._context
        with _recorded_in(receipt), context.call.step(step_id, "agent.prompt") as call:
            assert receipt.action
            call.target = agent.name
            params = steps.AgentTextParams(
                agent=agent.agent_id, generation=agent.generation, text=step.initial_prompt
            )
            try:
                await context.agents.wait_ready(context.authority, agent, deadline)
                snapshot = (await context.perform(call, params)).snapshot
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
                pane = terminals.reader(self._context.authority, place["pane_id"])
                rows, scanned = await pane.last_lines(lines)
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
    except (InternalError, Ended):  # These end the whole workflow.
        raise
    except GatewayError as error:
        receipt.ok, receipt.error = False, wire_error(error)
    receipt.duration_ms += round((time.monotonic() - started) * 1000)


def _share_budget(tails: list[Json]) -> None:
    """Shorten the tails to equal shares, if together they are over `MAX_TAIL_BYTES`."""
    texts = [tail["text"].encode() for tail in tails]
    if sum(map(len, texts)) > MAX_TAIL_BYTES:
        share = MAX_TAIL_BYTES // len(tails)
        for tail, text in zip(tails, texts, strict=True):
            if len(text) > share:
                kept = text[-share:].decode(errors="ignore")
                sizes = {"original_bytes": len(text), "returned_bytes": len(kept.encode())}
                tail.update(sizes, text=kept, truncated=True)


@METHODS.add("runtime.orchestrate", Action.TERMINAL, Effect.CHANGES, waits_if=always)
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
