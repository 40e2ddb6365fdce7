"""Toolchains, settings and dotfiles are the same inside as outside."""

import os
import shutil
import subprocess

import pytest

from gateway.services.sandbox.host_view import MAX_MASKS
from gateway.system import toolchains
from tests.support.agents import SCRIPTED_CLAUDE
from tests.support.toolchains import link, program, put


@pytest.fixture
def home(unstarted):
    return unstarted.user_home


def as_claude(daemon, script, **options):
    program(daemon.user_home / ".local/bin/claude", SCRIPTED_CLAUDE)
    env = daemon.env | {"PATH": f"{daemon.user_home}/.local/bin:{daemon.env['PATH']}"}
    return daemon.cli("run", "--", "claude", script, env=env, **options)


def test_layouts_that_need_more_than_bin_and_lib(unstarted, shell, home):
    jdk, go, brew, conda = home / "sdk/jdk", home / "sdk/go", home / "brew", home / "conda"
    program(jdk / "bin/java", f"cat {jdk}/conf/java.security")
    put(jdk / "conf/java.security", "jdk ")
    put(jdk / "lib/modules")
    put(jdk / "release")
    program(go / "bin/go", f"cat {go}/src/fmt")
    put(go / "src/fmt", "go ")
    put(go / "pkg/tool/compile")
    put(go / "VERSION")
    program(home / "go/bin/lint", "")
    put(home / "go/src/private-project")
    program(brew / "Cellar/jq/1/bin/brewed", f"cat {brew}/opt/library/lib/name")
    put(brew / "Cellar/library/2/lib/name", "brew ")
    link(brew / "opt/library", "../Cellar/library/2")
    link(brew / "bin/brewed", "../Cellar/jq/1/bin/brewed")
    link(home / "bin/brewed", brew / "bin/brewed")
    put(brew / "etc/my.cnf")
    program(conda / "condabin/conda", f"{conda}/envs/inactive/bin/python")
    program(conda / "envs/inactive/bin/python", "printf 'conda '")
    put(conda / "conda-meta/history")
    put(conda / "notes")
    program(home / "pythons/3/bin/python3", "printf pipx")
    link(home / "venvs/tool/bin/python", home / "pythons/3/bin/python3")
    put(home / "venvs/tool/pyvenv.cfg")
    link(home / "bin/tool", program(home / "venvs/tool/bin/tool", "~/venvs/tool/bin/python"))
    unstarted.env |= {"JAVA_HOME": str(jdk), "GOROOT": str(go)}
    unstarted.env["PATH"] += f":{home}/bin:{home}/go/bin:{conda}/condabin"
    unstarted.start()
    done = shell("$JAVA_HOME/bin/java; $GOROOT/bin/go; brewed; conda; tool")
    assert (done.stdout, done.stderr) == ("jdk go brew conda pipx", "")
    assert shell("ls -d ~/go/src ~/brew/etc ~/conda/notes", status=2).stdout == ""


def test_a_program_that_is_a_symlink_into_another_prefix(tmp_path):
    program(tmp_path / "real/bin/git", "")
    put(tmp_path / "real/libexec/git-core/git-fetch")
    put(tmp_path / "real/credentials")
    git = link(tmp_path / "links/bin/git", "../../real/bin/git")
    expected = {f"{tmp_path}/{path}" for path in ("links/bin", "real/bin", "real/libexec")}
    assert set(toolchains.for_path(str(git.parent), "/home/u", ())) == expected
    writable = [f"{tmp_path}/real"]
    assert toolchains.for_path(str(git.parent), "/home/u", writable) == [str(git.parent)]


