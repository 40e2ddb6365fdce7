import json
import resource
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import psutil
import pytest

from gateway.client import ClientError
from gateway.services.checks.asp import blob_id, digest
from tests.support import contracts
from tests.support.clients import Wire
from tests.support.daemon import eventually

PROVIDER = Path(__file__).parents[2] / "support" / "stand_in_provider.py"


def provider(mode, *args, name="t", **settings):
    settings = {"command": [sys.executable, str(PROVIDER), mode, *map(str, args)], **settings}
    rows = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
    return "\n".join([f"[providers.{name}]", f'mounts = ["{PROVIDER}"]', *rows, ""])


def serve(daemon, *providers):
    daemon.configure("".join(["[providers.ruff]\nenabled = false\n", *providers]))
    return daemon.start()


def host(daemon, method, **params):
    return daemon.admin().call_here(f"host/{method}", params, dict)


def baseline(daemon):
    return host(daemon, "status")["workspace"]["baseline"]


def evaluation(base, content, site, path):
    change = {"path": path, "kind": "create", "after": blob_id(content.encode())}
    blobs = [{"encoding": "utf-8", "bytes": content}]
    return {"callSite": site, "changeset": {"baseline": base, "changes": [change]}, "blobs": blobs}


def evaluate(daemon, base, content="fine", site="gate", path="new", **more):
    return host(daemon, "evaluateChangeset", **evaluation(base, content, site, path), **more)


def told(daemon):
    messages = host(daemon, "status")["servers"][0]["messages"]
    return {k: v for message in messages for k, v in json.loads(message["message"]).items()}


def reasons(verdict):
    return {gap["source"]: gap["reason"] for gap in verdict["coverage"]["degraded"]}


def test_the_published_digest_vector():
    change = {"path": "é.ts", "kind": "create", "after": blob_id(b"hi\n")}
    assert digest({"changes": [change], "baseline": {"rev": "r1"}}).endswith("41c84f1694079")


def test_a_good_provider_is_confined_warm_and_heard(unstarted):
    for name in ("file", ".env", "private"):
        (unstarted.workspace / name).write_text(name)
    daemon = serve(unstarted, provider("good", read=["**", "!private"]))
    base = baseline(daemon)
    allowed = evaluate(daemon, base)
    assert (allowed["pass"], allowed["coverage"]["ran"]) == (True, ["t"])
    assert allowed["receipt"]["changesetDigest"] == allowed["changesetDigest"]

    denied = evaluate(daemon, base, "BAD")
    found = denied["findings"][0]["diagnostic"]
    assert (denied["decision"], reasons(denied)) == ("deny", {"t": "blocking-diagnostic"})
    assert (found["source"], found["code"], len(found["message"]) <= 1000) == ("t", "t/x/bad", True)
    assert found["message"].isprintable()
    assert list(host(daemon, "status")["servers"][0]["diagnostics"]) == ["file:///a"]

    (daemon.workspace / "new").write_text("taken meanwhile")
    for stale in (base, {"rev": "unknown"}):
        with pytest.raises(ClientError, match="baseline"):
            evaluate(daemon, stale)
    assert evaluate(daemon, moved := baseline(daemon), path="other")["pass"]
    seen = told(daemon)
    assert [entry["path"] for entry in seen["listed"]["entries"]] == ["file", "new"]
    assert seen["workspace/baselineChanged"] == {"baseline": moved}
    assert not seen["initialized"]["grantedPermissions"]["network"]
    contracts.check("asp-host-callbacks", seen["listed"], "listTree.result")
    contracts.check("asp-initialize", seen["initialized"], "initializedParams")
    assert {(e["grant"], e["generation"]) for e in daemon.events(plane="asp")} == {("asp:t", 1)}

    for verb, results in (("symbols", 1), ("callers", 0)):
        request = {"method": f"sense/{verb}", "params": {"query": "q"}}
        answer = host(daemon, "queryInspect", callSite="interactive", request=request)
        assert len(answer["data"]["results"]) == results == answer["coverage"]["exhaustive"]
    offered = host(daemon, "capabilities")["capabilities"]
    assert [name for name in offered if offered[name]["available"]] == ["inspect", "check"]
    daemon.cli("revoke", "asp:t")
    assert evaluate(daemon, moved, path="other")["pass"]
    assert daemon.events(plane="asp")[-1]["generation"] == 2


