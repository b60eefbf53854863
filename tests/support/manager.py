"""A small stand-in for systemd: a listening socket, a descriptor store, and restarts on demand."""

import contextlib
import fcntl
import os
import random
import select
import shutil
import signal
import socket
import tempfile
import threading
from pathlib import Path

from .build import DEVICE, program
from .daemon import SANITIZER_REPORT, wait_until


class Manager:
    """Runs one bulkheadd after another with these flags, which a test may change between them.

    Like systemd, it passes stored fds in no particular order, closes those that it has no room for
    without a word, and reads what a daemon sent before it starts the next. Unlike systemd, it
    leaves old workers for the next daemon to wait for. With a capacity of 0 there is no store.
    Unless named, the state directory is left to the daemon's default.
    """

    def __init__(self, *flags, device=DEVICE, capacity=4096, env=None, executable=None, named=True):
        self.directory = Path(tempfile.mkdtemp(prefix="bulkhead-test-"))
        self.socket = self.directory / "socket"
        self.state_dir = self.directory / "state"
        self.flags = ["--device", device, *map(str, flags)]
        self.flags += ["--state-dir", str(self.state_dir)] if named else []
        self.executable = executable or program("bulkheadd")
        self.capacity = capacity
        self.env = {"NOTIFY_SOCKET": str(self.directory / "notify"), "FDSTORE": str(capacity)}
        self.env |= env or {}
        self.store = {}
        self.notices = []
        self.pid = None
        self.busy = threading.Lock()  # While a test holds it, no notice is read.
        self._ready = threading.Event()
        self._shuffler = random.Random(0)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self.socket))
        self._listener.listen(128)
        self._notify = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notify.bind(self.env["NOTIFY_SOCKET"])
        self._notify.setblocking(False)
        self._closing = os.eventfd(0)
        self._reader = threading.Thread(target=self._read_notices, daemon=True)
        self._reader.start()

    def _read_notices(self):
        poll = select.poll()
        poll.register(self._notify, select.POLLIN)
        poll.register(self._closing, select.POLLIN)
        while self._closing not in dict(poll.poll()):
            with self.busy:
                self._take_notices()

    def _take_notices(self, obey=True):
        while True:
            try:
                data, control, _, _ = self._notify.recvmsg(
                    4096, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC
                )
            except BlockingIOError:
                return
            fds = [fd for *_, rights in control for fd in memoryview(rights).cast("i")]
            notice = dict(line.partition("=")[::2] for line in data.decode().splitlines() if obey)
            self.notices.append(notice)
            if "FDSTORE" in notice and len(self.store) < self.capacity:
                assert notice["FDPOLL"] == "0"
                assert notice["FDNAME"] not in self.store
                self.store[notice["FDNAME"]] = fds.pop()
            elif "FDSTOREREMOVE" in notice and notice["FDNAME"] in self.store:
                fds.append(self.store.pop(notice["FDNAME"]))
            elif "READY" in notice:
                self._ready.set()
            for fd in fds:
                os.close(fd)

    def lose_unread_notices(self):
        """What systemd would do only by a fault. The caller holds busy."""
        self._take_notices(obey=False)

    @property
    def log(self):
        return (self.directory / "log").read_text(errors="replace")

    def launch(self):
        """Starts a daemon, and does not wait for it."""
        assert self.pid is None
        with self.busy:
            self._take_notices()
            self._ready.clear()
            passed = [("socket", self._listener.fileno()), *self.store.items()]
            self._shuffler.shuffle(passed)
            above = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3 + len(passed)) for _, fd in passed]
        log = str(self.directory / "log")
        actions = [
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600),
            (os.POSIX_SPAWN_DUP2, 1, 2),
            *((os.POSIX_SPAWN_DUP2, fd, 3 + i) for i, fd in enumerate(above)),
        ]
        names = ":".join(name for name, _ in passed)
        env = os.environ | self.env | {"LISTEN_FDS": str(len(passed)), "LISTEN_FDNAMES": names}
        command = ["/bin/sh", "-c", 'LISTEN_PID=$$ exec "$@"', "sh", str(self.executable)]
        command += self.flags
        self.pid = os.posix_spawn(command[0], command, env, file_actions=actions, setpgroup=0)
        for fd in above:
            os.close(fd)

    @property
    def is_ready(self):
        return self._ready.is_set()

    def send_signal(self, number):
        os.kill(self.pid, number)

    def has_ended(self):
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def start(self):
        """Returns once the daemon is ready."""
        self.launch()
        wait_until(lambda: self._ready.is_set() or self.has_ended(), "readiness", timeout=60)
        assert self._ready.is_set(), f"bulkheadd exited with {self.reap()}:\n{self.log[-8000:]}"
        return self

    def reap(self):
        """Waits for the daemon to end, and returns its exit status."""
        wait_until(self.has_ended, "end of the daemon", timeout=60)
        pid, self.pid = self.pid, None
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def kill(self, workers_too=False):
        (os.killpg if workers_too else os.kill)(self.pid, signal.SIGKILL)
        status = self.reap()
        assert status == -signal.SIGKILL, f"bulkheadd had exited with {status}:\n{self.log[-8000:]}"

    def terminate(self, expect=0):
        """The first half of a restart."""
        self.send_signal(signal.SIGTERM)
        status = self.reap()
        assert status == expect, f"bulkheadd exited with {status}:\n{self.log[-8000:]}"

    def lose(self, name):
        os.close(self.store.pop(name))

    def empty_store(self):
        """As a stop or a reboot does."""
        with self.busy:
            self._take_notices()
            while self.store:
                os.close(self.store.popitem()[1])

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.reap()
        os.eventfd_write(self._closing, 1)
        self._reader.join()
        self.empty_store()
        os.close(self._closing)
        self._notify.close()
        self._listener.close()
        log = self.log
        shutil.rmtree(self.directory)
        assert not SANITIZER_REPORT.search(log), log[-8000:]
