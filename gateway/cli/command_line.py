"""The command line's main routine: it finds the command, runs it, and sets the exit status."""

import gc
import io
import os
import sys
from contextlib import suppress
from typing import NoReturn

from gateway import __version__
from gateway.cli import arguments
from gateway.cli.arguments import UsageError
from gateway.cli.commands import COMMANDS, SERVE, load
from gateway.cli.output import complain, ignoring_broken_pipe
from gateway.client import ClientError
from gateway.core.errors import InternalError, explain


def run_and_exit() -> NoReturn:
    if sys.stdout is None:  # Closed, as by `>&-`.
        sys.stdout = os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON is UTF-8 in every locale.
    is_help = sys.argv[1:2] == ["help"]
    names, words = _split_off_names([*sys.argv[2:], "--help"] if is_help else sys.argv[1:])
    status = 0
    try:
        with ignoring_broken_pipe():
            status = _run(names, words) or 0
    except UsageError as error:
        complain(f"{error}\nTry `{' '.join(['gatewayd', *names])} --help`.")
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
    _exit(status)


def _exit(status: int) -> NoReturn:
    """Exit without Python's teardown, which crashes while a thread loads the embedding model."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, AttributeError):  # It may be full, or closed.
            stream.flush()
    os._exit(status)


def _split_off_names(words: list[str]) -> tuple[list[str], list[str]]:
    """The command and subcommand that the words start with, and the rest."""
    if not words or words[0] not in COMMANDS:
        return [], words
    target = COMMANDS[words[0]].target
    count = 2 if not isinstance(target, str) and words[1:] and words[1] in target else 1
    return words[:count], words[count:]


def _run(names: list[str], words: list[str]) -> int | None:
    target = COMMANDS[names[0]].target if names else SERVE
    if names[1:] and not isinstance(target, str):
        target = target[names[1]]
    own_words = words[: words.index("--")] if "--" in words else words
    if not names and words and not words[0].startswith("-"):
        raise UsageError(f"there is no command {words[0]!r}{_suggest_command(words[0])}")
    if "--version" in own_words:
        print(__version__)
        return 0
    if {"--help", "-h"} & set(own_words) or not (words or isinstance(target, str)):
        from gateway.cli.help import describe

        print(describe(names, target))
        return 0
    if not isinstance(target, str):
        elsewhere = f"; did you mean `gatewayd {words[0]}`?" if words[0] in COMMANDS else ""
        raise UsageError(f"{words[0]!r} is none of its commands: {', '.join(target)}{elsewhere}")
    function = load(target)
    positional, options = arguments.parse(function, words)
    gc.freeze()
    gc.enable()
    return function(*positional, **options)


def _suggest_command(word: str) -> str:
    groups = (command for command in COMMANDS.values() if not isinstance(command.target, str))
    if meant := [f"`{group.name} {word}`" for group in groups if word in group.target]:
        return f"; did you mean {' or '.join(meant)}?"
    return arguments.suggest(word, COMMANDS)
