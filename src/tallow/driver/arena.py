"""Decides which temporaries share memory. The choice holds for all sizes; offsets follow at bind time."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tallow.driver.pool import ALIGNMENT


class Lifetime(NamedTuple):
    first: int  # The first and last steps that name the buffer.
    last: int
    typical_size: int


def assign_slots(lifetimes: Sequence[Lifetime]) -> list[int]:
    """A slot for each buffer, such that buffers alive at the same step have different slots.

    The largest go first, so every slot fits whatever comes later. Among the slots that are free for a
    buffer's whole life it takes the one used most nearly in time, which is the likeliest to be in cache.
    """
    slots: list[list[Lifetime]] = []
    chosen = [0] * len(lifetimes)
    for index in sorted(
        range(len(lifetimes)), key=lambda i: (-lifetimes[i].typical_size, lifetimes[i].first)
    ):
        life = lifetimes[index]
        best, least_gap = len(slots), math.inf
        for slot, tenants in enumerate(slots):
            place = bisect.bisect(tenants, life)
            before = life.first - tenants[place - 1].last if place else math.inf
            after = tenants[place].first - life.last if place < len(tenants) else math.inf
            if 0 < min(before, after) < least_gap:
                best, least_gap = slot, min(before, after)
        if best == len(slots):
            slots.append([])
        bisect.insort(slots[best], life)
        chosen[index] = best
    return chosen


class Arena:
    def __init__(self, lifetimes: Sequence[Lifetime]) -> None:
        self._slots = np.array(assign_slots(lifetimes), np.intp)
        self._by_slot = np.argsort(self._slots)
        self._slot_starts = np.flatnonzero(np.diff(self._slots[self._by_slot], prepend=-1))

    def lay_out(self, sizes: np.ndarray) -> tuple[np.ndarray, int]:
        """Each buffer's aligned offset, and the total, for the buffers' sizes in bytes."""
        if not len(sizes):
            return sizes, 0
        widths = (np.maximum.reduceat(sizes[self._by_slot], self._slot_starts) + (ALIGNMENT - 1)) & -ALIGNMENT
        # The total is a Python int, which can't wrap round.
        return (np.cumsum(widths) - widths)[self._slots], sum(widths.tolist())
