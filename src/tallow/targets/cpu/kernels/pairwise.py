"""Squared distances or products of rows and columns, summed in float64 or in short runs of float32."""

from __future__ import annotations

import itertools

import numpy as np

from tallow.ops.pairwise import Measure
from tallow.targets.cpu.codegen.builder import F32, F64, Operand, Type, Val
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import each_unit, grid_parameters
from tallow.targets.cpu.kernels.summation import Summation
from tallow.targets.cpu.parameters import Address, Parameters, named_sizes

ROWS, COLUMNS = 8, 64  # In a unit of work.
_RUNS = Summation(32, wide=True)


class PairSums(Kernel):
    """Of dense [rows, depth] and [depth, columns]."""

    dtype: np.dtype
    measure: Measure
    wide: bool  # Whether every term is computed in float64.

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

        real = F64 if self.wide else F32

        def block(row: Val, count: int, column: Val, masks: list[Val | None]) -> None:
            starts = [a + (row + offset) * depth for offset in range(count)]

            def add_steps(start: Operand, stop: Val, totals: list[Val]) -> list[Val]:
                with k.loop(start, stop, 1, totals) as step:
                    line = b + (step.index * columns + column)
                    ys = [(line + j * lanes).load(lanes, mask).to(real) for j, mask in enumerate(masks)]
                    xs = (k.splat(each[step.index].to(real), lanes) for each in starts)
                    pairs = zip(step.carried, itertools.product(xs, ys), strict=True)
                    step.carried = [self._added(total, *pair) for total, pair in pairs]
                return step.carried

            zeros = [k.lift(0, real.times(lanes))] * (count * len(masks))
            totals = (Summation() if self.wide else _RUNS).add_up(depth, add_steps, zeros)
            for total, (offset, j) in zip(totals, np.ndindex(count, len(masks)), strict=True):
                place = result + ((row + offset) * columns + column + j * lanes)
                place.store(total.to(result.pointee), masks[j])

        with each_unit(job) as (part, band):
            first, left, right = band * ROWS, part * COLUMNS, k.min((part + 1) * COLUMNS, columns)

            def whole() -> None:
                height = min(job.isa.registers // 4, ROWS)  # A row's sums take two registers.
                with k.loop(first, first + ROWS, height) as row:
                    k.sweep(left, right, lanes, lambda column, mask: block(row.index, height, column, [mask]))

            def row_by_row() -> None:
                rest = right - (right - left) % (4 * lanes)
                with k.loop(first, rows) as row:
                    with k.loop(left, rest, 4 * lanes) as each:
                        block(row.index, 1, each.index, [None] * 4)
                    k.sweep(rest, right, lanes, lambda column, mask: block(row.index, 1, column, [mask]))

            k.either(first + ROWS <= rows, whole, row_by_row)

    def _added(self, total: Val, x: Val, y: Val) -> Val:
        if self.measure == "squared distance":
            x = y = x - y
        return total.k.fma(x, y, total)
