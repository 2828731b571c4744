"""`torch.cond` and `while_loop`. They join the graph where their sizes allow, and else end a stage."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tallow.frontends.common import subgraphs
from tallow.frontends.common.bodies import NeedsStages
from tallow.frontends.common.host_steps import BodyFunction
from tallow.frontends.common.lowering import ImportContext, Inline, NeedsValue, OnHost
from tallow.frontends.common.steps import Body, ImportStep, alias, unique_name
from tallow.frontends.pytorch.aten import AtenGraph, Meta, Node, Ref, inlined
from tallow.frontends.pytorch.operands import Operand, tensor
from tallow.frontends.pytorch.registry import Number, importer
from tallow.frontends.pytorch.steps import steps_of
from tallow.ir.graph import Value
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


def _body(
    g: ImportContext, inputs: Sequence[str], nodes: list[Node], results: Sequence[Any], outer: list[Any]
) -> Body:
    targets = [unique_name("result") for _ in results]
    given, made = ([TensorInfo(name, None, None) for name in names] for names in (inputs, targets))
    captures = tuple(dict.fromkeys(each.name for each in outer if isinstance(each, Ref)))
    return Body(given, made, {}, _steps(g, nodes, results, targets), captures)


@importer("cond", namespace="higher_order")
def cond(
    g: ImportContext, predicate: Operand, yes: AtenGraph, no: AtenGraph, operands: Any
) -> Inline | tuple[Value, ...]:
    truth, outer = tensor(g, predicate, BOOL), g.step.attributes["node"].args[3]
    try:
        branch = yes if g.array(truth).item() else no
    except NeedsValue:
        with contextlib.suppress(NeedsStages):
            return subgraphs.branch(
                g, truth, *(_body(g, (), *inlined(each, outer), outer) for each in (yes, no))
            )
        raise
    return Inline(_steps(g, *inlined(branch, outer), g.step.outputs), {})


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
def loop(
    g: ImportContext, test: AtenGraph, body: AtenGraph, first: list[Value | Number], fixed: Any
) -> OnHost | Inline | tuple[Value, ...]:
    truth, *initial = (x.value if isinstance(x, Number) else x for x in first)
    own, outer = body.inputs[: len(initial)], g.step.attributes["node"].args[3]
    nodes, state = inlined(body, [*map(Ref, own), *outer])
    testing, (goes_on,) = inlined(test, [*state, *outer])
    trip = _body(g, own, nodes + testing, [goes_on, *state], outer)
    unused = [TensorInfo(unique_name(name), None, None) for name in ("counter", "truth")]
    with contextlib.suppress(NeedsStages):
        counted = dataclasses.replace(trip, inputs=unused + trip.inputs)
        return subgraphs.loop(g, counted, None, truth, initial, g.step)

    def run(step: BodyFunction, goes_on: np.ndarray, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        state = list(arrays[: len(own)])
        while goes_on.item():
            goes_on, *state = step(*state)
        return tuple(state)

    return OnHost(run, [g.step.attributes["metas"][name].shape for name in g.step.outputs], trip, len(own))
