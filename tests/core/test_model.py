"""Random grants, endings, restarts and calls on every plane, against a model of docs/grants.md.

The model imports nothing from `gateway.core`. A call must succeed exactly when the model allows it.
For a longer run: `GATEWAYD_MODEL_SEEDS="2 3 4" GATEWAYD_MODEL_ROUNDS=5 pytest THIS_FILE`.
"""

import os
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from math import inf

import msgspec
import pytest

from gateway.client import AdminClient, ClientError
from tests.support.clients import Closed, Ee, Nebula, Pi, Refusal
from tests.support.daemon import eventually

SEEDS = os.environ.get("GATEWAYD_MODEL_SEEDS", "1").split()
ROUNDS = int(os.environ.get("GATEWAYD_MODEL_ROUNDS", "1"))
CONFIG = """
[profiles.scribe]
actions = ["files.read", "files.write", "memory.write", "terminal"]
write = ["docs"]
siblings = false
[kinds.quiet]
command = ["sleep", "3600"]
"""
EVERYTHING = {"files.read", "files.write", "memory.read", "memory.write", "terminal"}
PROFILES = {  # The actions, and the write globs if it has its own.
    "agent": (EVERYTHING, None),
    "trusted": (EVERYTHING, None),
    "reviewer": ({"files.read", "memory.read"}, []),
    "scribe": (EVERYTHING - {"memory.read"}, ["docs"]),
}
SECRETS, RUN_BY_OTHERS = {".env", "src/id_rsa"}, {".envrc", ".git/description"}
FILES = sorted({"a.md", ".env.example", "docs/b.md", "src/c.py"} | SECRETS | RUN_BY_OTHERS)
GLOBS = {  # Spelled out, so that no matcher is shared with the daemon.
    "**": set(FILES),
    "docs": {"docs/b.md"},
    "src/**": {"src/c.py", "src/id_rsa"},
    "*.md": {"a.md"},
    "**/*.md": {"a.md", "docs/b.md"},
    "{docs,src}/**": {"docs/b.md", "src/c.py", "src/id_rsa"},
}
WHOLE_FOLDERS = ["**", "docs", "src/**", "{docs,src}/**"]
NAMES = "abcde"
FAILURES = (Refusal, ClientError, Closed, ConnectionError, FileNotFoundError)


def covers(globs, path):
    hits = {glob.startswith("!") for glob in globs if path in GLOBS[glob.lstrip("!")]}
    return hits == {False}


@dataclass(eq=False)
class Grant:
    name: str
    workspace: object
    parent: "Grant | None"
    profile: str
    read: list
    write: list
    access: dict = field(repr=False)
    is_agent: bool = False
    ended: bool = False
    expiry: tuple = (inf, inf)  # The daemon read its clock between these two.
    panes: list = field(default_factory=list)
    unspent: list = field(default_factory=list, repr=False)
    spent: list = field(default_factory=list, repr=False)
    connections: dict = field(default_factory=dict, repr=False)

    @property
    def lineage(self):
        return [self, *(self.parent.lineage if self.parent else [])]

    @property
    def live(self):
        return not any(grant.ended for grant in self.lineage)

    def may(self, action):
        return self.live and all(action in PROFILES[g.profile][0] for g in self.lineage)

    def may_touch(self, operation, path):
        protected = SECRETS | RUN_BY_OTHERS if operation == "write" else SECRETS
        return self.may(f"files.{operation}") and all(
            covers(getattr(g, operation), path)
            and (g.profile == "trusted" or path not in protected)
            for g in self.lineage
        )

    def may_launch(self):
        """A sandbox can be given only whole folders."""
        mountable = all(glob in WHOLE_FOLDERS for glob in self.read + self.write)
        return self.may("terminal") and (mountable or self.profile == "trusted")

    def may_drive(self, holder):
        return self.may("terminal") and holder.live and self in holder.lineage

    def may_watch(self, holder):
        """Siblings see all of each other's own panes, but not those of each other's children."""
        mine, theirs = ((g.parent, g.profile, g.read, g.write) for g in (self, holder))
        siblings = self.is_agent and holder.is_agent and mine == theirs
        siblings = siblings and self.profile != "scribe" and self.live and holder.live
        return self.may_drive(holder) or siblings


