"""What a service manager and a monitor see. The test plays systemd's part."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import program, wait_until
from system.wire import Client, Failure, suspend

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def place():
    with tempfile.TemporaryDirectory(prefix="bulkhead-test-") as directory:
        yield Path(directory)


class Manager:
    def __init__(self, listening):
        self.socket = listening
        self.env = {"NOTIFY_SOCKET": listening.getsockname()}

    def expect(self, pattern):
        while not re.match(pattern, self.socket.recv(4096).decode()):
            pass


@pytest.fixture
def manager(place):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listening:
        listening.bind(str(place / "notify"))
        listening.settimeout(30)
        yield Manager(listening)


def messages(db, kind):
    return [each["message"] for each in db.status()["events"] if each["event"] == kind]


def test_a_passed_socket_outlives_each_daemon(place):
    activate = (
        "import os, sys; os.dup2(0, 3); os.environ['LISTEN_PID'] = str(os.getpid());"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    command = [sys.executable, "-c", activate, program("bulkheadd"), "--device", "cpu"]
    command += ["--state-dir", place, "--socket", place / "unused"]
    with socket.socket(socket.AF_UNIX) as listening:
        listening.bind(str(place / "socket"))
        listening.listen()
        for _ in range(2):
            with Client(place / "socket", hello=False) as db:  # Before there is a daemon.
                hello = db.send(hello={"version": 1})
                env = os.environ | {"LISTEN_FDS": "1"}
                with subprocess.Popen(command, stdin=listening, env=env) as daemon:
                    try:
                        db.wait(hello)
                        assert db.query("arange(4).sum()") == 6
                        held = {
                            os.readlink(fd) for fd in Path(f"/proc/{db.pids()[0]}/fd").iterdir()
                        }
                        assert os.readlink(f"/proc/self/fd/{listening.fileno()}") not in held
                        assert not (place / "unused").exists()
                    finally:
                        daemon.terminate()
            assert daemon.returncode == 0


def test_the_status_line_follows_the_daemon(start_daemon, manager):
    daemon = start_daemon(env=manager.env)
    manager.expect("STATUS=healthy; cpu, 0 arrays")
    with Client(daemon) as db:
        db.query("a = arange(3)")
        db.drill()
    manager.expect("STATUS=healthy; cpu, 1 arrays .* 2 requests, 1 faults")
    daemon.stop()
    manager.expect("STOPPING=1")


def test_the_watchdog_is_fed(start_daemon, manager):
    daemon = start_daemon(env=manager.env | {"WATCHDOG_USEC": "600000"})
    for _ in range(3):
        manager.expect("WATCHDOG=1")
    daemon.stop()


@pytest.fixture
def draining(start_daemon):
    """A daemon that is stopping with one write held up at its worker, and a later one waiting."""
    daemon = start_daemon("--watchdog", "1h", "--drain", "1h")
    with Client(daemon) as db:
        db.query("a = arange(3)")
        (worker,) = db.pids()
        suspend(worker)
        before = db.start("a += 1; a")
        db.status()
        daemon.process.terminate()
        wait_until(lambda: messages(db, "stop"), "drain")
        after = db.start("a += 1")
        db.status()
        yield daemon, db, worker, before, after


def outcome(db, request):
    with pytest.raises(Failure, match="UnavailableError: .* stopping") as caught:
        db.wait(request)
    return caught.value.outcome


def test_a_drain_finishes_what_came_before_it(draining):
    daemon, db, worker, before, after = draining
    os.kill(worker, signal.SIGCONT)
    assert db.finish(before).tolist() == [1, 2, 3]
    assert outcome(db, after) == "NOT_APPLIED"
    assert daemon.process.wait(30) == 0


def test_a_second_signal_ends_the_drain(draining):
    daemon, db, _, before, after = draining
    daemon.stop()
    assert (outcome(db, before), outcome(db, after)) == ("UNKNOWN", "NOT_APPLIED")


def test_a_reload(start_daemon, manager, place):
    def reload(text):
        (place / "a.conf").write_text(text)
        daemon.process.send_signal(signal.SIGHUP)
        manager.expect("RELOADING=1")
        manager.expect("READY=1")

    def deadline():
        with pytest.raises(Failure, match="TimeoutError") as caught:
            db.query("a[0]")
        return re.search(r"deadline of (\S+) s", str(caught.value))[1]

    (place / "a.conf").write_text("")
    daemon = start_daemon("--config", place / "a.conf", "--watchdog", "1h", env=manager.env)
    with Client(daemon) as db:
        db.query("a = arange(3)")
        (worker,) = db.pids()
        suspend(worker)
        reload("timeout = 50ms\nspares = 2\nmemory = 1G\n")
        assert deadline() == "0.05"
        assert messages(db, "reload") == ["reloaded, but only a restart changes spares, memory"]

        reload("timeout = 70ms\nsparse = 2\n")
        assert deadline() == "0.05"
        status = db.status()
        assert status["state"] == "degraded" and "a.conf:2: unknown setting" in status["reason"]

        reload("timeout = 70ms\n")
        assert deadline() == "0.07"
        assert db.status()["state"] == "healthy" and messages(db, "reload")[-1] == "reloaded"
        os.kill(worker, signal.SIGCONT)

        for _ in range(12):  # They push nothing out.
            reload("")
        assert [each["event"] for each in db.status()["events"]] == [
            "start",
            "reload",
            "alarm",
            "reload",
        ]


def test_status_says_what_happened(daemon):
    with Client(daemon) as db:
        (worker,) = db.pids()
        os.kill(worker, signal.SIGKILL)
        db.await_health(without=worker)
        wait_until(lambda: messages(db, "recovered"), "recovery")
        assert [each["event"] for each in db.status()["events"]] == ["start", "fault", "recovered"]
        assert f"serving worker {worker} is gone: SIGKILL" in messages(db, "fault")[0]


def test_having_no_spare_is_an_alarm(start_daemon):
    with Client(start_daemon("--spares", 0)) as db:
        status = db.status()
    assert (status["state"], status["alarms"]) == ("degraded", ["there is no spare worker"])


def samples(path):
    lines = path.read_text().splitlines() if path.exists() else []
    pairs = [line.rsplit(" ", 1) for line in lines if not line.startswith("#")]
    return {re.sub(r'bulkhead_|device="cpu",?', "", name): float(value) for name, value in pairs}


@pytest.fixture
def metrics(start_daemon, place):
    """The daemon and its metrics file, after three queries and a drill."""
    daemon = start_daemon("--metrics-file", place / "a.prom", "--memory", "64M")
    with Client(daemon) as db:
        db.query("a = arange(1024)")
        db.drill()
        db.query("a[5]")
        with pytest.raises(Failure):
            db.query("a[5000]")
        db.await_health()
    settled = {"requests_total{}": 4, "connections{}": 0}
    wait_until(lambda: settled.items() <= samples(place / "a.prom").items(), "fresh metrics")
    return daemon, place / "a.prom"


def test_the_metrics(metrics):
    daemon, path = metrics
    found = samples(path)
    expected = {
        'state{state="healthy"}': 1,
        'state{state="down"}': 0,
        'workers{role="spare"}': 1,
        "rejected_total{}": 1,
        "faults_total{}": 1,
        'errors_total{error="IndexError"}': 1,
        "memory_used_bytes{}": 8192,
        "memory_budget_bytes{}": 64 << 20,
        'query_duration_seconds_bucket{le="+Inf"}': 3,
        "pause_duration_seconds_count{}": 1,
    }
    assert {name: found[name] for name in expected} == expected
    assert 0 < found["pause_duration_seconds_sum{}"] < 60

    def rests():
        before = path.stat().st_mtime_ns
        with pytest.raises(subprocess.TimeoutExpired):
            daemon.process.wait(1.5)
        return path.stat().st_mtime_ns == before

    wait_until(rests, "end to the writing", timeout=10)
    daemon.stop()
    assert not any(path.parent.iterdir())


@pytest.mark.skipif(shutil.which("promtool") is None, reason="promtool is not on PATH")
def test_promtool_accepts_the_metrics(metrics):
    text = metrics[1].read_text()
    done = subprocess.run(
        ["promtool", "check", "metrics"], input=text, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_metrics_that_cannot_be_written_are_an_alarm(start_daemon, place):
    with Client(start_daemon("--metrics-file", place / "later" / "a.prom")) as db:
        assert "cannot write the metrics" in wait_until(lambda: db.status()["reason"], "alarm")
        (place / "later").mkdir()
        db.await_health()
