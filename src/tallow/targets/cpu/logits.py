"""Passes over one row of logits, which a sampler is made of.

A model's step leaves every cache cold, and each NumPy function then costs more to fetch than these do to run.
"""

from __future__ import annotations

import ctypes
import functools
import math
from array import array
from collections.abc import Callable
from typing import Any

from tallow.targets.cpu.codegen import vector_math
from tallow.targets.cpu.codegen.builder import F32, F64, I32, I64, PTR, Operand, Val
from tallow.targets.cpu.executor import jit
from tallow.targets.cpu.executor.routine import Native, Routine
from tallow.targets.cpu.isa import ISAS, chosen_isa

_CHUNK = 1024  # Summed in float32, and the chunks in float64.
_TOP, _SCALE, _FLOOR, _MASS, _WEIGHT = range(5)  # Doubles that a pass reads or writes.


class _Pass(Routine):
    """Takes a row, its size and the doubles."""

    isa: str
    arity = 3

    @property
    def lanes(self) -> int:
        return max(16, 2 * ISAS[self.isa].lanes)  # Several registers, to hide an addition's latency.

    def address(self) -> int:
        return jit.addresses_of([self], ISAS[self.isa])[0]

    def body(self, k: Native, *words: Any) -> Operand:
        row, size, cells, *rest = words
        return self.over(k, row.to(PTR).pointing_to(F32), size, cells.to(PTR).pointing_to(F64), *rest)

    def over(self, k: Native, row: Val, size: Val, cells: Val, *rest: Val) -> Operand:
        raise NotImplementedError

    def chunk_sum(self, k: Native, start: Val, size: Val, terms: Callable[[Val, Val | None], Val]) -> Val:
        def add(at: Val, mask: Val | None, total: Val) -> list[Val]:
            return [total + (terms(at, mask) if mask is None else k.select(mask, terms(at, mask), 0.0))]

        [total] = k.sweep(
            start, k.min(start + _CHUNK, size), self.lanes, add, [k.lift(0, F32.times(self.lanes))]
        )
        return k.fold_lanes(total, Val.__add__).to(F64)

    def above(self, k: Native, row: Val, floor: Val) -> Callable[[Val, Val | None], Val]:
        def terms(at: Val, mask: Val | None) -> Val:
            weights = (row + at).load(self.lanes, mask)
            return k.select(weights > floor, weights, 0.0)

        return terms


class Largest(_Pass):
    arity = 5

    def over(self, k: Native, row: Val, size: Val, cells: Val, *rest: Val) -> Operand:
        changes = rest[0].to(PTR).pointing_to(F64)
        with k.loop(0, rest[1], 3) as loop:
            token, penalty, offset = (changes[loop.index + field] for field in range(3))
            with k.when(token.to(I64).below(size)):
                logit = row[token.to(I64)].to(F64)
                row[token.to(I64)] = (k.select(logit > 0, logit / penalty, logit * penalty) + offset).to(F32)

        def compare(at: Val, mask: Val | None, best: Val, places: Val) -> list[Val]:
            logits = (row + at).load(self.lanes, mask)
            logits = k.select(logits.equals(logits), logits, math.inf)
            is_better = logits > best if mask is None else (logits > best) & mask
            return [k.select(is_better, logits, best), k.select(is_better, at.to(I32), places)]

        start = [k.lift(-math.inf, F32.times(self.lanes)), k.lift(0, I32.times(self.lanes))]
        best, places = k.sweep(0, size, self.lanes, compare, start)
        top = k.fold_lanes(best, k.max)
        cells[_TOP] = top.to(F64)
        tokens = k.select(best.equals(top), places + k.vector(range(self.lanes), I32), 2**31 - 1)
        return k.fold_lanes(tokens, k.min).to(I64)


