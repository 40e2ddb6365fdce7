"""The types of the config file's tables. `conf/config.toml` shows every default."""

import os
import re
from collections.abc import Sequence
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, field

from gateway.core import hosts as host_rules
from gateway.core.errors import Invalid
from gateway.core.globs import compiled
from gateway.system.paths import split_mounts
from gateway.system.reasons import Reason

_MIB = 1 << 20
Extensible = TypeVar("Extensible", "Profile", "Extras")
DEFAULT_BRANCH_PREFIX = "pebrel/"  # That of the Nebula protocol.


class Action(StrEnum):
    """A kind of thing that a grant may be allowed to do."""

    FILES_READ = "files.read"
    FILES_WRITE = "files.write"
    MEMORY_READ = "memory.read"
    MEMORY_WRITE = "memory.write"
    TERMINAL = "terminal"
    CHECKS = "checks"


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of the config's tables. An unknown key in one is refused."""


def _check_globs(section: Section, *keys: str) -> None:
    for key in keys:
        try:
            compiled(getattr(section, key))
        except Invalid as error:
            raise ValueError(f"`{key}`: {error}") from None


def _check_hosts(key: str, rules: Sequence[str] | None) -> None:
    try:
        for rule in rules or ():
            host_rules.HostRule.parse(rule)
    except Invalid as error:
        raise ValueError(f"`{key}`: {error}") from None


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


HostPath = Annotated[str, Meta(pattern=r"^(/|~/)[^\x00]*$")]
VariableName = Annotated[str, Meta(pattern=r"^[^=\x00]+$")]


_FIRST_RELEASE_PROFILE_KEYS = _words(
    "actions read write trusted siblings gate_writes agent_kinds network git_read_only mounts"
    " writable_mounts pass_env env"
)
KEYS_THAT_OPEN_NOTHING = ("max_processes", "shared_memory_mb", "checkpoints", "ask")


class Extras(Section, frozen=True, omit_defaults=True):
    """The mounts, secrets and hosts that a project's settings or the flags add to a profile."""

    mounts: tuple[HostPath, ...] = ()
    writable_mounts: tuple[HostPath, ...] = ()
    allow_secrets: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()  # They turn the filter on, and its questions off.

    def __bool__(self) -> bool:
        return bool(self.mounts or self.writable_mounts or self.allow_secrets or self.hosts)

    def added_to(self, earlier: Extensible) -> Extensible:
        both: dict[str, object] = {
            key: tuple(dict.fromkeys(getattr(earlier, key) + getattr(self, key)))
            for key in ("mounts", "writable_mounts", "allow_secrets")
        }
        if isinstance(earlier, Extras):
            both["hosts"] = host_rules.appended(earlier.hosts, self.hosts)
        elif self.hosts:
            earlier = earlier.with_hosts(self.hosts, ask=False)
        return msgspec.structs.replace(earlier, **both)


