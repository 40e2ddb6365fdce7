"""ruff's findings as a check, and its safe fixes as an edit.

Usage: `… ruff NAME SETTINGS_AS_JSON`.
"""

import json
import os
import sys
from collections.abc import Collection

from gateway.providers import linting
from gateway.providers.linting import Finding, Linted, Revision
from gateway.providers.ruff_layout import SETTINGS, Layout
from gateway.providers.server import Host, Json, identity, serve
from gateway.providers.workbench import EMPTY, Files, LinterFailed, Workbench, as_arguments, failure

_FEW_FILES = 16
_OPERATIONS = {"text-edit": [], "organize-imports": ["--select", "I"]}
_EDIT_CAPABILITY = {
    "capabilityVersion": "edit/1.0",
    "operations": list(_OPERATIONS),
    "operationSupport": {
        kind: kind == "modify" for kind in ("create", "modify", "delete", "rename", "move")
    },
    "textEditSupport": False,
    "wholeResourceSupport": True,
    "renameMoveSupport": False,
    "preconditionSupport": "required",
    "blobUploadSupport": "workspace/putBlob",
    "partialProposalSemantics": "status",
}


class Ruff:
    """The ruff provider, which answers `check/evaluate` and `edit/propose`."""

    def __init__(self, name: str, settings: Json) -> None:
        self._name, self._bench = name, Workbench(settings["root"])
        self._layout = Layout(settings["settings_files"])
        program, *arguments = settings["command"]
        self._command = [program, "check", "--no-cache", "--exit-zero", *arguments]
        # Kept for one request, whose old files mostly have the names of its new ones.
        self._last_listing: tuple[Files, list[str]] | None = None

    def _run(self, *options: str, stdin: bytes = b"") -> bytes:
        # For a few files, starting its threads takes a sixth of its time.
        env = None
        if self._bench.file_count <= _FEW_FILES:
            env = os.environ | {"RAYON_NUM_THREADS": "1"}
        done = self._bench.run([*self._command, *options], stdin=stdin, env=env)
        if done.returncode or b"Failed to lint" in done.stderr:  # For that, ruff only warns.
            raise failure(done)
        return done.stdout

    def _relative(self, path: str) -> str:
        return os.path.relpath(self._bench.root / path, self._bench.root)

    def _listed(self, host: Host, layout: Files) -> list[str]:
        """The files that `ruff check` would choose in a tree of just these."""
        if not self._last_listing or self._last_listing[0] != layout:
            self._bench.lay(host, layout)
            listed = os.fsdecode(self._run("--show-files", ".")).split("\n")[:-1]
            self._last_listing = layout, [self._relative(path) for path in listed]
        return self._last_listing[1]

    def _lay_out(self, host: Host, files: Files, gone: Collection[str] = ()) -> tuple[Files, Files]:
        """Lay out `files`. Returns the sources and the changed settings that ruff would check.

        The settings on disk are the baseline's, or a change could choose its own rules.
        """
        settings = self._layout.settings(host, files)
        held_back = {p for p in files if p in settings or os.path.basename(p) in SETTINGS}
        # An empty pyproject.toml sets nothing, where an empty ruff.toml would.
        names = {p: EMPTY for p in files if p not in held_back or p.endswith("pyproject.toml")}
        chosen = {
            path: files[path] for path in self._listed(host, names | settings) if path in files
        }
        sources = {path: blob for path, blob in chosen.items() if path not in held_back}
        outline: Files = {}
        if sources:
            host.fetch(sources.values())
            outline = self._layout.outline(host, sources, gone)
            outline = {p: EMPTY for p in outline if os.path.dirname(p) not in files}
        self._bench.lay(host, outline | names | settings | sources)
        return sources, {path: blob for path, blob in chosen.items() if path in held_back}

    def _lint(self, host: Host, revision: Revision) -> Linted:
        sources, settings = self._lay_out(host, revision.files, revision.gone)
        options = "--no-fix", "--no-fix-only", "--output-format", "json"
        rows = json.loads(self._run(*options, *as_arguments(sources))) if sources else []
        for path, blob in settings.items():
            rows += json.loads(
                self._run(*options, f"--stdin-filename=./{path}", "-", stdin=host.read(blob))
            )
        return Linted([self._finding(row) for row in rows], [*sources, *settings])

    def _finding(self, row: Json) -> Finding:
        rule = row["code"] or "invalid-syntax"
        cell = f"cell {row['cell']}: " if row.get("cell") else ""
        return Finding(
            path=self._relative(row["filename"]),
            rule=rule,
            message=cell + row["message"],
            severity="error",  # Any finding fails `ruff check`.
            start=(row["location"]["row"], row["location"]["column"]),
            end=(row["end_location"]["row"], row["end_location"]["column"]),
            help=(row["fix"] or {}).get("message"),
            hides_others=rule in ("invalid-syntax", "E999", "E902"),
        )

    def evaluate(self, host: Host, params: Json) -> Json:
        self._last_listing = None
        return linting.evaluate(host, params, self._name, self._lint)

    def _fix(self, host: Host, scope: list[str], operation: str) -> dict[str, tuple[str, bytes]]:
        """The old blob and the new content of each file that changes."""
        self._last_listing = None
        found, _ = host.find_paths((), under=scope)
        chosen, _ = self._lay_out(host, host.list_tree(paths=sorted(found)))
        try:
            if chosen:
                self._run("--fix-only", *_OPERATIONS[operation], *as_arguments(chosen))
            fixed = {path: (self._bench.root / path).read_bytes() for path in chosen}
        finally:
            for path in chosen:
                self._bench.remove(path)
        return {p: (blob, fixed[p]) for p, blob in chosen.items() if fixed[p] != host.read(blob)}

    def propose(self, host: Host, params: Json) -> Json:
        baseline = params["baseline"]
        fixed = {}
        problem = None
        try:
            fixed = self._fix(host, params["scope"]["paths"], params["operation"])
        except LinterFailed as error:
            problem = str(error)[:1000]
        plan = {
            "proposalId": params["proposalId"],
            "provider": identity(self._name, "edit/1.0", {}) | {"capabilityFamily": "edit"},
            "baseline": baseline,
            "validAsOf": {"baseline": baseline, "blobs": sorted(host.blobs_read)},
        }
        if problem:
            refusal = {"reason": "provider-error", "detail": problem}
            return plan | {"status": "error", "touchedResources": [], "refusal": refusal}
        touched = [
            {"path": path, "kind": "modify", "precondition": {"expectedDigest": blob}}
            for path, (blob, _) in fixed.items()
        ]
        changes = [
            entry | {"after": host.put(content)}
            for entry, (_, content) in zip(touched, fixed.values(), strict=True)
        ]
        edit = {"baseline": baseline, "documentChanges": changes}
        return plan | {"status": "complete", "touchedResources": touched, "workspaceEdit": edit}


if __name__ == "__main__":
    ruff = Ruff(sys.argv[1], json.loads(sys.argv[2]))
    offered = {"check": linting.check_capability(sys.argv[1]), "edit": _EDIT_CAPABILITY}
    serve(sys.argv[1], offered, {"check/evaluate": ruff.evaluate, "edit/propose": ruff.propose})
