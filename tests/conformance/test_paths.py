"""A case for each fast path that only a large operand, or a particular order of ids, can reach.

Floats are small whole numbers, so that sums are exact in any order.
"""

import contextlib
import functools
import re
import time

import numpy as np
import pytest

import bulkhead
from support import DEVICE

from .case import Case
from .compare import actual, mismatch
from .oracle import expected

MANY = 2**20 + 777  # Ids that are worth a look at their order.
UNCACHED = 2**23 + 99  # Elements of four bytes.
SPREAD = 2**22  # Ids that are enough for all of those to be saved.
BETWEEN_SAMPLES = [5000, SPREAD // 2 - 1, SPREAD - 5000]  # A look at the order misses these.
BAGS, WIDTH = 8200, 32  # Their sums are a write large enough to be committed.
HOT = 256  # Launches after which any program is compiled.


def whole(random, *shape, dtype=np.float32):
    return random.integers(100, size=shape, dtype=np.int8).astype(dtype)


def changed(array, at, value):
    array = array.copy()
    array[at] = value
    return array


OPERANDS = {
    "x": lambda r: whole(r, MANY),
    "big": lambda r: whole(r, UNCACHED, dtype=np.int32),
    "long": lambda r: whole(r, UNCACHED, dtype=np.float64),
    "doubles": lambda r: whole(r, MANY, dtype=np.float64),
    "words": lambda r: r.choice(np.array([0, 1, 2**31 - 1, 2**31, 2**32 - 1], np.uint32), MANY),
    "bins": lambda r: whole(r, 16),
    "v": lambda r: whole(r, MANY),
    "uniform": lambda r: r.integers(-MANY, MANY, MANY),
    "skewed": lambda r: r.integers(MANY, size=MANY) >> r.integers(20, size=MANY),
    "ordered": lambda r: np.arange(MANY) * 2 // 3,
    "nearly": lambda r: changed(operand("ordered"), -2, 5),
    "ends_badly": lambda r: changed(operand("ordered"), -1, MANY),
    "counts": lambda r: whole(r, SPREAD, dtype=np.int32),
    "spread": lambda r: changed(np.sort(r.integers(UNCACHED - 5, size=SPREAD)), -1, UNCACHED - 2),
    "straying": lambda r: changed(operand("spread"), BETWEEN_SAMPLES, r.integers(UNCACHED, size=3)),
    "clumped": lambda r: operand("spread") // 50_000 * 50_000,
    "spread_badly": lambda r: changed(operand("spread"), BETWEEN_SAMPLES[1], UNCACHED),
    "mask": lambda r: r.random(MANY) < np.linspace(-0.1, 1.1, MANY),
    "sparse": lambda r: changed(r.random(MANY) < 0.01, slice(5000, 9000), True),
    "odd": lambda r: whole(r, 1025, 1055),
    "even": lambda r: whole(r, 1024, 96),
    "emb": lambda r: whole(r, 1000, WIDTH),
    "out": lambda r: whole(r, BAGS, WIDTH),
    "bags": lambda r: r.integers(1000, size=(BAGS, 3)),
    "bad_bags": lambda r: changed(operand("bags"), (-1, -1), 1000),
    "short": lambda r: np.sort(r.integers(3 * BAGS, size=BAGS + 1)),
    "one_long": lambda r: changed(operand("short"), slice(100, BAGS // 2), operand("short")[100]),
    "falling": lambda r: changed(operand("short"), BAGS // 2, 0),
}

PATHS = {
    "store by buckets": "x[uniform] = v",
    "store by crowded buckets": "x[skewed] = v",
    "store by buckets, of wide elements in reverse": "doubles[::-1][skewed] = v",
    "store into one bucket": "bins[uniform % 16] = v",
    "store in order": "x[ordered] = v",
    "store that only seems in order": "x[nearly] = v",
    "store in order, refused": "x[ends_badly] = v",
    "store in order, undone": "x[0] = 1; x[ends_badly] = v",
    "store of rows in order": "big[:2 * len(v)].reshape(-1, 2)[ordered] = v[:, None]",
    "widened sum into few": "bincount(uniform % 16, v)",
    "widened sum into many": "add.at(doubles, skewed, v)",
    "widened sum of a few": "add.at(doubles, skewed[:999] % 3, v[:999])",
    "widened sum of rows": "add.at(doubles[:400].reshape(4, -1), [1, 1], v[:100])",
    "sum into few": "add.at(bins, uniform % 16, v)",
    "sum into many": "add.at(x, skewed, v)",
    "sum in a sweep": "add.at(big, skewed * 7, v.astype(int32))",
    "sum in order": "add.at(big, ordered * 11, v.astype(int32))",
    "sum in tiles": "add.at(big, spread, counts)",
    "sum in tiles of a part": "add.at(big[4:], spread[:-1], counts[:-1])",
    "sum in tiles of subnormals": "add.at(big.view(float32), spread, counts.view(float32))",
    "sum in tiles, widened": "add.at(long, spread, counts.astype(float32))",
    "sum in tiles of wide elements": "add.at(long.view(int64), spread, counts.astype(int64))",
    "sum in tiles, misaligned": "add.at(big[1:], spread[:-1], counts[:-1])",
    "sum in tiles, with strays": "add.at(big, straying, counts)",
    "sum in tiles, with runs": "add.at(big, spread - spread % 37, counts)",
    "sum in crowded tiles": "add.at(big, clumped, counts)",
    "sum in tiles, undone": "add.at(big, spread_badly, counts)",
    "sum, undone": "add.at(x, ends_badly, v)",
    "runs merged in a tree": "maximum.at(x, skewed, v)",
    "runs in order": "maximum.at(x, ordered, v)",
    "masks from empty to full": "x[mask], doubles[mask], flatnonzero(mask), x[x < 50]",
    "a sparse mask with a clump": "x[sparse], flatnonzero(sparse)",
    "masked store, sparse": "x[sparse] = v[:count_nonzero(sparse)]",
    "masked store": "x[mask] = v[:count_nonzero(mask)]",
    "masked fill": "doubles[mask] = 7",
    "gather, checked first": "x[...] = v[uniform]",
    "gather, refused": "x[...] = v[ends_badly]",
    "gather of rows": "out[...] = emb[bags[:, 0]]",
    "transpositions": "even.T, odd.T, odd.T[1:] + odd[:, 1:].T, odd[:0:-1].T",
    "folds in two passes": "doubles.sum(), odd.reshape(-1, 5).max(axis=0), x.argmax()",
    "places of extremes": "words.argmax(), words.argmin(), words.view(int32).argmin(),"
    " words.view(int32).argmax(), words.view(float32).argmin(), odd.argmin(axis=0)",
    "fold of a gather": "count_nonzero(x[uniform] < 50)",
    "fold into a target": "out[...] = emb[bags].sum(axis=1)",
    "fold into a target, refused": "out[...] = emb[bad_bags].sum(axis=1)",
    "fold into a target, undone": "out[...] = emb[bags].sum(axis=1); emb[bad_bags]",
    "fold into a misaligned target": "x[1:33] = emb.sum(axis=0)",
    "fold into what it reads": "out[...] = out[::-1][bags].sum(axis=1)",
    "fold before a write": "_a, x[...] = x.max(), 0; _a",
    "fold into a new array": "out = emb[bags].sum(axis=1)",
    "fold into a result": "emb[bags[:9]].sum(axis=1)",
    "short segments": "out[...] = segment_sum(emb[bags.ravel()], short)",
    "a long segment": "out[...] = segment_sum(emb[bags.ravel()], one_long)",
    "short segments of bad ids": "out[...] = segment_sum(emb[bad_bags.ravel()], short)",
    "falling segments": "out[...] = segment_sum(emb[bags.ravel()], falling)",
    "short runs of reduceat": "add.reduceat(x, short * 40)",
}


@functools.cache
def operand(name):
    return OPERANDS[name](np.random.default_rng(list(name.encode())))


def case_for(path):
    names = OPERANDS.keys() & re.findall(r"\w+", PATHS[path])
    return Case(PATHS[path], {name: operand(name) for name in names})


def check(db, path):
    case = case_for(path)
    want = expected(case)
    assert want is not None, path
    assert mismatch(want, actual(db, case)) is None, path


@pytest.mark.parametrize("path", PATHS)
def test_path(db, path):
    check(db, path)


def warm_up(db, case):
    for name, array in case.arrays.items():
        db[name] = array
    points = max(array.size for array in case.arrays.values())
    for _ in range(HOT // 8 if points >= MANY else HOT):
        with contextlib.suppress(IndexError, ValueError):
            db.query(case.statement)


@pytest.mark.skipif(not DEVICE.startswith("cuda"), reason="only a GPU compiles")
@pytest.mark.timeout(300)
def test_every_path_once_compiled(start_daemon):
    with bulkhead.connect(start_daemon().socket) as db:
        for path in PATHS:
            warm_up(db, case_for(path))
        compiles = None
        while compiles != (compiles := db.status()["counters"]["compiles"]):
            time.sleep(1.5)
        assert compiles > 0
        for path in PATHS:
            check(db, path)
