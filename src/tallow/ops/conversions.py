"""Conversions between the form in which a tensor is stored and the floats that it is computed in."""

from __future__ import annotations

from typing import Any

import numpy as np

from tallow.ir.graph import Value
from tallow.ir.guards import SizeFacts, equal
from tallow.ir.sizes import Dim, ceil_div
from tallow.ir.types import TensorType, replaced
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.composite import Composite
from tallow.ops.host import HostOp
from tallow.ops.movement import Repeat
from tallow.ops.pointwise import common_shape
from tallow.ops.quantized import rounded_into

_SUB_BYTE_RANGES = {"int4": (-8, 7), "uint4": (0, 15), "int2": (-2, 1), "uint2": (0, 3)}


class Conversion(Composite):
    """The builder leaves it unfolded even on constants, so that passes can see how a weight is stored.

    `refolding.expand_conversions` decomposes and folds it.
    """

    def is_foldable(self) -> bool:
        return False

    def decompose(self, g: GraphBuilder, *inputs: Any) -> Value:
        raise NotImplementedError

    def _cast(self, g: GraphBuilder, x: Value, dtype: np.dtype) -> Value:
        """Types that NumPy lacks have no kernels, and would take fused arithmetic to the host with them."""
        if x.dtype == dtype or x.dtype.type.__module__ == dtype.type.__module__ == "numpy":
            return g.cast(x, dtype)
        return g.apply(HostOp(self.name, np.asarray, (TensorType(dtype, x.shape),)), x)


def integer_range(dtype: np.dtype) -> tuple[int, int] | None:
    if dtype.name in _SUB_BYTE_RANGES:
        return _SUB_BYTE_RANGES[dtype.name]
    return (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else None


class AffineConversion(Conversion):
    """Takes a tensor, a scale and perhaps a zero point, all of one rank.

    The last two broadcast. With a `block_size` each is a single number, or else has one for every so many
    elements along `axis`.
    """

    axis: int = 0
    block_size: int = 0

    def _shape(self, facts: SizeFacts, x: TensorType, *parameters: TensorType) -> tuple[Dim, ...]:
        if not self.block_size:
            return common_shape(facts, [each.shape for each in (x, *parameters)])
        blocks = replaced(x.shape, self.axis, ceil_div(x.shape[self.axis], self.block_size))
        for each in (each for each in parameters if each.size != 1):
            for got, wanted in zip(each.shape, blocks, strict=True):
                facts.require(equal(got, wanted), "{} scales or zero points don't fit {}", each.shape, blocks)
        return x.shape

    def _spread_array(self, parameter: np.ndarray, x: np.ndarray) -> np.ndarray:
        if not self.block_size or parameter.size == 1:
            return parameter
        return parameter.take(np.arange(x.shape[self.axis]) // self.block_size, self.axis)

    def _spread(self, g: GraphBuilder, parameter: Value, x: Value) -> Value:
        if not self.block_size or parameter.type.size == 1:
            return parameter
        factors = tuple(self.block_size if axis == self.axis else 1 for axis in range(x.rank))
        return g.slice(g.apply(Repeat(factors), parameter), self.axis, 0, x.shape[self.axis])


class Dequantize(AffineConversion):
    """`(x - zero) * scale`, in the dtype of the scale."""

    def infer(self, facts: SizeFacts, x: TensorType, scale: TensorType, *zero: TensorType) -> TensorType:
        if scale.dtype.kind != "f":
            raise facts.error(f"the scale is {scale}", "give it a float type")
        return TensorType(scale.dtype, self._shape(facts, x, scale, *zero))

    def reference(self, x: np.ndarray, scale: np.ndarray, *zero: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            real = x.astype(scale.dtype)
            for each in zero:
                real = real - self._spread_array(each.astype(scale.dtype), x)
            return real * self._spread_array(scale, x)

    def decompose(self, g: GraphBuilder, x: Value, scale: Value, zero: Value | None = None) -> Value:
        x, scale = self._cast(g, x, scale.dtype), self._spread(g, scale, x)
        if zero is None:
            return g.pointwise(lambda x, scale: x * scale, x, scale)
        zero = self._spread(g, self._cast(g, zero, scale.dtype), x)
        return g.pointwise(lambda x, zero, scale: (x - zero) * scale, x, zero, scale)


class Quantize(AffineConversion):
    """`x / scale`, rounded to even, moved by the zero point and saturated to the integer `dtype`.

    NaN gives the lowest integer. With a `precision`, the division's operands and its result are rounded
    to that type, which decides the side of many a tie.
    """

    dtype: np.dtype = np.dtype(np.uint8)
    precision: np.dtype | None = None

    def infer(self, facts: SizeFacts, x: TensorType, scale: TensorType, *zero: TensorType) -> TensorType:
        if x.dtype.kind != "f" or x.dtype != scale.dtype:
            raise facts.error(f"can't quantise {x} with the scale {scale}", "give them one float type")
        if integer_range(self.dtype) is None:
            raise facts.error(f"can't quantise to {self.dtype}", "use an integer type")
        return TensorType(self.dtype, self._shape(facts, x, scale, *zero))

    def reference(self, x: np.ndarray, scale: np.ndarray, *zero: np.ndarray) -> np.ndarray:
        def rounded(y: np.ndarray) -> np.ndarray:
            return y if self.precision is None else y.astype(self.precision).astype(y.dtype)

        low, high = integer_range(self.dtype) or (0, 0)
        with np.errstate(all="ignore"):
            y = np.rint(rounded(rounded(x) / rounded(self._spread_array(scale, x))))
            for each in zero:
                y = y + self._spread_array(each.astype(x.dtype), x)
            return np.fmin(np.fmax(y, low), high).astype(self.dtype)

    def quotient(self, g: GraphBuilder, x: Value, scale: Value, zero: Value | None) -> tuple[Value, Value]:
        """`x / scale`, and the zero point to add to it."""

        def rounded(y: Value) -> Value:
            return y if self.precision is None else g.cast(g.cast(y, self.precision), y.dtype)

        x, scale = rounded(x), rounded(scale)
        zero = constant(0, x.dtype) if zero is None else self._spread(g, self._cast(g, zero, x.dtype), x)
        return rounded(g.pointwise(lambda x, scale: x / scale, x, self._spread(g, scale, x))), zero

    def decompose(self, g: GraphBuilder, x: Value, scale: Value, zero: Value | None = None) -> Value:
        low, high = integer_range(self.dtype) or (0, 0)
        y = g.pointwise(lambda y, zero: rounded_into(y, zero, low, high), *self.quotient(g, x, scale, zero))
        return self._cast(g, y, self.dtype)
