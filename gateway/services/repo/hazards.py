"""The search for hazards: what a sandbox may plant to make the user's own Git run a program.

Mounts cannot keep a sandbox from making a file that does not exist yet, nor from changing a hook
that is one of the project's files. So gatewayd looks, and compares with what it saw before.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import trio

from gateway.services.repo import layout, operations
from gateway.services.repo.config_entries import Entry
from gateway.services.repo.config_reader import MAX_FILE_BYTES, UserConfigs
from gateway.services.repo.git import Git, output
from gateway.services.repo.pointers import MAX_WORKTREES, Checkout
from gateway.system import nofollow
from gateway.system.fingerprints import fingerprint, of_text
from gateway.system.paths import is_within

MAX_HOOKS = 256
MAX_NESTED = 256  # The settings of further repositories are not read, so any change counts.
# A description for the user, and a fingerprint that changes when the thing does.
Hazards = dict[str, str]
# All that `git sparse-checkout` writes to a new `config.worktree`.
_OF_A_SPARSE_CHECKOUT = ("core.sparsecheckout", "core.sparsecheckoutcone", "index.sparse")
_READ_BY_HOOKS = (".pre-commit-config.yaml", "lefthook.yml", ".lefthook.yml", "lefthook-local.yml")
_HOOK_NAMES = """
    applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg
    commit-msg post-commit pre-rebase post-checkout post-merge pre-push pre-receive update
    proc-receive post-receive post-update reference-transaction push-to-checkout pre-auto-gc
    post-rewrite sendemail-validate fsmonitor-watchman post-index-change p4-changelist
    p4-prepare-changelist p4-post-changelist p4-pre-submit
""".split()  # noqa: SIM905
_USUAL_COMMONDIR = b"../..\n"


class Start(NamedTuple):
    """The state of the Git directory before the first sandbox."""

    checkout: Checkout
    pinned: list[str]  # What was there, and so is read-only inside.
    index_fingerprint: str


def note_start(checkout: Checkout) -> Start:
    """Record the state of a checkout's Git directory, to compare with later. It blocks."""
    common = checkout.common
    places = [f"{common}/{name}" for name in ("hooks", "modules", "worktrees")]
    places += [f"{git_dir}/config.worktree" for git_dir in _git_directories(checkout)]
    return Start(checkout, list(filter(nofollow.status, places)), _index_of(checkout))


def _index_of(checkout: Checkout) -> str:
    return fingerprint(f"{checkout.git_dir}/index", by_content=False)


def _git_directories(checkout: Checkout) -> list[str]:
    return [checkout.common, *checkout.linked_git_directories()]


