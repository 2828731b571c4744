"""Who asked for an op: a line of source, and the module that was running."""

from __future__ import annotations

import os
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Mapping
from contextvars import ContextVar
from typing import TypeAlias

from tallow.errors import Origin, TallowError

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_OWN_FOLDERS = tuple(os.path.join(_PACKAGE, name, "") for name in ("lazy", "nn"))
_SHARED_PLAN = "<shared plan>"
_roots_named: Counter[str] = Counter()


class Scope:
    """A module's place among the others. It holds no weights, so reports may keep it."""

    __slots__ = ("__weakref__", "class_name", "holders", "name", "parent", "version")

    def __init__(self, class_name: str) -> None:
        self.class_name, self.name = class_name, ""
        self.parent: Scope | None = None
        self.holders: weakref.WeakSet[Scope] = weakref.WeakSet()
        self.version = 0  # Rises when the module changes, or one inside it.

    def adopt(self, child: Scope, name: str) -> None:
        """A module with several parents keeps its first name."""
        child.holders.add(self)
        if child.parent is None and child not in self._ancestors():
            child.parent, child.name = self, name

    def _ancestors(self) -> list[Scope]:
        return [self, *(self.parent._ancestors() if self.parent else ())]

    def is_inside(self, others: set[Scope]) -> bool:
        return not others.isdisjoint(self._ancestors()[1:])

    def changed(self) -> None:
        for scope in self._enclosing():
            scope.version += 1

    def _enclosing(self) -> list[Scope]:
        found = [self]
        for scope in found:
            found += [holder for holder in scope.holders if holder not in found]
        return found

    def path(self) -> str:
        if self.parent:
            return f"{self.parent.path()}.{self.name}"
        if not self.name:
            _roots_named[self.class_name] += 1
            count = _roots_named[self.class_name]
            self.name = self.class_name + (f"#{count}" if count > 1 else "")
        return self.name


Site: TypeAlias = tuple[str, int, Scope | None]

running_scope: ContextVar[Scope | None] = ContextVar("tallow.running_scope", default=None)


def calling_site() -> Site:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith(_OWN_FOLDERS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, running_scope.get()


def warn(message: str) -> None:
    """At the line of the program that asked."""
    frame, level = sys._getframe(1), 2
    while frame.f_back and frame.f_code.co_filename.startswith(_OWN_FOLDERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def origin_at(site: Site, kind: str) -> Origin:
    file, line, scope = site
    return Origin(scope.path() if scope else "", kind, file, line)


def stand_in(slot: int, kind: str) -> Origin:
    """The origin that a plan holds. Identical blocks share a plan, so the real ones come with each call."""
    return Origin("", kind, _SHARED_PLAN, slot)


def own_origin(sites: Mapping[int, Site], origin: Origin) -> Origin:
    return origin_at(sites[origin.line], origin.kind) if origin.file == _SHARED_PLAN else origin


def name_culprit(error: TallowError, sites: Mapping[int, Site]) -> None:
    if error.origin:
        error.origin = own_origin(sites, error.origin)
