"""A device's memory, reused in size classes. On the host a fresh result then costs no page faults."""

from __future__ import annotations

import itertools
import math
import operator
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.errors import DeviceError, ShapeError
from tallow.support import settings, system

ALIGNMENT = 64
MIN_POOLED = 128 << 10  # Below this, malloc reuses memory by itself.
BYTE = np.dtype(np.uint8)
_serials = itertools.count()


class OutOfMemory(DeviceError):
    """A device has no more."""


class Memory(NamedTuple):
    """Bytes in the pool's care: in use, kept for reuse, and the most ever in use."""

    active: int
    cached: int
    peak: int


def size_class(size: int) -> int:
    """Untouched pages are free, so classes are wide: a growing size stays in its block for long."""
    if size < 256 << 20:
        return 1 << size.bit_length()
    return size + -size % (1 << (size.bit_length() - 4))


class MemoryBlock:
    """`buffer` is the device's own object. Only blocks of one `usage` can stand in for each other."""

    __slots__ = ("buffer", "serial", "size", "touched", "usage")

    def __init__(self, buffer: Any, size: int, usage: Any, touched: int = 0) -> None:
        self.buffer, self.size, self.usage = buffer, size, usage
        self.serial, self.touched = next(_serials), touched


class Lease:
    """A block in use. Its death gives the block back. On the host it is the base of the array's views."""

    __slots__ = ("__array_interface__", "_pool", "reusable", "slab")
    __array_interface__: dict[str, Any]

    def __init__(self, pool: MemoryPool, slab: MemoryBlock, reusable: bool) -> None:
        self._pool, self.slab, self.reusable = pool, slab, reusable

    def __del__(self) -> None:
        self._pool.give_back(self.slab, self.reusable)


class MemoryPool(ABC):
    """A subclass sees to it that one thread at a time calls these methods, except `give_back`."""

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self._returned: deque[tuple[MemoryBlock, bool]] = deque()
        self._free: dict[tuple[Any, int], dict[MemoryBlock, None]] = {}
        # Ctrl-C can leave a block here and not in `_free`, where it only waits to be trimmed.
        self._by_age: dict[MemoryBlock, None] = {}
        self._active = self._cached = self._peak = 0

    @abstractmethod
    def _new_block(self, size: int, usage: Any) -> MemoryBlock:
        """It raises `OutOfMemory`."""

    def _destroy(self, block: MemoryBlock) -> None:  # noqa: B027
        """For memory that does not go with its last reference."""

    def _choose(self, free: dict[MemoryBlock, None]) -> MemoryBlock:
        return free.popitem()[0]  # The likeliest to be in the caches.

    @property
    def limit(self) -> int:
        """The most bytes that are kept for reuse."""
        if self._limit is None:
            self._limit = settings.pool_limit()
        return self._limit

    def _lend(self, size: int, touched: int, usage: Any = None, reusable: bool = True) -> Lease:
        """A block of `size` bytes, of which only those `touched` cost anything."""
        self._shelve()
        if reusable and (free := self._free.get((usage, size))):
            self._unshelve(block := self._choose(free))
        else:
            try:
                block = self._new_block(size, usage)
            except OutOfMemory:
                if not self._by_age:
                    raise
                self._trim(0)
                block = self._new_block(size, usage)
        block.touched = max(block.touched, touched)
        self._active += block.touched
        self._peak = max(self._peak, self._active)
        return Lease(self, block, reusable)

    def give_back(self, block: MemoryBlock, reusable: bool) -> None:
        self._returned.append((block, reusable))

    def _shelve(self) -> None:
        while self._returned:
            block, reusable = self._returned.popleft()
            self._active -= block.touched
            if reusable and block.touched <= self.limit:  # Or it would only push out the others, and then go.
                self._cached += block.touched
                self._by_age[block] = None
                self._free.setdefault((block.usage, block.size), {})[block] = None
            else:
                self._destroy(block)
        self._trim(self.limit)

    def _unshelve(self, block: MemoryBlock) -> None:
        self._free.get((block.usage, block.size), {}).pop(block, None)
        del self._by_age[block]
        self._cached -= block.touched

    def _trim(self, limit: int) -> None:
        while self._cached > limit and self._by_age:
            self._unshelve(oldest := next(iter(self._by_age)))
            self._destroy(oldest)
        if not self._by_age:
            self._cached = 0

    def clear(self) -> None:
        self._shelve()
        self._trim(0)

    def memory(self) -> Memory:
        self._shelve()
        return Memory(self._active, self._cached, self._peak)


def _mapped(size: int, *, huge: bool = True) -> tuple[Any, int]:
    try:
        return system.map_pages(size) if huge else system.map_small_pages(size)
    except (OSError, OverflowError, MemoryError):
        cause = f"the system refused {size:,} bytes of memory"
        raise OutOfMemory(cause, remedy="use a smaller batch or smaller inputs") from None


