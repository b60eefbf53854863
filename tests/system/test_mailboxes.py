"""The mailboxes, as docs/protocol.md describes them. A long poll keeps races away."""

import contextlib
import mmap
import os
import random
import struct
from pathlib import Path

import numpy as np
import pytest

from support import Daemon, wait_until
from system import bulkhead_pb2 as pb
from system.wire import Client, framed, memfd

BOX, HEADER = 32 << 10, 128
CAPACITY = BOX - HEADER
STATE, SOCKET_END, RECEIVED = 0, 1, 8

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def polling():
    with Daemon("--poll", "1s", "--spares", 0) as daemon:
        yield daemon


class Mailboxes:
    def __init__(self, client):
        fd = memfd(2 * BOX)
        self.memory = np.frombuffer(mmap.mmap(fd, 2 * BOX), np.uint8)
        self.requests, self.replies = self.memory.view(np.uint64).reshape(2, -1)
        hello = pb.Hello(version=1, mailboxes=True)
        assert client.call(fds=[fd], hello=hello).welcome.mailboxes
        os.close(fd)
        self.sent = len(framed(pb.Request(id=1, hello=hello)))
        self.received = wait_until(lambda: int(self.replies[SOCKET_END]), "end of the Welcome")

    def ring(self, start, position, size):
        return start + HEADER + np.arange(position, position + size) % CAPACITY

    def put(self, request):
        data = np.frombuffer(framed(request), np.uint8)
        wait_until(lambda: self.requests[STATE] & 1, "open mailbox")
        assert self.requests[RECEIVED] == self.sent
        self.memory[self.ring(0, self.sent, data.size)] = data
        self.sent += data.size
        self.requests[STATE] = 2 * self.sent + 1

    def open(self):
        self.replies[RECEIVED] = self.received
        self.replies[STATE] |= 1

    def take(self):
        wait_until(lambda: self.replies[STATE] // 2 > self.received, "reply in the mailbox")
        waiting = int(self.replies[STATE]) // 2 - self.received
        data = self.memory[self.ring(BOX, self.received, waiting)].tobytes()
        self.received += waiting
        size = struct.unpack_from("<I", data)[0]
        return pb.Reply.FromString(data[8 : 8 + size]), data[8 + size :]


def query(number, text):
    return pb.Request(id=number, query=pb.Query(text=text.encode()))


def test_a_request_and_its_reply_need_no_socket(polling):
    with Client(polling, hello=False) as db:
        boxes = Mailboxes(db)
        for number in range(2, 12):  # Each ring wraps around.
            boxes.open()
            boxes.put(query(number, f"arange({100 * number})" + " " * 5000))
            reply, payload = boxes.take()
            assert (reply.id, payload) == (number, np.arange(100 * number).tobytes())


def test_mail_comes_before_what_follows_it_on_the_socket(polling):
    with Client(polling, hello=False) as db:
        boxes = Mailboxes(db)
        boxes.put(query(100, "a = arange(3)"))
        assert db.query("a").tolist() == [0, 1, 2]  # The reply's mailbox is shut.


def test_a_write_in_the_mailbox_of_a_closed_connection_takes_effect(polling):
    with Client(polling, hello=False) as db:
        Mailboxes(db).put(query(2, "a = arange(3)"))
    with Client(polling) as db:
        wait_until(lambda: db.names() == ["a"], "array")
    assert "memfd:test" not in Path(f"/proc/{polling.pid}/maps").read_text()


def test_mailboxes_are_shut_before_the_daemon_sleeps(start_daemon):
    with Client(start_daemon("--poll", "200ms"), hello=False) as db:
        boxes = Mailboxes(db)
        wait_until(lambda: boxes.requests[STATE] == 1, "open mailbox")
        wait_until(lambda: boxes.requests[STATE] == 0, "shut mailbox")


@pytest.mark.parametrize(
    "make",
    [list, lambda: [memfd(BOX)], lambda: [memfd(2 * BOX, seals=0)], lambda: [os.dup(2)]],
    ids=["dropped by a proxy", "short", "unsealed", "no memfd"],
)
def test_unfit_mailboxes_are_declined(shared_daemon, make):
    fds = make()
    with Client(shared_daemon, hello=False) as db:
        assert not db.call(fds=fds, hello=pb.Hello(version=1, mailboxes=True)).welcome.mailboxes
        assert db.query("arange(2)").tolist() == [0, 1]
    for fd in fds:
        os.close(fd)


def test_scribbling_on_mailboxes_harms_nobody_else(polling):
    chance = random.Random(0)
    with Client(polling) as other:
        for _ in range(12):
            with Client(polling, hello=False) as db:
                boxes = Mailboxes(db)
                for _ in range(3):
                    boxes.memory[:] = np.frombuffer(chance.randbytes(2 * BOX), np.uint8)
                    size = chance.choice([0, 1, 9, CAPACITY, CAPACITY + 1, 1 << 61])
                    boxes.requests[STATE] = 2 * (boxes.sent + size) + 1
                    boxes.replies[[STATE, SOCKET_END, RECEIVED]] = 2 * size + 1, 0, size
                    with contextlib.suppress(OSError):
                        db.send(status=pb.Status())
                    assert other.query("arange(2)").tolist() == [0, 1]
        assert other.counter("faults") == 0
