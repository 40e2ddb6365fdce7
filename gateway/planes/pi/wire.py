"""The frames of the Pi Daemon host tool adapter, version 1.0."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Raw, UnsetType

ADAPTER_ID = "gatewayd"
MAX_BYTES = 4 << 20
MAX_ITEMS = 10_000

# `(?!\n)` because Python's `$` also matches before a final line feed.
AdapterId = Annotated[str, Meta(max_length=128, pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$(?!\n)")]
_NUMBER = "(0|[1-9][0-9]*)"
_SEMVER = rf"^{_NUMBER}\.{_NUMBER}\.{_NUMBER}(-[0-9A-Za-z.-]+)?(\+[0-9A-Za-z.-]+)?$(?!\n)"
AdapterVersion = Annotated[str, Meta(max_length=64, pattern=_SEMVER)]
OpaqueId = Annotated[str, Meta(min_length=1, max_length=256)]
WireId = Annotated[str, Meta(max_length=512, pattern=r"^[A-Za-z0-9][A-Za-z0-9._:-]*$(?!\n)")]
Handle = Annotated[str, Meta(min_length=32, max_length=512, pattern=r"^[A-Za-z0-9_-]+$(?!\n)")]
Digest = Annotated[str, Meta(pattern=r"^[a-f0-9]{64}$(?!\n)")]
Timestamp = Annotated[str, Meta(pattern=r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,9})?Z$")]
RelativePath = Annotated[str, Meta(min_length=1, max_length=4096)]
Text = Annotated[str, Meta(max_length=MAX_BYTES)]
Natural = Annotated[int, Meta(ge=0)]
ByteCount = Annotated[int, Meta(ge=0, le=MAX_BYTES)]
ItemCount = Annotated[int, Meta(ge=1, le=MAX_ITEMS)]
Operation = Literal["fs.list", "fs.stat", "fs.read", "fs.search", "fs.write", "fs.edit"]
Operations = Annotated[list[Operation], Meta(min_length=1, max_length=6)]
FileType = Literal["file", "directory"]


class Closed(msgspec.Struct, forbid_unknown_fields=True, rename="camel"):
    """The base of objects that take no unknown field."""


class Limits(Closed):
    """The limits that a descriptor promises."""

    max_request_bytes: Annotated[int, Meta(ge=2048, le=MAX_BYTES)]
    max_response_bytes: Annotated[int, Meta(ge=1024, le=MAX_BYTES)]
    max_concurrent_requests: Annotated[int, Meta(ge=1, le=64)]
    max_queued_requests: Annotated[int, Meta(ge=0, le=256)]
    request_timeout_ms: Annotated[int, Meta(ge=100, le=120_000)]
    max_idempotency_keys: Annotated[int, Meta(ge=1, le=4096)]
    idempotency_ttl_ms: Annotated[int, Meta(ge=1000, le=86_400_000)]


class Endpoint(Closed):
    """Where a client connects."""

    transport: Literal["unix"]
    path: Annotated[str, Meta(max_length=100, pattern="^/.")]


class Binding(Closed):
    """The credential and identity with which a client binds."""

    host_instance_id: OpaqueId
    session_id: OpaqueId
    generation: Natural
    capability_handle: Handle


class Descriptor(Closed):
    """All that a client needs in order to connect and bind."""

    protocol_version: Literal["1.0"]
    adapter_id: AdapterId
    adapter_version: AdapterVersion
    endpoint: Endpoint
    binding: Binding
    operations: Operations
    limits: Limits


Identity = tuple[Literal["1.0"], str, str, str, str, int]


class Frame(Closed, tag_field="kind", tag=str.lower):
    """The base of all frames, with the identity of their binding."""

    protocol_version: Literal["1.0"]
    adapter_id: AdapterId
    adapter_version: AdapterVersion
    host_instance_id: OpaqueId
    session_id: OpaqueId
    generation: Natural

    def identity(self) -> Identity:
        """The leading arguments of every other frame of the same binding."""
        return (
            self.protocol_version,
            self.adapter_id,
            self.adapter_version,
            self.host_instance_id,
            self.session_id,
            self.generation,
        )


class Bind(Frame):
    """A client's first frame, which spends its capability handle."""

    capability_handle: Handle
    operations: Operations
    limits: Limits

    def __post_init__(self) -> None:
        if len(set(self.operations)) != len(self.operations):
            raise ValueError("an operation is listed twice")