class Profile(Section, frozen=True):
    """A template for grants. The defaults are those of `agent`."""

    actions: tuple[Action, ...] = tuple(Action)
    read: tuple[str, ...] = ("**",)
    write: tuple[str, ...] = ("**",)
    trusted: bool = False
    siblings: bool = True  # Sibling agents with the same rights may watch and delegate.
    gate_writes: bool = False  # File calls write only what the checks allow.
    agent_kinds: tuple[str, ...] | None = None  # Those it may start; by default, all.
    network: bool = True
    git_read_only: bool = False
    mounts: tuple[HostPath, ...] = ()
    writable_mounts: tuple[HostPath, ...] = ()
    pass_env: tuple[str, ...] = ()
    env: dict[VariableName, Annotated[str, Meta(pattern=r"^[^\x00]*$")]] = {}
    max_processes: Annotated[int, Meta(ge=16, le=1 << 22)] = 4096  # In one sandbox, with threads.
    shared_memory_mb: Annotated[int, Meta(ge=1, le=1 << 20)] = 1024  # The size of its /dev/shm.
    allow_secrets: tuple[str, ...] = ()  # Globs of the secrets that are not hidden from it.
    checkpoints: bool = True
    hosts: tuple[str, ...] | None = None  # Any list, even an empty one, turns the filter on.
    model_hosts: bool = False  # An agent may reach its kind's hosts. It turns the filter on.
    ask: bool = True  # Ask the user about an unlisted host, instead of refusing it at once.
    keys: tuple[str, ...] = ()  # Names of `[keys]` entries. They turn the filter on too.

    def __post_init__(self) -> None:
        _check_globs(self, "read", "write", "allow_secrets")
        _check_hosts("hosts", self.hosts)
        if self.trusted and self.has_filter:
            raise ValueError("`hosts` and `keys` need a sandbox, and a trusted profile has none")

    @property
    def has_filter(self) -> bool:
        return self.hosts is not None or self.model_hosts or bool(self.keys)

    def with_hosts(self, hosts: Sequence[str], *, ask: bool = True) -> "Profile":
        """A copy with the filter on and these rules last. A trusted profile stays as it is."""
        if self.trusted:
            return self
        both = host_rules.appended(self.hosts or (), hosts)
        return msgspec.structs.replace(self, hosts=both, ask=self.ask and ask)

    def identity(self) -> dict[str, object]:
        """The values from which a sandbox's home and an agent's sibling group get their names.

        A key that a release adds counts only where it is set, so an upgrade renames neither.
        Keys that open nothing never count.
        """
        defaults = type(self)()
        return {
            key: value
            for key, value in msgspec.structs.asdict(self).items()
            if key in _FIRST_RELEASE_PROFILE_KEYS
            or (key not in KEYS_THAT_OPEN_NOTHING and value != getattr(defaults, key))
        }

    def narrowed(self, read: Sequence[str], write: Sequence[str]) -> "Profile":
        """A copy with a grant's own globs, where it gives any."""
        if not write and self.write == ("**",):
            write = read  # Someone who limits reading does not mean to leave writing unlimited.
        read = tuple(read) or self.read
        write = tuple(write) or self.write
        for globs in (read, write):
            compiled(globs)  # Refuse a bad glob as the caller's mistake, and not as the config's.
        return msgspec.structs.replace(self, read=read, write=write)


BUILT_IN_PROFILES = {
    "agent": Profile(),
    "guarded": Profile(hosts=(), model_hosts=True),
    "reviewer": Profile(actions=(Action.FILES_READ, Action.MEMORY_READ), write=()),
    "read-only": Profile(
        actions=(Action.FILES_READ, Action.MEMORY_READ, Action.TERMINAL, Action.CHECKS),
        write=(),
        git_read_only=True,
    ),
    "trusted": Profile(trusted=True),
}


def _anywhere(names: str) -> tuple[str, ...]:
    return tuple(f"!**/{n[1:]}" if n[0] == "!" else f"**/{n}" for n in names.split())


class Protected(Section, frozen=True):
    """The `[protected]` table: globs of the files that are hidden from grants, or read-only."""

    secrets: tuple[str, ...] = _anywhere(
        ".env .env.* !.env.example !.env.sample !.env.template !.env.dist"
        " id_rsa id_dsa id_ecdsa id_ecdsa_sk id_ed25519 id_ed25519_sk"
        " *.key *.p12 *.pfx key.pem *-key.pem *_key.pem *.key.pem privkey*.pem"
        " private*.pem"
        " .netrc .pypirc .git-credentials .ssh/** .gnupg/** .aws/credentials"
    )
    # Secret only when they hold a private key, which a CA bundle does not.
    key_files: tuple[str, ...] = _anywhere("*.pem")
    read_only: tuple[str, ...] = _anywhere(
        ".git .git/** .githooks/** .husky/** .envrc .mcp.json .claude .claude/** .codex .codex/**"
        " .cursor .cursor/** .kimi .kimi/** .omp .omp/** .opencode .opencode/** opencode.json"
        " opencode.jsonc .pi .pi/** .vscode/settings.json .vscode/tasks.json .gemini .gemini/**"
    )

    def __post_init__(self) -> None:
        _check_globs(self, "secrets", "key_files", "read_only")


