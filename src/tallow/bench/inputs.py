"""Makes up a model's inputs, for when only their sizes matter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tallow.driver import pool
from tallow.errors import InputError
from tallow.ir.program import TensorInfo

IMAGE_SIDE, LENGTH, CHANNELS = 224, 128, 3


class MadeUp(NamedTuple):
    feeds: dict[str, np.ndarray]
    assumptions: list[str]  # A sentence for each input with a size that nobody gave.


def shape_of(feed: object) -> tuple[int, ...]:
    """A map or a sequence has none."""
    return getattr(feed, "shape", ())


def make_feeds(
    inputs: Sequence[TensorInfo],
    shapes: Mapping[str, tuple[int, ...]] | None = None,
    given: Mapping[str, np.ndarray] | None = None,
) -> MadeUp:
    """Seeded arrays for the inputs that are not `given`. An open size follows its namesake in `shapes`."""
    feeds, rng = dict(given or {}), np.random.default_rng(0)
    shapes = {**(shapes or {}), **{name: shape_of(value) for name, value in feeds.items()}}
    named_sizes = {
        declared: size
        for info in inputs
        for declared, size in zip(info.shape or (), shapes.get(info.name, ()), strict=False)
        if isinstance(declared, str)
    }
    assumptions = []
    for info in inputs:
        if info.name in feeds or "optional" in info.container:
            continue
        if info.container or info.dtype is None or info.dtype.hasobject:
            cause = f"can't make up the input {info.name!r}, which is not a tensor of numbers"
            raise InputError(cause, remedy="give it in a .json file, with --inputs")
        shape = shapes.get(info.name)
        if shape is None:
            shape, assumed = _default_shape(info, named_sizes)
            if assumed:
                option = f"--shape {info.name}={','.join(map(str, shape))}"
                assumptions.append(
                    f"The model leaves sizes open: assuming {', '.join(assumed)}, as in {option}"
                )
        pool.check_fits([(shape, np.dtype(np.float64))])
        feeds[info.name] = _values(info.name, info.dtype, shape, rng)
    return MadeUp(feeds, assumptions)


def _default_shape(info: TensorInfo, named_sizes: dict[str, int]) -> tuple[tuple[int, ...], list[str]]:
    if info.shape is None:
        cause = f"the model does not give the rank of its input {info.name!r}"
        raise InputError(cause, remedy=f"give its sizes, like --shape {info.name}=1,3,224,224")
    is_image = len(info.shape) == 4
    shape, assumed = [], []
    for axis, declared in enumerate(info.shape):
        size = named_sizes.get(declared) if isinstance(declared, str) else declared
        if size is None:
            is_channels = is_image and axis == 1 and not isinstance(info.shape[3], int)
            is_batch = axis == 0 or "batch" in str(declared).lower()
            size = 1 if is_batch else CHANNELS if is_channels else IMAGE_SIDE if is_image else LENGTH
            assumed.append(f"{declared or f'axis {axis}'} = {size}")
        shape.append(size)
    return tuple(shape), assumed


def _values(name: str, dtype: np.dtype, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    if dtype == np.uint8:
        return rng.integers(0, 256, shape, np.uint8)
    if dtype.kind == "b" or "mask" in name.lower():
        return np.ones(shape, dtype)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(0, 2, shape), dtype)  # Indices that nearly any table has.
    return np.asarray(rng.random(shape), dtype)
