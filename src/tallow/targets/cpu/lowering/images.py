"""The axes of images, as kernels want them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from tallow.ir.memory import View
from tallow.targets.shared import strides
from tallow.targets.shared.lowering import Task

T = TypeVar("T")


def pixels_last(view: View) -> View | None:
    """[batch, channels, *space] to [batch, *space, channels]."""
    return view.permuted(strides.channels_last(len(view.shape)))


def picture(view: View) -> View | None:
    """[batch, channels, *space] to [batch, y, x, channels]. A signal is a picture one pixel high."""
    rank = len(view.shape)
    return strides.grouped(view, [[0], range(2, rank - 1), [rank - 1], [1]])


def pixel_rows(view: View) -> View | None:
    """[batch, channels, *space] to [all pixels, channels]."""
    return strides.grouped(view, [[0, *range(2, len(view.shape))], [1]])


def is_by_channel(task: Task) -> bool:
    """Whether the operands of a picture's epilogue are the same for every pixel."""
    return all(x.shape[0] == x.shape[2] == x.shape[3] == 1 for x in task.operands)


def pair(values: Sequence[T], default: T) -> tuple[T, T]:
    """A (y, x) attribute of a picture or a signal."""
    return (values[0] if len(values) == 2 else default), values[-1]
