"""index_of, and the index behind it."""

import asyncio

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bulkhead

INTEGERS = [np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)]
N = 100_000


def index_of(keys, ids, default=None):
    first = {}
    for position, key in enumerate(keys.tolist()):
        first.setdefault(key, position)
    return np.array([first.get(key, default) for key in ids.ravel().tolist()]).reshape(ids.shape)


def built(db):
    return db.status()["counters"]["indexes_built"]


def extremes(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [high, 0, low, 1, -1, high // 2 + 1, 255, 2**63 - 1, 2**32 - 1, 0, high]
    return np.array([value for value in values if low <= value <= high], dtype)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_compare_by_value_and_the_first_wins(db, dtype):
    db["keys"] = keys = extremes(dtype)
    db["rows"] = rows = np.arange(1, len(keys) * 3 + 1).reshape(-1, 3)
    for ids in map(extremes, INTEGERS):
        want = index_of(keys, ids, -1)
        for given in (db["keys"], keys):
            found = db.query("index_of(k, ids, default=-1)", k=given, ids=ids)
            assert_array_equal(found, want, strict=True)
        lenient = db.options(bounds="skip").query("rows[index_of(keys, ids, -1)]", ids=ids)
        assert_array_equal(lenient, rows[want] * (want >= 0)[:, None])
        known = db.query("rows[index_of(keys, ids)]", ids=ids[want >= 0])
        assert_array_equal(known, rows[want[want >= 0]])


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("index_of(keys, 30)", 2),
        ("index_of(keys, [[30], [10]])", [[2], [0]]),
        ("index_of(keys, [])", []),
        ("index_of(keys, [5, 20], default=len(keys))", [3, 1]),
        ("index_of(keys, [5, 6, 20], default=[7, 8, 9])", [7, 8, 1]),
        ("index_of(keys[:2], [30, 20], default=-1)", [-1, 1]),
        ("index_of(keys[::-1], [30, 20])", [0, 1]),
        ("index_of(keys[1:], [30, 20])", [1, 0]),
        ("index_of(keys + 1, [31])", [2]),
        ("index_of(keys[:0], [1], default=4)", [4]),
        ("index_of(keys, keys[::-1])[1:]", [1, 0]),
        ("keys[0] = 30; index_of(keys, [30, 10], default=-1)", [0, -1]),
        ("index_of(keys, 10); extend(keys, [40]); index_of(keys, [40, 10])", [3, 0]),
        ("keys[index_of(keys, [10, 20])] = [20, 10]; index_of(keys, [10, 20])", [1, 0]),
    ],
)
def test_values(db, text, want):
    db["keys"] = np.array([10, 20, 30], np.uint64)
    assert_array_equal(db.query(text), np.array(want, np.int64), strict=True)


@pytest.mark.parametrize("bounds", ["raise", "wrap", "skip"])
@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        ("index_of(keys, ids)", KeyError, "id 18446744073709551615 is not"),
        ("keys[index_of(keys, ids)]", KeyError, "id 18446744073709551615 is not"),
        ("index_of(keys, ids)[:1]", KeyError, "id 18446744073709551615 is not"),
        ("keys[0] = 1; keys[index_of(keys, [20, -4])] = 0", KeyError, "id -4 is not"),
        ("index_of(keys[:0], 7)", KeyError, "id 7 is not"),
        ("index_of(keys, [1.5])", TypeError, "ids of index_of must be integers"),
        ("index_of(keys / 2, [1])", TypeError, "keys of index_of must be integers"),
        ("index_of(keys[None], [1])", ValueError, "1-d"),
        ("index_of(keys, [1], default=0.5)", TypeError, "default"),
        ("index_of(keys, [1], default=[1, 2])", ValueError, "default"),
    ],
)
def test_errors(db, bounds, text, error, words):
    db["keys"] = np.array([10, 20, 30])
    with pytest.raises(error, match=words):
        db.options(bounds=bounds).query(text, ids=np.array([20, 2**64 - 1, 5], np.uint64))
    assert db.query("index_of(keys, [10, 20, 30])").tolist() == [0, 1, 2]


@pytest.mark.parametrize("keys", ["_i", "_i << 46", "~_i", "_i << 32 | _i"])
def test_regular_keys(db, keys):
    db.query(f"_i = arange({2**18}, dtype=uint64); keys = {keys}")
    assert db.query("(index_of(keys, keys[::-1]) == arange(len(keys))[::-1]).all()")


@pytest.mark.gpu_only("only a GPU's lookups share a launch")
def test_lookups_in_several_columns_are_one_launch(db):
    db.query(f"keys = arange({N}) * 7; a = arange({N * 4}).reshape(-1, 4); b = -arange({N})")
    text = "a[index_of(keys, ids)], b[index_of(keys, ids)], b[[5, 3]]"
    db.query(text, ids=np.array([0]))
    before = db.status()["counters"]["launches"]
    a, b, listed = db.query(text, ids=np.array([14, 7]))
    assert db.status()["counters"]["launches"] <= before + 1  # None, if the card is busy.
    assert (a[:, 0].tolist(), b.tolist(), listed.tolist()) == ([8, 4], [-2, -1], [-5, -3])


@pytest.mark.parametrize("count", [3, 1024, 1025])
def test_lookups_in_several_columns_that_arrive_together_keep_their_own_ids(db, count):
    db.query(f"keys = arange({N}) * 7; a = arange({N}, dtype=int32); b = -a")
    text = "a[index_of(keys, ids)], b[index_of(keys, ids[1:])], a[ids[:2] // 7]"
    asked = np.random.default_rng(0).integers(N, size=(200, count))

    async def main():
        async with bulkhead.connect_async(db.path) as other:
            return await asyncio.gather(*(other.query(text, ids=7 * at) for at in asked))

    for at, got in zip(asked, asyncio.run(main()), strict=True):
        assert [x.tolist() for x in got] == [at.tolist(), (-at[1:]).tolist(), at[:2].tolist()]


