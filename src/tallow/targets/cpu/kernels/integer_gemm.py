"""Exact products of 8-bit matrices. A 32-bit word holds several steps of depth, summed by one instruction."""

from __future__ import annotations

from typing import Literal

import numpy as np

from tallow.targets.cpu.codegen.builder import F32, I32, U8, Type, Val
from tallow.targets.cpu.isa import Isa, host_features
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.covering import cover, free_registers
from tallow.targets.cpu.kernels.operands import Epilogue, Output, Strided, each_unit, grid_parameters, share
from tallow.targets.cpu.parameters import SIZE, Parameters, named_sizes

# "vnni" multiplies four unsigned bytes by four signed ones, and "sdot" takes both as signed. x86's older
# "pmaddubsw" saturates unless the weights are small; the others widen to pairs of 16 bits first.
Dot = Literal["vnni", "sdot", "pmaddubsw", "pmaddwd", "portable"]
I8, I16 = Type("i", 8), Type("i", 16)
MAX_UNSATURATED_WEIGHT = 2**15 // (2 * 255)


def best_dot(isa: Isa) -> Dot:
    """For any weights."""
    if vnni := {"avx512": "avx512vnni", "avx2": "avxvnni"}.get(isa.name):
        return "vnni" if vnni in host_features() else "pmaddwd"
    return "sdot" if isa.name == "neon" and "dotprod" in host_features() else "portable"


def steps_per_word(dot: Dot) -> int:
    return 2 if dot in ("pmaddwd", "portable") else 4


def _add_products(dot: Dot, total: Val, a: Val, b: Val) -> Val:
    k, lanes = total.k, total.type.lanes
    if dot == "vnni":
        return k.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total.type, total, a, b)
    if dot == "sdot":
        a, b = (x.bits_as(I8.times(16)) for x in (a, b))
        return k.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, a, b)
    if dot == "pmaddubsw":
        name = "avx512.pmaddubs.w.512" if lanes == 16 else "avx2.pmadd.ub.sw"
        a = k.call(
            f"llvm.x86.{name}", I16.times(2 * lanes), *(x.bits_as(I8.times(4 * lanes)) for x in (a, b))
        )
        b = k.lift(1, a.type)
    a, b = (x.bits_as(I16.times(2 * lanes)) for x in (a, b))
    if dot != "portable":
        name = "avx512.pmaddw.d.512" if lanes == 16 else "avx2.pmadd.wd"
        return total + k.call(f"llvm.x86.{name}", total.type, a, b)
    products = a.to(I32) * b.to(I32)
    even, odd = (k.shuffle(products, products, range(first, 2 * lanes, 2)) for first in (0, 1))
    return total + (even + odd)


