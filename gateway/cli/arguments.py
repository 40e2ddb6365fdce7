"""The parser of a command's arguments, which the signature of its function declares.

A keyword-only parameter is an option: a `bool` is a flag, and a tuple may be repeated. The others
are positional. argparse finds the options. It is not given the positional words, since it fills
optional ones too early when an option stands between them, and drops a `--` from among them.
"""

import inspect
import re
from collections.abc import Iterable
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from gateway.cli.commands import Function

_TRUE = ("true", "yes", "y", "t", "1")
_FALSE = ("false", "no", "n", "f", "0")


class UsageError(Exception):
    """A mistake in the command line. The command exits with status 2."""


class Parameter(NamedTuple):
    """The details of an `Annotated` parameter. Its help may be in the docstring instead."""

    help: str = ""
    short: str = ""  # Such as `-n`.
    may_start_with_dash: bool = False


class Argument(NamedTuple):
    """One parameter of a command's function."""

    name: str
    is_option: bool
    is_repeated: bool
    is_required: bool
    type: Any  # Of one value.
    choices: tuple[str, ...]
    details: Parameter

    @property
    def label(self) -> str:
        """The name that the user sees, such as `--dry-run` or `NAME`."""
        return f"--{self.name.replace('_', '-')}" if self.is_option else self.name.upper()

    @property
    def spellings(self) -> list[str]:
        return [self.details.short, self.label] if self.details.short else [self.label]

    def convert(self, word: str) -> object:
        if self.choices and word not in self.choices:
            raise UsageError(f"{self.label} is one of {', '.join(self.choices)}, and not {word!r}")
        try:
            return self.type(word)
        except ValueError:
            raise UsageError(f"{self.label} is a whole number, and not {word!r}") from None


def arguments_of(function: Function) -> list[Argument]:
    return [_argument(parameter) for parameter in inspect.signature(function).parameters.values()]


def _argument(parameter: inspect.Parameter) -> Argument:
    kind, details = parameter.annotation, Parameter()
    if get_origin(kind) is Annotated:
        kind, details = get_args(kind)
    if get_origin(kind) in (Union, UnionType):
        (kind,) = set(get_args(kind)) - {NoneType}
    is_repeated = parameter.kind is parameter.VAR_POSITIONAL
    if get_origin(kind) is tuple:
        kind, is_repeated = get_args(kind)[0], True
    choices = get_args(kind) if get_origin(kind) is Literal else ()
    return Argument(
        name=parameter.name,
        is_option=parameter.kind is parameter.KEYWORD_ONLY,
        is_repeated=is_repeated,
        is_required=parameter.default is parameter.empty and not is_repeated,
        type=str if choices else kind,
        choices=choices,
        details=details,
    )


def parse(function: Function, words: list[str]) -> tuple[list[object], dict[str, object]]:
    """The positional and the keyword arguments with which to call `function`."""
    known = arguments_of(function)
    options = {argument.label: argument for argument in known if argument.is_option}
    dashes = words.index("--") if "--" in words else len(words)
    given, loose = _find_options(_respelled(words[:dashes], options), options.values())

    values: dict[str, object] = {}
    for option in options.values():
        found = given.get(option.name)
        if found is True:
            values[option.name] = True
        elif found and option.is_repeated:
            values[option.name] = tuple(map(option.convert, found))
        elif found and len(found) > 1:
            raise UsageError(f"{option.label} is given more than once")
        elif found:
            values[option.name] = option.convert(found[0])

    places = [argument for argument in known if not argument.is_option]
    for index, word in enumerate(loose):
        is_text = index < len(places) and places[index].details.may_start_with_dash
        if re.fullmatch(r"-[^\s\d.][^\s=]*(=.*)?", word) and not is_text:
            name = word.partition("=")[0]
            raise UsageError(f"there is no option {name}{suggest(name, options)}")
    return _convert_positionals([*loose, *words[dashes + 1 :]], places), values


def _find_options(
    words: list[str], options: Iterable[Argument]
) -> tuple[dict[str, Any], list[str]]:
    """What is given for each option, by its name, and the words that are left."""
    if not any(word.startswith("-") for word in words):
        return {}, words
    import argparse

    # Without a width it would load shutil to ask the terminal.
    formatter = partial(argparse.HelpFormatter, width=80)
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, formatter_class=formatter
    )
    for option in options:
        action = "store_true" if option.type is bool else "append"
        parser.add_argument(*option.spellings, dest=option.name, action=action, default=None)
    try:
        given, loose = parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        problem = error.message.replace("expected one argument", "needs a value")
        raise UsageError(f"{error.argument_name} {problem}") from None
    return vars(given), loose


def _respelled(words: list[str], options: dict[str, Argument]) -> list[str]:
    """The words as argparse takes them: `--dry_run` as `--dry-run`, `--json=false` left out."""
    plain = []
    for word in words:
        name, equals, value = word.partition("=")
        option = options.get(name.replace("_", "-")) if name.startswith("--") else None
        if option is None:
            plain.append(word)
        elif option.type is not bool or not equals:
            plain.append(option.label + equals + value)
        elif value.lower() in _TRUE:
            plain.append(option.label)
        elif value.lower() not in _FALSE:
            raise UsageError(f"{option.label} is true or false, and not {value!r}")
    return plain


def _convert_positionals(words: list[str], places: list[Argument]) -> list[object]:
    if places and places[-1].is_repeated:
        places = places + [places[-1]] * (len(words) - len(places))
    if extra := words[len(places) :]:
        raise UsageError(f"too many arguments: {' '.join(extra)}")
    for place in places[len(words) :]:
        if place.is_required:
            raise UsageError(f"{place.label} is missing")
    return [place.convert(word) for place, word in zip(places, words, strict=False)]


def suggest(word: str, known: Iterable[str]) -> str:
    """A "did you mean" to end the message about an unknown word. Empty if none is close."""
    from difflib import get_close_matches

    near = get_close_matches(word, list(known), 1)
    return f"; did you mean `{near[0]}`?" if near else ""
