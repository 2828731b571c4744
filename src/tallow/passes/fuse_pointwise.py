"""Joins pointwise ops into one formula, so that what lies between them never reaches memory."""

from __future__ import annotations

from tallow.ir.formula import Formula, Term
from tallow.ir.graph import Graph, Node, Value
from tallow.ops.pointwise import Pointwise
from tallow.passes.rewriting import Readers, repeats_nothing, rewrite

# Larger groups run out of registers, and take long to compile.
MAX_NODES, MAX_INPUTS = 32, 12


def fuse_pointwise(graph: Graph) -> None:
    readers = Readers(graph)
    group_of: dict[Node, list[Node]] = {}  # Each group lists its last node first.
    for node in reversed(graph.nodes):
        if isinstance(node.op, Pointwise):
            group = _group_to_join(node, readers, group_of) or []
            group.append(node)
            group_of[node] = group
    for node, group in group_of.items():
        if node is group[0] and len(group) > 1:
            _merge(group[::-1])


def _group_to_join(node: Node, readers: Readers, group_of: dict[Node, list[Node]]) -> list[Node] | None:
    """The group that holds all of the node's readers."""
    value = node.output
    if value in readers.outputs or not readers.of[value]:
        return None
    group = group_of.get(readers.of[value][0])
    if group is None or any(group_of.get(reader) is not group for reader in readers.of[value]):
        return None
    assert isinstance(node.op, Pointwise)
    # Work on a broadcast operand is repeated for every element that it is broadcast to.
    if not repeats_nothing(value, group[0].output) and node.op.formula.cost > 2:
        return None
    return group if len(group) < MAX_NODES and len(_inputs([*group, node])) <= MAX_INPUTS else None


def _inputs(nodes: list[Node]) -> list[Value]:
    inside = {node.output for node in nodes}
    return list(dict.fromkeys(value for node in nodes for value in node.inputs if value not in inside))


def _merge(nodes: list[Node]) -> None:
    inputs = _inputs(nodes)

    def chain(*terms: Term) -> Term:
        known = dict(zip(inputs, terms, strict=True))
        for node in nodes:
            assert isinstance(node.op, Pointwise)
            known[node.output] = node.op.formula.inline(*(known[value] for value in node.inputs))
        return known[nodes[-1].output]

    rewrite(nodes[-1], Pointwise(Formula.trace(chain, [value.dtype for value in inputs])), inputs, nodes[:-1])
