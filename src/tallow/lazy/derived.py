"""Takes what follows from weights alone out of a graph, to compute it once for each set of weights.

A batch norm's scale and a transposed convolution's rearranged filters then become weights themselves.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tallow.driver import pool, trace
from tallow.driver.device import Device
from tallow.driver.weights import Fingerprint, WeightStore
from tallow.ir.graph import Graph, Node, Value
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import is_static
from tallow.ops.halves import Widen
from tallow.ops.interpreter import interpret
from tallow.ops.movement import Concat, Pad
from tallow.ops.pointwise import Pointwise
from tallow.ops.views import Expand, Reshape, Slice, Transpose, ViewOp


class Derived:
    """One such value. `sources` are the positions of its weights among the inputs of the whole graph."""

    def __init__(self, graph: Graph, sources: list[int]) -> None:
        self._graph, self._sources = graph, sources
        # Every plan that derives the same value gives it the same name.
        made = [*graph.inputs, *(node.output for node in graph.nodes)]
        number = {value: index for index, value in enumerate(made)}
        steps = [(node.op, [number.get(x, x) for x in node.inputs]) for node in graph.nodes]
        self._name = Fingerprint((graph.inputs, steps)).key
        self._store = WeightStore()  # The device's, once that is known.

    def known(self, arrays: Sequence[Any]) -> Any:
        return self._store.kept(self._name, *[arrays[source] for source in self._sources])

    def make(self, arrays: Sequence[Any], device: Device) -> Any:
        self._store = device.weights
        if (known := self.known(arrays)) is not None:
            return known
        weights = [arrays[source] for source in self._sources]
        with trace.span("pack", "derived weights"):
            (result,) = interpret(self._graph, [np.asarray(weight) for weight in weights])
            return self._store.keep(device.keep(pool.copy_of(result)), self._name, *weights)


def _follows(node: Node, fixed: dict[Value, bool]) -> bool:
    op = node.op
    if not isinstance(op, Pointwise | Widen | ViewOp | Pad | Concat):
        return False
    if not is_static(op.starts if isinstance(op, Slice) else op.before if isinstance(op, Pad) else ()):
        return False
    if not all(value in fixed or value.is_constant for value in node.inputs):
        return False
    if not is_static(node.output.shape) or not any(value in fixed for value in node.inputs):
        return False
    # What is much larger than the weights is not worth keeping.
    return node.output.type.size <= 4096 + 16 * max(value.type.size for value in node.inputs)  # type: ignore


def _is_free(node: Node, fixed: dict[Value, bool]) -> bool:
    """Whether the node's result is sure to be a strided view of a weight."""
    x = node.inputs[0]
    if not isinstance(node.op, Reshape):
        return isinstance(node.op, Transpose | Slice | Expand) and fixed[x]
    keeps_axes = [size for size in x.shape if size != 1] == [size for size in node.op.shape if size != 1]
    return fixed[x] and (keeps_axes or x.node is None)


def take_out_derived(graph: Graph) -> list[Derived]:
    """Gives `graph` a further weight input for each value that is returned."""
    fixed = {value: True for value in graph.inputs if value.is_weight}  # Each with whether it is free.
    rest = []
    for node in graph.nodes:
        if _follows(node, fixed):
            fixed[node.output] = _is_free(node, fixed)
        else:
            rest.append(node)
    position = {value: index for index, value in enumerate(graph.inputs)}
    stand_ins: dict[Value, Value] = {}
    found = []
    for value in dict.fromkeys(value for node in rest for value in node.inputs if not fixed.get(value, True)):
        part = Graph([], graph.nodes, [value], SizeFacts())
        part.prune()
        part.inputs = list(dict.fromkeys(x for node in part.nodes for x in node.inputs if x in position))
        found.append(Derived(part, [position[x] for x in part.inputs]))
        stand_ins[value] = Value(value.type, "derived weight")
        stand_ins[value].is_weight = True
    for node in rest:
        node.inputs = tuple(stand_ins.get(value, value) for value in node.inputs)
    graph.inputs += stand_ins.values()
    graph.prune()
    return found
