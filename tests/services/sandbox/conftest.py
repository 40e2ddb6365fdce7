import pytest


@pytest.fixture
def shell(unstarted):
    """Runs a script under `gatewayd run`."""

    def run(script, *options, status=0, **more):
        return unstarted.cli("run", *options, "--", "bash", "-c", script, status=status, **more)

    return run
