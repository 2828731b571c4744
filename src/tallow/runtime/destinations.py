"""The caller's own arrays for a call's outputs (`out=`)."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tallow.driver import pool, trace
from tallow.errors import InputError, ShapeError
from tallow.runtime.values import arrays_in, listed


class Destinations:
    """Kernels write straight to an array where that is safe. Otherwise it gets a copy at the end."""

    def __init__(self, out: Any, wanted: list[str], feeds: Mapping[str, Any]) -> None:
        if not isinstance(out, Mapping):
            raise InputError(
                f"out is a {type(out).__name__}", remedy="pass a dict from output names to arrays"
            )
        self._given = dict(out)
        self._arrays = {name: _writable(name, target, wanted) for name, target in out.items()}
        for (first, a), (second, b) in itertools.combinations(self._arrays.items(), 2):
            if np.shares_memory(a, b):
                raise InputError(
                    f"out[{first!r}] and out[{second!r}] overlap", remedy="give each its own memory"
                )
        self._inputs = arrays_in(list(feeds.values()))

    def _check(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        array = self._arrays[name]
        if array.shape != shape or array.dtype.newbyteorder("=") != dtype:
            raise ShapeError(
                f"out[{name!r}] is {array.dtype}{list(array.shape)}, but that output is {dtype}{list(shape)}",
                remedy=f"pass np.empty({shape}, {str(dtype)!r})",
            )

    def place(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if name in self._arrays:
            self._check(name, shape, dtype)
            array = self._arrays[name]
            overlaps = any(np.may_share_memory(array, fed) for fed in self._inputs)
            if pool.is_dense(array) and array.dtype == dtype and not overlaps:
                return array
        return pool.empty(shape, dtype)

    def deliver(self, results: dict[str, Any]) -> dict[str, Any]:
        for name in self._arrays:
            if not isinstance(results[name], np.ndarray):
                raise InputError(f"the output {name!r} is not a tensor", remedy="leave it out of out")
            self._check(name, results[name].shape, results[name].dtype)
        with trace.span("readback"):
            for name, array in self._arrays.items():
                if results[name] is not array:
                    np.copyto(array, results[name])
        return results | self._given


def _overlaps_itself(array: np.ndarray) -> bool:
    if array.flags.forc:
        return False
    # Of two elements in one place, one can be taken to be first along the first axis on which they differ.
    for axis in range(array.ndim):
        rest = array[(0,) * axis]
        if np.shares_memory(rest[:1], rest[1:]):
            return True
    return False


def _writable(name: str, target: Any, wanted: list[str]) -> np.ndarray:
    if name not in wanted:
        raise InputError(
            f"out names {name!r}, which this call does not return", remedy=f"use {listed(wanted)}"
        )
    try:
        # Unless it is told not to, an exporter may hand over a copy.
        array = np.asarray(target) if isinstance(target, np.ndarray) else np.from_dlpack(target, copy=False)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        array = None
    if array is None or not array.flags.writeable:
        remedy = (
            "pass one from np.empty or torch.empty. For results that are tallow tensors, use on_device=True"
        )
        raise InputError(f"out[{name!r}] is not a writable array", remedy=remedy)
    if _overlaps_itself(array):
        cause = f"the elements of out[{name!r}] share memory, as those of an expanded tensor do"
        raise InputError(cause, remedy="pass one from np.empty")
    return array
