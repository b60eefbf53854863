"""Every ufunc by name, their methods, and the other elementwise functions."""

import functools
import operator

import numpy as np

from .. import elementwise, reductions
from ..dtypes import BFLOAT16, BOOL, FLOATS, INTEGERS, REAL, words
from ..elementwise import choosing, exact, require_real, transcendental, widened
from ..rounding import Unspecified

INEXACT = words(
    "cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh arcsin asin arccos",
    "acos arctan atan arcsinh asinh arccosh acosh arctanh atanh arctan2 atan2 hypot logaddexp",
)
EXACT = words(
    "divide true_divide floor_divide remainder mod fmod logical_and logical_or logical_xor",
    "logical_not less less_equal greater greater_equal fabs sign reciprocal sqrt radians",
    "deg2rad degrees rad2deg rint floor ceil trunc",
)
BITWISE = words(
    "left_shift bitwise_left_shift right_shift bitwise_right_shift bitwise_and bitwise_or",
    "bitwise_xor invert bitwise_invert bitwise_not bitwise_count",
)
ON_COMPLEX = words(
    "add subtract negative positive conjugate conj equal not_equal isnan isinf isfinite"
)
CHOOSING = ["minimum", "maximum", "fmin", "fmax"]
OTHERS = words("multiply square power pow absolute abs copysign signbit nextafter")
UFUNCS = INEXACT + EXACT + BITWISE + ON_COMPLEX + CHOOSING + OTHERS
FOLDS = words(
    "add multiply minimum maximum fmin fmax bitwise_and bitwise_or bitwise_xor logical_and",
    "logical_or logical_xor hypot logaddexp subtract divide remainder left_shift not_equal",
)


def _multiply(a, b):
    a, b = (np.asarray(x) if isinstance(x, list) else x for x in (a, b))
    return elementwise.operate(operator.mul, np.asarray(a)[()] if type(a) is type(b) else a, b)


def _logical(ufunc):
    """NumPy makes an int64 of an untyped integer, which may not fit, only to take its truth."""
    apply = exact(ufunc, allow_complex=True)
    return lambda *operands: apply(*(bool(x) if type(x) is int else x for x in operands))


def _select(conditions, choices, default=0):
    """NumPy refuses an untyped integer among unsigned choices."""

    def choose(*values):
        dtype = np.result_type(*(x if np.isscalar(x) else np.asarray(x) for x in values))
        *typed, otherwise = (np.asarray(x, dtype) for x in values)
        return np.select(conditions, typed, otherwise)

    return widened(choose)(*choices, default)


def _power(a, b):
    value = exact(np.power)(a, b)
    return elementwise.power_bounds(value, a, b) if value.dtype.kind == "f" else value


def _signed(function):
    def apply(*operands):
        value = exact(function)(*operands)
        if np.isnan(operands[-1]).any():
            raise Unspecified  # The sign of a NaN is free.
        return value

    return apply


def _reciprocal(x):
    value = exact(np.reciprocal)(x)
    return value if value.dtype.kind == "f" else np.where(np.equal(x, 0), 0, value)[()]


def _nextafter(a, b):
    value = exact(np.nextafter)(a, b)
    return np.where(a == b, np.asarray(b).astype(value.dtype), value)[()]  # As C has it.


def _round(x, decimals=0):
    if np.asarray(x).dtype.kind not in "iu" or decimals >= 0:
        return np.round(x, decimals)
    return elementwise.astype(np.round(x.astype(float), decimals), x.dtype)  # It saturates.


def _in_own_dtype(function):
    """For functions of several steps, each of which ml_dtypes may round in its own way."""

    def apply(*operands, **keywords):
        require_real(*operands)
        if any(getattr(x, "dtype", None) == BFLOAT16 for x in operands):
            raise Unspecified
        return function(*operands, **keywords)

    return apply


def _ufunc(name):
    ufunc = getattr(np, name)
    if name.startswith("logical"):
        return _logical(ufunc)
    if name == "nextafter":
        return _nextafter
    special = {
        np.multiply: _multiply,
        np.square: lambda x: _multiply(x, x) if np.iscomplexobj(x) else np.square(x),
    }
    special |= {np.power: _power, np.abs: elementwise.absolute, np.reciprocal: _reciprocal}
    special |= {np.copysign: _signed(ufunc), np.signbit: _signed(ufunc)}
    if name in INEXACT or name in CHOOSING:
        return widened((transcendental if name in INEXACT else choosing)(ufunc))
    return widened(special.get(ufunc, exact(ufunc, name in ON_COMPLEX)))


def _outer(ufunc, a, b):
    a, b = np.asarray(a), np.asarray(b)
    return FUNCTIONS[ufunc](a.reshape(a.shape + (1,) * b.ndim), b)


def _fold(method, ufunc, x, *rest, **keywords):
    ordered = ufunc in (np.subtract, np.divide, np.remainder, np.hypot)
    if ordered and np.asarray(x).dtype in (BFLOAT16, np.float16):
        raise Unspecified  # NumPy carries some of these in float32, and rounds others at each step.
    return method(ufunc, x, *rest, **keywords)


FUNCTIONS = {name: _ufunc(name) for name in UFUNCS if name not in elementwise.FUNCTIONS}
FUNCTIONS |= {name: elementwise.FUNCTIONS[name] for name in ("minimum", "maximum")}
for _name in FOLDS:
    for _method in (reductions.reduce, reductions.reduceat):
        FUNCTIONS[f"{_name}.{_method.__name__}"] = functools.partial(
            _fold, _method, getattr(np, _name)
        )
    FUNCTIONS[f"{_name}.outer"] = functools.partial(_outer, _name)