MISBEHAVIOURS = {
    "trespass": dict.fromkeys(("out-of-scope", "put-blob", "apply-edit", "host-keys"), "malformed")
    | {"write-disk": "crashed"},
    "noise": dict.fromkeys(("flood", "babble", "blank-lines", "bulky", "no-result"), "malformed"),
    "lies": {"stale": "stale", "stale-blobs": "stale", "other-scope": "malformed"}
    | {"false-health": "error", "draft": "skewed"},
    "sickness": {"crash": "crashed", "stillborn": "crashed", "incomplete": "incomplete"}
    | {"hang": "timed-out", "spin": "timed-out", "swell": "crashed"},
}


@pytest.mark.parametrize("expected", MISBEHAVIOURS.values(), ids=MISBEHAVIOURS)
def test_no_misbehaviour_is_ever_allowed_at_a_gate(unstarted, expected):
    (unstarted.workspace / ".env").write_text("hidden")
    target = unstarted.workspace / "written"
    limits = {
        "hang": {"wallclock_seconds": 2},
        "spin": {"cpu_percent": 1},
        "swell": {"memory_mb": 64},
    }
    daemon = serve(unstarted, *(provider(m, target, name=m, **limits.get(m, {})) for m in expected))
    verdict = evaluate(daemon, baseline(daemon))
    assert (verdict["decision"], verdict["coverage"]["ran"]) == ("indeterminate", [])
    assert reasons(verdict) == expected
    assert not target.exists()
    if "out-of-scope" in expected:
        assert daemon.events(grant="asp:out-of-scope", outcome="denied")[0]["target"] == ".env"


def test_a_provider_is_served_at_most_256_mib_for_a_request(unstarted):
    (unstarted.workspace / "large").write_bytes(b"x" * (4 << 20))
    daemon = serve(unstarted, provider("gorge", wallclock_seconds=60))
    resource.prlimit(daemon.process.pid, resource.RLIMIT_DATA, (256 << 20, resource.RLIM_INFINITY))
    assert reasons(evaluate(daemon, baseline(daemon))) == {"t": "malformed"}
    *served, refused = daemon.events(method="workspace/readBlob", target="large")
    assert [event["outcome"] for event in served] == ["ok"] * 63
    assert str(256 << 20) in refused["detail"]


def test_a_program_that_is_missing_or_in_the_workspace_is_not_run(unstarted):
    (inside := unstarted.workspace / "provider").touch(0o755)
    commands = {"gone": "/nowhere/provider", "inside": str(inside)}
    daemon = serve(unstarted, *(provider("", name=n, command=[c]) for n, c in commands.items()))
    verdict = evaluate(daemon, baseline(daemon), site="interactive")
    assert verdict["decision"] == "indeterminate"
    assert reasons(verdict) == {"gone": "missing", "inside": "missing-authority"}


