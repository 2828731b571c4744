"""How weights are stored in fewer than 32 bits. `storage_formats` has the table.

A format only says where each field lies in a block of bytes. The NumPy reference here, and every back end's
packing and kernels, are derived from that.
"""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from tallow.ir.types import FLOAT32
from tallow.support.records import Record


class Plane(Record):
    """`width` bits of each of some integers, from the byte `offset` of a block on.

    `run` neighbours lie in successive bytes, starting at bit `shift`. The next `run` lie above them in the
    same bytes, and so on until those are full. With a `span`, every so many start afresh, `pitch` bytes on.
    """

    offset: int
    width: int
    run: int = 1
    shift: int = 0
    span: int = 0
    pitch: int = 0

    def place(self, index: Any) -> tuple[Any, Any]:
        """The byte of an integer, and its lowest bit there. `index` may be an array or a generated value."""
        start = self.offset
        if self.span:
            start, index = index // self.span * self.pitch + start, index % self.span
        turn, per_byte = index // self.run, 8 // self.width
        byte = turn // per_byte * self.run + index % self.run + start
        return byte, turn % per_byte * self.width + self.shift


class Integers(Record):
    """Each is `(bits ^ flip) - zero`, where the `planes` give its bits from the lowest up."""

    planes: tuple[Plane, ...]
    zero: int = 0
    flip: int = 0
    later: tuple[Plane, ...] = ()  # If given, these hold the second half of them, counted from 0 again.

    @property
    def bits(self) -> int:
        return sum(plane.width for plane in self.planes)

    def read(self, blocks: np.ndarray, count: int) -> np.ndarray:
        """From uint8 [byte, ...] to int16 [count, ...]."""
        halves = []
        for planes in filter(None, (self.planes, self.later)):
            bits, filled = np.uint8(0), 0
            for plane in planes:
                byte, shift = plane.place(np.arange(count // 2 if self.later else count))
                shift = shift.astype(np.uint8).reshape(-1, *[1] * (blocks.ndim - 1))
                part = (blocks[byte] >> shift) & (1 << plane.width) - 1
                bits, filled = bits | part << filled, filled + plane.width
            halves.append(bits ^ self.flip)
        return np.concatenate(halves, dtype=np.int16) - self.zero


class Floats(Record):
    """`count` numbers side by side, from the byte `offset` on, which share a block's elements evenly."""

    offset: int
    size: Literal[2, 4] = 2  # Of each: float16 or float32.
    count: int = 1

    def read(self, blocks: np.ndarray) -> np.ndarray:
        own = np.ascontiguousarray(blocks[:, self.offset : self.offset + self.size * self.count])
        return own.view(f"<f{self.size}").astype(FLOAT32)


class Format(Record):
    """A row of weights is a sequence of blocks, each of `length` elements in `size` bytes."""

    name: str
    length: int
    size: int

    def row_bytes(self, elements: int) -> int:
        return -(-elements // self.length) * self.size

    def dequantize(self, rows: np.ndarray) -> np.ndarray:
        """uint8 [..., bytes] as float32 [..., elements]."""
        with np.errstate(all="ignore"):
            values = self._values(np.ascontiguousarray(rows).reshape(-1, self.size))
        return values.reshape(*rows.shape[:-1], rows.shape[-1] // self.size * self.length)

    def _values(self, blocks: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class Plain(Format):
    """float32, float16 or bfloat16, by its name."""

    def _values(self, blocks: np.ndarray) -> np.ndarray:
        if self.name != "bfloat16":
            return blocks.view(f"<f{self.size}").astype(FLOAT32)
        return (blocks.view("<u2").astype(np.uint32) << 16).view(FLOAT32)


class Blocks(Format):
    """An element is `scale * group_scale * (code - zero_point) + minimum * group_minimum`.

    Every `group` neighbours share all but the code. With `levels`, a code stands for the level at its place.
    """

    codes: Integers
    group: int
    scale: Floats
    group_scales: Integers | None = None
    zero_point: Floats | None = None
    minimum: Floats | None = None
    group_minimums: Integers | None = None  # These count downwards: their product is subtracted.
    levels: tuple[int, ...] = ()

    def _values(self, blocks: np.ndarray) -> np.ndarray:
        groups = self.length // self.group

        def by_group(floats: Floats, factors: Integers | None = None) -> np.ndarray:
            each = floats.read(blocks).repeat(groups // floats.count, 1)
            return (each * factors.read(blocks.T, groups).T if factors else each)[..., None]

        codes = np.ascontiguousarray(self.codes.read(blocks.T, self.length).T)
        values = np.array(self.levels, FLOAT32)[codes] if self.levels else codes.astype(FLOAT32)
        values = values.reshape(-1, groups, self.group)
        if self.zero_point:
            values -= by_group(self.zero_point)
        values *= by_group(self.scale, self.group_scales)
        if self.minimum:
            values += by_group(self.minimum, self.group_minimums) * (-1 if self.group_minimums else 1)
        return values
