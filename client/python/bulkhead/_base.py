"""What the blocking and the asyncio connection have in common."""

import copy
import math
import os
from typing import Literal, NamedTuple, Self

import numpy as np

from . import _errors, _native

Bounds = Literal["raise", "wrap", "skip"]
SocketPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]
BOUNDS = {"raise": 0, "wrap": 1, "skip": 2}


class Entry(NamedTuple):
    """A stored array, as the daemon lists it."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    damaged: bool


def socket_path(path: SocketPath | None) -> str:
    """Absolute, since more connections may be made after the directory has changed."""
    given = _native.default_socket() if path is None else os.fsdecode(path)
    return os.path.join(os.getcwd(), given) if not os.path.isabs(given) else given


def open_channel(path: str) -> _native.Channel:
    try:
        return _native.Channel(os.fsencode(path))
    except OSError as cause:
        error = _errors.ConnectionError(
            cause.errno, f"cannot reach bulkheadd: {cause.strerror}", path
        )
        error.outcome = "not applied"
        raise error from None


def closed_error() -> _errors.ConnectionError:
    error = _errors.ConnectionError("the connection is closed")
    error.outcome = "not applied"
    return error


class Options:
    _bounds = 0
    _timeout_us = 0

    def options(self, *, bounds: Bounds | None = None, timeout: float | None = None) -> Self:
        """The same connection, with other options for the requests made through it.

        bounds is what an integer index array does outside its axis. timeout is the daemon's
        deadline, in seconds. What is left out stays as it was.
        """
        other = copy.copy(self)
        if bounds is not None:
            if bounds not in BOUNDS:
                raise ValueError(f"bounds must be 'raise', 'wrap' or 'skip', not {bounds!r}")
            other._bounds = BOUNDS[bounds]
        if timeout is not None:
            if not timeout > 0:
                raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
            other._timeout_us = math.ceil(min(timeout * 1e6, 2.0**62))
        return other
