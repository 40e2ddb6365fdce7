"""The doctor's checks of the check providers, which are tried in the current project."""

import os
from glob import glob
from pathlib import Path

from gateway.cli.config import dropped_mounts
from gateway.cli.doctor.findings import Finding
from gateway.cli.output import counted
from gateway.client import AdminClient, ClientError
from gateway.core.config import Config
from gateway.core.config_file import load_config
from gateway.core.errors import GatewayError
from gateway.services.checks.sandbox import enrolled
from gateway.services.checks.trials import Trial
from gateway.services.repo import layout
from gateway.system.paths import Paths

_SECONDS = 900
_SIGNS = {  # Files by which a project shows that it uses the linter.
    "eslint": ("eslint.config.*", ".eslintrc*"),
    "biome": ("biome.json*",),
    "semgrep": (".semgrep", ".semgrep.y*ml", "semgrep.y*ml"),
    "bandit": (".bandit",),
    "ruff": ("pyproject.toml", "ruff.toml", ".ruff.toml", "*.py"),
}


def examine(paths: Paths, file: Path | None) -> list[Finding]:
    try:
        config = load_config(file or paths.config_file)
    except GatewayError:
        return []  # The config has a finding of its own.
    found = [Finding("provider mounts", "note", line) for line in dropped_mounts(config)]
    return found + _try_providers(config) + _suggest_linters(config, file or paths.config_file)


def _try_providers(config: Config) -> list[Finding]:
    if not enrolled(config):
        return []
    try:
        trials = AdminClient(".", timeout=_SECONDS).call_here("providers.try", {}, list[Trial])
    except ClientError as error:
        fix = "run `gatewayd doctor` in a project that gatewayd is serving"
        return [Finding("providers", "note", f"they were not tried: {error}", fix)]
    return [_outcome(trial) for trial in trials]


def _outcome(trial: Trial) -> Finding:
    name = f"provider {trial.provider}"
    if trial.failure:
        fix = f"mend that, or change [providers.{trial.provider}] in the config"
        return Finding(name, "failed", trial.failure, fix)
    if trial.checked:
        return Finding(name, "ok", f"it has checked {counted(trial.checked, 'files')} here")
    if not trial.given:
        return Finding(name, "ok", "it starts, and this project has no file for it")
    detail = f"it passed over the {counted(trial.given, 'files')} that it was tried on"
    return Finding(name, "note", detail, "if this project uses it, commit its settings")


def _suggest_linters(config: Config, file: Path) -> list[Finding]:
    top, found = layout.top_level(os.getcwd()), []
    programs = {
        os.path.basename(word)
        for name, settings in enrolled(config).items()
        for word in (name, settings.linter, settings.ruff, *settings.sarif[:1])
    }
    for linter, signs in _SIGNS.items() if top else ():
        patterns = (f"{folder}{sign}" for folder in ("", "*/") for sign in signs)
        sign = next((path for pattern in patterns for path in glob(pattern, root_dir=top)), None)
        is_off = linter in config.providers and not config.providers[linter].enabled
        if sign and linter not in programs and not is_off:
            fix = "install ruff" if linter == "ruff" else f"add `[providers.{linter}]` to {file}"
            found.append(
                Finding("linter", "note", f"{linter} would fit, since there is {sign}", fix)
            )
    return found
