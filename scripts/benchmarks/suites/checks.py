"""What judging one changed file costs in a large repository, against running ruff by hand."""

import hashlib
import itertools
import json

from benchmarks.clients import Pi
from benchmarks.harness import compare, scratch_daemon
from benchmarks.report import Row

SIZES, PER_FOLDER = (10_000, 100_000), 100
SETTINGS = '[tool.ruff.lint]\nselect = ["E", "F", "I", "B"]\n'
PATH = "package0/module0.py"
FUNCTION = "\n\ndef scale{0}(values):\n    return [math.sqrt(value) * {0} for value in values]\n"
CLEAN = "import math\n" + "".join(map(FUNCTION.format, range(50)))
# With an old finding the provider must lint both versions, which is its slowest way.
BEFORE = CLEAN + "\n\nprint(old_mistake)\n"


def run(options):
    for files in SIZES:
        yield from _measure(options.rounds, files)


def _measure(rounds, files):
    with scratch_daemon() as daemon:
        _fill(daemon, files)
        (daemon.home / "config.toml").write_text("[profiles.gated]\ngate_writes = true\n")
        admin, versions = daemon.start().admin(), (f"{BEFORE}x = {n}\n" for n in itertools.count())
        baseline = admin.call_here("host/status", {}, dict)["workspace"]["baseline"]

        def ruff(times=2):
            for text in (next(versions), BEFORE)[:times]:
                options = ["--no-cache", "--output-format=json", f"--stdin-filename={PATH}"]
                said = daemon.command("ruff", "check", "--exit-zero", *options, stdin=text.encode())
                _require(b"old_mistake" in said, said)

        def evaluate():
            after = next(versions)
            change = {"path": PATH, "kind": "modify", "before": _id(BEFORE), "after": _id(after)}
            params = {
                "callSite": "gate",
                "changeset": {"baseline": baseline, "changes": [change]},
                "blobs": [{"encoding": "utf-8", "bytes": after}],
            }
            verdict = admin.call_here("host/evaluateChangeset", params, dict)
            _require(verdict["pass"] and len(verdict["validAsOf"]["blobs"]) == 3, verdict)

        def check():
            (daemon.workspace / PATH).write_text(next(versions))
            said = daemon.command("gatewayd", "check", "--json")
            _require(json.loads(said)["checked"] == {"ruff": [PATH]}, said)

        def by_hand():
            daemon.command("gatewayd", "status")
            daemon.command("git", "status")
            ruff(times=1)

        size = f"{files:,} files"
        yield Row(f"host/evaluateChangeset, {size}", *compare(rounds, 5, evaluate, ruff), at_most=3)
        work = f"gatewayd check, {size}, against gatewayd status, git status and ruff"
        yield Row(work, *compare(rounds, 3, check, by_hand), at_most=2)
        with Pi(daemon.grant("gated", profile="gated")) as pi:

            def write():
                pi.call("fs.write", path=PATH, content=next(versions))

            yield Row(f"gated write, {size}", *compare(rounds, 5, write, ruff), at_most=3)


def _fill(daemon, files):
    for number in range(files):
        folder = daemon.workspace / f"package{number // PER_FOLDER}"
        folder.mkdir(exist_ok=True)
        (folder / f"module{number}.py").write_text(f"{CLEAN}\n\nNUMBER = {number}\n")
    (daemon.workspace / PATH).write_text(BEFORE)
    (daemon.workspace / "pyproject.toml").write_text(SETTINGS)
    daemon.command("git", "add", ".")
    settings = ["-c", "user.name=Bench", "-c", "user.email=bench@example.invalid"]
    daemon.command("git", *settings, "-c", "gc.auto=0", "commit", "-qm", "first")


def _id(text):
    return f"blob:sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def _require(holds, answer):
    if not holds:
        raise RuntimeError(f"the work was not done as meant: {answer}")
