"""Reductions, and the scatters that accumulate."""

import numpy as np

from . import indexing, rounding
from .dtypes import BFLOAT16, cast
from .elementwise import NUMBERS, exact, require_real
from .rounding import carried, summed


def _terms(x, dtype):
    return np.asarray(x) if dtype is None else cast(x, dtype)


def _extreme(value, terms, fold):
    """A minimum or maximum of groups of terms, where fold adds up the same groups."""
    if value.dtype.kind != "f":
        return value
    zero, negative = terms == 0, np.signbit(terms)
    tied = (fold(1.0 * (zero & negative)) > 0) & (fold(1.0 * (zero & ~negative)) > 0)
    return rounding.either_zero(value, tied)


def sum_(x, axis=None, dtype=None, *, keepdims=False):
    def fold(terms, dtype=None):
        return np.sum(terms, axis, dtype, keepdims=keepdims)

    def total(terms):
        return summed(fold(terms, None if dtype is None else terms.dtype), terms, fold)

    return carried(total, _terms(x, dtype))


def mean(x, axis=None, dtype=None, *, keepdims=False):
    terms = _terms(x, dtype)
    require_real(x, terms)
    value = np.mean(terms, axis, dtype, keepdims=keepdims)
    count = terms.size // max(value.size, 1)
    return summed(value, terms, lambda t: np.sum(t, axis, keepdims=keepdims), count)


def extreme(function):
    def apply(x, axis=None, *, keepdims=False):
        value = exact(lambda x: function(x, axis, keepdims=keepdims))(x)
        return _extreme(value, np.asarray(x), lambda t: np.sum(t, axis, keepdims=keepdims))

    return apply


def plain(function):
    def apply(x, axis=None, *, keepdims=False):
        return exact(lambda x: function(x, axis, keepdims=keepdims))(x)

    return apply


def reduceat(x, offsets, axis=0, dtype=None):
    terms = _terms(x, dtype)
    require_real(x, terms)
    value = np.add.reduceat(terms, offsets, axis, dtype)
    return summed(value, terms, lambda t: np.add.reduceat(t, offsets, axis))


def segment_sum(x, offsets):
    x, offsets = np.asarray(x), np.asarray(offsets)
    if offsets.dtype.kind not in "iu" and offsets.size:
        raise TypeError("offsets must be integers")
    if x.ndim == 0 or offsets.ndim != 1 or offsets.size == 0:
        raise ValueError("x needs an axis, and offsets one axis and one element")
    edges = offsets.tolist()
    if edges != sorted(edges) or edges[0] < 0 or edges[-1] > len(x):
        raise ValueError("offsets decrease or leave the array")

    def fold(terms):
        sums = np.zeros((len(edges) - 1, *x.shape[1:]), terms[:0].sum().dtype)
        for k in range(len(sums)):
            sums[k] = terms[edges[k] : edges[k + 1]].sum(axis=0)
        return sums

    return carried(lambda terms: summed(fold(terms), terms, fold), x)


def bincount(x, weights=None, minlength=0):
    require_real(x, weights)
    value = np.bincount(x, weights, minlength)
    if weights is None or np.size(x) == 0:
        return value

    def fold(terms):
        sums = np.zeros(value.shape, terms.dtype)
        np.add.at(sums, np.asarray(x).astype(np.intp), terms)
        return sums

    return summed(value, cast(weights, np.float64), fold)


def at(ufunc, array, key, values, bounds):
    """What array holds after ufunc.at(array, key, values)."""
    if ufunc is not np.add:
        require_real(array, values)
    # Values are cast as += casts them.
    weak = type(values) in NUMBERS
    nothing = np.zeros(0, np.float32 if array.dtype == BFLOAT16 else array.dtype)
    ufunc(nothing, values if weak else np.zeros(0, np.asarray(values).dtype), out=nothing)
    if weak and array.dtype == BFLOAT16:  # Versions of ml_dtypes disagree on untyped numbers.
        values = np.array(values).astype(BFLOAT16)
    elif weak:
        values = np.array(values, np.result_type(array, values))
    values = np.array(values, order="C")
    if values.dtype == BFLOAT16:
        values = values.astype(np.float32)

    def update(start, values, ufunc=ufunc):
        def change(work, key):
            # Left to broadcast a row of values over a 2-d index, NumPy reads past the row's end.
            ufunc.at(work, key, np.broadcast_to(values, work[key].shape).copy())

        return indexing.written(start, key, bounds, change)

    def apply(start):
        value = update(start, values)
        if value.dtype.kind not in "fc":
            return value
        # The terms of an element's group are its old value and its updates.
        wide = values.astype(np.result_type(start, values))
        terms = np.concatenate([start, -wide if ufunc is np.subtract else wide], axis=None)

        def fold(terms, ufunc=np.add):
            old, new = terms[: start.size], terms[start.size :]
            return update(old.reshape(start.shape), new.reshape(values.shape), ufunc)

        if ufunc is np.multiply:
            return rounding.multiplied(value, terms, lambda t: fold(t, np.multiply))
        if ufunc in (np.minimum, np.maximum):
            return _extreme(value, terms.astype(value.dtype), fold)
        return summed(value, terms, fold)

    return carried(apply, array)


FUNCTIONS = {
    "sum": sum_,
    "mean": mean,
    "min": extreme(np.min),
    "max": extreme(np.max),
    "add.reduceat": reduceat,
    "segment_sum": segment_sum,
    "bincount": bincount,
    **{
        name: plain(getattr(np, name))
        for name in ["argmin", "argmax", "any", "all", "count_nonzero"]
    },
}
