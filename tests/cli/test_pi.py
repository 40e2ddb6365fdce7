"""`gatewayd pi`, against a mock of Pi Daemon that really binds to the daemon's Pi socket."""

import json
import os
import shutil
import socketserver
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gateway.client import ClientError, FilesClient
from gateway.client.pi_daemon import PiDaemon, find_socket
from tests.support.needs import need


class Refused(Exception):
    pass


class MockPi(socketserver.UnixStreamServer):
    def __init__(self, path):
        path.parent.mkdir(parents=True)
        super().__init__(str(path), Handler)
        self.host, self.adapter, self.busy, self.failure = "host-1", True, False, None
        self.result = None  # Of the next turns, in place of a real one.
        self.known, self.bindings, self.conversations, self.opened = {}, {}, {}, []

    def handshake(self, request):
        return {"capabilities": {"hostToolAdapter": True} if self.adapter else {}}

    def status(self, request):
        if request["sessionId"] not in self.bindings:
            raise Refused("session_not_found", {})
        return {"generation": self.known[request["sessionId"]]}

    def open(self, request):
        name, generation, payload = request["sessionId"], request["generation"], request["payload"]
        resources = dict(payload["resources"])
        descriptor = resources.pop("tools")["descriptor"]
        others = "extensions", "skills", "promptTemplates", "themes", "contextFiles"
        assert resources == dict.fromkeys(others, "none")
        binding = descriptor["binding"]
        assert (binding["sessionId"], binding["generation"]) == (name, generation)
        assert binding["hostInstanceId"] == self.host
        self.opened.append(payload)
        if self.failure:
            raise self.failure
        if generation < self.known.get(name, 0):
            raise Refused("stale_generation", {"currentGeneration": self.known[name]})
        if generation == self.known.get(name):
            raise Refused("session_policy_conflict", {})
        self.bindings[name], self.known[name] = FilesClient(descriptor), generation
        if payload["session"]["mode"] == "new":
            self.conversations.pop(name, None)
        return {"created": True}

    def wake(self, request):
        assert request["idempotencyKey"] and self.status(request)
        if self.result is not None:
            return {"result": self.result}
        name, path = request["sessionId"], request["payload"]["prompt"]
        turns = self.conversations[name] = self.conversations.get(name, 0) + 1
        try:
            self.bindings[name].write(path, "by Pi")
        except ClientError as error:
            return {"result": {"text": f"{turns} {error.code}"}}
        return {"result": {"text": f"{turns} written\x1b"}}

    def close(self, request):
        assert request["generation"] == self.status(request)["generation"]
        if self.busy:
            raise Refused("session_busy", {})
        self.bindings.pop(request["sessionId"]).close()
        if not request["payload"]["retainSession"]:
            del self.conversations[request["sessionId"]]
        return {"closed": True}


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        for request in map(json.loads, self.rfile):
            assert request["protocolVersion"] == "2.0"
            reply = {"kind": "response", "requestId": request["requestId"], "sequence": 1}
            reply["hostInstanceId"] = self.server.host
            try:
                reply |= {"ok": True, "data": getattr(self.server, request["operation"])(request)}
            except Refused as refused:
                code, details = refused.args
                reply |= {"ok": False, "error": {"code": code, "message": "no", "details": details}}
            self.wfile.write(b'{"kind":"event"}\n' + json.dumps(reply).encode() + b"\n")


@pytest.fixture
def pi(unstarted):
    with MockPi(unstarted.user_home / ".local/state/pi-daemon/a/run/pi-daemon.sock") as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()
        for files in server.bindings.values():
            files.close()


def grants(daemon):
    return {g.name: g.generation for g in daemon.admin().status().grants if g.parent}


def test_a_session_from_open_to_close(daemon, pi):
    opened = daemon.cli_json("pi", "open", "s", "--write", "docs/**", "--model", "p/m/1")
    assert opened == {"name": "s", "generation": 1, "root": str(daemon.workspace)}
    assert pi.opened[0]["cwd"] == str(daemon.workspace)
    assert pi.opened[0]["model"] == {"provider": "p", "id": "m/1"}
    assert daemon.cli("pi", "prompt", "s", "docs/a").stdout == "1 written\\x1b\n"
    assert (daemon.workspace / "docs/a").read_text() == "by Pi"
    assert daemon.cli("pi", "prompt", "s", "-", input="b").stdout == "2 out_of_scope\n"

    assert "no profile" in daemon.cli("pi", "open", "s", "--profile", "typo", status=1).stderr
    assert list(pi.bindings) == ["s"]
    pi.busy = True
    assert "turn is under way" in daemon.cli("pi", "open", "s", status=1).stderr
    assert grants(daemon) == {"s": 1}
    pi.busy = False
    daemon.admin().revoke("s")
    assert "has ended" in daemon.cli("pi", "prompt", "s", "b", status=1).stderr
    assert "generation 2" in daemon.cli("pi", "open", "s").stdout
    done = daemon.cli("pi", "prompt", "s", "b")
    assert done.stdout.startswith("3 written") and not done.stderr

    daemon.stop()
    assert "lost its file tools" in daemon.start().cli("pi", "prompt", "s", "b").stderr

    other = daemon.make_repository(daemon.base / "other")
    daemon.admin().call("workspace.add", {"path": str(other)}, object)
    assert "belongs to" in daemon.cli("pi", "open", "s", cwd=other, status=1).stderr
    assert daemon.cli_json("pi", "close", "s", "--delete")["closed"]
    assert (grants(daemon), pi.bindings, pi.conversations) == ({}, {}, {})


