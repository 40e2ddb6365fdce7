from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from gateway.client.log import read_events
from gateway.core.audit import AuditLog
from gateway.core.errors import Refused
from gateway.core.tasks import both, open_tasks


def faults(core):
    events = read_events(core.paths.log_file)
    return [(event["where"], event["exception"]) for event in events if event["event"] == "fault"]


async def test_a_failure_goes_to_whoever_still_waits_or_else_to_the_log(core):
    async def fail(has_started, started):
        if has_started:
            started("ready")
        raise KeyError

    async with core.running(), open_tasks(AuditLog(core.log_file)) as tasks:
        with pytest.raises(KeyError):
            await tasks.start("before starting", fail, False)
        assert await tasks.start("after starting", fail, True) == "ready"
        tasks.spawn("spawned", fail, False, None)
        await wait_all_tasks_blocked()
    assert faults(core) == [("after starting", "KeyError"), ("spawned", "KeyError")]


async def test_work_that_outlives_its_caller_logs_a_bug_but_no_refusal(core):
    go_on = trio.Event()

    async def fail(error):
        await go_on.wait()
        raise error

    async with core.running(), open_tasks(AuditLog(core.log_file)) as tasks:
        for doing, error in (("a bug", KeyError()), ("a refusal", Refused("no", "no"))):
            with trio.move_on_after(0):
                await tasks.run_to_completion(doing, partial(fail, error))
        go_on.set()
        await wait_all_tasks_blocked()
    assert faults(core) == [("a bug", "KeyError")]


async def test_steps_that_run_together_give_their_results_or_the_bare_failure():
    async def fail():
        raise KeyError

    async def one():
        return 1

    assert await both(one, trio.lowlevel.checkpoint) == (1, None)
    with pytest.raises(KeyError):
        await both(one, fail)
