"""What a worktree's own Git directory costs: a fork, and a commit's way out of the sandbox."""

import itertools
import time

import psutil

from benchmarks.clients import Nebula
from benchmarks.harness import interleave, scratch_daemon, timings
from benchmarks.report import Row

FILES, REFS, LIVE_FORKS = 10_000, 5_000, 4
CONFIG = '[kinds.codex]\ncommand = ["cat"]\n'
IDENTITY = "[user]\nname = Bench\nemail = bench@example.com\n"
# It prints the time at which Git was done.
COMMIT = "echo $RANDOM$RANDOM >> changed; git add changed; git commit -qm change; date +%s.%N"


def run(options):
    with scratch_daemon() as daemon:
        (daemon.home / "config.toml").write_text(CONFIG)
        (daemon.base / "home/.gitconfig").write_text(IDENTITY)
        daemon.command("git", "fast-import", "--quiet", stdin=_history())
        daemon.command("git", "switch", "-q", "trunk")
        daemon.command("git", "gc", "-q")
        # Git reads each file again that is as new as the index, until a `git status` renews that.
        time.sleep(1)
        daemon.command("git", "status")
        daemon.start()
        yield _commit(options.rounds, daemon)
        yield from _forks(options.rounds, daemon)


def _history():
    """For `git fast-import`: files of 1 KiB, and then a commit for each ref."""

    def change(number, version):
        text = f"# {number} {version}\n".ljust(1023, "x") + "\n"
        return f"M 644 inline package{number // 100}/module{number}.py\ndata 1024\n{text}"

    begin = "commit refs/heads/trunk\ncommitter Bench <bench@example.com> 1 +0000\ndata 1\nc\n"
    parts = [begin, *(change(number, 0) for number in range(FILES))]
    for number in range(REFS):
        kind = ("heads", "tags", "remotes/origin")[number % 3]
        parts += [begin, change(number, 1), f"reset refs/{kind}/r{number}\nfrom refs/heads/trunk\n"]
    return "".join(parts).encode()


def _commit(rounds, daemon):
    tree, source, target = (daemon.base / name for name in ("tree", "source", "target"))
    daemon.command("git", "worktree", "add", "-q", "-b", "work", tree)
    for copy in (source, target):
        daemon.command("git", "clone", "-q", "--mirror", daemon.workspace, copy / ".git")
    daemon.command("git", "-C", source, "config", "core.bare", "false")
    daemon.command("git", "-C", source, "switch", "-q", "work")
    nebula = Nebula(daemon.grant("committer", tree))
    pane = nebula.call("tab.new")["action"]["pane_id"]

    def brought_out():
        argv = ["bash", "-ec", f"{COMMIT}; git rev-parse HEAD"]
        committed, commit = nebula.call("pane.exec", pane_id=pane, argv=argv)["stdout"].split()
        seconds = time.time() - float(committed)
        assert daemon.command("git", "-C", tree, "rev-parse", "HEAD").decode().strip() == commit
        assert not daemon.command("git", "-C", tree, "diff", "--cached", "--name-only")
        return seconds

    def fetched():
        daemon.command("bash", "-ec", COMMIT, cwd=source)
        fetch = "git", "-C", target, "fetch", "-q", source, "work:work"
        return timings(lambda: daemon.command(*fetch), 1)[0]

    figures = interleave(rounds, brought_out, fetched)
    daemon.admin(tree).revoke("committer")
    return Row("a commit is visible outside, against git fetch", *figures, at_most=5)


def _forks(rounds, daemon):
    nebula, numbers = Nebula(daemon.grant("forker")), itertools.count()
    nebula.call("tab.new")  # Or each fork would start tmux anew.
    process = psutil.Process(daemon.process.pid)

    def fork():
        name = f"fork{next(numbers)}"
        return nebula.call("agent.fork", name=name, kind="codex", source_cwd=str(daemon.workspace))

    def when_idle(work):
        """Each live worktree takes in the other side's new branch, which must not count here."""
        while process.cpu_percent(0.3):
            pass
        return timings(work, 1)[0]

    def forked():
        made = []
        seconds = when_idle(lambda: made.append(fork()))
        nebula.call("pane.close", pane_id=made[0]["action"]["pane_id"])
        return seconds

    def added():
        add = "worktree", "add", "-q", f"../plain{next(numbers)}"
        return when_idle(lambda: daemon.command("git", *add))

    label = "agent.fork, against git worktree add"
    yield Row(label, *interleave(rounds, forked, added), at_most=1.5)
    for _ in range(LIVE_FORKS):
        fork()
    yield Row(f"{label}, beside {LIVE_FORKS} live forks", *interleave(rounds, forked, added))
