"""Kernels that go along one axis more than once: reductions, softmax and normalisation.

Each is written once against `Line`, and serves when that axis is dense in memory, when another is, and
when it is too short for vectors.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal

import numpy as np

from tallow.ops.reductions import ReduceKind, neutral_element
from tallow.targets.cpu.codegen.builder import F32, F64, I32, I64, Operand, Type, Val
from tallow.targets.cpu.codegen.formulas import elementary, extreme
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.operands import Epilogue, Output, Strided, each_unit, grid_parameters
from tallow.targets.cpu.kernels.transposes import each_tile, spaced, transpose_tile
from tallow.targets.cpu.parameters import Address, Parameters, named_sizes

Combine = Callable[[Val, Val], Val]
Direction = Literal["along", "across", "turned"]
_RUN = 64  # Vectors that are summed in their own precision before the sum is added to a wider one.


class Line:
    """What is reduced: one dense line, or (`across`) a vector's worth of strided lines side by side."""

    def __init__(
        self, job: Job, across: bool, outer: list[Val], length: Val, columns: Val, column: Val
    ) -> None:
        self.k, self.lanes, self.across = job.k, job.isa.lanes, across
        self.outer, self.length, self.column = outer, length, column
        self.side_mask = job.k.first_lanes(columns - column, self.lanes) if across else None

    def start(self, tensor: Strided) -> Callable[[Val], Val]:
        """A function from a position along the line to its address in `tensor`."""
        first = tensor.at(*self.outer) + self.column
        return (lambda at: first + at * tensor.strides[-1]) if self.across else (lambda at: first + at)

    def each(
        self, body: Callable, carried: list[Val], start: Operand = 0, stop: Val | None = None
    ) -> list[Val]:
        """`body(position, mask, *carried)` for each vector."""
        stop = self.length if stop is None else stop
        if not self.across:
            return self.k.sweep(start, stop, self.lanes, body, carried)
        with self.k.loop(start, stop, 1, carried) as step:
            step.carried = body(step.index, self.side_mask, *step.carried) or []
        return step.carried

    def _partials(self, term: Callable, combine: Combine, neutral: Val, *span: Val) -> Val:
        def body(at: Val, mask: Val | None, total: Val) -> list[Val]:
            combined = combine(term(at, mask), total)  # So `extreme` tests the term, not the total.
            return [combined if mask is None or self.across else self.k.select(mask, combined, total)]

        return self.each(body, [neutral], *span)[0]

    def gathered(self, partials: Val, combine: Combine) -> Val:
        """Each line's result in every lane that belongs to that line."""
        return partials if self.across else self.k.splat(self.k.fold_lanes(partials, combine), self.lanes)

    def fold(self, term: Callable, combine: Combine, neutral: float, type_: Type) -> Val:
        return self.gathered(
            self._partials(term, combine, self.k.lift(neutral, type_.times(self.lanes))), combine
        )

    def sum(self, term: Callable, type_: Type) -> Val:
        """In float64, so that a long line loses nothing."""
        k, run = self.k, _RUN if self.across else _RUN * self.lanes
        with k.loop(0, self.length, run, [k.lift(0, F64.times(self.lanes))]) as part:
            span = part.index, k.min(part.index + run, self.length)
            partials = self._partials(term, operator.add, k.lift(0, type_.times(self.lanes)), *span)
            part.carried = [part.carried[0] + partials.to(F64)]
        return self.gathered(part.carried[0], operator.add)

    def mean(self, term: Callable, type_: Type) -> Val:
        if self.across:
            return (self.sum(term, type_) / self.length.to(F64)).to(type_)
        return self.k.splat((self.sum(term, type_)[0] / self.length.to(F64)).to(type_), self.lanes)

    def write_result(self, tensor: Strided, value: Val) -> None:
        target = tensor.at(*self.outer) + self.column
        target.store(value if self.across else value[0], self.side_mask)

    def finish(self, tensor: Strided) -> None:
        """Ends the writing of whole lines to `start(tensor)`."""


class TurnedLines(Line):
    """A vector's worth of short dense lines, which are transposed into scratch to lie side by side.

    They start at the last of the `outer` indices. All tensors share that scratch, so work is done in place.
    """

    def __init__(self, job: Job, outer: list[Val], length: Val, source: Strided) -> None:
        self.k, self.lanes, self.across, self.side_mask = job.k, job.isa.lanes, True, None
        self.outer, self.length, self.scratch = outer, length, job.scratch.pointing_to(source.start.pointee)
        self._each_tile(source, transpose_tile)

    def _each_tile(self, tensor: Strided, body: Callable[[list[Val], list[Val]], None]) -> None:
        first, step, lanes = tensor.at(*self.outer), tensor.strides[-1], self.lanes

        def tile(at: Val, size: int) -> None:
            body(spaced(first + at, step, lanes), spaced(self.scratch + at * lanes, lanes, size))

        each_tile(0, self.length, lanes, tile)

    def start(self, tensor: Strided) -> Callable[[Val], Val]:
        return lambda at: self.scratch + at * self.lanes

    def write_result(self, tensor: Strided, value: Val) -> None:
        first, step = tensor.at(*self.outer), tensor.strides[-1]

        def lane_by_lane() -> None:
            with self.k.loop(0, self.lanes) as lane:
                first[lane.index * step] = value[lane.index]

        self.k.either(step.equals(1), lambda: first.store(value), lane_by_lane)

    def finish(self, tensor: Strided) -> None:
        self._each_tile(tensor, lambda lines, turned: transpose_tile(turned, lines))


