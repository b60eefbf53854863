"""NumPy's indexing, under each bounds mode.

NumPy always does the indexing itself. For `wrap` the indices are reduced first. For `skip` each
axis with an index array gets one more element, a zero, and missing entries are sent to it.

Index arrays and values are copied into C order first. NumPy then visits duplicates in C order, and
no write can overlap its input.
"""

import numpy as np

from .dtypes import INEXACT, cast

INT64_MAX = 2**63 - 1


def is_index_array(index):
    if isinstance(index, list | tuple):
        index = np.asarray(index)
    return isinstance(index, np.ndarray) and index.dtype.kind in "iu"


def bound(index, length, bounds):
    """Makes an index mean to NumPy what it means under bounds, on an axis padded for `skip`."""
    if type(index) is int:
        return min(index, INT64_MAX)
    if isinstance(index, np.uint64):
        return min(index, np.uint64(INT64_MAX))
    if not is_index_array(index):
        return index.copy() if isinstance(index, np.ndarray) else index
    index = np.array(index, order="C")
    wide = index if index.dtype == np.uint64 else index.astype(np.int64)
    if bounds == "wrap" and length:
        wide = wide % length
    elif bounds == "clip" and length:
        wide = np.clip(wide, 0, length - 1)
    elif bounds == "skip":
        wide = np.where((wide >= 0) & (wide < length), wide, length)
    return np.asarray(np.minimum(wide, INT64_MAX), np.int64)


def _axes_taken(item):
    if item is None or item is Ellipsis:
        return 0
    if isinstance(item, slice):
        return 1
    item = np.asarray(item)
    return item.ndim if item.dtype == bool else 1


def padded(array, axes, bounds):
    """A copy of array for bound's indices on these axes, and the part of it that is array."""
    extra = [bounds == "skip" and axis in axes for axis in range(array.ndim)]
    work = np.zeros(np.add(array.shape, extra).astype(int), array.dtype)
    inner = work[(*map(slice, array.shape), ...)]
    inner[...] = array
    return work, inner


def resolve(array, key, bounds):
    """Returns the key for NumPy, and the axes that have index arrays."""
    items = key if isinstance(key, tuple) else (key,)
    taken = [_axes_taken(item) for item in items]
    resolved, axes, axis = [], [], 0
    for item, count in zip(items, taken, strict=True):
        valid = 0 <= axis < array.ndim  # If not, NumPy is about to say so.
        resolved.append(bound(item, array.shape[axis] if valid else 0, bounds))
        if valid and is_index_array(item):
            axes.append(axis)
        axis += array.ndim - sum(taken) if item is Ellipsis else count
    return tuple(resolved) if isinstance(key, tuple) else resolved[0], axes


def read(array, key, bounds, get=lambda array, key: array[key]):
    key, axes = resolve(array, key, bounds)
    return get(padded(array, axes, bounds)[0] if axes and bounds == "skip" else array, key)


def written(array, key, bounds, change):
    """A copy of array after change(copy, key)."""
    key, axes = resolve(array, key, bounds)
    work, inner = padded(array, axes, bounds)
    change(work, key)
    return inner


def store(put, value, dtype):
    """Calls put(value), which NumPy may refuse, and then again if floats had to saturate."""
    put(value.copy() if isinstance(value, np.ndarray) else value)
    # NumPy converts a list an item at a time, and refuses one that does not fit.
    if dtype.kind in "iu" and not isinstance(value, list) and np.asarray(value).dtype in INEXACT:
        put(cast(value, dtype))