class DaemonSettings(Section, frozen=True):
    """The `[daemon]` table."""

    autostart: bool = True  # A command that needs the daemon starts it, and adds its repository.


class Log(Section, frozen=True):
    """The `[log]` table: the size at which the log is rotated, and how many old files are kept."""

    max_bytes: Annotated[int, Meta(ge=4096)] = 16 * _MIB
    keep: Annotated[int, Meta(ge=1, le=1000)] = 8


class PiLimits(Section, frozen=True):
    """The `[pi]` table: the limits that a Pi descriptor states."""

    max_request_bytes: Annotated[int, Meta(ge=2048, le=4 * _MIB)] = 4 * _MIB
    max_response_bytes: Annotated[int, Meta(ge=1024, le=4 * _MIB)] = 4 * _MIB
    max_concurrent_requests: Annotated[int, Meta(ge=1, le=64)] = 16
    max_queued_requests: Annotated[int, Meta(ge=0, le=256)] = 64
    request_timeout_ms: Annotated[int, Meta(ge=100, le=120_000)] = 30_000
    max_idempotency_keys: Annotated[int, Meta(ge=1, le=4096)] = 1024
    idempotency_ttl_ms: Annotated[int, Meta(ge=1000, le=86_400_000)] = 3_600_000


class Terminal(Section, frozen=True):
    """The `[terminal]` table: the shell, size and scrollback of new panes."""

    shell: str = ""  # Empty means $SHELL.
    columns: Annotated[int, Meta(ge=20, le=1000)] = 200
    rows: Annotated[int, Meta(ge=5, le=500)] = 50
    history_lines: Annotated[int, Meta(ge=0, le=1_000_000)] = 10_000


class SandboxSettings(Section, frozen=True):
    """The `[sandbox]` table: the host's toolchains and variables that sandboxes get."""

    # Shown read-only where they exist, beside what the PATH leads to.
    toolchains: tuple[HostPath, ...] = _words(
        "~/.pyenv ~/.rbenv ~/.rustup ~/.asdf ~/.volta ~/.sdkman/candidates ~/.nvm/versions"
        " ~/.local/share/uv/python ~/.local/share/mise ~/.local/share/fnm ~/.local/share/pnpm"
        " /home/linuxbrew/.linuxbrew ~/.nvm/alias ~/.nvm/nvm.sh ~/.nvm/nvm-exec ~/.nodenv ~/.goenv"
        " ~/.jenv ~/.jdks ~/.conda/envs"
    )
    # A registry's URL loses its password. Any other value that has such a URL is left out,
    # but for a proxy in the sandbox of an agent.
    pass_env: tuple[str, ...] = _words(
        "PATH USER LOGNAME SHELL LANG LANGUAGE LC_* TZ TERM COLORTERM NO_COLOR EDITOR VISUAL PAGER"
        " SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS PIP_CERT"
        " GIT_SSL_CAINFO GIT_AUTHOR_* GIT_COMMITTER_* http_proxy https_proxy no_proxy HTTP_PROXY"
        " HTTPS_PROXY NO_PROXY PIP_INDEX_URL UV_INDEX_URL npm_config_registry PYENV_ROOT"
        " PYENV_VERSION NVM_DIR RUSTUP_HOME RUSTUP_TOOLCHAIN VIRTUAL_ENV CONDA_PREFIX"
        " JAVA_HOME GOROOT GOTOOLCHAIN GOPROXY GOPRIVATE GONOSUMDB GOSUMDB CONDA_DEFAULT_ENV"
        " CONDA_EXE RBENV_ROOT RBENV_VERSION NODENV_VERSION VOLTA_HOME ASDF_DIR ASDF_DATA_DIR"
        " ASDF_*_VERSION MISE_*_VERSION MISE_ENV MISE_OFFLINE MISE_TRUSTED_CONFIG_PATHS UV_PYTHON"
        " UV_PYTHON_PREFERENCE UV_DEFAULT_INDEX UV_INDEX UV_EXTRA_INDEX_URL PIP_EXTRA_INDEX_URL"
        " PIP_TRUSTED_HOST NPM_CONFIG_REGISTRY pnpm_config_registry YARN_NPM_REGISTRY_SERVER"
        " COREPACK_NPM_REGISTRY PNPM_HOME HOMEBREW_PREFIX HOMEBREW_CELLAR all_proxy ALL_PROXY"
        " NODE_USE_ENV_PROXY DO_NOT_TRACK DISABLE_TELEMETRY DISABLE_ERROR_REPORTING"
        " DISABLE_AUTOUPDATER"
    )


