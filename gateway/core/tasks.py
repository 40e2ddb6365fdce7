"""Helpers that run work in tasks whose failures reach no other task."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

import trio

from gateway.core.audit import AuditLog
from gateway.core.errors import InternalError, explain

T = TypeVar("T")
U = TypeVar("U")


class Tasks:
    """The tasks of one part of the daemon. `doing` says in the log what a failed one was for."""

    def __init__(self, nursery: trio.Nursery, log: AuditLog) -> None:
        self._nursery, self._log = nursery, log

    @contextmanager
    def logging_failure(self, doing: str) -> Iterator[None]:
        """Log a failure of the block, and go on after it."""
        try:
            yield
        except Exception as error:
            self._log.report_fault(doing, error)

    def spawn(self, doing: str, work: Callable[..., Awaitable[object]], *args: object) -> None:
        async def run() -> None:
            with self.logging_failure(doing):
                await work(*args)

        self._nursery.start_soon(run, name=doing)

    async def start(self, doing: str, work: Callable[..., Awaitable[object]], *args: object) -> Any:
        """Start a task as `nursery.start` does.

        Until it has started, the caller gets its failure.
        """

        async def run(task_status: trio.TaskStatus[Any]) -> None:
            has_started = False

            def started(value: object) -> None:
                nonlocal has_started
                has_started = True
                task_status.started(value)

            try:
                await work(*args, started)
            except Exception as error:
                if not has_started:
                    raise
                self._log.report_fault(doing, error)

        return await self._nursery.start(run, name=doing)

    async def run_to_completion(self, doing: str, work: Callable[[], Awaitable[T]]) -> T:
        """Await `work`, which goes on to its end if the caller is cancelled.

        Unlike a shield, this never makes the caller, or the revoke that cancelled it, wait.
        """
        results: list[T] = []
        failures: list[Exception] = []
        done, is_awaited = trio.Event(), True

        async def run() -> None:
            try:
                results.append(await work())
            except Exception as error:
                if not is_awaited and isinstance(explain(error), InternalError):
                    raise
                failures.append(error)
            done.set()

        self.spawn(doing, run)
        try:
            await done.wait()
        finally:
            is_awaited = False
        if failures:
            raise failures.pop()
        return results[0]


@asynccontextmanager
async def open_tasks(log: AuditLog) -> AsyncIterator[Tasks]:
    """Leaving the block cancels the tasks, and waits for them."""
    async with trio.open_nursery() as nursery:
        yield Tasks(nursery, log)
        nursery.cancel_scope.cancel()


async def together(*steps: Callable[[], Awaitable[object]]) -> None:
    """Run the steps concurrently. The first failure is raised as it is, and not in a group."""
    failures: list[Exception] = []

    async def run(step: Callable[[], Awaitable[object]]) -> None:
        try:
            await step()
        except Exception as error:
            failures.append(error)

    async with trio.open_nursery() as nursery:
        for step in steps:
            nursery.start_soon(run, step)
    if failures:
        raise failures[0]


async def both(
    first: Callable[[], Awaitable[T]], second: Callable[[], Awaitable[U]]
) -> tuple[T, U]:
    """The results of two steps that run `together`."""
    firsts: list[T] = []
    seconds: list[U] = []

    async def run_first() -> None:
        firsts.append(await first())

    async def run_second() -> None:
        seconds.append(await second())

    await together(run_first, run_second)
    return firsts[0], seconds[0]
