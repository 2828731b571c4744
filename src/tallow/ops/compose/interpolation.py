"""`interpolate` and adaptive pooling, with PyTorch's meanings."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tallow.ir.graph import Value
from tallow.ir.guards import at_least, equal
from tallow.ir.sizes import Dim, call
from tallow.ir.types import FLOAT32, INT64
from tallow.ops.builder import GraphBuilder
from tallow.ops.compose.arithmetic import reduce
from tallow.ops.compose.resize import Method, Target, resize
from tallow.ops.host import Table
from tallow.ops.linear import Resample
from tallow.ops.movement import Gather

# Up to here PyTorch's "nearest" drops a scale factor that leaves an axis as long as it was, or twice as long.
_SMALL_IMAGE_SIDES = 128


def _bins(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    cells = np.arange(new)[:, None]
    return cells * old // max(new, 1), -(-(cells + 1) * old // max(new, 1))


def _widest_bin(old: int, new: int) -> int:
    starts, ends = _bins(old, new)
    return int((ends - starts).max(initial=1))


def _bin_positions(old: int, new: int) -> np.ndarray:
    starts, ends = _bins(old, new)
    return np.minimum(starts + np.arange(_widest_bin(old, new)), ends - 1)


def _bin_weights(old: int, new: int) -> np.ndarray:
    starts, ends = _bins(old, new)
    return (starts + np.arange(_widest_bin(old, new)) < ends) / np.maximum(ends - starts, 1)


def bin_positions(g: GraphBuilder, old: Dim, new: Dim) -> Value:
    """[new, widest]: the cells of each of an adaptive pool's bins. A narrow bin repeats its last."""
    return g.apply(Table(_bin_positions, (old, new), INT64, (new, call(_widest_bin, old, new))))


def adaptive_avg_pool(g: GraphBuilder, x: Value, sizes: Mapping[int, Dim]) -> Value:
    """`sizes` has an entry for each axis that changes."""
    whole = [axis for axis, size in sizes.items() if g.facts.decide(equal(size, 1))]
    x = reduce(g, "mean", x, whole)
    for axis, size in sizes.items():
        if size != x.shape[axis] and axis not in whole:
            positions = bin_positions(g, x.shape[axis], size)
            weights = Table(_bin_weights, (x.shape[axis], size), FLOAT32, positions.shape)
            x = g.apply(Resample(axis), x, positions, g.apply(weights))
    return x


def method_of(mode: str, *, align_corners: bool = False, antialias: bool = False) -> Method:
    """`mode` is one of `torch.nn.functional.interpolate`'s, other than "area"."""
    if mode.startswith("nearest"):
        return Method("nearest", "asymmetric" if mode == "nearest" else "tf_half_pixel_for_nn", "floor")
    return Method(
        "cubic" if mode == "bicubic" else "linear",
        "align_corners" if align_corners else "half_pixel",
        cubic_coefficient=-0.5 if antialias else -0.75,
        exclude_outside=antialias,
        antialias=antialias,
    )


def _scaled(size: int, factor: float) -> int:
    return min(math.floor(size * factor), 2**61)


def _nearest_sources(
    old: int, new: int, factor: float | None, offset: float, sides: int | None
) -> np.ndarray:
    """PyTorch settles ties in float32. `sides` is an image's new height plus its new width."""
    if sides is not None and sides <= _SMALL_IMAGE_SIDES and new in (old, 2 * old):
        factor = None
    step = np.float32(1 / factor) if factor else np.float32(old) / np.float32(max(new, 1))
    return np.minimum(np.floor((np.arange(new, dtype=np.float32) + np.float32(offset)) * step), old - 1)


def interpolate(
    g: GraphBuilder, x: Value, method: Method, sizes: Sequence[Dim], factors: Sequence[float | None]
) -> Value:
    """Resizes the axes after the first two. Where both are given, a factor only places the samples."""
    targets = {axis: Target(size) for axis, size in enumerate(sizes, 2)}
    for axis, factor in enumerate(factors, 2):
        if factor is None:
            continue
        old = x.shape[axis]
        scaled = old * int(factor) if factor.is_integer() else call(_scaled, old, factor)
        size = sizes[axis - 2] if sizes else scaled
        # These filters leave an axis alone if the factor is too small to change its size.
        is_kept = (method.mode == "linear" or method.antialias) and 1 < factor < 2
        if is_kept and g.facts.decide(equal(size, old)):
            targets.pop(axis, None)
        else:
            targets[axis] = Target(size, None if method.coordinates == "align_corners" else factor)
    if method.mode != "nearest":
        return resize(g, x, targets, method)
    offset = 0.0 if method.coordinates == "asymmetric" else 0.5
    sides = targets[2].size + targets[3].size if x.rank == 4 and not offset else None
    for axis, (size, scale, *_) in sorted(targets.items(), reverse=True):
        is_doubled = scale is None and size == 2 * x.shape[axis]
        if not is_doubled and (scale is None or not scale.is_integer()):
            g.facts.require(at_least(x.shape[axis], 1), "can't resize the empty {}", x.shape)
            sources = Table(_nearest_sources, (x.shape[axis], size, scale, offset, sides), INT64, (size,))
            x = g.apply(Gather(axis), x, g.apply(sources))
            del targets[axis]
    return resize(g, x, targets, method)
