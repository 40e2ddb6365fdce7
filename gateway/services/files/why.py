"""Why a grant may read or write a path. A refusal is the enforcing code's own."""

import os
import stat
from contextlib import suppress

from gateway.core.authority import Authority
from gateway.core.errors import Denied, NotFound, Refused, Rule
from gateway.services.files.paths import parse_path, translate_os_errors
from gateway.system import directories
from gateway.system.paths import is_within
from gateway.system.reasons import Reason


def beneath(path: str, *roots: str) -> str:
    """Relative to the first of `roots` that holds it."""
    for root in roots:
        if is_within(path, root):
            return os.path.relpath(path, root)
    raise Denied(
        Reason.OUTSIDE_WORKSPACE,
        f"it is outside {roots[0]} (rule: one root); for a shell or an agent, add it with "
        "`--mount`, and for file calls make a grant in its workspace",
        Rule("root", subject=path),
    )


def explain_access(authority: Authority, operation: str, given: str) -> str:
    """The rule that allows it. Raises what the file call would, if none does."""
    path, grant, found = parse_path(given), authority.grant, None
    with suppress(OSError):
        found = directories.stat_beneath(authority.root.fd, path)
    is_directory = found is not None and stat.S_ISDIR(found.st_mode)
    if operation == "read":
        authority.require_read(path, directory=is_directory)
    else:
        authority.require_write(path)
    with (
        suppress(NotFound, Refused),
        translate_os_errors(path),
    ):  # Only a symlink on the way is a denial.
        os.close(directories.open_file(authority.root.fd, path)[0])
    limits = grant.rules.read if operation == "read" else grant.rules.write
    rules = [
        f"{holder!r} has --{operation} {globs.deciding(path) or ' '.join(globs.patterns)}"
        for holder, globs in limits
    ]
    rules = rules or [f"{grant.name!r} has --{operation} **"]
    rules.append("it is trusted" if grant.rules.trusted else "the path is not protected")
    if operation == "write" and grant.rules.gate_writes:
        rules.append("the checks must allow the content")
    return "; ".join(rules)
