"""Winograd's minimal filtering for a window of 3, in one dimension. A tile applies it to both."""

from __future__ import annotations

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


def _input_4(d: Sequence[Val]) -> list[Val]:
    fma = d[0].k.fma
    even, odd = fma(d[2], -4, d[4]), fma(d[1], -4, d[3])
    near_even, near_odd = d[4] - d[2], d[3] - d[1]
    return [
        fma(d[0] - d[2], 4, near_even),
        even + odd,
        even - odd,
        fma(near_odd, 2, near_even),
        fma(near_odd, -2, near_even),
        fma(near_odd, -4, d[5] - d[3]),
    ]


def _output_4(m: Sequence[Val]) -> list[Val]:
    fma = m[0].k.fma
    sum_1, difference_1, sum_2, difference_2 = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + sum_1 + sum_2,
        fma(difference_2, 2, difference_1),
        fma(sum_2, 4, sum_1),
        fma(difference_2, 8, difference_1) + m[5],
    ]


def _input_doubled(d: Sequence[Val]) -> list[Val]:
    """`_input_4` of d0 d1 d1 d2 d2 d3. Its third result is zero, and constant factors move to the filters."""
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
_FILTERS_4 = _scaled(24, (6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))
_FILTERS_DOUBLED = _scaled(24, (6, 0, 0), (-8, -8, -8), (3, 6, 12), (-1, 2, -4), (0, 0, 24))

TILINGS = {
    "2x2": Tiling(2, 4, _FILTERS_2, _input_2, _output_2),
    "4x4": Tiling(4, 6, _FILTERS_4, _input_4, _output_4),
    "4x4 upsampled": Tiling(4, 4, _FILTERS_DOUBLED, _input_doubled, _output_doubled, zoom=2),
}


def pack_filters(weight: np.ndarray, tiling: str, width: int, step: int) -> np.ndarray:
    """[outputs, inputs, 3, 3] to [panel, point, point, inputs rounded up to `step`, width]."""
    if missing := -weight.shape[1] % step:
        weight = np.pad(weight, [(0, 0), (0, missing), (0, 0), (0, 0)])
    filters = np.array(TILINGS[tiling].filters, np.float32)
    panels = pack_panels(weight.transpose(2, 3, 1, 0), 3, width)
    return np.einsum("qb,npbiw->npqiw", filters, np.einsum("pa,nabiw->npbiw", filters, panels))
