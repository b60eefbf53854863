import pytest

import bulkhead


@pytest.fixture
def db(shared_daemon):
    """A connection to the shared daemon. The test starts with no array stored."""
    with bulkhead.connect(shared_daemon.socket) as connection:
        for name in connection:
            del connection[name]
        yield connection
