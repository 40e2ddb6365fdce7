"""The assessment of a changeset, from a linter's findings in the new and the old files."""

import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import NamedTuple

from wcmatch import glob

from gateway.providers.server import Host, Json, digest, identity
from gateway.providers.workbench import Files, LinterFailed

NOWHERE = ""  # The path of a finding that is about none of the files in particular.
_LINE_NUMBER = re.compile(r"\bline \d+")


class Finding(NamedTuple):
    """One problem that a linter reports."""

    path: str
    rule: str
    message: str
    severity: str
    start: tuple[int, int] = 1, 1  # Line and column, from 1.
    end: tuple[int, int] | None = None
    help: str | None = None
    hides_others: bool = False  # The file could not be parsed, so it counts even if it is old.

    @property
    def match_key(self) -> tuple[str, str, str]:
        """The parts of the finding that stay the same when the code moves."""
        return self.path, self.rule, _LINE_NUMBER.sub("line", self.message)


def parse_error(path: str, message: str, start: tuple[int, int] = (1, 1)) -> Finding:
    return Finding(path, "parse-error", message, "error", start, hides_others=True)


class Linted(NamedTuple):
    """The findings of one run of a linter, and the files that it has looked at."""

    findings: list[Finding]
    checked: Collection[str]


class Revision(NamedTuple):
    """The baseline with `files` laid over it and `gone` taken out. `files` are to be linted."""

    baseline: Json
    files: Files
    gone: Collection[str] = ()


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
    return bool(patterns) and _compiled(tuple(patterns)).match(path)


@cache
def _compiled(patterns: tuple[str, ...]) -> glob.WcMatcher[str]:
    """The patterns' matcher. As for the host, a plain path also stands for all under it."""
    folders = [f"{pattern.rstrip('/')}/**" for pattern in patterns if not glob.is_magic(pattern)]
    flags = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.NEGATE
    return glob.compile([*patterns, *folders], flags=flags)


def introduced(
    host: Host, after: list[Finding], now: Files, before: list[Finding], then: Files
) -> list[Finding]:
    """The findings that `after` has and `before` lacks.

    Among findings that are alike, the one on an unchanged line is taken for the old one.
    """

    @cache
    def lines_of(blob: str | None) -> list[bytes]:
        return host.read(blob).splitlines() if blob else []

    def with_line(finding: Finding, files: Files) -> object:
        text = lines_of(files.get(finding.path))[finding.start[0] - 1 : finding.start[0]]
        return finding.match_key, b"".join(text).strip()

    before = [finding for finding in before if not finding.hides_others]
    old_lines = Counter(with_line(finding, then) for finding in before)
    old = Counter(finding.match_key for finding in before)
    unmatched, new = [], []
    for finding in after:
        if old_lines[with_line(finding, now)] > 0:
            old_lines[with_line(finding, now)] -= 1
            old[finding.match_key] -= 1
        else:
            unmatched.append(finding)
    for finding in unmatched:
        old[finding.match_key] -= 1
        if old[finding.match_key] < 0:
            new.append(finding)
    return new


Lint = Callable[[Host, Revision], Linted]


def _lint_changes(host: Host, changeset: Json, comparison: str, lint: Lint) -> Linted:
    """Lint the changed files, and for `introduced` leave out the findings that they had before.

    An old version is linted only if the new one has findings, and under its old path.
    """
    baseline, changes = changeset["baseline"], changeset["changes"]
    kept = [change for change in changes if change["kind"] != "delete"]
    now = {change["path"]: change.get("after") or change["before"] for change in kept}
    gone = {c.get("from", c["path"]) for c in changes if c["kind"] in ("delete", "rename")}
    if not now:
        return Linted([], ())
    findings, checked = lint(host, Revision(baseline, now, gone))
    flagged = {finding.path for finding in findings if not finding.hides_others}
    if NOWHERE in flagged:
        flagged = set(checked)
    old = [change for change in kept if change["path"] in flagged and "before" in change]
    if old and comparison == "introduced":
        new_path = {change.get("from", change["path"]): change["path"] for change in old}
        then = {change["path"]: change["before"] for change in old}
        earlier = lint(
            host, Revision(baseline, {was: then[path] for was, path in new_path.items()})
        )
        before = [f._replace(path=new_path.get(f.path, NOWHERE)) for f in earlier.findings]
        findings = introduced(host, findings, now, before, then)
    first = min(checked or now)  # ASP wants every finding at a changed file.
    return Linted([f if f.path else f._replace(path=first) for f in findings], checked)


def evaluate(host: Host, params: Json, name: str, lint: Lint) -> Json:
    """The assessment of a changeset."""
    started = time.monotonic()
    changeset, comparison = params["changeset"], params["comparison"]
    asked = {
        "scope": params["scope"],
        "diagnosticSources": [name],
        "rules": [],
        "comparison": comparison,
    }
    findings, checked = Linted([], ())
    gaps = []
    status = "complete"
    try:
        if params["scope"] != "changeset" or comparison == "resolved":
            status = "unsupported"
        else:
            findings, checked = _lint_changes(host, changeset, comparison, lint)
    except LinterFailed as error:
        status = "error"
        gaps = [{"source": name, "reason": "error", "detail": str(error)[:1000]}]
    seen: Counter[object] = Counter()
    diagnostics = []
    for finding in findings:
        seen[finding.match_key] += 1
        fingerprint = digest([finding.match_key, seen[finding.match_key]])
        diagnostics.append(_diagnostic(name, finding, fingerprint, comparison))
    coverage = {"requested": asked, "covered": asked, "degraded": gaps, "unsupported": []}
    return {
        "status": status,
        "diagnostics": diagnostics,
        "evidence": [
            {"kind": "artifact", "id": "gatewayd/checked", "data": {"paths": sorted(checked)}}
        ],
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
        for line, char in (finding.start, finding.end or finding.start)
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
