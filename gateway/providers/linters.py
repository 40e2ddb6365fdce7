"""ESLint, Biome, semgrep and Bandit as checks. Usage: `… linters NAME SETTINGS_AS_JSON`.

Each is asked for the report that says which files it has looked at, which SARIF does not.
"""

import json
import os
import re
import sys
import tempfile
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from gateway.providers.linting import Finding, Linted, parse_error
from gateway.providers.sarif_log import read_log
from gateway.providers.server import Json
from gateway.providers.workbench import Files, LinterFailed, as_arguments, failure, folders_above
from gateway.providers.wrapped import WrappedLinter, reading_output, serve_linter


class _FromNpm(WrappedLinter):
    """A linter that a project installs, perhaps in one folder of it, and is run from there."""

    def settings_folders(self, path: str, settings: Iterable[str], names: str) -> list[str]:
        """The folders above `path` with a settings file whose name matches, outermost first."""
        settings_folders = {
            os.path.dirname(p) for p in settings if re.match(names, os.path.basename(p))
        }
        return sorted(settings_folders & folders_above([path]))

    def program(self, folder: str) -> str:
        """The linter's path. The project's own copy comes before the one on the PATH."""
        for above in sorted(folders_above([os.path.join(folder, "_")]), reverse=True):
            own = self.bench.root / above / "node_modules/.bin" / os.path.basename(self.command[0])
            if own.exists():
                return str(own)
        return self.command[0]

    def run(self, paths: list[str], settings: Files) -> Linted:
        groups = defaultdict(list)
        for path in paths:
            if (folder := self.folder_for(path, settings)) is not None:
                groups[folder].append(os.path.relpath(path, folder or "."))
        findings, checked = list[Finding](), list[str]()
        for folder, group in groups.items():
            found, seen = self.run_in(folder, group, settings)
            findings += [f._replace(path=f.path and _joined(folder, f.path)) for f in found]
            checked += [_joined(folder, path) for path in seen]
        return Linted(findings, checked)

    @abstractmethod
    def folder_for(self, path: str, settings: Files) -> str | None:
        """The folder to run in for `path`. None if the project does not use this linter there."""

    @abstractmethod
    def run_in(self, folder: str, paths: list[str], settings: Files) -> Linted:
        """Lint `paths`. They, and those in the result, are relative to `folder`."""


def _joined(folder: str, path: str) -> str:
    return os.path.normpath(os.path.join(folder, path))


class ESLint(_FromNpm):
    """The ESLint provider.

    ESLint has no rules of its own, so without settings it checks nothing.
    """

    def folder_for(self, path: str, settings: Files) -> str | None:
        flat = self.settings_folders(path, settings, r"eslint\.config\.")
        if flat:
            return flat[-1]
        legacy = self.settings_folders(path, settings, r"\.eslintrc")
        return legacy[0] if legacy else None

    def run_in(self, folder: str, paths: list[str], settings: Files) -> Linted:
        words = [self.program(folder), "--format=json", *self.command[1:]]
        # With every file that it is not given, its suppressions would seem to be unused.
        if os.path.join(folder, "eslint-suppressions.json") in settings:
            words.append("--pass-on-unpruned-suppressions")
        done = self.bench.run([*words, *as_arguments(paths)], folder=folder)
        if done.returncode > 1:
            raise failure(done)
        findings, checked = list[Finding](), []
        with reading_output(done):
            for file in json.loads(done.stdout):
                path = os.path.relpath(file["filePath"], self.bench.root / folder)
                if not any(map(self._says_ignored, file["messages"])):
                    checked.append(path)
                    findings += [self._finding(path, message) for message in file["messages"]]
        if done.returncode and not findings:
            raise failure(done)
        return Linted(findings, checked)

    def _says_ignored(self, message: Json) -> bool:
        return not message.get("ruleId") and str(message["message"]).startswith("File ignored")

    def _finding(self, path: str, message: Json) -> Finding:
        start = message.get("line") or 1, message.get("column") or 1
        text = message["message"]
        if message.get("fatal"):
            if not message.get("line"):  # As when no tsconfig.json takes the file in.
                raise LinterFailed(f"{path}: {text}")
            return parse_error(path, text, start)
        end = message.get("endLine") or start[0], message.get("endColumn") or start[1]
        severity = "error" if message["severity"] == 2 else "warning"
        return Finding(path, message.get("ruleId") or "directive", text, severity, start, end)


class Biome(_FromNpm):
    """The Biome provider. Without settings it runs by Biome's defaults, if Biome is installed."""

    def named_in(self, path: str, content: str) -> list[str]:
        extended = re.search(r'"extends"\s*:\s*\[([^]]*)', content)  # It may have comments.
        return re.findall(r'"([^"]+)"', extended[1]) if extended else []

    def folder_for(self, path: str, settings: Files) -> str | None:
        settings_folders = self.settings_folders(path, settings, r"\.?biome\.json")
        if settings_folders:
            return settings_folders[0]
        is_installed = os.path.isabs(self.program(""))
        return "" if is_installed else None

    def run_in(self, folder: str, paths: list[str], settings: Files) -> Linted:
        with tempfile.TemporaryDirectory() as scratch:
            report = Path(scratch, "report")
            words = [self.program(folder), "lint", "--colors=off", "--max-diagnostics=none"]
            words += ["--no-errors-on-unmatched", "--reporter=sarif", f"--reporter-file={report}"]
            words += ["--reporter=summary", "--verbose", *self.command[1:]]
            done = self.bench.run([*words, *as_arguments(paths)], folder=folder)
            with reading_output(done):
                log = json.loads(report.read_bytes())
                findings, _ = read_log(log, str(self.bench.root / folder), set(paths))
        if done.returncode and not any(f.severity in ("error", "warning") for f in findings):
            raise failure(done)
        # These stand for a file that it has not looked at: too large, say, or of an unknown kind.
        skipped = [f for f in findings if re.match(r"(lint$|fs/|files/|internalError/)", f.rule)]
        if failed := next((f for f in skipped if not f.rule.endswith("/missingHandler")), None):
            raise LinterFailed(f"{failed.path}: {failed.message}")
        listing = os.fsdecode(done.stdout + done.stderr).partition("Files processed:")[2]
        listed = re.findall(r"(?m)^ +- (.*)$", listing.partition("Files fixed:")[0])
        checked = set(map(os.path.normpath, listed)) - {finding.path for finding in skipped}
        return Linted([finding for finding in findings if finding not in skipped], checked)


