"""`torch.cond` becomes the branch that it takes; the body of a `while_loop` is a program of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tallow.frontends.common.host_steps import BodyFunction
from tallow.frontends.common.lowering import ImportContext, Inline, OnHost
from tallow.frontends.common.steps import Body, ImportStep, alias, unique_name
from tallow.frontends.pytorch.aten import AtenGraph, Meta, Node, Ref, inlined
from tallow.frontends.pytorch.operands import Operand, tensor
from tallow.frontends.pytorch.registry import importer
from tallow.frontends.pytorch.steps import steps_of
from tallow.ir.program import TensorInfo
from tallow.ir.types import BOOL


def _named(g: ImportContext, results: Sequence[Any], nodes: list[Node]) -> list[str]:
    """It adds a node for each plain number."""
    names = []
    for result in results:
        if not isinstance(result, Ref):
            number, result = result, Ref(unique_name("number"))
            g.step.attributes["metas"][result.name] = Meta(np.asarray(number).dtype, is_number=True)
            nodes.append(Node("operator.pos", [number], {}, (result.name,), g.step.origin))
        names.append(result.name)
    return names


def _steps(
    g: ImportContext, nodes: list[Node], results: Sequence[Any], targets: Sequence[str]
) -> list[ImportStep]:
    names, attributes = _named(g, results, nodes), g.step.attributes
    steps = steps_of(nodes, names, attributes["metas"], has_torch=attributes["has_torch"])
    return steps + [alias(name, target, g.step.origin) for name, target in zip(names, targets, strict=True)]


@importer("cond", namespace="higher_order")
def cond(g: ImportContext, predicate: Operand, yes: AtenGraph, no: AtenGraph, operands: Any) -> Inline:
    branch = yes if g.array(tensor(g, predicate, BOOL)).item() else no
    nodes, results = inlined(branch, g.step.attributes["node"].args[3])
    return Inline(_steps(g, nodes, results, g.step.outputs), {})


@importer("while_loop", namespace="higher_order")
def while_loop(g: ImportContext, test: AtenGraph, body: AtenGraph, carried: Any, fixed: Any) -> Inline:
    """The first test, and then a loop whose body ends in the next."""
    node: Node = g.step.attributes["node"]
    nodes, (truth,) = inlined(test, node.args[2] + node.args[3])
    # Names of their own, since one tensor may be the start of several states.
    first = [unique_name("first") for _ in range(1 + len(carried))]
    metas = g.step.attributes["metas"]
    metas.update(zip(first, [Meta(BOOL), *(metas[name] for name in node.outputs)], strict=True))
    loop = node._replace(op="tallow.loop", args=[test, body, list(map(Ref, first)), node.args[3]])
    rest = steps_of([loop], node.outputs, metas, has_torch=g.step.attributes["has_torch"])
    return Inline(_steps(g, nodes, [truth, *node.args[2]], first) + rest, {})


@importer("loop", namespace="tallow")
def loop(g: ImportContext, test: AtenGraph, body: AtenGraph, first: Any, fixed: Any) -> OnHost:
    count, outer = len(first) - 1, g.step.attributes["node"].args[3]
    nodes, state = inlined(body, [*map(Ref, body.inputs[:count]), *outer])
    testing, (truth,) = inlined(test, [*state, *outer])
    targets = [unique_name("next") for _ in first]
    steps = _steps(g, nodes + testing, [truth, *state], targets)
    inputs, outputs = (
        [TensorInfo(name, None, None) for name in names] for names in (body.inputs[:count], targets)
    )
    captures = tuple(dict.fromkeys(each.name for each in outer if isinstance(each, Ref)))

    def run(step: BodyFunction, goes_on: np.ndarray, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        state = list(arrays[:count])
        while goes_on.item():
            goes_on, *state = step(*state)
        return tuple(state)

    shapes = [g.step.attributes["metas"][name].shape for name in g.step.outputs]
    return OnHost(run, shapes, Body(inputs, outputs, {}, steps, captures), count)
