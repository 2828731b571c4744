"""Elementwise arithmetic with NumPy's meanings, products and reductions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tallow.ir.formula import Term, scalar
from tallow.ir.formula import where as choose
from tallow.ir.graph import Value
from tallow.ir.guards import at_least
from tallow.ir.types import BOOL, FLOAT16, FLOAT64
from tallow.lazy import dtypes
from tallow.lazy.cells import keeps_shape
from tallow.ops.builder import GraphBuilder
from tallow.ops.compose import activations, arithmetic
from tallow.ops.halves import Widen
from tallow.ops.reductions import ArgReduce, Softmax

_UINT8, _UINT64 = np.dtype(np.uint8), np.dtype(np.uint64)


def _whole_already(op: str) -> Callable[[Term], Term]:
    return lambda x: scalar(op, x) if x.dtype.kind == "f" else x


class Operation(NamedTuple):
    promotion: np.ufunc  # Its operands are converted as this ufunc's are.
    term: Callable[..., Term]
    on_bools: Callable[..., Term] | None = None


def _plain(promotion: np.ufunc, op: str, on_bools: Callable[..., Term] | None = None) -> Operation:
    return Operation(promotion, functools.partial(scalar, op), on_bools)


COMPARISONS: dict[str, Callable[[Term, Term], Term]] = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": Term.equals,
    "not_equal": lambda a, b: ~a.equals(b),
}
OPERATIONS: dict[str, Operation] = {
    "add": _plain(np.add, "add", operator.or_),
    "subtract": _plain(np.subtract, "sub"),
    "multiply": _plain(np.multiply, "mul", operator.and_),
    "divide": _plain(np.divide, "div"),
    "floor_divide": Operation(np.floor_divide, arithmetic.floor_divide_term),
    "remainder": _plain(np.remainder, "mod"),
    "power": _plain(np.power, "pow"),
    "maximum": _plain(np.maximum, "max", operator.or_),
    "minimum": _plain(np.minimum, "min", operator.and_),
    "and": _plain(np.bitwise_and, "and"),
    "or": _plain(np.bitwise_or, "or"),
    "xor": _plain(np.bitwise_xor, "xor"),
    "left_shift": _plain(np.left_shift, "shl"),
    "right_shift": _plain(np.right_shift, "shr"),
    "invert": _plain(np.invert, "not"),
    "negative": _plain(np.negative, "neg"),
    "abs": Operation(np.absolute, lambda x: abs(x) if x.dtype.kind in "if" else x),
    "square": Operation(np.square, lambda x: x * x),
    "cube": Operation(np.square, lambda x: x * x * x),
    "reciprocal": Operation(np.exp, lambda x: 1 / x),
    "rsqrt": Operation(np.exp, lambda x: 1 / scalar("sqrt", x)),
    "isnan": Operation(np.absolute, lambda x: ~x.equals(x), lambda x: x ^ x),
    **{op: Operation(np.absolute, _whole_already(op)) for op in ("floor", "ceil", "round")},
    **{
        op: _plain(np.exp, op)
        for op in ["sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "tan"]
    },
    **{name: Operation(np.add, term) for name, term in COMPARISONS.items()},
}


@keeps_shape
def elementwise(g: GraphBuilder, name: str, dtype: np.dtype, is_swapped: bool, *operands: Value) -> Value:
    """`operands` are converted to `dtype`, and reversed if `is_swapped`."""
    operation, operands = OPERATIONS[name], operands[::-1] if is_swapped else operands
    if name in COMPARISONS and dtype == FLOAT64 and all(x.dtype.kind in "iu" for x in operands):
        return g.pointwise(functools.partial(_compare_mixed_signs, operation.term), *operands)
    function = (operation.on_bools if dtype == BOOL else None) or operation.term
    dtype = _UINT8 if name in COMPARISONS and dtype == BOOL else dtype
    return g.pointwise(lambda *terms: function(*(term.cast(dtype) for term in terms)), *operands)


def _compare_mixed_signs(compare: Callable[[Term, Term], Term], a: Term, b: Term) -> Term:
    """uint64 with a signed integer. Their common dtype, float64, would round them."""
    is_negative = (a if a.dtype.kind == "i" else b) < 0
    rounded, exact = (compare(a.cast(dtype), b.cast(dtype)) for dtype in (FLOAT64, _UINT64))
    return (is_negative & rounded) | (~is_negative & exact)


@keeps_shape
def astype(g: GraphBuilder, dtype: np.dtype, x: Value) -> Value:
    return g.cast(x, dtype)


@keeps_shape
def where(g: GraphBuilder, dtype: np.dtype, condition: Value, yes: Value, no: Value) -> Value:
    return g.pointwise(lambda c, a, b: choose(c.cast(BOOL), a.cast(dtype), b.cast(dtype)), condition, yes, no)


@keeps_shape
def clip(g: GraphBuilder, x: Value, low: Value | None, high: Value | None) -> Value:
    return activations.clip(g, x, low, high)


@keeps_shape
def activation(g: GraphBuilder, name: str, x: Value, *numbers: Value) -> Value:
    if name == "gelu_tanh":
        return activations.gelu(g, floating(g, x), approximate=True)
    keeps_integers = name == "relu" and x.dtype != BOOL
    result: Value = getattr(activations, name)(g, x if keeps_integers else floating(g, x), *numbers)
    return result


def floating(g: GraphBuilder, x: Value) -> Value:
    return g.cast(x, dtypes.computed_in(np.exp, x.dtype))


def widened(g: GraphBuilder, x: Value) -> Value:
    """Sums of float16 are made in float32."""
    return g.apply(Widen(), x) if x.dtype == FLOAT16 else x


def matmul(g: GraphBuilder, a: Value, b: Value) -> Value:
    dtype = dtypes.common(a.dtype, b.dtype)
    a, b = (widened(g, g.cast(x, dtype)) for x in (a, b))
    return g.cast(arithmetic.matmul(g, a, b), dtype)


def reduce(g: GraphBuilder, kind: Any, axes: tuple[int, ...], keep: bool, x: Value) -> Value:
    if kind in ("any", "all"):
        flags = g.cast(g.cast(x, BOOL), _UINT8)
        return g.cast(arithmetic.reduce(g, "max" if kind == "any" else "min", flags, axes, keep=keep), BOOL)
    if kind in ("max", "min"):
        for axis in axes:
            cause, remedy = f"the {kind} of nothing: axis {axis} of {{}} is empty", "reduce another axis"
            g.facts.require(at_least(x.shape[axis], 1), cause, x.shape, remedy=remedy)
        dtype = x.dtype
    else:
        dtype = FLOAT64 if kind == "mean" and x.dtype.kind != "f" else dtypes.summed_in(x.dtype)
    x = g.cast(x, _UINT8 if dtype == BOOL else dtype)
    return g.cast(arithmetic.reduce(g, kind, widened(g, x), axes, keep=keep), dtype)


def var(g: GraphBuilder, axes: tuple[int, ...], keep: bool, ddof: int, x: Value) -> Value:
    dtype = x.dtype if x.dtype.kind == "f" else FLOAT64
    return g.cast(arithmetic.variance(g, widened(g, g.cast(x, dtype)), axes, ddof, keep=keep), dtype)


def position_of(g: GraphBuilder, name: str, axis: int | None, keep: bool, x: Value) -> Value:
    """`name` is "argmax" or "argmin"."""
    op = ArgReduce("max" if name == "argmax" else "min", axis or 0)
    x = g.cast(x, _UINT8) if x.dtype == BOOL else widened(g, x)
    if axis is None:
        return g.reshape(g.apply(op, g.reshape(x, [x.type.size])), [1] * (x.rank * keep))
    found = g.apply(op, x)
    return found if keep else arithmetic.drop_axes(g, found, [axis])


def softmax(g: GraphBuilder, name: str, axis: int, x: Value) -> Value:
    x = floating(g, x)
    return g.cast(g.apply(Softmax(axis, name == "log_softmax"), widened(g, x)), x.dtype)
