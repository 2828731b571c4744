"""Gives each value its place in memory, while a back end lowers the nodes in order.

Ops keep their logical axes; layout is a matter of strides. A back end says which axis order a result
should have (channels last, for a convolution), and view ops then cost nothing. A result that will
end up in a Concat or a graph output is offered that very place, so that nothing has to be copied.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tallow.ir.graph import Graph, Node, Value
from tallow.ir.memory import Buffer, View, dense_strides
from tallow.ir.sizes import Dim
from tallow.ir.types import TensorType
from tallow.ops.movement import Concat, Pad
from tallow.ops.views import Reshape, Transpose
from tallow.targets.shared.strides import memory_order, narrowed, reshaped

MAX_NESTING = 40  # Of destinations, which are found by recursion. A longer chain copies once.


class Inside(NamedTuple):
    """A value's home is a block of a larger value."""

    whole: Value
    starts: tuple[tuple[int, Dim], ...]  # (axis, start) where it is narrower.


def dense_view(buffer: Buffer, type_: TensorType, order: Sequence[int] | None = None) -> View:
    return View(buffer, type_.dtype, type_.shape, dense_strides(type_.shape, order))


def temporary(type_: TensorType, order: Sequence[int] | None = None) -> View:
    return dense_view(Buffer("temporary", type_.size * type_.dtype.itemsize), type_, order)


def constant_view(value: Value) -> View:
    return dense_view(Buffer("constant", value.type.size * value.dtype.itemsize, value=value), value.type)


class Layout:
    def __init__(self, graph: Graph, inputs: Sequence[View] = (), outputs: Sequence[View] = ()) -> None:
        """A loop's body or a branch is told where its `inputs` and `outputs` lie."""
        self._views: dict[Value, View] = {}
        # Where a value would best be: a view, a block of another value, or what a view op makes of it.
        self._destinations: dict[Value, View | Inside | Node] = {}
        for position, value in enumerate(graph.inputs):
            buffer = Buffer("input", value.type.size * value.dtype.itemsize, position, value)
            self._views[value] = dense_view(buffer, value.type)
        self._views.update(zip(graph.inputs, inputs, strict=False))
        self.outputs = list(outputs) or [
            dense_view(Buffer("output", value.type.size * value.dtype.itemsize, position), value.type)
            for position, value in enumerate(graph.outputs)
        ]
        # A state is read and written in its output, which is nothing else's destination.
        for source, target in graph.states.items():
            self._views[graph.inputs[source]] = self.outputs[target]
        states = set(graph.states.values())
        for position, (value, view) in enumerate(zip(graph.outputs, self.outputs, strict=True)):
            if position not in states:
                self._destinations.setdefault(value, view)
        depths: dict[Value, int] = {}
        for node in reversed(graph.nodes):
            if (depth := depths.get(node.outputs[0], 0) if node.outputs else 0) < MAX_NESTING:
                unplaced = [value for value in node.inputs if value not in self._destinations]
                self._offer_destinations(node)
                depths.update((value, depth + 1) for value in unplaced if value in self._destinations)

    def __getitem__(self, value: Value) -> View:
        if value not in self._views:
            assert value.is_constant, f"{value} has not been computed"
            self._views[value] = constant_view(value)
        return self._views[value]

    def __setitem__(self, value: Value, view: View) -> None:
        self._views[value] = view

    def overwrite(self, old: Value, new: Value) -> None:
        """Puts a state's next version in the same memory.

        It is another `Buffer`, so that nothing which was derived from a view of `old` is reused for it.
        """
        buffer = self[old].buffer
        assert buffer.kind == "output"
        self[new] = self[old]._replace(buffer=Buffer("output", buffer.size, buffer.position))

    def place(self, value: Value, order: Sequence[int], accept: Callable[[View], bool] | None = None) -> View:
        """Where to write `value`: its destination if `accept` takes that, or else a new buffer in `order`."""
        if value not in self._views:
            destination = self._destination(value, tuple(order))
            if destination is None or (accept is not None and not accept(destination)):
                destination = temporary(value.type, order)
            self._views[value] = destination
        return self._views[value]

    def _destination(self, value: Value, order: tuple[int, ...]) -> View | None:
        destination = self._destinations.get(value)
        if isinstance(destination, Inside):
            # The first part to be computed decides the order of the whole.
            view = self.place(destination.whole, order)
            for axis, start in destination.starts:
                view = narrowed(view, axis, start, value.shape[axis])
            return view
        if not isinstance(destination, Node):
            return destination
        if isinstance(destination.op, Transpose):
            forward = destination.op.order
            seen = self._destination(destination.output, tuple(forward.index(axis) for axis in order))
            return seen and seen.permuted([forward.index(axis) for axis in range(value.rank)])
        free = reshaped(temporary(value.type, order), destination.output.shape)
        later = memory_order(free) if free else tuple(range(destination.output.rank))
        seen = self._destination(destination.output, later)
        return seen and reshaped(seen, value.shape)

    def _offer_destinations(self, node: Node) -> None:
        op, destinations = node.op, self._destinations
        if isinstance(op, Concat):
            self._offer_blocks(node, op.axis)
        elif isinstance(op, Pad):
            padded = [
                axis for axis, sides in enumerate(zip(op.before, op.after, strict=True)) if sides != (0, 0)
            ]
            self._offer_block(node.inputs[0], node.output, [(axis, op.before[axis]) for axis in padded])
        elif isinstance(op, Reshape | Transpose):
            (x,) = node.inputs
            if node.output in destinations:
                destinations.setdefault(x, node)
            elif isinstance(op, Reshape) and x.node and isinstance(x.node.op, Transpose):
                destinations.setdefault(x, temporary(x.type))  # In C order the reshape needs no copy.

    def _offer_blocks(self, node: Node, axis: int) -> None:
        starts: list[Dim] = [0]
        for part in node.inputs:
            starts.append(starts[-1] + part.shape[axis])
        # A dense block joins longer and longer runs of the same parts; all fit in the last one's buffer.
        first = self._destinations.get(node.inputs[0])
        if isinstance(first, Inside) and [at for at, _ in first.starts] == [axis]:
            blocks = [Inside(first.whole, ((axis, first.starts[0][1] + start),)) for start in starts]
            if all(
                self._destinations.get(part) == block
                for part, block in zip(node.inputs, blocks, strict=False)
            ):
                self._destinations.setdefault(node.output, first)
                return
        for part, start in zip(node.inputs, starts, strict=False):
            self._offer_block(part, node.output, [(axis, start)])

    def _offer_block(self, part: Value, whole: Value, starts: list[tuple[int, Dim]]) -> None:
        others = (axis for axis in range(part.rank) if axis not in dict(starts))
        if all((part.shape[axis] == 1) == (whole.shape[axis] == 1) for axis in others):
            self._destinations.setdefault(part, Inside(whole, tuple(starts)))
