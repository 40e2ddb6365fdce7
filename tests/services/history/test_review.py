"""`gatewayd diff` and `gatewayd agent log`."""

import json
import os
import shutil
import subprocess

import pytest

from gateway.core.secret_formats import redact
from tests.support.agents import acting_as, install_stand_ins, start, turn
from tests.support.daemon import GATEWAYD
from tests.support.history import at_work, call, commit, files_in, write

TOKEN = "ghp_" + "a1B2" * 9


def test_a_diff_leads_with_what_could_run_and_is_a_patch_in_a_pipe(daemon):
    root, copy = daemon.workspace, daemon.base / "copy"
    commit(daemon, {"app.py": "one\n", "gone": "x\n", "dos": b"a\r\nb\r\n", "turns": "x\n"})
    shutil.copytree(root, copy)
    with at_work(daemon):
        commit(daemon, {"app.py": "two\n", ".github/workflows/ci.yml": "on: push\n"})
        commit(daemon, {".husky/pre-commit": "only in a commit\n"})
        shutil.rmtree(root / ".husky")
        daemon.git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},sub")
        for name in ("gone", "turns"):
            (root / name).unlink()
        write(root, {"web/package.json": "{}", ".gitattributes": "* -diff\n", "turns/a": ""})
        write(root, {"dos": b"a\r\nc\r\n", "image": b"\0\1", 'o d"d\n\x1b[2J': "\x1b[2J\n"})
        (root / "link").symlink_to("app.py")
        (root / "app.py").chmod(0o755)
    write(root, {"later": "mine\n"})

    found = daemon.cli_json("diff", "run")
    assert [each["path"] for each in found["flagged"]] == [
        *["sub", ".gitattributes", ".github/workflows/ci.yml", ".husky/pre-commit"],
        "web/package.json",
    ]
    assert found["diffstat"] == {"files": 11, "insertions": 7, "deletions": 4}
    assert len(found["commits"]) == 2 and "-one\n+two\n" in found["patch"]
    assert found["patch"].index("package.json") < found["patch"].index("app.py")
    stat = daemon.cli("diff", "run", "--stat").stdout
    assert stat.startswith("Could run on the host") and "\x1b" not in stat and "@@" not in stat
    assert "app.py" not in daemon.cli_json("diff", "run", "dos")["patch"]

    patch = subprocess.check_output([GATEWAYD, "diff", "run"], cwd=root, env=daemon.env)
    subprocess.run(["git", "apply"], input=patch, cwd=copy, env=daemon.env, check=True)
    os.unlink(root / "later")
    assert files_in(copy) == files_in(root)


def test_the_log_keeps_reported_and_observed_apart_and_secrets_out(unstarted):
    install_stand_ins(daemon := unstarted)
    nebula = daemon.start().nebula()
    agent = start(nebula, "a")
    given = {"command": f"curl -H 'X-Token: {TOKEN}' private-words"}
    used = {"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": given}
    payload = json.dumps(used | {"transcript_path": "/home/t.jsonl"})
    write(daemon.workspace, {".git/payload": payload})
    script = "$PEBREL_HOOK_EXE claude < .git/payload; git rm -q file; git commit -qm gone"
    turn(nebula, "a", f"sh {script}; gatewayd undo a; echo {TOKEN}")
    turn(nebula, "a", "hello")
    with pytest.raises(Exception, match="not_found"):
        acting_as(nebula, agent).call("pane.read", pane_id=999)
    assert daemon.cli_json("agent", "list")[0]["changes"] == {
        "files": 1,
        "insertions": 0,
        "deletions": 1,
        "commits": 1,
    }
    assert (
        "1 file +0 -1, 1 commit"
        in daemon.cli("watch", "--once", env=daemon.env | {"COLUMNS": "200"}).stdout
    )
    daemon.cli("agent", "stop", "a")

    log = daemon.cli_json("agent", "log", "a")
    first, second = log["turns"]
    (tool,) = first["reported"]["tools"]
    assert tool["command"] == "curl -H 'X-Token: [removed]' private-words"
    assert [(f["path"], f["status"]) for f in first["observed"]["files"]] == [("file", "deleted")]
    assert [c["subject"] for c in first["observed"]["commits"]] == ["gone"]
    assert [denial["method"] for denial in first["denials"]] == ["undo"]
    assert not second["observed"]["files"] and second["outcome"] == "completed"
    assert "heard: hello" in log["screen"] and log["transcript"] == "/home/t.jsonl"
    text = daemon.cli("agent", "log", "a").stdout
    assert (
        text.index("Reported") < text.index("curl") < text.index("Observed") < text.index("deleted")
    )

    assert daemon.events(event="agent.turn")[0]["tools"] == {"Bash": 1}
    assert "private-words" not in daemon.paths().log_file.read_text()
    daemon.stop()
    (store,) = daemon.paths().history_stores.iterdir()
    assert TOKEN.encode() not in store.read_bytes() and store.stat().st_mode & 0o777 == 0o600


def test_under_run_an_agents_hooks_make_the_turns(unstarted):
    install_stand_ins(daemon := unstarted)
    daemon.start().cli("run", "--", "claude", input="sh echo two > file\nsh echo three > file\n")
    assert len(call(daemon, "agent.log", name="run")["turns"]) == 2
    daemon.cli("undo", "run", "--yes")
    assert (daemon.workspace / "file").read_text() == "two\n"


@pytest.mark.parametrize(
    ("command", "kept"),
    [
        (f"gh auth {TOKEN}extra now", "gh auth [removed] now"),
        ("git push https://me:hunter2@host/x", "git push https://me:[removed]@host/x"),
        ("DB_PASSWORD='two words' make", "DB_PASSWORD=[removed] make"),
        (
            "curl -H 'Authorization: Bearer abcdefgh123'",
            "curl -H 'Authorization: Bearer [removed]'",
        ),
        ("login --password hunter2 -v", "login --password [removed] -v"),
        ("-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY----- >k", "[removed] >k"),
        ('TOKEN="$TOKEN" rm notes.py; git reset --hard', None),
    ],
)
def test_known_credentials_are_removed_whole(command, kept):
    assert redact(command) == (kept or command)