class Bound(Frame):
    """The reply to `Bind`."""

    operations: Operations
    limits: Limits


class Invoke(Frame):
    """A call of one file operation."""

    request_id: WireId
    idempotency_key: WireId
    operation: Operation
    payload: Raw


class Abort(Frame):
    """A request to stop a running call."""

    request_id: WireId
    target_request_id: WireId


class Aborted(Frame):
    """The reply to `Abort`."""

    request_id: WireId
    target_request_id: WireId
    aborted: bool


class Revoke(Frame):
    """A client's request to end its binding."""


class Revoked(Frame):
    """The reply to `Revoke`."""


class Error(Closed):
    """Why a call failed."""

    code: Annotated[str, Meta(max_length=128, pattern=r"^[a-z][a-z0-9_]*$")]
    message: Annotated[str, Meta(min_length=1, max_length=1024)]
    retryable: bool


class Result(Frame):
    """The reply to `Invoke`."""

    request_id: WireId
    idempotency_key: WireId
    operation: Operation
    ok: bool
    data: Any = UNSET
    error: Error | UnsetType = UNSET


class StatRequest(Closed):
    """The parameters of `fs.stat`."""

    path: RelativePath


class ListRequest(StatRequest):
    """The parameters of `fs.list`."""

    max_entries: ItemCount = MAX_ITEMS


class ReadRequest(StatRequest):
    """The parameters of `fs.read`."""

    offset: Natural = 0
    max_bytes: Annotated[int, Meta(ge=1, le=MAX_BYTES)] = MAX_BYTES


class SearchRequest(StatRequest):
    """The parameters of `fs.search`."""

    query: Annotated[str, Meta(min_length=1, max_length=4096)]
    max_results: ItemCount = 1000


class WriteRequest(StatRequest):
    """The parameters of `fs.write`."""

    content: Text
    create: bool = True
    overwrite: bool = True
    expected_digest: Digest | UnsetType = UNSET


class Replacement(Closed):
    """One exact replacement in an edit."""

    old_text: Annotated[str, Meta(min_length=1, max_length=MAX_BYTES)]
    new_text: Text


class EditRequest(StatRequest):
    """The parameters of `fs.edit`."""

    edits: Annotated[list[Replacement], Meta(min_length=1, max_length=256)]
    expected_digest: Digest | UnsetType = UNSET


class Entry(Closed, gc=False):
    """One file or folder in a listing."""

    name: Annotated[str, Meta(min_length=1, max_length=255)]
    type: FileType


class ListResult(Closed):
    """The result of `fs.list`."""

    entries: Annotated[list[Entry], Meta(max_length=MAX_ITEMS)]
    truncated: bool


class StatResult(Closed):
    """The result of `fs.stat`."""

    type: FileType
    size: Natural
    modified_at: Timestamp | UnsetType = UNSET


class ReadResult(Closed):
    """The result of `fs.read`."""

    content: Text
    bytes_read: ByteCount
    eof: bool


class Match(Closed, gc=False):
    """One line that a search has found."""

    path: RelativePath
    line: Annotated[int, Meta(ge=1)]
    column: Annotated[int, Meta(ge=1)]
    text: Annotated[str, Meta(max_length=4096)]


class SearchResult(Closed):
    """The result of `fs.search`."""

    matches: Annotated[list[Match], Meta(max_length=MAX_ITEMS)]
    truncated: bool


class WriteResult(Closed):
    """The result of `fs.write`."""

    created: bool
    bytes_written: ByteCount
    digest: Digest


class EditResult(Closed):
    """The result of `fs.edit`."""

    replacements: Annotated[int, Meta(ge=0, le=256)]
    digest: Digest


Request = Bind | Invoke | Abort | Revoke
Reply = Bound | Result | Aborted | Revoked
