"""The benchmark runs, and would notice a wrong answer. No time is asserted."""

import contextlib
import json
import subprocess
import sys

import numpy as np
import pytest

from bench.lookup import Lookup, table
from support import DEVICE, ROOT

pytestmark = pytest.mark.cpu_only("on a GPU the benchmark itself is run")


def test_reports_every_row_beside_a_peer(tmp_path):
    path = tmp_path / "bench.json"
    command = [sys.executable, ROOT / "tests/bench/run.py", "--quick", "--device", DEVICE]
    printed = subprocess.check_output([*command, "--json", path], text=True)
    rows = json.loads(path.read_text())["rows"]
    assert [row["work"] for row in rows] == [f"{n} rows of 512 B" for n in ("16", "256", "4,096")]
    for row in rows:
        ours, theirs = (row["times"][name]["median_us"] for name in ("Bulkhead", "NumPy"))
        assert row["times_faster"] == pytest.approx(theirs / ours, abs=0.001)
        assert row["work"] in printed


def test_one_wrong_bit_fails_the_run():
    def burst(ids):
        rows = table()[ids]
        rows.view(np.uint32)[-1, -1, -1] ^= 1
        return [1] * len(ids), rows

    with pytest.raises(AssertionError, match="wrong result"):
        Lookup(rows=16, burst=8, bursts=1).measure(contextlib.nullcontext(burst), quick=True)
