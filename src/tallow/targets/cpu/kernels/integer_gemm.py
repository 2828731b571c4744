"""Exact products and convolutions of 8-bit integers, on the driver of `gemm`.

An element of depth is here a word, as in `dots`. Sums are exact in any order, so they take no chunks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tallow.ir.sizes import Dim
from tallow.targets.cpu.codegen.builder import I32, I64, U8, Type, Val
from tallow.targets.cpu.kernel import Job
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.byte_tables import Lookup
from tallow.targets.cpu.kernels.covering import free_registers, settled
from tallow.targets.cpu.kernels.dots import Dot, add_products, pair_sums, steps_per_word
from tallow.targets.cpu.kernels.gemm import Driver, Gemm
from tallow.targets.cpu.kernels.operands import Strided
from tallow.targets.cpu.kernels.requantize import IntegerOutput
from tallow.targets.cpu.kernels.saturation import ENTRY_HEADER
from tallow.targets.cpu.kernels.taps import TapTable
from tallow.targets.cpu.parameters import SIZE, Address, Parameters


def as_operand(dot: Dot, words: Val) -> Val:
    """Unsigned bytes as `dot` takes them. For "sdot" they move down by 128, and so must their zero point."""
    return words ^ 0x80808080 if dot == "sdot" else words


def minus_zero_point(dot: Dot, zero: Val) -> Val:
    """Times the sum of a column's weights, it is where that column's sums start."""
    return (128 if dot == "sdot" else 0) - zero.to(I32)


class IntegerGemm(Gemm):
    """The left side is seen as bytes. The last word of each of its rows ends in zeros, if it is not full."""

    weights: Type = I32  # Each panel ends with the sums of its columns.
    dot: Dot = "portable"
    is_ragged: bool = True  # Whether the last panel may be narrower than the others.
    words_per_sum: int = 1  # Whose products "pmaddubsw" adds in 16 bits.
    has_excess: bool = False  # See `saturation`.
    has_zero_points: bool = False  # Of the right side.
    lookup: Lookup | None = None

    def parameters(self) -> Parameters:
        left = TapTable.parameters(self.space, U8) if self.space else Strided.parameters(self.batch + 1, U8)
        return {
            **super().parameters(),
            "left": left,
            "steps": SIZE,  # The depth in numbers, where "depth" counts words.
            "excess": SIZE if self.has_excess else None,  # How many words after the first panel it starts.
            "left_zero": Address(U8),
            "right_zero": Strided.parameters(self.batch, I32) if self.has_zero_points else None,
            "table": Address(U8) if self.lookup else None,
        }

    def emit(self, job: Job) -> None:
        _Driver(self, job, IntegerOutput(job, self.epilogue, self.lookup)).emit()


def own_scratch_bytes(words: Dim) -> Dim:
    """Beyond the driver's: a pixel of padding."""
    return 4 * words + 2 * block.LINE_BYTES


