"""The user's Git configuration inside, and the tools that hang on it."""

from pathlib import Path

import pytest

from gateway.services.repo import config_entries
from gateway.services.repo.config_entries import Entry
from tests.support.checkouts import commit, fork, sh
from tests.support.daemon import eventually
from tests.support.needs import need_tool, with_tool


@pytest.fixture(params=["main", "tree"])
def either(request):
    return request.getfixturevalue(request.param)


def test_the_effective_settings_come_in(either):
    either.outside(
        "mkdir -p ~/dotfiles ~/.config/git; mv ~/.gitconfig ~/dotfiles/git;"
        " ln -s dotfiles/git ~/.gitconfig;"
        "printf '[user]\\r\\n\\temail = work@example.invalid\\r\\n' > ~/dotfiles/work;"
        f"git config --global includeIf.gitdir:{either.daemon.workspace}/.path '~/dotfiles/work';"
        "git config --global includeIf.gitdir:/other/.path '~/dotfiles/other';"
        "git config -f ~/dotfiles/other user.email other@example.invalid;"
        "git config --global alias.hi '!echo \"a\\b\"; echo c';"
        " git config --global some.new.key 'é #;';"
        "echo '*.private' > ~/.config/git/ignore; echo '*.txt eol=crlf' > ~/attributes;"
        "git config --global core.attributesFile '~/attributes'; touch a.private"
    )
    script = (
        "git config user.email; git hi; git config some.new.key; git status -s;"
        " git check-attr eol a.txt"
    )
    assert either.run(script).stdout == either.outside(script)
    assert "work@" in either.outside(script)


def test_a_path_may_start_at_gits_own_prefix(either):
    either.outside(
        "git config -f ~/work user.email work@example.invalid;"
        ' git config --global include.path "%(prefix)/$HOME/work"'
    )
    assert either.run("git config user.email").stdout == "work@example.invalid\n"


def test_credentials_stay_out(main, tree):
    for scope in ("--global", "--local"):
        main.outside(
            f"git config {scope} credential.helper 'store SECRET';"
            f" git config {scope} github.token SECRET;"
            f"git config {scope} http.https://h.invalid.extraHeader 'Authorization: SECRET';"
            f"git config {scope} url.https://SECRET@h.invalid/.insteadOf h:;"
            f"git config {scope} remote.r.url https://me:SECRET@h.invalid/r"
        )
    for checkout in (tree, main):
        listed = checkout.run("git config --list; cat $(git rev-parse --git-path config)").stdout
        assert "SECRET" not in listed
        assert "remote.r.url=https://h.invalid/r" in listed


def test_a_running_sandbox_follows_the_config_without_its_credentials(main):
    main.outside("git remote add r https://me:SECRET@h.invalid/first")
    main.open()
    for url in ("me:SECRET@h.invalid/second", "h.invalid/third", "SECRET@h.invalid/fourth"):
        main.outside(f"git remote set-url r https://{url}")
        shown = f"test ! -w .git/config && grep -q https://{url.split('@')[-1]} .git/config"
        eventually(lambda shown=shown: main.typed(shown) == 0)
        assert main.typed("grep SECRET .git/config") == 1


@pytest.mark.parametrize("url", ["ssh://git@h.invalid/r", "git@h.invalid:r", "/srv/a@b/r"])
def test_a_user_name_for_ssh_is_no_credential(url):
    assert config_entries.without_credentials([Entry("remote.r.url", url)])[0].value == url


@pytest.mark.parametrize("scope", ["--global", "--local"])
def test_commits_are_unsigned_and_that_is_said_once(either, scope):
    either.outside(f"for key in commit.gpgSign tag.gpgSign; do git config {scope} $key true; done")
    assert "unsigned" in either.run(f"{commit('a')}; git tag -m v v1").stderr
    assert either.run(commit("b")).stderr == ""


def test_a_mask_cannot_be_committed(either):
    either.outside("echo secret > .env; echo '!.env' > .gitignore; echo '*.log' > ~/ignored")
    either.outside("git config core.excludesFile ~/ignored; touch a.log")
    assert ".env is a secret that is masked" in either.run("! git add -f .env; ! git add -A").stderr
    either.run("rm .gitignore; echo x > new; git add -A; git commit -qm all")
    assert either.outside("git ls-files") == "first\nnew\n"


def test_hooks_run_from_wherever_they_are(main, either):
    main.outside(
        "mkdir ~/hooks; printf '#!/bin/sh\\necho from home' > ~/hooks/pre-commit;"
        " chmod +x ~/hooks/*;"
        "printf '#!/bin/sh\\necho linked' > hook; chmod +x hook;"
        " ln -s ../../hook .git/hooks/pre-commit"
    )
    assert either.run(commit("a")).stderr == "linked\n"
    main.outside("git config --global core.hooksPath '~/hooks'")
    assert either.run(commit("b")).stderr == "from home\n"


