"""Where a private Git directory lies on disk, and how it is mounted.

    ledger.json, *.entries   the daemon's notes
    in-use                   exists while it may hold work that has not come out
    objects refs logs        shared by every sandbox of the worktree, as are
    objects/lfs/             git-lfs's store, on one mount with the objects that it renames,
    packed/                  `packed-refs` and `shallow`, and
    checkout/                HEAD, the index, and a merge or rebase under way
    rights/ID/               the config and hooks of one set of rights
    workshop/                the same for the daemon's Git, and its temporary files

A sandbox finds these at the paths of the user's Git directory, so that Git's answers are the same.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from gateway.services.repo import index_file, layout
from gateway.services.repo.git import AS_GATEWAYD, Git
from gateway.services.repo.locks import remove_if_stale
from gateway.services.repo.pointers import Checkout
from gateway.system import nofollow
from gateway.system.private_files import make_private_directory
from gateway.system.processes import Finished
from gateway.system.sandbox import Mount, guarded

_MOUNTED_AT = "/.gatewayd-git"
_BORROWED, _PACKED = f"{_MOUNTED_AT}/borrowed", f"{_MOUNTED_AT}/packed"
WORKSHOP = f"{_MOUNTED_AT}/workshop"
_SHARED = ("objects", "refs", "logs")
_IN_SHARED = ("objects/pack", "objects/info", "objects/lfs", "refs/heads")
_GITS_OWN = frozenset(
    [
        "objects",
        "refs",
        "logs",
        "lfs",
        "hooks",
        "info",
        "worktrees",
        "modules",
        "reftable",
        "rr-cache",
        "branches",
        "remotes",
        "rebase-merge",
        "rebase-apply",
        "sequencer",
    ]
)
_MAX_ENTRIES = 256
NO_BRANCH = b"ref: refs/heads/(none)\n"


class PrivateDirectory:
    """The private Git directory of one root.

    Its methods `inside` and `outside` run the daemon's Git on the sandbox's side and on the user's.
    """

    def __init__(self, git: Git, folder: Path, checkout: Checkout, root: str) -> None:
        self.git = git
        self.folder = folder
        self.checkout = checkout
        self.root = root
        self.name = os.path.basename(checkout.git_dir if checkout.is_linked else root)
        self.git_dir, self.workshop = f"{folder}/checkout", folder / "workshop"
        self.ledger_file, self.in_use = folder / "ledger.json", folder / "in-use"
        # The part of the checkout that the root is. Empty for all of it.
        self.prefix = "" if root == checkout.top else os.path.relpath(root, checkout.top)
        self._common_inside = checkout.common if checkout.is_linked else f"{_MOUNTED_AT}/common"
        self.users_objects = checkout.believed(f"{checkout.common}/objects") or os.devnull
        self.lfs_storage = ""  # The user's, if it is not in their Git directory.

    def rights_folder(self, rights: str) -> Path:
        return self.folder / "rights" / rights

    def lay_out(self, object_format: str) -> None:
        """Make what is missing, and put back what a sandbox has replaced. It blocks."""
        make_private_directory(self.folder)
        for name in (*_SHARED, "packed", "checkout", *_IN_SHARED):
            nofollow.make_folder(f"{self.folder}/{name}")
        stores = [f"{_BORROWED}/objects", *self._alternate_stores()]
        alternates = os.fsencode("".join(f"{store}\n" for store in stores))
        nofollow.write(f"{self.folder}/objects/info/alternates", alternates)
        nofollow.write(f"{self.workshop}/users-objects/info/alternates", alternates)
        for name, content in self._pointers().items():
            nofollow.write(f"{self.git_dir}/{name}", os.fsencode(content))
        # Git follows a symlink when it replaces a file, so this one stays with each set of rights.
        nofollow.link(
            f"{self.git_dir}/config.worktree", f"{self._common_inside}/own-config.worktree"
        )
        self.lay_out_common(self.workshop)
        is_sha1 = object_format == "sha1"
        extension = "" if is_sha1 else f"[extensions]\nobjectformat = {object_format}\n"
        config = f"[core]\nrepositoryformatversion = 1\nlogallrefupdates = true\n{extension}"
        nofollow.write(f"{self.workshop}/config", config.encode())

    def clear_after_crash(self) -> None:
        """Remove the locks that a killed daemon held, which would stop a live sandbox's Git."""
        index_file.clear_after_crash(self.git_dir)
        remove_if_stale(f"{self.git_dir}/HEAD")
        for common in self.folder.glob("rights/*/"):
            remove_if_stale(f"{common}/config")

    def lay_out_common(self, common: Path) -> None:
        for name in (*_SHARED, "worktrees"):
            nofollow.make_folder(f"{common}/{name}")
        if self.checkout.is_linked:
            nofollow.make_folder(f"{common}/worktrees/{self.name}")
        for name in ("packed-refs", "shallow"):
            nofollow.link(f"{common}/{name}", f"{_PACKED}/{name}")
        nofollow.link(f"{common}/lfs", "objects/lfs")
        if not nofollow.read(f"{common}/HEAD", 4096):
            nofollow.write(f"{common}/HEAD", NO_BRANCH)

    def _pointers(self) -> dict[str, str]:
        common = "../.." if self.checkout.is_linked else self._common_inside
        return {
            "commondir": f"{common}\n",
            "gitdir": f"{self.checkout.top}/.git\n",
            "locked": "in use",
        }

    def _alternate_stores(self) -> list[str]:
        believed = map(self.checkout.believed, layout.alternate_stores(self.users_objects))
        return [store for store in believed if store and "\n" not in store]

    def _stores(self, common: str, source: Path, *, write: bool) -> list[Mount]:
        places = {common: source, _PACKED: self.folder / "packed"}
        places |= {f"{common}/{name}": self.folder / name for name in _SHARED}
        mounts = [
            Mount("write" if write else "read", path, str(real)) for path, real in places.items()
        ]
        mounts.append(Mount("read", f"{_BORROWED}/objects", self.users_objects, guarded=True))
        # git-lfs looks for the objects that it lacks beside those that Git borrows.
        if (lfs := self.users_lfs()) and os.path.isdir(lfs):
            mounts.append(Mount("read", f"{_BORROWED}/lfs", lfs, guarded=True))
        if os.path.isfile(f"{self.users_objects}/info/alternates"):  # Its paths may be relative.
            mounts.append(Mount("hide-file", f"{_BORROWED}/objects/info/alternates"))
        return mounts + [mount for store in self._alternate_stores() for mount in guarded(store)]

    def users_lfs(self) -> str | None:
        return self.lfs_storage or self.checkout.believed(f"{self.checkout.common}/lfs")

    def sandbox_mounts(self, rights: str, *, write: bool) -> list[Mount]:
        """The mounts that put this directory in the place of the user's. It blocks."""
        common = self.rights_folder(rights)
        top, git_dir = self.checkout.top, self.checkout.git_dir
        mounts = self._stores(self._common_inside, common, write=write)
        if self.prefix:
            mounts.append(Mount("hide-folder", top))
            mounts.append(Mount("text", f"{top}/.git", content=f"gitdir: {git_dir}\n"))
        else:
            mounts += guarded(f"{top}/.git")
        mounts.append(Mount("write" if write else "read", git_dir, self.git_dir))
        for name, content in self._pointers().items():
            mounts.append(Mount("text", f"{git_dir}/{name}", content=content))
        # The user's submodules, and the folders in which tools such as git-crypt keep their state.
        for real, source in {self.checkout.common: str(common), git_dir: self.git_dir}.items():
            names = set(nofollow.names(real, _MAX_ENTRIES)) - _GITS_OWN
            modules = nofollow.names(f"{real}/modules", _MAX_ENTRIES) if real == git_dir else []
            if modules:
                nofollow.make_folder(f"{source}/modules")
            for name in (*names, *(f"modules/{module}" for module in modules)):
                if nofollow.is_folder(f"{real}/{name}"):
                    nofollow.make_folder(f"{source}/{name}")
                    mounts += guarded(f"{real}/{name}")
        return mounts

    async def inside(
        self,
        script: str,
        *args: str,
        stdin: bytes = b"",
        env: Mapping[str, str] = {},
        with_files: bool = False,
        with_checkout: bool = False,
        holds_locks: bool = False,
    ) -> Finished:
        """Run a Git script on the sandbox's refs and objects, with the daemon's own config."""
        mounts, cwd = self._stores(WORKSHOP, self.workshop, write=True), "/"
        if with_checkout and self.checkout.is_linked:
            mounts.append(Mount("write", f"{WORKSHOP}/worktrees/{self.name}", self.git_dir))
        if with_files:
            cwd = self.checkout.top
            mounts += [Mount("hide-folder", cwd), *guarded(self.root)]
        env = {"GIT_DIR": WORKSHOP, "GIT_WORK_TREE": cwd, **AS_GATEWAYD, **env}
        return await self.git.script(
            mounts, cwd, script, *args, env=env, stdin=stdin, holds_locks=holds_locks
        )

    async def outside(
        self, script: str, *args: str, stdin: bytes = b"", write: bool = False
    ) -> Finished:
        """Run a Git script on the user's Git directory, with no working tree.

        The script finds the workshop's pack file at `/pack`.
        """
        checkout = self.checkout
        mounts = checkout.writable_mounts() if write else checkout.repository_mounts()
        mounts.append(Mount("read", "/pack", f"{self.workshop}/pack"))
        env = {"GIT_DIR": checkout.git_dir, "GIT_WORK_TREE": "/tmp", **AS_GATEWAYD}
        return await self.git.script(
            mounts, "/", script, *args, env=env, stdin=stdin, holds_locks=write
        )