def _compiled(key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"`{key}`: {error}") from None


def _check_patterns(section: Section, *keys: str) -> None:
    for key in keys:
        for pattern in getattr(section, key):
            _compiled(key, pattern)


class AgentKind(Section, frozen=True):
    """A `[kinds.NAME]` table: how to start one agent program, and how to read its screen."""

    display_name: Annotated[str, Meta(min_length=1)] = "Agent"
    command: tuple[str, ...] = ()
    resume: tuple[str, ...] = ()  # Added to the command, with the session's id for `{id}`.
    aliases: tuple[str, ...] = ()
    # The agent program whose way of adding hooks this kind uses.
    wiring: Literal["claude", "codex", "opencode", "pi", "gemini", ""] = ""
    pass_env: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()  # They are hidden from it wherever the filter is on.
    hosts: tuple[str, ...] = ()  # Its model hosts beside those of its keys, as for a login.

    state: tuple[HostPath, ...] = ()  # Shown in its sandbox. A folder ends in `/`.
    # The paths of `state` that are private in the sandbox. The others are writable.
    settings: tuple[HostPath, ...] = ()
    state_variable: str = ""  # Moves the state folder, if it is set.
    # Entries of those folders. Of a private one, all others are shown read-only.
    logins: tuple[str, ...] = ()
    state_writable: tuple[str, ...] = ()  # The user's own, also where they are symlinks.
    state_copied: tuple[str, ...] = ()  # The sandbox changes a copy.
    state_private: tuple[str, ...] = ()  # Globs. The sandbox makes its own.
    state_read_only: tuple[str, ...] = ()
    project_writable: tuple[str, ...] = ()  # In the project's read-only settings, privately.

    # Screen rules that are tried on each of the last rows.
    working: tuple[str, ...] = ()
    blocked: tuple[str, ...] = ()
    idle: tuple[str, ...] = ()
    # Screen rules that are tried on the whole screen, without its blank rows.
    input_box: str = ""  # Its group `text` is what is typed. `shell` matches if that would be run.
    loading: tuple[str, ...] = ()  # What looks like the input box, and is not yet.
    overlays: tuple[str, ...] = ()  # Dialogs that leave the input box on view.
    panels: tuple[str, ...] = ()  # They ask nothing, and Escape closes them.
    failed: tuple[str, ...] = ()  # Tried on what is above the input box. Group 1 is the reason.
    restores_prompt: bool = False  # An interrupted prompt returns to the box, and Ctrl-C clears it.

    def __post_init__(self) -> None:
        _check_hosts("hosts", self.hosts)
        _check_patterns(self, "working", "blocked", "idle")
        _check_patterns(self, "loading", "overlays", "panels", "failed")
        if self.input_box and "text" not in _compiled("input_box", self.input_box).groupindex:
            raise ValueError("`input_box` needs a group called `text`")


