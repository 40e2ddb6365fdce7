import errno
import os
import shutil
import sqlite3
import subprocess
import threading
from collections import Counter
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing
from trio.testing import wait_all_tasks_blocked

from gateway.client.log import read_events
from gateway.core.config import Action, Profile
from gateway.core.errors import Denied, Ended, Invalid, Refused, StorageError
from gateway.core.methods import Effect, MethodTable, Who
from gateway.core.registry import MAX_DEPTH, GrantObserver, NewGrant
from gateway.services.grant_processes import open_grant_processes
from gateway.system import libc
from gateway.system.peers import Peer

METHODS = MethodTable()


@METHODS.add("nothing", Who.ANY_GRANT, Effect.READS)
async def nothing(context, params: None) -> None:
    pass


@asynccontextmanager
async def following(core, follower):
    with core.registry.observed_by(follower):
        yield


def call(core):
    return core.dispatcher.call("pi", Peer(core.dispatcher.uid, 1))


async def test_a_generation_is_never_reused(core):
    async with core.running():
        first, second = await core.grant("a"), await core.grant("a")
        assert (first.generation, second.generation, first.ended) == (1, 2, "replaced")
        assert not first.directory.path.exists()
        with pytest.raises(Denied, match=r"generation 1 .* replaced"):
            core.dispatcher.authorize(first)
        assert (await core.grant("b")).generation == 1
        await core.registry.end(core.owner, "revoked")
    async with core.running():
        await core.grant("a")
        assert core.live() == {"owner": 2, "a": 3}


async def test_a_child_passes_every_ancestors_rules_and_ends_with_them(core):
    async with core.running():
        files = (Action.FILES_READ, Action.FILES_WRITE)
        parent = await core.grant("parent", actions=files, write=("src",))
        child = await core.grant("child", parent, trusted=True, write=("**/*.py",))
        other = await core.grant("other")
        authority = core.dispatcher.authorize(child)
        authority.require_write("src/a.py")
        for path, holder in (("a.py", "parent"), ("src/a.md", "child")):
            with pytest.raises(Denied, match=f"'{holder}' may write"):
                authority.require_write(path)
        with pytest.raises(Denied, match="'parent' may not use terminal"):
            authority.require(Action.TERMINAL)
        assert not authority.can_read(".env")
        for name in ("parent", "child", "other", "owner"):
            with pytest.raises(Denied, match="is taken"):
                await core.grant(name, child)
        assert await core.registry.end(parent, "revoked") == {"grants": 2}
        assert (child.ended, other.ended) == ("revoked", None)
        with pytest.raises(Denied):
            await core.grant("orphan", parent)
    async with core.running():
        assert core.live() == {"owner": 1, "other": 1}


async def test_names_and_depth_are_limited(core):
    async with core.running():
        for name in ("", " a", "a\nb", "\x1b[2J", "é" * 33):
            with pytest.raises(Invalid):
                await core.grant(name)
        grant = core.owner
        for depth in range(1, MAX_DEPTH):
            grant = await core.grant(f"g{depth}", grant)
        with pytest.raises(Refused, match="nest"):
            await core.grant("last", grant)


async def test_expiry_follows_the_wall_clock(core):
    async with core.running():
        await core.grant("later", ttl=7200)
        soon = await core.grant("soon", ttl=60)
        child = await core.grant("child", soon, ttl=9999)
        core.clock.advance(59)
        await wait_all_tasks_blocked()
        authority = core.dispatcher.authorize(child)
        core.clock.advance(1)
        with pytest.raises(Denied, match="expired"):  # Even before the timer has run.
            core.dispatcher.authorize(child)
        with pytest.raises(Denied, match="expired"), authority.committing():
            pass
        await soon.closed.wait()
        assert core.live() == {"owner": 1, "later": 1}
    core.clock.advance(7200)
    async with core.running():
        assert core.live() == {"owner": 1}


async def test_revoke_cancels_calls_and_outlasts_a_commit_and_its_own_caller(core):
    committing, release = threading.Event(), threading.Event()

    def commit(authority):
        with authority.committing():
            committing.set()
            release.wait(30)

    async def request():
        with pytest.raises(Ended), grant.hold("test"), call(core) as current:
            current.admit(METHODS["nothing"], grant, None)
            await trio.to_thread.run_sync(commit, core.dispatcher.authorize(grant))
            await trio.sleep_forever()

    async with core.running():
        grant = await core.grant("a")
        core.nursery.start_soon(request)
        await trio.to_thread.run_sync(committing.wait)
        with trio.move_on_after(0.1) as impatient:
            await core.registry.end(grant, "revoked")
        assert impatient.cancelled_caught
        release.set()
        await grant.closed.wait()
    (event,) = (e for e in read_events(core.paths.log_file) if e["event"] == "request")
    assert (event["outcome"], event["reason"]) == ("cancelled", "grant_revoked")


