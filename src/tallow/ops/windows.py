"""Convolution and pooling over [batch, channels, *space], in any number of spatial axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from tallow.ir.graph import Op
from tallow.ir.guards import SizeFacts, at_least, equal
from tallow.ir.sizes import Dim, Shape, is_static, product, static
from tallow.ir.types import TensorType
from tallow.support.checkpoints import stoppable


class WindowOp(Op):
    """Output cell `i` reads the input at `i * stride - before + tap * dilation`."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    def _output_space(self, facts: SizeFacts, x: TensorType, kernel_size: tuple[int, ...]) -> Shape:
        lengths = {len(part) for part in (kernel_size, self.strides, self.dilations, self.before, self.after)}
        if lengths != {x.rank - 2} or not kernel_size:
            cause = f"a window of {list(kernel_size)} does not fit an input of shape {list(x.shape)}"
            raise facts.error(
                cause, "give a batch axis, a channel axis, and one axis for each of the window's"
            )
        if min(kernel_size + self.strides + self.dilations) < 1:
            raise facts.error("window sizes, strides and dilations must be positive", "correct the layer")
        space = []
        for axis, size in enumerate(x.shape[2:]):
            for amount in (self.before[axis], self.after[axis]):
                facts.require(at_least(amount, 0), "the padding {} is negative", amount)
            span = (kernel_size[axis] - 1) * self.dilations[axis] + 1
            padded = self.before[axis] + size + self.after[axis]
            facts.require(
                at_least(padded, span),
                "the input is too small: it has shrunk to {} here, which with its padding is less than "
                "the window's {} on axis {}",
                *(x.shape, span, axis + 2),
                remedy="use a larger image",
            )
            space.append((padded - span) // self.strides[axis] + 1)
        return tuple(space)

    def _taps(
        self, x: np.ndarray, kernel_size: tuple[int, ...], fill: float
    ) -> Iterator[tuple[tuple, np.ndarray]]:
        """Each position in the window, with the input that it meets at every output cell."""
        space = static(self._output_space(SizeFacts(), TensorType(x.dtype, x.shape), kernel_size))
        widths = [(0, 0), (0, 0), *zip(static(self.before), static(self.after), strict=True)]
        padded = np.pad(x, widths, constant_values=fill)
        for tap in stoppable(np.ndindex(*kernel_size)):
            cuts = [
                slice(t * dilation, t * dilation + (size - 1) * stride + 1, stride)
                for t, dilation, size, stride in zip(tap, self.dilations, space, self.strides, strict=True)
            ]
            yield tap, padded[:, :, *cuts]


class Conv(WindowOp):
    """Weights are [outputs, inputs per group, *window], of static shape. A bias is a separate addition."""

    groups: int = 1

    def infer(self, facts: SizeFacts, x: TensorType, weight: TensorType) -> TensorType:
        assert is_static(weight.shape)
        space = self._output_space(facts, x, static(weight.shape[2:]))
        if x.dtype != weight.dtype:
            raise facts.error(
                f"the input is {x.dtype} and the weights are {weight.dtype}", "cast one of them"
            )
        if self.groups < 1 or weight.shape[0] % self.groups:
            raise facts.error(f"{weight.shape[0]} outputs don't divide into {self.groups} groups")
        channels = weight.shape[1] * self.groups
        facts.require(
            equal(x.shape[1], channels),
            "the input has {} channels (shape {}), but the weights take {}",
            *(x.shape[1], x.shape, channels),
            remedy="give images as [batch, channels, height, width], with the channels that the model takes",
        )
        return x.with_shape((x.shape[0], weight.shape[0], *space))

    def reference(self, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        wide = np.float64 if x.dtype.kind not in "iu" else np.int64
        outputs, depth = weight.shape[:2]
        total = np.zeros((), wide)
        for tap, seen in self._taps(x.astype(wide), weight.shape[2:], 0):
            factors = weight[(..., *tap)].astype(wide).reshape(self.groups, outputs // self.groups, depth)
            space = seen.shape[2:]
            total = total + factors @ seen.reshape(len(x), self.groups, depth, math.prod(space))
        return total.reshape(len(x), outputs, *space).astype(x.dtype)

    def flops(self, output: TensorType, x: TensorType, weight: TensorType) -> Dim:
        return 2 * output.size * product(weight.shape[1:])


class Pool(WindowOp):
    """Padding takes no part in a maximum or a sum.

    A mean divides by the window's cells that lie in the input or in the `counted` padding, which is
    (before, after) for each axis. A maximum over nothing is the lowest value of the dtype.
    """

    kind: Literal["max", "sum", "mean"]
    kernel_size: tuple[int, ...]
    counted: tuple[tuple[Dim, Dim], ...] = ()

    def infer(self, facts: SizeFacts, x: TensorType) -> TensorType:
        return x.with_shape((*x.shape[:2], *self._output_space(facts, x, self.kernel_size)))

    def reference(self, x: np.ndarray) -> np.ndarray:
        if self.kind == "max":
            lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
            return functools.reduce(np.maximum, (seen for _, seen in self._taps(x, self.kernel_size, lowest)))
        total = functools.reduce(
            np.add, (seen for _, seen in self._taps(x.astype(np.float64), self.kernel_size, 0))
        )
        for axis, size in enumerate(x.shape[2:] if self.kind == "mean" else ()):
            low, high = static(self.counted[axis]) if self.counted else (0, 0)
            starts = np.arange(total.shape[axis + 2]) * self.strides[axis] - static(self.before)[axis]
            cells = starts[:, None] + np.arange(self.kernel_size[axis]) * self.dilations[axis]
            count = ((cells >= -low) & (cells < size + high)).sum(1)
            total = total / np.maximum(count, 1).reshape(-1, *[1] * (x.ndim - axis - 3))
        return total.astype(x.dtype)

    def flops(self, output: TensorType, x: TensorType) -> Dim:
        return output.size * math.prod(self.kernel_size)
