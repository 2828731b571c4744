"""Experimental ops that ONNX has dropped, and that converted Caffe, CNTK and Core ML models still hold."""

from __future__ import annotations

from tallow.frontends.common.importers import Floats, Ints
from tallow.frontends.common.lowering import ImportContext, OnHost
from tallow.frontends.onnx.importers.slicing import slice_
from tallow.frontends.onnx.registry import importer
from tallow.ir.formula import scalar
from tallow.ir.graph import Value
from tallow.ir.guards import at_least, equal
from tallow.ops.builder import constant
from tallow.ops.compose.activations import like, softplus_term
from tallow.ops.compose.arithmetic import along, scaled
from tallow.ops.compose.norms import scale_and_shift


@importer("Affine")
def affine(g: ImportContext, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return scale_and_shift(g, x, like(x, alpha), like(x, beta))


@importer("Scale")
def scale_(g: ImportContext, x: Value, *, scale: float = 1.0) -> Value:
    return scaled(g, x, scale)


@importer("ImageScaler")
def image_scaler(g: ImportContext, x: Value, *, scale: float = 1.0, bias: Floats = ()) -> Value:
    g.expect_rank(x, 4)
    if not bias:
        return scaled(g, x, scale)
    g.facts.require(equal(x.shape[1], len(bias)), "{} biases don't fit the image {}", len(bias), x.shape)
    return scale_and_shift(g, x, like(x, scale), along(g, constant(bias, x.dtype), 1, 4))


@importer("ScaledTanh")
def scaled_tanh(g: ImportContext, x: Value, *, alpha: float, beta: float) -> Value:
    return g.pointwise(lambda x, a, b: a * scalar("tanh", x * b), x, like(x, alpha), like(x, beta))


@importer("ParametricSoftplus")
def parametric_softplus(g: ImportContext, x: Value, *, alpha: float, beta: float) -> Value:
    return g.pointwise(lambda x, a, b: a * softplus_term(x * b), x, like(x, alpha), like(x, beta))


@importer("Crop")
def crop(g: ImportContext, x: Value, *, border: Ints, scale: Ints = ()) -> Value:
    """`border` is left, top, right and bottom. A `scale` is the height and the width that are kept."""
    g.expect_rank(x, 4)
    if len(border) != 4 or len(scale) not in (0, 2) or min(border + scale) < 0:
        raise g.invalid(f"it can't take border={list(border)} and scale={list(scale)}")
    left, top, right, bottom = border
    kept = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    for axis, start, size in zip((2, 3), (top, left), kept, strict=True):
        for room in (size, x.shape[axis] - start - size):
            g.facts.require(at_least(room, 0), "the image {} is smaller than its crop", x.shape)
        x = g.slice(x, axis, start, size)
    return x


@importer("DynamicSlice")
def dynamic_slice(
    g: ImportContext, x: Value, starts: Value, ends: Value, axes: Value | None = None
) -> Value | OnHost:
    return slice_(g, x, starts, ends, axes)
