"""Random grants, endings, restarts and calls, against a model of docs/reference/grants.md.

The model imports nothing from `gateway.core`. For each call it says exactly what the reply's code
must be, and what the log's event must say.
For a longer run: `GATEWAYD_MODEL_SEEDS="2 3 4" GATEWAYD_MODEL_ROUNDS=5 pytest THIS_FILE`.
"""

import json
import os
import random
import socket
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

import msgspec
import pytest

from gateway.client import AdminClient, ClientError
from tests.support.clients import Closed, Ee, Nebula, Refusal
from tests.support.daemon import eventually

SEEDS = os.environ.get("GATEWAYD_MODEL_SEEDS", "1").split()
ROUNDS = int(os.environ.get("GATEWAYD_MODEL_ROUNDS", "1"))
CONFIG = """
[log]
max_bytes = 1_000_000_000
[profiles.scribe]
actions = ["files.read", "files.write", "memory.write", "terminal"]
write = ["docs"]
siblings = false
[profiles.fenced]
hosts = ["a.test"]
ask = false
[kinds.quiet]
command = ["sleep", "3600"]
resume = ["{id}"]
"""
EVERYTHING = {"files.read", "files.write", "memory.read", "memory.write", "terminal"}
PROFILES = {  # The actions, and the write globs if it has its own.
    "agent": (EVERYTHING, None),
    "fenced": (EVERYTHING, None),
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
# No name is looked up: only what the model takes for refused, and our own port, is connected to.
_UNHEARD_PORT = socket.socket()
_UNHEARD_PORT.bind(("127.0.0.1", 0))
CLOSED = f"127.0.0.1:{_UNHEARD_PORT.getsockname()[1]}"
HOST_RULES = {  # What each allows, and what more it refuses when it is denied.
    "a.test": ({"a.test:443"}, {"a.test:22"}),
    "a.test:22": ({"a.test:22"}, set()),
    "*.a.test": ({"any.a.test:443", "b.a.test:443"}, set()),
    "b.a.test": ({"b.a.test:443"}, set()),
    CLOSED: ({CLOSED}, set()),
}
TARGETS = sorted({target for allowed, _ in HOST_RULES.values() for target in allowed})
CONNECT = r"""exec 3<>/dev/tcp/127.0.0.1/1023
printf 'CONNECT %s HTTP/1.0\r\n\r\n' $0 >&3; head -1 <&3"""


class Fate(NamedTuple):
    """What becomes of a call: the log's outcome and reason, if there is an event at all."""

    outcome: str | None
    reason: str | None = None


OK, UNHEARD = Fate("ok"), Fate(None)  # The latter finds its socket gone, or its connection closed.


def denied(reason):
    return Fate("denied", reason)


def failed(reason):
    return Fate("error", reason)


def code_for(plane, fate):
    """How each protocol tells its client."""
    if fate == OK:
        return None
    if fate == UNHEARD or fate.reason.startswith("grant_") or fate.reason == "handle_spent":
        return "silence"
    return "daemon_method_unauthorized" if plane == "ee" else fate.reason


class TooLate(Exception):
    """A grant expired under a call, so the model cannot say what was right."""


def covers(globs, path):
    hits = {glob.startswith("!") for glob in globs if path in GLOBS[glob.lstrip("!")]}
    return hits == {False}


@dataclass(eq=False)
class Grant:
    """Each question that is about a call gives its `Fate` if that is not OK, and else None."""

    name: str
    workspace: object
    parent: "Grant | None"
    profile: str
    read: list
    write: list
    access: dict = field(repr=False)
    is_agent: bool = False
    ended: str | None = None
    own_pane: int | None = None  # An agent's.
    panes: list = field(default_factory=list)
    hosts: list = field(default_factory=list)  # What was allowed or denied it; an owner's for all.
    unspent: list = field(default_factory=list, repr=False)
    spent: list = field(default_factory=list, repr=False)
    connections: dict = field(default_factory=dict, repr=False)

    @property
    def lineage(self):
        return [self, *(self.parent.lineage if self.parent else [])]

    @property
    def root(self):
        return type(self.workspace)(self.access["root"])

    @property
    def files(self):
        """A worktree's `.git` is no folder."""
        return [p for p in FILES if self.root == self.workspace or not p.startswith(".git/")]

    @property
    def socket_is_gone(self):
        return UNHEARD if self.ended else None

    def lacks(self, action):
        if self.ended:
            return denied(f"grant_{self.ended}")
        if any(action not in PROFILES[g.profile][0] for g in self.lineage):
            return denied("action_not_allowed")
        return None

    def cannot_touch(self, operation, path):
        protected = SECRETS | RUN_BY_OTHERS if operation == "write" else SECRETS
        if lacking := self.lacks(f"files.{operation}"):
            return lacking
        if not all(covers(getattr(g, operation), path) for g in self.lineage):
            return denied("out_of_scope")
        return denied("protected_path") if path in protected and self.profile != "trusted" else None

    def cannot_reach(self, target):
        """Each ancestor must allow it. Each has the amendments of those above, and then its own."""
        if self.profile != "fenced":
            return None
        verdicts, verdict = [], "out_of_scope"
        for grant in reversed(self.lineage):
            for rule, allows in grant.hosts if grant.parent else [*grant.hosts, ("a.test", True)]:
                allowed, also_refused = HOST_RULES[rule]
                if target in allowed or (target in also_refused and not allows):
                    verdict = None if allows else "host_denied"
            verdicts += [verdict] if grant.parent else []
        worst = [word for word in ("host_denied", "out_of_scope") if word in verdicts]
        return denied(worst[0]) if worst else None

    def cannot_launch(self):
        """A sandbox can be given only whole folders."""
        mountable = all(
            all(glob in WHOLE_FOLDERS for glob in globs)
            or ("**" in globs and not any(glob.startswith("!") for glob in globs))
            for globs in (self.read, self.write)
        )
        return None if mountable or self.profile == "trusted" else denied("globs_not_subtrees")

    def cannot_fork(self):
        whole = "**" in self.read and "**" in self.write
        return None if whole or self.profile == "trusted" else denied("out_of_scope")

    def cannot_drive(self, holder):
        if holder.ended:
            return failed("target_not_found")
        return None if self in holder.lineage else denied("target_not_found")

    def cannot_watch(self, holder):
        """Siblings see all of each other's own panes, but not those of each other's children."""
        mine, theirs = ((g.parent, g.profile) for g in (self, holder))
        siblings = self.is_agent and holder.is_agent and mine == theirs and self.profile != "scribe"
        return None if siblings and not holder.ended else self.cannot_drive(holder)


class Run:
    def __init__(self, daemon, seed, log):
        self.daemon, self.random, self.log = daemon, random.Random(seed), log
        self.grants, self.generations, self.seen = [], Counter(), Counter()
        self.expiry = inf  # From then on a grant may have expired that the model thinks live.
        for workspace in (daemon.workspace, daemon.make_repository(daemon.base / "other")):
            for path in FILES:
                (workspace / path).parent.mkdir(exist_ok=True)
                (workspace / path).write_text("text")
            daemon.git("add", ".", cwd=workspace)
            daemon.git("commit", "-qm", "files", cwd=workspace)
            daemon.admin().call("workspace.add", {"path": str(workspace)}, object)
            access = daemon.owner(workspace)
            self.add(Grant("owner", workspace, None, "trusted", ["**"], ["**"], access))
        self.owners = list(self.grants)

    def new_events(self):
        """An event is written before its reply is sent, so none is waited for."""
        events = list(map(json.loads, self.log.read().splitlines()))
        self.connections = [event for event in events if event.get("plane") == "net"]
        return [e for e in events if e["event"] == "request" and e["peer_pid"] == os.getpid()]

    def check(self, plane, method, grant, fate, call, steps=()):
        """The result of `call`, or None if it failed as it had to. None stands for OK."""
        fate, result, code = fate or OK, None, None
        self.new_events()
        try:
            result = call()
        except (Refusal, ClientError) as error:
            code = "silence" if error.code in ("not_running", "connection_lost") else error.code
        except (Closed, ConnectionError, FileNotFoundError):
            code = "silence"
        logged = [
            (e["plane"], e["method"], e["outcome"], e.get("reason"), e["grant"], e["generation"])
            for e in self.new_events()
        ]
        if time.time() >= self.expiry:
            raise TooLate
        caller = grant.name, grant.access["generation"]
        expected = [(plane, *event, *caller) for event in (*steps, (method, *fate)) if event[1]]
        assert (code, logged) == (code_for(plane, fate), expected), grant
        self.seen[method, fate.reason or fate.outcome] += 1
        return result

    def nebula(self, grant, method, fate, logged_steps=(), **params):
        client, lacking = Nebula(grant.access["nebula"]), grant.lacks("terminal")
        steps = () if lacking else logged_steps
        return self.check(
            "nebula", method, grant, lacking or fate, lambda: client.call(method, **params), steps
        )

    def control(self, grant, method, fate, **params):
        client = AdminClient(grant.workspace, socket=grant.access["control_socket"])
        fate = grant.socket_is_gone or fate
        return self.check(
            "admin", method, grant, fate, lambda: client.call_here(method, params, object)
        )

    def pick(self, wanted=lambda grant: True):
        """Ended grants pile up, so most picks are from the live ones."""
        pool = [grant for grant in self.grants if wanted(grant)] or self.owners
        live = [grant for grant in pool if not grant.ended]
        return self.random.choice(live if live and self.random.random() < 0.8 else pool)

    def named(self, workspace, name):
        same = (g for g in self.grants if (g.workspace, g.name) == (workspace, name))
        return next((grant for grant in same if not grant.ended), None)

    def add(self, grant):
        key = grant.workspace, grant.name
        assert grant.access["generation"] > self.generations[key]  # A failed start may use one up.
        self.generations[key] = grant.access["generation"]
        self.grants.append(grant)
        self.fetch_handle(grant)
        return grant

    def fetch_handle(self, grant):
        """One is kept in hand, to be tried after a restart or the grant's end."""
        if made := self.control(grant, "descriptor", None):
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

    def grant(self, profile=None, name=None, globs=None, ttl=86400):
        owner, name = self.random.choice(self.owners), name or self.random.choice(NAMES)
        read, write = globs or (self.globs(for_terminals=profile is not None) for _ in "rw")
        profile = profile or self.random.choice(sorted(PROFILES))
        earlier = self.named(owner.workspace, name)
        access = self.daemon.grant(
            name, owner.workspace, profile=profile, read=read, write=write, ttl_seconds=ttl,
            replace=True,
        )  # fmt: skip
        read, own = read or ["**"], PROFILES[profile][1]
        write = write or (read if own is None else own)
        if earlier:
            self.end(earlier, "replaced")
        return self.add(Grant(name, owner.workspace, owner, profile, read, write, access))

    def amend(self, grant=None):
        grant = grant or self.pick(lambda other: other.parent and not other.is_agent)
        caller = self.random.choice([grant, *grant.lineage[1:] * 3])
        target = self.named(grant.workspace, grant.name)
        if target and target.is_agent:
            return
        fate = (
            denied("owner_only") if caller.parent else None if target else failed("unknown_grant")
        )
        write = self.globs(for_terminals=True) or ["**"]
        if self.control(caller, "amend", fate, name=grant.name, write=write):
            for member in [other for other in self.grants if target in other.lineage]:
                member.write = write
                self.call_all(member)

    def new_agent(self, parent, name, profile, start):
        """The model of the agent that `start` has the daemon make, if it does."""
        before = set(self.daemon.home.glob("run/g/*/control.sock"))
        if not (action := start()):
            return None
        try:
            (control,) = set(self.daemon.home.glob("run/g/*/control.sock")) - before
            access = msgspec.to_builtins(AdminClient(socket=control).access())
        finally:
            if time.time() >= self.expiry:
                raise TooLate
        pane = action.get("action", action)["pane_id"]
        globs = parent.read, parent.write  # The owner's are those of the profiles asked for.
        child = Grant(name, parent.workspace, parent, profile, *globs, access, True, own_pane=pane)
        child.panes.append(pane)
        return self.add(child)

    def start_agent(
        self, parent=None, name=None, profile=None, method="agent.start", fate=None, **more
    ):
        parent = parent or self.pick()
        name = name or self.random.choice([*NAMES, *"fghijklm"])
        profile = profile or self.random.choice([parent.profile] * 3 + ["agent", "trusted"])
        if self.named(parent.workspace, name):
            fate = failed("agent_name_conflict")
        elif parent.parent and profile != parent.profile:
            fate = denied("owner_only")
        fate = fate or parent.cannot_launch()
        params = {
            "name": name,
            "kind": "quiet",
            "profile": profile,
            "resume_session_id": "1",
        } | more
        return self.new_agent(
            parent, name, profile, lambda: self.nebula(parent, method, fate, **params)
        )

    def fork(self, parent=None):
        parent, name = parent or self.pick(), self.new_name()
        where = {"source_cwd": str(parent.root), "allow_dirty_source": True}
        if child := self.start_agent(
            parent, name, parent.profile, "agent.fork", parent.cannot_fork(), **where
        ):
            assert (
                child.root
                == parent.workspace.with_name(f"{parent.workspace.name}-worktrees") / name
            )
            self.call_all(child)
        return child

    def hand_over(self, caller=None, holder=None):
        holder = holder or self.pick(lambda other: other.panes)
        caller = caller or self.random.choice([self.pick(), *holder.lineage])
        if not holder.panes:
            return
        pane = self.random.choice(holder.panes)
        fate = caller.cannot_drive(holder) or (
            pane == holder.own_pane and failed("run_in_progress")
        )
        profile = caller.profile if caller.parent else "agent"
        if child := self.start_agent(caller, self.new_name(), profile, fate=fate, pane_id=pane):
            holder.panes.remove(pane)
            for grant in (holder, caller, child):
                self.read_pane(grant, child)
                self.execute(grant, child)

    def resume(self, agent=None):
        agent = agent or self.pick(lambda other: other.is_agent and other.ended)
        namesakes = [
            g for g in self.grants if (g.workspace, g.name) == (agent.workspace, agent.name)
        ]
        if not agent.is_agent or agent is not namesakes[-1]:
            return
        parent, fate = agent.parent, None
        if parent.ended:
            fate = failed("profile_needed")
        elif not agent.ended:
            fate = failed("agent_name_conflict")
        caller = self.random.choice([g for g in agent.lineage[1:] if not g.ended])

        def start():
            return self.control(caller, "agent.resume", fate, name=agent.name)

        if again := self.new_agent(parent, agent.name, agent.profile, start):
            assert again.root == agent.root
            again.hosts = list(agent.hosts)
            self.call_all(again)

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
        self.orchestrate(first, second)
        self.orchestrate(parent, second)
        self.hand_over(parent, second)
        self.revoke(second, first)
        self.revoke(first, first)
        self.revoke(parent, second)
        self.resume(second)
        self.resume(first)
        self.revoke(parent.parent, parent)
        self.resume(first)

    def fork_and_hand_over(self):
        """Likewise for a grant that may fork, and then may not."""
        parent = self.grant("agent", globs=([], []))
        child = self.fork(parent)
        self.revoke(parent, child)
        self.resume(child)
        for caller in (parent, parent.parent):
            self.open_pane(parent)
            self.hand_over(caller, parent)
        self.open_pane(parent)
        self.execute(parent, parent)
        self.control(parent.parent, "amend", None, name=parent.name, write=["src/**"])
        for member in self.grants:
            member.write = ["src/**"] if parent in member.lineage else member.write
        self.execute(parent, parent)
        self.fork(parent)

    def change_hosts(self, grant, caller, allows, always=False):
        rule, fate = self.random.choice(sorted(HOST_RULES)), None
        if caller.parent:
            fate = denied("owner_only")
        elif grant.profile != "fenced":
            fate = failed("not_filtered")
        elif allows and (above := grant.parent.cannot_reach(min(HOST_RULES[rule][0]))):
            is_mended = always and above.reason == "out_of_scope"
            fate = None if is_mended else failed("beyond_ancestor")
        params = {"name": grant.name, "host": rule} | ({"always": always} if allows else {})
        if self.control(caller, "hosts.allow" if allows else "hosts.deny", fate, **params):
            grant.hosts.append((rule, allows))
            grant.lineage[-1].hosts += [(rule, True)] * always

    def forget_host(self, owner):
        rule = self.random.choice(sorted(HOST_RULES))
        fate = None if (rule, True) in owner.hosts else failed("unknown_host")
        self.control(owner, "hosts.forget", fate, host=rule)
        owner.hosts = [each for each in owner.hosts if each != (rule, True)]

    def connect(self, grant):
        """What `why` says of each target, and what a real connection to one of them gets."""
        if grant.ended:
            return
        for target in TARGETS:
            said = self.control(grant, "why.connect", None, name=grant.name, host=target)
            assert said["reason"] == (grant.cannot_reach(target) or OK).reason, (grant, target)
        if grant.profile == "fenced" and grant.panes and not grant.cannot_launch():
            refused = [target for target in TARGETS if grant.cannot_reach(target)]
            target = self.random.choice([*refused, CLOSED])
            argv = ["bash", "-c", CONNECT, target]
            done = self.nebula(grant, "pane.exec", None, pane_id=grant.panes[0], argv=argv)
            fate = grant.cannot_reach(target) or failed("unreachable")  # Nothing listens there.
            assert done["stdout"].split()[1] == ("403" if fate.outcome == "denied" else "502")
            (event,) = self.connections
            assert (event["grant"], event["target"]) == (grant.name, target)
            assert (event["outcome"], event["reason"]) == fate
            self.seen[event["method"], event["reason"]] += 1

    def fence_family(self):
        """Three generations behind the filter, whose hosts keep changing."""
        family = [self.grant("fenced", globs=([], []))]
        self.open_pane(family[0])
        for _ in range(2):
            family.append(self.start_agent(family[-1], self.new_name(), "fenced"))
        owner = family[0].parent
        self.change_hosts(family[1], family[0], allows=True)
        unfenced = self.grant("agent", self.new_name())
        self.change_hosts(unfenced, unfenced.parent, allows=False)
        for _ in range(30):
            grant, allows = self.random.choice(family), self.random.random() < 0.7
            self.change_hosts(grant, owner, allows, allows and self.random.random() < 0.3)
            if self.random.random() < 0.3:
                self.forget_host(owner)
            self.connect(self.random.choice(family))
        self.revoke(owner, family[2])
        self.resume(family[2])

    def new_name(self):
        return f"n{self.random.getrandbits(32)}"

    def open_pane(self, grant=None):
        grant = grant or self.pick()
        if opened := self.nebula(grant, "tab.new", grant.cannot_launch()):
            grant.panes.append(opened["action"]["pane_id"])

    def revoke(self, caller=None, victim=None):
        victim = victim or self.pick(lambda grant: grant.parent)
        caller = caller or self.random.choice([self.pick(), victim, *victim.lineage[1:] * 3])
        target, fate = self.named(caller.workspace, victim.name), None
        if target is None:
            fate = failed("unknown_grant")
        elif caller not in target.lineage:
            fate = denied("unknown_grant")
        elif caller is target:
            fate = denied("own_grant") if caller.parent else failed("owner_grant")
        if self.control(caller, "revoke", fate, name=victim.name):
            self.end(target, "revoked")

    def expire(self, meanwhile=lambda: None, ttl=3):
        """If the machine is too slow to try the grant while it lives, it gets a longer one."""
        name, self.expiry, was_tried = self.new_name(), time.time() + ttl, False
        with suppress(TooLate):
            grant = self.grant("agent", name, ttl=ttl)
            self.read_file(grant)
            self.use_memory(grant)
            self.snapshot(self.start_agent(grant, self.new_name(), "agent"))
            was_tried = True
        meanwhile()
        eventually(lambda: self.daemon.events(event="grant.ended", grant=name), ttl + 20)
        self.expiry = inf
        for grant in [other for other in self.grants if other.name == name]:
            self.end(grant, "expired")
        if not was_tried:
            self.expire(ttl=2 * ttl)

    def end(self, grant, how):
        family = [other for other in self.grants if not other.ended and grant in other.lineage]
        for member in family:
            member.ended = how
        for member in family:
            self.call_all(member)

    def restart(self, end):
        end()
        self.daemon.start()
        for grant in self.grants:
            self.hang_up(grant)

    def try_again(self):
        for grant in self.grants[-25:]:
            for call in (self.spent_handle, self.read_file, self.snapshot, self.list_memories):
                call(grant)
            self.connect(grant)

    def stop(self):
        self.restart(self.daemon.stop)
        self.try_again()

    def kill(self):
        self.expire(meanwhile=lambda: self.restart(self.daemon.kill))
        self.try_again()

    # Calls. Connections are kept, so that an ending meets them open.

    def bind(self, grant, descriptor, fate):
        fate = denied(f"grant_{grant.ended}") if grant.ended else fate
        return self.check("pi", "bind", grant, fate, lambda: self.daemon.pi({"pi": descriptor}))

    def pi(self, grant, operation, fate, **payload):
        if "pi" not in grant.connections:
            if not grant.unspent or not (bound := self.bind(grant, grant.unspent[-1], None)):
                return None
            grant.connections["pi"] = bound
            grant.spent.append(grant.unspent.pop())
            self.fetch_handle(grant)
        session, fate = grant.connections["pi"], grant.socket_is_gone or fate
        return self.check(
            "pi", f"fs.{operation}", grant, fate, lambda: session.call(operation, **payload)
        )

    def spent_handle(self, grant):
        if grant.spent:
            self.bind(grant, self.random.choice(grant.spent), denied("handle_spent"))

    def read_file(self, grant):
        path, operation = self.random.choice(grant.files), self.random.choice(["read", "stat"])
        read = self.pi(grant, operation, grant.cannot_touch("read", path), path=path)
        if read and operation == "read":
            assert read["content"] == (grant.root / path).read_text()

    def write_file(self, grant):
        path, text = self.random.choice(grant.files), f"text {self.random.random()}"
        before = (grant.root / path).read_text()
        done = self.pi(grant, "write", grant.cannot_touch("write", path), path=path, content=text)
        assert (grant.root / path).read_text() == (text if done else before)

    def search_files(self, grant):
        readable = {
            p for p in FILES if not grant.cannot_touch("read", p) and not p.startswith(".git/")
        }
        if found := self.pi(grant, "search", None, path=".", query="text"):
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
            if "ee" not in grant.connections:
                grant.connections["ee"] = Ee(grant.access["ee"])
            grant.connections["ee"].workspace = str(workspace)
            return grant.connections["ee"].call(method, **params)

        elsewhere = denied("workspace_mismatch") if workspace != grant.workspace else None
        fate = grant.socket_is_gone or elsewhere or grant.lacks(action)
        self.check("ee", f"ee.daemon.{method}", grant, fate, call)

    def snapshot(self, grant):
        if snapshot := self.nebula(grant, "runtime.snapshot", None):
            visible = {
                p for holder in self.grants if not grant.cannot_watch(holder) for p in holder.panes
            }
            assert set(Nebula(grant.access["nebula"]).panes(snapshot)) == visible, grant

    def on_pane(self, grant, holder, method, **params):
        if holder.panes:
            fate = (
                grant.cannot_watch(holder) if method == "pane.read" else grant.cannot_drive(holder)
            )
            return self.nebula(
                grant, method, fate, pane_id=self.random.choice(holder.panes), **params
            )
        return None

    def any_holder(self):
        return self.pick(lambda other: other.panes)

    def read_pane(self, grant, holder=None):
        self.on_pane(grant, holder or self.any_holder(), "pane.read")

    def type_in_pane(self, grant, holder=None):
        self.on_pane(grant, holder or self.any_holder(), "pane.send_key", key="left")

    def execute(self, grant, holder=None):
        """The program has the rights of the pane's grant, whoever asks."""
        holder, path = holder or self.any_holder(), "docs/b.md"
        if done := self.on_pane(grant, holder, "pane.exec", argv=["test", "-w", path]):
            barred = holder.cannot_touch("read", path) or holder.cannot_touch("write", path)
            assert done["success"] == (holder.profile == "trusted" or not barred), holder

    def orchestrate(self, grant, holder=None):
        holder = holder or self.any_holder()
        if not holder.panes:
            return
        target = {"pane_id": self.random.choice(holder.panes)}
        steps = [
            {"id": "out", "op": "new_tab", "cwd": str(self.daemon.base)},
            {"id": "after", "op": "focus", "target": {"step": "out", "field": "pane_id"}},
            {"id": "look", "op": "focus", "target": target},
        ]
        events = [
            ("tab.new", *denied("outside_workspace")),
            ("window.focus", *failed("invalid_reference")),
            ("window.focus", *(grant.cannot_drive(holder) or OK)),
        ]
        params = {"steps": steps, "on_error": "continue"}
        if receipt := self.nebula(grant, "runtime.orchestrate", None, events, **params):
            codes = [step.get("error", {}).get("code") for step in receipt["steps"]]
            assert codes == [reason for _, _, reason in events]

    def list_memories(self, grant):
        forgotten = self.random.random() < 0.3
        fate = grant.lacks("memory.read") or (forgotten and grant.parent and denied("owner_only"))
        self.control(grant, "memory.list", fate, kinds=[], limit=1, forgotten=forgotten)

    def widen(self, grant):
        if grant.parent:
            params = {"name": grant.name, "profile": "trusted", "replace": True}
            self.control(grant, "grant", denied("owner_only"), **params)

    def call_all(self, grant=None):
        grant = grant or self.pick()
        files = [self.read_file, self.write_file, self.search_files]
        panes = [self.snapshot, self.read_pane, self.type_in_pane, self.execute, self.orchestrate]
        for call in (*files, *panes, self.use_memory, self.list_memories, self.widen, self.connect):
            call(grant)

    def play(self):
        """Shuffled rather than drawn, so that every round has every kind of step."""
        steps = [self.grant] * 14 + [self.start_agent] * 6 + [self.revoke] * 6
        steps += [self.call_all] * 30 + [self.open_pane, self.hand_over] * 4
        steps += [self.fork, self.resume, self.amend] * 3
        steps += [self.start_family, self.fence_family, self.fork_and_hand_over, self.expire]
        self.random.shuffle(steps)
        for restart in (self.stop, self.kill):
            steps.insert(self.random.randrange(len(steps) // 2, len(steps)), restart)
        for step in steps:
            step()


MUST_BE_SEEN = {
    "bind": "ok handle_spent",
    "fs.read": "ok out_of_scope",
    "fs.write": "ok out_of_scope protected_path",
    "ee.daemon.write": "ok workspace_mismatch",
    "memory.list": "ok owner_only",
    "runtime.snapshot": "ok grant_revoked grant_replaced grant_expired",
    "pane.read": "ok target_not_found",
    "pane.send_key": "ok target_not_found",
    "pane.exec": "ok target_not_found",
    "agent.start": "ok run_in_progress",
    "agent.fork": "ok out_of_scope",
    "agent.resume": "ok profile_needed agent_name_conflict",
    "runtime.orchestrate": "ok",
    "revoke": "ok unknown_grant own_grant",
    "amend": "ok",
    "hosts.allow": "ok owner_only beyond_ancestor",
    "hosts.deny": "ok not_filtered",
    "network/connect": "out_of_scope host_denied unreachable",
    "grant": "owner_only",
}


@pytest.mark.timeout(300 * ROUNDS)
@pytest.mark.parametrize("seed", SEEDS)
def test_each_call_ends_exactly_as_the_model_says(unstarted, seed):
    unstarted.configure(CONFIG)
    daemon = unstarted.start()
    with (daemon.home / "state/log/gatewayd.jsonl").open("rb", buffering=0) as log:
        run = Run(daemon, seed, log)
        try:
            for _ in range(ROUNDS):
                run.play()
        finally:
            for grant in run.grants:
                run.hang_up(grant)
    print(f"seed {seed}: {run.seen.total()} calls, {run.seen}")
    wanted = [(method, word) for method, words in MUST_BE_SEEN.items() for word in words.split()]
    assert [pair for pair in wanted if not run.seen[pair]] == []
