"""Memory that outlives calls: constants, and weights in the layouts that kernels read."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import numpy as np

from tallow.driver import counters, pool, trace
from tallow.ir.memory import Buffer
from tallow.targets.cpu.steps import Packed, Zeros

Fixed = Buffer | Packed | Zeros
Allocate = Callable[[int], np.ndarray]

_SMALLEST_CHUNK, _LARGEST_CHUNK = 16 << 10, (32 << 20) - 1


def copy_into(allocate: Allocate, array: np.ndarray) -> np.ndarray:
    result = allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    np.copyto(result, array)
    return result


def _pack(packed: Packed, data: np.ndarray, allocate: Allocate) -> np.ndarray:
    with trace.span("pack", getattr(packed.pack, "__name__", "")):
        counters.count(weights_packed=1)
        return copy_into(allocate, packed.pack(packed.view.read_from(pool.dense(data)), *packed.options))


class Weights:
    """One plan's constants, each made when a binding first needs it. `guarded` allocates in a test mode."""

    def __init__(self, guarded: Allocate | None = None) -> None:
        self._guarded = guarded
        self._made: dict[Fixed, np.ndarray] = {}
        self._room = np.empty(0, pool.BYTE)
        self._total = 0

    def _allocate(self, size: int) -> np.ndarray:
        """Weights lie side by side in growing chunks, so that small ones share huge pages too."""
        if self._guarded:
            return self._guarded(size)
        padded = size + -size % pool.ALIGNMENT
        self._total += padded
        if padded > _LARGEST_CHUNK // 8:
            return pool.aligned_bytes(size)
        if padded > self._room.size:
            self._room = pool.aligned_bytes(min(max(2 * self._total, _SMALLEST_CHUNK), _LARGEST_CHUNK))
        result, self._room = self._room[:size], self._room[padded:]
        return result

    def get(self, item: Fixed) -> np.ndarray:
        if item not in self._made:
            self._made[item] = self._make(item)
        return self._made[item]

    def _make(self, item: Fixed) -> np.ndarray:
        if isinstance(item, Zeros):
            zeros = self._allocate(item.size)
            zeros[:] = 0
            return zeros
        value = (item.view.buffer if isinstance(item, Packed) else item).value
        assert value is not None
        if isinstance(item, Packed):
            with trace.span("pack", "fold"):
                data = value.data
            return _pack(item, data, self._allocate)
        if self._guarded and not value.dtype.hasobject:
            return copy_into(self._guarded, value.data)
        return pool.dense(value.data)


# By the identity of the fed array, and then by layout. Plans that pack alike share the result.
_frozen: dict[int, dict[tuple, np.ndarray]] = {}


def frozen_key(packed: Packed) -> tuple:
    return (*packed.view[1:], packed.pack, packed.options)


def packed_already(array: np.ndarray, key: tuple) -> np.ndarray | None:
    forms = _frozen.get(id(array))
    return forms.get(key) if forms else None


def pack_frozen(array: np.ndarray, packed: Packed, key: tuple, guarded: Allocate | None) -> np.ndarray:
    """A frozen input's packed form, which is kept for as long as the array lives."""
    if guarded:
        return _pack(packed, array, guarded)
    result = packed_already(array, key)
    if result is None:
        if id(array) not in _frozen:
            weakref.finalize(array, _frozen.pop, id(array), None).atexit = False
        result = _frozen.setdefault(id(array), {})[key] = _pack(packed, array, pool.aligned_bytes)
    return result
