"""Activation functions."""

from __future__ import annotations

from typing import Literal

from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.registry import importer
from tallow.ir.formula import Term, where
from tallow.ir.graph import Value
from tallow.ir.guards import equal
from tallow.ir.sizes import product
from tallow.ir.types import FLOAT64
from tallow.ops.compose import activations, indexing
from tallow.ops.compose.activations import like
from tallow.ops.compose.arithmetic import along, elementwise, scaled
from tallow.ops.reductions import ArgReduce, Softmax

Approximation = Literal["none", "tanh"]

_PLAIN = {
    "Relu": activations.relu,
    "HardSwish": activations.hard_swish,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Mish": activations.mish,
}


@importer(*_PLAIN)
def plain(g: ImportContext, x: Value) -> Value:
    return _PLAIN[g.step.origin.kind](g, x)


@importer("LeakyRelu")
def leaky_relu(g: ImportContext, x: Value, *, alpha: float = 0.01) -> Value:
    return activations.leaky_relu(g, x, alpha)


@importer("PRelu")
def prelu(g: ImportContext, x: Value, slope: Value) -> Value:
    if g.opset < 7 and slope.rank == 1 and x.rank > 1:
        slope = along(g, slope, 1, x.rank)
    return activations.leaky_relu(g, x, slope)


@importer("Clip")
def clip(
    g: ImportContext,
    x: Value,
    low: Value | None = None,
    high: Value | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Value:
    return activations.clip(g, x, low or min, high or max)


@importer("Elu")
def elu(g: ImportContext, x: Value, *, alpha: float = 1.0) -> Value:
    return activations.elu(g, x, alpha)


@importer("Celu")
def celu(g: ImportContext, x: Value, *, alpha: float = 1.0) -> Value:
    return activations.celu(g, x, alpha)


@importer("Selu")
def selu(
    g: ImportContext, x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Value:
    return scaled(g, activations.elu(g, x, alpha), gamma)


@importer("Gelu")
def gelu(g: ImportContext, x: Value, *, approximate: Approximation = "none") -> Value:
    return activations.gelu(g, x, approximate=approximate == "tanh")


@importer("GeGLU")
def geglu(g: ImportContext, gate: Value, x: Value, *, approximate: Approximation = "none") -> Value:
    return elementwise(g, "mul", gelu(g, gate, approximate=approximate), x)


@importer("Swish")
def swish(g: ImportContext, x: Value, *, alpha: float = 1.0) -> Value:
    return activations.silu(g, x, alpha)


@importer("SwiGLU")
def swiglu(g: ImportContext, gate: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return elementwise(g, "mul", activations.silu(g, gate, alpha), x)


@importer("HardSigmoid")
def hard_sigmoid(g: ImportContext, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return activations.hard_sigmoid(g, x, alpha, beta)


@importer("ThresholdedRelu")
def thresholded_relu(g: ImportContext, x: Value, *, alpha: float = 1.0) -> Value:
    return g.pointwise(lambda x, alpha: where(x > alpha, x, 0), x, like(x, alpha))


@importer("Shrink")
def shrink(g: ImportContext, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    def formula(x: Term, bias: Term, threshold: Term) -> Term:
        return where(x < -threshold, x + bias, where(x > threshold, x - bias, 0))

    real = x if x.dtype.kind == "f" else g.cast(x, FLOAT64)
    return g.cast(g.pointwise(formula, real, like(real, bias), like(real, lambd)), x.dtype)


@importer("Softmax", "LogSoftmax", "Hardmax")
def softmax(g: ImportContext, x: Value, *, axis: int | None = None) -> Value:
    shape, kind = x.shape, g.step.origin.kind
    axis = g.axis((1 if g.opset < 13 else -1) if axis is None else axis, x.rank)
    if g.opset < 13:  # The old ops cover every axis from `axis` on.
        x = g.reshape(x, (*shape[:axis], product(shape[axis:])))
    if kind != "Hardmax":
        return g.reshape(g.apply(Softmax(axis, log=kind == "LogSoftmax"), x), shape)
    if g.facts.decide(equal(x.shape[axis], 0), guess=False):
        return g.reshape(x, shape)
    positions, best = indexing.positions(g, x.shape[axis], axis, x.rank), g.apply(ArgReduce("max", axis), x)
    return g.reshape(g.cast(g.pointwise(Term.equals, positions, best), x.dtype), shape)
