"""ruff's findings as a check, and its safe fixes as an edit.

Usage: `… ruff NAME PATH_OF_RUFF [GLOB_OF_MORE_SETTINGS…]`.
"""

import json
import os
import sys
from pathlib import Path

from gateway.providers import linting
from gateway.providers.linting import Files, Finding, LinterFailed, Workbench
from gateway.providers.server import Host, Json, identity, serve

_PYTHON = ("**/*.py", "**/*.pyi")
_SETTINGS = ("**/pyproject.toml", "**/*ruff*.toml")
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
    def __init__(self, name: str, program: str, *settings: str) -> None:
        self._settings = (*_SETTINGS, *settings)
        self._name, self._bench = name, Workbench()
        self._command = [program, "check", "--no-cache", "--force-exclude", "--exit-zero"]

    def _run(self, files: Files, *options: str) -> bytes:
        done = self._bench.run([*self._command, *options], files)
        if done.returncode:
            raise LinterFailed(done.stderr.decode(errors="replace") or f"status {done.returncode}")
        return done.stdout

    def _lint(self, files: Files) -> list[Finding]:
        with self._bench.holding(files):
            rows = json.loads(
                self._run(files, "--no-fix", "--no-fix-only", "--output-format", "json")
            )
        return [
            Finding(
                path=os.path.relpath(row["filename"], self._bench.root),
                rule=row["code"] or "invalid-syntax",
                message=row["message"],
                severity="error",  # Any finding fails `ruff check`.
                start=(row["location"]["row"], row["location"]["column"]),
                end=(row["end_location"]["row"], row["end_location"]["column"]),
                help=(row["fix"] or {}).get("message"),
            )
            for row in rows
        ]

    def evaluate(self, host: Host, params: Json) -> Json:
        def lint(files: Files) -> list[Finding]:
            # Sorting imports depends on which modules the project has.
            self._bench.prepare(host, params["changeset"]["baseline"], self._settings, _PYTHON)
            return self._lint(files)

        return linting.evaluate(host, params, self._name, _PYTHON, lint)

    def propose(self, host: Host, params: Json) -> Json:
        baseline = params["baseline"]
        self._bench.prepare(host, baseline, self._settings, _PYTHON)
        scope = {Path(path) for path in params["scope"]["paths"]}  # Files or directories.
        blobs = host.list_tree(globs=_PYTHON)
        files = {
            path: host.read(blob)
            for path, blob in blobs.items()
            if not scope.isdisjoint([Path(path), *Path(path).parents])
        }
        plan = {
            "proposalId": params["proposalId"],
            "provider": identity(self._name, "edit/1.0", {}) | {"capabilityFamily": "edit"},
            "baseline": baseline,
            "validAsOf": {"baseline": baseline, "blobs": sorted(host.blobs_read)},
        }
        try:
            with self._bench.holding(files):
                if files:
                    self._run(files, "--fix-only", *_OPERATIONS[params["operation"]])
                fixed = {path: (self._bench.root / path).read_bytes() for path in files}
        except LinterFailed as error:
            refusal = {"reason": "provider-error", "detail": str(error)[-1000:]}
            return plan | {"status": "error", "touchedResources": [], "refusal": refusal}
        changed = [path for path in files if fixed[path] != files[path]]
        touched = [
            {"path": p, "kind": "modify", "precondition": {"expectedDigest": blobs[p]}}
            for p in changed
        ]
        changes = [
            entry | {"after": host.put(fixed[path])}
            for entry, path in zip(touched, changed, strict=True)
        ]
        edit = {"baseline": baseline, "documentChanges": changes}
        return plan | {"status": "complete", "touchedResources": touched, "workspaceEdit": edit}


if __name__ == "__main__":
    ruff = Ruff(*sys.argv[1:])
    offered = {"check": linting.check_capability(sys.argv[1]), "edit": _EDIT_CAPABILITY}
    serve(sys.argv[1], offered, {"check/evaluate": ruff.evaluate, "edit/propose": ruff.propose})