def _built_in_kinds() -> dict[str, AgentKind]:
    table = Path(__file__).with_name("kinds.toml").read_bytes()
    return msgspec.toml.decode(table, type=dict[str, AgentKind])


class Key(Section, frozen=True):
    """A secret that the proxy puts into requests, so that no sandbox has it."""

    variable: str  # It holds a placeholder inside, and outside by default the key.
    hosts: Annotated[tuple[str, ...], Meta(min_length=1)]
    file: str | None = None
    command: str | tuple[str, ...] = ()  # Its words, or a line for the shell. It prints the key.
    headers: tuple[str, ...] = ()  # Those that may carry it. By default, all.

    def __post_init__(self) -> None:
        _check_hosts("hosts", self.hosts)
        if any(rule.is_wildcard or rule.refuses for rule in host_rules.parsed(self.hosts)):
            raise ValueError("`hosts`: a key goes only to exact hosts, without `*` or `!`")
        if any(rule.port == 80 for rule in host_rules.parsed(self.hosts)):
            raise ValueError("`hosts`: a key goes only over TLS, and so not to port 80")
        if not re.fullmatch(r"[A-Za-z_]\w*", self.variable, re.ASCII):
            raise ValueError("`variable`: give its bare name, such as GH_TOKEN")
        if self.file is not None and (not self.file.startswith(("/", "~/")) or "\0" in self.file):
            raise ValueError("`file`: the path must start with `/` or `~/`")
        if self.file and self.command:
            raise ValueError("give `file` or `command`, and not both")
        if "\0" in "".join(self.command):
            raise ValueError("`command` has a NUL")


def _built_in_keys() -> dict[str, Key]:
    headers = "authorization", "x-api-key", "x-goog-api-key"
    anthropic, openai = "api.anthropic.com", "api.openai.com"
    gemini = "generativelanguage.googleapis.com"
    keys = {
        "anthropic": ("ANTHROPIC_API_KEY", anthropic),
        "anthropic-token": ("ANTHROPIC_AUTH_TOKEN", anthropic),
        "claude-token": ("CLAUDE_CODE_OAUTH_TOKEN", anthropic),
        "openai": ("OPENAI_API_KEY", openai),
        "codex": ("CODEX_API_KEY", openai),
        "gemini": ("GEMINI_API_KEY", gemini),
        "google": ("GOOGLE_API_KEY", gemini, "aiplatform.googleapis.com"),
        "openrouter": ("OPENROUTER_API_KEY", "openrouter.ai"),
    }
    return {name: Key(key[0], key[1:], headers=headers) for name, key in keys.items()}


class Agents(Section, frozen=True):
    """The `[agents]` table: the defaults for new agents, and the screen rules of every kind."""

    profile: str = "agent"  # Of the agents that the owner starts.
    branch_prefix: Annotated[str, Meta(pattern=r"^(\w[\w./-]*)?$")] = DEFAULT_BRANCH_PREFIX
    # Screen rules for every kind. `blocked` counts only with a key hint or a question at the end.
    working: tuple[str, ...] = (r"(esc|ctrl\+c) to (interrupt|cancel|stop)",)
    blocked: tuple[str, ...] = (
        r"do you want to (proceed|make this edit|create)|allow command\?",
        r"requires approval|waiting for permission",
        r"enter to confirm|tab to amend|[(\[]y/n[)\]]",
    )
    key_hints: tuple[str, ...] = (
        r"esc to (cancel|exit)|enter to (confirm|select|submit)|tab to amend|(↵|enter) confirm",
        r"^[\s│]*[❯›>]\s*\d\.\s|\((esc|y)\)[\s│]*$",
    )
    questions: tuple[str, ...] = (r"[(\[]y/n[)\]][\s:?>]*$",)
    interrupted: tuple[str, ...] = (r"\b(interrupted|cancell?ed|aborted)\b",)  # Above the box.
    # Enough alone, for a kind whose `input_box` is not on view.
    dialogs: tuple[str, ...] = (
        r"\benter( to)? (confirm|select|continue|submit|save|retry)\b",
        r"\besc( to)? (back|go back|exit|close|decline|dismiss)\b",
        r"^[\s│]*[❯›●>]\s*\d+\.\s",
    )

    def __post_init__(self) -> None:
        _check_patterns(self, "working", "blocked", "key_hints", "questions")
        _check_patterns(self, "interrupted", "dialogs")


