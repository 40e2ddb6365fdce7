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
def unstarted(request):
    """A daemon to configure and start. Its paths are short, as socket paths must be."""
    with tempfile.TemporaryDirectory(prefix="gw", dir="/tmp") as base:
        # Coverage doubles the time of a command, and in these tests it is only the way in.
        is_of_real_agents = request.path.parent == Path(__file__).parent / "agents"
        is_of_a_service = is_of_real_agents or "services" in request.path.parts
        daemon = Daemon(Path(base).resolve(), covers_commands=not is_of_a_service)
        if is_of_real_agents or request.node.get_closest_marker("repetitive"):
            daemon.coverage = {}
        try:
            yield daemon
        finally:
            daemon.close()


@pytest.fixture
def daemon(unstarted):
    return unstarted.start()
