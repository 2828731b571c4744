"""Recognises layer and RMS normalisation where an exporter has spelt them out."""

from __future__ import annotations

import math

from tallow.ir.formula import Formula
from tallow.ir.graph import Graph, Node, Value
from tallow.ir.types import FLOAT32
from tallow.ops.pointwise import Pointwise
from tallow.ops.reductions import Normalize, Reduce
from tallow.passes.patterns import Match, Pattern, find, number
from tallow.passes.rewriting import decline, rewrite

_MEAN = ("mean", "x")
_DEVIATION = ("sub", "x", _MEAN)


def _mean_square(x: Pattern) -> Pattern:
    return ("mean", ("mul", x, x))


def _root(variance: Pattern) -> Pattern:
    padded = ("add", variance, "epsilon")
    half_power = ("where", ("eq", padded, -math.inf), math.inf, ("abs", ("sqrt", padded)))
    return [("sqrt", padded), half_power]


def _inverse_root(variance: Pattern) -> Pattern:
    return [("div", 1, _root(variance)), ("pow", ("add", variance, "epsilon"), -0.5)]


def _divided(x: Pattern, variance: Pattern) -> Pattern:
    return [("div", x, _root(variance)), ("mul", x, _inverse_root(variance))]


_LAYER = _divided(_DEVIATION, _mean_square(_DEVIATION))
_RMS = _divided("x", _mean_square("x"))
# TensorFlow and Flax multiply the scale into the inverse deviation first.
_FACTOR = ("mul", _inverse_root(_mean_square(_DEVIATION)), "scale")
_SCALED = ("mul", _DEVIATION, _FACTOR)
_AFFINE = ("add", ("mul", "x", _FACTOR), ("sub", "bias", ("mul", _MEAN, _FACTOR)))
_SCALE = Formula.trace(lambda x, scale: x * scale, [FLOAT32] * 2)
_SCALE_AND_SHIFT = Formula.trace(lambda x, scale, bias: x * scale + bias, [FLOAT32] * 3)


def fuse_norms(graph: Graph) -> None:
    if not any(isinstance(node.op, Reduce) for node in graph.nodes):
        return
    nodes = []
    for node in graph.nodes:
        if isinstance(node.op, Pointwise):
            nodes += _fuse(node)
        nodes.append(node)
    graph.nodes = nodes


def _fuse(node: Node) -> list[Node]:
    """Rewrites `node` if it ends a normalisation. Returns the nodes that it newly depends on."""
    match = find([_LAYER, _SCALED, _AFFINE], node.output)
    centered, match = match is not None, match or find(_RMS, node.output)
    if match is None:
        return []
    axes = {part.op.axes for part in match.nodes if isinstance(part.op, Reduce)}
    epsilon = number(match.epsilon)
    if reason := _obstacle(match, len(axes), epsilon):
        decline(node, f"this normalisation takes several steps: {reason}")
        return []
    assert epsilon is not None
    op, absorbed = Normalize(axes.pop(), epsilon, centered), match.nodes[:0:-1]
    operands = [match.values[name] for name in ("scale", "bias") if name in match.values]
    if not operands:
        rewrite(node, op, [match.x], absorbed)
        return []
    normal = Node(op, [match.x], [Value(match.x.type)], [o for part in absorbed for o in part.origins])
    rewrite(node, Pointwise(_SCALE if len(operands) == 1 else _SCALE_AND_SHIFT), [normal.output, *operands])
    return [normal]


def _obstacle(match: Match, kinds_of_mean: int, epsilon: float | None) -> str | None:
    if kinds_of_mean > 1:
        return "its mean and its variance are taken over different axes"
    if epsilon is None:
        return "its epsilon is not one constant number"
    return None if match.x.dtype == FLOAT32 else f"it is computed in {match.x.dtype}"
