import pytest

import bulkhead
from support import Daemon


@pytest.fixture(scope="module")
def shared_daemon():
    """Not the other suites' daemon, since these tests empty it and pause it."""
    with Daemon() as running:
        yield running


@pytest.fixture
def db(shared_daemon):
    """A connection to a daemon with no array stored."""
    with bulkhead.connect(shared_daemon.socket) as connection:
        for name in connection:
            del connection[name]
        yield connection
