"""Host ids to host rows: one kind of work, as Bulkhead and each peer does it.

A contender is a context manager that yields `burst(ids)`. That runs one request for each row of
ids, back to back, and returns their nanoseconds and their results. Every contender has the ids in
its own kind of host memory before the clock starts, and is done when the rows are there too.
Results are checked between bursts, so that checking neither is timed nor lets anything fall asleep.
"""

import contextlib
import functools
import mmap
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass

import numpy as np

from support import program

TABLE_ROWS = 1 << 18  # 128 MiB, which is more than a GPU's cache.
WIDTH = 128
WARM_UP = 4  # Requests at the start of each burst that are checked but not counted.


@functools.cache
def table():
    return np.random.default_rng(1).random((TABLE_ROWS, WIDTH), dtype=np.float32)


@functools.cache
def store_table(socket):
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, table())
        command = [program("bulkhead"), "--socket", socket, "load", file.name, "--as", "table"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def timed_burst(request, host_ids, host_rows, slots):
    """An in-process contender's burst. slots has request's arguments for each place in a burst."""

    def burst(ids):
        host_ids[...] = ids
        times = []
        for source, destination in slots:
            start = time.perf_counter_ns()
            request(source, destination)
            times.append(time.perf_counter_ns() - start)
        return times, host_rows

    return burst


@dataclass(frozen=True)
class Lookup:
    rows: int
    burst: int  # Requests in one burst.
    bursts: int

    @property
    def name(self):
        return f"{self.rows:,} rows of {WIDTH * 4} B"

    @property
    def ids_shape(self):
        return (self.burst, self.rows)

    @property
    def rows_shape(self):
        return (self.burst, self.rows, WIDTH)

    def measure(self, contender, quick):
        """Nanoseconds for each counted request. Every contender gets the same ids."""
        random = np.random.default_rng(self.rows)
        samples = []
        with contender as burst:
            for _ in range(1 + (1 if quick else self.bursts)):
                ids = random.integers(0, TABLE_ROWS, self.ids_shape, dtype=np.int64)
                times, results = burst(ids)
                for asked, got in zip(ids, results, strict=True):
                    if not np.array_equal(got, table().take(asked, axis=0)):
                        raise AssertionError(f"a wrong result for {self.name}")
                samples.append(np.array(times[WARM_UP:]))
        return np.concatenate(samples[1:])  # The first burst pins memory and compiles.

    @contextlib.contextmanager
    def bulkhead(self, socket):
        store_table(socket)
        result_bytes = self.rows * WIDTH * 4
        ids_at, rows_at = 8 * self.burst, 8 * self.burst * (1 + self.rows)
        fd = os.memfd_create("bench")
        os.ftruncate(fd, rows_at + self.burst * result_bytes)
        shared = mmap.mmap(fd, 0)
        times = np.ndarray(self.burst, np.int64, shared)
        host_ids = np.ndarray(self.ids_shape, np.int64, shared, ids_at)
        host_rows = np.ndarray(self.rows_shape, np.float32, shared, rows_at)
        command = [program("bench-client"), socket, "table[ids]"]
        command += map(str, [fd, self.burst, self.rows, result_bytes])
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen(command, pass_fds=[fd], **pipes) as client:
            os.close(fd)

            def burst(ids):
                host_ids[...] = ids
                client.stdin.write(b".")
                if client.stdout.read(1) != b".":
                    raise RuntimeError("bench-client failed")
                return times, host_rows

            yield burst

    @contextlib.contextmanager
    def numpy(self, np):
        source = table()
        host_ids = np.empty(self.ids_shape, np.int64)
        host_rows = np.empty(self.rows_shape, np.float32)

        def request(ids, rows):
            # With out=, the checking mode copies the result twice, so this is NumPy at its best.
            source.take(ids, 0, rows, "clip")

        slots = list(zip(host_ids, host_rows, strict=True))
        yield timed_burst(request, host_ids, host_rows, slots)

    @contextlib.contextmanager
    def torch(self, torch):
        source = torch.from_numpy(table()).cuda()
        host_ids = torch.empty(self.ids_shape, dtype=torch.int64, pin_memory=True)
        host_rows = torch.empty(self.rows_shape, dtype=torch.float32, pin_memory=True)
        device_ids = torch.empty(self.rows, dtype=torch.int64, device="cuda")
        device_rows = torch.empty((self.rows, WIDTH), dtype=torch.float32, device="cuda")

        def request(ids, rows):
            device_ids.copy_(ids, non_blocking=True)
            torch.index_select(source, 0, device_ids, out=device_rows)
            rows.copy_(device_rows)  # This one waits for the stream.

        slots = [(host_ids[i], host_rows[i]) for i in range(self.burst)]
        with torch.inference_mode():
            yield timed_burst(request, host_ids.numpy(), host_rows.numpy(), slots)

    @contextlib.contextmanager
    def cupy(self, cupy):
        import cupyx

        source = cupy.asarray(table())
        host_ids = cupyx.empty_pinned(self.ids_shape, np.int64)
        host_rows = cupyx.empty_pinned(self.rows_shape, np.float32)
        device_ids = cupy.empty(self.rows, np.int64)
        device_rows = cupy.empty((self.rows, WIDTH), np.float32)

        def request(ids, rows):
            device_ids.set(ids)
            source.take(device_ids, axis=0, out=device_rows)
            device_rows.get(out=rows)  # This one waits for the stream.

        slots = list(zip(host_ids, host_rows, strict=True))
        yield timed_burst(request, host_ids, host_rows, slots)
