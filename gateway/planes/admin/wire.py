"""JSON-RPC 2.0, one object a line. Only the command line's output is public, not this protocol."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Raw, UnsetType

from gateway.core.errors import Rule
from gateway.services.history.views import Summary

MAX_LINE_BYTES = 32 << 20
MAX_TTL_SECONDS = 10 * 366 * 86400

Directory = Annotated[str, Meta(max_length=4096, pattern="^/[^\\x00]*$")]
Arguments = Annotated[list[Annotated[str, Meta(max_length=32768)]], Meta(max_length=256)]
HostText = Annotated[str, Meta(max_length=1024)]
Ports = Annotated[list[Annotated[int, Meta(ge=1024, le=65535)]], Meta(max_length=64)]
RequestId = int | Annotated[str, Meta(max_length=128)]


class Request(msgspec.Struct, forbid_unknown_fields=True):
    jsonrpc: Literal["2.0"]
    id: RequestId
    method: str
    params: Raw = msgspec.field(default_factory=lambda: Raw(b"{}"))


class ErrorData(msgspec.Struct):
    reason: str
    details: Any = None


class Error(msgspec.Struct):
    code: int
    message: str
    data: ErrorData


class Response(msgspec.Struct):
    jsonrpc: Literal["2.0"]
    id: RequestId | None
    result: Any = UNSET
    error: Error | UnsetType = UNSET


class ProgressParams(msgspec.Struct):
    text: str


class Notification(msgspec.Struct):
    """Sent before the reply, by the methods that start something."""

    jsonrpc: Literal["2.0"]
    method: Literal["progress"]
    params: ProgressParams


class Params(msgspec.Struct, forbid_unknown_fields=True):
    pass


class InWorkspace(Params, kw_only=True):
    """On the admin socket `directory` picks the workspace and root. A grant has its own."""

    directory: Directory | None = None


class WithExtras(InWorkspace, kw_only=True):
    mounts: Annotated[list[Directory], Meta(max_length=256)] = []
    writable_mounts: Annotated[list[Directory], Meta(max_length=256)] = []
    allow_secrets: Annotated[list[str], Meta(max_length=256)] = []
    hosts: Annotated[list[HostText], Meta(max_length=256)] = []
    publish: Ports = []  # They are only vetted here. The command publishes them afterwards.


class GrantOptions(WithExtras, kw_only=True):
    profile: str | None = None
    read: list[str] = []
    write: list[str] = []
    replace: bool = False
    ttl_seconds: Annotated[float, Meta(gt=0, le=MAX_TTL_SECONDS)] | None = None


class GrantParams(GrantOptions):
    name: str
    pi_host: Annotated[str, Meta(min_length=1, max_length=128, pattern="^[^\\x00-\\x1f]*$")] = (
        "local"
    )


class DescriptorParams(InWorkspace):
    pi_host: Annotated[str, Meta(min_length=1, max_length=128)] = "local"


class RunParams(GrantOptions):
    name: str | None
    program: str
    environment: dict[str, str]
    arguments: list[str] = []  # The first is enough.
    dry_run: bool = False


class RunPlan(msgspec.Struct):
    name: str
    key: str
    root: str
    surroundings: str  # As the standard library's JSON, which carries names that are not UTF-8.
    records: str
    programs: dict[str, str]
    arguments: list[str] = []
    warnings: list[str] = []
    hosts: list[str] | None = None  # Its rules, if the filter is on.


class RunEndParams(Params):
    key: str


class NoticesParams(Params):
    since: float  # Unix time.
    root: str | None = None  # By default, all.
    wait_seconds: Annotated[float, msgspec.Meta(ge=0, le=60)] = 0


class AmendParams(InWorkspace):
    name: str
    read: tuple[str, ...] | None = None
    write: tuple[str, ...] | None = None


class StartParams(WithExtras, kw_only=True):
    kind: str
    name: str | None = None
    profile: str | None = None
    read: list[str] = []
    write: list[str] = []
    ttl_seconds: Annotated[float, Meta(gt=0, le=MAX_TTL_SECONDS)] | None = None
    arguments: Arguments = []
    environment: dict[str, str] | None = None


class ForkParams(StartParams, kw_only=True):
    branch: Annotated[str, Meta(max_length=1024)] | None = None
    base: Annotated[str, Meta(max_length=1024)] | None = None
    allow_dirty: bool = False


class ResumeParams(WithExtras):
    name: str
    profile: str | None = None
    arguments: Arguments = []
    environment: dict[str, str] | None = None


class AnswerParams(InWorkspace):
    name: str
    keys: Annotated[list[Annotated[str, Meta(max_length=32)]], Meta(min_length=1, max_length=64)]


class WaitParams(InWorkspace):
    agents: Annotated[list[str], Meta(min_length=1, max_length=512)]  # Names or ids.
    any: bool
    state: Literal["idle", "running", "waiting_input", "attention", "finished", "failed", "settled"]
    after_seq: Annotated[int, Meta(ge=0)] | None
    seconds: Annotated[float, Meta(ge=0, le=MAX_TTL_SECONDS)]


class RevokeParams(InWorkspace):
    name: str
    forget: bool = False


class HookParams(Params):
    pane_id: int
    kind: Annotated[bytes, Meta(max_length=64)]
    payload: bytes


class AgentInfo(msgspec.Struct):
    name: str
    generation: int
    kind: str
    state: str
    active: bool
    pane_id: int
    profile: str
    cwd: str
    branch: str | None
    session_id: str | None
    workspace: str = ""
    outcome: str | None = None  # Of its last turn: completed, failed or interrupted.
    reason: str | None = None  # Why that failed.
    changed_at: str | None = None
    changes: Summary | None = None  # If they were asked for, and could be told.


class AgentsParams(InWorkspace):
    changes: bool = False


class WorktreeParams(InWorkspace):
    clean: bool


class CheckpointsParams(InWorkspace):
    name: str | None = None


class NamedParams(InWorkspace):
    name: Annotated[str, Meta(min_length=1, max_length=128)]


class DiffParams(NamedParams):
    turn: int | None = None
    paths: Annotated[list[Directory], Meta(max_length=4096)] = []
    patch: Literal["text", "binary"] | None = None


class UndoParams(NamedParams):
    to: int | None = None
    paths: Annotated[list[Directory], Meta(max_length=4096)] = []
    force: bool = False
    dry_run: bool = False
    confirmed: str | None = None


class MergeParams(NamedParams):
    squash: bool = False
    allow_gitlinks: bool = False
    skip_checks: bool = False
    dry_run: bool = False
    confirmed: tuple[str, str] | None = None


class DiscardParams(NamedParams):
    dry_run: bool = False


class HostParams(NamedParams):
    host: HostText


class AllowParams(HostParams):
    always: bool = False


class ForgetHostParams(InWorkspace):
    host: HostText


class PublishParams(NamedParams):
    ports: Ports = []  # By default, all that are listening.
    remove: bool = False


class SupplyParams(InWorkspace):
    environment: dict[str, str]


class HostChange(msgspec.Struct):
    name: str
    host: str  # The rule, as it is kept.
    amended: bool
    remembered: bool


class Published(msgspec.Struct):
    port: int
    host_port: int


class Question(msgspec.Struct):
    """A connection that waits for the user."""

    grant: str
    workspace: str
    target: str
    command: str
    asked_at: str


class OpenConnection(msgspec.Struct):
    target: str
    bytes_sent: int
    bytes_received: int


class KeyInfo(msgspec.Struct):
    grant: str
    key: str
    variable: str
    hosts: list[str]
    lost: bool


class GrantNetworkInfo(msgspec.Struct):
    name: str
    hosts: list[str]
    published: list[Published]
    connections: list[OpenConnection]


class NetworkStatus(msgspec.Struct):
    """Of one workspace."""

    always: list[str]
    questions: list[Question]
    grants: list[GrantNetworkInfo]
    keys: list[KeyInfo]


class AttachParams(InWorkspace):
    pane_id: int | None = None


class AddWorkspaceParams(Params):
    path: Directory
    moved_from: Directory | None = None
    by_first_use: bool = False


class RemoveWorkspaceParams(Params):
    path: Directory
    homes: bool = False


class NebulaAccess(msgspec.Struct, omit_defaults=True):
    socket: str
    token: str
    port: int | None = None


class EeAccess(msgspec.Struct):
    socket: str
    workspace_id: str


class Access(msgspec.Struct):
    """How a grant reaches its planes."""

    name: str
    generation: int
    workspace: str
    root: str
    nebula: NebulaAccess
    ee: EeAccess
    control_socket: str


class Granted(Access):
    pi: Any  # The descriptor; null for a grant without files.


class Revoked(msgspec.Struct):
    name: str
    generation: int
    ended: dict[str, int]
    forgotten: int | None = None  # How many memories were withdrawn, if that was asked.


class GrantInfo(msgspec.Struct):
    name: str
    generation: int
    workspace: str
    root: str
    profile: str
    parent: str | None
    actions: list[str]
    read: list[str]
    write: list[str]
    trusted: bool
    created_at: str
    expires_at: str | None
    pi_bound: bool | None = None  # None from a daemon that is too old to say.
    hosts: list[str] | None = None  # Its rules, if the filter is on.


class Amended(msgspec.Struct):
    grant: GrantInfo
    has_running: bool  # Then some sandbox still has the mounts that it was started with.


class WorkspaceInfo(msgspec.Struct, omit_defaults=True):
    path: str
    ee_socket: str
    nebula_port_file: str | None = None
    replaced: bool = False
    moved_from: str | None = None  # Only in the reply to the call that added it.


class Sockets(msgspec.Struct):
    pi: str
    nebula: str
    admin: str


class Status(msgspec.Struct):
    pid: int
    version: str
    sockets: Sockets
    log_file: str
    workspaces: list[WorkspaceInfo]
    grants: list[GrantInfo]
    ending: list[GrantInfo] = []  # They have ended, and something of them may still be running.
    questions: list[Question] = []


class WhyParams(InWorkspace):
    name: str
    operation: Literal["read", "write"]
    path: Directory


class InShell(msgspec.Struct):
    allowed: bool
    rule: str


class Explanation(msgspec.Struct):
    allowed: bool
    reason: str | None
    rule: str
    denied_by: Rule | None = None
    shell: InShell | None = None  # Only if that differs from a file call.


class Launched(msgspec.Struct):
    """The options that the daemon was started with."""

    config_file: str | None
    nebula_tcp: bool
    strict: bool
    by_systemd: bool = False

    def arguments(self) -> list[str]:
        flags = ["--nebula-tcp"] * self.nebula_tcp + ["--strict"] * self.strict
        return flags + [f"--config={self.config_file}"] * bool(self.config_file)


class Stopping(msgspec.Struct):
    pid: int


class Problem(msgspec.Struct):
    check: Literal["daemon", "sockets", "panes"]
    detail: str
    fix: str


class Health(msgspec.Struct):
    code: str  # A digest of the source that the daemon was started with.
    problems: list[Problem]
