"""The sandbox, and all that surrounds a user's kernel, on the CPU."""

import asyncio
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import bulkhead
from bulkhead import Output
from support import program, wait_until
from system import bulkhead_pb2 as pb
from system.wire import Client, Failure

pytestmark = pytest.mark.cpu_only("its kernels are pretended by a CPU worker")

X = np.arange(8)
FAR = 1 << 40


def out(store=None, size=8):
    return Output(size, np.int64, store=store)


def pids(db, role):
    return [worker["pid"] for worker in db.status()["workers"] if worker["role"] == role]


def mappings(pid, name):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return sorted(line.split()[1] for line in lines if name in line)


def received(db, action):
    """Starts a kernel, and returns its future once the daemon has it."""
    before = db.status()["counters"]["requests"]
    future = action()
    wait_until(lambda: db.status()["counters"]["requests"] > before, "request")
    return future


@pytest.fixture
def write(daemon, meanwhile):
    """The same for a statement. The package would first share a buffer, which is a request too."""

    def start(text):
        client = Client(daemon)
        request = client.start(text)
        client.status()
        future = meanwhile(client.finish, request)
        future.add_done_callback(lambda _: client.close())
        return future

    return start


def test_the_cpu_has_no_kernels_but_its_sandbox_can_be_drilled(start_daemon):
    db = bulkhead.connect(start_daemon().socket)
    serving = pids(db, "serving")
    assert pids(db, "sandbox") == []
    with pytest.raises(bulkhead.UnsupportedError, match="CPU back end has no CUDA C kernels"):
        db.kernel("__global__ void k() {}", "k")
    [first] = pids(db, "sandbox")
    drill = db.drill(sandbox=True)
    assert (drill["old_pid"], [drill["new_pid"]]) == (first, pids(db, "sandbox"))
    assert db.crash(drill["report"])["worker"] == {"pid": first, "role": "sandbox"}
    assert pids(db, "serving") == serving
    assert db.status()["state"] == "healthy"


def test_outputs_are_zeroed_and_returned_or_stored(db):
    db["x"] = X
    assert db.kernel("", "add", 1) is None
    assert db.kernel("", "add", 1, db["x"], out(), block=8).tolist() == list(X + 1)
    a, b, empty = db.kernel(
        "", "add", 2, X, out(), db["x"], out("x"), -X, out(size=9), out(size=0), grid=2, block=4
    )
    assert (a.tolist(), b.tolist(), empty.shape) == (list(X + 2), [*(2 - X), 0], (0,))
    assert db.query("x").tolist() == list(X + 2)
    db.kernel("", "add", 0, out("nothing", size=(0, 3)))
    assert db.query("nothing").shape == (0, 3)


def test_large_arrays_go_by_handle_and_leave_no_memory_behind(db):
    large = np.arange(1 << 20)
    got = db.kernel("", "add", 1, large, out(size=large.size), grid=1024, block=1024)
    assert np.array_equal(got, large + 1)
    wait_until(lambda: db.status()["memory"]["used"] == 0, "freed memory")
    wait_until(lambda: not mappings(pids(db, "sandbox")[0], "bulkhead-array"), "bare sandbox")


def test_scalars_and_the_shape_arrive_as_given(db):
    scalars = [np.int8(-3), np.float32(1.5), True, -7, 2**63, 0.1, 1 + 2j]
    got = db.kernel(
        "", "echo", Output(16 * 7 + 28, np.uint8), *scalars, grid=(2, 3), block=(4, 5, 6), shared=7
    )
    for i, scalar in enumerate(scalars):
        assert got[16 * i :][:16].tobytes() == np.asarray(scalar).tobytes().ljust(16, b"\0")
    assert got[16 * 7 :].view(np.uint32).tolist() == [2, 3, 1, 4, 5, 6, 7]


def test_a_long_log_is_returned_whole(db):
    log = "#error\n" + "a line of the log, naïve or not\n" * 10000
    with pytest.raises(bulkhead.SyntaxError) as caught:
        db.kernel(log, "add", out("y"))
    assert (str(caught.value), caught.value.outcome) == (log, "not applied")
    assert "y" not in db


