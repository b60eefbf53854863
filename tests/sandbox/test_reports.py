"""Crash reports: what they hold, their bounds, and the commands that show and replay them."""

import json
import os
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest

import bulkhead
from bulkhead import Output
from cli.harness import Cli
from faults.conftest import Saboteur
from support import BUILD, program

pytestmark = pytest.mark.cpu_only("its faults are made by CPU workers")

VERSION_1 = Path(__file__).parent / "reports" / "version-1"
X = np.arange(8)


@pytest.fixture
def cli(daemon, tmp_path):
    return Cli(daemon, tmp_path)


@pytest.fixture
def alone(tmp_path):
    """The command line with no daemon."""
    return Cli(None, tmp_path)


def fault(db, *arguments):
    """Returns the report of a kernel that stores far outside its output."""
    with pytest.raises(bulkhead.FaultedError) as caught:
        db.kernel("// é \033[2J\n", "store", Output(8, "int64"), 1 << 40, *arguments, grid=(2, 3))
    return db.crash(caught.value.report)


def operand(report, index):
    return np.load(Path(report["path"], report["operands"][index]["file"]))


def test_a_kernels_report_holds_all_that_it_was_given(db, daemon):
    table = np.random.default_rng(0).random((1000, 100))  # Several pieces.
    db["table"] = table
    report = fault(db, db["table"], X.astype(np.int16), np.float32(0.5), 1 - 2.5j, X[:0])
    status, path = db.status(), Path(report["path"])
    assert path == daemon.state_dir / "crashes" / report["id"]
    assert "SIGSEGV" in report["error"]
    assert (report["format"], report["request"], report["entry"]) == (1, "kernel", "store")
    assert report["caller"] == {"pid": os.getpid(), "uid": os.geteuid()}
    assert report["kernel"]["grid"] == [2, 3, 1]
    assert all(report[key] == status[key] for key in ["version", "device", "model", "driver"])
    assert report["text"] == (path / "kernel.cu").read_text() == "// é \033[2J\n"
    assert (path / "kernel.ptx").read_text() == "pretended PTX"
    assert [(o["kind"], o["dtype"], o["shape"], o["value"]) for o in report["operands"]] == [
        ("output", "int64", [8], None),
        ("number", "int", None, str(1 << 40)),
        ("stored", "float64", [1000, 100], None),
        ("array", "int16", [8], None),
        ("scalar", "float32", [], None),
        ("number", "complex", None, "1-2.5j"),
        ("array", "int64", [0], None),
    ]
    for index, expected in [(2, table), (3, X), (4, 0.5), (6, [])]:
        assert np.array_equal(operand(report, index), expected)
        assert report["operands"][index]["exact"]
    assert {*report["files"], "report.json"} == {file.name for file in path.iterdir()}
    assert {stat.S_IMODE(file.stat().st_mode) for file in path.iterdir()} == {0o600}
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in (path, path.parent)} == {0o700}


@pytest.mark.parametrize("action", ["FAULT", "HANG"])
def test_a_statements_report_has_its_task_and_replays(start_daemon, tmp_path, alone, action):
    saboteur = Saboteur(tmp_path / "plot")
    daemon = start_daemon(
        "--watchdog",
        "500ms",
        executable=BUILD / "tests" / "sabotaged" / "bulkheadd",
        env={"BULKHEAD_SABOTAGE": str(saboteur.path)},
    )
    db = bulkhead.connect(daemon.socket).options(bounds="wrap")
    text = "x[ids] * k"
    db["x"] = X
    # Its first task copies ids. The second attempt goes ahead of the first report's copy of x.
    saboteur.order((action, 0), (action, 1), tasks_only=True)
    with pytest.raises(bulkhead.FaultedError) as caught:
        db.query(text, ids=np.array([3, 100]), k=-2)
    report = db.crash(caught.value.report)
    assert ("no progress" if action == "HANG" else "SIGSEGV") in report["error"]
    assert (report["request"], report["text"], report["bounds"]) == ("statement", text, "wrap")
    assert report["kernel"]["name"] == "map"
    assert "index s0 length 8" in Path(report["path"], "task.txt").read_text()
    assert [o["name"] for o in report["operands"]] == ["x", "ids", "k"]
    assert (operand(report, 0).tolist(), operand(report, 1).tolist()) == (list(X), [3, 100])
    assert alone("replay", report["path"]) == "The request ran without a fault.\n"

    index = Path(report["path"], "report.json")
    index.write_text(index.read_text().replace('"wrap"', '"raise"'))
    assert "index 100 is out of bounds for axis 0 with size 8" in alone.error(
        "replay", index.parent
    )


