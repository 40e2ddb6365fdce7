"""A linter that is run on files, as a provider. `sarif.py` and `linters.py` say how it is run."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from subprocess import CompletedProcess

from gateway.providers import linting
from gateway.providers.linting import NOWHERE, Finding, Linted, Revision, matches
from gateway.providers.server import Host, Json, serve
from gateway.providers.workbench import Files, LinterFailed, Workbench, failure


class WrappedLinter(ABC):
    """The base of providers that run a linter on files in a `Workbench`.

    It lays out the baseline's settings, the project if that is asked for, and the changes.
    """

    def __init__(self, config: Json) -> None:
        self.command: list[str] = config["command"]
        self.bench, self._config = Workbench(config["root"]), config
        self._listed: tuple[object, Files, Files] = None, {}, {}

    @abstractmethod
    def run(self, paths: list[str], settings: Files) -> Linted:
        """Lint `paths`, which are laid out. `settings` are the project's settings files."""

    def named_in(self, path: str, content: str) -> list[str]:
        """The further settings files that one of them names, relative to its folder."""
        return []

    def _with_named(self, host: Host, settings: Files) -> Files:
        found, new = dict(settings), settings
        while new:
            host.fetch(new.values())
            named = {
                os.path.normpath(os.path.join(os.path.dirname(path), name))
                for path, blob in new.items()
                for name in self.named_in(path, host.read(blob).decode(errors="replace"))
            }
            wanted = [
                path for path in named - found.keys() if path.split("/")[0] not in ("", ".", "..")
            ]
            new = self._outside_dependencies(host.list_tree(paths=sorted(wanted))) if wanted else {}
            new = {path: blob for path, blob in new.items() if path not in found}
            found |= new
        return found

    def _outside_dependencies(self, files: Files) -> Files:
        """The files that are not in a dependency folder.

        Git may track files in those folders, which are mounted already and read-only.
        """
        mounted = tuple(f"{folder}/" for folder in self._config["dependencies"])
        return {path: blob for path, blob in files.items() if not path.startswith(mounted)}

    def _list(self, host: Host, baseline: Json) -> tuple[Files, Files]:
        if self._listed[0] != (tree := (baseline, host.tree_changes)):
            globs = self._config["settings_files"], self._config["project_files"]
            settings, project = (host.list_tree(globs=each) if each else {} for each in globs)
            settings = self._with_named(host, self._outside_dependencies(settings))
            self._listed = tree, settings, self._outside_dependencies(project)
        return self._listed[1:]

    def lint(self, host: Host, revision: Revision) -> Linted:
        config = self._config
        # Laying out changed settings to lint them would let a change choose its own rules.
        changed = {
            path: blob
            for path, blob in self._outside_dependencies(revision.files).items()
            if not matches(path, config["settings_files"])
        }
        given = {path: blob for path, blob in changed.items() if matches(path, config["files"])}
        if not given:
            return Linted([], ())
        settings, project = self._list(host, revision.baseline)
        given = {path: blob for path, blob in given.items() if path not in settings}
        if not given:
            return Linted([], ())
        project = {path: blob for path, blob in project.items() if path not in revision.gone}
        project |= {p: blob for p, blob in changed.items() if matches(p, config["project_files"])}
        self.bench.lay(host, settings | given, project)
        findings, checked = self.run(sorted(given), settings)
        return Linted([self._placed(f, given) for f in findings], given.keys() & set(checked))

    def _placed(self, finding: Finding, given: Files) -> Finding:
        """The finding, moved to `NOWHERE` if it is in a file that was not given.

        It is kept because it may be the change's fault, as in a caller of what has changed.
        """
        if finding.path in given:
            return finding
        if finding.path != NOWHERE and not self.bench.holds(finding.path):
            raise LinterFailed(f"a finding names {finding.path}, which the linter was not given")
        where = f"in {finding.path}, line {finding.start[0]}" if finding.path else "in no one place"
        return Finding(NOWHERE, finding.rule, f"{where}: {finding.message}", finding.severity)


@contextmanager
def reading_output(done: CompletedProcess[bytes]) -> Iterator[None]:
    """A context in which output of the wrong shape becomes a failure that quotes stderr."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, FileNotFoundError):
        raise failure(done, f"no report came out (status {done.returncode})") from None


def serve_linter(linter: WrappedLinter) -> None:
    name = sys.argv[1]

    def evaluate(host: Host, params: Json) -> Json:
        return linting.evaluate(host, params, name, linter.lint)

    serve(name, {"check": linting.check_capability(name)}, {"check/evaluate": evaluate})
