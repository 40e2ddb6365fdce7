"""What could run at the user's next Git command is reported, also where a listing would miss it."""

import pytest

HOOK = "mkdir hk; echo id >hk/pre-commit; chmod +x hk/pre-commit"
TODO = "mkdir .git/steps; echo 'exec id' >.git/steps/git-rebase-todo"


@pytest.mark.parametrize(
    ("script", "named"),
    [
        (f"{HOOK}; cd hk; seq -f %g.sample 3000 | xargs touch", "hk/pre-commit"),
        (f"{HOOK}; chmod 111 hk", "hk"),
        (f"{TODO}; ln -s steps .git/rebase-merge", "rebase-merge"),
        (
            f"{TODO}; mkdir .git/rebase-merge; cd .git/rebase-merge; ln -s ../steps/* .",
            "rebase-merge",
        ),
        (f"{TODO}; cd .git; mv steps rebase-merge; seq 3000 | xargs touch", "rebase-merge"),
        (f"{TODO}; cd .git; mv steps rebase-merge; truncate -s 17M rebase-merge/*", "rebase-merge"),
        ("mkdir .git/modules; cd .git/modules; seq 17000 | xargs touch", ".git/modules"),
    ],
)
def test_it_is_reported(daemon, script, named):
    daemon.git("config", "core.hooksPath", "hk")
    said = daemon.cli("run", "--", "sh", "-ec", script).stderr
    daemon.cli("run", "--", "sh", "-c", "chmod 755 hk", status=None)
    assert named in said.partition("can run code")[2]