def test_version_files_and_managers(unstarted, shell, home):
    root = unstarted.make_repository(put(home / "src/team/.nvmrc", "22\r\n").parent / "shop")
    chosen = put(home / "src/.tool-versions", "\ufeffruby 3.3.0 # for the team\n")
    link(home / ".tool-versions", put(home / "dotfiles/versions", "git-secret 0.5\n"))
    put(home / "nvm/alias/default", "20\n")
    program(home / "own-build/bin/python", "echo linked")
    put(home / "own-build/notes")
    link(home / ".pyenv/versions/own", home / "own-build")
    unstarted.env |= {"NVM_DIR": f"{home}/nvm", "ASDF_GO_VERSION": "1.22"}
    unstarted.start(cwd=root)
    script = (
        "cat ../.nvmrc ../../.tool-versions ~/.tool-versions $NVM_DIR/alias/default;"
        "echo $ASDF_GO_VERSION; ~/.pyenv/versions/own/bin/python; ls ~/own-build"
    )
    expected = "22\nruby 3.3.0\ngit-secret 0.5\n20\n1.22\nlinked\nbin\n"
    assert shell(script, cwd=root).stdout == expected
    chosen.unlink()
    shell("test ! -e ../../.tool-versions", cwd=root)


def test_a_virtual_environment_keeps_its_interpreter(unstarted, shell, home):
    python = home / "conda/envs/py/bin/python3"
    python.parent.mkdir(parents=True)
    shutil.copy("/usr/bin/python3", python)
    put(home / "conda/envs/py/notes")
    unstarted.start().cli("run", "--", "true")  # They are made after agents had the root.
    for venv in ("packages/api/.venv", home / "venvs/shop"):
        command = [python, "-m", "venv", "--without-pip", venv]
        subprocess.run(command, cwd=unstarted.workspace, check=True)
    link(unstarted.workspace / ".venv", home / "venvs/shop")
    ask = "bin/python -c 'import sys; print(sys.prefix != sys.base_prefix)'"
    done = shell(f"packages/api/.venv/{ask}; .venv/{ask}; ls ~/conda/envs/py")
    assert (done.stdout, done.stderr) == ("True\nTrue\nbin\n", "")


def test_an_active_environment_of_the_main_checkout_works_in_a_worktree(unstarted, shell):
    main, worktree = unstarted.workspace, unstarted.base / "ws-worktrees/w"
    unstarted.git("commit", "-q", "--allow-empty", "-m", "start")
    unstarted.git("worktree", "add", "-q", worktree)
    program(main / ".venv/bin/lint", f"cat {main}/.venv/lib64/rules {main}/.venv/lib/.env")
    put(main / ".venv/lib/rules", "rules")
    put(main / ".venv/lib/.env", "secret")
    link(main / ".venv/lib64", "lib")
    program(main / "scripts/deploy", "")
    unstarted.env["PATH"] += f":{main}/.venv/bin:{main}/scripts"
    unstarted.start()
    done = shell(f"lint; touch {main}/.venv/bin/x || ls {main}", cwd=worktree)
    assert done.stdout == "rules"
    assert f"'{main}/scripts' is not in the sandbox" in done.stderr


def test_programs_on_the_path_work_where_agents_can_write(unstarted, shell, home):
    dotfiles = unstarted.make_repository(home / "dotfiles")
    link(home / "bin/stowed", program(dotfiles / "bin/stowed", "echo stowed"))
    put(dotfiles / "bin/private")
    put(home / "apps/tool/lib/name", "tool\n")
    link(home / "out/bin/tool", program(home / "apps/tool/bin/tool", "cat ~/apps/tool/lib/name"))
    unstarted.env["PATH"] += f":{home}/bin:{home}/out/bin"
    unstarted.configure('[profiles.agent]\nwritable_mounts = ["~/out"]\n[profiles.other]')
    for profile in ("agent", "agent", "other"):
        unstarted.start("--workspace", unstarted.workspace, "--workspace", dotfiles)
        script = "stowed; tool; ls ~/dotfiles/bin; test ! -w ~/out/bin"
        done = shell(script, "--profile", profile)
        assert (done.stdout, done.stderr) == ("stowed\ntool\nstowed\n", "")
        unstarted.stop()


