"""Reading a SARIF 2.1.0 log. The numbers in comments are sections of its specification."""

import os
import re
from collections.abc import Collection
from urllib.parse import unquote

from gateway.providers.linting import NOWHERE, Finding, parse_error
from gateway.providers.server import Json
from gateway.providers.workbench import LinterFailed

_SEVERITIES = {"error": "error", "warning": "warning"}
_NOTIFICATIONS = ("toolExecutionNotifications", "toolConfigurationNotifications")
_ABOUT_PARSING = re.compile(r"syntax ?error|pars(e|ing) ?(error|fail)|(not|to|while) pars", re.I)
_MAX_BASES = 8


def read_log(log: Json, root: str, given: Collection[str]) -> tuple[list[Finding], int]:
    """The findings, and how many results there are, counting those that are suppressed.

    `root` is where the linter ran, and `given` are relative to that.
    """
    if not log["runs"]:
        raise LinterFailed("its SARIF log holds no run")
    findings = [found for run in log["runs"] for found in _Run(run, root, given).findings()]
    return findings, sum(len(run["results"]) for run in log["runs"])


class _Run:
    """A reader of one of the log's `runs`."""

    def __init__(self, run: Json, root: str, given: Collection[str]) -> None:
        self._run, self._root, self._given = run, root, given
        self._invocations: list[Json] = run.get("invocations") or []

    def findings(self) -> list[Finding]:
        found = [error for call in self._invocations for error in self._parse_errors(call)]
        if self._run.get("results") is None:  # 3.14.23: it did not get as far as looking.
            raise LinterFailed("its SARIF log has no list of results")
        return found + [self._finding(one) for one in self._run["results"] if _counts(one)]

    def _parse_errors(self, invocation: Json) -> list[Finding]:
        """The findings for files that the linter could not parse.

        Any other error is raised, since it means that the results may be incomplete (appendix I).
        """
        errors, problems = [], []
        for note in (note for key in _NOTIFICATIONS for note in invocation.get(key) or ()):
            named = note.get("descriptor", {})
            overrides = "notificationConfigurationOverrides"
            descriptor = self._descriptor(named, "notifications")
            level = note.get("level") or self._level(
                descriptor, "notifications", invocation.get(overrides)
            )
            text = self._text(note, descriptor, named)
            is_of_parsing = level in _SEVERITIES and _ABOUT_PARSING.search(f"{named} {text}")
            path, region = self._place(note)
            if is_of_parsing and path in self._given:
                errors.append(parse_error(path, text, _start(region)))
            elif is_of_parsing or level == "error":
                problems.append(f"{path}: {text}" if path else text)
        ending = invocation.get("processStartFailureMessage") or invocation.get("exitSignalName")
        if ending:
            problems.append(ending)
        if problems or (invocation.get("executionSuccessful") is False and not errors):
            said = "; ".join(problems) or invocation.get("exitCodeDescription")
            raise LinterFailed(said or "the linter reports that it failed, and not why")
        return errors

    def _finding(self, result: Json) -> Finding:
        named = {"id": result.get("ruleId"), "index": result.get("ruleIndex", -1)}
        named |= result.get("rule", {})
        rule = self._descriptor(named, "rules")
        index = result.get("provenance", {}).get("invocationIndex", 0)
        overrides = (
            self._invocations[index].get("ruleConfigurationOverrides") if self._invocations else ()
        )
        is_fault = result.get("kind", "fail") == "fail"
        level = result.get("level") or (
            self._level(rule, "rules", overrides) if is_fault else "none"
        )
        name = named["id"] or rule.get("id") or "finding"
        path, region = self._place(result)
        start = _start(region)
        return Finding(
            path=path,
            rule=name,
            message=self._text(result, rule, named) or name,
            severity=_SEVERITIES.get(level, "info"),
            start=start,
            end=(region.get("endLine", start[0]), region.get("endColumn", start[1])),
            hides_others=name == "parse" and level == "error",  # As Biome reports them.
        )

    def _component(self, reference: Json) -> Json:
        """The tool component of a reference: the driver, unless an extension is named (3.54.2)."""
        tool, wanted = self._run["tool"], reference.get("toolComponent", {})
        extensions: list[Json] = tool.get("extensions") or []
        if (index := int(wanted.get("index", -1))) >= 0:
            return extensions[index]
        named = (
            e
            for e in extensions
            for key in wanted.keys() & {"guid", "name"}
            if e.get(key) == wanted[key]
        )
        component: Json = next(named, tool["driver"])
        return component

    def _descriptor(self, reference: Json, kind: str) -> Json:
        """The rule or notification that a reference names (3.52.3).

        An id may go on past its descriptor's, after a slash.
        """
        own: list[Json] = self._component(reference).get(kind) or []
        if 0 <= reference.get("index", -1) < len(own):
            return dict(own[reference["index"]])
        others = [d for e in self._run["tool"].get("extensions") or () for d in e.get(kind) or ()]
        name = reference.get("id") or ""
        for key, value in (
            ("guid", reference.get("guid")),
            ("id", name),
            ("id", name.rpartition("/")[0]),
        ):
            if not value:
                continue
            for descriptor in (*own, *others):
                if descriptor.get(key) == value:
                    return dict(descriptor)
        return {"id": name} if name else {}

    def _level(self, descriptor: Json, kind: str, overrides: Collection[Json] | None) -> str:
        """The level of a result or notification that has none of its own (3.27.10)."""
        level = descriptor.get("defaultConfiguration", {}).get("level")
        for override in overrides or ():
            if self._descriptor(override["descriptor"], kind) == descriptor:
                level = override["configuration"].get("level", level)
        return str(level or "warning")

    def _text(self, holder: Json, descriptor: Json, reference: Json) -> str:
        """The text of the holder's message, with its arguments filled in (3.11.7)."""
        message = holder.get("message", {})
        strings = self._component(reference).get("globalMessageStrings", {})
        strings = strings | descriptor.get("messageStrings", {})
        text = str(message.get("text") or strings.get(message.get("id"), {}).get("text", ""))
        if arguments := dict(enumerate(message.get("arguments", ()))):
            return re.sub(r"\{(\d+)\}", lambda at: str(arguments.get(int(at[1]), at[0])), text)
        return text

    def _place(self, holder: Json) -> tuple[str, Json]:
        places = (
            location.get("physicalLocation", {}) for location in holder.get("locations") or ()
        )
        place: Json = next((place for place in places if "artifactLocation" in place), {})
        artifact = place.get("artifactLocation") or holder.get("analysisTarget")
        return self._path(artifact) if artifact else NOWHERE, place.get("region", {})

    def _path(self, artifact: Json) -> str:
        """The artifact's path, relative to the root.

        A URI should be escaped (3.10.1), but Biome and semgrep write a path as it is.
        """
        if "uri" not in artifact:
            artifact = self._run["artifacts"][artifact["index"]]["location"]
        uri, bases = artifact["uri"], self._run.get("originalUriBaseIds") or {}
        for _ in range(_MAX_BASES):  # One that is not defined stands for where the linter ran.
            artifact = bases.get(artifact.get("uriBaseId"), {})
            if not uri.startswith(("/", "file:")):
                uri = os.path.join(artifact.get("uri", ""), uri)
        written = re.sub(r"^file:(//[^/]*)?(?=/)", "", uri)
        escaped, plain = (
            os.path.relpath(os.path.join(self._root, path), self._root)
            for path in (unquote(written), written)
        )
        if escaped != plain and escaped in self._given and plain in self._given:
            raise LinterFailed(f"its report cannot tell {plain} from {escaped}; rename one")
        return plain if plain in self._given else escaped


def _counts(result: Json) -> bool:
    """Whether a result is a finding. A rejected or pending suppression hides nothing (3.27.23)."""
    states = {each.get("status", "accepted") for each in result.get("suppressions") or ()}
    return (
        states != {"accepted"}
        and result.get("kind", "fail") in ("fail", "open", "review")
        and result.get("baselineState") != "absent"
    )


def _start(region: Json) -> tuple[int, int]:
    return int(region.get("startLine", 1)), int(region.get("startColumn", 1))
