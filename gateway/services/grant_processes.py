"""The processes that each grant has started, and the killing of them when it ends.

The killing needs neither tmux, nor the state store, nor a lock, nor a thread of the shared pool.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Container, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from gateway.core.audit import AuditLog
from gateway.core.authority import Authority
from gateway.core.grants import Grant, Tally
from gateway.core.registry import GrantObserver, Registry
from gateway.system.errors import HostError
from gateway.system.kill import Targets, end_in_time, end_processes, find_sandboxes, still_running
from gateway.system.lock import daemon_lock
from gateway.system.paths import GRANT_DIR_VARIABLE, Paths
from gateway.system.process_identity import Identity, identify
from gateway.system.process_records import Label, ProcessRecords


class GrantProcesses(GrantObserver):
    """The first process of each pane and each `gatewayd run`, by grant.

    The processes of a request are not here: the request kills its own when it is cancelled.
    """

    def __init__(self, paths: Paths) -> None:
        self._records = ProcessRecords(paths.process_records)
        # Also in memory, in case the state directory is deleted under us.
        self._seen: defaultdict[Grant, set[Identity]] = defaultdict(set)
        self._being_killed: dict[Grant, Targets] = {}

    def records_for(self, authority: Authority) -> Path:
        """The folder in which a process must record itself before it runs a grant's command."""
        authority.require_live()
        return self._records.folder_for(authority.grant.record.key, _label(authority.grant))

    def add(self, grant: Grant, pid: int) -> None:
        """Note a process of a live grant, in case it did not record itself."""
        for process in identify([pid]):
            self._seen[grant].add(process)
            with suppress(OSError, HostError):
                self._records.add(grant.record.key, _label(grant), process)

    def running(self, grant: Grant) -> set[Identity]:
        """The first process of each of the grant's panes and runs. Some may have exited."""
        return {*self._records.running(grant.record.key), *self._seen.get(grant, ())}

    def forget_exited(self, grant: Grant) -> None:
        if not grant.ended:
            self._seen[grant] = set(filter(Identity.exists, self._seen[grant]))

    async def kill(self, grants: Sequence[Grant]) -> Tally:
        roots = {root for grant in grants for root in self._records.seal(grant.record.key)}
        roots.update(root for grant in grants for root in self._seen.get(grant, ()))
        targets = Targets(roots, [grant.record.key for grant in grants if grant.rules.trusted])
        self._being_killed |= dict.fromkeys(grants, targets)
        return Tally(processes=await end_processes(targets))

    def survivors(self, grant: Grant) -> list[str]:
        return self._being_killed[grant].survivors() if grant in self._being_killed else []

    async def release(self, grant: Grant) -> None:
        self._seen.pop(grant, None)
        self._being_killed.pop(grant, None)
        self._records.remove(grant.record.key)

    async def restore(self, paths: Paths, registry: Registry, log: AuditLog) -> None:
        """Adopt the sandboxes of live grants, and end what any other grant has left running."""
        self._records.forget_earlier_boots()
        live = {grant.record.key: grant for grant in registry.grants()}
        unrecorded = await _sandboxes_by_key(paths, live.keys())
        for key, grant in live.items():
            for process in unrecorded.pop(key, ()):
                self.add(grant, process.pid)
            if self._records.is_sealed(key):  # The last daemon died in the middle of a revoke.
                registry.begin_ending(grant, "revoked")
        if ended := (self._records.keys() | unrecorded.keys()) - live.keys():
            roots = {
                p for key in ended for p in (*self._records.seal(key), *unrecorded.get(key, ()))
            }
            try:
                await end_in_time(Targets(roots, ended))
            except HostError as error:  # The records stay, for the next try.
                log.report_fault("ending what ended grants left running", error)
            else:
                for key in ended:
                    self._records.remove(key)


@asynccontextmanager
async def open_grant_processes(
    paths: Paths, registry: Registry, log: AuditLog
) -> AsyncIterator[GrantProcesses]:
    processes = GrantProcesses(paths)
    with registry.observed_by(processes):
        await processes.restore(paths, registry, log)
        yield processes


async def end_all_without_daemon(paths: Paths) -> list[tuple[Label, int]]:
    """Run `kill_all`, and leave a note for the next daemon to store that the grants ended.

    The state store is not opened, since it may be what is broken.
    """
    with daemon_lock(paths.state):
        try:
            return await kill_all(paths)
        finally:
            paths.pending_revoke.touch(0o600)


async def kill_all(paths: Paths) -> list[tuple[Label, int]]:
    """Kill what every grant but the owners' has running. Returns how many processes each had."""
    records = ProcessRecords(paths.process_records)
    unrecorded = await _sandboxes_by_key(paths, ())
    ended, stuck = [], []

    async def end(key: str) -> None:
        label = records.label(key) or Label(f"(key {key})", 0, is_owner=False)
        if not label.is_owner:
            targets = Targets({*records.seal(key), *unrecorded.get(key, ())}, [key])
            try:
                ended.append((label, await end_in_time(targets)))
            except HostError:
                stuck.extend(targets.survivors())

    async with trio.open_nursery() as nursery:
        for key in records.keys() | unrecorded.keys():
            nursery.start_soon(end, key)
    if stuck:
        raise still_running(stuck)
    return sorted(ended, key=lambda row: row[0].name)


async def _sandboxes_by_key(paths: Paths, keys: Container[str]) -> dict[str, set[Identity]]:
    """The sandboxes of these grants and of this daemon's others, found by their environment.

    This finds those that were started before there were records. A sandbox that lies about it gains
    only another way to be killed.
    """
    found = await trio.to_thread.run_sync(find_sandboxes, GRANT_DIR_VARIABLE)
    ours: defaultdict[str, set[Identity]] = defaultdict(set)
    for directory, roots in found.items():
        folder = Path(directory)
        if folder.name in keys or (folder.parent == paths.grants and folder.name.isalnum()):
            ours[folder.name] |= roots
    return ours


def _label(grant: Grant) -> Label:
    return Label(grant.name, grant.generation, grant.is_owner)
