"""float16 and bfloat16 are stored as they are, and computed with in float32."""

from __future__ import annotations

import numpy as np

from tallow.ir.graph import Node, Op, Value
from tallow.ir.guards import SizeFacts
from tallow.ir.types import FLOAT32, TensorType, is_half


class HalfCast(Op):
    """The builder leaves it unfolded, so that a weight keeps its 16 bits until `refolding.widen_halves`."""

    def is_foldable(self) -> bool:
        return False


class Widen(HalfCast):
    """A 16-bit float as float32."""

    def infer(self, facts: SizeFacts, x: TensorType) -> TensorType:
        assert is_half(x.dtype)
        return TensorType(FLOAT32, x.shape)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.astype(FLOAT32, copy=False)


class Narrow(HalfCast):
    """A float32 result that the model declares to be `dtype`.

    Unlike a cast, it only rounds where the value is stored: `Widen` gives back what it was given.
    """

    dtype: np.dtype

    def infer(self, facts: SizeFacts, x: TensorType) -> TensorType:
        assert x.dtype == FLOAT32
        assert is_half(self.dtype)
        return TensorType(self.dtype, x.shape)

    def reference(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return x.astype(self.dtype)


def unrounded(x: Value) -> Value:
    return x.node.inputs[0] if x.node and isinstance(x.node.op, Narrow) else x


def operands_of(node: Node) -> tuple[Value, ...]:
    """What the node's reference is given."""
    return (unrounded(node.inputs[0]),) if isinstance(node.op, Widen) else node.inputs
