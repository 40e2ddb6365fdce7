"""Just past a documented limit, the refusal names it, and a daemon short of memory goes on serving.

Frames, names, nesting, single globs, tabs and descriptors are tested with their planes.
"""

import resource
import sqlite3
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from gateway.client import ClientError
from tests.support.clients import Closed, Refusal, Wire
from tests.support.daemon import GATEWAYD, Daemon, eventually
from tests.support.needs import need_extra

KIB, MIB = 1 << 10, 1 << 20
MEMORY_CAP = 512 * MIB  # Thread stacks count, though they are hardly touched.


@pytest.fixture(scope="module")
def capped():
    """One daemon takes every refusal."""
    with (
        tempfile.TemporaryDirectory(prefix="gw", dir="/tmp") as base,
        closing(Daemon(Path(base).resolve())) as daemon,
    ):
        daemon.start(strict=False)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        yield daemon


@pytest.fixture
def daemon(capped):
    yield capped
    assert capped.pi(capped.grant("afterwards")).call("stat", path=".")["type"] == "directory"


def refused(cause, call, *args, **params):
    with pytest.raises((Refusal, ClientError), match=cause):
        call(*args, **params)


def sparse(path, size, start=b""):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)


def test_grants_and_workspaces(daemon):
    ten_years = 10 * 366 * 86400
    globs = [f"f{number}" for number in range(256)]
    exclusions = [f"!{glob}/x" for glob in globs]
    daemon.grant(read=globs + exclusions, ttl_seconds=ten_years)
    refused("ttl_seconds", daemon.grant, ttl_seconds=ten_years + 1)
    refused("more than 256 globs", daemon.grant, read=[*globs, "more"])
    refused("more than 256 globs", daemon.grant, write=["**", *exclusions, "!more"])
    refused("more than 256 globs", daemon.grant, read=[*globs[1:], "{a,b}"])

    def add(number):
        (folder := daemon.base / f"w{number}").mkdir()
        daemon.admin().call("workspace.add", {"path": str(folder)}, object)

    for number in range(2, 257):
        add(number)
    refused("at most 256 workspaces", add, 257)


def test_connections_on_one_socket(daemon):
    grant = daemon.grant()
    with ExitStack() as stack:
        for _ in range(511):
            stack.enter_context(Wire(grant["ee"]["socket"]))
        last = daemon.ee(grant)
        assert last.call("echo", a=1) == {"a": 1}
        with pytest.raises(Closed):
            daemon.ee(grant).call("echo")
        assert daemon.ee().call("echo", a=1) == {"a": 1}  # Other sockets have their own count.
        assert last.call("echo", a=2) == {"a": 2}
    eventually(lambda: daemon.events(reason="too_many_connections"))


def test_files(daemon):
    pi, root = daemon.pi(), daemon.workspace
    longest = "é/" * 1365 + "a"
    refused("not_found", pi.call, "stat", path=longest)
    refused("4096", pi.call, "stat", path=longest + "a")

    def edit(new):
        return pi.call("edit", path="edited", edits=[{"oldText": "old", "newText": new}])

    sparse(root / "edited", 16 * MIB, b"old")
    refused("file_too_large.*16777216", edit, "old!")
    edit("new")
    for size in (16 * MIB + 1, 4 * MEMORY_CAP):
        sparse(root / "edited", size, b"old")
        refused("file_too_large", edit, "")
    (root / "edited").unlink()

    line = b"x" * (KIB - 1) + b"\n"
    (root / "searched").write_bytes(b"needle".ljust(KIB - 1) + b"\n" + line * (64 * KIB - 1))
    found = pi.call("search", path=".", query="needle")
    assert (len(found["matches"]), found["truncated"]) == (1, False)
    with (root / "searched").open("ab") as file:
        file.write(b"x")
    found = pi.call("search", path=".", query="needle")
    assert (found["matches"], found["truncated"]) == ([], True)

    sparse(root / "bundle.pem", MIB)
    assert pi.call("stat", path="bundle.pem")["type"] == "file"
    sparse(root / "bundle.pem", MIB + 1)
    refused("protected_path.*key_files", pi.call, "stat", path="bundle.pem")


