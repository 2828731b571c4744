"""Reading the input of a sliding window. A matrix is the case without spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tallow.ir.memory import View
from tallow.ir.sizes import Shape
from tallow.targets.gpu.codegen.builder import Builder, Val
from tallow.targets.gpu.codegen.tensors import Vec4s
from tallow.targets.shared import strides


class PatchGeometry(NamedTuple):
    sizes: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    before: Shape = ()
    space: Shape = ()  # Of the output.
    upsampled: bool = False  # The input is read with every pixel doubled.

    @property
    def taps(self) -> int:
        return math.prod(self.sizes)


class Point(NamedTuple):
    """A place in the input, or the way from one to another. A coordinate in the padding has wrapped round."""

    address: Val  # For an upsampled input, without the spatial axes' part.
    coordinates: Sequence[Val]

    def moved(self, way: Point) -> Point:
        pairs = zip(self.coordinates, way.coordinates, strict=True)
        return Point(self.address + way.address, [a + b for a, b in pairs]) if self.coordinates else self


class Patches:
    """`view` is [*outer, *space, channels]. A row is a position in [*outer, *the output's space]."""

    def __init__(self, k: Builder, view: View, window: PatchGeometry) -> None:
        outer = len(view.shape) - len(window.sizes) - 1
        groups = strides.joint_groups([view], range(outer)) or [[]]
        arranged = strides.grouped(view, [*groups, *([axis] for axis in range(outer, len(view.shape)))])
        assert arranged is not None
        self._k, self._window, self._outer = k, window, len(groups)
        self._view, self._vec4s = arranged, Vec4s(k, arranged)
        self._extents = [k.size(size * (1 + window.upsampled)) for size in arranged.shape[self._outer : -1]]
        self._steps = [k.stride(stride) for stride in arranged.strides[self._outer : -1]]
        self._strides, self._before, self._dilations = (
            list(map(k.size, sizes)) for sizes in (window.strides, window.before, window.dilations)
        )

    def _plus(self, address: Val, cells: Sequence[Val]) -> Val:
        for cell, step in zip(cells, self._steps, strict=True):
            address += cell * step
        return address

    def _point(self, address: Val, coordinates: Sequence[Val]) -> Point:
        return Point(address if self._window.upsampled else self._plus(address, coordinates), coordinates)

    def corner(self, row: Val) -> Point:
        """Where the window of one cell of the output starts."""
        at = self._k.unravel(row, (*self._view.shape[: self._outer], *self._window.space))
        axes = zip(at[self._outer :], self._strides, self._before, strict=True)
        starts = [cell * stride - before for cell, stride, before in axes]
        return self._point(self._vec4s.address(at[: self._outer]), starts)

    def way(self, coordinates: Sequence[Val]) -> Point:
        return self._point(self._k.lift(0), coordinates)

    def reach(self, tap: Val) -> Point:
        """The way from the corner to a tap."""
        cells: list[Val] = []
        for size in reversed(self._window.sizes[1:]):
            outer = tap // size
            cells, tap = [tap - outer * size, *cells], outer
        return self.way(
            [cell * dilation for cell, dilation in zip([tap, *cells], self._dilations, strict=False)]
        )

    def is_inside(self, point: Point, wanted: Val) -> Val:
        for at, end in zip(point.coordinates, self._extents, strict=True):
            wanted &= at < end
        return wanted

    def load(self, point: Point, channel: Val, wanted: Val) -> Val:
        """A vec4 of channels: zeros in the padding, past the last channel, and where it is not `wanted`."""
        address = point.address
        if self._window.upsampled:
            address = self._plus(address, [at >> 1 for at in point.coordinates])
        return self._vec4s.load_or_zero(address, channel, self.is_inside(point, wanted))
