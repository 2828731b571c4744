"""Replaces composite ops by the simpler ones that they stand for."""

from __future__ import annotations

from collections.abc import Collection

from tallow.ir.graph import Graph, Node, Op, Value
from tallow.ops.builder import GraphBuilder
from tallow.ops.composite import Composite
from tallow.ops.pointwise import Fused, Pointwise
from tallow.passes.rewriting import replace_nodes


def decompose(graph: Graph, keep: Collection[type[Op]] = ()) -> bool:
    """For a back end with kernels for `keep` alone. If this gives True, optimise the graph again."""

    def is_composite(node: Node) -> bool:
        core = node.op.core if isinstance(node.op, Fused) else node.op
        return isinstance(core, Composite) and type(core) not in keep

    return replace_nodes(graph, is_composite, _parts)


def _parts(g: GraphBuilder, node: Node) -> tuple[Value, ...]:
    op = node.op
    core, arity = (op.core, op.arity) if isinstance(op, Fused) else (op, len(node.inputs))
    assert isinstance(core, Composite)
    parts = core.decompose(g, *node.inputs[:arity])
    results = parts if isinstance(parts, tuple) else (parts,)
    if isinstance(op, Fused):
        return (g.apply(Pointwise(op.epilogue), *results, *node.inputs[arity:]),)
    return results
