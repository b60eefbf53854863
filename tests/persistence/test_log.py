"""The write-ahead log: what it keeps, what it costs, and how it agrees with the store."""

import numpy as np
import pytest

import bulkhead
from faults.history import NUMPY
from persistence.disk import STALL, Kind
from persistence.service import run, status
from persistence.test_checkpoints import on_disk, reboot, served
from support import BUILD, DEVICE, Manager, wait_until
from system import bulkhead_pb2 as pb
from system.wire import Client, Failure

cpu_only = pytest.mark.cpu_only


# Each is cut into patches in another way. x has 700 rows of 1,000 elements.
REGIONS = [
    "x[...] = 7",
    "x[::-1, 1::2] = x[:, :500] + 1",
    "x.T[3:900:2] = 5",
    "x.reshape(2, -1)[array([1])] += 1",
    "x.reshape(4, 350, 500)[array([3, 0]), :, ::-1] -= 2",
    "x[arange(0, 700, 2)] = 3",
    "x.reshape(-1)[arange(200000) * 3] = 9",
    "add.at(x, (arange(5000) % 700, arange(5000) % 11), 1)",
    "x[x % 5 == 0] = 0",
    "x += 1; x *= 2; x[5] = 0",
    "x[3, 4] = 1; y = zeros((900, 1000)); y[450, 3] = 1",
]


@pytest.mark.parametrize("dtype", ["int64", "complex128"])
def test_every_shape_of_write_comes_back(start_service, dtype):
    service, arrays = start_service(capacity=0), {}
    for i, text in enumerate(REGIONS):
        if dtype == "complex128" and "%" in text:
            continue
        text = f"x = arange(700000).reshape(700, -1).astype({dtype})\n{text}".replace("x", f"x{i}")
        for line in text.replace(f"complex{i}", "complex").splitlines():
            run(service, line)
            exec(line, dict(NUMPY), arrays)
    reboot(service)
    with bulkhead.connect(service.socket) as db:
        np.testing.assert_equal({name: np.asarray(db[name]) for name in db}, arrays)


def test_a_sum_that_saves_its_own_tiles_comes_back(start_service):
    service, size = start_service(capacity=0), 2**23 + 20_000
    run(service, f"a = zeros({size}, int32); i = arange(1 << 22) * 2 + 500")
    run(service, "add.at(a[12:-9000], i, i.astype(int32))")
    reboot(service)
    want, ids = np.zeros(size, np.int32), np.arange(1 << 22) * 2 + 500
    want[12 + ids] = ids
    with bulkhead.connect(service.socket) as db:
        np.testing.assert_array_equal(db["a"], want)


@cpu_only
def test_rows_that_are_skipped_or_repeated(start_service):
    service = start_service(capacity=0)
    with Client(service) as db:
        db.query("a = zeros((1000, 2), int8)")
        db.query("a[i] = i[:, None]", {"bounds": "SKIP"}, i=np.array([5, -1, 5, 1000, 7]))
        db.query("a[i] = 1", {"bounds": "SKIP"}, i=np.array([-1]))
        expected = db.query("a").tolist()
    reboot(service)
    assert served(service) == {"a": expected}
    assert expected[5:8] == [[5, 5], [0, 0], [7, 7]]


def test_the_outputs_of_a_users_kernel_are_logged(start_service):
    pretending = {"executable": BUILD / "tests/pretending/bulkheadd"} if DEVICE == "cpu" else {}
    service = start_service(capacity=0, **pretending)
    source = """extern "C" __global__ void add(long long k, const long long *x, long long *out) {
        out[blockIdx.x] = x[blockIdx.x] + k;
    }"""
    sizes = {"small": 5, "large": 200_000}
    with bulkhead.connect(service.socket) as db:
        for name, size in sizes.items():
            output = bulkhead.Output(size, np.int64, store=name)
            db.kernel(source, "add", np.int64(1), np.arange(size), output, grid=size, block=1)
    reboot(service)
    assert served(service) == {name: list(range(1, size + 1)) for name, size in sizes.items()}


