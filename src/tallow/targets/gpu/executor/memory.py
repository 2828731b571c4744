"""Device memory, reused in size classes.

The GPU does everything in the order of submission, so a buffer can be lent again as soon as the work
that uses it has been submitted. Nothing here ever waits.
"""

from __future__ import annotations

import operator
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

from tallow.driver import trace
from tallow.driver.pool import Lease as Lease
from tallow.driver.pool import Memory, MemoryBlock, MemoryPool, OutOfMemory
from tallow.errors import DeviceError

Slab = MemoryBlock
Usage = Literal["storage", "staging", "uniform", "queries"]  # The host can read a staging buffer.
SMALLER = "use a smaller batch or smaller inputs, cut images into tiles, or use device='cpu'"

_VEC4, _MIN_CLASS = 16, 1024


def _size_class(size: int) -> int:
    """Powers of two while that is cheap, and then four classes to each."""
    size = max(size, _MIN_CLASS)
    step = 1 << (size - 1).bit_length()
    return size + -size % (step if step <= 16 << 20 else step // 8)


class DeviceMemory(MemoryPool):
    """Only the holder of the session's lock may call its methods."""

    def __init__(self, binding_bytes: int) -> None:
        super().__init__()
        self._largest = binding_bytes
        # Were a lease a slab's only holder, the garbage collector would finalise both together.
        self._all: set[Slab] = set()
        self._arena: dict[int, Lease] = {}

    @abstractmethod
    def _create(self, size: int, usage: Usage) -> Any:
        """A new buffer. It raises `OutOfMemory`."""

    @abstractmethod
    def _free_buffer(self, slab: Slab) -> None:
        """Work that has been submitted may still be using it."""

    def take(self, size: int, usage: Usage = "storage", *, lasting: bool = False) -> Lease:
        """At least `size` bytes, in whole vec4s. A `lasting` slab has no room to spare and is not reused."""
        if size > self._largest:
            raise too_large("a tensor", size, self._largest)
        size = max(size + -size % _VEC4, _VEC4) if lasting else min(_size_class(size), self._largest)
        return self._lend(size, size, usage, not lasting)

    def arena(self, sizes: Sequence[int]) -> list[Slab]:
        """Room for a call's temporaries. Calls run one after another, so all of them share it."""
        for index, size in enumerate(sizes):
            if index not in self._arena or self._arena[index].slab.size < size:
                if outgrown := self._arena.pop(index, None):
                    outgrown.reusable = False
                    del outgrown
                self._arena[index] = self.take(size)
        return [self._arena[index].slab for index in range(len(sizes))]

    def _new_block(self, size: int, usage: Usage) -> Slab:
        with trace.span("allocation", "device memory"):
            self._all.add(slab := Slab(self._create(size, usage), size, usage))
        return slab

    def _choose(self, free: dict[Slab, None]) -> Slab:
        """The oldest, so that a repeated call meets the same slabs and keeps its bind groups."""
        return min(free, key=operator.attrgetter("serial"))

    def _destroy(self, slab: Slab) -> None:
        self._all.remove(slab)
        self._free_buffer(slab)

    def clear(self) -> None:
        self._arena.clear()
        super().clear()

    def report(self) -> Memory:
        active, cached, peak = self.memory()
        idle = sum(lease.slab.size for lease in self._arena.values())
        return Memory(active - idle, cached + idle, peak)


def out_of_memory(detail: str) -> OutOfMemory:
    return OutOfMemory(f"the GPU is out of memory ({detail})", remedy=SMALLER)


def too_large(what: str, size: int, limit: int) -> DeviceError:
    return DeviceError(
        f"{what} takes {size:,} bytes, and this GPU binds at most {limit:,} at once", remedy=SMALLER
    )
