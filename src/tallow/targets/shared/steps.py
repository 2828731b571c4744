"""What every back end's steps are described with."""

from __future__ import annotations

from dataclasses import dataclass

from tallow.driver.weights import Packed as Packed
from tallow.errors import Origin
from tallow.ir.memory import View
from tallow.ir.sizes import Dim, is_static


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
