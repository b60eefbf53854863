"""Where the build under test is, and which back end it runs on."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BULKHEAD_BUILD", ROOT / "build")).resolve()
DEVICE = os.environ.get("BULKHEAD_TEST_DEVICE", "cpu")


def program(name):
    """The path of a shipped program, or of one built for the tests."""
    for directory in ("bin", "tests"):
        if (path := BUILD / directory / name).exists():
            return path
    raise FileNotFoundError(f"{name} is not built in {BUILD}; run ./dev test or set BULKHEAD_BUILD")
