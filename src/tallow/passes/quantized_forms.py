"""Reads from a graph how its floats are stored: as integers with a scale and a zero point."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tallow.ir.graph import Node, Value
from tallow.ir.sizes import is_static, static
from tallow.ir.types import FLOAT32
from tallow.ops.builder import Deferred, GraphBuilder, constant, has_symbols
from tallow.ops.conversions import Conversion, Dequantize, Quantize, integer_range
from tallow.ops.movement import Pad
from tallow.ops.quantized import INT8, UINT8
from tallow.ops.views import ViewOp

MAX_KNOWN_ELEMENTS = 1 << 18  # A bias for each word of a vocabulary.
MAX_STEPS = 24  # Of a search up the graph.


def numbers(value: Value, steps: int = 6) -> np.ndarray | None:
    """The elements of a small tensor that follows from constants, though a conversion may lie between."""
    if not is_static(value.shape) or static([value.type.size])[0] > MAX_KNOWN_ELEMENTS:
        return None
    if value.is_constant:
        return value.data
    node = value.node
    if node is None or not steps or not isinstance(node.op, Conversion | ViewOp) or has_symbols(node.op):
        return None
    known = []
    for x in node.inputs:
        if (array := numbers(x, steps - 1)) is None:
            return None
        known.append(array)
    return np.asarray(node.op.reference(*known))


def parameters(node: Node) -> tuple[np.ndarray, np.ndarray] | None:
    """A conversion's scale and zero point as float32, if they are constants that broadcast."""
    assert isinstance(node.op, Quantize | Dequantize)
    arrays = [array for x in node.inputs[1:] if (array := numbers(x)) is not None]
    if len(arrays) < len(node.inputs) - 1 or node.op.block_size or arrays[0].dtype != FLOAT32:
        return None
    scale, zero = (
        arrays[0],
        arrays[1].astype(FLOAT32) if arrays[1:] else np.zeros((1,) * arrays[0].ndim, FLOAT32),
    )
    return (scale, zero) if np.isfinite(scale).all() and np.isfinite(zero).all() else None


class Affine(NamedTuple):
    """`(levels - zero) * scale`. The arrays have the rank of the integer `levels`."""

    levels: Value
    scale: np.ndarray
    zero: np.ndarray

    @staticmethod
    def of(value: Value) -> Affine | None:
        node = value.node
        if node is None or not isinstance(node.op, Dequantize) or node.inputs[0].shape != value.shape:
            return None
        found = parameters(node) if integer_range(node.inputs[0].dtype) else None
        return Affine(node.inputs[0], *found) if found else None

    @property
    def is_activation(self) -> bool:
        """Whether it is in the form that integer kernels read: uint8, with one scale and one zero point."""
        is_single = self.scale.size == self.zero.size == 1
        return self.levels.dtype == UINT8 and is_single and self.zero.item() in range(256)

    @property
    def zero_point(self) -> Value:
        return constant(self.zero, UINT8)

    def build(self, g: GraphBuilder) -> Value:
        arrays = [self.scale, self.zero] if self.zero.any() else [self.scale]
        return g.apply(
            Dequantize(), self.levels, *(g.with_rank(constant(x, FLOAT32), self.levels.rank) for x in arrays)
        )

    def moved(self, levels: Value) -> Affine:
        """The same single scale and zero point, for other levels."""
        return Affine(levels, *(x.reshape((1,) * levels.rank) for x in (self.scale, self.zero)))


def activation(value: Value) -> Affine | None:
    form = Affine.of(value)
    return form if form and form.is_activation else None


def dequantizer(value: Value) -> tuple[Node | None, list[Node]]:
    """The `Dequantize` that `value` is a rearrangement of, and the nodes between them in order."""
    chain: list[Node] = []
    while (node := value.node) and isinstance(node.op, ViewOp | Pad) and len(chain) < MAX_STEPS:
        chain.insert(0, node)
        value = node.inputs[0]
    return (node, chain) if node and isinstance(node.op, Dequantize) else (None, [])


class Unsuitable(Exception):
    """Why a layer can't run on integers."""


def weights(g: GraphBuilder, value: Value, depth_axes: tuple[int, ...]) -> Affine:
    """`value` as bytes, whose scale and zero point are the same along `depth_axes`."""
    node, chain = dequantizer(value)
    if node is None:
        raise Unsuitable("its weights are not quantised")
    form = Affine.of(node.output)
    low, high = integer_range(node.inputs[0].dtype) or (0, 1 << 16)
    if high - low > 255:
        raise Unsuitable(f"its weights are {node.inputs[0].dtype}")
    if form is None or (form.zero != form.zero.round().clip(low, high)).any():
        raise Unsuitable("its weights' scales are in blocks, or are not constants")
    levels, (scale, zero) = _as_bytes(g, form.levels), np.broadcast_arrays(form.scale, form.zero)
    places = np.arange(scale.size).reshape(scale.shape)  # Which scale each weight has, or -1 for padding.
    for step in chain:
        fills = [numbers(x) for x in step.inputs[1:]]
        if any(fill is None or fill.any() or zero.min() != zero.max() for fill in fills):
            raise Unsuitable("its weights are padded, and have several zero points")
        if scale.size == 1:
            places = places.reshape((1,) * step.output.rank)
        elif is_static((*levels.shape, *step.output.shape)) and not has_symbols(step.op):
            spread = np.broadcast_to(places.astype(np.int32), static(levels.shape))
            places = _without_repeats(np.asarray(step.op.reference(spread, *(np.int32(-1) for _ in fills))))
        else:
            raise Unsuitable("its weights' sizes are not fixed")
        levels = g.apply(
            step.op, levels, *(constant(np.full(x.shape, zero.min()), levels.dtype) for x in step.inputs[1:])
        )
    chosen = places.max(depth_axes, keepdims=True, initial=0)
    if ((places != chosen) & (places >= 0)).any():
        raise Unsuitable("its weights' scales differ within a sum")
    return Affine(levels, scale.flat[chosen], zero.flat[chosen])


def _without_repeats(array: np.ndarray) -> np.ndarray:
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def _as_bytes(g: GraphBuilder, levels: Value) -> Value:
    """Weights may be quantised by the graph itself, and may be narrower than a byte."""
    node = levels.node
    if node and isinstance(node.op, Quantize) and all(x.is_constant for x in node.inputs):
        levels = Value(levels.type, source=Deferred(node.op, node.inputs))
    if levels.dtype in (UINT8, INT8):
        return levels
    if not levels.is_constant:
        raise Unsuitable(f"its weights are {levels.dtype}, and are not constants")
    return g.cast(levels, INT8)
