"""Reductions, softmax and normalisation: several threads share each line and combine what they find."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tallow.ir import sizes
from tallow.ir.formula import Formula
from tallow.ir.memory import View
from tallow.ir.sizes import Dim, ceil_div, product
from tallow.ir.types import FLOAT32
from tallow.ops.reductions import ReduceKind, neutral_element
from tallow.passes import strides
from tallow.targets.wgpu.wgsl.builder import THREADS, Shader
from tallow.targets.wgpu.wgsl.formulas import literal, loop_turns, operation
from tallow.targets.wgpu.wgsl.tensors import Elements
from tallow.targets.wgpu.wgsl.types import PAIR, scalar_type

_COMBINE = {"sum": "add", "mean": "add", "prod": "mul", "max": "max", "min": "min"}
_SHORT_RUN, _LONG_RUN = 128, 4096  # Elements for one thread.


def _lanes(length: int, count: int, across: bool) -> int:
    """Threads for each line. Where lines lie side by side in memory, a workgroup takes up to 32 of them."""
    most = THREADS >> (min(count, 32) - 1).bit_length() if across and count else THREADS
    return min(most, 1 << max((length - 1).bit_length() - 2, 0))


def _parts(length: int, count: int, across: bool, busy_groups: int) -> int:
    lanes = _lanes(length, count, across)
    run, groups = -(-length // lanes), max(count * lanes // THREADS, 1)
    return max(min(run // _SHORT_RUN, 8 * busy_groups // groups), -(-run // _LONG_RUN), 1)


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

    def best_parts(self, busy_groups: int) -> Dim:
        """Into how many parts to cut each line, to keep the GPU busy and each thread's sum short."""
        return sizes.call(_parts, self.length, self.count, self.across, busy_groups)