class MemorySettings(Section, frozen=True):
    """The `[memory]` table: search by meaning, and each grant's quota."""

    semantic: bool = True
    model: Annotated[str, Meta(min_length=1)] = "Xenova/all-MiniLM-L6-v2"  # Or a folder's path.
    download: bool = True
    grant_quota_mb: Annotated[int, Meta(ge=1)] = 64  # With its descendants. The owner has none.


class Notify(Section, frozen=True):
    """The `[notify]` table: how the user is notified, and of which states of an agent."""

    command: tuple[str, ...] = ("notify-send", "--app-name=gatewayd")  # Gets a title and a text.
    states: tuple[Literal["attention", "finished"], ...] = ("attention", "finished")


Seconds = Annotated[float, Meta(gt=0, le=600)]


class CheckBudgets(Section, frozen=True):
    """The `[checks]` table: how long all providers together may take at each call site."""

    interactive_seconds: Seconds = 10
    gate_seconds: Seconds = 60
    sweep_seconds: Seconds = 300


@cache
def known_linters() -> dict[str, dict[str, Any]]:
    """The default provider settings of each linter in `linters.toml`, by its name."""
    table = Path(__file__).with_name("linters.toml").read_bytes()
    return msgspec.toml.decode(table, type=dict[str, dict[str, Any]])


class ProviderSettings(Section, frozen=True):
    """A `[providers.NAME]` table: one check provider, with its sandbox and its limits."""

    command: tuple[str, ...] = ()  # A program that speaks ASP; or else
    sarif: tuple[str, ...] = ()  # a linter that prints SARIF for the files added to it; or else
    linter: str = ""  # the program of one in linters.toml; or else
    ruff: str = ""  # the ruff program.
    arguments: tuple[str, ...] = ()  # More words for a `linter`.
    files: tuple[str, ...] = ()  # What the linter is given,
    settings_files: tuple[str, ...] = ()  # what it reads its rules from,
    project_files: tuple[str, ...] = ()  # and what else it needs around them.
    dependencies: tuple[str, ...] = ()  # Folders of the project that are mounted, read-only.
    enabled: bool = True
    required: bool = True  # Otherwise its findings are advice, and its failures do not count.
    warnings_block: bool = False
    edit: bool = False
    read: tuple[str, ...] = ("**",)
    network: tuple[
        Annotated[str, Meta(pattern=r"^([\w.-]+|\[[\da-f:]+\]):[1-9]\d{0,4}$")], ...
    ] = ()
    mounts: tuple[HostPath, ...] = ()
    env: dict[VariableName, Annotated[str, Meta(pattern=r"^[^\x00]*$")]] = {}
    configuration: dict[str, Any] = {}
    config_digest: str = ""
    memory_mb: Annotated[int, Meta(ge=16)] = 1024
    descriptors: Annotated[int, Meta(ge=16, le=16384)] = 256
    cpu_percent: Annotated[int, Meta(ge=1)] = 100
    wallclock_seconds: Seconds = 30

    def __post_init__(self) -> None:
        _check_globs(self, "read", "files", "settings_files", "project_files", "dependencies")
        _check_hosts("network", self.network)
        ways = sum(map(bool, (self.command, self.sarif, self.linter)))
        if ways > 1 or not (ways or self.ruff):
            raise ValueError("give one of `command`, `sarif`, `linter` and `ruff`")
        if self.linter and os.path.basename(self.linter) not in known_linters():
            raise ValueError(
                f"`linter` must be one of these programs: {', '.join(known_linters())}"
            )
        if any(re.search(r"\*\*|^!|\{", glob) for glob in self.dependencies):
            raise ValueError("`dependencies` takes no `**`, `!` or `{`; write `*/node_modules`")
        if self.sarif and not self.files:
            raise ValueError("`sarif` needs `files`, the globs of what the linter reads")


