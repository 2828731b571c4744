"""Ops that only change how elements are addressed."""

from __future__ import annotations

import numpy as np

from tallow.ir.graph import Op
from tallow.ir.guards import SizeFacts, at_least, equal
from tallow.ir.sizes import Dim, Shape, minimum, product, static
from tallow.ir.types import TensorType


class ViewOp(Op):
    def flops(self, output: TensorType, *inputs: TensorType) -> Dim:
        return 0


def require_sizes(facts: SizeFacts, shape: Shape) -> None:
    for size in shape:
        facts.require(at_least(size, 0), "the shape {} has a negative size", shape)


class Reshape(ViewOp):
    shape: Shape

    def infer(self, facts: SizeFacts, x: TensorType) -> TensorType:
        require_sizes(facts, tuple(size for size in self.shape if size not in x.shape))
        facts.require(equal(x.size, product(self.shape)), "can't reshape {} to {}", x.shape, self.shape)
        return x.with_shape(self.shape)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(static(self.shape))


class Transpose(ViewOp):
    order: tuple[int, ...]

    def infer(self, facts: SizeFacts, x: TensorType) -> TensorType:
        if sorted(self.order) != list(range(x.rank)):
            raise facts.error(f"{list(self.order)} is not an order of {x.rank} axes")
        return x.with_shape(tuple(x.shape[axis] for axis in self.order))

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.order)


class Slice(ViewOp):
    """On each axis, `sizes` elements from `starts` on, `steps` apart. Front ends clamp."""

    starts: Shape
    sizes: Shape
    steps: tuple[int, ...]

    def infer(self, facts: SizeFacts, x: TensorType) -> TensorType:
        for whole, start, size, step in zip(x.shape, self.starts, self.sizes, self.steps, strict=True):
            if (start, size, step) == (0, whole, 1):
                continue
            last = start + (size - 1) * step
            low, high = (start, last) if step > 0 else (last, start)
            facts.require(at_least(size, 0), "a slice of {} has a negative length", x.shape)
            for room in (low, whole - 1 - high):
                inside = at_least(room, 0)
                if not inside.proven():  # An empty slice may start anywhere.
                    inside = at_least(room * minimum(size, 1), 0)
                facts.require(inside, "positions {} to {} are outside an axis of size {}", low, high, whole)
        return x.with_shape(self.sizes)

    def reference(self, x: np.ndarray) -> np.ndarray:
        if 0 in self.sizes:
            return np.empty(static(self.sizes), x.dtype)
        for axis, (start, size, step) in enumerate(
            zip(static(self.starts), static(self.sizes), self.steps, strict=True)
        ):
            if (start, size, step) != (0, x.shape[axis], 1):
                x = x.swapaxes(0, axis)[start::step][:size].swapaxes(0, axis)
        return x


class Expand(ViewOp):
    """Repeats axes of size 1. The rank stays."""

    shape: Shape

    def infer(self, facts: SizeFacts, x: TensorType) -> TensorType:
        for old, new in zip(x.shape, self.shape, strict=True):
            fits = at_least(new, 0) if old == 1 else equal(old, new)
            facts.require(fits, "can't broadcast {} to {}", x.shape, self.shape)
        return x.with_shape(self.shape)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, static(self.shape))
