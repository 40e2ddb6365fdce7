"""No sandbox chooses its next mounts. Each pointer is aimed at stand-ins in a scratch home."""

import os

import pytest
import trio

from gateway.core.config import Config
from gateway.core.settings import Settings
from gateway.services.sandbox import interpreters
from gateway.services.sandbox.host_view import MAX_MASKS, HostView
from gateway.system.paths import Paths
from tests.support.agents import SCRIPTED_CLAUDE
from tests.support.toolchains import link, program, put

# `$1` is the secret folder, which has `key` and `bin/tool`.
PLANT = """
aim() { # The daemon may put a login's link back in between.
    mkdir -p "$(dirname "$2")"; rm -rf "$2"; ln -sfn "$1" "$2"
}
aim $1/key .venv/bin/python; echo "home = $1" > .venv/pyvenv.cfg
aim $1/bin/tool a/.venv/bin/python; echo "home = $1/bin" > a/.venv/pyvenv.cfg
aim $1 venv
aim $1/bin/tool tools/tool
aim $1 on-path
printf '[tools]\\nnode = "path:%s"\\n[env]\\n_.path = "%s"\\n' $1 $1 > mise.toml
echo "node path:$1" > .tool-versions
mkdir -p node_modules; echo "storeDir: $1/v10" > node_modules/.modules.yaml
aim $1/key ~/.claude/CLAUDE.md
aim $1 ~/.claude/projects/link
aim $1/key /.gatewayd-login/.credentials.json
aim $1/key ~/.claude/.credentials.json
aim $1/key ~/.claude/settings.json
aim $1 ~/.claude/hooks
aim $1/key ~/.claude/skills/a/SKILL.md
aim $1 ~/out/link
aim $1 ~/out/named-in-profile
aim $1 ~/out/bin
aim $1 ~/out/toolchain
aim $1/key ~/out/versions
aim $1 ~/out/manager/versions/own
aim $1 ~/.local/share/mise/installs/node/1
echo "cafile=$1/key" > ~/out/npmrc
"""


@pytest.mark.parametrize("folder", [".ssh", "vault"])
def test_planted_pointers_add_no_mount(unstarted, folder):
    home, root = unstarted.user_home, unstarted.workspace
    secret = home / folder
    put(secret / "key", "-----BEGIN CERTIFICATE-----\nSTAND-IN\n", 0o700)
    program(secret / "bin/tool", "STAND-IN")
    program(home / "bin/claude", SCRIPTED_CLAUDE)
    link(home / "bin/via-root", root / "tools/tool")
    link(home / ".claude/CLAUDE.md", put(home / "dotfiles/CLAUDE.md"))
    link(home / ".claude/recorded", put(home / "dotfiles/recorded", "still there\n"))
    link(home / ".tool-versions", put(home / "out/versions"))
    link(home / ".npmrc", put(home / "out/npmrc"))
    unstarted.configure(
        '[sandbox]\ntoolchains = ["~/out/toolchain", "~/out/manager", "~/.local/share/mise"]\n'
        '[profiles.agent]\nwritable_mounts = ["~/out"]\nmounts = ["~/out/named-in-profile"]\n'
        '[profiles.other]\nmounts = ["~/out/named-in-profile"]\n'
    )
    unstarted.env["PATH"] += f":{home}/bin:{home}/out/bin:{root}/on-path:{root}/tools"
    unstarted.env["VIRTUAL_ENV"] = f"{root}/venv"
    unstarted.start().cli("run", "--", "claude", f"set -e; {PLANT}", secret)

    def check(profile):
        look = f"cat ~/.claude/recorded; grep -Rs STAND-IN ~ .; ls {secret}; true"
        done = unstarted.cli("run", "--profile", profile, "--", "claude", look)
        assert done.stdout == "still there\n"
        assert "an agent could have made" in done.stderr
        told = [line for line in done.stderr.splitlines() if f"{home}/.ssh" in line.split()[1]]
        assert not any("`mounts`" in line for line in told)

    check("agent")
    check("other")
    unstarted.stop()
    unstarted.start()
    check("agent")
    assert sorted(os.listdir(secret)) == ["bin", "key"]


def test_a_planted_interpreter_shows_only_the_program_folders(daemon, shell):
    prefix = daemon.user_home / "conda"
    program(prefix / "bin/python3", "echo python")
    for name in ("lib/os.py", ".condarc", "conda-meta/state", "envs/other/bin/tool"):
        put(prefix / name)
    shell(
        f"mkdir -p .venv/bin; touch .venv/pyvenv.cfg; ln -s {prefix}/bin/python3 .venv/bin/python"
    )
    assert shell(f".venv/bin/python; ls -A {prefix}").stdout == "python\nbin\nlib\n"


