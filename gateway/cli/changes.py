"""Putting changes into words, and asking before one is made."""

import sys
from collections.abc import Iterable, Sequence

from gateway.cli.output import counted, plain
from gateway.client import ClientError
from gateway.services.history.views import Changes, CommitInfo, Diffstat, FileChange, Noted, Summary


def summarize(stat: Diffstat | None) -> str | None:
    """As `3 files +10 -2, 1 commit`."""
    if stat is None:
        return None
    parts = []
    if stat.files:
        lines = f" +{stat.insertions} -{stat.deletions}" if stat.insertions is not None else ""
        parts.append(counted(stat.files, "files") + lines)
    if isinstance(stat, Summary) and stat.commits:
        parts.append(counted(stat.commits, "commits"))
    return ", ".join(parts) or "none"


def section(title: str, rows: Iterable[Sequence[object]]) -> list[str]:
    """Indented, so that no name in it can pass for a line of a patch. Empty without rows."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [min(60, max(map(len, column))) for column in zip(*cells, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return [f"{title}:", *lines] if lines else []


def noted(title: str, paths: Iterable[Noted]) -> list[str]:
    return section(title, ((each.path, each.why) for each in paths))


def describe_files(
    flagged: list[Noted], commits: list[CommitInfo], files: list[FileChange], stat: Diffstat
) -> list[str]:
    return [
        *noted("Could run on the host later", flagged),
        *section("Commits", ((commit.id[:10], commit.subject) for commit in commits)),
        *section(summarize(stat) or "", map(_file_row, files)),
    ]


def _file_row(file: FileChange) -> tuple[str, str, str]:
    lines = "" if file.insertions is None else f"+{file.insertions} -{file.deletions}"
    return file.status, file.path, f"{lines} ({file.mode})" if file.mode else lines


def describe(changes: Changes) -> list[str]:
    return [
        *describe_files(changes.flagged, changes.commits, changes.files, changes.diffstat),
        *([f"HEAD: {plain(changes.head)}"] if changes.head else []),
        *noted("In no checkpoint", changes.not_saved),
    ]


def confirm(question: str) -> None:
    """Anything but a yes, such as the end of the input, is a refusal."""
    sys.stdout.flush()
    print(f"{plain(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not (answer.endswith("\n") and sys.stdin.isatty()):
        print(file=sys.stderr)
    if answer.strip().lower() not in ("y", "yes"):
        raise ClientError("not_confirmed", "nothing was changed. `--yes` does it without asking")


def show(lines: Iterable[str], *, beside_json: bool = False) -> None:
    for line in lines:
        print(line, file=sys.stderr if beside_json else sys.stdout)
