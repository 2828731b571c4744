"""ONNX's element types as NumPy dtypes."""

from __future__ import annotations

import functools

import numpy as np

from tallow.errors import ModelError

_NUMPY = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    8: "object",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
}
# These come from ml_dtypes, which is slow to import.
_EXTENDED = {
    16: "bfloat16",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
    21: "uint4",
    22: "int4",
    23: "float4_e2m1fn",
    24: "float8_e8m0fnu",
    25: "uint2",
    26: "int2",
    27: "float6_e2m3fn",
    28: "float6_e3m2fn",
}
# A file packs these tightly; an array gives each element a byte.
PACKED_BITS = {21: 4, 22: 4, 23: 4, 25: 2, 26: 2, 27: 6, 28: 6}
_COMPLEX = {14: "complex64", 15: "complex128"}


@functools.cache
def dtype_of(code: int) -> np.dtype:
    if code in _NUMPY:
        return np.dtype(_NUMPY[code])
    if code in _EXTENDED:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, _EXTENDED[code]))
    raise ModelError(
        f"the element type {_COMPLEX.get(code, code)} is not supported",
        remedy="export the model with real, integer or boolean tensors",
    )


def code_of(dtype: np.dtype) -> int:
    return next(code for code, name in (_NUMPY | _EXTENDED).items() if name == dtype.name)
