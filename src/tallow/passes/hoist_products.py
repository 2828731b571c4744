"""Moves a 1x1 convolution, or a product with weights, up the graph to where it is less work.

It commutes with resizing, so it can run before an upsampling. Over joined channels it is a sum of products,
each of which may move on. If it comes to another convolution or product, the two may become one.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tallow.ir.formula import Formula, Term
from tallow.ir.graph import Graph, Node, Op, Value
from tallow.ir.sizes import Shape, evaluator, is_static, product, static
from tallow.ir.types import FLOAT32, replaced
from tallow.ops.builder import MAX_FOLDED_FLOPS, Deferred
from tallow.ops.host import Table
from tallow.ops.linear import MatMul, Resample
from tallow.ops.movement import Concat, Gather, Repeat
from tallow.ops.pointwise import Pointwise
from tallow.ops.views import Reshape, Slice, Transpose
from tallow.ops.windows import Conv
from tallow.passes.patterns import find
from tallow.passes.rewriting import Readers, axis_before, decline, rewrite

STORE_COST = 16  # Of writing an element and reading it again, in multiplications.
MAX_VISITS, MAX_DEPTH = 100, 24  # Of one product's search, and of the folding that gives its weights.
MAX_WEIGHT = 1e12  # Beyond this or its inverse, a product of weights could overflow or vanish.
# Open sizes are tried at these, so that no call's sizes bear on the plan.
TRIAL_SIZES = 256, 4096
_ADD = Pointwise(Formula.trace(Term.__add__, [FLOAT32, FLOAT32]))


class Way(NamedTuple):
    """A way to multiply a value's channels by a matrix of [channels, outputs]."""

    saving: float  # In multiplications at each position, against doing it where the value is.
    build: Callable[[Value], Value]  # From the matrix to the result.
    merges: bool = False  # Whether the value is a product, which this takes the place of.


def hoist_products(graph: Graph) -> None:
    readers, nodes = Readers(graph), []
    trials = [evaluator(dict.fromkeys(graph.facts.hints, size)) for size in TRIAL_SIZES]
    for node in graph.nodes:
        if _is_linear(node) and _is_per_position(node):
            search, axis = _Search(node, readers, trials), _channel_axis(node)
            if (way := search.way(node.inputs[0], axis, is_sole=True)) and way.saving > 0:
                way.build(_matrix(node))
                *added, last = search.added
                rewrite(node, last.op, last.inputs)
                for later in (*added, node):
                    for x in dict.fromkeys(later.inputs):
                        readers.of[x].append(later)
                nodes += added
            elif search.obstacle:
                decline(node, search.obstacle)
        nodes.append(node)
    graph.nodes = nodes


def _is_linear(node: Node) -> bool:
    if not isinstance(node.op, Conv | MatMul) or node.output.dtype != FLOAT32:
        return False
    weight = node.inputs[1]
    is_one_matrix = node.op.groups == 1 if isinstance(node.op, Conv) else product(weight.shape[:-2]) == 1
    return is_one_matrix and weight.is_constant and weight.type.size != 0


def _is_per_position(node: Node) -> bool:
    return isinstance(node.op, MatMul) or (
        node.op == _plain_conv(node.output.rank) and product(node.inputs[1].shape[2:]) == 1
    )


def _plain_conv(rank: int) -> Conv:
    ones, zeros = (1,) * (rank - 2), (0,) * (rank - 2)
    return Conv(ones, ones, zeros, zeros)


def _channel_axis(node: Node) -> int:
    return 1 if isinstance(node.op, Conv) else node.output.rank - 1


def _folded(op: Op, shape: Shape, *constants: Value) -> Value:
    return Value(constants[0].type.with_shape(shape), constants[0].name, Deferred(op, constants))


def _reshaped(weight: Value, *shape: int) -> Value:
    return _folded(Reshape(shape), shape, weight)


def _transposed(matrix: Value) -> Value:
    return _folded(Transpose((1, 0)), matrix.shape[::-1], matrix)


def _times(a: Value, b: Value) -> Value:
    return _folded(MatMul(), (a.shape[0], b.shape[1]), a, b)  # Summed in float64.


def _matrix(node: Node) -> Value:
    """The weights as [depth, outputs]."""
    weight, shape = node.inputs[1], static(node.inputs[1].shape)
    if isinstance(node.op, Conv):
        return _transposed(_reshaped(weight, shape[0], math.prod(shape[1:])))
    return _reshaped(weight, *shape[-2:])


