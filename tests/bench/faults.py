"""The longest wait of a client that looks up rows without pause, when the serving worker dies."""

import os
import signal
import statistics
import tempfile

import numpy as np

from bench.harness import Clients, timed
from bench.report import OURS, Row

DEATHS = 9  # A stall takes one of two lengths by chance, so these are averaged.
SMALLER, STALL = f"{OURS}, 1 GiB", "The driver's own stall"


def rows(bench):
    fault, kill = "Pause after a fault", "Pause after SIGKILL"
    if not bench.on_gpu:
        return [Row("fault", fault, "ms"), Row("kill", kill, "ms", bound=20)]
    return [
        Row("fault", fault, "ms", 1 / 1.5, STALL),
        Row("kill", kill, "ms", bound=150),
        Row("fault-32", f"{fault}, 32 GiB stored", "ms", 1 / 1.2, SMALLER),
        Row("kill-32", f"{kill}, 32 GiB stored", "ms", 1 / 1.2, SMALLER),
    ]


def pause(served, how):
    def kill():
        workers = served.db.status()["workers"]
        os.kill(next(w["pid"] for w in workers if w["role"] == "serving"), signal.SIGKILL)

    waits = []
    with served.streams(1) as client:
        for _ in range(1 if served.bench.quick else DEATHS):
            served.wait_until_whole()
            waits.append(client.longest_wait(0.3, kill if how == "kill" else served.db.drill))
    return {"value": statistics.mean(waits), "each": waits}


def fill(served, first, last, count):
    for k in range(first, last):
        served.db.query("a = ones(n, dtype=float32)", a=served.db[f"ballast {k}"], n=count)
    served.settle()


def ours(bench):
    count = 1 << bench.bits if bench.on_gpu else 1 << bench.bits + 1  # With the table, 256 MiB.
    with bench.serve() as served:
        served.provide("table")
        fill(served, 0, 1, count)
        for how in ("fault", "kill"):
            bench.record(how, OURS, pause, served, how)
            if earlier := bench.report.figures.get(how, {}).get(OURS):
                bench.record(f"{how}-32", SMALLER, dict, earlier)
            else:
                bench.record(f"{how}-32", SMALLER, pause, served, how)
        if bench.wants("fault-32", "kill-32"):
            fill(served, 1, 32, count)
        for how in ("fault", "kill"):
            bench.record(f"{how}-32", OURS, pause, served, how)


def drivers_stall(bench):
    """What one CuPy process waits when another, on the same card, stores to an illegal address."""
    waits = []
    with (
        Clients(bench.peer_command("lookups", "cupy")) as neighbour,
        Clients(bench.peer_command("fault", "cupy"), 3) as culprits,
    ):
        culprits.tell("ready?")
        culprits.hear()
        for _ in range(3):
            waits.append(neighbour.longest_wait(0.4, lambda: culprits.tell("now", count=1)))
            if "llegal" not in culprits.hear()[0]["error"]:
                raise AssertionError("the store did not fault")
            culprits.processes.pop(0).communicate()
    return {"value": statistics.mean(waits), "each": waits}


def restart(bench):
    """From starting Python to the first answer, with the data in the page cache."""
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, np.arange(1 << bench.bits, dtype=np.int32).reshape(-1, 128))
        with Clients(bench.peer_command("reload", file.name)) as fresh:
            fresh.tell("ready?")
            answers = []
            nanoseconds = timed(lambda: answers.extend(fresh.hear()))
    if not answers[0]["right"]:
        raise AssertionError("a wrong result")
    return nanoseconds / 1e6


def peers(bench):
    if "cupy" in bench.peers():
        bench.record("fault", STALL, drivers_stall, bench)
        bench.record("kill", "CuPy, restart and reload", restart, bench)
