"""Reductions, softmax and normalisation: several threads share each line and combine what they find."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tallow.ir import sizes
from tallow.ir.formula import Formula
from tallow.ir.memory import View
from tallow.ir.sizes import Dim, ceil_div, product
from tallow.ir.types import FLOAT32
from tallow.ops.reductions import ReduceKind, neutral_element
from tallow.targets.gpu.codegen import elementary, formulas
from tallow.targets.gpu.codegen.builder import THREADS, Builder, Kernel, Val
from tallow.targets.gpu.codegen.tensors import Elements
from tallow.targets.gpu.codegen.types import F32, I64, U32
from tallow.targets.shared import strides

_COMBINE = {"sum": "add", "mean": "add", "prod": "mul", "max": "max", "min": "min"}
_SHORT_RUN, _LONG_RUN = 128, 4096  # Elements for one thread.
_EXACT_RUN = 64  # A thread adds up runs of so many elements, and then the runs, which keeps its sum exact.
_SIGN = 1 << 31


def _lanes(length: int, count: int, across: bool) -> int:
    """Threads for each line. Where lines lie side by side in memory, a workgroup takes up to 32 of them."""
    most = THREADS >> (min(count, 32) - 1).bit_length() if across and count else THREADS
    return min(most, 1 << max((length - 1).bit_length() - 2, 0))


def _parts(length: int, count: int, across: bool, cores: int) -> int:
    lanes = _lanes(length, count, across)
    run, groups = -(-length // lanes), max(count * lanes // THREADS, 1)
    return max(min(run // _SHORT_RUN, 4 * cores // groups), -(-run // _LONG_RUN), 1)


class Lines(NamedTuple):
    """Views of one shape as [*kept axes, *reduced axes]. The first is the input."""

    views: list[View]
    kept: int
    across: bool  # Whether neighbouring lines, and not a line's elements, are neighbours in memory.

    @staticmethod
    def of(x: View, axes: Sequence[int], *others: View) -> Lines:
        views = [x, *(strides.broadcast(view, x.shape) for view in others)]
        order = [axis for axis in strides.memory_order(x) if x.shape[axis] != 1]
        kept = strides.joint_groups(views, [axis for axis in order if axis not in axes]) or [[]]
        reduced = strides.joint_groups(views, [axis for axis in order if axis in axes]) or [[]]
        arranged = strides.regrouped(views, kept + reduced)
        assert arranged is not None
        return Lines(arranged, len(kept), bool(order) and order[-1] not in axes)

    @property
    def count(self) -> Dim:  # type: ignore[override]
        return product(self.views[0].shape[: self.kept])

    @property
    def length(self) -> Dim:
        return product(self.views[0].shape[self.kept :])

    def best_parts(self, cores: int) -> Dim:
        """Into how many parts to cut each line, to keep the GPU busy and each thread's sum short."""
        return sizes.call(_parts, self.length, self.count, self.across, cores)


