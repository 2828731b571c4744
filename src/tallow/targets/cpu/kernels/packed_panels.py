"""Weights in a storage format as kernels read them: panels of `width` rows, whose blocks are interleaved.

A panel keeps the format's own bits. Each word of codes, each scale and each other byte is followed by the
same one of the panel's other rows, so that a vector has a row in each lane.
"""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np

from tallow.ir.storage import Blocks, Floats, Format, Integers, Plane
from tallow.targets.cpu.codegen.builder import F32, I32, U8, Operand, Type, Val
from tallow.targets.cpu.codegen.halves import U16, widen
from tallow.targets.cpu.isa import Isa

U32 = Type("u", 32)
_BYTES_AT_ONCE = 256 << 10  # Of packing, which then works in the cache.


def in_panels(stored: Blocks) -> Blocks:
    """The format after packing, which puts four neighbouring codes in the four bytes of a word."""
    planes = tuple(dataclasses.replace(plane, run=max(plane.run, 4)) for plane in stored.codes.planes)
    return dataclasses.replace(stored, codes=dataclasses.replace(stored.codes, planes=planes))


def _parts(stored: Format) -> list[tuple[int, int, int, Plane | None]]:
    """The offset and size of each part of a block, the size of its units, and its plane if it holds codes."""
    if not isinstance(stored, Blocks):
        return [(0, stored.size, stored.size, None)]
    parts: list[tuple[int, int, int, Plane | None]] = [
        (plane.offset, stored.length * plane.width // 8, 4, plane) for plane in stored.codes.planes
    ]
    for floats in filter(None, (stored.scale, stored.zero_point, stored.minimum)):
        parts.append((floats.offset, floats.size * floats.count, floats.size, None))
    spans = sorted([(0, 0), (stored.size, 0), *(part[:2] for part in parts)])
    gaps = ((start + size, after - start - size) for (start, size), (after, _) in itertools.pairwise(spans))
    return parts + [(start, size, 1, None) for start, size in gaps if size]


def _spread_over_bytes(words: np.ndarray, width: int) -> None:
    """Code i of each word goes to byte i % 4. That rotates the bits of its position, two by two."""
    low = width.bit_length() - 1
    now = list(range(5))
    for place, wanted in enumerate([*range(low), *range(low + 2, 5), low, low + 1]):
        if (other := now.index(wanted)) != place:
            now[place], now[other] = now[other], now[place]
            distance = (1 << other) - (1 << place)
            moved = words >> distance
            moved ^= words
            moved &= sum(1 << bit for bit in range(32) if bit >> place & 1 and not bit >> other & 1)
            words ^= moved
            moved <<= distance
            words ^= moved


def pack_blocks(rows: np.ndarray, stored: Format, width: int) -> np.ndarray:
    """uint8 [rows, bytes] to [panel, block, bytes], padded with rows of zeros."""
    blocks, parts = rows.shape[1] // stored.size, _parts(stored)
    packed = np.empty((-(-len(rows) // width), blocks, width * stored.size), np.uint8)
    at_once = max(_BYTES_AT_ONCE // max(packed[:1].size, 1), 1)
    for first in range(0, len(packed), at_once):
        target = packed[first : first + at_once]
        source = np.ascontiguousarray(rows[first * width : (first + at_once) * width])
        if len(source) % width:
            source = np.pad(source, [(0, -len(source) % width), (0, 0)])
        source = source.reshape(len(target), width, blocks, stored.size)
        for offset, size, unit, plane in parts:
            units = target[..., offset * width : (offset + size) * width].view(f"u{unit}")
            turned = source[..., offset : offset + size].view(f"u{unit}").transpose(0, 2, 3, 1)
            units.reshape(turned.shape)[...] = turned
            if plane and plane.run < 4:
                _spread_over_bytes(units, plane.width)
    return packed


def _moved(bits: Val, shift: int, to: int) -> Val:
    return bits if shift == to else bits >> shift - to if shift > to else bits << to - shift


@dataclasses.dataclass
class PanelBlock:
    """Reads the block at `start`, for `lanes` rows from `row` on, or as scalars for that row alone."""

    stored: Blocks
    isa: Isa
    start: Val
    width: int
    row: Operand
    lanes: int = 0

    def load(self, offset: Operand, unit: Type) -> Val:
        return ((self.start + offset * self.width).pointing_to(unit) + self.row).load(self.lanes)

    def codes(self, first: int) -> Val:
        """Those of the four elements from `first` on, a byte each, before any flip."""
        parts, filled = [], 0
        for plane in self.stored.codes.planes:
            byte, shift = plane.place(first)
            word, mask = self.load(byte, U32), ((1 << plane.width) - 1 << filled) * 0x01010101
            parts.append(word if plane.width == 8 else _moved(word, shift, filled) & mask)
            filled += plane.width
        return (parts[0] | parts[1] if parts[1:] else parts[0]).to(I32)

    def _integer(self, field: Integers, group: int) -> Val:
        half = self.stored.length // self.stored.group // 2
        planes, group = (
            (field.later, group - half) if field.later and group >= half else (field.planes, group)
        )
        if field.flip == field.zero == 128:
            return self.load(planes[0].place(group)[0], Type("i", 8)).to(I32).to(F32)
        bits, filled = None, 0
        for plane in planes:
            byte, shift = plane.place(group)
            part = _moved(self.load(byte, U8).to(I32), shift, filled) & (1 << plane.width) - 1 << filled
            bits, filled = part if bits is None else bits | part, filled + plane.width
        assert bits is not None and not field.flip
        return (bits + -field.zero).to(F32)

    def _float(self, field: Floats, group: int, factors: Integers | None = None) -> Val:
        offset = field.offset + group * self.stored.group * field.count // self.stored.length * field.size
        value = self.load(offset, F32) if field.size == 4 else widen(self.load(offset, U16), self.isa)
        return value * self._integer(factors, group) if factors else value

    def scale(self, group: int) -> Val:
        return self._float(self.stored.scale, group, self.stored.group_scales)

    def zero_point(self, group: int) -> Val | None:
        return self._float(self.stored.zero_point, group) if self.stored.zero_point else None

    def minimum(self, group: int) -> Val | None:
        if not self.stored.minimum:
            return None
        value = self._float(self.stored.minimum, group, self.stored.group_minimums)
        return -value if self.stored.group_minimums else value
