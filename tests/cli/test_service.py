import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from gateway import __version__
from gateway.cli.service import UNIT
from gateway.core.config import Config
from gateway.core.config_file import load_config
from tests.support.clients import Refusal
from tests.support.daemon import eventually

CONF = Path(__file__).parents[2] / "conf"


def test_start_and_restart_keep_options_and_panes(unstarted):
    daemon = unstarted
    daemon.configure("[log]\nkeep = 0")
    assert "log.keep" in daemon.cli("start", status=1).stderr
    daemon.configure("")
    try:
        daemon.cli("start", "--nebula-tcp")
        first = daemon.cli_json("status")
        pane = daemon.cli("pane", "new").stdout.strip()
        daemon.cli("start", cwd=daemon.make_repository(daemon.base / "other"))
        daemon.configure("mistake")
        daemon.cli("restart", status=1)
        assert daemon.cli_json("status")["pid"] == first["pid"]
        daemon.configure("")
        daemon.cli("restart")
        second = daemon.cli_json("status")
        assert second["pid"] != first["pid"]
        assert ["nebula_port_file" in workspace for workspace in second["workspaces"]] == [
            True,
            True,
        ]
        daemon.cli("pane", "run", pane, "true")

        daemon.grant("a"), daemon.grant("b", daemon.base / "other")
        assert [revoked["name"] for revoked in daemon.cli_json("revoke", "--all")] == ["a", "b"]
        assert [grant["name"] for grant in daemon.cli_json("grants")] == ["owner", "owner"]
        daemon.grant("a"), daemon.grant("b", daemon.base / "other")
        (only,) = daemon.cli_json("revoke", "--all", "--workspace", ".")
        assert only["name"] == "a"
    finally:
        daemon.cli("stop")


def test_a_reload_applies_a_good_file_and_keeps_the_old_config_for_a_bad_one(daemon):
    (daemon.workspace / "notes").touch()
    pi = daemon.pi()
    for toml, event in (
        ('protected.secrets = ["notes"]', "config.reloaded"),
        ("x = 1", "config.rejected"),
    ):
        daemon.configure(toml)
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda event=event: daemon.events(event=event))
        with pytest.raises(Refusal, match="protected_path"):
            pi.call("read", path="notes")
    assert "x: unknown key" in daemon.cli("config", "check", status=1).stderr


def test_commands_check_the_file_that_the_daemon_reads(unstarted):
    file, usual = unstarted.base / "other.toml", unstarted.home / "config.toml"
    usual.symlink_to("moved-away")
    assert "No such file" in unstarted.cli("config", "check", status=1).stderr
    file.write_text("log.keep = 3")
    daemon = unstarted.start("--config", file)
    assert daemon.cli_json("config", "show")["log"]["keep"] == 3
    file.write_text("mistake = 1")
    assert "mistake: unknown key" in daemon.cli("config", "check", status=1).stderr


def test_a_misspelt_agent_kind_is_pointed_out(unstarted):
    unstarted.configure('profiles.x.agent_kinds = ["pi", "cladue"]')
    (warning,) = unstarted.cli("config", "check").stderr.splitlines()
    assert "profiles.x.agent_kinds: 'cladue' allows nothing" in warning and "claude" in warning


def test_the_daemon_can_be_stopped_from_a_deleted_directory(daemon):
    (gone := daemon.workspace / "gone").mkdir()
    script = 'rmdir "$PWD"; gatewayd grant a; gatewayd stop'
    done = subprocess.run(["sh", "-c", script], cwd=gone, env=daemon.env, capture_output=True)
    assert b"no longer exists" in done.stderr and b"stopped" in done.stdout


def test_the_sockets_come_back_when_their_directory_is_deleted(daemon):
    nebula = daemon.nebula(daemon.grant())
    pane = nebula.new_pane()
    nebula.call("pane.run", pane_id=pane, command="true")
    shutil.rmtree(daemon.home / "run", ignore_errors=True)  # It is being restored.
    eventually(lambda: daemon.events(event="sockets.restored"))
    assert nebula.call("pane.exec", pane_id=pane, argv=["gatewayd", "status"])["success"]
    eventually(lambda: daemon.tmux("list-panes"))

    # As a slow cleaner leaves it: the admin socket is back already, and the others go later.
    shutil.rmtree(daemon.home / "run" / "api", ignore_errors=True)  # It is being restored.
    (daemon.home / "run" / "tmux.sock").unlink()
    eventually(lambda: daemon.tmux("list-panes"))  # It is restored last.
    assert pane in nebula.panes()


def test_the_shown_and_the_commented_config_are_the_defaults(unstarted):
    commented = re.sub(r"(?m)^#(?=\w)", "", (CONF / "config.toml").read_text())
    for toml in (unstarted.cli("config", "show").stdout, commented):
        unstarted.configure(toml)
        assert load_config(unstarted.home / "config.toml") == Config()


def test_the_unit_spares_the_panes(unstarted):
    unstarted.env["PATH"] += ':/100% "odd"'
    unstarted.cli("service", "install")
    file = unstarted.user_home / ".config/systemd/user/gatewayd.service"
    unit = file.read_text()
    assert "\nKillMode=process\n" in unit
    assert r':/100%% \"odd\""' in unit
    assert "kept" not in unstarted.cli("service", "install").stdout
    unstarted.env["GATEWAYD_HOME"] = "../elsewhere"
    assert "kept the earlier unit" in unstarted.cli("service", "install").stdout
    assert file.with_suffix(".service.bak").read_text() == unit
    assert f"GATEWAYD_HOME={unstarted.base}/elsewhere" in file.read_text()
    shipped = UNIT.format(command="%h/.local/bin/gatewayd", environment="")
    assert (CONF / "gatewayd.service").read_text().endswith(shipped)


def test_version_completion_and_mistakes(unstarted):
    assert unstarted.cli("--version").stdout.strip() == __version__
    script = unstarted.cli("completion", "bash").stdout
    assert "--denied" in script
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert "not running" in unstarted.cli("grant", "a", status=1).stderr
    assert "--help" in unstarted.cli("grant", status=2).stderr
    assert "did you mean `status`" in unstarted.cli("stauts", status=2).stderr
