"""Recurrent cells."""

from __future__ import annotations

from collections.abc import Callable

from tallow.ir.formula import Formula
from tallow.ops.recurrent import GATES, Recurrence
from tallow.targets.cpu.codegen.builder import F32, I32, I64, Val
from tallow.targets.cpu.codegen.formulas import render
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.covering import cover, free_registers
from tallow.targets.cpu.kernels.operands import Strided, grid_parameters, share, unravel
from tallow.targets.cpu.parameters import SIZE, Address, Parameters, named_sizes

# What each sequence keeps. Its hidden state takes turns between the first two.
CELL, RESET, KEPT_LINES = 2, 3, 4


def phases_of(op: Recurrence) -> int:
    """How often in a time step every unit needs the results of all the others."""
    return 2 if op.cell == "gru" else 1


class Recur(Kernel):
    """Works in passes: one that sets the states up, one for each phase of each time step, and one that ends.

    A job takes a few sequences of one direction through all the passes. If it is `stepwise`, it takes
    panels of hidden units through the single pass that `counter` names, and the walker loops.
    """

    op: Recurrence
    extras: int
    rows: int
    vectors: int

    def parameters(self) -> Parameters:
        states = [Strided.parameters(2)] * self.op.states  # Over [direction, batch].
        return {
            **named_sizes("time", "batch", "hidden", "stepwise"),
            "tile": SIZE,  # Sequences that are multiplied together, at most `rows`.
            "reverse": SIZE,  # Whether the first direction is reversed.
            "counter": Address(I64),
            "gates": Strided.parameters(3),  # These two are over [direction, batch, time].
            "result": Strided.parameters(3),
            "kept": Strided.parameters(3),  # Over [direction, batch, line], in whole panels.
            "extras": Strided.parameters(2),  # Over [direction, count].
            "first": states,
            "last": states,
            "panels": Strided.parameters(2),  # Over [direction, gate].
            "lengths": Strided.parameters(1, I32) if self.op.ragged else None,
            "grid": grid_parameters(3),  # Directions, panels if it is stepwise, and tiles of the batch.
        }

    def emit(self, job: Job) -> None:
        Passes(self, job).emit()


