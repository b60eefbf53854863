import concurrent.futures

import pytest

from support import BUILD, wait_until


class Gate:
    """Holds the pretended kernel slow_add until it is opened."""

    def __init__(self, path):
        self.path = path

    def await_kernel(self):
        wait_until((self.path / "entered").exists, "running kernel")
        (self.path / "entered").unlink()

    def open(self):
        (self.path / "open").touch()


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path)


@pytest.fixture
def pretending(start_daemon, gate):
    """Starts daemons whose workers have the kernels of pretend.c."""
    return lambda *flags: start_daemon(
        *flags,
        device="cpu",
        executable=BUILD / "tests" / "pretending" / "bulkheadd",
        env={"BULKHEAD_GATE": str(gate.path)},
    )


@pytest.fixture
def daemon(pretending):
    return pretending()


@pytest.fixture
def meanwhile(gate):
    """Runs a call in another thread, and returns its future."""
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        yield threads.submit
        gate.open()
