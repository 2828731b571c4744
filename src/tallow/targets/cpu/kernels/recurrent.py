"""Recurrent cells. A job takes a few sequences of one direction through all of their steps."""

from __future__ import annotations

from tallow.ir.formula import Formula
from tallow.ops.recurrent import GATES, Recurrence
from tallow.targets.cpu.codegen.builder import F32, I32, I64, Val
from tallow.targets.cpu.codegen.formulas import render
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.covering import cover
from tallow.targets.cpu.kernels.operands import Strided, each_unit, grid_parameters
from tallow.targets.cpu.parameters import SIZE, Parameters, named_sizes


class Recur(Kernel):
    """Scratch holds a line for each sequence: its states, its reset state, and its products."""

    op: Recurrence
    extras: int
    rows: int
    vectors: int

    def parameters(self) -> Parameters:
        states = [Strided.parameters(2)] * self.op.states  # Over [direction, batch].
        return {
            **named_sizes("time", "batch", "hidden"),
            "line": SIZE,  # Its floats.
            "tile": SIZE,  # Its sequences, at most `rows`.
            "reverse": SIZE,  # Whether the first direction is reversed.
            "gates": Strided.parameters(3),  # These two are over [direction, batch, time].
            "result": Strided.parameters(3),
            "extras": Strided.parameters(2),  # Over [direction, count].
            "first": states,
            "last": states,
            "panels": [Strided.parameters(1)] * (2 if self.op.cell == "gru" else 1),  # Over [direction].
            "lengths": Strided.parameters(1, I32) if self.op.ragged else None,
            "grid": grid_parameters(2),  # Directions, and tiles of the batch.
        }

    def emit(self, job: Job) -> None:
        _Emitter(self, job).emit()


class _Emitter:
    def __init__(self, spec: Recur, job: Job) -> None:
        self.spec, self.op, self.job, self.k, self.lanes = spec, spec.op, job, job.k, job.isa.lanes
        a = job.arguments
        self.time, self.batch, self.hidden = a.time, a.batch, a.hidden
        self.line, self.tile, self.reverse = a.line, a.tile, a.reverse
        self.gates, self.result, self.extras = Strided(a.gates), Strided(a.result), Strided(a.extras)
        self.first, self.last, self.panels = (list(map(Strided, x)) for x in (a.first, a.last, a.panels))
        self.lengths = Strided(a.lengths) if self.op.ragged else None
        padded = (self.hidden + 15) & -16
        self.states = [job.scratch + padded * i for i in range(self.op.states)]
        self.reset, self.products = job.scratch + padded * 2, job.scratch + padded * 3

    def emit(self) -> None:
        k, hidden = self.k, self.hidden
        with each_unit(self.job) as (self.direction, tile):
            self.top = tile * self.tile
            self.height = k.min(self.batch - self.top, self.tile)
            with k.loop(0, self.height, 1, [k.lift(0)]) as row:
                self._begin(row.index)
                row.carried = [k.max(row.carried[0], self._length(row.index))]
            with k.loop(0, row.carried[0]) as step:
                if self.op.cell == "gru":
                    self._multiply(self.states[0], self.panels[0], 2 * hidden, self.products)
                    self._each_row(step.index, resets=True)
                    self._multiply(self.reset, self.panels[1], hidden, self.products + 2 * hidden)
                else:
                    self._multiply(
                        self.states[0], self.panels[0], GATES[self.op.cell] * hidden, self.products
                    )
                self._each_row(step.index, resets=False)
            with k.loop(0, self.height) as row:
                self._end(row.index)

    def _length(self, row: Val) -> Val:
        """One that is out of range counts as zero."""
        if self.lengths is None:
            return self.time
        given = self.lengths.at(self.top + row).load().to(I64)
        return self.k.select(given.below(self.time + 1), given, 0)

    def _begin(self, row: Val) -> None:
        if self.lengths:
            given = self.lengths.at(self.top + row).load().to(I64)
            with self.k.when(given.differs(self._length(row))):
                self.job.report_bad_index(given, self.time + 1)

        def fetch(at: Val, mask: Val | None) -> None:
            for state, first in zip(self.states, self.first, strict=True):
                x = (first.at(self.direction, self.top + row) + at).load(self.lanes, mask)
                (state + (row * self.line + at)).store(x)

        cover(self.job, self.hidden, self.lanes, fetch)

    def _end(self, row: Val) -> None:
        k, length = self.k, self._length(row)

        def finish(at: Val, mask: Val | None) -> None:
            for state, last in zip(self.states, self.last, strict=True):
                x = k.select(length.equals(0), 0.0, (state + (row * self.line + at)).load(self.lanes))
                (last.at(self.direction, self.top + row) + at).store(x, mask)
            with k.loop(length, self.time) as beyond:
                target = self.result.at(self.direction, self.top + row, beyond.index) + at
                target.store(k.lift(0, F32.times(self.lanes)), mask)

        cover(self.job, self.hidden, self.lanes, finish)

    def _multiply(self, source: Val, panels: Strided, columns: Val, target: Val) -> None:
        k, job, rows, vectors = self.k, self.job, self.spec.rows, self.spec.vectors
        width = vectors * self.lanes

        def emit(height: int) -> None:
            lines = [source + k.min(self.height - 1, i) * self.line for i in range(height)]
            with k.loop(0, columns, width, [panels.at(self.direction)]) as column:
                with k.loop(
                    0, self.hidden, 1, [*column.carried, *block.zeros(job, height * vectors)]
                ) as step:
                    weights, *totals = step.carried
                    scalars, right = (
                        [x + step.index for x in lines],
                        block.side_by_side(job, weights, vectors),
                    )
                    step.carried = [weights + width, *block.accumulate(job, totals, scalars, right)]
                column.carried, totals = step.carried[:1], step.carried[1:]
                for i in range(height):
                    block.spill(job, totals[i * vectors :][:vectors], target + (self.line * i + column.index))

        block.by_height(k, self.height, block.halved_heights(rows), emit)

    def _each_row(self, step: Val, *, resets: bool) -> None:
        k, op, lanes = self.k, self.op, self.lanes

        def activate(formula: Formula, x: Val) -> Val:
            return render(k, formula, [x])

        with k.loop(0, self.height) as row, k.when(step < (length := self._length(row.index))):
            time = k.select(self.direction.equals(self.reverse), step, length - 1 - step)
            gates, result = (
                x.at(self.direction, self.top + row.index, time) for x in (self.gates, self.result)
            )

            def update(at: Val, mask: Val | None) -> None:
                own, starts = row.index * self.line + at, [self.hidden * i for i in range(GATES[op.cell])]
                given = [(gates + (start + at)).load(lanes, mask) for start in starts]
                products = [(self.products + (start + own)).load(lanes) for start in starts]
                states = [(state + own).load(lanes) for state in self.states]
                if resets:
                    return (self.reset + own).store(op.reset(activate, given[1] + products[1], states[0]))
                extras = [
                    (self.extras.at(self.direction, i) + at).load(lanes, mask)
                    for i in range(self.spec.extras)
                ]
                states = op.advance(activate, given, products, extras, states)
                for place, state in zip(self.states, states, strict=True):
                    (place + own).store(state)
                (result + at).store(states[0], mask)

            cover(self.job, self.hidden, lanes, update)
