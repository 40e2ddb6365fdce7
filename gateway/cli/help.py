"""`--help` and `gatewayd completion`, both made from the commands' signatures and docstrings."""

import argparse
import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Literal

from gateway.cli.arguments import arguments_of
from gateway.cli.commands import COMMANDS, SECTIONS, SERVE, load


def describe(names: list[str], target: str | Mapping[str, str]) -> str:
    """The help of the command that `names` lead to."""
    title = " ".join(["gatewayd", *names])
    if not isinstance(target, str):
        rows = ((name, _summary(each)) for name, each in target.items())
        about = COMMANDS[names[0]].summary
        return f"usage: {title} COMMAND\n\n{about}\n\n{_table('commands', rows)}"
    parser = argparse.ArgumentParser(title, add_help=False)
    _declare(parser, target)
    if names:
        return parser.format_help().rstrip()
    parser.usage = "gatewayd COMMAND [OPTIONS]"
    sections = (
        _table(heading, ((command.name, command.summary) for command in commands))
        for heading, commands in SECTIONS.items()
    )
    more = "`gatewayd COMMAND --help` says more, and `gatewayd --version` prints the version."
    return "\n\n".join([parser.format_help().rstrip(), *sections, more])


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print the shell's completion script. Save it where your shell looks for completions.

    Args:
        shell: The shell to print the script for.
    """
    import shtab

    parser = argparse.ArgumentParser("gatewayd")
    _declare(parser, SERVE)
    commands = parser.add_subparsers()
    for name, target, summary in COMMANDS.values():
        command = commands.add_parser(name, help=summary)
        if isinstance(target, str):
            _declare(command, target)
        else:
            subcommands = command.add_subparsers()
            for subname, each in target.items():
                _declare(subcommands.add_parser(subname, help=_summary(each)), each)
    print(shtab.complete(parser, shell))


def _declare(parser: argparse.ArgumentParser, target: str) -> None:
    """Give `parser` the description and arguments of a command's function."""
    function = load(target)
    description, _, documented = (inspect.getdoc(function) or "").partition("\nArgs:")
    parser.description = description
    helps = dict(re.findall(r"(?m)^    (\w+): (.*(?:\n {5,}.*)*)", documented))
    for argument in arguments_of(function):
        text = (helps.get(argument.name) or argument.details.help).replace("%", "%%")
        choices = argument.choices or None
        if not argument.is_option:
            count = None if argument.is_required else "?"
            if argument.is_repeated:
                count = "*"
            label = None if choices else argument.label
            parser.add_argument(
                argument.name, metavar=label, nargs=count, choices=choices, help=text
            )
        elif argument.type is bool:
            parser.add_argument(*argument.spellings, action="store_true", help=text)
        else:
            action = "append" if argument.is_repeated else "store"
            parser.add_argument(*argument.spellings, action=action, choices=choices, help=text)


def _summary(target: str) -> str:
    """The first sentence of a command's docstring."""
    return re.split(r"(?<=\.)\s", inspect.getdoc(load(target)) or "")[0]


def _table(heading: str, rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join([f"{heading}:", *(f"  {name:13}{summary}" for name, summary in rows)])