class Checkpoints(Section, frozen=True):
    """The `[checkpoints]` table: how much is saved, and for how long."""

    max_file_mb: Annotated[int, Meta(ge=1, le=512)] = 32
    max_store_mb: Annotated[int, Meta(ge=1)] = 4096  # Of each workspace.
    keep_days: Annotated[float, Meta(gt=0, le=36_500)] = 14


Line = Annotated[str, Meta(min_length=1, pattern=r"^[^\x00\n]*$")]


class Project(Section, frozen=True):
    """A `[workspaces."PATH"]` table: the settings of one workspace."""

    profile: str | None = None  # Of the grants and agents for which none is named.
    mounts: tuple[Line, ...] = ()  # As `--mount` takes them.
    allow_secrets: tuple[str, ...] = ()
    copy: tuple[Line, ...] = ()  # Into each new worktree. They are lines of an ignore file.
    setup: Annotated[str, Meta(pattern=r"^[^\x00]*$")] = ""  # A shell command, run there.
    setup_seconds: Annotated[float, Meta(gt=0, le=86_400)] = 1800
    hosts: tuple[str, ...] | None = None  # Any list turns the filter on, for every sandbox here.
    ask: bool = True

    def __post_init__(self) -> None:
        _check_hosts("hosts", self.hosts)
        _check_globs(self, "allow_secrets")


def _built_in_providers() -> dict[str, ProviderSettings]:
    return {"ruff": ProviderSettings(ruff="ruff", edit=True)}


class Config(Section, frozen=True):
    """The whole config file."""

    daemon: DaemonSettings = DaemonSettings()
    log: Log = Log()
    pi: PiLimits = PiLimits()
    protected: Protected = Protected()
    terminal: Terminal = Terminal()
    sandbox: SandboxSettings = SandboxSettings()
    memory: MemorySettings = MemorySettings()
    agents: Agents = Agents()
    kinds: dict[str, AgentKind] = field(default_factory=_built_in_kinds)
    keys: dict[str, Key] = field(default_factory=_built_in_keys)
    notify: Notify = Notify()
    checks: CheckBudgets = CheckBudgets()
    providers: dict[str, ProviderSettings] = field(default_factory=_built_in_providers)
    profiles: dict[str, Profile] = field(default_factory=BUILT_IN_PROFILES.copy)
    checkpoints: Checkpoints = Checkpoints()
    workspaces: dict[str, Project] = {}

    def profile(self, name: str) -> Profile:
        if name not in self.profiles:
            known = ", ".join(sorted(self.profiles))
            raise Invalid(
                Reason.UNKNOWN_PROFILE, f"no profile is called {name!r}; there are: {known}"
            )
        return self.profiles[name]

    def project(self, workspace: str) -> Project:
        found = (
            project
            for path, project in self.workspaces.items()
            if os.path.realpath(os.path.expanduser(path)) == workspace
        )
        return next(found, Project())

    def profile_in(self, workspace: str, name: str) -> Profile:
        """The profile of that name, with what the workspace's own settings add to it."""
        project = self.project(workspace)
        read_only, writable = split_mounts(project.mounts, workspace)
        profile = Extras(read_only, writable, project.allow_secrets).added_to(self.profile(name))
        if project.hosts is None and not profile.has_filter:
            return profile
        return profile.with_hosts(project.hosts or (), ask=project.ask)
