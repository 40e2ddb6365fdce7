"""Runs, undos and the state of a tree, for the tests of checkpoints."""

import os
import stat
from contextlib import contextmanager


def call(daemon, method, directory=None, **params):
    return daemon.admin(directory).call_here(method, params, object)


@contextmanager
def at_work(daemon, name="run", directory=None, **options):
    """A run whose work the test does itself, which spares a command and a sandbox."""
    run = call(daemon, "run.begin", directory, name=name, program="sh", environment={}, **options)
    yield run
    daemon.admin().call("run.end", {"key": run["key"]}, bool)
    daemon.admin().call("notices", {"since": 0, "wait_seconds": 60}, list)


def undo(daemon, name="run", **params):
    done = call(daemon, "undo", name=name, **params)
    assert not done["failed"], done["failed"]
    return done


def skipped(done):
    return {(item["kind"], item["name"]): item["detail"] for item in done["skipped"]}


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def commit(daemon, files, cwd=None):
    write(cwd or daemon.workspace, files)
    daemon.git("add", "-f", "--", *files, cwd=cwd)
    daemon.git("commit", "-qm", f"change {' '.join(files)}", cwd=cwd)
    return daemon.git("rev-parse", "HEAD", cwd=cwd).strip()


def files_in(root, but=".git"):
    """Each path with its mode and its content."""
    found = {}
    for folder, folders, names in os.walk(os.fsencode(root)):
        folders[:] = [name for name in folders if name != but.encode()]
        for path in (os.path.join(folder, name) for name in (*folders, *names)):
            mode, content = os.lstat(path).st_mode, None
            if stat.S_ISLNK(mode):
                content = os.readlink(path)
            elif stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    content = file.read()
            found[os.path.relpath(path, os.fsencode(root))] = oct(mode), content
    return found


def state_of(daemon, root=None):
    """The files, HEAD, the branches and the index."""
    root = root or daemon.workspace
    questions = (
        ["for-each-ref", "--format=%(HEAD) %(refname) %(objectname)", "refs/heads"],
        ["rev-parse", "--revs-only", "HEAD"],
        ["ls-files", "--stage", "-v"],
        ["diff", "--cached", "--name-status"],
    )
    rows = (row for ask in questions for row in daemon.git(*ask, cwd=root).splitlines())
    return files_in(root) | dict.fromkeys(rows)
