"""The dtypes that tensors have, and NumPy's rules for mixing them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from tallow.errors import InputError
from tallow.ir.types import FLOAT32, FLOAT64, INT64

SUPPORTED = frozenset(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]))
_REMEDY = "use bool, an integer type, float16, float32 or float64"


def checked(dtype: Any) -> np.dtype:
    try:
        found = np.dtype(dtype)
    except TypeError:
        raise InputError(f"{dtype!r} is not a dtype", remedy=_REMEDY) from None
    if found.newbyteorder("=") not in SUPPORTED:
        raise InputError(f"a tensor can't hold {found}", remedy=_REMEDY)
    return np.dtype(f"{found.kind}{found.itemsize}")


def default_for(found: np.dtype) -> np.dtype:
    """For Python's own numbers, which have no width."""
    return FLOAT32 if found == FLOAT64 else found


def host_array(data: Any, dtype: Any) -> np.ndarray:
    """`data` as an array of a supported dtype. It may share memory with `data`."""
    try:
        if hasattr(data, "detach") and hasattr(data, "requires_grad"):
            data = data.detach().float() if str(data.dtype).endswith("bfloat16") else data.detach()
        if hasattr(data, "__dlpack__") and not hasattr(data, "__array__"):
            data = np.from_dlpack(data)
        if dtype is not None:
            return np.asarray(data, checked(dtype))
        array = np.asarray(data)
    except (TypeError, ValueError, OverflowError, RuntimeError, BufferError) as error:
        cause = f"a {type(data).__name__} does not convert to a tensor: {error}"
        raise InputError(
            cause, remedy="give an array, a number, or lists of numbers of one length"
        ) from error
    if array.dtype.name == "bfloat16":
        return array.astype(FLOAT32)
    found = checked(array.dtype)
    return array.astype(default_for(found) if _is_plain_python(data) else found, copy=False)


def _is_plain_python(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return type(data) in (bool, int, float, list, tuple)


@functools.lru_cache(None, typed=True)
def computed_in(ufunc: np.ufunc, *kinds: np.dtype | type) -> np.dtype:
    """The dtype to which `ufunc` converts its operands. `int` and `float` stand for Python's numbers."""
    try:
        return checked(ufunc.resolve_dtypes((*kinds, None))[0])
    except TypeError:
        names = " and ".join(kind.__name__ if isinstance(kind, type) else kind.name for kind in kinds)
        cause = f"{ufunc.__name__} is not defined for {names}"
        raise InputError(cause, remedy="convert the operands with .astype()") from None


def common(*kinds: np.dtype | type) -> np.dtype:
    if all(isinstance(kind, type) for kind in kinds):
        return FLOAT32 if float in kinds else INT64
    return computed_in(np.add, kinds[0], kinds[-1])


def number(value: Any, dtype: np.dtype) -> np.generic:
    try:
        scalar: np.generic = dtype.type(value)
    except (OverflowError, TypeError, ValueError):
        remedy = "give one number, or convert the tensor to a wider dtype with .astype()"
        raise InputError(f"{value!r} does not fit {dtype}", remedy=remedy) from None
    if not isinstance(scalar, np.generic) or value is None:
        raise InputError(f"{type(value).__name__} is not a number", remedy="give one number")
    return scalar


def summed_in(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind == "f" else np.dtype(np.uint64) if dtype.kind == "u" else INT64
