"""Classification losses, which models use to score labels."""

from __future__ import annotations

from typing import Literal

from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.importers.indexing import in_range
from tallow.frontends.onnx.registry import importer
from tallow.ir.formula import where
from tallow.ir.graph import Value
from tallow.ir.types import INT64
from tallow.ops.builder import constant
from tallow.ops.compose.arithmetic import elementwise, reduce
from tallow.ops.compose.indexing import gather_elements, require_shape
from tallow.ops.compose.slicing import full, take
from tallow.ops.reductions import Softmax


@importer("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(
    g: ImportContext,
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Literal["none", "sum", "mean"] = "mean",
) -> tuple[Value, Value]:
    batch, classes, *space = scores.shape
    require_shape(g, labels, (batch, *space), "the labels")
    if g.step.origin.kind == "SoftmaxCrossEntropyLoss":
        scores = g.apply(Softmax(1, log=True), scores)
    labels, ignored = g.cast(labels, INT64), constant(False)
    if ignore_index is not None:
        ignored = elementwise(g, "eq", labels, constant(ignore_index, INT64))
    labels = in_range(
        g, g.pointwise(lambda ignored, label: where(ignored, 0, label), ignored, labels), classes
    )
    weights = weights or full(g, (classes,), 1, scores.dtype)
    require_shape(g, weights, (classes,), "the weights")
    weight = g.pointwise(lambda ignored, w: where(ignored, 0, w), ignored, take(g, weights, labels, 0))
    chosen = g.reshape(gather_elements(g, scores, g.reshape(labels, (batch, 1, *space)), 1), labels.shape)
    losses = g.pointwise(lambda ignored, x, w: where(ignored, 0, -x * w), ignored, chosen, weight)
    if reduction == "none":
        return losses, scores
    total, count = (reduce(g, "sum", each, range(each.rank), keep=False) for each in (losses, weight))
    return total if reduction == "sum" else elementwise(g, "div", total, count), scores
