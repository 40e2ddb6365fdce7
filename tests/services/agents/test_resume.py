"""A resumed agent has no more rights than it had."""

from tests.support.agents import acting_as, start
from tests.support.daemon import eventually


def grant_of(daemon, name):
    found = next(g for g in daemon.admin().status().grants if g.name == name)
    return found.parent, found.profile, found.write, found.expires_at


def may_write(daemon, name, path):
    return daemon.cli("why", name, "write", path, status=None).returncode == 0


def test_it_returns_under_its_parent_or_asks_for_a_profile(daemon):
    (daemon.workspace / "src").mkdir()
    low = daemon.nebula(daemon.grant("low", write=["src/**"], ttl_seconds=600))
    session = start(low, "child", "pi")["session_id"]
    before = grant_of(daemon, "child")
    daemon.admin().revoke("child")
    resumed = daemon.cli_json("agent", "resume", "child")
    assert resumed["agent"]["session_id"] == session and resumed["pane_id"] in low.panes()
    assert grant_of(daemon, "child") == before and before[0] == "low"

    daemon.grant("low", replace=True)  # Another grant, with the old one's name.
    assert "--profile" in daemon.cli("agent", "resume", "child", status=1).stderr
    daemon.cli("agent", "resume", "child", "--profile", "agent")
    assert grant_of(daemon, "child") == ("owner", "agent", ["**"], None)


def test_a_changed_profile_can_only_narrow_it_and_an_amendment_stays(daemon, owner):
    def reconfigure(write):
        reloads = len(daemon.events(event="config.reloaded"))
        daemon.configure(f"[profiles.agent]\n{write}")
        daemon.process.send_signal(1)
        eventually(lambda: len(daemon.events(event="config.reloaded")) > reloads)

    def writable():
        return {folder for folder in "abc" if may_write(daemon, "x", f"{folder}/file")}

    def stop_and_resume():
        daemon.admin().revoke("x")
        daemon.cli("agent", "resume", "x")

    reconfigure('write = ["a", "b"]')
    start(owner, "x", "pi")
    reconfigure('write = ["b", "c"]\ntrusted = true')
    stop_and_resume()
    assert writable() == {"b"} and not may_write(daemon, "x", "b/.env")
    reconfigure("")
    stop_and_resume()
    assert writable() == {"b"}
    daemon.cli("amend", "x", "--write", "c")
    stop_and_resume()
    assert writable() == {"c"}


def test_a_sibling_resumes_it_as_its_own_child(daemon, owner):
    first = start(owner, "first", "pi")
    start(owner, "second", "pi")
    daemon.admin().revoke("second")
    argv = ["gatewayd", "agent", "resume", "second"]
    assert acting_as(owner, first).call("pane.exec", pane_id=first["pane_id"], argv=argv)["success"]
    assert grant_of(daemon, "second")[:2] == ("first", "agent")
