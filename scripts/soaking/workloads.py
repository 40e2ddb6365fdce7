"""What a daemon is doing when it is killed, and what must be true once it is back.

`work` repeats until the connection breaks. It makes the call of interest inside `with aim():`.
"""

import itertools

from soaking.clients import Ee, Nebula, Pi
from soaking.rig import Broken, events, git, owner, require, require_ended

SOURCES = {f"module{number}.py": f"NUMBER = {number}\n" for number in range(20)}


class Workload:
    def __init__(self, daemon):
        self.daemon, self.owner = daemon, owner(daemon)
        self.acknowledged = 0
        self._numbers = itertools.count(1)


class Writes(Workload):
    def __init__(self, daemon):
        super().__init__(daemon)
        self._possible = {}  # For each path: the acknowledged content, and the one in flight.

    def work(self, aim):
        with Pi(self.owner.grant("writer")) as pi:
            for number in self._numbers:
                path, content = f"written/{number % 5}.txt", f"{number:07}\n" * 4 ** (number % 9)
                self._possible.setdefault(path, [None]).append(content)
                with aim():
                    pi.call("fs.write", path=path, content=content)
                self._possible[path] = [content]
                self.acknowledged += 1

    def verify(self):
        for path, possible in self._possible.items():
            file = self.daemon.workspace / path
            content = file.read_text() if file.exists() else None
            require(content in possible, f"{path} is torn, or lost a write")
            possible[:] = [content]


class Applies(Workload):
    _UNUSED = "import os\n"

    def __init__(self, daemon):
        super().__init__(daemon)
        self._possible = [""]

    def work(self, aim):
        while True:
            self._possible = [self._UNUSED]
            for name, text in SOURCES.items():
                (self.daemon.workspace / name).write_text(self._UNUSED + text)
            plan = self.owner.call(
                "host/requestEditPlan",
                callSite="gate",
                operation="text-edit",
                baseline=self.owner.call("host/status")["workspace"]["baseline"],
                scope={"paths": list(SOURCES)},
            )["proposal"]
            self._possible = [self._UNUSED, ""]
            with aim():
                outcome = self.owner.call(
                    "host/applyProposal",
                    callSite="gate",
                    proposalId=plan["proposalId"],
                    intent="user",
                )
            require(outcome["applied"], outcome)
            self._possible = [""]
            self.verify()
            self.acknowledged += 1

    def verify(self):
        for name, text in SOURCES.items():
            content = (self.daemon.workspace / name).read_text()
            require(content in [head + text for head in self._possible], name, content)


class MemoryWrites(Workload):
    def __init__(self, daemon):
        super().__init__(daemon)
        self._stored = {}

    def work(self, aim):
        with Ee(self.owner.call("access")) as ee:
            for number in self._numbers:
                with aim():
                    stored = ee.call("write", content=f"note {number}")
                self._stored[stored["id"]] = f"note {number}"
                self.acknowledged += 1

    def verify(self):
        found, after = {}, 0
        while True:
            page, after = self.owner.call("memory.export", after=after)
            if not page:
                break
            found |= {record["id"]: record["content"] for record in page}
        require(self._stored.items() <= found.items(), "lost", self._stored.keys() - found.keys())


class Revokes(Workload):
    def __init__(self, daemon):
        super().__init__(daemon)
        self._kept, self._revoked, self._generation = None, [], 0

    def work(self, aim):
        self._kept = None  # Granting the name again ends it.
        self._kept = self.owner.grant("kept")
        for number in self._numbers:
            grant = self.owner.grant("revoked")
            require(grant["generation"] > self._generation, "a generation came twice", number)
            self._generation = grant["generation"]
            with aim():
                self.owner.revoke("revoked")
            self._revoked.append(grant)
            self.acknowledged += 1

    def verify(self):
        if self._kept:
            Nebula(self._kept).call("runtime.snapshot")
        while self._revoked:
            require_ended(self._revoked.pop())


class Forks(Workload):
    def __init__(self, daemon):
        super().__init__(daemon)
        self._asked = {}  # Whether each was acknowledged.

    def work(self, aim):
        nebula, source = Nebula(self.owner.call("access")), str(self.daemon.workspace)
        for number in self._numbers:
            name = f"fork{number}"
            self._asked[name] = False
            with aim():
                nebula.call(
                    "agent.fork",
                    name=name,
                    kind="codex",
                    source_cwd=source,
                    allow_dirty_source=True,
                )
            self._asked[name] = True
            self.acknowledged += 1

    def verify(self):
        """A fork is all there or all gone. Then it is cleared away."""
        daemon, nebula = self.daemon, Nebula(self.owner.call("access"))
        while self._asked:
            name, acknowledged = self._asked.popitem()
            folder, branch = daemon.base / "ws-worktrees" / name, f"pebrel/{name}"
            why = self.owner.call("why", name=name, operation="read", path=str(folder / "x"))
            parts = {
                "grant": why["reason"] != "unknown_grant",
                "branch": bool(git(daemon, "branch", "--list", branch)),
                "entry": (daemon.workspace / ".git" / "worktrees" / name).exists(),
                "files": folder.exists() and any(folder.iterdir()),
            }
            if not all(parts.values()) and (acknowledged or any(parts.values())):
                raise Broken(name, acknowledged, parts, events(daemon)[-8:])
            if parts["grant"]:
                require(nebula.call("agent.get", agent=name)["pane"], name, "has no pane")
                require(not git(daemon, "status", "--porcelain", cwd=folder), name, "is not whole")
                self.owner.revoke(name)
                git(daemon, "worktree", "remove", "--force", "--force", folder)
                git(daemon, "branch", "-qD", branch)
        locks = list((daemon.workspace / ".git").rglob("*.lock"))
        require(not locks, "Git's lock files stayed", locks)