class _Driver(Driver):
    """Of the room for partial sums, the start takes a spilled block and the rest the sum of each row."""

    spec: IntegerGemm
    output: IntegerOutput

    def emit(self) -> None:
        k, spec, width, a = self.k, self.spec, self.width, self.job.arguments
        self.zero, self.spilled = a.left_zero.load(), self.job.scratch.pointing_to(I32)
        self.row_sums = self.spilled + spec.rows * width
        self.tap_range, self.start, self.length = (k.lift(0), self.taps), k.lift(0), self.depth
        if isinstance(self.left, TapTable):
            self._build_table(self.left)
        if spec.has_zero_points:
            with k.when(self.has_new_rows):
                self._sum_rows()
        steps = self.taps * self.depth
        self.fetch_step = (k.lift(4 * width) + self.tiles - 1) // self.tiles
        with k.loop(*self.panels) as panel:
            self.column, self.chunk = panel.index * width, self.weights + panel.index * (steps + 1) * width
            self.column_sums = self.chunk + steps * width
            if spec.has_excess:
                self.excess = Strided(a.panels).start + a.excess
                number = (self.chunk.to(I64) - Strided(a.panels).start.to(I64)) // ((steps + 1) * 4 * width)
                self.excess_range = self.excess[number], self.excess[number + 1]
            self._prepare_starts()
            following = (self.column_sums + width).pointing_to(U8)
            with k.loop(0, self.tiles, nonempty=True) as tile:
                self._integer_tile(tile.index * spec.rows, following + tile.index * steps * self.fetch_step)

    def _prepare_starts(self) -> None:
        """Where the sums start is the same for every tile of a panel."""
        k, lanes, factor = self.k, self.job.isa.lanes, minus_zero_point(self.spec.dot, self.zero)
        self.starts = self.row_sums + self.tiles * self.spec.rows
        for at in range(0, self.width, lanes):
            mask = k.first_lanes(self.columns - self.column - at, lanes) if self.spec.is_ragged else None
            (self.starts + at).store(
                self.output.biased((self.column_sums + at).load(lanes) * factor, self.column + at, mask)
            )

    def _build_table(self, table: TapTable) -> None:
        k, lanes, part = self.k, self.job.isa.lanes, Type("u", 32 // steps_per_word(self.spec.dot))
        padding = self.past_partials.pointing_to(I32)
        with k.loop(0, self.depth, lanes) as at:
            (padding + at.index).store(k.splat(self.zero.to(part), lanes * 32 // part.bits))
        (padding.pointing_to(part) + self.job.arguments.steps).pointing_to(I32).store(0)
        table.zeros = padding
        memory = padding + ((self.depth + block.LINE) & -block.LINE)
        group_start = self.batch[0] * self.depth * 4 if self.batch else 0
        table.build(memory, self.top, self.height, group_start, is_needed=self.has_new_rows)

    def _sum_rows(self) -> None:
        k, lanes = self.k, self.job.isa.lanes
        zeros = self.zero.to(I32) * (self.taps * self.job.arguments.steps).to(I32)
        with k.loop(0, self.tiles * self.spec.rows) as row:
            with k.loop(0, self.taps, 1, [k.lift(0, I32.times(lanes))]) as tap:
                if isinstance(self.left, TapTable):
                    (line,) = self.left.pointers(tap.index, row.index, 1)
                else:
                    line = self._row(k.min(row.index, self.height - 1))

                def add_bytes(at: Val, mask: Val | None, total: Val) -> list[Val]:
                    words = (line.pointing_to(I32) + at).load(lanes, mask)
                    pairs = (words & 0x00FF00FF) + ((words >> 8) & 0x00FF00FF)
                    return [total + (pairs & 0xFFFF) + (pairs >> 16)]

                tap.carried = k.sweep(0, self.depth, lanes, add_bytes, tap.carried)
            self.row_sums[row.index] = k.fold_lanes(tap.carried[0], Val.__add__) - zeros

    def _row(self, row: Val) -> Val:
        return super()._row(row).pointing_to(I32)

    def _first_totals(self, height: int) -> list[Val]:
        starts = block.side_by_side(self.job, self.starts, self.spec.vectors)
        return [pointer.load(self.job.isa.lanes) for pointer in starts] * height

    def _add_steps(self, totals: list[Val], lines: list[Val], weights: Val, count: int) -> list[Val]:
        k, job, dot, vectors = self.k, self.job, self.spec.dot, self.spec.vectors
        together, totals = self.spec.words_per_sum if count > 1 else 1, list(totals)
        for first in range(0, count, together):
            steps = range(first, first + together)
            places = [block.side_by_side(job, weights + step * self.width, vectors) for step in steps]
            right = [[pointer.load(job.isa.lanes) for pointer in each] for each in places]
            for i, line in enumerate(lines):
                words = ((line.pointing_to(I32) + step).load(once=True) for step in steps)
                left = [as_operand(dot, k.splat(word, job.isa.lanes)) for word in words]
                for j in range(vectors):
                    total = totals[i * vectors + j]
                    if together == 1:
                        total = add_products(dot, total, left[0], right[0][j])
                    else:
                        pairs = pair_sums(left[0], right[0][j]) + pair_sums(left[1], right[1][j])
                        total = add_products("pmaddwd", total, pairs, k.lift(1, pairs.type))
                    totals[i * vectors + j] = total if dot == "vnni" else settled(job, total)
        return totals

    def _add_excess(self, totals: list[Val], row: Val, height: int) -> list[Val]:
        start, stop = (at.to(I64) for at in self.excess_range)
        with self.k.loop(start, stop, ENTRY_HEADER + self.width, totals) as each:
            entry = self.excess + each.index
            if isinstance(self.left, TapTable):
                lines = self.left.pointers(entry[0].to(I64), row, height)
            else:
                lines = [self._row(self.k.min(row + i, self.height - 1)) for i in range(height)]
            lines = [line + entry[1].to(I64) for line in lines]
            each.carried = self._add_steps(each.carried, lines, entry + ENTRY_HEADER, 1)
        return each.carried

    def _exact_sums(self, row: Val, height: int, cursor: Val) -> list[Val]:
        k, lanes, vectors = self.k, self.job.isa.lanes, self.spec.vectors
        free_registers(self.job)
        totals = self._chunk_sums(row, height, cursor)
        if self.spec.has_excess:
            totals = self._add_excess(totals, row, height)
        if self.spec.has_zero_points:
            first = Strided(self.job.arguments.right_zero).at(*self.batch) + self.column
            for j in range(vectors):
                zeros = (first + j * lanes).load(
                    lanes, k.first_lanes(self.columns - self.column - j * lanes, lanes)
                )
                for i in range(height):
                    totals[i * vectors + j] = totals[i * vectors + j] - zeros * self.row_sums[row + i]
        return totals

    def _integer_tile(self, row: Val, cursor: Val) -> None:
        k, job, spec, output = self.k, self.job, self.spec, self.output
        rows_left, columns_left = self.height - row, k.min(self.columns - self.column, self.width)
        masks = spec.is_ragged and job.isa.cheap_masks
        fills = columns_left.equals(self.width) | int(masks or not spec.is_ragged)
        direct = (rows_left >= spec.rows) & fills & int(output.is_light)

        def writer() -> Callable[[Sequence[Val], Sequence[list[Val]]], None]:
            return output.row_writer(spec.vectors, self.column, columns_left if masks else None)

        def from_registers(totals: list[Val]) -> None:
            rows = [output.row(*self.batch, self.top + row)]
            while len(rows) < spec.rows:
                rows.append(output.moved(rows[-1], 1))
            writer()(totals, rows)

        def emit_block(height: int) -> None:
            totals = self._exact_sums(row, height, cursor)
            if height < spec.rows or not output.is_light:
                return block.spill(job, totals, self.spilled)
            k.either(direct, lambda: from_registers(totals), lambda: block.spill(job, totals, self.spilled))

        def by_rows() -> None:
            write = writer()
            with k.loop(0, rows, 1, corner, nonempty=True) as each:
                pointers = block.side_by_side(job, self.spilled + each.index * self.width, spec.vectors)
                write([pointer.load(job.isa.lanes) for pointer in pointers], [each.carried])
                each.carried = output.moved(each.carried, 1)

        def by_vectors() -> None:
            block.write_spilled(
                job, output, self.spilled, self.width, rows, corner, self.column, columns_left
            )

        block.by_height(k, rows_left, block.halved_heights(spec.rows), emit_block)
        with k.when(~direct):
            rows, corner = k.min(rows_left, spec.rows), output.row(*self.batch, self.top + row)
            if spec.is_ragged and not masks:
                k.either(fills, by_rows, by_vectors)
            else:
                by_rows()
