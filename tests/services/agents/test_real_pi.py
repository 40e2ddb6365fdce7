"""The real Pi coding agent, sandboxed, against a mock model on loopback."""

import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.agents import commit_a_file, start, turn
from tests.support.daemon import eventually
from tests.support.needs import need

PI = os.environ.get("GATEWAYD_TEST_PI")
need(PI and os.path.exists(PI), "Node.js, and Pi at $GATEWAYD_TEST_PI, where scripts/test puts it")
COMMANDS = {
    "Ask the worker": "gatewayd agent delegate worker 'Add a line'",
    "Add a line": "echo two >> file && git commit -qam 'Add a line' && echo committed",
}


def text_of(message):
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content or [])


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"]
        last, self.server.system_prompt = text_of(messages[-1]), text_of(messages[0])
        self.server.heard.append(last)
        if last == "Add a line" and self.server.heard.count(last) <= self.server.failures:
            self.send_response(200)  # An error inside the stream, which only Pi itself retries.
            self.end_headers()
            self.wfile.write(b'data: {"error": {"message": "overloaded"}}\n\n')
            return
        delta, reason = {"content": f"Noted: {last[:40]}"}, "stop"
        if last in COMMANDS:
            function = {"name": "bash", "arguments": json.dumps({"command": COMMANDS[last]})}
            call = {"index": 0, "id": "call", "type": "function", "function": function}
            delta, reason = {"tool_calls": [call]}, "tool_calls"
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for choice in ({"delta": delta}, {"delta": {}, "finish_reason": reason}):
            self.wfile.write(
                f"data: {json.dumps({'choices': [{'index': 0, **choice}]})}\n\n".encode()
            )
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_):
        pass


@pytest.fixture
def model():
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        server.heard, server.failures = [], 1
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_two_forked_agents_delegate_commit_and_are_revoked_apart(unstarted, model):
    state = unstarted.user_home / ".pi" / "agent"
    state.mkdir(parents=True)
    url = f"http://127.0.0.1:{model.server_port}/v1"
    provider = {"baseUrl": url, "api": "openai-completions", "apiKey": "x", "models": [{"id": "m"}]}
    (state / "models.json").write_text(json.dumps({"providers": {"mock": provider}}))
    (state / "settings.json").write_text('{"retry": {"baseDelayMs": 200}}')
    unstarted.env["PATH"] += f":{os.path.dirname(shutil.which('node'))}"
    unstarted.configure(f"""
        [kinds.pi]
        command = ["{PI}", "--offline", "--provider", "mock", "--model", "m"]
        [profiles.agent]
        mounts = ["{PI.partition("/node_modules/")[0]}"]
    """)
    commit_a_file(unstarted)
    daemon = unstarted.start()
    daemon.ee().call("write", content="Indent with tabs.", kind="rule")
    owner, source = daemon.nebula(), str(daemon.workspace)
    lead, worker = (
        start(owner, n, "pi", "agent.fork", source_cwd=source) for n in ("lead", "worker")
    )
    assert lead["session_id"] != worker["session_id"]

    assert turn(owner, "lead", "Ask the worker")["task_state"] in ("finished", "running")
    (result,) = eventually(lambda: [t for t in model.heard if t.startswith("[nebula")], 60)
    assert " worker completed." in result  # The retried error did not end the delegation.
    assert result.endswith('worker_output="Noted: committed\\n"')
    assert "Indent with tabs." in model.system_prompt
    assert "gatewayd memory remember" in model.system_prompt
    assert model.heard.count("Add a line") == 2
    assert daemon.git("log", "-1", "--format=%s", "pebrel/worker") == "Add a line\n"
    assert daemon.events(method="agent.delegate")[0]["grant"] == "lead"

    daemon.cli("revoke", "worker")
    daemon.cli("agent", "wait", "lead")
    assert turn(owner, "lead", "Still there?")["task_state"] == "finished"
    assert [agent["name"] for agent in daemon.cli_json("agent", "list")] == ["lead"]
