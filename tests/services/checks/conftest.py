import pytest

from tests.services.checks.test_linters import OLD


@pytest.fixture
def project(unstarted):
    (unstarted.workspace / "app.py").write_text(OLD)
    (unstarted.workspace / "ruff.toml").write_text('lint.select = ["F"]\n')
    unstarted.git("add", ".")
    unstarted.git("commit", "-qm", "first")
    return unstarted
