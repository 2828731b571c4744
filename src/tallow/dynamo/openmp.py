"""Keeps PyTorch's idle workers off the cores that our threads are about to use.

After each op GNU OpenMP's workers spin for some milliseconds, and one of our threads then waits for a core.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable

MIN_SECONDS = 5e-4  # Of a call that is worth it: PyTorch takes about 0.1 ms to start its workers again.
_SOFT_PAUSE = 1


@functools.cache
def _pause() -> Callable[[int], int] | None:
    if sys.platform != "linux":
        return None
    with open("/proc/self/maps") as mappings:
        path = next((line.split(maxsplit=5)[5].strip() for line in mappings if "/libgomp" in line), None)
    try:
        return ctypes.CDLL(path, os.RTLD_NOLOAD).omp_pause_resource_all if path else None
    except (OSError, AttributeError):
        return None


def dismiss_workers() -> None:
    """It costs next to nothing if PyTorch has run nothing in parallel since the last time."""
    if pause := _pause():
        pause(_SOFT_PAUSE)
