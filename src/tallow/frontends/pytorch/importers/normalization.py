"""Normalisation layers."""

from __future__ import annotations

from typing import Any

import numpy as np

from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.pytorch.registry import importer, unsupported
from tallow.ir.formula import scalar
from tallow.ir.graph import Value
from tallow.ir.sizes import Dim
from tallow.ops.builder import constant
from tallow.ops.compose import arithmetic, norms
from tallow.ops.compose.activations import like


def _statistics(g: ImportContext, x: Value, axes: list[int], eps: float, *, keep: bool) -> list[Value | None]:
    """The mean and the inverse deviation that the native ops also return."""
    if not g.wants(1) and not g.wants(2):
        return [None, None]
    variance = arithmetic.variance(g, x, axes, 0, keep=keep)
    inverse = g.pointwise(lambda v, eps: 1 / scalar("sqrt", v + eps), variance, like(x, eps))
    return [arithmetic.reduce(g, "mean", x, axes, keep=keep), inverse]


def _last_axes(x: Value, shape: list[Dim]) -> list[int]:
    return list(range(x.rank))[x.rank - len(shape) :]


@importer("layer_norm")
def layer_norm(
    g: ImportContext, x: Value, normalized_shape: list[Dim], weight: Value | None = None,
    bias: Value | None = None, eps: float = 1e-5, cudnn_enable: Any = True,
) -> Value:  # fmt: skip
    return norms.layer_norm(g, x, _last_axes(x, normalized_shape), weight, bias, eps)


@importer("native_layer_norm")
def native_layer_norm(
    g: ImportContext, x: Value, shape: list[Dim], weight: Value | None, bias: Value | None, eps: float
) -> list[Value | None]:
    return [
        layer_norm(g, x, shape, weight, bias, eps),
        *_statistics(g, x, _last_axes(x, shape), eps, keep=True),
    ]


@importer("rms_norm")
def rms_norm(
    g: ImportContext,
    x: Value,
    normalized_shape: list[Dim],
    weight: Value | None = None,
    eps: float | None = None,
) -> Value:
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    return norms.layer_norm(g, x, _last_axes(x, normalized_shape), weight, None, eps, centered=False)


@importer("group_norm")
def group_norm(
    g: ImportContext, x: Value, num_groups: int, weight: Value | None = None, bias: Value | None = None,
    eps: float = 1e-5, cudnn_enabled: Any = True,
) -> Value:  # fmt: skip
    return norms.group_norm(g, x, num_groups, weight, bias, eps)


@importer("native_group_norm")
def native_group_norm(
    g: ImportContext, x: Value, weight: Value | None, bias: Value | None, batch: Dim, channels: Dim,
    cells: Dim, groups: int, eps: float,
) -> list[Value | None]:  # fmt: skip
    grouped = g.reshape(x, (batch, groups, channels // groups * cells))
    return [group_norm(g, x, groups, weight, bias, eps), *_statistics(g, grouped, [2], eps, keep=False)]


@importer("batch_norm")
def batch_norm(
    g: ImportContext, x: Value, weight: Value | None, bias: Value | None, mean: Value | None,
    variance: Value | None, training: bool, momentum: Any, eps: float, cudnn_enabled: Any = False,
) -> Value:  # fmt: skip
    if x.type.size == 0:
        return x
    if mean is None or variance is None:
        scale, shift = (each and arithmetic.along(g, each, 1, x.rank) for each in (weight, bias))
        return norms.layer_norm(g, x, [0, *range(2, x.rank)], scale, shift, eps)
    if training:
        raise unsupported("batch normalisation in training mode (call the module's eval() first)")
    return norms.batch_norm(g, x, weight or like(x, 1), bias or like(x, 0), mean, variance, eps)


@importer("native_batch_norm _native_batch_norm_legit")
def native_batch_norm(
    g: ImportContext, x: Value, weight: Value | None, bias: Value | None, mean: Value | None,
    variance: Value | None, training: bool, momentum: Any, eps: float,
) -> list[Value | None]:  # fmt: skip
    y = batch_norm(g, x, weight, bias, mean, variance, training, momentum, eps)
    if training:
        return [y, *_statistics(g, x, [0, *range(2, x.rank)], eps, keep=False)]
    return [y, *[constant(np.empty(0, x.dtype))] * 2]


@importer("_native_batch_norm_legit_no_training")
def batch_norm_for_inference(
    g: ImportContext, x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value,
    momentum: Any, eps: float,
) -> list[Value | None]:  # fmt: skip
    return native_batch_norm(g, x, weight, bias, mean, variance, False, momentum, eps)


@importer("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(
    g: ImportContext,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    training: bool,
    momentum: Any,
    eps: float,
) -> list[Value | None]:
    return native_batch_norm(g, x, weight, bias, None, None, training, momentum, eps)


@importer("instance_norm")
def instance_norm(
    g: ImportContext, x: Value, weight: Value | None, bias: Value | None, mean: Value | None,
    variance: Value | None, use_input_stats: bool, momentum: Any, eps: float, cudnn_enabled: Any,
) -> Value:  # fmt: skip
    if mean is None:
        return norms.instance_norm(g, x, weight, bias, eps)
    return batch_norm(g, x, weight, bias, mean, variance, use_input_stats, momentum, eps)


@importer("_weight_norm")
def weight_norm(g: ImportContext, direction: Value, length: Value, dim: int = 0) -> Value:
    axes = [axis for axis in range(direction.rank) if dim == -1 or axis != g.axis(dim, direction.rank)]
    squares = arithmetic.reduce(g, "sum", g.pointwise(lambda x: x * x, direction), axes)
    factor = g.pointwise(lambda length, squares: length / scalar("sqrt", squares), length, squares)
    return arithmetic.elementwise(g, "mul", direction, factor)
