"""Queries of which files Git ignores, also in nested repositories and in plain folders."""

import os
from collections.abc import Sequence

import trio

from gateway.services.repo.config_reader import UserConfigs
from gateway.services.repo.for_sandboxes import read_daemon_settings
from gateway.services.repo.git import Git, output, split_rows
from gateway.services.repo.named_files import NamedFiles
from gateway.services.repo.pointers import Checkout
from gateway.system.sandbox import Mount, guarded

# Each folder comes with its work tree and its Git directory. Where that is none, or is damaged, an
# empty repository stands in, so that the `.gitignore` files still count. No path starts with `/`.
_LIST = """
ignored() {
    git -C "$1" --work-tree="$2" --git-dir="$3" ls-files -oiz --directory --exclude-standard
}
while [ $# -gt 0 ]; do
    if [ -z "$3" ] || ! ignored "$1" "$2" "$3"; then
        git init -q --bare --template= /tmp/.gatewayd-empty
        [ ! -d "$1" ] || ignored "$1" "$1" /tmp/.gatewayd-empty
    fi
    printf '/\\0'
    shift 3
done"""
_PATTERNS = "/.gatewayd-git/patterns"


class IgnoredFiles:
    """The ignore rules of one root. Paths are relative to the root, whose own path is empty."""

    def __init__(
        self, git: Git, configs: UserConfigs, checkout: Checkout | None, root: str
    ) -> None:
        self._git, self._configs, self._checkout, self._root = git, configs, checkout, root

    def _mounts(self) -> list[Mount]:
        if checkout := self._checkout:
            return [*guarded(checkout.top), *checkout.repository_mounts()]
        return guarded(self._root)

    async def users_rules(self) -> bytes:
        """The user's own ignore file."""
        named = NamedFiles(self._configs, await self._configs.read(self._checkout), self._checkout)
        return await trio.to_thread.run_sync(named.rules, "core.excludesfile", "ignore")

    async def ignored(self, repositories: Sequence[str]) -> set[str]:
        """The untracked files and the whole folders that Git ignores in these repositories."""
        checkout = self._checkout
        mounts, env = await read_daemon_settings(self._configs, checkout)
        arguments: list[str] = []
        for path in repositories:
            if path:
                folder = f"{self._root}/{path}"
                arguments += [folder, folder, f"{folder}/.git"]
            elif checkout:
                arguments += [self._root, checkout.top, checkout.git_dir]
            else:
                arguments += [self._root, "", ""]
        done = await self._git.script([*self._mounts(), *mounts], "/", _LIST, *arguments, env=env)
        return await trio.to_thread.run_sync(_parse, output(done), repositories)

    async def untracked_matching(self, patterns: bytes) -> list[str]:
        """The files that these lines of an ignore file would name. A repository ends in `/`."""
        assert self._checkout
        mounts = [*self._mounts(), Mount("text", _PATTERNS, content=os.fsdecode(patterns))]
        env = {"GIT_DIR": self._checkout.git_dir, "GIT_WORK_TREE": self._checkout.top}
        done = await self._git.run(
            mounts, self._root, "ls-files", "-oiz", f"--exclude-from={_PATTERNS}", env=env
        )
        return split_rows(output(done))


def _parse(listing: bytes, repositories: Sequence[str]) -> set[str]:
    paths, ahead = set[str](), list(reversed(repositories))
    for name in split_rows(listing):
        if name == "/":
            ahead.pop()
        else:
            paths.add(os.path.join(ahead[-1], name.removesuffix("/")))
    # Git also lists a folder that merely holds nothing but ignored files, and then those too.
    return paths - {os.path.dirname(path) for path in paths}
