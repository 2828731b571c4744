"""Linear and logistic regression."""

from __future__ import annotations

import numpy as np

from tallow.frontends.common.importers import NO_FLOATS, NO_INTS, FloatArray, IntArray, Strings
from tallow.frontends.common.lowering import ImportContext, Inline
from tallow.frontends.onnx.importers.ml_shared import (
    Transform,
    as_rows,
    best_label,
    both_classes,
    label_above,
    matrix,
    transformed,
    with_named_labels,
)
from tallow.frontends.onnx.registry import ML, importer
from tallow.ir.graph import Value
from tallow.ir.guards import equal
from tallow.ir.types import FLOAT32
from tallow.ops.builder import constant
from tallow.ops.compose.arithmetic import add, matmul


def linear(g: ImportContext, x: Value, weights: np.ndarray, intercepts: np.ndarray) -> Value:
    """`weights` has a row for each column of the result."""
    if len(intercepts) not in (0, len(weights)):
        raise g.invalid(f"it has {len(intercepts):,} intercepts for {len(weights):,} rows of coefficients")
    features = weights.shape[1]
    g.facts.require(equal(x.shape[1], features), "it takes {} features, and is given {}", features, x.shape)
    y = matmul(g, x, g.transpose(constant(weights, FLOAT32), (1, 0)))
    return add(g, y, constant(intercepts, FLOAT32) if len(intercepts) else None)


@importer("LinearRegressor", domain=ML)
def linear_regressor(
    g: ImportContext,
    x: Value,
    *,
    coefficients: FloatArray,
    intercepts: FloatArray = NO_FLOATS,
    post_transform: Transform = "NONE",
    targets: int = 1,
) -> Value:
    scores = linear(g, as_rows(g, x), matrix(g, "coefficients", coefficients, targets), intercepts)
    return transformed(g, scores, post_transform)


@importer("LinearClassifier", domain=ML)
def linear_classifier(
    g: ImportContext,
    x: Value,
    *,
    coefficients: FloatArray,
    classlabels_ints: IntArray = NO_INTS,
    classlabels_strings: Strings = (),
    intercepts: FloatArray = NO_FLOATS,
    multi_class: int = 0,
    post_transform: Transform = "NONE",
) -> tuple[Value, Value] | Inline:
    """`multi_class` only says how the model was trained."""
    if named := with_named_labels(g, "classlabels_ints"):
        return named
    x, labels = as_rows(g, x), classlabels_ints
    count = len(intercepts) or len(coefficients) // max(g.facts.concrete(x.shape[1]), 1)
    if count != len(labels) and (count, len(labels)) != (1, 2):
        raise g.invalid(f"it has {count:,} rows of coefficients for {len(labels):,} classes")
    scores = linear(g, x, matrix(g, "coefficients", coefficients, count), intercepts)
    if count == len(labels):
        return best_label(g, scores, labels), transformed(g, scores, post_transform)
    both = both_classes(g, scores, int(post_transform in ("NONE", "PROBIT")))
    return label_above(g, scores, 0, labels), transformed(g, both, post_transform)
