"""Products of 8-bit integers, and the quantisation that feeds them."""

from __future__ import annotations

import numpy as np

from tallow.ir.formula import Term, scalar, where
from tallow.ir.graph import Op, Value
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import Dim
from tallow.ir.types import FLOAT32, INT32, TensorType
from tallow.ops.builder import GraphBuilder
from tallow.ops.composite import Composite
from tallow.ops.linear import MatMul
from tallow.ops.pointwise import common_shape
from tallow.ops.reductions import Reduce

UINT8, INT8 = np.dtype(np.uint8), np.dtype(np.int8)


class IntegerMatMul(Op):
    """`(a - a_zero) @ (b - b_zero)` in int32, shaped as in `MatMul`, and then cast to `dtype`.

    a and a_zero are uint8, b is int8, and b_zero, which may be left out, is int32. A zero point has
    one number for each of a's rows or b's columns, or a single one.
    """

    dtype: np.dtype = INT32

    def infer(self, facts: SizeFacts, a: TensorType, b: TensorType, *zeros: TensorType) -> TensorType:
        assert [x.dtype for x in (a, b, *zeros)] == [UINT8, INT8, UINT8, INT32][: 2 + len(zeros)]
        shape = MatMul().infer(facts, a, TensorType(UINT8, b.shape)).shape
        for zero, x, depth_axis in zip(zeros, (a, b), (-1, -2), strict=False):
            is_repeated = all(own == 1 or size != 1 for own, size in zip(zero.shape, x.shape, strict=True))
            if zero.shape[depth_axis] != 1 or not is_repeated:
                raise facts.error(f"the zero point {zero} does not fit {x}")
            common_shape(facts, [x.shape, zero.shape])
        return TensorType(self.dtype, shape)

    def reference(self, a: np.ndarray, b: np.ndarray, a_zero: np.ndarray, *b_zero: np.ndarray) -> np.ndarray:
        exact = (a.astype(np.float64) - a_zero) @ (b.astype(np.float64) - sum(b_zero))
        return exact.astype(np.int64).astype(INT32).astype(self.dtype)

    def flops(self, output: TensorType, a: TensorType, *others: TensorType) -> Dim:
        return 2 * output.size * a.shape[-1]


def rounded_into(x: Term, zero: Term, low: float, high: float) -> Term:
    """`x` rounded to even, moved by the zero point and saturated. NaN gives `low`."""
    moved = scalar("round", x) + zero
    return where(moved > low, where(moved < high, moved, high), low)


class DynamicQuantize(Composite):
    """float32 as uint8 over its own range, widened to hold zero, with that scale and zero point.

    The range passes over NaN.
    """

    def infer(self, facts: SizeFacts, x: TensorType) -> tuple[TensorType, ...]:
        if x.dtype != FLOAT32:
            raise facts.error(f"can't quantise {x}", "cast it to float32")
        one = (1,) * x.rank
        return TensorType(UINT8, x.shape), TensorType(FLOAT32, one), TensorType(UINT8, one)

    def reference(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        def saturated(y: np.ndarray) -> np.ndarray:
            return np.fmin(np.fmax(y, 0), 255).astype(UINT8)

        low, high = (pick.reduce(x, None, keepdims=True, initial=0) for pick in (np.fmin, np.fmax))
        with np.errstate(all="ignore"):
            scale = np.where(high == low, 1, (high - low) / np.float32(255))
            zero = saturated(np.rint(-low / scale))
            return saturated(np.rint(x / scale) + zero), scale, zero

    def decompose(self, g: GraphBuilder, x: Value) -> tuple[Value, ...]:
        axes = tuple(range(x.rank))
        low = g.apply(Reduce("min", axes), g.pointwise(lambda x: where(x < 0, x, 0), x))
        high = g.apply(Reduce("max", axes), g.pointwise(lambda x: where(x > 0, x, 0), x))
        scale = g.pointwise(lambda low, high: where(high > low, (high - low) / 255, 1), low, high)
        zero = g.pointwise(lambda low, scale: rounded_into(-low / scale, low.constant(0), 0, 255), low, scale)
        y = g.pointwise(lambda x, scale, zero: rounded_into(x / scale, zero, 0, 255), x, scale, zero)
        return g.cast(y, UINT8), scale, g.cast(zero, UINT8)
