"""For a back end that has no 16-bit kernels: weights become float32, and only outputs and casts round."""

from __future__ import annotations

from tallow.ir.graph import Graph
from tallow.ops.halves import HalfCast, operands_of
from tallow.passes.refolding import replace_and_fold


def widen_halves(graph: Graph) -> None:
    if any(isinstance(node.op, HalfCast) for node in graph.nodes):
        for node in graph.nodes:
            node.inputs = operands_of(node)
        graph.prune()
        replace_and_fold(graph, HalfCast, lambda g, node: g.cast(node.inputs[0], node.output.dtype))
