"""Kernels that work through their elements in order. Jobs divide only what is independent."""

from __future__ import annotations

import numpy as np

from tallow.ops.scans import Combine
from tallow.targets.cpu.codegen.builder import I64, Type, Val
from tallow.targets.cpu.codegen.formulas import extreme
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import each_unit

COLUMNS = 256  # In a unit of work.


def _combined(combine: Combine, a: Val, b: Val) -> Val:
    return a + b if combine == "add" else a * b if combine == "mul" else extreme(combine, a, b)


def _lanes(job: Job, dtype: np.dtype, single: bool) -> int:
    return 0 if single else 4 * job.isa.lanes // max(dtype.itemsize, 4)


class RunningTotals(Kernel):
    """Arguments: dense [outer, length, inner], result; length, inner; the grid [outer, parts of inner]."""

    dtype: np.dtype
    combine: Combine
    single: bool  # Whether `inner` is 1.

    def emit(self, job: Job) -> None:
        k, lanes = job.k, _lanes(job, self.dtype, self.single)
        source, result = job.address(Type.of(self.dtype)), job.address(Type.of(self.dtype))
        length, inner = job.sizes(2)
        with each_unit(job, 2) as (outer, part):

            def run_down(column: Val | int, mask: Val | None) -> None:
                first = outer * length * inner + column
                total = (source + first).load(lanes, mask)
                (result + first).store(total, mask)
                with k.loop(1, length, 1, [total]) as row:
                    at = first + row.index * inner
                    row.carried = [_combined(self.combine, row.carried[0], (source + at).load(lanes, mask))]
                    (result + at).store(row.carried[0], mask)

            if self.single:
                run_down(0, None)
            else:
                k.sweep(part * COLUMNS, k.min((part + 1) * COLUMNS, inner), lanes, run_down)


class UpdateRows(Kernel):
    """Arguments: dense rows, indices, dense updates; rows, indices, width; the grid [parts of the width]."""

    dtype: np.dtype
    combine: Combine | None
    single: bool  # Whether the width is 1.

    def emit(self, job: Job) -> None:
        k, item, lanes = job.k, Type.of(self.dtype), _lanes(job, self.dtype, self.single)
        result, indices, updates = job.address(item), job.address(I64), job.address(item)
        rows, count, width = job.sizes(3)
        with each_unit(job, 1) as (part,), k.loop(0, count) as each:
            given = indices[each.index]
            row = k.select(given < 0, given + rows, given)

            def update(column: Val | int, mask: Val | None) -> None:
                target, new = (
                    result + (row * width + column),
                    (updates + (each.index * width + column)).load(lanes, mask),
                )
                target.store(
                    _combined(self.combine, target.load(lanes, mask), new) if self.combine else new, mask
                )

            def update_part() -> None:
                if self.single:
                    update(0, None)
                else:
                    k.sweep(part * COLUMNS, k.min((part + 1) * COLUMNS, width), lanes, update)

            k.either(row.below(rows), update_part, lambda: job.report_bad_index(given, rows))