@cpu_only
def test_an_array_that_is_read_in_several_windows(start_service):
    """A window is 128 MiB, and one of these rows lies across its end."""
    service, ids = start_service(capacity=0), "array([140000, 3, 134217, 70000])"
    run(service, "a = zeros((140001, 1000), uint8)")
    run(service, f"a[{ids}] = arange(1000) % 251")
    with Client(service) as db:
        db.call(checkpoint=pb.Checkpoint())
    run(service, f"a[{ids}] += 1")
    reboot(service)
    assert run(service, f"all(a[{ids}] == arange(1000) % 251 + 1)")
    assert run(service, "count_nonzero(a)") == 4000


@cpu_only
def test_a_write_that_keeps_no_undo_record_still_needs_no_memory(start_service):
    service = start_service("--memory", "32M", capacity=0)
    run(service, "a = zeros(3000000)")
    run(service, "a[1:] = 2")
    reboot(service)
    assert run(service, "a.sum()") == 5999998


@cpu_only
def test_the_disk_takes_at_most_three_times_the_bytes_changed(start_on_disk, disk):
    service, random = start_on_disk(), np.random.default_rng(0)
    rows = np.ones((2000, 128), np.float32)
    with Client(service) as db:
        db.query("t = zeros((20000, 128), float32)")
        began, changed = disk.now(), 0
        for count in [1] * 200 + [2000] * 85:
            db.query("t[ids] = rows", ids=random.permutation(20000)[:count], rows=rows[:count])
            changed += count * 512
            if changed == 200 * 512:
                assert sum(len(e.data) for e in disk.events(began)) < 1.5 * changed
        total = db.query("t.sum()")
        wait_until(lambda: db.status()["log"]["bytes"] < changed / 3, "trimmed log")
    assert sum(len(e.data) for e in disk.events(began) if e.kind == Kind.WRITE) < 3 * changed
    assert "checkpoint of 1 arrays" in service.log
    reboot(service)
    assert run(service, "t.sum()") == total


@cpu_only
def test_deleting_arrays_frees_the_disk(start_service):
    service = start_service(capacity=0)
    run(service, "a = ones(9000000); b = ones(1)")
    run(service, "del a")
    wait_until(lambda: status(service)["log"]["bytes"] < 1000, "trimmed log")
    assert on_disk(service) == {"b": [1]}


@cpu_only
def test_writers_do_not_wait_for_a_checkpoint(start_on_disk, disk):
    service = start_on_disk()
    with Client(service) as db, Client(service) as operator:
        db.query("a = ones(3); b = ones(1)")
        disk.order(STALL, [Kind.RENAME])
        checkpoint = operator.send(checkpoint=pb.Checkpoint())
        wait_until(lambda: disk.carried_out, "stalled checkpoint")
        db.query("a += 1; c = b + 1; del b")
        assert db.status()["checkpoint"]["running"]
        disk.lift()
        operator.wait(checkpoint)
    assert on_disk(service) == {"a": [1, 1, 1], "b": [1]}
    reboot(service)
    assert served(service) == {"a": [2, 2, 2], "c": [2]}


@cpu_only
@pytest.mark.parametrize("capacity", [0, 4096])
def test_reads_do_not_wait_for_a_sync_and_writes_share_one(start_on_disk, disk, capacity):
    service = start_on_disk(capacity=capacity)
    with Client(service) as db, Client(service) as writer:
        db.query("a = zeros(1)")
        syncs = db.status()["log"]["syncs"]
        disk.order(STALL, [Kind.SYNC])
        writes = [writer.start("a += 1") for _ in range(50)]
        assert writer.query("a") == 50
        assert db.query("a") == 50
        assert not writer.early
        disk.lift()
        for write in writes:
            writer.finish(write)
        assert db.status()["log"]["syncs"] - syncs <= 2


@cpu_only
@pytest.mark.parametrize("text", ["a += 1", "a = ones(1)", "b = a; del a", "big[...] = 1"])
def test_a_write_is_not_read_before_the_kernel_has_its_record(start_on_disk, disk, text):
    service = start_on_disk(capacity=4096)
    with Client(service) as db, Client(service) as writer:
        db.query("a = zeros(1); big = zeros(3000000); other = ones(1)")
        disk.order(STALL, [Kind.WRITE])
        write = writer.start(text)
        wait_until(lambda: disk.carried_out, "stalled disk")
        with pytest.raises(Failure, match="TimeoutError"):
            db.query("a + big[0]", {"timeout_us": 50_000})
        assert db.query("other") == 1
        assert db.status()["log"]["queued_bytes"] < 6 << 20
        disk.lift()
        writer.finish(write)


