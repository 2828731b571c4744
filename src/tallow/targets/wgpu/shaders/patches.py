"""Reading the input of a sliding window. A matrix is the case without spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tallow.ir.memory import View
from tallow.ir.sizes import Shape
from tallow.passes import strides
from tallow.targets.wgpu.wgsl.builder import Shader
from tallow.targets.wgpu.wgsl.tensors import Quads


class Window(NamedTuple):
    sizes: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    before: Shape = ()
    space: Shape = ()  # Of the output.
    upsampled: bool = False  # The input is read with every pixel doubled.

    @property
    def taps(self) -> int:
        return math.prod(self.sizes)


class Corner(NamedTuple):
    """Where one output cell's window starts. A coordinate in the padding has wrapped round."""

    address: str
    starts: list[str]


class Patches:
    """`view` is [*outer, *space, channels]. A row is a position in [*outer, *the output's space]."""

    def __init__(self, k: Shader, view: View, window: Window) -> None:
        outer = len(view.shape) - len(window.sizes) - 1
        groups = strides.joint_groups([view], range(outer)) or [[]]
        arranged = strides.grouped(view, [*groups, *([axis] for axis in range(outer, len(view.shape)))])
        assert arranged is not None
        self._k, self._window, self._outer = k, window, len(groups)
        self._view, self._quads = arranged, Quads(k, arranged)
        self._extents = [k.size(size * (1 + window.upsampled)) for size in arranged.shape[self._outer : -1]]
        self._steps = [k.stride(stride) for stride in arranged.strides[self._outer : -1]]

    def corner(self, row: str) -> Corner:
        k, window = self._k, self._window
        at = k.unravel(row, (*self._view.shape[: self._outer], *window.space))
        starts = [
            k.let("start", f"{cell} * {k.size(stride)} - {k.size(before)}")
            for cell, stride, before in zip(at[self._outer :], window.strides, window.before, strict=True)
        ]
        return Corner(k.let("address", self._quads.address(at[: self._outer])), starts)

    def reach(self, tap: str) -> list[str]:
        """How far a tap lies from the corner."""
        k, sizes = self._k, self._window.sizes
        return [
            k.let("reach", f"({tap} / {math.prod(sizes[axis + 1 :])}u % {sizes[axis]}u) * {k.size(dilation)}")
            for axis, dilation in enumerate(self._window.dilations)
        ]

    def place(self, corner: Corner, reach: Sequence[str]) -> list[str]:
        return [self._k.let("place", f"{a} + {b}") for a, b in zip(corner.starts, reach, strict=True)]

    def is_inside(self, place: Sequence[str]) -> str:
        return " & ".join(f"({at} < {end})" for at, end in zip(place, self._extents, strict=True)) or "true"

    def load(self, corner: Corner, place: Sequence[str], channel: str, wanted: str = "true") -> str:
        """A quad of channels: zeros in the padding, past the last channel, and where it is not `wanted`."""
        cells = [f"({at} >> 1u)" for at in place] if self._window.upsampled else place
        address = corner.address + "".join(f" + {a} * {b}" for a, b in zip(cells, self._steps, strict=True))
        return self._quads.load_or_zero(address, channel, f"({wanted}) & {self.is_inside(place)}")