def test_memories(daemon):
    ee = daemon.ee()
    tags = [f"t{number}" for number in range(65)]
    anchors = [{"path": tag} for tag in tags]
    ee.call("write", content="é" * (32 * KIB), tags=tags[:64], anchors=anchors[:64])
    refused("65536", ee.call, "write", content="é" * (32 * KIB) + "a")
    refused("64.*tags", ee.call, "write", content="a", tags=tags)
    refused("64.*anchors", ee.call, "write", content="a", anchors=anchors)

    def search(query, **params):
        return ee.search(query, mode="lexical", **params)["results"]

    for number in range(201):
        ee.call("write", content=f"needle {number}")
    assert len(search("needle".ljust(16_384), limit=1000)) == 201
    refused("16384.*query", search, "needle".ljust(16_385))
    refused("1000.*limit", search, "needle", limit=1001)
    others = [f"w{number}" for number in range(128)]
    assert search(" ".join([*others[1:], "needle"]))
    assert not search(" ".join([*others, "needle"]))
    assert len(ee.call("context", task="needle", maxTokens=100_000)["items"]) == 200
    refused("100000.*maxTokens", ee.call, "context", task="needle", maxTokens=100_001)


def test_the_number_of_memories(unstarted):
    ee = unstarted.start().ee()
    ee.call("write", content="first")
    (store,) = (unstarted.home / "data" / "memory").glob("*.db")
    with closing(sqlite3.connect(store)) as db, db:  # Rows are counted by their numbers.
        db.execute("UPDATE memories SET seq = 999999")
    last = ee.call("write", content="last")["id"]
    refused("daemon_storage_error.*1000000", ee.call, "write", content="one more")
    assert [hit["id"] for hit in ee.search("last more", mode="lexical")["results"]] == [last]


def test_terminals(daemon):
    nebula = daemon.nebula()
    pane = nebula.new_pane()

    def call(method, **params):
        return nebula.call(f"pane.{method}", pane_id=pane, **params)

    text = "界" * (32 * KIB // 3) + "abc"  # One byte too many, in far fewer characters.
    refused("32768 bytes", call, "prompt", text=text)
    refused("32768 bytes", call, "paste", text=text)
    refused("32768 bytes", call, "run", command=text)
    assert call("exec", argv=["true", "a" * (32 * KIB - 6)])["exit_code"] == 0
    refused("32768 bytes", call, "exec", argv=["true", "a" * (32 * KIB - 5)])
    refused("2000.*lines", call, "read", lines=2001)

    def output(size, **params):
        done = call("exec", argv=["sh", "-c", f"yes | head -c {size}"], **params)
        return len(done["stdout"]), done["capture"]["stdout"]["truncated"]

    assert output(MIB) == (MIB, False)
    assert output(MIB + 1) == (MIB, True)
    assert output(16 * MIB + 1, max_output_bytes=16 * MIB) == (16 * MIB, True)
    assert output(MEMORY_CAP + 1) == (MIB, True)
    refused("16777216.*max_output_bytes", output, 1, max_output_bytes=16 * MIB + 1)


async def test_mcp_tools(daemon):
    limits = [
        ("file_read", {"path": "a"}, "max_bytes", MIB),
        ("file_list", {"path": "."}, "max_entries", 10_000),
        ("file_search", {"query": "a"}, "max_results", 1000),
        ("pane_read", {"pane_id": 1}, "lines", 1800),
        ("pane_run", {"pane_id": 1, "command": "true"}, "timeout_seconds", 900),
        ("memory_search", {"query": "a"}, "limit", 50),
        ("memory_context", {"task": "a"}, "max_tokens", 20_000),
    ]
    need_extra("mcp")
    from mcp import Client, StdioServerParameters

    server = StdioServerParameters(
        command=GATEWAYD,
        args=["run", "--", "gatewayd", "mcp"],
        env=daemon.env,
        cwd=daemon.workspace,
    )
    async with Client(server) as client:
        for tool, arguments, key, most in limits:
            result = await client.call_tool(tool, arguments | {key: most + 1})
            text = result.content[0].text
            assert result.is_error and key in text and str(most) in text, text
        assert not (await client.call_tool("file_list", {"max_entries": 10_000})).is_error


def test_commands(unstarted):
    frames = unstarted.base / "frames"
    sparse(frames, 64 * MIB + 1, b"{}")
    done = unstarted.cli("validate", frames, status=None)
    assert done.returncode and "64 MiB" in done.stderr

    environment = unstarted.env | {"GATEWAYD_HOME": str(unstarted.base / ("h" * 80))}
    done = unstarted.cli(env=environment, status=None)
    assert done.returncode and "100" in done.stderr and "GATEWAYD_HOME" in done.stderr
