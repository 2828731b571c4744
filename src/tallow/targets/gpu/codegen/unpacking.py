"""Reads weights that stay in their storage format. All that it knows of one is the format's description."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tallow.ir.memory import View
from tallow.ir.sizes import Shape
from tallow.ir.storage import Blocks, Floats, Format, Integers, Plane
from tallow.targets.gpu.codegen.builder import Builder, Val
from tallow.targets.gpu.codegen.types import F32, I32, UINT32

CHUNK = 32  # Elements. Every block is a whole number of chunks, and rows of floats are padded to one.


class PackedRows(NamedTuple):
    """A matrix in two buffers of words, which together are as large as it is in the file.

    `codes` holds the lowest plane of each block, to be read 16 bytes at a time, and `rest` all other bytes.
    """

    format: Format
    rows: int
    depth: int
    codes: View
    rest: View | None

    @property
    def shape(self) -> Shape:
        """As the right side of a matmul."""
        return self.depth, self.rows


def _code_bytes(stored: Blocks) -> slice:
    plane = stored.codes.planes[0]
    return slice(plane.offset, plane.offset + stored.length * plane.width // 8)


def row_bytes(stored: Format, depth: int) -> tuple[int, int]:
    """In each of the two buffers."""
    if not isinstance(stored, Blocks):
        return stored.row_bytes(depth + -depth % CHUNK), 0
    codes = -(-depth // stored.length) * (_code_bytes(stored).stop - _code_bytes(stored).start)
    return codes, stored.row_bytes(depth) - codes


def _as_words(data: np.ndarray) -> np.ndarray:
    flat = np.ascontiguousarray(data).reshape(-1)
    return (np.pad(flat, (0, -len(flat) % 4)) if len(flat) % 4 else flat).view(UINT32)


def pack_codes(rows: np.ndarray, stored: Format) -> np.ndarray:
    if isinstance(stored, Blocks):
        return _as_words(rows.reshape(-1, stored.size)[:, _code_bytes(stored)])
    return _as_words(np.pad(rows, ((0, 0), (0, -rows.shape[1] % stored.row_bytes(CHUNK)))))


def pack_rest(rows: np.ndarray, stored: Blocks) -> np.ndarray:
    return _as_words(np.delete(rows.reshape(-1, stored.size), _code_bytes(stored), 1))


def unpack(k: Builder, weights: PackedRows, row: Val, start: Val, count: int) -> Callable[[int], Val]:
    """Loads `count` elements, 4 or a chunk, from a multiple of that on. The function decodes each of them."""
    stored = weights.format
    if isinstance(stored, Blocks):
        first = row * k.size(-(-weights.depth // stored.length))
        return _Block(k, weights, stored, first + start // stored.length).elements(
            start % stored.length, count
        )
    address = row * k.size(row_bytes(stored, weights.depth)[0] // 4) + start // (4 // stored.size)
    words = _words(k, weights.codes, address, count * stored.size // 4)
    if stored.size == 4:
        return lambda at: words[at].bits_as(F32)
    if stored.name == "float16":
        return lambda at: k.emit("half", F32, words[at // 2] >> 16 if at % 2 else words[at // 2])
    return lambda at: (words[at // 2] & 0xFFFF0000 if at % 2 else words[at // 2] << 16).bits_as(F32)


def _words(k: Builder, view: View, address: Val, count: int) -> list[Val]:
    """Four or more of them must start on a vec4."""
    memory = k.memory(view.buffer, UINT32)
    if count < 4:
        return [memory.load(address + more) for more in range(count)]
    vec4s = [memory.load(address + more, 4) for more in range(0, count, 4)]
    return [vec4[lane] for vec4 in vec4s for lane in range(4)]


def _exact_half(bits: Val) -> Val:
    """Scales are often subnormal, which a GPU's own conversion may flush to zero."""
    k, small = bits.k, (bits & 0x3FF).to(F32) * 2.0**-24
    return k.select(
        (bits & 0x7C00).equals(0),
        k.select((bits & 0x8000).equals(0), small, -small),
        k.emit("half", F32, bits),
    )