def test_a_linked_folder_of_hooks_and_the_files_that_they_name(main, either):
    either.run("true")
    main.outside(
        """mkdir hooks; echo 'cat "$(dirname $(readlink -f $0))/says"' > hooks/pre-commit;"""
        "chmod +x hooks/*; echo linked > hooks/says; rm -r .git/hooks; ln -s ../hooks .git/hooks"
    )
    assert "linked\n" in either.run(commit("a")).stderr


@pytest.mark.parametrize(
    "setting",
    [
        "include.path",
        "core.excludesFile",
        "core.hooksPath",
        "commit.template",
        "lfs.storage",
        "link",
    ],
)
def test_a_pointer_that_a_sandbox_wrote_shows_it_nothing(main, tree, setting):
    key = main.daemon.user_home / ".ssh/id"
    main.outside(
        "mkdir ~/.ssh; printf '[a]\\nb = SECRET' > ~/.ssh/id; git config include.path ../more"
    )
    if setting == "link":
        main.run(f"ln -s {key} more")
    else:
        is_folder = setting in ("core.hooksPath", "lfs.storage")
        main.run(f"git config -f more {setting} {key.parent if is_folder else key}")
    look = f"cat {key} $GATEWAYD_GRANT_DIR/git* 2>&1 || true; git config --list 2>&1 || true"
    for checkout in (main, tree):
        assert "SECRET" not in checkout.run(look).stdout


def test_git_lfs(main):
    daemon = main.daemon
    with_tool(daemon, "git-lfs")
    main.outside(
        "git lfs install; git lfs track '*.bin'; head -c 9000 /dev/urandom > old.bin;"
        "git add -A; git commit -qm lfs; touch -d '1 minute ago' old.bin"
    )
    work, said = fork(daemon)
    assert (said, (work.path / "old.bin").read_bytes()) == (
        "",
        (main.path / "old.bin").read_bytes(),
    )
    for name, checkout in (("a", work), ("b", main)):
        done = checkout.run(
            f"head -c 9000 /dev/urandom > {name}.bin; git add -A; git commit -qm {name}"
        )
        assert done.stderr == ""
        assert checkout.outside(f"git status -s; git show :{name}.bin").startswith(
            "version https://"
        )
    work.run("rm old.bin; git checkout -q old.bin; test $(wc -c < old.bin) = 9000")
    main.outside("git merge -q pebrel/f; git lfs fsck")
    assert (main.path / "a.bin").read_bytes() == (work.path / "a.bin").read_bytes()

    main.outside("rm -r .git/lfs/objects")
    done = daemon.cli("agent", "start", "idle", "--name", "g", "--worktree")
    assert "are only pointers" in done.stderr


def test_lfs_with_its_store_elsewhere(either):
    with_tool(either.daemon, "git-lfs")
    add_and_remove = "{0}; git rm -q *.bin; git commit -qm gone"
    either.outside(
        "git lfs install; git config --global lfs.storage ~/store; git lfs track '*.bin';"
        f"git add -A; {add_and_remove.format(commit('theirs.bin'))}"
    )
    either.run(add_and_remove.format(commit("ours.bin")))
    assert either.outside("git cat-file --filters HEAD~:ours.bin") == "ours.bin\n"
    assert either.run("git cat-file --filters HEAD~3:theirs.bin").stdout == "theirs.bin\n"


def test_lfs_migrate(tree):
    with_tool(tree.daemon, "git-lfs")
    tree.outside(f"git lfs install; {commit('a.bin')}")
    tree.run("git lfs migrate import --include=a.bin --include-ref=work --exclude-ref=main --yes")
    assert tree.outside("git lfs ls-files -n; git lfs fsck >&2") == "a.bin\n"


def test_husky_sets_itself_up_in_a_fork(main):
    with_tool(main.daemon, "husky")
    main.outside(
        "mkdir .husky; echo 'echo refused; false' > .husky/pre-commit; git add -A; git commit -qm h"
    )
    work, _ = fork(main.daemon)
    work.run("husky; git config core.hooksPath")
    assert "refused" in work.run("husky; ! git commit --allow-empty -m x").stderr
    main.outside("! git config core.hooksPath")


def test_pre_commit_runs_from_the_main_checkouts_environment(main):
    python = Path(need_tool("pre-commit")).with_name("python")
    (main.path / ".pre-commit-config.yaml").write_text(
        "repos:\n- repo: local\n  hooks:\n"
        "  - {id: x, name: no bad files, entry: bad, language: fail, files: bad}\n"
    )
    main.outside(
        f"{python} -m venv --without-pip .venv; echo .venv > .gitignore; git add -A;"
        " git commit -qm c;"
        f"""site=$({python} -c 'import sysconfig; print(sysconfig.get_path("purelib"))');"""
        "for name in pre_commit cfgv identify nodeenv yaml virtualenv; do"
        " cp -r $site/$name* .venv/lib/*/site-packages; done;"
        " .venv/bin/python -m pre_commit install"
    )
    work, _ = fork(main.daemon)
    assert "Failed" in work.run(f"! ({commit('bad')}); git rm -qf bad").stderr
    work.run(commit("good"))
    assert sh(main.daemon, work.path, "git log -1 --format=%s") == "good\n"


