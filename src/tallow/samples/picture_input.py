"""How a model wants its pictures."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tallow.errors import InputError
from tallow.ir.program import TensorInfo


class PictureInput(NamedTuple):
    name: str
    dtype: np.dtype
    channels_first: bool
    channels: int
    height: int | None  # None where the model leaves it open.
    width: int | None


def picture_input(info: TensorInfo, layout: str | None = None) -> PictureInput:
    """`layout` is "nchw" or "nhwc"; without it, the place of a size 1 or 3 decides."""
    dtype = np.dtype(np.float32) if info.dtype is None else info.dtype
    sizes = [size if isinstance(size, int) else None for size in info.shape or (None,) * 4]
    if len(sizes) in (3, 4) and (dtype.kind == "f" or dtype == np.uint8):
        first, middle, last = sizes[-3:]
        channels_first = layout == "nchw" if layout else first in (1, 3) or last not in (1, 3)
        channels, height, width = (first, middle, last) if channels_first else (last, first, middle)
        if channels in (1, 3, None):
            return PictureInput(info.name, dtype, channels_first, channels or 3, height, width)
    raise InputError(
        f"the input {info.name!r} is {dtype}{list(info.shape or ())}, which is not a grey or RGB picture"
        + (f" in the layout {layout}" if layout else ""),
        remedy="check that this is the right model; other inputs are given as .npy or .npz files",
    )
