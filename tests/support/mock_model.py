"""A scripted model, in the protocols of Anthropic, OpenAI (two) and Google.

Usage: mock_model.py FOLDER, as the first process of a network namespace. It brings loopback up,
prints a line, and serves until its input ends. Each request is a line of FOLDER/requests.jsonl.

The newest prompt is the script:
    [[run COMMAND]]    calls the shell tool
    [[ask COMMAND]]    the same, in the way that makes Codex ask first
    [[tool NAME DICT]] calls a tool of gatewayd's
    [[hold NAME]]      answers once FOLDER/NAME exists
    [[fail STATUS]]    answers with that HTTP error
Any other prompt gets "ECHO" and its end, and a tool's result gets "DONE" and its end.
"""

import ast
import fcntl
import itertools
import json
import re
import socket
import struct
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

PORT = 8400
FAILURE = "the mock is out of credit"
_NUMBERS = itertools.count(1)
_WRITING = threading.Lock()


class Call(NamedTuple):
    name: str
    arguments: dict | str  # Text, for Codex's one tool, which runs JavaScript.


class Failure(Exception):
    pass


def text_of(content):
    if isinstance(content, list):
        return "\n".join(map(text_of, content))
    if isinstance(content, dict):
        return text_of(content.get("text") or content.get("content"))
    return content or ""


def since_last_answer(turns, role):
    """`turns` are pairs of a role (user, assistant or result) and a text."""
    recent = list(itertools.takewhile(lambda turn: turn[0] != "assistant", reversed(turns)))
    return [text for its_role, text in reversed(recent) if its_role == role]


def decide(folder, turns, tools):
    """A text or a `Call`."""
    if not tools:
        return "A title"
    prompts, results = since_last_answer(turns, "user"), since_last_answer(turns, "result")
    prompts = [re.sub(r"(?s)<(system-reminder|hook_context)>.*?</\1>", "", p) for p in prompts]
    prompt = next((text.strip() for text in reversed(prompts) if text.strip()), "")
    if "[nebula delegation" in prompt:
        return "GOT THE RESULT"
    steps = re.findall(r"(?s)\[\[(run|ask|tool|hold|fail) (.*?)\]\]", prompt)
    if not steps:
        return "DONE " + " ".join(results)[-900:] if results else "ECHO " + prompt[-40:]
    verb, argument = steps[-1]
    if verb == "fail":
        raise Failure(int(argument))
    if verb == "hold":
        deadline = time.monotonic() + 120
        while not (folder / argument).exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return "RELEASED"
    if verb == "tool":
        name, _, arguments = argument.partition(" ")
        return _gatewayds_tool(tools, name, ast.literal_eval(arguments))
    return _shell_tool(tools, argument, escalate=verb == "ask")


def _script(name, arguments):
    return Call("exec", f"text(JSON.stringify(await tools.{name}({json.dumps(arguments)})))")


def _gatewayds_tool(tools, name, arguments):
    if "exec" in tools:
        return _script(f"mcp__gatewayd__{name}", arguments)
    if offered := [tool for tool in tools if "gatewayd" in tool and tool.endswith(name)]:
        return Call(offered[0], arguments)
    if "ToolSearch" in tools:  # Claude Code defers them, but runs one that it is asked for.
        return Call(f"mcp__gatewayd__{name}", arguments)
    return "NO SUCH TOOL"


def _shell_tool(tools, command, *, escalate):
    if "exec" in tools:
        asking = {"sandbox_permissions": "require_escalated", "justification": "The mock asks."}
        return _script("exec_command", {"cmd": command, **(asking if escalate else {})})
    name = next(tool for tool in ("Bash", "bash", "run_shell_command") if tool in tools)
    return Call(name, {"command": command, "description": "mock"})


