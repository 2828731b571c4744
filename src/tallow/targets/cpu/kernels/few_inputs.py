"""Convolutions with few input channels, such as a network's first layer.

A job copies the band of input that it needs into scratch, with its padding. The window is then a
flat list of offsets, and neighbouring output pixels are a fixed distance apart.
"""

from __future__ import annotations

from tallow.targets.cpu.codegen.builder import I64, Operand, Val
from tallow.targets.cpu.codegen.formulas import extreme
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.operands import Epilogue, Output, Strided, advance, unravel
from tallow.targets.cpu.kernels.summation import Summation
from tallow.targets.cpu.parameters import SIZE, Address, Parameters, named_sizes

SPILL_FLOATS = 512  # The start of scratch has room for one register block.


class Band:
    """Stages the input for a block of output pixels.

    The input is `planes` planes whose pixels are `pixel` floats: one plane per channel for NCHW, and
    a single plane for NHWC.
    """

    @staticmethod
    def parameters() -> Parameters:
        sizes = ("input_size", "output_size", "kernel_size", "strides", "dilations", "before")
        return {
            "source": Strided.parameters(3),  # Over [batch, plane, y].
            **named_sizes("planes", "pixel"),
            **dict.fromkeys((*sizes, "block_size", "blocks"), [SIZE] * 2),  # Along y and x.
            **named_sizes("staged_rows", "pitch"),
        }

    def __init__(self, job: Job) -> None:
        self.job, k, a = job, job.k, job.arguments.band
        self.source, self.planes, self.pixel = Strided(a.source), a.planes, a.pixel
        self.source_size, size, self.kernel_size = a.input_size, a.output_size, a.kernel_size
        self.strides, self.dilations, self.before = a.strides, a.dilations, a.before
        most, blocks, self.staged_rows, self.pitch = a.block_size, a.blocks, a.staged_rows, a.pitch
        self.image, *place = unravel(job.index, [self.planes, *blocks])
        self.top, self.left = (index * extent for index, extent in zip(place, most, strict=True))
        self.height, self.width = k.min(most[0], size[0] - self.top), k.min(most[1], size[1] - self.left)
        self.depth = self.planes * self.kernel_size[0] * self.kernel_size[1] * self.pixel
        self.offsets = (job.scratch + SPILL_FLOATS).pointing_to(I64)
        self.staged = job.scratch + (((self.depth * 2 + 15) & -16) + SPILL_FLOATS)
        self._list_offsets()
        self._stage()

    def _list_offsets(self) -> None:
        k, grid = self.job.k, [self.planes, *self.kernel_size, self.pixel]
        with k.loop(0, self.depth, 1, [k.lift(0)] * 4) as tap:
            plane, y, x, channel = tap.carried
            line = plane * self.staged_rows + y * self.dilations[0]
            self.offsets[tap.index] = line * self.pitch + x * self.dilations[1] * self.pixel + channel
            tap.carried = advance(k, tap.carried, grid)

    def _stage(self) -> None:
        k, lanes = self.job.k, self.job.isa.lanes
        top, left = self.top * self.strides[0] - self.before[0], self.left * self.strides[1] - self.before[1]
        skip = left * self.pixel
        start = k.min(k.max(-skip, 0), self.pitch)
        stop = k.max(k.min(self.source_size[1] * self.pixel - skip, self.pitch), start)
        needed = (self.height - 1) * self.strides[0] + (self.kernel_size[0] - 1) * self.dilations[0] + 1
        zero = block.zeros(self.job, 1)[0]
        with k.loop(0, self.planes) as plane, k.loop(0, needed) as row:
            target = self.staged + (plane.index * self.staged_rows + row.index) * self.pitch
            source = self.source.at(self.image, plane.index, top + row.index) + skip
            end = k.select((top + row.index).below(self.source_size[0]), stop, start)
            # Whole vectors may run over, into what is written next. Scratch has room for the last.
            with k.loop(0, start, lanes) as at:
                (target + at.index).store(zero)
            k.sweep(start, end, lanes, lambda at, mask: (target + at).store((source + at).load(lanes, mask)))
            with k.loop(end, self.pitch, lanes) as at:
                (target + at.index).store(zero)

    def fetch_below(self, y: Val, x: Val, rows: int, pixels: int) -> None:
        """Asks for what the next band will stage for the same part of its block."""
        k, (down, across) = self.job.k, self.strides
        top = (self.top + self.height + y - 1) * down + (self.kernel_size[0] - 1) * self.dilations[0] + 1
        left, floats = (self.left + x) * across * self.pixel, pixels * across * self.pixel
        with k.loop(0, self.planes, nonempty=True) as plane, k.loop(0, rows * down, nonempty=True) as row:
            source = self.source.at(self.image, plane.index, top - self.before[0] + row.index) + left
            with k.loop(0, floats, block.LINE, nonempty=True) as at:
                (source + at.index).prefetch(level=2)

    def corner(self, y: Val, x: Val) -> Val:
        """Where the window of the block's output pixel (y, x) starts."""
        return self.staged + (y * self.strides[0] * self.pitch + x * self.strides[1] * self.pixel)


