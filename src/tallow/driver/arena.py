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


class _Gaps:
    """For each placed buffer, the step at which its slot is next used. A tree of maxima searches them."""

    def __init__(self, lasts: Sequence[int], order: Sequence[int]) -> None:
        self._by_last = sorted(order, key=lambda index: -lasts[index])[
            ::-1
        ]  # Of equals, the largest comes last.
        self._lasts = [lasts[index] for index in self._by_last]
        self._first_leaf = 1 << len(order).bit_length()
        self._leaves = {index: leaf for leaf, index in enumerate(self._by_last, self._first_leaf)}
        self._tree = [-math.inf] * (2 * self._first_leaf)

    def set(self, index: int, next_use: float) -> None:
        tree, node = self._tree, self._leaves[index]
        while node and tree[node] != next_use:
            tree[node] = next_use
            next_use, node = max(next_use, tree[node ^ 1]), node >> 1

    def nearest(self, first: int, last: int) -> int | None:
        """The buffer that ends latest before `first`, of those whose slots are then free beyond `last`."""
        tree, node = self._tree, self._first_leaf + bisect.bisect_left(self._lasts, first)
        while node > 1 and not (node & 1 and tree[node - 1] > last):
            node >>= 1
        if node == 1:
            return None
        node -= 1
        while node < self._first_leaf:
            node = 2 * node + (tree[2 * node + 1] > last)
        return self._by_last[node - self._first_leaf]


def assign_slots(lifetimes: Sequence[Lifetime]) -> list[int]:
    """A slot for each buffer, such that buffers alive at the same step have different slots.

    The largest go first, so every slot fits whatever comes later. Among the slots that are free for a
    buffer's whole life it takes the one used most nearly in time, which is the likeliest to be in cache.
    """
    order = sorted(range(len(lifetimes)), key=lambda i: (-lifetimes[i].typical_size, lifetimes[i].first))
    forward = _Gaps([life.last for life in lifetimes], order)
    backward = _Gaps([-life.first for life in lifetimes], order)  # The same, with time reversed.
    preceding: dict[int, int | None] = {}  # Each buffer's neighbours in its slot.
    following: dict[int, int | None] = {}

    def link(earlier: int | None, later: int | None) -> None:
        if earlier is not None:
            following[earlier] = later
            forward.set(earlier, math.inf if later is None else lifetimes[later].first)
        if later is not None:
            preceding[later] = earlier
            backward.set(later, math.inf if earlier is None else -lifetimes[earlier].last)

    slots, slot_count = [0] * len(lifetimes), 0
    for index in order:
        first, last, _ = lifetimes[index]
        gaps: list[tuple[int, int, int | None, int | None]] = []
        if (earlier := forward.nearest(first, last)) is not None:
            gaps.append((first - lifetimes[earlier].last, slots[earlier], earlier, following[earlier]))
        if (later := backward.nearest(-last, -first)) is not None:
            gaps.append((lifetimes[later].first - last, slots[later], preceding[later], later))
        _, slots[index], earlier, later = min(gaps, default=(0, slot_count, None, None))
        slot_count += not gaps
        link(earlier, index)
        link(index, later)
    return slots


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
