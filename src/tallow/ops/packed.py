"""Ops on a matrix of weights that stays in its storage format: uint8 [rows, bytes], each row in blocks."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tallow.ir.graph import Op, Value
from tallow.ir.guards import SizeFacts, equal
from tallow.ir.sizes import Dim, ceil_div, product
from tallow.ir.types import FLOAT32, TensorType
from tallow.ops.builder import Deferred, GraphBuilder
from tallow.ops.composite import Composite
from tallow.ops.linear import MatMul
from tallow.ops.movement import Gather
from tallow.ops.quantized import UINT8
from tallow.support.checkpoints import stoppable

if TYPE_CHECKING:
    from tallow.ir.storage import Format

_ELEMENTS_AT_ONCE = 1 << 22


def _require_rows(facts: SizeFacts, weights: TensorType, stored: Format, depth: Dim) -> None:
    """The last block of a row may reach past `depth`."""
    if weights.dtype != UINT8 or weights.rank != 2:
        raise facts.error(f"{stored.name} weights are {weights}", "give them as a matrix of bytes")
    facts.require(
        equal(weights.shape[1], ceil_div(depth, stored.length) * stored.size),
        f"{{}} elements don't fit {stored.name} weights with rows of {{}} bytes",
        *(depth, weights.shape[1]),
        remedy="check the input's size against what the weights were made for",
    )


class Unpack(Op):
    """The first `depth` elements of each row, as float32."""

    format: Format
    depth: int

    def infer(self, facts: SizeFacts, weights: TensorType) -> TensorType:
        _require_rows(facts, weights, self.format, self.depth)
        return TensorType(FLOAT32, (weights.shape[0], self.depth))

    def reference(self, weights: np.ndarray) -> np.ndarray:
        return self.format.dequantize(weights)[:, : self.depth]

    def of_constant(self, weights: Value) -> Value:
        """It stays a constant, whatever the budget for folding."""
        return Value(
            TensorType(FLOAT32, (weights.shape[0], self.depth)), weights.name, Deferred(self, [weights])
        )

    def of(self, g: GraphBuilder, weights: Value) -> Value:
        return self.of_constant(weights) if weights.is_constant else g.apply(self, weights)


class PackedMatMul(Composite):
    """float32 [..., depth] by the transpose of the weights, giving [..., rows].

    With `may_quantize`, a kernel may round each block of 32 activations to 8 bits. On the CPU, a row of the
    result is the same bits whatever other rows are in the call.
    """

    format: Format
    may_quantize: bool = False

    def infer(self, facts: SizeFacts, x: TensorType, weights: TensorType) -> TensorType:
        if x.dtype != FLOAT32 or not x.rank:
            raise facts.error(f"can't multiply {x} by {self.format.name} weights", "give it float32 rows")
        _require_rows(facts, weights, self.format, x.shape[-1])
        return x.with_shape((*x.shape[:-1], weights.shape[0]))

    def reference(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        unpack, rows = Unpack(self.format, x.shape[-1]), max(_ELEMENTS_AT_ONCE // max(x.shape[-1], 1), 1)
        starts = stoppable(range(0, max(len(weights), 1), rows))
        parts = [MatMul().reference(x, unpack.reference(weights[at : at + rows]).T) for at in starts]
        return np.concatenate(parts, -1)

    def flops(self, output: TensorType, x: TensorType, weights: TensorType) -> Dim:
        return 2 * output.size * x.shape[-1]

    def decompose(self, g: GraphBuilder, x: Value, weights: Value) -> Value:
        depth = g.facts.concrete(x.shape[-1])
        matrix = g.transpose(Unpack(self.format, depth).of(g, weights), (1, 0))
        y = g.apply(MatMul(), g.reshape(x, (product(x.shape[:-1]), depth)), matrix)
        return g.reshape(y, (*x.shape[:-1], weights.shape[0]))


class PackedGather(Composite):
    """The rows at `indices`, as float32 [*indices, depth]. Indices are as in `Gather`."""

    format: Format
    depth: int

    def infer(self, facts: SizeFacts, weights: TensorType, indices: TensorType) -> TensorType:
        return Gather(0).infer(facts, Unpack(self.format, self.depth).infer(facts, weights), indices)

    def reference(self, weights: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return self.format.dequantize(Gather(0).reference(weights, indices))[..., : self.depth]

    def decompose(self, g: GraphBuilder, weights: Value, indices: Value) -> Value:
        return g.apply(Gather(0), Unpack(self.format, self.depth).of(g, weights), indices)
