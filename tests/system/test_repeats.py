"""The daemon remembers verdicts and plans, but answers a repeated query afresh."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from system import bulkhead_pb2 as pb
from system.wire import Failure, described


@pytest.mark.parametrize(
    "text",
    ["t[i]", "t[i[2:]]", "t[3:, 1:5][i]", "t[::-1][i]", "t[k]", "t[s]", "t[k] * f", "t[k] + u[s]"],
)
def test_each_repeat_sees_its_own_arguments_and_arrays(db, text):
    random = np.random.default_rng(0)
    buffer = db.share(1, 1 << 16)
    for turn in range(60):
        if turn % 7 == 0:
            shape, dtype = (random.integers(20, 22), 8), random.choice(["float32", "int32"])
            stored = {name: random.integers(0, 999, shape).astype(dtype) for name in "tu"}
            db.query("t = a; u = b", a=stored["t"], b=stored["u"])
        ids = random.integers(-17, 17, random.integers(5, 7))
        given = {"k": int(ids[0] % 2), "s": ids[1], "f": float(ids[2] % 2)}
        at, to = (int(random.choice([0, 3, 8, 16, 48])) + start for start in (0, 4096))
        buffer[at : at + ids.nbytes] = ids.view(np.uint8)
        shared = described(ids, shared=pb.Range(buffer=1, offset=at, size=ids.nbytes))
        options = {"output": pb.Range(buffer=1, offset=to, size=4096)} if turn % 3 else {}
        got = db.query(text, options, i=shared if turn % 2 else ids, **given)
        assert_array_equal(got, eval(text, stored | given | {"i": ids}), strict=True)


def test_a_repeat_checks_its_ids_under_its_own_bounds(db):
    db.query("t = arange(1, 6)")
    for _ in range(3):
        assert db.query("t[i]", i=np.array([1, 2])).tolist() == [2, 3]
        assert db.query("t[i]", {"bounds": "WRAP"}, i=np.array([1, 7])).tolist() == [2, 3]
        assert db.query("t[i]", {"bounds": "SKIP"}, i=np.array([1, 7])).tolist() == [2, 0]
        with pytest.raises(Failure, match="IndexError: index 7 is out of bounds"):
            db.query("t[i]", i=np.array([1, 7]))


def test_arguments_that_once_overlapped_are_not_confused(db):
    db.query("t = arange(10) * 10")
    db.share(1, 4096).view(np.int64)[:4] = [1, 2, 3, 4]

    def ids(at):
        return described(np.zeros(2, np.int64), shared=pb.Range(buffer=1, offset=at, size=16))

    for first, second in [(0, 0), (0, 16), (16, 0)]:
        got = db.query("t[(a, b)[0]]", a=ids(first), b=ids(second))
        assert got.tolist() == ([30, 40] if first else [10, 20])
