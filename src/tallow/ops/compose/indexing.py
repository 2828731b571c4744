"""Reading and writing at indices. Each form becomes a `Gather` or a `Scatter` of whole rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tallow.ir.graph import Value
from tallow.ir.guards import SizeFacts, at_least, equal
from tallow.ir.sizes import Dim, Shape, product
from tallow.ir.types import INT64, TensorType, replaced
from tallow.ops.builder import GraphBuilder
from tallow.ops.compose.arithmetic import along, drop_axes
from tallow.ops.compose.slicing import arange
from tallow.ops.composite import Composite
from tallow.ops.movement import Gather, check_indices
from tallow.ops.scans import Combine, Scatter


def checked(g: GraphBuilder, indices: Value, size: Dim) -> Value:
    """The indices as int64 counted from the start. One that is out of range fails the call."""
    return g.apply(Gather(0), arange(g, size), indices)


def positions(g: GraphBuilder, size: Dim, axis: int, rank: int) -> Value:
    return along(g, arange(g, size), axis, rank)


def flat_positions(g: GraphBuilder, coordinates: Sequence[Value], sizes: Shape) -> Value:
    """Where coordinates that lie inside `sizes` are in C order. They broadcast against each other."""
    flat = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:], strict=True):
        flat = g.pointwise(lambda outer, size, inner: outer * size + inner, flat, g.sizes(size), coordinate)
    return flat


def require_shape(g: GraphBuilder, x: Value, shape: Shape, what: str) -> None:
    if x.rank != len(shape):
        raise g.facts.error(f"{what} must have {len(shape)} axes, not the shape {list(x.shape)}")
    for got, wanted in zip(x.shape, shape, strict=True):
        g.facts.require(equal(got, wanted), what + " must have the shape {}, not {}", tuple(shape), x.shape)


def _element_rows(g: GraphBuilder, x: Value, indices: Value, axis: int) -> Value:
    if indices.rank != x.rank:
        raise g.facts.error(f"the indices {indices.type} and the data {x.type} differ in rank")
    if x.rank == 1:
        return indices
    coordinates = []
    for other, (count, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if other == axis:
            coordinates.append(checked(g, indices, size))
        else:
            g.facts.require(at_least(size, count), "the indices {} don't fit {}", indices.shape, x.shape)
            coordinates.append(positions(g, count, other, x.rank))
    return flat_positions(g, coordinates, x.shape)


def _tuple_rows(g: GraphBuilder, x: Value, indices: Value, batch: int) -> tuple[Value, int]:
    """The row that each tuple along the last axis selects, and how many axes of `x` make up the rows."""
    if not 0 <= batch < indices.rank or batch + g.facts.concrete(indices.shape[-1]) > x.rank:
        raise g.facts.error(f"the indices {indices.type} don't fit {x.type} with {batch} batch axes")
    length, rank = g.facts.concrete(indices.shape[-1]), indices.rank - 1
    parts = [drop_axes(g, g.slice(indices, rank, index, 1), [rank]) for index in range(length)]
    if (batch, length) == (0, 1):
        return parts[0], 1
    coordinates = []
    for axis, size in enumerate(x.shape[:batch]):
        g.facts.require(
            equal(indices.shape[axis], size), "the indices {} don't fit {}", indices.shape, x.shape
        )
        coordinates.append(positions(g, size, axis, rank))
    coordinates += [checked(g, part, size) for part, size in zip(parts, x.shape[batch:], strict=False)]
    rows = flat_positions(g, coordinates, x.shape[: batch + length]) if coordinates else g.sizes(0)
    return g.expand(rows, indices.shape[:-1]), batch + length


def gather_rows(g: GraphBuilder, x: Value, rows: Value, axes: int) -> Value:
    """Indexes the first `axes` axes of `x` as if they were one."""
    return g.apply(Gather(0), g.reshape(x, (product(x.shape[:axes]), *x.shape[axes:])), rows)


def take_axes(g: GraphBuilder, x: Value, axes: Sequence[int], indices: Sequence[Value], at: int) -> Value:
    """Looks each of `indices` up along its one of `axes`. Their common shape lands at axis `at`."""
    if list(axes) == [at]:
        return g.apply(Gather(at), x, indices[0])
    sizes, others = tuple(x.shape[axis] for axis in axes), [a for a in range(x.rank) if a not in axes]
    flat = flat_positions(g, [checked(g, *pair) for pair in zip(indices, sizes, strict=True)], sizes)
    x = g.transpose(x, [*others[:at], *axes, *others[at:]])
    return g.apply(
        Gather(at), g.reshape(x, (*x.shape[:at], product(sizes), *x.shape[at + len(axes) :])), flat
    )


def scatter_rows(
    g: GraphBuilder, x: Value, rows: Value, axes: int, updates: Value, combine: Combine | None = None
) -> Value:
    if rows.dtype.kind != "i":
        raise g.facts.error(f"indices are {rows.dtype}", "use signed integers as indices")
    require_shape(g, updates, rows.shape + x.shape[axes:], "the updates")
    count, width = rows.type.size, product(x.shape[axes:])
    table, indices = g.reshape(x, (product(x.shape[:axes]), width)), g.reshape(g.cast(rows, INT64), (count,))
    return g.reshape(g.apply(Scatter(combine), table, indices, g.reshape(updates, (count, width))), x.shape)


class GatherElements(Composite):
    """`numpy.take_along_axis`, with the other axes equal. Indices are read and checked as by `Gather`."""

    axis: int

    def infer(self, facts: SizeFacts, x: TensorType, indices: TensorType) -> TensorType:
        assert replaced(x.shape, self.axis, 0) == replaced(indices.shape, self.axis, 0)
        Gather(self.axis).infer(facts, x, indices)
        return x.with_shape(indices.shape)

    def reference(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        check_indices(indices, x.shape[self.axis])
        return np.take_along_axis(x, indices, self.axis) if indices.size else np.empty(indices.shape, x.dtype)

    def decompose(self, g: GraphBuilder, x: Value, indices: Value) -> Value:
        return gather_rows(g, x, _element_rows(g, x, indices, self.axis), x.rank)

    def flops(self, output: TensorType, *inputs: TensorType) -> Dim:
        return 0


def gather_elements(g: GraphBuilder, x: Value, indices: Value, axis: int) -> Value:
    """`torch.gather`."""
    if x.rank < 2 or x.rank != indices.rank or x.elements is not None:
        return GatherElements(axis).decompose(g, x, indices)
    for other, (count, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if other != axis:
            g.facts.require(at_least(size, count), "the indices {} don't fit {}", indices.shape, x.shape)
            x = g.slice(x, other, 0, count)
    return g.apply(GatherElements(axis), x, indices)


def scatter_elements(
    g: GraphBuilder, x: Value, indices: Value, updates: Value, axis: int, combine: Combine | None = None
) -> Value:
    return scatter_rows(g, x, _element_rows(g, x, indices, axis), x.rank, updates, combine)


def gather_tuples(g: GraphBuilder, x: Value, indices: Value, batch: int = 0) -> Value:
    """Each tuple along the last axis of `indices` indexes the axes of `x` that follow its `batch` axes."""
    return gather_rows(g, x, *_tuple_rows(g, x, indices, batch))


def scatter_tuples(
    g: GraphBuilder, x: Value, indices: Value, updates: Value, combine: Combine | None = None
) -> Value:
    return scatter_rows(g, x, *_tuple_rows(g, x, indices, 0), updates, combine)
