"""Squared distances or products of rows and columns, summed in float64."""

from __future__ import annotations

import numpy as np

from tallow.ops.pairwise import Measure
from tallow.targets.cpu.codegen.builder import F64, Type, Val
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import each_unit

ROWS, COLUMNS = 8, 64  # In a unit of work.


class PairSums(Kernel):
    """Arguments: dense [m, k], [k, n] and result; m, k, n; the grid [parts of n, parts of m]."""

    dtype: np.dtype
    measure: Measure

    def emit(self, job: Job) -> None:
        k, lanes = job.k, job.isa.lanes // 2
        a, b, result = (job.address(Type.of(self.dtype)) for _ in range(3))
        rows, depth, columns = job.sizes(3)

        def block(row: Val, count: int, column: Val, mask: Val | None) -> None:
            starts = [a + (row + offset) * depth for offset in range(count)]
            with k.loop(0, depth, 1, [k.lift(0, F64.times(lanes))] * count) as step:
                y = (b + (step.index * columns + column)).load(lanes, mask).to(F64)
                step.carried = [
                    self._added(total, k.splat(start[step.index].to(F64), lanes), y)
                    for start, total in zip(starts, step.carried, strict=True)
                ]
            for offset, total in enumerate(step.carried):
                (result + ((row + offset) * columns + column)).store(total.to(result.pointee), mask)

        with each_unit(job, 2) as (part, band):
            first, span = band * ROWS, (part * COLUMNS, k.min((part + 1) * COLUMNS, columns), lanes)

            def whole() -> None:
                k.sweep(*span, lambda column, mask: block(first, ROWS, column, mask))

            def row_by_row() -> None:
                with k.loop(first, rows) as row:
                    k.sweep(*span, lambda column, mask: block(row.index, 1, column, mask))

            k.either(first + ROWS <= rows, whole, row_by_row)

    def _added(self, total: Val, x: Val, y: Val) -> Val:
        if self.measure == "squared distance":
            x = y = x - y
        return total.k.fma(x, y, total)
