"""Bounded caches that threads share without a lock: each operation on a dict is atomic."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Lru(Generic[Item]):
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: OrderedDict[Hashable, Item] = OrderedDict()

    def get(self, key: Hashable) -> Item | None:
        try:
            self._items.move_to_end(key)
            return self._items[key]
        except KeyError:
            return None

    def put(self, key: Hashable, item: Item) -> Item:
        self._items[key] = item
        with contextlib.suppress(KeyError):
            while len(self._items) > self._capacity:
                self._items.popitem(last=False)
        return item

    def __len__(self) -> int:
        return len(self._items)


class Fifo(dict[Hashable, Item]):
    """Forgets its oldest entry. A hit costs no more than in a dict, where an `Lru` hashes the key twice."""

    __slots__ = ("_capacity",)

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def put(self, key: Hashable, item: Item) -> Item:
        self[key] = item
        with contextlib.suppress(KeyError, RuntimeError):  # Another thread is at it too.
            while len(self) > self._capacity:
                del self[next(iter(self))]
        return item
