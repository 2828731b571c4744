"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Iterable

from tallow.ir.formula import scalar
from tallow.ir.graph import Value
from tallow.ir.guards import equal
from tallow.ir.sizes import product
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose.arithmetic import add, along, elementwise
from tallow.ops.reductions import Normalize


def scale_and_shift(g: GraphBuilder, x: Value, scale: Value | None, bias: Value | None) -> Value:
    if scale is not None and bias is not None:
        return g.pointwise(lambda x, scale, bias: x * scale + bias, x, scale, bias)
    return add(g, x, bias) if scale is None else elementwise(g, "mul", x, scale)


def _per_channel(g: GraphBuilder, x: Value, vector: Value | None) -> Value | None:
    if vector is None:
        return None
    cause = "the input has {} channels (shape {}), but the layer takes {}"
    g.facts.require(equal(x.shape[1], vector.type.size), cause, x.shape[1], x.shape, vector.type.size)
    return along(g, vector, 1, x.rank)


def batch_norm(
    g: GraphBuilder, x: Value, scale: Value, bias: Value, mean: Value, variance: Value, epsilon: float
) -> Value:
    factor = g.pointwise(
        lambda s, v, e: s / scalar("sqrt", v + e), scale, variance, constant(epsilon, x.dtype)
    )
    shift = g.pointwise(lambda bias, mean, factor: bias - mean * factor, bias, mean, factor)
    return scale_and_shift(g, x, _per_channel(g, x, factor), _per_channel(g, x, shift))


def layer_norm(
    g: GraphBuilder,
    x: Value,
    axes: Iterable[int],
    scale: Value | None,
    bias: Value | None,
    epsilon: float,
    *,
    centered: bool = True,
) -> Value:
    """RMS normalisation when it is not `centered`."""
    return scale_and_shift(g, g.apply(Normalize(tuple(sorted(axes)), epsilon, centered), x), scale, bias)


def instance_norm(
    g: GraphBuilder, x: Value, scale: Value | None, bias: Value | None, epsilon: float
) -> Value:
    return layer_norm(g, x, range(2, x.rank), _per_channel(g, x, scale), _per_channel(g, x, bias), epsilon)


def group_norm(
    g: GraphBuilder, x: Value, groups: int, scale: Value | None, bias: Value | None, epsilon: float
) -> Value:
    if groups < 1:
        raise g.facts.error(f"can't divide channels into {groups} groups", "correct the layer")
    g.facts.require(equal(x.shape[1] % groups, 0), "{} channels don't make {} groups", x.shape[1], groups)
    grouped = g.reshape(x, (x.shape[0], groups, x.shape[1] // groups, product(x.shape[2:])))
    normal = g.reshape(g.apply(Normalize((2, 3), epsilon), grouped), x.shape)
    return scale_and_shift(g, normal, _per_channel(g, x, scale), _per_channel(g, x, bias))
