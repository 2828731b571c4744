"""The state of one lowering, and the unit that it works in."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tallow.errors import Origin
from tallow.ir.formula import Formula, identity
from tallow.ir.graph import Graph, Node, Op, Value
from tallow.ir.memory import Buffer, View
from tallow.ir.types import FLOAT32, INT32, TensorType
from tallow.ops.pointwise import Fused
from tallow.ops.quantized import INTEGER_SUMS
from tallow.ops.state import writes_to_state
from tallow.passes.order_writes import overwritten_by
from tallow.passes.rewriting import Readers
from tallow.targets.shared import strides
from tallow.targets.shared.layout import Layout, constant_view, temporary
from tallow.targets.shared.steps import Work, is_packable


def core_of(op: Op) -> Op:
    return op.core if isinstance(op, Fused) else op


@dataclass
class Task:
    """A node, taken apart into its core and its epilogue, with the neighbours that its kernel absorbs."""

    node: Node
    inputs: tuple[Value, ...]
    epilogue: Formula
    operands: tuple[Value, ...]  # The epilogue's.
    output: Value
    origins: tuple[Origin, ...]
    upsampled: bool = False  # `inputs[0]` is to be read with every pixel doubled.
    pooled: bool = False  # `output` is the maximum of each 2x2 block of the node's result.
    table: Value | None = None  # `output` is the entry that it has for each byte of the node's result.

    @staticmethod
    def of(node: Node) -> Task:
        op = node.op
        plain = identity(INT32 if isinstance(op, INTEGER_SUMS) else FLOAT32)
        arity, epilogue = (op.arity, op.epilogue) if isinstance(op, Fused) else (len(node.inputs), plain)
        return Task(node, node.inputs[:arity], epilogue, node.inputs[arity:], node.outputs[0], node.origins)


class Lowering(ABC):
    """A back end that can copy between two views gets every op that only moves data."""

    def __init__(self, graph: Graph, layout: Layout | None = None) -> None:
        self.layout, self.readers = layout or Layout(graph), Readers(graph)
        # For a loop's body: the buffers that are the same on every trip, and the lowering around it.
        self.unchanging: dict[Buffer, Lowering] = {}
        self.writes = writes_to_state(graph)
        # What reads a state must do so in its own turn, and not as part of a later node's kernel.
        doomed = overwritten_by(graph, self.writes)
        self.readers.outputs.update(y for x in doomed for node in self.readers.of[x] for y in node.outputs)
        self.task: Task | None = None  # Whom steps are charged to.
        # Buffers of kind "constant" without a value: each holds the result of an op without inputs.
        self.tables: dict[Buffer, tuple[Op, Origin | None]] = {}
        self.copied: set[tuple[View, View]] = set()
        self.rearrangements: dict[tuple[View, tuple[int, ...]], View] = {}

    @abstractmethod
    def add_copy(self, source: View, result: View) -> None:
        """Adds the step for two views of one shape."""

    def work(self, algorithm: str, views: Iterable[View], declined: Sequence[str], helper: bool) -> Work:
        """A `helper` step only prepares for the one that is charged with the task's arithmetic."""
        traffic = sum(map(strides.stored_bytes, views))
        work = Work(algorithm, self.task.origins if self.task else (), 0, traffic)
        if self.task and not helper:
            node = self.task.node
            work.flops = node.op.flops(node.outputs[0].type, *(value.type for value in node.inputs))
            work.declined = node.declined
        work.declined += tuple(declined)
        return work


def copy(context: Lowering, source: View, result: View) -> None:
    """Does nothing where the data is already in place. `source` is broadcast to the result's shape."""
    place = (result.buffer, result.offset, result.strides)
    if (source.buffer, source.offset, source.strides) != place and (source, result) not in context.copied:
        context.copied.add((source, result))
        context.add_copy(strides.broadcast(source, result.shape), result)


def _turned(value: Value, view: View, order: tuple[int, ...]) -> np.ndarray:
    return view.read_from(np.ascontiguousarray(value.data)).transpose(order)


def rearranged(context: Lowering, view: View, order: Sequence[int]) -> View:
    """The same elements, dense in `order`. Readers share one copy, so none may write to it."""
    type_, value = TensorType(view.dtype, view.shape), view.buffer.value
    if value and value.is_constant and is_packable(view):
        stored = type_.with_shape(tuple(view.shape[axis] for axis in order))
        turned = Value(stored, source=functools.partial(_turned, value, view, tuple(order)))
        return constant_view(turned).permuted([list(order).index(axis) for axis in range(type_.rank)])
    while view.buffer in context.unchanging:
        context = context.unchanging[view.buffer]
    result = context.rearrangements.setdefault((view, tuple(order)), temporary(type_, order))
    copy(context, view, result)
    return result


def dense(context: Lowering, view: View, order: Sequence[int]) -> View:
    return view if strides.is_dense(view, order) else rearranged(context, view, order)


def fill_outputs(context: Lowering, graph: Graph) -> None:
    states = set(graph.states.values())
    for position, (value, output) in enumerate(zip(graph.outputs, context.layout.outputs, strict=True)):
        if position not in states:
            context.task = Task.of(value.node) if value.node else None
            copy(context, context.layout[value], output)
