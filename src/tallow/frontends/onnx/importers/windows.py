"""Convolution and pooling."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Literal

import numpy as np

from tallow.errors import over_limit
from tallow.frontends.common.importers import Flag, Ints
from tallow.frontends.common.limits import MAX_WINDOW
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.registry import importer
from tallow.ir.formula import where
from tallow.ir.graph import Value
from tallow.ir.guards import at_least, equal
from tallow.ir.sizes import Dim, maximum, product
from tallow.ir.types import INT64, TensorType
from tallow.ops.builder import constant
from tallow.ops.compose import windows
from tallow.ops.compose.arithmetic import add, elementwise, power, reduce
from tallow.ops.compose.slicing import arange, pad
from tallow.ops.compose.windows import Window
from tallow.ops.host import Table
from tallow.support.checkpoints import stoppable

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""]


def read_window(
    g: ImportContext,
    x: Value,
    sizes: Sequence[int],
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    auto_pad: str = "",
) -> Window:
    rank = len(sizes)
    pads = pads if pads and auto_pad in ("", "NOTSET") else (0,) * (2 * rank)
    window = Window(tuple(sizes), strides or (1,) * rank, dilations or (1,) * rank, pads[:rank], pads[rank:])
    window.check(g, x)
    if max(math.prod(sizes), *window.spans, *strides, *dilations, *map(abs, pads)) > MAX_WINDOW:
        raise over_limit("its window, stride, dilation or padding is too large", MAX_WINDOW)
    return window.same(x.shape[2:], extra_first=auto_pad == "SAME_LOWER") if "SAME" in auto_pad else window


def kernel_sizes(g: ImportContext, weight: Value, kernel_shape: Ints) -> Ints:
    sizes = tuple(map(g.facts.concrete, weight.shape[2:]))
    if kernel_shape and kernel_shape != sizes:
        raise g.invalid(f"kernel_shape is {list(kernel_shape)}, but the weights are {weight.type}")
    return sizes


@importer("Conv")
def conv(
    g: ImportContext,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = read_window(g, x, kernel_sizes(g, weight, kernel_shape), strides, dilations, pads, auto_pad)
    return windows.conv(g, x, weight, bias, window, group)


@importer("ConvTranspose")
def conv_transpose(
    g: ImportContext,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    sizes = kernel_sizes(g, weight, kernel_shape)
    window = read_window(g, x, sizes, strides, dilations, pads, "VALID" if auto_pad == "VALID" else "")
    space, extra = x.shape[2:], output_padding or (0,) * len(sizes)
    if output_shape or "SAME" in auto_pad:
        wanted = output_shape[-len(sizes) :] or [n * s for n, s in zip(space, window.strides, strict=True)]
        totals = [
            g.facts.concrete((size - 1) * stride + span + more - length)
            for size, stride, span, more, length in zip(
                space, window.strides, window.spans, extra, wanted, strict=True
            )
        ]
        # An output longer than the windows reach gets its further cells at the end.
        extra = tuple(more + max(-total, 0) for more, total in zip(extra, totals, strict=True))
        window = window.padded_by([max(total, 0) for total in totals], extra_first=auto_pad != "SAME_UPPER")
    after = tuple(amount - more for amount, more in zip(window.after, extra, strict=True))
    return windows.conv_transpose(g, x, weight, bias, window._replace(after=after), group)


def _pool(
    g: ImportContext,
    kind: Literal["max", "sum", "mean"],
    x: Value,
    window: Window,
    ceil_mode: bool,
    count_padding: bool = False,
) -> Value:
    """As in onnxruntime, an input that is shorter than the window by less than a stride gives one partial
    window, and by less than two strides none."""
    missing: list[Dim] = []
    for size, before, after, span, stride in zip(
        x.shape[2:], window.before, window.after, window.spans, window.strides, strict=True
    ):
        lack = span - (before + size + after)
        is_short = g.facts.decide(at_least(lack, 1), guess=False) and g.facts.decide(at_least(size, 1))
        missing.append(lack if is_short and g.facts.decide(at_least(2 * stride - 1, lack)) else 0)
    overhang = tuple(missing)
    if count_padding and not ceil_mode and g.opset < 19:  # There onnxruntime divides by the whole window.
        window, overhang = window._replace(after=tuple(map(operator.add, window.after, missing))), ()
    y = windows.pool(g, kind, x, window, ceil_mode=ceil_mode, count_padding=count_padding, overhang=overhang)
    for axis, (lack, stride) in enumerate(zip(missing, window.strides, strict=True), 2):
        y = g.slice(y, axis, 0, 0) if g.facts.decide(at_least(lack, stride)) else y
    return y


def _peak_positions(x: np.ndarray, peaks: np.ndarray, window: tuple, column_major: int) -> np.ndarray:
    """The flat position in `x` of each window's first maximum."""
    sizes, strides, dilations, before, _ = window
    space = x.shape[2:]
    positions = _plane_positions(column_major, *space)
    found = np.zeros(peaks.shape, np.int64)
    for from_end in stoppable(np.ndindex(*sizes)):
        tap = [size - 1 - place for size, place in zip(sizes, from_end, strict=True)]
        cells = np.ix_(
            *(
                np.arange(n) * strides[i] + tap[i] * dilations[i] - before[i]
                for i, n in enumerate(peaks.shape[2:])
            )
        )
        clipped = tuple(cell.clip(0, size - 1) for cell, size in zip(cells, space, strict=True))
        seen = x[(..., *clipped)]
        hit = (seen == peaks) | (seen != seen)
        for cell, inside in zip(cells, clipped, strict=True):
            hit &= cell == inside
        found = np.where(hit, positions[clipped], found)
    planes = np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2] + (1,) * len(space))
    return found + planes * math.prod(space)


