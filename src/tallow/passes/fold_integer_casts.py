"""Lets an integer product give float32 itself, so that its rescaling can become its epilogue."""

from __future__ import annotations

from tallow.ir.formula import Formula
from tallow.ir.graph import Graph
from tallow.ir.types import FLOAT32, INT32
from tallow.ops.pointwise import Pointwise
from tallow.ops.quantized import IntegerMatMul
from tallow.passes.rewriting import Readers, decline, rewrite

_TO_FLOAT = Pointwise(Formula.trace(lambda x: x.cast(FLOAT32), [INT32]))


def fold_integer_casts(graph: Graph) -> None:
    readers = None
    for cast in graph.nodes:
        if (
            cast.op == _TO_FLOAT
            and (product := cast.inputs[0].node)
            and isinstance(product.op, IntegerMatMul)
        ):
            readers = readers or Readers(graph)
            if readers.sole(product.output):
                rewrite(cast, IntegerMatMul(FLOAT32), product.inputs, [product])
            else:
                why = readers.why_shared(product.output)
                decline(product, f"its rescaling is a step of its own: its result {why}")
