"""Products of 8-bit integers, and the quantisation that feeds them."""

from __future__ import annotations

import numpy as np

from tallow.ir.formula import Formula, Term, scalar, where
from tallow.ir.graph import Op, Value
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import Dim
from tallow.ir.types import FLOAT32, INT32, TensorType
from tallow.ops.builder import GraphBuilder
from tallow.ops.composite import Composite
from tallow.ops.linear import MatMul
from tallow.ops.pointwise import common_shape
from tallow.ops.reductions import Reduce
from tallow.ops.windows import Conv, Pool, WindowOp

UINT8, INT8 = np.dtype(np.uint8), np.dtype(np.int8)


class IntegerMatMul(Op):
    """`(a - a_zero) @ (b - b_zero)` in int32, shaped as in `MatMul`.

    a and its one zero point are uint8, and b is int8. b_zero, which may be left out, is int32, with one
    number for each of b's columns or a single one.
    """

    def infer(self, facts: SizeFacts, a: TensorType, b: TensorType, *zeros: TensorType) -> TensorType:
        assert [x.dtype for x in (a, b, *zeros)] == [UINT8, INT8, UINT8, INT32][: 2 + len(zeros)]
        assert zeros[0].size == 1
        shape = MatMul().infer(facts, a, TensorType(UINT8, b.shape)).shape
        for zero in zeros[1:]:
            is_repeated = all(own == 1 or size != 1 for own, size in zip(zero.shape, b.shape, strict=True))
            if zero.shape[-2] != 1 or not is_repeated:
                raise facts.error(f"the zero point {zero} does not fit {b}")
            common_shape(facts, [b.shape, zero.shape])
        return TensorType(INT32, shape)

    def reference(self, a: np.ndarray, b: np.ndarray, a_zero: np.ndarray, *b_zero: np.ndarray) -> np.ndarray:
        exact = (a.astype(np.float64) - a_zero) @ (b.astype(np.float64) - sum(b_zero))
        return exact.astype(np.int64).astype(INT32)

    def flops(self, output: TensorType, a: TensorType, *others: TensorType) -> Dim:
        return 2 * output.size * a.shape[-1]


class IntegerConv(WindowOp):
    """`Conv` of `x - x_zero` and `weight - weight_zero`, in int32. Dtypes are as in `IntegerMatMul`.

    The weights' zero points, if they have any, are a vector with one for each output channel.
    """

    groups: int = 1

    @property
    def plain(self) -> Conv:
        return Conv(self.strides, self.dilations, self.before, self.after, self.groups)

    def infer(self, facts: SizeFacts, x: TensorType, weight: TensorType, *zeros: TensorType) -> TensorType:
        assert [each.dtype for each in (x, weight, *zeros)] == [UINT8, INT8, UINT8, INT32][: 2 + len(zeros)]
        assert zeros[0].size == 1 and all(zero.shape == weight.shape[:1] for zero in zeros[1:])
        return self.plain.infer(facts, TensorType(INT32, x.shape), TensorType(INT32, weight.shape))

    def reference(
        self, x: np.ndarray, weight: np.ndarray, x_zero: np.ndarray, *zeros: np.ndarray
    ) -> np.ndarray:
        centred = (weight.T.astype(np.float64) - sum(zeros)).T
        return (
            self.plain.reference(x.astype(np.float64) - x_zero.item(), centred).astype(np.int64).astype(INT32)
        )

    def flops(self, output: TensorType, x: TensorType, weight: TensorType, *zeros: TensorType) -> Dim:
        return self.plain.flops(output, x, weight)


class IntegerPool(Pool):
    """The sum of `x - zero` over each window, in int32. Both are uint8."""

    def infer(self, facts: SizeFacts, x: TensorType, *zero: TensorType) -> TensorType:
        assert self.kind == "sum" and x.dtype == zero[0].dtype == UINT8 and zero[0].size == 1
        return super().infer(facts, TensorType(INT32, x.shape))

    def reference(self, x: np.ndarray, *zero: np.ndarray) -> np.ndarray:
        return super().reference(x.astype(INT32) - zero[0].item())

    def flops(self, output: TensorType, x: TensorType, *zero: TensorType) -> Dim:
        return super().flops(output, x)


class IntegerMean(Op):
    """The float32 mean of uint8 over `axes`, which stay."""

    axes: tuple[int, ...]

    def infer(self, facts: SizeFacts, x: TensorType) -> TensorType:
        assert x.dtype == UINT8
        return Reduce("mean", self.axes).infer(facts, TensorType(FLOAT32, x.shape))

    def reference(self, x: np.ndarray) -> np.ndarray:
        return Reduce("mean", self.axes).reference(x.astype(FLOAT32))


class LookUp(Op):
    """Each uint8's entry in a table of 256: any function of one quantised number, with its rounding."""

    def infer(self, facts: SizeFacts, x: TensorType, table: TensorType) -> TensorType:
        assert x.dtype == UINT8 and table == TensorType(UINT8, (256,))
        return x

    def reference(self, x: np.ndarray, table: np.ndarray) -> np.ndarray:
        return np.asarray(table[x])


INTEGER_SUMS = IntegerMatMul, IntegerConv, IntegerPool


def rounded_into(x: Term, zero: Term, low: float, high: float) -> Term:
    """`x` rounded to even, moved by the zero point and saturated. NaN gives `low`."""
    moved = scalar("round", x) + zero
    raised = where(moved > low, moved, low)
    return where(raised < high, raised, high)


def to_byte(x: Term, zero: Term) -> Term:
    """`rounded_into` the 8-bit dtype of `zero`."""
    limits = np.iinfo(zero.dtype)
    return rounded_into(x, zero.cast(x.dtype), limits.min, limits.max).cast(zero.dtype)


def rounding_at(formula: Formula, position: int) -> tuple[int, int] | None:
    """The positions of `x` and `zero`, if what the formula has at `position` is their `to_byte`."""
    first = len(formula.inputs)
    if position < first or (dtype := formula.instructions[position - first].dtype) not in (UINT8, INT8):
        return None
    pattern = Formula.trace(to_byte, [FLOAT32, dtype])
    found: dict[int, int] = {}

    def matches(own: int, theirs: int) -> bool:
        if own < len(pattern.inputs):
            is_alike = formula._replace(result=theirs).dtype == pattern.inputs[own]
            return is_alike and found.setdefault(own, theirs) == theirs
        if theirs < first:
            return False
        wanted, step = pattern.instructions[own - len(pattern.inputs)], formula.instructions[theirs - first]
        is_alike = wanted._replace(operands=()) == step._replace(operands=())
        return is_alike and all(map(matches, wanted.operands, step.operands))

    return (found[0], found[1]) if matches(pattern.result, position) else None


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
