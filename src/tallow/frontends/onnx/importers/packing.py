"""Pack and Unpack: small codes as a stream of bits, the least significant first."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.dtypes import dtype_of
from tallow.frontends.onnx.registry import importer
from tallow.ir.graph import Value
from tallow.ir.guards import at_least, equal
from tallow.ir.sizes import Dim, ceil_div
from tallow.ir.types import TensorType, replaced

_BYTE = np.dtype(np.uint8)


class _Code(NamedTuple):
    """Each `group` digits in base `radix` make one number of `width` bits."""

    radix: int
    group: int

    @property
    def width(self) -> int:
        return (self.radix**self.group - 1).bit_length()

    @property
    def powers(self) -> np.ndarray:
        return self.radix ** np.arange(self.group)

    def words(self, count: Dim, storage: np.dtype) -> Dim:
        return ceil_div(ceil_div(count, self.group) * self.width, 8 * storage.itemsize)


def _code(g: ImportContext, bits: int | None, radix: int | None, group: int | None) -> _Code:
    if bits and 1 <= bits <= 8 and radix is None and group is None:
        return _Code(1 << bits, 1)
    if bits is None and radix and group and 2 <= radix <= 256 and 1 <= group < 63 and radix**group < 2**63:
        return _Code(radix, group)
    raise g.invalid(f"it can't take bits={bits}, radix={radix} and group_size={group}")


def _extended(x: np.ndarray, size: int) -> np.ndarray:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, size - x.shape[-1])])


def _pack(x: np.ndarray, axis: int, code: _Code, storage: np.dtype, words: int) -> np.ndarray:
    x = np.moveaxis(x, axis, -1)
    outer, groups = x.shape[:-1], -(-x.shape[-1] // code.group)
    numbers = _extended(x, groups * code.group).reshape(*outer, groups, code.group) @ code.powers
    bits = (numbers[..., None] >> np.arange(code.width) & 1).reshape(*outer, groups * code.width)
    stream = np.packbits(_extended(bits, 8 * storage.itemsize * words), -1, "little")
    return np.moveaxis(np.ascontiguousarray(stream).view(storage.newbyteorder("<")), -1, axis)


def _unpack(x: np.ndarray, axis: int, code: _Code, count: int) -> np.ndarray:
    x = np.ascontiguousarray(np.moveaxis(x, axis, -1), x.dtype.newbyteorder("<"))
    outer, groups = x.shape[:-1], -(-count // code.group)
    bits = np.unpackbits(x.view(_BYTE), -1, bitorder="little")[..., : groups * code.width]
    numbers = bits.reshape(*outer, groups, code.width) @ (1 << np.arange(code.width))
    digits = (numbers[..., None] // code.powers % code.radix).reshape(*outer, groups * code.group)
    return np.moveaxis(digits[..., :count], -1, axis)


@importer("Pack", runs="host")
def pack(
    g: ImportContext,
    x: Value,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: Literal[2, 12] = 2,
    radix: int | None = None,
) -> tuple[Value, ...]:
    axis, code, storage = g.axis(axis, x.rank), _code(g, bits, radix, group_size), dtype_of(output_type)
    words = code.words(x.shape[axis], storage)
    return g.host(
        _pack, [x], [TensorType(storage, replaced(x.shape, axis, words))], axis, code, storage, words
    )


@importer("Unpack", runs="host")
def unpack(
    g: ImportContext,
    x: Value,
    length: Value,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> tuple[Value, ...]:
    axis, code, count = g.axis(axis, x.rank), _code(g, bits, radix, group_size), g.dim(length)
    for condition in (at_least(count, 0), equal(x.shape[axis], code.words(count, x.dtype))):
        g.facts.require(condition, "{} does not hold {} codes along axis {}", x.shape, count, axis)
    return g.host(_unpack, [x], [TensorType(_BYTE, replaced(x.shape, axis, count))], axis, code, count)
