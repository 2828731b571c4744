"""Lays the steps behind some tensors out in a line, with their structure apart from their data."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tallow.lazy.cells import FILLS, VIEWS, Cell, Step
from tallow.lazy.sites import Site


def _references_to_a_temporary() -> int:
    """What `getrefcount(self)` gives in a method of an unnamed object, or 0 if a name adds nothing to it."""

    class Probe:
        def count(self) -> int:
            return sys.getrefcount(self)

    named = Probe()
    return Probe().count() if Probe().count() < named.count() else 0


TEMPORARY_REFERENCES = _references_to_a_temporary()


class Tape:
    """Every cell gets a slot, after those that it reads.

    A step's entry is its recipe and then, for each operand, a slot, the class of a number or size, or
    None. A leaf's entry is None and then its dtype and rank, or if it is frozen its dtype and shape.
    """

    __slots__ = ("cells", "entries", "leaves", "numbers", "readers", "sites", "sizes", "slots")

    def __init__(self, roots: Sequence[Cell]) -> None:
        self.cells: list[Cell] = []
        self.entries: list[tuple] = []
        self.readers: list[int] = []  # How many operands refer to each slot.
        self.slots: dict[int, int] = {}  # By the id of a cell.
        self.leaves: list[Cell] = []
        self.numbers: dict[type, list[np.generic]] = {}
        self.sizes: list[int] = []
        self.sites: dict[int, Site] = {}
        for root in roots:
            self._walk(root)

    def _walk(self, root: Cell) -> None:
        slots = self.slots
        stack: list[tuple[Cell, Step | None]] = [(root, None)]
        while stack:
            cell, entered = stack.pop()
            if entered:
                self._add_step(cell, entered)
            elif id(cell) in slots:
                continue
            elif step := cell._step:
                stack.append((cell, step))
                for operand in step[1][::-1]:
                    if isinstance(operand, Cell):
                        stack.append((operand, None))
            else:
                dtype, shape = cell._type
                self.leaves.append(cell)
                self._add(cell, (None, dtype, shape if cell._frozen else len(shape)))

    def _add_step(self, cell: Cell, step: Step) -> None:
        recipe, operands, self.sites[len(self.cells)] = step
        entry: list[Any] = [recipe]
        for operand in operands:
            if isinstance(operand, Cell):
                slot = self.slots[id(operand)]
                self.readers[slot] += 1
                entry.append(slot)
            elif operand is None:
                entry.append(None)
            elif isinstance(operand, int):
                self.sizes.append(operand)
                entry.append(int)
            else:
                self.numbers.setdefault(type(operand), []).append(operand)
                entry.append(type(operand))
        self._add(cell, tuple(entry))

    def _add(self, cell: Cell, entry: tuple) -> None:
        self.slots[id(cell)] = len(self.cells)
        self.cells.append(cell)
        self.entries.append(entry)
        self.readers.append(0)

    def number_arrays(self) -> list[np.ndarray]:
        return [np.array(numbers, kind) for kind, numbers in self.numbers.items()]

    def outliving(self, roots: Sequence[int] = ()) -> list[int]:
        """The slots that something outside this tape refers to, itself or through views, but for `roots`.

        This goes by reference counts. A wrong answer costs time and never changes a result.
        """
        probe = [Cell.__new__(Cell)]
        *counts, unheld = [sys.getrefcount(cell) for cells in (self.cells, probe) for cell in cells]
        entries = self.entries
        held = [
            count - readers - (entry[0] is None) > unheld
            for count, readers, entry in zip(counts, self.readers, entries, strict=True)
        ]
        for slot in roots:
            held[slot] = False
        found = []
        for slot in range(len(held) - 1, -1, -1):
            if held[slot]:
                recipe = entries[slot][0]
                if recipe and recipe[0] in VIEWS:
                    held[entries[slot][1]] = True
                elif not (recipe and recipe[0] in FILLS) and slot not in roots:
                    found.append(slot)
        return found[::-1]
