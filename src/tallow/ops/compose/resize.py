"""Resizing, one axis at a time, through tables of positions that follow from the sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tallow.ir.formula import scalar, where
from tallow.ir.graph import Value
from tallow.ir.guards import at_least
from tallow.ir.sizes import Dim, Sym, call, divide_exactly, minimum
from tallow.ir.types import BOOL, FLOAT32, INT64
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose.activations import clip_term
from tallow.ops.compose.arithmetic import along
from tallow.ops.host import Table
from tallow.ops.linear import Resample
from tallow.ops.movement import Gather, Repeat

Mode = Literal["nearest", "linear", "cubic"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
_MAX_REPEAT = 4096
# A place this near the middle of two cells is a tie that rounding has moved. The width is onnxruntime's.
_TIE_WIDTH = 1e-6


@dataclass(frozen=True)
class Method:
    """The names are those of ONNX's Resize."""

    mode: Mode = "nearest"
    coordinates: Coordinates = "half_pixel"
    rounding: Rounding = "round_prefer_floor"
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    extrapolation: float = 0.0


class Target(NamedTuple):
    """What becomes of one axis. Each number may be symbolic."""

    size: Dim
    scale: Any = None  # The new size over the old, unless it is given.
    start: Any = 0.0  # The region that "tf_crop_and_resize" reads, as fractions of the axis.
    end: Any = 1.0


def _floor_of_product(size: int, scale: float) -> int:
    product = float(np.float32(size) * np.float32(scale))
    return math.floor(product) if 0 <= product < 2**62 else -1


def scaled_size(size: Dim, scale: Any) -> Dim:
    if not isinstance(scale, Sym) and 0 < scale <= _MAX_REPEAT and float(scale * 64).is_integer():
        return size * int(scale * 64) // 64
    return call(_floor_of_product, size, scale, natural=False)


def _sources(method: Method, old: int, new: int, scale: Any, start: float, end: float) -> np.ndarray:
    """Where in the input each output cell lies."""
    # Which side of a tie `nearest` takes is settled in float32, as other runtimes do.
    real = np.float32 if method.mode == "nearest" else np.float64
    cells: np.ndarray = np.arange(new, dtype=real)
    scale = real(new) / real(max(old, 1)) if scale is None else real(scale)
    match method.coordinates:
        case "asymmetric":
            return cells / scale
        case "tf_half_pixel_for_nn":
            return (cells + 0.5) / scale
        case "align_corners":
            return cells * (old - 1) / max(new - 1, 1)
        case "tf_crop_and_resize" if new == 1:
            return cells + (start + end) / 2 * (old - 1)
        case "tf_crop_and_resize":
            return start * (old - 1) + cells * (end - start) * (old - 1) / (new - 1)
        case "pytorch_half_pixel" if new == 1:
            return cells
        case "half_pixel_symmetric" if new:
            return old / 2 * (1 - new / (scale * old)) + (cells + 0.5) / scale - 0.5
    return (cells + 0.5) / scale - 0.5


def _rounded(sources: np.ndarray, rounding: Rounding) -> np.ndarray:
    sources = sources.astype(np.float64)
    if rounding in ("floor", "round_prefer_ceil"):
        return np.floor(sources + (0.5 + _TIE_WIDTH) * (rounding != "floor"))
    return np.ceil(sources - (0.5 + _TIE_WIDTH) * (rounding != "ceil"))


def _nearest(method: Method, old: int, *target: Any) -> np.ndarray:
    return np.nan_to_num(_rounded(_sources(method, old, *target), method.rounding)).clip(0, old - 1)


def _inside(method: Method, old: int, *target: Any) -> np.ndarray:
    sources = _sources(method, old, *target)
    return (sources >= 0) & (sources <= old - 1)


def _filter_scale(method: Method, old: int, new: int, scale: Any) -> float:
    if not method.antialias or not old or not new:
        return 1.0
    return max(min(new / old if scale is None else scale, 1.0), 0.5 / old)


def _tap_count(method: Method, old: int, new: int, scale: Any) -> int:
    return 2 * math.ceil((2 if method.mode == "cubic" else 1) / _filter_scale(method, old, new, scale))


