"""Activations, softmax, and dropout at inference."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.pytorch.operands import Scalar, result_dtype, tensor, with_axis
from tallow.frontends.pytorch.registry import importer, unsupported
from tallow.ir.formula import scalar, where
from tallow.ir.graph import Value
from tallow.ops.compose import activations, arithmetic, slicing
from tallow.ops.compose.activations import like, softplus_term
from tallow.ops.reductions import Softmax

_SELU = 1.6732632423543772, 1.0507009873554805


def _plain(function: Callable[..., Value], *numbers: float) -> Callable[..., Value]:
    def compute(g: ImportContext, x: Value) -> Value:
        return function(g, x, *numbers)

    return compute


@importer("elu")
def elu(g: ImportContext, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    if input_scale == 1:
        return arithmetic.scaled(g, activations.elu(g, x, alpha), scale)
    numbers = like(x, alpha), like(x, input_scale)
    y = g.pointwise(lambda x, alpha, inner: where(x > 0, x, alpha * scalar("expm1", x * inner)), x, *numbers)
    return arithmetic.scaled(g, y, scale)


importer("relu")(_plain(activations.relu))
importer("relu6")(_plain(activations.clip, 0, 6))
importer("silu")(_plain(activations.silu))
importer("mish")(_plain(activations.mish))
importer("hardsigmoid")(_plain(activations.hard_sigmoid))
importer("hardswish")(_plain(activations.hard_swish))
importer("selu")(_plain(elu, *_SELU))


@importer("gelu")
def gelu(g: ImportContext, x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return activations.gelu(g, x, approximate=approximate == "tanh")


@importer("celu")
def celu(g: ImportContext, x: Value, alpha: float = 1.0) -> Value:
    return activations.celu(g, x, alpha)


@importer("leaky_relu")
def leaky_relu(g: ImportContext, x: Value, negative_slope: Scalar = 0.01) -> Value:
    return activations.leaky_relu(g, x, tensor(g, negative_slope, x.dtype))


@importer("prelu")
def prelu(g: ImportContext, x: Value, weight: Value) -> Value:
    slopes = arithmetic.along(g, weight, 1, x.rank) if x.rank > 1 else g.reshape(weight, ())
    return activations.leaky_relu(g, x, slopes)


@importer("hardtanh")
def hardtanh(g: ImportContext, x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    low = max(min_val, 0) if x.dtype.kind == "u" else min_val
    return activations.clip(g, x, tensor(g, low, x.dtype), tensor(g, max_val, x.dtype))


@importer("softplus")
def softplus(g: ImportContext, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return g.pointwise(
        lambda x, beta, limit: where(x * beta > limit, x, softplus_term(x * beta) / beta),
        *(x, like(x, beta), like(x, threshold)),
    )


@importer("log_sigmoid")
def log_sigmoid(g: ImportContext, x: Value) -> Value:
    return g.pointwise(lambda x: -softplus_term(-x), x)


@importer("threshold")
def replace_small(g: ImportContext, x: Value, threshold: Scalar, value: Scalar) -> Value:
    numbers = (tensor(g, number, x.dtype) for number in (threshold, value))
    return g.pointwise(lambda x, limit, value: where(x <= limit, value, x), x, *numbers)


@importer("hardshrink")
def hardshrink(g: ImportContext, x: Value, lambd: float = 0.5) -> Value:
    return g.pointwise(lambda x, limit: where(abs(x) <= limit, 0, x), x, like(x, lambd))


@importer("softshrink")
def softshrink(g: ImportContext, x: Value, lambd: float = 0.5) -> Value:
    return g.pointwise(lambda x, limit: x - activations.clip_term(x, -limit, limit), x, like(x, lambd))


@importer("glu")
def glu(g: ImportContext, x: Value, dim: int = -1) -> Value:
    axis = g.axis(dim, x.rank)
    halves = slicing.split(g, x, axis, [x.shape[axis] // 2] * 2)
    return g.pointwise(lambda x, gate: x * scalar("sigmoid", gate), *halves)


@importer("softmax.int _softmax special_softmax")
def softmax(g: ImportContext, x: Value, dim: int, dtype: Any = None) -> Value:
    x, axis = with_axis(g, g.cast(x, result_dtype(g)), dim)
    return g.apply(Softmax(axis), x)


@importer("log_softmax.int _log_softmax special_log_softmax")
def log_softmax(g: ImportContext, x: Value, dim: int, dtype: Any = None) -> Value:
    x, axis = with_axis(g, g.cast(x, result_dtype(g)), dim)
    return g.apply(Softmax(axis, True), x)


@importer("_safe_softmax")
def safe_softmax(g: ImportContext, x: Value, dim: int, dtype: Any = None) -> Value:
    x, axis = with_axis(g, g.cast(x, result_dtype(g)), dim)
    peak = arithmetic.reduce(g, "max", x, [axis])
    return g.pointwise(lambda y, peak: where(peak.equals(-math.inf), 0, y), softmax(g, x, axis), peak)


@importer("dropout feature_dropout alpha_dropout feature_alpha_dropout", view=True)
def dropout(g: ImportContext, x: Value, p: Scalar, train: bool) -> Value:
    if train and p != 0:
        raise unsupported("dropout in training mode (call the module's eval() first)")
    return x
