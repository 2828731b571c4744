"""Convolution, pooling, and windows as columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from tallow.errors import over_limit
from tallow.frontends.common.limits import MAX_WINDOW
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.pytorch.importers.views import strided
from tallow.frontends.pytorch.operands import per_axis
from tallow.frontends.pytorch.registry import importer
from tallow.ir.formula import where
from tallow.ir.graph import Value
from tallow.ir.sizes import Dim, Shape, product
from tallow.ir.types import FLOAT64, INT64
from tallow.ops.builder import constant
from tallow.ops.compose import arithmetic, indexing, interpolation, slicing, windows
from tallow.ops.compose.windows import Window
from tallow.ops.movement import Gather
from tallow.ops.reductions import ArgReduce, neutral_element

Ints = Sequence[int]


def _window(space: int, sizes: Ints, strides: Ints, padding: Sequence[Dim], dilations: Ints) -> Window:
    fixed = [per_axis(each, space) for each in (sizes, strides or sizes, dilations)]
    numbers = [math.prod(fixed[0]), *fixed[1], *fixed[2], *(n for n in padding if isinstance(n, int))]
    if max(map(abs, numbers)) > MAX_WINDOW:
        raise over_limit("its window, stride, dilation or padding is too large", MAX_WINDOW)
    return Window(fixed[0], fixed[1], fixed[2], per_axis(padding, space), per_axis(padding, space))


def _like(g: ImportContext, x: Value, y: Value) -> Value:
    """Without a batch axis if `x` had none."""
    return g.reshape(y, y.shape[y.rank - x.rank :])


@importer("convolution")
def convolution(
    g: ImportContext, x: Value, weight: Value, bias: Value | None, stride: Ints,
    padding: Sequence[Dim] | Literal["same", "valid"], dilation: Ints, transposed: bool, output_padding: Ints,
    groups: int,
) -> Value:  # fmt: skip
    space, image = weight.rank - 2, g.with_rank(x, weight.rank)
    sizes = [g.facts.concrete(size) for size in weight.shape[2:]]
    window = _window(space, sizes, stride, (0,) if isinstance(padding, str) else padding, dilation)
    if padding == "same":
        window = window.padded_by([span - 1 for span in window.spans])
    if not transposed:
        return _like(g, x, windows.conv(g, image, weight, bias, window, groups))
    after = tuple(n - more for n, more in zip(window.after, per_axis(output_padding, space), strict=True))
    return _like(g, x, windows.conv_transpose(g, image, weight, bias, window._replace(after=after), groups))


@importer("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def conv(
    g: ImportContext, x: Value, weight: Value, bias: Value | None = None, stride: Ints = (1,),
    padding: Sequence[Dim] | Literal["same", "valid"] = (0,), dilation: Ints = (1,), groups: int = 1,
) -> Value:  # fmt: skip
    return convolution(g, x, weight, bias, stride, padding, dilation, False, (), groups)


@importer("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def conv_transpose(
    g: ImportContext, x: Value, weight: Value, bias: Value | None = None, stride: Ints = (1,),
    padding: Sequence[Dim] = (0,), output_padding: Ints = (0,), groups: int = 1, dilation: Ints = (1,),
) -> Value:  # fmt: skip
    return convolution(g, x, weight, bias, stride, padding, dilation, True, output_padding, groups)


def _patches(g: ImportContext, x: Value, window: Window, fill: Value) -> Value:
    """The last axes of `x`, each as [windows, taps]."""
    first = x.rank - len(window.sizes)
    x = slicing.pad(g, x, (0,) * first + window.before, (0,) * first + window.after, "constant", fill)
    for index in reversed(range(len(window.sizes))):
        stride, span = window.strides[index], window.spans[index]
        sizes: list[Dim] = [(x.shape[first + index] - span) // stride + 1, window.sizes[index]]
        x = strided(g, x, first + index, 0, sizes, [stride, window.dilations[index]])
    return x


def _taps_last(g: ImportContext, patches: Value, space: int) -> Value:
    first = patches.rank - 2 * space
    y = g.transpose(
        patches, [*range(first), *range(first, patches.rank, 2), *range(first + 1, patches.rank, 2)]
    )
    return g.reshape(y, (*y.shape[:-space], product(y.shape[-space:])))


def _cells(g: ImportContext, space: Shape) -> Value:
    return g.reshape(slicing.arange(g, product(space)), space)


def _best_cells(g: ImportContext, values: Value, cells: Value) -> Value:
    """For each window, the cell of its first largest tap. Both have their taps last."""
    best = g.apply(ArgReduce("max", values.rank - 1), values)
    found = indexing.gather_elements(g, g.expand(cells, values.shape), best, values.rank - 1)
    return g.reshape(found, values.shape[:-1])


def _pools(space: int) -> dict[str, Callable[..., object]]:
    def max_pool(
        g: ImportContext, x: Value, kernel_size: Ints, stride: Ints = (), padding: Ints = (0,),
        dilation: Ints = (1,), ceil_mode: bool = False,
    ) -> list[Value | None]:  # fmt: skip
        window = _window(space, kernel_size, stride, padding, dilation)
        y = _like(g, x, windows.pool(g, "max", g.with_rank(x, space + 2), window, ceil_mode=ceil_mode))
        if not g.wants(1):
            return [y, None]
        window = windows.ceil_mode_window(window) if ceil_mode else window
        values = _patches(g, x, window, constant(neutral_element("max", x.dtype), x.dtype))
        cells = _taps_last(g, _patches(g, _cells(g, x.shape[-space:]), window, constant(-1, INT64)), space)
        # Where all of a window is as low as its padding, its first real cell wins.
        real = g.cast(g.pointwise(lambda cell: cell >= 0, cells), np.dtype(np.uint8))
        choices = _best_cells(g, _taps_last(g, values, space), cells), _best_cells(g, real, cells)
        return [y, g.pointwise(lambda best, first: where(best < 0, first, best), *choices)]

    def avg_pool(
        g: ImportContext, x: Value, kernel_size: Ints, stride: Ints = (), padding: Ints = (0,),
        ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
    ) -> Value:  # fmt: skip
        window, image = _window(space, kernel_size, stride, padding, (1,)), g.with_rank(x, space + 2)
        image = image if x.dtype.kind == "f" else g.cast(image, FLOAT64)
        kind: Literal["sum", "mean"] = "sum" if divisor_override else "mean"
        y = windows.pool(g, kind, image, window, ceil_mode=ceil_mode, count_padding=count_include_pad)
        if divisor_override:
            y = arithmetic.elementwise(g, "div", y, constant(divisor_override, y.dtype))
        return _like(g, x, y)

    def adaptive_avg_pool(g: ImportContext, x: Value, output_size: Sequence[Dim]) -> Value:
        sizes = dict(enumerate(per_axis(output_size, space), x.rank - space))
        return interpolation.adaptive_avg_pool(g, x, sizes)

    def adaptive_max_pool(g: ImportContext, x: Value, output_size: Sequence[Dim]) -> list[Value | None]:
        def bins(x: Value) -> Value:
            for axis, size in reversed(list(enumerate(per_axis(output_size, space), x.rank - space))):
                x = g.apply(Gather(axis), x, interpolation.bin_positions(g, x.shape[axis], size))
            return _taps_last(g, x, space)

        if not g.wants(1) and all(size == 1 for size in output_size):
            return [arithmetic.reduce(g, "max", x, range(x.rank - space, x.rank)), None]
        values = bins(x)
        y = arithmetic.reduce(g, "max", values, [x.rank], keep=False)
        return [y, _best_cells(g, values, bins(_cells(g, x.shape[-space:]))) if g.wants(1) else None]

    return {
        "max_pool{0}d max_pool{0}d_with_indices": max_pool,
        "avg_pool{0}d": avg_pool,
        "adaptive_avg_pool{0}d" + " _adaptive_avg_pool{0}d" * (space > 1): adaptive_avg_pool,
        "adaptive_max_pool{0}d": adaptive_max_pool,
    }


for _space in (1, 2, 3):
    for _names, _function in _pools(_space).items():
        importer(_names.format(_space))(_function)


@importer("im2col")
def im2col(
    g: ImportContext, x: Value, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Value:
    window = _window(2, kernel_size, stride, padding, dilation)
    y = _taps_last(g, _patches(g, x, window, constant(0, x.dtype)), 2)
    y = arithmetic.swap_last(g, g.reshape(y, (*y.shape[:-3], product(y.shape[-3:-1]), y.shape[-1])))
    return g.reshape(y, (*y.shape[:-3], product(y.shape[-3:-1]), y.shape[-1]))


@importer("col2im")
def col2im(
    g: ImportContext, x: Value, output_size: Sequence[Dim], kernel_size: Ints, dilation: Ints, padding: Ints,
    stride: Ints,
) -> Value:  # fmt: skip
    space, window = per_axis(output_size, 2), _window(2, kernel_size, stride, padding, dilation)
    y = windows.col2im(g, g.with_rank(x, 3), tuple(space), window)
    return g.reshape(y, (*x.shape[:-2], *y.shape[1:]))
