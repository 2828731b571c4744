"""Host memory for large arrays, reused so that a fresh result costs no page faults."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.driver import settings, system
from tallow.ir.errors import DeviceError, ShapeError

ALIGNMENT = 64
SMALLEST_POOLED = 128 << 10  # Below this, malloc reuses memory by itself.
BYTE = np.dtype(np.uint8)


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


class _Block:
    __slots__ = ("address", "capacity", "pages", "touched")

    def __init__(self, capacity: int) -> None:
        self.pages, self.address = system.map_pages(capacity)
        self.capacity, self.touched = capacity, 0


class _Loan:
    """The base of a pooled array, and so of every view of it. Its death returns the block."""

    __slots__ = ("__array_interface__", "block", "pool")

    def __init__(self, pool: Pool, block: _Block, size: int) -> None:
        self.pool, self.block = pool, block
        interface = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (block.address, False)}
        self.__array_interface__ = interface

    def __del__(self) -> None:
        self.pool.give_back(self.block)


class Pool:
    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self._lock = system.fork_safe_lock(threading.Lock)
        self._returned: deque[_Block] = deque()
        self._free: dict[int, dict[_Block, None]] = {}
        # Ctrl-C can leave a block here and not in `_free`, where it only waits to be trimmed.
        self._by_age: dict[_Block, None] = {}
        self._active = self._cached = self._peak = 0

    @property
    def limit(self) -> int:
        """The most bytes that are kept for reuse."""
        if self._limit is None:
            self._limit = settings.pool_limit()
        return self._limit

    def take(self, size: int) -> np.ndarray:
        """`size` bytes of unspecified content, aligned to a page."""
        capacity = size_class(size)
        with self._lock:
            self._shelve()
            if free := self._free.get(capacity):
                block, _ = free.popitem()
                del self._by_age[block]
                self._cached -= block.touched
            else:
                block = self._new_block(capacity)
            block.touched = max(block.touched, size)
            self._active += block.touched
            self._peak = max(self._peak, self._active)
        return np.asarray(_Loan(self, block, size))

    def _new_block(self, capacity: int) -> _Block:
        try:
            return _Block(capacity)
        except (OSError, OverflowError, MemoryError):
            if not self._by_age:
                cause = f"the system refused {capacity:,} bytes of memory"
                raise DeviceError(cause, remedy="use a smaller batch or smaller inputs") from None
        self._trim(0)
        return self._new_block(capacity)

    def give_back(self, block: _Block) -> None:
        # The garbage collector can bring us here while this very thread holds the lock.
        self._returned.append(block)
        if not self._lock.locked():
            with self._lock:
                self._shelve()

    def _shelve(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            self._active -= block.touched
            if block.touched > self.limit:
                continue  # It would only push out all the others before it went.
            self._cached += block.touched
            self._by_age[block] = None
            self._free.setdefault(block.capacity, {})[block] = None
        self._trim(self.limit)

    def _trim(self, limit: int) -> None:
        while self._cached > limit and self._by_age:
            oldest = next(iter(self._by_age))
            self._free.get(oldest.capacity, {}).pop(oldest, None)
            del self._by_age[oldest]
            self._cached -= oldest.touched
        if not self._by_age:
            self._cached = 0

    def clear(self) -> None:
        with self._lock:
            self._shelve()
            self._trim(0)

    def memory(self) -> Memory:
        with self._lock:
            self._shelve()
            return Memory(self._active, self._cached, self._peak)


host_pool = Pool()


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


def aligned_bytes(size: int) -> np.ndarray:
    if size >= SMALLEST_POOLED:
        return host_pool.take(size)
    spare = np.empty(size + ALIGNMENT, BYTE)
    start = -address_of(spare) % ALIGNMENT
    return spare[start : start + size]


def _pooled(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, host_pool.take(math.prod(shape) * dtype.itemsize))


def allocator(shape: tuple[int, ...], dtype: np.dtype) -> Callable[[Any, Any], np.ndarray]:
    """The function of `shape` and `dtype` that best makes such an array."""
    is_small = math.prod(shape) * dtype.itemsize < SMALLEST_POOLED
    return np.empty if is_small or dtype.hasobject else _pooled


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return allocator(shape, dtype)(shape, dtype)


def copy_of(array: np.ndarray) -> np.ndarray:
    """A plain, C-ordered and aligned copy."""
    if array.nbytes < SMALLEST_POOLED:
        return np.array(array, order="C")
    result = empty(array.shape, array.dtype)
    np.copyto(result, array)
    return result


def is_dense(array: np.ndarray) -> bool:
    """Whether kernels can use `array` where it lies."""
    return type(array) is np.ndarray and array.flags.c_contiguous and array.flags.aligned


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
