"""The messages of ASP 1.0 between host and provider. Objects are closed, and `null` is refused."""

import base64
import hashlib
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from gateway.core.errors import invalid_params

VERSION = "asp/1.0"
MAX_ITEMS = 10_000
CHECKED_FILES = "gatewayd/checked"  # The id of the evidence that lists them.
Json = dict[str, Any]
BlobId = Annotated[str, Meta(max_length=256, pattern=r"^blob:[a-z0-9]+:[0-9a-f]+$(?!\n)")]
Natural = Annotated[int, Meta(ge=0, le=2**53)]
Family = Literal["inspect", "check", "edit"]
Comparison = Literal["introduced", "all", "resolved"]
Status = Literal["complete", "incomplete", "unsupported", "error", "cancelled"]
Limit = Literal["cpuPct", "memoryMb", "wallclockMs", "fd"]
FailClass = Literal["health", "contract", "policy", "input"]


def blob_id(content: bytes) -> str:
    return "blob:sha256:" + hashlib.sha256(content).hexdigest()


def digest(value: object) -> str:
    """The SHA-256 of the value's JSON, with its keys sorted and no spaces."""
    return "sha256:" + hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


class Closed(msgspec.Struct, forbid_unknown_fields=True, rename="camel"):
    """The base of messages that have camelCase keys and refuse unknown ones."""


class Baseline(Closed):
    """The name of the tree that a request or an answer is about."""

    rev: str
    dirty: str | UnsetType = UNSET
    stamped_at: str | UnsetType = UNSET


class Change(Closed):
    """The change of one file, with its content named by blob ids."""

    path: str
    kind: Literal["create", "modify", "delete", "rename"]
    before: BlobId | UnsetType = UNSET
    after: BlobId | UnsetType = UNSET
    source: str | UnsetType = msgspec.field(default=UNSET, name="from")


class ChangeSet(Closed):
    """A baseline and the changes laid over it."""

    baseline: Baseline
    changes: Annotated[list[Change], Meta(max_length=MAX_ITEMS)]


class Destination(Closed):
    """A host that a provider may reach, or asks to."""

    host: str
    port: int | UnsetType = UNSET
    proto: Literal["https", "http", "tcp"] | UnsetType = UNSET


class Permissions(Closed):
    """The rights that a provider asks for, or is granted."""

    read: list[str] = []
    write: bool = False
    network: bool = False
    network_allowlist: list[Destination] | UnsetType = UNSET
    resource_limits: dict[Limit, int] = {}


class ServerInfo(msgspec.Struct):
    """A provider's own account of its name and version."""

    name: str
    version: str
    fingerprint: str


class CheckCapability(Closed):
    """The kinds of check that a provider offers."""

    capability_version: Literal["check/1.0"]
    diagnostic_sources: Annotated[list[str], Meta(min_length=1, max_length=64)]
    scopes: Annotated[list[Literal["changeset", "workspace"]], Meta(min_length=1)]
    comparisons: Annotated[list[Comparison], Meta(min_length=1)]
    partial_results: bool
    incremental: bool
    unsupported_reporting: Literal["assessment-status"]
    fixes: bool = False


class EditCapability(msgspec.Struct, rename="camel"):
    """The edit operations that a provider offers."""

    capability_version: Literal["edit/1.0"]
    operations: Annotated[list[str], Meta(min_length=1)]
    precondition_support: Literal["required"]


class InspectCapability(msgspec.Struct):
    """The questions about code that a provider answers."""

    verbs: list[str] = []
    query: list[str] = []


class Capabilities(Closed):
    """All that a provider offers. `sense`, `judge` and `act` are older names."""

    inspect: InspectCapability | UnsetType = UNSET
    check: CheckCapability | UnsetType = UNSET
    edit: EditCapability | UnsetType = UNSET
    sense: InspectCapability | UnsetType = UNSET
    judge: CheckCapability | UnsetType = UNSET
    act: EditCapability | UnsetType = UNSET
    watch: dict[str, bool] = {}
    transport: list[Literal["stdio", "socket"]] = []

    def __post_init__(self) -> None:  # The old names stand for the new ones.
        self.inspect = self.inspect or self.sense
        self.check = self.check or self.judge
        self.edit = self.edit or self.act


class Hello(Closed):
    """A provider's reply to `initialize`."""

    server_info: ServerInfo
    capability_families: Annotated[list[Family], Meta(min_length=1)]
    capabilities: Capabilities
    roles: list[Literal["sense", "judge", "act"]] = []
    requested_permissions: Permissions = msgspec.field(default_factory=Permissions)
    provenance: Json = {}


class Position(Closed):
    """A line and a character in it, both counted from 0."""

    line: Natural
    char: Natural


class Range(Closed):
    """A span of text in a file."""

    start: Position
    end: Position


class Location(Closed):
    """A file, and perhaps a span in it."""

    path: str
    range: Range | UnsetType = UNSET


class Diagnostic(Closed):
    """One problem that a provider reports."""

    code: str
    severity: Literal["error", "warning", "info"]
    source: str
    message: str
    location: Location
    fingerprint: str
    introduced: bool | UnsetType = UNSET
    help: str | UnsetType = UNSET
    code_description: Json | UnsetType = UNSET
    fix: Json | UnsetType = UNSET


Diagnostics = Annotated[list[Diagnostic], Meta(max_length=MAX_ITEMS)]


