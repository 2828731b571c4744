"""The fused layers that onnxruntime's optimiser writes. Each is taken apart, and passes fuse it again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from tallow.frontends.common.importers import Flag, Floats, Ints
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.importers import experimental
from tallow.frontends.onnx.importers.activations import elu, hard_sigmoid, leaky_relu, selu, thresholded_relu
from tallow.frontends.onnx.importers.linear import gemm
from tallow.frontends.onnx.importers.normalization import inverse_root, mean_square, moments
from tallow.frontends.onnx.importers.windows import AutoPad, conv
from tallow.frontends.onnx.registry import MICROSOFT, importer
from tallow.ir.graph import Value
from tallow.ir.types import FLOAT32, INT32
from tallow.ops.compose import activations, norms
from tallow.ops.compose.arithmetic import add, elementwise, matmul, reduce, scaled, swap_last
from tallow.ops.compose.quantized import dequantize
from tallow.ops.compose.slicing import full, take

Activation = Literal["", "Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Clip", "HardSwish"]
GemmActivation = Literal[
    "",
    "Relu",
    "Tanh",
    "Sigmoid",
    "LeakyRelu",
    "HardSigmoid",
    "Elu",
    "Selu",
    "Softplus",
    "Softsign",
    "ThresholdedRelu",
    "ScaledTanh",
    "ParametricSoftplus",
]


# What onnxruntime fuses into a Gemm, with the attributes that each takes.
_WITH_ATTRIBUTES: dict[str, tuple[Callable[..., Value], tuple[str, ...]]] = {
    "LeakyRelu": (leaky_relu, ("alpha",)),
    "HardSigmoid": (hard_sigmoid, ("alpha", "beta")),
    "Elu": (elu, ("alpha",)),
    "Selu": (selu, ("alpha", "gamma")),
    "Softplus": (activations.softplus, ()),
    "Softsign": (activations.softsign, ()),
    "ThresholdedRelu": (thresholded_relu, ("alpha",)),
    "ScaledTanh": (experimental.scaled_tanh, ("alpha", "beta")),
    "ParametricSoftplus": (experimental.parametric_softplus, ("alpha", "beta")),
}


def _activated(g: ImportContext, x: Value, activation: str, numbers: Floats) -> Value:
    wanted = {"LeakyRelu": 1, "HardSigmoid": 2, "Clip": 2}.get(activation, 0)
    if len(numbers) < wanted:
        raise g.invalid(f"the activation {activation} takes {wanted} parameters, and is given {len(numbers)}")
    if activation in ("Tanh", "Sigmoid"):
        return elementwise(g, activation.lower(), x)
    if activation == "LeakyRelu":
        return activations.leaky_relu(g, x, numbers[0])
    if wanted:
        return (activations.clip if activation == "Clip" else activations.hard_sigmoid)(g, x, *numbers[:2])
    return (activations.relu if activation == "Relu" else activations.hard_swish)(g, x) if activation else x


@importer("FusedConv", domain=MICROSOFT)
def fused_conv(
    g: ImportContext,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: Activation = "",
    activation_params: Floats = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = dict(dilations=dilations, kernel_shape=kernel_shape, pads=pads, strides=strides)  # noqa: C408
    y = conv(g, x, weight, bias, auto_pad=auto_pad, group=group, **window)
    return _activated(g, add(g, y, residual), activation, activation_params)


@importer("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    g: ImportContext,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: GemmActivation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = gemm(g, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    if activation not in _WITH_ATTRIBUTES:
        return _activated(g, y, activation, ())
    function, names = _WITH_ATTRIBUTES[activation]
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return function(g, y, **{name: given[name] for name in names if given[name] is not None})


@importer("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    g: ImportContext,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
    transBatchA: Flag = 0,
    transBatchB: Flag = 0,
) -> Value:
    def turned(x: Value, rows_first: int, swapped: int) -> Value:
        if rows_first and x.rank > 2:
            x = g.transpose(x, (*range(1, x.rank - 1), 0, x.rank - 1))
        return swap_last(g, x) if swapped and x.rank > 1 else x

    return scaled(g, matmul(g, turned(a, transBatchA, transA), turned(b, transBatchB, transB)), alpha)


@importer("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def gelu(g: ImportContext, x: Value, bias: Value | None = None) -> Value:
    return activations.gelu(g, add(g, x, bias), approximate=g.step.origin.kind == "FastGelu")


@importer("QuickGelu", domain=MICROSOFT)
def quick_gelu(g: ImportContext, x: Value, *, alpha: float = 1.702) -> Value:
    return activations.silu(g, x, alpha)


def _skip_norm(
    g: ImportContext, total: Value, scale: Value, shift: Value | None, epsilon: float, *, centered: bool
) -> tuple[Value | None, ...]:
    axes = [total.rank - 1]
    y = norms.layer_norm(g, total, axes, scale, shift, epsilon, centered=centered)
    if not g.wants(1) and not g.wants(2):
        return y, None, None, total
    if centered:
        mean, variance = moments(g, total, axes)
    else:
        mean, variance = full(g, (*total.shape[:-1], 1), 0, FLOAT32), mean_square(g, total, axes)
    inverse = inverse_root(g, variance, epsilon)
    y, total = (g.convert(x, g.declared_dtype(scale)) for x in (y, total))
    return y, g.convert(mean, FLOAT32), g.convert(inverse, FLOAT32), total


@importer("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    g: ImportContext,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value | None, ...]:
    return _skip_norm(g, add(g, add(g, x, bias), skip), scale, shift, epsilon, centered=True)


@importer("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    g: ImportContext,
    x: Value,
    skip: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value | None, ...]:
    return _skip_norm(g, add(g, add(g, x, bias), skip), scale, None, epsilon, centered=False)


@importer("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    g: ImportContext,
    ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    positions: Value | None = None,
    segments: Value | None = None,
    scale: Value | None = None,
    shift: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    g.expect_rank(ids, 2)
    if not (words and positions and scale and shift) or (segment_ids is None) != (segments is None):
        raise g.invalid("one of its inputs is missing")
    placed = take(g, positions, position_ids, 0) if position_ids else g.slice(positions, 0, 0, ids.shape[1])
    total = add(g, take(g, words, ids, 0), placed)
    if segments and segment_ids:
        total = add(g, total, take(g, segments, segment_ids, 0))
    lengths = full(g, ids.shape[:1], 0, INT32)
    if mask:
        lengths = reduce(g, "sum", g.pointwise(lambda x: x.equals(1).cast(INT32), mask), [1], keep=False)
    return norms.layer_norm(g, total, [2], scale, shift, epsilon), lengths, total


@importer("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_normalization(
    g: ImportContext,
    ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    positions: Value | None = None,
    segments: Value | None = None,
    scale: Value | None = None,
    shift: Value | None = None,
    mask: Value | None = None,
    *steps_and_zeros: Value,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    tables = [words, positions, segments, scale, shift]
    if len(steps_and_zeros) != 2 * len(tables):
        raise g.invalid("each of its five tables needs a scale and a zero point")
    words, positions, segments, scale, shift = (
        table and dequantize(g, table, step, zero)
        for table, step, zero in zip(tables, steps_and_zeros[:5], steps_and_zeros[5:], strict=True)
    )
    inputs = segment_ids, words, positions, segments, scale, shift, mask
    return embed_layer_normalization(g, ids, *inputs, epsilon=epsilon)[:2]
