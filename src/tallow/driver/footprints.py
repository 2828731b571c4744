"""Finds which arrays may share memory, without comparing each with each."""

from __future__ import annotations

import bisect
import itertools
import operator
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tallow.driver.device_arrays import DeviceArray
from tallow.support.lru import Fifo

_MIN_REMEMBERED = 8  # Arrays. A decoder gives the same dozens for every token.
_remembered: Fifo[tuple[list[weakref.ref], Footprint]] = Fifo(16)


def bounds(array: np.ndarray | DeviceArray) -> tuple[int, int]:
    """The addresses where it starts and stops. One on a device only overlaps itself."""
    return (id(array), id(array) + 1) if isinstance(array, DeviceArray) else byte_bounds(np.asarray(array))


class Footprint:
    """Where some arrays lie. It names them by their positions, and keeps none alive."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._spans = sorted((*bounds(array), at) for at, array in enumerate(arrays) if array.size)
        self._furthest = list(itertools.accumulate((stop for _, stop, _ in self._spans), max))
        self.overlaps = sorted(
            (at, other)
            for start, stop, at in self._spans
            for other in self._between(start, stop)
            if at < other
        )

    @staticmethod
    def of(arrays: Sequence[np.ndarray]) -> Footprint:
        if len(arrays) < _MIN_REMEMBERED:
            return Footprint(arrays)
        known = _remembered.get(key := tuple(map(id, arrays)))
        # NumPy does not resize an array in place while something refers to it, even weakly.
        if not (known and all(map(operator.is_, map(operator.call, known[0]), arrays))):
            known = _remembered.put(key, (list(map(weakref.ref, arrays)), Footprint(arrays)))
        return known[1]

    def touched_by(self, array: np.ndarray) -> list[int]:
        return self._between(*bounds(array)) if array.size else []

    def _between(self, start: int, stop: int) -> list[int]:
        first, last = bisect.bisect_right(self._furthest, start), bisect.bisect_left(self._spans, (stop,))
        return [at for _, end, at in self._spans[first:last] if end > start]
