"""`[workspaces."PATH"]`, `.worktreeinclude`, `--allow-secret` and `--mount`."""

import subprocess

import pytest

from gateway.client import AdminClient, ClientError
from gateway.core.config_file import load_config
from gateway.core.errors import Invalid
from tests.support.agents import acting_as, install_stand_ins, start, turn
from tests.support.daemon import GATEWAYD, eventually
from tests.support.history import call, commit, files_in, write


@pytest.fixture
def project(unstarted):
    """Takes the project's settings, and returns the running daemon."""
    install_stand_ins(unstarted)
    commit(unstarted, {".gitignore": ".env*\nlocal/\n*.cfg\nready\n"})
    write(unstarted.workspace, {".env": "DEV=1\n", ".env.prod": "PROD=1\n"})
    write(unstarted.base, {"web/page": "page\n", "web/.env": "WEB=1\n", "out/old": ""})

    def configured(settings="", more=""):
        unstarted.configure(f'{more}\n[workspaces."{unstarted.workspace}/"]\n{settings}')
        return unstarted.start()

    return configured


def in_shell(daemon, name, script):
    pane = next(a["pane_id"] for a in call(daemon, "agents") if a["name"] == name)
    return daemon.nebula().call("pane.exec", pane_id=pane, argv=["sh", "-c", script])["stdout"]


def test_a_new_worktree_is_filled_and_set_up_in_the_sandbox(project):
    daemon = project(
        """
        profile = "dev"
        mounts = ["../web", "../out:rw"]
        allow_secrets = [".env"]
        copy = [".env"]
        setup = "cat .env ../../web/page ../../web/.env; touch ready ../../out/new ../../escaped"
        """,
        "profiles.dev.network = false",
    )
    root, fork = daemon.workspace, daemon.base / "ws-worktrees/a"
    commit(
        daemon, {".worktreeinclude": b"\xef\xbb\xbflocal/\r\n\r\n.env.prod\r\n*.cfg\r\nloose\r\n"}
    )
    write(root, {"local/deep/a": "a\n", "my.cfg": "cfg\n", "loose": "not ignored\n"})
    (root / "my.cfg").chmod(0o600)
    (root / "local/link").symlink_to(root / ".env.prod")

    said = daemon.cli(
        "agent", "start", "claude", "--name", "a", "--worktree", "--allow-dirty"
    ).stderr
    assert "DEV=1\npage\n" in said and "WEB" not in said and "cannot have copied: .env.prod" in said
    left = {b".env.prod", b"loose"}
    assert files_in(fork).items() >= {i for i in files_in(root).items() if i[0] not in left}
    assert not left & files_in(fork).keys() and (fork / "ready").exists()
    assert (daemon.base / "out/new").exists() and not (daemon.base / "escaped").exists()
    assert call(daemon, "agents")[0]["profile"] == "dev"
    assert daemon.cli_json("diff", "a", "--stat")["diffstat"]["files"] == 0
    assert daemon.pi(daemon.grant("files")).call("read", path=".env")["content"] == "DEV=1\n"


def test_a_setup_that_fails_or_is_interrupted_leaves_nothing(project):
    daemon = project(
        'setup = "echo going; test -e fail || exec sleep 600; echo broken >&2; exit 3"'
    )
    words = "agent", "start", "claude", "--worktree"
    with subprocess.Popen(
        [GATEWAYD, *words], cwd=daemon.workspace, env=daemon.env, stderr=subprocess.PIPE
    ) as command:
        assert b"going\n" in iter(command.stderr.readline, b"")
        command.terminate()
    eventually(lambda: not daemon.git("branch", "--list", "pebrel/*"))
    commit(daemon, {"fail": ""})
    said = daemon.cli(*words, status=1).stderr
    assert "broken\n" in said and "exited with 3" in said
    assert len(daemon.admin().status().grants) == 1 and not call(daemon, "agents")
    assert not list((daemon.base / "ws-worktrees").iterdir())


