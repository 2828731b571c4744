"""Ops that put windows back into an image."""

from __future__ import annotations

import math

import numpy as np

from tallow.frontends.common.importers import Ints
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.importers.indexing import in_range
from tallow.frontends.onnx.importers.windows import read_window
from tallow.frontends.onnx.registry import importer
from tallow.ir.graph import Value
from tallow.ir.guards import at_least
from tallow.ir.sizes import product
from tallow.ops.compose.indexing import require_shape, scatter_rows
from tallow.ops.compose.slicing import full
from tallow.ops.host import for_sum_of
from tallow.support.checkpoints import stoppable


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
    return scatter_rows(g, zeros, in_range(g, indices, zeros.type.size), x.rank, x)


def _fold(columns: np.ndarray, space: tuple, cells: tuple, window: tuple) -> np.ndarray:
    sizes, strides, dilations, before, after = window
    blocks = columns.reshape(len(columns), columns.shape[1] // math.prod(sizes), *sizes, *cells)
    padded = np.zeros(
        blocks.shape[:2] + tuple(map(sum, zip(before, space, after, strict=True))), columns.dtype
    )
    padded = for_sum_of(min(math.prod(sizes), math.prod(cells)), padded)
    for tap in stoppable(np.ndindex(*sizes)) if columns.size else ():
        steps = zip(tap, dilations, cells, strides, strict=True)
        cuts = [slice(t * dilation, t * dilation + n * stride, stride) for t, dilation, n, stride in steps]
        padded[:, :, *cuts] += blocks[:, :, *tap]
    return padded[:, :, *(slice(first, first + size) for first, size in zip(before, space, strict=True))]


@importer("Col2Im", runs="host")
def col2im(
    g: ImportContext,
    x: Value,
    image: Value,
    block: Value,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> tuple[Value, ...]:
    g.expect_rank(x, 3)
    space, sizes = tuple(g.dims(image)), g.ints(block)
    result = x.type.with_shape((x.shape[0], x.shape[1] // max(math.prod(sizes), 1), *space))
    window = read_window(g, Value(result), sizes, strides, dilations, pads)
    sides = zip(space, window.before, window.after, window.spans, window.strides, strict=True)
    cells = tuple((size + before + after - span) // stride + 1 for size, before, after, span, stride in sides)
    for room in (*window.before, *window.after, *(count - 1 for count in cells)):
        g.facts.require(at_least(room, 0), "blocks of {} don't fit the padded image {}", tuple(sizes), space)
    require_shape(g, x, (x.shape[0], result.shape[1] * math.prod(sizes), product(cells)), "the columns")
    return g.host(_fold, [x], [result], space, cells, tuple(window), pure=False)