class GitHazards:
    """The finder of the Git hazards in one root. `start` is None if it was in no checkout."""

    def __init__(self, git: Git, configs: UserConfigs, root: str, start: Start | None) -> None:
        self._git, self._configs, self._root, self._start = git, configs, root, start
        is_shared = start and not start.checkout.is_linked and start.checkout.top == root
        self._shared = start if is_shared else None

    def places(self) -> list[str]:
        """The files whose change calls for `set_aside` and `of_settings`. It blocks."""
        if not self._shared:
            return []
        common = self._shared.checkout.common
        files = [f"{common}/{name}" for name in ("config", "hooks", "worktrees/*")]
        for git_dir in self._writable_git_directories(self._shared):
            files += [f"{git_dir}/commondir", f"{git_dir}/config.worktree"]
        return files

    def _writable_git_directories(self, start: Start) -> list[str]:
        common, *linked = _git_directories(start.checkout)
        if f"{common}/worktrees" in start.pinned:
            pointers = ((d, layout.follow_pointer(d, "gitdir") or "/") for d in linked)
            linked = [git_dir for git_dir, top in pointers if is_within(top, self._root)]
        return [common, *linked]

    async def set_aside(self) -> list[str]:
        """Rename what would give the user's Git another config. Returns a line for each."""
        if not (start := self._shared):
            return []
        planted = []
        for git_dir in await trio.to_thread.run_sync(self._writable_git_directories, start):
            if _has_planted_commondir(git_dir, start.checkout):
                planted.append(f"{git_dir}/commondir")
            config = f"{git_dir}/config.worktree"
            if config not in start.pinned and nofollow.status(config):
                content = nofollow.read(config, MAX_FILE_BYTES)
                entries = None if content is None else await self._configs.parse(content)
                if entries is None or any(e.key not in _OF_A_SPARSE_CHECKOUT for e in entries):
                    planted.append(config)
        return [line for path in planted if (line := _move_aside(path, start.checkout))]

    async def of_settings(self) -> Hazards:
        """The settings that name a program, the hooks, and the root's files that these run."""
        if not self._start:
            return {}
        config = await self._configs.read(self._start.checkout)
        entries = [entry for rows in config.files.values() for entry in rows]
        return await trio.to_thread.run_sync(self._of_settings, self._start, _risky(entries))

    def _of_settings(self, start: Start, entries: list[Entry]) -> Hazards:
        checkout = start.checkout
        found: Hazards = {}
        named: list[str] = []
        hooks = f"{checkout.common}/hooks"
        files = _hooks_in(hooks)
        for entry in entries:
            value = entry.value or ""
            if self._is_writable(entry.file):
                name = f"the Git setting {entry.key} in {entry.file}"
                found[name] = of_text(found.get(name, "") + value)
            if entry.key == "core.hookspath":
                files += _hooks_in(self._configs.path_in(entry, checkout.top))
            elif not entry.is_include:
                named += [os.path.join(checkout.top, w) for w in re.findall(r"[\w./+@-]+", value)]
        if files:
            named += [f"{checkout.top}/{name}" for name in _READ_BY_HOOKS]
        for path in (*files, *filter(os.path.isfile, named)):
            real = os.path.realpath(path)
            if self._is_writable(real) and not (hooks in start.pinned and is_within(real, hooks)):
                found[f"{real}, which Git runs"] = fingerprint(real)
        return found

    def _is_writable(self, path: str) -> bool:
        places = [self._root, *([self._shared.checkout.common] if self._shared else ())]
        return any(is_within(os.path.realpath(path), place) for place in places)

    async def of_tree(self, repositories: list[str]) -> Hazards:
        """The hazards in nested repositories, and in the shared Git directory.

        `repositories` are the root's folders that hold a `.git`, or are a Git directory.
        """
        found: Hazards = {}
        folders = list(repositories)
        if self._shared:
            found, modules = await trio.to_thread.run_sync(_of_shared_directory, self._shared)
            folders += modules
        for number, folder in enumerate(folders):
            files, configs = await trio.to_thread.run_sync(self._files_of_repository, folder)
            for config, content in configs.items():
                is_read = content is not None and number < MAX_NESTED
                entries = await self._configs.parse(content or b"") if is_read else None
                if entries is None:
                    files.append(fingerprint(config, by_content=False))
                else:
                    files += [f"{e.key}={e.value}" for e in _risky(entries)]
            if files:
                found[f"the settings or hooks of the repository {folder}"] = of_text(repr(files))
        return found

    def _files_of_repository(self, folder: str) -> tuple[list[str], dict[str, bytes | None]]:
        """The fingerprints of a repository's hooks, and the content of its config files."""
        git_dirs = [layout.git_directory(folder)] if os.path.lexists(f"{folder}/.git") else []
        if layout.is_git_directory(folder):
            git_dirs.append(folder)
        own = _git_directories(self._start.checkout) if self._start else []
        hooks, configs = [], {}
        for git_dir in (d for d in git_dirs if d not in own):
            common = layout.common_directory(git_dir)
            files = [f"{git_dir}/config.worktree"]
            if common not in own:
                files.append(f"{common}/config")
                hooks += [fingerprint(os.path.realpath(p)) for p in _hooks_in(f"{common}/hooks")]
            for real in filter(os.path.exists, map(os.path.realpath, files)):
                configs[real] = nofollow.read(real, MAX_FILE_BYTES)
        return hooks, configs

    async def entered_by_status(self, but: Iterable[str]) -> Hazards:
        """The repositories in the user's index, which `git status` enters, `but` for some."""
        start = self._shared
        if not start or _index_of(start.checkout) == start.index_fingerprint:
            return {}
        checkout, known = start.checkout, set(but)
        if not nofollow.status(f"{checkout.git_dir}/HEAD"):
            return {}
        script = "git ls-files --stage -z >/tmp/index; grep -az '^160000 ' /tmp/index || true"
        env = {"GIT_DIR": checkout.git_dir, "GIT_WORK_TREE": "/tmp"}
        rows = output(await self._git.script(checkout.repository_mounts(), "/", script, env=env))
        paths = (os.fsdecode(row.partition(b"\t")[2]) for row in rows.split(b"\0")[:-1])
        folders = (f"{checkout.top}/{path}" for path in paths)
        return {
            f"the repository {folder}, which is in the index": "staged"
            for folder in folders
            if folder not in known and os.path.lexists(f"{folder}/.git")
        }


