"""Quantised models."""

from __future__ import annotations

from typing import Literal

import numpy as np

from tallow.ir.facts import equal
from tallow.ir.graph import Value
from tallow.ir.sizes import ceil_div
from tallow.ir.types import FLOAT32, replaced
from tallow.onnx.dtypes import dtype_of, is_half
from tallow.onnx.importers.elementwise import cast_to
from tallow.onnx.importers.windows import AutoPad, kernel_sizes, read_window
from tallow.onnx.lowering import Lowering
from tallow.onnx.registry import MICROSOFT, Ints, importer
from tallow.ops.compose import quantized
from tallow.ops.compose.arithmetic import add, along, broadcast_to, elementwise
from tallow.ops.movement import Repeat
from tallow.ops.quantized import UINT8, DynamicQuantize

_NARROW_NOTE = "a host step for types of fewer than 8 bits and for 8-bit floats, unless they are constants"
_NARROW_RANGES = {"int4": (-8, 7), "uint4": (0, 15), "int2": (-2, 1), "uint2": (0, 3)}


def spread(g: Lowering, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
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
    blocks = broadcast_to(g, parameter, replaced(x.shape, axis, ceil_div(x.shape[axis], block_size)))
    factors = tuple(block_size if other == axis else 1 for other in range(x.rank))
    return g.slice(g.apply(Repeat(factors), blocks), axis, 0, x.shape[axis])


def _as_float(g: Lowering, x: Value | None) -> Value | None:
    return x and (g.cast(x, FLOAT32) if x.dtype.isbuiltin == 1 else cast_to(g, x, FLOAT32))


def _narrowed(g: Lowering, x: Value, dtype: np.dtype) -> Value:
    """float32 numbers that `dtype` can hold."""
    return g.cast(g.cast(x, dtype), FLOAT32)


@importer("QuantizeLinear", note=_NARROW_NOTE)
@importer("QuantizeLinear", domain=MICROSOFT, note=_NARROW_NOTE)
def quantize_linear(
    g: Lowering,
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
    # The quotient is rounded to the scale's type, which decides the side of many a tie.
    working = dtype_of(precision) if precision else g.declared_dtype(scale)
    working = working if is_half(working) else FLOAT32
    x, scale = (_narrowed(g, _as_float(g, each) or each, working) for each in (x, scale))
    zero = None if quantized.is_zero(zero) else _as_float(g, zero)
    zero = zero and spread(g, zero, x, axis, block_size)
    y = _narrowed(g, elementwise(g, "div", x, spread(g, scale, x, axis, block_size)), working)
    if dtype.name in _NARROW_RANGES:
        y = quantized.saturate(g, y, zero, *_NARROW_RANGES[dtype.name])
    elif dtype.kind in "iu" and dtype.itemsize <= 2:
        y = quantized.saturate(g, y, zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
    elif dtype.name.startswith(("float8", "float6", "float4")):
        y = add(g, y, zero)
    else:
        raise g.invalid(f"quantising to {dtype} is not supported")
    return cast_to(g, y, dtype, saturate)


@importer("DequantizeLinear", note=_NARROW_NOTE)
@importer("DequantizeLinear", domain=MICROSOFT, note=_NARROW_NOTE)
def dequantize_linear(
    g: Lowering,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 1, 10, 16] = 0,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else g.declared_dtype(scale)
    x, scale, zero = _as_float(g, x) or x, _as_float(g, scale) or scale, _as_float(g, zero)
    zero = zero and spread(g, zero, x, axis, block_size)
    y = quantized.dequantize(g, x, spread(g, scale, x, axis, block_size), zero)
    return g.convert(y, dtype if is_half(dtype) else FLOAT32)


@importer("DynamicQuantizeLinear")
def dynamic_quantize_linear(g: Lowering, x: Value) -> tuple[Value, Value, Value]:
    y, scale, zero = g.apply_many(DynamicQuantize(), x)
    return y, g.reshape(scale, ()), g.reshape(zero, ())


def _by_row(g: Lowering, parameter: Value) -> Value:
    return g.reshape(parameter, (*parameter.shape, 1)) if parameter.rank == 1 else parameter


@importer("MatMulInteger")
def matmul_integer(
    g: Lowering, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return quantized.integer_matmul(g, a, b, a_zero and _by_row(g, a_zero), b_zero)


def rescaling(g: Lowering, x_scale: Value, weight_scale: Value, y_scale: Value) -> Value:
    return g.pointwise(lambda x, weight, y: x * weight / y, x_scale, weight_scale, y_scale)


@importer("QLinearMatMul")
def qlinear_matmul(
    g: Lowering,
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
    g: Lowering,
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
    return quantized.integer_conv(g, x, weight, x_zero, weight_zero, window, group)


@importer("QLinearConv")
def qlinear_conv(
    g: Lowering,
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
    weight_scale, weight_zero = (spread(g, each, weight, 0) for each in (weight_scale, weight_zero))
    factor = rescaling(g, g.reshape(x_scale, ()), weight_scale, g.reshape(y_scale, ()))
    rescale = quantized.Rescale(bias, factor, g.reshape(y_zero, ()))
    return quantized.integer_conv(g, x, weight, x_zero, weight_zero, window, group, rescale)
