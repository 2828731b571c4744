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

MOST_LINKS = 8  # Between the first product and the softmax.
_WITHOUT_NAN = ("where", ("not", ("eq", "x", "x")), 0, "x")
_TO_FLOAT = Pointwise(Formula.trace(lambda x: x.cast(FLOAT32), [BOOL]))


class Declined(Exception):
    pass


class Side(NamedTuple):
    """A factor of a product is `factor * source`, reshaped to `batch` and perhaps `swapped`."""

    source: Value
    batch: Shape
    swapped: bool
    factor: float


def fuse_attention(graph: Graph) -> None:
    softmaxes = [node for node in graph.nodes if isinstance(node.op, Softmax) and not node.op.log]
    if not softmaxes:
        return
    readers = Readers(graph)
    before: dict[Node, list[Node]] = {}
    for softmax in softmaxes:
        if chain := _chain_to(softmax.inputs[0], MOST_LINKS):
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


def _chain_to(value: Value, most: int) -> list[Node] | None:
    """A product, and the nodes that lead from it to `value`."""
    node = value.node
    if node is None or isinstance(node.op, MatMul):
        return node and [node]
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


def _side(value: Value, *, scaled: bool) -> Side:
    side = Side(value, value.shape[:-2], False, 1.0)
    while node := side.source.node:
        rank, source = side.source.rank, node.inputs[0] if node.inputs else side.source
        if node.op == Transpose((*range(rank - 2), rank - 1, rank - 2)):
            side = side._replace(source=source, swapped=not side.swapped)
        elif _reshapes_batch(node):
            side = side._replace(source=source)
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


def _fuse(chain: list[Node], softmax: Node, readers: Readers) -> tuple[Node, list[Node]]:
    """Rewrites the second product. Returns it, with the nodes that must come before it."""
    assert isinstance(softmax.op, Softmax)
    if softmax.op.axis != softmax.output.rank - 1:
        raise Declined("the softmax is not over the last axis")
    for node in chain:
        if readers.sole(node.output) is None:
            raise Declined(f"a result before the softmax {readers.why_shared(node.output)}")
        if node.output.dtype != FLOAT32 or any(x.dtype not in (FLOAT32, BOOL) for x in node.inputs):
            raise Declined("its scores are not all computed in float32")
    links, zero_rows = _after(softmax, readers)
    first, last = chain[0], links[-1]
    if first.inputs[1].is_constant or last.inputs[1].is_constant:
        raise Declined("its keys or values are weights, which are quicker packed")
    q, k = (_side(x, scaled=True) for x in first.inputs)
    v = _side(last.inputs[1], scaled=False)
    if any(a == 1 != b for a, b in zip(last.inputs[0].shape[:-2], last.output.shape, strict=False)):
        raise Declined("its weights are broadcast over the values")
    operands = [
        (x, node.output.shape[:-2])
        for earlier, node in itertools.pairwise(chain)
        for x in node.inputs
        if x is not earlier.output
    ]
    wholes = [first.output.shape[:-2]] * 2 + [last.output.shape[:-2]] + [whole for _, whole in operands]
    owns = [q.batch, k.batch, v.batch, *(x.shape[:-2] for x, _ in operands)]
    for batch in sorted([*wholes, *(side.source.shape[:-2] for side in (q, k, v))], key=len, reverse=True):
        batches = [_divided(own, whole, batch) for own, whole in zip(owns, wholes, strict=True)]
        if None not in batches and _divided(wholes[0], wholes[0], batch) is not None:
            break
    else:
        raise Declined("its batch axes are reshaped in a way that masks can't follow")

    added: list[Node] = []

    def add(op: Op, inputs: Sequence[Value], shape: Shape) -> Value:
        added.append(Node(op, inputs, [Value(first.output.type.with_shape(shape))], ()))
        return added[-1].output

    inputs = []
    sources = [side.source for side in (q, k, v)] + [x for x, _ in operands]
    swaps = [q.swapped, not k.swapped, v.swapped] + [False] * len(operands)
    for x, own, swap in zip(sources, batches, swaps, strict=True):
        if x.dtype == BOOL:
            x = add(_TO_FLOAT, [x], x.shape)
        if swap:
            order = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
            x = add(Transpose(order), [x], tuple(x.shape[axis] for axis in order))
        shape = (*(own or ()), *x.shape[-2:])
        inputs.append(x if shape == x.shape else add(Reshape(shape), [x], shape))
    factor = q.factor * k.factor
    if factor != 1:
        inputs.append(constant(np.full((1,) * (len(batch) + 2), factor, FLOAT32)))
    op = Attention(_scores(chain, len(inputs) - 3, scaled=factor != 1), None, zero_rows)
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
