"""`gatewayd config`: showing and checking the config file."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from gateway.cli.options import Json
from gateway.cli.output import complain, print_json, say
from gateway.client import AdminClient, ClientError
from gateway.core.config import Config
from gateway.core.config_file import load_config
from gateway.planes.admin.wire import Launched
from gateway.services.checks.sandbox import why_dropped
from gateway.services.repo import layout
from gateway.system.paths import Paths
from gateway.system.writable_places import WritablePlaces

_SECONDS = 5


def chosen_config_file(given: Path | None) -> Path | None:
    """The config file `given`, or else the running daemon's. None means the usual file."""
    if given is None:
        with suppress(ClientError):
            launched = AdminClient(timeout=_SECONDS).call("launched", {}, Launched)
            return Path(launched.config_file) if launched.config_file else None
    return given


def _load(given: Path | None) -> tuple[Path, Config]:
    file = chosen_config_file(given)
    path = file or Paths().config_file
    return path, load_config(path, required=bool(file))


def load_writable_places(paths: Paths) -> WritablePlaces:
    """The record of where agents can write, or an empty one if its file cannot be read."""
    is_readable = os.access(paths.writable_places, os.R_OK)
    return WritablePlaces(paths.writable_places if is_readable else Path(os.devnull))


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None}


def show(file: Path | None = None, /, *, json: Json = False) -> None:
    """Print every setting, with the defaults filled in.

    Args:
        file: The TOML file. By default, the running daemon's, or else the usual one.
    """
    path, config = _load(file)
    if json:
        print_json(config)
    else:
        say(f"# {path}" + ("" if path.exists() else " does not exist, so these are the defaults"))
        say(msgspec.toml.encode(_without_nulls(msgspec.to_builtins(config))).decode())


def _warn_of_unknown_kinds(config: Config) -> None:
    """Warn of unknown `agent_kinds`. They are no error: they only allow less than was meant."""
    for name, profile in config.profiles.items():
        for kind in sorted(set(profile.agent_kinds or ()) - config.kinds.keys()):
            complain(
                f"profiles.{name}.agent_kinds: {kind!r} allows nothing; "
                f"the kinds are: {', '.join(config.kinds)}"
            )


def dropped_mounts(config: Config) -> list[str]:
    """A line for each entry of a provider's `mounts` that its sandbox would not get."""
    paths, lines = Paths(), []
    writable = load_writable_places(paths)
    closed = [*paths.own, *map(os.path.expanduser, config.workspaces)]
    closed += filter(None, [layout.top_level(os.getcwd())])
    with suppress(ClientError):
        closed += [each.path for each in AdminClient(timeout=_SECONDS).status().workspaces]
    for name, settings in config.providers.items():
        for mount in settings.mounts if settings.enabled else ():
            if reason := why_dropped(mount, closed, writable):
                lines.append(f"providers.{name}.mounts: {mount} is not mounted: {reason}")
    return lines


def check(file: Path | None = None, /) -> None:
    """Check the config file. If it has a mistake, fail and name the key.

    Args:
        file: The TOML file. By default, the running daemon's, or else the usual one.
    """
    path, config = _load(file)
    _warn_of_unknown_kinds(config)
    for line in dropped_mounts(config):
        complain(line)
    say(f"{path} is valid" if path.exists() else f"{path} does not exist, so the defaults apply")
