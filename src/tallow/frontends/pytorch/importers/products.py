"""Matrix products and their relatives."""

from __future__ import annotations

import string
from typing import Any

from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.pytorch.importers.elementwise import times
from tallow.frontends.pytorch.operands import Scalar, unified
from tallow.frontends.pytorch.registry import importer
from tallow.ir.graph import Value
from tallow.ir.types import BOOL
from tallow.ops.compose import arithmetic
from tallow.ops.compose.einsum import einsum


@importer("matmul mm bmm mv dot linalg_matmul")
def matmul(g: ImportContext, a: Value, b: Value) -> Value:
    return arithmetic.matmul(g, a, b)


@importer("linear")
def linear(g: ImportContext, x: Value, weight: Value, bias: Value | None = None) -> Value:
    return arithmetic.add(g, matmul(g, x, g.transpose(weight, range(weight.rank)[::-1])), bias)


@importer("addmm baddbmm addmv")
def addmm(g: ImportContext, x: Value, a: Value, b: Value, *, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    product = times(g, matmul(g, a, b), alpha)
    return product if beta == 0 else arithmetic.add(g, product, times(g, x, beta))


@importer("outer ger")
def outer(g: ImportContext, a: Value, b: Value) -> Value:
    a, b = unified(g, a, b)
    return arithmetic.elementwise(g, "and" if a.dtype == BOOL else "mul", g.reshape(a, (*a.shape, 1)), b)


@importer("einsum")
def contract(g: ImportContext, equation: str, tensors: list[Value], *, path: Any = None) -> Value:
    return einsum(g, equation, unified(g, *tensors))


@importer("tensordot")
def tensordot(g: ImportContext, a: Value, b: Value, dims_self: list[int], dims_other: list[int]) -> Value:
    left, right = list(string.ascii_lowercase[: a.rank]), list(string.ascii_uppercase[: b.rank])
    for own, other in zip(g.axes(dims_self, a.rank), g.axes(dims_other, b.rank), strict=True):
        right[other] = left[own]
    kept = [label for label in left + right if (label in left) != (label in right)]
    return einsum(g, f"{''.join(left)},{''.join(right)}->{''.join(kept)}", [a, b])


@importer("bilinear")
def bilinear(g: ImportContext, a: Value, b: Value, weight: Value, bias: Value | None = None) -> Value:
    return arithmetic.add(g, einsum(g, "...i,oij,...j->...o", [a, weight, b]), bias)
