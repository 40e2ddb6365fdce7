"""`gatewayd doctor`, which tests what the daemon needs. It needs no daemon, and starts none."""

import os
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import trio

from gateway.cli.config import chosen_config_file, load_writable_places
from gateway.cli.doctor import daemon, files, machine, providers
from gateway.cli.doctor.findings import Finding, attempt
from gateway.cli.options import Json
from gateway.cli.output import complain, counted, print_json, print_table, say, working
from gateway.system.paths import GRANT_DIR_VARIABLE, Paths
from gateway.system.programs import Programs

_INSTALL_ELSEWHERE = "install gatewayd outside your workspaces, as `pipx` and `uv tool` do"


def doctor(*, config: Path | None = None, json: Json = False) -> int:
    """Test what gatewayd needs, and say how to fix what fails. Exits with 1 if anything fails.

    Args:
        config: The TOML file to check instead of the usual one.
    """
    if GRANT_DIR_VARIABLE in os.environ:
        complain("inside a grant this examines the sandbox, not the machine; run it outside")
    with working("examining"):
        findings = trio.run(_examine, Paths(), chosen_config_file(config))
    failed = sum(finding.result == "failed" for finding in findings)
    if json:
        print_json({"ok": not failed, "checks": findings})
        return int(failed > 0)
    rows = [("CHECK", "RESULT", "DETAIL")]
    for finding in findings:
        rows.append((finding.check, finding.result, finding.detail))
        if finding.fix:
            rows += [("", "", line) for line in f"fix: {finding.fix}".splitlines()]
    print_table(rows)
    say(f"\n{counted(failed, 'checks')} failed" if failed else "\nnothing needs mending")
    return int(failed > 0)


async def _examine(paths: Paths, config: Path | None) -> list[Finding]:
    move = "make it yours and writable, or set GATEWAYD_HOME to another place"
    places = {"runtime": paths.runtime, "ee socket": paths.ee, "state": paths.state}
    places |= {"data": paths.data, "cache": paths.cache}
    # A state directory that cannot be read is a finding of its own, below.
    writable = load_writable_places(paths)
    writable.suspect(daemon.served_workspaces() or ())
    programs = Programs(writable)
    # Each is a name, the check, and the fix to suggest for a failure that names none itself.
    checks: list[tuple[str, Callable[[], Awaitable[str]], str]] = [
        ("tmux", partial(machine.check_tmux, programs), "reinstall tmux, version 3.2 or later"),
        ("ripgrep", partial(machine.check_ripgrep, programs), "reinstall ripgrep"),
        (
            "git",
            partial(machine.check_git, programs),
            "mend the Git config that it names, or reinstall git",
        ),
        (
            "sandbox",
            partial(machine.check_sandbox, programs),
            "reinstall bubblewrap, version 0.10 or later",
        ),
        (
            "network filter",
            partial(machine.check_network_filter, programs),
            "mend the sandbox first, and install util-linux for its nsenter",
        ),
        ("sqlite", machine.check_sqlite, "install gatewayd with a Python whose SQLite has FTS5"),
        *(
            (f"{name} directory", partial(files.check_directory, path), move)
            for name, path in places.items()
        ),
        ("socket paths", partial(files.check_socket_paths, paths), move),
        (
            "state store",
            partial(files.check_state_store, paths),
            "see `gatewayd start` for the cause",
        ),
        (
            "memory stores",
            partial(files.check_memory_stores, paths),
            "make it readable and writable",
        ),
        ("installation", partial(files.check_installation, writable), _INSTALL_ELSEWHERE),
        (
            "config",
            partial(files.check_config, programs, paths, config),
            "correct the file, or move it away",
        ),
        *(
            (f"{name} extra", partial(machine.check_extra, name), "reinstall gatewayd")
            for name in machine.EXTRAS
        ),
        ("service", partial(daemon.check_service, paths), "run `gatewayd service install` again"),
        ("logout", partial(daemon.check_logout, paths), "run `loginctl enable-linger`"),
    ]
    findings = [await attempt(*check) for check in checks] + await daemon.examine(paths)
    return findings + providers.examine(paths, config)
