"""Rotary position embeddings."""

from __future__ import annotations

import numpy as np

from tallow.ir.graph import Value
from tallow.ir.guards import SizeFacts, at_least, equal
from tallow.ir.sizes import Dim
from tallow.ir.types import TensorType
from tallow.ops.builder import GraphBuilder
from tallow.ops.composite import Composite


class Rotate(Composite):
    """Turns the first `cos.shape[-1]` pairs of x's features: neighbours, or else one from each half of them.

    The tables have x's rank, and a literal 1 on the other axes along which they repeat.
    """

    interleaved: bool

    def infer(self, facts: SizeFacts, x: TensorType, cos: TensorType, sin: TensorType) -> TensorType:
        for table in cos, sin:
            assert (table.dtype, table.rank) == (x.dtype, x.rank)
            cause = "the table {} does not fit {}"
            for size, wanted in zip(table.shape[:-1], x.shape, strict=False):
                facts.require(equal(size, 1 if size == 1 else wanted), cause, table.shape, x.shape)
            facts.require(equal(table.shape[-1], cos.shape[-1]), cause, table.shape, cos.shape)
            facts.require(at_least(x.shape[-1], 2 * table.shape[-1]), cause, table.shape, x.shape)
        return x

    def reference(self, x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
        result, half = x.copy(), cos.shape[-1]
        a, b = (
            (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
            if self.interleaved
            else (slice(half), slice(half, 2 * half))
        )
        with np.errstate(all="ignore"):
            result[..., a], result[..., b] = (
                x[..., a] * cos - x[..., b] * sin,
                x[..., a] * sin + x[..., b] * cos,
            )
        return result

    def flops(self, output: TensorType, *inputs: TensorType) -> Dim:
        return 3 * output.size

    def decompose(self, g: GraphBuilder, x: Value, cos: Value, sin: Value) -> Value:
        axis, half = x.rank - 1, cos.shape[-1]
        second, step = (1, 2) if self.interleaved else (half, 1)
        a, b = g.slice(x, axis, 0, half, step), g.slice(x, axis, second, half, step)
        parts = [
            g.pointwise(lambda a, b, cos, sin: a * cos - b * sin, a, b, cos, sin),
            g.pointwise(lambda a, b, cos, sin: a * sin + b * cos, a, b, cos, sin),
        ]
        if self.interleaved:
            pairs = g.concat([g.reshape(part, (*a.shape, 1)) for part in parts], axis + 1)
            parts = [g.reshape(pairs, (*x.shape[:-1], 2 * half))]
        if x.shape[-1] != 2 * half:
            parts.append(g.slice(x, axis, 2 * half, x.shape[-1] - 2 * half))
        return g.concat(parts, axis)
