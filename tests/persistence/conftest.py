import contextlib

import pytest

from support import Manager


@pytest.fixture
def start_service():
    """Starts daemons under a stand-in for systemd, with Manager's arguments."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **keywords: stack.enter_context(Manager(*flags, **keywords)).start()
