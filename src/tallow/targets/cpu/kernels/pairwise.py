"""Squared distances or products of rows and columns, summed in float64."""

from __future__ import annotations

import numpy as np

from tallow.ops.pairwise import Measure
from tallow.targets.cpu.codegen.builder import F64, Type, Val
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import each_unit, grid_parameters
from tallow.targets.cpu.parameters import Address, Parameters, named_sizes

ROWS, COLUMNS = 8, 64  # In a unit of work.


class PairSums(Kernel):
    """Of dense [rows, depth] and [depth, columns]."""

    dtype: np.dtype
    measure: Measure

    def parameters(self) -> Parameters:
        return {
            **dict.fromkeys(("left", "right", "result"), Address(Type.of(self.dtype))),
            **named_sizes("rows", "depth", "columns"),
            "grid": grid_parameters(2),  # Parts of the columns, and of the rows.
        }

    def emit(self, job: Job) -> None:
        k, lanes, given = job.k, job.isa.lanes, job.arguments
        a, b, result = given.left, given.right, given.result
        rows, depth, columns = given.rows, given.depth, given.columns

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

        with each_unit(job) as (part, band):
            first, span = band * ROWS, (part * COLUMNS, k.min((part + 1) * COLUMNS, columns), lanes)

            def whole() -> None:
                height = min(job.isa.registers // 4, ROWS)  # A row's sums take two registers.
                with k.loop(first, first + ROWS, height) as row:
                    k.sweep(*span, lambda column, mask: block(row.index, height, column, mask))

            def row_by_row() -> None:
                with k.loop(first, rows) as row:
                    k.sweep(*span, lambda column, mask: block(row.index, 1, column, mask))

            k.either(first + ROWS <= rows, whole, row_by_row)

    def _added(self, total: Val, x: Val, y: Val) -> Val:
        if self.measure == "squared distance":
            x = y = x - y
        return total.k.fma(x, y, total)
