"""An agent's own files, such as `~/.claude`, as its sandbox sees them.

Inside, a folder of settings is replaced by a private folder. Of the user's entries that has the
login and the history writable, copies of the files that the program rewrites, and the rest
read-only. So nothing that a sandbox writes there is obeyed by the same program outside. Gemini CLI
also gets gatewayd's extension in that folder.
"""

import os
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Literal

import msgspec

import gateway
from gateway.core.config import AgentKind
from gateway.services.sandbox import host_secrets
from gateway.services.sandbox.followed_files import Followed
from gateway.services.sandbox.host_view import HostView
from gateway.system import layered_folder, nofollow, settings_copy, shared_login
from gateway.system.agent_commands import HOOK_SECONDS, TOOL_SECONDS, hook_line, mcp_server
from gateway.system.layered_folder import Entry
from gateway.system.paths import Paths, is_within, workspace_hash
from gateway.system.private_files import make_private_directory
from gateway.system.sandbox import Mount
from gateway.system.settings_copy import Copy
from gateway.system.shared_login import Login

# Transcripts fill these folders, so the search for symlinks stops, nearest the top first.
MAX_LEVELS = 4
MAX_ENTRIES = 4000
MAX_MOUNTS = 256  # For the entries of one folder of settings.
CLAUDE_KEY_VARIABLE = "ANTHROPIC_API_KEY"

# Not SessionEnd, which also comes when Gemini CLI restarts itself, as after its trust screen.
_GEMINI_HOOK_EVENTS = (
    "SessionStart",
    "BeforeAgent",
    "AfterAgent",
    "BeforeTool",
    "AfterTool",
    "Notification",
)


