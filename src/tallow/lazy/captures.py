"""Finds the places from which a function can read, other than its array arguments.

The rule: a function reaches its closure, its defaults, and each global, module and attribute whose name
occurs in code that it reaches. Whatever is reached is watched, or known not to change, or else is an
obstacle to keeping a trace. Too much may be found, which costs time; too little would be a wrong result.
"""

from __future__ import annotations

import functools
import itertools
import operator
import pathlib
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tallow.lazy import libraries
from tallow.lazy.cells import Cell
from tallow.lazy.sites import Scope

# Every call looks at all that is watched. Beyond these, tracing again is the cheaper way to be sure.
MAX_PLACES, MAX_ITEMS, MAX_ARRAY_BYTES = 4096, 16384, 64 << 10

ABSENT = object()
_NUMBERS = frozenset([type(None), bool, int, float, bytes])
_MAPPINGS = (dict, OrderedDict, types.MappingProxyType)
_CONTAINERS = (*_MAPPINGS, list, set, deque)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
}
# Any special method may be called without its name. These only run where an instance is made, or is
# compared with another; or they have no part in a result.
_CONSTRUCTORS = frozenset(["__init__", "__new__", "__post_init__"])
_NOT_CALLED = _CONSTRUCTORS | {
    *("__annotate__", "__annotate_func__", "__del__", "__getstate__", "__init_subclass__", "__reduce__"),
    *("__reduce_ex__", "__replace__", "__repr__", "__setstate__", "__subclasshook__"),
}
_COMPARISONS = frozenset(["__eq__", "__hash__", "__lt__", "__le__", "__gt__", "__ge__"])
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, staticmethod, classmethod)
_MODULE = "tallow", "Module"
_FILE_ACCESS = frozenset(dir(pathlib.Path)) - frozenset(dir(pathlib.PurePath))


@dataclass(slots=True, weakref_slot=True)
class Place:
    label: str
    look: Callable[[], Any]
    found: Any
    is_same: Callable[[Any, Any], bool]


class _Namespace(NamedTuple):
    owner: Any
    label: str
    members: Mapping[str, Any]
    unread: set[str]


class _Obstacle(Exception):
    pass


def are_same_items(items: list[Any], others: list[Any]) -> bool:
    return len(items) == len(others) and all(map(operator.is_, items, others))


def _items(base: Any, container: Any) -> list[Any]:
    """Through `base`, as a subclass's own methods could do anything."""
    return list(
        itertools.chain.from_iterable(base.items(container))
        if base in _MAPPINGS
        else base.__iter__(container)
    )


def _array_content(array: Any) -> tuple[Any, ...]:
    return array.tobytes(), array.shape, array.dtype


