"""The loader of the TOML config. A mistake is refused with the name of its key."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gateway.core.config import (
    AgentKind,
    Config,
    Key,
    Profile,
    Project,
    ProviderSettings,
    Section,
    known_linters,
)
from gateway.core.errors import Invalid, Refused
from gateway.system.paths import Paths, is_within
from gateway.system.reasons import Reason

T = TypeVar("T")
MAX_CONFIG_BYTES = 1 << 20
# Tables of named entries. An entry overrides the keys that it gives of the built-in one.
_NAMED_TABLES: dict[str, type[Section]] = {
    "profiles": Profile,
    "kinds": AgentKind,
    "keys": Key,
    "providers": ProviderSettings,
    "workspaces": Project,
}


def load_config(path: Path, *, required: bool = False) -> Config:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_CONFIG_BYTES + 1)
        if len(raw) > MAX_CONFIG_BYTES:
            raise ValueError(f"the file is larger than {MAX_CONFIG_BYTES} bytes")
        return _parse(tomllib.loads(raw.decode("utf-8-sig")))
    except OSError as error:
        if not (required or os.path.lexists(path)) and isinstance(error, FileNotFoundError):
            return Config()
        problem = error.strerror or "unreadable"
    except UnicodeDecodeError as error:
        problem = f"byte {error.start} is not UTF-8; save the file as UTF-8"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise Invalid(Reason.INVALID_CONFIG, f"{path}: {problem}")


def refuse_config_inside(file: Path, workspace: str, paths: Paths) -> None:
    real = str(file.resolve())
    if is_within(real, workspace) and not any(is_within(real, own) for own in paths.own):
        raise Refused(
            Reason.CONFIG_IN_WORKSPACE,
            f"{real} is inside the workspace {workspace}, where an agent could rewrite it; "
            f"move it out, for example to {paths.config_file}",
        )


def _parse(document: dict[str, Any]) -> Config:
    tables = {}
    for key, kind in _NAMED_TABLES.items():
        entries = dict(getattr(Config(), key))
        for name, given in _convert(document.pop(key, {}), dict[str, Any], key).items():
            base = msgspec.to_builtins(entries[name]) if name in entries else {}
            where = f"{key}.{name}"
            keys = _convert(given, dict[str, Any], where)
            if kind is ProviderSettings:
                base |= _linter_defaults(name, keys)
            entries[name] = _convert(base | keys, kind, where)
        tables[key] = entries
    config = msgspec.structs.replace(_convert(document, Config, ""), **tables)
    if config.agents.profile not in config.profiles:
        raise ValueError(f"agents.profile: there is no profile {config.agents.profile!r}")
    for path, project in config.workspaces.items():
        if not path.startswith(("/", "~/")) or "\0" in path:
            raise ValueError(f"workspaces.{path}: the path must start with `/` or `~/`")
        if project.profile is not None and project.profile not in config.profiles:
            raise ValueError(f"workspaces.{path}.profile: there is no profile {project.profile!r}")
    for name, profile in config.profiles.items():
        _check_keys(config, f"profiles.{name}.keys", profile.keys)
    for name, agent_kind in config.kinds.items():
        _check_keys(config, f"kinds.{name}.keys", agent_kind.keys)
    return config


def _linter_defaults(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """The defaults for a provider that names a known linter, or is itself named after one.

    A provider that gives another way to run has none.
    """
    if any(given.get(key) for key in ("command", "sarif", "ruff")):
        return {}
    return known_linters().get(os.path.basename(str(given.get("linter", name))), {})


def _check_keys(config: Config, where: str, names: tuple[str, ...]) -> None:
    by_variable: dict[str, str] = {}
    for name in names:
        if name not in config.keys:
            raise ValueError(f"{where}: there is no key {name!r}; add `[keys.{name}]`")
        if (other := by_variable.setdefault(config.keys[name].variable, name)) != name:
            raise ValueError(f"{where}: {other!r} and {name!r} have the same variable")


def _convert(value: object, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, at = str(error).partition(" - at `$")
        key = where + at.rstrip("`")
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem):
            key, problem = f"{key}.{unknown[1]}", "unknown key"
        raise ValueError(f"{key.lstrip('.')}: {problem}") from None
