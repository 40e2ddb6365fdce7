"""The Git configuration that is in force for the user, and the parts of it that others get."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from gateway.services.repo import config_entries
from gateway.services.repo.config_entries import Entry
from gateway.services.repo.pointers import Checkout
from gateway.system.directories import signature
from gateway.system.paths import is_within
from gateway.system.sandbox import Mount
from gateway.system.system_mounts import is_system

OF_REPOSITORY = ("local", "worktree")


@dataclass
class UserConfig:
    """The user's Git settings for one checkout. They hold credentials."""

    entries: list[Entry] = field(default_factory=list)
    files: dict[str, list[Entry]] = field(default_factory=dict)  # Each as it is written.
    notices: list[str] = field(default_factory=list)
    signatures: dict[str, object] = field(default_factory=dict)  # Of all that it depends on.
    doubted: set[str] = field(default_factory=set)  # The files that an agent may have written.
    left_out: list[str] = field(default_factory=list)  # The included files that were not loaded.

    def _is_doubted(self, entry: Entry) -> bool:
        # An attributes file only chooses among the programs that other entries name.
        is_harmless = entry.is_usual_lfs or entry.key == "core.attributesfile"
        return entry.file in self.doubted and entry.may_run_program and not is_harmless

    @cached_property
    def for_daemon(self) -> "UserConfig":
        """These settings, without the programs that an agent may have named."""
        commands = (entry for entry in self.entries if entry.is_filter_command)
        dropped = {entry.subsection for entry in commands if self._is_doubted(entry)}

        def is_kept(entry: Entry) -> bool:
            if entry.key == "filter.lfs.required" and "lfs" not in dropped:
                return True
            return not self._is_doubted(entry)

        return replace(self, entries=list(filter(is_kept, self.entries)))

    @cached_property
    def _withheld(self) -> list[Entry]:
        """The entries whose keys `for_daemon` lacks altogether."""
        kept = {entry.key for entry in self.for_daemon.entries}
        return [entry for entry in self.entries if entry.key not in kept]

    @property
    def withheld_filters(self) -> list[Entry]:
        return [entry for entry in self._withheld if entry.is_filter_command]

    @property
    def withheld_merge_drivers(self) -> list[Entry]:
        return [entry for entry in self._withheld if entry.is_merge_driver]

    @cached_property
    def for_merge(self) -> "UserConfig":
        """As `for_daemon`, but Git fails to write a file whose filter is withheld."""
        failing = []
        for entry in self.withheld_filters:
            command = Entry(entry.key, "false", "local")
            failing += [command, command.of_same_filter("required", "true")]
        return replace(self, entries=self.for_daemon.entries + failing)

    @cached_property
    def personal(self) -> list[Entry]:
        """The entries that hold in every repository, fit for a sandbox."""
        return self._for_sandbox(
            entry for entry in self.entries if entry.scope not in OF_REPOSITORY
        )

    @cached_property
    def of_repository(self) -> list[Entry]:
        return self._for_sandbox(entry for entry in self.entries if entry.scope in OF_REPOSITORY)

    @cached_property
    def for_filters(self) -> list[Entry]:
        """`of_repository`, with the secrets that the user's filters keep there for themselves."""
        sections = config_entries.sections_of_filters(self.entries)
        own = [e for e in self.entries if e.section in sections and e.scope in OF_REPOSITORY]
        others = [entry for entry in self.of_repository if entry.section not in sections]
        return others + [entry for entry in own if not entry.is_include]

    def _for_sandbox(self, entries: Iterable[Entry]) -> list[Entry]:
        return config_entries.without_credentials(e for e in entries if not e.is_include)

    def last(self, key: str) -> Entry | None:
        return config_entries.last(self.entries, key)

    def covers(self, checkout: Checkout) -> dict[str, str]:
        """The files in the Git directory that hold credentials, each as it is without them."""
        cleaned = {
            file: config_entries.render(kept)
            for file, kept in self._files_without_credentials.items()
            if kept != self.files[file]
        }
        return {
            file: text
            for file, text in (dict.fromkeys(self.left_out, "") | cleaned).items()
            if is_within(file, checkout.common) and os.path.realpath(file) == file
        }

    @cached_property
    def _files_without_credentials(self) -> dict[str, list[Entry]]:
        return {file: config_entries.without_credentials(rows) for file, rows in self.files.items()}

    def flattened(self, checkout: Checkout) -> list[Mount]:
        """The repository's own files, with what they include in place of the includes."""
        return [
            Mount(
                "text",
                os.path.realpath(file),
                content=config_entries.render(e for e in self.for_filters if e.scope == scope),
            )
            for file, scope in own_files(checkout).items()
            if file in self.files
        ]

    def included_by_repository(self) -> list[Mount]:
        """The files that the repository's own config includes, without their credentials."""
        return [
            Mount(
                "text", file, content=config_entries.render(self._files_without_credentials[file])
            )
            for file, rows in self.files.items()
            if rows and rows[0].scope == "included" and not is_system(file)
        ]

    def is_current(self) -> bool:
        return all(file_signature(path) == known for path, known in self.signatures.items())


def why_withheld(entry: Entry) -> str:
    return (
        f"{entry.key} was not used, because an agent could have written {entry.file}. If that "
        "setting is yours, make it with `git config`"
    )


def own_files(checkout: Checkout) -> dict[str, str]:
    """The scope of each of the repository's config files."""
    return {f"{checkout.common}/config": "local", f"{checkout.git_dir}/config.worktree": "worktree"}


def file_signature(path: str) -> object:
    try:
        return signature(os.stat(path))
    except OSError:
        return None
