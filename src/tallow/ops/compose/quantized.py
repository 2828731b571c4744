"""Quantisation, and exact products and convolutions of 8-bit integers."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from tallow.errors import ModelError, ShapeError
from tallow.ir.formula import Term, where
from tallow.ir.graph import Value
from tallow.ir.guards import equal
from tallow.ir.sizes import Shape, static
from tallow.ir.types import FLOAT32, INT32, replaced
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose import windows
from tallow.ops.compose.arithmetic import along, elementwise, matmul
from tallow.ops.conversions import AffineConversion, Dequantize, Quantize
from tallow.ops.quantized import INT8, UINT8, IntegerConv, IntegerMatMul

_GROUP_OUTPUTS = 16


@contextlib.contextmanager
def checking_parameters() -> Iterator[None]:
    """Scales and zero points that don't fit are the model's fault, and not that of its inputs."""
    try:
        yield
    except ShapeError as error:
        raise ModelError(error.cause, remedy="quantise the model again", origin=error.origin) from None


@checking_parameters()
def fitted(g: GraphBuilder, parameter: Value, shape: Shape) -> Value:
    """A scale, a zero point or a bias, once it is known to broadcast to `shape`."""
    own = g.aligned([parameter.shape, shape])[0]
    if parameter.rank > len(shape) and parameter.type.size != 1:
        raise g.facts.error(f"the scales or zero points {parameter.type} don't fit {list(shape)}")
    for size, wanted in zip(own[::-1], shape[::-1], strict=False):
        if size != 1:
            g.facts.require(
                equal(size, wanted), "scales or zero points {} don't fit {}", parameter.shape, shape
            )
    return g.reshape(parameter, own[len(own) - min(parameter.rank, len(shape)) :])


def is_zero(x: Value | None) -> bool:
    return x is None or (x.is_constant and not x.data.astype(FLOAT32).any())


def affine_operands(
    g: GraphBuilder, op: AffineConversion, x: Value, scale: Value, zero: Value | None
) -> list[Value]:
    """The inputs of `op` at one rank, without a zero point that is zero."""
    operands = [x, scale] if zero is None or is_zero(zero) else [x, scale, zero]
    if op.block_size:
        return [g.with_rank(each, x.rank) for each in operands]
    return list(map(g.reshape, operands, g.aligned([each.shape for each in operands])))


def convert(g: GraphBuilder, op: AffineConversion, x: Value, scale: Value, zero: Value | None) -> Value:
    """`Quantize` or `Dequantize`, with NumPy's broadcasting."""
    return g.apply(op, *affine_operands(g, op, x, scale, zero))


def dequantize(g: GraphBuilder, x: Value, scale: Value, zero: Value | None) -> Value:
    return convert(g, Dequantize(), x, scale, zero)


@checking_parameters()
def requantize(g: GraphBuilder, sums: Value, factor: Value, zero: Value, bias: Value | None = None) -> Value:
    """`(sums + bias) * factor`, quantised to the dtype of `zero`."""
    if zero.dtype not in (UINT8, INT8):
        raise g.facts.error(f"the output's zero point is {zero.type}, not uint8 or int8")
    factor, zero, bias = (
        fitted(g, factor, sums.shape),
        fitted(g, zero, sums.shape),
        bias and fitted(g, bias, sums.shape),
    )
    real = dequantize(g, sums, g.cast(factor, FLOAT32), bias and elementwise(g, "neg", g.cast(bias, FLOAT32)))
    return convert(g, Quantize(dtype=zero.dtype), real, constant(1, FLOAT32), zero)


@checking_parameters()
def single(g: GraphBuilder, parameter: Value) -> Value:
    """A scale or a zero point that must be one number."""
    cause = "it takes one scale and one zero point for the whole tensor, not {}"
    g.facts.require(equal(parameter.type.size, 1), cause, parameter.shape)
    return g.reshape(parameter, ())


