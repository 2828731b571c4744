"""Casts that have no kernel: to and from strings, and the types of eight bits or fewer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from tallow.errors import InputError
from tallow.ir.types import STRING, is_ordinary
from tallow.support.checkpoints import stoppable

_RUN = 4096


def convert_array(
    x: np.ndarray, dtype: np.dtype, saturate: bool = True, round_mode: str = "up"
) -> np.ndarray:
    if x.dtype == STRING:
        x = _parsed(x, dtype)
    elif not is_ordinary(x.dtype):
        x = x.astype(np.int8 if "int" in x.dtype.name else np.float32)
    if dtype == STRING:
        return np.fromiter(chain.from_iterable(map(_shown, _parts(x))), object, x.size).reshape(x.shape)
    if is_ordinary(dtype) or dtype.name == "bfloat16":
        return x.astype(dtype)
    if "int" in dtype.name:
        return x.astype(np.float32 if x.dtype.kind == "f" else np.int64).astype(dtype)
    x = x if x.dtype.kind == "f" and x.itemsize >= 4 else x.astype(np.float64)
    if dtype.name == "float8_e8m0fnu":
        return _exponents(x, saturate, round_mode).view(dtype)
    import ml_dtypes

    largest = float(ml_dtypes.finfo(dtype).max)
    return np.asarray(x.clip(-largest, largest) if saturate else x).astype(dtype)


def _exponents(x: np.ndarray, saturate: bool, round_mode: str) -> np.ndarray:
    """The biased exponents of powers of two near `x`; 255 stands for NaN."""
    fraction, exponent = np.frexp(np.abs(x))
    rises = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    codes = np.where(x == 0, -1, np.where(np.isinf(x), 255, exponent + 126 + rises))
    codes = codes.clip(0, 254) if saturate else np.where((codes < 0) | (codes > 254), 255, codes)
    return np.where(np.isnan(x), 255, codes).astype(np.uint8)


def _parts(x: np.ndarray) -> Iterator[np.ndarray]:
    """The elements in runs, between which the call may stop."""
    flat = x.ravel()
    return stoppable(flat[at : at + _RUN] for at in range(0, flat.size, _RUN))


def _parsed(texts: np.ndarray, dtype: np.dtype) -> np.ndarray:
    def number(text: str) -> float:
        try:
            if dtype.kind in "iu":
                return int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))
            return float(text)
        except (ValueError, OverflowError):
            raise InputError(f"{text!r:.60} is not a {dtype} number", remedy="check the text") from None

    numbers: list[float] = []
    for part in map(np.ndarray.tolist, _parts(texts)):
        try:
            numbers += list(map(int if dtype.kind in "iu" else float, part))
        except ValueError:
            numbers += map(number, part)
    return np.array(numbers, dtype if dtype.kind in "iu" else np.float64).reshape(texts.shape)


def _shown(numbers: np.ndarray) -> Iterable[str]:
    if numbers.dtype.kind == "f":
        return map(_shown_float, numbers)
    return map(str, (numbers.astype(np.uint8) if numbers.dtype == bool else numbers).tolist())


def _shown_float(number: np.floating) -> str:
    if not math.isfinite(number):
        return "NaN" if math.isnan(number) else "INF" if number > 0 else "-INF"
    return str(number).removesuffix(".0")