def _parameters(epilogue: Epilogue) -> Parameters:
    output = Output.parameters(epilogue, 3)
    return {"band": Band.parameters(), "channels": SIZE, "panels": Address(), "output": output}


class FewInputs(Kernel):
    """Writes channels last. The output is over [batch, y, x]."""

    rows: int
    vectors: int
    step: int  # Floats from one output pixel's window to the next one's.
    epilogue: Epilogue
    summation: Summation
    pooled: bool = False  # Keeps only the maximum of each 2x2 block of results.

    def parameters(self) -> Parameters:
        return _parameters(self.epilogue)

    def emit(self, job: Job) -> None:
        k, width = job.k, self.vectors * job.isa.lanes
        band, columns, panels = Band(job), job.arguments.channels, job.arguments.panels
        output = Output(job, self.epilogue)
        lines = 2 if self.pooled else 1
        across = self.rows // lines

        def emit_block(pixels: int) -> None:
            if not self.pooled:
                following = output.row(band.image, band.top + y.index, band.left + x.index + pixels)
                block.prefetch_block(job, output, following, pixels, column.index, width)
            with k.when(column.index.equals(0)):
                band.fetch_below(y.index, x.index, lines, pixels)
            corners = [band.corner(y.index + line, x.index) for line in range(lines)]

            def add_taps(start: Operand, stop: Val, state: list[Val]) -> list[Val]:
                with k.loop(start, stop, 1, state, nonempty=True) as tap:
                    weights, *totals = tap.carried
                    offset, factors = band.offsets[tap.index], block.side_by_side(job, weights, self.vectors)
                    scalars = [corner + offset + i * self.step for corner in corners for i in range(pixels)]
                    tap.carried = [weights + width, *block.accumulate(job, totals, scalars, factors)]
                return tap.carried

            zeros, columns_left = block.zeros(job, lines * pixels * self.vectors), columns - column.index
            panel = panels + column.index * band.depth
            _, *totals = self.summation.add_up(band.depth, add_taps, zeros, [panel])
            row = output.row(band.image, (band.top + y.index) // lines, (band.left + x.index) // lines)
            pixels_left = k.min(band.width - x.index, pixels)
            if self.pooled:
                return self._write_pooled(job, output, totals, row, column.index, columns_left, pixels_left)

            def spilled() -> None:
                block.spill(job, totals, job.scratch)
                most = k.min(columns_left, width)
                block.write_spilled(job, output, job.scratch, width, pixels_left, row, column.index, most)

            if not self.epilogue.is_light:
                return spilled()
            k.either(
                pixels_left.equals(pixels) & block.fills_block(job, columns_left, self.vectors),
                lambda: block.write_block(job, output, totals, self.vectors, row, column.index, columns_left),
                spilled,
            )

        heights = [across] + [height for height in (4,) if height < across]
        with k.loop(0, band.height, lines) as y, k.loop(0, columns, width) as column:
            with k.loop(0, band.width, across) as x:
                block.by_height(k, band.width - x.index, heights, emit_block)

    def _write_pooled(
        self,
        job: Job,
        output: Output,
        totals: list[Val],
        row: list[Val],
        column: Val,
        columns: Val,
        pixels: Val,
    ) -> None:
        k, lanes, below = job.k, job.isa.lanes, len(totals) // 2
        for j in range(self.vectors):
            at, mask = column + j * lanes, k.first_lanes(columns - j * lanes, lanes)
            shared = output.shared(at, mask)
            for pair in range(below // self.vectors // 2):
                first = 2 * pair * self.vectors + j
                four = [totals[first + down + right] for down in (0, below) for right in (0, self.vectors)]
                a, b, c, d = (output.finish(total, row, at, mask, shared) for total in four)
                largest = extreme("max", extreme("max", a, b), extreme("max", c, d))
                with k.when(pixels > 2 * pair):
                    block.store_up_to(job, output.moved(row, pair)[0] + at, largest, columns - j * lanes)


class FewInputsPlanar(Kernel):
    """Reads and writes NCHW at stride 1: vectors run along x, and a block's rows are output channels.

    Panels are `rows` wide, and the output is over [batch, y, channel].
    """

    rows: int
    vectors: int
    epilogue: Epilogue
    summation: Summation

    def parameters(self) -> Parameters:
        return _parameters(self.epilogue)

    def emit(self, job: Job) -> None:
        k, lanes = job.k, job.isa.lanes
        band, channels, panels = Band(job), job.arguments.channels, job.arguments.panels
        output = Output(job, self.epilogue)

        def emit_block(vectors: int) -> None:
            corner, width = band.corner(y.index, x.index), vectors * lanes
            if lanes == block.LINE:  # With narrower vectors the blocks are too small to repay this.
                below = output.row(band.image, band.top + y.index + 1, channel.index)
                block.prefetch_block(job, output, below, self.rows, band.left + x.index, width)
                with k.when(channel.index.equals(0)):
                    band.fetch_below(y.index, x.index, 1, width)

            def add_taps(start: Operand, stop: Val, state: list[Val]) -> list[Val]:
                with k.loop(start, stop, 1, state, nonempty=True) as tap:
                    weights, *totals = tap.carried
                    pixels = block.side_by_side(job, corner + band.offsets[tap.index], vectors)
                    totals = block.accumulate(job, totals, [weights + i for i in range(self.rows)], pixels)
                    tap.carried = [weights + self.rows, *totals]
                return tap.carried

            zeros, panel = block.zeros(job, self.rows * vectors), panels + channel.index * band.depth
            _, *totals = self.summation.add_up(band.depth, add_taps, zeros, [panel])
            column, left = band.left + x.index, band.width - x.index
            row, rows = output.row(band.image, band.top + y.index, channel.index), channels - channel.index

            def spilled() -> None:
                block.spill(job, totals, job.scratch)
                block.write_spilled(
                    job, output, job.scratch, width, k.min(rows, self.rows), row, column, k.min(left, width)
                )

            if not self.epilogue.is_light:
                return spilled()
            k.either(
                (rows >= self.rows) & block.fills_block(job, left, vectors),
                lambda: block.write_block(job, output, totals, vectors, row, column, left),
                spilled,
            )

        with k.loop(0, channels, self.rows) as channel, k.loop(0, band.height) as y:
            with k.loop(0, band.width, self.vectors * lanes) as x:
                vectors_left = (band.width - x.index + (lanes - 1)) // lanes
                block.by_height(k, vectors_left, range(self.vectors, 0, -1), emit_block)
