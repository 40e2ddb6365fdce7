"""The admin plane's messages: JSON-RPC 2.0, one object a line.

Only the command line's output is public, and not this protocol.
"""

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
    """A JSON-RPC request."""

    jsonrpc: Literal["2.0"]
    id: RequestId
    method: str
    params: Raw = msgspec.field(default_factory=lambda: Raw(b"{}"))


class ErrorData(msgspec.Struct):
    """The reason for an error, as the log names it, and any details."""

    reason: str
    details: Any = None


class Error(msgspec.Struct):
    """A JSON-RPC error."""

    code: int
    message: str
    data: ErrorData


class Response(msgspec.Struct):
    """A JSON-RPC response, with either a result or an error."""

    jsonrpc: Literal["2.0"]
    id: RequestId | None
    result: Any = UNSET
    error: Error | UnsetType = UNSET


class ProgressParams(msgspec.Struct):
    """The text of a `progress` notification."""

    text: str


class Notification(msgspec.Struct):
    """A report of progress, which the methods that start something send before their reply."""

    jsonrpc: Literal["2.0"]
    method: Literal["progress"]
    params: ProgressParams


class Params(msgspec.Struct, forbid_unknown_fields=True):
    """The base of all parameters, and those of a method that takes none."""


class InWorkspace(Params, kw_only=True):
    """The parameters of a method that is about one workspace.

    On the admin socket, `directory` picks the workspace and the root. A control socket uses those
    of its grant.
    """

    directory: Directory | None = None


class WithExtras(InWorkspace, kw_only=True):
    """The parameters that add mounts, secrets, hosts and ports to a profile."""

    mounts: Annotated[list[Directory], Meta(max_length=256)] = []
    writable_mounts: Annotated[list[Directory], Meta(max_length=256)] = []
    allow_secrets: Annotated[list[str], Meta(max_length=256)] = []
    hosts: Annotated[list[HostText], Meta(max_length=256)] = []
    publish: Ports = []  # They are only vetted here. The command publishes them afterwards.


class GrantOptions(WithExtras, kw_only=True):
    """The parameters that `grant` and `run.begin` share."""

    profile: str | None = None
    read: list[str] = []
    write: list[str] = []
    replace: bool = False
    ttl_seconds: Annotated[float, Meta(gt=0, le=MAX_TTL_SECONDS)] | None = None


class GrantParams(GrantOptions):
    """The parameters of `grant` and `grant.vet`."""

    name: str
    pi_host: Annotated[str, Meta(min_length=1, max_length=128, pattern="^[^\\x00-\\x1f]*$")] = (
        "local"
    )


class DescriptorParams(InWorkspace):
    """The parameters of `descriptor`."""

    pi_host: Annotated[str, Meta(min_length=1, max_length=128)] = "local"


class RunParams(GrantOptions):
    """The parameters of `run.begin`."""

    name: str | None
    program: str
    environment: dict[str, str]
    arguments: list[str] = []  # The first is enough.
    dry_run: bool = False


class RunPlan(msgspec.Struct):
    """The result of `run.begin`: the new grant, and how to start the program under it."""

    name: str
    key: str
    root: str
    # The `LaunchPlan`, in the standard library's JSON, which carries names that are not UTF-8.
    surroundings: str
    records: str
    programs: dict[str, str]
    arguments: list[str] = []
    warnings: list[str] = []
    hosts: list[str] | None = None  # Its rules, if the filter is on.


class RunEndParams(Params):
    """The parameters of `run.end`."""

    key: str


class NoticesParams(Params):
    """The parameters of `notices`."""

    since: float  # Unix time.
    root: str | None = None  # By default, all.
    wait_seconds: Annotated[float, msgspec.Meta(ge=0, le=60)] = 0


class AmendParams(InWorkspace):
    """The parameters of `amend`."""

    name: str
    read: tuple[str, ...] | None = None
    write: tuple[str, ...] | None = None


