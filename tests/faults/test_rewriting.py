"""A client rewrites its shared buffer while requests use it.

Each entry has two good values and is caught at either, so any mixture is a right answer. What may
not happen is a fault, half a write, or one request acting on two readings of an entry.
"""

import contextlib
import itertools
import threading
import time
from collections import Counter

import numpy as np
import pytest

from system import bulkhead_pb2 as pb
from system.wire import Client, Failure, described

N = 50_000
START = np.arange(2 * N) * 10
EVEN = np.arange(N) * 2
WILD = np.where(np.arange(N) == N - 7, 2**40, EVEN)
THIRDS = np.arange(2 * N) % 3 == 0


def one_of_each_pair(change):
    return (np.sort(change.reshape(N, 2)) == [0, 1]).all()


def is_a_selection(values):
    return (np.diff(values) > 0).all() and np.isin(values, START).all()


# Each check is given the result, and how much each element of `a` grew.
WITH_INDICES = {
    "a[x]": lambda result, _: (result // 20 == np.arange(N)).all(),
    "a[x] - 10 * x": lambda result, _: not result.any(),
    "bincount(x % len(a), minlength=len(a))": lambda result, _: result.sum() == N,
    "add.at(a, x, 1)": lambda _, change: one_of_each_pair(change),
    "a[x] += 1": lambda _, change: one_of_each_pair(change),
    "a[x] = 10 * x + 1": lambda _, change: one_of_each_pair(change),
    "a[x] += 2; a[x] -= 1": lambda _, change: one_of_each_pair(change),
}
WITH_A_MASK = {
    "a[x]": lambda result, _: is_a_selection(result),
    "nonzero(x)[0] * 10": lambda result, _: is_a_selection(result),
    "a[x] += 1": lambda _, change: np.isin(change, [0, 1]).all(),
    "a[x] = a[x] + 1": lambda _, change: np.isin(change, [0, 1]).all(),
    "a[x] += 1; a[~x] += 1": lambda _, change: (change == 1).all(),
}


@contextlib.contextmanager
def rewritten(db, versions):
    """Yields an argument that lies in a shared buffer, and cycles through the versions."""
    size = versions[0].nbytes
    shared = db.share(1, 1 << 20)[:size].view(versions[0].dtype)
    stop = threading.Event()

    def rewrite():
        for version in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(versions)):
            np.copyto(shared, version)

    shared[...] = versions[0]
    writer = threading.Thread(target=rewrite)
    writer.start()
    try:
        yield described(shared, shared=pb.Range(buffer=1, size=size))
    finally:
        stop.set()
        writer.join()


def race(daemon, text, check, versions, wanted):
    """Runs text until it has had each wanted outcome ten times."""
    outcomes, deadline = Counter(), time.monotonic() + 60
    with Client(daemon) as db, db.tidily(), rewritten(db, versions) as x:
        faults = db.counter("faults")
        while any(outcomes[outcome] < 10 for outcome in wanted):
            assert time.monotonic() < deadline, outcomes
            db.query("a = arange(n) * 10", n=len(START))
            try:
                result = db.query(text, x=x)
            except Failure as failure:
                outcomes[failure.name] += 1
                assert failure.name in wanted, failure
                assert (db.query("a") == START).all()
            else:
                outcomes["done"] += 1
                assert check(result, db.query("a") - START)
        assert db.counter("faults") == faults


@pytest.mark.parametrize("text", WITH_INDICES)
def test_indices(shared_daemon, text):
    wanted = ["done"] if "%" in text else ["done", "IndexError"]
    race(shared_daemon, text, WITH_INDICES[text], [EVEN, EVEN + 1, WILD], wanted)


@pytest.mark.parametrize("text", WITH_A_MASK)
def test_mask(shared_daemon, text):
    versions = [THIRDS, np.ones_like(THIRDS), ~THIRDS, np.zeros_like(THIRDS)]
    race(shared_daemon, text, WITH_A_MASK[text], versions, ["done"])


@pytest.mark.parametrize("text", ["a[x], a[x]", "a[x], x * 10", "x * 10, a[x]"])
def test_results_agree_on_a_short_list(shared_daemon, text):
    def check(results, _):
        np.testing.assert_array_equal(*results)
        return True

    for _ in range(10):
        race(shared_daemon, text, check, [EVEN[:1000], EVEN[:1000] + 1], ["done"])


def test_offsets(shared_daemon):
    """Whichever good offsets are caught, the bags share out the same elements."""
    ends = np.r_[EVEN[:-1], 2 * N]
    later = ends + np.r_[0, np.ones(N - 2, int), 0]
    race(
        shared_daemon,
        "segment_sum(a, x)",
        lambda result, _: result.sum() == START.sum(),
        [ends, later, WILD],
        ["done", "ValueError"],
    )
