"""Device memory, reused in size classes.

The GPU does everything in the order of submission, so a buffer can be lent again as soon as the work
that uses it has been submitted. Nothing here ever waits.
"""

from __future__ import annotations

import itertools
import operator
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Any, Literal

from tallow.driver import settings, trace
from tallow.driver.pool import Memory
from tallow.ir.errors import DeviceError

Usage = Literal["storage", "staging", "uniform", "queries"]  # The host can read a staging buffer.
SMALLER = "use a smaller batch or smaller inputs, cut images into tiles, or use device='cpu'"

_QUAD, _SMALLEST_CLASS = 16, 1024
_serials = itertools.count()


class Slab:
    __slots__ = ("buffer", "serial", "size", "usage")

    def __init__(self, buffer: Any, size: int, usage: Usage) -> None:
        self.buffer, self.size, self.usage, self.serial = buffer, size, usage, next(_serials)


class Lease:
    """A slab in use. Its death gives the slab back."""

    __slots__ = ("_returned", "reusable", "slab")

    def __init__(self, slab: Slab, returned: deque[tuple[Slab, bool]], reusable: bool) -> None:
        self.slab, self._returned, self.reusable = slab, returned, reusable

    def __del__(self) -> None:
        self._returned.append((self.slab, self.reusable))


def _size_class(size: int) -> int:
    """Powers of two while that is cheap, and then four classes to each."""
    size = max(size, _SMALLEST_CLASS)
    step = 1 << (size - 1).bit_length()
    return size + -size % (step if step <= 16 << 20 else step // 8)


class DeviceMemory(ABC):
    """Only the holder of the session's lock may call its methods."""

    def __init__(self, binding_bytes: int) -> None:
        self._largest = binding_bytes
        self._returned: deque[tuple[Slab, bool]] = deque()
        # Were a lease a slab's only holder, the garbage collector would finalise both together.
        self._all: set[Slab] = set()
        self._free: dict[tuple[Usage, int], list[Slab]] = {}
        self._by_age: dict[Slab, None] = {}
        self._arena: dict[int, Lease] = {}
        self._active = self._cached = self._peak = 0
        self._most_cached = settings.pool_limit()

    @abstractmethod
    def _create(self, size: int, usage: Usage) -> Any:
        """A new buffer. It raises `OutOfMemory`."""

    @abstractmethod
    def _free_buffer(self, slab: Slab) -> None:
        """Work that has been submitted may still be using it."""

    def take(self, size: int, usage: Usage = "storage", *, lasting: bool = False) -> Lease:
        """At least `size` bytes, in whole quads. A `lasting` slab has no room to spare and is not reused."""
        if size > self._largest:
            raise too_large("a tensor", size, self._largest)
        self._shelve()
        size = max(size + -size % _QUAD, _QUAD) if lasting else min(_size_class(size), self._largest)
        if not lasting and (free := self._free.get((usage, size))):
            # The oldest, so that a repeated call meets the same slabs and keeps its bind groups.
            slab = min(free, key=operator.attrgetter("serial"))
            self._unshelve(slab)
        else:
            self._all.add(slab := self._new_slab(size, usage))
        self._active += size
        self._peak = max(self._peak, self._active)
        return Lease(slab, self._returned, not lasting)

    def arena(self, sizes: Sequence[int]) -> list[Slab]:
        """Room for a call's temporaries. Calls run one after another, so all of them share it."""
        for index, size in enumerate(sizes):
            if index not in self._arena or self._arena[index].slab.size < size:
                if outgrown := self._arena.pop(index, None):
                    outgrown.reusable = False
                    del outgrown
                self._arena[index] = self.take(size)
        return [self._arena[index].slab for index in range(len(sizes))]

    def _new_slab(self, size: int, usage: Usage) -> Slab:
        with trace.span("allocation", "device memory"):
            while True:
                try:
                    return Slab(self._create(size, usage), size, usage)
                except OutOfMemory:
                    if not self._by_age:
                        raise
                self._trim(0)

    def _shelve(self) -> None:
        while self._returned:
            slab, reusable = self._returned.popleft()
            self._active -= slab.size
            if reusable:
                self._cached += slab.size
                self._by_age[slab] = None
                self._free.setdefault((slab.usage, slab.size), []).append(slab)
            else:
                self._destroy(slab)
        self._trim(self._most_cached)

    def _unshelve(self, slab: Slab) -> None:
        self._free[slab.usage, slab.size].remove(slab)
        del self._by_age[slab]
        self._cached -= slab.size

    def _trim(self, limit: int) -> None:
        while self._cached > limit:
            self._unshelve(oldest := next(iter(self._by_age)))
            self._destroy(oldest)

    def _destroy(self, slab: Slab) -> None:
        self._all.remove(slab)
        self._free_buffer(slab)

    def clear(self) -> None:
        self._arena.clear()
        self._shelve()
        self._trim(0)

    def report(self) -> Memory:
        self._shelve()
        idle = sum(lease.slab.size for lease in self._arena.values())
        return Memory(self._active - idle, self._cached + idle, self._peak)


class OutOfMemory(DeviceError):
    """The GPU's."""


def out_of_memory(detail: str) -> OutOfMemory:
    return OutOfMemory(f"the GPU is out of memory ({detail})", remedy=SMALLER)


def too_large(what: str, size: int, limit: int) -> DeviceError:
    return DeviceError(
        f"{what} takes {size:,} bytes, and this GPU binds at most {limit:,} at once", remedy=SMALLER
    )
