"""The documented counts that take too long to reach in a test. Each is reached, and then passed."""

import os
import resource
import time
from contextlib import contextmanager, suppress
from functools import partial

from benchmarks.clients import connect
from benchmarks.harness import resident_mib

from soaking.clients import Admin, Nebula, Pi, Refusal
from soaking.rig import commit, events, eventually, kill, owner, refusal, require, rigged

MEMORY_CAP = 1 << 30
REFUSAL_SECONDS = 10


@contextmanager
def _capped(config=""):
    with rigged() as daemon:
        with (daemon.home / "config.toml").open("a") as file:
            file.write(config)
        resource.prlimit(daemon.start().process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        yield daemon
        with Pi(owner(daemon).grant("afterwards")) as pi:
            pi.call("fs.stat", path=".")


def _refused(daemon, what, limit, call, /, *arguments, **params):
    """The refusal must name the limit."""
    began = time.monotonic()
    error = refusal(call, *arguments, **params)
    seconds = time.monotonic() - began
    require(str(limit) in str(error) and seconds < REFUSAL_SECONDS, what, error, seconds)
    memory = resident_mib(daemon.process.pid)
    return f"over {limit:,} {what}: refused in {seconds * 1000:.0f} ms, at {memory:.0f} MiB"


def _fill(folder, names, content=b""):
    """With hard links, which are far quicker to make than files."""
    folder.mkdir(exist_ok=True)
    for number, name in enumerate(names):
        if number % 50_000 == 0:
            (first := folder / name).write_bytes(content)
        else:
            os.link(first, f"{folder}/{name}")


def grants():
    with _capped() as daemon:
        for number in range(4095):  # The owner's counts too.
            owner(daemon).grant(f"g{number}")
        yield _refused(daemon, "grants", 4096, owner(daemon).grant, "one more")
        kill(daemon)
        began = time.monotonic()
        require(len(daemon.start().admin().status().grants) == 4096, "grants were lost")
        yield f"a restart with 4,096 grants takes {time.monotonic() - began:.1f} s"
        owner(daemon).revoke("g0")


def handles():
    with _capped() as daemon:
        control = Admin(owner(daemon).grant("a")["control_socket"], daemon.workspace)
        for _ in range(9999):  # One came with the grant.
            control.call("descriptor")
        yield _refused(daemon, "unbound handles", 10_000, control.call, "descriptor")


def panes():
    with _capped('terminal.shell = "sh"\nterminal.history_lines = 0') as daemon:
        clients = [Nebula(owner(daemon).grant(name, profile="trusted")) for name in "abc"]
        for limit, what, client, asker in ((256, "panes of a grant", 0, 0), (512, "panes", 1, 2)):
            for _ in range(256):
                clients[client].new_pane()
            yield _refused(daemon, what, limit, clients[asker].new_pane)
        for name in "ab":
            require(owner(daemon).revoke(name)["ended"]["panes"] == 256, "panes were lost")


def directory():
    with _capped() as daemon, Pi(owner(daemon).grant("a")) as pi:
        _fill(daemon.workspace / "big", map(str, range(1_000_000)))
        require(pi.call("fs.list", path="big", maxEntries=1)["entries"][0]["name"] == "0")
        (daemon.workspace / "big" / "one more").touch()
        yield _refused(daemon, "entries", 1_000_000, pi.call, "fs.list", path="big")


def search_names():
    with _capped() as daemon, Pi(owner(daemon).grant("a")) as pi:
        # ripgrep names these files for the query's first line, and none holds the second.
        search = partial(pi.call, "fs.search", path=".", query="needle\nx")
        folder = "/".join(["d" * 255] * 7)
        (daemon.workspace / folder).mkdir(parents=True)
        width = 2048 - len(f"./{folder}/\0")
        _fill(daemon.workspace / folder, (f"{n:0{width}}" for n in range(16_384)), b"needle\n")
        require(not search()["truncated"], "32 MiB of names were cut")
        (daemon.workspace / "one more").write_text("needle\n")
        require(search()["truncated"], "the cut is not reported")
        memory = resident_mib(daemon.process.pid)
        yield f"over 32 MiB of names in a search: cut, at {memory:.0f} MiB"


def delegations():
    with _capped('kinds.mute.command = ["cat"]') as daemon:
        nebula = Nebula(owner(daemon).grant("a", profile="trusted"))
        for number in range(130):
            lead = nebula.call("agent.start", name=f"n{number}", kind="mute")["action"]["agent"]
        eventually(lambda: nebula.call("agent.get", agent="n129")["agent"]["observed"], "the lead")
        delegate = partial(nebula.call, "agent.delegate", origin_pane_id=lead["pane_id"], text="go")
        for number in range(128):
            delegate(agent=f"n{number}")
        yield _refused(daemon, "delegations", 128, delegate, agent="n128")


def trees():
    def check():
        return owner(daemon).call("check", staged=False, fix=False)["verdict"]

    def plan_and_apply(paths):
        host = owner(daemon)
        baseline = host.call("host/status")["workspace"]["baseline"]
        asked = {"operation": "text-edit", "baseline": baseline, "scope": {"paths": paths}}
        plan = host.call("host/requestEditPlan", callSite="gate", **asked)["proposal"]
        which = {"proposalId": plan["proposalId"], "intent": "user"}
        outcome = host.call("host/applyProposal", callSite="gate", **which)
        if not outcome["applied"]:
            raise Refusal(outcome["refusal"])

    with _capped() as daemon:
        commit(daemon, {"ruff.toml": 'lint.select = ["F401"]\n'})
        root = daemon.workspace
        _fill(root / "src", (f"{number}.py" for number in range(1000)), b"import os\n")
        (root / "last.py").write_text("import os\n")
        yield _refused(daemon, "files in a plan", 1000, plan_and_apply, ["src", "last.py"])
        plan_and_apply(["src"])
        _fill(root / "new", (f"{number}.py" for number in range(8999)), b"x = 1\n")
        verdict = check()
        found = [finding["diagnostic"]["location"]["path"] for finding in verdict["findings"]]
        require(found == ["last.py"], found[:3], verdict["coverage"])
        (root / "one more").touch()
        yield _refused(daemon, "changes", 10_000, check)
        _fill(root / "more", map(str, range(1_000_000 - 10_002)))
        owner(daemon).call("host/status")
        (root / "another").touch()
        yield _refused(daemon, "files in a tree", 1_000_000, owner(daemon).call, "host/status")


def admin_line():
    with _capped() as daemon, connect(daemon.home / "run" / "admin.sock") as connection:
        with suppress(ConnectionError):
            connection.sendall(b" " * (32 << 20))
        require(str(32 << 20).encode() in connection.recv(4096), "the limit is not named")
        eventually(lambda: any(e.get("reason") == "frame_too_large" for e in events(daemon)), "log")
        yield "a line of 32 MiB on the admin socket: refused"


def run(options):
    long = (
        []
        if options.short
        else [grants, handles, panes, delegations, directory, search_names, trees]
    )
    for case in (admin_line, *long):
        yield from case()
