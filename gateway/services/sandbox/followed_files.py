"""The logins and copied settings of running agents, which follow the user's own files.

To follow a file is to be kept in step with it while the sandbox runs.
"""

import json
import os
import re
from contextlib import suppress
from typing import NamedTuple

import msgspec
import trio

from gateway.core.grants import Grant
from gateway.core.registry import GrantObserver
from gateway.services.notices import Notices, Place
from gateway.system import nofollow, settings_copy, shared_login
from gateway.system.folder_events import FolderEvents, PathEvents
from gateway.system.settings_copy import Copy
from gateway.system.shared_login import Login

_FILE = "followed.json"  # Among the grant's files, for the next daemon.
_REST_SECONDS = 0.1
# Pi takes a command in place of a key, and OpenCode the address of more settings.
_CODE_IN_LOGIN = re.compile(r'"!(?:[^"\\]|\\.)*"|"wellknown"')
_MAX_NAMED = 12


class PrivateFolder(NamedTuple):
    """A sandbox's own folder that stands in for a read-only folder of the project's."""

    own: str
    users: str
    expected: str  # The name of what the program is meant to write there.


class Followed(NamedTuple):
    """The files of one sandbox that are kept in step with the user's, or are watched."""

    logins: list[Login]
    copies: list[Copy]
    watched_logins: list[str]  # Includes logins in a folder that the sandbox shares directly.
    folders: list[PrivateFolder]

    def paths(self) -> list[str]:
        of_logins = [path for login in self.logins for path in (login.shared, login.symlink)]
        of_folders = [f"{folder.own}/*" for folder in self.folders]
        return [*of_logins, *of_folders, *self.watched_logins, *(c.users for c in self.copies)]


class FollowedFiles(GrantObserver):
    """The background task that syncs the `Followed` files of each grant's latest launch.

    It checks them all whenever one of them changes.
    """

    def __init__(self, events: FolderEvents, notices: Notices) -> None:
        self._events, self._notices = events, notices
        self._followed: dict[Grant, Followed] = {}
        self._changed, self._lock = trio.Event(), trio.StrictFIFOLock()
        self._paths = PathEvents(events, lambda: self._changed.set())  # noqa: PLW0108
        self._code: dict[str, set[str]] = {}  # The code last seen in each login file.
        self._reported: dict[str, set[str]] = {}  # The names, for each private folder.
        self._failing: set[Login | Copy] = set()
        self._own_thread = trio.CapacityLimiter(1)

    async def keep(self, grant: Grant, followed: Followed) -> None:
        """Start syncing these files. Call it before a launch, which mounts what this makes."""
        if any(followed) and not grant.ended:
            grant.files.write(_FILE, json.dumps(followed).encode())
            self._followed[grant] = followed
            async with self._lock:
                await self._update({grant: followed})

    def restore(self, grants: list[Grant]) -> None:
        for grant in grants:
            with suppress(OSError, ValueError, TypeError):
                self._followed[grant] = msgspec.convert(
                    json.loads(grant.files.read(_FILE)), Followed
                )
                self._changed.set()

    async def run(self) -> None:
        while True:
            await self._changed.wait()
            await self.catch_up()
            await trio.sleep(_REST_SECONDS)

    async def catch_up(self) -> None:
        """Return once the user and the sandboxes each have the other's earlier changes."""
        if self._followed:
            self._events.deliver()
        if self._changed.is_set() or self._lock.locked():
            async with self._lock:
                if self._changed.is_set():
                    self._changed = trio.Event()
                    try:
                        await self._update(dict(self._followed))
                    except trio.Cancelled:
                        self._changed.set()
                        raise

    async def release(self, grant: Grant) -> None:
        if followed := self._followed.pop(grant, None):
            async with self._lock:
                await self._update({grant: followed._replace(copies=[])})
                in_use = {login.folder for f in self._followed.values() for login in f.logins}
                in_use |= {login.folder for login in followed.logins if login in self._failing}
                for folder in {login.folder for login in followed.logins} - in_use:
                    with suppress(OSError):
                        await trio.to_thread.run_sync(
                            nofollow.remove, folder, limiter=self._own_thread
                        )

    async def _update(self, followed: dict[Grant, Followed]) -> None:
        holders: dict[Login | Copy, Grant] = {}
        for grant, files in followed.items():
            holders.update(dict.fromkeys(files.logins, grant))
            holders.update(dict.fromkeys(files.copies, grant))
        self._watch()  # First, so that no change falls between the check and the watch.
        for file, grant in holders.items():
            try:
                await trio.to_thread.run_sync(_update, file, limiter=self._own_thread)
            except OSError as error:
                if file not in self._failing:
                    text = f"{file.users} and its sandboxed counterpart are out of step: {error}"
                    self._report(grant, "sandbox.reduced", text, "An agent's files are out of step")
                self._failing.add(file)
                continue
            self._failing.discard(file)
        for grant, files in followed.items():
            await self._look_for_code(grant, files.watched_logins)
            await self._report_private_entries(grant, files.folders)
        if self._watch():  # A folder that was just made.
            self._changed.set()

    async def _look_for_code(self, grant: Grant, logins: list[str]) -> None:
        for login in logins:
            code = await trio.to_thread.run_sync(_code_in, login, limiter=self._own_thread)
            if code - self._code.setdefault(login, code):
                text = (
                    f"{login} got an entry while a sandbox ran that can run code at the agent's "
                    "next start. Check it, unless it was you"
                )
                self._report(grant, "sandbox.hazard", text, "A login file can run code")
            self._code[login] = code

    async def _report_private_entries(self, grant: Grant, folders: list[PrivateFolder]) -> None:
        for folder in folders:
            names = await trio.to_thread.run_sync(_only_inside, folder, limiter=self._own_thread)
            if new := sorted(names - self._reported.get(folder.own, set())):
                text = (
                    f"an agent added {', '.join(map(repr, new[:_MAX_NAMED]))} to {folder.users} "
                    f"inside its sandbox only. If you want that, take it from {folder.own}"
                )
                self._report(grant, "sandbox.hazard", text, "An agent's settings were kept apart")
            self._reported[folder.own] = names

    def _watch(self) -> bool:
        paths = {path for followed in self._followed.values() for path in followed.paths()}
        return self._paths.watch((os.path.dirname(path), path) for path in paths)

    def _report(self, grant: Grant, event: str, text: str, headline: str) -> None:
        place = Place(grant.workspace.path, grant.root.path)
        self._notices.report(place, event, text, headline=headline)


def _update(file: Login | Copy) -> None:
    if isinstance(file, Copy):
        settings_copy.refresh(file)
    else:
        shared_login.keep_in_step(file)


def _code_in(login: str) -> set[str]:
    """The entries of a login file that can make the agent run code."""
    with suppress(ValueError, RecursionError, AttributeError):
        entries = json.loads(nofollow.read(login, shared_login.MAX_BYTES) or b"").items()
        encoded = ((name, json.dumps(entry)) for name, entry in entries)  # No escape hides it now.
        return {name + code for name, entry in encoded for code in _CODE_IN_LOGIN.findall(entry)}
    return set()


def _only_inside(folder: PrivateFolder) -> set[str]:
    names = set(nofollow.names(folder.own, 256)) - set(nofollow.names(folder.users, 256))
    return {name for name in names if not name.startswith(folder.expected) and name[0] != "."}
