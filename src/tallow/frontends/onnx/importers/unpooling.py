"""Ops that put windows back into an image."""

from __future__ import annotations

import math

import numpy as np

from tallow.frontends.common.importers import Ints
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.importers.indexing import uncounted_from_end
from tallow.frontends.onnx.importers.windows import read_window
from tallow.frontends.onnx.registry import importer
from tallow.ir.graph import Value
from tallow.ir.guards import at_least
from tallow.ir.sizes import product
from tallow.ir.types import INT64
from tallow.ops.compose.indexing import require_shape, scatter_rows
from tallow.ops.compose.slicing import full
from tallow.ops.host import Table


@importer("MaxUnpool")
def max_unpool(
    g: ImportContext,
    x: Value,
    indices: Value,
    shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = read_window(g, x, kernel_shape, strides, (), pads)
    sides = zip(x.shape[2:], window.strides, window.sizes, window.before, window.after, strict=True)
    space = [(size - 1) * stride + span - before - after for size, stride, span, before, after in sides]
    zeros = full(g, g.dims(shape) if shape else (*x.shape[:2], *space), 0, x.dtype)
    g.expect_rank(zeros, x.rank)
    places = g.pointwise(uncounted_from_end, g.cast(indices, INT64), g.sizes(zeros.type.size))
    return scatter_rows(g, zeros, places, x.rank, x)


def _places(space: tuple, cells: tuple, window: tuple) -> np.ndarray:
    """Where in the image each cell of each block goes. Those in the padding go just past its end."""
    sizes, strides, dilations, before, _ = window
    grids, flat, inside = np.ix_(*map(range, (*sizes, *cells))), np.zeros((), INT64), np.ones((), bool)
    for axis, size in enumerate(space):
        at = grids[axis] * dilations[axis] + grids[len(space) + axis] * strides[axis] - before[axis]
        flat, inside = flat * size + at, inside & (at >= 0) & (at < size)
    return np.where(inside, flat, math.prod(space))


@importer("Col2Im")
def col2im(
    g: ImportContext,
    x: Value,
    image: Value,
    block: Value,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    g.expect_rank(x, 3)
    space, sizes = tuple(g.dims(image)), g.ints(block)
    result = x.type.with_shape((x.shape[0], x.shape[1] // max(math.prod(sizes), 1), *space))
    window = read_window(g, Value(result), sizes, strides, dilations, pads)
    sides = zip(space, window.before, window.after, window.spans, window.strides, strict=True)
    cells = tuple((size + before + after - span) // stride + 1 for size, before, after, span, stride in sides)
    for room in (*window.before, *window.after, *(count - 1 for count in cells)):
        g.facts.require(at_least(room, 0), "blocks of {} don't fit the padded image {}", tuple(sizes), space)
    require_shape(g, x, (x.shape[0], result.shape[1] * math.prod(sizes), product(cells)), "the columns")
    (batch, channels), area, count = result.shape[:2], product(space), math.prod(sizes) * product(cells)
    places = g.apply(Table(_places, (space, cells, tuple(window)), INT64, (count,)))
    columns = g.transpose(g.reshape(x, (batch * channels, count)), (1, 0))
    sums = scatter_rows(g, full(g, (area + 1, batch * channels), 0, x.dtype), places, 1, columns, "add")
    return g.reshape(g.transpose(g.slice(sums, 0, 0, area), (1, 0)), result.shape)
