"""The round trip of one lookup, from C and from Python."""

import numpy as np

from bench.contenders import PEERS, c_client, checked_burst, returning
from bench.harness import LABELS, latency
from bench.report import OURS, Row

WARM_UP = 4  # Requests at the start of each burst that are checked but not counted.

# Client, rows in a request, requests in a burst, bursts, and the target on a GPU.
LOOKUPS = [
    ("C", 16, 132, 24, 1.3),
    ("C", 256, 132, 12, 1.3),
    ("C", 4096, 24, 16, 1.0),
    ("Python", 16, 132, 16, 1.3),
    ("Python", 256, 132, 8, 1.3),
]


def rows(bench):
    return [
        Row(
            key_of(client, size),
            f"{size:,} rows of 512 B, {client} client",
            faster=target if bench.on_gpu else None,
        )
        for client, size, _, _, target in LOOKUPS
    ]


def key_of(client, size):
    return f"{client.lower()}-{size}"


def measure(contender, shape, bursts):
    random = np.random.default_rng(0)  # Every contender gets the same ids.
    with contender as burst:
        samples = [checked_burst(burst, shape, random)[WARM_UP:] for _ in range(1 + bursts)]
    return latency(np.concatenate(samples[1:]))  # The first burst pins memory and compiles.


def record_all(bench, name, pinned, plain):
    for client, size, count, bursts, _ in LOOKUPS:
        shape, bursts = ((WARM_UP + 2, size), 1) if bench.quick else ((count, size), bursts)
        contender = pinned(shape) if client == "C" else returning(plain, shape)
        bench.record(key_of(client, size), name, measure, contender, shape, bursts)


def ours(bench):
    with bench.serve() as served:
        served.provide("table")
        served.settle()
        query, socket = served.db.query, served.daemon.socket
        record_all(
            bench,
            OURS,
            lambda shape: c_client(socket, "table[ids]", shape),
            lambda ids: query("table[ids]", ids=ids),
        )


def peers(bench):
    for name in bench.peers():
        peer = PEERS[name](bench.load(name), bench.on_gpu)
        record_all(bench, LABELS[name], peer.pinned, peer.plain)
