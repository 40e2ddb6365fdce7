"""Trying a provider on a few files of a project, for `gatewayd doctor`."""

from itertools import islice

import msgspec
import trio

from gateway.core.globs import compiled
from gateway.core.settings import Settings
from gateway.services.checks import asp
from gateway.services.checks.check_input import CheckInput
from gateway.services.checks.evaluation import assess, checked_paths, deadline_for, shortfall
from gateway.services.checks.provider import Provider
from gateway.services.checks.sanitize import Failure

_SAMPLE_FILES = 8


class Trial(msgspec.Struct):
    """The result of trying one provider."""

    provider: str
    given: int = 0
    checked: int = 0
    failure: str | None = None


async def try_out(settings: Settings, provider: Provider, check_input: CheckInput) -> Trial:
    tree, caller = check_input.tree, check_input.caller
    lints = compiled(provider.settings.files or ("**/*.py" if provider.settings.ruff else "**",))
    every = await tree.files_under([""])

    def choose() -> list[str]:
        """From all over the tree, since a linter may ignore any one folder."""
        paths = sorted(filter(lints.covers, every))
        spread = paths[:: max(1, len(paths) // _SAMPLE_FILES)]
        return list(islice(filter(caller.can_read, spread), _SAMPLE_FILES))

    await tree.identify(await trio.to_thread.run_sync(choose))
    check_input.adopt([asp.Change(path, "modify", blob, blob) for path, blob in tree.blobs.items()])
    trial = Trial(provider.name, given=len(check_input.changes))
    # Every provider that serves a gate can compare in this way.
    try:
        assessment = await assess(
            provider, check_input, "introduced", deadline_for(settings, "gate")
        )
    except Failure as failure:
        return msgspec.structs.replace(trial, failure=str(failure))
    if assessment and (gap := shortfall(assessment)):
        trial.failure = str(gap)
    elif assessment:
        trial.checked = len(checked_paths(assessment, check_input.changes))
    return trial