class AgentFiles:
    """The settings, logins and history of one kind of agent, which `show` adds to a view.

    `stores` is the folder for the private copies. Grants of equal rights share it.
    """

    def __init__(
        self, view: HostView, kind: AgentKind, stores: Path, hidden_key: str | None
    ) -> None:
        """`hidden_key` is the user's ANTHROPIC_API_KEY, if the sandbox will get a placeholder."""
        self._hidden_key = hidden_key
        self._view, self._kind, self._stores = view, kind, stores
        self.followed = Followed(logins=[], copies=[], watched_logins=[], folders=[])
        self.env: dict[str, str] = {}
        self.login_variables: dict[str, str] = {}  # The user's own variables outrank these.

    def show(self, environ: Mapping[str, str]) -> None:
        kind, view = self._kind, self._view
        places = {os.path.expanduser(place): place in kind.settings for place in kind.state}
        if moved := environ.get(kind.state_variable):
            self.env[kind.state_variable] = os.path.abspath(moved)
            places = {os.path.abspath(moved) + "/": bool(kind.settings)}
        for place, is_settings in places.items():
            path = os.path.normpath(place)
            if place.endswith("/") and not os.path.lexists(path):
                os.makedirs(path, 0o700, exist_ok=True)  # Now, so that a first login is kept too.
            real, inside = view.follow(path), view.resolve_inside(path)
            if not is_settings or view.writes_to_host(inside):
                if real and (point := view.show(path, real, write=True)) and os.path.isdir(real):
                    self._show_shared(point, real)
            elif view.may_cover(inside):
                if not place.endswith("/"):
                    self._show_copy(inside, real)
                elif real:
                    self._show_settings(inside, real)

    def _own_folder(self, inside: str) -> str:
        folder = self._stores / f"agent-{workspace_hash(inside)}"
        make_private_directory(folder)
        return os.path.realpath(folder)

    def _copy(self, users: str, own: str, base: str) -> None:
        answer = None
        if os.path.basename(own) == ".claude.json":
            content = nofollow.read(users, settings_copy.MAX_BYTES) or b""
            if key := settings_copy.api_key_in(content):
                self.login_variables[CLAUDE_KEY_VARIABLE] = key
            if self._hidden_key:
                answer = settings_copy.answer_about(self._hidden_key, content)
        self.followed.copies.append(Copy(users, own, base, answer))

    def _show_copy(self, inside: str, real: str | None) -> None:
        own = f"{self._own_folder(inside)}/{os.path.basename(inside)}"
        if real:
            self._copy(real, own, f"{own}.base")
            self._view.put(Mount("write", inside, own))

    def _show_shared(self, inside: str, real: str) -> None:
        """Finish showing a folder that is the user's own, but for read-only and private entries."""
        kind, view = self._kind, self._view
        writable = _without_slashes((*kind.logins, *kind.state_writable))
        if kind.wiring == "opencode":
            self.followed.watched_logins.append(os.path.realpath(f"{real}/auth.json"))
        links = links_in(real, MAX_LEVELS, last=writable)
        for _, path, target in view.dangling_links(
            inside, [k for k in links if _is_under(k, writable)]
        ):
            view.show(path, target, write=not view.is_in_checkout(target))
        self._show_link_targets(inside, links)
        self._cover_private_folders(inside)

    def _show_settings(self, inside: str, real: str) -> None:
        """Mount a private folder in place of the user's folder of settings, and fill it."""
        kind, view = self._kind, self._view
        own = self._own_folder(inside)
        entries = self._entries(real)
        layered_folder.update(Path(own), real, entries)
        view.put_layer(Mount("write", inside, own), real, entries)
        for name in (name for name, entry in entries.items() if entry.kind == "mount"):
            view.put(_guarded_mount("read", f"{inside}/{name}", f"{real}/{name}"), f"{real}/{name}")
        for name in kind.state_copied:
            if name not in kind.state_read_only and not name.endswith("/"):
                if users := view.follow(f"{real}/{name}"):
                    self._copy(users, f"{own}/{name}", f"{own}.base/{name}")
                elif not os.path.lexists(f"{real}/{name}"):
                    self._copy(f"{real}/{name}", f"{own}/{name}", f"{own}.base/{name}")
        for name in kind.state_writable:
            self._share_history(f"{inside}/{name}", f"{real}/{name}")
        if kind.wiring == "gemini":
            _install_gemini_extension(view.settings.paths, own)
        for name in kind.logins:
            self._share_login(inside, real, own, name)
        links = links_in(
            real, MAX_LEVELS, last=_without_slashes((*kind.state_writable, *kind.state_private))
        )
        self._show_link_targets(inside, [k for k in links if k.partition("/")[0] in entries])
        self._cover_private_folders(inside)

    def _entries(self, real: str) -> dict[str, Entry]:
        """The entries that are shown read-only, and the contents of the folders that are copied."""
        kind = self._kind
        copied = [name for name in kind.state_copied if name not in kind.state_read_only]
        folders = _without_slashes(tuple(name for name in copied if name.endswith("/")))
        others = (shared_login.FOLDER, *kind.logins, *kind.state_writable, *kind.state_private)
        left_out = _without_slashes((*others, *copied))

        def depth_of(path: str) -> int:
            if path.partition("/")[0] in folders:
                return 2
            return 0 if any(fnmatchcase(path, pattern) for pattern in left_out) else 1

        entries = layered_folder.entries_of(real, depth_of) or {}
        for name, entry in entries.items():
            if entry.kind == "copy" and "/" not in name:  # It may be a login that we do not know.
                entries[name] = Entry("mount", "")
        if len(entries) > MAX_MOUNTS:
            self._view.add_notice(
                f"{real!a} has over {MAX_MOUNTS} entries, and only so many are shown"
            )
            return dict(sorted(entries.items(), key=lambda item: len(item[0]))[:MAX_MOUNTS])
        return entries

    def _share_history(self, inside: str, users: str) -> None:
        """Mount the user's history. If absent it is made, since a mount needs a source."""
        view, path = self._view, users.rstrip("/")
        with suppress(OSError):
            if users.endswith("/"):
                os.mkdir(path, 0o700)
            elif users.endswith(".jsonl"):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        if (real := view.follow(path)) and not view.is_off_limits(real):
            is_writable = real == path or not view.is_in_checkout(real)
            view.put(
                _guarded_mount("write" if is_writable else "read", inside.rstrip("/"), real), real
            )
            if is_writable:
                view.shared.append(real)

    def _share_login(self, inside: str, real: str, own: str, name: str) -> None:
        view, path = self._view, f"{real}/{name}"
        users = view.follow(path) if os.path.islink(path) else path
        if not users or view.is_off_limits(users):
            return
        is_in_checkout = users != path and view.is_in_checkout(users)
        can_be_linked = self._kind.wiring != "codex"
        is_elsewhere = os.stat(os.path.dirname(users)).st_dev != os.stat(real).st_dev
        if is_in_checkout or (can_be_linked and is_elsewhere):
            view.put(
                _guarded_mount("read" if is_in_checkout else "write", f"{inside}/{name}", users)
            )
            view.add_notice(
                f"{path!a} is a symlink to where a refresh of its token may fail inside"
            )
            return
        folder = f"{real}/{shared_login.FOLDER}"
        self.followed.watched_logins.append(users)
        self.followed.logins.append(Login(users, folder, f"{own}/{name}", can_be_linked))
        view.put(_guarded_mount("write", shared_login.INSIDE, shared_login.mounted_part(folder)))

    def _show_link_targets(self, inside: str, links: list[str]) -> None:
        kind, view = self._kind, self._view
        # Directly in the folder, a file such as `.env` is the agent's own login.
        for link, path, target in view.dangling_links(inside, [k for k in links if "/" not in k]):
            is_secret = host_secrets.is_secret(view.settings.policy, target)
            if is_secret and os.path.isfile(target) and os.path.basename(target) == link:
                view.show(path, target)
        view.show_link_targets(inside, links)
        pinned = [*kind.state_read_only, *(k for k in links if _is_under(k, kind.state_read_only))]
        for name in pinned:
            place = view.resolve_inside(f"{inside}/{name}")
            real = view.on_host(place) or ""
            if view.writes_to_host(place) and (os.path.isdir(real) or os.path.isfile(real)):
                view.show(place, real, guarded=True)

    def _cover_private_folders(self, inside: str) -> None:
        """Put private folders over those of the user's that hold what the program runs."""
        for name in (name.rstrip("/") for name in self._kind.state_private if name.endswith("/")):
            path = f"{inside}/{name}"
            if (real := self._view.on_host(path)) and self._view.writes_to_host(path):
                with suppress(FileExistsError):
                    os.mkdir(real, 0o700)
                self._view.put(Mount("write", path, self._own_folder(path)))


