"""An importer's signature declares the inputs and attributes that it takes.

Positional parameters after the first are the node's inputs, and keyword-only parameters are its
attributes. Whatever a node has beyond them is refused, so nothing is ever ignored.
"""

from __future__ import annotations

import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tallow.support.forks import cached_property

Flag = Literal[0, 1]
Ints = tuple[int, ...]
Floats = tuple[float, ...]
Strings = tuple[str, ...]
# For lists that may have millions of entries.
IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float32]
NO_INTS, NO_FLOATS = np.empty(0, np.int64), np.empty(0, np.float32)
_ARRAYS: dict[Any, tuple[np.dtype, tuple[type, ...]]] = {
    IntArray: (NO_INTS.dtype, (int,)),
    FloatArray: (NO_FLOATS.dtype, (int, float)),
}

# Where an op's work is done: in generated kernels, in NumPy, or while the graph is built.
Runs = Literal["native", "host", "plan"]


@dataclass(frozen=True)
class Importer:
    function: Callable[..., Any]
    runs: Runs = "native"
    note: str = ""  # For the manual.
    takes_containers: bool = False  # Whether inputs may be sequences, optionals, maps, and slots of strings.
    remedy: str = "export the model again"  # For a node that makes no sense.

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function, eval_str=True).parameters.values())[1:]

    @cached_property
    def inputs(self) -> list[inspect.Parameter]:
        return [each for each in self._parameters if each.kind != each.KEYWORD_ONLY]

    @cached_property
    def attributes(self) -> dict[str, inspect.Parameter]:
        return {each.name: each for each in self._parameters if each.kind == each.KEYWORD_ONLY}

    @cached_property
    def _required_attributes(self) -> list[str]:
        return [name for name, each in self.attributes.items() if each.default is each.empty]

    def converted(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Each list as a tuple, or as an array if the importer declares one. A file gives either."""
        result = dict(attributes)
        for name in attributes.keys() & self.attributes.keys():
            value, as_array = attributes[name], _ARRAYS.get(self.attributes[name].annotation)
            if isinstance(value, np.ndarray) and not (as_array and value.dtype == as_array[0]):
                value = result[name] = tuple(value.tolist())
            if as_array and type(value) is tuple and set(map(type, value)).issubset(as_array[1]):
                result[name] = np.array(value, as_array[0])
        return result

    def objections(self, inputs: Sequence[str], attributes: Mapping[str, Any]) -> Iterator[str]:
        """Why a node with these inputs and attributes can't be imported."""
        for position, parameter in enumerate(self.inputs):
            if parameter.kind == parameter.VAR_POSITIONAL:
                if not all(inputs[position:]):
                    yield "one of its inputs is missing"
                break
            if parameter.default is parameter.empty and not (position < len(inputs) and inputs[position]):
                yield f"its input {position} ({parameter.name}) is missing"
        else:
            if len(inputs) > len(self.inputs):
                yield f"it has {len(inputs)} inputs, and at most {len(self.inputs)} are supported"
        for name in self._required_attributes:
            if name not in attributes:
                yield f"the attribute {name!r} is missing"
        for name, value in attributes.items():
            if name not in self.attributes:
                yield f"the attribute {name!r} is not supported"
            elif not _acceptor(self.attributes[name].annotation)(value):
                yield f"the value {name}={value!r:.60} is not supported"


@functools.cache
def _acceptor(annotation: Any) -> Callable[[Any], bool]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return lambda value: type(value) in (int, str) and value in arguments
    if annotation in _ARRAYS:
        return lambda value: isinstance(value, np.ndarray)
    if annotation == Strings:  # A forest has millions.
        return lambda value: type(value) is tuple and set(map(type, value)) <= {str}
    if origin is tuple:
        element = _acceptor(arguments[0])
        return lambda value: type(value) is tuple and all(map(element, value))
    if origin in (typing.Union, types.UnionType):
        choices = list(map(_acceptor, arguments))
        return lambda value: any(accepts(value) for accepts in choices)
    return lambda value: isinstance(value, (int, float) if annotation is float else annotation)
