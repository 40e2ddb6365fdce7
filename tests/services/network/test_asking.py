"""An unlisted host waits for the user, who allows or denies it."""

import json

from tests.support.agents import acting_as, commit_a_file
from tests.support.daemon import eventually

CURL = "curl -sS -m 60"
GUARDED = "--profile", "guarded"
QUIET = '[kinds.quiet]\ncommand = ["sleep", "600"]\nhosts = ["model.other.test"]\n'


def questions(daemon, count=1):
    return eventually(lambda: len(found := daemon.admin().status().questions) == count and found)


def test_a_waiting_connection_goes_on_once_it_is_allowed(unstarted, shell, internet):
    note = f'printf "%s: %s\\n" "$0" "$1" >> {unstarted.base}/notified'
    unstarted.configure(f"notify.command = {json.dumps(['sh', '-c', note])}\n")
    sh, daemon = shell(*GUARDED), unstarted
    url = "https://example.test/hello"
    waiting = [sh.begin(f"{CURL} {url}"), sh.begin(f"{CURL} --noproxy '*' {url}")]
    (question,) = questions(daemon)
    assert (question.target, question.command) == (
        "example.test:443",
        "gatewayd allow a example.test",
    )
    assert question.command in daemon.cli("watch", env=daemon.env | {"COLUMNS": "200"}).stdout
    assert question.command in daemon.cli("hosts").stdout
    assert "owner" in sh("gatewayd allow a example.test")
    assert question.command in sh("gatewayd why a connect example.test:443")
    assert internet.seen("lookup") == []

    assert daemon.cli("allow", "a", "example.test").stdout == "a may reach example.test\n"
    assert [each.result() for each in waiting] == ["hello from example.test"] * 2
    assert (
        "has the rule example.test" in daemon.cli("why", "a", "connect", "example.test:80").stdout
    )
    assert (daemon.base / "notified").read_text().splitlines() == [
        "a wants to reach example.test:443: To allow it, run in ws: gatewayd allow a example.test"
    ]
    assert daemon.admin().status().questions == []

    daemon.cli("allow", "a", "localhost:5432")
    daemon.stop()
    daemon.start()
    assert sh(f"{CURL} {url}") == "hello from example.test"
    assert sh("head -1 < /dev/tcp/localhost/5432") == "greetings from 127.0.0.1"
    daemon.cli("deny", "a", "localhost")
    assert "refused" in sh(": < /dev/tcp/localhost/5432")


def test_deny_answers_a_question_and_takes_a_host_back(shell):
    sh = shell(*GUARDED)
    waiting = sh.begin(f"{CURL} http://www.other.test/hello")
    questions(sh.daemon)
    sh.daemon.cli("deny", "a", "*.other.test")
    assert "it is denied" in waiting.result()

    sh.daemon.cli("allow", "a", "*.example.test")
    sh.type("curl -sSN https://www.example.test/stream; echo ended $?")
    sh.shows("first")
    sh.daemon.cli("deny", "a", "www.example.test")
    assert "second" not in sh.shows("ended 56")
    assert sh(f"{CURL} https://api.example.test/hello") == "hello from api.example.test"
    assert sh.fates(3) == [
        ("api.example.test:443", "ok"),
        ("www.example.test:443", "host_denied"),
        ("www.other.test:80", "host_denied"),
    ]
    assert "without `!`" in sh.daemon.cli("allow", "a", "!a.test", status=1).stderr

    sh.type(f"for n in $(seq 16); do {CURL} http://$n.test & done")
    questions(sh.daemon, 16)
    assert "allow a one-more.test" in sh(f"{CURL} http://one-more.test")


