"""Convolutions with few input channels, such as a network's first layer, on a staged `Band`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tallow.targets.cpu.codegen.builder import Operand, Val
from tallow.targets.cpu.codegen.formulas import extreme
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.bands import DIRECT, SPILL_FLOATS, Band
from tallow.targets.cpu.kernels.gemm import pack_panels
from tallow.targets.cpu.kernels.operands import Epilogue, Output
from tallow.targets.cpu.kernels.summation import Summation
from tallow.targets.cpu.parameters import SIZE, Address, Parameters
from tallow.targets.shared.winograd import Tiling

Results = Iterator[
    tuple[int, int, Val]
]  # Each with its line of the tile, and its place in the register block.


def _passes(tiling: Tiling, together: int) -> list[list[int]]:
    """The points that are summed together. The ends come last: each adds straight to one line of results."""
    order = [*range(1, tiling.points - 1), 0, tiling.points - 1]
    return [order[at : at + together] for at in range(0, tiling.points, together)]


def pack_tiled_panels(
    matrix: np.ndarray, tiling: Tiling, stride: int, together: int, width: int
) -> np.ndarray:
    """[plane, y, x, floats of a pixel, columns] to [panel, pass, plane, phase, x, floats, point, width]."""
    planes, height, *rest = matrix.shape
    padded = np.zeros((planes, tiling.kernel_size * stride, *rest))
    padded[:, :height] = matrix
    filters = tiling.filters()[_passes(tiling, together)]
    with np.errstate(all="ignore"):
        points = np.einsum("pny,cysxfo->pcsxfno", filters, padded.reshape(planes, -1, stride, *rest))
        return pack_panels(points, 6, width)


class _FewInputs(Kernel):
    """A register block is `together` lines of the output or points of a tile, each `rows` by `vectors`."""

    together: int
    rows: int
    vectors: int
    tiling: Tiling  # Along y.
    epilogue: Epilogue
    summation: Summation

    @property
    def lines(self) -> int:
        return self.together if self.tiling == DIRECT else self.tiling.outputs

    def parameters(self) -> Parameters:
        output = Output.parameters(self.epilogue, 3)
        return {"band": Band.parameters(), "channels": SIZE, "panels": Address(), "output": output}


class _Block:
    """The sums for one register block, of `rows` by `vectors` for each line."""

    def __init__(
        self,
        spec: _FewInputs,
        band: Band,
        shape: tuple[int, int],
        place: tuple[Val, Val],
        panel: tuple[Val, int],
        multiply: Callable[[list[Val], Val, Val], list[Val]],
        fetch: Callable[[int], None],
    ) -> None:
        """`multiply(totals, pixels, weights)` adds one tap. `fetch(line)` asks for results to come."""
        self.spec, self.band, self.job, self.multiply, self.fetch = spec, band, band.job, multiply, fetch
        (self.rows, self.vectors), (self.weights, self.width) = shape, panel
        self.corners = band.corners(*place, max(spec.tiling.points, spec.together))
        self.passes = [list(range(spec.together))]
        if spec.tiling != DIRECT:
            self.passes = _passes(spec.tiling, spec.together)
        self.sums = dict.fromkeys(range(len(self.corners)), block.zeros(self.job, self.rows * self.vectors))
        self.first_end = len(self.passes) - (2 // spec.together if spec.tiling != DIRECT else 0)
        for index in range(self.first_end):
            self.sums.update(self._add_up(index, self.sums))

    def _add_up(self, index: int, starts: dict[int, list[Val]]) -> dict[int, list[Val]]:
        k, spec, points, cells = self.job.k, self.spec, self.passes[index], self.rows * self.vectors
        between = 0 if spec.tiling == DIRECT else self.width  # Lines share their weights, and points don't.
        step = max(between * len(points), self.width)
        for line in range(index, spec.lines, len(self.passes)):
            self.fetch(line)

        def add_taps(start: Operand, stop: Val, state: list[Val]) -> list[Val]:
            with k.loop(start, stop, 1, state, nonempty=True) as tap:
                (weights, *totals), offset = tap.carried, self.band.offsets[tap.index]
                for n, point in enumerate(points):
                    own, pixels = slice(n * cells, (n + 1) * cells), self.corners[point] + offset
                    totals[own] = self.multiply(totals[own], pixels, weights + n * between)
                tap.carried = [weights + step, *totals]
            return tap.carried

        totals = [total for point in points for total in starts[point]]
        weights = self.weights + self.band.depth * (index * step)
        _, *totals = spec.summation.add_up(self.band.depth, add_taps, totals, [weights])
        return {point: totals[n * cells : (n + 1) * cells] for n, point in enumerate(points)}

    def results(self) -> Results:
        """Emits the rest of the sums as it goes, so that a result can leave its register at once."""
        tiling, sums = self.spec.tiling, self.sums
        if tiling == DIRECT:
            yield from ((line, *result) for line in sums for result in enumerate(sums[line]))
            return
        last, nothing = tiling.points - 1, self.job.k.lift(-0.0, sums[0][0].type)
        ends: dict[int, list[Val]] = {0: [], last: []}
        for cell, middle in enumerate(zip(*(sums[point] for point in range(1, last)), strict=True)):
            top, *finished, bottom = tiling.transform_output([nothing, *middle, nothing])
            ends[0].append(top)
            ends[last].append(bottom)
            yield from ((line, cell, value) for line, value in enumerate(finished, 1))
        for index in range(self.first_end, len(self.passes)):
            for point, totals in self._add_up(index, ends).items():
                yield from ((min(point, tiling.outputs - 1), *result) for result in enumerate(totals))

    def write(self, output: Output, row: list[Val], column: Val, left: Sequence[Val]) -> None:
        """`left` are the lines, rows and columns that the output has from here on."""
        job, k, (lines, rows, columns) = self.job, self.job.k, left
        lanes, cells, width = job.isa.lanes, self.rows * self.vectors, self.vectors * job.isa.lanes

        def whole() -> None:
            mask = k.first_lanes(columns - (width - lanes), lanes) if job.isa.cheap_masks else None
            places = [
                (column + j * lanes, mask if j == self.vectors - 1 else None) for j in range(self.vectors)
            ]
            shared = functools.cache(lambda j, label: output.shared(*places[j]))
            for line, cell, value in self.results():
                i, j = divmod(cell, self.vectors)
                pointers = output.moved(output.moved(row, line, 1), i)
                output.write(value, pointers, *places[j], shared(j, k.label))  # Loaded again after each loop.

        def spilled() -> None:
            assert self.spec.lines * cells * lanes <= SPILL_FLOATS
            for line, cell, value in self.results():
                (job.scratch + (line * cells + cell) * lanes).store(value)
            with k.loop(0, k.min(lines, self.spec.lines), nonempty=True) as each:
                source, place = job.scratch + each.index * (cells * lanes), output.moved(row, each.index, 1)
                size = k.min(rows, self.rows), place, column, k.min(columns, width)
                block.write_spilled_block(job, output, source, self.vectors, *size)

        if not self.spec.epilogue.is_light:
            return spilled()
        is_whole = (
            (lines >= self.spec.lines) & (rows >= self.rows) & block.fills_block(job, columns, self.vectors)
        )
        k.either(is_whole, whole, spilled)

    def write_pooled(self, output: Output, row: list[Val], column: Val, left: Sequence[Val]) -> None:
        job, k, lanes, (lines, pixels, columns) = self.job, self.job.k, self.job.isa.lanes, left
        results = {(line, *divmod(cell, self.vectors)): value for line, cell, value in self.results()}
        for j in range(self.vectors):
            at, mask = column + j * lanes, k.first_lanes(columns - j * lanes, lanes)
            shared = output.shared(at, mask)
            for y, x in np.ndindex(self.spec.lines // 2, self.rows // 2):
                four = [results[2 * y + down, 2 * x + right, j] for down, right in np.ndindex(2, 2)]
                a, b, c, d = (output.finish(total, row, at, mask, shared) for total in four)
                largest = extreme("max", extreme("max", a, b), extreme("max", c, d))
                with k.when((lines > 2 * y) & (pixels > 2 * x)):
                    target = output.moved(output.moved(row, y, 1), x)[0] + at
                    block.store_up_to(job, target, largest, columns - j * lanes)


class FewInputs(_FewInputs):
    """Writes channels last: a block's rows are pixels. The output is over [batch, y, x]."""

    step: int  # Floats from one output pixel's window to the next one's.
    pooled: bool  # Keeps only the maximum of each 2x2 block of results.

    def emit(self, job: Job) -> None:
        k, width, shrink = job.k, self.vectors * job.isa.lanes, 1 + self.pooled
        band, columns, panels = Band(job, self.tiling), job.arguments.channels, job.arguments.panels
        output = Output(job, self.epilogue)

        def emit_block(pixels: int) -> None:
            def multiply(totals: list[Val], window: Val, weights: Val) -> list[Val]:
                scalars = [window + i * self.step for i in range(pixels)]
                return block.accumulate(job, totals, scalars, block.side_by_side(job, weights, self.vectors))

            def fetch(line: int) -> None:
                if not self.pooled:
                    following = output.moved(output.moved(row, line, 1), pixels)
                    block.prefetch_block(job, output, following, pixels, column.index, width)

            with k.when(column.index.equals(0)):
                band.fetch_below(y.index, x.index, self.lines, pixels)
            row = output.row(band.image, (band.top + y.index) // shrink, (band.left + x.index) // shrink)
            panel = panels + column.index * band.depth * self.tiling.points, width
            sums = _Block(self, band, (pixels, self.vectors), (y.index, x.index), panel, multiply, fetch)
            left = band.height - y.index, band.width - x.index, columns - column.index
            (sums.write_pooled if self.pooled else sums.write)(output, row, column.index, left)

        heights = [self.rows] + [height for height in (4,) if height < self.rows]
        with k.loop(0, band.height, self.lines) as y, k.loop(0, columns, width) as column:
            with k.loop(0, band.width, self.rows) as x:
                block.by_height(k, band.width - x.index, heights, emit_block)


class FewInputsPlanar(_FewInputs):
    """Reads and writes NCHW at stride 1 along x: vectors run along x, and a block's rows are output channels.

    Panels are `rows` wide, and the output is over [batch, y, channel].
    """

    def emit(self, job: Job) -> None:
        k, lanes = job.k, job.isa.lanes
        band, channels, panels = Band(job, self.tiling), job.arguments.channels, job.arguments.panels
        output = Output(job, self.epilogue)

        def emit_block(vectors: int) -> None:
            def multiply(totals: list[Val], window: Val, weights: Val) -> list[Val]:
                scalars = [weights + i for i in range(self.rows)]
                return block.accumulate(job, totals, scalars, block.side_by_side(job, window, vectors))

            def fetch(line: int) -> None:
                if lanes == block.LINE:  # With narrower vectors the blocks are too small to repay this.
                    below = output.moved(row, line + self.lines, 1)
                    block.prefetch_block(job, output, below, self.rows, column, vectors * lanes)

            with k.when(channel.index.equals(0) & int(lanes == block.LINE or self.tiling != DIRECT)):
                band.fetch_below(y.index, x.index, self.lines, vectors * lanes)
            row, column = output.row(band.image, band.top + y.index, channel.index), band.left + x.index
            panel = panels + channel.index * band.depth * self.tiling.points, self.rows
            sums = _Block(self, band, (self.rows, vectors), (y.index, x.index), panel, multiply, fetch)
            sums.write(
                output, row, column, (band.height - y.index, channels - channel.index, band.width - x.index)
            )

        with k.loop(0, channels, self.rows) as channel, k.loop(0, band.height, self.lines) as y:
            with k.loop(0, band.width, self.vectors * lanes) as x:
                vectors_left = (band.width - x.index + (lanes - 1)) // lanes
                block.by_height(k, vectors_left, range(self.vectors, 0, -1), emit_block)
