"""Products with weights in blocks of small integers, for any number of rows.

A step of 32 weights of a panel is unpacked into registers, and then meets every row of the job. So one row
streams the weights, many rows unpack them once, and a row's arithmetic is the same in either case.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tallow.ir.storage import Blocks
from tallow.targets.cpu.codegen.builder import F32, U8, Operand, Val
from tallow.targets.cpu.isa import Isa
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.covering import free_registers
from tallow.targets.cpu.kernels.dots import Dot
from tallow.targets.cpu.kernels.operands import Epilogue, Output, Strided, share
from tallow.targets.cpu.kernels.packed_panels import STEP, PanelBlock, first_step, in_panels
from tallow.targets.cpu.kernels.packed_products import Weights, products_for
from tallow.targets.cpu.parameters import SIZE, Address, Parameters, named_sizes

_FAR_BYTES = 6144  # How far ahead weights are asked for, by more rows than stream them.


def panel_width(isa: Isa) -> int:
    """Two vectors share each load of activations. With 16 registers, the weights then wait on the stack."""
    return 2 * isa.lanes


class PackedGemm(Kernel):
    """A job takes a block of rows through a range of panels, and keeps a panel's sums in scratch."""

    format: Blocks
    dot: Dot
    digits: int  # As in `RowLayout`.
    epilogue: Epilogue

    def parameters(self) -> Parameters:
        return {
            **named_sizes("rows", "columns", "depth", "blocks", "row_blocks", "panel_blocks"),
            "panels": Address(U8),
            "left": Strided.parameters(1),
            "has_records": SIZE,  # If not, each job makes its own from `left`.
            "records": Address(U8),
            "output": Output.parameters(self.epilogue, 1),
        }

    def emit(self, job: Job) -> None:
        _Emitter(self, job).emit()


class _Emitter:
    def __init__(self, spec: PackedGemm, job: Job) -> None:
        self.job, self.k, self.output = job, job.k, Output(job, spec.epilogue)
        self.stored, self.width = in_panels(spec.format), panel_width(job.isa)
        self.products = products_for(spec.format, spec.dot, spec.digits, job.isa)
        self.row_bytes, self.block_bytes = self.products.layout.row_bytes, self.stored.size * self.width
        self.panel_bytes = job.arguments.blocks * self.block_bytes

    def emit(self) -> None:
        k, job, a, width, output = self.k, self.job, self.job.arguments, self.width, self.output
        panel_blocks, columns = a.panel_blocks, a.columns
        top, bottom = share(job, a.rows, a.row_blocks, job.index // panel_blocks)
        first, stop = share(job, (columns + (width - 1)) // width, panel_blocks, job.index % panel_blocks)
        self.height, weights = bottom - top, a.panels + first * self.panel_bytes
        for line in range(0, 2 * block.NEAR_BYTES, block.LINE_BYTES):
            (weights + line).prefetch(level=2)
        self.records, self.pitch = self._records(top)
        with k.loop(first, stop, 1, [weights]) as panel:
            column, (self.panel,) = panel.index * width, panel.carried
            with k.loop(0, self.height, nonempty=True) as row:
                (job.scratch + row.index * width).store(k.lift(0, F32.times(width)))
                block.prefetch_block(job, output, output.row(top + row.index), 1, column, width)
            free_registers(job)
            k.either(self.height.equals(1), self._one_row, self._several_rows)
            count = k.min(columns - column, width)
            block.write_spilled(job, output, job.scratch, width, self.height, output.row(top), column, count)
            panel.carried = [self.panel + self.panel_bytes]

    def _records(self, top: Val) -> list[Val]:
        """Those of the job's first row, and the bytes from one step to the next."""
        k, a, size = self.k, self.job.arguments, self.row_bytes

        def make() -> list[Val]:
            records, pitch = (self.job.scratch + self.height * self.width).pointing_to(U8), self.height * size
            left, steps = Strided(a.left), a.blocks * (self.stored.length // STEP)
            with k.loop(0, self.height, nonempty=True) as row:
                source, target = left.at(top + row.index), records + row.index * size
                self.products.layout.write_row(source, a.depth, steps, target, pitch)
            return [records, pitch]

        return k.either(a.has_records.differs(0), lambda: [a.records + top * size, a.rows * size], make)

    def _one_row(self) -> None:
        zeros = block.zeros(self.job, self.width // self.job.isa.lanes)
        block.spill(self.job, self._depth(zeros, 2 * block.NEAR_BYTES, every=2), self.job.scratch)

    def _several_rows(self) -> None:
        self._depth(
            [], self.k.select(self.height > block.MAX_STREAMING_ROWS, _FAR_BYTES, block.NEAR_BYTES), every=1
        )

    def _depth(self, totals: list[Val], ahead: Operand, *, every: int) -> list[Val]:
        """Goes through a panel with one row's `totals`, or else with every row's in scratch.

        It prefetches one in `every` lines, so many bytes `ahead`.
        """
        k, stored, isa, steps = self.k, self.stored, self.job.isa, self.stored.length // STEP
        groups = [group * (steps == 1) for group in range(STEP // self.products.layout.group)]
        lines = range(0, self.block_bytes // steps, every * block.LINE_BYTES)
        with k.loop(0, self.panel_bytes, self.block_bytes, [self.records, *totals]) as each:
            start, columns = self.panel + each.index, range(0, self.width, isa.lanes)
            sources = [PanelBlock(stored, isa, start, self.width, first, isa.lanes) for first in columns]
            floats = [list(map(source.floats, groups)) for source in sources]

            def step(at: Val, records: Val, *totals: Val) -> list[Val]:
                for line in lines[: max(len(lines) + 1 - every, 1)]:
                    (at + ahead + line).prefetch(level=2)
                moved = [replace(source, start=at) for source in sources]
                for unit, source in itertools.product(first_step(stored), moved):
                    source.load(*unit)
                weights = list(map(self.products.unpacked, moved, floats))
                after = (
                    self.products.added(weights, records, totals) if totals else self._rows(weights, records)
                )
                return [records + self.pitch, *after]

            if steps == 1:
                each.carried = step(start, *each.carried)
            else:
                step_bytes = stored.codes.planes[0].pitch * self.width
                with k.loop(0, steps * step_bytes, step_bytes, each.carried) as inner:
                    inner.carried = step(start + inner.index, *inner.carried)
                each.carried = inner.carried
        return each.carried[1:]

    def _rows(self, weights: Sequence[Weights], records: Val) -> list[Val]:
        first: Operand = 0
        for count in self.products.heights:
            stop = self.height - self.height % count
            with self.k.loop(first, stop, count, nonempty=self.products.heights == (1,)) as row:
                sums, own = self.job.scratch + row.index * self.width, records + row.index * self.row_bytes
                totals = block.side_by_side(self.job, sums, count * len(weights))
                block.spill(self.job, self.products.added(weights, own, totals), sums)
            first = stop
        return []
