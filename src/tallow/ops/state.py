"""State, such as a KV cache: a graph input that is updated in place.

A graph's values still never change. A `WriteOp` gives a new version of its input, and a state's
versions share the caller's array only because `passes/order_writes.py` lets none be read too late.
"""

from __future__ import annotations

import numpy as np

from tallow.ir.graph import Graph, Node, Value
from tallow.ir.guards import SizeFacts, equal
from tallow.ir.types import INT64, TensorType, replaced
from tallow.ops.movement import MoveOp, index_error
from tallow.ops.views import Reshape


class WriteOp(MoveOp):
    """Gives its first input with a part replaced.

    On the way from a state to its output this works in place, and anywhere else on a copy.
    """


class WriteRows(WriteOp):
    """The first input with its slice at `indices[i]` along `axis` replaced by slice `i` of `rows`.

    Of equal indices the last wins. One that is negative or too large is an error, and then no row is
    written.
    """

    axis: int

    def infer(self, facts: SizeFacts, x: TensorType, indices: TensorType, rows: TensorType) -> TensorType:
        if indices.dtype != INT64 or indices.rank != 1:
            raise facts.error(f"the indices are {indices}", "give them as int64 with one axis")
        if not 0 <= self.axis < x.rank:
            raise facts.error(f"there is no axis {self.axis} in {x}")
        if (rows.dtype, rows.rank) != (x.dtype, x.rank):
            raise facts.error(f"can't write {rows} into {x}", "give the rows its dtype and rank")
        wanted = replaced(x.shape, self.axis, indices.shape[0])
        for got, size in zip(rows.shape, wanted, strict=True):
            facts.require(equal(got, size), "the rows are {}, where {} would fit", rows.shape, wanted)
        return x

    def reference(self, x: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
        outside = (indices < 0) | (indices >= x.shape[self.axis])
        if outside.any():
            raise index_error(int(indices[outside][0]), x.shape[self.axis])
        result = x.copy()
        places, from_end = np.unique(indices[::-1], return_index=True)
        result.swapaxes(0, self.axis)[places] = rows.swapaxes(0, self.axis)[len(indices) - 1 - from_end]
        return result


def versions_of(result: Value) -> list[Value]:
    """It, and what it is made from by writes and reshapes, back to the first."""
    versions = [result]
    while (node := versions[-1].node) and isinstance(node.op, WriteOp | Reshape):
        versions.append(node.inputs[0])
    return versions


def writes_to_state(graph: Graph) -> set[Node]:
    """The nodes that work in place. This raises for a state whose output is not a later version of it."""
    writes: set[Node] = set()
    for source, target in graph.states.items():
        state, result = graph.inputs[source], graph.outputs[target]
        *later, first = versions_of(result)
        writes.update(each.node for each in later if each.node and isinstance(each.node.op, WriteOp))
        if first is not state or result.type != state.type:
            cause = f"output {target} is not the state {state.name!r} with rows written into it"
            raise graph.facts.error(cause, "update it by writes and reshapes alone, and keep its shape")
        if state.is_weight or state.elements is not None:
            cause = f"the state {state.name!r} is also taken to be a weight, or to decide a shape"
            raise graph.facts.error(cause, "make those separate inputs")
    return writes