def test_a_kernel_replays_with_its_operands(db):
    db["x"] = X
    report = fault(db, db["x"], X, np.int8(1))
    worker = [BUILD / "tests" / "pretending" / "bulkhead-worker-cpu", "--replay"]
    assert subprocess.run([*worker, report["path"], "0"]).returncode == -signal.SIGSEGV
    index = Path(report["path"], "report.json")
    index.write_text(index.read_text().replace(str(1 << 40), "7"))
    assert subprocess.run([*worker, report["path"], "0"]).returncode == 0


def test_a_drill_is_listed_shown_and_replayed(db, cli):
    assert (cli("crashes"), cli.json("crashes")) == ("", [])
    first, second = cli.json("drill")["report"], fault(db)["id"]
    assert [row["id"] for row in cli.json("crashes")] == [second, first]
    assert cli("crashes").splitlines()[2].split()[::2][:2] == [first, "drill"]
    shown = cli("crashes", second)
    assert "SIGSEGV" in shown
    assert shown.endswith("\n// é \\x1b[2J\n")
    assert cli.json("crashes", first)["worker"]["role"] == "serving"
    cli.run("replay", first, status=-signal.SIGSEGV)
    assert "no CUDA C kernels" in cli.error("replay", second)
    assert "no crash report 20000101-000000-000000" in cli.error(
        "crashes", "20000101-000000-000000"
    )
    for wrong in ["", "..", "../crashes/" + first]:
        with pytest.raises(bulkhead.ValueError):
            db.crash(wrong)


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_gdb_stops_where_a_replay_faults(db):
    replay = [program("bulkhead"), "replay", db.crash(db.drill()["report"])["path"]]
    session = ["gdb", "-q", "-nx", "-batch", "-ex", "run", "-ex", "backtrace", "--args", *replay]
    said = subprocess.run(session, capture_output=True, text=True).stdout
    assert "SIGSEGV" in said
    assert "bk_drill" in said


def test_operands_are_kept_up_to_the_limit(pretending):
    db = bulkhead.connect(pretending("--crash-operands", "100").socket)
    report = fault(db, X, X, X[:2])
    assert [o["file"] for o in report["operands"][2:]] == ["operand-2.npy", None, "operand-4.npy"]


def test_operands_can_be_turned_off(pretending, alone):
    db = bulkhead.connect(pretending("--crash-operands", "0").socket)
    report = fault(db, X, np.int8(1))
    assert {(o["file"], o["value"]) for o in report["operands"]} == {(None, None)}
    assert report["operands"][2]["shape"] == [8]
    assert alone.error("replay", report["path"]).count("zeros stand in") == 3


def test_the_oldest_reports_make_room(pretending):
    daemon = pretending("--crash-reports", "4", "--crash-space", "1M", "--quarantine", "0")
    db = bulkhead.connect(daemon.socket)
    ids = [db.drill()["report"] for _ in range(6)]
    assert [row["id"] for row in db.crashes()] == ids[:-5:-1]
    (daemon.state_dir / "crashes" / "notes").mkdir()
    ids = [fault(db, np.zeros(400_000, np.uint8))["id"] for _ in range(3)]
    assert sorted(path.name for path in (daemon.state_dir / "crashes").iterdir()) == [
        *ids[1:],
        "notes",
    ]


def test_reports_can_be_turned_off(pretending):
    daemon = pretending("--crash-reports", "0")
    db = bulkhead.connect(daemon.socket)
    assert (db.drill()["report"], db.crashes(), list(daemon.state_dir.iterdir())) == (None, [], [])


def test_a_report_that_cannot_be_written_costs_nothing_else(db, daemon):
    (daemon.state_dir / "crashes").touch()
    db.drill()
    with pytest.raises(bulkhead.ValueError, match="Not a directory"):
        db.crashes()
    assert "cannot write crash report" in daemon.log
    assert db.query("arange(2)").tolist() == [0, 1]


