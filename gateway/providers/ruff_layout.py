"""What ruff looks at around the files that it lints: their settings, and which modules exist."""

import os
import re
import tomllib
from collections.abc import Collection, Iterable
from contextlib import suppress

from gateway.providers.server import Host, Json
from gateway.providers.workbench import EMPTY, Files, folders_above

SETTINGS = ("pyproject.toml", "ruff.toml", ".ruff.toml", ".ignore")
_MAX_EXTENDS = 16
_MAX_MODULES = 20_000  # Counting each once for every source folder.
# It may find too much, as in a string, which only lays out a few more empty files.
_IMPORT = re.compile(rb"\bfrom[ \t]+([\w.]+)[ \t]+import\b|\bimport[ \t]+([\w., \t]+)")


def _table(host: Host, path: str, blob: str) -> Json:
    """The ruff settings in a file. Empty if the file is broken, which ruff reports better."""
    with suppress(ValueError, AttributeError):
        table = tomllib.loads(host.read(blob).decode())
        is_shared = os.path.basename(path) == "pyproject.toml"
        return dict(table.get("tool", {}).get("ruff", {})) if is_shared else table
    return {}


def _inside(folder: str, named: object) -> str | None:
    """What a setting in `folder` names, if that is in the project."""
    path = os.path.normpath(os.path.join(folder, str(named)))
    if path.split("/")[0] in ("", ".."):
        return None
    return "" if path == "." else path


class Layout:
    """A finder of the settings and modules that ruff needs to see beside the files it lints.

    It asks the host only for the paths of the baseline that could matter.
    """

    def __init__(self, more_settings: list[str]) -> None:
        self._more_settings = more_settings
        self._tables: dict[tuple[str, str], Json] = {}

    def settings(self, host: Host, paths: Iterable[str]) -> Files:
        """The settings files above `paths`, and those that they extend."""
        found = host.list_tree(globs=self._more_settings) if self._more_settings else {}
        wanted = {os.path.join(up, name) for up in folders_above(paths) for name in SETTINGS}
        for _ in range(_MAX_EXTENDS):
            if not wanted:
                break
            new = host.list_tree(paths=sorted(wanted))
            found |= new
            host.fetch(blob for path, blob in new.items() if (path, blob) not in self._tables)
            for path, blob in new.items():
                if (path, blob) not in self._tables:
                    self._tables[path, blob] = _table(host, path, blob)
            extended = (
                _inside(os.path.dirname(path), table["extend"])
                for path, blob in new.items()
                if "extend" in (table := self._tables[path, blob])
            )
            wanted = {path for path in extended if path and path not in found}
        self._tables = {key: self._tables[key] for key in found.items() if key in self._tables}
        return found

    def outline(self, host: Host, files: Files, gone: Collection[str]) -> Files:
        """Empty files that show the packages above `files`, and what they import from the project.

        Sorting imports depends on those. Call `settings` first.
        """
        modules = {
            word.split()[0].decode().strip(".").replace(".", "/")
            for blob in files.values()
            for found in _IMPORT.finditer(host.read(blob))
            for word in (found[1] or found[2]).split(b",")
            if word.strip(b" \t.")
        }
        modules |= {module.partition("/")[0] for module in modules}
        sources, searched = self._source_folders()
        if len(sources) * len(modules) > _MAX_MODULES:
            sources, searched = set(), searched | sources
        places = {os.path.join(source, module) for source in sources for module in modules}
        packages = {os.path.join(folder, "__init__") for folder in folders_above(files)}
        named = {f"{place}.{ending}" for place in places | packages for ending in ("py", "pyi")}
        found, folders = host.find_paths(places | named, under=searched)
        shown = {path for path in found if path.endswith((".py", ".pyi")) and path not in gone}
        return dict.fromkeys(shown | {f"{folder}/.folder" for folder in folders}, EMPTY)

    def _source_folders(self) -> tuple[set[str], set[str]]:
        """The folders of ruff's `src` setting, and those that its wildcards search."""
        folders = {os.path.dirname(path) for path, _ in self._tables} | {""}
        entries = [".", "src"]
        for table in self._tables.values():
            if isinstance(table.get("src"), list):
                entries += table["src"]
        named = {_inside(folder, entry) for folder in folders for entry in entries} - {None}
        parts = [re.split(r"/?[^/]*[*?\[]", str(path), maxsplit=1) for path in named]
        return {p[0] for p in parts if len(p) == 1}, {p[0] for p in parts if len(p) > 1}
