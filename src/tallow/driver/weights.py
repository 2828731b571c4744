"""A device's weights, in the forms that its kernels read. Each is there once, however many plans use it."""

from __future__ import annotations

import hashlib
import io
import itertools
import os
import pickle
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.driver import counters, pool, snapshots, trace
from tallow.driver.snapshots import Snapshot
from tallow.driver.weight_cache import SavedForms
from tallow.ir.graph import Value
from tallow.ir.memory import Buffer, View
from tallow.ir.sizes import static
from tallow.support import parallel

_BYTES_PER_THREAD = 4 << 20  # Of packing, that are worth starting a thread for.


class Packed(NamedTuple):
    """`pack(array, *options)`: fixed weights rearranged for a kernel. `view` is one that `is_packable`."""

    view: View
    pack: Callable[..., np.ndarray]
    options: tuple[Any, ...] = ()

    @property
    def layout(self) -> tuple[Any, ...]:
        """All but whose elements they are."""
        return *self.view[1:], self.pack, self.options

    def of(self, data: np.ndarray) -> np.ndarray:
        with trace.span("pack", getattr(self.pack, "__name__", "")):
            counters.count(weights_packed=1)
            return self.pack(self.view.read_from(pool.dense(data)), *self.options)


class Fingerprint(pickle.Pickler):
    """`key` is equal, in any process, for things that are computed alike from equal data."""

    def __init__(self, thing: Any) -> None:
        super().__init__(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self.fast = True  # Or it would tell one object met twice from two equal ones.
        self.files: list[Snapshot] = []  # Those that hold its data.
        try:
            self.dump(thing)
        except (pickle.PicklingError, AttributeError, TypeError, ValueError):
            file.write(os.urandom(16))  # What has no name, such as a lambda, equals nothing else.
        self.key = hashlib.sha256(file.getvalue()).hexdigest()[:40]

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is Value:
            return Value, (thing.dtype, thing.shape, thing.source)
        if type(thing) is not np.ndarray or thing.dtype.hasobject:
            return NotImplemented
        if file := snapshots.holding(thing):
            self.files.append(file)
            content: Any = file.digest, pool.address_of(thing) - file.address, thing.strides
        else:
            content = hashlib.sha256(pool.as_bytes(thing).data).digest()
        return np.ndarray, (thing.dtype, thing.shape, content)


def value_of(item: Buffer | Packed) -> Value:
    value = (item.view.buffer if isinstance(item, Packed) else item).value
    assert value is not None
    return value


def elements_of(item: Buffer | Packed) -> np.ndarray:
    with trace.span("pack", "fold"):
        data = value_of(item).data
    if not isinstance(item, Packed):
        return data
    packed = item.of(data)
    if file := snapshots.holding(data):
        file.release()  # Before the device makes its own copy, which would be the third.
    return packed


class WeightStore:
    """A form of a constant lasts while a plan holds it, and a form of fed arrays while they all live."""

    def __init__(self, *, saves: bool = False) -> None:
        """A store that `saves` holds host arrays, and may give one back as its bytes, mapped from disk."""
        self._saves = saves
        self._constants: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._kept: dict[tuple, Any] = {}  # By the form's name, and then the arrays' identities.
        self._keys: dict[int, set[tuple]] = {}
        self._names: dict[Hashable, int] = {}
        self._numbers = itertools.count()

    def constants(
        self, items: Sequence[Buffer | Packed], make: Callable[[Buffer | Packed], Any], threads: int = 1
    ) -> list[Any]:
        """Each item on the device. `make` puts one there."""
        prints = [Fingerprint((value_of(item), isinstance(item, Packed) and item.layout)) for item in items]
        found: dict[str, Any] = {each.key: self._constants.get(each.key) for each in prints}
        absent = {
            p.key: (item, p.files) for p, item in zip(prints, items, strict=True) if found[p.key] is None
        }
        saved = SavedForms({key: files for key, (_, files) in absent.items() if self._saves})
        unpacked = {key for key, (item, _) in absent.items() if isinstance(item, Buffer)}
        for key, form in saved.read(unpacked).items():
            found[key] = self._constants.setdefault(key, form)
            del absent[key]

        def add(key: str) -> None:
            item, files = absent[key]
            found[key] = self._constants.setdefault(key, make(item))
            for file in files:
                file.release()

        values = [value_of(item) for item, _ in absent.values()]
        size = sum(static([value.type.size * value.dtype.itemsize for value in values]))
        parallel.for_each(add, absent, min(threads, 1 + size // _BYTES_PER_THREAD))
        saved.write({key: found[key] for key in absent})
        for file in {file for each in prints for file in each.files}:
            file.release()  # Importing and planning have read it too.
        return [found[each.key] for each in prints]

    def name(self, long: Hashable) -> int:
        """A name for a form that is quicker to hash."""
        return self._names.setdefault(long, next(self._numbers))

    def kept(self, name: Hashable, *arrays: Any) -> Any:
        """The form called `name` of these arrays, which never change, or None."""
        return self._kept.get((name, *map(id, arrays)))

    def keep(self, form: Any, name: Hashable, *arrays: Any) -> Any:
        """`form` must not refer to the arrays, or they would never die."""
        key = (name, *map(id, arrays))
        for array in arrays:
            if id(array) not in self._keys:
                weakref.finalize(array, self._forget, id(array)).atexit = False
            self._keys.setdefault(id(array), set()).add(key)
        return self._kept.setdefault(key, form)

    def _forget(self, identity: int) -> None:
        for key in list(self._keys.pop(identity, ())):
            self._kept.pop(key, None)
            for other in key[1:]:
                self._keys.get(other, set()).discard(key)
