"""An ASP provider that behaves, or misbehaves in the way that its first argument names.

It tells what it saw through `window/logMessage`, and shares no code with the shipped providers.
"""

import base64
import hashlib
import json
import mmap
import os
import socket
import sys
import time
import urllib.request

MODE, ARGS = sys.argv[1], sys.argv[2:]
SOURCES = {"diagnosticSources": ["t"], "scopes": ["changeset"], "comparisons": ["introduced"]}
CHECK = {"capabilityVersion": "check/0.1" if MODE == "draft" else "check/1.0", **SOURCES}
CHECK |= {
    "partialResults": False,
    "incremental": False,
    "unsupportedReporting": "assessment-status",
}
EDIT = {
    "capabilityVersion": "edit/1.0",
    "operations": ["multi-edit"],
    "preconditionSupport": "required",
}
IDENTITY = {"id": "t", "version": "1", "configDigest": "sha256:0", "capabilityVersion": "check/1.0"}


def send(**frame):
    print(json.dumps({"jsonrpc": "2.0", **frame}), flush=True)


def call(method, **params):
    send(id=1, method=method, params=params)
    return json.loads(sys.stdin.readline())


def tell(**facts):
    send(method="window/logMessage", params={"level": "info", "message": json.dumps(facts)})


def attempt(action):
    try:
        return action()
    except (OSError, MemoryError) as error:
        return getattr(error, "code", type(error).__name__)


def misbehave():
    if MODE == "out-of-scope":
        secret = "blob:sha256:" + hashlib.sha256(b"hidden").hexdigest()
        call("workspace/readBlob", blobs=[secret])
    elif MODE == "write-disk":
        with open(ARGS[0], "w") as file:
            file.write("written")
    elif MODE in ("put-blob", "apply-edit"):
        call("workspace/putBlob" if MODE == "put-blob" else "workspace/applyEdit", blobs=[])
    elif MODE == "gorge":
        (entry,) = call("workspace/listTree")["result"]["entries"]
        while "result" in call("workspace/readBlob", blobs=[entry["blobId"]]):
            pass
    elif MODE == "flood":
        while True:
            tell()
    elif MODE == "babble":
        print("Hello!", flush=True)
    elif MODE == "blank-lines":
        while True:
            print("\r\n" * 1000, flush=True)
    elif MODE == "hang":
        time.sleep(600)
    elif MODE == "spin":
        while True:
            pass
    elif MODE == "crash":
        sys.exit("it broke")
    elif MODE == "swell":
        held = b"x" * (100 << 20)
        tell(held=len(held))
        sys.stdin.readline()
    elif MODE == "probe":
        urls = [attempt(lambda url=url: urllib.request.urlopen(url).status) for url in ARGS[1:]]
        address = "127.0.0.1", int(ARGS[1].rpartition(":")[2])
        tell(
            urls=urls,
            direct=attempt(lambda: socket.create_connection(address)),
            workspace=attempt(lambda: os.listdir(ARGS[0])),
            reserved=attempt(lambda: len(mmap.mmap(-1, 1 << 30, flags=mmap.MAP_PRIVATE))),
            home=attempt(lambda: os.mkdir(os.path.expanduser("~/.made"))),
            descriptors=attempt(lambda: len([os.pipe() for _ in range(100)])),
        )


def evaluate(params):
    changeset, diagnostics, read = params["changeset"], [], []
    listed = call("workspace/listTree")["result"]
    tell(listed=listed, changed=[change["path"] for change in changeset["changes"]])
    for change in (change for change in changeset["changes"] if "after" in change):
        read.append(change["after"])
        content = call("workspace/readBlob", blobs=read[-1:])["result"]["blobs"][0]["bytes"]
        if b"WAIT" in base64.b64decode(content):
            sys.stdin.readline()  # Until it is told to give up.
        if b"BAD" in base64.b64decode(content):
            found = {"code": "x/bad", "severity": "error", "source": "host", "fingerprint": "f"}
            text = {"message": "bad\x1b[2J\u202e" + "!" * 5000, "introduced": True}
            diagnostics.append(found | text | {"location": {"path": change["path"]}})
    pushed = {"uri": "file:///a", "validAsOf": {"rev": "r"}, "diagnostics": diagnostics}
    send(method="judge/publishDiagnostics", params=pushed)
    misbehave()
    text = json.dumps(changeset, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    valid = {"baseline": changeset["baseline"], "blobs": [] if MODE == "stale-blobs" else read}
    valid["changesetDigest"] = "sha256:" + hashlib.sha256(text.encode()).hexdigest()
    extent = {
        "scope": {"paths": ["other"]} if MODE == "other-scope" else "changeset",
        "diagnosticSources": ["t"],
        "rules": [],
        "comparison": "introduced",
    }
    coverage = {"requested": extent, "covered": extent, "degraded": [], "unsupported": []}
    return {
        "status": "incomplete" if MODE == "incomplete" else "complete",
        "diagnostics": diagnostics,
        "evidence": [{"kind": "trace", "data": {"deep": [{"pass": True}]}}] * (MODE == "host-keys"),
        "cache": {"status": "disabled", "key": [[]] * 400_000 * (MODE == "bulky")},
        "coverage": coverage | {"exhaustive": MODE != "incomplete", "truncated": False},
        "validAsOf": valid | ({"baseline": {"rev": "old"}} if MODE == "stale" else {}),
        "provider": IDENTITY,
        "timing": {"elapsedMs": 1},
    }


def propose(params):
    """The plan that the caller's `args` spell out, with each `after` given as text."""
    baseline, changes = params["baseline"], params["args"]["changes"]
    for change in (change for change in changes if "after" in change):
        upload = {"encoding": "utf-8", "bytes": change["after"]}
        change["after"] = call("workspace/putBlob", blobs=[upload])["result"]["ids"][0]
    return {
        "proposalId": params["proposalId"],
        "provider": IDENTITY,
        "status": "complete",
        "baseline": baseline,
        "validAsOf": {"baseline": baseline, "blobs": []},
        "touchedResources": [{k: c[k] for k in ("path", "kind", "precondition")} for c in changes],
        "workspaceEdit": {"baseline": baseline, "documentChanges": changes},
    }


def initialize(params):
    capabilities = {"check": CHECK, "edit": EDIT, "inspect": {"verbs": ["symbols"]}}
    return {
        "serverInfo": {"name": "t", "version": "1", "fingerprint": "f"},
        "capabilityFamilies": list(capabilities),
        "capabilities": capabilities | {"watch": {"push": True}},
        "requestedPermissions": {"read": ["**/*"], "write": True, "network": True},
    }


def symbols(params):
    return {"data": params["query"], "validAsOf": {"rev": params["baseline"]["rev"], "blobs": []}}


HANDLERS = {"initialize": initialize, "check/evaluate": evaluate, "edit/propose": propose}
HANDLERS["sense/symbols"] = symbols
if MODE == "stillborn":
    sys.exit("it cannot start")
for frame in map(json.loads, sys.stdin):
    if "id" not in frame:
        tell(**{frame["method"]: frame["params"]})
    elif MODE == "no-result":
        send(id=frame["id"])
    elif MODE == "false-health" and frame["method"] != "initialize":
        send(id=frame["id"], error={"code": -32603, "message": "", "data": {"failClass": "health"}})
    else:
        send(id=frame["id"], result=HANDLERS[frame["method"]](frame["params"]))