def test_when_pi_is_ahead_or_refuses(daemon, pi):
    pi.known = {"ahead": 7, "level": 1, "far": 10_000}
    assert daemon.cli_json("pi", "open", "ahead", "--new")["generation"] == 8
    assert pi.opened[-1]["session"] == {"mode": "new"}
    assert daemon.cli_json("pi", "open", "level")["generation"] == 2
    assert "another name" in daemon.cli("pi", "open", "far", status=1).stderr
    pi.failure = Refused("open_failed", {"cause": {"message": "endpoint is insecure"}})
    said = daemon.cli("pi", "open", "s", status=1).stderr
    assert "endpoint is insecure" in said and "logs --denied" in said
    with pytest.raises(ClientError):
        FilesClient(pi.opened[-1]["resources"]["tools"]["descriptor"])
    gone = daemon.cli("pi", "close", "level", "--socket", daemon.base / "none", status=1)
    assert "no Pi Daemon is serving" in gone.stderr
    assert grants(daemon) == {"ahead": 8}


def test_finding_and_greeting_pi(unstarted, pi, monkeypatch):
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    monkeypatch.setenv("HOME", str(unstarted.user_home))
    assert PiDaemon(None).handshake() == "host-1"
    with pytest.raises(ClientError, match="1 MiB"):
        PiDaemon(None).prompt("s", 1, "x" * (1 << 20), 5)
    pi.adapter = False
    with pytest.raises(ClientError, match="no host tool adapter"):
        PiDaemon(None).handshake()
    config = unstarted.user_home / ".config/pi/daemon/b/config.yaml"
    config.parent.mkdir(parents=True)
    config.write_text('instance: b\nsocketPath: "~/b c/pi.sock"  # mine\n')
    with MockPi(unstarted.user_home / "b c/pi.sock"), pytest.raises(ClientError, match="b c/pi"):
        find_socket()
    monkeypatch.setenv("HOME", str(unstarted.workspace))
    with pytest.raises(ClientError, match="found no Pi Daemon"):
        find_socket()


def test_a_model_that_failed_fails_the_prompt_with_its_reason(daemon, pi):
    """The session's file is the real Pi agent's, which Pi Daemon runs."""
    program = os.environ.get("GATEWAYD_TEST_PI")
    need(program and os.path.exists(program), "Node.js, and Pi at $GATEWAYD_TEST_PI")

    class WrongKey(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_error(401, explain="the key is wrong")

    session, state = daemon.base / "session.jsonl", daemon.user_home / ".pi/agent"
    state.mkdir(parents=True)
    with HTTPServer(("127.0.0.1", 0), WrongKey) as server:
        url = f"http://127.0.0.1:{server.server_port}/v1"
        mock = {"baseUrl": url, "api": "openai-completions", "apiKey": "x", "models": [{"id": "m"}]}
        (state / "models.json").write_text(json.dumps({"providers": {"mock": mock}}))
        threading.Thread(target=server.handle_request, daemon=True).start()
        words = [
            "--offline",
            "--provider",
            "mock",
            "--model",
            "m",
            "--session",
            session,
            "-p",
            "Hi",
        ]
        env = daemon.env | {"PI_TELEMETRY": "0"}
        quiet = {"stdin": subprocess.DEVNULL, "capture_output": True}
        subprocess.run([shutil.which("node"), program, *words], env=env, timeout=90, **quiet)
    daemon.cli("pi", "open", "s")
    pi.result = {"sessionFile": str(session)}
    done = daemon.cli("pi", "prompt", "s", "Hi", status=1)
    assert (done.stdout, "the model failed: 401" in done.stderr) == ("", True)
    pi.result = {}
    assert "no answer" in daemon.cli("pi", "prompt", "s", "Hi", status=1).stderr


def test_a_session_gets_the_workspaces_profile(unstarted, pi):
    unstarted.configure(f'[workspaces."{unstarted.workspace}"]\nprofile = "read-only"\n')
    daemon = unstarted.start()
    daemon.cli("pi", "open", "s")
    assert daemon.cli("pi", "prompt", "s", "a").stdout == "1 action_not_allowed\n"