def _guarded_mount(kind: Literal["read", "write"], inside: str, real: str) -> Mount:
    return Mount(kind, inside, "" if inside == real else real, guarded=True)


def _without_slashes(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.rstrip("/") for name in names)


def _is_under(link: str, names: tuple[str, ...]) -> bool:
    return any(is_within(link, name) for name in names)


def links_in(folder: str, levels: int, last: tuple[str, ...] = ()) -> list[str]:
    """The relative paths of the symlinks near the top. The folders in `last` are not searched."""
    links: list[str] = []
    ahead, room = deque([""]), MAX_ENTRIES
    while ahead and room > 0:
        above = ahead.popleft()
        with suppress(OSError), os.scandir(f"{folder}/{above}") as listing:
            for entry in islice(listing, room):
                room, path = room - 1, above + entry.name
                if entry.is_symlink():
                    links.append(path)
                elif entry.is_dir() and path.count("/") + 1 < levels and path not in last:
                    ahead.append(path + "/")
    return links


def _install_gemini_extension(paths: Paths, private_folder: str) -> None:
    """Write the extension that gives Gemini CLI gatewayd's hooks and tools.

    Gemini CLI has no option for either, and takes a system settings file only from root. So the
    extension goes into its private folder in a sandbox. Without a sandbox there is no such place.
    """
    hook = {"name": "gatewayd", "type": "command", "command": hook_line(paths, "gemini")}
    run = [{"hooks": [hook | {"timeout": HOOK_SECONDS * 1000}]}]
    manifest: dict[str, object] = {"name": "gatewayd", "version": gateway.__version__}
    if server := mcp_server(paths):
        manifest["mcpServers"] = {"gatewayd": server | {"timeout": TOOL_SECONDS * 1000}}
    extension = f"{private_folder}/extensions/gatewayd"
    for folder in (f"{private_folder}/extensions", extension, f"{extension}/hooks"):
        nofollow.make_folder(folder)
    nofollow.write(f"{extension}/gemini-extension.json", msgspec.json.encode(manifest))
    hooks = {"hooks": dict.fromkeys(_GEMINI_HOOK_EVENTS, run)}
    nofollow.write(f"{extension}/hooks/hooks.json", msgspec.json.encode(hooks))