def test_a_report_is_written_though_no_worker_can_copy_its_operands(pretending):
    db = bulkhead.connect(pretending("--watchdog", "100s").socket)
    db["x"] = X
    [serving] = [worker["pid"] for worker in db.status()["workers"] if worker["role"] == "serving"]
    os.kill(serving, signal.SIGSTOP)
    report = fault(db, db["x"], X)
    os.kill(serving, signal.SIGCONT)
    assert [o["file"] for o in report["operands"][2:]] == [None, "operand-3.npy"]
    assert db.query("x").tolist() == list(X)


def test_an_operand_written_before_it_is_copied_is_not_called_exact(db, gate, meanwhile):
    db["x"], db["y"] = X, X
    running = meanwhile(db.options(timeout=1).kernel, "", "slow_add", 0, db["x"], db["y"])
    gate.await_kernel()
    db.query("x += 1")  # It waits for the kernel, and then for nothing.
    report = db.crash(running.exception().report)
    assert [o["exact"] for o in report["operands"][1:]] == [False, True]


def test_a_version_1_report_opens(alone):
    report = alone.json("crashes", VERSION_1)
    assert (report["format"], report["request"]) == (1, "statement")
    assert report["text"] == "x[ids] * k"
    assert operand(report, 1).tolist() == [3, 100]
    shown = alone("crashes", VERSION_1)
    assert report["error"] in shown
    assert shown.endswith("\nx[ids] * k\n")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r.update(format=2), "has format 2, and this release reads up to 1"),
        (lambda r: r.clear(), "is not a crash report"),
        (lambda r: r.update(request=None), "no statement, kernel or drill"),
        (lambda r: r.update(device="tpu"), "the device is cpu, cuda or cuda:N"),
        (lambda r: r.update(meanings=[0, 1, 9]), "names do not match"),
        (lambda r: r.update(operands=7), "'operands' is not a list"),
        (lambda r: r["operands"][0].update(shape=[-1]), "no array can have the shape of 'x'"),
        (lambda r: r["operands"][0].update(shape=[9]), "is not the array"),
        (lambda r: r["operands"][0].update(dtype="str"), "'str' is not a dtype"),
        (lambda r: r["operands"][0].update(file="../x.npy"), "Invalid argument"),
        (lambda r: r["operands"][0].update(file="task.txt"), "task.txt: "),
    ],
)
def test_a_damaged_report_is_refused_by_name(alone, tmp_path, change, message):
    index = shutil.copytree(VERSION_1, tmp_path / "report") / "report.json"
    report = json.loads(index.read_text())
    change(report)
    index.write_text(json.dumps(report))
    assert message in alone.error("replay", "report")


def test_the_command_line_sends_kernels(db, cli, tmp_path):
    (tmp_path / "k.cu").write_text("")
    np.save(tmp_path / "x.npy", X)
    db["3x"] = X
    launch = ["--grid", "2", "--block", "4"]
    words = ["stored:3x", "out:int64:2x4:a:b", "@x.npy", "out:int64:8"]
    cli("kernel", "k.cu", "add", "int64:-1", *words, *launch, "-o", "got.npy")
    assert np.load(tmp_path / "got.npy").tolist() == list(X - 1)
    assert np.array_equal(db["a:b"][...], (X - 1).reshape(2, 4))

    scalars = ["int8:-128", "uint16:65535", "float32:0.1", "bool:True", "2.5"]
    cli("kernel", "-", "echo", "out:uint8:108", *scalars, "--shared=9", "-o", "got.npy")
    got = np.load(tmp_path / "got.npy")
    expected = [np.int8(-128), np.uint16(65535), np.float32(0.1), np.True_, np.float64(2.5)]
    assert got[:80].tobytes() == b"".join(value.tobytes().ljust(16, b"\0") for value in expected)
    assert got[80:].view(np.uint32).tolist() == [1, 1, 1, 1, 1, 1, 9]

    said = cli.error("kernel", "-", "k", input=b"#error\n\tsecond \033[2J")
    assert said == "SyntaxError: the kernel does not compile\n#error\n\tsecond \\x1b[2J\n"
    for wrong, message in [
        ("int8:128", "'128' is not a value of int8"),
        ("uint8:-1", "not a value of uint8"),
        ("float32:1e60", "not a value of float32"),
        ("out:float32:3y", "is not like out:float32:3x4"),
        ("--grid=1,2,3,4", "1 to 3 lengths"),
        ("--block=4294967296", "1 to 3 lengths"),
        ("absent", "no stored array 'absent'"),
    ]:
        assert message in cli.error("kernel", "k.cu", "add", wrong)
    assert "is the sandbox, after a pause" in cli("drill", "--sandbox")
