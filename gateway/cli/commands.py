"""The table of commands. A target is `MODULE:FUNCTION` in this package, loaded when it is run."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import NamedTuple

Function = Callable[..., int | None]


class Command(NamedTuple):
    """A top-level command. Its summary is here so that `gatewayd --help` need load no command."""

    name: str
    target: str | Mapping[str, str]  # Or the target of each subcommand.
    summary: str


def load(target: str) -> Function:
    module, _, name = target.partition(":")
    function: Function = getattr(import_module(f"gateway.cli.{module}"), name)
    return function


SERVE = "serve:serve"  # What runs when no command is named.
_WORKSPACE = {"add": "workspaces:add", "list": "workspaces:list_all", "remove": "workspaces:remove"}
_CONFIG = {"show": "config:show", "check": "config:check"}
_SERVICE = {"install": "service:install"}
_AGENT = {
    "start": "agents:start",
    "resume": "agents:resume",
    "list": "agents:list_all",
    "read": "agents:read",
    "send": "agents:send",
    "answer": "agents:answer",
    "wait": "agents:wait",
    "delegate": "agents:delegate",
    "stop": "agents:stop",
    "log": "agent_log:log",
    "merge": "merge:merge",
    "discard": "merge:discard",
}
_WORKTREE = {"list": "worktrees:list_all", "clean": "worktrees:clean"}
_PANE = {
    "list": "panes:list_all",
    "new": "panes:new",
    "run": "panes:run",
    "send": "panes:send",
    "read": "panes:read",
    "wait": "panes:wait",
    "close": "panes:close",
}
_MEMORY = {
    "remember": "memory:remember",
    "search": "memory:search",
    "recall": "memory:recall",
    "context": "memory:context",
    "list": "memory:list_all",
    "forget": "memory:forget",
    "restore": "memory:restore",
    "export": "memory:export",
    "import": "memory:import_",
}
_PI = {"open": "pi:open_session", "prompt": "pi:prompt", "close": "pi:close"}
SECTIONS = {
    "Daemon": [
        Command("start", "background:start", "Serve in the background."),
        Command("status", "daemon:status", "Show the sockets, workspaces and grants."),
        Command("stop", "daemon:stop", "Stop the daemon. Panes keep running."),
        Command("restart", "background:restart", "Restart the daemon with the same options."),
        Command("reload", "daemon:reload", "Have the daemon read its config again."),
        Command("workspace", _WORKSPACE, "Add, list or remove the directories that are served."),
        Command("config", _CONFIG, "Show or check the config."),
        Command("service", _SERVICE, "Install the systemd user unit."),
    ],
    "Grants": [
        Command("grant", "grants:grant", "Make a grant and print its credentials."),
        Command("grants", "grants:grants", "List the live grants."),
        Command("amend", "grants:amend", "Change what a live grant may read or write."),
        Command("revoke", "grants:revoke", "End a grant and all that it has running."),
        Command("run", "run:run", "Run a command here, sandboxed, under a grant of its own."),
    ],
    "Network": [
        Command("allow", "network:allow", "Let a live grant reach a host."),
        Command("deny", "network:deny", "Stop a grant from reaching a host."),
        Command("hosts", "network:hosts", "List the allowed hosts and the open questions."),
        Command("keys", "network:keys", "List the hidden keys, or supply lost ones."),
        Command("publish", "network:publish", "Offer a sandbox's server on the host's 127.0.0.1."),
    ],
    "Work": [
        Command("agent", _AGENT, "Start coding agents, and talk to them."),
        Command("worktree", _WORKTREE, "List or clean up the agents' worktrees."),
        Command("pane", _PANE, "Open, drive and read terminals."),
        Command("attach", "panes:attach", "Watch the panes, and type in them."),
        Command("memory", _MEMORY, "Keep and find what agents have learned."),
        Command("check", "check:check", "Check what the uncommitted changes introduce."),
        Command("pi", _PI, "Open sessions on a running Pi Daemon."),
        Command("mcp", "mcp:mcp", "Offer a grant's tools to an MCP client, on stdio."),
    ],
    "Review": [
        Command("diff", "history:diff", "Show what a grant or an agent has changed."),
        Command("undo", "history:undo", "Take back an agent's last turn, or a run."),
        Command("checkpoints", "history:checkpoints", "List the moments that undo can go back to."),
    ],
    "Insight": [
        Command("watch", "watch:watch", "A live view of agents, grants and denials."),
        Command("logs", "logs:logs", "Print, filter or follow the log."),
        Command("why", "why:why", "Name the rule that allows or denies something."),
        Command("doctor", "doctor:doctor", "Test what gatewayd needs, and suggest fixes."),
        Command("smoke", "smoke:smoke", "Exercise every socket of the running daemon."),
        Command("validate", "validate.command:validate", "Say why a frame breaks its schema."),
        Command("schema", "validate.command:schema", "Print a JSON Schema."),
        Command("completion", "help:completion", "Print the completion script for a shell."),
    ],
}

COMMANDS = {command.name: command for section in SECTIONS.values() for command in section}
