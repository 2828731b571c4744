"""Tells whether a trace still stands, from what its function captured."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator, Set
from typing import Any

from tallow.lazy.captures import ABSENT, Captures, Place, are_same_items
from tallow.lazy.cells import Cell
from tallow.lazy.sites import Scope

# Places that tracing itself writes, such as a count of calls. The traces that write one share it, or each
# would outdate the others.
_written: weakref.WeakValueDictionary[tuple[int, str], Place] = weakref.WeakValueDictionary()


class Watch:
    def __init__(
        self, after: Captures | None = None, before: Captures | None = None, scopes: Set[Scope] = frozenset()
    ) -> None:
        """`before` and `after` the function ran. Without them nothing is watched."""
        places, modules = {}, set(scopes)
        if after and before:
            places, modules = dict(after.places), modules | after.scopes
            for key, old, new in _changes(before, after):
                shared = _written.get(key)
                if shared is None or old is ABSENT or not shared.is_same(shared.found, old):
                    shared = _written[key] = places[key]
                shared.found, places[key] = new, shared
        self._places = list(places.values())
        self._versions = [(scope, scope.version) for scope in modules if not scope.is_inside(modules)]
        self.is_current = self._as_one_expression()

    def _as_one_expression(self) -> Callable[[], bool]:
        """Every call evaluates it, and a loop would take twice as long."""
        names: dict[str, Any] = {}
        terms = []
        for i, (scope, version) in enumerate(self._versions):
            names[f"scope{i}"] = scope
            terms.append(f"scope{i}.version == {version}")
        for i, place in enumerate(self._places):
            names |= {f"place{i}": place, f"look{i}": place.look, f"is_same{i}": place.is_same}
            now, found = f"look{i}()", f"place{i}.found"
            terms.append(
                f"{now} is {found}" if place.is_same is operator.is_ else f"is_same{i}({now}, {found})"
            )
        check: Callable[[], bool] = eval(f"lambda: {' and '.join(terms) or True}", names)
        return check

    def change(self) -> str:
        """What is no longer as it was."""
        for place in self._places:
            if not place.is_same(place.look(), place.found):
                return place.label
        modules = (scope.path() for scope, seen in self._versions if scope.version != seen)
        return f"the module {next(modules, '')}".strip()


def _changes(before: Captures, after: Captures) -> Iterator[tuple[tuple[int, str], Any, Any]]:
    for key, place in after.places.items():
        if old := before.places.get(key):
            if old.is_same is place.is_same and not place.is_same(old.found, place.found):
                yield key, old.found, place.found
        elif key[0] in before.seen:
            yield key, ABSENT, place.found


def _is_bookkeeping(old: Any, new: Any) -> bool:
    """Whether one value took another's place only as a count that rose, a tensor, or its equal."""
    kind = type(new)
    if old is new or issubclass(kind, Cell):
        return True
    if kind is not type(old):
        return False
    if kind is tuple:
        return len(old) == len(new) and all(map(_is_bookkeeping, old, new))
    return new >= old if kind is int else kind in (float, str) and repr(old) == repr(new)


def own_effect(before: Captures, after: Captures) -> str:
    """What the function did that its next call might read, if anything.

    Counting and appending are side effects, which happen only when it is traced.
    """
    for key, old, new in _changes(before, after):
        place = after.places[key]
        if place.is_same is are_same_items and old is not ABSENT:
            is_harmless = len(new) >= len(old) and all(map(_is_bookkeeping, old, new))
        else:
            is_harmless = place.is_same is operator.is_ and _is_bookkeeping(old, new)
        if not is_harmless:
            return f"changes {place.label}"
    # A tensor that follows from the arguments has no value, so reading it raises. If such a one was
    # there already and nothing was raised, the function only writes there.
    only_writes = any(tensor._tracing for tensor in before.tensors.values())
    new = [tensor for key, tensor in after.tensors.items() if key not in before.tensors]
    return "keeps a tensor for later" if any(not (each._tracing and only_writes) for each in new) else ""
