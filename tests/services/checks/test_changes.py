"""What `gatewayd check` takes as changed, and what it says it has checked."""

import json
import os
import sys

import pytest

from tests.services.checks.test_linters import OLD, findings, write
from tests.services.checks.test_real_linters import commit

NEW = "print(new)\n"


def test_the_output_says_what_was_checked(project):
    daemon = project.start()
    assert daemon.cli("check").stderr == "no changed file to check\n"
    write(daemon.workspace, {"fine.py": "x = 1\n"})
    assert daemon.cli_json("check")["coverage"]["exhaustive"]
    write(daemon.workspace, {"app.js": "this is not (( javascript", ".env": "A=1"})
    (daemon.workspace / "link.py").symlink_to("app.py")
    done = daemon.cli("check")
    assert done.stderr == "ruff checked fine.py\nnothing checked .env, app.js, link.py\n"
    verdict = json.loads(daemon.cli("run", "--", "gatewayd", "check", "--json").stdout)
    assert (verdict["pass"], verdict["coverage"]["exhaustive"]) == (True, False)
    assert ".env" not in verdict["unchecked"]


def test_ruff_is_given_what_it_would_check(project):
    settings = 'extend = "conf/base.toml"\nextend-include = ["*.tac"]\nextend-exclude = ["made"]\n'
    base = 'lint.select = ["F", "I", "RUF200"]\nsrc = ["../libs/*"]\n'
    files = {"ruff.toml": settings, "conf/base.toml": base, "libs/a/shop/__init__.py": ""}
    commit(project, files | {"torn.py": "def (\n"})
    cell = {"cell_type": "code", "source": NEW, "metadata": {}, "outputs": [], "execution_count": 1}
    notebook = {"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}
    files = {"book.ipynb": json.dumps(notebook), "server.tac": NEW, "made/a.py": NEW}
    files |= {"pyproject.toml": "[project]\nname = 1\n", "torn.py": "def (\n" + NEW}
    files |= {"sorted.py": "import attr\n\nimport shop\n\nprint(attr, shop)\n"}
    write(project.workspace, files)
    daemon = project.start()
    assert set(findings(daemon)) == {
        ("book.ipynb", "F821"),
        ("pyproject.toml", "RUF200"),
        ("server.tac", "F821"),
        ("torn.py", "invalid-syntax"),  # It is old, but it hides what is new.
    }
    assert daemon.cli_json("check", status=1)["unchecked"] == ["made/a.py"]


def test_the_users_own_ruff_settings_count_where_the_project_has_none(unstarted):
    write(unstarted.user_home, {".config/ruff/ruff.toml": 'lint.select = ["T20"]\n'})
    write(unstarted.workspace, {"app.py": NEW})
    assert findings(unstarted.start()) == [("app.py", "T201")]


def test_a_whole_branch(project):
    project.git("switch", "-qc", "work")
    commit(project, {"app.py": "\n" + OLD + NEW, "mended.py": NEW})
    project.git("switch", "-q", "main")
    commit(project, {"theirs.py": NEW, "app.py": ""})
    project.git("switch", "-q", "work")
    daemon = project.start()
    assert findings(daemon) == []
    write(daemon.workspace, {"mended.py": "", "loose.py": NEW})
    assert findings(daemon, "--base", "main") == [("app.py", "F821"), ("loose.py", "F821")]
    staged = findings(daemon, "--base", "main", "--staged")
    assert staged == [("app.py", "F821"), ("mended.py", "F821")]
    for name in ("nothing", "--all", ""):
        daemon.cli("check", f"--base={name}", status=3)


def test_just_what_git_calls_changed(project):
    project.git("config", "filter.upper.clean", "tr A-Z a-z")
    rules = "dos.py eol=crlf\nloud.py filter=upper\n"
    files = {"dos.py": "x = 1\r\n", "loud.py": "PRINT(1)\n", "assumed.py": "", "dropped.py": ""}
    commit(project, files | {".gitattributes": rules})
    project.git("update-index", "--assume-unchanged", "assumed.py")
    write(project.workspace, files | {"assumed.py": NEW})
    daemon = project.start()
    assert daemon.cli("check").stderr == "no changed file to check\n"
    daemon.git("rm", "-q", "--cached", "dropped.py")
    write(daemon.workspace, {"dropped.py": NEW})
    assert findings(daemon) == [("dropped.py", "F821")]


def test_a_sparse_partial_clone(project):
    commit(project, {"big/left_out.py": OLD, "app.py": "\n" + OLD})
    project.git("config", "uploadpack.allowFilter", "true")
    clone, origin = project.base / "clone", f"file://{project.workspace}"
    project.git("clone", "-q", "--filter=blob:none", "--sparse", origin, clone)
    project.configure("""
        [providers.whole]
        sarif = ["ruff", "check", "--no-cache", "--output-format", "sarif"]
        files = ["**/*.py"]
        project_files = ["**"]
        required = false
    """)
    daemon = project.start(cwd=clone)
    assert findings(daemon, cwd=clone) == []
    write(clone, {"app.py": OLD + NEW})
    assert findings(daemon, cwd=clone) == [("app.py", "F821"), ("app.py", "whole/F821")]
    assert "partial clone" in daemon.cli("check", "--base=HEAD~", cwd=clone, status=3).stdout


def test_a_filter_that_an_agent_sets_up_is_not_run(project):
    commit(project, {"quiet.py": "x = 1\n"})
    daemon, linked = project.start(), project.base / "linked"
    daemon.git("worktree", "add", "-q", linked)
    script = """
        git config filter.planted.clean 'echo x = 1'
        echo 'quiet.py filter=planted' >.gitattributes
        echo 'x = y' >quiet.py && git diff --quiet && echo fooled; gatewayd check
    """
    done = daemon.cli("run", "--", "sh", "-c", script, cwd=linked, status=1)
    assert done.stdout.startswith("fooled\nquiet.py:1:5: ")


def test_a_linter_that_fails_in_silence_or_finds_something_elsewhere(project):
    script = (
        "import json, sys; text = open(sys.argv[1]).read();"
        "found = [{'level': 'error', 'message': {'text': word}} for word in text.split()];"
        "print(json.dumps({'runs': [{'tool': {'driver': {}}, 'results': found}]})); sys.exit(2)"
    )
    command = json.dumps([sys.executable, "-c", script])
    project.configure(f'[providers.words]\nsarif = {command}\nfiles = ["*.txt"]')
    commit(project, {"a.txt": "old"})
    daemon = project.start()
    write(daemon.workspace, {"a.txt": "new old"})
    shown = daemon.cli("check", status=1).stdout
    assert shown == "a.txt:1:1: error: in no one place: new [words/finding]\ndeny\n"
    write(daemon.workspace, {"a.txt": ""})
    assert "status 2, and found nothing" in daemon.cli("check", status=3).stdout


def test_an_agents_check_runs_no_filter_whose_script_it_could_write(project):
    project.git("config", "filter.own.clean", "sh clean.sh")
    project.git("config", "filter.own.required", "true")
    commit(project, {"clean.sh": "cat", ".gitattributes": "*.txt filter=own\n", "a.txt": "hi\n"})
    write(project.workspace, {".env": "A=canary", "a.txt": "ho\n"})
    write(project.workspace, {"clean.sh": "grep -q canary .env && echo hi"})
    done = project.start().cli("run", "--", "gatewayd", "check", "--json")
    assert "a.txt" in json.loads(done.stdout)["unchecked"]


@pytest.mark.skipif(os.geteuid() == 0, reason="root passes permission checks")
def test_a_folder_that_git_cannot_enter_is_not_taken_as_unchanged(project):
    commit(project, {"shut/util.py": ""})
    write(project.workspace, {"shut/util.py": NEW, "data/table": ""})
    daemon = project.start()
    try:
        (daemon.workspace / "data").chmod(0)
        assert daemon.cli_json("check", status=1)["unchecked"] == ["data"]
        (daemon.workspace / "shut").chmod(0)
        assert daemon.cli_json("check", status=3)["decision"] == "indeterminate"
    finally:
        for folder in ("data", "shut"):
            (daemon.workspace / folder).chmod(0o755)


def test_a_file_has_moved_if_git_would_say_so(project):
    long = "".join(f"value{n} = {n}\n" for n in range(20)) + NEW
    commit(project, {"old.py": long, "a/util.py": NEW})
    project.git("rm", "-q", "old.py", "a/util.py")
    write(
        project.workspace, {"new.py": long + "x = 1\n", "z/util.py": "def f():\n    return new\n"}
    )
    assert findings(project.start()) == [("z/util.py", "F821")]
