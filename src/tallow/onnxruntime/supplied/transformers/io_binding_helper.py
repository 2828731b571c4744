"""From the type names of a session's inputs and outputs to NumPy's and PyTorch's types."""

from __future__ import annotations

from typing import Any

import numpy as np

from tallow.onnxruntime.metadata import type_name

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = map(np.dtype, ["bool", "float16", "float32", "float64", "complex64", "complex128", *_INTEGERS])
_NUMPY_NAMES = {type_name(dtype): dtype.name for dtype in _DTYPES}
_TORCH_NAMES = _NUMPY_NAMES | {"tensor(bfloat16)": "bfloat16"}


def _look_up(ort_type: str, names: dict[str, str], library: Any) -> Any:
    if ort_type not in names:
        raise ValueError(f"{library.__name__} has no type for {ort_type}")
    return getattr(library, names[ort_type])


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return _look_up(ort_type, _NUMPY_NAMES, np)

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        import torch

        return _look_up(ort_type, _TORCH_NAMES, torch)
