"""Winograd's minimal filtering in one dimension. A tile applies one `Tiling` to each axis.

A tiling interpolates at 0, at pairs of opposite points, and at infinity.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# A value of any back end's builder: it has Python's arithmetic, and `k.fma`.
Val = Any

# The pairs, by the number of points. For six, these two give about half the rounding error of the
# usual 1 and 2, and their products are still exact in float32.
_PAIRS = {1: (), 4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0), 10: (0.375, 0.75, 1.25, 2.25)}
# Where every input pixel is doubled, the value at -1 is zero. The points are 0, 1, 2, -2 and infinity.
_DOUBLED_FILTERS = np.array([(6, 0, 0), (-8, -8, -8), (3, 6, 12), (-1, 2, -4), (0, 0, 24)]) / 24


class Tiling(NamedTuple):
    """`outputs` results of a `window`, with one product for each of `points`."""

    points: int
    kernel_size: int
    zoom: int = 1  # 2 where the convolution's input is the stored one with every pixel doubled.

    @property
    def outputs(self) -> int:
        return self.points - self.kernel_size + self.zoom

    @property
    def reads(self) -> int:
        return self.points - self.zoom + 1

    def filters(self) -> np.ndarray:
        """[points, window]."""
        if self.zoom == 2:
            return _DOUBLED_FILTERS
        finite = [0.0, *(sign * point for point in _PAIRS[self.points] for sign in (1, -1))]
        scales = [math.prod(point - other for other in finite if other != point) for point in finite]
        rows = np.vander(finite, self.kernel_size, increasing=True) / np.array(scales)[:, None]
        return np.vstack([rows, np.eye(self.kernel_size)[-1]])[: self.points]

    def transform_input(self, d: Sequence[Val]) -> list[Val]:
        if self.points == 1:
            return list(d)
        fma = d[0].k.fma
        if self.zoom == 2:
            rise = d[2] - d[1]
            return [fma(d[0] - d[1], 4, rise), fma(d[1], -4, d[2]), rise, rise, fma(rise, -4, d[3] - d[2])]
        pairs, middle = _PAIRS[self.points], []
        for point in pairs:
            others = _vanishing_at([other for other in pairs if other != point])
            even, odd = _combine(others, d[2:-1:2]), _combine(others, d[1:-1:2])
            middle += [_combine((signed, 1), (odd, even)) for signed in (point, -point)]
        return [_combine(_vanishing_at(pairs), d[0::2]), *middle, _combine(_vanishing_at(pairs), d[1::2])]

    def transform_output(self, m: Sequence[Val]) -> list[Val]:
        if self.points == 1:
            return list(m)
        if self.zoom == 2:
            points, evens, odds = [1.0, 2.0], [m[1], m[2] + m[3]], [m[1], m[2] - m[3]]
        else:
            points, pairs = list(_PAIRS[self.points]), list(zip(m[1:-1:2], m[2:-1:2], strict=True))
            evens, odds = [a + b for a, b in pairs], [a - b for a, b in pairs]
        results = []
        for power in range(self.outputs):
            ends = [m[0]] * (power == 0) + [m[-1]] * (power == self.outputs - 1)
            factors = [point**power for point in points] + [1] * len(ends)
            results.append(_combine(factors, [*(odds if power % 2 else evens), *ends]))
        return results


def _vanishing_at(pairs: Sequence[float]) -> list[float]:
    """The polynomial in x squared that is zero at the pairs, from the constant term up."""
    return list(np.atleast_1d(np.poly(np.square(pairs)))[::-1])


def _combine(factors: Sequence[float], values: Sequence[Val]) -> Val:
    """A weighted sum in as few instructions as its factors allow."""
    (first, total), *rest = sorted(zip(factors, values, strict=True), key=lambda term: term[0] != 1)
    total = total if first == 1 else total * first
    for factor, value in rest:
        total = (
            total + value
            if factor == 1
            else total - value
            if factor == -1
            else value.k.fma(value, factor, total)
        )
    return total
