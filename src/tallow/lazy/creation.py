"""Makes tensors, and evaluates them."""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from typing import Any

import numpy as np

from tallow.driver import pool, registry, trace
from tallow.driver.device import Device
from tallow.errors import InputError
from tallow.ir.types import FLOAT32, FLOAT64, INT64
from tallow.lazy import dtypes, evaluation, operands, trees
from tallow.lazy.arguments import also_named, real, shape_of, spread, whole
from tallow.lazy.cells import current_tracing
from tallow.lazy.recipes import shapes
from tallow.lazy.recording import record, record_source
from tallow.lazy.sites import warn
from tallow.lazy.tensors import Tensor

Where = str | Device | None
Shape = int | Sequence[int]

_or_named_shape = also_named(shape="*", size="*")


def tensor(data: Any, dtype: Any = None, device: Where = None) -> Tensor:
    """A tensor with a copy of `data`. An array keeps its dtype, and Python's floats become float32."""
    if isinstance(data, Tensor):
        data = data if dtype is None else data.astype(dtype)
        return data if device is None else data.to(device)
    if not trace.listeners:
        return operands.copied_to(Tensor, registry.device(device), data, dtype)
    with trace.span("upload"):
        return operands.copied_to(Tensor, registry.device(device), data, dtype)


def as_tensor(data: Any) -> Tensor:
    return data if isinstance(data, Tensor) else tensor(data)


def holding(array: np.ndarray, device: Device) -> Tensor:
    """Without a copy, for an array that nothing will change."""
    return Tensor((array.dtype, array.shape), device, (device.keep(pool.dense(array)), None))


def full(shape: Shape, fill_value: Any, dtype: Any = None, device: Where = None) -> Tensor:
    dtype = dtypes.host_array(fill_value, None).dtype if dtype is None else dtypes.checked(dtype)
    number, shape = dtypes.number(fill_value, dtype), shape_of(shape)
    return record_source(Tensor, (dtype, shape), registry.device(device), (shapes.full,), number, *shape)


def _shape_and_dtype(given: tuple[Any, ...], dtype: Any) -> tuple[Any, Any]:
    """NumPy's `f((2, 3), dtype)` as well as PyTorch's `f(2, 3)`."""
    if len(given) == 2 and isinstance(given[1], str | type | np.dtype):
        if dtype is not None and dtypes.checked(dtype) != dtypes.checked(given[1]):
            warn(f"dtype={dtype!r} has no effect, as {given[1]!r} follows the shape; give only one")
        return given
    return spread(given), FLOAT32 if dtype is None else dtype


@_or_named_shape
def ones(*shape: Any, dtype: Any = None, device: Where = None) -> Tensor:
    shape, dtype = _shape_and_dtype(shape, dtype)
    return full(shape, 1, dtype, device)


@_or_named_shape
def zeros(*shape: Any, dtype: Any = None, device: Where = None) -> Tensor:
    shape, dtype = _shape_and_dtype(shape, dtype)
    return full(shape, 0, dtype, device)


def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    x = as_tensor(x)
    return record(
        (shapes.full_like,), x, dtypes.number(fill_value, x.dtype if dtype is None else dtypes.checked(dtype))
    )


def ones_like(x: Any, dtype: Any = None) -> Tensor:
    return full_like(x, 1, dtype)


def zeros_like(x: Any, dtype: Any = None) -> Tensor:
    return full_like(x, 0, dtype)


def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: Any = None, device: Where = None
) -> Tensor:
    """int64 for whole numbers, and otherwise float32."""
    given = (0, start, step) if stop is None else (start, stop, step)
    is_whole = all(isinstance(each, int) or np.asarray(each).dtype.kind in "iu" for each in given)
    first, last, step = ((whole if is_whole else real)(each, "an argument of arange") for each in given)
    if not step or not math.isfinite((last - first) / step):
        raise InputError(
            f"can't count from {first} to {last} by {step}", remedy="give finite ends, and a step"
        )
    count = whole(
        max(-((first - last) // step) if is_whole else math.ceil((last - first) / step), 0), "the length"
    )
    dtype = dtypes.checked(dtype) if dtype is not None else INT64 if is_whole else FLOAT32
    exact = (INT64 if is_whole else FLOAT64).type
    recipe, numbers = (shapes.arange, dtype), (exact(first), exact(step))
    return record_source(Tensor, (dtype, (count,)), registry.device(device), recipe, *numbers, count)


@_or_named_shape
def randn(*shape: Any, dtype: Any = None, device: Where = None, seed: Any = None) -> Tensor:
    """Standard normal numbers, drawn at once by NumPy. `seed` is an int or a `numpy.random.Generator`."""
    shape, dtype = _shape_and_dtype(shape, dtype)
    shape, dtype = shape_of(shape), dtypes.checked(dtype)
    if dtype.kind != "f":
        raise InputError(f"normal numbers can't be {dtype}", remedy="use a float dtype")
    if (tracing := current_tracing.get()) and not isinstance(seed, int | np.integer):
        tracing.unrepeatable = "draws random numbers"
    pool.check_fits([(shape, dtype)])
    drawn = pool.empty(shape, FLOAT64 if dtype == FLOAT64 else FLOAT32)
    with trace.span("host steps", "randn"):
        np.random.default_rng(seed).standard_normal(dtype=drawn.dtype, out=drawn)
    return holding(drawn.astype(dtype, copy=False), registry.device(device))


def _tensors_in(given: tuple[Any, ...]) -> Sequence[Tensor]:
    found: list[Tensor] = []
    for leaf in trees.leaves(given):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif isinstance(leaf, Mapping):
            found += _tensors_in(tuple(leaf.values()))
        elif isinstance(leaf, Iterator | Set | ValuesView | deque):
            found += _tensors_in(tuple(leaf))
        elif dataclasses.is_dataclass(leaf):
            found += _tensors_in(tuple(getattr(leaf, each.name, None) for each in dataclasses.fields(leaf)))
        elif any(isinstance(each, Tensor) for each in getattr(leaf, "__dict__", {}).values()):
            warn(f"the tensors inside a {type(leaf).__name__} are not evaluated; give the tensors themselves")
    return found


def eval(*tensors: Any) -> None:
    """Computes the tensors, and those in any containers, iterators and dataclasses among them, and waits."""
    evaluation.evaluate(_tensors_in(tensors), wait=True)


def async_eval(*tensors: Any) -> None:
    """Like `eval`, but it only queues the work. `Tensor.is_ready` tells when it is done."""
    evaluation.evaluate(_tensors_in(tensors), wait=False)
