"""Runs Bulkhead and its peers on the same work, and reports a table and a JSON file.

Bulkhead goes first, and its daemon has exited before any peer is imported, so no two are ever on
the card together. A row of WORK has a `name`, a method for each contender, named after its module,
and `measure(contender, quick)`, which checks every result and returns nanoseconds.
"""

import argparse
import gc
import importlib
import json
import os
import platform
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.lookup import Lookup
from support import BUILD, Daemon, program

WORK = [
    Lookup(rows=16, burst=132, bursts=24),
    Lookup(rows=256, burst=132, bursts=12),
    Lookup(rows=4096, burst=24, bursts=16),
]
PEERS = {"cpu": {"numpy": "NumPy"}, "cuda": {"torch": "PyTorch", "cupy": "CuPy"}}


def summarize(nanoseconds):
    median, p99 = np.percentile(nanoseconds, [50, 99]) / 1000
    return {"median_us": round(median, 2), "p99_us": round(p99, 2), "samples": len(nanoseconds)}


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def describe_machine(device):
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.split(":", 1)[1].strip() for line in lines if line.startswith("model name"))
    machine = {"cpu": next(models, platform.machine()), "cores": len(os.sched_getaffinity(0))}
    if device != "cpu" and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        machine["gpu"] = subprocess.run(query, capture_output=True, text=True).stdout.strip()
    return machine


def run_bulkhead(device, rows, quick):
    """Returns the device that served."""
    with Daemon(device=device) as daemon:
        for work, row in zip(WORK, rows, strict=True):
            row["times"]["Bulkhead"] = summarize(work.measure(work.bulkhead(daemon.socket), quick))
        status = output_of(program("bulkhead"), "--socket", daemon.socket, "status", "--json")
    return json.loads(status)["workers"][0]["device"]


def run_peer(module, label, rows, quick):
    """Returns its version, or why it did not run."""
    try:
        library = importlib.import_module(module)
    except ModuleNotFoundError:
        return "not installed"
    for work, row in zip(WORK, rows, strict=True):
        row["times"][label] = summarize(work.measure(getattr(work, module)(library), quick))
    return str(library.__version__)


def add_ratio(row):
    peers = [times["median_us"] for name, times in row["times"].items() if name != "Bulkhead"]
    ours = row["times"]["Bulkhead"]["median_us"]
    row["times_faster"] = round(min(peers) / ours, 3) if peers else None


def table_of(rows):
    names = list(dict.fromkeys(name for row in rows for name in row["times"]))
    lines = [["Work", *(f"{name}, µs (p99)" for name in names), "Times faster"]]
    for row in rows:
        cells = [row["times"].get(name) for name in names]
        cells = [f"{c['median_us']:.1f} ({c['p99_us']:.1f})" if c else "-" for c in cells]
        lines.append([row["work"], *cells, f"{r:.2f}" if (r := row["times_faster"]) else "-"])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default=os.environ.get("BULKHEAD_TEST_DEVICE", "auto"))
    parser.add_argument("--json", type=Path, default=BUILD / "bench.json", metavar="FILE")
    parser.add_argument("--quick", action="store_true", help="only check that it all runs")
    options = parser.parse_args()

    gc.disable()  # A collection would be charged to whichever peer it interrupted.
    rows = [{"work": work.name, "times": {}} for work in WORK]
    device = run_bulkhead(options.device, rows, options.quick)
    peers = {}
    for module, label in PEERS[device.partition(":")[0]].items():
        try:
            peers[label] = run_peer(module, label, rows, options.quick)
        except Exception:  # The other figures still stand, and the exit status tells.
            traceback.print_exc()
            peers[label] = "failed"
    for row in rows:
        add_ratio(row)

    machine = describe_machine(device)
    print(f"Device {device}; " + "; ".join(f"{k} {v}" for k, v in (machine | peers).items()))
    print(f"\n{table_of(rows)}\n", flush=True)
    report = {"device": device, "machine": machine, "peers": peers, "rows": rows}
    options.json.write_text(json.dumps(report, indent=2) + "\n")
    print(f"Every result was checked. The figures are also in {options.json}.")
    return int("failed" in peers.values())


if __name__ == "__main__":
    sys.exit(main())
