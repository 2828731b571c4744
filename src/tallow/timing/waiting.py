"""Waits for what a timed function left unfinished. A library that is not imported has left nothing."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tallow.driver import registry
from tallow.driver.pending import Pending
from tallow.errors import InputError
from tallow.lazy import evaluation
from tallow.lazy.cells import Cell

_PLAIN = frozenset([type(None), np.ndarray, bool, int, float, str, bytes])
_DEEPEST = 8


def unfinished_in(result: Any) -> list[Any]:
    """What is not plain data in `result`, through lists, tuples, dicts and dataclasses."""
    found: list[Any] = []
    _collect(result, found, _DEEPEST)
    return found


def _collect(value: Any, found: list[Any], depth: int) -> None:
    if type(value) in _PLAIN or not depth:
        return
    if isinstance(value, dict | Mapping):
        parts: Any = value.values()
    elif isinstance(value, list | tuple | set):
        parts = value
    elif dataclasses.is_dataclass(value) and not hasattr(value, "block_until_ready"):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        found.append(value)
        return
    for part in parts:
        if type(part) not in _PLAIN:
            _collect(part, found, depth - 1)


def is_tensor(value: Any) -> bool:
    return isinstance(value, Cell)


def is_lazy(value: Any) -> bool:
    """Whether `value` keeps its result once it has been computed."""
    return isinstance(value, Pending) or is_tensor(value) or _is_mlx(value) or _is_jax(value)


def _is_mlx(value: Any) -> bool:
    return "mlx.core" in sys.modules and isinstance(value, sys.modules["mlx.core"].array)


def _is_jax(value: Any) -> bool:
    return hasattr(type(value), "block_until_ready")


def _may_be_unfinished(value: Any) -> bool:
    torch = sys.modules.get("torch")
    is_on_accelerator = bool(torch and isinstance(value, torch.Tensor) and value.device.type != "cpu")
    return is_lazy(value) or is_on_accelerator or inspect.iscoroutine(value) or inspect.isgenerator(value)


def finish(result: Any, clock: Callable[[], int]) -> int:
    """The time at which `result` had been computed and every device was idle.

    A search that finds nothing to wait for, as through a long list of numbers, comes after that.
    """
    synchronize()
    idle = clock()
    if type(result) in _PLAIN or not (values := list(filter(_may_be_unfinished, unfinished_in(result)))):
        return idle
    _force(values)
    synchronize()
    return clock()


def synchronize() -> None:
    """Waits for every device."""
    registry.synchronize()
    if torch := sys.modules.get("torch"):
        _synchronize_torch(torch)


def _force(values: list[Any]) -> None:
    # Each library gets all its arrays at once, as they may share work.
    if tensors := list(filter(is_tensor, values)):
        evaluation.evaluate(tensors, wait=True)
    if arrays := list(filter(_is_mlx, values)):
        sys.modules["mlx.core"].eval(*arrays)
    torch = sys.modules.get("torch")
    for value in values:
        if isinstance(value, Pending):
            value.result()
        elif _is_jax(value):
            value.block_until_ready()
        elif torch and isinstance(value, torch.Tensor):
            _synchronize_torch_device(torch, value.device)
        elif inspect.iscoroutine(value) or inspect.isgenerator(value):
            value.close()
            cause = f"the timed function returned a {type(value).__name__}, so its work never ran"
            raise InputError(cause, remedy="time lambda: asyncio.run(f()), or lambda: list(f())")


def _synchronize_torch_device(torch: Any, device: Any) -> None:
    if device.type == "mps":
        torch.mps.synchronize()
    elif hasattr(back_end := getattr(torch, device.type, None), "synchronize"):
        back_end.synchronize(device)  # type: ignore[union-attr]


def _synchronize_torch(torch: Any) -> None:
    """For work whose result the function did not return."""
    cuda = getattr(torch, "cuda", None)
    if cuda and hasattr(cuda, "is_initialized") and cuda.is_initialized():
        cuda.synchronize()
