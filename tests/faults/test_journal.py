"""A write happens once or not at all, whichever step of it fails."""

import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bulkhead
from faults.chaos import send_signal
from support import wait_until
from system.wire import Client, Failure, Stored

ARGUMENTS = {"i": np.array([900, 3, 3, -1, 17]), "v": np.arange(5)}
# Each gives a wrong answer if it is applied twice, or again after being half applied.
WRITES = [
    "a += 1",
    "a[5] += 1",
    "a[i] += v",
    "add.at(a, i, v)",
    "a[::-7] *= 3",
    "a[1:] = a[:-1]",
    "a[a % 5 == 0] += 1",
    "m[i[1:]] += 1",
    "m[:, i[1:3]] *= 2",
    "m.T[::2, 1:9] -= 1",
    "z[i[1:]] += 1",
    "a = a + 1",
    "a[i] += 1; m[3] += a[3]; a[i] *= 2",
    "_t = a[7] + 0; a = concatenate((a, v)); a[0] += _t; m[0, 0] += 1",
]


def fresh():
    return {
        "a": np.arange(1000),
        "m": np.arange(1200, dtype=np.float16).reshape(100, 12),
        "z": np.arange(500) * (1 + 2j),
    }


def store(db):
    db.query("a = x; m = y; z = w", **dict(zip("xyw", fresh().values(), strict=True)))


def assert_holds(db, expected, context=""):
    for name, value in zip("amz", db.query("a, m, z"), strict=True):
        assert_array_equal(value, expected[name], err_msg=context, strict=True)


def numpy_result(text):
    names = vars(np) | fresh() | ARGUMENTS
    exec(text, names)
    return names


@pytest.mark.parametrize("text", WRITES)
def test_a_later_error_undoes_a_write(shared_daemon, text):
    with Client(shared_daemon) as db, db.tidily():
        store(db)
        with pytest.raises(Failure, match="IndexError: index 5000 ") as caught:
            db.query(f"{text}; z[bad] = 0", bad=np.array([1, 5000]), **ARGUMENTS)
        assert caught.value.outcome == "NOT_APPLIED"
        assert_holds(db, fresh())
        db.query(text, **ARGUMENTS)
        assert_holds(db, numpy_result(text))


def test_writes_larger_than_the_standing_journal_are_undone(shared_daemon):
    with Client(shared_daemon) as db, db.tidily():
        db.query("a = arange(3000000)")
        text = "a[::3] = 0; a[i] = 1; a += 1; a[i] = 2; a[i + 3000000]"
        with pytest.raises(Failure, match="IndexError"):
            db.query(text, {"bounds": "RAISE"}, i=np.arange(0, 3000000, 15))
        with pytest.raises(Failure, match="ValueError"):
            db.query("a[i] = 1; zeros(-a[0])", {"bounds": "SKIP"}, i=np.array([-1, 0, 10**9]))
        assert db.query("(a == arange(3000000)).all()")


def test_sums_that_save_their_own_tiles_happen_once_among_deaths(daemon):
    """They run without a pause, so most deaths fall within one."""
    with bulkhead.connect(daemon.socket) as db, ThreadPoolExecutor(1) as pool:
        db.query("a = arange(n); i = arange(n // 2) * 2", n=2**23 + 100)
        stop = threading.Event()

        def add():
            for count in itertools.count(1):
                db.query("add.at(a, i, i)")
                if stop.is_set():
                    return count

        adding = pool.submit(add)
        try:
            for _ in range(8):
                wait_until(lambda: db.status()["state"] == "healthy", "whole pool")
                done = db.query("a[2]")
                wait_until(lambda done=done: db.query("a[2]") > done + 4, "more sums")
                serving = next(w for w in db.status()["workers"] if w["role"] == "serving")
                send_signal(daemon, serving["pid"], signal.SIGKILL)
        finally:
            stop.set()
        want = "arange(len(a)) * (1 + count * (arange(len(a)) % 2 == 0))"
        assert db.query(f"(a == {want}).all()", count=adding.result())
        assert db.status()["counters"]["retried"] > 0


