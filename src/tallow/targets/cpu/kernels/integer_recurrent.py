"""An LSTM whose recurrent weights stay 8-bit integers."""

from __future__ import annotations

from tallow.ir.sizes import Dim
from tallow.ops.recurrent import GATES
from tallow.targets.cpu.codegen.builder import F32, I32, I64, Type, Val
from tallow.targets.cpu.kernel import Job
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.dots import Dot, add_products, steps_per_word
from tallow.targets.cpu.kernels.integer_gemm import as_operand, minus_zero_point
from tallow.targets.cpu.kernels.operands import Strided
from tallow.targets.cpu.kernels.quantize import Levels
from tallow.targets.cpu.kernels.recurrent import Passes, Recur
from tallow.targets.cpu.parameters import Parameters

HEADER_WORDS = 16  # Before a quantised state: its scale, its zero point and its sum.


def state_bytes(rows: int, hidden: Dim) -> Dim:
    """The scratch beyond that of `Recur`."""
    return block.LINE_BYTES + rows * (2 * hidden + 4 * (HEADER_WORDS + 3 * block.LINE))


class IntegerRecur(Recur):
    """`extras` counts the peepholes. Each gate's scales follow them, and then its zero points."""

    dot: Dot

    def parameters(self) -> Parameters:
        return {**super().parameters(), "panels": Strided.parameters(2, I32)}

    def emit(self, job: Job) -> None:
        _Passes(self, job).emit()


class _Passes(Passes):
    """After the products, scratch says which states it holds quantised, and then holds them."""

    spec: IntegerRecur

    def emit(self) -> None:
        steps = steps_per_word(self.spec.dot)
        self.words, self.part = (self.hidden + (steps - 1)) // steps, Type("u", 32 // steps)
        self.held = self._products(self.spec.rows, 0).pointing_to(I64)
        self.held[0] = -1
        super().emit()

    def _header(self, row: Val | int) -> Val:
        pitch = (self.words + (HEADER_WORDS + 2 * block.LINE)) & -block.LINE
        return self.held.pointing_to(I32) + (pitch * row + block.LINE)

    def _quantize(self, row: Val, line: Val | int) -> None:
        k, lanes, state, header = self.k, self.lanes, self._line(row, line), self._header(row)
        target = (header + HEADER_WORDS).pointing_to(self.part)

        def widen(at: Val, mask: Val | None, low: Val, high: Val) -> list[Val]:
            x = (state + at).load(lanes, mask)
            return [k.min(x, low), k.max(x, high)]

        low, high = k.sweep(0, self.hidden, lanes, widen, block.zeros(self.job, 2))
        levels = Levels(k.fold_lanes(low, k.min), k.fold_lanes(high, k.max))

        def store(at: Val, mask: Val | None, total: Val) -> list[Val]:
            steps = levels.steps((state + at).load(lanes, mask))
            (target + at).store((steps + levels.zero).to(self.part))
            return [total + steps]

        (total,) = k.sweep(0, self.hidden, lanes, store, [k.lift(0, I32.times(lanes))])
        header.pointing_to(F32)[0], header[1], header[2] = (
            levels.scale,
            levels.zero,
            k.fold_lanes(total, Val.__add__),
        )

    def _advance(self, step: Val, phase: Val) -> None:
        wanted = (self.top * 2 + self.direction) * self.time + step
        with self.k.when(self.held[0].differs(wanted)):
            self._each_row(lambda row: self._quantize(row, step & 1))
            self.held[0] = wanted
        super()._advance(step, phase)

    def _multiply(self, line: Val | int, gates: range) -> None:
        k, job, spec, lanes = self.k, self.job, self.spec, self.lanes

        def product(a: Val, b: Val, total: Val) -> Val:
            return add_products(spec.dot, total, as_operand(spec.dot, a), b)

        def emit(height: int) -> None:
            together = len(gates) if height * len(gates) <= spec.rows else 1
            headers = [self._header(k.min(self.height - 1, i)) for i in range(height)]
            with k.loop(gates.start, gates.stop, together) as gate:
                places = [(gate.index + i, j * lanes) for i in range(together) for j in range(spec.vectors)]
                panels = [
                    self.panels.at(self.direction, gate.index + i) + self.column * (self.words + 1)
                    for i in range(together)
                ]
                with k.loop(0, self.words, 1, [k.lift(0, I32.times(lanes))] * (height * len(places))) as word:
                    at = word.index * self.width
                    right = [x for panel in panels for x in block.side_by_side(job, panel + at, spec.vectors)]
                    left = [header + HEADER_WORDS + word.index for header in headers]
                    word.carried = block.accumulate(job, word.carried, left, right, product)
                for index, (which, first) in enumerate(places):
                    sums = (panels[index // spec.vectors] + (self.words * self.width + first)).load(lanes)
                    scales, zeros = self._parameters(which, first)
                    for i, header in enumerate(headers):
                        total = word.carried[i * len(places) + index] - zeros.to(I32) * header[2]
                        total = total + sums * minus_zero_point(spec.dot, header[1])
                        (self._products(i, which) + first).store(
                            total.to(F32) * (scales * header.pointing_to(F32)[0])
                        )

        block.by_height(k, self.height, range(spec.rows, 0, -1), emit)

    def _parameters(self, gate: Val, first: int) -> list[Val]:
        mask, rows = self.k.first_lanes(self.columns - first, self.lanes), (0, GATES[self.op.cell])
        lines = [self.extras.at(self.direction, gate + (self.spec.extras + row)) for row in rows]
        return [(line + (self.column + first)).load(self.lanes, mask) for line in lines]
