"""Constants in a storage format, from the separate tensors that ONNX has. None is read until it is packed."""

from __future__ import annotations

import functools
import math
from typing import Literal, NamedTuple

import numpy as np

from tallow.ir.graph import Value
from tallow.ir.sizes import static
from tallow.ir.storage import Blocks, Format
from tallow.ir.storage_formats import FORMATS, affine_format
from tallow.ir.types import FLOAT16, TensorType
from tallow.ops.builder import Deferred
from tallow.ops.quantized import UINT8
from tallow.ops.views import Reshape

_MAX_GROUP = 256  # A longer one's scale is repeated, so that few kernels serve every block size.
_TILE = 128


class Matrix(NamedTuple):
    """A constant that is seen as [rows, columns]. One that `is_transposed` is stored as [columns, rows]."""

    value: Value
    rows: int
    is_transposed: bool = False
    bits: int = 0  # If given, each byte holds several numbers of this width, from its low bits up.

    @staticmethod
    def of(value: Value, rows: int, *, is_transposed: bool = False, bits: int = 0) -> Matrix:
        """Equal for every reshaped form of one constant."""
        while isinstance(value.source, Deferred) and isinstance(value.source.op, Reshape):
            (value,) = value.source.inputs
        return Matrix(value, rows, is_transposed, bits)

    def stored(self) -> np.ndarray:
        if not self.is_transposed:
            return self.value.data.reshape(self.rows, -1)
        data = self.value.data.reshape(-1, self.rows)
        result = np.empty(data.shape[::-1], data.dtype)
        for top in range(
            0, len(data), _TILE
        ):  # Strips stay in the cache, which makes it several times faster.
            result[:, top : top + _TILE] = data[top : top + _TILE].T
        return result

    def numbers(self) -> np.ndarray:
        data = self.stored()
        if self.bits in (0, 8):
            return data
        return np.stack(
            [data >> shift & (1 << self.bits) - 1 for shift in range(0, 8, self.bits)], -1
        ).reshape(self.rows, -1)


class PackedWeights(NamedTuple):
    format: Format
    value: Value


def _bytes_of(matrix: Matrix) -> np.ndarray:
    return np.ascontiguousarray(matrix.stored()).view(UINT8)


def plain_weights(matrix: Matrix) -> PackedWeights:
    (size,) = static([matrix.value.type.size * matrix.value.dtype.itemsize])
    type_ = TensorType(UINT8, (matrix.rows, size // matrix.rows))
    return PackedWeights(
        FORMATS[matrix.value.dtype.name],
        Value(type_, matrix.value.name, functools.partial(_bytes_of, matrix)),
    )


class AffineWeights(NamedTuple):
    """`(codes - zero_points) * scales`, the last two for every `block_size` of a row's `depth` elements.

    They may also have a single row or column. Codes that take a byte each may be of a signed type.
    """

    codes: Matrix
    scales: Matrix
    zero_points: Matrix | int
    bits: int
    depth: int
    block_size: int
    scale_dtype: np.dtype  # One that holds the scales exactly.
    order: Value | None = None  # The column of `codes` that each element is in, if not its own.

    def packed(self) -> PackedWeights | None:
        """None if no format has such blocks."""
        group = math.gcd(self.block_size, _MAX_GROUP)
        if group < 16 or not self.depth * self.codes.rows:
            return None
        scale_size: Literal[2, 4] = 2 if self.scale_dtype == FLOAT16 else 4
        if isinstance(self.zero_points, int):
            stored = affine_format(self.bits, group, scale_size, self.zero_points + self._offset)
        else:
            are_floats = self.zero_points.value.dtype.kind == "f"
            stored = affine_format(self.bits, group, scale_size, None, 4 if are_floats else 2)
        type_ = TensorType(UINT8, (self.codes.rows, stored.row_bytes(self.depth)))
        return PackedWeights(
            stored, Value(type_, self.codes.value.name, functools.partial(_joined, self, stored))
        )

    @property
    def _offset(self) -> int:
        """What makes the codes unsigned."""
        return 1 << self.bits - 1 if self.codes.value.dtype.name.startswith("int") else 0

    def code_bytes(self, count: int) -> np.ndarray:
        """Rows of `count` unsigned codes, tightly packed."""
        per_byte = 8 // self.bits
        if self.codes.bits and self.order is None:
            return _fitted(self.codes.stored(), count // per_byte)
        codes: np.ndarray = self.codes.numbers().view(UINT8)
        codes = _fitted(codes if self.order is None else codes.take(self.order.data, 1), count)
        codes = (codes ^ self._offset) & (1 << self.bits) - 1
        return functools.reduce(
            np.bitwise_or, (codes[:, i::per_byte] << i * self.bits for i in range(per_byte))
        )


def _fitted(rows: np.ndarray, length: int) -> np.ndarray:
    return (
        rows[:, :length] if rows.shape[1] >= length else np.pad(rows, [(0, 0), (0, length - rows.shape[1])])
    )


def _joined(weights: AffineWeights, stored: Blocks) -> np.ndarray:
    rows, count = weights.codes.rows, -(-weights.depth // stored.length)
    blocks = np.empty((rows, count, stored.size), UINT8)
    owners = (
        np.minimum(np.arange(0, count * stored.length, stored.group), weights.depth - 1) // weights.block_size
    )
    for field, matrix in (stored.scale, weights.scales), (stored.zero_point, weights.zero_points):
        if field and isinstance(matrix, Matrix):
            numbers = matrix.numbers().astype(f"f{field.size}").take(owners, 1, mode="clip")
            numbers += weights._offset * (field is stored.zero_point)
            own = blocks[..., field.offset : field.offset + field.size * field.count]
            own.view(numbers.dtype)[...] = numbers.reshape(-1, count, field.count)
    codes = blocks[..., stored.codes.planes[0].offset :]
    whole = f"V{codes.shape[-1]}"  # A block's codes as one element, which NumPy copies much faster.
    codes.view(whole)[..., 0] = weights.code_bytes(count * stored.length).view(whole)
    return blocks.reshape(rows, -1)