class StartParams(WithExtras, kw_only=True):
    """The parameters of `agent.start`."""

    kind: str
    name: str | None = None
    profile: str | None = None
    read: list[str] = []
    write: list[str] = []
    ttl_seconds: Annotated[float, Meta(gt=0, le=MAX_TTL_SECONDS)] | None = None
    arguments: Arguments = []
    environment: dict[str, str] | None = None


class ForkParams(StartParams, kw_only=True):
    """The parameters of `agent.fork`, which starts an agent in a new worktree."""

    branch: Annotated[str, Meta(max_length=1024)] | None = None
    base: Annotated[str, Meta(max_length=1024)] | None = None
    allow_dirty: bool = False


class ResumeParams(WithExtras):
    """The parameters of `agent.resume`."""

    name: str
    profile: str | None = None
    arguments: Arguments = []
    environment: dict[str, str] | None = None


class AnswerParams(InWorkspace):
    """The parameters of `agent.answer`."""

    name: str
    keys: Annotated[list[Annotated[str, Meta(max_length=32)]], Meta(min_length=1, max_length=64)]


class WaitParams(InWorkspace):
    """The parameters of `agent.wait`."""

    agents: Annotated[list[str], Meta(min_length=1, max_length=512)]  # Names or ids.
    any: bool
    state: Literal["idle", "running", "waiting_input", "attention", "finished", "failed", "settled"]
    after_seq: Annotated[int, Meta(ge=0)] | None
    seconds: Annotated[float, Meta(ge=0, le=MAX_TTL_SECONDS)]


class RevokeParams(InWorkspace):
    """The parameters of `revoke`."""

    name: str
    forget: bool = False


class HookParams(Params):
    """The parameters of `hook`: one event from an agent's hook."""

    pane_id: int
    kind: Annotated[bytes, Meta(max_length=64)]
    payload: bytes


class AgentInfo(msgspec.Struct):
    """An agent, live or ended, as `gatewayd agent list` shows it."""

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
    """The parameters of `agents`."""

    changes: bool = False


class WorktreeParams(InWorkspace):
    """The parameters of `worktrees`."""

    clean: bool


class CheckpointsParams(InWorkspace):
    """The parameters of `checkpoints`."""

    name: str | None = None


class NamedParams(InWorkspace):
    """The parameters of a method that is about one grant or agent."""

    name: Annotated[str, Meta(min_length=1, max_length=128)]


class DiffParams(NamedParams):
    """The parameters of `diff`."""

    turn: int | None = None
    paths: Annotated[list[Directory], Meta(max_length=4096)] = []
    patch: Literal["text", "binary"] | None = None


class UndoParams(NamedParams):
    """The parameters of `undo`."""

    to: int | None = None
    paths: Annotated[list[Directory], Meta(max_length=4096)] = []
    force: bool = False
    dry_run: bool = False
    confirmed: str | None = None


class MergeParams(NamedParams):
    """The parameters of `agent.merge`."""

    squash: bool = False
    allow_gitlinks: bool = False
    skip_checks: bool = False
    dry_run: bool = False
    confirmed: tuple[str, str] | None = None


class DiscardParams(NamedParams):
    """The parameters of `agent.discard`."""

    dry_run: bool = False


class HostParams(NamedParams):
    """The parameters of `hosts.deny` and `why.connect`."""

    host: HostText


class AllowParams(HostParams):
    """The parameters of `hosts.allow`."""

    always: bool = False


class ForgetHostParams(InWorkspace):
    """The parameters of `hosts.forget`."""

    host: HostText


class PublishParams(NamedParams):
    """The parameters of `publish`."""

    ports: Ports = []  # By default, all that are listening.
    remove: bool = False


class SupplyParams(InWorkspace):
    """The parameters of `keys.supply`."""

    environment: dict[str, str]


class HostChange(msgspec.Struct):
    """The result of allowing or denying a host."""

    name: str
    host: str  # The rule, as it is kept.
    amended: bool
    remembered: bool


class Published(msgspec.Struct):
    """A port in a sandbox, and the port on the host at which it is offered."""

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
    """A connection through the proxy that has not ended yet."""

    target: str
    bytes_sent: int
    bytes_received: int


