"""The user's Git settings as a sandbox gets them, and the mounts of a shared Git directory."""

import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import trio

from gateway.core.grants import Grant
from gateway.services.repo import config_entries, layout
from gateway.services.repo.config_entries import Entry
from gateway.services.repo.config_reader import UserConfigs
from gateway.services.repo.git import Git
from gateway.services.repo.named_files import NamedFiles
from gateway.services.repo.pointers import SETTINGS, Checkout
from gateway.services.repo.user_config import UserConfig
from gateway.system.paths import is_within
from gateway.system.sandbox import Mount, guarded

CONFIG_FILE = "gitconfig"  # Among a grant's files.
TRACE_FILE = ".gatewayd-git-trace"  # In the sandbox's /tmp. `failed_writes` reads it.
WORKTREE_SETTINGS = ("commondir", "gitdir", "config.worktree")
RECURSE = "submodule.recurse"  # With it even `git reset --hard` writes to each submodule.
SIGNING = ("commit.gpgsign", "tag.gpgsign", "tag.forcesignannotated", "push.gpgsign")
_THROWAWAY_LFS = "/tmp/lfs"
# `git gc` would fail on their reflogs, which are read-only, and take them for gone.
_LEAVE_OTHER_WORKTREES = [
    Entry(f"gc.{name}", "never")
    for name in ("reflogexpire", "reflogexpireunreachable", "worktreepruneexpire")
]
# Ignoring a mask is not enough: `git add -f` and a `!` in `.gitignore` both get past that.
# One that is committed as an empty file passes, since even `git status` would fail on it.
_REFUSE_MASKS = [
    Entry(
        "filter.gatewayd-mask.clean",
        "{ test -s %f || git cat-file -e HEAD:%f 2>/dev/null; } && exec cat; echo gatewayd: %f is "
        "a secret that is masked here, so it cannot be added. Leave it out >&2; exit 1",
    ),
    Entry("filter.gatewayd-mask.smudge", "cat"),
    Entry("filter.gatewayd-mask.required", "true"),
]


class GitPart(NamedTuple):
    """Git's part of a sandbox's description."""

    directories: list[Mount]
    is_private: bool  # Whether its Git directory is its own.
    other_mounts: list[Mount]
    programs: list[str]
    notices: list[str]
    config: UserConfig
    ignored: bytes  # The user's own ignore and attributes files.
    attributes: bytes
    switched_off: list[str]  # Keys of the user's settings that cannot work in a sandbox.


def shared_mounts(checkout: Checkout, *, write: bool) -> list[Mount]:
    """The mounts of the user's own Git directory.

    It is a mount point, so that it cannot be renamed away.
    """
    dot_git = f"{checkout.top}/.git"
    mounts = guarded(dot_git) if os.path.isfile(dot_git) else []
    if not write:
        return mounts + checkout.repository_mounts()
    with suppress(OSError):
        os.mkdir(f"{checkout.common}/hooks")  # Or the sandbox could make it.
    mounts += checkout.writable_mounts() + guarded(f"{checkout.common}/worktrees")
    # A worktree that lies in the root is the sandbox's to work in.
    for git_dir in checkout.linked_git_directories():
        if is_within(layout.follow_pointer(git_dir, "gitdir") or "/", checkout.top):
            mounts += guarded(git_dir, write=True)
            mounts += [m for file in WORKTREE_SETTINGS for m in guarded(f"{git_dir}/{file}")]
    return mounts


def bare_mounts(root: str) -> list[Mount]:
    """The read-only mounts that protect the settings of a root that is a bare repository."""
    names = (*SETTINGS, "worktrees") if layout.is_git_directory(root) else ()
    return [mount for name in names for mount in guarded(f"{root}/{name}")]


def switched_off(config: UserConfig, checkout: Checkout | None) -> list[str]:
    """The keys of the user's settings that are on, and cannot work in a sandbox."""
    has_submodules = checkout and os.path.exists(f"{checkout.top}/.gitmodules")
    keys = (*SIGNING, RECURSE) if has_submodules else SIGNING
    return [key for key in keys if config_entries.is_true(config.last(key))]


def environment(grant: Grant, part: GitPart, masked: list[str], *, traced: bool) -> dict[str, str]:
    """Write the user's settings as Git's system config. Returns the variables that name it."""
    patterns = [_pattern(f"{grant.root.path}/{path}") for path in masked]
    ignored = os.fsencode("".join(f"\n{pattern}" for pattern in patterns))
    refused = os.fsencode("".join(f"\n{pattern} filter=gatewayd-mask" for pattern in patterns))
    ours = [
        Entry("core.excludesfile", str(grant.files.write("gitignore", part.ignored + ignored))),
        Entry(
            "core.attributesfile",
            str(grant.files.write("gitattributes", part.attributes + refused)),
        ),
        *(Entry(key, "false") for key in part.switched_off),
    ]
    if part.is_private and part.config.last("lfs.storage"):
        ours.append(Entry("lfs.storage", "lfs"))
    entries = [*part.config.personal, *ours, *(_REFUSE_MASKS if masked else ())]
    if not part.is_private:
        entries += _LEAVE_OTHER_WORKTREES
    if traced:
        entries += [
            Entry("trace2.eventtarget", f"/tmp/{TRACE_FILE}"),
            Entry("trace2.eventnesting", "1"),
        ]
    file = grant.files.write(CONFIG_FILE, os.fsencode(config_entries.render(entries)))
    in_repository = {entry.key for entry in part.config.of_repository}
    overrides = _as_variables([entry for entry in ours if entry.key in in_repository])
    if part.is_private:  # Above one folder of a checkout, `.git` lies on another mount.
        overrides["GIT_DISCOVERY_ACROSS_FILESYSTEM"] = "1"
    return overrides | {"GIT_CONFIG_SYSTEM": str(file)}