def _plane_positions(column_major: int, *space: int) -> np.ndarray:
    return np.arange(math.prod(space)).reshape(space, order="F" if column_major else "C")


def _compared_positions(g: ImportContext, x: Value, peaks: Value, window: Window, column_major: int) -> Value:
    """The same for a small window, by comparing each of its cells in turn."""
    space, counts = x.shape[2:], peaks.shape[2:]
    places = g.with_rank(g.apply(Table(_plane_positions, (column_major, *space), INT64, space)), x.rank)
    sides = zip(counts, window.strides, window.spans, window.before, space, strict=True)
    after = [
        maximum((count - 1) * stride + span - before - size, 0) for count, stride, span, before, size in sides
    ]
    padding = (0, 0, *window.before), (0, 0, *after)
    padded, found = (
        [pad(g, x, *padding), pad(g, places, *padding, fill=constant(-1, INT64))],
        constant(0, INT64),
    )
    for tap in list(np.ndindex(*window.sizes))[::-1]:
        seen = padded
        for axis, at in enumerate(tap):
            cut = at * window.dilations[axis], counts[axis], window.strides[axis]
            seen = [g.slice(each, axis + 2, *cut) for each in seen]
        found = g.pointwise(
            lambda x, at, peak, found: where((x.equals(peak) | ~x.equals(x)) & (at >= 0), at, found),
            *seen,
            peaks,
            found,
        )
    planes = arange(g, product(x.shape[:2]), 0, product(space))
    return add(g, found, g.reshape(planes, (*x.shape[:2], *[1] * len(space))))


@importer("MaxPool", note="its indices are a host step for kernels of over 27 cells")
def max_pool(
    g: ImportContext,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> tuple[Value | None, ...]:
    window = read_window(g, x, kernel_shape, strides, dilations, pads, auto_pad)
    peaks = _pool(g, "max", x, window, bool(ceil_mode) and "SAME" not in auto_pad)
    if not g.wants(1):
        return peaks, None
    if math.prod(window.sizes) <= 27 and 0 not in peaks.shape:
        return peaks, _compared_positions(g, x, peaks, window, storage_order)
    types = [TensorType(INT64, peaks.shape)]
    return peaks, *g.host(_peak_positions, [x, peaks], types, tuple(window), storage_order, pure=False)


@importer("AveragePool")
def average_pool(
    g: ImportContext,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = read_window(g, x, kernel_shape, strides, dilations, pads, auto_pad)
    overhang = bool(ceil_mode) and "SAME" not in auto_pad
    if overhang and count_include_pad and not pads and max(window.dilations) > 1:
        # ONNX's own test divides by the whole window here, and other runtimes by the cells inside.
        for size, span, stride in zip(x.shape[2:], window.spans, window.strides, strict=True):
            cause = "with ceil_mode, dilations and no pads, count_include_pad is ambiguous for {}"
            g.facts.require(
                equal((size - span) % stride, 0), cause, x.shape, remedy="set it to 0, or give pads"
            )
    return _pool(g, "mean", x, window, overhang, bool(count_include_pad))


def _powers(g: ImportContext, x: Value, p: float) -> Value:
    return power(g, elementwise(g, "abs", x), constant(p, x.dtype))


@importer("LpPool")
def lp_pool(
    g: ImportContext,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    p: float = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = read_window(g, x, kernel_shape, strides, dilations, pads, auto_pad)
    total = _pool(g, "sum", _powers(g, x, p), window, bool(ceil_mode) and "SAME" not in auto_pad)
    return power(g, total, constant(1 / p, x.dtype))


@importer("GlobalAveragePool", "GlobalMaxPool")
def global_pool(g: ImportContext, x: Value) -> Value:
    return reduce(g, "max" if g.step.origin.kind == "GlobalMaxPool" else "mean", x, range(2, x.rank))


@importer("GlobalLpPool")
def global_lp_pool(g: ImportContext, x: Value, *, p: float = 2) -> Value:
    return power(g, reduce(g, "sum", _powers(g, x, p), range(2, x.rank)), constant(1 / p, x.dtype))
