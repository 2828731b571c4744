"""Converts feeds as onnxruntime does, where it takes more than `tallow.load`'s models do."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from tallow.ir.program import TensorInfo
from tallow.onnxruntime.values import unwrapped


def converted(feeds: Mapping[str, Any], declared: Mapping[str, TensorInfo]) -> dict[str, Any]:
    """None stands for an input that is left out. What does not convert is left for the model to refuse."""
    return {
        name: _converted(unwrapped(value), declared.get(name))
        for name, value in feeds.items()
        if value is not None
    }


def _converted(value: Any, info: TensorInfo | None) -> Any:
    if info is None or info.dtype is None or info.container not in ("", "optional"):
        return value
    if isinstance(value, list):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            value = np.array(value, info.dtype)
    if not (info.dtype.hasobject and isinstance(value, np.ndarray)):
        return value
    if value.dtype.kind == "S":
        return np.strings.decode(value, "utf-8", "backslashreplace")
    if value.dtype.hasobject and not set(map(type, value.flat)) <= {str}:  # Such as a missing value's NaN.
        return np.array(list(map(str, value.flat)), object).reshape(value.shape)
    return value