def test_a_lookup_by_key_is_one_launch(db):
    db.query(f"keys = arange({N}, dtype=uint64) * 7; rows = arange({N * 4}).reshape(-1, 4)")
    db.query("index_of(keys, 0)")
    before = db.status()["counters"]
    for i in range(5):
        assert db.query("rows[index_of(keys, ids)]", ids=np.array([7 * i]))[0, 0] == 4 * i
    after = db.status()["counters"]
    assert [after[name] - before[name] for name in ("launches", "indexes_built")] == [5, 0]


def test_lookups_that_arrive_together_build_one_index(db):
    db.query(f"keys = arange({N})")
    before = built(db)

    async def main():
        async with bulkhead.connect_async(db.path) as other:
            asked = [other.query("index_of(keys, ids)", ids=np.array([i])) for i in range(50)]
            return await asyncio.gather(*asked)

    assert np.ravel(asyncio.run(main())).tolist() == list(range(50))
    assert built(db) == before + 1


@pytest.mark.parametrize("workers", [1, 2])
def test_small_writes_and_refusals_keep_the_index(start_daemon, workers):
    with bulkhead.connect(start_daemon("--workers", workers).socket) as db:
        table = db.table("t")
        table.upsert(np.arange(N), x=np.arange(N))
        for i in range(100):
            with pytest.raises(KeyError):
                table.get([-5], "x")
            table.upsert([i, N + i], x=[-1, -2])
            table.delete([1000 + i])
            with pytest.raises(IndexError):
                db.query("k[3] = -9; extend(k, [-8]); k[k[:1] + 2**40]", k=db["t.id"])
        found = table.get([99, N + 99, 1099, 1100, -9, -8], "x", default=7)
        assert (found.tolist(), built(db)) == ([-1, -2, 7, 1100, 7, 7], 1)
        assert db.status()["memory"]["indexes"] >= 32 * N
        table.drop()
        assert db.status()["memory"]["used"] == 0


WRITES = [
    "k[i] = v",
    "k[i[0]] = v[0]",
    "k[i] += 1",
    "add.at(k, i, v)",
    "k[i] = k[i[::-1]]",
    "k[n - 3 : n] = v[:3]",
    "k[n - 1 :: -1][:40:10] = v",
    "k[k == v[0]] = v[1]",
    "k.reshape(-1, 1)[i, :] = v[:, None]",
    "k[: n // 2 * 2].reshape(-1, 2)[i // 2 - 1] = v[:2]",
    "k = concatenate([k, v])",
    "k = concatenate([k, v, v + 1])",
    "k = k[: len(k) - 4]",
    "k = k.reshape(1, -1); k[0, 2] = v[0]; k = k.ravel()",
    "_m = k; del k; k = _m",
]


@pytest.mark.parametrize("spread", [400, 2**40])
def test_the_index_follows_any_writes(db, spread):
    """With a small spread the keys are often repeated."""
    random = np.random.default_rng(spread)
    db["k"] = keys = random.choice(spread, 300, replace=False)
    for _ in range(300):
        steps = random.choice(WRITES, random.integers(1, 4)).tolist()
        if random.random() < 0.3:
            steps.insert(random.integers(len(steps)), "index_of(k, v, default=0)")
        n = len(keys) - 12
        given = {"i": random.integers(n, size=4), "v": random.integers(spread, size=4), "n": n}
        names = {"k": keys.copy(), "index_of": lambda *_, default: None, **given}
        exec("; ".join(steps), {"add": np.add, "concatenate": np.concatenate}, names)
        db.query("; ".join(steps), **given)
        ids, keys = np.r_[keys, names["k"], given["v"]], names["k"]
        found = db.query("index_of(k, ids, default=-1)", ids=ids)
        assert_array_equal(found, index_of(keys, ids, -1), str(steps))


def test_a_result_that_cannot_fit_is_refused(start_daemon):
    with bulkhead.connect(start_daemon("--memory", 2**25).socket) as db:
        db.query("keys = arange(10)")
        with pytest.raises(MemoryError):
            db.query("index_of(keys, arange(2**23), default=-1)")


def test_a_large_assignment_drops_the_index(db):
    db.query(f"keys = arange({4 * N})")
    db.query("index_of(keys, 0)")
    db.query(f"keys[...] = arange({4 * N}) + 5")
    assert db.query("index_of(keys, [4, 5], default=-1)").tolist() == [-1, 0]


@pytest.mark.parametrize("size", ["20 * 2**20", "(keys[1:2] * 20 * 2**20).sum()"])
def test_an_index_never_causes_a_refusal(start_daemon, size):
    """The supervisor knows the first size, and only the worker learns the second."""
    with bulkhead.connect(start_daemon("--memory", 2**26).socket) as db:
        db.query(f"keys = arange({2**20})")
        db.query("index_of(keys, 0)")
        assert db.status()["memory"]["indexes"] >= 2**25
        db.query(f"other = ones({size}, int8)")
        ids = np.array([[5, -1], [2**20 - 1, 5]])
        assert_array_equal(db.query("index_of(keys, ids, default=-1)", ids=ids), ids)
        assert db.query("index_of(keys, -3, default=9)") == 9
        assert db.status()["memory"]["indexes"] == 0
        db.query("del other")
        assert db.query("index_of(keys, 7)") == 7
        assert db.status()["memory"]["indexes"] >= 2**25
