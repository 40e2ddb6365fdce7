"""The `schema` and `validate` commands: reading their input, and printing the verdict."""

import sys
from pathlib import Path
from typing import Annotated

from gateway import schemas
from gateway.cli.arguments import Parameter
from gateway.cli.options import Json
from gateway.cli.output import counted, ignoring_broken_pipe, plain, print_json
from gateway.cli.validate.problems import Verdict, check_config, check_frames
from gateway.core.errors import invalid_params

MAX_INPUT_BYTES = 64 << 20


def schema(name: str | None = None, /) -> None:
    """Print a JSON Schema or, with no name, list the schemas.

    Args:
        name: The schema's name.
    """
    if name is None:
        print("\n".join(schemas.SCHEMAS))
    else:
        print(schemas.render(_known(name)).decode(), end="")


def validate(
    file: Annotated[str, Parameter(may_start_with_dash=True)],
    /,
    *,
    schema: str | None = None,
    json: Json = False,
) -> int:
    """Say why a frame breaks its schema, or why the daemon would refuse it. Exits with 1 if so.

    Args:
        file: JSON, JSON Lines or a TOML config. `-` reads JSON from standard input.
        schema: The schema to check against, one that `gatewayd schema` lists. By default it is
            guessed from each frame's fields.
    """
    name = "config" if file.endswith(".toml") else None
    if schema:
        name = _known(schema)
    if name == "config" and file == "-":
        raise invalid_params("a config is checked from a file, not from standard input")
    text = _read(file)
    verdict = check_config(Path(file), text) if name == "config" else check_frames(text, name)
    verdict.ok = not verdict.problems
    with ignoring_broken_pipe():
        if json:
            print_json(verdict)
        else:
            _print_verdict("stdin" if file == "-" else file, verdict)
    return int(not verdict.ok)


def _known(name: str) -> str:
    if name not in schemas.SCHEMAS:
        raise invalid_params(f"there is no such schema; there are: {', '.join(schemas.SCHEMAS)}")
    return name


def _read(file: str) -> str:
    try:
        with sys.stdin.buffer if file == "-" else open(file, "rb") as stream:
            data = stream.read(MAX_INPUT_BYTES + 1)
        if len(data) > MAX_INPUT_BYTES:
            raise invalid_params(f"{file} is larger than {MAX_INPUT_BYTES >> 20} MiB")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise invalid_params(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise invalid_params(f"{file}: byte {error.start} is not UTF-8") from None


def _print_verdict(source: str, verdict: Verdict) -> None:
    for p in verdict.problems:
        place = f"{source}:{p.line}" if p.line else source
        print(plain(f"{place}: {p.schema + ': ' if p.schema else ''}{p.path} {p.message}"))
    parts = [f"{count} {name}" for name, count in verdict.checked.items()]
    summary = "valid" if verdict.ok else counted(len(verdict.problems), "problems")
    summary += f"; checked {', '.join(parts) or 'nothing'}"
    if verdict.skipped:
        summary += f"; skipped {counted(verdict.skipped, 'log events')} without a schema"
    if verdict.stopped_early:
        summary += "; stopped early"
    print(summary)