def _resizes(node: Node, axis: int) -> bool:
    """Whether `node` only mixes or repeats positions, alike in every channel."""
    if isinstance(node.op, Gather):
        source = node.inputs[1].node
        is_fixed = node.inputs[1].is_constant or (source is not None and isinstance(source.op, Table))
        return is_fixed and node.inputs[1].rank == 1 and node.op.axis != axis
    if isinstance(node.op, Repeat):
        return node.op.factors[axis] == 1
    return isinstance(node.op, Resample) and node.op.axis != axis


def _is_moderate(weight: Value) -> bool:
    return bool(1 / MAX_WEIGHT < np.abs(weight.data).max() < MAX_WEIGHT)


class _Search:
    def __init__(self, node: Node, readers: Readers, trials: list[Callable]) -> None:
        self.node, self.readers, self.trials = node, readers, trials
        (self.outputs,) = static([node.output.shape[_channel_axis(node)]])
        self.added: list[Node] = []
        self.visits, self.obstacle = 0, ""

    def way(self, x: Value, axis: int, *, is_sole: bool) -> Way | None:
        """`is_sole` says that nothing between `x` and the product has another reader."""
        self.visits += 1
        node, is_sole = x.node, is_sole and self.readers.sole(x) is not None
        if node is None or self.visits > MAX_VISITS or not is_static([x.shape[axis]]):
            return None
        if isinstance(node.op, Reshape | Transpose):
            before = axis_before(node, axis)
            way = None if before is None else self.way(node.inputs[0], before, is_sole=is_sole)
            return way and self._followed_by(way, node, axis)
        if node.op == Concat(axis):
            return self._by_parts(node, axis, is_sole)
        if match := find(("add", "a", "b"), x):
            return self._before_bias(node, [match.a, match.b], axis, is_sole)
        if _is_linear(node) and axis == _channel_axis(node):
            return self._merged(node, is_sole)
        if _resizes(node, axis) and not node.inputs[0].is_constant:
            return self._before_resize(node, axis, is_sole)
        return None

    def _add(self, op: Op, like: Node, axis: int, *inputs: Value) -> Value:
        """Adds a node that does for the product's channels what `like` does."""
        type_ = like.output.type.with_shape(replaced(like.output.shape, axis, self.outputs))
        return self._add_shaped(op, type_.shape, like, *inputs)

    def _add_shaped(self, op: Op, shape: Shape, owner: Node, *inputs: Value) -> Value:
        self.added.append(Node(op, inputs, [Value(inputs[0].type.with_shape(shape))], owner.origins))
        return self.added[-1].output

    def _followed_by(self, way: Way, node: Node, axis: int) -> Way:
        shape = replaced(node.output.shape, axis, self.outputs)
        op = Reshape(shape) if isinstance(node.op, Reshape) else node.op
        return way._replace(build=lambda w: self._add(op, node, axis, way.build(w), *node.inputs[1:]))

    def _multiply(self, x: Value, axis: int, matrix: Value) -> Value:
        """The product where `x` is."""
        rank, shape, owner = x.rank, replaced(x.shape, axis, self.outputs), self.node
        depth, outputs = static(matrix.shape)
        if axis == 1 and rank > 2:
            weight = _reshaped(_transposed(matrix), outputs, depth, *[1] * (rank - 2))
            return self._add_shaped(_plain_conv(rank), shape, owner, x, weight)
        order = tuple({axis: rank - 1, rank - 1: axis}.get(at, at) for at in range(rank))  # Its own inverse.
        if axis != rank - 1:
            turned = self._add_shaped(Transpose(order), tuple(x.shape[at] for at in order), owner, x)
            return self._add_shaped(Transpose(order), shape, owner, self._multiply(turned, rank - 1, matrix))
        return self._add_shaped(
            MatMul(), shape, owner, x, _reshaped(matrix, *[1] * (rank - 2), depth, outputs)
        )

    def _before_resize(self, node: Node, axis: int, is_sole: bool) -> Way | None:
        x, (channels,) = node.inputs[0], static([node.output.shape[axis]])
        changed = [pair for pair in zip(x.shape, node.output.shape, strict=True) if pair[0] != pair[1]]
        try:
            share = max(math.prod(at(old) / at(new) for old, new in changed) for at in self.trials)
        except (ArithmeticError, LookupError, ValueError):  # No real call has such sizes.
            return None
        way = self.way(x, axis, is_sole=is_sole)
        if way is None or way.saving <= 0:
            way = Way(0, functools.partial(self._multiply, x, axis))
        saving = share * way.saving + (1 - share) * channels * self.outputs
        # A resize has no epilogue, so its result is stored once more than the product's was.
        saving += STORE_COST * (channels * is_sole - (1 + share) * self.outputs)
        if share < 1:
            self.obstacle = "it runs after the upsampling before it: the other order would save nothing"
        return self._followed_by(Way(saving, way.build), node, axis)

    def _before_bias(self, node: Node, terms: list[Value], axis: int, is_sole: bool) -> Way | None:
        x, bias = sorted(terms, key=lambda value: value.is_constant)
        (channels,) = static([node.output.shape[axis]])
        if not bias.is_constant or bias.shape != replaced((1,) * x.rank, axis, channels):
            return None
        # Only after a product, which has rounded already. Elsewhere the sum may cancel exactly.
        way = self.way(x, axis, is_sole=is_sole) if x.shape == node.output.shape else None
        if way is None or not way.merges or not np.isfinite(bias.data).all():
            return None

        def build(matrix: Value) -> Value:
            shape = replaced((1,) * x.rank, axis, self.outputs)
            shift = _reshaped(_times(_reshaped(bias, 1, channels), matrix), *static(shape))
            return self._add(_ADD, node, axis, way.build(matrix), shift)

        return way._replace(build=build)

    def _merged(self, node: Node, is_sole: bool) -> Way | None:
        (x, weight), first = node.inputs, _matrix(node)
        depth, channels = static(first.shape)
        saving = (depth + self.outputs) * channels - depth * self.outputs
        if saving < 0:  # Two factors of low rank, which are smaller than their product.
            return None
        is_deep = isinstance(weight.source, Deferred) and weight.source.depth > MAX_DEPTH
        if not is_sole:
            reason = "what lies between them has other readers"
        elif is_deep or 2 * depth * channels * self.outputs > MAX_FOLDED_FLOPS:
            reason = "multiplying their weights would take too long"
        elif not (_is_moderate(weight) and _is_moderate(self.node.inputs[1])):
            reason = "the product of their weights could overflow or vanish"
        else:

            def build(matrix: Value) -> Value:
                both, axis = _times(first, matrix), _channel_axis(node)
                if isinstance(node.op, Conv):
                    both = _reshaped(_transposed(both), self.outputs, *static(weight.shape[1:]))
                else:
                    both = _reshaped(both, *static(weight.shape[:-1]), self.outputs)
                result = self._add(node.op, node, axis, x, both)
                self.added[-1].origins = tuple(dict.fromkeys(node.origins + self.node.origins))
                return result

            return Way(saving + STORE_COST * channels, build, merges=True)
        self.obstacle = f"it is not merged with the product before it: {reason}"
        return None

    def _by_parts(self, node: Node, axis: int, is_sole: bool) -> Way | None:
        parts, cost = node.inputs, STORE_COST * self.outputs  # Of one more term.
        if not is_static(part.shape[axis] for part in parts):
            return None
        ways = [self.way(part, axis, is_sole=is_sole and parts.count(part) == 1) for part in parts]
        moved = {at: way for at, way in enumerate(ways) if way and way.saving > cost}
        staying = [at for at in range(len(parts)) if at not in moved]
        widths = static(part.shape[axis] for part in parts)
        starts, left = [0, *itertools.accumulate(widths)], sum(widths[at] for at in staying)

        def build(matrix: Value) -> Value:
            def rows(at: int) -> Value:
                shape = widths[at], self.outputs
                return _folded(Slice((starts[at], 0), shape, (1, 1)), shape, matrix)

            terms = [way.build(rows(at)) for at, way in moved.items()]
            if staying:
                rest, shape = [parts[at] for at in staying], replaced(parts[staying[0]].shape, axis, left)
                x = self._add_shaped(node.op, shape, node, *rest) if rest[1:] else rest[0]
                weight = _folded(Concat(0), (left, self.outputs), *map(rows, staying))
                terms.append(self._multiply(x, axis, weight))
            fitted = [self._with_ones_of(node.output.shape, term, axis) for term in terms]
            return functools.reduce(lambda a, b: self._add(_ADD, node, axis, a, b), fitted)

        saving = sum(way.saving for way in moved.values()) - cost * (len(moved) - (not staying))
        return Way(saving, build) if moved and len(parts) > 1 else None

    def _with_ones_of(self, whole: Shape, term: Value, axis: int) -> Value:
        """A size that must be 1 may be a symbol in one part, and to a pointwise op only a literal is 1."""
        pairs = enumerate(zip(term.shape, whole, strict=True))
        shape = tuple(b if at != axis and 1 in (a, b) else a for at, (a, b) in pairs)
        return term if shape == term.shape else self._add_shaped(Reshape(shape), shape, self.node, term)
