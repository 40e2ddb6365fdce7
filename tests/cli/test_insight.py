"""`logs`, `why`, `watch` and notifications."""

import json
import os
import subprocess
import sys

import pytest

from gateway.client.log import read_events
from tests.support.agents import install_stand_ins, start, turn
from tests.support.clients import Refusal
from tests.support.daemon import GATEWAYD, eventually
from tests.support.terminal import Terminal


def test_logs_filter_explain_and_keep_the_terminal_safe(daemon):
    pi = daemon.pi(daemon.grant("a"))
    pi.call("write", path="file", content="x")
    with pytest.raises(Refusal):
        pi.call("read", path=".env")
    daemon.ee().request("\x1b[2J\x9b\u202e", {})
    daemon.stop()

    def selected(*options):
        return [
            json.loads(line) for line in daemon.cli("logs", "--json", *options).stdout.splitlines()
        ]

    (denial,) = selected("--denied")
    assert [e["method"] for e in selected("--grant", "a", "--plane", "pi")] == [
        "bind",
        "fs.write",
        "fs.read",
    ]
    assert selected("--since", denial["timestamp"])[0] == denial
    assert (selected("--since", "1h"), selected("--since", "2999-01-01")) == (selected(), [])
    for shown in (daemon.cli("logs").stdout, daemon.cli("logs", "--json").stdout):
        assert shown.replace("\n", "").isprintable()
    (row,) = daemon.cli_json("logs", "--summary", "--grant", "a")
    assert (row["ok"], row["denied"]) == (2, 1)
    assert "protected.secrets: **/.env" in daemon.cli("why", denial["request_id"], status=1).stdout
    piped = subprocess.run(
        f"{GATEWAYD} logs | head -0", shell=True, env=daemon.env, capture_output=True
    )
    assert piped.stderr == b""
    full = subprocess.run(
        f"{GATEWAYD} logs --summary > /dev/full", shell=True, env=daemon.env, capture_output=True
    )
    assert (full.returncode, full.stderr) == (1, b"gatewayd: the disk is full\n")
    assert subprocess.call(f"{GATEWAYD} logs >&-", shell=True, env=daemon.env) == 0


def test_following_loses_nothing_across_rotation(unstarted):
    unstarted.configure("[log]\nmax_bytes = 4096\nkeep = 100")
    argv = [GATEWAYD, "logs", "-f", "--json", "--plane", "ee"]
    with subprocess.Popen(argv, env=unstarted.env, stdout=subprocess.PIPE) as follower:
        try:
            ee = unstarted.start().ee()
            for number in range(100):
                ee.request("echo", {}, request_id=str(number))
            ids = [json.loads(follower.stdout.readline())["request_id"] for _ in range(100)]
        finally:
            follower.kill()
    assert ids == [str(number) for number in range(100)]


def test_why_names_the_rule(daemon):
    (daemon.workspace / "src").mkdir()
    (daemon.workspace / "src/link").symlink_to("/etc")
    (daemon.workspace / "self").symlink_to(".")
    (daemon.base / "alias").symlink_to("ws")
    daemon.grant("a", write=["src/**"])
    for arguments, status, words in [
        ("a write src/new.py", 0, "--write src/**"),
        ("a read .", 0, "--read **"),
        ("a write README", 1, "wider `--write`"),
        ("a read src/.env", 1, "protected.secrets"),
        ("a write src/.git/config", 1, "protected.read_only"),
        ("a read src/link/passwd", 1, "symlink"),
        ("a write ../alias/src/x", 0, "--write src/**"),
        ("a read self/src", 1, "symlink"),
        ("a read ../x", 1, "outside"),
        ("owner read .env", 0, "trusted"),
        ("nobody read x", 1, "no live grant"),
    ]:
        assert words in daemon.cli("why", *arguments.split(), status=status).stdout
    reader, writer = os.pipe()
    os.close(reader)  # Nobody reads the denial, and it is one all the same.
    argv = [GATEWAYD, "why", "a", "read", ".env"]
    assert subprocess.call(argv, env=daemon.env, cwd=daemon.workspace, stdout=writer) == 1
    os.close(writer)


def test_watch_follows_agents_and_a_command_tells_of_them(unstarted):
    install_stand_ins(unstarted)
    told = unstarted.base / "told"
    unstarted.configure(
        f"""[notify]\ncommand = ["sh", "-c", 'echo "$0 $GATEWAYD_STATE" >> {told}']"""
    )
    daemon = unstarted.start()
    owner = daemon.nebula()
    with Terminal(
        [GATEWAYD, "watch"], env=daemon.env | {"NO_COLOR": "1"}, cwd=daemon.base
    ) as person:
        person.expect("Denied")
        start(owner, "[red]$(id)")
        person.expect("[red]$(id)")
        turn(owner, "[red]$(id)", "hello")
        assert "\x1b[32m" not in person.expect("finished")
        for number in range(30):  # More than the terminal has rows.
            daemon.grant(f"g{number}")
        with pytest.raises(Refusal):
            daemon.pi().call("read", path=".env")
        assert " more" in person.expect("protected_path")
        daemon.kill()
        person.expect("not running")
        person.type("\x03")
        person.expect("\x1b[?1049l")  # It gives the screen back.
        assert person.process.wait(20) == 0
    assert (
        eventually(lambda: told.exists() and told.read_text())
        == "Agent [red]$(id) has finished finished\n"
    )


def test_logs_leave_out_the_owners_own_reads_unless_asked(daemon):
    daemon.pi(daemon.grant("a")).call("list", path=".")
    daemon.cli("status")
    daemon.cli("pane", "list")
    daemon.cli("agent", "read", "nobody", status=1)

    def methods(*options):
        return set(daemon.cli("logs", *options).stdout.split())

    own_reads = {"status", "access", "runtime.snapshot"}
    assert {"grant", "fs.list", "error"} <= methods()
    assert not own_reads & methods()
    assert own_reads <= methods("--all")
    assert '"method":"status"' in daemon.cli("logs", "--json").stdout


def test_since_passes_over_what_is_older_and_misses_nothing(tmp_path):
    events = [{"timestamp": f"T{n:05}", "pad": "x" * 200, "seq": n + 1} for n in range(6000)]
    for name, part in (
        ("log.2", events[:2000]),
        ("log.1", events[2000:4000]),
        ("log", events[4000:]),
    ):
        (tmp_path / name).write_text("".join(json.dumps(event) + "\n" for event in part))
    for first in (0, 1, 255, 1999, 2000, 2001, 3100, 4000, 5999, 6000):
        read = list(read_events(tmp_path / "log", f"T{first:05}"))
        assert read == events[-len(read) :]
        assert 0 <= len(read) - (6000 - first) < 300


def test_long_work_shows_on_a_terminal_that_it_goes_on():
    program = """
from gateway.cli.output import working
with working("checking"):
    input()
"""
    master, slave = os.openpty()
    argv = [sys.executable, "-c", program]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stderr=slave) as process:
        assert os.read(master, 100).startswith(b"\rchecking... 1 s")
        process.communicate(b"\n")
    assert os.read(master, 1000).endswith(b"\r\x1b[K")
    os.close(master)
    os.close(slave)


def test_why_a_grant_without_a_network_cannot_connect(unstarted):
    unstarted.configure("[profiles.off]\nnetwork = false\n")
    unstarted.start().grant("a", profile="off")
    found = unstarted.cli_json("why", "a", "connect", "x.test:443", status=1)
    assert found["reason"] == "no_network"