@cpu_only
@pytest.mark.parametrize(("durability", "left"), [("sync", 2), ("async", 2), ("off", 1)])
def test_a_start_that_may_have_lost_writes_says_so(start_service, durability, left):
    service = start_service("--durability", durability)
    with bulkhead.connect(service.socket) as db:
        db.query("a = ones(1)")
        db.checkpoint()
        db.query("a += 1")
        before = db.status()
        assert before["durability"] == durability
        reboot(service)
        if durability != "sync":
            with pytest.raises(bulkhead.UnavailableError, match="may have been lost"):
                db.query("a")
            assert "may have been lost" in db.status()["reason"]
        assert db.query("a") == left
        assert (db.status()["epoch"] == before["epoch"]) == (durability == "sync")
        db.checkpoint()
        wait_until(lambda: db.status()["state"] == "healthy", "end of the alarm")


@cpu_only
def test_async_syncs_within_about_a_second(start_service):
    service = start_service("--durability", "async", capacity=0)
    run(service, "a = ones(1)")
    wait_until(lambda: status(service)["log"]["syncs"] > 0, "sync", timeout=10)
    assert status(service)["log"]["sync_ms"] > 0


@cpu_only
@pytest.mark.parametrize("flags", [["--durability", "off"], ["--checkpoints", "off"]])
def test_writes_made_with_no_log_are_saved_when_a_restart_turns_it_on(start_service, flags):
    service = start_service()
    run(service, "a = ones(1); b = ones(1)")
    service.kill()
    service.flags += flags
    run(service.start(), "a += 1")
    service.kill()
    del service.flags[-2:]
    run(service.start(), "b += 2")
    reboot(service)
    assert served(service) == {"a": [2], "b": [3]}


@cpu_only
def test_a_restart_under_systemd_reads_and_writes_no_array(start_on_disk, disk):
    service = start_on_disk(capacity=4096)
    run(service, "a = ones(1000000)")
    service.kill()
    began = disk.now()
    run(service.start(), "a[0] = 5")
    assert sum(len(event.data) for event in disk.events(began)) < 1000
    assert "restored" not in service.log
    reboot(service)
    assert run(service, "a[:2]").tolist() == [5, 1]


@cpu_only
def test_a_takeover_logs_what_the_kernel_was_never_given(start_on_disk, disk):
    service = start_on_disk(capacity=4096)
    with Client(service) as db:
        db.query("a = zeros(2); b = ones(1); c = zeros(1)")
        db.query("c += 1")
        disk.order(STALL, [Kind.WRITE])
        for text in ["a, b = b, a", "b[1] = 5", "d = b + 1; del c"]:
            db.start(text)
        with pytest.raises(Failure, match="not yet in the log"):
            db.query("d", {"timeout_us": 500_000})
        service.kill()
    disk.lift()
    expected = {"a": [1], "b": [0, 5], "d": [1, 6]}
    assert served(service.start()) == expected
    assert "checkpoint of" not in service.log
    reboot(service)
    assert served(service) == expected


@cpu_only
def test_the_log_mends_an_array_that_the_descriptor_store_has_lost(start_service):
    service = start_service()
    before = set(service.store)
    run(service, "a = arange(2); a[0] = 5")
    service.kill()
    (name,) = set(service.store) - before
    service.lose(name)
    assert "damaged" in str(status(service.start())["alarms"])
    service.terminate()
    service.empty_store()
    assert served(service.start()) == {"a": [5, 1]}


@cpu_only
def test_a_start_does_not_wait_for_the_store_to_fill():
    with Manager() as service:
        run(service.start(), "; ".join(f"a{i} = ones(1)" for i in range(40)))
        service.terminate()
        service.empty_store()
        service.launch()
        with service.busy:
            run(service, "a0 += 1; b = ones(1)")
        service.kill()
        assert len(served(service.start())) == 41
        wait_until(lambda: len(service.store) == 41 + 5, "whole store")
        run(service, "a0 += 1")
        restores = service.log.count("restored")
        service.kill()
        assert served(service.start())["a0"] == [3]
        assert service.log.count("restored") == restores
