"""Loops and branches whose sizes don't depend on the path taken.

A body is a graph over the same symbolic sizes as the one around it. What it reads there is among its inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from tallow.ir.graph import Graph, Node, Op, Value
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import Dim, static
from tallow.ir.types import BOOL, INT64, TensorType
from tallow.ops.interpreter import interpret
from tallow.support.checkpoints import checkpoint

COUNT, TRUTH = TensorType(INT64, ()), TensorType(BOOL, ())


def flops_of(graph: Graph) -> Dim:
    return sum(node.op.flops(node.outputs[0].type, *(x.type for x in node.inputs)) for node in graph.nodes)


def _with_sizes(graph: Graph, change: Callable[[Any], Any]) -> Graph:
    twins: dict[Value, Value] = {}

    def twin(value: Value) -> Value:
        if value not in twins and not value.is_constant:
            twins[value] = Value(value.type.with_shape(change(value.shape)))
        return twins.get(value, value)

    nodes = [
        Node(node.op.map_sizes(change), map(twin, node.inputs), map(twin, node.outputs), node.origins)
        for node in graph.nodes
    ]
    return Graph(list(map(twin, graph.inputs)), nodes, list(map(twin, graph.outputs)), graph.facts)


class ControlOp(Op):
    def is_foldable(self) -> bool:
        return False

    def map_sizes(self, change: Callable[[Any], Any]) -> Self:
        return super().map_sizes(lambda x: _with_sizes(x, change) if isinstance(x, Graph) else change(x))


class If(ControlOp):
    """Takes a condition, and then the inputs that both branches have."""

    then_branch: Graph
    else_branch: Graph

    def infer(self, facts: SizeFacts, condition: TensorType, *inputs: TensorType) -> tuple[TensorType, ...]:
        types = tuple(y.type for y in self.then_branch.outputs)
        for branch in (self.then_branch, self.else_branch):
            assert (condition, *inputs) == (TRUTH, *(x.type for x in branch.inputs))
            assert types == tuple(y.type for y in branch.outputs)
        return types

    def reference(self, condition: np.ndarray, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(interpret(self.then_branch if condition else self.else_branch, inputs))

    def flops(self, output: TensorType, *inputs: TensorType) -> Dim:
        return flops_of(self.then_branch) + flops_of(self.else_branch)


class Loop(ControlOp):
    """Runs `body` while the condition holds, up to `most` times and up to the limit that it is given.

    It takes the limit, the first condition, the `carried` states and further inputs. The body takes the
    trip's number, the states and those inputs, and gives the next condition, the next states and then rows.
    The loop gives its number of trips, the last states, and a stack of `most` of each row, which is
    undefined beyond the trips.
    """

    body: Graph
    carried: int
    most: Dim

    def infer(
        self, facts: SizeFacts, limit: TensorType, condition: TensorType, *inputs: TensorType
    ) -> tuple[TensorType, ...]:
        states, given = inputs[: self.carried], tuple(y.type for y in self.body.outputs)
        assert (limit, *inputs) == tuple(x.type for x in self.body.inputs)
        assert (limit, condition, *given[: 1 + self.carried]) == (COUNT, TRUTH, TRUTH, *states)
        return COUNT, *states, *(row.with_shape((self.most, *row.shape)) for row in given[1 + self.carried :])

    def reference(
        self, limit: np.ndarray, condition: np.ndarray, *inputs: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        (most,), states, trips = static([self.most]), list(inputs[: self.carried]), 0
        stacks = [np.zeros((most, *static(y.shape)), y.dtype) for y in self.body.outputs[1 + self.carried :]]
        while condition and trips < min(most, limit.item()):
            checkpoint()
            condition, *results = interpret(
                self.body, [np.array(trips, INT64), *states, *inputs[self.carried :]]
            )
            states = results[: self.carried]
            for stack, row in zip(stacks, results[self.carried :], strict=True):
                stack[trips] = row
            trips += 1
        return np.array(trips, INT64), *states, *stacks

    def flops(self, output: TensorType, *inputs: TensorType) -> Dim:
        """Of one trip."""
        return flops_of(self.body)
