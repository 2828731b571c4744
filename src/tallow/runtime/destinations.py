"""The caller's own arrays for a call's outputs (`out=`)."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tallow.driver import pool, trace
from tallow.driver.footprints import Footprint, bounds
from tallow.errors import InputError, ShapeError
from tallow.runtime.planned import OutputTypes
from tallow.runtime.values import arrays_in, listed


class Destinations:
    """Kernels write straight to an array where that is safe. Otherwise it gets a copy at the end."""

    def __init__(self, out: Any, wanted: list[str]) -> None:
        if not isinstance(out, Mapping):
            raise InputError(
                f"out is a {type(out).__name__}", remedy="pass a dict from output names to arrays"
            )
        self._given, self._wanted, self._is_surveyed = dict(out), dict.fromkeys(wanted), False
        if pool.are_dense_and_writable(out.values()) and self._given.keys() <= self._wanted.keys():
            self._arrays, self._direct = self._given, dict(out)  # Kernels write to those that stay direct.
        else:
            self._arrays = {name: _writable(name, target, self._wanted) for name, target in out.items()}
            self._direct = {name: array for name, array in self._arrays.items() if pool.is_dense(array)}

    def survey(self, values: Mapping[str, Any]) -> dict[str, str]:
        """Finds the arrays that overlap `values`. For those that are just one of them, it gives its name."""
        names, arrays, self._is_surveyed = list(self._arrays), list(self._arrays.values()), True
        footprint, shared = Footprint.of(arrays), {}
        for first, second in footprint.overlaps:
            if np.shares_memory(arrays[first], arrays[second]):
                cause = f"out[{names[first]!r}] and out[{names[second]!r}] overlap"
                raise InputError(cause, remedy="give each its own memory")
        by_identity = dict(zip(map(id, arrays), names, strict=True))
        for name, value in values.items():
            if id(value) in by_identity:
                touched = [by_identity[id(value)]]
            else:
                touched = [names[at] for array in arrays_in(value) for at in footprint.touched_by(array)]
            for output in touched:
                array = self._direct.pop(output, None)  # None if something else overlaps it too.
                if (
                    array is not None
                    and (value is array or _is_same(value, array))
                    and name not in self._wanted
                ):
                    shared[output] = name
                else:
                    shared.pop(output, None)
        return shared

    def update_in_place(self, arrays: Iterable[tuple[str, np.ndarray]]) -> None:
        """Has kernels write these outputs to values that the `survey` found."""
        self._direct.update(arrays)

    def _check(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        array = self._arrays[name]
        if array.shape != shape or array.dtype.newbyteorder("=") != dtype:
            raise ShapeError(
                f"out[{name!r}] is {array.dtype}{list(array.shape)}, but that output is {dtype}{list(shape)}",
                remedy=f"pass np.empty({shape}, {str(dtype)!r})",
            )

    def arrays_for(self, names: Sequence[str], types: OutputTypes) -> list[np.ndarray]:
        """The arrays for kernels to write these outputs to, after a `survey`."""
        arrays = []
        for name, type_ in zip(names, types, strict=True):
            array = self._direct.get(name)
            if array is None or (array.shape, array.dtype) != type_:
                if name in self._arrays:
                    self._check(name, *type_)
                self._direct.pop(name, None)
                array = pool.empty(*type_)
            arrays.append(array)
        return arrays

    def deliver(self, results: dict[str, Any]) -> dict[str, Any]:
        if not self._is_surveyed:
            self.survey({})
        copied = [name for name in self._arrays if results[name] is not self._direct.get(name, self)]
        for name in copied:
            if not isinstance(results[name], np.ndarray):
                raise InputError(f"the output {name!r} is not a tensor", remedy="leave it out of out")
            self._check(name, results[name].shape, results[name].dtype)
        with trace.span("readback"):
            for name in copied:
                np.copyto(self._arrays[name], results[name])
        return results | self._given


def _is_same(fed: Any, out: np.ndarray) -> bool:
    if not pool.are_dense_and_writable([fed]):
        return False
    return (fed.shape, fed.dtype, bounds(fed)) == (out.shape, out.dtype, bounds(out))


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
