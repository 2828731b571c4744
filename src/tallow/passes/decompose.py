"""Replaces composite ops by the simpler ones that they stand for."""

from __future__ import annotations

from collections.abc import Collection

from tallow.ir.graph import Graph, Node, Op, Value
from tallow.ops.builder import GraphBuilder
from tallow.ops.composite import Composite
from tallow.ops.pointwise import Fused, Pointwise


def decompose(graph: Graph, keep: Collection[type[Op]] = ()) -> bool:
    """For a back end with kernels for `keep` alone. If this gives True, optimise the graph again."""
    renamed: dict[Value, Value] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        node.inputs = tuple(renamed.get(value, value) for value in node.inputs)
        op = node.op
        core, arity = (op.core, op.arity) if isinstance(op, Fused) else (op, len(node.inputs))
        if not isinstance(core, Composite) or type(core) in keep:
            nodes.append(node)
            continue
        g = GraphBuilder(graph.facts)
        parts = core.decompose(g, *node.inputs[:arity])
        results = parts if isinstance(parts, tuple) else (parts,)
        if isinstance(op, Fused):
            results = (g.apply(Pointwise(op.epilogue), *results, *node.inputs[arity:]),)
        for part in g.nodes:
            part.origins = node.origins
        nodes += g.nodes
        renamed.update(zip(node.outputs, results, strict=True))
    graph.nodes, graph.outputs = nodes, [renamed.get(value, value) for value in graph.outputs]
    return bool(renamed)
