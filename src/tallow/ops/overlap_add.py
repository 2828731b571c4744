"""Adding overlapping runs into a line."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from tallow.ir.graph import Value
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import Dim, static
from tallow.ir.types import FLOAT64, INT64, TensorType
from tallow.ops.builder import GraphBuilder
from tallow.ops.compose.arithmetic import add
from tallow.ops.compose.indexing import scatter_rows
from tallow.ops.compose.slicing import arange, full
from tallow.ops.composite import Composite
from tallow.ops.movement import check_indices


class OverlapAdd(Composite):
    """[planes, runs, length] to [planes, size]: run `i` is added to the cells from `starts[i]` on."""

    MAX_TERMS: ClassVar[int] = 512  # That may meet in a cell. The decomposition takes any number.

    size: Dim

    def infer(self, facts: SizeFacts, x: TensorType, starts: TensorType) -> TensorType:
        assert x.rank == 3 and starts == TensorType(INT64, x.shape[1:2])
        return x.with_shape((x.shape[0], self.size))

    def reference(self, x: np.ndarray, starts: np.ndarray) -> np.ndarray:
        (size,), places = static([self.size]), starts[:, None] + np.arange(x.shape[2])
        check_indices(places, size)
        sums = np.zeros((size, len(x)), FLOAT64 if x.dtype.kind == "f" else x.dtype)
        with np.errstate(all="ignore"):
            np.add.at(sums, places, x.transpose(1, 2, 0).astype(sums.dtype))
            return sums.T.astype(x.dtype)

    def decompose(self, g: GraphBuilder, x: Value, starts: Value) -> Value:
        planes, runs, length = x.shape
        places = add(g, g.reshape(starts, (runs, 1)), g.reshape(arange(g, length), (1, length)))
        zeros = full(g, (self.size, planes), 0, x.dtype)
        return g.transpose(scatter_rows(g, zeros, places, 1, g.transpose(x, (1, 2, 0)), "add"), (1, 0))

    def flops(self, output: TensorType, x: TensorType, starts: TensorType) -> Dim:
        return x.size