@checking_parameters()
def zero_point(g: GraphBuilder, x: Value, zero: Value | None) -> Value:
    if x.dtype not in (UINT8, INT8) or (zero is not None and zero.dtype != x.dtype):
        given = f"{x.type}" + (f" and {zero.type}" if zero else "")
        raise g.facts.error(f"it takes uint8 or int8, with a zero point of the same type, not {given}")
    return constant(0, x.dtype) if zero is None else zero


def flip_sign_bit(x: Term) -> Term:
    """The same number moved by 128 into the other 8-bit type, which leaves differences as they are."""
    return (x.cast(UINT8) ^ 128).cast(INT8 if x.dtype == UINT8 else UINT8)


def moved_to(g: GraphBuilder, x: Value, dtype: np.dtype) -> Value:
    return x if x.dtype == dtype else g.pointwise(flip_sign_bit, x)


def _fitted_zero(g: GraphBuilder, zero: Value, x: Value, depth_axis: int) -> Value:
    """`zero` with a literal 1 on each axis along which it repeats."""
    return single(g, zero) if x.rank < 2 else fitted(g, zero, replaced(x.shape, x.rank + depth_axis, 1))


def integer_matmul(g: GraphBuilder, a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    """`numpy.matmul` of the differences from the zero points, which broadcast to their tensors."""
    a, a_zero = (moved_to(g, x, UINT8) for x in (a, zero_point(g, a, a_zero)))
    b, b_zero = (moved_to(g, x, INT8) for x in (b, zero_point(g, b, b_zero)))
    a_zero = _fitted_zero(g, a_zero, a, -1)
    b_zero = _fitted_zero(g, b_zero, b, -2)
    zeros = [] if is_zero(b_zero) else [g.cast(b_zero, INT32)]
    if a_zero.type.size == 1:
        return matmul(g, a, b, IntegerMatMul(), a_zero, *zeros)
    # Each row's zero point is taken away afterwards, times the sums of the columns.
    ones, none = g.expand(constant(1, UINT8), (1, a.shape[-1])), constant(0, UINT8)
    product, sums = (matmul(g, left, b, IntegerMatMul(), none, *zeros) for left in (a, ones))
    a_zero = a_zero if b.rank > 1 else g.reshape(a_zero, a_zero.shape[:-1])
    return g.pointwise(lambda y, zero, sums: y - zero.cast(INT32) * sums, product, a_zero, sums)


def integer_conv(
    g: GraphBuilder, op: IntegerConv, x: Value, weight: Value, x_zero: Value | None, weight_zero: Value | None
) -> Value:
    """x has one zero point, and the weights one or one for each output."""
    weight = windows.fixed_shape(g, weight)
    x, x_zero = (moved_to(g, each, UINT8) for each in (x, single(g, zero_point(g, x, x_zero))))
    weight, zero = (moved_to(g, each, INT8) for each in (weight, zero_point(g, weight, weight_zero)))
    op.infer(g.facts, x.type, weight.type, x_zero.type)
    zero = g.expand(fitted(g, g.reshape(zero, (zero.type.size,)), weight.shape[:1]), weight.shape[:1])
    op, weight = _with_wider_groups(g, op, weight, zero)
    return g.apply(op, x, weight, x_zero, *([] if is_zero(zero) else [g.cast(zero, INT32)]))


def _with_wider_groups(
    g: GraphBuilder, op: IntegerConv, weight: Value, zero: Value
) -> tuple[IntegerConv, Value]:
    """Joins groups too narrow to fill a vector. Weights between them are the zero point."""
    outputs, depth, *kernel_size = static(weight.shape)
    each = outputs // op.groups
    fitting = [n for n in range(2, _GROUP_OUTPUTS // max(each, 1) + 1) if op.groups % n == 0]
    if not fitting or not weight.is_constant or (each, depth) == (1, 1):
        return op, weight
    count, taps = fitting[-1], math.prod(kernel_size)
    is_own = np.arange(outputs)[:, None] // max(each, 1) % count == np.arange(count)
    parts = constant(is_own[..., None]), g.reshape(weight, (outputs, 1, depth * taps)), along(g, zero, 0, 3)
    joined = g.reshape(g.pointwise(where, *parts), (outputs, count * depth, *kernel_size))
    return dataclasses.replace(op, groups=op.groups // count), joined
