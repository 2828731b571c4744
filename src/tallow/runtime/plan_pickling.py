"""Pickles graphs and plans for the same code to read back, with their weights left in the model's bytes."""

from __future__ import annotations

import functools
import importlib
import io
import marshal
import pickle
import types
from typing import Any

import numpy as np

from tallow.driver.pool import address_of
from tallow.ir.facts import SizeFacts

MOST_ARRAY_BYTES = 16 << 20  # Of the arrays that are not part of the model's bytes.


def dumps(content: Any, model: memoryview) -> bytes:
    """It may raise almost anything: not every plan can be saved."""
    file = io.BytesIO()
    _Pickler(file, model).dump(content)
    return file.getvalue()


def loads(data: bytes, model: memoryview) -> Any:
    """`data` must be as trusted as machine code."""
    return _Unpickler(io.BytesIO(data), model).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, model: memoryview) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._start, self._size = address_of(np.frombuffer(model, np.uint8)), model.nbytes
        self._array_bytes = 0

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is np.ndarray:
            offset = address_of(thing) - self._start
            if thing.size and 0 <= offset < self._size:
                return _in_model, (thing.shape, thing.dtype, offset, thing.strides)
            self._array_bytes += thing.nbytes
            if self._array_bytes > MOST_ARRAY_BYTES:
                raise pickle.PicklingError("too many of its weights are not in the file as they are used")
        elif kind is types.FunctionType and (
            "<" in thing.__qualname__ or "__name__" not in thing.__globals__
        ):
            return _function, _parts_of(thing)
        elif kind is types.CodeType:
            return marshal.loads, (marshal.dumps(thing),)
        elif kind is SizeFacts:
            return SizeFacts, (thing.hints,), {"guessed": thing.guessed, "guards": thing.guards}
        elif isinstance(thing, np.dtype) and thing.isbuiltin == 1:
            return np.dtype, (thing.char,)  # Gives the one shared instance.
        elif kind is object:
            raise pickle.PicklingError("a marker would lose its identity")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, model: memoryview) -> None:
        super().__init__(file)
        self._model = model

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(found, model=self._model) if found is _in_model else found


def _in_model(shape: tuple, dtype: np.dtype, offset: int, strides: tuple, *, model: memoryview) -> np.ndarray:
    return np.ndarray(shape, dtype, model, offset, strides)


def _parts_of(function: types.FunctionType) -> tuple[Any, ...]:
    """A lambda, a closure, or a generated function whose globals belong to no module."""
    code, scope = function.__code__, function.__globals__
    home = scope.get("__name__") or {name: scope[name] for name in code.co_names if name in scope}
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return home, code, cells, function.__defaults__, function.__kwdefaults__


def _function(
    home: str | dict, code: types.CodeType, cells: list, defaults: Any, keyword_defaults: Any
) -> Any:
    scope = vars(importlib.import_module(home)) if isinstance(home, str) else home
    function = types.FunctionType(code, scope, None, defaults, tuple(map(types.CellType, cells)))
    function.__kwdefaults__ = keyword_defaults
    return function
