"""Real kernels on a real GPU. The tests share one daemon, since starting one is slow."""

import concurrent.futures
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

import bulkhead
from bulkhead import Output
from support import Daemon, program

pytestmark = pytest.mark.gpu_only

HERE = Path(__file__).parent
SOURCE = (HERE / "kernels.cu").read_text()
ARRAYS = {"table": np.random.default_rng(0).random((4096, 64)), "kept": np.arange(4.0)}
FAR = 1 << 33
ILLEGAL = "cudaErrorIllegalAddress"


@pytest.fixture(scope="module")
def gpu():
    with Daemon("--kernel-timeout", "1s") as daemon, bulkhead.connect(daemon.socket) as connection:
        for name, array in ARRAYS.items():
            connection[name] = array
        yield connection.options(timeout=15)


def serving(db):
    return [worker["pid"] for worker in db.status()["workers"] if worker["role"] == "serving"]


@pytest.fixture
def db(gpu):
    """Another client looks up rows throughout, and the stored arrays must come through whole."""
    over, before = threading.Event(), serving(gpu)

    def look_up():
        random, count = np.random.default_rng(1), 0
        with bulkhead.connect(gpu.path) as other:
            while count == 0 or not over.is_set():
                ids = random.integers(0, 4096, 16)
                assert np.array_equal(other.query("table[ids]", ids=ids), ARRAYS["table"][ids])
                count += 1

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        lookups = thread.submit(look_up)
        yield gpu
        over.set()
        lookups.result()
    assert serving(gpu) == before
    for name, array in ARRAYS.items():
        assert gpu.query(name).tobytes() == array.tobytes()


def kept():
    """An output that would replace a stored array if its kernel succeeded."""
    return Output(4, np.float64, store="kept")


def test_kernels_compute_return_and_store(db):
    x, n = ARRAYS["table"], ARRAYS["table"].size
    shape = {"grid": n // 256, "block": 256}
    y = np.ones_like(x)
    got = db.kernel(SOURCE, "axpy<double>", 2.0, db["table"], y, Output(x.shape, "f8"), n, **shape)
    assert np.array_equal(got, 2 * x + 1)
    stored = Output(x.shape, "f8", store="twice")
    db.kernel(SOURCE, "axpy<double>", 1.0, db["table"], db["table"], stored, n, **shape)
    assert np.array_equal(db.query("twice"), x + x)
    large = np.arange(1 << 20, dtype=np.float64)  # Both ways by handle.
    out = Output(large.size, "f8")
    got = db.kernel(
        SOURCE, "axpy<double>", 1.0, large, large, out, large.size, grid=4096, block=256
    )
    assert np.array_equal(got, 2 * large)
    assert not db.kernel(SOURCE, "axpy<double>", 1.0, y, y, Output(4, "f8"), 4, grid=0).any()


def test_each_launch_starts_afresh_and_may_have_much_shared_memory(db):
    arguments = SOURCE, "through_shared", Output(2, np.int32), np.int32(14999)
    for _ in range(2):
        assert db.kernel(*arguments, shared=60000).tolist() == [1, 0]
    with pytest.raises(bulkhead.ValueError, match="shared memory"):
        db.kernel(*arguments, shared=1 << 20)


def test_mistakes_are_explained_and_fault_nothing(db):
    faults = db.status()["counters"]["faults"]
    with pytest.raises(bulkhead.SyntaxError, match=r"kernel.cu\(2\): error: identifier \"b\""):
        db.kernel("__global__ void k() {\n b = 1; }", "k")
    with pytest.raises(bulkhead.SyntaxError, match="Permission denied"):
        db.kernel(f'#include "{HERE / "kernels.cu"}"', "store")
    with pytest.raises(bulkhead.TypeError, match="has 2 parameters, but was given 1"):
        db.kernel(SOURCE, "store", kept())
    with pytest.raises(bulkhead.TypeError, match=r"parameter 2 .* scalar of int32"):
        db.kernel(SOURCE, "store", kept(), np.int32(0))
    assert db.status()["counters"]["faults"] == faults


@pytest.mark.parametrize(
    ("entry", "arguments", "error"),
    [
        pytest.param("store", lambda db: (kept(), FAR), ILLEGAL, id="far store"),
        pytest.param("store", lambda db: (db["table"], 0), ILLEGAL, id="read-only input"),
        pytest.param(
            "load_address",
            lambda db: (kept(), ARRAYS["table"].ctypes.data),
            ILLEGAL,
            id="host pointer",
        ),
        pytest.param(
            "load_misaligned",
            lambda db: (kept(), db["table"], 1),
            "cudaErrorMisalignedAddress",
            id="misaligned",
        ),
        pytest.param("insist", lambda db: (kept(), 0), "cudaErrorAssert", id="assert"),
        pytest.param(
            "store_modulo", lambda db: (Output(0, "f8"), 6, 0), ILLEGAL, id="empty output"
        ),
    ],
)
def test_a_faulty_kernel_fails_alone(db, entry, arguments, error):
    faults = db.status()["counters"]["faults"]
    with pytest.raises(bulkhead.FaultedError, match=error) as caught:
        db.kernel(SOURCE, entry, *arguments(db))
    report = db.crash(caught.value.report)
    assert (report["kernel"]["name"], report["text"]) == (entry, SOURCE)
    assert f".entry {entry}(" in Path(report["path"], "kernel.ptx").read_text()
    for operand in report["operands"]:
        if operand["kind"] == "stored":
            assert np.array_equal(np.load(Path(report["path"], operand["file"])), ARRAYS["table"])
    assert db.status()["counters"]["faults"] == faults + 1


@pytest.mark.parametrize(("timeout", "error"), [(0.3, "its deadline"), (15, "the limit of 1 s")])
def test_a_loop_is_stopped(db, timeout, error):
    assert db.kernel(SOURCE, "spin", Output((), "f8"), 0) == 1  # So that it is compiled.
    with pytest.raises(bulkhead.TimeoutError, match=f"ran past {error}"):
        db.options(timeout=timeout).kernel(SOURCE, "spin", kept(), 3_000_000_000)


def replay(*words, under=()):
    command = [*under, program("bulkhead"), "replay", *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    return done.returncode, done.stdout + done.stderr


@pytest.fixture(scope="module")
def far_store(gpu):
    """The path of a report. The comment keeps the kernel apart from the others in quarantine."""
    with pytest.raises(bulkhead.FaultedError, match=ILLEGAL) as caught:
        gpu.kernel(SOURCE + "// To be replayed.", "store", Output(4, "f8"), FAR)
    return gpu.crash(caught.value.report)["path"]


def test_a_fault_replays(far_store):
    status, said = replay(far_store)
    assert (status, f"FaultedError: {ILLEGAL}" in said) == (1, True), said


def test_compute_sanitizer_names_the_line_of_a_replayed_fault(far_store):
    tool = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    if not tool:
        pytest.skip("needs compute-sanitizer")
    line = SOURCE[: SOURCE.index("The wild store")].count("\n") + 1
    _, said = replay(far_store, under=[tool, "--target-processes", "all"])
    assert "Invalid __global__ write" in said, said
    assert f"kernel.cu:{line}" in said, said


def test_a_statement_replays_with_its_launches_traced():
    report = HERE / "reports" / "version-1"
    assert replay(report, "--device", "cuda") == (0, "The request ran without a fault.\n")


def test_a_drills_report_names_its_kernel(db):
    report = db.crash(db.drill(sandbox=True)["report"])
    assert ILLEGAL in report["error"]
    assert "store_through" in report["kernel"]["name"]
    assert report["kernel"]["grid"] == [1, 1, 1]