def test_bad_kernels_reach_no_sandbox(db, daemon):
    for error, message, arguments, shape in [
        (bulkhead.NameError, "no stored array 'absent'", [db["absent"]], {}),
        (bulkhead.ValueError, "two outputs", [out("y"), out("y")], {}),
        (bulkhead.ValueError, "empty name", [out("")], {}),
        (bulkhead.ValueError, "1 to 1024 threads", [], {"block": (32, 33)}),
        (bulkhead.ValueError, "1 to 1024 threads", [], {"block": 0}),
        (bulkhead.ValueError, "at most 2147483647 by 65535", [], {"grid": (1, 65536)}),
        (bulkhead.ValueError, "1 to 3 lengths", [], {"grid": -1}),
        (bulkhead.MemoryError, "memory budget", [out(size=2**59)] * 4, {}),
        (bulkhead.LimitError, "65 arguments", [1] * 65, {}),
    ]:
        with pytest.raises(error, match=message):
            db.kernel("", "add", *arguments, **shape)
    with pytest.raises(bulkhead.LimitError, match="limit is 524288"):
        db.kernel(" " * 524289, "add")
    with pytest.raises(bulkhead.ValueError, match="only a kernel has"):
        db.query("a", a=out())
    with Client(daemon) as client:
        client.share(1, 4096)
        shared = pb.Array(dtype="INT8", shape=[4], shared=pb.Range(buffer=1, size=4))
        sound = {"entry": b"add", "grid": [1], "block": [1]}
        for message, change in [
            ("argument '1' is in a shared buffer", {"arguments": [pb.Argument(array=shared)]}),
            ("source must be UTF-8", {"source": b"a\0b"}),
            ("entry must be UTF-8", {"entry": b""}),
            ("1 to 3 dimensions", {"grid": []}),
        ]:
            with pytest.raises(Failure, match=message):
                client.call(kernel=pb.Kernel(**sound | change))
    assert pids(db, "sandbox") == []


def test_the_sandbox_can_write_only_its_outputs(db, gate, meanwhile):
    db["x"], db["other"] = X, X
    running = meanwhile(db.kernel, "", "slow_add", 0, db["x"], out(), X, out())
    gate.await_kernel()
    [sandbox], [serving] = pids(db, "sandbox"), pids(db, "serving")
    # Each input once, and each output both ways. There is no journal, and no client's buffer.
    assert mappings(sandbox, "bulkhead-array") == ["r--s"] * 4 + ["rw-s"] * 2
    assert mappings(serving, "bulkhead-buffer")
    assert not mappings(sandbox, "bulkhead-buffer")
    gate.open()
    running.result()


@pytest.mark.parametrize("target", ["stored", "sent", "uploaded", "far", "empty"])
def test_a_wild_store_fails_alone(db, target):
    db["x"] = X
    serving = pids(db, "serving")
    array, index = {
        "stored": (db["x"], 0),
        "sent": (X, 0),
        "uploaded": (np.arange(1 << 20), 0),
        "far": (out(), FAR),
        "empty": (out(size=0), 0),
    }[target]
    with pytest.raises(bulkhead.FaultedError, match="the kernel faulted: SIGSEGV") as caught:
        db.kernel("", "store", array, index, out("x"))
    assert caught.value.report in str(caught.value)
    assert caught.value.outcome == "not applied"
    assert db.kernel("", "add", 0, db["x"], out(), block=8).tolist() == list(X)
    assert (pids(db, "serving"), db.status()["counters"]["faults"]) == (serving, 1)


def test_what_a_kernel_prints_stays_out_of_the_log(db, daemon):
    with pytest.raises(bulkhead.FaultedError, match=r"Assert: kernel.cu:1: .* failed\. \("):
        db.kernel("", "assert")
    assert "printed" not in daemon.log
    assert "another" not in daemon.log


def test_reads_pass_a_kernel_and_the_writers_behind_it(db, gate, meanwhile, write):
    db["x"], db["y"], db["z"] = X, X, X
    running = meanwhile(db.kernel, "", "slow_add", 100, db["x"], out("y"), block=8)
    gate.await_kernel()
    writers = [write("x += 1; z += 1"), write("y += 1")]
    soon = db.options(timeout=5)
    assert [array.tolist() for array in soon.query("x, y, z")] == [list(X)] * 3
    soon.query("z *= 2")
    assert not any(writer.done() for writer in writers)
    gate.open()
    for future in [running, *writers]:
        future.result()
    assert np.array_equal(db.query("x, y, z"), [X + 1, X + 101, 2 * X + 1])


def test_kernels_and_writers_take_their_turns_in_order(db, gate, meanwhile, write):
    db["x"] = X

    def add(entry, k):
        return meanwhile(db.kernel, "", entry, k, db["x"], out("x"), block=8)

    futures = [add("slow_add", 1)]
    gate.await_kernel()
    futures.append(received(db, lambda: add("add", 10)))
    futures.append(write("x *= 2"))
    futures.append(received(db, lambda: add("add", 100)))
    with pytest.raises(bulkhead.TimeoutError):
        db.options(timeout=0.05).query("x[0] = -1")
    gate.open()
    for future in futures:
        future.result()
    assert db.query("x").tolist() == list((X + 11) * 2 + 100)


