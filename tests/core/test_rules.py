"""A grant's rules: joined down the lineage, amended while it lives, and never its identity."""

import threading
from pathlib import Path

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from gateway.core.config import Action, Extras, Profile
from gateway.core.errors import Denied, Invalid, NotFound, Refused, Rule
from gateway.core.grants import Amendment
from gateway.core.rules import Rules
from tests.support.agents import acting_as, install_stand_ins, start
from tests.support.clients import Refusal
from tests.support.daemon import eventually

PLACES = st.lists(st.sampled_from(["/a", "/a/b", "/c"]), unique=True).map(tuple)
profiles = st.builds(
    Profile,
    actions=st.sets(st.sampled_from(Action)).map(tuple),
    agent_kinds=st.none() | st.sets(st.sampled_from(["pi", "codex"])).map(tuple),
    mounts=PLACES,
    writable_mounts=PLACES,
    pass_env=st.sets(st.sampled_from(["A", "B"])).map(tuple),
    max_processes=st.integers(16, 99),
    **dict.fromkeys(("network", "git_read_only", "gate_writes", "siblings"), st.booleans()),
)


def rights(rules):
    def reached(folders):
        return {p for p in ("/a", "/a/b", "/c") if any(p.startswith(f) for f in folders)}

    kinds = {"pi", "codex"} if rules.agent_kinds is None else rules.agent_kinds
    flags = {
        "network": rules.network,
        "siblings": rules.siblings,
        "commits": not rules.git_read_only,
        "writes unchecked": not rules.gate_writes,
    }
    return {
        *rules.actions,
        *kinds,
        *rules.pass_env,
        *(("reads", p) for p in reached(rules.mounts + rules.writable_mounts)),
        *(("writes", p) for p in reached(rules.writable_mounts)),
        *(name for name, on in flags.items() if on),
        *range(rules.max_processes),
    }


@given(profiles, profiles)
def test_joined_rules_allow_nothing_that_either_forbids(own, above):
    inner, outer = Rules.of("a", own), Rules.of("b", above)
    assert rights(inner.within(outer)) <= rights(inner) & rights(outer)
    assert rights(inner.within(inner)) == rights(inner)
    assert rights(inner.within(Rules.of("owner", Profile(trusted=True)))) == rights(inner)


def test_a_new_profile_key_renames_no_home_and_splits_no_siblings(unstarted):
    class Later(Profile, frozen=True):
        hosts: tuple[str, ...] = ()

    assert (
        Later().identity() == Profile(max_processes=99).identity() != Later(hosts=("a",)).identity()
    )
    unstarted.configure("[profiles.agent]\nmax_processes = 999")
    unstarted.start().cli("run", "--", "true")
    (home,) = (unstarted.home / "cache/homes").glob("*/run-*")
    assert home.name == "run-7ca6aca26a7a"  # What the first release called it.


async def test_a_denial_says_which_rule_and_whose(core):
    async with core.running():
        parent = await core.grant("parent", write=("src",), agent_kinds=("pi",))
        child = core.dispatcher.authorize(await core.grant("child", parent))
        for ask, subject, rule in [
            (child.require_write, "a", Rule("write", "parent", "write", "a")),
            (
                child.require_read,
                ".env",
                Rule("protected.secrets", None, "read", ".env", "**/.env"),
            ),
            (child.require_kind, "codex", Rule("agent_kinds", "parent", "start", "codex")),
        ]:
            with pytest.raises(Denied) as denial:
                ask(subject)
            assert denial.value.rule == rule


