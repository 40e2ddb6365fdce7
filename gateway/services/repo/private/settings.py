"""The config and hooks of a private Git directory: the user's, plus the sandboxes' changes.

There is a copy of them for each set of rights (see `rights_of`).
"""

import hashlib
import json
import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
import trio

from gateway.core.errors import Refused
from gateway.core.grants import Grant
from gateway.services.repo import config_entries
from gateway.services.repo.config_entries import Entry
from gateway.services.repo.for_sandboxes import literal_pattern
from gateway.services.repo.locks import locked
from gateway.services.repo.private.directory import NO_BRANCH, PrivateDirectory
from gateway.services.repo.user_config import UserConfig
from gateway.system import nofollow
from gateway.system.directories import signature
from gateway.system.private_files import write_private_file
from gateway.system.reasons import Reason

MAX_FILES = 1024  # Hooks, and what they keep beside them.
MAX_FILE_BYTES = 64 << 20
_MAX_CONFIG_BYTES = 1 << 20
_MAX_WORKTREES = 4096
_STAND_IN = "gatewayd-elsewhere-"
# These describe the user's own directory.
_NOT_COPIED = (
    "core.bare",
    "core.worktree",
    "core.logallrefupdates",
    "core.splitindex",
    "lfs.storage",
    "extensions.refstorage",
    "extensions.worktreeconfig",
    "extensions.relativeworktrees",
    "extensions.preciousobjects",
)
_ALWAYS = [
    Entry("core.bare", "false"),
    Entry("core.logallrefupdates", "true"),  # The reflog says which branches were checked out.
    Entry("gc.writecommitgraph", "false"),  # It would name commits that the user may prune.
]
# `packed-refs` is a symlink here. A Git that does not mind that also refuses this setting.
_FOR_FSCK = Entry("fsck.badreffiletype", "ignore")
_SPARSE = [
    Entry("core.sparsecheckout", "true"),
    Entry("core.sparsecheckoutcone", "false"),
    Entry("sparse.expectfilesoutsideofpatterns", "true"),  # Hooks are shown there.
]


class _Given(msgspec.Struct):
    """What was last taken from the user. What differs from it inside is the sandbox's doing."""

    config: list[Entry] = []
    files: dict[str, str] = {}  # Digests.


def rights_of(grant: Grant) -> str:
    """An id shared by all grants whose sandboxes may do the same, whatever their names."""
    profiles = (p for g in grant.lineage for p in (g.profile, *g.record.ceilings))
    rights = sorted({msgspec.json.encode(profile.identity()) for profile in profiles})
    return hashlib.sha256(b"\n".join(rights)).hexdigest()[:16]


async def update(
    directory: PrivateDirectory, rights: str, config: UserConfig, linked_hooks: Mapping[str, str]
) -> None:
    """Copy in the settings and hooks that the user has changed since the last time."""
    common = directory.rights_folder(rights)
    record = common.with_suffix(".json")
    given = _load(record)
    wanted = [Entry(e.key, e.value) for e in config.of_repository if e.key not in _NOT_COPIED]
    wanted += _ALWAYS + (_SPARSE if directory.prefix else [])
    if await directory.git.knows_setting(_FOR_FSCK.key):
        wanted.append(_FOR_FSCK)
    await trio.to_thread.run_sync(directory.lay_out_common, common)
    if wanted != given.config or not nofollow.status(f"{common}/config"):
        await _merge_config(directory, f"{common}/config", given.config, wanted)
    files = await trio.to_thread.run_sync(_copy_files, directory, common, given.files, linked_hooks)
    if (now := _Given(wanted, files)) != given:
        write_private_file(record, json.dumps(msgspec.to_builtins(now)).encode())


def _load(record: Path) -> _Given:
    with suppress(FileNotFoundError, ValueError):
        return msgspec.convert(json.loads(record.read_bytes()), _Given)
    return _Given()


async def _merge_config(
    directory: PrivateDirectory, file: str, before: list[Entry], now: list[Entry]
) -> None:
    content, merged = nofollow.read(file, _MAX_CONFIG_BYTES), now
    parsed = await directory.git.parse_config("--file", "-", content=content) if content else None
    if parsed and parsed.status == 0:
        old, new = _by_key(before), _by_key(now)
        changed = {key for key in old.keys() | new.keys() if old[key] != new[key]}
        merged = [e for e in config_entries.parse(parsed.stdout.head) if e.key not in changed]
        merged += [entry for entry in now if entry.key in changed]
    with locked(file):
        if nofollow.read(file, _MAX_CONFIG_BYTES) != content:
            raise Refused(Reason.GIT_BUSY, "the sandbox's Git config is changing")
        nofollow.write(file, os.fsencode(config_entries.render(merged)))


