"""db["name"] beside the ndarray that it stands for."""

import numpy as np
import pytest
from numpy import s_
from numpy.testing import assert_array_equal

import bulkhead

NAME = "encoder.layer.0; del ü"
KEYS = [
    1,
    np.int8(-1),
    s_[1, 2, 3],
    s_[1, 2, 3, ...],
    s_[()],
    s_[::-1, None, 1:],
    s_[-(10**30) : 10**30 : np.int64(2)],
    s_[..., [3, 0, 3]],
    s_[[[0], [1]], :, np.uint8([1, 1])],
    s_[0, (1, 1)],
    [],
    s_[:, np.array([True, False, True])],
    s_[False, [True, False]],
    True,
    np.ix_([0, 1], [2, 2]),
]


@pytest.fixture
def pair(db):
    array = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    db[NAME] = array
    return db[NAME], array


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_indexing(pair, key):
    handle, array = pair
    assert type(handle[key]) is type(array[key])
    assert_array_equal(handle[key], array[key], strict=True)
    values = -np.arange(array[key].size, dtype=np.float32).reshape(array[key].shape)
    for target in pair:
        target[key] = values
        np.add.at(target, key, 2)
        np.maximum.at(target, key, values)
    assert_array_equal(np.asarray(handle), array, strict=True)


@pytest.mark.parametrize("key", [2, 10**30, 1.0, "a", [0.5], s_[0, 0, 0, 0], s_[1.5:]], ids=str)
def test_bad_indices(pair, key):
    handle, array = pair
    with pytest.raises((IndexError, TypeError)) as numpy_error:
        array[key]
    with pytest.raises(numpy_error.type):
        handle[key]


def test_a_handle_keeps_its_connections_options(db):
    db["x"] = np.ones((2, 2))
    lenient = db.options(bounds="skip")["x"]
    np.add.at(lenient, s_[:, [-1, 1]], 1)
    assert_array_equal(lenient[[0, 2]], [[1, 2], [0, 0]])


def test_results_are_copies(pair):
    handle, array = pair
    handle[0][...] = -1
    assert_array_equal(handle, array)
    with pytest.raises(ValueError, match="copied"):
        np.asarray(handle, copy=False)


def test_attributes(pair):
    handle, array = pair
    for name in ("shape", "dtype", "ndim", "size"):
        assert getattr(handle, name) == getattr(array, name)
    assert len(handle) == 2
    assert_array_equal(list(handle), array)


def test_handles_are_arguments_indices_and_values(db, pair):
    handle, array = pair
    db["ids"], db["copy"] = [1, 1], handle
    assert_array_equal(db.query("t[ids]", t=handle), array[[1, 1]])
    assert_array_equal(db["copy"][db["ids"]], array[[1, 1]])


def test_a_handle_belongs_to_its_daemon(db, daemon, tmp_path):
    db["a"] = [1, 2]
    (tmp_path / "link").symlink_to(db.path)
    with bulkhead.connect(tmp_path / "link") as same, bulkhead.connect(daemon.socket) as other:
        assert same.query("x", x=db["a"]).tolist() == [1, 2]
        other["a"] = [3, 4]
        with pytest.raises(ValueError, match="another daemon"):
            other["b"] = db["a"]
        with pytest.raises(ValueError, match="another daemon"):
            other["a"] += db["a"]
        assert {name: other[name][:].tolist() for name in other} == {"a": [3, 4]}


def test_operators(db, pair):
    handle, array = pair
    assert_array_equal(handle[handle > 20], array[array > 20])
    db[NAME] *= 2
    assert_array_equal(handle, array * 2)
    with pytest.raises(TypeError):
        np.sqrt(array, out=handle)


def test_names(db):
    db["b"], db["a"] = np.zeros((2, 0), np.int8), 1.5
    assert db.list() == [("a", np.float64, (), False), ("b", np.int8, (2, 0), False)]
    handle = db["a"]
    del db["a"]
    assert ("a" in db, "b" in db, list(db)) == (False, True, ["b"])
    for use in (lambda: handle[0], lambda: handle.shape, lambda: db.__delitem__("a")):
        with pytest.raises(NameError, match="'a'"):
            use()