class Run:
    def __init__(self, daemon, seed):
        self.daemon, self.random = daemon, random.Random(seed)
        self.grants, self.generations, self.seen = [], Counter(), Counter()
        for workspace in (daemon.workspace, daemon.make_repository(daemon.base / "other")):
            for path in FILES:
                (workspace / path).parent.mkdir(exist_ok=True)
                (workspace / path).write_text("text")
            daemon.admin().call("workspace.add", {"path": str(workspace)}, object)
            access = daemon.owner(workspace)
            self.add(Grant("owner", workspace, None, "trusted", ["**"], ["**"], access))
        self.owners = list(self.grants)

    def check(self, label, grant, allowed, call):
        """The result of `call`, or None if it failed. While a grant expires, either is right."""
        earliest, latest = min(g.expiry for g in grant.lineage)
        allowed = allowed and time.time() < latest
        try:
            result = call()
        except FAILURES as error:
            assert not allowed or time.time() >= earliest, f"{label} failed: {error!r}, {grant}"
            self.seen[label, False] += 1
            return None
        assert allowed, f"{label} was allowed: {grant}"
        self.seen[label, True] += 1
        return result

    def pick(self, wanted=lambda grant: True):
        """Ended grants pile up, so most picks are from the live ones."""
        pool = [grant for grant in self.grants if wanted(grant)] or self.owners
        live = [grant for grant in pool if grant.live]
        return self.random.choice(live if live and self.random.random() < 0.8 else pool)

    def named(self, workspace, name):
        same = (g for g in self.grants if (g.workspace, g.name) == (workspace, name))
        return next((grant for grant in same if grant.live), None)

    def control(self, grant, method, **params):
        client = AdminClient(grant.workspace, socket=grant.access["control_socket"])
        return client.call_here(method, params, object)

    def add(self, grant):
        key = grant.workspace, grant.name
        assert grant.access["generation"] > self.generations[key]  # A failed start may use one up.
        self.generations[key] = grant.access["generation"]
        self.grants.append(grant)
        self.fetch_handle(grant)
        return grant

    def fetch_handle(self, grant):
        """One is kept in hand, to be tried after a restart or the grant's end."""
        if made := self.check(
            "descriptor", grant, grant.live, lambda: self.control(grant, "descriptor")
        ):
            grant.unspent.append(made)

    def hang_up(self, grant):
        while grant.connections:
            grant.connections.popitem()[1].close()

    # Steps that change the model.

    def globs(self, for_terminals):
        if for_terminals:
            return self.random.sample(WHOLE_FOLDERS, self.random.choice([0, 1, 2]))
        chosen = self.random.sample(sorted(GLOBS), self.random.choice([0, 0, 1, 2]))
        return chosen + ["!docs"] * (bool(chosen) and self.random.random() < 0.3)

    def grant(self, profile=None, ttl=None):
        owner, name = self.random.choice(self.owners), self.random.choice(NAMES)
        read, write = (self.globs(for_terminals=profile is not None) for _ in "rw")
        profile = profile or self.random.choice(sorted(PROFILES))
        ttl = ttl or self.random.choice([None, 86400])
        earlier, before = self.named(owner.workspace, name), time.time()
        access = self.daemon.grant(
            name, owner.workspace, profile=profile, read=read, write=write, ttl_seconds=ttl,
            replace=True,
        )  # fmt: skip
        read, own = read or ["**"], PROFILES[profile][1]
        write = write or (read if own is None else own)
        grant = Grant(name, owner.workspace, owner, profile, read, write, access)
        if ttl:
            grant.expiry = (before + ttl, time.time() + ttl)
        if earlier:
            self.end(earlier, "replaced")
        return self.add(grant)

    def start_agent(self, parent=None, name=None, profile=None):
        parent = parent or self.pick()
        name = name or self.random.choice([*NAMES, *"fghijklm"])
        profile = profile or self.random.choice([parent.profile] * 3 + ["agent", "trusted"])
        allowed = parent.may_launch() and not self.named(parent.workspace, name)
        allowed = allowed and (not parent.parent or profile == parent.profile)
        nebula, sockets = Nebula(parent.access["nebula"]), "run/*/*/control.sock"
        before = set(self.daemon.home.glob(sockets))

        def start():
            started = nebula.call("agent.start", name=name, kind="quiet", profile=profile)
            for socket in set(self.daemon.home.glob(sockets)) - before:
                access = AdminClient(socket=socket).access()
                return started["action"]["pane_id"], msgspec.to_builtins(access)
            raise Closed  # It has expired already.

        if started := self.check("agent.start", parent, allowed, start):
            pane, access = started
            globs = (parent.read, parent.write)  # The owner's are those of the profiles asked for.
            child = Grant(
                name, parent.workspace, parent, profile, *globs, access, True, panes=[pane]
            )
            return self.add(child)
        return None

    def start_family(self):
        """Two siblings and a grandchild, which chance alone seldom makes."""
        parent = self.grant(self.random.choice(["agent", "agent", "scribe"]))
        first, second = (self.start_agent(parent, self.new_name(), parent.profile) for _ in "12")
        family = [parent, first, second, self.start_agent(first, self.new_name(), parent.profile)]
        for grant in family:
            self.snapshot(grant)
            for other in family[1:]:
                self.read_pane(grant, other)
                self.type_in_pane(grant, other)
        self.revoke(second, first)
        self.revoke(family[3], first)
        self.revoke(*self.random.choice([(parent, first), (parent.parent, parent)]))

    def new_name(self):
        return f"n{self.random.getrandbits(32)}"

    def open_pane(self):
        grant = self.pick()
        nebula = Nebula(grant.access["nebula"])
        if (pane := self.check("tab.new", grant, grant.may_launch(), nebula.new_pane)) is not None:
            grant.panes.append(pane)

    def revoke(self, caller=None, victim=None):
        victim = victim or self.pick(lambda grant: grant.parent)
        caller = caller or self.random.choice([self.pick(), victim, *victim.lineage[1:] * 3])
        target = self.named(caller.workspace, victim.name)
        allowed = caller.live and target and caller in target.lineage[1:]
        if self.check(
            "revoke", caller, allowed, lambda: self.control(caller, "revoke", name=victim.name)
        ):
            self.end(target, "revoked")

    def expire(self, meanwhile=lambda: None):
        grant = self.grant("agent", ttl=2)
        self.call_all(grant)
        if child := self.start_agent(grant, self.new_name(), "agent"):
            self.call_all(child)
        meanwhile()
        time.sleep(max(0, grant.expiry[1] - time.time()))
        self.end(grant, "expired")
        # No reply says when an expiry has closed the panes.
        kept = {pane for other in self.grants if other.live for pane in other.panes}
        eventually(lambda: set(Nebula(grant.parent.access["nebula"]).panes()) <= kept)

    def end(self, grant, how):
        family = [other for other in self.grants if other.live and grant in other.lineage]
        grant.ended = True
        self.seen[how] += 1
        for member in family:
            self.call_all(member)

    def restart(self, end):
        end()
        self.daemon.start()
        for grant in self.grants:
            self.hang_up(grant)
        for grant in self.grants[-25:]:
            for call in (self.spent_handle, self.read_file, self.snapshot, self.list_memories):
                call(grant)

    def stop(self):
        self.restart(self.daemon.stop)

    def kill(self):
        self.expire(meanwhile=lambda: self.restart(self.daemon.kill))

    # Calls. Connections are kept, so that an ending meets them open.

    def pi(self, grant):
        if "pi" not in grant.connections:
            if not grant.unspent:
                raise Closed
            grant.spent.append(grant.unspent.pop())
            grant.connections["pi"] = self.daemon.pi({"pi": grant.spent[-1]})
            self.fetch_handle(grant)
        return grant.connections["pi"]

    def ee(self, grant):
        if "ee" not in grant.connections:
            grant.connections["ee"] = Ee(grant.access["ee"])
        return grant.connections["ee"]

    def spent_handle(self, grant):
        if grant.spent:
            self.hang_up(grant)
            descriptor = self.random.choice(grant.spent)
            self.check("second bind", grant, False, lambda: Pi(descriptor).close())

    def read_file(self, grant):
        path, operation = self.random.choice(FILES), self.random.choice(["read", "stat"])
        allowed = grant.may_touch("read", path)
        read = self.check("read", grant, allowed, lambda: self.pi(grant).call(operation, path=path))
        if read and operation == "read":
            assert read["content"] == (grant.workspace / path).read_text()

    def write_file(self, grant):
        path, text = self.random.choice(FILES), f"text {self.random.random()}"
        before, allowed = (grant.workspace / path).read_text(), grant.may_touch("write", path)
        done = self.check(
            "write", grant, allowed, lambda: self.pi(grant).call("write", path=path, content=text)
        )
        expected = [text] if done else [before, text] if allowed else [before]
        assert (grant.workspace / path).read_text() in expected

    def search_files(self, grant):
        readable = {p for p in FILES if grant.may_touch("read", p) and not p.startswith(".git/")}
        if found := self.check(
            "search",
            grant,
            grant.may("files.read"),
            lambda: self.pi(grant).call("search", path=".", query="text"),
        ):
            assert {match["path"] for match in found["matches"]} == readable, grant

    def use_memory(self, grant):
        workspace = self.random.choice([grant, grant, *self.owners]).workspace
        action, method, params = self.random.choice(
            [
                ("memory.write", "write", {"content": f"note {self.random.random()}"}),
                ("memory.read", "context", {"task": "note"}),
            ]
        )

        def call():
            client = self.ee(grant)
            client.workspace = str(workspace)
            return client.call(method, **params)

        self.check(action, grant, grant.may(action) and workspace == grant.workspace, call)

    def snapshot(self, grant):
        nebula = Nebula(grant.access["nebula"])
        panes = self.check("snapshot", grant, grant.may("terminal"), nebula.panes)
        if panes is not None:
            known = [(holder, pane) for holder in self.grants for pane in holder.panes]
            visible = {pane for holder, pane in known if grant.may_watch(holder)}
            expiring = {p for g, p in known if min(a.expiry for a in g.lineage)[0] <= time.time()}
            assert visible - expiring <= set(panes) <= visible, grant

    def on_pane(self, grant, holder, method, **params):
        holder = holder or self.pick(lambda other: other.panes and other.expiry[1] > time.time())
        expiring = holder.live and min(g.expiry for g in holder.lineage)[0] < time.time() + 3600
        if holder.panes and not expiring:
            pane, nebula = self.random.choice(holder.panes), Nebula(grant.access["nebula"])
            reads = method == "pane.read"
            allowed = grant.may_watch(holder) if reads else grant.may_drive(holder)
            self.check(method, grant, allowed, lambda: nebula.call(method, pane_id=pane, **params))

    def read_pane(self, grant, holder=None):
        self.on_pane(grant, holder, "pane.read")

    def type_in_pane(self, grant, holder=None):
        self.on_pane(grant, holder, "pane.send_key", key="left")

    def list_memories(self, grant):
        params = {"kinds": [], "limit": 1, "forgotten": self.random.random() < 0.3}
        allowed = grant.may("memory.read") and not (params["forgotten"] and grant.parent)
        self.check(
            "memory.list", grant, allowed, lambda: self.control(grant, "memory.list", **params)
        )

    def widen(self, grant):
        if grant.parent:
            params = {"name": grant.name, "profile": "trusted", "replace": True}
            self.check("grant", grant, False, lambda: self.control(grant, "grant", **params))

    def call_all(self, grant=None):
        grant = grant or self.pick()
        files = [self.read_file, self.write_file, self.search_files]
        panes = [self.snapshot, self.read_pane, self.type_in_pane]
        for call in (*files, *panes, self.use_memory, self.list_memories, self.widen):
            call(grant)

    def play(self):
        """Shuffled rather than drawn, so that every round has every kind of step."""
        steps = [self.grant] * 14 + [self.start_agent] * 6 + [self.revoke] * 6
        steps += [self.call_all] * 40 + [self.open_pane] * 3
        steps += [self.start_family, self.expire]
        self.random.shuffle(steps)
        for restart in (self.stop, self.kill):
            steps.insert(self.random.randrange(len(steps) // 2, len(steps)), restart)
        for step in steps:
            step()


@pytest.mark.timeout(120 * ROUNDS)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_call_succeeds_exactly_when_the_model_allows_it(unstarted, seed):
    unstarted.configure(CONFIG)
    run = Run(unstarted.start(), seed)
    try:
        for _ in range(ROUNDS):
            run.play()
    finally:
        for grant in run.grants:
            run.hang_up(grant)
    print(f"seed {seed}: {run.seen}")
    calls = "read write search memory.read memory.write memory.list snapshot pane.read"
    for label in [*calls.split(), "pane.send_key", "agent.start", "revoke"]:
        assert run.seen[label, True] and run.seen[label, False], label
    assert all(
        run.seen[what] for what in ("revoked", "replaced", "expired", ("second bind", False))
    )
