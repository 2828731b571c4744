"""Normalisation layers, and Dropout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from tallow.frontends.common.importers import Flag, Ints
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.dtypes import dtype_of
from tallow.frontends.onnx.registry import importer
from tallow.ir.formula import scalar, where
from tallow.ir.graph import Value
from tallow.ir.guards import equal
from tallow.ir.sizes import product
from tallow.ir.types import BOOL, FLOAT32
from tallow.ops.compose import norms
from tallow.ops.compose.activations import like
from tallow.ops.compose.arithmetic import elementwise, reduce
from tallow.ops.compose.slicing import full
from tallow.ops.compose.windows import Window, pool
from tallow.ops.movement import Repeat

# Statistics are computed in float32 or better, whichever type a model asks for.
StashType = int


def inverse_root(g: ImportContext, variance: Value, epsilon: float) -> Value:
    return g.pointwise(lambda x, e: 1 / scalar("sqrt", x + e), variance, like(variance, epsilon))


def mean_square(g: ImportContext, x: Value, axes: Sequence[int]) -> Value:
    return reduce(g, "mean", g.pointwise(lambda x: x * x, x), axes)


def moments(g: ImportContext, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    mean = reduce(g, "mean", x, axes)
    return mean, reduce(g, "mean", g.pointwise(lambda x, mean: (x - mean) * (x - mean), x, mean), axes)


@importer("BatchNormalization")
def batch_normalization(
    g: ImportContext,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Flag = 0,
    spatial: Flag = 1,
    is_test: int = 0,
) -> tuple[Value | None, ...]:
    shape = x.shape
    if x.rank < 2 or not spatial:
        x = g.reshape(x, (shape[0], product(shape[1:])))
    scale, bias, mean, variance = (g.cast(each, x.dtype) for each in (scale, bias, mean, variance))
    statistics: list[Value] = []
    # Before opset 14, a node asks for training by naming the outputs for it.
    if training_mode or (g.opset < 14 and not is_test and any(g.step.outputs[1:])):
        seen = [g.reshape(each, mean.shape) for each in moments(g, x, [0, *range(2, x.rank)])]
        for old, new in zip((mean, variance), seen, strict=True):
            statistics.append(g.pointwise(lambda a, b, m: a * m + b * (1 - m), old, new, like(x, momentum)))
        mean, variance = seen
        statistics += [mean, inverse_root(g, variance, epsilon)]
    elif any(map(g.wants, range(1, 5))):
        raise g.invalid("its statistics are read, and it only has those in training mode")
    y = g.reshape(norms.batch_norm(g, x, scale, bias, mean, variance, epsilon), shape)
    return (y, *statistics) if statistics else (y, None, None, None, None)


@importer("InstanceNormalization")
def instance_normalization(
    g: ImportContext, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    return norms.instance_norm(g, x, scale, bias, epsilon)


@importer("GroupNormalization")
def group_normalization(
    g: ImportContext,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
) -> Value:
    if g.opset < 21 and scale.shape == (num_groups,):  # One scale and bias for each group.
        spread = Repeat((g.facts.concrete(x.shape[1]) // num_groups,))
        scale, bias = g.apply(spread, scale), g.apply(spread, bias)
    return norms.group_norm(g, x, num_groups, scale, bias, epsilon)


@importer("LayerNormalization")
def layer_normalization(
    g: ImportContext,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
) -> tuple[Value | None, ...]:
    axes = range(g.axis(axis, x.rank), x.rank)
    y = norms.layer_norm(g, x, axes, scale, bias, epsilon)
    if not g.wants(1) and not g.wants(2):
        return y, None, None
    mean, variance = moments(g, x, axes)
    inverse, stash = inverse_root(g, variance, epsilon), dtype_of(stash_type or 1)
    return g.convert(y, g.declared_dtype(x)), g.convert(mean, stash), g.convert(inverse, stash)


# onnxruntime's optimiser writes the second name into ONNX's own domain.
@importer("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    g: ImportContext,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: StashType = 1,
) -> tuple[Value | None, ...]:
    axes = range(g.axis(axis, x.rank), x.rank)
    normal = norms.layer_norm(g, x, axes, None, None, epsilon, centered=False)
    y = elementwise(g, "mul", g.cast(normal, scale.dtype), scale)
    if not g.wants(1):
        return y, None
    inverse = inverse_root(g, mean_square(g, x, axes), epsilon)
    return g.convert(y, g.declared_dtype(scale)), g.convert(inverse, dtype_of(stash_type or 1))


@importer("MeanVarianceNormalization")
def mean_variance_normalization(
    g: ImportContext,
    x: Value,
    *,
    axes: Ints = (0, 2, 3),
    epsilon: float = 1e-9,
    across_channels: Flag = 0,
    normalize_variance: Flag = 1,
) -> Value:
    mean, variance = moments(g, x, g.axes(range(x.rank) if across_channels or not axes else axes, x.rank))
    if not normalize_variance:
        return elementwise(g, "sub", x, mean)
    return g.pointwise(
        lambda x, m, v, e: (x - m) / (scalar("sqrt", v) + e), x, mean, variance, like(x, epsilon)
    )


@importer("LpNormalization")
def lp_normalization(g: ImportContext, x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    total = reduce(g, "sum", g.pointwise(lambda x: abs(x) if p == 1 else x * x, x), [g.axis(axis, x.rank)])
    norm = total if p == 1 else elementwise(g, "sqrt", total)
    return g.pointwise(lambda x, norm: where(norm.equals(0), 0, x / norm), x, norm)


@importer("LRN")
def local_response_normalization(
    g: ImportContext, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    if g.facts.decide(equal(product(x.shape[1:]), 0), guess=False):
        return x
    squares = g.reshape(g.pointwise(lambda x: x * x, x), (x.shape[0], 1, x.shape[1], product(x.shape[2:])))
    window = Window((size, 1), (1, 1), (1, 1), ((size - 1) // 2, 0), (size // 2, 0))
    total = g.reshape(pool(g, "sum", squares, window), x.shape)
    numbers = [like(x, number) for number in (alpha / size, bias, -beta)]
    return g.pointwise(lambda x, total, a, b, c: x * scalar("pow", total * a + b, c), x, total, *numbers)


@importer("Dropout", runs="plan", note="a host step in training mode")
def dropout(
    g: ImportContext,
    x: Value,
    share: Value | None = None,
    training: Value | None = None,
    *,
    seed: int | None = None,
    ratio: float = 0.5,
    is_test: int = 1,
) -> tuple[Value, Value]:
    if training is None or not g.array(training).any():
        return x, full(g, x.shape, 1, BOOL if g.opset >= 10 else x.dtype)
    from tallow.frontends.onnx.importers.random import draw

    share = like(x, ratio) if share is None else g.cast(share, x.dtype)
    noise = g.cast(draw(g, np.random.Generator.random, x.shape, FLOAT32, seed), x.dtype)
    kept = g.pointwise(lambda noise, share: noise >= share, noise, share)
    return g.pointwise(lambda kept, x, share: where(kept, x / (1 - share), 0), kept, x, share), kept
