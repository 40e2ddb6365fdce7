import json

import pytest


def found(daemon, query, **options):
    return [
        hit["content"] for hit in daemon.cli_json("memory", "search", query, **options)["results"]
    ]


@pytest.mark.parametrize("serving", [True, False])
def test_commands_and_the_round_trip(unstarted, serving):
    daemon = unstarted
    daemon.configure("[memory]\nsemantic = false")
    other = daemon.make_repository(daemon.base / "other")
    if serving:
        daemon.start("--workspace", daemon.workspace, "--workspace", other)
    (daemon.workspace / "src").mkdir()
    text = "Use tabs 界\n\x1b[2J\u2028here"
    daemon.cli("memory", "remember", text, "--anchor", "a.py::main", cwd=daemon.workspace / "src")
    gone = daemon.cli("memory", "remember", "old", "--kind", "journal").stdout.strip()
    assert daemon.cli_json("memory", "forget", gone) == {"forgotten": 1}
    recalled = daemon.cli("memory", "recall", "src/a.py").stdout
    assert "Use tabs" in recalled
    assert "\x1b" not in recalled + daemon.cli("memory", "list").stdout

    exported = daemon.cli("memory", "export").stdout
    (other / "file").write_bytes(b"\xef\xbb\xbf" + exported.replace("\n", "\r\n\r\n").encode())
    assert daemon.cli_json("memory", "import", "file", cwd=other) == {"imported": 2, "known": 0}
    latin = daemon.env | {"PYTHONIOENCODING": "latin-1"}
    assert daemon.cli("memory", "export", cwd=other, env=latin).stdout == exported
    assert "not UTF-8" in daemon.cli("memory", "remember", "\udcff", status=1).stderr
    assert daemon.cli_json("memory", "import", input=exported) == {"imported": 0, "known": 2}
    for bad in (
        '{"content": "x", "createdAt": "2024-13-01T00:00:00Z"}',
        json.dumps({"content": "ghp_" + "a1" * 18}),
    ):
        refused = daemon.cli("memory", "import", input=f'{{"content": "new"}}\n{bad}', status=1)
        assert "line 2" in refused.stderr
    daemon.cli("memory", "restore", gone)
    assert sorted(found(daemon, "tabs old new")) == [text, "old"]
    assert daemon.events(method="ee.daemon.write")[0]["grant"] == "owner"


def test_revoke_withdraws_what_a_generation_wrote_reversibly(daemon):
    true = daemon.ee().call("write", content="port is 80")["id"]
    daemon.ee(daemon.grant("a")).call("write", content="port of an earlier generation")
    daemon.ee(daemon.grant("a")).call("write", content="port is 666", supersedes=true)
    assert daemon.cli_json("revoke", "a", "--forget")["forgotten"] == 1
    assert sorted(found(daemon, "port")) == ["port is 80", "port of an earlier generation"]
    assert len(daemon.cli_json("memory", "list", "--forgotten")) == 1
    daemon.cli("memory", "restore", "--grant", "a", "--generation", 2)
    assert sorted(found(daemon, "port")) == ["port is 666", "port of an earlier generation"]


def test_in_a_sandbox_it_is_that_grant(daemon):
    owners = daemon.ee().call("write", content="the owner's")["id"]
    forged = json.dumps({"content": "forged", "grant": "owner", "generation": 1})
    script = "gatewayd memory remember mine && gatewayd memory import"
    script += f" && ! gatewayd memory forget {owners}"
    daemon.cli("run", "--name", "inside", "--", "sh", "-c", script, input=forged)
    authors = {memory["content"]: memory["grant"] for memory in daemon.cli_json("memory", "list")}
    assert authors == {"the owner's": "owner", "mine": "inside", "forged": "inside"}
