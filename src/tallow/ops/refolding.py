"""The folding that the builder puts off, so that a graph shows how its tensors are stored.

An importer asks for it where it needs a constant's value, and the passes start with it. One that wants to
see the storage must run earlier.
"""

from __future__ import annotations

from collections.abc import Callable

from tallow.ir.graph import Graph, Node, Op, Value
from tallow.ops.builder import GraphBuilder
from tallow.ops.conversions import Conversion
from tallow.ops.halves import HalfCast, operands_of


def _replace_and_fold(graph: Graph, kind: type[Op], build: Callable[[GraphBuilder, Node], Value]) -> None:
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


def widen_halves(graph: Graph) -> None:
    """For a back end without 16-bit kernels: weights become float32, and only outputs and casts round."""
    if any(isinstance(node.op, HalfCast) for node in graph.nodes):
        for node in graph.nodes:
            node.inputs = operands_of(node)
        graph.prune()
        _replace_and_fold(graph, HalfCast, lambda g, node: g.cast(node.inputs[0], node.output.dtype))


def expand_conversions(graph: Graph) -> None:
    """Spells out quantisation as arithmetic."""
    if any(isinstance(node.op, Conversion) for node in graph.nodes):
        _replace_and_fold(graph, Conversion, _decomposed)


def _decomposed(g: GraphBuilder, node: Node) -> Value:
    assert isinstance(node.op, Conversion)
    return node.op.decompose(g, *node.inputs)
