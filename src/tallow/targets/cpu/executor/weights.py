"""Where the CPU puts constants and packed weights, and how a plan gets them from the device's store."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tallow.driver import pool, snapshots
from tallow.driver.weights import Packed, WeightStore, elements_of, value_of
from tallow.ir.graph import Stored
from tallow.ir.memory import Buffer
from tallow.support import system
from tallow.targets.cpu.steps import Zeros

Fixed = Buffer | Packed | Zeros
Allocate = Callable[[int], np.ndarray]
Forms = tuple[np.ndarray, ...]

NOTHING = np.empty(0, pool.BYTE)
_MIN_CHUNK, _MAX_CHUNK = 16 << 10, (32 << 20) - 1


def copy_into(allocate: Allocate, array: np.ndarray) -> np.ndarray:
    result = allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    np.copyto(result, array)
    return result


class Constants:
    """Holds those of one plan that its bindings have needed. `guarded` allocates in a test mode."""

    def __init__(self, store: WeightStore, guarded: Allocate | None) -> None:
        self.held: dict[Fixed, np.ndarray] = {}
        self._store, self._guarded = store, guarded
        self._room, self._total = NOTHING, 0
        self._lock = system.fork_safe_lock()

    def _allocate(self, size: int) -> np.ndarray:
        """Weights lie side by side in growing chunks, so that small ones share huge pages too."""
        if self._guarded:
            return self._guarded(size)
        padded = size + -size % pool.ALIGNMENT
        with self._lock:
            self._total += padded
            if padded > _MAX_CHUNK // 8:
                return pool.aligned_bytes(size)
            if padded > self._room.size:
                self._room = pool.aligned_bytes(min(max(2 * self._total, _MIN_CHUNK), _MAX_CHUNK))
            result, self._room = self._room[:size], self._room[padded:]
        return result

    def get(self, items: Sequence[Fixed], threads: int = 1) -> list[np.ndarray]:
        shared = []
        for item in items:
            if item in self.held:
                continue
            if isinstance(item, Zeros):
                self.held[item] = copy_into(self._allocate, np.zeros(item.size, pool.BYTE))
            elif self._guarded or _is_ready(item):
                self.held[item] = self._make(item)
            else:
                shared.append(item)
        if shared:
            self.held.update(zip(shared, self._store.constants(shared, self._make, threads), strict=True))
        return [self.held[item] for item in items]

    def _make(self, item: Buffer | Packed) -> np.ndarray:
        data = elements_of(item)
        if data.dtype.hasobject:
            return pool.dense(data)
        if self._guarded or isinstance(item, Packed) or not pool.is_dense(data):
            return copy_into(self._allocate, data)
        file = snapshots.holding(data)
        if data.nbytes >= pool.MIN_POOLED and (file is None or file.is_mapped):
            pool.host_pool.count(data, data.nbytes)
        return data


def _is_ready(item: Buffer | Packed) -> bool:
    """Whether kernels can read a constant where it lies."""
    source = value_of(item).source
    return isinstance(item, Buffer) and isinstance(source, Stored) and pool.is_dense(source.array)


class FrozenForms:
    """Finds the packed forms of one binding's weight inputs."""

    def __init__(self, store: WeightStore, uses: Sequence[Packed | None], guarded: Allocate | None) -> None:
        """None stands for a form that no step needs at these sizes."""
        self._store, self._uses, self._guarded = store, uses, guarded
        self._positions = sorted({use.view.buffer.position for use in uses if use})
        # All of them together are one more form, so that a call needs only one look-up.
        self._name = store.name(tuple(use and (use.view.buffer.position, use.layout) for use in uses))

    def find(self, inputs: Sequence[np.ndarray], *, pack: bool) -> Forms | None:
        """None if one has still to be packed, and `pack` forbids it."""
        arrays = [inputs[position] for position in self._positions]
        if not self._guarded and (known := self._store.kept(self._name, *arrays)):
            return known
        forms = []
        for use in self._uses:
            form = self._form(inputs[use.view.buffer.position], use, pack) if use else NOTHING
            if form is None:
                return None
            forms.append(form)
        return tuple(forms) if self._guarded else self._store.keep(tuple(forms), self._name, *arrays)

    def _form(self, array: np.ndarray, use: Packed, pack: bool) -> np.ndarray | None:
        if self._guarded:
            return copy_into(self._guarded, use.of(array)) if pack else None
        form = self._store.kept(use.layout, array)
        if form is None and pack:
            form = self._store.keep(copy_into(pool.aligned_bytes, use.of(array)), use.layout, array)
        return form