def _by_key(entries: Iterable[Entry]) -> defaultdict[str, list[str | None]]:
    values = defaultdict(list)
    for entry in entries:
        values[entry.key].append(entry.value)
    return values


def _copy_files(
    directory: PrivateDirectory, common: Path, before: dict[str, str], links: Mapping[str, str]
) -> dict[str, str]:
    """Copy hooks, recorded resolutions, and the ignore and attributes files.

    Returns their digests.
    """
    checkout, sources = directory.checkout, {}
    for name in ("hooks", "rr-cache"):
        if folder := checkout.believed(f"{checkout.common}/{name}"):
            for entry in nofollow.walk(folder, MAX_FILES):
                if not entry.name.endswith(".sample"):
                    sources[name + entry.path.removeprefix(folder)] = entry.path
    for name in ("info/exclude", "info/attributes"):
        sources[name] = checkout.believed(f"{checkout.common}/{name}") or os.devnull
    nofollow.make_folder(f"{common}/hooks")
    digests = {f"hooks/{name}": f"link {target}" for name, target in links.items()}
    for name, target in links.items():
        if before.get(f"hooks/{name}") != digests[f"hooks/{name}"]:
            nofollow.link(f"{common}/hooks/{name}", target)
    for name, source in sources.items():
        if (found := nofollow.status(source)) and stat.S_ISREG(found.st_mode):
            digests[name] = str(signature(found))
            if digests[name] != before.get(name):
                with nofollow.replacing(f"{common}/{name}", found.st_mode & 0o700 | 0o600) as copy:
                    copy.write(nofollow.read(source, MAX_FILE_BYTES) or b"")
    for name in before.keys() - digests.keys():
        nofollow.remove(f"{common}/{name}")
    return digests


def copy_shallow_and_sparse(directory: PrivateDirectory, before: dict[str, str]) -> dict[str, str]:
    """Copy in the user's `shallow` and `sparse-checkout` files, and return their digests.

    They say at which commits a shallow clone ends, and which files a sparse checkout has.
    """
    checkout, digests = directory.checkout, {}
    sparse = f"{directory.git_dir}/info/sparse-checkout"
    sources = {f"{directory.folder}/packed/shallow": f"{checkout.common}/shallow"}
    if directory.prefix:
        nofollow.write(sparse, os.fsencode(f"{literal_pattern(directory.prefix)}/\n"))
    else:
        sources[sparse] = f"{checkout.git_dir}/info/sparse-checkout"
    for target, source in sources.items():
        name = os.path.basename(target)
        content = nofollow.read(checkout.believed(source) or os.devnull, MAX_FILE_BYTES)
        if content is not None:
            digests[name] = hashlib.sha256(content).hexdigest()[:32]
        if digests.get(name) != before.get(name):
            if content is None:
                nofollow.remove(target)
            else:
                nofollow.write(target, content)
    return digests


def is_shallower(directory: PrivateDirectory) -> bool:
    """Whether the sandbox's history ends at a commit where the user's does not."""
    files = f"{directory.folder}/packed/shallow", f"{directory.checkout.common}/shallow"
    ours, theirs = (set((nofollow.read(file, MAX_FILE_BYTES) or b"").split()) for file in files)
    return bool(ours - theirs)


def show_other_worktrees(
    directory: PrivateDirectory, rights: str, elsewhere: Mapping[str, str]
) -> None:
    """Write stand-ins for the user's other worktrees.

    Git inside then refuses a branch that is checked out elsewhere, as it does outside.
    """
    common, main = directory.rights_folder(rights), directory.checkout.common.removesuffix("/.git")
    main_head, wanted = NO_BRANCH, set()
    for branch, folder in elsewhere.items():
        head = os.fsencode(f"ref: {branch}\n")
        if folder == main:
            main_head = head
            continue
        name = _STAND_IN + hashlib.sha256(os.fsencode(folder)).hexdigest()[:8]
        wanted.add(name)
        pointer = os.fsencode(f"{folder}/.git\n")
        files = {"locked": b"", "commondir": b"../..\n", "HEAD": head, "gitdir": pointer}
        for file, content in files.items():
            nofollow.write(f"{common}/worktrees/{name}/{file}", content)
    nofollow.write(f"{common}/HEAD", main_head)
    for name in nofollow.names(f"{common}/worktrees", _MAX_WORKTREES):
        if name.startswith(_STAND_IN) and name not in wanted:
            nofollow.remove(f"{common}/worktrees/{name}")
