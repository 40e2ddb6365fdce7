"""The client for the control socket of a running Pi Daemon. It is not part of the public API."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from gateway.client.transport import DEFAULT_TIMEOUT, ClientError, NotRunning, Transport
from gateway.core.lines import Lines
from gateway.planes.framing import encode_line

Json = dict[str, Any]
_MAX_REQUEST_BYTES = 1 << 20
_MAX_REPLY_BYTES = 16 << 20
_SESSION_TAIL_BYTES = 4 << 20
_SOCKET_PATH = re.compile(r"""^socketPath:[ \t]*(["']?)(.+?)\1(?:[ \t]+#.*)?[ \t]*$""", re.M)
_RESOURCES = ("extensions", "skills", "promptTemplates", "themes", "contextFiles")
_ADVICE = {
    "tool_adapter_binding_mismatch": "Pi has probably restarted since the handshake; try again",
    "cwd_not_allowed": "start Pi Daemon with an `--allow-root` that holds this workspace",
    "authority_root_overlap": (
        "the workspace holds, or lies in, Pi's state or agent directory; use a project's directory"
    ),
    "open_failed": (
        "if Pi could not bind, it must run as your user and see gatewayd's pi.sock; "
        "`gatewayd logs --denied` shows a refused bind"
    ),
    "stale_generation": "Pi knows a later generation of this session; `gatewayd pi open` it again",
    "session_policy_conflict": "Pi has this generation with other settings; use another name",
    "tool_adapter_reprovision_required": "it needs a new descriptor; `gatewayd pi open` it again",
    "session_busy": "a turn is under way; try again when it has ended",
    "session_not_found": "it is unknown, closed or was idle too long; `gatewayd pi open` it",
    "model_unavailable": "Pi does not know that model; choose one with `--model PROVIDER/ID`",
    "model_auth_unavailable": "give Pi credentials for that provider, or choose another `--model`",
}


class _Failure(msgspec.Struct):
    code: str
    message: str = ""
    details: Any = None


class _Reply(msgspec.Struct, rename="camel"):
    kind: str = "response"
    request_id: str | None = None
    host_instance_id: str = ""
    ok: bool = False
    data: Any = None
    error: _Failure | None = None


def _usual_sockets() -> Iterator[Path]:
    for config in Path.home().glob(".config/pi/daemon/*/config.yaml"):
        if found := _SOCKET_PATH.search(config.read_text(errors="replace")):
            yield config.parent / os.path.expanduser(found[2])
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        yield Path(runtime, "pi-daemon.sock")
    yield from Path.home().glob(".local/state/pi-daemon/*/run/pi-daemon.sock")


def find_socket() -> Path:
    """Find Pi Daemon's socket in its usual places, since Pi has no built-in path.

    If there are several, the user must choose.
    """
    found = sorted({path.resolve() for path in _usual_sockets() if path.is_socket()})
    if len(found) == 1:
        return found[0]
    if found:
        choices = ", ".join(map(str, found))
        raise ClientError("several_pi_daemons", f"choose a Pi Daemon with `--socket`: {choices}")
    raise ClientError(
        "no_pi_daemon",
        "found no Pi Daemon; start `pi-daemon serve --socket PATH`, and give `--socket PATH` here",
    )


def _refusal(failure: _Failure) -> ClientError:
    details = failure.details if isinstance(failure.details, dict) else {}
    cause = details.get("cause")
    cause_message = cause.get("message") if isinstance(cause, dict) else None
    facts = failure.message, cause_message, details.get("field")
    message = ": ".join(str(fact) for fact in (f"Pi Daemon says {failure.code}", *facts) if fact)
    advice = _ADVICE.get(failure.code)
    return ClientError(failure.code, f"{message}\n{advice}" if advice else message, details)


class PiDaemon:
    """A client that opens, prompts and closes Pi's sessions. Each call is one connection."""

    def __init__(self, socket: str | None) -> None:
        self._socket = socket or find_socket()

    def handshake(self) -> str:
        """Check that Pi takes a host tool adapter, and return its `hostInstanceId`."""
        reply = self._request("handshake", {})
        if not reply.data.get("capabilities", {}).get("hostToolAdapter"):
            raise ClientError(
                "no_tool_adapter", "this Pi Daemon takes no host tool adapter; upgrade it to 0.3.3"
            )
        return reply.host_instance_id

    def generation(self, session: str) -> int | None:
        """The generation at which the session is open, or None if it is not open."""
        try:
            return int(self._request("status", {}, sessionId=session).data["generation"])
        except ClientError as error:
            if error.code != "session_not_found":
                raise
        return None

    def open(self, descriptor: Json, cwd: str, mode: str, model: Json | None) -> bool:
        """Open a session with the descriptor's files as its tools.

        Returns False if that generation was open already, in which case Pi has not bound the
        descriptor.
        """
        tools = {"tools": {"mode": "host-adapter", "descriptor": descriptor}}
        resources = dict.fromkeys(_RESOURCES, "none") | tools
        payload = {"cwd": cwd, "session": {"mode": mode}, "resources": resources}
        target = {key: descriptor["binding"][key] for key in ("sessionId", "generation")}
        reply = self._request("open", payload | ({"model": model} if model else {}), **target)
        return bool(reply.data["created"])

    def prompt(self, session: str, generation: int, text: str, seconds: float) -> Json:
        key = os.urandom(16).hex()
        target = {"sessionId": session, "generation": generation, "idempotencyKey": key}
        result: Json = self._request("wake", {"prompt": text}, seconds, **target).data["result"]
        _require_answered(result)
        return result

    def close(self, session: str, generation: int, *, retain: bool) -> bool:
        target: Json = {"sessionId": session, "generation": generation}
        return bool(self._request("close", {"retainSession": retain}, **target).data["closed"])

    def _request(
        self, operation: str, payload: Json, seconds: float = DEFAULT_TIMEOUT, /, **target: object
    ) -> _Reply:
        key = os.urandom(8).hex()
        envelope = {"protocolVersion": "2.0", "requestId": key, "operation": operation}
        line = encode_line(envelope | target | {"payload": payload})
        if len(line) > _MAX_REQUEST_BYTES:
            raise ClientError("request_too_large", "Pi Daemon takes at most 1 MiB in a request")
        try:
            with Transport(self._socket, Lines(_MAX_REPLY_BYTES), seconds) as transport:
                reply = msgspec.json.decode(transport.exchange(line), type=_Reply)
                while reply.kind != "response" or reply.request_id != key:
                    reply = msgspec.json.decode(transport.receive(), type=_Reply)
        except msgspec.DecodeError as error:
            raise ClientError("not_pi", f"{self._socket} is not a Pi Daemon: {error}") from None
        except NotRunning:
            raise ClientError("no_pi_daemon", f"no Pi Daemon is serving {self._socket}") from None
        except ClientError as error:
            what = {
                "connection_lost": "closed the connection",
                "no_reply": "did not answer in time",
            }
            if error.code not in what:
                raise
            raise ClientError(error.code, f"Pi Daemon {what[error.code]} ({operation})") from None
        if reply.error:
            raise _refusal(reply.error)
        if not reply.ok or not isinstance(reply.data, dict):
            raise ClientError("not_pi", f"{self._socket} is not a Pi Daemon: a reply has no data")
        return reply


def _require_answered(result: Json) -> None:
    """Raise if the model failed in this turn.

    Pi says `ok` of such a turn too. Only the session's file has the reason.
    """
    answer = _last_answer(result["sessionFile"]) if result.get("sessionFile") else {}
    if (ending := answer.get("stopReason")) in ("error", "aborted"):
        reason = str(answer.get("errorMessage") or "Pi gives no reason")[:2000]
        what = "the model failed" if ending == "error" else "the turn was aborted"
        raise ClientError("model_failed", f"{what}: {reason}")
    if not answer and "text" not in result:
        raise ClientError("model_failed", "the model gave no answer, and Pi does not say why")


def _last_answer(session_file: str) -> Json:
    """The model's last message. Empty if it cannot be read."""
    with suppress(OSError, ValueError), open(session_file, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _SESSION_TAIL_BYTES))
        for line in reversed(file.read(_SESSION_TAIL_BYTES).splitlines()):
            match json.loads(line or "null"):
                case {"type": "message", "message": {"role": "assistant"} as message}:
                    return dict(message)
    return {}
