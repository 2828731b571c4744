"""Arithmetic and products with NumPy's rules for shapes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tallow.ir.formula import Term, scalar, where
from tallow.ir.graph import Op, Value
from tallow.ir.guards import equal
from tallow.ir.sizes import Dim, product
from tallow.ir.types import FLOAT32, FLOAT64
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.linear import MatMul
from tallow.ops.reductions import Reduce, ReduceKind


def _half_power(x: Term) -> Term:
    """Unlike a square root, IEEE 754's `pow` gives +inf for -inf, and +0 for -0."""
    return where(x.equals(-math.inf), math.inf, abs(scalar("sqrt", x)))


CHEAP_POWERS: dict[float, Callable[[Term], Term]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: _half_power,
    -1: lambda x: 1 / x,
}


def floor_divide_term(a: Term, b: Term) -> Term:
    if a.dtype.kind == "u":
        return a / b
    rest = scalar("fmod", a, b)
    overshot = (~rest.equals(0) & ((rest < 0) ^ (b < 0))).cast(a.dtype)
    if a.dtype.kind == "i":
        return a / b - overshot
    return where(b.equals(0), a / b, scalar("round", (a - rest) / b) - overshot)


def elementwise(g: GraphBuilder, op: str, *operands: Value) -> Value:
    """One of `SCALAR_OPS`."""
    return g.pointwise(functools.partial(scalar, op), *operands)


def add(g: GraphBuilder, x: Value, term: Value | None) -> Value:
    return x if term is None else elementwise(g, "add", x, term)


def scaled(g: GraphBuilder, x: Value, factor: float) -> Value:
    return x if factor == 1 else elementwise(g, "mul", x, constant(factor, x.dtype))


def power(g: GraphBuilder, base: Value, exponent: Value) -> Value:
    """The result has the dtype of `base`."""
    if exponent.is_constant and exponent.type.size == 1 and exponent.rank <= base.rank:
        cheap = CHEAP_POWERS.get(number := float(exponent.data.item()))
        if cheap and (base.dtype.kind == "f" or (exponent.dtype.kind in "iu" and number > 0)):
            return g.pointwise(cheap, base)
    dtype = FLOAT64 if base.dtype.kind in "iu" and exponent.dtype.kind == "f" else base.dtype
    return g.pointwise(lambda a, b: scalar("pow", a.cast(dtype), b.cast(dtype)).cast(a.dtype), base, exponent)


def along(g: GraphBuilder, vector: Value, axis: int, rank: int) -> Value:
    """`vector` shaped to broadcast along `axis` of a tensor of `rank` axes."""
    return g.reshape(vector, [vector.type.size if other == axis else 1 for other in range(rank)])


def broadcast_to(g: GraphBuilder, x: Value, shape: Sequence[Dim]) -> Value:
    """Unlike `expand`, it never gives a larger shape than the one asked for."""
    result = g.expand(x, shape)
    if result.rank != len(shape):
        raise g.facts.error(f"can't broadcast {list(x.shape)} to {list(shape)}")
    for got, wanted in zip(result.shape, shape, strict=True):
        g.facts.require(equal(got, wanted), "can't broadcast {} to {}", x.shape, tuple(shape))
    return result


def swap_last(g: GraphBuilder, x: Value) -> Value:
    return g.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def matmul(g: GraphBuilder, a: Value, b: Value, op: Op | None = None, *extra: Value) -> Value:
    """`numpy.matmul`. Another `op` may stand in for `MatMul`, with `extra` inputs of its own."""
    if not a.rank or not b.rank:
        raise g.facts.error(f"can't multiply {a.type} by {b.type}", "give both at least one axis")
    left = g.with_rank(a, max(a.rank, 2))
    right = b if b.rank > 1 else g.reshape(b, (*b.shape, 1))
    batches = g.aligned([left.shape[:-2], right.shape[:-2]])
    left, right = (
        g.reshape(x, batch + x.shape[-2:]) for x, batch in zip((left, right), batches, strict=True)
    )
    is_dots = left.shape[-2] == right.shape[-1] == 1 and batches[0] == batches[1] and set(batches[0]) - {1}
    if is_dots and op is None and a.dtype == b.dtype == FLOAT32:  # No two results share an operand.
        MatMul().infer(g.facts, left.type, right.type)
        result = reduce(
            g,
            "sum",
            elementwise(g, "mul", left, g.reshape(right, (*batches[1], 1, left.shape[-1]))),
            [left.rank - 1],
        )
    else:
        result = g.apply(op or MatMul(), left, right, *(g.with_rank(x, left.rank) for x in extra))
    *batch, rows, columns = result.shape
    return g.reshape(result, batch + [rows] * (a.rank > 1) + [columns] * (b.rank > 1))


def drop_axes(g: GraphBuilder, x: Value, axes: Sequence[int]) -> Value:
    return g.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def reduce(g: GraphBuilder, kind: ReduceKind, x: Value, axes: Sequence[int], *, keep: bool = True) -> Value:
    result = g.apply(Reduce(kind, tuple(sorted(axes))), x) if axes else x
    return result if keep else drop_axes(g, result, axes)


def variance(g: GraphBuilder, x: Value, axes: Sequence[int], correction: float, *, keep: bool) -> Value:
    squares = g.pointwise(lambda x, mean: (x - mean) * (x - mean), x, reduce(g, "mean", x, axes))
    if not correction:
        return reduce(g, "mean", squares, axes, keep=keep)
    count = g.sizes(product(x.shape[axis] for axis in axes))
    divisor = g.pointwise(
        lambda n, less: scalar("max", n.cast(x.dtype) - less, 0), count, constant(correction, x.dtype)
    )
    return elementwise(g, "div", reduce(g, "sum", squares, axes, keep=keep), divisor)


def log_sum_exp(g: GraphBuilder, x: Value, axes: Sequence[int]) -> Value:
    """The reduced axes stay."""
    peak = g.pointwise(lambda top: where(abs(top) < float("inf"), top, 0), reduce(g, "max", x, axes))
    total = reduce(g, "sum", g.pointwise(lambda x, peak: scalar("exp", x - peak), x, peak), axes)
    return g.pointwise(lambda total, peak: scalar("log", total) + peak, total, peak)