class Weigh(_Pass):
    def over(self, k: Native, row: Val, size: Val, cells: Val, *rest: Val) -> Operand:
        top, scale = cells[_TOP].to(F32), cells[_SCALE].to(F32)

        def weights(at: Val, mask: Val | None) -> Val:
            values = vector_math.exp(((row + at).load(self.lanes, mask) - top) * scale)
            (row + at).store(values, mask)
            return values

        with k.loop(0, size, _CHUNK, [k.lift(0, F64)]) as loop:
            loop.carried = [loop.carried[0] + self.chunk_sum(k, loop.index, size, weights)]
        cells[_MASS] = loop.carried[0]
        return 0


class Above(_Pass):
    def over(self, k: Native, row: Val, size: Val, cells: Val, *rest: Val) -> Operand:
        weights = self.above(k, row, cells[_FLOOR].to(F32))

        def ones(at: Val, mask: Val | None) -> Val:
            return k.select(weights(at, mask) > 0, k.lift(1, F32), 0.0)

        with k.loop(0, size, _CHUNK, [k.lift(0, F64)] * 2) as loop:
            sums = (self.chunk_sum(k, loop.index, size, terms) for terms in (weights, ones))
            loop.carried = [total + each for total, each in zip(loop.carried, sums, strict=True)]
        cells[_MASS] = loop.carried[0]
        return loop.carried[1].to(I64)


class Find(_Pass):
    def over(self, k: Native, row: Val, size: Val, cells: Val, *rest: Val) -> Operand:
        floor = cells[_FLOOR].to(F32)
        with k.loop(0, size, _CHUNK, [cells[_MASS]]) as chunks:
            left = chunks.carried[0] - self.chunk_sum(k, chunks.index, size, self.above(k, row, floor))
            with k.when(left < 0):
                with k.loop(chunks.index, k.min(chunks.index + _CHUNK, size), 1, chunks.carried) as tokens:
                    weight = row[tokens.index]
                    tokens.carried = [tokens.carried[0] - k.select(weight > floor, weight, 0.0).to(F64)]
                    with k.when(tokens.carried[0] < 0):
                        cells[_WEIGHT] = weight.to(F64)
                        k.leave(tokens.index)
                k.leave(-1)
            chunks.carried = [left]
        return -1


@functools.cache
def _functions(isa: str) -> list[Callable[..., int]]:
    return [kind(isa).function(keep_gil=True) for kind in (Largest, Weigh, Above, Find)]


class Passes:
    """For one thread at a time, on rows of one size. `Row.from_buffer` makes a row of a float32 array."""

    def __init__(self, size: int) -> None:
        self.Row, self._size = ctypes.c_float * size, size
        self._largest, self._weigh, self._above, self._find = _functions(chosen_isa().name)
        self._cells = array("d", [0] * 5)
        self._address = self._cells.buffer_info()[0]

    def largest(self, row: Any, changes: array[float] | None = None) -> tuple[int, float]:
        """The first of the largest logits, and its value. NaN counts as infinite.

        `changes` are made first. They are doubles in threes: a token, its repetition penalty, and an offset.
        """
        address, count = changes.buffer_info() if changes else (0, 0)
        return self._largest(row, self._size, self._address, address, count), self._cells[_TOP]

    def weigh(self, row: Any, top: float, temperature: float) -> float:
        """Replaces each logit with its weight, which is 1 for `top`. Gives their total."""
        self._cells[_TOP], self._cells[_SCALE] = top, 1 / temperature
        self._weigh(row, self._size, self._address)
        return self._cells[_MASS]

    def above(self, row: Any, floor: float) -> tuple[int, float]:
        """The number of weights above `floor`, and their total."""
        self._cells[_FLOOR] = floor
        return self._above(row, self._size, self._address), self._cells[_MASS]

    def find(self, row: Any, floor: float, mass: float) -> tuple[int, float]:
        """The token at which the weights above `floor` add up to more than `mass`, or -1; and its weight."""
        self._cells[_FLOOR], self._cells[_MASS] = floor, mass
        return self._find(row, self._size, self._address), self._cells[_WEIGHT]
