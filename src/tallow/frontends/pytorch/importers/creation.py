"""Tensors made from nothing, or in the shape of another."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.pytorch.operands import Operand, Scalar, result_dtype, tensor
from tallow.frontends.pytorch.registry import Number, importer
from tallow.ir.graph import Value
from tallow.ir.sizes import Dim, call, ceil_div
from tallow.ops.compose import slicing
from tallow.ops.compose.arithmetic import broadcast_to
from tallow.ops.host import Table


@importer("full")
def full(g: ImportContext, size: list[Dim], fill_value: Operand, **placement: Any) -> Value:
    return g.expand(tensor(g, fill_value, result_dtype(g)), size)


@importer("full_like fill.Scalar fill.Tensor")
def full_like(g: ImportContext, x: Value, fill_value: Operand, **placement: Any) -> Value:
    return full(g, list(x.shape), fill_value)


@importer("new_full")
def new_full(g: ImportContext, x: Value, size: list[Dim], fill_value: Scalar, **placement: Any) -> Value:
    return full(g, size, fill_value)


@importer("scalar_tensor")
def scalar_tensor(g: ImportContext, number: Scalar, **placement: Any) -> Value:
    return full(g, [], number)


def _filled_with(number: int) -> list[Callable[..., Value]]:
    def of_size(g: ImportContext, size: list[Dim], stride: Any = None, **placement: Any) -> Value:
        return full(g, size, number)

    def like(g: ImportContext, x: Value, **placement: Any) -> Value:
        return full_like(g, x, number)

    def new(g: ImportContext, x: Value, size: list[Dim], stride: Any = None, **placement: Any) -> Value:
        return full(g, size, number)

    return [of_size, like, new]


for _names, _function in zip(
    [
        "zeros empty.memory_format empty_strided empty_permuted",
        "zeros_like empty_like zero",
        "new_zeros new_empty new_empty_strided",
        *("ones", "ones_like", "new_ones"),
    ],
    [*_filled_with(0), *_filled_with(1)],
    strict=True,
):
    importer(_names)(_function)


@importer("copy")
def copy(g: ImportContext, x: Value, src: Value | Scalar, non_blocking: Any = False) -> Value:
    source = src if isinstance(src, Value) else tensor(g, src, x.dtype)
    return broadcast_to(g, source, x.shape)


def _step_count(start: float, end: float, step: float) -> int:
    return min(math.ceil((end - start) / step), 2**62)


def _known(g: ImportContext, x: Scalar) -> Any:
    return g.numbers(x.value)[0] if isinstance(x, Number) else x


@importer("arange.start arange.start_step")
def arange(g: ImportContext, start: Scalar, end: Scalar, step: Scalar = 1, **placement: Any) -> Value:
    given, dtype = (start, end, step), result_dtype(g)
    is_whole = all(x.value.dtype.kind == "i" if isinstance(x, Number) else isinstance(x, int) for x in given)
    first, last, stride = (_known(g, x) for x in given)
    if dtype.kind != "f" and not is_whole:
        first, last, stride = (call(int, x, natural=False) for x in (first, last, stride))
    if is_whole and isinstance(stride, int):
        count = ceil_div(last - first, stride) if stride > 0 else ceil_div(first - last, -stride)
    else:
        count = call(_step_count, first, last, stride, natural=False)
    return slicing.arange(g, count, first, stride, dtype)


@importer("arange")
def arange_to(g: ImportContext, end: Scalar, **placement: Any) -> Value:
    return arange(g, 0, end)


@importer("linspace")
def linspace(g: ImportContext, start: Scalar, end: Scalar, steps: Dim, **placement: Any) -> Value:
    ends, dtype = (_known(g, start), _known(g, end)), result_dtype(g)
    if dtype.kind != "f":
        ends = call(int, ends[0], natural=False), call(int, ends[1], natural=False)
    return g.apply(Table(np.linspace, (*ends, steps), dtype, (steps,)))


@importer("eye eye.m")
def eye(g: ImportContext, n: Dim, m: Dim | None = None, **placement: Any) -> Value:
    shape = n, n if m is None else m
    return g.apply(Table(np.eye, shape, result_dtype(g), shape))
