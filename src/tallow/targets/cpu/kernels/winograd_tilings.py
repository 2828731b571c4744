"""The tiles of Winograd convolution, and their weights in the order that the kernel reads them."""

from __future__ import annotations

import numpy as np

from tallow.targets.cpu.kernels.gemm import pack_panels
from tallow.targets.shared.winograd import Tiling

UPSAMPLED = Tiling(5, 3, zoom=2)
Tile = tuple[Tiling, Tiling]  # Along y and x.


def pack_filters(
    weight: np.ndarray, tile: Tile, width: int, step: int, groups: int, merged: int
) -> np.ndarray:
    """[outputs, inputs, *kernel_size] to [group, panel, point, inputs rounded up to `step`, width].

    Each of the `groups` is `merged` groups of the convolution, with zeros between them.
    """
    outputs, depth = len(weight) // (groups * merged), weight.shape[1]
    parts = weight.reshape(groups, merged, outputs, depth, -1).transpose(1, 0, 4, 3, 2)
    matrix, steps = parts[0], -(-merged * depth // step) * step
    if steps != depth:
        matrix = np.zeros((*matrix.shape[:2], steps, merged * outputs), np.float32)
        for i, part in enumerate(parts):
            matrix[..., i * depth : (i + 1) * depth, i * outputs : (i + 1) * outputs] = part
    down, across = (tiling.filters().astype(np.float32) for tiling in tile)
    panels = pack_panels(matrix, 2, width).reshape(
        -1, tile[0].kernel_size, tile[1].kernel_size, steps * width
    )
    packed = np.empty((len(panels), len(down), len(across), steps * width), np.float32)
    for panel, result in zip(panels, packed, strict=True):  # One at a time stays in cache.
        np.einsum("qb,pbx->pqx", across, np.einsum("pa,abx->pbx", down, panel), out=result)
    return packed
