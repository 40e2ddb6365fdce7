"""The mounts of one sandbox outside its root, while they are being chosen.

A path that leads through symlinks is made to resolve inside by mounting what it really names at
the point where, inside, it would lead to nothing. No symlink is made, and nothing else on the way
is shown.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from gateway.core.settings import Settings
from gateway.services.sandbox import host_secrets
from gateway.system import installation, toolchains
from gateway.system.layered_folder import Entry
from gateway.system.paths import is_within
from gateway.system.sandbox import Mount
from gateway.system.system_mounts import system_mounts
from gateway.system.toolchains import normalized
from gateway.system.writable_places import MAX_LINK_HOPS, steps_to

# Each mount slows a launch, and bubblewrap takes 9,000 arguments.
MAX_MASKS = 256
MAX_LINKS_FOLLOWED = 256
MAX_NOTICES = 12
MAX_PATH_BYTES = 1024
_KERNEL_FOLDERS = ("/proc", "/dev")
_REMEDY = "if it should be, add it to the profile's `mounts`"


def is_usable(path: str) -> bool:
    """Whether untrusted text can be looked up as an absolute path."""
    with suppress(UnicodeError):
        return path.startswith("/") and "\0" not in path and len(os.fsencode(path)) < MAX_PATH_BYTES
    return False


class HostView:
    """One sandbox's view of the host: its mounts so far, and what each path leads to inside.

    An argument called `inside` is a path in the sandbox, and one called `real` is a path on the
    host with no symlink in it. The methods block.
    """

    def __init__(self, settings: Settings, home: str, root: str, workspaces: Sequence[str]) -> None:
        self.settings, self.home, self.root = settings, home, root
        self.real_home = os.path.realpath(home)
        self._forks = [f"{workspace}-worktrees" for workspace in workspaces]
        self.checkouts = [root, *workspaces, *self._forks]
        self._own = settings.policy.own_places
        self._ssh_folder = os.path.realpath(f"{home}/.ssh")
        self._other_workspaces = [path for path in workspaces if path != root]
        self.shared: list[str] = []  # The user's own places that the sandbox can write.
        self._mounts: dict[str, Mount] = {}
        self._shown = {root: root}  # By mount point, the real folder or file that it shows.
        self._layered: dict[str, set[str]] = {}  # By private folder, the user's paths in it.
        self._links: dict[str, str] = {}  # The symlinks among those.
        self._notices: dict[str, None] = {}
        self._masks_left, self._links_left = MAX_MASKS, MAX_LINKS_FOLLOWED

    def put(self, mount: Mount, real: str | None = None) -> None:
        """Add a mount as it is. `real` is what it shows of the host, if anything."""
        self._mounts[mount.path] = mount
        if real:
            self._shown[mount.path] = real
        else:
            self._shown.pop(mount.path, None)

    def put_system(self) -> None:
        mounts = system_mounts()
        for mount in mounts:
            self.put(mount, os.path.realpath(mount.path) if mount.kind == "read" else None)
        for mount in mounts:
            if mount.path in self._shown:
                self.hide(mount.path, [*self._other_workspaces, self._ssh_folder])

    def put_layer(self, mount: Mount, real: str, entries: Mapping[str, Entry]) -> None:
        """Add a private folder that has those `entries` of `real` too."""
        self.put(mount, real)
        self._layered[mount.path] = {"", *(f"/{path}" for path in entries)}
        links = {path: entry for path, entry in entries.items() if entry.kind == "link"}
        self._links |= {f"{mount.path}/{path}": entry.version for path, entry in links.items()}

    def add_notice(self, notice: str) -> None:
        self._notices[notice] = None

    def note_missing(self, path: str, why: str) -> None:
        # An agent that plants a symlink must not get the user told to mount their keys.
        remedy = "" if self.is_off_limits(path) else f"; {_REMEDY}"
        self.add_notice(f"{path[:200]!a} is not in the sandbox, because {why}{remedy}")

    def _mount_point_of(self, inside: str) -> str | None:
        while inside and inside not in self._mounts and inside != self.root:
            inside = inside.rpartition("/")[0]
        return inside or None

    def mount_over(self, inside: str) -> Mount | None:
        return self._mounts.get(self._mount_point_of(inside) or "")

    def on_host(self, inside: str) -> str | None:
        """The host's path for a place inside, or None if that is private or absent."""
        point = self._mount_point_of(inside)
        if not point or point not in self._shown:
            return None
        rest = inside.removeprefix(point)
        is_left_out = point in self._layered and rest not in self._layered[point]
        return None if is_left_out else self._shown[point] + rest

    def writes_to_host(self, inside: str) -> bool:
        """Whether writing there changes the host's files, as `writable_mounts` can make it."""
        over = self.mount_over(inside)
        return bool(over and over.kind == "write" and self.on_host(inside))

    def resolve_inside(self, path: str) -> str:
        """Where `path` leads inside, by the symlinks that are visible there."""
        here, ahead, hops = "/", path.split("/")[::-1], 0
        while ahead and hops < MAX_LINK_HOPS:
            step = normalized(f"{here}/{ahead.pop()}")
            if target := self._link_at(step):
                if target.startswith("/"):
                    here = "/"
                hops += 1
                ahead += target.split("/")[::-1]
            else:
                here = step
        return here

    def _link_at(self, inside: str) -> str | None:
        if mount := self._mounts.get(inside):
            return mount.source if mount.kind == "link" else None
        if inside in self._links:
            return self._links[inside]
        with suppress(OSError):
            return os.readlink(self.on_host(inside) or "")
        return None

    def has(self, path: str) -> bool:
        """Whether `path` names the same thing inside as outside."""
        return self.on_host(self.resolve_inside(path)) == os.path.realpath(path)

    def is_in_checkout(self, path: str) -> bool:
        return any(is_within(path, checkout) for checkout in self.checkouts)

    def is_off_limits(self, real: str) -> bool:
        """Whether no symlink or setting may lead to `real`. Only a profile can name it."""
        closed = (*self._own, self._ssh_folder, *_KERNEL_FOLDERS)
        return (
            is_within(self.real_home, real)
            or real == "/tmp"
            or any(is_within(real, place) for place in closed)
        )

    def follow(
        self, path: str, named_in: str | None = None, *, quietly: bool = False
    ) -> str | None:
        """The real path of an existing folder or file, unless an agent may have chosen it."""
        if not is_usable(path) or not (os.path.isdir(path) or os.path.isfile(path)):
            return None
        # A fork is checked out from an agent's commits before any grant is given it.
        links = [step for step, is_link in steps_to(path) if is_link]
        in_fork = any(is_within(link, folder) for link in links for folder in self._forks)
        real = None if in_fork else self.settings.targets.follow(path, named_in)
        if real is None and not quietly and not self.has(path):
            why = f"an agent could have made {path[:200]!a} lead there"
            self.note_missing(os.path.realpath(path), why)
        return real

    def show(
        self, path: str, real: str, *, write: bool = False, guarded: bool = False
    ) -> str | None:
        """Make `path` lead to `real`, which the caller vouches for. Returns the new mount point."""
        inside = self.resolve_inside(path)
        if is_within(inside, self.root) and (inside != path or inside != real):
            return None  # The root's own mounts decide.
        if inside != path and not self._is_free(inside):
            self.note_missing(real, f"{path[:200]!a} leads to {inside[:200]!a} inside")
            return None
        is_plain = inside == path and not guarded and os.path.realpath(path) == real
        if is_plain and not self.settings.writable.can_be_swapped(path):
            mount = Mount("write" if write else "read", inside)
        else:
            # The planner protects gatewayd's own files only where a mount has no other source.
            write = write and (inside == real or not installation.protected_inside(real))
            source = "" if inside == real else real
            mount = Mount("write" if write else "read", inside, source, guarded=True)
        self.put(mount, real)
        if write:
            self.shared.append(inside if not mount.source else real)
        if inside != real:
            self.hide(inside, self._own)
        return inside

    def _is_free(self, inside: str) -> bool:
        """Whether a symlink may bring a mount to `inside`. It must not cover what is in use."""
        needed = (self.root, self.home, "/tmp", *self._own)
        return not any(is_within(place, inside) for place in needed) and not any(
            is_within(inside, place) for place in (*_KERNEL_FOLDERS, *self._own)
        )

    def may_cover(self, inside: str) -> bool:
        """Whether something of gatewayd's own can be mounted there."""
        is_outside_root = not is_within(inside, self.root)
        return is_outside_root and self._is_free(inside) and self._has_mount_point(inside)

    def hide(self, inside: str, places: Iterable[str]) -> None:
        """Mask those of the real `places` that the mount at `inside` would show."""
        real = self._shown.get(inside, "")
        for place in places:
            if real and is_within(place, real) and os.path.exists(place):
                self._mask(inside + place.removeprefix(real), is_folder=os.path.isdir(place))

    def _mask(self, inside: str, *, is_folder: bool) -> None:
        self.put(Mount("hide-folder" if is_folder else "hide-file", inside))

    def show_tool(self, path: str, real: str | None = None, *, is_own: bool = False) -> None:
        """Show a part of a toolchain, read-only. Without `real`, its symlinks are checked.

        `is_own` is for gatewayd's installation, which is needed wherever it lies.
        """
        inside = self.resolve_inside(path)
        if any(is_within(inside, place) for place in _KERNEL_FOLDERS):
            return
        over = self.mount_over(inside)
        is_writable_above = over and over.kind == "write" and over.path not in self._layered
        if self.has(path) and (not is_writable_above or inside in self._mounts):
            return
        real = real or self.follow(path)
        if not real or (self.is_off_limits(real) and not is_own):
            return
        if point := self.show(path, real):
            self.hide(point, [*self._other_workspaces, self._ssh_folder])
            # An agent can get a folder hidden by crowding it, and this must not uncover it again.
            is_masked = over and over.kind.startswith("hide")
            if not is_own and (is_masked or self.settings.writable.given_with(real)):
                self.mask_secrets(point)

    def show_linked_tools(self, inside: str, links: Iterable[str]) -> None:
        """Make the `links` in a version manager's folder resolve, as `mise link` makes them."""
        for link, path, real in self.dangling_links(inside, links):
            if host_secrets.is_secret(self.settings.policy, real, link):
                continue
            if os.path.isdir(f"{real}/bin"):
                for part in toolchains.program_folders(real, self.real_home):
                    self.show_tool(path + part.removeprefix(real), self.follow(part))
            elif point := self.show(path, real):
                self.mask_secrets(point)

    def mask_secrets(self, inside: str, levels: int | None = None) -> list[str]:
        """Mask the secrets in the mount at `inside`. Returns the relative paths of its symlinks."""
        real, policy = self._shown[inside], self.settings.policy
        if not os.path.isdir(real):
            return []
        skipped = set(self._own)
        if inside == real:
            skipped.add(self.root)
        found = host_secrets.search(policy, real, inside, skipped, levels)
        masks, crowded = host_secrets.fit(real, found.secrets + found.unlisted, self._masks_left)
        for folder in crowded:
            self.add_notice(
                f"{f'{inside}/{folder}'[:200]!a} has too many secrets to mask each one, so it "
                "appears empty; name the folders that are needed in the profile's `mounts`"
            )
        for folder in found.unlisted:
            self.add_notice(
                f"{f'{inside}/{folder}'[:200]!a} cannot be searched, so it appears empty"
            )
        above = {folder for path in masks for folder in host_secrets.folders_above(path)}
        self._masks_left -= len(masks) + len(above)
        if self._mounts[inside].kind == "write":
            # Renaming one would carry a secret to where the next launch does not look.
            for folder in (folder.rstrip("/") for folder in above):
                source = "" if inside == real else f"{real}/{folder}"
                pin = Mount("write", f"{inside}/{folder}", source, guarded=True)
                self.put(pin, f"{real}/{folder}")
        for path in masks:
            self._mask(f"{inside}/{path}".rstrip("/"), is_folder=path[-1:] in ("", "/"))
        return [link for link in found.links if self.on_host(f"{inside}/{link}")]

    def dangling_links(self, inside: str, links: Iterable[str]) -> Iterator[tuple[str, str, str]]:
        """The `links` in the mount at `inside` that resolve only outside, and may be followed.

        Each comes with its path inside and its real target.
        """
        top = self.on_host(inside)
        if not top:
            return
        for link in links:
            path, outside = f"{inside}/{link}", f"{top}/{link}"
            with suppress(OSError):
                target = os.readlink(outside)
                if not target.startswith("/") and is_within(
                    normalized(f"{os.path.dirname(path)}/{target}"), inside
                ):
                    continue  # The quick way past a cache that has thousands.
            if self.on_host(self.resolve_inside(path)) or not os.path.exists(outside):
                continue
            self._links_left -= 1
            if self._links_left < 0:
                why = f"only {MAX_LINKS_FOLLOWED} symlinks are followed"
                self.note_missing(os.path.realpath(outside), why)
                return
            if real := self.follow(outside):
                if self.is_off_limits(real):
                    self.note_missing(real, f"no symlink opens it, such as {outside[:200]!a}")
                else:
                    yield link, path, real

    def show_link_targets(self, inside: str, links: Iterable[str]) -> None:
        """Make the `links` in the mount at `inside` resolve, read-only and without secrets."""
        ahead = [(inside, links)]
        while ahead:
            for link, path, real in self.dangling_links(*ahead.pop()):
                if host_secrets.is_secret(self.settings.policy, real, link):
                    self.note_missing(real, "it is a secret")
                elif point := self.show(path, real):
                    ahead.append((point, self.mask_secrets(point)))
                    self.hide(point, (other for other in self._other_workspaces if other != real))

    def mounts(self) -> list[Mount]:
        """The mounts, but for those whose mount point would have to be made in a host's folder."""
        return [mount for mount in self._mounts.values() if self._has_mount_point(mount.path)]

    def _has_mount_point(self, inside: str) -> bool:
        above = self._mount_point_of(os.path.dirname(inside))
        if above not in self._shown or above in self._layered:
            return True
        host = self._shown[above] + inside.removeprefix(above)
        return os.path.exists(host) and os.path.realpath(host) == host

    def notices(self) -> list[str]:
        notices = list(self._notices)
        if (more := len(notices) - MAX_NOTICES) > 0:
            notices[MAX_NOTICES:] = [f"{more} more paths are not in the sandbox"]
        return notices
