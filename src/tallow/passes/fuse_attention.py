"""Recognises attention: a product, any pointwise ops, a softmax and another product.

Exporters reshape the batch axes between these as they please. The fused op takes the finest division
of the batch that occurs, under which those reshapes, and repeated key heads, need no copy.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tallow.ir.formula import Formula, Term
from tallow.ir.graph import Graph, Node, Op, Value
from tallow.ir.sizes import Dim, Shape
from tallow.ir.types import BOOL, FLOAT32
from tallow.ops.attention import Attention, ZeroRows
from tallow.ops.builder import constant
from tallow.ops.linear import MatMul
from tallow.ops.pointwise import Pointwise
from tallow.ops.reductions import Softmax
from tallow.ops.views import Reshape, Transpose
from tallow.passes.patterns import find, number
from tallow.passes.rewriting import Readers, decline, repeats_nothing, rewrite
from tallow.passes.simplify import simplify

MAX_LINKS = 8  # Between the first product and the softmax.
_WITHOUT_NAN = ("where", ("not", ("eq", "x", "x")), 0, "x")
_TO_FLOAT = Pointwise(Formula.trace(lambda x: x.cast(FLOAT32), [BOOL]))


class Declined(Exception):
    pass


class Side(NamedTuple):
    """An input is `factor * source`, perhaps `swapped`, with its batch reshaped and broadcast to `whole`."""

    source: Value
    batch: Shape
    whole: Shape
    swapped: bool = False
    factor: float = 1.0


def fuse_attention(graph: Graph) -> None:
    softmaxes = [node for node in graph.nodes if isinstance(node.op, Softmax) and not node.op.log]
    if not softmaxes:
        return
    readers = Readers(graph)
    before: dict[Node, list[Node]] = {}
    for softmax in softmaxes:
        if _reaches_product(softmax.output, readers) and (chain := _chain_to(softmax.inputs[0], MAX_LINKS)):
            try:
                last, added = _fuse(chain, softmax, readers)
                before[last] = added
            except Declined as reason:
                decline(softmax, f"attention is not fused here: {reason}")
    if before:
        graph.nodes = [part for node in graph.nodes for part in (*before.get(node, ()), node)]
        simplify(graph)


def _reshapes_batch(node: Node) -> bool:
    if not isinstance(node.op, Reshape):
        return False
    return node.output.rank >= 2 and node.inputs[0].shape[-2:] == node.output.shape[-2:]


def _reaches_product(value: Value, readers: Readers, most: int = 3) -> bool:
    """Tells attention from a classifier, which ends in a softmax."""
    return any(
        isinstance(node.op, MatMul) or (most > 0 and _reaches_product(node.outputs[0], readers, most - 1))
        for node in readers.of[value]
    )


def _chain_to(value: Value, most: int) -> list[Node] | None:
    """A product, and the nodes that lead from it to `value`."""
    node = value.node
    if node is None or isinstance(node.op, MatMul):
        return [node] if node else None
    if most and (isinstance(node.op, Pointwise) or _reshapes_batch(node)):
        for source in node.inputs:
            is_whole = isinstance(node.op, Reshape) or repeats_nothing(source, value)
            if is_whole and (chain := _chain_to(source, most - 1)):
                return [*chain, node]
    return None


def _after(softmax: Node, readers: Readers) -> tuple[list[Node], ZeroRows]:
    """The nodes from the softmax to the product that reads it."""
    value, links = softmax.output, []
    zero_rows: ZeroRows = "none"
    if len(readers.of[value]) == 2 and value not in readers.outputs:
        test, choice = readers.of[value]
        match = find(_WITHOUT_NAN, choice.outputs[0])
        if match and match.x is value and readers.sole(test.outputs[0]) is choice:
            value, links, zero_rows = choice.output, [test, choice], "undefined"
    while (node := readers.sole(value)) and _reshapes_batch(node):
        value = node.output
        links.append(node)
    if node is None:
        raise Declined(f"the softmax's result {readers.why_shared(value)}")
    if not isinstance(node.op, MatMul) or node.inputs[1] is value:
        raise Declined("the softmax's result is not the left side of a product")
    return [*links, node], zero_rows


def _swap(rank: int) -> Transpose:
    return Transpose((*range(rank - 2), rank - 1, rank - 2))


def _side(product: Node, position: int, *, scaled: bool) -> Side:
    value = product.inputs[position]
    side = Side(value, value.shape[:-2], product.output.shape[:-2])
    while node := side.source.node:
        if node.op == _swap(side.source.rank):
            side = side._replace(source=node.inputs[0], swapped=not side.swapped)
        elif _reshapes_batch(node):
            side = side._replace(source=node.inputs[0])
        elif scaled and (scaling := _scaling(side.source)):
            side = side._replace(source=scaling[0], factor=side.factor * scaling[1])
        else:
            break
    return side


def _scaling(value: Value) -> tuple[Value, float] | None:
    """The value that `value` is a constant multiple of, if the factor is too mild to matter for overflow."""
    choices = []
    if match := find(("mul", "a", "b"), value):
        choices = [(match.a, match.b, 1), (match.b, match.a, 1)]
    elif match := find(("div", "a", "b"), value):
        choices = [(match.a, match.b, -1)]
    for x, operand, power in choices:
        if (factor := number(operand)) is not None and 1e-3 < abs(factor) < 1e3:
            return x, factor**power
    return None


def _divided(own: Shape, whole: Shape, finer: Shape) -> Shape | None:
    """A batch that broadcasts to `whole`, where `whole` is reshaped to `finer`. None if no shape does it."""
    if all(size == 1 for size in own):
        return (1,) * len(finer)
    result: list[Dim] = []
    left = list(finer)
    for size, wanted in zip(own, whole, strict=True):
        covered: Dim = 1
        while covered != wanted:
            if not left:
                return None
            covered = covered * left[0]
            result.append(1 if size == 1 else left[0])
            left.pop(0)
    return (*result, *left) if all(size == 1 for size in left) else None


def _check(chain: list[Node], softmax: Node, last: Node, readers: Readers) -> None:
    if softmax.op != Softmax(softmax.output.rank - 1):
        raise Declined("the softmax is not over the last axis")
    for node in chain:
        if readers.sole(node.output) is None:
            raise Declined(f"a result before the softmax {readers.why_shared(node.output)}")
        if node.output.dtype != FLOAT32 or any(x.dtype not in (FLOAT32, BOOL) for x in node.inputs):
            raise Declined("its scores are not all computed in float32")
    if chain[0].inputs[1].is_constant or last.inputs[1].is_constant:
        raise Declined("its keys or values are weights, which are quicker packed")
    if any(a == 1 != b for a, b in zip(last.inputs[0].shape[:-2], last.output.shape, strict=False)):
        raise Declined("its weights are broadcast over the values")


def _finest_batch(sides: list[Side], nodes: list[Node]) -> tuple[Shape, list[Shape]]:
    """The batch of the fused op, and each side's shape in it."""
    candidates = [side.whole for side in sides] + [side.source.shape[:-2] for side in sides[:3]]
    for batch in sorted(candidates, key=len, reverse=True):
        shapes = [own for side in sides if (own := _divided(side.batch, side.whole, batch)) is not None]
        if len(shapes) == len(sides) and _divided(sides[0].whole, sides[0].whole, batch) is not None:
            return batch, shapes
    if not any(isinstance(node.op, Reshape) for node in nodes):  # The same sizes, spelt differently.
        return nodes[-1].output.shape[:-2], [side.batch for side in sides]
    raise Declined("its batch axes are reshaped in a way that masks can't follow")


