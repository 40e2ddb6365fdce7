"""`gatewayd check`."""

import os
import sys
from typing import Any

from gateway.cli.first_use import on_first_use
from gateway.cli.options import Json, Workspace
from gateway.cli.output import (
    complain,
    counted,
    plain,
    print_json,
    until_the_reader_leaves,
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
    """Check what the uncommitted changes introduce. Exits 0 allow, 1 deny, 3 indeterminate.

    Args:
        staged: Judge the index, as a pre-commit hook should.
        base: Also judge the commits made since parting from this branch, tag or commit.
        fix: First apply the providers' fixes to the files with findings. It stages nothing.
    """
    params = {"staged": staged, "fix": fix, "index_file": _hook_index() if staged else None}
    params |= {} if base is None else {"base": base}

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
        complain(f"fixed {path}" + "; stage it again" * staged)
    if checked["not_fixed_because"]:
        complain(f"nothing was fixed: {checked['not_fixed_because']}")
    for line in [] if json else describe_coverage(verdict):
        print(plain(line), file=sys.stderr)
    with until_the_reader_leaves():
        print_json(verdict) if json else print(plain(describe(verdict), keep="\n"))
    return _STATUS[verdict["decision"]]


def _hook_index() -> str | None:
    """In a hook Git names the index that it is about to commit, from the top of the checkout."""
    index, here = os.environ.get("GIT_INDEX_FILE"), os.getcwd()
    return os.path.join(layout.top_level(here) or here, index) if index else None


def describe(verdict: dict[str, Any]) -> str:
    lines = []
    for finding in verdict["findings"]:
        found, note = finding["diagnostic"], " (advisory)" * (finding["disposition"] == "advisory")
        start = found["location"].get("range", {}).get("start", {"line": 0, "char": 0})
        place = f"{found['location']['path']}:{start['line'] + 1}:{start['char'] + 1}"
        lines.append(f"{place}: {found['severity']}: {found['message']} [{found['code']}]{note}")
    gaps = (
        gap for gap in verdict["coverage"]["degraded"] if gap["reason"] != "blocking-diagnostic"
    )
    lines += ["{source}: {reason}: {detail}".format_map(gap) for gap in gaps]
    return "\n".join([*lines, verdict["decision"]])


def describe_coverage(verdict: dict[str, Any]) -> list[str]:
    """What was checked and by what, and what was not."""
    checked = verdict.get("checked", {})  # A daemon of an earlier release does not say.
    lines = [f"{name} checked {_some(paths)}" for name, paths in checked.items() if paths]
    if verdict.get("unchecked"):
        lines.append(f"nothing checked {_some(verdict['unchecked'])}")
    if withheld := verdict.get("withheld"):
        lines.append(f"nothing checked {counted(withheld, 'files')} that this grant may not read")
    return lines or (["no changed file to check"] if "checked" in verdict else [])


def _some(paths: list[str]) -> str:
    more = len(paths) - _NAMED_FILES
    return ", ".join(paths[:_NAMED_FILES]) + (f" and {more} more (see --json)" if more > 0 else "")
