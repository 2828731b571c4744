"""Folds per-channel scales that follow a convolution or a matrix product into its weights.

BatchNormalization is the usual case. Whatever is added along the way becomes one bias.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from tallow.ir.formula import Formula, Instruction, Term
from tallow.ir.graph import Graph, Node, Value
from tallow.ir.sizes import static
from tallow.ir.types import FLOAT32
from tallow.ops.builder import constant
from tallow.ops.linear import MatMul
from tallow.ops.pointwise import Pointwise
from tallow.ops.windows import Conv
from tallow.passes.rewriting import Readers, rewrite

# Beyond these the scaled weights could overflow or vanish where the scaled result would not.
MIN_SCALE, MAX_SCALE = 1e-20, 1e12
_ADD = Formula.trace(Term.__add__, [FLOAT32, FLOAT32])


class Affine(NamedTuple):
    """`scale * y + shift`, where y is the product. A constant has no scale."""

    scale: np.ndarray | None
    shift: np.ndarray


def fold_scales(graph: Graph) -> None:
    readers = Readers(graph)
    for node in graph.nodes:
        if isinstance(node.op, Conv | MatMul) and node.inputs[1].is_constant and node.output.dtype == FLOAT32:
            _fold_after(node, readers)


def _fold_after(product: Node, readers: Readers) -> None:
    weight, value = product.inputs[1], product.output
    is_conv = isinstance(product.op, Conv)
    axis = 1 if is_conv else value.rank - 1
    total, chain = Affine(np.ones(()), np.zeros(())), []
    while (node := readers.sole(value)) and (further := _through(node, value, total, axis)):
        total, value = further, node.output
        chain.append(node)
    if total.scale is None or (total.scale == 1).all():
        return
    scale = total.scale.astype(FLOAT32).reshape((-1,) + (1,) * (weight.rank - 1) if is_conv else (-1,))
    scaled = Value(weight.type, weight.name, functools.partial(_scaled, weight, scale))
    rewrite(product, product.op, [product.inputs[0], scaled])
    product.origins = tuple(dict.fromkeys(product.origins + tuple(o for node in chain for o in node.origins)))
    shift = total.shift.reshape([-1 if other == axis else 1 for other in range(value.rank)])
    rewrite(chain[-1], Pointwise(_ADD), [product.output, constant(shift, FLOAT32)])


def _scaled(weight: Value, scale: np.ndarray) -> np.ndarray:
    return weight.data * scale


def _through(node: Node, value: Value, total: Affine, axis: int) -> Affine | None:
    """`total` after `node`, if that only scales and shifts `value` channel by channel."""
    if not isinstance(node.op, Pointwise) or node.output.type != value.type:
        return None
    operands: list[Affine | None] = []
    for operand in node.inputs:
        if operand is value:
            operands.append(total)
        elif operand.is_constant and operand.type.size == static(operand.shape)[axis]:
            operands.append(Affine(None, operand.data.reshape(-1).astype(np.float64)))
        else:
            return None
    with np.errstate(all="ignore"):
        result = node.op.formula.interpret(operands, _combine)
    if result is None or result.scale is None or not np.isfinite(result.shift).all():
        return None
    size = np.abs(result.scale)
    return result if (((size > MIN_SCALE) | (size == 0)) & (size < MAX_SCALE)).all() else None


def _combine(step: Instruction, operands: list[Affine | None]) -> Affine | None:
    known = [operand for operand in operands if operand is not None]
    if step.dtype != FLOAT32 or len(known) < len(operands):
        return None
    if step.op == "constant":
        return Affine(None, np.asarray(step.value, np.float64))
    if step.op not in ("add", "sub", "mul", "div"):
        return None
    a, b = known
    if b.scale is not None:
        if a.scale is not None or step.op in ("sub", "div"):
            return None
        a, b = b, a
    if step.op in ("add", "sub"):
        return Affine(a.scale, a.shift + (b.shift if step.op == "add" else -b.shift))
    factor = b.shift if step.op == "mul" else 1 / b.shift
    return Affine(None if a.scale is None else a.scale * factor, a.shift * factor)
