"""Undo gives back exactly what was there, and undoing that gives back the changes."""

import os
import random
import shutil
import subprocess

import pytest

from tests.support.history import at_work, commit, files_in, state_of, undo

NAMES = [
    *("a", "b.txt", "src", "with space", " lead", "-rf", "new\nline", "tab\t", 'q"uote', "é", "*"),
    *(":(glob)x", "back\\slash", "$(x)", os.fsdecode(b"\xff\xfe"), "A", "n" * 255),
]
CONTENTS = [
    b"",
    b"one\n",
    b"dos\r\nlines\r\n",
    b"mixed\r\nends\n",
    b"\0\1\2",
    b"$Id$",
    b"x" * 70_000,
]
GIT_STEPS = [
    "git add -A",
    "git add -N .",
    "git add -A && git commit -qm work --allow-empty",
    "git reset -q --hard",
    "git reset -q HEAD~",
    "git switch -qc side$$",
    "git switch -q --detach",
    "git rm -rq --cached .",
]


def remove(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def change(root, chance):
    """Something new in a random place, whatever is there."""
    path = root
    for _ in range(chance.randrange(3)):
        path /= chance.choice(NAMES[:5])
        if path.is_symlink() or not path.is_dir():
            remove(path)
            path.mkdir()
    there = sorted(p for p in path.iterdir() if not p.name.startswith(".git"))
    path = chance.choice(there) if there and chance.random() < 0.6 else path / chance.choice(NAMES)
    what = chance.choice(["file", "file", "file", "mode", "link", "folder", "gone", "in place"])
    is_plain = path.exists() and not path.is_symlink()
    if what == "mode" and is_plain:
        path.chmod(chance.choice([0o700, 0o755] if path.is_dir() else [0o600, 0o644, 0o755]))
    elif what == "in place" and is_plain and path.is_file():
        before = path.stat()
        path.write_bytes(chance.randbytes(before.st_size))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    else:
        remove(path)
        if what == "link":
            path.symlink_to(chance.choice(["a", "../missing", "src", "\n"]))
        elif what == "folder":
            path.mkdir(chance.choice([0o700, 0o755]))
        elif what != "gone":
            path.write_bytes(chance.choice(CONTENTS))
            path.chmod(chance.choice([0o600, 0o644, 0o755, 0o640]))


def work(daemon, root, chance, has_git):
    for _ in range(chance.randrange(5, 25)):
        change(root, chance)
        if has_git and chance.random() < 0.15:
            step = chance.choice(GIT_STEPS)
            subprocess.run(step, shell=True, cwd=root, env=daemon.env, capture_output=True)


@pytest.mark.repetitive
@pytest.mark.parametrize(("seed", "has_git"), [(1, True), (2, True), (3, False)])
def test_undo_and_its_undo(unstarted, seed, has_git):
    daemon, root, chance = unstarted, unstarted.workspace, random.Random(seed)
    if has_git:
        commit(daemon, {".gitattributes": "* text=auto ident\n"})
    else:
        shutil.rmtree(root / ".git")
    daemon.start(strict=False)
    look = (lambda: state_of(daemon)) if has_git else (lambda: files_in(root))
    for _ in range(int(os.environ.get("GATEWAYD_TEST_ROUNDS", "5"))):
        work(daemon, root, chance, has_git)
        before = look()
        with at_work(daemon):
            work(daemon, root, chance, has_git)
        after = look()
        done = undo(daemon)
        assert not done["skipped"]
        assert look() == before
        if done["checkpoint"]:
            assert not undo(daemon, to=done["checkpoint"])["skipped"]
        assert look() == after
