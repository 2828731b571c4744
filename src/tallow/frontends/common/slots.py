"""How values pass from the caller into a stage, and from one stage to the next."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tallow.frontends.common.lowering import ImportContext, Pattern
from tallow.frontends.common.stacks import Stack
from tallow.ir.graph import Value
from tallow.ir.guards import NeedsSizes
from tallow.ir.sizes import Dim, Sym, is_natural, variable
from tallow.ir.types import TensorType


@dataclass(frozen=True, eq=False)
class Slot:
    """Something that a call holds under `name`, with what is known of it beforehand."""

    name: str
    shape: Pattern | None = None
    dtype: np.dtype | None = None  # Only needed to build a stage before any call.
    elements: np.ndarray | None = None  # As the stage that computed it knew them.
    half: np.dtype | None = None  # The declared type of a float32 array, which passes on unrounded.
    is_tensor: bool = False  # Otherwise it may turn out to be a list, or None.


@dataclass(frozen=True, eq=False)
class Constant:
    value: Value
    half: np.dtype | None = None


@dataclass(frozen=True, eq=False)
class Rows:
    """A sequence that is held as one array."""

    array: StageValue


StageValue: TypeAlias = Slot | Constant | Rows | list["StageValue"] | None


class ArrayList:
    """A sequence that a call holds. A longer one shares its list, so that appending takes constant time."""

    __slots__ = ("_items", "_length")

    def __init__(self, items: list[Any]) -> None:
        self._items, self._length = items, len(items)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._items, self._length)

    def __getitem__(self, index: Any) -> Any:
        return self._items[range(self._length)[index]]

    def appended(self, item: Any) -> ArrayList:
        items = self._items if len(self._items) == self._length else list(self)
        items.append(item)
        return ArrayList(items)


SEQUENCES = list, tuple, ArrayList


def slots_in(carried: StageValue) -> Iterator[Slot]:
    if isinstance(carried, Slot):
        yield carried
    elif isinstance(carried, Rows):
        yield from slots_in(carried.array)
    elif isinstance(carried, list):
        for part in carried:
            yield from slots_in(part)


def fetch(carried: StageValue, values: Mapping[str, Any]) -> Any:
    """The array, list or None that `carried` stands for in a call."""
    if isinstance(carried, Slot):
        return values[carried.name]
    if isinstance(carried, list):
        return [fetch(part, values) for part in carried]
    if isinstance(carried, Rows):
        array = fetch(carried.array, values)
        return [array[row, ...] for row in range(len(array))]
    return carried and carried.value.data


def stacked(rows: Sequence[np.ndarray], axis: int = 0) -> np.ndarray:
    """As `np.stack`, without its microsecond for each row."""
    if not axis and rows and isinstance(rows[0], np.ndarray) and not rows[0].dtype.hasobject:
        with contextlib.suppress(ValueError):  # `np.stack` says why more plainly.
            return np.array(rows)
    return np.stack(rows, axis)


def is_text(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "OUS"


def _typical_size(axis: int, rank: int) -> int:
    """Not 1, which broadcasts, and large enough for any network's strides."""
    if axis == 0 and rank > 1:
        return 2
    if rank < 4:
        return 64
    return 3 if axis == 1 else 256


class SlotOpener:
    """Makes a stage's inputs. Sizes that were the same in an earlier stage share a variable."""

    def __init__(
        self, g: ImportContext, values: Mapping[str, Any], number: int, static: Collection[str]
    ) -> None:
        self._g, self._values, self._static = g, values, static
        self._suffix = f"@{number}" if number else ""
        self._variables: dict[tuple[Any, int], Sym] = {}
        self._names: set[str] = set()
        self._opened: dict[str, Any] = {}

    def open(self, carried: StageValue) -> Any:
        """An `Item`; or the slot itself for what graphs can't hold: strings, maps and lists of any length."""
        if isinstance(carried, list):
            return [self.open(part) for part in carried]
        if isinstance(carried, Constant):
            return self._g.narrow(carried.value, carried.half)
        if isinstance(carried, Rows):
            return Stack(self._g.widen(self.open(carried.array)))
        if carried is None:
            return None
        if carried.name not in self._opened:
            self._opened[carried.name] = self._open_slot(carried)
        return self._opened[carried.name]

    def _open_slot(self, slot: Slot) -> Any:
        if self._g.facts.guessed:
            if slot.shape is None or slot.dtype is None or not slot.is_tensor or slot.dtype.kind == "O":
                raise NeedsSizes
            rank = len(slot.shape)
            shape = [n if isinstance(n, int) else _typical_size(i, rank) for i, n in enumerate(slot.shape)]
            return self._input(slot, slot.dtype, tuple(shape))
        held = self._values[slot.name]
        if held is None:
            return None
        if isinstance(held, (*SEQUENCES, dict)) or is_text(held):
            return slot
        return self._input(slot, held.dtype, held.shape)

    def _input(self, slot: Slot, dtype: np.dtype, actual: tuple[int, ...]) -> Value:
        g, pattern = self._g, slot.shape
        if slot.name in self._static:
            pattern = actual
        elif pattern is None or len(pattern) != len(actual):
            pattern = (None,) * len(actual)
        shape = [
            self._size(known, size, f"{slot.name}.{axis}")
            for axis, (known, size) in enumerate(zip(pattern, actual, strict=True))
        ]
        value = g.input(slot.name, TensorType(dtype, tuple(shape)))
        if slot.elements is not None:
            pairs = enumerate(zip(slot.elements.flat, self._values[slot.name].ravel().tolist(), strict=True))
            elements = [self._size(old, now, f"{slot.name}[{i}]", is_natural(old)) for i, (old, now) in pairs]
            value.elements = np.array(elements, object).reshape(actual)
        value = g.narrow(value, slot.half)
        g.fed[value] = slot.name
        return value

    def _size(self, known: Dim | str | None, actual: int, label: str, natural: bool = True) -> Dim:
        if isinstance(known, int) and known == actual:
            return actual
        shared = known if isinstance(known, Sym | str) else object()
        key = (shared, 0 if self._g.facts.guessed else actual)
        if key not in self._variables:
            name = (known if isinstance(known, str) else label) + self._suffix
            while name in self._names:
                name += "'"
            self._names.add(name)
            self._variables[key] = variable(name, natural=natural)
            self._g.facts.add_hints({self._variables[key]: actual})
        return self._variables[key]
