"""The little of the user's Git config that a sandbox gets. The rest may hold credentials."""

import os
import re
from contextlib import suppress
from pathlib import Path

from gateway.core.grants import Grant
from gateway.system import git
from gateway.system.errors import HostError
from gateway.system.private_files import write_private_file

_PASSED_ON = r"^(user\.(name|email)|init\.defaultbranch|core\.(autocrlf|eol)|pull\.rebase)$"


async def write_git_config(grant: Grant, home: str, masked: list[str]) -> str:
    """Returns the file to use as Git's system config, which a repository's own overrides."""
    config, ignore = grant.directory.path / "gitconfig", grant.directory.path / "gitignore"
    # Ignored, so that `git add -A` does not commit a masked secret as an empty file.
    patterns = ["/" + re.sub(r"[^\w/.-]", r"\\\g<0>", path) for path in masked if "\n" not in path]
    personal = b""
    with suppress(OSError):
        personal = Path(home, ".config/git/ignore").read_bytes()
    write_private_file(ignore, personal + os.fsencode("\n" + "\n".join(patterns) + "\n"))
    if not config.exists():
        settings = {"include.path": "/etc/gitconfig", "core.excludesFile": str(ignore)}
        with suppress(HostError):
            done = await git.plumbing(grant.root.path, "config", "-z", "--get-regexp", _PASSED_ON)
            settings.update(row.partition("\n")[::2] for row in done.stdout.text.split("\0")[:-1])
        write_private_file(config, os.fsencode("".join(map(_setting, settings.items()))))
    return str(config)


def _setting(item: tuple[str, str]) -> str:
    section, key = item[0].split(".")
    value = item[1].replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'[{section}]\n\t{key} = "{value}"\n'
