"""Lookups while another process keeps the card busy, when they are done by copies."""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bulkhead
from conformance import campaign
from faults.chaos import Chaos
from support import wait_until

pytestmark = pytest.mark.gpu_only("only a GPU has time slices")

ROWS = 5000


@pytest.fixture
def db(daemon):
    """A fresh daemon's, so that it has met no other test's card."""
    with bulkhead.connect(daemon.socket) as connection:
        yield connection


@pytest.fixture
def busy_card(start_daemon):
    """Another daemon runs long kernels without a pause. Calling this ends that."""
    stop, socket = threading.Event(), start_daemon("--spares", 0).socket

    def work():
        with bulkhead.connect(socket) as other:
            while not stop.is_set():
                other.query("sin(arange(1 << 32) * 0.5).sum()")

    with ThreadPoolExecutor(2) as pool:
        workers = [pool.submit(work) for _ in range(2)]

        def end():
            stop.set()
            for worker in workers:
                worker.result()

        yield end
        end()


def launches(db):
    return db.status()["counters"]["launches"]


def uses_copies(db):
    before = launches(db)
    for _ in range(20):
        db.query("table[ids]", ids=np.arange(200))
    return launches(db) - before < 10


@pytest.mark.parametrize("width", [1, 101, 128])
def test_copies_give_what_kernels_do(db, busy_card, width):
    random = np.random.default_rng(width)
    db["table"] = table = random.integers(0, 255, (ROWS, width), np.uint8)
    wait_until(lambda: uses_copies(db), "copies")
    before = launches(db)
    for trial in range(100):
        dtype = [np.int16, np.int32, np.int64, np.uint64][trial % 4]
        ids = random.integers(-ROWS if trial % 4 < 3 else 0, ROWS, 1 + trial, dtype)
        wild = random.integers(-2 * ROWS, 2 * ROWS, 1 + trial)
        inside = (wild >= 0) & (wild < ROWS)
        for bounds, given, want in [
            ("raise", ids, table[ids]),
            ("wrap", wild, table[wild % ROWS]),
            ("skip", wild, table[wild % ROWS] * inside[:, None]),
        ]:
            got = db.options(bounds=bounds).query("table[ids]", ids=given)
            np.testing.assert_array_equal(got, want, strict=True)
    assert launches(db) - before < 100
    with pytest.raises(IndexError, match=str(ROWS)):
        db.query("table[ids]", ids=np.array([0, ROWS]))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
def test_keys_are_found_by_copies(db, busy_card, dtype):
    """Each index has a new seed and is half full, so some searches are long, and some wrap."""
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    db["table"] = table = random.integers(1, 255, (2048, 24), np.uint8)
    wait_until(lambda: uses_copies(db), "copies")
    launched = 0
    for _ in range(20):
        drawn = np.unique(random.integers(limits.min + 1, limits.max, 4000, dtype))
        drawn = random.permutation(drawn[drawn != ~dtype(0)])
        keys, unknown = np.append(drawn[:2047], ~dtype(0)), drawn[2047:2447]
        db["keys"] = keys
        with pytest.raises(KeyError, match=str(unknown[0])):
            db.query("table[index_of(keys, ids)]", ids=np.append(keys[:3], unknown[0]))
        # These have the bits of keys, but another value if the top bit is set.
        twins = keys[-400:].astype(np.int64 if dtype == np.uint64 else np.uint64)
        equal = (twins < 2**63) & (twins >= 0)
        before = launches(db)
        for at in np.array_split(random.permutation(2048), 8):
            got = db.query("table[index_of(keys, ids)]", ids=keys[at])
            np.testing.assert_array_equal(got, table[at], strict=True)
        lenient, text = db.options(bounds="skip"), "table[index_of(keys, ids, -1)]"
        assert not lenient.query(text, ids=unknown).any()
        np.testing.assert_array_equal(lenient.query(text, ids=twins), table[-400:] * equal[:, None])
        launched += launches(db) - before
    assert launched < 50


def test_a_table_is_read_by_copies_as_it_changes(db, busy_card):
    db["table"] = np.zeros((ROWS, 16), np.int64)
    items, launched = db.table("items"), 0
    for first in range(0, 20000, 1000):
        ids = np.arange(first, first + 1000) * 7919
        items.upsert(ids, emb=ids[:, None] + np.arange(8), price=-ids)
        items.delete(ids[:100])
        with pytest.raises(KeyError):
            items.get(ids[99:101], "emb")
        wait_until(lambda: uses_copies(db), "copies")
        before = launches(db)
        emb, price = items.get(ids[-120:], "emb", "price")
        launched += launches(db) - before
        np.testing.assert_array_equal(emb, ids[-120:, None] + np.arange(8))
        np.testing.assert_array_equal(price, -ids[-120:])
    assert launched < 10


def test_copies_see_every_write_and_outlive_a_worker(db, busy_card):
    db["table"] = np.zeros((ROWS, 16), np.int64)
    ids = np.arange(0, ROWS, 100)
    for value in range(1, 30):
        if value == 15:
            serving = next(w for w in db.status()["workers"] if w["role"] == "serving")
            os.kill(serving["pid"], signal.SIGKILL)
        wait_until(lambda: uses_copies(db), "copies")
        db.query("table[ids] = value", ids=ids, value=value)
        assert (db.query("table[ids]", ids=ids) == value).all()


def test_kernels_return_once_the_card_is_free(db, busy_card):
    db["table"] = np.zeros((ROWS, 16), np.int64)
    wait_until(lambda: uses_copies(db), "copies")
    busy_card()
    wait_until(lambda: not uses_copies(db), "kernels")


def test_conformance_and_chaos_hold(start_daemon, busy_card):
    daemon = start_daemon("--spares", 2, "--watchdog", "5s")
    assert not campaign.run(daemon.socket, 200, 0, 2).mismatches
    with contextlib.closing(Chaos(daemon, 0)) as chaos:
        chaos.round(2, 400)