def _risky(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.may_run_program]


def _hooks_in(folder: str) -> list[str]:
    real = os.path.realpath(folder)
    # A listing can be cut short by other files, or closed by the folder's mode.
    known = [name for name in _HOOK_NAMES if os.path.lexists(f"{real}/{name}")]
    names = {*known, *nofollow.names(real, MAX_HOOKS)}
    return [f"{real}/{name}" for name in sorted(names) if not name.endswith(".sample")]


def _has_planted_commondir(git_dir: str, checkout: Checkout) -> bool:
    if not nofollow.status(f"{git_dir}/commondir"):
        return False
    target = layout.follow_pointer(git_dir, "commondir")
    if git_dir == checkout.common:
        return target is None or target != checkout.lender_of_refs()
    # Git makes a new worktree's file first, and then writes it.
    written = nofollow.read(f"{git_dir}/commondir", len(_USUAL_COMMONDIR))
    is_absolute = nofollow.read(f"{git_dir}/commondir", 4096) == os.fsencode(f"{checkout.common}\n")
    return written not in (b"", _USUAL_COMMONDIR) and not is_absolute


def _move_aside(path: str, checkout: Checkout) -> str | None:
    git_dir, name = os.path.split(path)
    with suppress(FileNotFoundError):
        aside = layout.name_aside(name)
        nofollow.rename(path, aside)
        if name == "commondir" and git_dir != checkout.common:
            nofollow.write(path, _USUAL_COMMONDIR)
        return (
            f"{path} was written while a sandbox ran, and would have given your Git another "
            f"config. It is now called {aside}"
        )
    return None


def _of_shared_directory(start: Start) -> tuple[Hazards, list[str]]:
    """The hazards in the user's own Git directory.

    Also returns the Git directories of submodules, if a sandbox can have made them.
    """
    git_dir, found = start.checkout.git_dir, {}
    if not os.path.isfile(f"{git_dir}/HEAD"):
        found[f"{git_dir}/HEAD, without which Git looks for another repository"] = "missing"
    if os.path.lexists(alternates := f"{git_dir}/objects/info/alternates"):
        found[alternates] = fingerprint(alternates)
    for name in ("config", "hooks", "modules", "worktrees"):
        if os.path.islink(path := f"{git_dir}/{name}"):
            found[path] = fingerprint(path)
    for name, unit in operations.read(git_dir).items():
        is_unread = name in operations.FOLDERS and operations.is_partly_unread(git_dir, name)
        if is_unread or operations.runs_programs(unit):
            found[f"the steps in {git_dir}/{name}, which `--continue` runs"] = "under way"
    modules = f"{git_dir}/modules"
    entries = [] if modules in start.pinned else nofollow.walk_all(modules, 64 * MAX_NESTED)
    if entries is None:
        found[f"{modules}, which cannot be searched whole"] = "unsearched"
    worktrees = f"{git_dir}/worktrees"
    if len(nofollow.names(worktrees, MAX_WORKTREES + 1)) > MAX_WORKTREES or (
        nofollow.is_folder(worktrees) and not os.access(worktrees, os.R_OK)
    ):
        found[f"{worktrees}, which cannot be searched whole"] = "unsearched"
    heads = (os.path.dirname(entry.path) for entry in entries or () if entry.name == "HEAD")
    return found, list(filter(layout.is_git_directory, heads))