def test_registry_settings_come_without_tokens(unstarted, shell, home):
    certificate = put(home / "company/ca.crt", "-----BEGIN CERTIFICATE-----\n")
    settings = {
        ".npmrc": f"registry=https://npm.test/\n//npm.test/:_auth=HIDDEN\ncafile={certificate}",
        ".config/pip/pip.conf": "[global]\nindex-url = https://me:HIDDEN@pip.test/simple",
        ".cargo/config.toml": '[registries.a]\nindex = "https://cargo.test"\ntoken = "HIDDEN"',
        ".condarc": "channels:\n  - https://conda.test/t/HIDDEN/team".encode("utf-16"),
        ".config/uv/uv.toml": "not TOML: HIDDEN",
    }
    unstarted.start()
    shell("echo older > ~/.npmrc; mkdir ~/.condarc; ln -s /nowhere ~/.cargo")
    for name, content in settings.items():
        put(home / name, content)
    unstarted.env["PIP_EXTRA_INDEX_URL"] = "https://me:HIDDEN@extra.test/"
    done = shell(f"cd; cat {' '.join(settings)} {certificate}; env")
    assert "HIDDEN" not in done.stdout + done.stderr
    for kept in ("npm", "pip", "cargo", "conda", "extra"):
        assert f"https://{kept}.test" in done.stdout
    assert "BEGIN CERTIFICATE" in done.stdout
    assert "uv.toml' is not in the sandbox, because it could not be parsed" in done.stderr


def test_settings_beside_a_toolchain_come_without_tokens(unstarted, shell, home):
    node, conda = home / ".nvm/versions/node/v22", home / "conda"
    program(node / "bin/node", "")
    program(conda / "condabin/conda", "")
    put(node / "etc/npmrc", "fund=false\n//npm.test/:_authToken=HIDDEN\n")
    put(conda / ".condarc", "channels:\n- https://conda.test/t/HIDDEN/team\n")
    put(home / ".config/uv/uv.toml", "not TOML: HIDDEN")
    unstarted.env["PATH"] += f":{node}/bin:{conda}/condabin"
    unstarted.configure('[profiles.agent]\nmounts = ["~/.config/uv"]')
    unstarted.start()
    done = shell(f"cat {node}/etc/npmrc {conda}/.condarc ~/.config/uv/uv.toml")
    assert done.stdout == "fund=false\nchannels:\n- https://conda.test/team\n"


def test_equal_rights_share_caches_and_no_grant_can_spoil_a_launch(unstarted, shell, home):
    program(home / ".cargo/bin/cargo", "")
    put(home / ".cargo/registry/users-crate")
    put(home / ".local/share/mise/installs/node/22.0.0/bin/node", "node")
    unstarted.env["PATH"] += f":{home}/.cargo/bin"
    unstarted.configure("[profiles.larger]\nmax_processes = 5000\n[profiles.off]\nnetwork = false")
    unstarted.start()
    files = "$PIP_CACHE_DIR/f $GOMODCACHE/f $PRE_COMMIT_HOME/f ~/.cargo/registry/f"
    shell(f"for f in {files}; do mkdir -p $(dirname $f); echo kept > $f; done")
    assert shell(f"cat {files}", "--name", "b", "--profile", "larger").stdout == "kept\n" * 4
    for other in (["--profile", "off"], ["--write", "src/**"]):
        assert shell(f"cat {files}", *other, status=1).stdout == ""
    assert os.listdir(home / ".cargo/registry") == ["users-crate"]
    shell(f"cd ~/.local/share/mise; mv installs old; ln -s {home}/.cargo installs; chmod 0 .")
    assert shell("cat ~/.local/share/mise/installs/node/*/bin/*", "--name", "b").stdout == "node"
    assert sorted(os.listdir(home / ".cargo")) == ["bin", "registry"]


def test_a_profile_can_still_share_the_users_own(unstarted, shell, home):
    put(home / ".npmrc", "_authToken=chosen\n")
    put(home / ".cache/uv/f")
    put(home / ".local/share/other/f")
    mounts = 'mounts = ["~/.npmrc", "~/.local"]\nwritable_mounts = ["~/.cache/uv"]'
    unstarted.configure(f"[profiles.agent]\n{mounts}")
    unstarted.start()
    assert shell('cat ~/.npmrc; test -z "$UV_CACHE_DIR"').stdout == "_authToken=chosen\n"
    assert os.listdir(home / ".local/share") == ["other"]