class LineKernel(Kernel):
    """Tensors are `Strided` over [*outer, the axis], with a last dense axis of columns if they run "across".

    If they are "turned", the last outer axis has `columns` lines, at least a vector's worth.
    """

    dtype: np.dtype
    outer: int
    direction: Direction  # Of the vectors.

    @property
    def across(self) -> bool:
        return self.direction == "across"

    @property
    def type(self) -> Type:
        return Type.of(self.dtype)

    @property
    def rank(self) -> int:
        return self.outer + self.across

    def parameters(self) -> Parameters:
        return {
            "source": Strided.parameters(self.rank, self.type),
            **self.result_parameters(),
            **named_sizes("length", "columns"),
            "grid": grid_parameters(self.outer + 1),  # The outer axes, and vectors of columns.
        }

    def result_parameters(self) -> Parameters:
        return {"result": Strided.parameters(self.rank, self.type)}

    @contextmanager
    def lines(self, job: Job, source: Strided) -> Iterator[tuple[Line, Callable[[Val, Val | None], Val]]]:
        """Each line, with a function that loads the input at a position on it."""
        length, columns = job.arguments.length, job.arguments.columns
        with each_unit(job) as (*outer, group):
            first = group * job.isa.lanes
            if self.direction == "turned":
                outer[-1] = job.k.min(first, columns - job.isa.lanes)  # The last group overlaps another.
                line: Line = TurnedLines(job, outer, length, source)
            else:
                line = Line(job, self.across, outer, length, columns, first)
            address = line.start(source)
            yield line, lambda at, mask: address(at).load(job.isa.lanes, mask)


class ReduceLines(LineKernel):
    kind: ReduceKind

    def emit(self, job: Job) -> None:
        source, result = Strided(job.arguments.source), Strided(job.arguments.result)
        with self.lines(job, source) as (line, load):
            if self.dtype.kind == "f" and self.kind in ("sum", "mean"):
                value = (line.sum if self.kind == "sum" else line.mean)(load, self.type).to(self.type)
            elif self.kind == "mean":
                wide = Type(self.type.kind, 64)
                total = line.fold(lambda at, mask: load(at, mask).to(wide), operator.add, 0, wide)
                value = (total / job.k.max(line.length, 1)).to(self.type)
            else:
                combines = {"sum": operator.add, "prod": operator.mul}
                combine = combines.get(self.kind) or partial(extreme, self.kind)
                value = line.fold(load, combine, neutral_element(self.kind, self.dtype), self.type)
            line.write_result(result, value)


class AverageBytes(LineKernel):
    is_ragged: bool  # Whether columns may end in part of a vector. Masks of bytes are slow without AVX-512.

    def result_parameters(self) -> Parameters:
        return {"result": Strided.parameters(self.rank)}

    def emit(self, job: Job) -> None:
        source, result = Strided(job.arguments.source), Strided(job.arguments.result)
        with self.lines(job, source) as (line, load):
            line.side_mask = line.side_mask if self.is_ragged else None
            total = line.sum(lambda at, mask: load(at, mask).to(I32), I32)
            line.write_result(result, (total / line.length.to(F64)).to(F32))


class ArgReduceLines(LineKernel):
    kind: ReduceKind
    last: bool

    def result_parameters(self) -> Parameters:
        return {"result": Strided.parameters(self.rank, I64)}

    def emit(self, job: Job) -> None:
        k, lanes = job.k, job.isa.lanes
        source, result = Strided(job.arguments.source), Strided(job.arguments.result)
        with self.lines(job, source) as (line, load):
            best = line.fold(
                load, partial(extreme, self.kind), neutral_element(self.kind, self.dtype), self.type
            )
            nowhere = -1 if self.last else 1 << 62

            def position(at: Val, mask: Val | None) -> Val:
                x, lane = load(at, mask), k.vector([0] * lanes if line.across else range(lanes), I64)
                return k.select(x.equals(best) | x.differs(x), lane + at, nowhere)

            line.write_result(result, line.fold(position, k.max if self.last else k.min, nowhere, I64))