_LEVELS = dict.fromkeys(("CRITICAL", "HIGH", "ERROR"), "error")
_LEVELS |= dict.fromkeys(("MEDIUM", "WARNING"), "warning")


class Semgrep(WrappedLinter):
    """The semgrep provider. It checks only by the project's rules, or those of `arguments`."""

    def run(self, paths: list[str], settings: Files) -> Linted:
        rules = [f"--config=./{path}" for path in settings if path.endswith((".yml", ".yaml"))]
        rules = [rule for rule in rules if not re.search(r"\.test\.ya?ml$", rule)]
        if not rules and not self.command[1:]:
            return Linted([], ())
        words = [self.command[0], "scan", "--json", "--quiet", "--metrics=off", *rules]
        words += ["--disable-version-check", "--no-rewrite-rule-ids", "--max-target-bytes=0"]
        # Given the folder, it obeys .semgrepignore, as it does not for files that are named.
        done = self.bench.run([*words, "--no-git-ignore", *self.command[1:], "."])
        with reading_output(done):
            report, given = json.loads(done.stdout), set(paths)
            found = [*map(self._error, report["errors"]), *map(self._finding, report["results"])]
            scanned = report["paths"]["scanned"]
        if done.returncode > 1:
            raise failure(done)
        return Linted([finding for finding in found if finding and finding.path in given], scanned)

    def _error(self, error: Json) -> Finding | None:
        kind = error["type"] if isinstance(error["type"], str) else error["type"][0]
        text = str(error.get("message") or error.get("long_msg") or kind)
        if kind not in ("Syntax error", "Other syntax error", "Lexical error", "PartialParsing"):
            if error["level"] == "info":
                return None
            raise LinterFailed(text)
        at = error["spans"][0]["start"] if error.get("spans") else {"line": 1, "col": 1}
        reason = " ".join(re.sub(r"^.* at line .*:\d+:\n", "", text).split())
        found = parse_error(
            error["path"], f"semgrep cannot parse it: {reason}", (at["line"], at["col"])
        )
        # It skips just that part, and its parsers lag behind some languages.
        return found._replace(hides_others=kind != "PartialParsing")

    def _finding(self, result: Json) -> Finding:
        start, end = ((result[key]["line"], result[key]["col"]) for key in ("start", "end"))
        severity = _LEVELS.get(result["extra"]["severity"], "info")
        message = result["extra"]["message"]
        return Finding(result["path"], result["check_id"], message, severity, start, end)


class Bandit(WrappedLinter):
    """The Bandit provider. Bandit is told its settings, which it finds only if given a folder."""

    def named_in(self, path: str, content: str) -> list[str]:
        return re.findall(r"(?m)^configfile *[=:] *(.*\S)", content) if path == ".bandit" else []

    def run(self, paths: list[str], settings: Files) -> Linted:
        words = [self.command[0], "--quiet", "--format=json"]
        if ".bandit" in settings:
            words.append("--ini=.bandit")
        words += [f"--configfile={path}" for path in settings if self._has_rules(path)][:1]
        done = self.bench.run([*words, *self.command[1:], *as_arguments(paths)])
        # It goes on past a plugin that has crashed, and past an ini file that it cannot parse.
        if done.returncode > 1 or re.search(rb"\bERROR\b|Unable to parse", done.stderr):
            raise failure(done)
        with reading_output(done):
            report = json.loads(done.stdout)
            findings = [*map(self._error, report["errors"]), *map(self._finding, report["results"])]
            return Linted(findings, [os.path.normpath(path) for path in report["metrics"]])

    def _has_rules(self, path: str) -> bool:
        if path == "pyproject.toml":
            return b"[tool.bandit" in (self.bench.root / path).read_bytes()
        return path.endswith((".yml", ".yaml"))

    def _error(self, error: Json) -> Finding:
        path = os.path.normpath(error["filename"])
        if "syntax error" not in error["reason"]:
            raise LinterFailed(f"{path}: {error['reason']}")
        return parse_error(path, error["reason"])

    def _finding(self, result: Json) -> Finding:
        return Finding(
            path=os.path.normpath(result["filename"]),
            rule=result["test_id"],
            message=result["issue_text"],
            severity=_LEVELS.get(result["issue_severity"], "info"),
            start=(result["line_number"], result.get("col_offset", 0) + 1),
        )


LINTERS: dict[str, Callable[[Json], WrappedLinter]] = {
    "eslint": ESLint,
    "biome": Biome,
    "semgrep": Semgrep,
    "bandit": Bandit,
}

if __name__ == "__main__":
    config = json.loads(sys.argv[2])
    serve_linter(LINTERS[os.path.basename(config["command"][0])](config))