class HostPool(MemoryPool):
    def __init__(self, limit: int | None = None) -> None:
        super().__init__(limit)
        self._lock = system.fork_safe_lock(threading.Lock)
        self._counted: dict[int, weakref.ref] = {}

    def take(self, size: int) -> np.ndarray:
        """`size` bytes of unspecified content, aligned to a page."""
        with self._lock:
            lease = self._lend(size_class(size), size)
        data = lease.slab.buffer[1], False
        lease.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": data}
        return np.asarray(lease)

    def drop_spares(self, size: int) -> None:
        """Frees the blocks of one `size_class` that are not in use."""
        with self._lock:
            self._shelve()
            for block in list(self._free.get((None, size), ())):
                self._unshelve(block)

    def count(self, owner: Any, size: int) -> None:
        """Reports memory from elsewhere as in use, once, for as long as `owner` lives."""
        block = MemoryBlock(None, size, None, size)  # Made now: at exit the module's names may be gone.

        def uncount(_: object) -> None:
            del self._counted[identity]
            self._returned.append((block, False))

        with self._lock:
            if (identity := id(owner)) not in self._counted:
                self._shelve()
                self._active += size
                self._peak = max(self._peak, self._active)
                self._counted[identity] = weakref.ref(owner, uncount)

    def _new_block(self, size: int, usage: None) -> MemoryBlock:
        return MemoryBlock(_mapped(size), size, usage)

    def give_back(self, block: MemoryBlock, reusable: bool) -> None:
        # The garbage collector can bring us here while this very thread holds the lock.
        self._returned.append((block, reusable))
        if not self._lock.locked():
            with self._lock:
                self._shelve()

    def clear(self) -> None:
        with self._lock:
            super().clear()

    def memory(self) -> Memory:
        with self._lock:
            return super().memory()


host_pool = HostPool()


def check_fits(outputs: Sequence[tuple[tuple[int, ...], np.dtype]], working_bytes: int = 0) -> None:
    """Refuses a call, given its outputs' shapes and dtypes, before anything is allocated for it."""
    total, limit = working_bytes, settings.memory_limit()
    for shape, dtype in outputs:
        total += math.prod(shape) * dtype.itemsize
        # NumPy refuses even an empty array if its other sizes overflow.
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) * dtype.itemsize >= 1 << 63:
            cause = f"these inputs lead to an output of shape {list(shape)}, which no array can have"
            raise ShapeError(cause, remedy="use a smaller batch or smaller inputs")
    if total > limit:
        raise DeviceError(
            f"these inputs need {total:,} bytes of memory, and the limit is {limit:,}",
            remedy="use a smaller batch or smaller inputs, or raise TALLOW_MEMORY_LIMIT",
        )


def address_of(array: np.ndarray) -> int:
    return array.ctypes.data


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(BYTE)


def aligned_bytes(size: int) -> np.ndarray:
    if size >= MIN_POOLED:
        return host_pool.take(size)
    spare = np.empty(size + ALIGNMENT, BYTE)
    start = -address_of(spare) % ALIGNMENT
    return spare[start : start + size]


def _pooled(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, host_pool.take(math.prod(shape) * dtype.itemsize))


def allocator(shape: tuple[int, ...], dtype: np.dtype) -> Callable[[Any, Any], np.ndarray]:
    """The function of `shape` and `dtype` that best makes such an array."""
    is_small = math.prod(shape) * dtype.itemsize < MIN_POOLED
    return np.empty if is_small or dtype.hasobject else _pooled


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return allocator(shape, dtype)(shape, dtype)


def reserve(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Fresh memory for an array that fills slowly. A huge page is all resident from its first write."""
    size = math.prod(shape) * dtype.itemsize
    pages, address = _mapped(max(size, 1), huge=size >= 8 * system.HUGE_PAGE)
    host_pool.count(pages, size)
    return np.ndarray(shape, dtype, pages, address - address_of(np.frombuffer(pages, BYTE)))


def copy_of(array: np.ndarray) -> np.ndarray:
    """A plain, C-ordered and aligned copy."""
    if array.nbytes < MIN_POOLED:
        return np.array(array, order="C")
    result = empty(array.shape, array.dtype)
    np.copyto(result, array)
    return result


def is_dense(array: np.ndarray) -> bool:
    """Whether kernels can use `array` where it lies."""
    return type(array) is np.ndarray and array.flags.c_contiguous and array.flags.aligned


_IS_WRITABLE_AND_DENSE = operator.attrgetter("flags.carray")


def are_dense_and_writable(arrays: Collection[Any]) -> bool:
    return set(map(type, arrays)) <= {np.ndarray} and all(map(_IS_WRITABLE_AND_DENSE, arrays))


def dense(array: np.ndarray) -> np.ndarray:
    array = np.asarray(array)
    return array if is_dense(array) else copy_of(array)


def guarded_bytes(size: int, *, at_end: bool = True) -> np.ndarray:
    """For tests of kernels: touching the byte after these (or else the one before) faults.

    They start as 0xFF, a NaN in every float type, so that reading what nothing wrote shows.
    """
    room = size + -size % system.PAGE
    pages, _ = system.map_guarded_pages(room)
    result = np.frombuffer(pages, BYTE, size, system.PAGE + (room - size if at_end else 0))
    result[:] = 0xFF
    return result
