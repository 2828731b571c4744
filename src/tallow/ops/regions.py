"""Pools regions of interest."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from tallow.errors import InputError, over_limit
from tallow.ir.graph import Op
from tallow.ir.guards import SizeFacts, at_least, equal
from tallow.ir.sizes import Dim, minimum
from tallow.ir.types import INT64, TensorType
from tallow.support.checkpoints import checkpoint

MAX_SAMPLES = 2**14  # Along one side of a region.


def image_error(index: float, images: int) -> InputError:
    return InputError(f"a region lies in image {index} of {images}", remedy="check the batch indices")


def region_error(region: int) -> InputError:
    cause = f"region {region} is not finite, or takes over {MAX_SAMPLES:,} samples along a side"
    return InputError(cause, remedy="check the regions")


class RoiAlign(Op):
    """Takes images [batch, channels, y, x], regions [count, 4] as (x, y, x, y), and each region's image.

    A bin is the mean of its bilinear samples or, as in ONNX, the largest of their weighted cells. It has
    `ratio` samples along each axis or, if that is not positive, about one for each cell.
    """

    kind: Literal["avg", "max"]
    bins: tuple[int, int]
    scale: float
    ratio: int
    centered: bool  # Whether a cell's middle is at a half. If not, a region covers at least one cell.

    def infer(self, facts: SizeFacts, x: TensorType, regions: TensorType, images: TensorType) -> TensorType:
        if (x.rank, regions.rank, images.rank, regions.dtype, images.dtype) != (4, 2, 1, x.dtype, INT64):
            raise facts.error(f"can't pool the regions {regions} of {x} in the images {images}")
        if x.dtype.kind != "f" or min(self.bins) < 1:
            raise facts.error(f"can't pool {x} to {list(self.bins)}", "give floats and positive sizes")
        if max(self.bins) * max(self.ratio, 1) > MAX_SAMPLES:
            raise over_limit(
                f"a region has {list(self.bins)} bins of {self.ratio} samples a side", MAX_SAMPLES
            )
        (count,) = images.shape
        for got, wanted in zip(regions.shape, (count, 4), strict=True):
            facts.require(
                equal(got, wanted), "the regions must have the shape {}, not {}", (count, 4), regions.shape
            )
        facts.require(
            at_least(x.shape[2] * x.shape[3], minimum(count, 1)), "can't sample the empty {}", x.shape
        )
        return x.with_shape((count, x.shape[1], *self.bins))

    def is_foldable(self) -> bool:
        return False  # Its time depends on the regions.

    def _taps(self, region: int, start: float, length: float, bins: int, size: int) -> tuple[np.ndarray, ...]:
        """Along one axis, the cells and weights of each bin's samples, as [bins, samples, 2]."""
        samples = self.ratio if self.ratio > 0 else np.ceil(length / bins)
        if not (math.isfinite(start + length) and samples * bins <= MAX_SAMPLES):
            raise region_error(region)
        at = start + (np.arange(bins)[:, None] + (np.arange(max(samples, 0)) + 0.5) / samples) * (
            length / bins
        )
        inside, at = (at >= -1) & (at <= size), at.clip(0, size - 1)
        low = at.astype(np.int64)
        weights = np.stack([1 - (at - low), at - low], -1) * inside[..., None]
        return np.stack([low, np.minimum(low + 1, size - 1)], -1), weights

    def _pooled(self, x: np.ndarray, cells: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Along the last axis; the last two then swap. No weight is negative, so axes can go in turn."""
        terms = x[..., cells] * weights
        return (terms.max((-2, -1)) if self.kind == "max" else terms.sum(-1).mean(-1)).swapaxes(1, 2)

    def reference(self, x: np.ndarray, regions: np.ndarray, images: np.ndarray) -> np.ndarray:
        result = np.zeros((len(regions), x.shape[1], *self.bins), x.dtype)
        with np.errstate(all="ignore"):
            corners = (regions * self.scale - 0.5 * self.centered)[:, [1, 0, 3, 2]]
            starts, lengths = corners[:, :2], corners[:, 2:] - corners[:, :2]
            lengths = lengths if self.centered else lengths.clip(1)
            for at, image in enumerate(images):
                checkpoint()
                if not 0 <= image < len(x):
                    raise image_error(image, len(x))
                down, across = (
                    self._taps(at, starts[at, i], lengths[at, i], self.bins[i], x.shape[2 + i])
                    for i in (0, 1)
                )
                if down[0].size and across[0].size:
                    result[at] = self._pooled(self._pooled(x[image], *across), *down)
        return result

    def flops(self, output: TensorType, *inputs: TensorType) -> Dim:
        return 8 * output.size * max(self.ratio, 1) ** 2
