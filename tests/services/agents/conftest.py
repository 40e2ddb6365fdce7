import pytest

from tests.support.agents import install_stand_ins


@pytest.fixture
def daemon(unstarted):
    install_stand_ins(unstarted)
    return unstarted.start()


@pytest.fixture
def owner(daemon):
    return daemon.nebula()
