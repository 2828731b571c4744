"""Spells out quantisation as arithmetic, and folds what then follows from constants.

A pass that wants to see how tensors are stored must run before this one.
"""

from __future__ import annotations

from tallow.ir.graph import Graph, Node, Value
from tallow.ops.builder import GraphBuilder
from tallow.ops.conversions import Conversion
from tallow.passes.refolding import replace_and_fold


def expand_conversions(graph: Graph) -> None:
    if any(isinstance(node.op, Conversion) for node in graph.nodes):
        replace_and_fold(graph, Conversion, _decomposed)


def _decomposed(g: GraphBuilder, node: Node) -> Value:
    assert isinstance(node.op, Conversion)
    return node.op.decompose(g, *node.inputs)
