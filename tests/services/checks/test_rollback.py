"""`Writer.apply` when the disk fails, or the grant ends, part of the way through."""

import errno
import hashlib
from contextlib import closing
from itertools import count

import pytest
import trio
import trio.lowlevel

from gateway.core.authority import Authority
from gateway.core.config import Action, Profile, Protected
from gateway.core.errors import Denied, Refused
from gateway.core.grants import Grant, GrantRecord
from gateway.core.policy import PathPolicy
from gateway.core.workspaces import Root
from gateway.services.files.writes import FileChange, Staged, Writer
from gateway.system.clock import WallClock
from gateway.system.paths import Paths

BEFORE = {"changed": (b"old", 0o755), "deleted": (b"old", 0o600), "last": (b"old", 0o644)}
OLD = hashlib.sha256(b"old").hexdigest()
CHANGES = [
    FileChange("changed", OLD, b"new"),
    FileChange("created", None, b"new"),
    FileChange("deleted", OLD, None),
    FileChange("last", OLD, b"new"),
]


@pytest.fixture
def authority(tmp_path):
    (ws := tmp_path.resolve() / "ws").mkdir()
    for name, (content, mode) in BEFORE.items():
        (ws / name).write_bytes(content)
        (ws / name).chmod(mode)
    with closing(Root(str(ws))) as root:
        record = GrantRecord(
            **dict.fromkeys(("key", "name", "profile_name"), "test"),
            **dict.fromkeys(("workspace", "root"), root.path),
            generation=1,
            root_identity=root.identity,
            parent=None,
            profile=Profile(actions=tuple(Action)),
            created_at=0,
            expires_at=None,
        )
        grant = Grant(record, root, None, Paths({"GATEWAYD_HOME": str(tmp_path)}))
        yield Authority._issue(grant, root, PathPolicy(Protected(), ()), WallClock())


def apply(authority, tmp_path, changes=CHANGES):
    trio.run(
        Writer(tmp_path / "staged", None, no_checkpoint).apply,
        authority,
        changes,
    )


def files(tmp_path):
    return {p.name: (p.read_bytes(), p.stat().st_mode & 0o777) for p in (tmp_path / "ws").iterdir()}


@pytest.mark.parametrize("failing_step", range(len(CHANGES)))
def test_a_failed_step_undoes_those_before_it(authority, tmp_path, monkeypatch, failing_step):
    steps = count()

    def unreliable(step):
        def attempt(staged):
            if next(steps) == failing_step:
                raise OSError(errno.EIO, "the disk failed")
            step(staged)

        return attempt

    for name in ("publish", "remove_target"):
        monkeypatch.setattr(Staged, name, unreliable(getattr(Staged, name)))
    with pytest.raises(OSError, match="the disk failed"):
        apply(authority, tmp_path)
    assert files(tmp_path) == BEFORE
    apply(authority, tmp_path)
    assert {name: content for name, (content, _) in files(tmp_path).items()} == dict.fromkeys(
        ("changed", "created", "last"), b"new"
    )


def test_nothing_is_written_over_a_change_or_for_an_ended_grant(authority, tmp_path):
    with pytest.raises(Refused, match="changed last"):
        apply(authority, tmp_path, [*CHANGES[:-1], FileChange("last", "0" * 64, b"new")])
    authority.grant.ended = "revoked"
    with pytest.raises(Denied, match="revoked"):
        apply(authority, tmp_path)
    assert files(tmp_path) == BEFORE


async def no_checkpoint(grant):
    pass
