"""Full disks: small tmpfs mounts, in a mount namespace that ends with the run."""

import errno
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from soaking import clients
from soaking.clients import Ee, Nebula, Pi
from soaking.rig import (
    events,
    git,
    kill,
    owner,
    refusal,
    require,
    require_ended,
    require_no_bug,
    require_no_temporary_file,
    rigged,
)


@contextmanager
def _on_small_disks(*places):
    with rigged() as daemon, ExitStack() as mounts:
        for place in places:
            (daemon.base / place).mkdir(exist_ok=True)
            options = ["-t", "tmpfs", "-o", "size=8m,mode=700"]
            subprocess.run(["mount", *options, "tmpfs", daemon.base / place], check=True)
            mounts.callback(subprocess.run, ["umount", "--lazy", daemon.base / place], check=True)
        git(daemon, "init", "-q")
        (daemon.workspace / "file").write_text("old")
        yield daemon.start()
        require_no_bug(daemon)


@contextmanager
def _full(folder):
    filler = folder / "filler"
    with filler.open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 16))
        except OSError as error:
            require(error.errno == errno.ENOSPC, error)
    yield
    filler.unlink()


def _require_names_cause(error):
    require(any(word in str(error).lower() for word in ("space", "full")), error)


def workspace():
    with _on_small_disks("ws") as daemon, Pi(owner(daemon).grant("a")) as pi:
        with _full(daemon.workspace):
            edits = [{"oldText": "old", "newText": "new"}]
            _require_names_cause(refusal(pi.call, "fs.write", path="file", content="new"))
            _require_names_cause(refusal(pi.call, "fs.write", path="other", content="new"))
            _require_names_cause(refusal(pi.call, "fs.edit", path="file", edits=edits))
            require(pi.call("fs.read", path="file")["content"] == "old")
            require(not (daemon.workspace / "other").exists())
            require_no_temporary_file(daemon)
        pi.call("fs.write", path="file", content="new")
    return "workspace: changes are refused, and the old content stays"


def state():
    with _on_small_disks("gw/state", "gw/state/log") as daemon:
        admin = owner(daemon)
        kept, *revoked = (admin.grant(name) for name in "abcd")
        with _full(daemon.home / "state"):
            _require_names_cause(refusal(admin.grant, "e"))
            for grant in revoked:
                admin.revoke(grant["name"])
            kill(daemon)
        daemon.start()
        Nebula(kept).call("runtime.snapshot")
        for grant in revoked:
            require_ended(grant)
        require(admin.grant("b")["generation"] == 2)
    return "state: grants are refused, and revokes outlast a crash"


def memories():
    with _on_small_disks("gw/data") as daemon, Ee(owner(daemon).grant("a")) as ee:
        ee.call("write", content="before")
        with _full(daemon.home / "data"):
            _require_names_cause(refusal(ee.call, "write", content="during"))
            require(len(ee.search("before")["results"]) == 1)
        ee.call("write", content="after")
        require(not ee.search("during")["results"])
    return "memories: writes are refused, and searches go on"


def log():
    clients.answered.clear()
    with _on_small_disks("gw/state", "gw/state/log") as daemon:
        admin = owner(daemon)
        grant, revoked = admin.grant("a"), admin.grant("b")
        with Pi(grant) as pi, Ee(grant) as ee:
            with _full(daemon.home / "state" / "log"):
                for _ in range(50):  # Beyond the file's last block.
                    require(pi.call("fs.read", path="file")["content"] == "old")
                _require_names_cause(refusal(pi.call, "fs.write", path="file", content="new"))
                _require_names_cause(refusal(ee.call, "write", content="during"))
                _require_names_cause(refusal(Nebula(grant).new_pane))
                _require_names_cause(refusal(admin.grant, "c"))
                admin.revoke("b")
                require_ended(revoked)
                require((daemon.workspace / "file").read_text() == "old")
            pi.call("fs.write", path="file", content="new")
        missing = clients.answered - {event.get("request_id") for event in events(daemon)}
        require(not missing, "not logged", missing)
    return "log: changes are refused, reads and revokes go on, and their events are written later"


def run(options):
    command = ["unshare", "--map-root-user", "--mount", sys.executable, "-m", __name__]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    yield from done.stdout.splitlines()
    require(done.returncode == 0, done.stderr)


if __name__ == "__main__":
    for case in (workspace, state, memories, log):
        print(case(), flush=True)
