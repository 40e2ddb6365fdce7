"""A provider's side of ASP 1.0, on standard input and output."""

import base64
import hashlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

Json = dict[str, Any]
VERSION = "1.0.0"
_BLOBS_AT_ONCE = 1000


class AspError(Exception):
    """An error that is sent to the host as a JSON-RPC `error`."""

    def __init__(self, code: int, message: str, fail_class: str) -> None:
        super().__init__(message)
        self.frame = {"code": code, "message": message, "data": {"failClass": fail_class}}


def digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return "sha256:" + hashlib.sha256(text.encode()).hexdigest()


class Host:
    """A provider's client for the host's methods, with a cache that lasts for one request."""

    def __init__(self) -> None:
        self._ids = count(1)
        self.blobs_read: set[str] = set()
        self.tree_changes = 0  # Counts `baselineChanged`, which outdates earlier listings.
        self._contents: dict[str, bytes] = {}
        self._lookups: dict[str, Json] = {}

    def begin_request(self) -> None:
        self.blobs_read, self._contents, self._lookups = set(), {}, {}

    def send(self, frame: Json) -> None:
        print(json.dumps({"jsonrpc": "2.0", **frame}), flush=True)

    def call(self, method: str, **params: object) -> Any:
        self.send({"id": next(self._ids), "method": method, "params": params})
        for frame in map(json.loads, sys.stdin):
            if frame.get("method") == "$/cancelRequest":
                continue  # The host ends us if we take too long over it.
            if error := frame.get("error"):
                raise AspError(error["code"], error["message"], error["data"]["failClass"])
            return frame["result"]
        sys.exit(0)

    def _look_up(self, method: str, **params: object) -> Json:
        """Call the host once per request: its old and new files mostly need the same answers."""
        if (question := repr((method, params))) not in self._lookups:
            self._lookups[question] = self.call(method, **params)
        return self._lookups[question]

    def list_tree(self, **filters: object) -> dict[str, str]:
        listed = self._look_up("workspace/listTree", **filters)
        if listed.get("truncated"):
            raise AspError(-32015, "the tree is too large to list", "health")
        return {entry["path"]: entry["blobId"] for entry in listed["entries"]}

    def find_paths(
        self, paths: Iterable[str], under: Iterable[str] = ()
    ) -> tuple[set[str], set[str]]:
        """The files and the folders among `paths`. The files include all that lie `under` those."""
        found = self._look_up("gatewayd/findPaths", paths=sorted(paths), under=sorted(under))
        return set(found["files"]), set(found["folders"])

    def read(self, blob_id: str) -> bytes:
        if blob_id not in self._contents:
            (blob,) = self.call("workspace/readBlob", blobs=[blob_id])["blobs"]
            self.blobs_read.add(blob_id)
            self._contents[blob_id] = base64.b64decode(blob["bytes"])
        return self._contents[blob_id]

    def fetch(self, blob_ids: Iterable[str]) -> None:
        """Cache these blobs for `read`. The host reads one or a thousand at the same price."""
        if len(new := set(blob_ids) - self._contents.keys()) > 1:
            self._contents.update(self.read_some(new))
            self.blobs_read.update(new & self._contents.keys())

    def read_some(self, blob_ids: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        """The blobs that can be read. They are neither cached nor counted among `blobs_read`."""
        wanted = list(dict.fromkeys(blob_ids))
        for start in range(0, len(wanted), _BLOBS_AT_ONCE):
            left = set(wanted[start : start + _BLOBS_AT_ONCE])
            while left and (blobs := self.call("gatewayd/readSome", blobs=list(left))["blobs"]):
                for blob in blobs:
                    left.discard(blob["id"])
                    yield blob["id"], base64.b64decode(blob["bytes"])

    def put(self, content: bytes) -> str:
        blob = {"encoding": "base64", "bytes": base64.b64encode(content).decode()}
        return str(self.call("workspace/putBlob", blobs=[blob])["ids"][0])


def identity(name: str, capability: str, configuration: Json) -> Json:
    settings = {"provider": name, "capabilityVersion": capability, "configuration": configuration}
    return {
        "id": name,
        "version": VERSION,
        "capabilityVersion": capability,
        "configDigest": digest(settings),
    }


def serve(name: str, capabilities: Json, handlers: dict[str, Callable[[Host, Json], Json]]) -> None:
    host = Host()
    sources: Iterable[Path] = sorted(Path(__file__).parent.glob("*.py"))
    build = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()

    def initialize(_host: Host, params: Json) -> Json:
        if params["protocolVersion"] != "asp/1.0":
            raise AspError(-32014, "only asp/1.0 is spoken", "contract")
        return {
            "serverInfo": {"name": name, "version": VERSION, "fingerprint": f"sha256:{build}"},
            "capabilityFamilies": list(capabilities),
            "capabilities": capabilities,
            "requestedPermissions": {"read": ["**/*"], "write": "edit" in capabilities},
        }

    methods: dict[str, Callable[[Host, Json], Any]] = {"initialize": initialize, **handlers}
    methods["shutdown"] = lambda host, params: None
    for frame in map(json.loads, sys.stdin):
        if frame["method"] == "exit":
            return
        if frame["method"] == "workspace/baselineChanged":
            host.tree_changes += 1
        if "id" in frame:
            host.begin_request()
            try:
                if frame["method"] not in methods:
                    raise AspError(-32601, "no such method", "contract")
                host.send(
                    {"id": frame["id"], "result": methods[frame["method"]](host, frame["params"])}
                )
            except AspError as error:
                host.send({"id": frame["id"], "error": error.frame})
