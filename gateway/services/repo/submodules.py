"""Giving a fork its submodules from the copies that this machine has."""

import os
from collections.abc import Mapping, Sequence

from gateway.services.repo import config_entries, layout
from gateway.services.repo.git import Git, complaint
from gateway.services.repo.pointers import Checkout
from gateway.system import nofollow
from gateway.system.paths import is_within
from gateway.system.sandbox import Mount, guarded

MAX_SUBMODULES = 256
_MAX_FILE_BYTES = 1 << 20
_CLONED = "gatewayd-cloned"  # In its Git directory: what its refs were before any agent came.
_STATE = 'git --git-dir="$1" for-each-ref; git --git-dir="$1" rev-parse HEAD'
# The origin is set last, so that git-lfs takes its content from the local copy.
_CLONE = f"""
mkdir -p "${{1%/*}}"
git clone --quiet --no-checkout --separate-git-dir="$1" -- "$2" "$3"
git -C "$3" checkout --quiet --detach "$4"
if origin=$(git --git-dir="$2" config remote.origin.url); then
    git -C "$3" config remote.origin.url "$origin"
fi
git -C "$3" submodule --quiet init || true
{{ {_STATE}; }} >"$1/{_CLONED}"
"""
_IS_UNTOUCHED = f"""
export GIT_WORK_TREE=/tmp
for git_dir; do
    set -- "$git_dir"
    {{ {_STATE}; }} | cmp -s - "$1/{_CLONED}"
done"""


async def fill(
    git: Git, fork: Checkout, source: Checkout, mounts: Sequence[Mount], env: Mapping[str, str]
) -> list[str]:
    """Returns a line for each that stays empty. `mounts` let Git write the fork."""
    env, notices = {**env, "GIT_ALLOW_PROTOCOL": "file"}, []
    checkouts = [(fork.top, fork.git_dir, [source.git_dir, source.common])]
    for top, git_dir, lenders in checkouts:  # It grows as it goes.
        for path, name, commit in await _listed(git, top, mounts, env):
            folder, target = f"{top}/{path}", f"{git_dir}/modules/{name}"
            copies = [f"{lender}/modules/{name}" for lender in lenders]
            copies.append(f"{source.top}{folder.removeprefix(fork.top)}/.git")
            copy = next((c for c in copies if nofollow.status(f"{c}/HEAD")), None)
            why = "this machine has no copy of it"
            if len(checkouts) > MAX_SUBMODULES:
                why = f"a fork gets at most {MAX_SUBMODULES}"
            elif copy:
                done = await git.script(
                    [*mounts, *guarded(copy)], top, _CLONE, target, copy, folder, commit, env=env
                )
                if done.status == 0:
                    checkouts.append((folder, target, [copy]))
                    continue
                why = complaint(done)
                for made in (target, *(f"{folder}/{n}" for n in nofollow.names(folder, 1 << 16))):
                    nofollow.remove(made)
            notices.append(
                f"the submodule {folder} is empty: {why}. To fill it, run "
                f"`git submodule update --init` in {top}, outside the sandbox"
            )
    return notices


async def _listed(
    git: Git, top: str, mounts: Sequence[Mount], env: Mapping[str, str]
) -> list[tuple[str, str, str]]:
    """The path, name and commit of each that is checked out as a folder."""
    if not (content := nofollow.read(f"{top}/.gitmodules", _MAX_FILE_BYTES)):
        return []
    parsed = await git.parse_config("--file", "-", content=content)
    names = {
        entry.value: entry.key.removeprefix("submodule.").removesuffix(".path")
        for entry in config_entries.parse(parsed.stdout.head)
        if entry.key.startswith("submodule.") and entry.key.endswith(".path")
    }
    index = await git.run(mounts, top, "ls-files", "--stage", "-z", env=env)
    found = []
    for row in os.fsdecode(bytes(index.stdout.head)).split("\0"):
        if row.startswith("160000 "):
            head, _, path = row.partition("\t")
            name = names.get(path, path)
            is_plain = os.path.normpath(f"/{name}") == f"/{name}" and not name.startswith("/")
            if is_plain and nofollow.is_folder(f"{top}/{path}"):
                found.append((path, name, head.split()[1]))
    return found


async def are_untouched(git: Git, modules: str, nested: list[str]) -> bool:
    """Whether a worktree holds only the repositories that `fill` made, with no new commit."""
    git_dirs = [layout.follow_pointer(folder, ".git", "gitdir: ") or "/" for folder in nested]
    if not all(is_within(git_dir, modules) for git_dir in git_dirs):
        return False
    for name in nofollow.names(modules, MAX_SUBMODULES):  # One may have lost its folder.
        if not any(is_within(git_dir, f"{modules}/{name}") for git_dir in git_dirs):
            return False
    if not git_dirs:
        return True
    return (await git.script(guarded(modules), "/", _IS_UNTOUCHED, *git_dirs)).status == 0
