import pytest

from system.wire import Client


@pytest.fixture
def db(shared_daemon):
    """A connection to the shared daemon. The arrays that the test stores are deleted after it."""
    with Client(shared_daemon) as client, client.tidily():
        yield client