async def test_only_the_owner_amends_and_no_write_slips_under_it(core):
    committing, release, landed = threading.Event(), threading.Event(), []

    def commit(authority):
        with authority.committing("a"):
            committing.set()
            release.wait(30)
            landed.append("a")

    async with core.running():
        grant, narrow = await core.grant("a"), Amendment(write=("src",))
        owner, checked = map(core.dispatcher.authorize, (core.owner, grant))
        for caller, name, changes, error in [
            (checked, "a", narrow, Denied),
            (owner, "b", narrow, NotFound),
            (owner, "owner", narrow, Refused),
            (owner, "a", Amendment(read=("../x",)), Invalid),
        ]:
            with pytest.raises(error):
                await core.registry.amend(caller, name, changes)

        async def amend():
            await core.registry.amend(owner, "a", narrow)
            landed.append("amended")

        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.to_thread.run_sync, commit, checked)
            await trio.to_thread.run_sync(committing.wait)
            before = grant.rules
            nursery.start_soon(amend)
            while grant.rules is before:
                await trio.lowlevel.checkpoint()
            release.set()
        assert landed == ["a", "amended"]
        with pytest.raises(Denied, match="outside what 'a' may write"):
            commit(checked)  # It passed its check under the old rules.


def test_an_amendment_reaches_bindings_children_and_new_sandboxes_and_is_kept(unstarted):
    install_stand_ins(unstarted)
    daemon = unstarted.start()
    for folder in ("src", "docs"):
        (daemon.workspace / folder).mkdir()
    grant = daemon.grant("lead", write=["src/**"])
    pi, lead = daemon.pi(grant), daemon.nebula(grant)
    first, second = (start(lead, name, "pi") for name in ("first", "second"))

    def in_first(script):
        done = lead.call("pane.exec", pane_id=first["pane_id"], argv=["sh", "-c", script])
        return done["success"]

    assert in_first("touch ~/kept && ! touch docs/a")
    with pytest.raises(Refusal, match="out_of_scope"):
        pi.call("write", path="docs/b", content="")
    rule = {"name": "write", "holder": "lead", "operation": "write", "subject": "docs/b"}
    assert daemon.events(outcome="denied")[0]["rule"] == rule
    assert daemon.cli_json("why", "lead", "write", "docs/b", status=1)["denied_by"] == rule

    assert "keeps the mounts" in daemon.cli("amend", "lead", "--write", "docs/**").stderr
    assert pi.call("write", path="docs/b", content="")["created"]
    assert daemon.events(event="grant.amended", grant="lead", write=["docs/**"])
    daemon.kill()
    daemon.start()
    assert in_first("test -e ~/kept && touch docs/a && ! touch src/a")
    sibling = acting_as(lead, first)
    assert second["pane_id"] in sibling.panes()
    daemon.cli("amend", "second", "--read", "docs/**")  # It could have the wider one act for it.
    assert second["pane_id"] not in sibling.panes()


def test_amending_what_is_read_narrows_writing_as_granting_does(daemon):
    daemon.grant("a")
    assert daemon.cli_json("amend", "a", "--read", "src/**")["write"] == ["src/**"]
    assert daemon.cli_json("amend", "a", "--read", "**")["write"] == ["src/**"]


def test_a_pane_that_waited_for_its_turn_starts_as_amended(daemon):
    (daemon.workspace / "src").mkdir()
    owner, grant = daemon.nebula(), daemon.grant("a")
    first, nebula = owner.new_pane(), daemon.nebula(grant)
    with daemon.tmux_stopped():
        ahead = owner.begin("pane.zoom", pane_id=first, zoomed=False)
        opening = nebula.begin("tab.new")
        eventually(Path(grant["control_socket"]).with_name("gitconfig").exists)  # It is planned.
        daemon.cli("amend", "a", "--write", "src/**")
    owner.finish(ahead)
    pane = nebula.finish(opening)["action"]["pane_id"]
    nebula.call("pane.run", pane_id=pane, command="touch src/made made")
    assert list(daemon.workspace.rglob("made")) == [daemon.workspace / "src/made"]


def test_a_later_host_option_outranks_an_earlier_allow():
    merged = Amendment(extras=Extras(hosts=("!x.test",))).applied_to(Amendment(hosts=("x.test",)))
    assert merged.applied_to(Profile()).hosts[-1] == "!x.test"
