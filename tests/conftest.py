import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.daemon import Daemon

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")
os.environ.pop("GATEWAYD_GRANT_DIR", None)  # The tests may be run inside a gatewayd pane.


@pytest.fixture
def unstarted():
    """A daemon to configure and start. Its paths are short, as socket paths must be."""
    with tempfile.TemporaryDirectory(prefix="gw", dir="/tmp") as base:
        daemon = Daemon(Path(base).resolve())
        try:
            yield daemon
        finally:
            daemon.close()


@pytest.fixture
def daemon(unstarted):
    return unstarted.start()
