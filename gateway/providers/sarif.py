"""Any linter that prints SARIF, as a check. Usage: `… sarif NAME SETTINGS_AS_JSON`."""

import json
import os
import sys
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

from gateway.providers import linting
from gateway.providers.linting import Files, Finding, LinterFailed, Workbench
from gateway.providers.server import Host, Json, serve

_SEVERITIES = {"error": "error", "warning": "warning"}


def read_sarif(log: Json, root: str) -> Iterator[Finding]:
    for run in log["runs"]:
        if any(call.get("executionSuccessful") is False for call in run.get("invocations", ())):
            raise LinterFailed("the linter reports that it failed")
        rules = run["tool"]["driver"].get("rules", [])
        levels = {rule["id"]: rule.get("defaultConfiguration", {}).get("level") for rule in rules}
        for result in run["results"]:
            if result.get("suppressions") or result.get("kind", "fail") != "fail":
                continue
            rule, place = (
                result.get("ruleId", "finding"),
                result["locations"][0]["physicalLocation"],
            )
            artifact, region = place["artifactLocation"], place.get("region", {})
            uri = artifact.get("uri") or run["artifacts"][artifact["index"]]["location"]["uri"]
            path = unquote(urlsplit(uri).path if uri.startswith("file:") else uri)
            start = region.get("startLine", 1), region.get("startColumn", 1)
            yield Finding(
                path=os.path.relpath(os.path.join(root, path), root),
                rule=rule,
                message=result["message"].get("text", rule),
                severity=_SEVERITIES.get(
                    result.get("level") or levels.get(rule) or "warning", "info"
                ),
                start=start,
                end=(region.get("endLine", start[0]), region.get("endColumn", start[1])),
            )


class Sarif:
    def __init__(self, name: str, settings: Json) -> None:
        self._name, self._settings, self._bench = name, settings, Workbench()

    def evaluate(self, host: Host, params: Json) -> Json:
        def lint(files: Files) -> list[Finding]:
            self._bench.prepare(
                host, params["changeset"]["baseline"], self._settings["settings"], ()
            )
            with self._bench.holding(files):
                done = self._bench.run(self._settings["command"], files)
            try:  # Linters exit non-zero for findings too, so only the output tells of a failure.
                findings = list(read_sarif(json.loads(done.stdout), str(self._bench.root)))
            except (ValueError, LookupError, TypeError, AttributeError):
                said = done.stderr.decode(errors="replace")
                raise LinterFailed(
                    f"no SARIF came out (status {done.returncode}): {said}"
                ) from None
            if stray := next((finding for finding in findings if finding.path not in files), None):
                raise LinterFailed(f"a finding names {stray.path}, which the linter was not given")
            return findings

        # Laying out changed settings to lint them would let a change choose its own rules.
        rules = [f"!{glob}" for glob in self._settings["settings"] if not glob.startswith("!")]
        return linting.evaluate(host, params, self._name, self._settings["files"] + rules, lint)


if __name__ == "__main__":
    sarif = Sarif(sys.argv[1], json.loads(sys.argv[2]))
    serve(
        sys.argv[1],
        {"check": linting.check_capability(sys.argv[1])},
        {"check/evaluate": sarif.evaluate},
    )
