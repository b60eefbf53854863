"""What the daemon itself costs: to fill, to grow tenfold, to idle and to poll."""

import time
from pathlib import Path

import numpy as np

from bench.bulk import median_time
from bench.contenders import c_client
from bench.harness import pinned_to, timed
from bench.report import OURS, Row

TENTH, POLLING_OFF = f"{OURS}, a tenth as many", f"{OURS}, polling off"
IN_PROPORTION = 0.8  # The cost of each may be a quarter higher at ten times as many.


def rows(bench):
    return [
        Row(
            "load",
            "Storing an array from a shared buffer",
            "GB/s",
            bound=20 if bench.on_gpu else None,
        ),
        Row("tenfold-size", "x[i], for each 1,000 indices", "µs", IN_PROPORTION, TENTH),
        Row("tenfold-clients", "40 clients, for each lookup", "µs", IN_PROPORTION, TENTH),
        Row("tenfold-arrays", "Storing 1,000 arrays, for each", "µs", IN_PROPORTION, TENTH),
        Row("idle", "CPU time of an idle daemon and its workers", "%", bound=0.1),
        Row("idle-own", "The same, without the GPU driver's threads", "%", bound=0.1),
        Row("two-cores", "A lookup, with everything on two cores", "µs", 0.91, POLLING_OFF),
    ]


def require(served, text, **arguments):
    if not served.db.query(text, **arguments):
        raise AssertionError(f"not so: {text}")


def load(served):
    count, times = 1 << served.bench.bits - 3, []
    ids = np.arange(count)
    with c_client(served.daemon.socket, "loaded = ids", (1, count), width=0) as burst:
        for step in range(4):
            times.append(int(burst(ids + step)[0][0]))
            require(served, "(loaded == arange(n) + step).all()", n=count, step=step)
    return ids.nbytes / np.median(times[1:])


def with_memory(served, value):
    resident = int(Path(f"/proc/{served.daemon.pid}/statm").read_text().split()[1]) * 4096
    used = served.db.status()["memory"]["used"]
    return {"value": value, "supervisor_bytes": resident, "array_bytes": used}


def size(served, tenths):
    """The source keeps its size, so that no cache favours the smaller run."""
    query, count = served.db.query, (1 << served.bench.bits - 2) // 10 * tenths
    served.provide("x, i")
    query("some = i[:n]", n=count)
    for _ in range(4):
        query("out = x[some]")
    served.settle()
    value = median_time(served.bench, lambda: query("out = x[some]"))
    require(served, "(out == x.take(i[:n])).all()", n=count)
    return with_memory(served, 1000 * value / count)


def clients(served, tenths):
    with served.streams((1 if served.bench.quick else 4) * tenths) as streams:
        return with_memory(served, 1e6 / streams.look_up(served.bench.seconds)["rate"])


def arrays(served, tenths):
    db, count = served.db, (2 if served.bench.quick else 100) * tenths
    handles = [db[f"array {tenths} {k}"] for k in range(count)]
    total = timed(lambda: [db.query("a = full(4, k)", a=a, k=k) for k, a in enumerate(handles)])
    for k, handle in enumerate(handles):
        require(served, "a[3] == k", a=handle, k=k)
    return with_memory(served, total / count / 1000)


def idle(served, left_out):
    served.settle()
    pids = [served.daemon.pid, *(worker["pid"] for worker in served.db.status()["workers"])]
    seconds = 4 * served.bench.seconds

    def used():
        threads = [thread for pid in pids for thread in Path(f"/proc/{pid}/task").iterdir()]
        counted = [t for t in threads if not (t / "comm").read_text().startswith(left_out)]
        return sum(int((t / "schedstat").read_text().split()[0]) for t in counted) / 1e9

    time.sleep(0.05 if served.bench.quick else 1.2)  # A worker gives back its scratch after 1 s.
    before = used()
    time.sleep(seconds)
    return 100 * (used() - before) / seconds


def on_two_cores(bench, *flags):
    with bench.serve(*flags, **pinned_to(2)) as served, served.streams(1, **pinned_to(2)) as client:
        served.settle()
        return client.look_up(bench.seconds)


def ours(bench):
    if bench.wants(*(row.key for row in rows(bench) if row.key != "two-cores")):
        with bench.serve() as served:
            bench.record("load", OURS, load, served)
            for measure in (size, clients, arrays):
                bench.record(f"tenfold-{measure.__name__}", TENTH, measure, served, 1)
                bench.record(f"tenfold-{measure.__name__}", OURS, measure, served, 10)
            bench.record("idle", OURS, idle, served, ())
            bench.record("idle-own", OURS, idle, served, ("cuda",))
    bench.record("two-cores", OURS, on_two_cores, bench)
    bench.record("two-cores", POLLING_OFF, on_two_cores, bench, "--poll", "0")


def peers(bench):
    """These rows have none."""
