"""Sizes at which 32-bit offsets and CUDA's grid limits give out.

The data is made on the device from a closed form, and checked there or by samples. The CPU runs the
same statements at a small size, so that a failure on a GPU is a failure of size.
"""

import itertools

import numpy as np
import pytest

import bulkhead
from support import DEVICE

from .case import Case
from .compare import actual, mismatch
from .oracle import expected

FULL_SIZE = DEVICE.startswith("cuda")
WORD = 2**32 if FULL_SIZE else 2**16
N = WORD + WORD // 2**10
GRID = 65_535 if FULL_SIZE else 255
BINS = 10_000_000 if FULL_SIZE else 10_000
BUDGET = 2**30 if FULL_SIZE else 2**25
PERIOD = 251
EDGES = np.array([0, WORD // 2 - 1, WORD // 2, WORD // 2 + 1, WORD - 1, WORD, WORD + 1, N - 1])


def total(count):
    """The sum of the first count elements of the big array."""
    periods, rest = divmod(count, PERIOD)
    return periods * sum(range(PERIOD)) + sum(range(rest))


@pytest.fixture
def run(db):
    """Runs requests in which `a` is arange(N) % PERIOD as uint8, and `b` and `c` are free."""
    names = {name: db[f"large.{name}"] for name in "abc"}

    def query(text, **arguments):
        return db.options(timeout=120).query(text, **names, **arguments)

    query("a = (arange(n) % period).astype(uint8)", n=N, period=PERIOD)
    yield query
    for handle in names.values():
        if handle.name in db:
            del db[handle.name]


def test_gather(run):
    ids = np.concatenate([EDGES, np.random.default_rng(0).integers(N, size=100_000)])
    assert run("a.sum()") == total(N)
    assert np.array_equal(run("a[ids]", ids=ids), ids % PERIOD)
    assert np.array_equal(run("a[ids]", ids=ids - N), ids % PERIOD)
    assert np.array_equal(run("a[::-1][ids]", ids=ids), (N - 1 - ids) % PERIOD)
    with pytest.raises(IndexError, match=f"index {N} is out of bounds"):
        run("a[ids]", ids=np.append(ids, N))


def test_gather_with_a_result_as_large(run):
    run("b = a[n - 1 - arange(n)]", n=N)
    assert np.array_equal(run("b[ids]", ids=EDGES), (N - 1 - EDGES) % PERIOD)
    assert run("(b == a[::-1]).all()")


def test_int32_row_ids_whose_offsets_pass_32_bits(run):
    width = 64
    ids = np.unique(EDGES // width).astype(np.int32)
    rows = (ids.astype(np.int64)[:, None] * width + np.arange(width)) % PERIOD
    assert np.array_equal(run("a.reshape(-1, w)[ids]", w=width, ids=ids), rows)
    assert np.array_equal(run("a.reshape(-1, w)[ids].sum(axis=0)", w=width, ids=ids), rows.sum(0))
    run("a.reshape(-1, w)[ids] = 255", w=width, ids=ids)
    assert np.array_equal(run("flatnonzero(a == 255)[::w]", w=width), ids.astype(np.int64) * width)
    assert run("a.sum()") == total(N) - int(rows.sum()) + 255 * rows.size


def test_scatter(run):
    run("a[ids] = values", ids=np.tile(EDGES, 2), values=np.repeat([1, 252], len(EDGES)))
    run("add.at(a, ids, 1)", ids=np.tile(EDGES, 3))
    assert np.array_equal(run("flatnonzero(a == 255)"), EDGES)
    assert run("a.sum()") == total(N) + int((255 - EDGES % PERIOD).sum())


@pytest.mark.parametrize("position", [WORD // 2 + 5, WORD + 7])
def test_scalar_store_and_argmax(run, position):
    run("a[i] = 255; a[-1] = 255", i=position)
    assert run("a.argmax(), (255 - a).argmin()") == (position, position)
    assert run("a[i], count_nonzero(a == 255)", i=position) == (255, 2)


def test_sparse_mask(run):
    count, residue = WORD + 1, WORD % PERIOD
    positions = range(residue, count, PERIOD)  # They end at the very last element.
    run("b = a[:n] == r; c = flatnonzero(b)", n=count, r=residue)
    assert run("len(c), c[-1]") == (len(positions), WORD)
    assert run("(c == r + arange(len(c)) * period).all()", r=residue, period=PERIOD)
    assert run("(nonzero(b)[0] == c).all()")
    assert run("a[1:n + 1][b].sum()", n=count) == len(positions) * ((residue + 1) % PERIOD)
    run("a[:n][b] = 255", n=count)
    assert run("a.sum()") == total(N) + len(positions) * (255 - residue)


def test_mask_that_selects_more_than_32_bits_can_count(run):
    run("b = ones(n, dtype=bool); b[3] = False", n=WORD + 2)
    assert run("count_nonzero(b)") == WORD + 1
    ranks = EDGES[EDGES <= WORD]
    positions = ranks + (ranks >= 3)
    assert np.array_equal(run("nonzero(b)[0][ranks]", ranks=ranks), positions)
    run("c = a[:len(b)][b]")
    assert run("len(c), c.sum()") == (WORD + 1, total(WORD + 2) - 3)
    assert np.array_equal(run("c[ranks]", ranks=ranks), positions % PERIOD)


def test_nonzero_in_two_dimensions(run):
    run("a[ids] = 255", ids=EDGES)
    rows, columns = run("nonzero(a.reshape(-1, 64) == 255)")
    assert np.array_equal(rows * 64 + columns, EDGES)


def test_broadcast_view_of_a_small_array(db):
    x, rows = np.arange(7, dtype=np.int8), WORD // 7 + 1
    view = "broadcast_to(x, (rows, 7))"
    assert db.query(f"{view}.sum(), count_nonzero({view})", x=x, rows=rows) == (21 * rows, 6 * rows)
    assert np.array_equal(db.query(f"{view}.sum(axis=0)", x=x, rows=rows), np.arange(7) * rows)
    ids = EDGES[EDGES <= WORD]
    assert np.array_equal(db.query(f"{view}.flat[ids]", x=x, rows=rows, ids=ids), ids % 7)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(
    "statement",
    [
        "a[{0}i], a[{0}m], a[a % 3 == 0], nonzero(a % 3), a.T + 1",
        "a[[1, 0]], a[:, [1, 0]], a[..., [1, 0]], a.sum(axis=0), a.max(axis=1), a.argmax(axis=2)",
        "a[{0}i] = a; a[{0}m] += 1",
        "add.at(a, [1, 0, 1], 1); a[:, [1, 1]] = a[:, :2]; a[..., [0]] = 7",
    ],
)
def test_an_axis_longer_than_a_grid(db, statement, axis):
    length, random = GRID + 4466, np.random.default_rng(0)
    shape = [2, 3]
    shape.insert(axis, length)
    arrays = {
        "a": random.integers(1000, size=shape, dtype=np.int32),
        "i": random.integers(-length, length, length),
        "m": random.random(length) < 0.97,
    }
    case = Case(statement.format(":, " * axis), arrays)
    assert mismatch(expected(case), actual(db, case)) is None


def test_many_bins(run):
    run("b = arange(n) * 7 % bins", n=3 * BINS + 1, bins=BINS)
    run("c = bincount(b)")
    assert run("len(c), c[0], c[1:].min(), c[1:].max()") == (BINS, 4, 3, 3)
    run("add.at(c, b, b)")
    assert run("(c[1:] == 3 + 3 * arange(1, len(c))).all()")


def test_reduction_over_many_columns(run):
    columns = GRID * 32 + 33
    sums = (np.arange(3 * columns) % PERIOD).reshape(3, columns).sum(axis=0)
    assert np.array_equal(run("a[:3 * n].reshape(3, n).sum(axis=0)", n=columns), sums)
    assert np.array_equal(run("a[:3 * n].reshape(3, n).T.sum(axis=1)", n=columns), sums)


def test_scratch_running_out_is_an_error_and_never_a_wrong_answer(start_daemon):
    """The operands grow until they alone are too many, so each stage in turn runs out."""
    statements = {
        "x[i] = v": "(x == v[::-1]).all()",
        "add.at(x, i, v)": "(x == v[::-1]).all()",
        "x[v >= 0] = v[i]": "(x == v[::-1]).all()",
        "x[...] = flatnonzero(v >= 0)": "(x == v).all()",
    }
    outcomes = {statement: set() for statement in statements}
    with bulkhead.connect(start_daemon("--memory", BUDGET).socket) as db:
        for step in itertools.count():
            try:
                n = int(BUDGET / 400 * 1.2**step)
                db.query("x = zeros(n, dtype=int32); v = arange(n, dtype=int32); i = v[::-1]", n=n)
            except MemoryError:
                break
            for statement, check in statements.items():
                try:
                    db.query(statement)
                except MemoryError:
                    outcomes[statement].add("refused")
                    assert not db.query("x.any()"), (statement, n)
                else:
                    outcomes[statement].add("done")
                    assert db.query(check), (statement, n)
                    db.query("del x")
                    db.query("x = zeros(n, dtype=int32)", n=n)
            db.query("del x, v, i")
        assert db.status()["counters"]["faults"] == 0
    assert outcomes == {statement: {"done", "refused"} for statement in statements}
