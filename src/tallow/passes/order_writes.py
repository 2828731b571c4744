"""Makes it safe to update state in place: whatever reads a version runs before the write that replaces it.

Where no order allows that, the readers get a copy of what they read. A back end runs this last, as a
fusion may move a read.
"""

from __future__ import annotations

import heapq
from collections import defaultdict

from tallow.ir.formula import identity
from tallow.ir.graph import Graph, Node, Value
from tallow.ops.pointwise import Pointwise
from tallow.ops.state import writes_to_state
from tallow.ops.views import ViewOp


def order_writes(graph: Graph) -> None:
    if writes := writes_to_state(graph):
        _Scheduler(graph, writes).run()


def overwritten_by(graph: Graph, writes: set[Node]) -> dict[Value, Node]:
    """For each value that may lie in a version that is replaced, the write that replaces it."""
    result: dict[Value, Node] = {}
    for write in writes:
        version = write.inputs[0]
        while version.node and version.node not in writes:
            version = version.node.inputs[0]
        result[version] = write
    for node in graph.nodes:
        if isinstance(node.op, ViewOp) and node.inputs[0] in result:
            result[node.output] = result[node.inputs[0]]
    return result


class _Scheduler:
    """Keeps the graph's order, but holds back a write, and all that follows from it, for its readers."""

    def __init__(self, graph: Graph, writes: set[Node]) -> None:
        self.graph, self.writes, self.doomed = graph, writes, overwritten_by(graph, writes)
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.users = graph.users()
        self.missing = {node: len({x for x in node.inputs if x.node}) for node in graph.nodes}
        self.unfinished: dict[Node, dict[Node, None]] = defaultdict(dict)  # Each write's other readers.
        for node in graph.nodes:
            for write in self._writes_awaiting(node):
                self.unfinished[write][node] = None
        self.ready = [index for node, index in self.position.items() if not self.missing[node]]
        self.held: set[Node] = set()
        self.order: list[Node] = []
        self.copies: dict[Value, Value] = {}
        self.outputs_in: dict[Node, list[int]] = defaultdict(list)
        for index, value in enumerate(graph.outputs):
            if value in self.doomed:
                self.outputs_in[self.doomed[value]].append(index)

    def run(self) -> None:
        while self.ready or self.held:
            if not self.ready:
                # Every held write has a reader that needs the result of one of them.
                self.held.remove(node := min(self.held, key=self.position.__getitem__))
            elif self.unfinished.get(node := self.graph.nodes[heapq.heappop(self.ready)]):
                self.held.add(node)
                continue
            if node in self.writes:
                self._copy_for_late_readers(node)
            self._emit(node)
        self.graph.nodes = self.order

    def _writes_awaiting(self, node: Node) -> set[Node]:
        return {self.doomed[value] for value in node.inputs if value in self.doomed} - {node}

    def _emit(self, node: Node) -> None:
        self.order.append(node)
        for write in self._writes_awaiting(node):
            del self.unfinished[write][node]
            if write in self.held and not self.unfinished[write]:
                self.held.remove(write)
                heapq.heappush(self.ready, self.position[write])
        for value in node.outputs:
            for user in self.users[value]:
                self.missing[user] -= 1
                if not self.missing[user]:
                    heapq.heappush(self.ready, self.position[user])

    def _copy_for_late_readers(self, write: Node) -> None:
        """Those are the nodes still to run, the write's own operands, and the graph's outputs."""

        def saved(value: Value) -> Value:
            if self.doomed.get(value) is not write:
                return value
            if value not in self.copies:
                self.copies[value] = Value(value.type, value.name)
                copy = Node(Pointwise(identity(value.dtype)), [value], [self.copies[value]], write.origins)
                copy.declined = ("a part of the state is copied, as it is needed after it is overwritten",)
                self.order.append(copy)
            return self.copies[value]

        for reader in self.unfinished.pop(write, ()):
            reader.inputs = tuple(map(saved, reader.inputs))
        write.inputs = (write.inputs[0], *map(saved, write.inputs[1:]))
        for index in self.outputs_in[write]:
            self.graph.outputs[index] = saved(self.graph.outputs[index])