class Degradation(Closed):
    """One gap in what was checked, and its cause."""

    source: str
    reason: str
    detail: str
    requirement: str | UnsetType = UNSET
    capability: str | UnsetType = UNSET
    provider_state: str | UnsetType = UNSET


class Extent(Closed):
    """The scope, sources and rules of a check."""

    scope: Any
    diagnostic_sources: list[str]
    rules: list[str]
    comparison: Comparison


class Coverage(Closed):
    """A provider's account of what it was asked to check, and what it did check."""

    requested: Extent
    covered: Extent
    degraded: list[Degradation]
    unsupported: list[Degradation]
    exhaustive: bool
    truncated: bool


class ValidAsOf(Closed):
    """The baseline and the content that an answer rests on."""

    baseline: Baseline
    blobs: list[BlobId]
    changeset_digest: str | UnsetType = UNSET


class ProviderIdentity(Closed):
    """The provider, version and configuration behind an answer."""

    id: str
    version: str
    config_digest: str
    capability_version: str
    build_digest: str = ""
    artifact_digest: str = ""
    capability_family: Family | UnsetType = UNSET


class Assessment(Closed):
    """A provider's reply to `check/evaluate`."""

    status: Status
    diagnostics: Diagnostics
    coverage: Coverage
    valid_as_of: ValidAsOf
    provider: ProviderIdentity
    timing: Json
    cache: Json
    evidence: list[Json] = []


class Precondition(Closed):
    """The state that a file must be in for an edit to apply."""

    expected_absence: bool | UnsetType = UNSET
    expected_digest: BlobId | UnsetType = UNSET


class TextEdit(Closed):
    """The replacement of one span of a file."""

    range: Range
    range_basis: BlobId
    coordinate_system: Literal["utf16"]
    new_text: str


class Touched(Closed):
    """A file that an edit plan changes, and the kind of change."""

    path: str
    kind: Literal["create", "modify", "delete", "rename", "move"]
    precondition: Precondition
    to: str | UnsetType = UNSET


class DocumentChange(Touched):
    """One file's change in an edit plan, with its new content or its text edits."""

    after: BlobId | UnsetType = UNSET
    edits: Annotated[list[TextEdit], Meta(max_length=MAX_ITEMS)] | UnsetType = UNSET
    annotations: list[Json] | UnsetType = UNSET


class WorkspaceEdit(Closed):
    """All the changes of an edit plan."""

    baseline: Baseline
    document_changes: list[DocumentChange]


class EditPlan(Closed):
    """A provider's reply to `edit/propose`."""

    proposal_id: str
    provider: ProviderIdentity
    status: Status
    baseline: Baseline
    valid_as_of: ValidAsOf
    touched_resources: list[Touched]
    workspace_edit: WorkspaceEdit | UnsetType = UNSET
    incomplete: Json | UnsetType = UNSET
    unsupported: Json | UnsetType = UNSET
    refusal: Json | UnsetType = UNSET
    error: Json | UnsetType = UNSET
    conflict_hints: list[Json] | UnsetType = UNSET
    annotations: list[Json] | UnsetType = UNSET
    confidence: Annotated[float, Meta(ge=0, le=1)] | UnsetType = UNSET
    rationale: str | UnsetType = UNSET
    warnings: list[str] | UnsetType = UNSET


class Revision(Closed):
    """The baseline that an inspection or published diagnostics are about."""

    rev: str
    blobs: list[str] = []


class Upload(Closed):
    """One blob that a provider sends to the host."""

    encoding: Literal["utf-8", "base64"]
    text: str = msgspec.field(name="bytes")

    def content(self) -> bytes:
        try:
            raw = self.text.encode()
            return base64.b64decode(raw, validate=True) if self.encoding == "base64" else raw
        except ValueError:
            raise invalid_params("a blob is not base64") from None


class ListTree(Closed):
    """The parameters of `workspace/listTree`."""

    globs: list[str] | UnsetType = UNSET
    paths: list[str] | UnsetType = UNSET
    baseline: Baseline | UnsetType = UNSET


class FindPaths(Closed):
    """The parameters of `gatewayd/findPaths`."""

    paths: Annotated[list[str], Meta(max_length=10 * MAX_ITEMS)] = []
    under: Annotated[list[str], Meta(max_length=MAX_ITEMS)] = []


class ReadBlob(Closed):
    """The parameters of `workspace/readBlob` and `gatewayd/readSome`."""

    blobs: Annotated[list[BlobId], Meta(max_length=MAX_ITEMS)]


class PutBlob(Closed):
    """The parameters of `workspace/putBlob`."""

    blobs: Annotated[list[Upload], Meta(max_length=MAX_ITEMS)]


class LogMessage(Closed):
    """The parameters of `window/logMessage`."""

    level: Literal["error", "warn", "info", "debug"]
    message: str


class Published(Closed):
    """The parameters of `judge/publishDiagnostics`."""

    uri: str
    valid_as_of: Revision
    diagnostics: Diagnostics


class RpcError(Closed):
    """The `error` of a JSON-RPC reply."""

    code: int
    message: str
    data: Json = {}


class Frame(Closed):
    """One JSON-RPC message. Only `method` tells a call from a reply: the two sides' ids collide."""

    jsonrpc: Literal["2.0"]
    id: int | str | UnsetType = UNSET
    method: str | UnsetType = UNSET
    params: Any = UNSET
    result: Any = UNSET
    error: RpcError | UnsetType = UNSET
