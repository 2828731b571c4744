"""Has the first pass of a loop, which plans anyway, pay for what would stall the next few."""

from __future__ import annotations

import gc
import math
from collections.abc import Sequence

import numpy as np

from tallow.driver import pool, system, trace

_MOST_PREPARED_BYTES = 8 << 20
# A loop holds its last result while it makes the next, and copies that out.
_LIVE_RESULTS = 3


def prepare(outputs: Sequence[tuple[tuple[int, ...], np.dtype]]) -> None:
    """Takes the page faults for later outputs, a little larger too, and clears away planning's garbage."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in outputs]
    with trace.span("allocation", "room for later calls"):
        if sum(sizes) <= _MOST_PREPARED_BYTES:
            roomy = [
                min(size * 5 // 4, pool.size_class(size) - 1) for size in sizes if size >= system.HUGE_PAGE
            ]
            for block in [pool.aligned_bytes(size) for size in roomy * _LIVE_RESULTS]:
                block[:: system.PAGE] = 0
        if gc.isenabled():
            gc.collect(1)
            # That may have made a full collection due, which only allocations can tell, and set off.
            [[] for _ in range(min(2 * gc.get_threshold()[0], 5000))]
