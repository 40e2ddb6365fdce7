"""`gatewayd check`, and the text in which a verdict is printed."""

import os
import sys
from typing import Any

from gateway.cli.first_use import on_first_use
from gateway.cli.options import Json, Workspace
from gateway.cli.output import (
    complain,
    counted,
    ignoring_broken_pipe,
    plain,
    print_json,
    working,
)
from gateway.client import AdminClient, ClientError
from gateway.core.errors import GatewayError, explain
from gateway.services.repo import layout
from gateway.system.errors import HostError

_STATUS = {"allow": 0, "deny": 1, "indeterminate": 3}
_SECONDS = 900
_NAMED_FILES = 20


def check(
    *,
    staged: bool = False,
    base: str | None = None,
    fix: bool = False,
    workspace: Workspace = ".",
    json: Json = False,
) -> int:
    """Check what the uncommitted changes introduce.

    Exits with 0 for allow, 1 for deny, and 3 for indeterminate.

    Args:
        staged: Check the Git index instead of the files, as a pre-commit hook should.
        base: Also check the commits made since branching off this branch, tag or commit.
        fix: First apply the providers' fixes to the files with findings. It stages nothing.
    """
    params = {"staged": staged, "fix": fix, "index_file": _hook_index() if staged else None}
    if base is not None:
        params["base"] = base

    def call() -> dict[str, Any]:
        with working("checking"):
            admin = AdminClient(workspace, timeout=_SECONDS)
            return admin.call_here("check", params, dict[str, Any])

    try:
        checked = on_first_use(workspace, call)
    except (ClientError, GatewayError, HostError, OSError) as error:
        complain(str(error))  # Nothing was judged, and that is not a denial.
        if json:
            code = error.code if isinstance(error, ClientError) else explain(error).reason
            print_json({"pass": False, "decision": "indeterminate", "error": code})
        return _STATUS["indeterminate"]
    verdict = checked["verdict"]
    for path in checked["fixed"]:
        complain(f"fixed {path}; stage it again" if staged else f"fixed {path}")
    if checked["not_fixed_because"]:
        complain(f"nothing was fixed: {checked['not_fixed_because']}")
    if not json:
        for line in describe_coverage(verdict):
            print(plain(line), file=sys.stderr)
    with ignoring_broken_pipe():
        if json:
            print_json(verdict)
        else:
            print(plain(describe(verdict), keep="\n"))
    return _STATUS[verdict["decision"]]


def _hook_index() -> str | None:
    """The index that Git is about to commit, if we run in one of its hooks.

    Git gives the path relative to the top of the checkout.
    """
    index = os.environ.get("GIT_INDEX_FILE")
    here = os.getcwd()
    return os.path.join(layout.top_level(here) or here, index) if index else None


def describe(verdict: dict[str, Any]) -> str:
    lines = []
    for finding in verdict["findings"]:
        found = finding["diagnostic"]
        note = " (advisory)" if finding["disposition"] == "advisory" else ""
        start = found["location"].get("range", {}).get("start", {"line": 0, "char": 0})
        place = f"{found['location']['path']}:{start['line'] + 1}:{start['char'] + 1}"
        lines.append(f"{place}: {found['severity']}: {found['message']} [{found['code']}]{note}")
    gaps = (
        gap for gap in verdict["coverage"]["degraded"] if gap["reason"] != "blocking-diagnostic"
    )
    lines += ["{source}: {reason}: {detail}".format_map(gap) for gap in gaps]
    return "\n".join([*lines, verdict["decision"]])


def describe_coverage(verdict: dict[str, Any]) -> list[str]:
    """Lines that say which provider checked which files, and which files nothing checked."""
    checked = verdict.get("checked", {})  # A daemon of an earlier release does not say.
    lines = [f"{name} checked {_first_few(paths)}" for name, paths in checked.items() if paths]
    if verdict.get("unchecked"):
        lines.append(f"nothing checked {_first_few(verdict['unchecked'])}")
    if withheld := verdict.get("withheld"):
        lines.append(f"nothing checked {counted(withheld, 'files')} that this grant may not read")
    return lines or (["no changed file to check"] if "checked" in verdict else [])


def _first_few(paths: list[str]) -> str:
    more = len(paths) - _NAMED_FILES
    return ", ".join(paths[:_NAMED_FILES]) + (f" and {more} more (see --json)" if more > 0 else "")
