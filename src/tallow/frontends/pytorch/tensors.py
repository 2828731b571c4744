"""Tensors as arrays and back, without a copy."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from tallow.frontends.pytorch.aten import dtype_named
from tallow.ir.types import is_ordinary


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return dtype_named(str(dtype).removeprefix("torch."))


@functools.cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


@functools.cache
def _stand_in(dtype: np.dtype) -> np.dtype:
    """One that both libraries can exchange."""
    return dtype if is_ordinary(dtype) or dtype.kind == "c" else np.dtype(f"u{dtype.itemsize}")


class _Memory:
    """`Tensor.numpy` would forbid the tensor ever to be resized, and refuses bfloat16."""

    __slots__ = ("__array_interface__", "_storage")

    def __init__(self, x: torch.Tensor, dtype: np.dtype) -> None:
        self._storage = x.untyped_storage()
        strides = None if x.is_contiguous() else tuple([step * dtype.itemsize for step in x.stride()])
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "shape": tuple(x.shape),
            "typestr": dtype.str,
            "data": (x.data_ptr(), False),
            "strides": strides,
        }


def as_array(x: torch.Tensor) -> np.ndarray:
    dtype = numpy_dtype(x.dtype)
    if not x.numel():
        return np.empty(x.shape, dtype)
    if x.is_neg() or x.is_conj():
        x = x.resolve_conj().resolve_neg()
    array = np.asarray(_Memory(x, stand_in := _stand_in(dtype)))
    return array if stand_in is dtype else array.view(dtype)


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """It copies what PyTorch can't share: arrays that are read-only or run backwards."""
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    stand_in = _stand_in(array.dtype)
    if stand_in == array.dtype:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(stand_in)).view(torch_dtype(array.dtype))