async def test_an_ending_that_the_store_refused_is_reported_and_written_later(core):
    async with core.running():
        grant = await core.grant("a")
        db = sqlite3.connect(core.paths.state / "state.db", isolation_level=None)
        db.execute("CREATE TRIGGER t BEFORE UPDATE ON grants BEGIN SELECT RAISE(FAIL, 'no'); END")
        with pytest.raises(StorageError, match="would return after a restart"):
            await core.registry.end(grant, "revoked")
        db.execute("DROP TRIGGER t")
        db.close()
        await core.grant("a")
    async with core.running():
        assert [g.generation for g in core.registry.grants() if g.name == "a"] == [2]


async def test_tokens_and_spent_handles_outlive_a_reboot(core):
    async with core.running():
        credentials, grant = core.registry.credentials, await core.grant("a")
        token, handle = credentials.token_of(grant), await credentials.mint_handle(grant, b"")
        await credentials.spend_handle(handle)
    shutil.rmtree(core.paths.runtime)
    async with core.running():
        credentials = core.registry.credentials
        for secret in (token, grant.directory.token_file.read_text().strip()):
            assert (await credentials.grant_for_token(call(core), secret)).name == "a"
        with pytest.raises(Denied, match="bound before"):
            await credentials.spend_handle(handle)
        with pytest.raises(Denied, match="no grant has"):
            await credentials.grant_for_token(call(core), handle)
        for uid in (None, core.dispatcher.uid + 1):
            with pytest.raises(Denied, match="does not own"):
                await credentials.grant_for_token(
                    core.dispatcher.call("nebula", Peer(uid, 1)), token
                )


async def test_an_ended_grant_has_no_token_to_give(core):
    async with core.running():
        grant = await core.grant("a")
        await core.registry.end(grant, "revoked")
        with pytest.raises(Denied, match="revoked"):
            core.registry.credentials.token_of(grant)


async def test_a_slow_ending_holds_up_only_its_own_name(core):
    released = trio.Event()

    class Slow(GrantObserver):
        async def release(self, grant):
            await released.wait()

    async with core.running():
        first = await core.grant("slow")
        async with following(core, Slow()), trio.open_nursery() as nursery:
            nursery.start_soon(core.grant, "slow")
            nursery.start_soon(core.grant, "slow")
            await wait_all_tasks_blocked()
            assert first.ended == "replaced"
            await core.grant("other")
            assert core.live() == {"owner": 1, "other": 1}
            released.set()
        assert core.live() == {"owner": 1, "other": 1, "slow": 3}


async def test_grants_made_at_once_keep_to_the_limit(core, monkeypatch):
    monkeypatch.setattr("gateway.core.registry.MAX_GRANTS", 5)
    refused = []

    async def ask(name):
        try:
            await core.grant(name)
        except Refused as error:
            refused.append(error.reason)

    async with core.running():
        async with trio.open_nursery() as nursery:
            for number in range(10):
                nursery.start_soon(ask, f"g{number}")
        assert (len(core.live()), refused) == (5, ["too_many_grants"] * 6)


async def test_a_grant_that_is_being_replaced_takes_one_place(core, monkeypatch):
    monkeypatch.setattr("gateway.core.registry.MAX_GRANTS", 3)
    async with core.running(), trio.open_nursery() as nursery:
        earlier = await core.grant("a")
        with earlier.commit_lock:  # Its ending waits for this.
            nursery.start_soon(core.grant, "a")
            await trio.testing.wait_all_tasks_blocked()
            await core.grant("b")
            with pytest.raises(Refused, match="at most 3 grants"):
                await core.grant("c")


async def test_at_the_limit_of_handles_only_spent_ones_are_forgotten(core, monkeypatch):
    monkeypatch.setattr("gateway.core.state.MAX_HANDLES", 2)
    async with core.running():
        credentials, grant = core.registry.credentials, await core.grant("a")
        spent, kept = [await credentials.mint_handle(grant, b"") for _ in range(2)]
        with pytest.raises(Refused, match="at most 2 descriptors"):
            await credentials.mint_handle(grant, b"")
        await credentials.mint_handle(core.owner, b"")
        await credentials.spend_handle(spent)
        await credentials.mint_handle(grant, b"")
        with pytest.raises(Denied, match="no grant has"):
            await credentials.grant_for_handle(call(core), spent)
        await credentials.spend_handle(kept)


