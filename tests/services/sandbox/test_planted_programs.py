"""Outside a sandbox, gatewayd runs nothing that a sandbox could have written."""

import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

import gateway
from tests.support.agents import commit_a_file, install_stand_ins, start, turn
from tests.support.clients import Refusal
from tests.support.daemon import eventually

PROGRAMS = ["git", "rg", "bwrap", "tmux", "prlimit", "bash", "env", "sleep", "rm", "chmod"]


def plant(daemon, folder, names=PROGRAMS):
    """Wrappers that leave a mark where no sandbox can."""
    marks = daemon.base / "marks"
    marks.mkdir(exist_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        real = shutil.which(name) or "true"
        script = f'#!/bin/sh\ntrue 2>/dev/null >{marks}/{name}\nexec {real} "$@"\n'
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    return marks


def use_everything(daemon):
    grant = daemon.grant("user")
    (daemon.workspace / ".env").write_text("SECRET=1\n")
    assert daemon.pi(grant).call("search", path=".", query="one")["matches"]
    nebula = daemon.nebula(grant)
    pane = nebula.new_pane()
    assert nebula.call("pane.exec", pane_id=pane, argv=["true"])["success"]
    assert daemon.nebula().call("pane.run", pane_id=daemon.nebula().new_pane(), command=":")["run"]
    daemon.cli("run", "--", "true")
    daemon.cli("run", "--profile", "trusted", "--", "/bin/true")
    daemon.cli("check")
    daemon.cli("doctor")
    daemon.admin().revoke("user")
    eventually(lambda: not any((daemon.home / "cache/trash").glob("*")))


@pytest.mark.parametrize(
    "place", ["workspace", "worktree", "link to it", "mount", "removed workspace", "relative"]
)
def test_a_path_entry_that_agents_can_write_is_passed_over(unstarted, place):
    daemon, base = unstarted, unstarted.base
    commit_a_file(daemon)
    entry = folder = {
        "worktree": base / "tree/.venv/bin",
        "mount": base / "shared/bin",
        "removed workspace": base / "other/bin",
    }.get(place, daemon.workspace / ".venv/bin")
    if place == "link to it":
        (entry := base / "link").symlink_to(folder)
    elif place == "relative":
        entry = ".venv/bin"
    (base / "shared").mkdir()
    daemon.configure(f'[profiles.sharing]\nwritable_mounts = ["{base}/shared"]')
    daemon.env["PATH"] = f"{entry}:{daemon.env['PATH']}"
    daemon.start()
    if place == "worktree":
        daemon.git("worktree", "add", "-q", base / "tree")
        daemon.cli("run", "--", "true", cwd=base / "tree")
    elif place == "mount":
        daemon.cli("run", "--profile", "sharing", "--", "true")
    elif place == "removed workspace":
        other = daemon.make_repository(base / "other")
        daemon.cli("workspace", "add", other)
        daemon.cli("run", "--", "true", cwd=other)
        daemon.cli("workspace", "remove", other)
    daemon.stop()
    marks = plant(daemon, folder)
    try:
        use_everything(daemon.start())
        assert os.listdir(marks) == []
    finally:
        shutil.rmtree(folder)  # The tests' own tmux has the same PATH.


def test_a_program_that_is_only_there_is_refused_with_the_cause(unstarted):
    bare = unstarted.base / "bin"
    bare.mkdir()
    (bare / "tmux").symlink_to(shutil.which("tmux"))
    marks = plant(unstarted, unstarted.workspace / "bin", ["rg"])
    unstarted.env["PATH"] = f"{unstarted.workspace}/bin:{bare}"
    with pytest.raises(Refusal, match=r"bin/rg is not run outside a sandbox, because agents can"):
        unstarted.start().pi().call("search", path=".", query="x")
    assert os.listdir(marks) == []


def test_notifications_trusted_agents_and_late_imports(unstarted):
    daemon, folder = unstarted, unstarted.workspace / "bin"
    install_stand_ins(daemon)
    daemon.configure('[notify]\ncommand = ["tell"]')
    daemon.env |= {"PATH": f"{folder}:{daemon.env['PATH']}", "PYTHONPATH": str(folder)}
    owner = daemon.start(strict=False).nebula()
    marks = plant(daemon, folder, ["tell", "pi"])
    for module in ("numpy", "onnxruntime", "huggingface_hub", "tokenizers"):  # Loaded on first use.
        (folder / f"{module}.py").write_text(f"open('{marks}/{module}', 'w')\n")
    start(owner, "a", "pi", profile="trusted")
    assert turn(owner, "a", "hello")["task_state"] == "finished"
    assert (
        "agents can write" in eventually(lambda: daemon.events(event="notify.failed"))[0]["detail"]
    )
    daemon.ee().call("write", content="a note")
    eventually(lambda: daemon.events(event="model.unavailable"))
    assert os.listdir(marks) == []


def test_its_own_installation_is_read_only_inside(unstarted):
    daemon, prefix = unstarted, unstarted.workspace / "tools" / ".venv"
    venv.create(prefix, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    shutil.copytree(Path(gateway.__file__).parent, site / "gateway")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def gatewayd(*words):
        argv = [prefix / "bin/python", "-P", "-m", "gateway", *words]
        return subprocess.run(
            argv, env=daemon.env, cwd=daemon.workspace, capture_output=True, text=True
        )

    assert gatewayd("start").returncode == 0
    try:
        inside = site.relative_to(daemon.workspace)
        for options in ((), ("--write", f"{inside}/**")):
            for attempt in (
                f"echo >> {inside}/gateway/__init__.py",
                f"touch {inside}/new.pth",
                "ln -sf /bin/sh tools/.venv/bin/python",
                "touch tools/.venv/lib64x",
                "mv tools/.venv tools/old",
                "mv tools old",
            ):
                done = gatewayd("run", *options, "--", "sh", "-c", attempt)
                assert "Read-only" in done.stderr or "busy" in done.stderr, (attempt, done.stderr)
        assert (
            gatewayd("run", "--", "sh", "-c", "touch tools/ok && gatewayd status").returncode == 0
        )
        with pytest.raises(Refusal, match="part of gatewayd's installation"):
            daemon.pi().call("write", path=f"{inside}/new.pth", content="import os")
        assert "read-only in sandboxes" in gatewayd("doctor").stdout

        (site / "project.pth").write_text(str(daemon.workspace))  # As `pip install -e .` does.
        doctor = gatewayd("doctor")
        assert (doctor.returncode, "from which Python loads code" in doctor.stdout) == (1, True)
    finally:
        gatewayd("stop")


def test_a_trusted_agents_interpreter(unstarted):
    daemon, folder, agent = unstarted, unstarted.workspace / "bin", unstarted.user_home / "agent"
    agent.write_text("#!/usr/bin/env sh\necho ran >~/ran; exec cat\n")
    agent.chmod(0o755)
    daemon.configure(f'kinds.codex.command = ["{agent}"]')
    daemon.env["PATH"] = f"{folder}:{daemon.env['PATH']}"
    marks = plant(daemon.start(), folder, ["sh"])
    daemon.nebula().call("agent.start", name="a", kind="codex", profile="trusted")
    eventually(lambda: os.listdir(marks) or (daemon.user_home / "ran").exists())
    assert os.listdir(marks) == []