class Model(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        pass

    def reply(self, status, content):
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def stream(self, *events):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("connection", "close")
        self.end_headers()
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def answer(self, body, turns, tools):
        row = {"prompts": since_last_answer(turns, "user"), "tools": tools, "body": body}
        row["results"] = since_last_answer(turns, "result")
        with _WRITING, open(self.server.folder / "requests.jsonl", "a") as file:
            file.write(json.dumps(row) + "\n")
        return decide(self.server.folder, turns, tools)

    def do_GET(self):
        # Codex tries a WebSocket first, and 426 makes it give that up at once.
        self.reply(426 if self.headers["upgrade"] else 404, {"error": {"message": "not here"}})

    def do_HEAD(self):
        self.do_GET()

    def read_body(self):
        if self.headers["transfer-encoding"] != "chunked":
            return self.rfile.read(int(self.headers["content-length"] or 0))
        data = b""
        while size := int(self.rfile.readline(), 16):
            data += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return data

    def do_POST(self):
        data, method = self.read_body(), re.split("[/:]", self.path.partition("?")[0])[-1]
        protocols = {
            "messages": self.anthropic,
            "responses": self.openai_responses,
            "completions": self.openai_chat,
            "generateContent": self.gemini,
            "streamGenerateContent": self.gemini,
        }
        with suppress(ConnectionError):  # The turn was interrupted.
            try:
                if method in protocols:
                    protocols[method](json.loads(data))
                elif method in ("count_tokens", "countTokens"):
                    self.reply(200, {"input_tokens": 10, "totalTokens": 10})
                else:
                    self.do_GET()
            except Failure as failure:
                error = {"type": "invalid_request_error", "message": FAILURE}
                self.reply(failure.args[0], {"type": "error", "error": error})

    def anthropic(self, body):
        turns = []
        for message in body["messages"]:
            content = message["content"]
            for part in content if isinstance(content, list) else [{"text": content}]:
                is_result = part.get("type") == "tool_result"
                turns.append(("result" if is_result else message["role"], text_of(part)))
        answer = self.answer(body, turns, [tool["name"] for tool in body.get("tools", [])])
        if isinstance(answer, Call):
            block = {"type": "tool_use", "id": f"toolu_{next(_NUMBERS)}", "name": answer.name}
            block["input"], stop = {}, "tool_use"
            delta = {"type": "input_json_delta", "partial_json": json.dumps(answer.arguments)}
        else:
            block, stop = {"type": "text", "text": ""}, "end_turn"
            delta = {"type": "text_delta", "text": answer}
        message = {"id": f"msg_{next(_NUMBERS)}", "type": "message", "role": "assistant"}
        message |= {"model": body["model"], "usage": {"input_tokens": 10, "output_tokens": 1}}
        if not body.get("stream"):
            content = [{"type": "text", "text": str(answer)}]
            self.reply(200, message | {"stop_reason": "end_turn", "content": content})
            return
        self.stream(
            {"type": "message_start", "message": message | {"content": []}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {
                "type": "message_delta",
                "delta": {"stop_reason": stop},
                "usage": {"output_tokens": 5},
            },
            {"type": "message_stop"},
        )

    def openai_responses(self, body):
        turns, offered = [], list(body.get("tools") or [])
        for item in body["input"]:
            kind = item.get("type", "message")
            offered += item.get("tools") or []
            if kind.endswith("_output"):
                turns.append(("result", text_of(item.get("output"))))
            elif kind.endswith("_call"):
                turns.append(("assistant", ""))
            elif kind == "message":
                turns.append((item["role"], text_of(item["content"])))
        groups = {
            tool.get("name"): outer["name"] if tool is not outer else None
            for outer in offered
            for tool in outer.get("tools") or [outer]
        }
        answer, number = self.answer(body, turns, list(filter(None, groups))), next(_NUMBERS)
        if isinstance(answer, Call):
            item = {"type": "custom_tool_call", "call_id": f"call_{number}", "name": answer.name}
            item |= {"input": answer.arguments, "namespace": groups[answer.name]}
        else:
            item = {"type": "message", "id": f"msg_{number}", "role": "assistant"}
            item["content"] = [{"type": "output_text", "text": answer}]
        usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
        self.stream(
            {"type": "response.created", "response": {"id": f"resp_{number}"}},
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            {"type": "response.completed", "response": {"id": f"resp_{number}", "usage": usage}},
        )

    def openai_chat(self, body):
        turns = [
            ("result" if message["role"] == "tool" else message["role"], text_of(message))
            for message in body["messages"]
        ]
        answer = self.answer(body, turns, [t["function"]["name"] for t in body.get("tools", [])])
        delta, stop, number = {"content": answer}, "stop", next(_NUMBERS)
        if isinstance(answer, Call):
            function = {"name": answer.name, "arguments": json.dumps(answer.arguments)}
            call = {"index": 0, "id": f"call_{number}", "type": "function", "function": function}
            delta, stop = {"tool_calls": [call]}, "tool_calls"
        chunk = {"id": f"chat_{number}", "object": "chat.completion.chunk", "model": body["model"]}
        self.stream(
            chunk | {"choices": [{"index": 0, "delta": {"role": "assistant", **delta}}]},
            chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": stop}]},
        )
        self.wfile.write(b"data: [DONE]\n\n")

    def gemini(self, body):
        turns = []
        for content in body["contents"]:
            for part in content["parts"]:
                if "functionResponse" in part:
                    turns.append(("result", json.dumps(part["functionResponse"]["response"])))
                else:
                    role = "assistant" if content["role"] == "model" else "user"
                    turns.append((role, text_of(part)))
        tools = [
            f["name"] for t in body.get("tools", []) for f in t.get("functionDeclarations", [])
        ]
        answer = self.answer(body, turns, tools)
        part = {"text": answer}
        if isinstance(answer, Call):
            part = {"functionCall": {"name": answer.name, "args": answer.arguments}}
        reply = {
            "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
            "usageMetadata": {"promptTokenCount": 10, "totalTokenCount": 15},
        }
        if "stream" in self.path:
            self.stream(reply)
        else:
            self.reply(200, reply)


def bring_up_loopback():
    set_flags, up_and_running = 0x8914, 0x49
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up_and_running))


if __name__ == "__main__":
    bring_up_loopback()
    server = ThreadingHTTPServer(("127.0.0.1", PORT), Model)
    server.folder = Path(sys.argv[1])
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print("serving", flush=True)
    sys.stdin.read()
