"""Tensors that come from attributes and sizes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tallow.errors import InputError
from tallow.frontends.common.importers import Floats, Ints, Strings
from tallow.frontends.common.limits import check_shape
from tallow.frontends.common.lowering import ImportContext, OnHost, half_among
from tallow.frontends.common.steps import identity
from tallow.frontends.onnx.dtypes import dtype_of
from tallow.frontends.onnx.registry import importer
from tallow.ir.graph import Value
from tallow.ir.guards import at_least
from tallow.ir.sizes import call, ceil_div
from tallow.ir.types import FLOAT32, INT64, STRING
from tallow.ops.builder import constant
from tallow.ops.compose.slicing import arange

importer("Identity", runs="plan", takes_containers=True)(identity)


@importer("Constant", runs="plan")
def constant_node(
    g: ImportContext,
    *,
    value: Value | None = None,
    sparse_value: Value | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_string: str | None = None,
    value_strings: Strings | None = None,
) -> Value:
    if len(g.step.attributes) != 1:
        raise g.invalid(f"it needs exactly one value, and has {len(g.step.attributes)}")
    ((name, given),) = g.step.attributes.items()
    if isinstance(given, Value):
        return given
    return constant(given, FLOAT32 if "float" in name else INT64 if "int" in name else STRING)


@importer("ConstantOfShape")
def constant_of_shape(g: ImportContext, shape: Value, *, value: Value | None = None) -> Value:
    fill = constant(0, FLOAT32) if value is None else g.reshape(value, ())
    return g.narrow(g.expand(g.widen(fill), g.dims(shape)), half_among([fill]))


@importer("Shape", runs="plan")
def shape_of(g: ImportContext, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return g.sizes(x.shape[start:end])


@importer("Size", runs="plan")
def size_of(g: ImportContext, x: Value) -> Value:
    return g.sizes(x.type.size)


def _range_length(start: Any, limit: Any, delta: Any) -> int:
    length = (limit - start) / delta if delta else math.nan
    if not math.isfinite(length):
        cause = f"the range from {start} to {limit} in steps of {delta} has no end"
        raise InputError(cause, remedy="use finite bounds and a step other than zero")
    return max(math.ceil(length), 0)


def _float_range(start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> np.ndarray:
    length = _range_length(start.item(), limit.item(), delta.item())
    check_shape((length,))
    numbers = np.arange(length, dtype=np.float64)
    numbers *= delta.item()
    numbers += start.item()
    return numbers.astype(start.dtype, copy=False)


@importer("Range", note="a host step for floats that depend on data")
def range_(
    g: ImportContext, start: Value, limit: Value, delta: Value, *, stash_type: int = 1
) -> Value | OnHost:
    if start.dtype.kind == "f":
        if not all(map(g.is_known, (start, limit, delta))):
            return OnHost(_float_range, [(None,)])
        (first,), (last,), (step,) = map(g.numbers, (start, limit, delta))
        return arange(g, call(_range_length, first, last, step), first, step, start.dtype)
    first, last, step = g.dim(start), g.dim(limit), g.facts.concrete(g.dim(delta))
    if step == 0:
        raise g.facts.error("the range's step is zero", "use a step other than zero")
    count = ceil_div(last - first if step > 0 else first - last, abs(step))
    count = count if g.facts.decide(at_least(count, 0), guess=True) else 0
    return arange(g, count, first, step, start.dtype)


@importer("EyeLike")
def eye_like(g: ImportContext, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    g.expect_rank(x, 2)
    rows, columns = g.reshape(arange(g, x.shape[0]), (x.shape[0], 1)), arange(g, x.shape[1], -k)
    diagonal = g.pointwise(lambda row, column: row.equals(column), rows, columns)
    return g.convert(diagonal, g.declared_dtype(x) if dtype is None else dtype_of(dtype))
