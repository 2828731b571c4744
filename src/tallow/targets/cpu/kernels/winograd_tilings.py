"""Winograd's minimal filtering for a window of 3, in one dimension. A tile applies it to both."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tallow.targets.cpu.codegen.builder import Val
from tallow.targets.cpu.kernels.gemm import pack_panels

Transform = Callable[[Sequence[Val]], list[Val]]


class Tiling(NamedTuple):
    """`outputs` results from `reads` inputs with one product per row of `filters`."""

    outputs: int
    reads: int
    filters: tuple[tuple[float, float, float], ...]
    transform_input: Transform
    transform_output: Transform
    zoom: int = 1  # 2 where the convolution's input is the stored one with every pixel doubled.

    @property
    def points(self) -> int:
        return len(self.filters)


def _input_2(d: Sequence[Val]) -> list[Val]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]


def _output_2(m: Sequence[Val]) -> list[Val]:
    return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]


# The 4x4 tile interpolates at 0, +-_NEAR, +-_FAR and infinity. Against the usual 1 and 2, points on
# either side of 1 give a third of the rounding error, and their products are exact in float32.
_NEAR, _FAR = 0.625, 1.5


def _input_4(d: Sequence[Val]) -> list[Val]:
    fma = d[0].k.fma

    def end(low: Val, middle: Val, high: Val) -> Val:
        return fma(low, (_NEAR * _FAR) ** 2, fma(middle, -(_NEAR**2 + _FAR**2), high))

    def pair(point: float, other: float) -> list[Val]:
        even, odd = fma(d[2], -(other**2), d[4]), fma(d[1], -(other**2), d[3])
        return [fma(odd, point, even), fma(odd, -point, even)]

    return [end(*d[0::2]), *pair(_NEAR, _FAR), *pair(_FAR, _NEAR), end(*d[1::2])]


def _output_4(m: Sequence[Val]) -> list[Val]:
    fma = m[0].k.fma
    near_even, near_odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + near_even + far_even,
        fma(far_odd, _FAR, near_odd * _NEAR),
        fma(far_even, _FAR**2, near_even * _NEAR**2),
        fma(far_odd, _FAR**3, fma(near_odd, _NEAR**3, m[5])),
    ]


def _filters_at(*points: float) -> tuple[tuple[float, float, float], ...]:
    scales = [1 / math.prod(point - other for other in points if other != point) for point in points]
    return *((s, s * point, s * point**2) for point, s in zip(points, scales, strict=True)), (0, 0, 1)


def _input_doubled(d: Sequence[Val]) -> list[Val]:
    """For d0 d1 d1 d2 d2 d3 at the points 0, 1, 2, -2 and infinity. At -1 it is zero, which saves a row."""
    fma, rise = d[0].k.fma, d[2] - d[1]
    return [fma(d[0] - d[1], 4, rise), fma(d[1], -4, d[2]), rise, rise, fma(rise, -4, d[3] - d[2])]


def _output_doubled(m: Sequence[Val]) -> list[Val]:
    fma, total, difference = m[0].k.fma, m[2] + m[3], m[2] - m[3]
    return [
        m[0] + m[1] + total,
        fma(difference, 2, m[1]),
        fma(total, 4, m[1]),
        fma(difference, 8, m[1]) + m[4],
    ]


def _scaled(divisor: int, *rows: tuple[int, int, int]) -> tuple[tuple[float, float, float], ...]:
    return tuple((a / divisor, b / divisor, c / divisor) for a, b, c in rows)


_FILTERS_2 = _scaled(2, (2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2))
_FILTERS_4 = _filters_at(0, _NEAR, -_NEAR, _FAR, -_FAR)
_FILTERS_DOUBLED = _scaled(24, (6, 0, 0), (-8, -8, -8), (3, 6, 12), (-1, 2, -4), (0, 0, 24))

TILINGS = {
    "2x2": Tiling(2, 4, _FILTERS_2, _input_2, _output_2),
    "4x4": Tiling(4, 6, _FILTERS_4, _input_4, _output_4),
    "4x4 upsampled": Tiling(4, 4, _FILTERS_DOUBLED, _input_doubled, _output_doubled, zoom=2),
}


def pack_filters(
    weight: np.ndarray, tiling: str, width: int, step: int, groups: int, merged: int
) -> np.ndarray:
    """[outputs, inputs, 3, 3] to [group, panel, point, inputs rounded up to `step`, width].

    Each of the `groups` is `merged` groups of the convolution, with zeros between them.
    """
    outputs, depth = len(weight) // (groups * merged), weight.shape[1]
    parts = weight.reshape(groups, merged, outputs, depth, 9).transpose(1, 0, 4, 3, 2)
    matrix = parts[0]
    if merged > 1 or depth % step:
        matrix = np.zeros((groups, 9, -(-merged * depth // step) * step, merged * outputs), np.float32)
        for i, part in enumerate(parts):
            matrix[..., i * depth : (i + 1) * depth, i * outputs : (i + 1) * outputs] = part
    panels, filters = pack_panels(matrix, 2, width), np.array(TILINGS[tiling].filters, np.float32)
    rows = np.einsum("pa,nax->npx", filters, panels.reshape(-1, 3, 3 * matrix.shape[2] * width))
    return np.einsum("qb,nbx->nqx", filters, rows.reshape(-1, 3, matrix.shape[2] * width))
