"""Activations. Numbers that a model chooses are operands, so that they don't multiply kernels."""

from __future__ import annotations

import math

import numpy as np

from tallow.ir.formula import Term, scalar, where
from tallow.ir.graph import Value
from tallow.ops.builder import GraphBuilder, constant


def like(x: Value, number: float | Value) -> Value:
    """`number` as an operand beside `x`."""
    return number if isinstance(number, Value) else constant(number, x.dtype)


def at_least_term(x: Term, low: Term | float) -> Term:
    # For floats this form is one instruction, and keeps a NaN.
    return scalar("max", x, low) if x.dtype.kind in "iu" else where(x < low, low, x)


def at_most_term(x: Term, high: Term | float) -> Term:
    return scalar("min", x, high) if x.dtype.kind in "iu" else where(x > high, high, x)


def clip_term(x: Term, low: Term | float, high: Term | float) -> Term:
    return at_most_term(at_least_term(x, low), high)


def softplus_term(x: Term) -> Term:
    return at_least_term(x, 0) + scalar("log1p", scalar("exp", -abs(x)))


def relu(g: GraphBuilder, x: Value) -> Value:
    return g.pointwise(lambda x: at_least_term(x, 0), x)


def leaky_relu(g: GraphBuilder, x: Value, slope: float | Value) -> Value:
    return g.pointwise(lambda x, slope: where(x < 0, x * slope, x), x, like(x, slope))


def clip(g: GraphBuilder, x: Value, low: float | Value | None, high: float | Value | None) -> Value:
    """Where the bounds cross, `high` wins."""
    if low is not None and high is not None:
        return g.pointwise(clip_term, x, like(x, low), like(x, high))
    if low is not None:
        return g.pointwise(at_least_term, x, like(x, low))
    return x if high is None else g.pointwise(at_most_term, x, like(x, high))


def elu(g: GraphBuilder, x: Value, alpha: float = 1.0) -> Value:
    return g.pointwise(lambda x, alpha: where(x < 0, alpha * scalar("expm1", x), x), x, like(x, alpha))


def celu(g: GraphBuilder, x: Value, alpha: float = 1.0) -> Value:
    return g.pointwise(lambda x, a: where(x < 0, a * scalar("expm1", x / a), x), x, like(x, alpha))


def gelu(g: GraphBuilder, x: Value, *, approximate: bool = False) -> Value:
    def exact(x: Term) -> Term:
        if x.dtype == np.float32:
            return scalar("gelu", x)
        return 0.5 * x * (1 + scalar("erf", x * math.sqrt(0.5)))

    def with_tanh(x: Term) -> Term:
        scale = math.sqrt(2 / math.pi)
        return 0.5 * x * (1 + scalar("tanh", x * (scale + 0.044715 * scale * (x * x))))

    return g.pointwise(with_tanh if approximate else exact, x)


def silu(g: GraphBuilder, x: Value, alpha: float = 1.0) -> Value:
    if alpha == 1:
        return g.pointwise(lambda x: x * scalar("sigmoid", x), x)
    return g.pointwise(lambda x, alpha: x * scalar("sigmoid", x * alpha), x, like(x, alpha))


def hard_sigmoid(g: GraphBuilder, x: Value, slope: float = 1 / 6, offset: float = 0.5) -> Value:
    return g.pointwise(lambda x, a, b: clip_term(x * a + b, 0, 1), x, like(x, slope), like(x, offset))


def hard_swish(g: GraphBuilder, x: Value) -> Value:
    return g.pointwise(lambda x: x * clip_term(x * (1 / 6) + 0.5, 0, 1), x)


def softplus(g: GraphBuilder, x: Value) -> Value:
    return g.pointwise(softplus_term, x)


def softsign(g: GraphBuilder, x: Value) -> Value:
    return g.pointwise(lambda x: x / (1 + abs(x)), x)


def mish(g: GraphBuilder, x: Value) -> Value:
    return g.pointwise(lambda x: x * scalar("tanh", softplus_term(x)), x)
