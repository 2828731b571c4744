"""Lets native code read data pointers straight from a tuple of arrays.

Asking NumPy for one costs a microsecond, which is a fifth of a small model's whole call.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tallow.driver.pool import address_of

DENSE_FLAGS = 0x0001 | 0x0100  # NPY_ARRAY_C_CONTIGUOUS and NPY_ARRAY_ALIGNED.


class ArrayLayout(NamedTuple):
    """Offsets are in bytes. All zeros stands for an unknown layout: calls then pass plain addresses."""

    array_type: int = 0
    type_offset: int = 0
    items_offset: int = 0
    data_offset: int = 0
    flags_offset: int = 0


def _offset(objects: Sequence[object], expected: Sequence[int], word: type, size: int) -> int:
    """The one place in the first `size` bytes where each object holds its expected value."""
    (offset,) = (
        offset
        for offset in range(0, size, ctypes.sizeof(word))
        if [word.from_address(id(one) + offset).value for one in objects] == list(expected)  # type: ignore
    )
    return offset


def find_layout() -> ArrayLayout:
    if sys.implementation.name != "cpython":
        return ArrayLayout()
    grid = np.zeros((4, 6), np.float32)
    arrays = (grid, grid[1:], grid.T, grid[:, ::2], np.frombuffer(bytes(9), np.float32, 2, 1))
    pointer, size = ctypes.c_uint64, np.ndarray.__basicsize__
    try:
        items = _offset([arrays], [id(grid)], pointer, arrays.__sizeof__())
        if list((pointer * len(arrays)).from_address(id(arrays) + items)) != list(map(id, arrays)):
            return ArrayLayout()
        return ArrayLayout(
            id(np.ndarray),
            _offset([grid, arrays], [id(np.ndarray), id(tuple)], pointer, object.__basicsize__),
            items,
            _offset(arrays, list(map(address_of, arrays)), pointer, size),
            _offset(arrays, [array.flags.num for array in arrays], ctypes.c_int32, size),
        )
    except ValueError:
        return ArrayLayout()