def _fuse(chain: list[Node], softmax: Node, readers: Readers) -> tuple[Node, list[Node]]:
    """Rewrites the second product. Returns it, with the nodes that must come before it."""
    links, zero_rows = _after(softmax, readers)
    first, last = chain[0], links[-1]
    _check(chain, softmax, last, readers)
    q, k, v = _side(first, 0, scaled=True), _side(first, 1, scaled=True), _side(last, 1, scaled=False)
    factor, rest = q.factor * k.factor, chain
    if len(chain) > 1 and (scaling := _scaling(chain[1].output)) and scaling[0] is first.output:
        factor, rest = factor * scaling[1], chain[1:]
    sides = [q, k._replace(swapped=not k.swapped), v]
    for earlier, node in itertools.pairwise(rest):
        sides += [
            Side(x, x.shape[:-2], node.output.shape[:-2]) for x in node.inputs if x is not earlier.output
        ]
    batch, shapes = _finest_batch(sides, [*chain, *links])
    added: list[Node] = []

    def add(op: Op, inputs: Sequence[Value], shape: Shape) -> Value:
        added.append(Node(op, inputs, [Value(first.output.type.with_shape(shape))], ()))
        return added[-1].output

    inputs = []
    for side, own in zip(sides, shapes, strict=True):
        x = add(_TO_FLOAT, [side.source], side.source.shape) if side.source.dtype == BOOL else side.source
        if side.swapped:
            x = add(_swap(x.rank), [x], (*x.shape[:-2], x.shape[-1], x.shape[-2]))
        shape = (*own, *x.shape[-2:])
        inputs.append(x if shape == x.shape else add(Reshape(shape), [x], shape))
    if factor != 1:
        inputs.append(constant(np.full((1,) * (len(batch) + 2), factor, FLOAT32)))
    op = Attention(_scores(rest, len(inputs) - 3, scaled=factor != 1), None, zero_rows)
    result = add(op, inputs, (*batch, *last.output.shape[-2:]))
    rewrite(added[-1], op, inputs, [*chain, softmax, *links])
    rewrite(last, Reshape(last.output.shape), [result])
    return last, added


def _scores(chain: list[Node], operands: int, *, scaled: bool) -> Formula:
    """The chain as a formula of the product, the chain's other inputs in order, and a factor if `scaled`."""

    def scores(x: Term, *terms: Term) -> Term:
        x, others = x * terms[-1] if scaled else x, iter(terms)
        for earlier, node in itertools.pairwise(chain):
            if isinstance(node.op, Pointwise):
                inputs = [
                    x if each is earlier.output else next(others).cast(each.dtype) for each in node.inputs
                ]
                x = node.op.formula.inline(*inputs)
        return x

    return Formula.trace(scores, [FLOAT32] * (1 + operands))
