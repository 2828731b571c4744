"""A support vector classifier's probabilities."""

from __future__ import annotations

import numpy as np

from tallow.ir.graph import Op
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import Dim
from tallow.ir.types import TensorType
from tallow.support.checkpoints import stoppable

LEAST_ODDS, TOLERANCE, MAX_ROUNDS = 1e-7, 0.005, 100
_COUPLED_AT_ONCE = 2**18  # Elements of the rows' matrices.


def _couple(odds: np.ndarray, classes: int) -> np.ndarray:
    first, second = np.triu_indices(classes, 1)
    beats = np.zeros((len(odds), classes, classes))
    beats[:, first, second] = odds = odds.astype(np.float64).clip(LEAST_ODDS, 1 - LEAST_ODDS)
    beats[:, second, first] = 1 - odds
    q = -beats * beats.swapaxes(1, 2)
    q[:, range(classes), range(classes)] = (beats * beats).sum(1)
    result, rows = np.full((len(odds), classes), 1 / classes), np.arange(len(odds))
    for _ in range(MAX_ROUNDS):
        p = result[rows]
        gradient = np.einsum("nij,nj->ni", q, p)
        error = np.abs(gradient - (p * gradient).sum(1, keepdims=True)).max(1)
        unsettled = ~(error < TOLERANCE / classes) & ~np.isnan(p[:, 0])
        if not unsettled.any():
            break
        rows, p, q, gradient = rows[unsettled], p[unsettled], q[unsettled], gradient[unsettled]
        for i in stoppable(range(classes)):
            change = ((p * gradient).sum(1) - gradient[:, i]) / q[:, i, i]
            p[:, i] += change
            gradient += change[:, None] * q[:, i]
            p, gradient = p / (1 + change[:, None]), gradient / (1 + change[:, None])
        result[rows] = p
    return result


class CouplePairs(Op):
    """Class probabilities from those of pairs, by the second method of Wu, Lin and Weng (2004).

    It stops as early as LIBSVM does, since the exact solution differs from that in the third digit.
    """

    classes: int

    def is_foldable(self) -> bool:
        return False

    def infer(self, facts: SizeFacts, odds: TensorType) -> TensorType:
        assert odds.dtype.kind == "f" and odds.shape[1:] == (self.classes * (self.classes - 1) // 2,)
        return odds.with_shape((odds.shape[0], self.classes))

    def reference(self, odds: np.ndarray) -> np.ndarray:
        rows = max(_COUPLED_AT_ONCE // self.classes**2, 1)
        with np.errstate(all="ignore"):
            parts = [_couple(odds[at : at + rows], self.classes) for at in range(0, max(len(odds), 1), rows)]
        return np.concatenate(parts).astype(odds.dtype)

    def flops(self, output: TensorType, odds: TensorType) -> Dim:
        return 20 * output.size * self.classes
