"""Matrix products, and weighted sums along an axis."""

from __future__ import annotations

import numpy as np

from tallow.ir.graph import Op
from tallow.ir.guards import SizeFacts, at_least, equal
from tallow.ir.sizes import Dim, minimum
from tallow.ir.types import FLOAT32, INT64, TensorType, replaced
from tallow.ops.pointwise import common_shape
from tallow.support.checkpoints import stoppable


class MatMul(Op):
    """[*batch, m, k] by [*batch, k, n], of one rank. Batch sizes broadcast as in `Pointwise`."""

    def infer(self, facts: SizeFacts, a: TensorType, b: TensorType) -> TensorType:
        if a.dtype != b.dtype:
            raise facts.error(f"can't multiply {a} by {b}", "cast one of them to the other's dtype")
        facts.require(
            equal(a.shape[-1], b.shape[-2]),
            "inner sizes differ: can't multiply {} by {}",
            *(a.shape, b.shape),
            remedy="check the input's size against what the weights were made for, or transpose one side",
        )
        return a.with_shape((*common_shape(facts, [a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1]))

    def reference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if a.dtype.kind in "iub":  # NumPy is slow at these.
            rows = max(2**25 // max(b.size, 1), 1)
            starts = stoppable(range(0, max(a.shape[-2], 1), rows))
            return np.concatenate([a[..., start : start + rows, :] @ b for start in starts], -2)
        with np.errstate(all="ignore"):
            return (a.astype(np.float64) @ b.astype(np.float64)).astype(a.dtype)

    def flops(self, output: TensorType, a: TensorType, b: TensorType) -> Dim:
        return 2 * output.size * a.shape[-1]


class Resample(Op):
    """Along `axis`, output `i` is the sum over `t` of `weights[i, t] * x[positions[i, t]]`.

    Positions are int64 and clamp to the axis; weights are float32.
    """

    axis: int

    def infer(
        self, facts: SizeFacts, x: TensorType, positions: TensorType, weights: TensorType
    ) -> TensorType:
        assert (
            positions == TensorType(INT64, weights.shape) and weights.dtype == FLOAT32 and weights.rank == 2
        )
        size = weights.shape[0]
        facts.require(at_least(x.shape[self.axis], minimum(size, 1)), "can't resize the empty {}", x.shape)
        return x.with_shape(replaced(x.shape, self.axis, size))

    def reference(self, x: np.ndarray, positions: np.ndarray, weights: np.ndarray) -> np.ndarray:
        taken = np.moveaxis(x, self.axis, -1)[..., np.clip(positions, 0, x.shape[self.axis] - 1)]
        return np.moveaxis((taken * weights.astype(np.float64)).sum(-1), -1, self.axis).astype(x.dtype)

    def flops(self, output: TensorType, x: TensorType, positions: TensorType, weights: TensorType) -> Dim:
        return 2 * output.size * weights.shape[1]
