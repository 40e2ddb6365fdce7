"""The ledger of a private Git directory: what both sides held when they were last in step."""

import json
from pathlib import Path

import msgspec

from gateway.core.errors import Refused
from gateway.system.private_files import write_private_file
from gateway.system.reasons import Reason

VERSION = 1


class Sides(msgspec.Struct):
    """One fact, as it was last seen on each side."""

    inside: str = ""
    outside: str = ""


class Ledger(msgspec.Struct):
    """The stored state of both sides as of their last comparison.

    The value of a ref, or of HEAD, is an object id or `ref: NAME`.
    """

    workspace: str
    root: str
    git_dir: str
    identity: str  # Tells the worktree from a later one at the same path.
    version: int = VERSION
    object_format: str = "sha1"
    refs: dict[str, str] = {}
    # The branches and tags that the sandbox made, and a fork's first branch.
    made: set[str] = set()
    chosen: str = ""  # The branch that the user last checked out in it.
    # Stored before the user's refs or HEAD are changed, so that after a crash the change is not
    # taken for the user's own.
    sent: dict[str, str] = {}
    kept_as: dict[str, str] = {}  # Where each ref that stays apart from the user's is kept.
    stashes: list[str] = []  # The user's refs that keep the sandbox's stashes.
    head: Sides = msgspec.field(default_factory=Sides)
    index: Sides = msgspec.field(default_factory=Sides)  # The files' signatures.
    operations: dict[str, Sides] = {}  # Digests, by the name of the file or folder.
    shape: dict[str, str] = {}  # Digests of the user's `shallow` and `sparse-checkout`.
    gitlinks: list[str] = []  # In the user's index.
    embedded: set[str] = set()  # Those of them that the user gave a `.git` folder of their own.
    packs: list[str] = []  # The user's pack files. If one has gone, `git gc` has run.
    lfs_storage: str = ""  # The user's, if `lfs.storage` has moved it.

    @property
    def own(self) -> set[str]:
        """The only refs that the sandbox may rewrite or delete."""
        return {*self.made, self.chosen}

    def store(self, file: Path) -> None:
        # Unlike msgspec, the standard library carries a name that is not UTF-8.
        write_private_file(file, json.dumps(msgspec.to_builtins(self)).encode())

    @classmethod
    def load(cls, file: Path) -> "Ledger | None":
        """Read a ledger.

        None if it is missing or damaged; every difference then counts as a conflict.
        """
        try:
            stored = json.loads(file.read_bytes())
            if stored["version"] > VERSION:
                raise Refused(
                    Reason.NEWER_FORMAT, f"{file} is of a newer gatewayd; upgrade to use it"
                )
            return msgspec.convert(stored, cls)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
