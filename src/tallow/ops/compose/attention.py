"""Attention layers over [*batch, heads, length, size], and rotary position embeddings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from tallow.ir.formula import Formula, Term, scalar, where
from tallow.ir.graph import Value
from tallow.ir.guards import equal
from tallow.ir.sizes import Dim
from tallow.ir.types import BOOL, FLOAT32
from tallow.ops.attention import Attention
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose.arithmetic import broadcast_to
from tallow.ops.rotary import Rotate


def split_heads(g: GraphBuilder, x: Value, heads: Dim) -> Value:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    batch, length, hidden = x.shape
    g.facts.require(equal(hidden % heads, 0), "{} does not divide into {} heads", x.shape, heads)
    return g.transpose(g.reshape(x, (batch, length, heads, hidden // heads)), (0, 2, 1, 3))


def join_heads(g: GraphBuilder, x: Value) -> Value:
    batch, heads, length, size = x.shape
    return g.reshape(g.transpose(x, (0, 2, 1, 3)), (batch, length, heads * size))


def attention(
    g: GraphBuilder,
    q: Value,
    k: Value,
    v: Value,
    masks: Sequence[Value] = (),
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    diagonal: Dim | None = None,
    result: Literal["output", "scores", "weights"] = "output",
) -> Value:
    """Scaled dot-product attention. Where k and v have fewer heads, each serves a run of q's heads.

    A bool mask is true where a query sees a key, and a float mask is added to the scores. With a
    `diagonal`, query i sees no key beyond i + diagonal. A query that sees no key gives zeros.
    """
    if min(q.rank, k.rank, v.rank) < 2 or q.dtype.kind != "f":
        remedy = "give floats of shape [..., length, size]"
        raise g.facts.error(f"can't attend from {q.type} to {k.type} and {v.type}", remedy)
    if scale is None:
        scale = 1 / math.sqrt(max(g.facts.concrete(q.shape[-1]), 1))
    numbers = [constant(x, q.dtype) for x in ((scale / softcap, softcap) if softcap else (scale,))]
    hides = [mask.dtype == BOOL for mask in masks]

    def scores(x: Term, factor: Term, *others: Term) -> Term:
        x = scalar("tanh", x * factor) * others[0] if softcap else x * factor
        for mask, is_bool in zip(others[bool(softcap) :], hides, strict=True):
            x = where(mask.equals(0), -math.inf, x) if is_bool else x + mask
        return x

    inputs = [q, k, v, *numbers, *(g.cast(mask, q.dtype) for mask in masks)]
    rank = max(x.rank for x in inputs)
    inputs = [g.with_rank(x, rank) for x in inputs]
    grouped = _grouped_heads(g, inputs)
    q, k, v, *operands = _aligned(g, grouped or inputs)
    op = Attention(Formula.trace(scores, [q.dtype] * (1 + len(operands))), diagonal, "masked")
    op.infer(g.facts, *(x.type for x in (q, k, v, *operands)))
    if result != "output":
        y = op.masked_scores(g, q, k, *operands)
        y = op.weights(g, y) if result == "weights" else y
    elif q.dtype == FLOAT32:
        y = g.apply(op, q, k, v, *operands)
    else:
        y = op.decompose(g, q, k, v, *operands)
    return g.reshape(y, (*y.shape[:-4], inputs[0].shape[-3], *y.shape[-2:])) if grouped else y


def _grouped_heads(g: GraphBuilder, inputs: list[Value]) -> list[Value] | None:
    """The inputs with their heads as [groups, heads of a group], if k has more than one but fewer than q."""
    if inputs[0].rank < 3:
        return None
    heads, groups = inputs[0].shape[-3], inputs[1].shape[-3]
    if 1 in (heads, groups) or g.facts.decide(equal(heads, groups), guess=True):
        return None
    g.facts.require(equal(heads % groups, 0), "{} query heads can't share {} key heads", heads, groups)
    result = []
    for position, x in enumerate(inputs):
        shared = position in (1, 2) or g.facts.decide(equal(x.shape[-3], 1), guess=False)
        split = (x.shape[-3], 1) if shared else (groups, heads // groups)
        result.append(g.reshape(x, (*x.shape[:-3], *split, *x.shape[-2:])))
    return result


def _aligned(g: GraphBuilder, inputs: list[Value]) -> list[Value]:
    """The inputs with a literal 1 wherever they repeat."""
    plane = inputs[0].shape[-2], inputs[1].shape[-2]
    planes = [x.shape[-2:] for x in inputs[:3]] + [g.aligned([x.shape[-2:], plane])[0] for x in inputs[3:]]
    batches = g.aligned([x.shape[:-2] for x in inputs])
    return [g.reshape(x, batch + last) for x, batch, last in zip(inputs, batches, planes, strict=True)]


def rotate(g: GraphBuilder, x: Value, cos: Value, sin: Value, *, interleaved: bool = False) -> Value:
    """Turns pairs of x's first `2 * cos.shape[-1]` features: neighbours, or else one from each half."""
    shape = (*x.shape[:-1], cos.shape[-1])
    op, tables = Rotate(interleaved), [broadcast_to(g, table, shape) for table in (cos, sin)]
    return (
        g.apply(op, x, *tables)
        if {x.dtype, cos.dtype, sin.dtype} == {FLOAT32}
        else op.decompose(g, x, *tables)
    )