@pytest.fixture
def sleeper():
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as process:
        yield process
        process.kill()


async def test_a_revoke_needs_no_shared_thread_and_no_turn_at_the_store(core, sleeper):
    release = threading.Event()
    async with core.running(), open_grant_processes(core.paths, core.registry, None) as processes:
        grant = await core.grant("a")
        processes.add(grant, sleeper.pid)
        pool = trio.to_thread.current_default_thread_limiter()
        async with trio.open_nursery() as nursery, core.state._db._limiter:
            for _ in range(int(pool.total_tokens)):
                nursery.start_soon(trio.to_thread.run_sync, release.wait)
            await wait_all_tasks_blocked()
            assert pool.available_tokens == 0
            try:
                assert await core.registry.end(grant, "revoked") == {"grants": 1, "processes": 1}
            finally:
                release.set()
    assert sleeper.wait(20) == -9


async def test_an_end_that_is_not_confirmed_fails_and_says_what_runs(core, sleeper, monkeypatch):
    def not_permitted(*_):
        raise PermissionError

    monkeypatch.setattr("gateway.core.registry.END_SECONDS", 0.3)
    monkeypatch.setattr(libc, "pidfd_send_signal", not_permitted)  # As for what sudo has started.
    async with core.running(), open_grant_processes(core.paths, core.registry, None) as processes:
        grant = await core.grant("a")
        processes.add(await core.grant("child", grant), sleeper.pid)
        for attempt in (core.registry.end(grant, "revoked"), core.grant("a")):
            with pytest.raises(Refused, match=rf"Still running: .* \(pid {sleeper.pid}\)"):
                await attempt
        assert [ending.name for ending in core.registry.ending_grants()] == ["a", "child"]
        sleeper.kill()
        await grant.closed.wait()


async def test_a_kill_that_fails_is_tried_again(core, monkeypatch):
    attempts = []

    class ShortOfDescriptors(GrantObserver):
        async def kill(self, grants):
            attempts.append(grants)
            if len(attempts) == 1:
                raise OSError(errno.EMFILE, "too many open files")
            return Counter(processes=1)

    monkeypatch.setattr("gateway.core.registry._KILL_RETRY_SECONDS", 0)
    async with core.running(), following(core, ShortOfDescriptors()):
        assert (await core.registry.end(await core.grant("a"), "revoked"))["processes"] == 1


async def test_a_folder_that_cannot_be_a_workspace(core):
    odd = core.workspace / os.fsdecode(b"caf\xe9")
    odd.mkdir()
    async with core.running():
        with pytest.raises(Invalid, match="must be UTF-8"):
            await core.registry.add_workspace(str(odd))
        gone = NewGrant("a", "test", Profile(), str(core.workspace / "gone"))
        with pytest.raises(FileNotFoundError):
            await core.registry.grant(core.dispatcher.authorize(core.owner), gone)
        assert core.live() == {"owner": 1}


@pytest.mark.parametrize("fault", ["not stored", "not opened", "expired"])
async def test_a_grant_that_fails_half_made_leaves_nothing(core, monkeypatch, fault):
    class Opener(GrantObserver):
        def opened(self, grant):
            if grant.name == "a" and fault == "not opened":
                raise OSError(errno.EMFILE, "no socket")
            if grant.name == "a":
                core.clock.time += 60

    async def refuse(*_):
        raise OSError(errno.ENOSPC, "no room")

    (core.workspace / "tree").mkdir()
    new = NewGrant("a", "test", Profile(), str(core.workspace / "tree"), ttl=10)
    async with core.running(), following(core, Opener()):
        if fault == "not stored":
            monkeypatch.setattr(core.state, "add_grant", refuse)
        with pytest.raises(Denied if fault == "expired" else OSError):
            await core.registry.grant(core.dispatcher.authorize(core.owner), new)
        if ending := core.registry.by_name(core.owner, "a"):
            await ending.closed.wait()
        held = {os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")}
        assert new.root not in held and os.listdir(core.paths.grants) == [core.owner.record.key]
    core.clock.time = 1000
    async with core.running():
        assert core.live() == {"owner": 1}


async def test_a_second_revoke_gets_the_result_of_the_first(core):
    async with core.running():
        grant = await core.grant("a")
        core.registry.begin_ending(grant, "revoked")
        assert await core.registry.end(grant, "revoked") == {"grants": 1}
