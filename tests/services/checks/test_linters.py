"""The shipped providers, with the real ruff and the real Bandit."""

import json
import subprocess

import pytest

from tests.services.checks.test_host import baseline, host
from tests.support.clients import Refusal
from tests.support.daemon import not_as_root

OLD = "print(old_mistake)\n"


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
    daemon.configure("daemon.autostart = false")
    assert "not running" in daemon.cli("check", status=3).stderr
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
    (daemon.workspace / "app.py").write_text("eval(input(\n")
    assert "[bandit/parse-error]" in daemon.cli("check", status=1).stdout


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


@not_as_root
def test_an_unreadable_file_stops_only_the_checks_that_need_it(project):
    project.configure("[profiles.gated]\ngate_writes = true")
    daemon, root = project.start(), project.workspace
    pi = daemon.pi(daemon.grant(profile="gated"))
    (root / "volume.dat").touch(0)
    assert daemon.cli("check").stdout == "allow\n"
    (root / "closed.py").touch(0)
    assert "closed.py has changed, is unreadable" in daemon.cli("check", status=3).stdout
    pi.call("write", path="app.py", content="x = 1\n" + OLD)
    (root / "ruff.toml").chmod(0)
    with pytest.raises(Refusal, match="check_indeterminate"):
        pi.call("write", path="app.py", content=OLD)


def findings(daemon, *args, **options):
    verdict = daemon.cli_json("check", *args, status=None, **options)
    assert verdict["decision"] != "indeterminate", verdict
    found = (finding["diagnostic"] for finding in verdict["findings"])
    return sorted((one["location"]["path"], one["code"].removeprefix("ruff/")) for one in found)


def write(root, files):
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content if isinstance(content, bytes) else content.encode())


def test_a_real_project_from_its_first_commit_to_a_linked_worktree(unstarted):
    ws, imports = unstarted.workspace, "import attr\n\nimport shop\n\nprint(attr, shop)\n"
    files = {"pyproject.toml": '[tool.ruff]\nextend = "base.toml"\n', "notes.txt": OLD}
    files |= {"base.toml": 'lint.select = ["F", "I"]\n', "src/shop/__init__.py": ""}
    files |= {"dos.py": "print(old_mistake)\r\n", "gone.py": "x = 1\n", "big.bin": bytes(6 << 20)}
    write(ws, files)
    unstarted.configure('[providers.ruff]\nsettings_files = ["base.toml"]')
    daemon = unstarted.start()
    daemon.git("add", ".")
    assert findings(daemon, "--staged") == [("dos.py", "F821")]
    daemon.git("commit", "-qm", "first")

    (ws / "gone.py").unlink()
    (ws / "notes.txt").rename(ws / "notes.py")  # It was never judged as Python.
    changes = {"big.bin": b"\xff" * (6 << 20), "dos.py": "import os\r\n\r\nprint(old_mistake)\r\n"}
    write(ws, changes | {"sorted.py": imports, "unsorted.py": imports.replace("\n\n", "\n", 1)})
    assert findings(daemon) == [("dos.py", "F401"), ("notes.py", "F821"), ("unsorted.py", "I001")]
    assert findings(daemon, "--fix", cwd=ws / "src") == [("notes.py", "F821")]
    assert (ws / "unsorted.py").read_text() == imports
    assert (ws / "dos.py").read_bytes() == b"\r\nprint(old_mistake)\r\n"

    daemon.git("worktree", "add", "-q", linked := daemon.base / "linked")
    write(linked, {"src/shop/cart.py": "print(total)\n"})
    daemon.git("add", ".", cwd=linked)
    hook = daemon.env | {"GIT_INDEX_FILE": str(ws / ".git/worktrees/linked/index")}
    assert findings(daemon, "--staged", cwd=linked, env=hook) == [("src/shop/cart.py", "F821")]


def test_a_subdirectory_as_workspace_and_what_cannot_be_judged(project):
    part = project.workspace / "part"
    write(part, {"old.py": OLD})
    project.git("add", ".")
    project.git("commit", "-qm", "second")
    daemon = project.start(cwd=project.make_repository(project.base / "other"))
    daemon.cli("workspace", "add", part)
    write(project.workspace, {"part/old.py": "\n" + OLD, "part/new.py": OLD, "outside.py": OLD})
    daemon.git("add", ".")
    hook = daemon.env | {"GIT_INDEX_FILE": ".git/index"}
    assert findings(daemon, "--staged", cwd=part, env=hook) == [("new.py", "F821")]
    hook["GIT_INDEX_FILE"] = ".git/no-index"
    assert "GIT_INDEX_FILE" in daemon.cli("check", "--staged", cwd=part, env=hook, status=3).stderr
    (part / "new.py").rename(part / "back\\slash.py")
    assert "under that name" in daemon.cli("check", cwd=part, status=3).stderr


def test_each_caller_is_judged_by_what_it_may_read(project):
    write(project.workspace, {"ruff.toml": 'lint.select = ["T20"]\n', "src/a.py": ""})
    project.configure("[profiles.gated]\ngate_writes = true")
    daemon = project.start()
    narrow = daemon.pi(daemon.grant("narrow", profile="gated", read=["src"]))
    wide = daemon.pi(daemon.grant("wide", profile="gated"))
    for _ in range(2):  # Nothing is written, so all of these have one baseline.
        with pytest.raises(Refusal, match="check_denied"):
            narrow.call("write", path="src/a.py", content="x = unknown\n")
        with pytest.raises(Refusal, match="check_denied"):
            wide.call("write", path="src/a.py", content="print(1)\n")


def test_an_ignored_file_is_gated_like_any_other(project):
    write(project.workspace, {".gitignore": "local.py\n", "local.py": OLD})
    project.configure("[profiles.gated]\ngate_writes = true")
    pi = project.start().pi(project.grant(profile="gated"))
    pi.call("write", path="local.py", content="x = 1\n" + OLD)
    with pytest.raises(Refusal, match="check_denied"):
        pi.call("write", path="local.py", content="x = unknown\n" + OLD)


def test_an_edit_may_be_asked_for_a_directory(project):
    write(project.workspace, dict.fromkeys(["src/a.py", "src2/b.py"], "import os\n"))
    daemon = project.start()
    for scope, touched in (("src", "src/a.py"), (".", "src2/b.py")):
        asked = {"operation": "text-edit", "scope": {"paths": [scope]}, "callSite": "gate"}
        plan = host(daemon, "requestEditPlan", baseline=baseline(daemon), **asked)["proposal"]
        assert [step["path"] for step in plan["touchedResources"]] == [touched]
        apply = {"proposalId": plan["proposalId"], "intent": "user", "callSite": "gate"}
        assert host(daemon, "applyProposal", **apply)["applied"]
        assert (daemon.workspace / touched).read_text() == ""


def test_a_change_to_a_sarif_linters_settings_does_not_judge_itself(project):
    project.configure("""
        [providers.ruff]
        enabled = false
        [providers.wrapped]
        sarif = ["ruff", "check", "--no-cache", "--output-format", "sarif"]
        files = ["**/*.py", "**/*.toml"]
        settings_files = ["ruff.toml"]
    """)
    write(project.workspace, {"ruff.toml": "lint.select = []\n", "new.py": OLD})
    assert findings(project.start()) == [("new.py", "wrapped/F821")]
