"""The structs that describe forks and their worktrees to callers."""

import msgspec


class Worktree(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A fork's branch and folder. It is stored with its agent, too."""

    repo_root: str
    source_root: str
    path: str
    branch: str
    base_commit: str
    created: bool = True


class ForkRequest(msgspec.Struct, frozen=True):
    """What a caller may choose of a fork. None leaves the choice to gatewayd."""

    branch: str | None = None
    base: str | None = None
    path: str | None = None
    allow_dirty: bool = False


class Survey(msgspec.Struct):
    """A fork's worktree, and what keeps it from being cleaned away."""

    path: str
    branch: str | None
    head: str
    kept_because: str | None = None
    removed: bool = False
