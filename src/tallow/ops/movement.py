"""Ops that copy elements to new places."""

from __future__ import annotations

import numpy as np

from tallow.errors import InputError
from tallow.ir.graph import Op
from tallow.ir.guards import SizeFacts, at_least, equal
from tallow.ir.sizes import Dim, Shape, static
from tallow.ir.types import TensorType, replaced

INDEX_REMEDY = "check the indices, such as token ids, against the size of what they select from"


class MoveOp(Op):
    def flops(self, output: TensorType, *inputs: TensorType) -> Dim:
        return 0


class Concat(MoveOp):
    axis: int

    def infer(self, facts: SizeFacts, *parts: TensorType) -> TensorType:
        first, total = parts[0], parts[0].shape[self.axis]
        for part in parts[1:]:
            if part.rank != first.rank or part.dtype != first.dtype:
                raise facts.error(f"can't join {first} with {part}", "give the parts one rank and one dtype")
            for axis, (a, b) in enumerate(zip(first.shape, part.shape, strict=True)):
                if axis != self.axis:
                    cause = "can't join {} with {} along axis {}"
                    facts.require(equal(a, b), cause, first.shape, part.shape, self.axis)
            total = total + part.shape[self.axis]
        return first.with_shape(replaced(first.shape, self.axis, total))

    def reference(self, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, self.axis)


class Pad(MoveOp):
    """Surrounds the first input with the second, a single element of the same rank."""

    before: Shape
    after: Shape

    def infer(self, facts: SizeFacts, x: TensorType, fill: TensorType) -> TensorType:
        if fill != x.with_shape((1,) * x.rank):
            raise facts.error(f"can't pad {x} with {fill}", "pad with one element of the same dtype")
        for amount in self.before + self.after:
            facts.require(at_least(amount, 0), "the padding {} is negative", amount)
        return x.with_shape(
            tuple(b + n + a for b, n, a in zip(self.before, x.shape, self.after, strict=True))
        )

    def reference(self, x: np.ndarray, fill: np.ndarray) -> np.ndarray:
        before, after = static(self.before), static(self.after)
        result = np.empty([b + n + a for b, n, a in zip(before, x.shape, after, strict=True)], x.dtype)
        result[...] = fill
        result[tuple(slice(b, b + n) for b, n in zip(before, x.shape, strict=True))] = x
        return result


class Repeat(MoveOp):
    """Repeats each element in place: nearest-neighbour upsampling by whole factors."""

    factors: tuple[int, ...]

    def infer(self, facts: SizeFacts, x: TensorType) -> TensorType:
        if min(self.factors, default=0) < 0:
            raise facts.error(f"can't repeat elements {list(self.factors)} times")
        return x.with_shape(tuple(size * factor for size, factor in zip(x.shape, self.factors, strict=True)))

    def reference(self, x: np.ndarray) -> np.ndarray:
        for axis, factor in enumerate(self.factors):
            x = np.repeat(x, factor, axis)
        return x


class Gather(MoveOp):
    """`numpy.take`. A negative index counts from the end; one out of range is an error."""

    axis: int

    def infer(self, facts: SizeFacts, x: TensorType, indices: TensorType) -> TensorType:
        if indices.dtype.kind != "i":
            raise facts.error(f"indices are {indices.dtype}", "use signed integers as indices")
        return x.with_shape(x.shape[: self.axis] + indices.shape + x.shape[self.axis + 1 :])

    def reference(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        check_indices(indices, x.shape[self.axis])
        if indices.size == 0 or x.size == 0:
            return np.empty(x.shape[: self.axis] + indices.shape + x.shape[self.axis + 1 :], x.dtype)
        return np.asarray(np.take(x, indices, self.axis), x.dtype)


def index_error(index: int, size: int) -> InputError:
    return InputError(f"index {index} is out of range for an axis of size {size}", remedy=INDEX_REMEDY)


def check_indices(indices: np.ndarray, size: int) -> None:
    outside = (indices < -size) | (indices >= size)
    if outside.any():
        raise index_error(int(indices[outside].flat[0]), size)
