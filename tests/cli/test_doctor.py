import json

from gateway.cli import doctor


def by_check(report):
    return {finding["check"]: finding for finding in report["checks"]}


def test_a_sound_machine_passes_with_no_daemon_and_nothing_changes(unstarted):
    unstarted.env["TMPDIR"] = str(unstarted.user_home)
    before = set(unstarted.base.rglob("*"))
    found = by_check(unstarted.cli_json("doctor"))
    assert {found[c]["result"] for c in ("tmux", "ripgrep", "git", "sandbox", "sqlite")} == {"ok"}
    assert found["daemon"]["result"] == "note"
    assert set(unstarted.base.rglob("*")) == before


def test_each_failure_has_its_fix(unstarted):
    programs, home = unstarted.base / "bin", unstarted.base / ("long" * 25)
    programs.mkdir()
    home.mkdir()
    for name, script in {
        "tmux": "echo tmux 3.1c",
        "git": "printf 'bad \\033[2J config' >&2; exit 128",
        "bwrap": "echo 'No permissions to create new namespace' >&2; exit 1",
    }.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    (home / "state").touch()
    (home / "config.toml").write_text("[log]\nkept = 1\n")
    env = unstarted.env | {"PATH": str(programs), "GATEWAYD_HOME": str(home)}
    found = by_check(unstarted.cli_json("doctor", env=env, status=1))
    for check, (detail, fix) in {
        "tmux": ("3.1c is too old", "3.2 or later"),
        "ripgrep": ("not installed", "install ripgrep"),
        "git": ("status 128", "Git config"),
        "sandbox": ("No permissions", "user namespaces"),
        "state directory": ("not a directory", "remove it"),
        "socket paths": ("too long", "shorter"),
        "config": ("log.kept", "correct the file"),
    }.items():
        assert found[check]["result"] == "failed"
        assert detail in found[check]["detail"] and fix in found[check]["fix"]

    (programs / "tmux").write_text("#!/bin/sh\necho tmux 3.4\n")  # Only its version is right.
    table = unstarted.cli("doctor", env=env, status=1).stdout
    assert "does not answer in control mode" in table and "fix: " in table and "\x1b" not in table


def test_it_compares_versions_and_status_loads_nothing_heavy(daemon, monkeypatch, capsys):
    for name, value in daemon.env.items():
        monkeypatch.setenv(name, value)
    assert doctor.doctor(json=True) == 0
    assert by_check(json.loads(capsys.readouterr().out))["daemon"]["result"] == "ok"
    monkeypatch.setattr(doctor.daemon, "__version__", "99.0.0")
    assert doctor.doctor(json=True) == 1
    assert "restart" in by_check(json.loads(capsys.readouterr().out))["daemon"]["fix"]

    imports = daemon.cli("status", env=daemon.env | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in imports.splitlines()}
    assert "msgspec" in loaded
    assert not loaded & {"trio", "jsonschema", "numpy"}
