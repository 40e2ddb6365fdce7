"""Starting a shell so that it reports its commands. The scripts are in `integration/`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gateway.core.errors import Refused
from gateway.system.programs import Programs
from gateway.system.reasons import Reason

SHELLS = frozenset({"bash", "zsh", "fish", "sh", "dash", "nu", "pwsh"})
MARK_VARIABLE = "GATEWAYD_MARK"  # The scripts unset it, so no later program inherits it.
INTEGRATION = Path(__file__).resolve().parent / "integration"


class ShellCommand(NamedTuple):
    """The command that starts a shell, and whether that loads the shell integration."""

    argv: list[str]
    env: dict[str, str]
    integrated: bool


def find_shell(programs: Programs, wanted: str | None, default: str) -> str:
    """The path of the wanted shell. A client may give a name, never a path or a command line."""
    default = default or os.environ.get("SHELL") or "bash"
    name = default if wanted in (None, os.path.basename(default)) else wanted
    if name and (name == default or name in SHELLS) and (found := programs.find(name)):
        return found
    if name == default:
        programs.refuse_planted(default)
    known = ", ".join(sorted(filter(programs.find, SHELLS)))
    raise Refused(Reason.INVALID_SHELL, f"there is no shell {name!r}; installed are: {known}")


def integrate(program: str, mark: str, environ: Mapping[str, str]) -> ShellCommand:
    """The command that starts `program` with the shell integration, if there is one for it.

    The shell repeats `mark` in its reports, so that no program's output passes for one.
    """
    env = {MARK_VARIABLE: mark}
    match os.path.basename(program):
        case "bash":
            return ShellCommand([program, "--rcfile", str(INTEGRATION / "bashrc")], env, True)
        case "zsh":
            env |= {"ZDOTDIR": str(INTEGRATION), "GATEWAYD_ZDOTDIR": environ.get("ZDOTDIR", "")}
            return ShellCommand([program], env, True)
        case "fish":
            env["GATEWAYD_FISH"] = str(INTEGRATION / "config.fish")
            return ShellCommand([program, "--init-command", "source $GATEWAYD_FISH"], env, True)
    return ShellCommand([program], {}, False)


def is_bare_shell(argv: list[str]) -> bool:
    """Whether this is a shell reading from its terminal, not one running a script."""
    if not argv or os.path.basename(argv[0]).lstrip("-") not in SHELLS:
        return False
    ours = argv[1:2] in (["--rcfile"], ["--init-command"])
    return ours or all(word.startswith("-") for word in argv[1:])