class KeyInfo(msgspec.Struct):
    """A key that is hidden from a grant. It is `lost` if a restart took it from the daemon."""

    grant: str
    key: str
    variable: str
    hosts: list[str]
    lost: bool


class GrantNetworkInfo(msgspec.Struct):
    """The hosts, published ports and open connections of one filtered grant."""

    name: str
    hosts: list[str]
    published: list[Published]
    connections: list[OpenConnection]


class NetworkStatus(msgspec.Struct):
    """The remembered hosts, open questions, filtered grants and keys of one workspace."""

    always: list[str]
    questions: list[Question]
    grants: list[GrantNetworkInfo]
    keys: list[KeyInfo]


class AttachParams(InWorkspace):
    """The parameters of `attach`."""

    pane_id: int | None = None


class AddWorkspaceParams(Params):
    """The parameters of `workspace.add`."""

    path: Directory
    moved_from: Directory | None = None
    by_first_use: bool = False


class RemoveWorkspaceParams(Params):
    """The parameters of `workspace.remove`."""

    path: Directory
    homes: bool = False


class NebulaAccess(msgspec.Struct, omit_defaults=True):
    """The socket and token with which a grant reaches its terminals."""

    socket: str
    token: str
    port: int | None = None


class EeAccess(msgspec.Struct):
    """The socket and workspace id with which a grant reaches its memories."""

    socket: str
    workspace_id: str


class Access(msgspec.Struct):
    """A grant's credentials, and the sockets at which it reaches its planes."""

    name: str
    generation: int
    workspace: str
    root: str
    nebula: NebulaAccess
    ee: EeAccess
    control_socket: str


class Granted(Access):
    """The credentials of a new grant, with the Pi descriptor for its files."""

    pi: Any  # The descriptor; null for a grant without files.


class Revoked(msgspec.Struct):
    """A grant that has ended, with counts of what ended with it."""

    name: str
    generation: int
    ended: dict[str, int]
    forgotten: int | None = None  # How many memories were withdrawn, if that was asked.


class GrantInfo(msgspec.Struct):
    """A grant, as `gatewayd grants` shows it."""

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
    """The result of `amend`."""

    grant: GrantInfo
    has_running: bool  # Then some sandbox still has the mounts that it was started with.


class WorkspaceInfo(msgspec.Struct, omit_defaults=True):
    """A workspace that is served. It is `replaced` if its directory is no longer there."""

    path: str
    ee_socket: str
    nebula_port_file: str | None = None
    replaced: bool = False
    moved_from: str | None = None  # Only in the reply to the call that added it.


class Sockets(msgspec.Struct):
    """The paths of the sockets that all workspaces share."""

    pi: str
    nebula: str
    admin: str


class Status(msgspec.Struct):
    """The daemon's sockets, workspaces, grants and open questions."""

    pid: int
    version: str
    sockets: Sockets
    log_file: str
    workspaces: list[WorkspaceInfo]
    grants: list[GrantInfo]
    ending: list[GrantInfo] = []  # They have ended, and something of them may still be running.
    questions: list[Question] = []


class WhyParams(InWorkspace):
    """The parameters of `why`."""

    name: str
    operation: Literal["read", "write"]
    path: Directory


class InShell(msgspec.Struct):
    """Whether the grant's shell may read or write a path, and by which rule."""

    allowed: bool
    rule: str


class Explanation(msgspec.Struct):
    """Whether a grant may do something, and the rule that decides it."""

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
        """The command-line options that start a daemon the same way."""
        flags = []
        if self.nebula_tcp:
            flags.append("--nebula-tcp")
        if self.strict:
            flags.append("--strict")
        if self.config_file:
            flags.append(f"--config={self.config_file}")
        return flags


class Stopping(msgspec.Struct):
    """The result of `stop`: the process to wait for."""

    pid: int


class Problem(msgspec.Struct):
    """Something that the daemon finds wrong with itself, and how to fix it."""

    check: Literal["daemon", "sockets", "panes"]
    detail: str
    fix: str


class Health(msgspec.Struct):
    """The result of `health`, which `gatewayd doctor` reports."""

    code: str  # A digest of the source that the daemon was started with.
    problems: list[Problem]
