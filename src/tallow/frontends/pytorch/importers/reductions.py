"""Sums, extremes, norms, running totals and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

from tallow.frontends.common.limits import MAX_PARTS
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.pytorch.operands import (
    Operand,
    axes_of,
    countable,
    floating,
    result_dtype,
    unified,
    with_axis,
)
from tallow.frontends.pytorch.registry import importer, unsupported
from tallow.ir.formula import Term, scalar
from tallow.ir.graph import Value
from tallow.ir.guards import at_least
from tallow.ir.sizes import Dim
from tallow.ir.types import BOOL, INT64
from tallow.ops.compose import arithmetic
from tallow.ops.compose.activations import at_least_term, like
from tallow.ops.compose.arithmetic import reduce
from tallow.ops.compose.slicing import python_slice
from tallow.ops.reductions import ArgReduce, ReduceKind
from tallow.ops.scans import Accumulate, Combine
from tallow.ops.selection import TopK

Dims = int | list[int] | None


def _reduction(kind: ReduceKind) -> Callable[..., Value]:
    def compute(
        g: ImportContext, x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
    ) -> Value:
        x = countable(g, g.cast(x, result_dtype(g)))
        return reduce(g, kind, x, axes_of(g, x, dim), keep=keepdim)

    return compute


importer("sum sum.dim_IntList")(_reduction("sum"))
importer("mean mean.dim")(_reduction("mean"))
importer("prod prod.dim_int")(_reduction("prod"))
importer("max amax")(_reduction("max"))
importer("min amin")(_reduction("min"))


def _quantifier(kind: ReduceKind) -> Callable[..., Value]:
    def compute(g: ImportContext, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        axes = [] if dim == [] else axes_of(g, x, dim)
        return g.cast(reduce(g, kind, countable(g, g.cast(x, BOOL)), axes, keep=keepdim), BOOL)

    return compute


importer("any any.dim any.dims")(_quantifier("max"))
importer("all all.dim all.dims")(_quantifier("min"))


@importer("count_nonzero count_nonzero.dim_IntList")
def count_nonzero(g: ImportContext, x: Value, dim: Dims = None) -> Value:
    return reduce(g, "sum", g.cast(g.cast(x, BOOL), INT64), axes_of(g, x, dim), keep=False)


def _extremes(kind: Literal["max", "min"]) -> None:
    @importer(f"arg{kind}")
    def position(g: ImportContext, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        if dim is None:
            return g.reshape(position(g, g.reshape(x, [x.type.size]), 0), [1] * (x.rank * keepdim))
        x, axis = with_axis(g, countable(g, x), dim)
        found = g.apply(ArgReduce(kind, axis), x)
        return found if keepdim else arithmetic.drop_axes(g, found, [axis])

    @importer(f"{kind}.dim")
    def with_position(g: ImportContext, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
        values = reduce(g, kind, countable(g, x), axes_of(g, x, dim), keep=keepdim)
        return [values, position(g, x, dim, keepdim)]


_extremes("max")
_extremes("min")


@importer("aminmax")
def aminmax(g: ImportContext, x: Value, *, dim: int | None = None, keepdim: bool = False) -> list[Value]:
    x, axes = countable(g, x), axes_of(g, x, dim)
    return [reduce(g, "min", x, axes, keep=keepdim), reduce(g, "max", x, axes, keep=keepdim)]


def _spreads(name: str) -> None:
    @importer(f"{name}.correction {name}_mean.correction")
    def corrected(
        g: ImportContext,
        x: Value,
        dim: Dims = None,
        *,
        correction: float | None = None,
        keepdim: bool = False,
    ) -> list[Value]:
        axes = axes_of(g, x, dim)
        spread = arithmetic.variance(g, x, axes, 1 if correction is None else correction, keep=keepdim)
        spread = spread if name == "var" else arithmetic.elementwise(g, "sqrt", spread)
        return [spread, reduce(g, "mean", x, axes, keep=keepdim)]

    @importer(f"{name}.dim {name}_mean.dim")
    def along(
        g: ImportContext, x: Value, dim: Dims, unbiased: bool = True, keepdim: bool = False
    ) -> list[Value]:
        return corrected(g, x, dim, correction=int(unbiased), keepdim=keepdim)

    @importer(f"{name} {name}_mean")
    def of_all(g: ImportContext, x: Value, unbiased: bool = True) -> list[Value]:
        return along(g, x, None, unbiased)


_spreads("var")
_spreads("std")


@importer("logsumexp special_logsumexp")
def logsumexp(g: ImportContext, x: Value, dim: list[int], keepdim: bool = False) -> Value:
    axes = axes_of(g, x, dim)
    y = arithmetic.log_sum_exp(g, floating(g, x)[0], axes)
    return y if keepdim else arithmetic.drop_axes(g, y, axes)


@importer("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype")
def norm(
    g: ImportContext, x: Value, ord: float | None = 2, dim: Dims = None, keepdim: bool = False, *,
    dtype: Any = None,
) -> Value:  # fmt: skip
    x, axes = g.cast(x, result_dtype(g)), axes_of(g, x, dim)
    if ord in (2, None):
        return arithmetic.elementwise(
            g, "sqrt", reduce(g, "sum", g.pointwise(lambda x: x * x, x), axes, keep=keepdim)
        )
    assert ord is not None
    sizes = g.pointwise(abs if ord else lambda x: x.cast(BOOL).cast(x.dtype), x)
    if ord in (0, 1) or math.isinf(ord):
        return reduce(g, "sum" if ord in (0, 1) else "max" if ord > 0 else "min", sizes, axes, keep=keepdim)
    total = reduce(g, "sum", arithmetic.power(g, sizes, like(x, ord)), axes, keep=keepdim)
    return arithmetic.power(g, total, like(x, 1 / ord))


@importer("linalg_norm")
def linalg_norm(
    g: ImportContext, x: Value, ord: float | None = None, dim: Dims = None, keepdim: bool = False, *,
    dtype: Any = None,
) -> Value:  # fmt: skip
    if ord is not None and len(axes_of(g, x, dim)) > 1:
        raise unsupported("a matrix norm")
    return norm(g, x, ord, dim, keepdim)


@importer("cosine_similarity")
def cosine_similarity(g: ImportContext, a: Value, b: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    a, b = floating(g, a, b)
    pair = [g.expand(a, b.shape), g.expand(b, a.shape)]
    units = [
        g.pointwise(
            lambda x, size, eps: x / at_least_term(size, eps), x, norm(g, x, 2, dim, True), like(x, eps)
        )
        for x in pair
    ]
    return reduce(g, "sum", arithmetic.elementwise(g, "mul", *units), axes_of(g, pair[0], dim), keep=False)


@importer("cdist _cdist_forward")
def cdist(g: ImportContext, a: Value, b: Value, p: float = 2, compute_mode: int | None = None) -> Value:
    if p == 2 and compute_mode != 2 and g.facts.decide(at_least(a.shape[-2] * b.shape[-2], 26 * 26)):
        squares = [reduce(g, "sum", g.pointwise(lambda x: x * x, x), [x.rank - 1]) for x in (a, b)]
        return g.pointwise(
            lambda ab, aa, bb: scalar("sqrt", at_least_term(aa + bb - 2 * ab, 0)),
            *(
                arithmetic.matmul(g, a, arithmetic.swap_last(g, b)),
                squares[0],
                arithmetic.swap_last(g, squares[1]),
            ),
        )
    a, b = g.reshape(a, (*a.shape[:-1], 1, a.shape[-1])), g.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    return norm(g, arithmetic.elementwise(g, "sub", a, b), p, -1)


def _running(combine: Combine) -> Callable[..., Value]:
    def compute(g: ImportContext, x: Value, dim: int, *, dtype: Any = None) -> Value:
        x, axis = with_axis(g, g.cast(x, result_dtype(g)), dim)
        return g.apply(Accumulate(combine, axis), x)

    return compute


importer("cumsum")(_running("add"))
importer("cumprod")(_running("mul"))


@importer("diff")
def diff(
    g: ImportContext,
    x: Value,
    n: int = 1,
    dim: int = -1,
    prepend: Value | None = None,
    append: Value | None = None,
) -> Value:
    if n == 0:
        return x
    axis = g.axis(dim, x.rank)
    x = g.concat(unified(g, *(part for part in (prepend, x, append) if part is not None)), axis)
    for _ in range(min(n, MAX_PARTS)):
        pair = python_slice(g, x, axis, 1, None), python_slice(g, x, axis, 0, -1)
        x = arithmetic.elementwise(g, "xor" if x.dtype == BOOL else "sub", *pair)
    return x


@importer("isin.Tensor_Tensor isin.Tensor_Scalar")
def isin(
    g: ImportContext, elements: Value, tests: Operand, *, assume_unique: bool = False, invert: bool = False
) -> Value:
    x, wanted = unified(g, elements, tests)
    found = g.pointwise(Term.equals, g.reshape(x, (*x.shape, 1)), g.reshape(wanted, (wanted.type.size,)))
    hits = reduce(g, "max", countable(g, found), [x.rank], keep=False)
    return g.pointwise(lambda hit: hit.equals(int(not invert)), hits)


@importer("topk")
def topk(g: ImportContext, x: Value, k: Dim, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    x, axis = with_axis(g, countable(g, x), dim)
    return g.apply_many(TopK(axis, k, largest), x)


@importer("sort sort.stable")
def sort(g: ImportContext, x: Value, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    x, axis = with_axis(g, x, dim)
    return topk(g, x, x.shape[axis], axis, descending)


@importer("argsort argsort.stable")
def argsort(
    g: ImportContext, x: Value, dim: int = -1, descending: bool = False, *, stable: Any = None
) -> Any:
    return sort(g, x, dim, descending)[1]
