"""Attention as one op, so that its scores never reach memory."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from tallow.ir.formula import Formula, where
from tallow.ir.graph import Value
from tallow.ir.guards import SizeFacts, equal
from tallow.ir.sizes import Dim, product
from tallow.ir.types import INT32, TensorType
from tallow.ops.builder import GraphBuilder
from tallow.ops.compose.arithmetic import along, swap_last
from tallow.ops.compose.slicing import arange
from tallow.ops.composite import Composite
from tallow.ops.linear import MatMul
from tallow.ops.pointwise import Pointwise, common_shape
from tallow.ops.reductions import Reduce, Softmax

# What becomes of NaN from the softmax. With "masked", a query whose scores are all -inf gives zeros. With
# "undefined", every NaN weight becomes zero, and so still passes on a NaN among the values.
ZeroRows = Literal["none", "masked", "undefined"]


class Attention(Composite):
    """`softmax(scores(q @ k.T, *operands)) @ v`, on inputs of one rank and dtype whose batches broadcast.

    q is [*batch, queries, depth], k is [*batch, keys, depth] and v is [*batch, keys, width]. Operands,
    such as the scale and masks, broadcast to [*batch, queries, keys]. With a `diagonal`, query i sees
    no key beyond i + diagonal.
    """

    scores: Formula
    diagonal: Dim | None = None
    zero_rows: ZeroRows = "none"

    def infer(
        self, facts: SizeFacts, q: TensorType, k: TensorType, v: TensorType, *operands: TensorType
    ) -> TensorType:
        if any(x.dtype != q.dtype for x in (k, v, *operands)):
            raise facts.error(f"can't attend from {q} to {k} and {v}", "cast them to one dtype")
        cause = "the queries {} and the keys {} differ in their last size"
        facts.require(equal(q.shape[-1], k.shape[-1]), cause, q.shape, k.shape)
        cause = "the keys {} and the values {} differ in length"
        facts.require(equal(k.shape[-2], v.shape[-2]), cause, k.shape, v.shape)
        plane = q.shape[-2], k.shape[-2]
        for operand in operands:
            for size, wanted in zip(operand.shape[-2:], plane, strict=True):
                cause = "the mask {} does not fit {} queries and {} keys"
                facts.require(equal(size, 1 if size == 1 else wanted), cause, operand.shape, *plane)
        batch = common_shape(facts, [x.shape[:-2] for x in (q, k, v, *operands)])
        return q.with_shape((*batch, q.shape[-2], v.shape[-1]))

    def reference(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, *operands: np.ndarray) -> np.ndarray:
        scores = self.scores.evaluate(MatMul().reference(q, k.swapaxes(-1, -2)), *operands)
        if isinstance(self.diagonal, int):
            scores = np.where(np.tri(q.shape[-2], k.shape[-2], self.diagonal, bool), scores, -np.inf)
        weights = Softmax(-1).reference(scores)
        if self.zero_rows == "undefined":
            weights = np.where(np.isnan(weights), 0, weights)
        y = MatMul().reference(weights, v)
        return np.where(np.isneginf(scores).all(-1, keepdims=True), 0, y) if self.zero_rows == "masked" else y

    def flops(self, output: TensorType, q: TensorType, k: TensorType, *others: TensorType) -> Dim:
        return product(output.shape[:-1]) * k.shape[-2] * (2 * q.shape[-1] + 2 * output.shape[-1] + 5)

    def decompose(self, g: GraphBuilder, q: Value, k: Value, v: Value, *operands: Value) -> Value:
        scores = self.masked_scores(g, q, k, *operands)
        if self.zero_rows == "masked":
            return _zero_where_masked(g, g.apply(MatMul(), g.apply(Softmax(q.rank - 1), scores), v), scores)
        return g.apply(MatMul(), self.weights(g, scores), v)

    def masked_scores(self, g: GraphBuilder, q: Value, k: Value, *operands: Value) -> Value:
        scores = g.apply(Pointwise(self.scores), g.apply(MatMul(), q, swap_last(g, k)), *operands)
        if self.diagonal is None:
            return scores
        last_seen = along(g, arange(g, q.shape[-2], self.diagonal, dtype=INT32), q.rank - 2, q.rank)
        keys = along(g, arange(g, k.shape[-2], dtype=INT32), q.rank - 1, q.rank)
        return g.pointwise(lambda x, key, last: where(key <= last, x, -math.inf), scores, keys, last_seen)

    def weights(self, g: GraphBuilder, scores: Value) -> Value:
        weights = g.apply(Softmax(scores.rank - 1), scores)
        if self.zero_rows == "masked":
            return _zero_where_masked(g, weights, scores)
        if self.zero_rows == "undefined":
            return g.pointwise(lambda x: where(x.equals(x), x, 0), weights)
        return weights


def _zero_where_masked(g: GraphBuilder, rows: Value, scores: Value) -> Value:
    peak = g.apply(Reduce("max", (scores.rank - 1,)), scores)
    return g.pointwise(lambda x, peak: where(peak.equals(-math.inf), 0, x), rows, peak)
