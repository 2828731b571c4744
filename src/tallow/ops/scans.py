"""Ops that work through their elements in order."""

from __future__ import annotations

from typing import Literal

import numpy as np

from tallow.ir.graph import Op
from tallow.ir.guards import SizeFacts, equal
from tallow.ir.sizes import Dim
from tallow.ir.types import FLOAT32, FLOAT64, INT64, TensorType
from tallow.ops.movement import check_indices

Combine = Literal["add", "mul", "max", "min"]
_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def drifts(combine: Combine | None, dtype: np.dtype) -> bool:
    """Whether a long series of such steps has to be taken in float64."""
    return combine == "add" and dtype == FLOAT32


class Accumulate(Op):
    """Element `i` along `axis` combines the elements up to and including `i`, from first to last."""

    combine: Combine
    axis: int

    def infer(self, facts: SizeFacts, x: TensorType) -> TensorType:
        if x.dtype.kind not in "iuf":
            raise facts.error(f"can't accumulate {x}", "cast it to a number type")
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            totals = _UFUNCS[self.combine].accumulate(
                x, self.axis, FLOAT64 if drifts(self.combine, x.dtype) else x.dtype
            )
            return totals.astype(x.dtype, copy=False)


class Scatter(Op):
    """A copy of [rows, width] in which row `indices[i]` is combined with `updates[i]`, for each `i` in turn.

    Without `combine` the row is replaced. Indices are int64, and are read and checked as by `Gather`.
    """

    combine: Combine | None = None

    def infer(self, facts: SizeFacts, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        assert (x.rank, indices.rank, updates.rank, indices.dtype) == (2, 1, 2, INT64)
        if x.dtype != updates.dtype or (self.combine and x.dtype.kind not in "iufb"):
            raise facts.error(f"can't update {x.dtype} elements with {updates.dtype}", "cast one of them")
        for got, wanted in zip(updates.shape, (indices.shape[0], x.shape[1]), strict=True):
            facts.require(equal(got, wanted), "the updates {} don't fit the indices", updates.shape)
        return x

    def reference(self, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        check_indices(indices, len(x))
        if self.combine:
            result = x.astype(FLOAT64 if drifts(self.combine, x.dtype) else x.dtype)
            with np.errstate(all="ignore"):
                _UFUNCS[self.combine].at(result, indices, updates.astype(result.dtype, copy=False))
                return result.astype(x.dtype, copy=False)
        result = x.copy()
        rows, from_end = np.unique(indices[::-1] % max(len(x), 1), return_index=True)
        result[rows] = updates[len(indices) - 1 - from_end]
        return result

    def flops(self, output: TensorType, x: TensorType, indices: TensorType, updates: TensorType) -> Dim:
        return updates.size if self.combine else 0
