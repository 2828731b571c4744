"""Sums over every pair of a row and a column, in float64."""

from __future__ import annotations

from typing import Literal

import numpy as np

from tallow.ir.graph import Op
from tallow.ir.guards import SizeFacts, equal
from tallow.ir.sizes import Dim
from tallow.ir.types import FLOAT32, FLOAT64, TensorType
from tallow.support.checkpoints import stoppable

Measure = Literal["squared distance", "product"]


class Pairwise(Op):
    """[m, k] with [k, n], for sums that cancel in float32.

    A distance taken from a matmul loses its digits between close points, and the large coefficients of
    support vectors add up to nearly nothing.
    """

    measure: Measure
    wide: bool = True  # If not, float32 may do: a sum of squared differences cancels nothing.

    def infer(self, facts: SizeFacts, a: TensorType, b: TensorType) -> TensorType:
        if a.dtype != b.dtype or a.dtype not in (FLOAT32, FLOAT64) or (a.rank, b.rank) != (2, 2):
            raise facts.error(f"it takes matrices of one float type, and is given {a} and {b}")
        facts.require(
            equal(a.shape[1], b.shape[0]), "it takes {} features, and is given {}", b.shape[0], a.shape
        )
        return a.with_shape((a.shape[0], b.shape[1]))

    def reference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        total = np.zeros((len(a), b.shape[1]))
        with np.errstate(all="ignore"):
            for column, row in stoppable(zip(a.T.astype(np.float64), b, strict=True)):
                total += column[:, None] * row if self.measure == "product" else (column[:, None] - row) ** 2
            return total.astype(a.dtype)

    def flops(self, output: TensorType, a: TensorType, b: TensorType) -> Dim:
        return (2 if self.measure == "product" else 3) * output.size * a.shape[1]
