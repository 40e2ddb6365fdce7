"""The text that describes changed files and commits, and the question before a change is made."""

import sys
from collections.abc import Iterable, Sequence

from gateway.cli.output import counted, plain
from gateway.client import ClientError
from gateway.services.history.views import Changes, CommitInfo, Diffstat, FileChange, Noted, Summary


def summarize(stat: Diffstat | None) -> str | None:
    """A one-line summary, such as `3 files +10 -2, 1 commit`."""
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
    """The lines of a titled table, or none if there are no rows.

    The rows are indented, so that no name in them can be mistaken for a line of a patch.
    """
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [min(60, max(map(len, column))) for column in zip(*cells, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return [f"{title}:", *lines] if lines else []


def noted_section(title: str, paths: Iterable[Noted]) -> list[str]:
    return section(title, ((each.path, each.why) for each in paths))


def describe_files(
    flagged: list[Noted], commits: list[CommitInfo], files: list[FileChange], stat: Diffstat
) -> list[str]:
    return [
        *noted_section("Could run on the host later", flagged),
        *section("Commits", ((commit.id[:10], commit.subject) for commit in commits)),
        *section(summarize(stat) or "", map(_file_row, files)),
    ]


def _file_row(file: FileChange) -> tuple[str, str, str]:
    lines = "" if file.insertions is None else f"+{file.insertions} -{file.deletions}"
    return file.status, file.path, f"{lines} ({file.mode})" if file.mode else lines


def describe_changes(changes: Changes) -> list[str]:
    return [
        *describe_files(changes.flagged, changes.commits, changes.files, changes.diffstat),
        *([f"HEAD: {plain(changes.head)}"] if changes.head else []),
        *noted_section("In no checkpoint", changes.not_saved),
    ]


def confirm(question: str) -> None:
    """Ask a question, and raise unless the answer is yes. The end of the input counts as no."""
    sys.stdout.flush()
    print(f"{plain(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not (answer.endswith("\n") and sys.stdin.isatty()):
        print(file=sys.stderr)
    if answer.strip().lower() not in ("y", "yes"):
        raise ClientError("not_confirmed", "nothing was changed. `--yes` does it without asking")


def print_lines(lines: Iterable[str], *, beside_json: bool = False) -> None:
    """Print the lines; to stderr if they go beside JSON, which then has stdout to itself."""
    for line in lines:
        print(line, file=sys.stderr if beside_json else sys.stdout)
