import pytest

from tests.support.checkouts import Checkout, commit, sh


@pytest.fixture
def main(unstarted):
    """The main checkout, with one commit. The daemon is running."""
    sh(unstarted, unstarted.workspace, commit("first"))
    unstarted.configure(
        "[profiles.careful]\ngit_read_only = true\n[profiles.offline]\nnetwork = false\n"
        '[kinds.idle]\ncommand = ["cat"]\n'
    )
    return Checkout(unstarted.start(), unstarted.workspace, "main")


@pytest.fixture
def tree(main):
    """A linked worktree, on the branch `work`."""
    main.outside("git worktree add -q ../work")
    return Checkout(main.daemon, main.daemon.base / "work")
