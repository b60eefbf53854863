"""A recommender's embedding lookup, in one request.

Each user has a bag of hashed item ids with weights. Bags differ in length, some are empty, and some
ids are of items that the model has never seen. The daemon finds the ids among its sorted keys and
pools their rows. The gather, the weighting and the sum are one pass, so the gathered rows are never
in memory.
"""

import numpy as np

import bulkhead

# Under bounds="skip" a row of -1 reads as zeros, which is how an unknown id is ignored.
LOOKUP = """
_found = searchsorted(keys, ids)
_rows = where(keys[_found] == ids, _found, -1)
segment_sum(emb[_rows] * weights[:, None], offsets)
"""


def publish(db: bulkhead.Connection, keys: np.ndarray, table: np.ndarray) -> None:
    """Stores a model. Keys and rows change together, so no lookup sees one without the other."""
    order = np.argsort(keys)
    db.query("keys = new_keys; emb = new_emb", new_keys=keys[order], new_emb=table[order])


def pool(
    db: bulkhead.Connection, ids: np.ndarray, weights: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """One row for each bag. Bag k is ids[offsets[k]:offsets[k + 1]]."""
    lenient = db.options(bounds="skip")
    pooled: np.ndarray = lenient.query(LOOKUP, ids=ids, weights=weights, offsets=offsets)
    return pooled


def main() -> None:
    random = np.random.default_rng(0)
    keys = random.integers(2**64, size=100_000, dtype=np.uint64)
    table = random.standard_normal((len(keys), 4), dtype=np.float32)
    unknown = np.uint64(12345)
    bags = {
        "two items": [(keys[7], 1.0), (keys[99], 0.5)],
        "no history": [],
        "one item, one unknown": [(keys[7], 1.0), (unknown, 3.0)],
        "only unknown": [(unknown, 1.0)],
    }
    ids = np.array([item for bag in bags.values() for item, _ in bag], np.uint64)
    weights = np.array([weight for bag in bags.values() for _, weight in bag], np.float32)
    offsets = np.cumsum([0, *map(len, bags.values())])

    with bulkhead.serve() as db:
        publish(db, keys, table)
        for user, row in zip(bags, pool(db, ids, weights, offsets), strict=True):
            print(f"{user:22} {row}")


if __name__ == "__main__":
    main()
