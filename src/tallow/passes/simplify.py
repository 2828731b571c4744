"""Removes work that changes nothing or is done twice, and weakens small constant powers."""

from __future__ import annotations

from collections.abc import Hashable

from tallow.ir.formula import Formula, scalar
from tallow.ir.graph import Graph, Node, Value
from tallow.ops.compose.arithmetic import CHEAP_POWERS
from tallow.ops.host import HostOp
from tallow.ops.pointwise import Pointwise
from tallow.ops.views import Reshape, Transpose
from tallow.passes.rewriting import rewrite


def simplify(graph: Graph) -> None:
    same_as: dict[Value, Value] = {}
    seen: dict[Hashable, Node] = {}
    twins: dict[Node, list[Node]] = {}  # Absorbed in one go, as each time copies all the origins.

    def absorb_twins(node: Node) -> None:
        rewrite(node, node.op, node.inputs, twins.pop(node)[::-1])

    for node in graph.nodes:
        node.inputs = tuple(same_as.get(value, value) for value in node.inputs)
        earlier = node.inputs[0].node if isinstance(node.op, Reshape | Transpose) else None
        if earlier and earlier in twins and type(earlier.op) is type(node.op):
            absorb_twins(earlier)  # The merged view takes its origins.
        _merge_views(node)
        _weaken_power(node)
        if _changes_nothing(node):
            same_as[node.output] = node.inputs[0]
        elif not isinstance(node.op, HostOp):
            twin = seen.setdefault((node.op, node.inputs), node)
            if twin is not node:
                same_as.update(zip(node.outputs, twin.outputs, strict=True))
                twins.setdefault(twin, []).append(node)
    for node in list(twins):
        absorb_twins(node)
    graph.outputs = [same_as.get(value, value) for value in graph.outputs]


def _merge_views(node: Node) -> None:
    earlier = node.inputs[0].node if node.inputs else None
    if earlier is None:
        return
    if isinstance(node.op, Reshape) and isinstance(earlier.op, Reshape):
        rewrite(node, node.op, earlier.inputs, [earlier])
    elif isinstance(node.op, Transpose) and isinstance(earlier.op, Transpose):
        order = tuple(earlier.op.order[axis] for axis in node.op.order)
        rewrite(node, Transpose(order), earlier.inputs, [earlier])


def _changes_nothing(node: Node) -> bool:
    op = node.op
    if isinstance(op, Transpose):
        return list(op.order) == sorted(op.order)
    passes_through = isinstance(op, Reshape) or (isinstance(op, Pointwise) and op.formula.result == 0)
    return passes_through and node.inputs[0].type == node.output.type


def _weaken_power(node: Node) -> None:
    if not isinstance(node.op, Pointwise) or node.output.dtype.kind != "f":
        return
    formula = node.op.formula
    if not any(step.op == "pow" for step in formula.instructions) or len(node.inputs) != 2:
        return
    base, exponent = node.inputs
    plain = Formula.trace(lambda x, y: scalar("pow", x, y.cast(x.dtype)), formula.inputs)
    if formula == plain and exponent.is_constant and exponent.type.size == 1:
        power = CHEAP_POWERS.get(exponent.data.item())
        if power:
            rewrite(node, Pointwise(Formula.trace(power, [base.dtype])), [base])