class _Team:
    """The threads of one line, or of one part of it. Those without a line still reach every barrier."""

    def __init__(self, k: Shader, lines: Lines, passes: int, parts: Dim = 1) -> None:
        self._k, self._lines = k, lines
        span, items = ceil_div(lines.length, sizes.maximum(parts, 1)), lines.count * parts
        lanes = sizes.call(_lanes, span, lines.count, lines.across)
        k.groups, k.turns = ceil_div(items * lanes, THREADS), passes * (ceil_div(span, lanes) + 10)
        self._lanes, teams = k.size(lanes), k.size(THREADS // lanes)
        lane, team = f"thread % {self._lanes}", f"thread / {self._lanes}"
        if lines.across:
            lane, team = f"thread / {teams}", f"thread % {teams}"
        self._lane, self._pitch = k.let("lane", lane), teams if lines.across else "1u"
        item = k.let("item", f"group * {teams} + {team}")
        self.part, *self._at = k.unravel(item, [parts, lines.count])
        self._at = k.unravel(self._at[0], lines.views[0].shape[: lines.kept])
        self._is_real = k.let("real", f"{item} < {k.size(items)}")
        self._begin = k.let("begin", f"{self.part} * {k.size(span)}")
        end = f"min({self._begin} + {k.size(span)}, {k.size(lines.length)})"
        self._end = k.let("end", f"select(0u, {end}, {self._is_real})")
        self.position = ""

    @contextlib.contextmanager
    def each(self) -> Iterator[list[str]]:
        """The coordinates of each element that falls to this thread."""
        k, lines = self._k, self._lines
        with k.loop("position", self._end, f"{self._begin} + {self._lane}", self._lanes) as self.position:
            yield self._at + k.unravel(self.position, lines.views[0].shape[lines.kept :])

    @contextlib.contextmanager
    def once(self) -> Iterator[list[str]]:
        with self._k.block(f"if {self._is_real} & ({self._lane} == 0u)"):
            yield self._at

    def fold(
        self, type_: str, start: str, term: Callable[[list[str]], str], combine: Callable[..., str]
    ) -> str:
        """Combines the terms of the whole line, always in the same order, and tells every thread."""
        k = self._k
        total, found = k.var("total", start), k.shared("found", type_, THREADS)
        with self.each() as at:
            k.line(f"{total} = {combine(total, k.let('term', term(at)))};")
        k.line(f"{found}[thread] = {total};")
        k.barrier()
        with k.block(f"for (var half = {self._lanes} >> 1u; half > 0u; half >>= 1u)"):
            with k.block(f"if {self._lane} < half"):
                other = k.let("other", f"{found}[thread + half * {self._pitch}]")
                k.line(f"{total} = {combine(total, other)};")
                k.line(f"{found}[thread] = {total};")
            k.barrier()
        return k.let("whole", f"{found}[thread - {self._lane} * {self._pitch}]")

    def sum(self, term: Callable[[list[str]], str]) -> str:
        return self.fold("f32", "0.0", term, "{} + {}".format)


def _reader(k: Shader, view: View) -> Callable[[list[str]], str]:
    elements = Elements(k, view)
    return lambda at: elements[elements.address(at)]


def reduce(
    kind: ReduceKind, lines: Lines, term: Formula, divisor: Dim, parts: Dim = 1, part_stride: Dim = 0
) -> Shader:
    """The views are the input, the result, and the other operands of `term`, whose values are reduced."""
    k = Shader(f"reduce_{kind}")
    x, result, *operands = lines.views
    team, dtype, formula = _Team(k, lines, 1, parts), result.dtype, k.formula(term)
    readers = [_reader(k, view) for view in (x, *operands)]
    total = team.fold(
        scalar_type(dtype),
        literal(neutral_element(kind, dtype), dtype),
        lambda at: f"{formula}({', '.join(read(at) for read in readers)})",
        lambda a, b: operation(_COMBINE[kind], dtype, a, b),
    )
    target = Elements(k, result, written=True)
    with team.once() as at:
        value = f"f_div({total}, f32({k.size(divisor)}))" if kind == "mean" else total
        k.line(f"{target[f'{target.address(at)} + {team.part} * {k.size(part_stride)}']} = {value};")
    return k


def arg_reduce(kind: str, lines: Lines, *, last: bool) -> Shader:
    """Elements become words in the same order. The largest pair of a word and a position wins."""
    k = Shader(f"arg_{kind}")
    x, result = lines.views
    team, read = _Team(k, lines, 1), _reader(k, x)
    flip_value, flip_position = "~" * (kind == "min"), "~" * (not last)

    def pair(at: list[str]) -> str:
        value = k.let("x", read(at))
        word = f"bitcast<u32>({value})" if x.dtype.kind == "i" else f"({value} ^ 0x80000000u)"
        if x.dtype.kind == "f":
            size = f"magnitude_bits({value})"
            word = f"select({size}, 0u - {size}, sign_bit({value}) != 0u)"
            word = f"select({flip_value}{word}, 0x7fffffffu, is_nan({value}))"
        else:
            word = flip_value + word
        return f"vec2({flip_position}{team.position}, {word})"

    best = team.fold(PAIR, "vec2(0u, 0x80000000u)", pair, "select({0}, {1}, l_less({0}, {1}))".format)
    target = Elements(k, result, written=True)
    with team.once() as at:
        k.line(f"{target[target.address(at)]} = vec2({flip_position}{best}.x, 0u);")
    return k


def softmax(lines: Lines, *, log: bool) -> Shader:
    k = Shader("softmax")
    x, result = lines.views
    team, read, target = _Team(k, lines, 3), _reader(k, x), Elements(k, result, written=True)
    peak = team.fold("f32", "minus_infinity()", read, "f_max({}, {})".format)
    total = team.sum(lambda at: f"f_exp({read(at)} - {peak})")
    # A line with NaN or +inf in it, or with nothing but -inf, has no softmax.
    scale = f"f_log({total})" if log else f"1.0 / {total}"
    scale = k.let("scale", f"select(not_a_number(), {scale}, is_finite({peak}))")
    with team.each() as at:
        shifted = f"({read(at)} - {peak})"
        value = f"{shifted} - {scale}" if log else f"f_exp{shifted} * {scale}"
        k.line(f"{target[target.address(at)]} = {value};")
    return k


def normalize(lines: Lines, epsilon: float, epilogue: Formula, *, centered: bool) -> Shader:
    """The views are the input, the result and the epilogue's operands."""
    k = Shader("normalize")
    x, result, *operands = lines.views
    team = _Team(k, lines, 3 + loop_turns(epilogue))
    read, target = _reader(k, x), Elements(k, result, written=True)
    length = k.let("length", f"f32({k.size(lines.length)})")
    mean = k.let("mean", f"f_div({team.sum(read)}, {length})") if centered else "0.0"

    def square(at: list[str]) -> str:
        deviation = k.let("deviation", f"{read(at)} - {mean}")
        return f"{deviation} * {deviation}"

    variance = f"{team.sum(square)} / {length} + {k.number(epsilon, FLOAT32)}"
    scale, formula = k.let("scale", f"f_div(1.0, f_sqrt({variance}))"), k.formula(epilogue)
    readers = [_reader(k, view) for view in operands]
    with team.each() as at:
        arguments = [f"({read(at)} - {mean}) * {scale}", *(other(at) for other in readers)]
        k.line(f"{target[target.address(at)]} = {formula}({', '.join(arguments)});")
    return k
