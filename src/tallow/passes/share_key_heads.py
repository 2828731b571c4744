"""Lets attention read key heads where they lie, when an exporter has repeated each for its group."""

from __future__ import annotations

from tallow.ir.graph import Graph, Node, Op, Value
from tallow.ir.sizes import Shape
from tallow.ops.attention import Attention
from tallow.ops.views import Expand, Reshape
from tallow.passes.rewriting import rewrite


def _unmerged(x: Value) -> Value | None:
    """What `x` was before its groups and their repeats became one axis of heads, which takes a copy."""
    source = x.node.inputs[0] if x.node and isinstance(x.node.op, Reshape) else None
    if not (source and source.node and isinstance(source.node.op, Expand) and source.rank == x.rank + 1 > 3):
        return None
    if x.shape[-3] == 1:  # It is no run of groups, but is broadcast over the queries' heads.
        return None
    return source if (source.shape[:-4], source.shape[-2:]) == (x.shape[:-3], x.shape[-2:]) else None


def share_key_heads(graph: Graph) -> None:
    nodes: list[Node] = []

    def add(op: Op, inputs: list[Value], shape: Shape) -> Value:
        nodes.append(Node(op, inputs, [Value(inputs[0].type.with_shape(shape))], ()))
        return nodes[-1].output

    for node in graph.nodes:
        k, v = map(_unmerged, node.inputs[1:3]) if isinstance(node.op, Attention) else (None, None)
        if k and v and k.shape[-4:-2] == v.shape[-4:-2]:
            others = node.inputs[0], *node.inputs[3:], node.output
            *shapes, whole = (
                (*x.shape[:-3], *((1, 1) if x.shape[-3] == 1 else k.shape[-4:-2]), *x.shape[-2:])
                for x in others
            )
            q, *operands = (add(Reshape(shape), [x], shape) for x, shape in zip(others, shapes, strict=False))
            result = add(node.op, [q, k, v, *operands], whole)
            rewrite(nodes[-1], node.op, nodes[-1].inputs, [node])
            rewrite(node, Reshape(node.output.shape), [result])
        nodes.append(node)
    graph.nodes = nodes