def test_an_agent_gets_no_copy_of_what_it_may_not_read_and_cannot_widen(project):
    daemon = project('copy = [".env", "*.cfg"]')
    write(daemon.workspace, {"my.cfg": "cfg\n"})
    lead = acting_as(daemon.nebula(), start(daemon.nebula(), "lead"))
    lead.call("agent.fork", name="b", kind="claude", source_cwd=str(daemon.workspace))
    fork = daemon.base / "ws-worktrees/b"
    assert (fork / "my.cfg").exists() and not (fork / ".env").exists()
    control = AdminClient(socket=in_shell(daemon, "lead", "printf %s $GATEWAYD_CONTROL_SOCKET"))
    for more in ({"allow_secrets": [".env"]}, {"mounts": [str(daemon.base)]}):
        with pytest.raises(ClientError, match="for the owner"):
            control.call("agent.start", {"kind": "claude"} | more, object)


def test_the_flags_of_run_and_what_a_launch_says(project):
    daemon, cat = project(), ["--", "cat", ".env", ".env.prod", "../web/page"]
    hidden = daemon.cli("run", *cat, status=1)
    assert not hidden.stdout
    assert "hiding .env, .env.prod. To let one in, add `--allow-secret .env`" in hidden.stderr
    allowed = daemon.cli("run", "--allow-secret", ".env", "--mount", "../web", *cat)
    assert allowed.stdout == "DEV=1\npage\n" and "hiding .env.prod." in allowed.stderr
    mounts = "--mount", "../web", "--mount", "../out:rw"
    daemon.cli("run", *mounts, "--", "sh", "-c", "touch ../out/new && ! touch ../web/new")
    assert "does not exist" in daemon.cli("grant", "a", "--mount", "nowhere", status=1).stderr
    assert "without `..`" in daemon.cli("grant", "a", "--allow-secret", "../x", status=1).stderr
    files = daemon.pi(daemon.cli_json("grant", "a", "--allow-secret", ".env"))
    assert {e["name"] for e in files.call("list", path=".")["entries"]} & {".env", ".env.prod"} == {
        ".env"
    }


def test_a_resume_adds_to_what_it_had_and_why_answers_for_the_shell(project):
    daemon, web = project(), "../web/page"

    def why(*question):
        found = daemon.cli_json("why", "a", *question, status=None)
        return found["allowed"], found["shell"] and found["shell"]["allowed"]

    daemon.cli("agent", "start", "claude", "--name", "a", "--allow-secret", ".env")
    daemon.cli("agent", "wait", "a", "--state", "idle")
    write(daemon.workspace, {".env.late": "LATE=1\n"})
    turn(daemon.nebula(), "a", f"sh cat .env .env.prod .env.late {web} > seen")
    assert (daemon.workspace / "seen").read_text() == "DEV=1\nLATE=1\n"
    in_shell(daemon, "a", "true")
    assert (why("read", ".env.prod"), why("read", ".env.late")) == ((False, None), (False, True))
    assert (
        "In its shell it is allowed" in daemon.cli("why", "a", "write", ".envrc", status=1).stdout
    )

    daemon.admin().revoke("a")
    assert "hiding .env.late" in daemon.cli("agent", "resume", "a", "--mount", "../web").stderr
    assert in_shell(daemon, "a", f"cat .env .env.late {web}") == "DEV=1\npage\n"
    assert (why("read", web), why("write", web)) == ((False, True), (False, None))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('[workspaces."code/web"]', "must start with"),
        ('[workspaces."/a"]\nprofile = "none"', "there is no profile 'none'"),
        ('[workspaces."/a"]\nsetpu = "x"', "setpu: unknown key"),
        ('[workspaces."~/a"]\nallow_secrets = ["/x"]', "must be relative"),
    ],
)
def test_a_mistake_in_a_projects_settings_is_named(tmp_path, text, problem):
    (file := tmp_path / "config.toml").write_text(text)
    with pytest.raises(Invalid, match=problem):
        load_config(file)