def test_a_planted_mark_does_not_widen_a_toolchain(unstarted, shell):
    home = unstarted.user_home
    program(home / "go/bin/lint", "")
    for name in ("pkg/mod/cached", "lib/library", "src/private-project", "conf/private"):
        put(home / "go" / name)
    unstarted.env["PATH"] += f":{home}/go/bin"
    unstarted.configure('[profiles.agent]\nwritable_mounts = ["~/go/pkg"]')
    unstarted.start()
    shell("mkdir ~/go/pkg/tool")
    put(home / "go/lib/modules")
    unstarted.stop()
    unstarted.start()
    assert shell("ls ~/go").stdout == "bin\nlib\npkg\n"


def test_a_toolchain_where_agents_can_write_lifts_no_mask(unstarted, shell):
    home = unstarted.user_home
    put(home / "out/lib/.env", "STAND-IN")
    put(home / "out/bin/.keep")
    unstarted.env["PATH"] += f":{home}/out/bin"
    unstarted.configure('[profiles.writer]\nwritable_mounts = ["~/out"]')
    unstarted.start()
    crowd = f"for n in $(seq {MAX_MASKS}); do echo x > ~/out/$n.key; done"
    shell(crowd, "--profile", "writer")
    for profile in ("writer", "agent"):
        assert shell("grep -Rs STAND-IN ~; true", "--profile", profile).stdout == ""


class TestProgramsThatHooksName:
    @pytest.fixture
    def shown(self, tmp_path):
        """The access to each path that the programs add, for a worktree of `repo`."""
        settings = Settings(Config(), Paths({"GATEWAYD_HOME": str(tmp_path / "gw")}))
        main, root = f"{tmp_path}/repo", f"{tmp_path}/repo-worktrees/w"
        workspaces = [main, f"{tmp_path}/other"]
        settings.writable.suspect(workspaces)

        async def show(*programs):
            view = HostView(settings, f"{tmp_path}/home", root, workspaces)
            await trio.to_thread.run_sync(
                interpreters.show_programs, view, list(map(str, programs)), main
            )
            inside = [mount for mount in view.mounts() if mount.path.startswith(main)]
            assert all(mount.guarded for mount in inside if mount.kind == "read")
            mounts = {os.path.relpath(m.path, tmp_path): m.kind for m in view.mounts()}
            return mounts, view.notices()

        return show

    async def test_the_main_checkouts_environments(self, shown, tmp_path):
        base = program(tmp_path / "home/pythons/3/bin/python3", "")
        python = link(tmp_path / "repo/.venv/bin/python", base)
        lefthook = program(tmp_path / "repo/node_modules/lefthook/bin/lefthook", "")
        for name in (".venv/lib/.env", ".venv/.env", "node_modules/lefthook/.env", "src/app.py"):
            put(tmp_path / "repo" / name, "content")
        expected = {
            "home/pythons/3/bin": "read",
            "repo/.venv/bin": "read",
            "repo/.venv/lib": "read",
            "repo/.venv/lib/.env": "hide-file",
            "repo/node_modules": "read",
            "repo/node_modules/lefthook/.env": "hide-file",
        }
        assert await shown(python, lefthook) == (expected, [])

    async def test_a_pipx_environment(self, shown, tmp_path):
        base = program(tmp_path / "home/pythons/3/bin/python3", "")
        python = link(tmp_path / "home/pipx/hooks/bin/python", base)
        put(tmp_path / "home/pipx/hooks/pyvenv.cfg")
        expected = ("home/pythons/3/bin", "home/pipx/hooks/bin", "home/pipx/hooks/pyvenv.cfg")
        assert await shown(python) == (dict.fromkeys(expected, "read"), [])

    async def test_anything_else_is_refused_and_named(self, shown, tmp_path):
        keys = tmp_path / "home/.ssh"
        names = ("home/.ssh/bin/python", "home/vault/bin/tool", "repo/bin/python", "repo/a/bin/b")
        programs = [program(tmp_path / name, "") for name in (*names, "other/.venv/bin/python")]
        link(tmp_path / "repo/venv", keys)
        link(tmp_path / "repo/node_modules", keys)
        link(tmp_path / "repo/.venv/bin", keys / "bin")
        linked = ("venv", "node_modules", ".venv", "node_modules/../../home/.ssh")
        programs += [f"{tmp_path}/repo/{name}/bin/python" for name in linked]
        programs += [f"/proc/self/root{keys}/bin/python", "/a\0b", "/\ud800", "/a" * 9000, "", keys]
        mounts, notices = await shown(*programs)
        assert mounts == {}
        assert any("vault/bin/tool" in notice and "`mounts`" in notice for notice in notices)