@pytest.mark.parametrize("is_linked", [False, True], ids=["folder", "linked folder"])
def test_an_agents_state_may_be_symlinks(unstarted, home, is_linked):
    state, dotfiles = home / ("dotfiles/claude" if is_linked else ".claude"), home / "dotfiles"
    for name in ("settings.json", "CLAUDE.md", ".env", ".credentials.json", "skills/a/SKILL.md"):
        target = put(dotfiles / "files" / name, f"{name} ")
        link(state / name, os.path.relpath(target, (state / name).parent))
    link(state / "hooks", put(dotfiles / "hooks/stop", "stop ").parent)
    put(dotfiles / "hooks/.env", "secret")
    put(dotfiles / "files/bashrc", "private")
    link(home / ".claude.json", put(dotfiles / "claude.json", "{}"))
    if is_linked:
        link(home / ".claude", "dotfiles/claude")
    read = "cd ~/.claude; cat settings.json CLAUDE.md .env skills/a/* hooks/stop hooks/.env"
    expected = "settings.json CLAUDE.md .env skills/a/SKILL.md stop "
    unstarted.start()
    done = as_claude(unstarted, f"{read}; echo new | tee .credentials.json ../.claude.json >note")
    assert (done.stdout, done.stderr) == (expected, "")
    assert (dotfiles / "files/.credentials.json").read_text() == "new\n"
    assert (dotfiles / "claude.json").read_text() == "{}"
    assert not (state / "note").exists()
    unstarted.stop()
    unstarted.start()
    write = "for f in CLAUDE.md hooks/stop hooks/new; do echo x >> $f && echo wrote; done"
    assert as_claude(unstarted, f"{read}; {write}; find ~ -name bashrc").stdout == expected


def test_extra_mounts_follow_symlinks_and_mask_secrets(unstarted, shell, home):
    link(home / "docs", put(home / "disk/docs/guide", "guide ").parent)
    link(home / "disk/docs/style", "../shared/style")
    put(home / "disk/shared/style", "style ")
    link(home / "disk/docs/leak", put(home / "disk/shared/.env", "secret"))
    for secret in ("disk/docs/deep/.env", "out/app/.aws/credentials", ".aws/credentials"):
        put(home / secret, "secret")
    put(home / "disk/docs/server.pem", "-----BEGIN PRIVATE KEY-----")
    put(home / "disk/docs/.ssh/config", "secret")
    put(home / "disk/docs/ca.pem", "bundle ")
    put(home / ".netrc", "named")
    mounts = 'mounts = ["~/docs", "~/.aws", "~/.netrc"]\nwritable_mounts = ["~/out"]'
    unstarted.configure(f"[profiles.agent]\n{mounts}")
    unstarted.start()
    done = shell(
        "cd ~/docs; cat guide style ca.pem leak deep/.env server.pem .ssh/config;"
        "cd; mv out/app/.aws out/app/plain; mv out/app out/node_modules;"
        "cat .aws/* out/app/.aws/* .netrc; touch out/app/new"
    )
    assert done.stdout == "guide style bundle named"
    assert "shared/.env' is not in the sandbox, because it is a secret" in done.stderr
    assert (home / "out/app/.aws/credentials").read_text() == "secret"
    assert (home / "out/app/new").exists()


def test_a_mount_with_too_many_secrets_hides_their_folder(unstarted, shell, home):
    for number in range(MAX_MASKS + 1):
        put(home / f"data/keys/{number}.key", "secret")
    put(home / "data/table", "table")
    unstarted.configure('[profiles.agent]\nmounts = ["~/data"]')
    unstarted.start()
    done = shell("cat ~/data/table; ls ~/data/keys")
    assert done.stdout == "table"
    assert "data/keys/' has too many secrets" in done.stderr
