"""Matrix products against packed panels: MatMul, 1x1 convolution and implicit-GEMM convolution."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tallow.targets.cpu.codegen.builder import F32, F64, U8, Type, Val
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels import bfloat, block
from tallow.targets.cpu.kernels.operands import Epilogue, Output, Strided, share, unravel
from tallow.targets.cpu.kernels.summation import MAX_FLOAT32_RUNS
from tallow.targets.cpu.kernels.taps import TapTable
from tallow.targets.cpu.parameters import SIZE, Parameters, named_sizes

UNROLL = 4
PARTIAL_FLOATS = 3  # Of scratch, for each result of a job's panel: a float32 and a float64.


def pack_panels(matrix: np.ndarray, depth_axes: int, width: int) -> np.ndarray:
    """[*batch, *depth, columns] to [*batch, panel, *depth, width], padded with zeros."""
    batch_axes, columns = matrix.ndim - depth_axes - 1, matrix.shape[-1]
    shape = (*matrix.shape[:batch_axes], -(-columns // width), *matrix.shape[batch_axes:-1], width)
    packed = np.zeros(shape, np.float32)
    for index, panel in enumerate(np.moveaxis(packed, batch_axes, 0)):
        part = matrix[..., index * width : (index + 1) * width]
        panel[..., : part.shape[-1]] = part
    return packed


def pack_paired_panels(matrix: np.ndarray, depth_axes: int, width: int) -> np.ndarray:
    return pack_panels(bfloat.pair_rows(matrix), depth_axes, width)


class Gemm(Kernel):
    """[*batch, rows, depth] by panels of `vectors` vectors, summed over taps for a convolution.

    A job takes a block of rows through a range of panels. It goes through the depth in chunks that
    stay in cache, and keeps partial sums in scratch, so the order of a sum never depends on the split.
    Each chunk is one run of a long sum, as `summation` describes.
    """

    rows: int
    vectors: int
    epilogue: Epilogue
    batch: int = 0
    space: int = 0  # The spatial axes of a convolution, or 0 for plain rows.
    # Multiplies pairs of bfloat16. A chunk's depth counts pairs, and so does a convolution's, whose input
    # is paired already. Plain rows are paired here, into scratch.
    is_bfloat16: bool = False
    prefetches_left: bool = True
    prefetches_output: bool = True
    weights: Type = F32  # 16-bit floats are widened as they are loaded.

    def parameters(self) -> Parameters:
        return {
            "batch": [SIZE] * self.batch,  # A convolution's is its groups.
            **named_sizes("rows", "columns", "depth", "row_blocks", "panel_blocks"),
            **named_sizes("chunk_taps", "chunk_depth"),
            "panels": Strided.parameters(self.batch, self.weights),
            "left": TapTable.parameters(self.space) if self.space else Strided.parameters(self.batch + 1),
            "output": Output.parameters(self.epilogue, self.batch + 1),  # Over [*batch, rows], like `left`.
        }

    def emit(self, job: Job) -> None:
        Driver(self, job, Output(job, self.epilogue)).emit()


class Driver:
    """A job's part of a product, and the loops over its depth. `integer_gemm` changes the arithmetic."""

    def __init__(self, spec: Gemm, job: Job, output: Output) -> None:
        self.spec, self.job, self.k, self.output = spec, job, job.k, output
        self.width = spec.vectors * job.isa.lanes
        k, a = job.k, job.arguments
        batch_sizes, rows, self.columns, self.depth = a.batch, a.rows, a.columns, a.depth
        row_blocks, panel_blocks = a.row_blocks, a.panel_blocks
        self.pairs_rows, self.row_floats = spec.is_bfloat16 and not spec.space, self.depth
        if self.pairs_rows:
            self.depth = (self.depth + 1) >> 1
        self.chunk_taps, self.chunk_depth, weights = a.chunk_taps, a.chunk_depth, Strided(a.panels)
        self.left = TapTable(job, a.left) if spec.space else Strided(a.left)

        *self.batch, down, across = unravel(job.index, [*batch_sizes, row_blocks, panel_blocks])
        # Unless the thread's previous job had the same rows, and has left them prepared.
        self.has_new_rows = ~(job.previous - (job.index - across)).below(panel_blocks)
        first, stop = share(job, (rows + (spec.rows - 1)) // spec.rows, row_blocks, down)
        self.tiles, self.top = stop - first, first * spec.rows
        self.height = k.min(stop * spec.rows, rows) - self.top
        panels = (self.columns + (self.width - 1)) // self.width
        self.panels = share(job, panels, panel_blocks, across)
        self.weights = weights.at(*self.batch)
        self.taps = self.left.taps if isinstance(self.left, TapTable) else k.lift(1)
        self.results = self.tiles * (spec.rows * self.width)
        self.past_partials = job.scratch + self.results * PARTIAL_FLOATS

    def emit(self) -> None:
        k, spec, width = self.k, self.spec, self.width
        if isinstance(self.left, TapTable):
            group_start = self.batch[0] * self.row_floats if self.batch else 0
            self.left.build(
                self.past_partials, self.top, self.height, group_start, is_needed=self.has_new_rows
            )
        # All the tiles together fetch the next chunk of weights.
        self.fetch_step = (k.lift(spec.weights.bits // 8 * width) + self.tiles - 1) // self.tiles
        heights = self._heights()
        with (
            k.loop(*self.panels) as panel,
            k.loop(0, self.taps, self.chunk_taps, [k.lift(0)], nonempty=True) as tap,
        ):
            with k.loop(0, k.max(self.depth, 1), self.chunk_depth, tap.carried, nonempty=True) as deep:
                self.column = panel.index * width
                self.is_first_panel = panel.index.equals(self.panels[0]) & self.has_new_rows
                self.tap_range = tap.index, k.min(tap.index + self.chunk_taps, self.taps)
                self.start, self.length = deep.index, k.min(self.chunk_depth, self.depth - deep.index)
                self.is_first = (tap.index | deep.index).equals(0)
                self.is_last = self.tap_range[1].equals(self.taps) & (self.start + self.length).equals(
                    self.depth
                )
                self.chunk = (
                    self.weights + ((panel.index * self.taps + tap.index) * self.depth + self.start) * width
                )
                steps = (self.tap_range[1] - tap.index) * self.length
                following = (self.chunk + steps * width).pointing_to(U8)
                near = self.chunk.pointing_to(U8) + block.NEAR_BYTES
                following = k.select(self.height > block.MAX_STREAMING_ROWS, following, near)
                self._carry_in_float64(deep.carried[0])
                with k.loop(0, self.tiles, nonempty=True) as tile:
                    self._tile(
                        tile.index * spec.rows, heights, following + tile.index * steps * self.fetch_step
                    )
                deep.carried = [deep.carried[0] + 1]
            tap.carried = deep.carried

    def _heights(self) -> Sequence[int]:
        return block.halved_heights(self.spec.rows)

    def _carry_in_float64(self, chunks_done: Val) -> None:
        """Moves the partial sums into float64 every so many chunks, and back before the last."""
        k, lanes, partials = self.k, self.job.isa.lanes, self.job.scratch
        is_due = (chunks_done % MAX_FLOAT32_RUNS).equals(0) | self.is_last
        with k.when((chunks_done >= MAX_FLOAT32_RUNS) & is_due), k.loop(0, self.results, lanes) as at:
            narrow, wide = partials + at.index, (partials + self.results).pointing_to(F64) + at.index
            earlier = k.select(chunks_done.equals(MAX_FLOAT32_RUNS), 0.0, wide.load(lanes))
            wide.store(total := earlier + narrow.load(lanes).to(F64))
            narrow.store(k.select(self.is_last, total.to(F32), 0.0))

    def _tile(self, row: Val, heights: Sequence[int], cursor: Val) -> None:
        k, job, spec = self.k, self.job, self.spec
        rows_left, columns_left = self.height - row, self.columns - self.column
        partial = job.scratch + k.select(self.is_first & self.is_last, 0, row * self.width)
        direct = self.is_last & (rows_left >= spec.rows) & block.fills_block(job, columns_left, spec.vectors)
        direct = direct & int(spec.epilogue.is_light)

        def place() -> list[Val]:
            return self.output.row(*self.batch, self.top + row)

        def emit_block(height: int) -> None:
            totals = self._sums(row, height, partial, cursor)
            if height < spec.rows or not spec.epilogue.is_light:
                return block.spill(job, totals, partial)
            k.either(
                direct,
                lambda: block.write_block(
                    job, self.output, totals, spec.vectors, place(), self.column, columns_left
                ),
                lambda: block.spill(job, totals, partial),
            )

        self._fetch_ahead(row)
        self._prepare(row, k.min(rows_left, spec.rows))
        block.by_height(k, rows_left, heights, emit_block)
        with k.when(self.is_last & ~direct):
            rows, columns = k.min(rows_left, spec.rows), k.min(columns_left, self.width)
            block.write_spilled_block(
                job, self.output, partial, spec.vectors, rows, place(), self.column, columns
            )

    def _row(self, row: Val) -> Val:
        assert isinstance(self.left, Strided)
        return self.left.at(*self.batch, self.top + row)

    def _paired_row(self, row: Val) -> Val:
        pitch = (self.depth + (block.LINE - 1)) & -block.LINE
        return self.past_partials + row * pitch

    def _prepare(self, first: Val, count: Val) -> None:
        """Brings a tile's rows into scratch, if they are not read in place."""
        if not self.pairs_rows:
            return
        with self.k.when(self.is_first_panel & self.is_first), self.k.loop(first, first + count) as row:
            bfloat.narrow(self._row(row.index), self._paired_row(row.index), self.row_floats)

    def _sums(self, row: Val, height: int, partial: Val, cursor: Val) -> list[Val]:
        with self.k.when(~self.is_first, self._chunk_sums(row, height, cursor)) as sums:
            pairs = zip(sums.carried, block.side_by_side(self.job, partial, len(sums.carried)), strict=True)
            sums.carried = [total + earlier.load(self.job.isa.lanes) for total, earlier in pairs]
        return sums.carried

    def _first_totals(self, height: int) -> list[Val]:
        return block.zeros(self.job, height * self.spec.vectors)

    def _add_steps(self, totals: list[Val], lines: list[Val], weights: Val, count: int) -> list[Val]:
        product = bfloat.dot if self.spec.is_bfloat16 else None
        for step in range(count):
            vectors = block.side_by_side(self.job, weights + step * self.width, self.spec.vectors)
            totals = block.accumulate(self.job, totals, [line + step for line in lines], vectors, product)
        return totals

    def _chunk_sums(self, row: Val, height: int, cursor: Val) -> list[Val]:
        k, state = self.k, [self.chunk, cursor, *self._first_totals(height)]
        if isinstance(self.left, Strided):
            rows = [k.min(row + i, self.height - 1) for i in range(height)]
            lines = [self._paired_row(i) if self.pairs_rows else self._row(i) for i in rows]
            return self._run(lines, state)[2:]
        with k.loop(*self.tap_range, 1, state, nonempty=True) as tap:
            tap.carried = self._run(self.left.pointers(tap.index, row, height), tap.carried)
        return tap.carried[2:]

    def _run(self, lines: list[Val], state: list[Val]) -> list[Val]:
        """Goes through the chunk's depth. The state is the weights, the prefetch cursor and the totals."""
        start, stop = self.start, self.start + self.length
        if len(lines) == self.spec.rows:
            start = self.k.select(self.tiles > 1, stop - (self.length & (UNROLL - 1)), start)
            state = self._steps(lines, state, self.start, start, UNROLL)
        return self._steps(lines, state, start, stop, 1)

    def _steps(self, lines: list[Val], state: list[Val], start: Val, stop: Val, unroll: int) -> list[Val]:
        # Every line must be asked for, as a gap costs a whole trip to memory. A lone tile is not unrolled.
        fewest_tiles = min(unroll, 2)
        fetches = -(-unroll * self.width * self.spec.weights.bits // (fewest_tiles * 8 * block.LINE_BYTES))
        fetch_step = self.fetch_step * unroll // fetches
        with self.k.loop(start, stop, unroll, state) as loop:
            weights, cursor, *totals = loop.carried
            totals = self._add_steps(totals, [line + loop.index for line in lines], weights, unroll)
            cursor = block.prefetch_ahead(cursor, fetch_step, fetches)
            loop.carried = [weights + unroll * self.width, cursor, *totals]
        return loop.carried

    def _fetch_ahead(self, row: Val) -> None:
        """Asks for what the next tile reads and writes, which then arrives under this one's sums."""
        k, rows = self.k, self.spec.rows
        with k.when(self.is_last & int(self.spec.prefetches_output)):
            following = self.output.row(*self.batch, self.top + row + rows)
            block.prefetch_block(self.job, self.output, following, rows, self.column, self.width)
        if isinstance(self.left, Strided) and self.spec.prefetches_left:
            start, stop = (at * (1 + self.pairs_rows) for at in (self.start, self.start + self.length))
            with k.when(self.is_first_panel), k.loop(start, stop, block.LINE) as at:
                for i in range(rows):
                    (self._row(row + (rows + i)) + at.index).prefetch(level=2)