class SoftmaxLines(LineKernel):
    log: bool

    def emit(self, job: Job) -> None:
        k, lanes = job.k, job.isa.lanes
        source, result = Strided(job.arguments.source), Strided(job.arguments.result)
        with self.lines(job, source) as (line, load):
            target = line.start(result)
            # A NaN that this maximum misses still reaches the sum.
            largest = line.fold(load, k.max, -math.inf, self.type)

            def exponential(at: Val, mask: Val | None) -> Val:
                value = elementary("exp", load(at, mask) - largest)
                if not self.log:
                    target(at).store(value, mask)
                return value

            total = line.sum(exponential, self.type).to(self.type)
            if self.log:
                shift = elementary("log", total)
                line.each(lambda at, mask: target(at).store(load(at, mask) - largest - shift, mask), [])
            else:
                scale = 1 / total
                line.each(lambda at, mask: target(at).store(target(at).load(lanes, mask) * scale, mask), [])
            line.finish(result)


class NormalizeLines(LineKernel):
    centered: bool
    epilogue: Epilogue

    def result_parameters(self) -> Parameters:
        return {"output": Output.parameters(self.epilogue, self.rank), "epsilon": Address()}

    def emit(self, job: Job) -> None:
        k, a = job.k, job.arguments
        source, output, epsilon = Strided(a.source), Output(job, self.epilogue), a.epsilon
        with self.lines(job, source) as (line, load):
            # In float32 a constant line's mean is off by some ulps, which a small epsilon magnifies.
            mean = line.mean(lambda at, mask: load(at, mask).to(F64), F64).to(F32) if self.centered else None

            def deviation(at: Val, mask: Val | None) -> Val:
                return load(at, mask) if mean is None else load(at, mask) - mean

            variance = line.mean(lambda at, mask: (d := deviation(at, mask)) * d, F32)
            scale, row = 1 / k.intrinsic("sqrt", variance + epsilon.load()), output.row(*line.outer)

            def write(at: Val, mask: Val | None) -> None:
                place = (output.moved(row, at), line.column) if self.across else (row, at)
                output.write(deviation(at, mask) * scale, *place, mask)

            line.each(write, [])


class NormalizeRows(NormalizeLines):
    """Short dense lines, `TOGETHER` at a time, which share the sums across lanes, the divisions and the root.

    The grid's last axis counts such groups along the last outer axis, whose size is `columns`.
    """

    TOGETHER = 8
    MAX_LENGTH = 512  # Such a group stays in L1, and its squares need no float64.

    def emit(self, job: Job) -> None:
        k, a, lanes, together = job.k, job.arguments, job.isa.lanes, self.TOGETHER
        source, output, half = Strided(a.source), Output(job, self.epilogue), lanes // 2
        partials, means = job.scratch.pointing_to(F64), job.scratch + together * lanes
        scales = means + together
        with each_unit(job) as (*outer, _, group):
            first = group * together
            count = k.min(a.columns - first, together)

            def deviations(line: Val, mean: Val | None) -> Callable[[Val, Val | None], Val]:
                start = source.at(*outer, first + line)
                if mean is None:
                    return lambda at, mask: (start + at).load(lanes, mask)
                return lambda at, mask: (start + at).load(lanes, mask) - mean

            def average(term: Callable[[Val], Val], type_: Type, *, centered: bool) -> list[Val]:
                with k.loop(0, count, nonempty=True) as line:
                    load = deviations(line.index, means[line.index] if centered else None)

                    def add(at: Val, mask: Val | None, total: Val) -> list[Val]:
                        x = term(load(at, mask))
                        return [total + (x if mask is None else k.select(mask, x, 0.0))]

                    (total,) = k.sweep(0, a.length, lanes, add, [k.lift(0, type_.times(lanes))])
                    low, high = (k.shuffle(total, total, range(at, at + half)) for at in (0, half))
                    (partials + line.index * half).store((low + high).to(F64))
                rows = [(partials + i * half).load(half) for i in range(together)]
                sums = [block.sum_each(rows[at : at + half]) for at in range(0, together, half)]
                return [(each / a.length.to(F64)).to(F32) for each in sums]

            if self.centered:
                for i, mean in enumerate(average(lambda x: x.to(F64), F64, centered=False)):
                    (means + i * half).store(mean)
            for i, variance in enumerate(average(lambda x: x * x, F32, centered=self.centered)):
                (scales + i * half).store(1 / k.intrinsic("sqrt", variance + a.epsilon.load()))
            with k.loop(0, count, nonempty=True) as line:
                load = deviations(line.index, means[line.index] if self.centered else None)
                scale, row = scales[line.index], output.row(*outer, first + line.index)
                k.sweep(
                    0, a.length, lanes, lambda at, mask: output.write(load(at, mask) * scale, row, at, mask)
                )
