"""Ops that combine the elements along some axes. Reduced axes stay, with size 1."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from tallow.ir.graph import Op
from tallow.ir.guards import SizeFacts, at_least
from tallow.ir.scalar_ops import SCALAR_OPS
from tallow.ir.sizes import Dim
from tallow.ir.types import INT64, TensorType, replaced

ReduceKind = Literal["sum", "mean", "max", "min", "prod"]


def neutral_element(kind: ReduceKind, dtype: np.dtype) -> Any:
    if kind not in ("max", "min"):
        return int(kind == "prod")
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max
    if dtype.kind == "b":
        return kind == "min"
    return -math.inf if kind == "max" else math.inf


class Reduce(Op):
    """The dtype stays. NaN wins a maximum or minimum; an integer mean rounds toward zero."""

    kind: ReduceKind
    axes: tuple[int, ...]  # Sorted.

    def infer(self, facts: SizeFacts, x: TensorType) -> TensorType:
        return x.with_shape(tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape)))

    def reference(self, x: np.ndarray) -> np.ndarray:
        wide = x if x.dtype.kind in "iub" else x.astype(np.float64)
        if self.kind == "mean" and x.dtype.kind in "iu":
            wide = x.astype(f"{x.dtype.kind}8")
        combine = {"max": np.maximum, "min": np.minimum, "prod": np.multiply}.get(self.kind, np.add)
        start = neutral_element(self.kind, x.dtype)
        with np.errstate(all="ignore"):
            result = np.asarray(combine.reduce(wide, self.axes, wide.dtype, keepdims=True, initial=start))
            if self.kind == "mean":
                count = np.asarray(math.prod(x.shape[axis] for axis in self.axes)).astype(wide.dtype)
                result = np.asarray(SCALAR_OPS["div"](result, count))
            return result.astype(x.dtype)

    def flops(self, output: TensorType, x: TensorType) -> Dim:
        return x.size


class ArgReduce(Op):
    """The position of the first, or `last`, extreme element. NaN counts as the extreme."""

    kind: Literal["max", "min"]
    axis: int
    last: bool = False

    def infer(self, facts: SizeFacts, x: TensorType) -> TensorType:
        facts.require(at_least(x.shape[self.axis], 1), "axis {} of {} is empty", self.axis, x.shape)
        return TensorType(INT64, replaced(x.shape, self.axis, 1))

    def reference(self, x: np.ndarray) -> np.ndarray:
        find = np.argmax if self.kind == "max" else np.argmin
        if self.last:
            return (x.shape[self.axis] - 1 - find(np.flip(x, self.axis), self.axis, keepdims=True)).astype(
                INT64
            )
        return find(x, self.axis, keepdims=True).astype(INT64)

    def flops(self, output: TensorType, x: TensorType) -> Dim:
        return x.size


class Softmax(Op):
    axis: int
    log: bool = False

    def infer(self, facts: SizeFacts, x: TensorType) -> TensorType:
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            wide = x.astype(np.float64)
            shifted = wide - wide.max(self.axis, keepdims=True, initial=-np.inf)
            total = np.exp(shifted).sum(self.axis, keepdims=True)
            return (shifted - np.log(total) if self.log else np.exp(shifted) / total).astype(x.dtype)

    def flops(self, output: TensorType, x: TensorType) -> Dim:
        return 5 * x.size


class Normalize(Op):
    """Divides by the root mean square over `axes`, after taking away their mean if `centered`.

    This is layer, instance, group and RMS normalisation without the scale and the bias.
    """

    axes: tuple[int, ...]  # Sorted.
    epsilon: float
    centered: bool = True

    def infer(self, facts: SizeFacts, x: TensorType) -> TensorType:
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        if x.size == 0:
            return x
        with np.errstate(all="ignore"):
            wide = x.astype(np.float64)
            if self.centered:
                wide = wide - wide.mean(self.axes, keepdims=True)
            return (wide / np.sqrt((wide * wide).mean(self.axes, keepdims=True) + self.epsilon)).astype(
                x.dtype
            )

    def flops(self, output: TensorType, x: TensorType) -> Dim:
        return 5 * x.size
