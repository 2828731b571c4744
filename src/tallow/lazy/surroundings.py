"""What a traced function reads from outside its arguments, so that a trace is dropped when that changes."""

from __future__ import annotations

import dis
import functools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tallow.lazy.cells import Cell
from tallow.lazy.sites import Scope

# Every call looks at all that is watched.
MOST_PLACES, MOST_ITEMS, MOST_ARRAY_BYTES = 4096, 1024, 64 << 10

_ATOMS = frozenset([type(None), bool, int, float, str, bytes])
_LIBRARIES = frozenset([*sys.stdlib_module_names, "numpy", "tallow", "torch"])
_ABSENT = object()

# A way to look at a place, what was there, and how to tell that it still is.
Place = tuple[Callable[[], Any], Any, Callable[[Any, Any], bool]]


@functools.lru_cache(1024)
def _names_read(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and the attributes, with those of inner functions."""
    steps = list(dis.get_instructions(code))
    inner = [_names_read(each) for each in code.co_consts if isinstance(each, CodeType)]
    outer = frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    attributes = frozenset(
        step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
    )
    return outer.union(*(each[0] for each in inner)), attributes.union(*(each[1] for each in inner))


def _is_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _items(container: Any) -> list[Any]:
    if len(container) > MOST_ITEMS:
        return []
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _are_same(items: list[Any], others: list[Any]) -> bool:
    return len(items) == len(others) and all(map(operator.is_, items, others))


class Surroundings:
    """The globals, closed-over variables, attributes, containers and arrays that `roots` can reach now."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.places: dict[tuple[int, str], Place] = {}
        self.scopes: set[Scope] = set()
        self.tensors: dict[int, Cell] = {}
        self._attributes = {"__call__", "forward", "_function"}
        self._namespaces: list[tuple[Any, Mapping[str, Any]]] = []
        self._coming = deque(roots)
        seen: dict[int, Any] = {}
        while self._coming:
            while self._coming:
                value = self._coming.popleft()
                if type(value) not in _ATOMS and id(value) not in seen:
                    seen[id(value)] = value
                    self._visit(value)
            # A function found later may name an attribute of an object found earlier.
            for owner, namespace in self._namespaces:
                self._watch_names(owner, namespace, self._attributes & namespace.keys())

    def _watch(self, owner: Any, name: str, look: Callable[[], Any], is_same: Any = operator.is_) -> None:
        if len(self.places) < MOST_PLACES and (id(owner), name) not in self.places:
            found = look()
            self.places[id(owner), name] = look, found, is_same
            self._coming.append(tuple(found) if is_same is _are_same else found)

    def _watch_names(self, owner: Any, namespace: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in names:
            self._watch(owner, name, functools.partial(namespace.get, name, _ABSENT))

    def _visit(self, value: Any) -> None:
        kind = type(value)  # isinstance would wake lazy proxies.
        if issubclass(kind, Cell):
            self.tensors[id(value)] = value
        elif issubclass(kind, tuple):
            self._coming += value[: 2 * MOST_ITEMS]
        elif issubclass(kind, list | dict | set | deque):
            self._watch(value, "", functools.partial(_items, value), _are_same)
        elif issubclass(kind, np.ndarray):
            if value.nbytes <= MOST_ARRAY_BYTES:
                self._watch(value, "", value.tobytes, operator.eq)
        elif kind is FunctionType:
            self._visit_function(value)
        elif kind is MethodType:
            self._coming += value.__self__, value.__func__
        elif kind in (staticmethod, classmethod, property):
            self._coming.append(value.fget if kind is property else value.__func__)
        elif kind is functools.partial:
            self._coming += value.func, value.args, *value.keywords.values()
        elif issubclass(kind, type | ModuleType):
            if not _is_library(value.__name__ if issubclass(kind, ModuleType) else value.__module__):
                self._namespaces.append((value, vars(value)))
                self._coming += value.__bases__ if issubclass(kind, type) else ()
        elif kind.__dictoffset__:
            self._visit_object(value)

    def _visit_function(self, function: FunctionType) -> None:
        if _is_library(function.__globals__.get("__name__")):
            self._coming.append(getattr(function, "__wrapped__", None))
            return
        outer, attributes = _names_read(function.__code__)
        self._attributes |= attributes
        self._watch_names(function.__globals__, function.__globals__, outer & function.__globals__.keys())
        for cell in function.__closure__ or ():
            self._watch(cell, "", functools.partial(_content, cell))
        self._coming += function.__defaults__, *(function.__kwdefaults__ or {}).values()

    def _visit_object(self, value: Any) -> None:
        self._coming.append(type(value))
        if hasattr(type(value), "_scope") and isinstance(value._scope, Scope):
            self.scopes.add(value._scope)  # A module reports assignments by itself.
            self._coming += vars(value).values()
        else:
            self._namespaces.append((value, vars(value)))


class Watch:
    """Tells whether a trace still stands."""

    def __init__(self, before: Surroundings, after: Surroundings, scopes: set[Scope]) -> None:
        """What the function changed itself, such as a count of its calls, is its own business."""
        self._places = [
            (look, found, is_same)
            for key, (look, found, is_same) in after.places.items()
            if key in before.places and is_same(before.places[key][1], found)
        ]
        scopes = scopes | after.scopes
        self._versions = [(scope, scope.version) for scope in scopes if not scope.is_inside(scopes)]

    def is_current(self) -> bool:
        for scope, seen in self._versions:
            if scope.version != seen:
                return False
        for look, found, is_same in self._places:  # noqa: SIM110 (a generator would slow every call)
            if not is_same(look(), found):
                return False
        return True


def may_keep_state(before: Surroundings, after: Surroundings) -> bool:
    """Whether the function put a tensor where its next call might read it.

    One that follows from the arguments has no value, so reading it raises. If such a one was there
    already and nothing was raised, the function only writes there.
    """
    new = [tensor for key, tensor in after.tensors.items() if key not in before.tensors]
    only_writes = any(tensor._tracing for tensor in before.tensors.values())
    return any(not (tensor._tracing and only_writes) for tensor in new)
