"""Kernels that work through their elements in order. Jobs divide only what is independent."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from tallow.ir.sizes import Dim, minimum
from tallow.ops.scans import Combine, drifts
from tallow.targets.cpu.codegen.builder import F32, F64, I32, I64, Type, Val
from tallow.targets.cpu.codegen.formulas import extreme
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import each_unit, grid_parameters
from tallow.targets.cpu.kernels.summation import MAX_RUN
from tallow.targets.cpu.parameters import SIZE, Address, Parameters, named_sizes

COLUMNS = 256  # In a unit of work.


def _combined(combine: Combine, a: Val, b: Val) -> Val:
    return a + b if combine == "add" else a * b if combine == "mul" else extreme(combine, a, b)


def _lanes(job: Job, dtype: np.dtype, single: bool) -> int:
    return 0 if single else 4 * job.isa.lanes // max(dtype.itemsize, 4)


class RunningTotals(Kernel):
    """Along the middle axis of a dense [outer, length, inner]."""

    dtype: np.dtype
    combine: Combine
    single: bool  # Whether `inner` is 1.

    def parameters(self) -> Parameters:
        item = Address(Type.of(self.dtype))
        grid = grid_parameters(2)  # Outer, and parts of inner.
        return {"source": item, "result": item, "length": SIZE, "inner": SIZE, "grid": grid}

    def emit(self, job: Job) -> None:
        k, lanes, a = job.k, _lanes(job, self.dtype, self.single), job.arguments
        source, result, length, inner = a.source, a.result, a.length, a.inner
        with each_unit(job) as (outer, part):

            def run_down(running: Type, column: Val | int, mask: Val | None) -> None:
                first = outer * length * inner + column
                total = (source + first).load(lanes, mask)
                (result + first).store(total, mask)
                with k.loop(1, length, 1, [total.to(running)]) as row:
                    at = first + row.index * inner
                    x = (source + at).load(lanes, mask).to(running)
                    row.carried = [_combined(self.combine, row.carried[0], x)]
                    (result + at).store(row.carried[0].to(result.pointee), mask)

            def run_part(running: Type) -> None:
                if self.single:
                    run_down(running, 0, None)
                else:
                    k.sweep(
                        part * COLUMNS, k.min((part + 1) * COLUMNS, inner), lanes, partial(run_down, running)
                    )

            if drifts(self.combine, self.dtype):
                k.either(length > MAX_RUN, lambda: run_part(F64), lambda: run_part(F32))
            else:
                run_part(result.pointee)


class UpdateRows(Kernel):
    """Combines a dense [count, width] into the rows that it names of a dense [rows, width]."""

    dtype: np.dtype
    combine: Combine | None
    single: bool  # Whether the width is 1.
    carries: bool = False  # Whether rows that receive many terms are added up in float64.

    def parameters(self) -> Parameters:
        item = Address(Type.of(self.dtype))
        return {
            "result": item,
            "indices": Address(I64),
            "updates": item,
            **named_sizes("rows", "count", "width"),
            "grid": grid_parameters(1),  # Parts of the width.
        }

    def emit(self, job: Job) -> None:
        k, lanes, a = job.k, _lanes(job, self.dtype, self.single), job.arguments
        result, indices, updates = a.result, a.indices, a.updates
        rows, count, width = a.rows, a.count, a.width
        with each_unit(job) as (part,):
            start, stop = part * COLUMNS, k.min((part + 1) * COLUMNS, width)
            carries = Carries(job, result + start, rows, width, stop - start) if self.carries else None

            def update(column: Val | int, mask: Val | None) -> None:
                target = result + (column + (row if self.single else row * width))
                new = (updates + (column + (each.index if self.single else each.index * width))).load(
                    lanes, mask
                )
                target.store(
                    _combined(self.combine, target.load(lanes, mask), new) if self.combine else new, mask
                )

            def update_part() -> None:
                if self.single:
                    update(0, None)
                else:
                    k.sweep(start, stop, lanes, update)
                if carries:
                    carries.count_term(row)

            with k.loop(0, count) as each:
                given = indices[each.index]
                row = k.select(given < 0, given + rows, given)
                k.either(row.below(rows), update_part, lambda: job.report_bad_index(given, rows))
            if carries:
                carries.finish()


class AddRuns(Kernel):
    """Adds the runs of a dense [planes, runs, length] into a dense [planes, size], which it first clears."""

    dtype: np.dtype

    def parameters(self) -> Parameters:
        item = Address(Type.of(self.dtype))
        tensors = {"source": item, "starts": Address(I64), "result": item}
        return {**tensors, **named_sizes("runs", "length", "size"), "grid": grid_parameters(1)}

    def emit(self, job: Job) -> None:
        k, lanes, a = job.k, _lanes(job, self.dtype, False), job.arguments
        starts, runs, length, size = a.starts, a.runs, a.length, a.size
        zeros = k.lift(0, Type.of(self.dtype).times(lanes))

        def add(at: Val, mask: Val | None) -> None:
            target = line + (start + at)
            target.store(target.load(lanes, mask) + (source + at).load(lanes, mask), mask)

        def add_whole_vectors() -> None:
            """The last overlaps another. A masked store would hold up the load of the next run."""
            target = line + (start + length - lanes)
            last = target.load(lanes) + (source + (length - lanes)).load(lanes)
            with k.loop(0, length - lanes, lanes) as each:
                add(each.index, None)
            target.store(last)

        with each_unit(job) as (plane,):
            line, first = a.result + plane * size, a.source + plane * runs * length
            k.sweep(0, size, lanes, lambda at, mask: (line + at).store(zeros, mask))
            with k.loop(0, runs) as run:
                start, source = starts[run.index], first + run.index * length
                k.either(
                    (start >= 0) & (start <= size - length),
                    lambda: k.either(
                        length < lanes,
                        lambda: add(k.lift(0), k.first_lanes(length, lanes)),
                        add_whole_vectors,
                    ),
                    lambda: job.report_bad_index(start + length - 1, size),
                )


class Carries:
    """Counts the terms that each row receives, and moves its sum into float64 after every run of them.

    A row's counter holds the terms of its present run and, above them, the number of its slot, from 1. A
    slot is the row's index followed by its columns in float64.
    """

    RUN = MAX_RUN // 2
    MAX_SLOTS = 2**31 // RUN - 1

    @classmethod
    def scratch_bytes(cls, rows: Dim, count: Dim, width: Dim) -> Dim:
        return 4 * rows + 136 + 8 * minimum(count // cls.RUN, rows) * (minimum(width, COLUMNS) + 1)

    def __init__(self, job: Job, result: Val, rows: Val, width: Val, columns: Val) -> None:
        self.k, self.lanes = job.k, job.isa.lanes
        self.result, self.width, self.columns = result, width, columns
        self.used = job.scratch.pointing_to(I64)
        self.counters = (job.scratch + 16).pointing_to(I32)
        self.slots = (self.counters + ((rows + 15) & -16)).pointing_to(I64)
        self.used.store(0)
        with self.k.loop(0, rows, self.lanes) as row:
            (self.counters + row.index).store(self.k.lift(0, I32.times(self.lanes)))

    def _each_column(self, slot: Val, body: Callable[[Val, Val], None]) -> None:
        """`body` gets the addresses of the float32 and the float64."""
        row, wide = self.result + slot.load() * self.width, (slot + 1).pointing_to(F64)
        with self.k.loop(0, self.columns) as column:
            body(row + column.index, wide + column.index)

    def count_term(self, row: Val) -> None:
        k, counter = self.k, self.counters + row
        counter.store(count := counter.load() + 1)
        with k.when((count & (self.RUN - 1)).equals(0)):
            number, used = (count // self.RUN).to(I64) - 1, self.used.load()
            is_new = number.equals(0)
            number = k.select(is_new, used + 1, number)

            def carry(narrow: Val, wide: Val) -> None:
                wide.store(k.select(is_new, 0.0, wide.load()) + narrow.load().to(F64))
                narrow.store(0.0)

            counter.store(0)
            with k.when(number <= self.MAX_SLOTS):
                counter.store((number * self.RUN).to(I32))
                self.used.store(k.max(used, number))
                (slot := self.slots + (number - 1) * (self.columns + 1)).store(row)
                self._each_column(slot, carry)

    def finish(self) -> None:
        with self.k.loop(0, self.used.load()) as each:
            self._each_column(
                self.slots + each.index * (self.columns + 1),
                lambda narrow, wide: narrow.store((wide.load() + narrow.load().to(F64)).to(F32)),
            )
