"""Where values live: buffers, and strided views of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from tallow.ir.graph import Value
from tallow.ir.sizes import Dim, Shape, static


class Buffer:
    """Memory of `size` bytes.

    An "input" or "output" is the graph's at `position`, a C-ordered array. A "temporary" lives in the
    call's arena, from the first step that names it to the last. A "constant" holds `value`'s data in
    C order.
    """

    __slots__ = ("kind", "position", "size", "value")

    def __init__(
        self,
        kind: Literal["input", "output", "temporary", "constant"],
        size: Dim,
        position: int = -1,
        value: Value | None = None,
    ) -> None:
        self.kind, self.size, self.position, self.value = kind, size, position, value

    @property
    def is_fixed(self) -> bool:
        """Whether the content is the same from call to call: a constant, or a weight input."""
        return self.value is not None and (self.value.is_constant or self.value.is_weight)


class View(NamedTuple):
    """Element `i` is at `offset + sum(i * strides)` elements into `buffer`."""

    buffer: Buffer
    dtype: np.dtype
    shape: Shape
    strides: Shape  # 0 on every axis whose size is a literal 1.
    offset: Dim = 0

    def permuted(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(sizes[axis] for axis in order) for sizes in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def read_from(self, data: np.ndarray) -> np.ndarray:
        """This view, whose sizes are all ints, of `data`: its buffer as a C-contiguous array."""
        if 0 in self.shape:
            return np.empty(static(self.shape), self.dtype)
        start = data.reshape(-1) if data.dtype == self.dtype else data.reshape(-1).view(self.dtype)
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        if self.dtype.itemsize == 1:
            start = start.view(np.uint8)  # `as_strided` can't name every 8-bit float.
        seen = np.lib.stride_tricks.as_strided(start[self.offset :], self.shape, strides)  # type: ignore
        return seen if seen.dtype == self.dtype else seen.view(self.dtype)


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps. `order` lists the axes from outermost to innermost; the default is C's."""
    strides: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        if shape[axis] != 1:
            strides[axis], step = step, step * shape[axis]
    return tuple(strides)
