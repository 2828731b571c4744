"""Ops that put windows back into an image."""

from __future__ import annotations

import math

from tallow.frontends.common.importers import Ints
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.importers.indexing import uncounted_from_end
from tallow.frontends.onnx.importers.windows import read_window
from tallow.frontends.onnx.registry import importer
from tallow.ir.graph import Value
from tallow.ir.types import INT64
from tallow.ops.compose import windows
from tallow.ops.compose.indexing import scatter_rows
from tallow.ops.compose.slicing import full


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
    window.check(g, Value(result))
    return windows.col2im(g, x, space, window)
