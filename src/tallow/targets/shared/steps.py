"""What every back end's steps are described with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tallow.ir.errors import Origin
from tallow.ir.memory import View
from tallow.ir.sizes import Dim, is_static


class Packed(NamedTuple):
    """`pack(array, *options)`: fixed weights rearranged for a kernel.

    `view` is one that `is_packable`. Equal `Packed`s share their memory.
    """

    view: View
    pack: Callable[..., np.ndarray]
    options: tuple[Any, ...] = ()


def is_packable(view: View) -> bool:
    return view.buffer.is_fixed and is_static((*view.shape, *view.strides, view.offset))


@dataclass
class Work:
    """What a step is, for errors and reports."""

    algorithm: str  # "winograd 4x4", "copy", ...
    origins: tuple[Origin, ...]
    flops: Dim = 0  # By the textbook algorithm.
    traffic: Dim = 0  # Bytes read and written, each counted once.
    declined: tuple[str, ...] = ()  # Faster paths that were not taken, with the reasons.