sabotage = pytest.mark.cpu_only("the sabotaged worker is built for the CPU alone")


@sabotage
@pytest.mark.parametrize("text", WRITES)
def test_a_death_at_each_step_of_a_write(db, saboteur, text):
    expected = numpy_result(text)
    for step in itertools.count():
        store(db)
        saboteur.order(("KILL", step))
        db.query(text, **ARGUMENTS)
        deaths = saboteur.carried_out
        saboteur.order()
        assert_holds(db, expected, f"killed at step {step}")
        if deaths == 0:
            break
    # After the last step the supervisor has the reply, and there is nothing to retry.
    assert step >= 4 and db.counter("retried") >= step - 1


@sabotage
def test_a_second_death_at_each_step_of_the_recovery(db, saboteur):
    text = "a[i] += 1; m[3] += a[3]; a[i] *= 2; z[0] = a[900]"
    for step in range(16):
        store(db)
        saboteur.order(("KILL", 30), ("KILL", step))
        db.query(text, **ARGUMENTS)
        assert saboteur.carried_out == 2
        assert_holds(db, numpy_result(text), f"killed again at step {step}")


@sabotage
def test_a_death_in_a_write_that_reuses_a_piece_of_the_journal(db, saboteur):
    db.query("a = arange(400000)")
    for step in itertools.count():
        db.query("a += 1")
        saboteur.order(("KILL", step))
        db.query("a += 1")
        deaths = saboteur.carried_out
        saboteur.order()
        assert db.query("(a == arange(400000) + n).all()", n=2 * step + 2), f"killed at step {step}"
        if deaths == 0:
            break
    assert step >= 4


@sabotage
def test_a_death_in_a_large_write_from_an_upload(db, saboteur):
    data = np.arange(700_000)
    for step in itertools.count():
        db.query(f"a = ones({len(data)}, dtype=int64)")
        uploaded = db.upload(data)
        saboteur.order(("KILL", step), tasks_only=True)
        db.query("a += x; a[::2] *= 2; b = a + 1", x=uploaded)
        deaths = saboteur.carried_out
        saboteur.order()
        assert_array_equal(db.query("a"), (data + 1) * (2 - data % 2))
        if deaths == 0:
            break
    assert step >= 5
    db.query("del a, b")
    assert db.status()["memory"]["used"] == 0


@sabotage
def test_a_failure_of_each_task_changes_nothing(db, saboteur):
    store(db)
    for step in itertools.count():
        saboteur.order(("FAIL", step), tasks_only=True)
        try:
            db.query(WRITES[-2], **ARGUMENTS)
            break
        except Failure as failure:
            assert (failure.name, failure.outcome) == ("FaultedError", "NOT_APPLIED")
        assert_holds(db, fresh(), f"failed at task {step}")
    assert step >= 6 and saboteur.carried_out == 0 and db.counter("faults") == 0


@sabotage
@pytest.mark.parametrize("again", [[("FAIL", 0)], [("FAULT", 0), ("FAULT", 0)]])
def test_a_write_that_cannot_be_undone_damages_its_arrays(db, saboteur, again):
    store(db)
    saboteur.order(("KILL", 3), *again, tasks_only=True)
    with pytest.raises(Failure, match="DamagedError") as caught:
        db.query("a += 1; m += 1; a += z.size")
    assert caught.value.outcome == "UNKNOWN"
    assert [(entry.name, entry.damaged) for entry in db.listing().entries] == [
        ("a", True),
        ("m", True),
        ("z", False),
    ]
    for text in ["a[0]", "a[0] = 1", "a = a + 1", "b = a", "z[z.size - 1:][zeros(1) > 0]; a += 1"]:
        with pytest.raises(Failure, match="DamagedError: array 'a' holds part of a write"):
            db.query(text)
    db.query("del x", x=Stored("m"))
    assert db.query("a = arange(3); a").tolist() == [0, 1, 2]
    assert not any(entry.damaged for entry in db.listing().entries)
