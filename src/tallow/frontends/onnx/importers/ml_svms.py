"""Support vector machines, and the distances that nearest neighbours and Gaussian processes export."""

from __future__ import annotations

from typing import Literal

import numpy as np

from tallow.frontends.common.importers import NO_FLOATS, NO_INTS, FloatArray, Floats, IntArray, Ints, Strings
from tallow.frontends.common.lowering import ImportContext, Inline
from tallow.frontends.onnx.importers.ml_linear import linear
from tallow.frontends.onnx.importers.ml_shared import (
    Transform,
    as_rows,
    best_label,
    both_classes,
    matrix,
    transformed,
    with_named_labels,
)
from tallow.frontends.onnx.registry import MICROSOFT, ML, importer
from tallow.ir.formula import scalar, where
from tallow.ir.graph import Value
from tallow.ir.types import FLOAT32
from tallow.ops.builder import constant
from tallow.ops.compose.arithmetic import add, elementwise, power, reduce, swap_last
from tallow.ops.coupling import CouplePairs
from tallow.ops.movement import Gather
from tallow.ops.pairwise import Pairwise

KernelType = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]


def _kernel(g: ImportContext, x: Value, vectors: np.ndarray, kind: KernelType, parameters: Floats) -> Value:
    """[rows, vectors]."""
    if len(parameters) not in (0, 3):
        raise g.invalid(f"kernel_params has {len(parameters)} numbers, and not gamma, coef0 and degree")
    gamma, offset, degree = (constant(each, FLOAT32) for each in parameters or (0, 0, 0))
    if kind == "RBF":
        distances = g.apply(Pairwise("squared distance"), x, constant(np.ascontiguousarray(vectors.T)))
        return g.pointwise(lambda distance, gamma: scalar("exp", -gamma * distance), distances, gamma)
    products = linear(g, x, vectors, NO_FLOATS)
    if kind == "LINEAR":
        return products
    inner = g.pointwise(lambda product, gamma, offset: gamma * product + offset, products, gamma, offset)
    return power(g, inner, degree) if kind == "POLY" else elementwise(g, "tanh", inner)


def _weighted(g: ImportContext, kernel: Value, coefficients: np.ndarray) -> Value:
    """`coefficients` has a row for each column of the result."""
    return g.apply(Pairwise("product"), kernel, constant(np.ascontiguousarray(coefficients.T), kernel.dtype))


def _expect_count(g: ImportContext, name: str, numbers: np.ndarray | Ints, count: int) -> None:
    if len(numbers) != count:
        raise g.invalid(f"{name} has {len(numbers):,} entries, where it needs {count:,}")


@importer("SVMRegressor", domain=ML)
def svm_regressor(
    g: ImportContext,
    x: Value,
    *,
    coefficients: FloatArray,
    rho: FloatArray,
    kernel_params: Floats = (),
    kernel_type: KernelType = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: Transform = "NONE",
    support_vectors: FloatArray = NO_FLOATS,
) -> Value:
    x = as_rows(g, x)
    _expect_count(g, "rho", rho, 1)
    if n_supports:
        _expect_count(g, "coefficients", coefficients, n_supports)
        vectors = matrix(g, "support vectors' elements", support_vectors, n_supports)
        kernel = _kernel(g, x, vectors, kernel_type, kernel_params)
        scores = add(g, _weighted(g, kernel, coefficients[None]), constant(rho))
    else:
        scores = linear(g, x, coefficients[None], rho)
    if one_class:
        scores = g.pointwise(lambda x: where(x > 0, x.constant(1), -1), scores)
    return transformed(g, scores, post_transform)


