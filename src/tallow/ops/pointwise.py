"""Elementwise arithmetic, alone or as the epilogue of another op."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tallow.ir.formula import Formula
from tallow.ir.graph import Op
from tallow.ir.guards import SizeFacts, equal
from tallow.ir.sizes import Dim, Shape, Sym
from tallow.ir.types import TensorType


def common_shape(facts: SizeFacts, shapes: Sequence[Shape]) -> Shape:
    """Broadcasts shapes of one rank. Only a literal 1 repeats; other sizes must turn out equal."""
    result = []
    for sizes in zip(*shapes, strict=True):
        real = sorted((size for size in sizes if size != 1), key=lambda size: isinstance(size, Sym))
        for other in real[1:]:
            cause = f"can't broadcast {' with '.join(['{}'] * len(shapes))}"
            facts.require(equal(real[0], other), cause, *shapes)
        result.append(real[0] if real else 1)
    return tuple(result)


class Pointwise(Op):
    """`formula` over inputs of one rank."""

    formula: Formula

    def infer(self, facts: SizeFacts, *inputs: TensorType) -> TensorType:
        assert tuple(x.dtype for x in inputs) == self.formula.inputs
        return TensorType(self.formula.dtype, common_shape(facts, [x.shape for x in inputs]))

    def reference(self, *inputs: np.ndarray) -> np.ndarray:
        return np.broadcast_to(
            self.formula.evaluate(*inputs), np.broadcast_shapes(*(x.shape for x in inputs))
        )

    def flops(self, output: TensorType, *inputs: TensorType) -> Dim:
        return output.size * sum(step.op != "constant" for step in self.formula.instructions)


class Fused(Op):
    """`core` on the first `arity` inputs, then `epilogue` on its result and the remaining inputs."""

    core: Op
    arity: int
    epilogue: Formula

    @property
    def name(self) -> str:
        return self.core.name

    def infer(self, facts: SizeFacts, *inputs: TensorType) -> TensorType:
        inner = self.core.infer(facts, *inputs[: self.arity])
        assert isinstance(inner, TensorType)
        return Pointwise(self.epilogue).infer(facts, inner, *inputs[self.arity :])

    def reference(self, *inputs: np.ndarray) -> np.ndarray:
        inner = self.core.reference(*inputs[: self.arity])
        assert isinstance(inner, np.ndarray)
        return Pointwise(self.epilogue).reference(inner, *inputs[self.arity :])

    def flops(self, output: TensorType, *inputs: TensorType) -> Dim:
        return self.core.flops(output, *inputs[: self.arity]) + Pointwise(self.epilogue).flops(output)
