"""What a kernel takes. It declares that once, and both its code and each step's arguments follow from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from tallow.targets.cpu.codegen.builder import F32, Type, Val


class Size:
    """A 64-bit integer."""

    def __str__(self) -> str:
        return "a size"


class Address(NamedTuple):
    """Floats must be of this very type. An integer type stands for the bits of any element as wide."""

    pointee: Type = F32

    def __str__(self) -> str:
        return f"the address of {self.pointee}"


SIZE = Size()

# Lists and dicts nest. None is a parameter that this variant of a kernel does without.
Parameter: TypeAlias = "Size | Address | list[Any] | Parameters | None"
Parameters: TypeAlias = "dict[str, Parameter]"
Arguments: TypeAlias = dict[str, Any]  # Nested as their parameters are.


def named_sizes(*names: str) -> Parameters:
    return dict.fromkeys(names, SIZE)


class _Mismatch(Exception):
    """The problem, and then the path to it."""


def flattened(
    owner: str, parameters: Parameters, arguments: Arguments, fits: Callable[[Any, Size | Address], bool]
) -> list[Any]:
    """The sizes and addresses in the order of their declaration. Raises a TypeError unless all match."""
    flat: list[Any] = []
    try:
        _flatten(parameters, arguments, fits, flat)
    except _Mismatch as mismatch:
        problem, *path = mismatch.args
        raise TypeError(f"{'.'.join(map(str, [owner, *path]))} {problem}") from None
    return flat


def _flatten(parameter: Any, given: Any, fits: Callable[[Any, Any], bool], flat: list[Any]) -> None:
    if isinstance(parameter, dict):
        if not isinstance(given, dict) or given.keys() != parameter.keys():
            names = given.keys() if isinstance(given, dict) else set()
            lacking, unknown = sorted(parameter.keys() - names), sorted(names - parameter.keys())
            raise _Mismatch(f"lacks {lacking}" if lacking else f"does not take {unknown}")
        parts: Any = parameter.items()
    elif isinstance(parameter, list):
        if type(given) not in (list, tuple) or len(given) != len(parameter):
            raise _Mismatch(f"must be a list of {len(parameter)}, not {given!r}")
        parts = enumerate(parameter)
    elif parameter is None:
        if given is not None:
            raise _Mismatch("must be None for this kernel")
        return
    elif fits(given, parameter):
        return flat.append(given)
    else:
        raise _Mismatch(f"must be {parameter}, not {given!r}")
    for key, part in parts:
        if part is SIZE and type(given[key]) is int:  # Most are.
            flat.append(given[key])
            continue
        try:
            _flatten(part, given[key], fits, flat)
        except _Mismatch as mismatch:
            raise _Mismatch(mismatch.args[0], key, *mismatch.args[1:]) from None


class Fields:
    """Arguments as generated code sees them: a struct behind a pointer.

    Each use of a field emits its load, so give it a name before the loops that need it.
    """

    def __init__(self, parameters: Parameters, loader: Callable[[Size | Address], Callable[[], Val]]) -> None:
        """`loader` is called for each size and address in turn, and returns the function that loads it."""

        def reader(parameter: Parameter) -> Callable[[], Any]:
            if isinstance(parameter, list):
                parts = list(map(reader, parameter))
                return lambda: [part() for part in parts]
            if isinstance(parameter, Size | Address):
                return loader(parameter)
            fields = None if parameter is None else Fields(parameter, loader)
            return lambda: fields

        self._readers: Mapping[str, Callable[[], Any]] = {
            name: reader(parameter) for name, parameter in parameters.items()
        }

    def __getattr__(self, name: str) -> Any:
        if name not in self._readers:
            raise AttributeError(f"no parameter is called {name!r}; there are {', '.join(self._readers)}")
        return self._readers[name]()
