"""The quantised ops that onnxruntime's quantiser and optimiser write."""

from __future__ import annotations

from tallow.frontends.common.importers import Flag, Ints
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.importers.quantized import rescaling
from tallow.frontends.onnx.importers.windows import AutoPad, average_pool
from tallow.frontends.onnx.registry import MICROSOFT, importer
from tallow.ir.formula import where
from tallow.ir.graph import Value
from tallow.ir.sizes import product
from tallow.ir.types import FLOAT32
from tallow.ops.builder import constant
from tallow.ops.compose import activations, quantized
from tallow.ops.compose.arithmetic import add, elementwise, reduce, scaled, swap_last
from tallow.ops.conversions import Quantize
from tallow.ops.quantized import DynamicQuantize
from tallow.ops.reductions import Softmax


@importer("MatMulIntegerToFloat", domain=MICROSOFT)
def scaled_product(
    g: ImportContext,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    product = g.cast(quantized.integer_matmul(g, a, b, a_zero, b_zero), FLOAT32)
    scales = (quantized.fitted(g, scale, product.shape) for scale in (a_scale, b_scale))
    return add(g, elementwise(g, "mul", product, elementwise(g, "mul", *scales)), bias)


@importer("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    g: ImportContext,
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    a, scale, zero = g.apply_many(DynamicQuantize(), a)
    return scaled_product(g, a, b, g.reshape(scale, ()), b_scale, g.reshape(zero, ()), b_zero, bias)


@importer("QGemm", domain=MICROSOFT)
def quantized_gemm(
    g: ImportContext,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Value:
    g.expect_rank(a, 2)
    g.expect_rank(b, 2)
    a, b = swap_last(g, a) if transA else a, swap_last(g, b) if transB else b
    a_scale, a_zero = quantized.single(g, a_scale), quantized.single(g, a_zero)
    y = quantized.integer_matmul(g, a, b, a_zero, b_zero)
    factor = rescaling(g, scaled(g, a_scale, alpha), b_scale, y_scale or constant(1, FLOAT32))
    if y_scale is None:
        return elementwise(g, "mul", g.cast(add(g, y, c), FLOAT32), quantized.fitted(g, factor, y.shape))
    return quantized.requantize(g, y, factor, y_zero or constant(0, a.dtype), c)


def _real(g: ImportContext, x: Value, scale: Value, zero: Value | None) -> Value:
    return quantized.dequantize(g, x, quantized.single(g, scale), zero and quantized.single(g, zero))


def _like(g: ImportContext, x: Value, y: Value, scale: Value | None, zero: Value | None) -> Value:
    """`y`, quantised to the dtype of `x`."""
    if scale is None:
        raise g.invalid("the scale of its output is missing")
    return quantized.convert(
        g, Quantize(dtype=x.dtype), y, quantized.single(g, scale), zero and quantized.single(g, zero)
    )


@importer("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def binary(
    g: ImportContext,
    a: Value,
    a_scale: Value,
    a_zero: Value | None = None,
    b: Value | None = None,
    b_scale: Value | None = None,
    b_zero: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
) -> Value:
    if b is None or b_scale is None:
        raise g.invalid("its second operand is missing")
    op = g.step.origin.kind.removeprefix("QLinear").lower()
    return _like(
        g, a, elementwise(g, op, _real(g, a, a_scale, a_zero), _real(g, b, b_scale, b_zero)), scale, zero
    )


@importer("QLinearSigmoid", domain=MICROSOFT)
def sigmoid(
    g: ImportContext,
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
) -> Value:
    return _like(g, x, elementwise(g, "sigmoid", _real(g, x, x_scale, x_zero)), scale, zero)


@importer("QLinearLeakyRelu", domain=MICROSOFT)
def leaky_relu(
    g: ImportContext,
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _like(g, x, activations.leaky_relu(g, _real(g, x, x_scale, x_zero), alpha), scale, zero)


@importer("QLinearGlobalAveragePool", domain=MICROSOFT)
def global_average_pool(
    g: ImportContext,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    scale: Value,
    zero: Value,
    *,
    channels_last: Flag = 0,
) -> Value:
    axes = range(2 - channels_last, x.rank - channels_last)
    return _like(g, x, reduce(g, "mean", _real(g, x, x_scale, x_zero), axes), scale, zero)


@importer("QLinearAveragePool", domain=MICROSOFT)
def windowed_average_pool(
    g: ImportContext,
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    channels_last: Flag = 0,
    count_include_pad: Flag = 0,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    real = _real(g, x, x_scale, x_zero)
    y = average_pool(
        g,
        g.transpose(real, (0, x.rank - 1, *range(1, x.rank - 1))) if channels_last else real,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return _like(g, x, g.transpose(y, (0, *range(2, x.rank), 1)) if channels_last else y, scale, zero)


@importer("QLinearSoftmax", domain=MICROSOFT)
def softmax(
    g: ImportContext,
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    real, axis = _real(g, x, x_scale, x_zero), g.axis(axis, x.rank)
    if opset < 13:  # The old op covers every axis from `axis` on.
        real = g.reshape(real, (*x.shape[:axis], product(x.shape[axis:])))
    return _like(g, x, g.reshape(g.apply(Softmax(axis), real), x.shape), scale, zero)


@importer("QLinearWhere", domain=MICROSOFT)
def select(
    g: ImportContext,
    condition: Value,
    yes: Value,
    yes_scale: Value,
    yes_zero: Value,
    no: Value,
    no_scale: Value,
    no_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    choices = _real(g, yes, yes_scale, yes_zero), _real(g, no, no_scale, no_zero)
    return _like(g, yes, g.pointwise(where, condition, *choices), scale, zero)


@importer("QLinearConcat", domain=MICROSOFT)
def concat(g: ImportContext, scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    if not triples or len(triples) % 3:
        raise g.invalid("each part needs a scale and a zero point")
    parts = [
        _like(g, zero, _real(g, x, x_scale, x_zero), scale, zero)
        for x, x_scale, x_zero in zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    ]
    return g.concat(parts, g.axis(axis, parts[0].rank))
