"""The benchmark runs, and would notice a wrong answer. No time is asserted."""

import json
import subprocess
import sys

import numpy as np
import pytest

from bench import bulk, contenders, data
from bench.harness import Bench
from bench.report import OURS, Report, Row, judge
from support import DEVICE, ROOT

pytestmark = pytest.mark.cpu_only("on a GPU the benchmark itself is run")


def test_every_row_gets_a_checked_figure(tmp_path):
    command = [sys.executable, ROOT / "tests/bench/run.py", "--quick", "--device", DEVICE]
    listed = subprocess.check_output([*command, "--list"], text=True).splitlines()
    printed = subprocess.check_output([*command, "--json", tmp_path / "bench.json"], text=True)
    rows = json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert [row["key"] for row in rows] == [line.split()[1] for line in listed]
    assert all("value" in row["figures"][OURS] and row["work"] in printed for row in rows)


@pytest.mark.parametrize(
    ("row", "ratio", "met"),
    [
        (Row("k", "w", "µs", faster=2), 2, True),
        (Row("k", "w", "requests/s", faster=2), 0.25, False),
        (Row("k", "w", "µs", faster=1, against=f"{OURS}, other"), 0.5, False),
        (Row("k", "w", "µs", bound=9), 2, False),
        (Row("k", "w", "GB/s", bound=9), 0.25, True),
    ],
)
def test_judged_against_the_best_peer(row, ratio, met):
    values = {OURS: 10, f"{OURS}, other": 5, "A": 20, "B": 40}
    judged = judge(row, {name: {"value": value} for name, value in values.items()}, None)
    assert (judged["times_better"], judged["met"]) == (ratio, met)


def test_one_wrong_bit_in_a_lookup_is_noticed():
    table = contenders.make_table(np)

    def burst(ids):
        rows = table[ids]
        rows.view(np.uint32)[-1, -1, -1] ^= 1
        return [1] * len(ids), rows

    with pytest.raises(AssertionError, match="wrong result"):
        contenders.checked_burst(burst, (8, 16), np.random.default_rng(0))


def test_a_wrong_bulk_result_loses_its_figure_and_no_other(tmp_path):
    bench = Bench("cpu", 16, quick=True)
    rows = [row for row in bulk.rows(bench) if row.key in ("copy", "gather")]
    bench.report = Report(tmp_path / "bench.json", rows)
    names = data.namespace(np)
    data.Operands(16, lambda text: exec(text, names)).provide("x, i")
    swapped = names["x"][names["i"]]
    swapped[[1, 2]] = swapped[[2, 1]]
    for key, out in {"copy": names["x"], "gather": swapped}.items():
        names["out"] = out
        bench.report.add(key, OURS, {"value": 1})
        bench.fingerprints[key] = {OURS: bulk.fingerprint(lambda text: eval(text, names))}
    bulk.peers(bench)
    assert bench.report.failures() == [f"gather: {OURS}"]


def test_the_c_client_notices_a_wrong_row(tmp_path):
    bench = Bench(DEVICE, 16, quick=True)
    bench.report = Report(tmp_path / "bench.json", [])
    with bench.serve() as served, served.streams(1) as client:
        assert client.look_up(0)["rate"] > 0
        served.db.query("table[:, -1] += 1")
        with pytest.raises(RuntimeError, match="client failed"):
            client.look_up(0)
