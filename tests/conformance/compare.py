"""Runs a case in Bulkhead, and says how its outcome differs from the oracle's."""

import re
from dataclasses import dataclass

import numpy as np

import bulkhead

from .oracle import ERRORS, Outcome, error_class, quietly
from .rounding import Between, admits, high, low

# Generated statements name stored arrays this way, whether or not they exist yet.
GENERATED_NAME = re.compile(r"\ba\d+\b")


@dataclass
class Mismatch:
    kind: str  # The same for mismatches that are likely to share a cause.
    detail: str


def actual(db, case, prefix=""):
    """Runs a case. With a prefix, its arrays are stored apart from other processes' arrays."""
    names = sorted({*case.arrays, *GENERATED_NAME.findall(case.statement)})
    handles = {name: db[prefix + name] for name in names}
    for name, array in case.arrays.items():
        db[prefix + name] = array
    outcome = Outcome(arrays={})
    try:
        arguments = case.arguments | (handles if prefix else {})
        outcome.value = db.options(bounds=case.bounds).query(case.statement, **arguments)
    except bulkhead.Error as error:
        outcome.error = error
    for name, handle in handles.items():
        try:
            outcome.arrays[name] = db.query("a", a=handle)
        except NameError:
            continue
        del db[handle.name]
    return outcome


def _difference(want, got):
    """How a value differs, as (in what, detail), or None."""
    if isinstance(want, tuple) and isinstance(got, tuple) and len(want) == len(got):
        return next(filter(None, map(_difference, want, got)), None)
    if want is None and got is None:
        return None
    if want is None or isinstance(want, tuple) or not isinstance(got, np.ndarray):
        return "structure", f"expected {want!r}, got {got!r}"
    lowest, highest = np.asarray(low(want)), np.asarray(high(want))
    if lowest.dtype != got.dtype:
        return "dtype", f"expected {lowest.dtype}, got {got.dtype}"
    if lowest.shape != got.shape:
        return "shape", f"expected {lowest.shape}, got {got.shape}"
    if lowest.tobytes() == got.tobytes():
        return None
    wrong = np.argwhere(~np.asarray(admits(want, got)))
    if len(wrong) == 0:
        return None
    at = tuple(wrong[0].tolist())
    allowed = (
        f"{lowest[at]!r} to {highest[at]!r}" if isinstance(want, Between) else repr(lowest[at])
    )
    return "value", f"{len(wrong)} of {got.size}; at {at} expected {allowed}, got {got[at]!r}"


def _summary(error):
    return "success" if error is None else error_class(error)


def mismatch(want, got):
    """None if it is the outcome wanted. An unspecified one must still be an ordinary one."""
    if want is None:
        ordinary = got.error is None or isinstance(got.error, ERRORS)
        return None if ordinary else Mismatch(_summary(got.error), str(got.error))
    if _summary(want.error) != _summary(got.error):
        words = re.sub(r"\(.*?\)|'.*?'|\S*\d\S*", "_", str(got.error or want.error))[:70]
        kind = f"expected {_summary(want.error)}, got {_summary(got.error)}: {words}"
        return Mismatch(kind, f"NumPy: {want.error}; Bulkhead: {got.error}")
    if want.arrays.keys() != got.arrays.keys():
        return Mismatch("stored names", f"expected {sorted(want.arrays)}, got {sorted(got.arrays)}")
    with quietly():
        if difference := _difference(want.value, got.value):
            return Mismatch(f"{difference[0]} of the result", difference[1])
        for name, array in want.arrays.items():
            if difference := _difference(array, got.arrays[name]):
                after = "a failure" if got.error else "success"
                kind = f"{difference[0]} of an array after {after}"
                return Mismatch(kind, f"{name}: {difference[1]}")
    return None
