"""What version 1 of each stored format looks like, which every later release must open.

The files in v1/ were made by a real daemon, and are never made again. Each .zip is a descriptor
store, with a member for each fd, as it was after a kill -9 half-way through a write.
"""

import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from support import Manager
from system.wire import Client, Stored

pytestmark = pytest.mark.cpu_only("the stores hold memory of the CPU")

V1 = Path(__file__).parent / "v1"


def arrays(service):
    with Client(service) as db:
        return {name: db.query("x", x=Stored(name)) for name in db.names()}, db.welcome.epoch


@pytest.mark.parametrize(
    ("store", "expected"),
    [
        ("undo", {"a": np.arange(8), "b": np.ones((2, 3), np.float32), "empty": np.zeros((0, 2))}),
        ("finish", {"a": np.tile(np.arange(4) * 3, (40000, 1))}),
    ],
)
def test_a_store(store, expected):
    with Manager("--checkpoints", "off") as service, zipfile.ZipFile(V1 / f"{store}.zip") as saved:
        for name in saved.namelist():
            service.store[name] = os.memfd_create("fixture")
            os.write(service.store[name], saved.read(name))
        found, epoch = arrays(service.start())
        assert f"{store}ing a write" in service.log
        assert epoch == int(saved.comment)
    np.testing.assert_equal(found, expected)
    assert [array.dtype for array in found.values()] == [array.dtype for array in expected.values()]


def test_a_checkpoint():
    with Manager() as service:
        shutil.copytree(V1 / "checkpoint", service.state_dir / "checkpoint")
        found, epoch = arrays(service.start())
    assert epoch == int((V1 / "checkpoint/epoch").read_text())
    assert {name: (array.dtype.name, array.tolist()) for name, array in found.items()} == {
        "a": ("int16", [[0, 1, 2], [3, 4, 5]]),
        "empty": ("float64", []),
        "layer.0/é": ("complex64", 1 + 2j),
    }
