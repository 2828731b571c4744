"""Turns convolutions whose shape suits no kernel into ones that do."""

from __future__ import annotations

import dataclasses
import functools

from tallow.ir.graph import Graph, Node, Value
from tallow.ir.sizes import static
from tallow.ir.types import FLOAT32, replaced
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose.arithmetic import add
from tallow.ops.movement import Pad
from tallow.ops.windows import Conv
from tallow.passes.rewriting import replace_nodes

FEW_CHANNELS = 4
MAX_PLANES = 11  # That the kernel for first layers takes.
WIDEST_DEPTHWISE = 128  # Its kernel is unrolled along the last axis.
MAX_PIECES = 64  # Each is a step.


def recast_convolutions(graph: Graph) -> None:
    def build(g: GraphBuilder, node: Node) -> list[Value] | None:
        assert isinstance(node.op, Conv)
        result = _recast(g, node.op, *node.inputs)
        return None if result is None else [g.reshape(result, node.output.shape)]

    replace_nodes(graph, lambda node: isinstance(node.op, Conv), build)


def _recast(g: GraphBuilder, op: Conv, x: Value, weight: Value) -> Value | None:
    outputs, depth, *window = static(weight.shape)
    if x.dtype != FLOAT32 or not outputs * depth:
        return None
    is_depthwise = op.groups == outputs > 1 and depth == 1
    if is_depthwise and WIDEST_DEPTHWISE < window[-1] <= MAX_PIECES * WIDEST_DEPTHWISE:
        return _in_pieces(g, op, x, weight)
    if op.groups > 1 or depth > FEW_CHANNELS:
        return None
    is_whole = window[-1] == x.shape[-1] and op.before[-1] == op.after[-1] == 0
    if len(window) > 1 and window[-1] > FEW_CHANNELS and is_whole:
        return _width_as_channels(g, op, x, weight)
    is_thin_volume = len(window) == 3 and depth * window[0] <= MAX_PLANES
    return _layers_as_channels(g, op, x, weight) if is_thin_volume else None


def _on_axes(op: Conv, kept: slice) -> Conv:
    return Conv(op.strides[kept], op.dilations[kept], op.before[kept], op.after[kept])


def _padded(g: GraphBuilder, op: Conv, x: Value, axis: int) -> Value:
    before, after = (replaced((0,) * x.rank, axis, side[axis - 2]) for side in (op.before, op.after))
    if before[axis] == after[axis] == 0:
        return x
    return g.apply(Pad(before, after), x, g.with_rank(constant(0, x.dtype), x.rank))


def _width_as_channels(g: GraphBuilder, op: Conv, x: Value, weight: Value) -> Value:
    """For a window as wide as its input, as over the embeddings of a text, whose rows are single pixels."""

    def folded(y: Value) -> Value:
        y = g.transpose(y, (0, 1, y.rank - 1, *range(2, y.rank - 1)))
        return g.reshape(y, (y.shape[0], y.shape[1] * y.shape[2], *y.shape[3:]))

    return g.apply(_on_axes(op, slice(-1)), folded(x), folded(weight))


def _layers_as_channels(g: GraphBuilder, op: Conv, x: Value, weight: Value) -> Value:
    """A volume's first layer, as pictures that each hold the layers which one layer of the result meets."""
    outputs, depth, taps, *window = static(weight.shape)
    x, stride, dilation = _padded(g, op, x, 2), op.strides[0], op.dilations[0]
    batch, layers = x.shape[0], (x.shape[2] - (taps - 1) * dilation - 1) // stride + 1
    x = g.transpose(x, (0, 2, 1, 3, 4))
    x = g.concat([g.slice(x, 1, tap * dilation, layers, stride) for tap in range(taps)], 2)
    weight = g.reshape(g.transpose(weight, (0, 2, 1, 3, 4)), (outputs, taps * depth, *window))
    y = g.apply(_on_axes(op, slice(1, None)), g.reshape(x, (batch * layers, *x.shape[2:])), weight)
    return g.transpose(g.reshape(y, (batch, layers, *y.shape[1:])), (0, 2, 1, 3, 4))


def _in_pieces(g: GraphBuilder, op: Conv, x: Value, weight: Value) -> Value:
    """The sum over equal parts of a wide window."""
    last, (width,), step = x.rank - 1, static(weight.shape[-1:]), op.dilations[-1]
    x, count = _padded(g, op, x, last), -(-width // WIDEST_DEPTHWISE)
    plain = dataclasses.replace(op, before=(*op.before[:-1], 0), after=(*op.after[:-1], 0))
    parts = []
    for index in range(count):
        start, stop = (width * at // count for at in (index, index + 1))
        seen = g.slice(x, last, start * step, x.shape[-1] - (width - stop + start) * step)
        parts.append(g.apply(plain, seen, g.slice(weight, last, start, stop - start)))
    return functools.reduce(functools.partial(add, g), parts)
