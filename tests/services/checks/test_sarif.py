"""SARIF 2.1.0, in the shapes that its specification allows."""

import pytest

from gateway.providers.sarif_log import read_log
from gateway.providers.workbench import LinterFailed

ERROR = {"id": "R", "defaultConfiguration": {"level": "error"}}
TEXT = {"message": {"text": "bad"}}


def at(uri, **more):
    place = {"artifactLocation": {"uri": uri, **more}, "region": {"startLine": 3}}
    return {"locations": [{"physicalLocation": place}]}


def read(*results, given=("a.py",), tool=None, **run):
    run = {"tool": tool or {"driver": {"rules": [ERROR]}}, "results": list(results)} | run
    return read_log({"runs": [run]}, "/root", given)[0]


@pytest.mark.parametrize(
    "named",
    [
        {"ruleId": "R"},
        {"ruleId": "R/finer"},
        {"rule": {"id": "R"}},
        {"rule": {"index": 0, "toolComponent": {"index": 0}}},
        {"ruleIndex": 0, "rule": {"toolComponent": {"name": "pack"}}},
        {"ruleIndex": 1},
    ],
)
def test_a_rule_gives_its_level_however_it_is_named(named):
    driver = {"rules": [{"id": "other"}, ERROR | {"id": "R2"}]}
    tool = {"driver": driver, "extensions": [{"name": "pack", "rules": [ERROR]}]}
    (found,) = read(named | TEXT | at("a.py"), tool=tool)
    assert (found.severity, found.rule[0]) == ("error", "R")


def test_an_override_and_a_message_by_its_id():
    rule = {"id": "R", "messageStrings": {"m": {"text": "{0} is bad"}}}
    override = {"descriptor": {"index": 0}, "configuration": {"level": "error"}}
    (found,) = read(
        {"ruleId": "R", "message": {"id": "m", "arguments": ["x"]}},
        tool={"driver": {"rules": [rule]}},
        invocations=[{"executionSuccessful": True, "ruleConfigurationOverrides": [override]}],
    )
    assert (found.path, found.message, found.severity) == ("", "x is bad", "error")


@pytest.mark.parametrize(
    ("more", "counts"),
    [
        ({"suppressions": []}, True),
        ({"suppressions": [{"kind": "inSource"}]}, False),
        ({"suppressions": [{"status": "accepted"}]}, False),
        ({"suppressions": [{"status": "rejected"}]}, True),
        ({"suppressions": [{"status": "accepted"}, {"status": "underReview"}]}, True),
        ({"kind": "pass"}, False),
        ({"baselineState": "absent"}, False),
    ],
)
def test_what_counts(more, counts):
    assert len(read({"ruleId": "R"} | TEXT | at("a.py") | more)) == counts


@pytest.mark.parametrize(
    ("place", "path"),
    [
        (at("file:///root/a%20b.py"), "a b.py"),
        (at("file://localhost/root/a%20b.py"), "a b.py"),
        (at("/root/a%20b.py"), "a%20b.py"),
        (at("file:///root/c#?.py"), "c#?.py"),
        (at("./a.py", uriBaseId="%SRCROOT%"), "a.py"),
        (at("a.py", uriBaseId="SRC"), "src/a.py"),
        ({"analysisTarget": {"index": 0}}, "listed.py"),
    ],
)
def test_paths_as_tools_write_them(place, path):
    bases = {"SRC": {"uri": "src/", "uriBaseId": "TOP"}, "TOP": {"uri": "file:///root/"}}
    artifacts = [{"location": {"uri": "listed.py"}}]
    (found,) = read(TEXT | place, given=[path], originalUriBaseIds=bases, artifacts=artifacts)
    assert found.path == path


def notified(text, level="error", key="toolExecutionNotifications", **more):
    note = {"level": level, "message": {"text": text}} | more
    return {"invocations": [{"executionSuccessful": True, key: [note]}]}


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (notified("the engine was killed"), "the engine was killed"),
        (notified("a typo", key="toolConfigurationNotifications"), "a typo"),
        (notified("timed out", **at("a.py")), "a.py: timed out"),
        (notified("Syntax error at line a.py:3", "warning"), "Syntax error"),
        ({"invocations": [{"executionSuccessful": False}]}, "failed"),
        ({"invocations": [{"executionSuccessful": True, "exitSignalName": "KILL"}]}, "KILL"),
        ({"results": None}, "no list of results"),
    ],
)
def test_a_linter_that_failed_is_not_clean(run, words):
    with pytest.raises(LinterFailed, match=words):
        read(**run)


def test_a_parse_error_with_a_place_is_a_finding_and_a_remark_is_nothing():
    (found,) = read(**notified("Parsing error: Unexpected token", **at("a.py")))
    assert (found.path, found.start, found.hides_others) == ("a.py", (3, 1), True)
    assert read(**notified("a rule is deprecated", "warning")) == []
