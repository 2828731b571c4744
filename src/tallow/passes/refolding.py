"""Replaces ops that the builder left unfolded, and folds what then follows from constants."""

from __future__ import annotations

from collections.abc import Callable

from tallow.ir.graph import Graph, Node, Op, Value
from tallow.ops.builder import GraphBuilder


def replace_and_fold(graph: Graph, kind: type[Op], build: Callable[[GraphBuilder, Node], Value]) -> None:
    """`build` gives what takes the place of the output of each node of that `kind`."""
    g, origin = GraphBuilder(graph.facts), graph.facts.origin
    renamed: dict[Value, Value] = {}
    try:
        for node in graph.nodes:
            graph.facts.origin = next(iter(node.origins), None)
            is_changed = any(value in renamed for value in node.inputs)
            node.inputs = tuple(renamed.get(value, value) for value in node.inputs)
            if isinstance(node.op, kind):
                renamed[node.output] = build(g, node)
            elif is_changed and (folded := g.fold(node.op, node.inputs, [y.type for y in node.outputs])):
                renamed.update(zip(node.outputs, folded, strict=True))
            else:
                g.nodes.append(node)
    finally:
        graph.facts.origin = origin
    graph.nodes, graph.outputs = g.nodes, [renamed.get(value, value) for value in graph.outputs]