def test_callers_that_give_up_do_not_spoil_it_for_others(unstarted):
    daemon = serve(unstarted, provider("good"))
    base = baseline(daemon)
    for _ in range(3):
        assert reasons(evaluate(daemon, base, "WAIT", timeoutMs=50)) == {"t": "timed-out"}
    assert evaluate(daemon, base)["pass"]

    @contextmanager
    def waiting(**more):
        """A request that the provider has taken up, and will not answer by itself."""
        params = evaluation(base, "WAIT", "gate", "new") | more
        call = {"jsonrpc": "2.0", "id": 1, "method": "host/evaluateChangeset", "params": params}
        reads = len(daemon.events(method="workspace/readBlob"))
        with socket.socket(socket.AF_UNIX) as line:
            line.settimeout(60)
            line.connect(str(daemon.home / "run" / "admin.sock"))
            line.sendall(json.dumps(call).encode() + b"\n")
            eventually(lambda: len(daemon.events(method="workspace/readBlob")) > reads)
            yield line

    with waiting(timeoutMs=2000):
        pass  # It hangs up.
    assert evaluate(daemon, base)["pass"]
    with waiting() as line, line.makefile() as replies:
        daemon.cli("revoke", "asp:t")
        verdict = json.loads(replies.readline())["result"]
    assert (verdict["decision"], reasons(verdict)) == ("indeterminate", {"t": "unavailable"})
    assert evaluate(daemon, base)["pass"]


def test_a_caller_revoked_while_its_write_is_judged_writes_nothing(unstarted):
    daemon = serve(unstarted, provider("good"), "[profiles.gated]\ngate_writes = true")
    pi = daemon.pi(daemon.grant(profile="gated"))
    pi.invoke("write", {"path": "new", "content": "WAIT"}, None)
    eventually(lambda: daemon.events(method="workspace/readBlob"))
    daemon.cli("revoke", "a")
    assert evaluate(daemon, baseline(daemon))["pass"]
    assert not (daemon.workspace / "new").exists()
    assert daemon.events(method="fs.write")[0]["outcome"] == "cancelled"


def test_a_provider_that_dies_between_requests_is_started_again(unstarted):
    daemon = serve(unstarted, provider("good"))
    base = baseline(daemon)
    for child in psutil.Process(daemon.process.pid).children():
        child.kill()
    eventually(lambda: daemon.events(event="grant.ended", grant="asp:t"))
    assert host(daemon, "capabilities")["capabilities"]["check"]["available"]
    assert len(daemon.events(event="grant.made", grant="asp:t")) == 2
    with ThreadPoolExecutor(6) as pool:
        verdicts = pool.map(lambda text: evaluate(daemon, base, text), ["fine", "BAD"] * 6)
        assert [verdict["decision"] for verdict in verdicts] == ["allow", "deny"] * 6


@pytest.mark.parametrize(
    ("mode", "interactive"), [("crash", "allow"), ("false-health", "indeterminate")]
)
def test_only_health_fails_open_and_repeats_are_quarantined(unstarted, mode, interactive):
    daemon = serve(unstarted, provider(mode))
    base = baseline(daemon)
    assert [evaluate(daemon, base, site="interactive")["decision"] for _ in range(4)] == [
        interactive
    ] * 4
    assert len(daemon.events(event="check.fail_open")) == 4 * (interactive == "allow")
    assert reasons(evaluate(daemon, base)) == {"t": "quarantined"}
    assert len(daemon.events(event="grant.made", grant="asp:t")) == 3


def test_an_optional_provider_only_advises(unstarted):
    optional = (
        provider("crash", name="c", required=False),
        provider("good", name="g", required=False),
    )
    daemon = serve(unstarted, provider("good", read=["src"]), *optional)
    verdict = evaluate(daemon, baseline(daemon), "BAD")
    assert (verdict["decision"], reasons(verdict)) == ("allow", {"c": "optional-degraded"})
    assert [finding["disposition"] for finding in verdict["findings"]] == ["advisory"]


