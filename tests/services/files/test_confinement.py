"""No file call leaves its root, its scope or the protected paths."""

import os
import subprocess
import sys
from contextlib import suppress

import pytest

from gateway.client import ClientError
from gateway.client.pi import FilesClient
from tests.support.clients import Refusal

PAYLOADS = {
    "list": {},
    "stat": {},
    "read": {},
    "search": {"query": "text"},
    "write": {"content": "changed"},
    "edit": {"edits": [{"oldText": "text", "newText": "changed"}]},
}
SWAP = """
import ctypes, time
exchange, here, deadline = ctypes.CDLL(None).renameat2, -100, time.monotonic() + 100
while time.monotonic() < deadline:
    assert exchange(here, b"dir", here, b"link", 2) == 0
"""


def populate(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("text")


def codes(pi, path, operations=PAYLOADS):
    found = set()
    for operation in operations:
        with pytest.raises(Refusal) as caught:
            pi.call(operation, path=path, **PAYLOADS[operation])
        found.add(caught.value.code)
    return found


def names(pi, path):
    return [entry["name"] for entry in pi.call("list", path=path)["entries"]]


def searched(pi):
    return [match["path"] for match in pi.call("search", path=".", query="text")["matches"]]


def test_scopes_and_protected_paths(daemon):
    root, staging = daemon.workspace, "src/.gatewayd-0123456789abcdef.tmp"
    populate(root, "src/a", "src/.env", "src/.env.example", "src/ca.pem", "src/tls.pem", staging)
    populate(root, "docs/b", "other/c", ".ssh/config")
    (root / "src/tls.pem").write_text("text\n-----BEGIN PRIVATE KEY-----\n")

    scoped = daemon.pi(daemon.grant("s", read=["src/**", "docs/**"], write=["src/**"]))
    assert names(scoped, ".") == ["docs", "src"]
    assert names(scoped, "src") == [".env.example", "a", "ca.pem"]
    assert searched(scoped) == ["docs/b", "src/.env.example", "src/a", "src/ca.pem"]
    for path in ("other", "other/c", "other/missing", "srcs/new"):
        assert codes(scoped, path) == {"out_of_scope"}
    assert codes(scoped, "docs/b", ["write", "edit"]) == {"out_of_scope"}
    assert not (root / "srcs").exists()
    assert scoped.call("write", path="src/new/f", content="")["created"]

    agent = daemon.pi(daemon.grant("a"))
    for path in ("src/.env", "src/tls.pem", ".ssh/config", "missing/.env"):
        assert codes(agent, path) == {"protected_path"}, path
    for path in (".git/config", ".git/hooks/pre-commit", ".GIT/config", "sub/.git", ".envrc"):
        assert codes(agent, path, ["write", "edit"]) == {"protected_path"}, path
    assert "[core]" in agent.call("read", path=".git/config")["content"]
    assert codes(agent, staging) == {"invalid_path"}

    trusted = daemon.pi(daemon.grant("t", profile="trusted"))
    assert {"src/.env", "src/tls.pem"} < set(searched(trusted))
    assert trusted.call("write", path=".envrc", content="")["created"]
    reviewer = daemon.pi(daemon.grant("r", profile="reviewer"))
    assert codes(reviewer, "src/a", ["write", "edit"]) == {"action_not_allowed"}


def test_links_fifos_and_malformed_paths(daemon):
    root, outside, pi = daemon.workspace, daemon.base / "outside", daemon.pi()
    populate(outside, "f")
    populate(root, "f")
    (root / "to-folder").symlink_to(outside)
    (root / "to-file").symlink_to(outside / "f")
    (root / "inside").symlink_to("f")
    (root / "dangling").symlink_to(outside / "new")
    os.mkfifo(root / "fifo")
    os.mkfifo(root / "fifo.pem")
    for path in ("to-folder", "to-folder/f", "to-folder/new/f", "to-file", "inside", "dangling"):
        assert codes(pi, path) == {"symlink"}, path
    assert codes(pi, "fifo") == {"not_a_regular_file", "not_a_directory"}
    assert codes(pi, "fifo.pem") == {"protected_path"}
    for path in ("../outside/f", str(outside / "f"), "./f", "a//f", "f\0"):
        assert codes(pi, path) == {"invalid_path"}, path
    assert names(pi, ".") == [".git", "f"]
    assert searched(pi) == ["f"]

    os.link(outside / "f", root / "hard")
    pi.call("write", path="hard", content="changed")
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("f", "text")]


def test_a_directory_swapped_for_a_symlink_leads_nowhere(daemon):
    root, outside = daemon.workspace, daemon.base / "outside"
    populate(root, "dir/f")
    populate(outside, "only-outside")
    (outside / "f").write_text("text outside")
    (root / "link").symlink_to(outside)
    swapper = subprocess.Popen([sys.executable, "-c", SWAP], cwd=root)
    try:
        with FilesClient(daemon.grant()["pi"]) as files:
            calls = (
                lambda: files.read("dir/f"),
                lambda: files.list("dir"),
                lambda: files.search("text", "dir"),
                lambda: files.write("dir/new/f", "new"),
                lambda: files.edit("dir/f", [("text", "text.")]),
            )
            served = 0
            for _ in range(2000):
                for call in calls:
                    with suppress(ClientError):
                        assert "outside" not in repr(call())
                        served += 1
                if served >= 60 and len(daemon.events(reason="symlink")) >= 60:
                    break
            else:
                pytest.fail("the calls never met both the directory and the link")
    finally:
        swapper.kill()
        swapper.wait()
    assert sorted(os.listdir(outside)) == ["f", "only-outside"]
    assert (outside / "f").read_text() == "text outside"
