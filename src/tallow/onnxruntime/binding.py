"""IOBinding: inputs and outputs that are named once and used by many calls."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tallow.onnxruntime.errors import InvalidArgument
from tallow.onnxruntime.values import OrtValue, as_dtype, unwrapped
from tallow.runtime.values import copied

# One object for a buffer that is both an input and an output, as a call then sees that at a glance.
_arrays: weakref.WeakValueDictionary[tuple, np.ndarray] = weakref.WeakValueDictionary()


def _array_at(address: int, device_type: str, element_type: Any, shape: Sequence[int] | None) -> np.ndarray:
    if device_type != "cpu":
        cause = f"tallow can't use an address in {device_type!r} memory"
        raise InvalidArgument(cause, remedy="bind memory that is on the CPU")
    if element_type is None or shape is None or min(shape, default=0) < 0:
        raise InvalidArgument("a buffer needs a type and a shape", remedy="give element_type and shape")
    dtype = as_dtype(element_type)
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or (size and not address):
        raise InvalidArgument("the buffer is null, or holds strings", remedy="bind an array or an OrtValue")
    if (array := _arrays.get(key := (address, dtype, *shape))) is None:
        memory: Any = (ctypes.c_byte * size).from_address(address) if size else bytearray()
        array = _arrays[key] = np.ndarray(tuple(shape), dtype, memory)
    return array


class IOBinding:
    def __init__(self, session: Any) -> None:
        self._input_names = [
            each.name for each in (*session._inputs_meta, *session._overridable_initializers)
        ]
        self._output_names = [each.name for each in session._outputs_meta]
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, np.ndarray | None] = {}  # None where the call makes the array.
        self._results: dict[str, Any] = {}

    @staticmethod
    def _known(name: str, names: list[str]) -> str:
        if name not in names:
            raise InvalidArgument(f"there is nothing called {name!r} to bind", remedy=f"use one of {names}")
        return name

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Later changes to the array are seen only if it is contiguous, as in onnxruntime."""
        if isinstance(arr_on_cpu, np.ndarray):
            arr_on_cpu = np.asarray(arr_on_cpu, order="C")
        self._inputs[self._known(name, self._input_names)] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, unwrapped(ortvalue))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """The caller keeps the memory alive."""
        self.bind_cpu_input(name, _array_at(buffer_ptr, device_type, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        array = None if buffer_ptr is None else _array_at(buffer_ptr, device_type, element_type, shape)
        self._bind_output(name, array)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_output(name, ortvalue.numpy())

    def _bind_output(self, name: str, array: np.ndarray | None) -> None:
        self._outputs[self._known(name, self._output_names)] = self._results[name] = array

    def _receive(self, results: list[Any]) -> None:
        """An output stays where the last call left it until it is bound again, so held values see it."""
        for (name, last), new in zip(self._results.items(), results, strict=True):
            if last is new:
                continue
            are_arrays = isinstance(last, np.ndarray) and isinstance(new, np.ndarray)
            if not are_arrays or (last.dtype, last.shape) != (new.dtype, new.shape):
                self._results[name] = new
            else:
                last[...] = new

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        return list(map(OrtValue, self._results.values()))

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copied(unwrapped(value)) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, {}

    def synchronize_inputs(self) -> None:
        """Does nothing: bound memory is the CPU's."""

    def synchronize_outputs(self) -> None:
        """Does nothing: a call has finished when it returns."""