def pack_integer_panels(matrix: np.ndarray, steps: int, width: int) -> np.ndarray:
    """[*batch, depth, columns] to int32 [*batch, panel, words + 1, width]. The last row sums each column."""
    *batch, depth, columns = matrix.shape
    words = -(-depth // steps)
    panels = -(-columns // width)
    rows = np.zeros((*batch, words + 1, panels * width, steps), f"i{4 // steps}")
    for step in range(steps):
        part = matrix[..., step::steps, :]
        rows[..., : part.shape[-2], :columns, step] = part
    packed = rows.view(np.int32)[..., 0]
    packed[..., words, :columns] = matrix.sum(-2, np.int32)
    return packed.reshape(*batch, words + 1, panels, width).swapaxes(-2, -3)


class PackIntegerPanels(Kernel):
    """`pack_integer_panels` for a matrix that changes from call to call."""

    steps: int
    vectors: int
    batch: int

    def parameters(self) -> Parameters:
        return {
            **named_sizes("depth", "columns"),
            "matrix": Strided.parameters(self.batch + 1, I8),  # Over [*batch, depth].
            "panels": Strided.parameters(self.batch + 1, I32),  # Over [*batch, panel].
            "grid": grid_parameters(self.batch + 1),  # The batch, and vectors of columns.
        }

    def emit(self, job: Job) -> None:
        k, lanes, bits, a = job.k, job.isa.lanes, 32 // self.steps, job.arguments
        depth, columns, matrix, panels = a.depth, a.columns, Strided(a.matrix), Strided(a.panels)
        with each_unit(job) as (*batch, vector):
            source = matrix.at(*batch) + vector * lanes
            first = panels.at(*batch, vector // self.vectors) + vector % self.vectors * lanes
            zero = k.lift(0, I32.times(lanes))
            with k.loop(0, depth, self.steps, [first, zero]) as row:
                target, sums = row.carried
                with k.loop(0, k.min(depth - row.index, self.steps), 1, [zero, sums]) as step:
                    line = source + (row.index + step.index) * matrix.strides[-1]
                    x = line.load(lanes, k.first_lanes(columns - vector * lanes, lanes)).to(I32)
                    placed = (x & (1 << bits) - 1) << (step.index * bits).to(I32)
                    step.carried = [step.carried[0] | placed, step.carried[1] + x]
                target.store(step.carried[0])
                row.carried = [target + self.vectors * lanes, step.carried[1]]
            row.carried[0].store(row.carried[1])


class PackIntegerRows(Kernel):
    """Writes each row of the left side as whole words, followed by its sum."""

    dot: Dot
    batch: int

    def parameters(self) -> Parameters:
        rank = self.batch + 1  # All are over [*batch, rows].
        matrix, packed = Strided.parameters(rank, U8), Strided.parameters(rank, I32)
        return {"depth": SIZE, "matrix": matrix, "packed": packed, "grid": grid_parameters(rank)}

    def emit(self, job: Job) -> None:
        k, lanes, steps, a = job.k, job.isa.lanes, steps_per_word(self.dot), job.arguments
        depth, matrix, packed, part = a.depth, Strided(a.matrix), Strided(a.packed), Type("u", 32 // steps)
        words = (depth + (steps - 1)) // steps
        with each_unit(job) as place:
            source, target = matrix.at(*place), packed.at(*place)
            target[k.max(words - 1, 0)] = 0

            def move(at: Val, mask: Val | None, total: Val) -> list[Val]:
                x = (source + at).load(4 * lanes, mask)
                (target.pointing_to(part) + at).store((x ^ 128 if self.dot == "sdot" else x).to(part), mask)
                return [total + x.to(I32)]

            (total,) = k.sweep(0, depth, 4 * lanes, move, [k.lift(0, I32.times(4 * lanes))])
            target[words] = k.fold_lanes(total, Val.__add__)


class IntegerGemm(Kernel):
    """Rows of words by packed panels; the zero points are taken away from the finished sums."""

    dot: Dot
    rows: int
    vectors: int
    batch: int
    has_zero_points: (
        bool  # Whether the right side has zero points. Rows must then be packed, with their sums.
    )
    to_float: bool
    epilogue: Epilogue

    def parameters(self) -> Parameters:
        by_row = Strided.parameters(self.batch + 1, U8)
        result = Type.of(self.epilogue.formula.dtype) if self.to_float else I32
        return {
            **named_sizes("rows", "columns", "depth"),
            "panels": Strided.parameters(self.batch, I32),
            "left": by_row,
            "left_zero": by_row,
            "right_zero": Strided.parameters(self.batch, I32) if self.has_zero_points else None,
            "output": Output.parameters(self.epilogue, self.batch + 1, result),
            **named_sizes("row_blocks", "panel_blocks"),
            "grid": grid_parameters(self.batch + 1),  # The batch, and row blocks times panel blocks.
        }

    def emit(self, job: Job) -> None:
        _Emitter(self, job).emit()


class _Emitter:
    def __init__(self, spec: IntegerGemm, job: Job) -> None:
        self.spec, self.job, self.k = spec, job, job.k
        self.width, steps = spec.vectors * job.isa.lanes, steps_per_word(spec.dot)
        a = job.arguments
        self.rows, self.columns, self.depth = a.rows, a.columns, a.depth
        self.words = (self.depth + (steps - 1)) // steps
        self.panels, self.left, self.left_zero = Strided(a.panels), Strided(a.left), Strided(a.left_zero)
        self.right_zero = Strided(a.right_zero) if spec.has_zero_points else None
        self.output = Output(job, spec.epilogue)
        # Integer sums pass through the epilogue as the bits of floats.
        self.output.result.start = self.output.result.start.pointing_to(Type.of(spec.epilogue.formula.dtype))

    def emit(self) -> None:
        k, job, spec, width = self.k, self.job, self.spec, self.width
        row_blocks, panel_blocks = job.arguments.row_blocks, job.arguments.panel_blocks
        heights = block.halved_heights(spec.rows)
        with each_unit(job) as (*self.batch, part):
            first, stop = share(
                job, (self.rows + (spec.rows - 1)) // spec.rows, row_blocks, part // panel_blocks
            )
            panels = share(job, (self.columns + (width - 1)) // width, panel_blocks, part % panel_blocks)
            # All the tiles together fetch the next panel.
            self.fetch_step = (stop - first + (4 * width - 1)) // (stop - first)
            with k.loop(*panels) as panel, k.loop(first, stop) as tile:
                self.panel = self.panels.at(*self.batch) + panel.index * (self.words + 1) * width
                following = (self.panel + (self.words + 1) * width).pointing_to(U8)
                self.cursor = following + (tile.index - first) * self.words * self.fetch_step
                self.top = tile.index * spec.rows
                block.by_height(k, self.rows - self.top, heights, self._sums)
                self._finish(panel.index * width)

    def _line(self, row: Val) -> Val:
        return self.left.at(*self.batch, row).pointing_to(I32)

    def _sums(self, height: int) -> None:
        k, lanes, vectors = self.k, self.job.isa.lanes, self.spec.vectors
        lines = [self._line(k.min(self.top + i, self.rows - 1)) for i in range(height)]
        free_registers(self.job)
        zeros = [k.lift(0, I32.times(lanes))] * (height * vectors)
        with k.loop(0, self.words, 1, [self.panel, self.cursor, *zeros]) as word:
            weights, cursor, *totals = word.carried
            right = [pointer.load(lanes) for pointer in block.side_by_side(self.job, weights, vectors)]
            for i, line in enumerate(lines):
                left = k.splat(line[word.index], lanes)
                for j in range(vectors):
                    totals[i * vectors + j] = _add_products(
                        self.spec.dot, totals[i * vectors + j], left, right[j]
                    )
            word.carried = [weights + self.width, block.prefetch_ahead(cursor, self.fetch_step), *totals]
        block.spill(self.job, word.carried[2:], self.job.scratch)

    def _finish(self, first: Val) -> None:
        k, output = self.k, self.output
        # Several vectors at once hide the latency of a long epilogue.
        lanes = output.lanes = self.width if self.width.bit_count() == 1 else self.job.isa.lanes
        height, corner = k.min(self.rows - self.top, self.spec.rows), output.row(*self.batch, self.top)
        zeros = self.left_zero.at(*self.batch, self.top)

        def column(at: Val, mask: Val | None) -> None:
            sums = (self.panel + (self.words * self.width + at)).load(lanes)
            shared = output.shared(first + at, mask)
            if self.right_zero:
                right_zero = (self.right_zero.at(*self.batch) + (first + at)).load(lanes, mask)
            with k.loop(0, height, nonempty=True) as row:
                zero = zeros[row.index * self.left_zero.strides[-1]].to(I32)
                total = (self.job.scratch.pointing_to(I32) + (row.index * self.width + at)).load(lanes)
                total = total - sums * (zero - 128 if self.spec.dot == "sdot" else zero)
                if self.right_zero:
                    row_sum = self._line(self.top + row.index)[self.words] - zero * self.depth.to(I32)
                    total = total - right_zero * row_sum
                value = total.to(F32) if self.spec.to_float else total.bits_as(F32.times(lanes))
                output.write(value, output.moved(corner, row.index), first + at, mask, shared)

        cover(self.job, k.min(self.columns - first, self.width), lanes, column)
