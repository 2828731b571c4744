"""Gathers and scatters beyond the plain Gather, running totals, and sorting."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np

from tallow.frontends.common.importers import Flag
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.registry import MICROSOFT, importer
from tallow.ir.formula import Term, scalar, where
from tallow.ir.graph import Value
from tallow.ir.guards import at_least
from tallow.ir.sizes import Dim, product
from tallow.ir.types import INT64, replaced
from tallow.ops.builder import constant
from tallow.ops.compose import indexing, slicing
from tallow.ops.compose.arithmetic import along, elementwise
from tallow.ops.compose.indexing import checked, positions, require_shape
from tallow.ops.scans import Accumulate, Combine
from tallow.ops.selection import TopK
from tallow.ops.state import WriteRows

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


@importer("GatherElements")
def gather_elements(g: ImportContext, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.gather_elements(g, x, indices, g.axis(axis, x.rank))


@importer("GatherND", domain=MICROSOFT)
@importer("GatherND")
def gather_nd(g: ImportContext, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return indexing.gather_tuples(g, x, indices, batch_dims)


def _floor_mean(total: Term, count: Term) -> Term:
    return total / count if total.dtype.kind == "f" else (total - scalar("mod", total, count)) / count


def _scattered(
    g: ImportContext, scatter: Callable[..., Value], x: Value, updates: Value, how: Reduction
) -> Value:
    if how != "mean":
        return scatter(x=x, updates=updates, combine=None if how == "none" else how)
    if x.dtype.kind not in "iuf":
        raise g.invalid(f"it can't take the mean of {x.dtype} tensors")
    wide = np.dtype(x.dtype.kind + "8")  # A mean that fits must not overflow on the way.
    total = scatter(x=g.cast(x, wide), updates=g.cast(updates, wide), combine="add")
    ones = [slicing.full(g, each.shape, 1, wide) for each in (x, updates)]
    return g.cast(
        g.pointwise(_floor_mean, total, scatter(x=ones[0], updates=ones[1], combine="add")), x.dtype
    )


@importer("ScatterElements", "Scatter")
def scatter_elements(
    g: ImportContext,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: Reduction = "none",
) -> Value:
    scatter = functools.partial(indexing.scatter_elements, g, indices=indices, axis=g.axis(axis, x.rank))
    return _scattered(g, scatter, x, updates, reduction)


@importer("ScatterND")
def scatter_nd(
    g: ImportContext, x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none"
) -> Value:
    return _scattered(
        g, functools.partial(indexing.scatter_tuples, g, indices=indices), x, updates, reduction
    )


def uncounted_from_end(number: Term, size: Term) -> Term:
    """A negative index would count from the end, so it is moved out of range."""
    return where((number < 0) & (number >= -size), number - size, number)


def in_range(g: ImportContext, numbers: Value, limit: Dim) -> Value:
    """`numbers` as int64. The call fails unless they all lie in `range(limit)`."""
    return checked(g, g.pointwise(uncounted_from_end, g.cast(numbers, INT64), g.sizes(limit)), limit)


@importer("TensorScatter")
def tensor_scatter(
    g: ImportContext,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    axis = g.axis(axis, cache.rank)
    if axis == 0:
        raise g.invalid("its axis is the batch axis")
    size, count = cache.shape[axis], update.shape[axis]
    g.facts.require(at_least(size, count), "the update {} is longer than {}", update.shape, cache.shape)
    places = positions(g, count, axis, axis + 1)
    if starts is not None:
        require_shape(g, starts, cache.shape[:1], "the write indices")
        places = elementwise(g, "add", places, along(g, starts, 0, axis + 1))
    places = elementwise(g, "mod", places, g.sizes(size)) if mode == "circular" else places
    outer = [positions(g, each, other, axis + 1) for other, each in enumerate(cache.shape[:axis])]
    rows = indexing.flat_positions(g, [*outer, in_range(g, places, size)], cache.shape[: axis + 1])
    require_shape(g, update, rows.shape + cache.shape[axis + 1 :], "the update")
    # In its own dtype, and by an op that can work in place.
    stored, width = g.as_declared(cache), product(cache.shape[axis + 1 :])
    flat = g.reshape(stored, (product(cache.shape[: axis + 1]), width))
    update = g.reshape(g.as_declared(update), (rows.type.size, width))
    return g.reshape(g.apply(WriteRows(0), flat, g.reshape(rows, (rows.type.size,)), update), cache.shape)


@importer("ReverseSequence")
def reverse_sequence(
    g: ImportContext, x: Value, lengths: Value, *, batch_axis: Flag = 1, time_axis: Flag = 0
) -> Value:
    if batch_axis == time_axis or x.rank < 2:
        raise g.invalid(f"it needs a batch axis and a time axis, and is given {x.type}")
    require_shape(g, lengths, (x.shape[batch_axis],), "the lengths")
    lengths = along(g, in_range(g, lengths, x.shape[time_axis] + 1), batch_axis, 2)
    coordinates = [positions(g, x.shape[axis], axis, 2) for axis in (0, 1)]
    coordinates[time_axis] = g.pointwise(
        lambda t, n: where(t < n, n - 1 - t, t), coordinates[time_axis], lengths
    )
    return indexing.gather_rows(g, x, indexing.flat_positions(g, coordinates, x.shape[:2]), 2)


@importer("OneHot")
def one_hot(g: ImportContext, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    axis, size, wraps = g.axis(axis, indices.rank + 1), g.dim(depth), g.opset >= 11
    require_shape(g, values, (2,), "the values")
    indices = g.reshape(g.cast(indices, INT64), (*indices.shape[:axis], 1, *indices.shape[axis:]))

    def is_hot(index: Term, position: Term, size: Term) -> Term:
        return position.equals(where(index < 0, index + size, index) if wraps else index)

    hot = g.pointwise(is_hot, indices, positions(g, size, axis, indices.rank), g.sizes(size))
    result = g.pointwise(where, hot, g.slice(values, 0, 1, 1), g.slice(values, 0, 0, 1))
    return g.convert(result, g.declared_dtype(values))


@importer("CumSum", "CumProd")
def cumulate(g: ImportContext, x: Value, along: Value, *, exclusive: Flag = 0, reverse: Flag = 0) -> Value:
    (given,) = g.ints(along)
    axis = g.axis(given, x.rank)
    combine: Combine = "add" if g.step.origin.kind == "CumSum" else "mul"
    x = slicing.flip(g, x, axis) if reverse else x
    if exclusive:
        none, neutral = (0,) * x.rank, constant(combine == "mul", x.dtype)
        x = g.slice(slicing.pad(g, x, replaced(none, axis, 1), none, fill=neutral), axis, 0, x.shape[axis])
    totals = g.apply(Accumulate(combine, axis), x)
    return slicing.flip(g, totals, axis) if reverse else totals


def _log_cumulative_sum(x: np.ndarray, axis: int) -> np.ndarray:
    return np.logaddexp.accumulate(x, axis, np.float64)


@importer("LogCumSumExp", runs="host")
def log_cum_sum_exp(g: ImportContext, x: Value, *, axis: int = 0) -> tuple[Value, ...]:
    return g.host(_log_cumulative_sum, [x], [x.type], g.axis(axis, x.rank))


@importer("TopK")
def top_k(
    g: ImportContext,
    x: Value,
    wanted: Value | None = None,
    *,
    axis: int = -1,
    k: int = -1,
    largest: Flag = 1,
    sorted: int = 1,
) -> tuple[Value, ...]:
    axis, count = g.axis(axis, x.rank), k if wanted is None else g.dim(wanted)
    return g.apply_many(TopK(axis, count, bool(largest)), x)
