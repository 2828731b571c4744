"""The scalar operations that formulas are made of, each defined by its NumPy meaning.

Operands of one operation share a dtype, apart from the condition of `where`. `cast` and `constant`
are the two operations that are not listed here.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _gelu(x: Array) -> Array:
    wide = np.asarray(x, np.float64)
    return np.asarray(0.5 * wide * (1 + _erf(wide * math.sqrt(0.5))), x.dtype)


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _divide(a: Array, b: Array) -> Array:
    """Integers round toward zero, and give zero for a zero divisor."""
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f" and np.size(b) == 1 and b == 0.5:  # NumPy would take a square root.
        return np.where(a == -np.inf, -a, np.abs(np.power(a, b)))
    if a.dtype.kind != "i":
        return np.power(a, b)
    inverse = np.where(np.abs(a) == 1, np.where(b % 2 == 0, 1, a), 0)
    return np.where(b < 0, inverse, np.power(a, np.maximum(b, 0)))


COMPARISONS = frozenset(["lt", "le", "eq"])

# Operations of about the cost of an addition.
CHEAP: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,  # NaN wins, from either side.
    "max": np.maximum,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,  # Ties go to the even neighbour.
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "where": np.where,
}

SCALAR_OPS: dict[str, Callable[..., Any]] = CHEAP | {
    "div": _divide,
    "fmod": np.fmod,  # The sign of the dividend.
    "mod": np.mod,  # The sign of the divisor.
    "pow": _power,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "erf": _erf,
    "gelu": _gelu,  # For float32 alone.
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
}
