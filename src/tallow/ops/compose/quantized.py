"""Quantisation, and exact products and convolutions of 8-bit integers."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tallow.ir.graph import Value
from tallow.ir.guards import at_least, equal
from tallow.ir.sizes import Shape, product, static
from tallow.ir.types import FLOAT32, INT32, replaced
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose import windows
from tallow.ops.compose.arithmetic import add, along, elementwise, matmul
from tallow.ops.compose.slicing import pad
from tallow.ops.conversions import AffineConversion, Dequantize
from tallow.ops.quantized import INT8, UINT8, IntegerMatMul, rounded_into

# So many products of 8-bit differences have an exact sum in float32.
_MAX_EXACT_TERMS = 2**24 // 255**2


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


def requantize(g: GraphBuilder, x: Value, factor: Value, zero: Value) -> Value:
    """`x * factor`, quantised to the dtype of `zero`."""
    limits = np.iinfo(zero.dtype)
    scaled = elementwise(g, "mul", g.cast(x, factor.dtype), factor)
    y = g.pointwise(
        lambda x, zero: rounded_into(x, zero, limits.min, limits.max), scaled, g.cast(zero, factor.dtype)
    )
    return g.cast(y, zero.dtype)


class Rescale(NamedTuple):
    """From a layer's sums to its quantised result. `bias` and `factor` may differ by output channel."""

    bias: Value | None
    factor: Value
    zero: Value

    def apply(self, g: GraphBuilder, sums: Value, channels: Shape) -> Value:
        def shaped(x: Value) -> Value:
            return g.reshape(g.cast(x, FLOAT32), () if x.type.size == 1 else channels)

        total = add(g, g.cast(sums, FLOAT32), self.bias and shaped(self.bias))
        return requantize(g, total, shaped(self.factor), self.zero)


def _zero_point(g: GraphBuilder, x: Value, zero: Value | None) -> Value:
    if x.dtype not in (UINT8, INT8) or (zero is not None and zero.dtype != x.dtype):
        given = f"{x.type}" + (f" with the zero point {zero.type}" if zero else "")
        raise g.facts.error(f"it can't take {given}", "use uint8 or int8, with a zero point of the same type")
    return constant(0, x.dtype) if zero is None else zero


def _moved_to(g: GraphBuilder, x: Value, dtype: np.dtype) -> Value:
    """The same numbers moved by 128 into the other 8-bit type, which leaves their differences as they are."""
    return x if x.dtype == dtype else g.pointwise(lambda x: (x.cast(UINT8) ^ 128).cast(dtype), x)


def _fitted(g: GraphBuilder, zero: Value, x: Value, depth_axis: int) -> Value:
    """`zero` with a literal 1 on each axis along which it repeats."""
    if x.rank < 2:
        return g.reshape(zero, ())
    own = g.with_rank(zero, x.rank).shape
    if not g.facts.decide(equal(own[depth_axis], 1), guess=True):
        raise g.facts.error(f"the zero point {zero.type} does not fit {x.type}")
    shapes = [replaced(shape, len(shape) + depth_axis, 1) for shape in (own, x.shape)]
    return g.reshape(zero, g.aligned(shapes)[0])


def integer_matmul(g: GraphBuilder, a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    """`numpy.matmul` of the differences from the zero points, which broadcast to their tensors."""
    a, a_zero = (_moved_to(g, x, UINT8) for x in (a, _zero_point(g, a, a_zero)))
    b, b_zero = (_moved_to(g, x, INT8) for x in (b, _zero_point(g, b, b_zero)))
    zeros = [_fitted(g, a_zero, a, -1)]
    if not is_zero(b_zero):
        zeros.append(_fitted(g, g.cast(b_zero, INT32), b, -2))
    return matmul(g, a, b, IntegerMatMul(), *zeros)


def integer_conv(
    g: GraphBuilder,
    x: Value,
    weight: Value,
    x_zero: Value | None,
    weight_zero: Value | None,
    window: windows.Window,
    groups: int,
    rescale: Rescale | None = None,
) -> Value:
    """In int32, unless it is rescaled. x has one zero point, and the weights one or one for each output."""
    weight = windows.fixed_shape(g, weight)
    x_zero, weight_zero = g.reshape(_zero_point(g, x, x_zero), ()), _zero_point(g, weight, weight_zero)
    outputs, inputs, *taps = static(weight.shape)
    if groups < 1 or outputs % groups:
        raise g.facts.error(f"{outputs} output channels don't divide into {groups} groups")
    cause = "the input has {} channels, but the weights take {}"
    g.facts.require(equal(x.shape[1], inputs * groups), cause, x.shape[1], inputs * groups)
    if groups > 1 and inputs == 1 and math.prod(taps) <= _MAX_EXACT_TERMS:
        centred = [
            elementwise(g, "sub", g.cast(each, FLOAT32), g.cast(zero, FLOAT32))
            for each, zero in ((x, x_zero), (weight, along(g, weight_zero, 0, weight.rank)))
        ]
        y = windows.conv(g, centred[0], centred[1], None, window, groups)
        return rescale.apply(g, y, (outputs, *(1,) * len(taps))) if rescale else g.cast(y, INT32)
    patches = _patches(g, x, x_zero, window, groups)
    batch, *space, _, depth = patches.shape
    rows = g.transpose(g.reshape(patches, (batch * product(space), groups, depth)), (1, 0, 2))
    weight = g.reshape(weight, (groups, outputs // groups, inputs, *taps))
    weight = g.transpose(weight, (0, *range(3, weight.rank), 2, 1))
    weight = g.reshape(weight, (groups, depth, outputs // groups))
    if weight_zero.type.size != 1:
        weight_zero = g.reshape(weight_zero, (groups, 1, outputs // groups))
    y = integer_matmul(g, rows, weight, x_zero, weight_zero)
    y = g.transpose(rescale.apply(g, y, (groups, 1, outputs // groups)) if rescale else y, (1, 0, 2))
    return g.transpose(g.reshape(y, (batch, *space, outputs)), (0, x.rank - 1, *range(1, x.rank - 1)))


def _patches(g: GraphBuilder, x: Value, fill: Value, window: windows.Window, groups: int) -> Value:
    """[batch, *positions, groups, the window's cells times a group's channels]."""
    x = g.transpose(x, (0, *range(2, x.rank), 1))
    x = pad(g, x, (0, *window.before, 0), (0, *window.after, 0), fill=fill)
    x = g.reshape(x, (*x.shape[:-1], groups, x.shape[-1] // groups))
    for axis in range(len(window.sizes), 0, -1):
        size, stride, dilation, span = (
            each[axis - 1] for each in (window.sizes, window.strides, window.dilations, window.spans)
        )
        cause = "the padded input is {} long, and the window spans {}"
        g.facts.require(at_least(x.shape[axis], span), cause, x.shape[axis], span)
        count = (x.shape[axis] - span) // stride + 1
        x = g.concat([g.slice(x, axis, tap * dilation, count, stride) for tap in range(size)], x.rank - 1)
    return x