def _decisions(
    g: ImportContext, kernel: Value, coefficients: np.ndarray, counts: Ints, rho: np.ndarray
) -> Value:
    """A score for each pair of classes, in the order of `triu_indices`. It is positive for the first.

    A class's vectors have a row of coefficients for each of the other classes.
    """
    classes, starts = len(counts), np.cumsum([0, *counts]).tolist()
    if classes == 2:
        return add(g, _weighted(g, kernel, coefficients), constant(rho))
    parts = [
        _weighted(g, g.slice(kernel, 1, start, count), coefficients[:, start : start + count])
        for start, count in zip(starts, counts, strict=False)
    ]
    joined, (first, second) = g.concat(parts, 1), np.triu_indices(classes, 1)
    places = first * (classes - 1) + second - 1, second * (classes - 1) + first
    shares = [g.apply(Gather(1), joined, constant(each, np.dtype(np.int64))) for each in places]
    return g.pointwise(lambda a, b, rho: a + b + rho, *shares, constant(rho))


def _votes(g: ImportContext, decisions: Value, classes: int) -> Value:
    pairs = np.zeros((classes, classes), np.int64)
    pairs[np.triu_indices(classes, 1)] = np.arange(classes * (classes - 1) // 2)
    is_other = ~np.eye(classes, dtype=bool)
    own, is_first = (
        (table[is_other].reshape(classes, -1).T) for table in (pairs + pairs.T, np.triu(is_other))
    )
    contests = g.apply(Gather(1), decisions, constant(own))
    wins = g.pointwise(lambda x, is_first: ((x > 0) ^ ~is_first).cast(FLOAT32), contests, constant(is_first))
    return reduce(g, "sum", wins, [1], keep=False)


@importer("SVMClassifier", domain=ML)
def svm_classifier(
    g: ImportContext,
    x: Value,
    *,
    coefficients: FloatArray,
    rho: FloatArray,
    classlabels_ints: IntArray = NO_INTS,
    classlabels_strings: Strings = (),
    kernel_params: Floats = (),
    kernel_type: KernelType = "LINEAR",
    post_transform: Transform = "NONE",
    prob_a: FloatArray = NO_FLOATS,
    prob_b: FloatArray = NO_FLOATS,
    support_vectors: FloatArray = NO_FLOATS,
    vectors_per_class: Ints = (),
) -> tuple[Value, Value] | Inline:
    if named := with_named_labels(g, "classlabels_ints"):
        return named
    x, labels, classes = as_rows(g, x), classlabels_ints, len(classlabels_ints)
    if not any(vectors_per_class):
        intercepts = rho.repeat(classes) if len(rho) == 1 else rho
        scores = linear(g, x, matrix(g, "coefficients", coefficients, classes), intercepts)
        return best_label(g, scores, labels), transformed(g, scores, post_transform)
    if min(vectors_per_class) < 0 or classes < 2:
        raise g.invalid(f"it can't have {list(vectors_per_class)} vectors in {classes} classes")
    pairs, count = classes * (classes - 1) // 2, sum(vectors_per_class)
    _expect_count(g, "vectors_per_class", vectors_per_class, classes)
    _expect_count(g, "coefficients", coefficients, (classes - 1) * count)
    _expect_count(g, "rho", rho, pairs)
    vectors = matrix(g, "support vectors' elements", support_vectors, count)
    kernel = _kernel(g, x, vectors, kernel_type, kernel_params)
    scores = _decisions(g, kernel, coefficients.reshape(-1, count), vectors_per_class, rho)
    label = best_label(g, _votes(g, scores, classes), labels)
    if len(prob_a) or len(prob_b):
        _expect_count(g, "prob_a", prob_a, pairs)
        _expect_count(g, "prob_b", prob_b, pairs)
        odds = g.pointwise(
            lambda x, a, b: scalar("sigmoid", -(x * a + b)), scores, *map(constant, (prob_a, prob_b))
        )
        scores = g.apply(CouplePairs(classes), odds)
    elif classes == 2:
        scores = both_classes(g, scores, int(post_transform == "PROBIT"))
    return label, transformed(g, scores, post_transform)


@importer("CDist", domain=MICROSOFT)
def cdist(
    g: ImportContext, a: Value, b: Value, *, metric: Literal["sqeuclidean", "euclidean"] = "sqeuclidean"
) -> Value:
    g.expect_rank(b, 2)
    squares = g.apply(Pairwise("squared distance", wide=False), a, swap_last(g, b))
    return squares if metric == "sqeuclidean" else elementwise(g, "sqrt", squares)
