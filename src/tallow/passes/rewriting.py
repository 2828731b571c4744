"""Questions and edits that several passes share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tallow.ir.graph import Graph, Node, Op, Value
from tallow.ir.sizes import product
from tallow.ops.builder import GraphBuilder
from tallow.ops.views import Transpose


class Readers:
    """Who reads each value of a graph, as it was when this was made."""

    def __init__(self, graph: Graph) -> None:
        self.of = graph.users()
        self.outputs = set(graph.outputs)

    def sole(self, value: Value) -> Node | None:
        """The only reader of a value that is not a graph output."""
        readers = self.of[value]
        return readers[0] if len(readers) == 1 and value not in self.outputs else None

    def why_shared(self, value: Value) -> str:
        return "is a graph output" if value in self.outputs else f"has {len(self.of[value])} readers"


def rewrite(node: Node, op: Op, inputs: Iterable[Value], absorbed: Sequence[Node] = ()) -> None:
    """Gives `node` a new way to compute its outputs, which includes the work of the `absorbed` nodes."""
    node.op, node.inputs = op, tuple(inputs)
    node.origins = tuple(dict.fromkeys(origin for part in (*absorbed, node) for origin in part.origins))
    node.declined = tuple(reason for part in (*absorbed, node) for reason in part.declined)


def replace_nodes(
    graph: Graph,
    is_candidate: Callable[[Node], bool],
    build: Callable[[GraphBuilder, Node], Sequence[Value] | None],
) -> bool:
    """`build` gives a candidate's outputs by other nodes, or None to keep it. True if any was replaced."""
    renamed: dict[Value, Value] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        node.inputs = tuple(renamed.get(value, value) for value in node.inputs)
        if not is_candidate(node) or (results := build(g := GraphBuilder(graph.facts), node)) is None:
            nodes.append(node)
            continue
        for part in g.nodes:
            part.origins = node.origins
        nodes += g.nodes
        renamed.update(zip(node.outputs, results, strict=True))
    graph.nodes, graph.outputs = nodes, [renamed.get(value, value) for value in graph.outputs]
    return bool(renamed)


def decline(node: Node, reason: str) -> None:
    node.declined = (*node.declined, reason)


def repeats_nothing(part: Value, whole: Value) -> bool:
    """Whether `part`, an operand of the pointwise op that gives `whole`, is not broadcast by it."""
    return all(a != 1 or b == 1 for a, b in zip(part.shape, whole.shape, strict=True))


def axis_before(node: Node, axis: int) -> int | None:
    """Where the result's `axis` is in the input of a view, if it is there whole."""
    if isinstance(node.op, Transpose):
        return node.op.order[axis]
    old, new = node.inputs[0].shape, node.output.shape
    for at, size in enumerate(old):
        # Either side proves it, and one of them is often spelt differently.
        sides = (old[:at], new[:axis]), (old[at + 1 :], new[axis + 1 :])
        if size == new[axis] and any(product(a) == product(b) for a, b in sides):
            return at
    return None