def test_a_connection_reads_what_its_kernel_stored(daemon):
    async def pipeline():
        async with bulkhead.connect_async(daemon.socket) as db:
            await db.query("y = zeros(8, dtype=int64)")
            kernel = db.kernel("", "add", 1, X, out("y"), block=8)
            return await asyncio.gather(db.query("y"), kernel, db.query("y"), db.crashes())

    before, _, after, crashes = asyncio.run(pipeline())
    assert (before.tolist(), after.tolist(), crashes) == ([0] * 8, list(X + 1), [])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_kernel_is_run_again_after_a_signal(pretending, gate, meanwhile, number):
    db = bulkhead.connect(pretending("--watchdog", "1s").socket)
    running = meanwhile(db.kernel, "", "slow_add", 1, X, out(), block=8)
    gate.await_kernel()
    os.kill(pids(db, "sandbox")[0], number)
    gate.await_kernel()
    gate.open()
    assert running.result().tolist() == list(X + 1)
    assert db.crashes() == []


def test_a_kernel_has_its_own_limit_and_not_the_watchdogs(pretending):
    db = bulkhead.connect(pretending("--watchdog", "500ms", "--kernel-timeout", "1s").socket)
    with pytest.raises(bulkhead.TimeoutError, match="ran past the limit of 1 s") as caught:
        db.kernel("", "slow_add", 0, out("y"))
    assert db.crash(caught.value.report)["entry"] == "slow_add"
    db.kernel("", "add", 0)
    with pytest.raises(bulkhead.TimeoutError, match=r"ran past its deadline of 0\.3 s"):
        db.options(timeout=0.3).kernel("", "slow_add", 0, out("y"))
    assert "y" not in db


def test_a_cancelled_or_forsaken_kernel_is_stopped_without_blame(db, daemon, gate):
    slow = pb.Kernel(entry=b"slow_add", grid=[1], block=[1])
    with Client(daemon) as client:
        running = client.send(kernel=slow)
        gate.await_kernel()
        client.call(cancel=pb.Cancel(id=running))
        with pytest.raises(Failure, match="CancelledError"):
            client.wait(running)
        client.send(kernel=slow)
        gate.await_kernel()
    db.options(timeout=5).kernel("", "add", 0)
    assert db.crashes() == []


def test_a_kernel_that_keeps_faulting_is_refused_for_a_while(pretending):
    db = bulkhead.connect(pretending("--quarantine", "2s").socket)
    for _ in range(3):
        with pytest.raises(bulkhead.FaultedError, match="SIGSEGV") as last:
            db.kernel("one", "store", out(), FAR)
    with pytest.raises(bulkhead.FaultedError, match="in quarantine") as refused:
        db.kernel("one", "store", out(), 0)
    assert refused.value.report == last.value.report
    assert db.kernel("another", "store", out(), 0)[0] == 1

    def released():
        try:
            return db.kernel("one", "store", out(), 0)[0] == 1
        except bulkhead.FaultedError:
            return False

    wait_until(released, "end of the quarantine")
    assert db.status()["counters"]["faults"] == 3


def test_a_sandbox_that_cannot_start_fails_its_requests_alone(start_daemon, tmp_path):
    for name in ["bulkheadd", "bulkhead-worker-cpu"]:
        shutil.copy(program(name), tmp_path)
    db = bulkhead.connect(start_daemon(executable=tmp_path / "bulkheadd").socket)
    (tmp_path / "bulkhead-worker-cpu").unlink()
    with pytest.raises(bulkhead.UnavailableError, match=r"sandbox cannot start.*No such file"):
        db.drill(sandbox=True)
    assert db.query("arange(3)").tolist() == [0, 1, 2]
    assert db.status()["state"] == "healthy"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as another user")
def test_only_an_operator_sends_kernels_drills_and_reads_reports(pretending):
    daemon = pretending("--writers", "65534")
    daemon.directory.chmod(0o711)
    daemon.socket.chmod(0o666)
    os.seteuid(65534)
    try:
        client = Client(daemon)
    finally:
        os.seteuid(0)
    with client:
        kernel = pb.Kernel(entry=b"add", grid=[1], block=[1])
        for kind in [{"kernel": kernel}, {"drill": pb.Drill()}, {"crashes": pb.Crashes()}]:
            with pytest.raises(Failure, match=r"PermissionError: .*operator"):
                client.call(**kind)
        assert client.counter("dispatched") == 0
