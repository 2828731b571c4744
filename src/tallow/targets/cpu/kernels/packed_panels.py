"""Weights in a storage format as kernels read them: panels of `width` rows, whose blocks are interleaved.

Each word of codes, each scale and each other byte is followed by the same one of the panel's other rows, so
that a vector has a row in each lane. A kernel reads a panel strictly in order, which lets the CPU's own
prefetcher reach the bandwidth of memory.
"""

from __future__ import annotations

import dataclasses
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tallow.ir.storage import Blocks, Floats, Format, Integers, Plane
from tallow.targets.cpu.codegen.builder import F32, I32, U8, Operand, Type, Val
from tallow.targets.cpu.codegen.halves import U16, widen
from tallow.targets.cpu.isa import Isa

U32 = Type("u", 32)
STEP = 32  # Elements of depth that kernels take at once.
_BYTES_AT_ONCE = 1 << 20  # Of packing, which then works in the cache.
_FLOATS, _FACTORS = ("scale", "zero_point", "minimum"), ("group_scales", "group_minimums")


def _fields(stored: Blocks, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: field for name in names if (field := getattr(stored, name))}


def in_panels(stored: Blocks) -> Blocks:
    """The format of a packed row: a block's floats, and then each step's factors and codes.

    Four neighbouring codes lie in the four bytes of a word. Factors of six bits grow to a byte.
    """
    changes, at, groups = {}, 0, max(STEP // stored.group, 1)
    for name, floats in _fields(stored, _FLOATS).items():
        changes[name], at = replace(floats, offset=at), at + floats.size * floats.count
    widths = {name: 4 if field.bits == 4 else 8 for name, field in _fields(stored, _FACTORS).items()}
    pitch = (groups * sum(widths.values()) + STEP * stored.codes.bits) // 8
    size = at + pitch * stored.length // STEP
    for name, width in widths.items():
        plane = Plane(at, width, span=groups, pitch=pitch)
        signed = 128 * (width == 8)
        changes[name], at = Integers((plane,), signed, signed), at + groups * width // 8
    planes = []
    for plane in stored.codes.planes:
        planes.append(Plane(at, plane.width, min(max(plane.run, 4), 4 * plane.width), 0, STEP, pitch))
        at += 4 * plane.width
    return replace(stored, size=size, codes=replace(stored.codes, planes=tuple(planes)), **changes)


def first_step(packed: Blocks) -> list[tuple[int, Type]]:
    """The offset and the type of each unit in it."""
    codes = packed.codes.planes[0]
    first = packed.size - codes.pitch * packed.length // STEP
    words = range(codes.offset, first + codes.pitch, 4)
    return [*((at, U8) for at in range(first, codes.offset)), *((at, U32) for at in words)]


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


def _turned(source: np.ndarray, offset: int, size: int, unit: int) -> np.ndarray:
    """Some bytes of [panel, row, block, bytes], as [panel, block, unit, row]."""
    return source[..., offset : offset + size].view(f"u{unit}").transpose(0, 2, 3, 1)


def _words(source: np.ndarray, length: int, old: Plane, new: Plane) -> np.ndarray:
    """A plane's words in their new arrangement, as [panel, block, word, row]."""
    words = _turned(source, old.offset, length * old.width // 8, 4)
    if old.run == new.run:
        return words
    words = words.copy()
    if old.run < 4:
        _spread_over_bytes(words, old.width)
        return words
    firsts = np.arange(0, length, 4).reshape(-1, 8 // old.width, new.run // 4)
    result = np.zeros_like(words)
    for turn in range(8 // old.width):
        byte, shift = old.place(firsts[:, turn].ravel())
        part = words.take((byte - old.offset) // 4, 2)
        part >>= shift.astype(np.uint32)[:, None]
        part &= ((1 << old.width) - 1) * 0x01010101
        part <<= turn * old.width
        result |= part
    return result


def _pack(source: np.ndarray, target: np.ndarray, old: Blocks, new: Blocks) -> None:
    panels, width, blocks, _ = source.shape
    for name, floats in _fields(old, _FLOATS).items():
        turned, at = (
            _turned(source, floats.offset, floats.size * floats.count, floats.size),
            getattr(new, name).offset,
        )
        own = target[..., at * width : (at + floats.size * floats.count) * width]
        own.view(turned.dtype).reshape(turned.shape)[...] = turned
    first = first_step(new)[0][0]
    steps = target[..., first * width :].reshape(panels, blocks, new.length // STEP, -1)

    def put(plane: Plane, units: np.ndarray) -> None:
        units = units.reshape(*steps.shape[:3], -1, width)
        start = (plane.offset - first) * width
        steps[..., start : start + units[0, 0, 0].nbytes].view(units.dtype).reshape(units.shape)[...] = units

    for name, field in _fields(old, _FACTORS).items():
        (plane,) = getattr(new, name).planes
        factors = field.read(source.transpose(3, 0, 2, 1), old.length // old.group).astype(np.uint8)
        factors = factors[::2] | factors[1::2] << 4 if plane.width == 4 else factors
        put(plane, factors.transpose(1, 2, 0, 3))
    for before, after in zip(old.codes.planes, new.codes.planes, strict=True):
        put(after, _words(source, old.length, before, after))


def pack_blocks(rows: np.ndarray, stored: Format, width: int) -> np.ndarray:
    """uint8 [rows, bytes] to [panel, block, bytes], padded with rows of zeros."""
    blocks, new = rows.shape[1] // stored.size, in_panels(stored) if isinstance(stored, Blocks) else stored
    packed = np.empty((-(-len(rows) // width), blocks, width * new.size), np.uint8)
    at_once = max(_BYTES_AT_ONCE // max(packed[:1].size, 1), 1)
    # Rows are read across, so an odd number of cache lines keeps them from evicting each other.
    room = np.empty((min(at_once, len(packed)) * width, (rows.shape[1] // 64 + 1 | 1) * 64), np.uint8)[
        :, : rows.shape[1]
    ]
    for first in range(0, len(packed) if blocks else 0, at_once):
        target = packed[first : first + at_once]
        part, source = rows[first * width : (first + at_once) * width], room[: len(target) * width]
        source[: len(part)], source[len(part) :] = part, 0
        source = source.reshape(len(target), width, blocks, stored.size)
        if isinstance(stored, Blocks) and isinstance(new, Blocks):
            _pack(source, target, stored, new)
        else:
            target.view(f"u{stored.size}")[...] = _turned(source, 0, stored.size, stored.size)[:, :, 0]
    return packed


def _moved(bits: Val, shift: int, to: int) -> Val:
    return bits if shift == to else bits >> shift - to if shift > to else bits << to - shift


class Numbers(NamedTuple):
    """What a group's codes share."""

    zero_point: Val | None
    scale: Val
    minimum: Val | None


@dataclasses.dataclass
class PanelBlock:
    """Reads the block at `start`, for `lanes` rows from `row` on, or as scalars for that row alone."""

    stored: Blocks
    isa: Isa
    start: Val
    width: int
    row: Operand
    lanes: int = 0

    def __post_init__(self) -> None:
        self._loaded: dict[Operand, Val] = {}

    def load(self, offset: Operand, unit: Type) -> Val:
        """Loads keep the order in which they were first asked for."""
        if offset not in self._loaded:
            pointer = (self.start + offset * self.width).pointing_to(unit) + self.row
            self._loaded[offset] = pointer.load(self.lanes, once=True)
        return Val(self.start.k, unit.times(self.lanes), self._loaded[offset].name)

    def codes(self, first: int) -> Val:
        """Those of the four elements from `first` on, a byte each, before any flip."""
        parts, filled = [], 0
        for plane in self.stored.codes.planes:
            byte, shift = plane.place(first)
            word, mask = self.load(byte, U32), ((1 << plane.width) - 1 << filled) * 0x01010101
            parts.append(word if plane.width == 8 else _moved(word, shift, filled) & mask)
            filled += plane.width
        return (parts[0] | parts[1] if parts[1:] else parts[0]).to(I32)

    def _factor(self, field: Integers, group: int) -> Val:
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

    def _float(self, field: Floats, group: int) -> Val:
        offset = field.offset + group * self.stored.group * field.count // self.stored.length * field.size
        return self.load(offset, F32) if field.size == 4 else widen(self.load(offset, U16), self.isa)

    def floats(self, group: int) -> Numbers:
        """Before their factors."""
        stored = self.stored
        zero_point, minimum = (
            self._float(x, group) if x else None for x in (stored.zero_point, stored.minimum)
        )
        minimum = -minimum if minimum is not None and stored.group_minimums else minimum
        return Numbers(zero_point, self._float(stored.scale, group), minimum)

    def with_factors(self, floats: Numbers, group: int) -> Numbers:
        if field := self.stored.group_scales:
            floats = floats._replace(scale=floats.scale * self._factor(field, group))
        if (field := self.stored.group_minimums) and floats.minimum is not None:
            floats = floats._replace(minimum=floats.minimum * self._factor(field, group))
        return floats
