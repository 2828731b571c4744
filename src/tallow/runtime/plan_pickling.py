"""Pickles graphs and plans for the same code to read back, with their weights left in the model's files.

An entry is plain data: it names tallow's own functions and classes, and holds the source of size programs.
"""

from __future__ import annotations

import bisect
import functools
import io
import pickle
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from tallow.driver.pool import address_of
from tallow.ir import size_program
from tallow.ir.guards import SizeFacts

MAX_ARRAY_BYTES = 16 << 20  # Of the arrays that are not part of the model's bytes.


def dumps(content: Any, files: Sequence[memoryview]) -> bytes:
    """It raises for a plan that holds a function without a name, or too many weights of its own."""
    file = io.BytesIO()
    _Pickler(file, files).dump(content)
    return file.getvalue()


def loads(data: bytes, files: Sequence[memoryview]) -> Any:
    """`data` must be as trusted as machine code."""
    return _Unpickler(io.BytesIO(data), files).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, files: Sequence[memoryview]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        starts = [address_of(np.frombuffer(data, np.uint8)) for data in files]
        self._spans = sorted((starts[i], data.nbytes, i) for i, data in enumerate(files))
        self._array_bytes = 0

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is np.ndarray:
            address = address_of(thing)
            start, size, number = self._spans[bisect.bisect(self._spans, (address + 1,)) - 1]
            if thing.size and start <= address < start + size:
                return _in_model, (thing.shape, thing.dtype, number, address - start, thing.strides)
            self._array_bytes += thing.nbytes
            if self._array_bytes > MAX_ARRAY_BYTES:
                raise pickle.PicklingError("too many of its weights are not in the file as they are used")
        elif kind is types.FunctionType and "__source__" in thing.__globals__:
            return size_program.compiled, thing.__globals__["__source__"]
        elif kind is SizeFacts:
            return SizeFacts, (thing.hints,), {"guessed": thing.guessed, "guards": thing.guards}
        elif isinstance(thing, np.dtype) and thing.isbuiltin == 1:
            return np.dtype, (thing.char,)  # Gives the one shared instance.
        elif kind is object:
            raise pickle.PicklingError("a marker would lose its identity")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, files: Sequence[memoryview]) -> None:
        super().__init__(file)
        self._files = files

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(found, files=self._files) if found is _in_model else found


def _in_model(
    shape: tuple, dtype: np.dtype, number: int, offset: int, strides: tuple, *, files: Sequence[memoryview]
) -> np.ndarray:
    return np.ndarray(shape, dtype, files[number], offset, strides)
