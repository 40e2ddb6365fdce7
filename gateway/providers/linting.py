"""Running a linter that wants files on disk, on content that arrives by callback."""

import re
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from wcmatch import glob

from gateway.providers.server import Host, Json, digest, identity

Files = dict[str, bytes]
_LINE_NUMBER = re.compile(r"\bline \d+")


class LinterFailed(Exception):
    pass


class Finding(NamedTuple):
    path: str
    rule: str
    message: str
    severity: str
    start: tuple[int, int]  # Line and column, from 1.
    end: tuple[int, int]
    help: str | None = None

    @property
    def sameness(self) -> tuple[str, str, str]:
        """What stays as it is when the code moves."""
        return self.path, self.rule, _LINE_NUMBER.sub("line", self.message)


def check_capability(source: str) -> Json:
    return {
        "capabilityVersion": "check/1.0",
        "diagnosticSources": [source],
        "scopes": ["changeset"],
        "comparisons": ["introduced", "all"],
        "partialResults": False,
        "incremental": False,
        "unsupportedReporting": "assessment-status",
    }


def matches(path: str, patterns: Sequence[str]) -> bool:
    return glob.globmatch(
        path, patterns, flags=glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.NEGATE
    )


class Workbench:
    """A scratch tree with the baseline's settings, so that a change is judged by the old rules.

    The files of `outline` are there but empty, for linters that only ask what exists.
    """

    def __init__(self) -> None:
        self.root = Path(tempfile.mkdtemp())
        self._tree: object = None
        self._laid: dict[str, str | None] = {}

    def prepare(
        self, host: Host, baseline: Json, settings: Sequence[str], outline: Sequence[str]
    ) -> None:
        if (tree := (baseline, host.tree_changes)) != self._tree:
            self._tree = None
            wanted: dict[str, str | None] = dict.fromkeys(
                host.list_tree(globs=outline) if outline else ()
            )
            wanted |= host.list_tree(globs=settings) if settings else {}
            for path in self._laid.keys() - wanted.keys():
                self._remove(path)
            for path, blob in wanted.items():
                if path not in self._laid or self._laid[path] != blob:
                    self._write(path, host.read(blob) if blob else b"")
                    self._laid[path] = blob
            self._tree = tree
        host.blobs_read.update(filter(None, self._laid.values()))

    def _write(self, path: str, content: bytes) -> None:
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_bytes(content)

    def _remove(self, path: str) -> None:
        self._laid.pop(path, None)
        (self.root / path).unlink(missing_ok=True)
        with suppress(OSError):  # At the first that is not empty.
            for folder in Path(path).parents[:-1]:
                (self.root / folder).rmdir()

    @contextmanager
    def holding(self, files: Files) -> Iterator[None]:
        before = {path: (self.root / path).read_bytes() for path in files if path in self._laid}
        for path, content in files.items():
            self._write(path, content)
        try:
            yield
        finally:
            for path in files:
                self._write(path, before[path]) if path in before else self._remove(path)

    def run(self, command: Sequence[str], files: Files) -> subprocess.CompletedProcess[bytes]:
        paths = [f"./{path}" for path in files]  # So that no name is taken for an option.
        try:
            return subprocess.run(
                [*command, *paths], cwd=self.root, stdin=subprocess.DEVNULL, capture_output=True
            )
        except OSError as error:
            raise LinterFailed(f"{command[0]}: {error.strerror}") from None


def introduced(
    after: list[Finding], now: Files, before: list[Finding], then: Files
) -> list[Finding]:
    """What `after` has more of. Among equals, the one on an unchanged line is the old one."""
    lines = {
        id(files): {path: text.splitlines() for path, text in files.items()}
        for files in (now, then)
    }

    def with_line(finding: Finding, files: Files) -> object:
        text = lines[id(files)].get(finding.path, [])[finding.start[0] - 1 : finding.start[0]]
        return finding.sameness, b"".join(text).strip()

    old_lines = Counter(with_line(finding, then) for finding in before)
    old = Counter(finding.sameness for finding in before)
    unmatched, new = [], []
    for finding in after:
        if old_lines[with_line(finding, now)] > 0:
            old_lines[with_line(finding, now)] -= 1
            old[finding.sameness] -= 1
        else:
            unmatched.append(finding)
    for finding in unmatched:
        old[finding.sameness] -= 1
        if old[finding.sameness] < 0:
            new.append(finding)
    return new


def evaluate(
    host: Host,
    params: Json,
    name: str,
    wanted: Sequence[str],
    lint: Callable[[Files], list[Finding]],
) -> Json:
    """The assessment of a changeset. An old version is linted only if the new has findings."""
    started, changeset, comparison = time.monotonic(), params["changeset"], params["comparison"]
    asked = {
        "scope": params["scope"],
        "diagnosticSources": [name],
        "rules": [],
        "comparison": comparison,
    }
    changes = [
        c for c in changeset["changes"] if c["kind"] != "delete" and matches(c["path"], wanted)
    ]
    findings, gaps, status = list[Finding](), [], "complete"
    try:
        if params["scope"] != "changeset" or comparison == "resolved":
            status = "unsupported"
        elif now := {c["path"]: host.read(c.get("after") or c["before"]) for c in changes}:
            findings = [finding for finding in lint(now) if finding.path in now]
            flagged = {finding.path for finding in findings} if comparison == "introduced" else ()
            then = {
                c["path"]: host.read(c["before"])
                for c in changes
                if c["path"] in flagged
                and "before" in c
                and matches(c.get("from", c["path"]), wanted)
            }
            findings = introduced(findings, now, lint(then), then) if then else findings
    except LinterFailed as error:
        status, findings = "error", []
        gaps = [{"source": name, "reason": "error", "detail": str(error)[-1000:]}]
    seen: Counter[object] = Counter()
    diagnostics = []
    for finding in findings:
        seen[finding.sameness] += 1
        fingerprint = digest([finding.sameness, seen[finding.sameness]])
        diagnostics.append(_diagnostic(name, finding, fingerprint, comparison))
    coverage = {"requested": asked, "covered": asked, "degraded": gaps, "unsupported": []}
    return {
        "status": status,
        "diagnostics": diagnostics,
        "coverage": coverage | {"exhaustive": status == "complete", "truncated": False},
        "validAsOf": {
            "baseline": changeset["baseline"],
            "changesetDigest": digest(changeset),
            "blobs": sorted(host.blobs_read),
        },
        "provider": identity(name, "check/1.0", params.get("configuration", {})),
        "timing": {"elapsedMs": round((time.monotonic() - started) * 1000)},
        "cache": {"status": "disabled"},
    }


def _diagnostic(name: str, finding: Finding, fingerprint: str, comparison: str) -> Json:
    start, end = (
        {"line": max(line - 1, 0), "char": max(char - 1, 0)}
        for line, char in (finding.start, finding.end)
    )
    return {
        "code": f"{name}/{finding.rule}",
        "severity": finding.severity,
        "source": name,
        "message": finding.message,
        "location": {"path": finding.path, "range": {"start": start, "end": end}},
        "fingerprint": fingerprint,
        **({"introduced": True} if comparison == "introduced" else {}),
        **({"help": finding.help} if finding.help else {}),
    }
