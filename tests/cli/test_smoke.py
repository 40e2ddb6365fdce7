import signal
import subprocess

import pytest

from tests.support.daemon import GATEWAYD, eventually


@pytest.fixture
def unstarted(unstarted):
    (unstarted.base / "tmp").mkdir()
    unstarted.env["TMPDIR"] = str(unstarted.base / "tmp")
    return unstarted


def traces(daemon):
    """All that a run could leave, apart from the log, the state and gatewayd's own folders."""
    status = daemon.admin().status()
    folders = [daemon.workspace, daemon.user_home, daemon.base / "tmp"]
    folders += [daemon.home / n for n in ("data/memory", "cache/homes", "cache/tmp", "run/g", "ee")]
    files = {path for folder in folders for path in folder.rglob("*")}
    return status.workspaces, status.grants, files, daemon.tmux("list-panes", "-a")


def results(report, result):
    return [(c["socket"], c["check"]) for c in report["checks"] if c["result"] == result]


def test_it_passes_on_every_socket_without_the_model_and_leaves_nothing(daemon):
    daemon.grant("smoke")  # The user's own grant of that name is not touched.
    before = traces(daemon)
    report = daemon.cli_json("smoke")
    assert report["ok"]
    assert {s for s, _ in results(report, "ok")} == {"pi", "nebula", "ee", "control", "admin"}
    assert results(report, "skipped") in ([], [("ee", "write, and find it again")])
    assert traces(daemon) == before
    assert [e for e in daemon.events() if e["event"].startswith("model.")] == []
    assert {e["plane"] for e in daemon.events(outcome="denied")} == {"pi", "nebula", "ee", "admin"}


def test_it_reports_what_is_not_refused_and_still_cleans_up(unstarted):
    assert "not running" in unstarted.cli("smoke", status=1).stderr
    unstarted.configure("[protected]\nsecrets = []\n[memory]\nsemantic = false\n")
    daemon = unstarted.start()
    before = traces(daemon)
    lines = [" ".join(line.split()) for line in daemon.cli("smoke", status=1).stdout.splitlines()]
    assert any(line.startswith("pi refuses a protected path failed") for line in lines)
    assert any(
        line.startswith("nebula the sandbox hides a protected path failed") for line in lines
    )
    assert any(line.startswith("ee write, and find it again ok") for line in lines)
    assert traces(daemon) == before


def test_a_signal_leaves_nothing(daemon):
    before = traces(daemon)
    for number, method in (signal.SIGINT, "workspace.add"), (signal.SIGTERM, "tab.new"):
        with subprocess.Popen([GATEWAYD, "smoke"], env=daemon.env, stdout=subprocess.PIPE) as smoke:
            eventually(lambda method=method: daemon.events(method=method))
            smoke.send_signal(number)
            smoke.communicate()
        assert smoke.returncode in (130, -number, 0)  # The last two if it was all but done.
        assert traces(daemon) == before