def _cell_content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _slot_content(slot: Any, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return ABSENT


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _imported(code: types.CodeType, package: str) -> Iterator[types.ModuleType]:
    """The modules that an `import` in `code` could mean."""
    parents = list(itertools.accumulate(package.split("."), "{}.{}".format)) if package else []
    listed = {name for each in code.co_consts if type(each) is tuple for name in each if type(name) is str}
    for name in code.co_names:
        for full in (name, *(f"{parent}.{name}".rstrip(".") for parent in parents)):
            module = sys.modules.get(full)
            # `self.time` is no `import time`, which has a local name, or lists what it takes.
            if isinstance(module, types.ModuleType) and (
                not libraries.is_library(full)
                or name.partition(".")[0] in code.co_varnames + code.co_cellvars
                or not listed.isdisjoint(vars(module).keys() & code.co_names)
            ):
                yield module


def _scope_of(value: Any) -> Scope | None:
    """A module has one, which counts the assignments to it."""
    is_module = type(getattr(type(value), "_scope", None)) is types.MemberDescriptorType
    return value._scope if is_module and isinstance(value._scope, Scope) else None


class Captures:
    """All that `roots` reach now. The search ends at the first thing that can't be watched."""

    def __init__(self, roots: Iterable[tuple[Any, str]]) -> None:
        self.places: dict[tuple[int, str], Place] = {}  # By the id of their owner, and their name.
        self.scopes: set[Scope] = set()
        self.tensors: dict[int, Cell] = {}
        self.seen: dict[int, Any] = {}
        self.obstacle = ""
        self._names = {"forward", "keys", "default_factory"}  # What libraries read of our objects.
        self._strings: set[str] = set()
        self._namespaces: dict[int, _Namespace] = {}
        self._slots: list[tuple[Any, Any, str]] = []
        self._first_instances: dict[type, Any] = {}
        self._paths: list[str] = []
        self._item_count = 0
        self._coming = deque(roots)
        try:
            self._search()
        except _Obstacle as obstacle:
            self.obstacle = str(obstacle)

    def _search(self) -> None:
        while self._coming:
            while self._coming:
                value, label = self._coming.popleft()
                if type(value) is str:
                    self._strings.add(value)
                elif type(value) not in _NUMBERS and id(value) not in self.seen:
                    self.seen[id(value)] = value
                    self._visit(value, label)
            self._follow_names()  # Code found later may name an attribute of an object found earlier.
        if self._paths and self._names & _FILE_ACCESS:
            raise _Obstacle(f"{self._paths[0]}, a path whose file it may read")
        self._watch_for_new_names()

    def _watch(self, owner: Any, name: str, label: str, look: Any, is_same: Any = operator.is_) -> Any:
        if len(self.places) >= MAX_PLACES:
            raise _Obstacle(f"more than {MAX_PLACES:,} variables and attributes, such as {label}")
        return self.places.setdefault((id(owner), name), Place(label, look, look(), is_same)).found

    def _follow(self, owner: Any, name: str, label: str, look: Callable[[], Any]) -> None:
        self._coming.append((self._watch(owner, name, label, look), label))

    # Attributes.

    def _is_reflective(self) -> bool:
        return not self._names.isdisjoint(libraries.REFLECTIVE)

    def _follow_names(self) -> None:
        names, is_reflective = self._names | self._strings, self._is_reflective()
        if not self._names.isdisjoint(("type", "__class__", "replace")):
            names |= _CONSTRUCTORS
        for space in list(self._namespaces.values()):
            self._read(space, space.unread & names)
            if is_reflective:
                self._read(space, [name for name in space.unread if self._may_be_looked_up(space, name)])
        for owner, slot, label in self._slots:
            if (is_reflective or slot.__name__ in names) and (id(owner), slot.__name__) not in self.places:
                self._follow(owner, slot.__name__, label, functools.partial(_slot_content, slot, owner))

    def _may_be_looked_up(self, space: _Namespace, name: str) -> bool:
        """By `getattr` and the like: all data, and code whose name begins with a string that is reached."""
        if not issubclass(type(space.owner), type | types.ModuleType):
            return True
        if name.startswith("__") and name.endswith("__"):
            return False
        if issubclass(type(space.members.get(name)), _CODE) or self._is_trusted(space.owner):
            return any(name[:end] in self._strings for end in range(1, len(name) + 1))
        return True

    def _is_trusted(self, owner: Any) -> bool:
        return issubclass(type(owner), types.ModuleType) and libraries.is_pure(vars(owner).get("__name__"))

    def _read(self, space: _Namespace, names: Iterable[str]) -> None:
        for name in sorted(names):
            space.unread.discard(name)
            value, label = space.members.get(name), f"{space.label}.{name}"
            is_part = _scope_of(space.owner) and (issubclass(type(value), Cell) or _scope_of(value))
            if is_part or self._is_trusted(space.owner):
                self._coming.append((value, label))
            else:
                self._follow(space.owner, name, label, functools.partial(space.members.get, name, ABSENT))

    def _namespace(self, owner: Any, label: str, members: Mapping[str, Any]) -> _Namespace:
        if id(owner) not in self._namespaces:
            names = {name for name in list(members) if type(name) is str}
            self._namespaces[id(owner)] = _Namespace(owner, label, members, names)
        return self._namespaces[id(owner)]

    def _watch_for_new_names(self) -> None:
        """An attribute that is added may hide the class's, or take the place of a default."""
        is_reflective = self._is_reflective()
        for owner, label, members, _ in self._namespaces.values():
            if _scope_of(owner) or self._is_trusted(owner):
                continue
            if is_reflective:
                look: Any = functools.partial(tuple, members.keys())
                self._watch(owner, "<names>", f"the attributes of {label}", look, operator.eq)
            elif type(owner) is not types.FunctionType:
                missing = frozenset(self._names.difference(members))
                look = functools.partial(members.keys().isdisjoint, missing)
                self._watch(owner, "<names>", f"the attributes of {label}", look)

    # Values, by their kind. `isinstance` would wake lazy proxies.

    def _visit(self, value: Any, label: str) -> None:
        kind = type(value)
        if issubclass(kind, Cell):
            self.tensors[id(value)] = value
        elif kind is tuple:
            self._coming += zip(value, itertools.repeat(f"{label}[...]"))
        elif kind in _WRAPPERS:
            self._coming += [(getattr(value, part), label) for part in _WRAPPERS[kind]]
        elif kind is types.FunctionType:
            self._visit_function(value, label)
        elif kind is types.BuiltinFunctionType:
            if value.__self__ is None or issubclass(type(value.__self__), types.ModuleType):
                self._require_pure(value.__module__ or "builtins", value.__name__)
            else:
                self._coming.append((value.__self__, label))
        elif issubclass(kind, types.ModuleType):
            space = self._namespace(value, label, vars(value))
            if not self._is_trusted(value):
                self._read(space, space.unread & {"__getattr__"})
                self._visit_classes(kind)
        elif issubclass(kind, type):
            self._visit_class(value, label)
        else:
            self._visit_object(value, label)

    def _require_pure(self, module: str, name: str) -> None:
        if not libraries.is_pure(module, name):
            raise _Obstacle(f"{module}.{name}, whose result may differ from call to call")
        self._names |= libraries.REFLECTIVE & {name}

    def _visit_function(self, function: types.FunctionType, label: str) -> None:
        scope, attributes = function.__globals__, vars(function)
        if libraries.is_library(module := scope.get("__name__")):
            if "__wrapped__" not in attributes:  # Or its name is that of what it wraps.
                self._require_pure(str(module), function.__name__)
            self._coming += [(each, label) for each in attributes.values()]
            return
        builtins = function.__builtins__  # type: ignore[attr-defined]
        for code in _nested(function.__code__):
            self._names.update(code.co_names)
            self._coming += [(each, label) for each in code.co_consts if type(each) in (str, tuple)]
            self._coming += [(each, each.__name__) for each in _imported(code, scope.get("__package__", ""))]
            for name in code.co_names:
                if name in scope:
                    self._follow(scope, name, name, functools.partial(scope.get, name, ABSENT))
                elif name == "__import__" or (name in builtins and not name.startswith("__")):
                    self._coming.append((builtins.get(name), name))
            may_be_global = code.co_names if "NameError" in code.co_names else builtins.keys() & code.co_names
            if missing := frozenset(may_be_global).difference(scope):
                look = functools.partial(scope.keys().isdisjoint, missing)
                self._watch(code, "<names>", f"the globals of {function.__name__}", look)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            content = self._watch(cell, "", name, functools.partial(_cell_content, cell))
            if name != "__class__":  # It is there for `super()`, and makes no instance.
                self._coming.append((content, name))
        self._watch(function, "__code__", label, functools.partial(getattr, function, "__code__"))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                look = functools.partial(getattr, function, name)
                self._follow(function, name, f"a default of {function.__name__}", look)
        self._namespace(function, label, attributes)

    def _visit_class(self, kind: type, label: str) -> None:
        """One that is reached by itself, and so may be called."""
        if issubclass(kind, pathlib.PurePath):
            self._paths.append(label)
        for base in kind.__mro__:
            if libraries.owns(base) or libraries.is_native(base):
                self._require_pure(base.__module__, base.__name__)
        for space in self._visit_classes(kind):
            self._read(space, space.unread & (_CONSTRUCTORS | _COMPARISONS))

    def _visit_classes(self, kind: type) -> list[_Namespace]:
        """The class, its bases and its metaclass, as far as they are the program's own."""
        spaces = []
        for base in (*kind.__mro__, *type(kind).__mro__):  # type: ignore[misc]
            if not libraries.owns(base) and not libraries.is_native(base):
                spaces.append(space := self._namespace(base, base.__name__, vars(base)))
                skipped = _NOT_CALLED | _COMPARISONS if "__dataclass_fields__" in vars(base) else _NOT_CALLED
                special = [name for name in space.unread - skipped if name[:2] == name[-2:] == "__"]
                self._read(space, [name for name in special if _is_method(space.members[name])])
        return spaces

    def _visit_object(self, value: Any, label: str) -> None:
        kind, scope = type(value), _scope_of(value)
        package = libraries.package_of(kind.__module__)
        if scope:
            self.scopes.add(scope)
        if package == "tallow" and (not scope or kind.__name__ != "Module"):
            # A layer reads all its attributes, and `_watched` is a compiled function's.
            self._coming += [
                (each, f"{label}.{name}")
                for name, each in getattr(value, "__dict__", {}).items()
                if scope or name == "_watched"
            ]
        elif issubclass(kind, pathlib.PurePath):
            self._paths.append(label)
        elif package not in ("logging", "typing"):
            self._visit_state(value, label)

    def _visit_state(self, value: Any, label: str) -> None:
        kind = type(value)
        reads_all = False  # True once a library's methods can read the attributes.
        for base in kind.__mro__:
            package = libraries.package_of(base.__module__)
            if base in _CONTAINERS:
                self._visit_items(base, value, label)
            elif base in (tuple, frozenset):
                self._coming += zip(base.__iter__(value), itertools.repeat(f"{label}[...]"))  # type: ignore
            elif base in (np.ndarray, np.void):
                self._visit_array(value, label)
            elif libraries.is_native(base) and base is not defaultdict:
                if not libraries.is_immutable(base):
                    raise _Obstacle(f"{label}, a {kind.__name__}, whose state is hidden")
            elif not libraries.owns(base):
                self._visit_slots(base, value, label, reads_all)
            elif not libraries.is_pure(base.__module__):
                raise _Obstacle(f"{label}, a {kind.__name__}, whose state is hidden")
            elif package not in ("abc", "argparse", "typing") and (package, base.__name__) != _MODULE:
                reads_all = True
                self._visit_slots(base, value, label, reads_all)
        if self._visit_classes(kind) and not _scope_of(value):
            self._watch(value, "__class__", label, functools.partial(type, value))
        first = self._first_instances.setdefault(kind, value)
        if kind.__dictoffset__:
            look = functools.partial(object.__getattribute__, value, "__dict__")
            space = self._namespace(
                value, label, look() if _scope_of(value) else self._watch(value, "__dict__", label, look)
            )
            if reads_all:
                self._read(space, space.unread)
        if first is not value and not _scope_of(value) and kind.__eq__ is not object.__eq__:
            # The two may be compared, field by field.
            self._names.update(getattr(kind, "__dataclass_fields__", ()), getattr(value, "__dict__", ()))

    def _visit_slots(self, base: type, value: Any, label: str, reads_all: bool) -> None:
        for name, member in vars(base).items():
            if type(member) is types.MemberDescriptorType:
                self._slots.append((value, member, f"{label}.{name}"))
                if reads_all:
                    self._names.add(name)

    def _visit_items(self, base: Any, container: Any, label: str) -> None:
        if (id(container), "") in self.places:  # An OrderedDict is a dict too.
            return
        self._item_count += base.__len__(container)
        if self._item_count > MAX_ITEMS:
            raise _Obstacle(f"more than {MAX_ITEMS:,} items in containers, such as {label}")
        items = self._watch(container, "", label, functools.partial(_items, base, container), are_same_items)
        self._coming += zip(items, itertools.repeat(f"{label}[...]"))

    def _visit_array(self, array: Any, label: str) -> None:
        if array.dtype.hasobject or array.nbytes > MAX_ARRAY_BYTES:
            content = "objects" if array.dtype.hasobject else f"more than {MAX_ARRAY_BYTES >> 10} KiB"
            raise _Obstacle(f"{label}, an array of {content}")
        self._watch(array, "", label, functools.partial(_array_content, array), operator.eq)


def _is_method(member: Any) -> bool:
    return (callable(member) and not isinstance(member, type)) or type(member) in _WRAPPERS