def _positions(method: Method, old: int, new: int, scale: Any, *region: float) -> np.ndarray:
    half = _tap_count(method, old, new, scale) // 2
    sources = np.nan_to_num(_sources(method, old, new, scale, *region)).clip(-(2**40), 2**40)
    return np.floor(sources)[:, None] + np.arange(1 - half, half + 1)


def _weights(method: Method, old: int, new: int, scale: Any, *region: float) -> np.ndarray:
    positions = _positions(method, old, new, scale, *region)
    offsets = positions - _sources(method, old, new, scale, *region)[:, None]
    x, a = np.abs(offsets) * _filter_scale(method, old, new, scale), method.cubic_coefficient
    if method.mode == "linear":
        weights = np.maximum(1 - x, 0)
    else:
        weights = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (x - 1) * (x - 2) ** 2 * (x < 2))
    if method.exclude_outside:
        weights = weights * ((positions >= 0) & (positions < old))
    total = weights.sum(1, keepdims=True)
    return weights / np.where(total == 0, 1, total)


def _whole_factor(method: Method, old: Dim, target: Target) -> int | None:
    """The number of times that resizing repeats each cell, if that is all it does."""
    factor = divide_exactly(target.size, old)
    if not isinstance(factor, int) or not 1 <= factor <= _MAX_REPEAT or target.scale not in (None, factor):
        return None
    if method.coordinates == "tf_crop_and_resize":
        return 1 if factor == 1 and (target.start, target.end) == (0, 1) else None
    if factor == 1:
        return 1
    if method.mode != "nearest" or method.coordinates == "align_corners":
        return None
    return None if _rounded(_sources(method, 1, factor, None, 0, 1), method.rounding).any() else factor


def _shrinks(old: Dim, target: Target) -> bool:
    """A guess that no call's sizes bear on. What goes from any size to a fixed one is mostly a photo."""
    if isinstance(target.size, int):
        return not isinstance(old, int) or target.size < old
    return isinstance(target.scale, int | float) and target.scale < 1


def resize(g: GraphBuilder, x: Value, targets: Mapping[int, Target], method: Method) -> Value:
    """`targets` has an entry for each axis that changes."""
    dtype, shape, factors = x.dtype, x.shape, [1] * x.rank
    inside = []
    # The last axis is the costly one, as the others move whole rows. So it goes where the tensor is smallest.
    changes = [
        _shrinks(shape[axis], target) for axis, target in targets.items() if target.size != shape[axis]
    ]
    shrinks = method.antialias or all(changes)
    for axis, target in sorted(targets.items(), reverse=not shrinks):
        g.facts.require(at_least(target.size, 0), "can't resize {} to a negative size", shape)
        if factor := _whole_factor(method, shape[axis], target):
            factors[axis] = factor
            continue
        g.facts.require(at_least(shape[axis], minimum(target.size, 1)), "can't resize the empty {}", shape)
        arguments = (method, shape[axis], *target)
        if method.mode == "nearest":
            x = g.apply(Gather(axis), x, g.apply(Table(_nearest, arguments, INT64, (target.size,))))
        else:
            table = (
                target.size,
                call(_tap_count, *arguments[:4]) if method.antialias else _tap_count(method, 1, 1, 1),
            )
            positions = g.apply(Table(_positions, arguments, INT64, table))
            weights = g.apply(Table(_weights, arguments, FLOAT32, table))
            x = g.apply(
                Resample(axis), g.cast(x, dtype if dtype.kind == "f" else FLOAT32), positions, weights
            )
        if method.coordinates == "tf_crop_and_resize":
            inside.append(along(g, g.apply(Table(_inside, arguments, BOOL, (target.size,))), axis, x.rank))
    if x.dtype != dtype:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        x = g.pointwise(lambda x: clip_term(scalar("round", x), low, high).cast(dtype), x)
    for mask in inside:
        x = g.pointwise(where, mask, x, constant(np.asarray(method.extrapolation).astype(dtype)))
    return g.apply(Repeat(tuple(factors)), x) if max(factors, default=1) > 1 else x
