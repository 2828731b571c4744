"""Turns inputs into state, for a caller who gives the same array for a KV cache and for its update."""

from __future__ import annotations

from collections.abc import Iterable

from tallow.ir.graph import Graph, Node
from tallow.ops.kv_cache import KeepSlots
from tallow.ops.state import WriteOp
from tallow.ops.views import Reshape


def _updates(graph: Graph, target: int) -> list[Node]:
    """The nodes that lead to an output without moving what they keep, last first."""
    nodes, version = [], graph.outputs[target]
    while (node := version.node) and isinstance(node.op, WriteOp | Reshape | KeepSlots):
        version = node.inputs[0]
        if isinstance(node.op, KeepSlots) and version.type != node.output.type:
            return []
        nodes.append(node)
    return nodes


def possible_states(graph: Graph) -> list[tuple[int, int]]:
    """The positions of an input, and of an output that is that input with something written into it."""
    sources = {x: at for at, x in enumerate(graph.inputs) if not x.is_weight and x.elements is None}
    found = []
    for target, result in enumerate(graph.outputs):
        nodes = _updates(graph, target)
        if any(isinstance(node.op, WriteOp) for node in nodes):
            first = nodes[-1].inputs[0]
            if first in sources and first.type == result.type and sources[first] not in graph.states:
                found.append((sources[first], target))
    return found


def declare_states(graph: Graph, states: Iterable[tuple[int, int]]) -> Graph:
    """A copy in which these of its `possible_states` are updated in place."""
    graph = graph.copy()
    for source, target in states:
        graph.states[source] = target
        for node in _updates(graph, target):
            if isinstance(node.op, KeepSlots):
                node.op, node.inputs = Reshape(node.output.shape), node.inputs[:1]
    return graph
