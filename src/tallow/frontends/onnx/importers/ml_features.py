"""Scaling, imputing, selecting and joining columns of features."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from tallow.frontends.common.importers import NO_FLOATS, NO_INTS, FloatArray, IntArray, Ints
from tallow.frontends.common.lowering import ImportContext, OnHost
from tallow.frontends.onnx.importers.ml_shared import expect_numbers, is_strings
from tallow.frontends.onnx.registry import ML, importer
from tallow.ir.formula import scalar, where
from tallow.ir.graph import Value
from tallow.ir.guards import at_least, equal
from tallow.ir.sizes import product
from tallow.ir.types import FLOAT32, FLOAT64
from tallow.ops.builder import constant
from tallow.ops.compose.arithmetic import elementwise, reduce
from tallow.ops.compose.slicing import full
from tallow.ops.movement import Gather


def _per_feature(g: ImportContext, x: Value, name: str, numbers: np.ndarray) -> Value:
    """One number for all the features, or one for each."""
    if len(numbers) == 1:
        return constant(numbers[0].astype(x.dtype))
    features = x.shape[-1] if x.rank else 1
    g.facts.require(
        equal(features, len(numbers)), name + " is for {} features, and it is given {}", len(numbers), x.shape
    )
    return constant(numbers.astype(x.dtype))


@importer("Scaler", domain=ML)
def scaler(
    g: ImportContext, x: Value, *, offset: FloatArray = NO_FLOATS, scale: FloatArray = NO_FLOATS
) -> Value:
    expect_numbers(g, x)
    x = x if x.dtype == FLOAT64 else g.cast(x, FLOAT32)
    if len(offset):
        x = elementwise(g, "sub", x, _per_feature(g, x, "its offset", offset))
    if len(scale):
        x = elementwise(g, "mul", x, _per_feature(g, x, "its scale", scale))
    return g.convert(x, FLOAT32)


@importer("Imputer", domain=ML)
def imputer(
    g: ImportContext,
    x: Value,
    *,
    imputed_value_floats: FloatArray = NO_FLOATS,
    imputed_value_int64s: IntArray = NO_INTS,
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    expect_numbers(g, x)
    is_float = x.dtype.kind == "f"
    name, fills = ("floats", imputed_value_floats) if is_float else ("int64s", imputed_value_int64s)
    if not len(fills):
        raise g.invalid(f"it needs imputed_value_{name} for {x.type}")
    fill = _per_feature(g, x, f"imputed_value_{name}", fills)
    if is_float and math.isnan(replaced_value_float):
        return g.pointwise(lambda x, fill: where(x.equals(x), x, fill), x, fill)
    missing = (
        constant(replaced_value_float, x.dtype) if is_float else constant(np.int64(replaced_value_int64))
    )
    return g.pointwise(
        lambda x, fill, missing: where(missing.equals(x.cast(missing.dtype)), fill, x), x, fill, missing
    )


@importer("Binarizer", domain=ML)
def binarizer(g: ImportContext, x: Value, *, threshold: float = 0.0) -> Value:
    expect_numbers(g, x)
    limit = constant(threshold, x.dtype if x.dtype.kind == "f" else FLOAT64)
    return g.pointwise(lambda x, limit: (x.cast(limit.dtype) > limit).cast(x.dtype), x, limit)


@importer("Normalizer", domain=ML)
def normalizer(g: ImportContext, x: Value, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Value:
    expect_numbers(g, x)
    g.expect_rank(x, 1, 2)
    x, axes = g.convert(x, FLOAT32), [x.rank - 1]
    if norm == "MAX":
        size = reduce(g, "max", g.pointwise(lambda x: where(x.equals(x), x, -math.inf), x), axes)
    elif norm == "L1":
        size = reduce(g, "sum", elementwise(g, "abs", x), axes)
    else:
        size = g.pointwise(
            lambda total: scalar("sqrt", total), reduce(g, "sum", g.pointwise(lambda x: x * x, x), axes)
        )
    return g.pointwise(lambda x, size: where(size.equals(0), x, x / size), x, size)


def _take_strings(x: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return Gather(max(x.ndim, 2) - 1).reference(np.atleast_2d(x), columns.ravel())


@importer("ArrayFeatureExtractor", domain=ML, note="a host step for strings", takes_containers=True)
def array_feature_extractor(g: ImportContext, x: Any, columns: Value) -> Value | OnHost:
    expect_numbers(g, columns)
    if columns.dtype.kind != "i":
        raise g.facts.error(f"indices are {columns.dtype}", "use signed integers as indices")
    if is_strings(x):
        return OnHost(_take_strings)
    expect_numbers(g, x)
    rows = g.with_rank(x, max(x.rank, 2))
    return g.apply(Gather(rows.rank - 1), rows, g.reshape(columns, (columns.type.size,)))


@importer("FeatureVectorizer", domain=ML)
def feature_vectorizer(g: ImportContext, first: Value, *others: Value, inputdimensions: Ints) -> Value:
    """Each input is cut, or padded with zeros, to its number of columns."""
    if len(inputdimensions) != 1 + len(others) or min(inputdimensions) < 0:
        raise g.invalid(f"inputdimensions is {list(inputdimensions)}, for {1 + len(others)} inputs")
    parts = []
    for x, width in zip((first, *others), inputdimensions, strict=True):
        expect_numbers(g, x)
        rows, *rest = g.with_rank(x, max(x.rank, 2)).shape
        columns = product(rest)
        x = g.reshape(g.convert(x, FLOAT32), (rows, columns))
        if g.facts.decide(at_least(columns, width), guess=True):
            parts.append(g.slice(x, 1, 0, width))
        else:
            parts += [x, full(g, (rows, width - columns), 0, FLOAT32)]
    return g.concat(parts, 1)