class _Team:
    """The threads of one line, or of one part of it. Those without a line still reach every barrier."""

    def __init__(self, k: Builder, lines: Lines, passes: int, parts: Dim = 1) -> None:
        self._k, self._lines = k, lines
        span, items = ceil_div(lines.length, sizes.maximum(parts, 1)), lines.count * parts
        lanes = sizes.call(_lanes, span, lines.count, lines.across)
        run = ceil_div(span, lanes)
        k.groups, k.iterations = (
            ceil_div(items * lanes, THREADS),
            passes * (run + 2 * (run // _EXACT_RUN) + 12),
        )
        self._lanes, teams = k.size(lanes), k.size(THREADS // lanes)
        if lines.across:
            self._lane, team, self._pitch = k.thread // teams, k.thread % teams, teams
        else:
            self._lane, team, self._pitch = k.thread % self._lanes, k.thread // self._lanes, k.lift(1)
        item = k.group * teams + team
        self.part, line = k.unravel(item, [parts, lines.count])
        self._at = k.unravel(line, lines.views[0].shape[: lines.kept])
        self._is_real, begin = item < k.size(items), self.part * k.size(span)
        self._first = begin + self._lane
        self._end = k.select(self._is_real, k.min(begin + k.size(span), k.size(lines.length)), 0)

    @contextlib.contextmanager
    def _between(self, first: Val, end: Val) -> Iterator[list[Val]]:
        k, lines = self._k, self._lines
        with k.loop(end, first, self._lanes) as self.position:
            yield self._at + k.unravel(self.position, lines.views[0].shape[lines.kept :])

    def each(self) -> contextlib.AbstractContextManager[list[Val]]:
        """The coordinates of each element that falls to this thread."""
        return self._between(self._first, self._end)

    @contextlib.contextmanager
    def once(self) -> Iterator[list[Val]]:
        with self._k.when(self._is_real & self._lane.equals(0)):
            yield self._at

    def fold(self, start: Val, term: Callable[[list[Val]], Val], combine: Callable[[Val, Val], Val]) -> Val:
        """Combines the terms of the whole line, always in the same order, and tells every thread."""
        k, leap = self._k, self._lanes * _EXACT_RUN
        total, found = k.variable(start), k.shared(start.type, THREADS)
        with k.loop(self._end, self._first, leap) as first:
            run = k.variable(start)
            with self._between(first, k.min(first + leap, self._end)) as at:
                run.value = combine(run.value, term(at))
            total.value = combine(total.value, run.value)
        found[k.thread] = total.value
        k.barrier()
        half = k.variable(self._lanes >> 1)
        with k.while_(lambda: half.value > 0):
            with k.when(self._lane < half.value):
                total.value = combine(total.value, found[k.thread + half.value * self._pitch])
                found[k.thread] = total.value
            k.barrier()
            half.value >>= 1
        return found[k.thread - self._lane * self._pitch]

    def sum(self, term: Callable[[list[Val]], Val]) -> Val:
        return self.fold(self._k.lift(0, F32), term, operator.add)


def reduce(
    kind: ReduceKind, lines: Lines, term: Formula, divisor: Dim, parts: Dim = 1, part_stride: Dim = 0
) -> Kernel:
    """The views are the input, the result, and the other operands of `term`, whose values are reduced."""
    k = Builder(f"reduce_{kind}")
    x, result, *operands = (Elements(k, view) for view in lines.views)
    team, dtype = _Team(k, lines, 1, parts), result.view.dtype
    total = team.fold(
        formulas.literal(k, neutral_element(kind, dtype), dtype),
        lambda at: formulas.as_function(term)(*(source.at(at) for source in (x, *operands))),
        lambda a, b: formulas.operation(_COMBINE[kind], dtype, a, b),
    )
    with team.once() as at:
        value = elementary.divide(total, k.size(divisor).to(F32)) if kind == "mean" else total
        result[result.address(at) + team.part * k.size(part_stride)] = value
    return k.finish()


def arg_reduce(kind: str, lines: Lines, *, last: bool) -> Kernel:
    """Elements become words in the same order. The largest pair of a word and a position wins."""
    k = Builder(f"arg_{kind}")
    x, result = (Elements(k, view) for view in lines.views)
    team = _Team(k, lines, 1)

    def pair(at: list[Val]) -> Val:
        value = x.at(at)
        if value.type == F32:
            size = elementary.magnitude_bits(value)
            word = k.select(elementary.is_negative(value), -size, size)
        else:
            word = value ^ _SIGN if value.type == U32 else value.bits_as(U32)
        word = ~word if kind == "min" else word
        if value.type == F32:
            word = k.select(elementary.is_nan(value), _SIGN - 1, word)
        return k.pair(team.position if last else ~team.position, word)

    best = team.fold(k.lift(-(1 << 63), I64), pair, k.max).to(U32)
    with team.once() as at:
        result[result.address(at)] = (best if last else ~best).to(I64)
    return k.finish()


def softmax(lines: Lines, *, log: bool) -> Kernel:
    k = Builder("softmax")
    x, result = (Elements(k, view) for view in lines.views)
    team = _Team(k, lines, 3)
    peak = team.fold(k.lift(-math.inf, F32), x.at, elementary.maximum)
    total = team.sum(lambda at: elementary.exp(x.at(at) - peak))
    # A line with NaN or +inf in it, or with nothing but -inf, has no softmax.
    scale = k.select(elementary.is_finite(peak), elementary.log(total) if log else 1 / total, math.nan)
    with team.each() as at:
        shifted = x.at(at) - peak
        result[result.address(at)] = shifted - scale if log else elementary.exp(shifted) * scale
    return k.finish()


def normalize(lines: Lines, epsilon: float, epilogue: Formula, *, centered: bool) -> Kernel:
    """The views are the input, the result and the epilogue's operands."""
    k = Builder("normalize")
    x, result, *operands = (Elements(k, view) for view in lines.views)
    team, length = _Team(k, lines, 3 + formulas.loop_iterations(epilogue)), k.size(lines.length).to(F32)
    mean = elementary.divide(team.sum(x.at), length) if centered else k.lift(0, F32)

    def square(at: list[Val]) -> Val:
        deviation = x.at(at) - mean
        return deviation * deviation

    scale = elementary.divide(1, elementary.sqrt(team.sum(square) / length + k.number(epsilon, FLOAT32)))
    with team.each() as at:
        others = (operand.at(at) for operand in operands)
        result[result.address(at)] = formulas.as_function(epilogue)((x.at(at) - mean) * scale, *others)
    return k.finish()