class Passes:
    def __init__(self, spec: Recur, job: Job) -> None:
        self.spec, self.op, self.job, self.k, self.lanes = spec, spec.op, job, job.k, job.isa.lanes
        a, self.width = job.arguments, spec.vectors * job.isa.lanes
        self.time, self.hidden, self.reverse = a.time, a.hidden, a.reverse
        self.gates, self.result, self.kept = Strided(a.gates), Strided(a.result), Strided(a.kept)
        self.extras, self.panels = Strided(a.extras), Strided(a.panels)
        self.first, self.last = (list(map(Strided, x)) for x in (a.first, a.last))
        self.lengths = Strided(a.lengths) if self.op.ragged else None

    def emit(self) -> None:
        k, a, phases = self.k, self.job.arguments, phases_of(self.op)
        stepwise, sizes = a.stepwise.differs(0), a.grid.sizes
        given = k.select(stepwise, a.counter.load(), 0)
        count = k.select(stepwise, 1, (self.hidden + (self.width - 1)) // self.width)

        def zigzag(pass_: Val, index: Val, start: Val | int, stop: Val) -> Val:
            """Every other time step goes backwards, and so starts on the weights that are still in cache."""
            return k.select((pass_ & phases).equals(0), index, stop + start - 1 - index)

        start, stop = share(self.job, sizes[0] * sizes[1] * sizes[2], a.grid.jobs)
        with k.loop(start, stop) as unit:
            self.direction, part, tile = unravel(zigzag(given, unit.index, start, stop), sizes)
            self.top = tile * a.tile
            self.height = k.min(a.batch - self.top, a.tile)
            with k.loop(0, self.height, 1, [k.lift(0)]) as row:
                row.carried = [k.max(row.carried[0], self._length(row.index))]
            (longest,) = row.carried
            final = k.select(stepwise, self.time, longest) * phases + 1
            with k.loop(given, k.select(stepwise, given, final) + 1) as each, k.loop(0, count) as panel:
                self.column = (part + zigzag(each.index, panel.index, 0, count)) * self.width
                self.columns = k.min(self.hidden - self.column, self.width)
                with k.when(each.index.equals(0)):
                    self._each_row(self._begin)
                with k.when((each.index - 1).below(longest * phases)):
                    self._advance((each.index - 1) // phases, (each.index - 1) % phases)
                with k.when(each.index.equals(final)):
                    self._each_row(self._end)

    def _length(self, row: Val) -> Val:
        """One that is out of range counts as zero."""
        if self.lengths is None:
            return self.time
        given = self.lengths.at(self.top + row).load().to(I64)
        return self.k.select(given.below(self.time + 1), given, 0)

    def _line(self, row: Val, line: Val | int) -> Val:
        return self.kept.at(self.direction, self.top + row, line)

    def _states(self, row: Val, step: Val) -> list[Val]:
        """Where the states are before `step`."""
        return [self._line(row, line) for line in (step & 1, CELL)[: self.op.states]]

    def _each_row(self, body: Callable[[Val], None]) -> None:
        with self.k.loop(0, self.height, nonempty=True) as row:
            body(row.index)

    def _each_vector(self, body: Callable[[Val, Val | None], None]) -> None:
        cover(self.job, self.columns, self.lanes, lambda at, mask: body(self.column + at, mask))

    def _begin(self, row: Val) -> None:
        if self.lengths:
            given = self.lengths.at(self.top + row).load().to(I64)
            with self.k.when(given.differs(self._length(row))):
                self.job.report_bad_index(given, self.time + 1)

        def fetch(at: Val, mask: Val | None) -> None:
            for state, first in zip(self._states(row, self.k.lift(0)), self.first, strict=True):
                (state + at).store((first.at(self.direction, self.top + row) + at).load(self.lanes, mask))

        self._each_vector(fetch)

    def _end(self, row: Val) -> None:
        k, length = self.k, self._length(row)

        def finish(at: Val, mask: Val | None) -> None:
            for state, last in zip(self._states(row, length), self.last, strict=True):
                x = k.select(length.equals(0), 0.0, (state + at).load(self.lanes))
                (last.at(self.direction, self.top + row) + at).store(x, mask)
            with k.loop(length, self.time) as beyond:
                target = self.result.at(self.direction, self.top + row, beyond.index) + at
                target.store(k.lift(0, F32.times(self.lanes)), mask)

        self._each_vector(finish)

    def _advance(self, step: Val, phase: Val) -> None:
        def run(line: Val | int, gates: range, *, resets: bool = False) -> None:
            self._multiply(line, gates)
            self._each_row(lambda row: self._update(row, step, resets))

        if self.op.cell == "gru":
            self.k.either(
                phase.equals(0), lambda: run(step & 1, range(2), resets=True), lambda: run(RESET, range(2, 3))
            )
        else:
            run(step & 1, range(GATES[self.op.cell]))

    def _products(self, row: Val | int, gate: Val | int) -> Val:
        return self.job.scratch + (row * GATES[self.op.cell] + gate) * self.width

    def _multiply(self, line: Val | int, gates: range) -> None:
        k, job, vectors = self.k, self.job, self.spec.vectors

        def emit(height: int) -> None:
            # A single row would wait for each of its few sums, so it takes all the gates at once.
            together = len(gates) if height * len(gates) <= self.spec.rows else 1
            lines = [self._line(k.min(self.height - 1, i), line) for i in range(height)]
            with k.loop(gates.start, gates.stop, together) as gate:
                starts = [
                    self.panels.at(self.direction, gate.index + i) + self.column * self.hidden
                    for i in range(together)
                ]
                free_registers(job)
                with k.loop(0, self.hidden, 1, block.zeros(job, height * together * vectors)) as step:
                    at = step.index * self.width
                    right = [x for start in starts for x in block.side_by_side(job, start + at, vectors)]
                    step.carried = block.accumulate(job, step.carried, [x + step.index for x in lines], right)
                for i in range(height):
                    totals = step.carried[i * len(right) :][: len(right)]
                    block.spill(job, totals, self._products(i, gate.index))

        block.by_height(k, self.height, range(self.spec.rows, 0, -1), emit)

    def _update(self, row: Val, step: Val, resets: bool) -> None:
        k, op, lanes = self.k, self.op, self.lanes

        def activate(formula: Formula, x: Val) -> Val:
            return render(k, formula, [x])

        def update(at: Val, mask: Val | None) -> None:
            count = GATES[op.cell]
            given = [(gates + (self.hidden * i + at)).load(lanes, mask) for i in range(count)]
            products = [(self._products(row, i) + (at - self.column)).load(lanes) for i in range(count)]
            states = [(state + at).load(lanes) for state in self._states(row, step)]
            if resets:  # A GRU has no cell state, so that line keeps the update gate's product meanwhile.
                (self._line(row, CELL) + at).store(products[0])
                reset = op.reset(activate, given[1] + products[1], states[0])
                return (self._line(row, RESET) + at).store(reset)
            if op.cell == "gru":
                products[0] = (self._line(row, CELL) + at).load(lanes)
            extras = [
                (self.extras.at(self.direction, i) + at).load(lanes, mask) for i in range(self.spec.extras)
            ]
            states = op.advance(activate, given, products, extras, states)
            for place, state in zip(self._states(row, step + 1), states, strict=True):
                (place + at).store(state)
            (result + at).store(states[0], mask)

        with k.when(step < (length := self._length(row))):
            time = k.select(self.direction.equals(self.reverse), step, length - 1 - step)
            gates, result = (x.at(self.direction, self.top + row, time) for x in (self.gates, self.result))
            self._each_vector(update)
