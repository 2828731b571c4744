"""Ops that read an image at places which are data: flow fields, offsets and regions of interest."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from tallow.errors import over_limit
from tallow.frontends.common.importers import Flag, Ints
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.importers.windows import kernel_sizes, read_window
from tallow.frontends.onnx.registry import MICROSOFT, importer
from tallow.ir.graph import Value
from tallow.ir.sizes import product
from tallow.ir.types import FLOAT32, INT64
from tallow.ops.compose import sampling
from tallow.ops.compose.arithmetic import add, along, drop_axes, elementwise, matmul, swap_last
from tallow.ops.compose.indexing import require_shape
from tallow.ops.compose.resize import Mode
from tallow.ops.compose.slicing import arange
from tallow.ops.compose.windows import add_bias
from tallow.ops.host import Table
from tallow.ops.regions import MAX_SAMPLES, RoiAlign, image_error
from tallow.support.checkpoints import checkpoint

_MODES: dict[str, Mode] = {"bilinear": "linear", "linear": "linear", "bicubic": "cubic", "cubic": "cubic"}


@importer("GridSample", domain=MICROSOFT)
@importer("GridSample")
def grid_sample(
    g: ImportContext,
    x: Value,
    grid: Value,
    *,
    align_corners: Flag = 0,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: sampling.Border = "zeros",
) -> Value:
    how = _MODES.get(mode, "nearest")
    return sampling.grid_sample(g, x, grid, how, padding_mode, align_corners=bool(align_corners))


def _unit_places(align_corners: int, size: int) -> np.ndarray:
    """Where each cell lies, with the image from -1 to 1."""
    return np.linspace(-1, 1, size) if align_corners else (2 * np.arange(size) + 1) / max(size, 1) - 1


@importer("AffineGrid")
def affine_grid(g: ImportContext, theta: Value, size: Value, *, align_corners: Flag = 0) -> Value:
    batch, _, *space = g.dims(size)
    rank = len(space)
    require_shape(g, theta, (batch, rank, rank + 1), "the matrices")
    *factors, result = (
        g.reshape(g.slice(theta, 2, at, 1), (batch, *[1] * rank, rank)) for at in range(rank + 1)
    )
    for axis, (count, factor) in enumerate(zip(space, factors[::-1], strict=True), 1):
        places = along(
            g, g.apply(Table(_unit_places, (align_corners, count), theta.dtype, (count,))), axis, rank + 2
        )
        result = add(g, result, elementwise(g, "mul", places, factor))
    return result


def _tap_offsets(axis: int, dilation: int, *window: int) -> np.ndarray:
    return np.indices(window)[axis] * dilation


@importer("DeformConv")
def deform_conv(
    g: ImportContext,
    x: Value,
    weight: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = read_window(g, x, kernel_sizes(g, weight, kernel_shape), strides, dilations, pads)
    (batch, channels, *space), taps, rank = x.shape, math.prod(window.sizes), x.rank - 2
    sides = zip(space, window.before, window.after, window.spans, window.strides, strict=True)
    cells = [(size + before + after - span) // stride + 1 for size, before, after, span, stride in sides]
    require_shape(g, offsets, (batch, offset_group * taps * rank, *cells), "the offsets")
    images, coordinates = batch * offset_group, []
    offsets = g.reshape(offsets, (images, taps, rank, *cells))
    for axis, count in enumerate(cells):
        starts = along(
            g, arange(g, count, -window.before[axis], window.strides[axis], x.dtype), axis + 2, rank + 2
        )
        reach = Table(
            _tap_offsets, (axis, window.dilations[axis], *window.sizes), x.dtype, (taps, *[1] * rank)
        )
        coordinates.append(
            add(g, drop_axes(g, g.slice(offsets, 2, axis, 1), [2]), add(g, starts, g.apply(reach)))
        )
    seen = sampling.sample(g, g.reshape(x, (images, channels // offset_group, *space)), coordinates)
    if mask is not None:
        require_shape(g, mask, (batch, offset_group * taps, *cells), "the mask")
        seen = elementwise(g, "mul", seen, g.reshape(mask, (images, taps, *cells, 1)))
    seen = g.transpose(
        g.reshape(seen, (batch, offset_group, taps, product(cells), seen.shape[-1])), (0, 3, 1, 4, 2)
    )
    outputs, depth = weight.shape[0], weight.shape[1] * taps
    columns = g.transpose(g.reshape(seen, (batch, product(cells), group, depth)), (0, 2, 1, 3))
    y = matmul(g, columns, swap_last(g, g.reshape(weight, (group, outputs // group, depth))))
    return add_bias(g, g.reshape(swap_last(g, y), (batch, outputs, *cells)), bias)


@importer("RoiAlign")
def roi_align(
    g: ImportContext,
    x: Value,
    regions: Value,
    images: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    given, bins = coordinate_transformation_mode, (output_height, output_width)
    centered = given == "half_pixel" if given else g.opset >= 16
    op = RoiAlign(mode, bins, spatial_scale, sampling_ratio, centered)
    return g.apply(op, x, g.cast(regions, x.dtype), g.cast(images, INT64))


def _image(x: np.ndarray, index: float) -> np.ndarray:
    if not 0 <= index < len(x):
        raise image_error(index, len(x))
    return x[int(index)]


def _bin_cuts(first: int, last: int, bins: int, size: int) -> list[slice]:
    each = FLOAT32.type(max(last - first + 1, 1)) / bins
    ends = [(math.floor(i * each), math.ceil((i + 1) * each)) for i in range(bins)]
    return [slice(*(min(max(first + end, 0), size) for end in pair)) for pair in ends]


def _pool_regions(x: np.ndarray, regions: np.ndarray, bins: tuple, scale: float) -> np.ndarray:
    result, x = np.zeros((len(regions), *bins, x.shape[1]), x.dtype), x.transpose(0, 2, 3, 1).copy()
    for out, region in zip(result, regions, strict=True):
        checkpoint()
        scaled = region[1:] * scale
        image, (left, top, right, bottom) = _image(x, region[0]), map(int, scaled + np.copysign(0.5, scaled))
        down, across = (
            _bin_cuts(top, bottom, bins[0], x.shape[1]),
            _bin_cuts(left, right, bins[1], x.shape[2]),
        )
        first, last = across[0].start, across[-1].stop
        bands = np.zeros((bins[0], last - first, x.shape[3]), x.dtype)
        for band, rows in zip(bands, down, strict=True):
            if rows.start < rows.stop:
                image[rows, first:last].max(0, out=band)
        for column, columns in enumerate(across):
            if columns.start < columns.stop:
                bands[:, columns.start - first : columns.stop - first].max(1, out=out[:, column])
    return result.transpose(0, 3, 1, 2)


@importer("MaxRoiPool", runs="host")
def max_roi_pool(
    g: ImportContext, x: Value, regions: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0
) -> tuple[Value, ...]:
    g.expect_rank(x, 4)
    require_shape(g, regions, (regions.shape[0], 5), "the regions")
    height, width = pooled_shape
    if max(height * width, height, width) > MAX_SAMPLES:
        raise over_limit(f"a region is pooled to {list(pooled_shape)}", MAX_SAMPLES)
    types = [x.type.with_shape((regions.shape[0], x.shape[1], height, width))]
    return g.host(_pool_regions, [x, regions], types, pooled_shape, spatial_scale, pure=False)
