"""The caller's own arrays for a call's outputs (`out=`)."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tallow.driver import pool, trace
from tallow.driver.state import bounds, overlapping
from tallow.errors import InputError, ShapeError
from tallow.runtime.values import arrays_in, listed


class Destinations:
    """Kernels write straight to an array where that is safe. Otherwise it gets a copy at the end."""

    def __init__(self, out: Any, wanted: list[str]) -> None:
        if not isinstance(out, Mapping):
            raise InputError(
                f"out is a {type(out).__name__}", remedy="pass a dict from output names to arrays"
            )
        self._given, self._wanted = dict(out), dict.fromkeys(wanted)
        self._arrays = {name: _writable(name, target, self._wanted) for name, target in out.items()}
        self._holders: dict[str, list[tuple[str, np.ndarray]]] | None = None  # What overlaps each array.
        self._direct: dict[str, np.ndarray] = {}  # Those that kernels write to.

    def survey(self, values: Mapping[str, Any]) -> dict[str, str]:
        """Finds what each array overlaps. For those that are just one of the `values`, it gives its name."""
        names, arrays = list(self._arrays), list(self._arrays.values())
        position = {id(array): at for at, array in enumerate(arrays)}
        holders: dict[str, list[tuple[str, np.ndarray]]] = {}
        for name, value in values.items():
            if id(value) in position:
                holders.setdefault(names[position[id(value)]], []).append((name, value))
            else:
                arrays += (found := arrays_in(value))
                names += [name] * len(found)
        for first, second in overlapping(arrays):
            if second < len(self._arrays) and np.shares_memory(arrays[first], arrays[second]):
                cause = f"out[{names[first]!r}] and out[{names[second]!r}] overlap"
                raise InputError(cause, remedy="give each its own memory")
            if first < len(self._arrays):
                holders.setdefault(names[first], []).append((names[second], arrays[second]))
            if second < len(self._arrays):
                holders.setdefault(names[second], []).append((names[first], arrays[first]))
        self._holders = holders
        return {
            output: name
            for output, ((name, fed), *others) in holders.items()
            if not others
            and name not in self._wanted
            and values.get(name) is fed
            and _is_same(fed, self._arrays[output])
        }

    def update_in_place(self, name: str, fed: np.ndarray) -> None:
        self._direct[name] = fed

    def _check(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        array = self._arrays[name]
        if array.shape != shape or array.dtype.newbyteorder("=") != dtype:
            raise ShapeError(
                f"out[{name!r}] is {array.dtype}{list(array.shape)}, but that output is {dtype}{list(shape)}",
                remedy=f"pass np.empty({shape}, {str(dtype)!r})",
            )

    def __call__(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """The array for kernels to write an output to, after a `survey`."""
        assert self._holders is not None
        if name in self._arrays:
            self._check(name, shape, dtype)
            array = self._arrays[name]
            if name not in self._holders and pool.is_dense(array) and array.dtype == dtype:
                self._direct[name] = array
            if name in self._direct:
                return self._direct[name]
        return pool.empty(shape, dtype)

    def deliver(self, results: dict[str, Any]) -> dict[str, Any]:
        if self._holders is None:
            self.survey({})
        copied = [name for name in self._arrays if name not in self._direct]
        for name in copied:
            if not isinstance(results[name], np.ndarray):
                raise InputError(f"the output {name!r} is not a tensor", remedy="leave it out of out")
            self._check(name, results[name].shape, results[name].dtype)
        with trace.span("readback"):
            for name in copied:
                np.copyto(self._arrays[name], results[name])
        return results | self._given


def _is_same(fed: np.ndarray, out: np.ndarray) -> bool:
    """Whether `fed` can stand for `out`, which is writable."""
    if fed is out:
        return pool.is_dense(fed)
    are_alike = (fed.shape, fed.dtype) == (out.shape, out.dtype) and bounds(fed) == bounds(out)
    return are_alike and pool.is_dense(fed) and pool.is_dense(out) and fed.flags.writeable


def _overlaps_itself(array: np.ndarray) -> bool:
    if array.flags.forc:
        return False
    # Of two elements in one place, one can be taken to be first along the first axis on which they differ.
    for axis in range(array.ndim):
        rest = array[(0,) * axis]
        if np.shares_memory(rest[:1], rest[1:]):
            return True
    return False


def _writable(name: str, target: Any, wanted: Collection[str]) -> np.ndarray:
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
