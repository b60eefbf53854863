import pytest

import bulkhead

from .campaign import faults


@pytest.fixture
def db(shared_daemon):
    """A connection to the shared daemon. No worker may die during the test."""
    before = faults(shared_daemon.socket)
    with bulkhead.connect(shared_daemon.socket) as connection:
        yield connection
    assert faults(shared_daemon.socket) == before, shared_daemon.log[-4000:]
