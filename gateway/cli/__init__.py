"""The `gatewayd` command. Each command's module is loaded only when it runs."""

import difflib
import io
import os
import shlex
import sys
from typing import NoReturn

from cyclopts import (
    App,
    CycloptsError,
    Group,
    MissingArgumentError,
    Parameter,
    UnusedCliTokensError,
)

from gateway import __version__
from gateway.cli.options import UsageError
from gateway.cli.output import complain, until_the_reader_leaves
from gateway.cli.serve import serve
from gateway.client import ClientError
from gateway.core.errors import InternalError, explain
from gateway.system.process_exit import exit_process

# The summaries are here so that `--help` need not load every command.
_COMMANDS = {
    "Daemon": [
        ("start", "background:start", "Serve in the background."),
        ("status", "daemon:status", "Show the sockets, workspaces and grants."),
        ("stop", "daemon:stop", "Stop the daemon. Panes keep running."),
        ("restart", "background:restart", "Stop it, and start it again as it was started."),
        ("reload", "daemon:reload", "Have it read its config again."),
        ("workspace", "workspaces:app", "Add, list or remove the directories that are served."),
        ("config", "config:app", "Show or check the config."),
        ("service", "service:app", "Install the systemd user unit."),
    ],
    "Grants": [
        ("grant", "grants:grant", "Make a grant and print its credentials."),
        ("grants", "grants:grants", "List the live grants."),
        ("amend", "grants:amend", "Change what a live grant may read or write."),
        ("revoke", "grants:revoke", "End a grant and all that it has running."),
        ("run", "run:run", "Run a command here, sandboxed, under a grant of its own."),
    ],
    "Network": [
        ("allow", "network:allow", "Let a live grant reach a host."),
        ("deny", "network:deny", "Refuse a grant a host, or take one back."),
        ("hosts", "network:hosts", "List the allowed hosts and the open questions."),
        ("keys", "network:keys", "List the hidden keys, or supply lost ones."),
        ("publish", "network:publish", "Offer a sandbox's server on the host's 127.0.0.1."),
    ],
    "Work": [
        ("agent", "agents:app", "Start coding agents, and talk to them."),
        ("worktree", "worktrees:app", "List or clean up the agents' worktrees."),
        ("pane", "panes:app", "Open, drive and read terminals."),
        ("attach", "panes:attach", "Watch the panes, and type in them."),
        ("memory", "memory:app", "Keep and find what agents have learned."),
        ("check", "check:check", "Check what the uncommitted changes introduce."),
        ("pi", "pi:app", "Open sessions on a running Pi Daemon."),
        ("mcp", "mcp:mcp", "Offer a grant's tools to an MCP client, on stdio."),
    ],
    "Review": [
        ("diff", "history:diff", "Show what a grant or an agent has changed."),
        ("undo", "history:undo", "Take back its last turn or run."),
        ("checkpoints", "history:checkpoints", "List the moments that undo can go back to."),
    ],
    "Insight": [
        ("watch", "watch:watch", "A live view of agents, grants and denials."),
        ("logs", "logs:logs", "Print, filter or follow the log."),
        ("why", "why:why", "Name the rule that allows or denies something."),
        ("doctor", "doctor:doctor", "Try what gatewayd needs, and say how to mend it."),
        ("smoke", "smoke:smoke", "Exercise every socket of the running daemon."),
        ("validate", "validate.command:validate", "Say why a frame breaks its schema."),
        ("schema", "validate.command:schema", "Print a JSON Schema."),
        ("completion", "completion:completion", "Print the completion script for a shell."),
    ],
}


def build() -> App:
    app = App(
        name="gatewayd",
        version=__version__,
        default_parameter=Parameter(negative=(), show_default=False),
        help_format="markdown",
        result_action="return_value",
    )
    app.default(serve)
    for order, (title, commands) in enumerate(_COMMANDS.items()):
        group = Group(title, sort_key=order)
        for name, target, summary in commands:
            app.command(f"gateway.cli.{target}", name=name, help=summary, group=group)
    return app


def _unknown_command(words: list[str]) -> str | None:
    names = [name for commands in _COMMANDS.values() for name, _, _ in commands]
    if not words or words[0].startswith("-") or words[0] in names:
        return None
    near = difflib.get_close_matches(words[0], names, 1)
    return f"there is no command {words[0]!r}" + (f"; did you mean `{near[0]}`?" if near else "")


def _explain_usage(error: Exception, words: list[str]) -> str:
    if unknown := _unknown_command(words):
        return f"{unknown}\nTry `gatewayd --help`."
    problem = str(error)
    if isinstance(error, UnusedCliTokensError):
        problem = f"too many arguments: {shlex.join(error.unused_tokens or ())}"
    elif isinstance(error, MissingArgumentError) and error.argument and not error.argument.tokens:
        problem = f"{error.argument.name} is missing, or has no value"
    command = shlex.join(["gatewayd", *build().parse_commands(words)[0], "--help"])
    return f"{problem}\nTry `{command}`."


def main() -> NoReturn:
    if sys.stdout is None:  # Closed, as by `>&-`.
        sys.stdout = os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON is UTF-8 in every locale.
    status = 0
    try:
        with until_the_reader_leaves():
            status = build()(exit_on_error=False, print_error=False)
    except (CycloptsError, UsageError) as error:
        complain(_explain_usage(error, sys.argv[1:]))
        status = 2
    except ClientError as error:
        complain(str(error))
        status = 1
    except KeyboardInterrupt:
        status = 130
    except Exception as error:
        problem = explain(error)
        if isinstance(error, UnicodeEncodeError):
            complain("an argument or the current directory's name is not UTF-8")
        elif not isinstance(problem, InternalError):
            complain(str(problem))
        elif os.environ.get("GATEWAYD_DEBUG"):
            raise
        else:
            complain(f"a bug: {error!r}; GATEWAYD_DEBUG=1 shows where")
        status = 1
    exit_process(status or 0)