def test_always_is_remembered_for_the_workspace_and_follows_it(unstarted, shell):
    commit_a_file(unstarted)
    first, second, daemon = shell(*GUARDED), shell(*GUARDED, name="b"), unstarted
    waiting = second.begin(f"{CURL} https://example.test/hello")
    questions(daemon)
    assert "remembered" in daemon.cli("allow", first.name, "example.test", "--always").stdout
    assert waiting.result() == "hello from example.test"
    said = daemon.cli("run", *GUARDED, "--", "curl", "-m1", "https://www.other.test", status=28)
    assert "gatewayd allow run www.other.test (with --always" in said.stderr
    assert "With `--always`" in daemon.cli("allow", "run", "www.other.test", status=1).stderr
    ended = daemon.cli_json("allow", "run", "www.other.test", "--always")
    assert (ended["amended"], ended["remembered"]) == (False, True)
    assert "no live grant" in daemon.cli("allow", "a.test", "a", "--always", status=1).stderr
    assert "still remembered" in daemon.cli("deny", "a", "www.other.test").stderr

    assert daemon.cli_json("hosts", "--remove", "example.test")["always"] == ["www.other.test"]
    assert "not remembered" in daemon.cli("hosts", "--remove", "example.test", status=1).stderr
    daemon.cli("why", "b", "connect", "example.test", status=1)

    daemon.cli("revoke", "--all")
    daemon.stop()
    daemon.workspace = daemon.workspace.rename(daemon.base / "moved")
    daemon.start()
    run = "run", "--host", "a.test", "--", "curl", "-sS", "https://www.other.test/hello"
    assert daemon.cli(*run).stdout == "hello from www.other.test\n"
    daemon.cli(*run, cwd=daemon.make_repository(daemon.base / "other"), status=56)


def test_a_child_reaches_no_more_than_its_ancestors(unstarted, shell):
    unstarted.configure(QUIET)
    parent, daemon = shell(*GUARDED), unstarted
    agent = parent.nebula.call("agent.start", name="child", kind="quiet")["action"]["agent"]
    client = acting_as(parent.nebula, agent)
    access = {"nebula": {"socket": client.address, "token": client.token}}
    child = shell(name="child", access=access, pane=agent["pane_id"])
    assert child(f"{CURL} https://model.other.test/hello") == "hello from model.other.test"
    daemon.cli("why", "a", "connect", "model.other.test", status=1)

    waiting = child.begin(f"{CURL} https://example.test/hello")
    assert questions(daemon)[0].command == "gatewayd allow a example.test"
    assert "no more than 'a'" in daemon.cli("allow", "child", "example.test", status=1).stderr
    daemon.cli("allow", "a", "example.test")
    assert waiting.result() == "hello from example.test"
    daemon.cli("deny", "child", "example.test")
    assert "it is denied" in child(f"{CURL} http://example.test/hello")
    assert parent(f"{CURL} http://example.test/hello") == "hello from example.test"


def test_review_shows_the_hosts_that_an_agent_contacted(unstarted, shell):
    commit_a_file(unstarted)
    unstarted.configure(QUIET)
    daemon = unstarted.start()
    started = daemon.cli_json("agent", "start", "quiet", "--worktree", "--host", "example.test")
    sh = shell(name="quiet", access=daemon.owner(), pane=started["pane_id"])
    sh(f"{CURL} https://example.test/hello https://www.other.test; git commit --allow-empty -m x")
    sh.connections(2)
    sh.begin("curl -sN http://example.test/stream")
    eventually(lambda: daemon.cli_json("hosts")["grants"][0]["connections"])
    hosts = {c["target"]: c for c in daemon.cli_json("agent", "log", "quiet")["hosts"]}
    assert {target: (c["connections"], c["denied"]) for target, c in hosts.items()} == {
        "example.test:443": (1, 0),
        "example.test:80": (1, 0),
        "www.other.test:443": (0, 1),
    }
    assert hosts["example.test:443"]["bytes_sent"] > 0
    assert "Hosts contacted:\n  example.test:443" in daemon.cli("agent", "log", "quiet").stdout
    assert "1 denied" in daemon.cli("agent", "merge", "quiet", "--yes").stdout


def test_a_narrowed_child_of_a_grant_that_a_flag_filters_can_be_denied(unstarted, shell):
    unstarted.configure(QUIET)
    (unstarted.workspace / "src").mkdir()
    shell("--host", "example.test")("gatewayd agent start quiet --write src")
    unstarted.cli("why", "quiet", "connect", "example.test")
    unstarted.cli("deny", "quiet", "example.test")
    unstarted.cli("why", "quiet", "connect", "example.test", status=1)