class _Block:
    def __init__(self, k: Builder, weights: PackedRows, stored: Blocks, number: Val) -> None:
        assert weights.rest is not None
        self._k, self._stored, self._codes = k, stored, weights.codes
        self._rest, self._cut = k.memory(weights.rest.buffer, UINT32), _code_bytes(stored)
        self._cut_size = self._cut.stop - self._cut.start
        self._codes_at, self._rest_at = number * self._cut_size, number * (stored.size - self._cut_size)

    def _bits(self, field: int, byte: Val, size: int) -> Val:
        """A word whose lowest `size` bytes are those from `byte` of a field on. Blocks may start mid-word."""
        offset = field - self._cut_size * (field >= self._cut.stop)
        address = self._rest_at + byte + offset
        if size < 4:
            return self._rest.load(address >> 2) >> (address & 3) * 8
        if offset % 4 == self._stored.size % 4 == 0:
            return self._rest.load(address >> 2)
        return self._bits(field, byte, 2) & 0xFFFF | self._bits(field, byte + 2, 2) << 16

    def _plane(self, plane: Plane, start: Val, count: int) -> Callable[[int], Val]:
        """As `start` is a multiple of `count`, the place of an integer is the sum of two places."""
        first, shift = Plane(0, plane.width, plane.run, plane.shift).place(start)
        places = [Plane(0, plane.width, plane.run).place(at) for at in range(count)]
        size = max(byte for byte, _ in places) + 1
        if plane is not self._stored.codes.planes[0]:
            words = [self._bits(plane.offset, first + more, min(size, 4)) for more in range(0, size, 4)]
        else:
            address = self._codes_at + first
            words = _words(self._k, self._codes, address >> 2, -(-size // 4))
            shift = shift + (address & 3) * 8 if size < 4 else shift
        words, mask = [word >> shift for word in words], (1 << plane.width) - 1
        return lambda at: words[places[at][0] // 4] >> places[at][0] % 4 * 8 + places[at][1] & mask

    def _integers(self, planes: tuple[Plane, ...], flip: int, start: Val, count: int) -> Callable[[int], Val]:
        parts = [self._plane(plane, start, count) for plane in planes]

        def bits(at: int) -> Val:
            result, filled = parts[0](at), planes[0].width
            for plane, part in zip(planes[1:], parts[1:], strict=True):
                result, filled = result | part(at) << filled, filled + plane.width
            return result ^ flip if flip else result

        return bits

    def _of_group(self, floats: Floats, factors: Integers | None, element: Val) -> Val:
        k, stored = self._k, self._stored
        bits = self._bits(
            floats.offset, element // (stored.length // floats.count) * floats.size, floats.size
        )
        value = bits.bits_as(F32) if floats.size == 4 else k.call(_exact_half, bits)
        if factors is None:
            return value
        group, half = element // stored.group, stored.length // stored.group // 2
        factor = self._integers(factors.planes, factors.flip, group % half if factors.later else group, 1)(0)
        if factors.later:
            factor = k.select(
                group < half, factor, self._integers(factors.later, factors.flip, group % half, 1)(0)
            )
        return value * (factor.to(F32) - factors.zero)

    def _level(self, code: Val) -> Val:
        k, words = self._k, np.array(self._stored.levels, np.int8).view(UINT32).tolist()
        word = k.select(code < 8, k.select(code < 4, *words[:2]), k.select(code < 12, *words[2:]))
        return ((word << 24 - (code & 3) * 8).bits_as(I32) >> 24).to(F32)

    def elements(self, start: Val, count: int) -> Callable[[int], Val]:
        k, stored = self._k, self._stored
        codes = self._integers(stored.codes.planes, stored.codes.flip, start, count)

        @functools.cache
        def scale_and_offset(group: int) -> tuple[Val, Val]:
            element = start + group * stored.group
            scale, zero = (
                self._of_group(stored.scale, stored.group_scales, element),
                k.lift(stored.codes.zero, F32),
            )
            offset = -scale * (
                zero + self._of_group(stored.zero_point, None, element) if stored.zero_point else zero
            )
            if stored.minimum:
                minimum = self._of_group(stored.minimum, stored.group_minimums, element)
                offset = offset - minimum if stored.group_minimums else offset + minimum
            return scale, offset

        def element(at: int) -> Val:
            code = self._level(codes(at)) if stored.levels else codes(at).to(F32)
            return k.fma(code, *scale_and_offset(at // stored.group))

        return element
