"""What the test suites share. Everything built is found through $BULKHEAD_BUILD."""

from .build import BUILD, DEVICE, ROOT, program
from .daemon import Daemon, wait_until
from .manager import Manager

__all__ = ["BUILD", "DEVICE", "ROOT", "Daemon", "Manager", "program", "wait_until"]
