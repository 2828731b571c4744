"""Convolution, transposed convolution and pooling over [batch, channels, *space]."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from tallow.ir.graph import Value
from tallow.ir.guards import at_least, equal
from tallow.ir.sizes import Dim, Shape, ceil_div, maximum, product
from tallow.ir.types import INT64, replaced
from tallow.ops.builder import GraphBuilder
from tallow.ops.compose.arithmetic import add, along, swap_last
from tallow.ops.compose.indexing import require_shape
from tallow.ops.compose.slicing import flip, pad
from tallow.ops.host import Table
from tallow.ops.overlap_add import OverlapAdd
from tallow.ops.windows import Conv, Pool


class Window(NamedTuple):
    """One entry for each spatial axis."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((size - 1) * step + 1 for size, step in zip(self.sizes, self.dilations, strict=True))

    def check(self, g: GraphBuilder, x: Value) -> None:
        if {len(part) for part in self} != {x.rank - 2} or x.rank < 3:
            cause = f"a window of {list(self.sizes)} does not fit an input of shape {list(x.shape)}"
            remedy = "give a batch axis, a channel axis, and a size, stride and padding for each other axis"
            raise g.facts.error(cause, remedy)
        if min(self.sizes + self.strides + self.dilations) < 1:
            raise g.facts.error("window sizes, strides and dilations must be positive", "correct the layer")

    def padded_by(self, totals: Sequence[Dim], *, extra_first: bool = False) -> Window:
        """Shares each axis's padding between its sides; an odd cell goes last unless `extra_first`."""
        small = tuple(total // 2 for total in totals)
        large = tuple(total - half for total, half in zip(totals, small, strict=True))
        return self._replace(before=large if extra_first else small, after=small if extra_first else large)

    def same(self, space: Shape, *, extra_first: bool = False) -> Window:
        """Padded so that the output is `ceil(size / stride)` long."""
        totals = [
            maximum((ceil_div(size, stride) - 1) * stride + span - size, 0)
            for size, stride, span in zip(space, self.strides, self.spans, strict=True)
        ]
        return self.padded_by(totals, extra_first=extra_first)


def fixed_shape(g: GraphBuilder, weight: Value) -> Value:
    """Kernels specialise on the shape of weights, so the graph is tied to it."""
    return g.reshape(weight, [g.facts.concrete(size) for size in weight.shape])


def add_bias(g: GraphBuilder, x: Value, bias: Value | None) -> Value:
    if bias is None:
        return x
    g.facts.require(equal(bias.type.size, x.shape[1]), "the bias {} does not fit {}", bias.shape, x.shape)
    return add(g, x, along(g, bias, 1, x.rank))


def conv(
    g: GraphBuilder, x: Value, weight: Value, bias: Value | None, window: Window, groups: int = 1
) -> Value:
    op = Conv(window.strides, window.dilations, window.before, window.after, groups)
    return add_bias(g, g.apply(op, x, fixed_shape(g, weight)), bias)


def conv_transpose(
    g: GraphBuilder, x: Value, weight: Value, bias: Value | None, window: Window, groups: int = 1
) -> Value:
    """Weights are [inputs, outputs per group, *window]. Padding crops; where it is negative, it adds cells.

    Output cells with the same position modulo the stride (their phase) meet the same taps, so each
    phase is an ordinary convolution, and one Conv with more output channels computes them all.
    """
    window.check(g, x)
    weight, rank = fixed_shape(g, weight), x.rank - 2
    if groups < 1 or weight.shape[0] % groups:
        raise g.facts.error(f"{weight.shape[0]} inputs don't divide into {groups} groups")
    # A single cell spreads alike at any stride, and at this one it meets no padding.
    sides = zip(window.before, x.shape[2:], window.after, window.dilations, strict=True)
    choices = zip(sides, window.sizes, window.strides, strict=True)
    window = window._replace(strides=tuple(n if each == (0, 1, 0, 1) else step for each, n, step in choices))
    outputs, phases = weight.shape[1], math.prod(window.strides)
    kernel = _phase_weights(g, weight, window, groups)
    dilations = tuple(d if s == 1 else 1 for s, d in zip(window.strides, window.dilations, strict=True))
    before, after, crops = [], [], []
    for axis, (size, stride) in enumerate(zip(x.shape[2:], window.strides, strict=True)):
        reach, first = (kernel.shape[axis + 2] - 1) * dilations[axis], g.facts.concrete(window.before[axis])
        length = (size - 1) * stride + window.spans[axis] - first - window.after[axis]
        before.append(maximum(reach - first // stride, 0))
        start = first - (reach - before[-1]) * stride
        after.append(maximum(ceil_div(start + length, stride) - size - before[-1] + reach, 0))
        crops.append((start, length))
    if bias is not None:
        spread = g.expand(g.reshape(bias, (groups, 1, outputs)), (groups, phases, outputs))
        bias = g.reshape(spread, (groups * phases * outputs,))
    y = conv(g, x, kernel, bias, Window((), (1,) * rank, dilations, tuple(before), tuple(after)), groups)
    if phases > 1:
        batch, space = y.shape[0], y.shape[2:]
        y = g.reshape(y, (batch, groups, *window.strides, outputs, *space))
        pairs = [axis for i in range(rank) for axis in (3 + rank + i, 2 + i)]
        y = g.transpose(y, (0, 1, 2 + rank, *pairs))
        y = g.reshape(
            y, (batch, groups * outputs, *(n * s for n, s in zip(space, window.strides, strict=True)))
        )
    for axis, (start, length) in enumerate(crops):
        y = g.slice(y, axis + 2, start, length)
    return y


def _phase_weights(g: GraphBuilder, weight: Value, window: Window, groups: int) -> Value:
    """[groups * phases * outputs per group, inputs per group, *taps]."""
    rank, inputs, outputs = len(window.sizes), weight.shape[0] // groups, weight.shape[1]
    for axis, (stride, dilation) in enumerate(zip(window.strides, window.dilations, strict=True), 2):
        if stride > 1 and dilation > 1:
            shape = weight.shape
            gaps = replaced((0,) * (len(shape) + 1), axis + 1, dilation - 1)
            spaced = pad(
                g, g.reshape(weight, (*shape[: axis + 1], 1, *shape[axis + 1 :])), [0] * len(gaps), gaps
            )
            weight = g.reshape(spaced, replaced(shape, axis, shape[axis] * dilation))
            weight = g.slice(weight, axis, 0, window.spans[axis - 2])
    missing = [-size % stride for size, stride in zip(weight.shape[2:], window.strides, strict=True)]
    weight = pad(g, weight, [0] * weight.rank, [0, 0, *missing])
    taps = [size // stride for size, stride in zip(weight.shape[2:], window.strides, strict=True)]
    split = [size for pair in zip(taps, window.strides, strict=True) for size in pair]
    weight = g.reshape(weight, (groups, inputs, outputs, *split))
    weight = g.transpose(weight, (0, *range(4, 3 + 2 * rank, 2), 2, 1, *range(3, 3 + 2 * rank, 2)))
    weight = g.reshape(weight, (groups * product(window.strides) * outputs, inputs, *taps))
    for axis in range(2, rank + 2):
        weight = flip(g, weight, axis)
    return weight


def _run_starts(cells: tuple, room: tuple, window: tuple) -> np.ndarray:
    """Where each row of each tap's cells starts in `room`, whose last axis is split by phase."""
    sizes, strides, dilations = window
    grids, flat = np.ix_(*map(range, (*sizes, *cells[:-1]))), np.zeros((), INT64)
    for axis, size in enumerate(room[:-1]):
        flat = flat * size + grids[axis] * dilations[axis] + grids[len(sizes) + axis] * strides[axis]
    shift, phase = np.divmod(grids[len(sizes) - 1] * dilations[-1], strides[-1])
    return (flat * strides[-1] + phase) * room[-1] + shift


def col2im(g: GraphBuilder, x: Value, space: Shape, window: Window) -> Value:
    """Adds blocks of [batch, channels * taps, cells] into images of [batch, channels, *space]."""
    taps, stride = math.prod(window.sizes), window.strides[-1]
    padded = [sum(sides) for sides in zip(window.before, space, window.after, strict=True)]
    sides = zip(padded, window.spans, window.strides, strict=True)
    cells = tuple((size - span) // step + 1 for size, span, step in sides)
    for left in (*window.before, *window.after, *(count - 1 for count in cells)):
        g.facts.require(at_least(left, 0), "blocks of {} don't fit the padded image {}", window.sizes, space)
    batch, channels = x.shape[0], x.shape[1] // taps
    require_shape(g, x, (batch, channels * taps, product(cells)), "the columns")
    # With the last axis split by phase, a row of cells lands on a dense run.
    room, runs = (*padded[:-1], ceil_div(padded[-1], stride)), taps * product(cells[:-1])
    starts = g.apply(Table(_run_starts, (cells, room, window[:3]), INT64, (runs,)))
    op, rows = OverlapAdd(product(room) * stride), g.reshape(x, (batch * channels, runs, cells[-1]))
    steps = zip(window.sizes, window.spans, window.strides, strict=True)
    overlaps = math.prod(min(size, -(-span // step)) for size, span, step in steps)
    y = g.apply(op, rows, starts) if overlaps <= op.MAX_TERMS else op.decompose(g, rows, starts)
    y = swap_last(g, g.reshape(y, (batch, channels, *room[:-1], stride, room[-1])))
    y = g.reshape(y, (batch, channels, *room[:-1], room[-1] * stride))
    for axis, (start, size) in enumerate(zip(window.before, space, strict=True), 2):
        y = g.slice(y, axis, start, size)
    return y


def ceil_mode_window(window: Window) -> Window:
    """Adds a last window that overhangs, unless it would start in the padding."""
    after = []
    for amount, stride, span in zip(window.after, window.strides, window.spans, strict=True):
        after.append(max(amount, min(amount + stride - 1, span - 1)) if isinstance(amount, int) else amount)
    return window._replace(after=tuple(after))


def pool(
    g: GraphBuilder,
    kind: Literal["max", "sum", "mean"],
    x: Value,
    window: Window,
    *,
    ceil_mode: bool = False,
    count_padding: bool = False,
    overhang: Shape = (),
) -> Value:
    """Windows may reach `overhang` cells past the padding at each axis's end. A mean does not count those."""
    window.check(g, x)
    counted = tuple(zip(window.before, window.after, strict=True))
    if not count_padding or all(pair == (0, 0) for pair in counted):
        counted = ()
    if overhang:
        window = window._replace(after=tuple(map(operator.add, window.after, overhang)))
    window = ceil_mode_window(window) if ceil_mode else window
    op = Pool(window.strides, window.dilations, window.before, window.after, kind, window.sizes, counted)
    return g.apply(op, x)


def depth_to_space(g: GraphBuilder, x: Value, block: int, *, channels_first: bool) -> Value:
    """With `channels_first`, the channels of one block lie together, as in PyTorch's PixelShuffle."""
    batch, depth, height, width = x.shape
    channels = depth // (block * block)
    if channels_first:
        x = g.transpose(g.reshape(x, (batch, channels, block, block, height, width)), (0, 1, 4, 2, 5, 3))
    else:
        x = g.transpose(g.reshape(x, (batch, block, block, channels, height, width)), (0, 3, 4, 1, 5, 2))
    return g.reshape(x, (batch, channels, height * block, width * block))


def space_to_depth(g: GraphBuilder, x: Value, block: int, *, channels_first: bool) -> Value:
    batch, channels, height, width = x.shape
    for size in (height, width):
        cause, remedy = "{} does not divide into blocks of {}", f"make its sizes multiples of {block}"
        g.facts.require(equal(size % block, 0), cause, x.shape, block, remedy=remedy)
    x = g.reshape(x, (batch, channels, height // block, block, width // block, block))
    x = g.transpose(x, (0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4))
    return g.reshape(x, (batch, channels * block * block, height // block, width // block))
