"""Quantised models."""

from __future__ import annotations

from typing import Literal

from tallow.frontends.common.importers import Ints
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.dtypes import dtype_of
from tallow.frontends.onnx.importers.elementwise import cast_to
from tallow.frontends.onnx.importers.windows import AutoPad, kernel_sizes, read_window
from tallow.frontends.onnx.registry import MICROSOFT, importer
from tallow.ir.graph import Value
from tallow.ir.guards import equal
from tallow.ir.sizes import ceil_div
from tallow.ir.types import FLOAT32, is_half, replaced
from tallow.ops.compose import quantized
from tallow.ops.compose.arithmetic import add, along, broadcast_to
from tallow.ops.conversions import Dequantize, Quantize, integer_range
from tallow.ops.quantized import UINT8, DynamicQuantize, IntegerConv

_NARROW_NOTE = "a host step for types of fewer than 8 bits and for 8-bit floats, unless they are constants"


@quantized.checking_parameters()
def spread(g: ImportContext, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point for the whole of `x`, for each slice along `axis`, or for each block."""
    if block_size < 0:
        raise g.invalid(f"block_size is {block_size}")
    if parameter.rank <= 1 and g.facts.decide(equal(parameter.type.size, 1), guess=False):
        return g.reshape(parameter, ())
    axis = g.axis(axis, x.rank)
    if not block_size:
        g.expect_rank(parameter, 1)
        cause = "{} scales or zero points don't fit axis {} of {}"
        g.facts.require(equal(parameter.shape[0], x.shape[axis]), cause, parameter.shape[0], axis, x.shape)
        return along(g, parameter, axis, x.rank)
    return broadcast_to(g, parameter, replaced(x.shape, axis, ceil_div(x.shape[axis], block_size)))


def _as_float(g: ImportContext, x: Value) -> Value:
    return g.cast(x, FLOAT32) if x.dtype.isbuiltin == 1 else cast_to(g, x, FLOAT32)


def _blocks(x: Value, axis: int, block_size: int) -> tuple[int, int]:
    """The `axis` and `block_size` of a conversion. A single scale fits whatever the axis is."""
    return (axis % x.rank, block_size) if block_size and -x.rank <= axis < x.rank else (0, 0)


@importer("QuantizeLinear", note=_NARROW_NOTE)
@importer("QuantizeLinear", domain=MICROSOFT, note=_NARROW_NOTE)
def quantize_linear(
    g: ImportContext,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: Literal[0, 1, 10, 16] = 0,
    saturate: int = 1,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else UINT8 if zero is None else zero.dtype
    if zero is not None and zero.dtype != dtype:
        raise g.invalid(f"output_dtype is {dtype}, but the zero point is {zero.dtype}")
    working = dtype_of(precision) if precision else g.declared_dtype(scale)
    op = Quantize(*_blocks(x, axis, block_size), dtype, working if is_half(working) else None)
    x, scale = _as_float(g, x), spread(g, _as_float(g, scale), x, axis, block_size)
    zero = zero and spread(g, zero, x, axis, block_size)
    zero = None if quantized.is_zero(zero) else zero
    if integer_range(dtype) and dtype.itemsize <= 2:
        return quantized.convert(g, op, x, scale, zero)
    if not dtype.name.startswith(("float8", "float6", "float4")):
        raise g.invalid(f"quantising to {dtype} is not supported")
    y, offset = op.quotient(g, x, scale, zero)
    return cast_to(g, add(g, y, zero and offset), dtype, saturate)


@importer("DequantizeLinear", note=_NARROW_NOTE)
@importer("DequantizeLinear", domain=MICROSOFT, note=_NARROW_NOTE)
def dequantize_linear(
    g: ImportContext,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 1, 10, 16] = 0,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else g.declared_dtype(scale)
    scale, zero = (
        spread(g, _as_float(g, scale), x, axis, block_size),
        zero and spread(g, zero, x, axis, block_size),
    )
    y = quantized.convert(g, Dequantize(*_blocks(x, axis, block_size)), x, scale, zero)
    if x.is_constant and is_half(dtype):  # Rounding weights here would keep them from staying packed.
        return g.narrow(y, dtype)
    return g.convert(y, dtype if is_half(dtype) else FLOAT32)


@importer("DynamicQuantizeLinear")
def dynamic_quantize_linear(g: ImportContext, x: Value) -> tuple[Value, Value, Value]:
    y, scale, zero = g.apply_many(DynamicQuantize(), x)
    return y, g.reshape(scale, ()), g.reshape(zero, ())


def _by_row(g: ImportContext, parameter: Value) -> Value:
    return g.reshape(parameter, (*parameter.shape, 1)) if parameter.rank == 1 else parameter


@importer("MatMulInteger")
def matmul_integer(
    g: ImportContext, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return quantized.integer_matmul(g, a, b, a_zero and _by_row(g, a_zero), b_zero)


@quantized.checking_parameters()
def rescaling(g: ImportContext, x_scale: Value, weight_scale: Value, y_scale: Value) -> Value:
    return g.pointwise(lambda x, weight, y: x * weight / y, x_scale, weight_scale, y_scale)


@importer("QLinearMatMul")
def qlinear_matmul(
    g: ImportContext,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    a_scale, b_scale, y_scale, y_zero = (
        g.reshape(x, ()) if x.type.size == 1 else x for x in (a_scale, b_scale, y_scale, y_zero)
    )
    factor = rescaling(g, _by_row(g, a_scale), b_scale, y_scale)
    return quantized.requantize(g, matmul_integer(g, a, b, a_zero, b_zero), factor, y_zero)


@importer("ConvInteger")
def conv_integer(
    g: ImportContext,
    x: Value,
    weight: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = read_window(g, x, kernel_sizes(g, weight, kernel_shape), strides, dilations, pads, auto_pad)
    weight_zero = weight_zero and spread(g, weight_zero, weight, 0)
    op = IntegerConv(window.strides, window.dilations, window.before, window.after, group)
    return quantized.integer_conv(g, op, x, weight, x_zero, weight_zero)


@importer("QLinearConv")
def qlinear_conv(
    g: ImportContext,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = read_window(g, x, kernel_sizes(g, weight, kernel_shape), strides, dilations, pads, auto_pad)
    op = IntegerConv(window.strides, window.dilations, window.before, window.after, group)
    weight_scale, weight_zero = (spread(g, each, weight, 0) for each in (weight_scale, weight_zero))
    sums = quantized.integer_conv(g, op, x, weight, x_zero, weight_zero)
    x_scale, y_scale, y_zero = (quantized.single(g, each) for each in (x_scale, y_scale, y_zero))
    factor = along(g, rescaling(g, x_scale, weight_scale, y_scale), 1, x.rank)
    bias = bias and along(g, bias, 1, x.rank)
    return quantized.requantize(g, sums, factor, y_zero, bias)
