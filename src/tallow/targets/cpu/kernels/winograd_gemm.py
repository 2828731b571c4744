"""Matrix products by Winograd's inner product, for CPUs whose adders stand idle beside their multipliers.

    x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1

The last two terms are summed once for a row and once for a column. Some products are taken so and the
others plainly, to keep both kinds of unit busy; `winograd_loops` says which.

Adding x to w is only accurate where they are alike in size, so both are scaled by powers of two: each row
of x, each column of w, and each step of depth from the one to the other. A product then errs about as a
plain one does. Where no scaling helps, as for sparse weights or a row that is not finite, the same data is
multiplied plainly.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from tallow.targets.cpu.codegen.builder import F32, I32, U8, Operand, Type, Val
from tallow.targets.cpu.kernel import Job
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.block import LINE, LINE_BYTES
from tallow.targets.cpu.kernels.gemm import Driver, Gemm
from tallow.targets.cpu.kernels.operands import Output
from tallow.targets.cpu.kernels.taps import TapTable
from tallow.targets.cpu.kernels.winograd_loops import MAX_ROWS, PAIRINGS, VECTORS

# Weights count as dense if few are this far below the rest. Of normal ones 1.2% are.
TINY, MAX_TINY_SHARE = 1 / 64, 0.125
# A sum of pairs may be this many times the root of their number. More means two outliers side by side, whose
# product would swamp the sum. Of normal weights, at most one column in millions comes so far by chance.
MAX_PAIRS = 6 * 3**0.5
_SAFE_SQUARES = 2.0**-80, 2.0**80
_Size = TypeVar("_Size", int, Val)


def padded_depth(depth: _Size, lanes: int) -> _Size:
    steps = PAIRINGS[lanes].steps
    return (depth + (steps - 1)) // steps * steps


def row_floats(depth: _Size, lanes: int) -> _Size:
    """Of scratch, for a scaled row and a spare line. An odd count of lines spares the cache's sets."""
    return ((padded_depth(depth, lanes) + (2 * LINE - 1)) // LINE | 1) * LINE


def packed_floats(depth: int, columns: int, width: int) -> int:
    """The panels; each column's scale and sum of pairs; whether they are dense; each step's scale."""
    lanes = width // VECTORS
    return -(-columns // width) * width * (padded_depth(depth, lanes) + 2) + LINE + row_floats(depth, lanes)


def _power_of_two(size: np.ndarray) -> np.ndarray:
    """One within a factor of 1.5 whose inverse is normal too. For zero it is one."""
    return np.ldexp(np.float32(1), np.frexp(size * np.float32(0.7))[1].clip(-120, 120))


def pack_scaled_panels(matrix: np.ndarray, depth_axes: int, width: int) -> np.ndarray:
    """[*batch, *depth, columns] to [*batch, `packed_floats`]."""
    batch, columns = matrix.shape[: -depth_axes - 1], matrix.shape[-1]
    depth = int(np.prod(matrix.shape[len(batch) : -1]))
    packed = np.zeros((*batch, packed_floats(depth, columns, width)), np.float32)
    with np.errstate(all="ignore"):
        for index in np.ndindex(batch):
            if not _pack(matrix[index], packed[index], depth, width, is_dense=True):
                _pack(matrix[index], packed[index], depth, width, is_dense=False)
    return packed


def _pack(matrix: np.ndarray, packed: np.ndarray, depth: int, width: int, *, is_dense: bool) -> bool:
    """False if the weights turn out not to be dense. Others are not scaled."""
    pairing = PAIRINGS[width // VECTORS]
    count, padded = -(-matrix.shape[-1] // width), padded_depth(depth, pairing.lanes)
    panels, by_column, flag, by_step = np.split(
        packed, np.cumsum([count * padded * width, count * 2 * width, LINE])
    )
    panels, by_column = panels.reshape(count, padded, width), by_column.reshape(count, 2, width)
    flag[0], step_sizes = is_dense, np.zeros(padded, np.float32)
    for index, (panel, (scales, pairs)) in enumerate(zip(panels, by_column, strict=True)):
        part = matrix[..., index * width : (index + 1) * width]
        panel[:depth].reshape(*part.shape[:-1], width)[..., : part.shape[-1]] = part
        scales[:], pairs[:] = 1, 0
        if is_dense:
            sizes = np.abs(panel)
            scales[:] = _power_of_two(np.einsum("kj->j", sizes) / depth)
            step_sizes += np.einsum("kj,j->k", sizes, 1 / scales)
    if not is_dense:
        by_step[:depth] = 1
        return True

    # Mixed signs keep the sums of pairs small where x or w is mostly positive.
    signs = np.where(np.arange(padded) ** 2 % 251 % 2, np.float32(-1), np.float32(1))
    steps = signs * _power_of_two(step_sizes / matrix.shape[-1])
    by_step[:padded] = steps * (step_sizes != 0)
    large = live = 0
    for panel, (scales, pairs) in zip(panels, by_column, strict=True):
        panel *= 1 / scales
        panel *= 1 / steps[:, None]
        sizes = np.sqrt(np.einsum("kj,kj->j", panel, panel) / depth)
        panel *= 1 / _power_of_two(sizes)
        scales *= _power_of_two(sizes) * (sizes != 0)
        vectors = np.hsplit(panel, VECTORS), np.split(pairs, VECTORS)
        for part, sums, start in zip(*vectors, pairing.starts, strict=True):
            firsts, seconds = part[start :: pairing.period], part[start + 1 :: pairing.period]
            sums[:] = np.einsum("kj,kj->j", firsts, seconds, dtype=np.float64)
        large += int(np.count_nonzero(np.abs(panel) >= TINY))
        live += int(np.count_nonzero(sizes))
    is_finite = np.isfinite(step_sizes).all() and np.isfinite(by_column).all()
    is_even = (np.abs(by_column[:, 1]) <= MAX_PAIRS * (depth / pairing.period) ** 0.5).all()
    return bool(is_finite and is_even and large >= (1 - MAX_TINY_SHARE) * live * np.count_nonzero(step_sizes))


def _whole_vector(count: int) -> int:
    return 1 << (count - 1).bit_length()


class WinogradGemm(Gemm):
    """`Gemm` on `pack_scaled_panels`, for AVX2 or AVX-512. A job scales its rows into scratch.

    There a row's taps lie side by side, so a chunk runs through them. Its depth is padded.
    """

    def emit(self, job: Job) -> None:
        _Driver(self, job, Output(job, self.epilogue)).emit()


class _Driver(Driver):
    def __init__(self, spec: Gemm, job: Job, output: Output) -> None:
        super().__init__(spec, job, output)
        k, self.lanes, self.pairing = self.k, job.isa.lanes, PAIRINGS[job.isa.lanes]
        self.length_of_row = self.depth * self.taps
        self.depth, self.taps = padded_depth(self.length_of_row, self.lanes), k.lift(1)
        self.pitch, self.scaled = row_floats(self.length_of_row, self.lanes), self.past_partials
        self.gathered = self.scaled + self.tiles * spec.rows * self.pitch  # A tile's taps, side by side.
        self.past_partials = self.gathered + bool(spec.space) * spec.rows * self.pitch
        columns = (self.columns + (self.width - 1)) // self.width * self.width
        self.by_column = self.weights + columns * self.depth
        flag = self.by_column + 2 * columns
        self.is_dense, self.by_step = flag.load().differs(0), flag + LINE
        # Bytes of the next chunk that a row fetches in each pass. One tile streams well by itself.
        rows, pass_bytes = (self.height + 1) & -2, 4 * self.pairing.steps * self.width
        self.row_fetch = k.select(self.tiles > 1, (rows + (pass_bytes - 1)) // rows, 0)

    def _heights(self) -> Sequence[int]:
        return self.pairing.heights

    def _place(self, tile: Val, row: Operand, step: Val) -> Val:
        """Of a scaled element. `tile` is the first of the rows that are multiplied together."""
        start = self.scaled + tile * self.pitch
        if not self.pairing.interleaves:
            return start + row * self.pitch + step
        return start + (step & -self.lanes) * self.spec.rows + (step & (self.lanes - 1)) + row * self.lanes

    def _inverses(self, tile: Val) -> Val:
        """Where a tile's rows have their inverse scales, in the spare room at its end."""
        return self.scaled + (tile + self.spec.rows) * self.pitch + -MAX_ROWS

    def _pairs(self, tile: Val, start: int) -> Val:
        """Where they have their sums of pairs from `start`, or NaN if they are multiplied plainly."""
        return self._inverses(tile) + -MAX_ROWS * (1 + self.pairing.starts.index(start))

    def _prepare(self, row: Val, count: Val) -> None:
        k, together = self.k, self.spec.rows if self.spec.rows % 4 else 4
        with (
            k.when(self.is_first_panel & self.is_first),
            k.loop(row, row + count, together, nonempty=True) as first,
        ):
            if isinstance(self.left, TapTable):
                sources = self._gathered(self.left, first.index, together)
            else:
                sources = [self._row(k.min(first.index + i, self.height - 1)) for i in range(together)]
            self._scale(sources, row, first.index - row)

    def _gathered(self, table: TapTable, first: Val, count: int) -> list[Val]:
        k, targets = self.k, [self.gathered + i * self.pitch for i in range(count)]
        with k.loop(0, table.taps, nonempty=True) as tap:
            sources = table.pointers(tap.index, first, count)
            with k.loop(0, self.row_floats, self.lanes, nonempty=True) as at:
                mask = k.first_lanes(self.row_floats - at.index, self.lanes)
                for source, target in zip(sources, targets, strict=True):
                    value = (source + at.index).load(self.lanes, mask)
                    # The excess falls on the next tap, or on the spare line.
                    (target + (tap.index * self.row_floats + at.index)).store(value)
        return targets

    def _scale(self, sources: list[Val], tile: Val, first: Val) -> None:
        k, lanes, count = self.k, self.lanes, len(sources)
        period, starts = self.pairing.period, sorted(set(self.pairing.starts))
        phases = k.vector([lane % period for lane in range(lanes)], I32)
        with k.loop(0, self.depth, lanes, [phases, *block.zeros(self.job, 3 * count)], nonempty=True) as at:
            phases, *state = at.carried
            following = phases + lanes % period
            at.carried = [k.select(following.equals(period), 0, following)]
            mask = k.first_lanes(self.length_of_row - at.index, lanes)
            steps = (self.by_step + at.index).load(lanes)
            for i, x in enumerate([(source + at.index).load(lanes, mask) * steps for source in sources]):
                self._place(tile, first + i, at.index).store(x)
                earlier, squares, pairs = state[3 * i : 3 * i + 3]
                if lanes % period:
                    neighbours = k.shuffle(earlier, x, range(lanes - 1, 2 * lanes - 1))
                    pairs = k.select(phases.equals(1), k.fma(x, neighbours, pairs), pairs)
                else:  # Each lane keeps its phase, so they are told apart after the loop.
                    pairs = k.fma(x, k.shuffle(x, x, [lane & -2 for lane in range(lanes)]), pairs)
                at.carried += [x, k.fma(x, x, squares), pairs]

        def sum_each(vectors: list[Val]) -> Val:
            return block.sum_each(vectors + vectors[-1:] * (_whole_vector(count) - count))

        def ending_at(phase: int, pairs: Val) -> Val:
            kept = [lane if lane % period == phase else lanes for lane in range(lanes)]
            return pairs if lanes % period else k.shuffle(pairs, k.lift(0, pairs.type), kept)

        squares = sum_each(at.carried[2::3])
        sums = [sum_each([ending_at(start + 1, x) for x in at.carried[3::3]]) for start in starts]
        is_zero = squares.equals(0)
        with k.when(is_zero.bits_as(Type("u", is_zero.type.lanes)).differs(0), [is_zero]) as sure:
            with k.loop(0, self.depth, lanes, block.zeros(self.job, count), nonempty=True) as at:
                xs = [self._place(tile, first + i, at.index).load(lanes) for i in range(count)]
                at.carried = [k.select(x.differs(0), 1.0, y) for x, y in zip(xs, at.carried, strict=True)]
            sure.carried = [sum_each(at.carried).equals(0)]  # The squares of tiny numbers are zero too.
        (is_zero,) = sure.carried

        is_safe = (squares > _SAFE_SQUARES[0]) & (squares < _SAFE_SQUARES[1])
        mean = (squares / self.length_of_row.to(F32)).bits_as(I32.times(squares.type.lanes))
        exponent = k.select(is_safe & self.is_dense, ((mean >> 23) - 126) >> 1, 0)
        scales, inverses = (((127 + e) << 23).bits_as(squares.type) for e in (-exponent, exponent))
        sums = [pairs * scales * scales for pairs in sums]
        for pairs in sums:
            is_safe &= pairs * pairs <= self.length_of_row.to(F32) * (MAX_PAIRS**2 / period)
        for start, pairs in zip(starts, sums, strict=True):
            pairs = k.select((is_safe | is_zero) & self.is_dense, pairs, float("nan"))
            (self._pairs(tile, start) + first).store(pairs)
        (self._inverses(tile) + first).store(k.select(is_zero & self.is_dense, 0.0, inverses))
        factors = [k.splat(scales[i], lanes) for i in range(count)]
        with k.loop(0, self.depth, lanes, nonempty=True) as at:
            for i, factor in enumerate(factors):
                place = self._place(tile, first + i, at.index)
                place.store(place.load(lanes) * factor)

    def _fetch_ahead(self, row: Val) -> None:
        """The next panel's scales and sums of pairs lie apart from its weights."""
        super()._fetch_ahead(row)
        with self.k.when(row.equals(0)):
            for at in range(0, 2 * self.width, LINE):
                (self.by_column + (2 * (self.column + self.width) + at)).prefetch(level=2)

    def _of_columns(self, part: int) -> list[Val]:
        start = self.by_column + 2 * self.column + part * self.width
        return [x.load(self.lanes) for x in block.side_by_side(self.job, start, self.spec.vectors)]

    def _sums(self, row: Val, height: int, partial: Val, cursor: Val) -> list[Val]:
        with self.k.when(self.is_last, super()._sums(row, height, partial, cursor)) as sums:
            inverses = self._inverses(row)
            factors = itertools.product([inverses[i] for i in range(height)], self._of_columns(0))
            sums.carried = [
                x * scale * inverse for x, (inverse, scale) in zip(sums.carried, factors, strict=True)
            ]
        return sums.carried

    def _chunk_sums(self, row: Val, height: int, cursor: Val) -> list[Val]:
        """A row's result does not depend on which others share its tile."""
        k, vectors, pairs = self.k, self.spec.vectors, [self._pairs(row, at) for at in self.pairing.starts]
        flags = pairs[0].load(_whole_vector(height))
        is_plain = flags.differs(flags)
        plain_rows = is_plain.bits_as(Type("u", flags.type.lanes))
        with k.when(plain_rows.differs(-1), block.zeros(self.job, height * vectors)) as paired:
            with k.when(self.is_first, paired.carried) as first:
                by_column = [-x for x in self._of_columns(1)]
                first.carried = [by_column[j] - pairs[j][i] for i in range(height) for j in range(vectors)]
            paired.carried = self._by_pairs(row, cursor, first.carried)
        with k.when(plain_rows.differs(0), paired.carried) as mended:
            state = [self.chunk, cursor, *block.zeros(self.job, height * vectors)]
            unroll = self.pairing.period if self.pairing.interleaves else 1  # Its places cost more to find.
            with k.loop(self.start, self.start + self.length, unroll, state, nonempty=True) as step:
                weights, cursor, *totals = step.carried
                scalars = [self._place(row, i, step.index) for i in range(height)]
                totals = self._add_steps(totals, scalars, weights, unroll)
                cursor = block.prefetch_ahead(cursor, self.fetch_step, unroll)
                step.carried = [weights + unroll * self.width, cursor, *totals]
            totals = step.carried[2:]
            masks = [k.splat(is_plain[i], self.lanes) for i in range(height) for _ in range(vectors)]
            mended.carried = [k.select(*choice) for choice in zip(masks, totals, mended.carried, strict=True)]
        return mended.carried

    def _by_pairs(self, row: Val, cursor: Val, totals: list[Val]) -> list[Val]:
        k, height, steps = self.k, len(totals) // self.spec.vectors, self.pairing.steps
        end, line = (self.chunk + self.length * self.width).pointing_to(U8), self._place(row, 0, self.start)
        if self.pairing.interleaves:

            def run(fetches: int, *more: int) -> list[Val]:
                """With the fewest prefetches that leave out no line."""
                stride = self.fetch_step * (steps // fetches)
                if more:
                    return k.either(stride > LINE_BYTES, lambda: run(*more), lambda: run(fetches))
                return self.pairing.run(totals, [self.chunk, cursor, line], [end, stride], fetches=fetches)

            return run(1, 2, 4, steps) if height == self.spec.rows else run(4, steps)
        fetch, cursor = self.row_fetch * height, end + self.length // steps * self.row_fetch * row
        given = [end, k.max((fetch + (LINE_BYTES - 1)) // LINE_BYTES, 1), k.min(fetch, LINE_BYTES)]
        given += [self.pitch * (4 * odd) for odd in range(1, height, 2)]
        return self.pairing.run(totals, [self.chunk, cursor, line], given)