FUNCTIONS |= {name: getattr(np, name) for name in ["real", "imag"]} | {"select": _select}
FUNCTIONS |= {
    name: _in_own_dtype(getattr(np, name))
    for name in words("divmod isposinf isneginf nan_to_num isclose allclose")
}
FUNCTIONS |= dict.fromkeys(["round", "around"], _in_own_dtype(_round))
FUNCTIONS["array_equal"] = np.array_equal


def _suited(g, x, name):
    """x, or usually a cast of it if the function has no loop for its dtype."""
    if name.split(".")[0] in BITWISE and x.dtype.kind not in "biu" and not g.mistake():
        return g.term(f"{x}.astype({g.dtype_name(g.dtype(INTEGERS))})")
    return g.term(f"({x} > 0)") if name.startswith("not_equal.red") and not g.mistake() else x


def _other(g, x, name):
    dtype = x.dtype if name in BITWISE else g.partner(x.dtype)
    return g.operand(x.shape, dtype, 1, lists=True)


def _call_ufunc(g, x, name):
    x = _suited(g, x, name)
    operands = [x, _other(g, x, name)][: getattr(np, name).nin]
    g.random.shuffle(operands)
    if not g.chance(0.2):
        return g.call(name, *operands)
    result = g.term(g.call(name, *operands))
    dtype = result.dtype if g.chance(0.7) else g.dtype(REAL)
    out = f"full({result.shape}, 1, dtype={g.dtype_name(dtype)})"
    mask = g.mask(g.narrower(result.shape), 0) if g.chance(0.7) and "pow" not in name else None
    return g.call(name, *operands, out=out, where=mask)


def _call_reduce(g, x, name):
    x = _suited(g, x, name)
    axis = g.axis(len(x.shape)) if x.shape and g.chance(0.7) else g.pick([None, "None"])
    initial = g.pick([None, None, g.untyped(g.number(x.dtype if x.dtype in REAL else BOOL))])
    return g.call(name, x, axis=axis, initial=initial, keepdims=g.pick([None, None, True]))


def _call_reduceat(g, x, name):
    x = _suited(g, x if x.shape else g.term(f"{x}[None]"), name)
    axis = g.axis(len(x.shape))
    offsets = g.offsets(max(x.shape[axis % len(x.shape)] - 1, 0))
    offsets = g.numpy.permutation(offsets) if g.chance(0.3) else offsets
    return g.call(name, x, g.spelled(offsets, True), axis=axis)


def _call_outer(g, x, name):
    x = _suited(g, x, name)
    return g.call(name, x, g.like((g.integer(0, 3),), x.dtype, 0))


def _call_close(g, x, name):
    near = f"({x} * {g.pick([1, 1.00001, 1.001, 0.99999])})"
    keywords = {"equal_nan": g.pick([None, True])}
    if name != "array_equal":
        keywords |= {"rtol": g.pick([None, 0, 1e-3]), "atol": g.pick([None, 0, 0.5, 1])}
    return g.call(name, x, g.pick([near, x, _other(g, x, name)]), **keywords)


def _call_select(g, x, name):
    choices = [x.text, _other(g, x, name)]
    conditions = [g.mask(x.shape, 0) for _ in choices]
    lists = (f"[{', '.join(items)}]" for items in (conditions, choices))
    return g.call(name, *lists, default=g.pick([None, 1, 2.5]))


def _call_clip(g, x, name):
    limits = {key: g.pick([None, _other(g, x, name)]) for key in ("min", "max")}
    return g.call(name, x, method=True, **limits)


def _call_nan_to_num(g, x, name):
    return g.call(
        name, x, **{key: g.pick([None, None, -1, 2.5]) for key in ("nan", "posinf", "neginf")}
    )


def _into_name(g):
    """A ufunc that stores in a name's array."""
    x = g.target(FLOATS)
    mask = g.mask(g.narrower(x.shape), 0) if g.chance(0.5) else None
    name = g.pick(["add", "multiply", "divide", "maximum"])
    return g.call(name, g.pick([x, _other(g, x, name)]), _other(g, x, name), out=x, where=mask)


def _at(g):
    name = g.pick(
        words("divide floor_divide remainder fmin fmax logical_or logical_and right_shift")
    )
    x = g.target(FLOATS if name == "divide" else INTEGERS if "shift" in name else REAL[1:], 1)
    if not x.shape:
        return x.text
    key = g.indices(g.shape(1, 1), x.shape[0], 0)
    return g.call(f"{name}.at", x, key, g.like(g.term(f"{x}[{key}]").shape, x.dtype, 0))


CALLS = dict.fromkeys(UFUNCS, _call_ufunc)
CALLS |= {f"{name}.reduce": _call_reduce for name in FOLDS}
CALLS |= {f"{name}.reduceat": _call_reduceat for name in FOLDS}
CALLS |= {f"{name}.outer": _call_outer for name in ["add", "subtract", "maximum", "not_equal"]}
CALLS |= dict.fromkeys(["isclose", "allclose", "array_equal"], _call_close)
CALLS |= dict.fromkeys(["isposinf", "isneginf"], lambda g, x, name: g.call(name, x))
CALLS |= dict.fromkeys(
    ["real", "imag"], lambda g, x, name: g.pick([g.call(name, x), f"{x}.{name}"])
)
CALLS |= dict.fromkeys(
    ["round", "around"],
    lambda g, x, name: g.call(
        name, x, decimals=g.pick([None, 1, 2, -1, 6]), method=name == "round"
    ),
)
CALLS |= {"select": _call_select, "clip": _call_clip, "nan_to_num": _call_nan_to_num}
CALLS["divmod"] = lambda g, x, name: g.call(name, x, _other(g, x, name))
READS = [_into_name, _at]
