import pytest

from cli.harness import Cli


@pytest.fixture
def cli(shared_daemon, tmp_path):
    return Cli(shared_daemon, tmp_path)
