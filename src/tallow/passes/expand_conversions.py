"""Spells out quantisation as arithmetic, and folds what then follows from constants.

A pass that wants to see how tensors are stored must run before this one.
"""

from __future__ import annotations

from tallow.ir.graph import Graph, Node, Value
from tallow.ops.builder import GraphBuilder
from tallow.ops.conversions import Conversion


def expand_conversions(graph: Graph) -> None:
    if not any(isinstance(node.op, Conversion) for node in graph.nodes):
        return
    g, origin = GraphBuilder(graph.facts), graph.facts.origin
    renamed: dict[Value, Value] = {}
    try:
        for node in graph.nodes:
            graph.facts.origin = next(iter(node.origins), None)
            renamed.update(zip(node.outputs, _expand(g, node, renamed), strict=False))
    finally:
        graph.facts.origin = origin
    graph.nodes, graph.outputs = g.nodes, [renamed.get(value, value) for value in graph.outputs]


def _expand(g: GraphBuilder, node: Node, renamed: dict[Value, Value]) -> tuple[Value, ...]:
    """What takes the place of the node's outputs, or nothing if it stays."""
    is_changed = any(value in renamed for value in node.inputs)
    node.inputs = tuple(renamed.get(value, value) for value in node.inputs)
    if isinstance(node.op, Conversion):
        return (node.op.decompose(g, *node.inputs),)
    if is_changed and (folded := g.fold(node.op, node.inputs, [value.type for value in node.outputs])):
        return folded
    g.nodes.append(node)
    return ()