def daemon_settings(config: UserConfig, named: NamedFiles) -> tuple[list[Mount], dict[str, str]]:
    """The user's settings for the daemon's own Git, which has no network. It blocks."""
    ours = {
        "core.excludesFile": named.rules("core.excludesfile", "ignore"),
        "core.attributesFile": named.rules("core.attributesfile", "attributes"),
    }
    offline = [Entry("lfs.skipdownloaderrors", "true"), Entry("lfs.transfer.maxretries", "1")]
    files = {key: os.fsdecode(content) for key, content in ours.items()}
    quick = Entry("checkout.workers", "4")  # It comes first, so the user's own setting wins.
    files["config"] = config_entries.render([quick, *config.personal, *offline])
    mounts = [Mount("text", f"/.gatewayd-git/{name}", content=text) for name, text in files.items()]
    env = _as_variables([Entry(key, f"/.gatewayd-git/{key}") for key in ours])
    env["GIT_CONFIG_SYSTEM"] = "/.gatewayd-git/config"
    if storage := named.lfs_storage():
        mounts += guarded(storage, write=True)
    return mounts, env


async def read_daemon_settings(
    configs: UserConfigs, checkout: Checkout | None
) -> tuple[list[Mount], dict[str, str]]:
    """Read the user's config, and return its `daemon_settings`, for a command with no filter."""
    config = await configs.read(checkout)
    named = NamedFiles(configs, config, checkout)
    mounts, env = await trio.to_thread.run_sync(daemon_settings, config, named)
    return mounts + config.included_by_repository(), env


async def as_the_user(
    git: Git, configs: UserConfigs, checkout: Checkout, *, read_only: bool = False
) -> tuple[list[Mount], dict[str, str]]:
    """The mounts and variables that give Git the user's settings and filters.

    A command that touches the working tree's files needs them. With `read_only`, a filter has no
    place in which to leave what it has read.
    """
    config = (await configs.read(checkout)).for_daemon
    named = NamedFiles(configs, config, checkout)
    mounts, env = await trio.to_thread.run_sync(daemon_settings, config, named)
    if any(entry.key.startswith("filter.") for entry in config.entries):
        tools, path = await trio.to_thread.run_sync(git.for_filters, named.filter_programs())
        mounts, env = tools + mounts, env | path
    if read_only:
        mounts = [mount for mount in mounts if mount.kind != "write"]
    # git-lfs stores each file that it is asked about.
    elif (lfs := checkout.believed(f"{checkout.common}/lfs")) and os.path.isdir(lfs):
        return mounts + guarded(lfs, write=True), env
    return mounts, env | {"GIT_CONFIG_PARAMETERS": f"'lfs.storage={_THROWAWAY_LFS}'"}


@asynccontextmanager
async def room_for_lfs(
    git: Git, configs: UserConfigs, checkout: Checkout
) -> AsyncIterator[list[Mount]]:
    """Room on disk for what git-lfs stores during a `read_only` command. `/tmp` is too small."""
    if os.path.isdir(f"{checkout.common}/lfs") or (await configs.read(checkout)).last(
        "lfs.storage"
    ):
        async with git.scratch() as (folder, _):
            yield [Mount("write", _THROWAWAY_LFS, str(folder))]
    else:
        yield []


def _as_variables(entries: list[Entry]) -> dict[str, str]:
    """The entries as environment variables, which alone outrank a repository's own config."""
    env = {"GIT_CONFIG_COUNT": str(len(entries))} if entries else {}
    for number, entry in enumerate(entries):
        env |= {
            f"GIT_CONFIG_KEY_{number}": entry.key,
            f"GIT_CONFIG_VALUE_{number}": entry.value or "",
        }
    return env


def literal_pattern(relative: str) -> str:
    """A pattern that matches one path, for an ignore, attributes or sparse-checkout file.

    Such a pattern cannot hold a space or a newline.
    """
    escaped = re.sub(r"[\\*?\[]", r"\\\g<0>", relative)
    return "/" + re.sub(r"[ \t\r\n]", "[[:space:]]", escaped)


def _pattern(path: str) -> str:
    """The pattern of an absolute path, relative to the (perhaps nested) checkout that holds it."""
    return literal_pattern(os.path.relpath(path, layout.top_level(os.path.dirname(path)) or "/"))
