"""Tensor types. An element type is a NumPy dtype."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from tallow.ir.sizes import Dim, Shape, product

BOOL, INT32, INT64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
STRING = np.dtype(object)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)


class TensorType(NamedTuple):
    dtype: np.dtype
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def with_shape(self, shape: Shape) -> TensorType:
        return TensorType(self.dtype, tuple(shape))

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


@functools.cache
def is_half(dtype: np.dtype) -> bool:
    return dtype.name in ("float16", "bfloat16")


def replaced(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def is_ordinary(dtype: np.dtype) -> bool:
    """Whether it is one of NumPy's own number types, or bool."""
    return dtype.kind in "iufb" and dtype.type.__module__ == "numpy"
