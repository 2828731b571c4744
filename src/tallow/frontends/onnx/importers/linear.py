"""Matrix products."""

from __future__ import annotations

import functools
import math

import numpy as np

from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.registry import importer
from tallow.ir.formula import Term
from tallow.ir.graph import Value
from tallow.ir.guards import equal
from tallow.ir.types import FLOAT32, FLOAT64
from tallow.ops.compose import arithmetic
from tallow.ops.compose.arithmetic import add, broadcast_to, scaled, swap_last


@importer("MatMul")
def matmul(g: ImportContext, a: Value, b: Value) -> Value:
    return arithmetic.matmul(g, a, b)


@importer("Gemm")
def gemm(
    g: ImportContext,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Value:
    if g.opset < 29:
        g.expect_rank(a, 2)
    g.expect_rank(b, 2)
    y = arithmetic.matmul(
        g, swap_last(g, a) if transA and a.rank > 1 else a, swap_last(g, b) if transB else b
    )
    exact = a.dtype.kind == "f" or (float(alpha).is_integer() and float(beta).is_integer())
    dtype = a.dtype if exact else FLOAT64
    if c is not None:
        broadcast_to(g, c, y.shape)  # Only to check that it can be.
    term = None if c is None or beta == 0 else scaled(g, g.cast(c, dtype), beta)
    return g.cast(add(g, scaled(g, g.cast(y, dtype), alpha), term), a.dtype)


@importer("Einsum")
def einsum(g: ImportContext, first: Value, *others: Value, equation: str) -> Value:
    from tallow.ops.compose.einsum import einsum

    return einsum(g, equation, [first, *others])


def _expansion(*cells: Term) -> Term:
    """The determinant of a few cells, by their first row."""
    size = math.isqrt(len(cells))
    if size == 1:
        return cells[0]
    minors = [[cell for at, cell in enumerate(cells[size:]) if at % size != column] for column in range(size)]
    terms = [cells[column] * _expansion(*minor) for column, minor in enumerate(minors)]
    return functools.reduce(lambda rest, term: term - rest, terms[::-1])


@importer("Det", note="a host step above 4x4")
def det(g: ImportContext, x: Value) -> Value:
    g.facts.require(equal(x.shape[-1], x.shape[-2]), "the matrices of {} are not square", x.shape)
    if not isinstance(size := x.shape[-1], int) or not 1 <= size <= 4 or x.dtype != FLOAT32:
        return g.host(np.linalg.det, [x], [x.type.with_shape(x.shape[:-2])], pure=False)[0]
    flat = g.reshape(x, (*x.shape[:-2], size * size))
    cells = [g.slice(flat, x.rank - 2, at, 1) for at in range(size * size)]
    result = g.pointwise(
        lambda *cells: _expansion(*(cell.cast(FLOAT64) for cell in cells)).cast(FLOAT32), *cells
    )
    return g.reshape(result, x.shape[:-2])
