"""The paths that the CPU back end takes only for large work."""

import functools
import os

import numpy as np
import pytest

import bulkhead

pytestmark = pytest.mark.cpu_only("of the CPU back end alone")

ROWS = 200_001  # Enough for several parts, which cannot all be of one size.


@pytest.fixture
def daemon(shared_daemon):
    return shared_daemon


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "float32", "float64", "complex64"])
@pytest.mark.parametrize("view", [slice(None), slice(None, None, -3)])
def test_a_histogram_changes_only_its_own_bins(db, dtype, view):
    random = np.random.default_rng(0)
    bins = -np.zeros(2000, dtype)
    ids = random.integers(-300, 300, ROWS).astype(np.int32)
    weights = random.integers(1, 9, ROWS).astype(dtype)
    db["bins"] = bins
    db.query("add.at(bins[::step], ids, weights)", step=view.step or 1, ids=ids, weights=weights)
    np.add.at(bins[view], ids, weights)
    assert db.query("bins").tobytes() == bins.tobytes()

    ids[-1] = 2000
    with pytest.raises(IndexError, match="index 2000 "):
        db.query("add.at(bins, ids, weights)", ids=ids, weights=weights)
    assert db.query("bins").tobytes() == bins.tobytes()


def test_threads_do_not_change_a_histogram(db, start_daemon):
    one_core = functools.partial(os.sched_setaffinity, 0, [min(os.sched_getaffinity(0))])
    random = np.random.default_rng(0)
    arguments = {"ids": random.integers(0, 16, ROWS), "weights": random.random(ROWS)}
    with bulkhead.connect(start_daemon(preexec_fn=one_core).socket) as alone:
        sums = [each.query("bincount(ids, weights)", **arguments) for each in (db, alone)]
    assert sums[0].tobytes() == sums[1].tobytes()
    np.testing.assert_allclose(sums[0], np.bincount(*arguments.values()), rtol=1e-12)


@pytest.mark.parametrize("width", [(), (16,)])
def test_the_last_duplicate_wins_among_sorted_and_random_ids(db, width):
    """Threads take sorted runs whole, and must first store what they have picked from others."""
    random = np.random.default_rng(0)
    table = np.zeros((20_000 if width else 2_000_000, *width), np.int32)
    runs = [start + np.arange(1500) % 9 for start in random.integers(0, len(table) - 9, 30)]
    mixed = np.concatenate(runs)
    ids = np.concatenate([part for run in runs for part in (random.choice(mixed, 4000), run)])
    values = np.arange(len(ids), dtype=np.int32).reshape(-1, *[1] * len(width))
    db["table"] = table
    db.query("table[ids] = values", ids=ids, values=values)
    table[ids] = values
    np.testing.assert_array_equal(db.query("table"), table)
    del db["table"]


@pytest.mark.parametrize("size", [2 << 20, (2 << 20) + 1, (34 << 20) + 4097])
def test_an_array_of_huge_pages_is_whole(db, size):
    db.query("large = arange(n).astype(uint8)", n=size)
    np.testing.assert_array_equal(db.query("large"), np.arange(size).astype(np.uint8))
    del db["large"]
