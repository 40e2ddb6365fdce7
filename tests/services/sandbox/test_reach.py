"""What a sandbox can reach, tried against stand-ins that the tests make."""

import json
import os
import shutil
import socket
import sys
from contextlib import suppress

import pytest

from tests.support.clients import Refusal
from tests.support.daemon import eventually

# Prints, for each argument, what could be done with it.
PROBE = """
import json, os, socket, sys
def attempt(path):
    if path.endswith(".sock"):
        return "connect" if socket.socket(socket.AF_UNIX).connect_ex(path) == 0 else "no"
    try:
        content = os.listdir(path) if os.path.isdir(path) else open(path).read()
    except OSError:
        return "no"
    return "write" if os.access(path, os.W_OK) else "read" if content else "empty"
print(json.dumps({path: attempt(path) for path in sys.argv[1:]}))
"""


def put(path, content="content", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    path.chmod(mode)
    return path


def check_reach(daemon, expected, *options, cwd=None):
    """The same from `gatewayd run` and, without options, from a pane's exec."""
    expected = {str(path): access for path, access in expected.items()}
    argv = [sys.executable, "-c", PROBE, *expected]
    assert json.loads(daemon.cli("run", *options, "--", *argv, cwd=cwd).stdout) == expected
    if not options:
        nebula = daemon.nebula(daemon.grant("prober", cwd, replace=True))
        done = nebula.call("pane.exec", pane_id=nebula.new_pane(), argv=argv)
        assert json.loads(done["stdout"]) == expected


def test_what_is_out_of_reach(daemon):
    other = daemon.make_repository(daemon.base / "other")
    daemon.cli("workspace", "add", other)
    neighbour, status = daemon.grant("neighbour"), daemon.cli_json("status")
    daemon.nebula().new_pane()
    daemon.configure("")
    closed = [
        status["sockets"]["admin"],
        daemon.home / "run" / "tmux.sock",
        status["workspaces"][0]["ee_socket"],
        neighbour["ee"]["socket"],
        neighbour["control_socket"],
        os.path.dirname(neighbour["control_socket"]) + "/token",
        daemon.home / "state" / "state.db",
        daemon.home / "config.toml",
        status["log_file"],
        put(daemon.user_home / ".ssh" / "id_ed25519"),
        put(daemon.user_home / ".bashrc"),
        put(other / "file"),
        put(daemon.base / "in-tmp"),
        f"/proc/{status['pid']}/environ",
    ]
    assert all(map(os.path.exists, closed))
    check_reach(
        daemon,
        dict.fromkeys(closed, "no")
        | {status["sockets"]["nebula"]: "connect", put(daemon.workspace / "file"): "write"}
        | {"/etc/passwd": "read", "/etc/hosts": "read", daemon.user_home: "write"},
    )


def test_no_privilege_descriptor_or_stray_variable_gets_in(unstarted, shell):
    unstarted.env |= {"API_TOKEN": "sesame", "https_proxy": "http://me:sesame@127.0.0.1:9"}
    daemon = unstarted.start()
    put(daemon.workspace / ".env", "sesame")
    script = """
        cat /proc/*/environ /proc/*/cmdline /etc/shadow; umount .env; cat .env
        grep CapEff /proc/self/status; echo fds $(ls /proc/self/fd); ls -l /proc/1/fd/
    """
    nebula = daemon.nebula(grant := daemon.grant())
    pane = nebula.new_pane()
    put(daemon.workspace / "script", script)
    nebula.call("pane.run", pane_id=pane, command="bash script > out 2>&1")
    for shown in (shell("bash script", status=None).stdout, (daemon.workspace / "out").read_text()):
        assert "sesame" not in shown
        assert "root:" not in shown
        assert "CapEff:\t0000000000000000" in shown
        assert "fds 0 1 2 3\n" in shown
        assert f"-> {daemon.workspace}/.git" not in shown
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
            assert grant["nebula"]["token"].encode() not in file.read()


def test_toolchains_work_without_the_credentials_beside_them(unstarted, shell):
    home = unstarted.user_home
    put(home / ".cargo/bin/cargo-like", "#!/bin/sh\ncat ~/.rustup/version", 0o755)
    put(home / ".rustup/version", "rust ")
    put(home / "node/bin/node-like", '#!/bin/sh\ncat "${0%/*}/../lib/version"', 0o755)
    put(home / "node/lib/version", "node ")
    tool = put(home / ".local/share/uv/tools/t/bin/tool", "#!/bin/sh\necho tool", 0o755)
    (home / ".local/bin").mkdir()
    (home / ".local/bin/tool").symlink_to(tool)
    beside = [
        ".cargo/credentials.toml",
        "node/etc/credentials",
        ".local/share/uv/credentials/c",
        ".netrc",
    ]
    unstarted.env["PATH"] += f":{home}/.cargo/bin:{home}/node/bin:{home}/.local/bin:{home}"
    daemon = unstarted.start()
    expected = {put(home / name): "no" for name in beside} | {tool: "read"}
    assert shell("cargo-like; node-like; tool").stdout == "rust node tool\n"
    check_reach(daemon, expected)


def test_home_persists_and_tmp_is_shared_only_within_the_grant(daemon, shell):
    shell("mkdir ~/.cache; echo kept > ~/.cache/package; touch /tmp/scratch")
    assert shell("cat ~/.cache/package; test ! -e /tmp/scratch").stdout == "kept\n"
    assert eventually(lambda: not any(daemon.home.glob("cache/tmp/*")))
    shell("test ! -e ~/.cache", "--name", "another")
    shell("test ! -e ~/.cache", "--write", "src")
    assert not (daemon.user_home / ".cache").exists()
    nebula = daemon.nebula(daemon.grant())
    pane = nebula.new_pane()
    nebula.call("pane.run", pane_id=pane, command="mkdir /tmp/d; cd /tmp/d; echo same > f")
    assert nebula.call("pane.exec", pane_id=pane, argv=["cat", "f"])["stdout"] == "same\n"
    assert nebula.call("pane.procs", pane_id=pane)["processes"][0]["display_name"] == "bash"
    with pytest.raises(Refusal, match="exec_spawn_failed"):
        nebula.call("pane.exec", pane_id=pane, argv=["no-such-program"])
    nebula.call("pane.close", pane_id=pane)


def test_a_profile_adds_mounts_and_variables_and_cuts_the_network(unstarted, shell):
    data, out = put(unstarted.user_home / "data/f"), put(unstarted.base / "out/f")
    unstarted.env["WANTED"] = "passed"
    unstarted.configure(f"""
        [profiles.offline]
        network = false
        mounts = ["~/data"]
        writable_mounts = ["{out.parent}"]
        pass_env = ["WANT*"]
        env = {{ SET = "set" }}
    """)
    daemon = unstarted.start()
    check_reach(daemon, {data: "read", out: "write"}, "--profile", "offline")
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"echo $WANTED $SET; exec 3<>/dev/tcp/localhost/{server.getsockname()[1]}"
        assert shell(connect).stdout == "\n"
        assert shell(connect, "--profile", "offline", status=1).stdout == "passed set\n"
    plan = daemon.cli_json("run", "--dry-run", "--profile", "offline")
    assert not plan["network"]
    assert {"access": "write", "path": str(out.parent), "private": False} in plan["mounts"]
    assert [grant["name"] for grant in daemon.cli_json("status")["grants"]] == ["owner"]


def test_scopes_become_mounts(daemon, shell):
    ws = daemon.workspace
    src, docs, top = put(ws / "src/a"), put(ws / "docs/a"), put(ws / "top")
    check_reach(daemon, {src: "write", docs: "read", ws / ".git/HEAD": "read"}, "--write", "src/**")
    check_reach(daemon, {src: "write", docs: "no", top: "no", ws: "read"}, "--read", "src")
    (ws / "link").symlink_to(put(daemon.base / "outside/f").parent)
    check_reach(daemon, {ws / "link/f": "no"}, "--read", "link/**")
    assert "whole folders" in shell("true", "--write", "**/*.py", status=1).stderr
    assert "may not use terminal" in shell("true", "--profile", "reviewer", status=1).stderr
    with pytest.raises(Refusal, match="globs_not_subtrees"):
        daemon.nebula(daemon.grant(read=["**", "!docs"])).call("tab.new")


def test_protected_paths_in_a_shell(daemon, shell):
    ws = daemon.workspace
    tracked = put(ws / "tests/fixture.key")
    daemon.git("add", ".")
    key = "-----BEGIN PRIVATE KEY-----"
    masked = [put(ws / ".env"), put(ws / "conf/.env.local"), put(ws / "a.pem", key)]
    open_ = [tracked, put(ws / ".env.example"), put(ws / "ca.pem")]
    read_only = [put(ws / ".claude/settings.json"), put(ws / ".mcp.json"), ws / ".git/config"]
    before = sorted(ws.rglob("*"))
    check_reach(
        daemon,
        dict.fromkeys(masked, "empty")
        | dict.fromkeys(open_, "write")
        | dict.fromkeys(read_only, "read"),
    )
    assert sorted(ws.rglob("*")) == before

    shell("git add -A && git commit -qm all")
    assert ".env\n" not in daemon.git("ls-files")
    shell("! git add -f .env")
    secret = (ws / ".env").read_text()
    (ws / ".env").write_text("")
    daemon.git("add", "-f", ".env")
    daemon.git("commit", "-qm", "Tracked, but only as an empty file")
    (ws / ".env").write_text(secret)
    assert shell("cat .env; git status -s").stdout == ""

    nebula = daemon.nebula(daemon.grant())
    pane = nebula.new_pane()
    nebula.call("pane.run", pane_id=pane, command="true")
    (ws / "conf").rename(ws / "moved")
    done = nebula.call("pane.exec", pane_id=pane, argv=["cat", "moved/.env.local"])
    assert (done["stdout"], done["exit_code"], (ws / "conf").exists()) == ("", 0, False)


def test_a_protected_path_cannot_be_carried_out_of_the_next_search(daemon, shell):
    ws = daemon.workspace
    secret, settings = put(ws / "apps/web/.env", "sesame"), put(ws / "lib/.claude/settings.json")
    put(ws / "apps/web/code")
    shell("""
        ! mv apps node_modules && ! mv apps/web apps/node_modules && ! mv lib old &&
        git add apps/web/code && git mv apps/web/code code && test -z "$(ls -A /.pinned)" &&
        chmod 100 apps/web
    """)
    assert shell("chmod 700 apps/web; cat apps/web/.env", status=None).stdout == ""
    secret.parent.chmod(0o700)
    assert (secret.read_text(), settings.exists()) == ("sesame", True)


def test_no_further_user_namespace_can_be_made(daemon, shell):
    assert "unshare failed" in shell("unshare --user true", status=1).stderr


def test_gatewayds_own_directories_are_hidden_inside_a_workspace(unstarted):
    unstarted.home = unstarted.workspace / "in" / "gw"
    unstarted.env["GATEWAYD_HOME"] = str(unstarted.home)
    daemon = unstarted.start()
    check_reach(daemon, {daemon.home / "run/admin.sock": "no", daemon.home / "state/lock": "no"})
    daemon.cli("run", "--", "mv", "in", "out", status=1)


def test_without_a_working_sandbox_nothing_runs_bare(unstarted, shell):
    fake = put(unstarted.base / "bin/bwrap", "#!/bin/sh\necho 'No permissions' >&2; exit 1", 0o755)
    for name in ("bash", "env", "tmux", "git"):
        (fake.parent / name).symlink_to(shutil.which(name))
    unstarted.env["PATH"] = str(fake.parent)
    daemon = unstarted.start()
    assert "user namespaces" in shell(": > ran", status=1).stderr
    fake.unlink()
    with pytest.raises(Refusal, match=r"sandbox_unavailable.*install bubblewrap"):
        daemon.nebula(daemon.grant()).call("tab.new")
    assert not (daemon.workspace / "ran").exists()
