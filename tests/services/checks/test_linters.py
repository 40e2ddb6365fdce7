"""The shipped providers, with the real ruff and the real Bandit."""

import json
import subprocess

import pytest

from tests.support.clients import Refusal

OLD = "print(old_mistake)\n"


@pytest.fixture
def project(unstarted):
    (unstarted.workspace / "app.py").write_text(OLD)
    (unstarted.workspace / "ruff.toml").write_text('lint.select = ["F"]\n')
    unstarted.git("add", ".")
    unstarted.git("commit", "-qm", "first")
    return unstarted


def test_only_what_is_introduced_is_denied(project):
    daemon, app = project.start(), project.workspace / "app.py"
    assert daemon.cli_json("check")["decision"] == "allow"
    app.write_text("x = 1\n\n" + OLD)
    assert daemon.cli("check").stdout == "allow\n"
    app.write_text("y = old_mistake\n" + OLD + "print(new)\n")
    lines = daemon.cli("check", status=1).stdout.splitlines()
    assert [line.split(": ")[0] for line in lines] == ["app.py:1:5", "app.py:3:7", "deny"]
    daemon.cli("check", "--staged")
    (daemon.workspace / "ruff.toml").write_text("lint.select = []\n")  # The old rules judge.
    assert "F821" in daemon.cli("run", "--", "gatewayd", "check", status=1).stdout

    daemon.git("checkout", "-q", ".")
    app.rename(moved := daemon.workspace / "-odd 界.py")
    daemon.cli("check")
    moved.rename(app)
    app.write_text("import os\n" + OLD)
    assert "fixed app.py" in daemon.cli("check", "--fix").stderr
    assert app.read_text() == OLD


def test_as_a_pre_commit_hook(project):
    daemon = project.start()
    hook = daemon.workspace / ".git/hooks/pre-commit"
    hook.write_text("#!/bin/sh\nexec gatewayd check --staged\n")
    hook.chmod(0o755)
    (daemon.workspace / "app.py").write_text(OLD + "print(new)\n")
    with pytest.raises(subprocess.CalledProcessError):
        daemon.git("commit", "-qam", "bad")
    (daemon.workspace / "app.py").write_text(OLD + "print(1)\n")
    daemon.git("commit", "-qam", "good")


def test_a_sarif_linter_and_none_at_all(project):
    project.configure("[providers.ruff]\nenabled = false")
    daemon = project.start()
    assert "[providers]" in daemon.cli("check", status=3).stdout
    daemon.stop()
    daemon.cli("check", status=3)
    daemon.configure("""
        [providers.bandit]
        sarif = ["bandit", "--quiet", "--format", "sarif"]
        files = ["**/*.py"]
        warnings_block = true
    """)
    daemon.start()
    (daemon.workspace / "app.py").write_text(OLD + "print(1)\n")
    assert daemon.cli_json("check")["coverage"]["ran"] == ["ruff", "bandit"]
    (daemon.workspace / "app.py").write_text(OLD + "eval(input())\n")
    assert "app.py:2:1: " in (shown := daemon.cli("check", status=1).stdout)
    assert "[bandit/B307]" in shown


def test_gated_writes(project):
    project.configure("[profiles.gated]\ngate_writes = true")
    daemon, app = project.start(), project.workspace / "app.py"
    pi = daemon.pi(daemon.grant(profile="gated"))
    with pytest.raises(Refusal, match="check_denied"):
        pi.call("edit", path="app.py", edits=[{"oldText": "\n", "newText": "\nprint(secret_name)"}])
    with pytest.raises(Refusal, match="check_denied"):
        pi.call("write", path="sub/new.py", content="print(secret_name)\n")
    assert (app.read_text(), (daemon.workspace / "sub").exists()) == (OLD, False)
    assert "ruff/F821 on line 2" in daemon.events(method="fs.edit")[0]["detail"]
    assert "secret_name" not in json.dumps(daemon.events())
    pi.call("write", path="app.py", content="x = 1\n" + OLD)
    daemon.pi(daemon.grant("ungated")).call("write", path="app.py", content="print(anything)\n")