def test_the_sandbox_has_limits_and_only_the_allowed_network(unstarted, tmp_path):
    def handler(*args):
        return SimpleHTTPRequestHandler(*args, directory=tmp_path)

    with ExitStack() as stack:
        servers = [stack.enter_context(HTTPServer(("127.0.0.1", 0), handler)) for _ in range(2)]
        for server in servers:
            threading.Thread(target=server.serve_forever).start()
            stack.callback(server.shutdown)
        addresses = [f"127.0.0.1:{server.server_port}" for server in servers]
        urls = [f"http://{address}" for address in addresses]
        limits = {"network": addresses[:1], "memory_mb": 128, "descriptors": 64}
        daemon = serve(unstarted, provider("probe", unstarted.workspace, *urls, **limits))
        assert evaluate(daemon, baseline(daemon))["pass"]
    seen = told(daemon)
    assert (seen["urls"], seen["direct"]) == ([200, 403], "ConnectionRefusedError")
    assert (seen["workspace"], seen["reserved"]) == ("FileNotFoundError", 1 << 30)
    assert (seen["home"], (daemon.user_home / ".made").exists()) == (None, False)
    assert seen["descriptors"] == "OSError"
    assert "cpuPct" not in seen["initialized"]["grantedPermissions"]["resourceLimits"]
    eventually(lambda: len(daemon.events(method="network/connect")) == 2)  # Each as it ends.
    assert {e["outcome"] for e in daemon.events(method="network/connect")} == {"ok", "denied"}


def test_an_apply_writes_all_or_nothing(unstarted):
    ws = unstarted.workspace
    for name, content in (("a", "🙂 one\r\ntwo\n"), ("b", "b"), ("c", "c")):
        (ws / name).write_text(content)
    (ws / "b").chmod(0o755)
    daemon = serve(unstarted, provider("good", edit=True))

    def state():
        return {path.name: path.read_bytes().decode() for path in ws.iterdir() if path.is_file()}

    def step(path, kind, **more):
        there = (ws / path).exists() and {"expectedDigest": blob_id((ws / path).read_bytes())}
        return {
            "path": path,
            "kind": kind,
            "precondition": there or {"expectedAbsence": True},
            **more,
        }

    def propose(*changes):
        asked = {
            "operation": "multi-edit",
            "scope": {"paths": [*"abcde"]},
            "args": {"changes": changes},
        }
        return host(daemon, "requestEditPlan", callSite="gate", baseline=baseline(daemon), **asked)[
            "proposal"
        ]["proposalId"]

    def apply(proposal):
        return host(daemon, "applyProposal", callSite="gate", intent="user", proposalId=proposal)

    span = {"start": {"line": 0, "char": 3}, "end": {"line": 0, "char": 6}}
    edit = {
        "range": span,
        "rangeBasis": blob_id((ws / "a").read_bytes()),
        "coordinateSystem": "utf16",
        "newText": "1",
    }
    good = step("a", "modify", edits=[edit]), step("b", "rename", to="d"), step("c", "delete")
    before = state()
    for last, reason in [
        (step("e", "create", after="BAD"), "validation-denied"),
        (step("outside", "create", after="x"), "malformed"),
    ]:
        assert apply(propose(*good, last))["refusal"]["reason"] == reason
    proposal = propose(*good, step("e", "create", after="new"))
    (ws / "c").write_text("mine")
    assert apply(proposal)["refusal"]["reason"] == "precondition-failed"
    assert state() == before | {"c": "mine"}
    (ws / "c").write_text("c")
    applied = apply(proposal)
    assert state() == {"a": "🙂 1\r\ntwo\n", "d": "b", "e": "new"}
    assert (ws / "d").stat().st_mode & 0o777 == 0o755
    assert apply(proposal) == applied
    assert applied["baselineAfter"] == baseline(daemon)


def test_a_check_ends_when_its_caller_hangs_up(unstarted):
    daemon = serve(unstarted, provider("hang"))
    params = evaluation(baseline(daemon), "fine", "gate", "new")
    with Wire(daemon.home / "run" / "admin.sock") as wire:
        wire.send_line(
            {"jsonrpc": "2.0", "id": 1, "method": "host/evaluateChangeset", "params": params}
        )
        eventually(lambda: daemon.events(method="workspace/readBlob"))
    (event,) = eventually(lambda: daemon.events(method="host/evaluateChangeset"))
    assert (event["outcome"], event["reason"]) == ("cancelled", "connection_closed")
