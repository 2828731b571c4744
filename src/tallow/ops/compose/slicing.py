"""Slices, ranges and padding over symbolic sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from tallow.ir.formula import scalar, where
from tallow.ir.graph import Value
from tallow.ir.guards import at_least, equal
from tallow.ir.sizes import Dim, ceil_div, is_static, minimum, static
from tallow.ir.types import INT32, INT64, replaced
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.host import Table
from tallow.ops.movement import Gather, Pad
from tallow.ops.views import Expand

_FAR = 2**30  # Positions below this are compared as int32, which takes half the vectors.
PadMode = Literal["constant", "reflect", "edge", "wrap"]
_BEYOND_ANY_SIZE = 2**62


def _bound(g: GraphBuilder, position: Dim, size: Dim, low: int, high: Dim) -> Dim:
    """Assumes on which side of its limits a position lies, since `min` and `max` would hide its value."""
    if isinstance(position, int) and abs(position) >= _BEYOND_ANY_SIZE:
        return high if position > 0 else low
    if not g.facts.decide(at_least(position, 0)):
        position = position + size
        if not g.facts.decide(at_least(position, low)):
            position = low
    return position if g.facts.decide(at_least(high, position)) else high


def python_slice(
    g: GraphBuilder, x: Value, axis: int, start: Dim | None, stop: Dim | None, step: int = 1
) -> Value:
    """`x[start:stop:step]` along `axis`."""
    if step == 0:
        raise g.facts.error("a slice's step is zero", "use a step other than zero")
    size = x.shape[axis]
    low, high = (0, size) if step > 0 else (-1, size - 1)
    first, last = (low, high) if step > 0 else (high, low)
    first = first if start is None else _bound(g, start, size, low, high)
    last = last if stop is None else _bound(g, stop, size, low, high)
    distance = last - first if step > 0 else first - last
    if not g.facts.decide(at_least(distance, 0)):
        return g.slice(x, axis, 0, 0)
    count = ceil_div(distance, abs(step))
    return g.slice(x, axis, first, count, 1 if count in (0, 1) else step)


def split(g: GraphBuilder, x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    g.facts.require(equal(sum(sizes), x.shape[axis]), "can't split {} into {}", x.shape, tuple(sizes))
    parts = []
    start: Dim = 0
    for size in sizes:
        parts.append(g.slice(x, axis, start, size))
        start = start + size
    return parts


def flip(g: GraphBuilder, x: Value, axis: int) -> Value:
    return x if x.shape[axis] == 1 else g.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def move_axis(g: GraphBuilder, x: Value, source: int, target: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(target, source)
    return g.transpose(x, order)


def take(g: GraphBuilder, x: Value, indices: Value, axis: int) -> Value:
    """`numpy.take`. One constant index makes a view."""
    if indices.is_constant and indices.type.size == 1 and indices.dtype.kind == "i" and x.elements is None:
        index, size = int(indices.data.item()), x.shape[axis]
        inside = at_least(size, index + 1 if index >= 0 else -index)
        g.facts.require(inside, "index {} is out of range for an axis of size {}", index, size)
        row = g.slice(x, axis, index if index >= 0 else size + index, 1)
        return g.reshape(row, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    return g.apply(Gather(axis), x, indices)


def _progression(count: int, start: Any, step: Any) -> np.ndarray:
    return start + np.arange(count) * step


def arange(g: GraphBuilder, count: Dim, start: Any = 0, step: Any = 1, dtype: np.dtype = INT64) -> Value:
    return g.apply(Table(_progression, (count, start, step), dtype, (count,)))


def full(g: GraphBuilder, shape: Sequence[Dim], fill: Any, dtype: np.dtype) -> Value:
    return g.expand(constant(fill, dtype), shape)


def triangle(g: GraphBuilder, x: Value, diagonal: Value, *, upper: bool) -> Value:
    """`numpy.triu` or `numpy.tril`."""
    height, width = x.shape[-2:]
    dtype = INT32 if g.facts.decide(at_least(_FAR, height + width), guess=True) else INT64
    rows, columns = g.reshape(arange(g, height, dtype=dtype), (height, 1)), arange(g, width, dtype=dtype)
    if dtype == INT32:
        diagonal = g.pointwise(lambda k: scalar("min", scalar("max", k.cast(INT64), -_FAR), _FAR), diagonal)
    diagonal = g.cast(diagonal, dtype)
    kept = g.pointwise(lambda i, j, k: j - i >= k if upper else j - i <= k, rows, columns, diagonal)
    return g.pointwise(lambda kept, x: where(kept, x, 0), kept, x)


def _padded_positions(size: int, before: int, after: int, mode: str) -> np.ndarray:
    positions = np.arange(-before, size + after)
    if mode == "edge" or size <= 1:
        return positions.clip(0, max(size - 1, 0))
    if mode == "wrap":
        return positions % size
    return size - 1 - np.abs(positions % (2 * size - 2) - (size - 1))


def pad(
    g: GraphBuilder,
    x: Value,
    before: Sequence[Dim],
    after: Sequence[Dim],
    mode: PadMode = "constant",
    fill: Value | None = None,
) -> Value:
    """A negative amount crops, before anything is added; past the far end, it crops what is added there."""
    before, after = list(before), list(after)
    for axis, (low, high) in enumerate(zip(before, after, strict=True)):
        cut_low, cut_high = (-n if _crops(g, n) else 0 for n in (low, high))
        before[axis], after[axis], kept = low + cut_low, high + cut_high, x.shape[axis] - cut_low - cut_high
        g.facts.require(at_least(low + x.shape[axis] + high, 0), "can't crop {} by {}", x.shape, (low, high))
        if _crops(g, kept):
            before[axis], after[axis], cut_low, kept = 0, low + x.shape[axis] + high, 0, 0
        x = g.slice(x, axis, cut_low, kept)
    if all(amount == 0 for amount in (*before, *after)):
        return x
    if mode == "constant":
        fill = constant(np.full((), "" if x.dtype == object else 0, x.dtype)) if fill is None else fill
        return g.apply(Pad(tuple(before), tuple(after)), x, g.reshape(fill, (1,) * x.rank))
    for axis, (low, size, high) in enumerate(zip(before, x.shape, after, strict=True)):
        if (low, high) != (0, 0):
            g.facts.require(at_least(size, minimum(low + high, 1)), "can't pad the empty {}", x.shape)
            widest = max(static((low, high))) if is_static((low, high)) and x.dtype != object else None
            if widest and g.facts.decide(at_least(size, widest + 1), guess=True):
                x = g.concat(_with_borders(g, x, axis, low, high, mode), axis)
            else:
                table = Table(_padded_positions, (size, low, high, mode), INT64, (low + size + high,))
                x = g.apply(Gather(axis), x, g.apply(table))
    return x


def pad_last_axes(
    g: GraphBuilder, x: Value, widths: Sequence[Dim], mode: PadMode, fill: Value | None
) -> Value:
    """`widths` are before and after, from the last axis backwards."""
    if len(widths) % 2 or len(widths) > 2 * x.rank:
        cause = f"the padding {list(widths)} does not fit {x.rank} axes"
        raise g.facts.error(cause, "give (before, after) for the last axis, then for the one before it")
    rest = (0,) * (x.rank - len(widths) // 2)
    sides = (*rest, *widths[-2::-2]), (*rest, *widths[::-2])
    if mode in ("reflect", "edge"):  # PyTorch crops last, so what it crops is still reflected or repeated.
        added = [[n if g.facts.decide(at_least(n, 0), guess=True) else 0 for n in side] for side in sides]
        x = pad(g, x, added[0], added[1], mode)
        before, after = (
            [n - done for n, done in zip(*pair, strict=True)] for pair in zip(sides, added, strict=True)
        )
        return pad(g, x, before, after)
    return pad(g, x, *sides, mode, fill)


def _with_borders(g: GraphBuilder, x: Value, axis: int, low: Dim, high: Dim, mode: str) -> list[Value]:
    """Borders that are narrower than `x` are views of it, and `x` can then be computed in its place."""
    size = x.shape[axis]

    def border(count: Dim, edge: Dim, mirror: Dim, other_end: Dim) -> list[Value]:
        if count == 0:
            return []
        if mode == "edge":
            return [g.apply(Expand(replaced(x.shape, axis, count)), g.slice(x, axis, edge, 1))]
        return [g.slice(x, axis, other_end, count) if mode == "wrap" else g.slice(x, axis, mirror, count, -1)]

    return [*border(low, 0, low, size - low), x, *border(high, size - 1, size - 2, 0)]


def _crops(g: GraphBuilder, amount: Dim) -> bool:
    return not g.facts.decide(at_least(amount, 0), guess=True)
