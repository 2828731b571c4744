"""Memory that outlives calls: constants, and weights in the layouts that kernels read."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tallow.driver import counters, parallel, pool, system, trace
from tallow.ir.memory import Buffer
from tallow.ir.sizes import static
from tallow.targets.cpu.steps import Packed, Zeros

Fixed = Buffer | Packed | Zeros
Allocate = Callable[[int], np.ndarray]
Forms = tuple[np.ndarray, ...]

NOTHING = np.empty(0, pool.BYTE)
_SMALLEST_CHUNK, _LARGEST_CHUNK = 16 << 10, (32 << 20) - 1
_PACKED_PER_THREAD = 4 << 20  # Bytes that are worth starting a thread for.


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
        self._room = NOTHING
        self._total = 0
        self._lock = system.fork_safe_lock()

    def _allocate(self, size: int) -> np.ndarray:
        """Weights lie side by side in growing chunks, so that small ones share huge pages too."""
        if self._guarded:
            return self._guarded(size)
        padded = size + -size % pool.ALIGNMENT
        with self._lock:
            self._total += padded
            if padded > _LARGEST_CHUNK // 8:
                return pool.aligned_bytes(size)
            if padded > self._room.size:
                self._room = pool.aligned_bytes(min(max(2 * self._total, _SMALLEST_CHUNK), _LARGEST_CHUNK))
            result, self._room = self._room[:size], self._room[padded:]
        return result

    def make(self, items: Sequence[Fixed], threads: int) -> None:
        size = sum(item.view.buffer.size for item in items if isinstance(item, Packed))
        parallel.for_each(self.get, items, min(threads, 1 + static([size])[0] // _PACKED_PER_THREAD))

    def get(self, item: Fixed) -> np.ndarray:
        if item not in self._made:
            self._made.setdefault(item, self._make(item))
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
_MOST_COMBINATIONS = 256
_remembering: weakref.WeakSet[FrozenForms] = weakref.WeakSet()


def _forget(identity: int) -> None:
    _frozen.pop(identity, None)
    with contextlib.suppress(KeyError):
        while True:
            _remembering.pop().combinations.clear()


class FrozenForms:
    """The packed forms of one binding's frozen inputs, each kept for as long as its array lives."""

    def __init__(self, uses: Sequence[Packed | None], guarded: Allocate | None) -> None:
        """None stands for a form that no step needs at these sizes."""
        self._uses = [(use, use and (*use.view[1:], use.pack, use.options)) for use in uses]
        self._positions = sorted({use.view.buffer.position for use in uses if use})
        self._guarded = guarded
        self.combinations: dict[tuple[int, ...], Forms] = {}  # By the arrays' identities.

    def find(self, inputs: Sequence[np.ndarray], *, pack: bool) -> Forms | None:
        """None if one has still to be packed, and `pack` forbids it."""
        identities = tuple([id(inputs[position]) for position in self._positions])
        if known := self.combinations.get(identities):
            return known
        forms = []
        for use, layout in self._uses:
            form = self._form(inputs[use.view.buffer.position], use, layout, pack) if use else NOTHING
            if form is None:
                return None
            forms.append(form)
        if not self._guarded:
            if len(self.combinations) >= _MOST_COMBINATIONS:
                self.combinations.clear()
            self.combinations[identities] = tuple(forms)
            _remembering.add(self)
        return tuple(forms)

    def _form(self, array: np.ndarray, use: Packed, layout: Any, pack: bool) -> np.ndarray | None:
        if self._guarded:
            return _pack(use, array, self._guarded) if pack else None
        form = _frozen.get(id(array), {}).get(layout)
        if form is None and pack:
            if id(array) not in _frozen:
                weakref.finalize(array, _forget, id(array)).atexit = False
            form = _frozen.setdefault(id(array), {})[layout] = _pack(use, array, pool.aligned_bytes)
        return form