@pytest.mark.parametrize(
    "plant",
    [
        "ln -sf ../.git/config scripts/hook",
        "rm -rf .git/info; mkdir .git/info; ln -s ../config .git/info/exclude",
        "ln -s . .git/rr-cache",
        "ln -s . .git/lfs",
    ],
)
def test_no_link_leads_a_worktree_to_the_credentials_in_the_config(main, tree, plant):
    main.outside(
        "mkdir scripts; echo true > scripts/hook; ln -s ../../scripts/hook .git/hooks/pre-push;"
        "git remote add origin https://me:SECRET@example.invalid/r"
    )
    main.run(plant)
    look = f"cd {main.path}/.git; cat config hooks/pre-push info/exclude {{rr-cache,lfs}}/config"
    shown = tree.run(f"{look} /.gatewayd-git/borrowed/lfs/config || true").stdout
    assert "example.invalid" in shown
    assert "SECRET" not in shown


@pytest.mark.parametrize(
    "plant",
    [
        "ln -sf ../.git/own/remote scripts/hook",
        "rm -rf .git/info; mkdir .git/info; ln -s ../own/remote .git/info/exclude",
        "ln -s own .git/rr-cache",
        "ln -s own .git/lfs",
        "git config -f more core.excludesFile $PWD/.git/own/remote",
        "git config -f more core.excludesFile $PWD/.git/config",
        "git config -f more commit.template $PWD/.git/own/remote",
        "git config -f more include.path .git/big; git config -f .git/big core.excludesFile "
        "$PWD/.git/config; printf '#%01100000d\\n' 0 >> .git/big",
        "mkdir -p .git/a/b; ln -s a/b .git/link;"
        "git config -f more include.path .git/link/../config;"
        "git config -f .git/a/config core.excludesFile $PWD/.git/config",
        "{ echo [a]; yes k | head -24990; } > more",
    ],
)
def test_no_link_or_setting_leads_a_worktree_to_an_included_credential(main, tree, plant):
    main.outside(
        "mkdir scripts; echo true > scripts/hook; ln -s ../../scripts/hook .git/hooks/pre-push;"
        "git config include.path ../more; git config --add include.path own/remote; mkdir .git/own;"
        "git config -f .git/own/remote remote.a.url https://me:SECRET@example.invalid/r;"
        "git config remote.b.url https://me:SECRET@example.invalid/r"
    )
    main.run(plant)
    shown = tree.run(
        f"cat $(git config core.excludesFile); cd {main.path}/.git; cat config hooks/pre-push "
        "info/exclude {own,rr-cache,lfs,/.gatewayd-git/borrowed/lfs}/remote || true"
    ).stdout
    assert "example.invalid" in shown
    assert "SECRET" not in shown


@pytest.mark.parametrize(
    "plant",
    [
        'git config -f more filter.x.clean "$run"; git config -f more filter.x.smudge "$run"',
        f'git init -q n; (cd n; {commit("first")}; git config filter.x.clean "$run";'
        " echo '* filter=x' > .git/info/attributes; touch -d 2001-01-01 first)",
    ],
)
def test_a_fork_runs_no_filter_that_an_agent_has_configured(main, plant):
    main.outside("git config include.path ../more; mkdir .git/lfs")
    main.run(
        f"run='touch {main.path}/.git/lfs/ran; echo filtered';"
        "echo 'first filter=x' > .gitattributes;"
        f"{plant}; git -c filter.x.clean=cat add . 2>&1; git -c filter.x.clean=cat commit -qm x;"
        "touch -d 2001-01-01 first"
    )
    made, said = fork(main.daemon)
    assert not (main.path / ".git/lfs/ran").exists()
    assert (made.path / "first").read_text() == "first\n"
    assert ("filter.x.clean was not used" in said) == ("more" in plant)


def test_the_users_filter_finds_no_credential_while_a_fork_is_checked_out(main):
    main.outside(
        "git remote add origin https://me:SECRET@example.invalid/r; git config include.path own;"
        "git config -f .git/own filter.x.smudge 'git config remote.origin.url';"
        f"{commit('.gitattributes', 'first filter=x')}"
    )
    made, _ = fork(main.daemon)
    assert (made.path / "first").read_text() == "https://example.invalid/r\n"


def test_a_sandboxes_fork_takes_no_name_that_hides_another(main, tree):
    main.outside("git update-ref refs/remotes/origin/main HEAD")
    done = tree.run("gatewayd agent start idle --branch origin/main", status=1)
    assert "can be mistaken for refs/remotes/origin/main" in done.stderr


def test_a_config_that_is_too_long_to_list_is_reported(main):
    done = main.run(
        """git init -q --template= p; { printf '[x "%0100000d"]\\n' 0; yes k | head -50;"""
        " printf '[core]\\nfsmonitor = x\\n'; } >> p/.git/config"
    )
    assert f"{main.path}/p" in done.stderr
