"""Reads images at coordinates that are data, as gathers of whole pixels and their weighted sum."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Literal

from tallow.ir.formula import Term, scalar, where
from tallow.ir.graph import Value
from tallow.ir.guards import at_least
from tallow.ir.types import INT64
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose.activations import like
from tallow.ops.compose.arithmetic import add, drop_axes, elementwise
from tallow.ops.compose.indexing import flat_positions, gather_rows, positions, require_shape
from tallow.ops.compose.resize import Mode

Border = Literal["zeros", "border", "reflection"]

_OFFSETS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
_CUBIC = -0.75
_MAX_TAPS = 256


def _clamped(at: Term, size: Term) -> Term:
    """NaN becomes 0, so that the result is always a valid position."""
    return where(at > size - 1, size - 1, where(at > 0, at, 0))


def _reflected(at: Term, size: Term, margin: Term) -> Term:
    """Mirrors at `margin` beyond the centres of the first and last cells."""
    span = size - 1 + 2 * margin
    distance = abs(at + margin)
    within = distance - scalar("floor", distance / (2 * span)) * (2 * span)
    return _clamped(span - abs(within - span) - margin, size)


def _weight(mode: Mode, at: Term, cell: Term) -> Term:
    x = abs(at - cell)
    if mode == "cubic":
        near = ((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1
        return where(x <= 1, near, _CUBIC * (x - 1) * (x - 2) * (x - 2))
    return 1 - x if mode == "linear" else x.constant(1)


def _taps(
    g: GraphBuilder, at: Value, size: Value, mode: Mode, border: Border, margin: Value
) -> list[tuple[Value, Value]]:
    """Along one axis: each cell that takes part, and its weight."""

    def inside(at: Term, size: Term, margin: Term) -> Term:
        return _reflected(at, size, margin) if border == "reflection" else _clamped(at, size)

    def weight(at: Term, cell: Term, size: Term) -> Term:
        plain = _weight(mode, at, cell)
        return where((cell >= 0) & (cell < size), plain, 0) if border == "zeros" else plain

    if border != "zeros" and mode != "cubic":
        at = g.pointwise(inside, at, size, margin)
    first, taps = elementwise(g, "round" if mode == "nearest" else "floor", at), []
    for offset in _OFFSETS[mode]:
        cell = add(g, first, like(at, offset))
        # A size above 2**24 may have been rounded up as a float, so the gather still checks its indices.
        index = g.cast(g.pointwise(inside, cell, size, margin), INT64)
        taps.append((index, g.pointwise(weight, at, cell, size)))
    return taps


def sample(
    g: GraphBuilder,
    x: Value,
    coordinates: Sequence[Value],
    mode: Mode = "linear",
    border: Border = "zeros",
    *,
    align_corners: bool = False,
) -> Value:
    """[batch, channels, *space] at one [batch, *points] tensor for each spatial axis, counted in cells.

    The result is [batch, *points, channels]. `align_corners` says where reflection mirrors.
    """
    space, rank = x.shape[2:], coordinates[0].rank
    if len(_OFFSETS[mode]) ** len(space) > _MAX_TAPS:
        raise g.facts.error(f"{mode} sampling over {len(space)} axes is not supported", "use fewer axes")
    margin = constant(0 if align_corners else 0.5, coordinates[0].dtype)
    axes = []
    for at, size in zip(coordinates, space, strict=True):
        g.facts.require(at_least(size, 1), "can't sample the empty {}", x.shape)
        axes.append(_taps(g, at, g.sizes(size, at.dtype), mode, border, margin))
    pixels = g.transpose(x, (0, *range(2, x.rank), 1))
    images, total = positions(g, x.shape[0], 0, rank), None
    for corner in itertools.product(*axes):
        cells, weights = zip(*corner, strict=True)
        seen = gather_rows(g, pixels, flat_positions(g, [images, *cells], pixels.shape[:-1]), x.rank - 1)
        weight = g.pointwise(lambda *factors: functools.reduce(operator.mul, factors).cast(x.dtype), *weights)
        weight = g.reshape(weight, (*weight.shape, 1))
        total = add(
            g, g.pointwise(lambda x, weight: where(weight.equals(0), 0, x * weight), seen, weight), total
        )
    assert total is not None
    return total


def grid_sample(
    g: GraphBuilder, x: Value, grid: Value, mode: Mode, border: Border, *, align_corners: bool
) -> Value:
    """`grid` is [batch, *points, axes], from -1 to 1 and with the last spatial axis first."""
    last = x.rank - 1
    require_shape(g, grid, (x.shape[0], *grid.shape[1:last], x.rank - 2), "the grid")
    if x.rank < 3 or grid.dtype.kind != "f" or x.dtype.kind not in "iufb":
        raise g.facts.error(f"can't sample {x.type} at {grid.type}")

    def in_cells(at: Term, size: Term) -> Term:
        return (at + 1) / 2 * (size - 1) if align_corners else ((at + 1) * size - 1) / 2

    coordinates = [
        g.pointwise(
            in_cells, drop_axes(g, g.slice(grid, last, last - axis, 1), [last]), g.sizes(size, grid.dtype)
        )
        for axis, size in enumerate(x.shape[2:], 2)
    ]
    real = x if x.dtype.kind == "f" else g.cast(x, grid.dtype)
    y = sample(g, real, coordinates, mode, border, align_corners=align_corners)
    return g.cast(g.transpose(y, (0, last, *range(1, last))), x.dtype)
