"""Matrix products by Winograd's inner product, for CPUs whose adders stand idle beside their multipliers.

    x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1

The last two terms are summed once for a row and once for a column. Of each three steps of depth, two are
taken so and one plainly, which fills two multipliers and two adders alike.

Adding x to w is only accurate where they are alike in size, so both are scaled by powers of two: each row
of x, each column of w, and each step of depth from the one to the other. A product then errs about as a
plain one does. Where no scaling helps, as for sparse weights or a row that is not finite, the same data is
multiplied plainly.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from tallow.targets.cpu.codegen.builder import F32, I32, U8, Type, Val
from tallow.targets.cpu.kernel import Job
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.block import LINE, LINE_BYTES
from tallow.targets.cpu.kernels.gemm import Driver, Gemm
from tallow.targets.cpu.kernels.operands import Output
from tallow.targets.cpu.kernels.taps import TapTable

TRIPLE = 3
ROWS, VECTORS = 8, 2  # Of the register block. Its totals take half the registers, and `_loop` the rest.
# Weights count as dense if few are this far below the rest. Of normal ones 1.2% are.
TINY, MAX_TINY_SHARE = 1 / 64, 0.125
# A sum of pairs may be this many times the root of the depth. More means two outliers side by side, whose
# product would swamp the sum. Of normal weights, at most one column in millions comes so far by chance.
MAX_PAIRS = 6
_SAFE_SQUARES = 2.0**-80, 2.0**80
_Size = TypeVar("_Size", int, Val)


def padded_depth(depth: _Size) -> _Size:
    return (depth + (TRIPLE - 1)) // TRIPLE * TRIPLE


def row_floats(depth: _Size) -> _Size:
    """Of scratch, for a scaled row and a spare line. An odd count of lines spares the cache's sets."""
    return ((padded_depth(depth) + (2 * LINE - 1)) // LINE | 1) * LINE


def packed_floats(depth: int, columns: int, width: int) -> int:
    """The panels; each column's scale and sum of pairs; whether they are dense; each step's scale."""
    return -(-columns // width) * width * (padded_depth(depth) + 2) + LINE + row_floats(depth)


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
    count, padded = -(-matrix.shape[-1] // width), padded_depth(depth)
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
        pairs[:] = np.einsum("kj,kj->j", panel[0::TRIPLE], panel[1::TRIPLE], dtype=np.float64)
        large += int(np.count_nonzero(np.abs(panel) >= TINY))
        live += int(np.count_nonzero(sizes))
    is_finite = np.isfinite(step_sizes).all() and np.isfinite(by_column).all()
    is_even = (np.abs(by_column[:, 1]) <= MAX_PAIRS * depth**0.5).all()
    return bool(is_finite and is_even and large >= (1 - MAX_TINY_SHARE) * live * np.count_nonzero(step_sizes))


class WinogradGemm(Gemm):
    """`Gemm` on `pack_scaled_panels`, for AVX-512. A job scales its rows into scratch.

    There a row's taps lie side by side, so a chunk runs through them. Its depth is a multiple of three.
    """

    def emit(self, job: Job) -> None:
        _Driver(self, job, Output(job, self.epilogue)).emit()


class _Driver(Driver):
    def __init__(self, spec: Gemm, job: Job, output: Output) -> None:
        super().__init__(spec, job, output)
        k, self.lanes = self.k, job.isa.lanes
        self.length_of_row = self.depth * self.taps
        self.depth, self.taps = padded_depth(self.length_of_row), k.lift(1)
        self.pitch, self.scaled = row_floats(self.length_of_row), self.past_partials
        self.past_partials += self.tiles * spec.rows * self.pitch
        columns = (self.columns + (self.width - 1)) // self.width * self.width
        self.by_column = self.weights + columns * self.depth
        flag = self.by_column + 2 * columns
        self.is_dense, self.by_step = flag.load().differs(0), flag + LINE
        # Bytes of the next chunk that a row fetches with each triple. One tile streams well by itself.
        rows = (self.height + 1) & -2
        self.row_fetch = k.select(self.tiles > 1, (rows + (4 * TRIPLE * self.width - 1)) // rows, 0)

    def _heights(self) -> Sequence[int]:
        return range(self.spec.rows, 0, -2)

    def _scaled_row(self, row: Val) -> Val:
        return self.scaled + row * self.pitch

    def _numbers(self, tile: Val) -> tuple[Val, Val]:
        """Where a tile's rows have their sums of pairs (NaN if multiplied plainly) and inverse scales."""
        spare = self._scaled_row(tile + 1) + -LINE
        return spare, spare + ROWS

    def _prepare(self, row: Val, count: Val) -> None:
        k, together = self.k, 4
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
        k, targets = self.k, [self._scaled_row(first + i) for i in range(count)]
        with k.loop(0, table.taps, nonempty=True) as tap:
            sources = table.pointers(tap.index, first, count)
            with k.loop(0, self.row_floats, self.lanes, nonempty=True) as at:
                mask = k.first_lanes(self.row_floats - at.index, self.lanes)
                for source, target in zip(sources, targets, strict=True):
                    value = (source + at.index).load(self.lanes, mask)
                    (target + (tap.index * self.row_floats + at.index)).store(value, mask)
        return targets

    def _scale(self, sources: list[Val], tile: Val, first: Val) -> None:
        k, lanes, count = self.k, self.lanes, len(sources)
        words, targets = I32.times(lanes), [self._scaled_row(tile + first + i) for i in range(count)]
        phases = k.vector([lane % TRIPLE for lane in range(lanes)], I32)
        with k.loop(0, self.depth, lanes, [phases, *block.zeros(self.job, 4 * count)], nonempty=True) as at:
            phases, *state = at.carried
            at.carried = [k.select(phases.equals(TRIPLE - 1), 0, phases + lanes % TRIPLE)]
            mask = k.first_lanes(self.length_of_row - at.index, lanes)
            steps = (self.by_step + at.index).load(lanes)
            for i, x in enumerate([(source + at.index).load(lanes, mask) * steps for source in sources]):
                (targets[i] + at.index).store(x)
                earlier, squares, pairs, bits = state[4 * i : 4 * i + 4]
                neighbours = k.shuffle(earlier, x, range(lanes - 1, 2 * lanes - 1))
                pairs = k.select(phases.equals(1), k.fma(x, neighbours, pairs), pairs)
                bits = (bits.bits_as(words) | x.bits_as(words)).bits_as(x.type)
                at.carried += [x, k.fma(x, x, squares), pairs, bits]
        squares, pairs = (block.sum_each(at.carried[part::4]) for part in (2, 3))
        is_zero = block.sum_each(
            [(bits.bits_as(words) << 1).differs(0).to(I32) for bits in at.carried[4::4]]
        ).equals(0)

        is_safe = (squares > _SAFE_SQUARES[0]) & (squares < _SAFE_SQUARES[1])
        mean = (squares / self.length_of_row.to(F32)).bits_as(I32.times(count))
        exponent = k.select(is_safe & self.is_dense, ((mean >> 23) - 126) >> 1, 0)
        scales, inverses = (((127 + e) << 23).bits_as(squares.type) for e in (-exponent, exponent))
        pairs = pairs * scales * scales
        is_safe &= pairs * pairs <= self.length_of_row.to(F32) * MAX_PAIRS**2
        pairs = k.select((is_safe | is_zero) & self.is_dense, pairs, float("nan"))
        inverses = k.select(is_zero & self.is_dense, 0.0, inverses)
        factors = [k.splat(scales[i], lanes) for i in range(count)]
        with k.loop(0, self.depth, lanes, nonempty=True) as at:
            for target, factor in zip(targets, factors, strict=True):
                (target + at.index).store((target + at.index).load(lanes) * factor)
        for place, numbers in zip(self._numbers(tile), (pairs, inverses), strict=True):
            (place + first).store(numbers)

    def _of_columns(self, part: int) -> list[Val]:
        start = self.by_column + 2 * self.column + part * self.width
        return [x.load(self.lanes) for x in block.side_by_side(self.job, start, self.spec.vectors)]

    def _sums(self, row: Val, height: int, partial: Val, cursor: Val) -> list[Val]:
        with self.k.when(self.is_last, super()._sums(row, height, partial, cursor)) as sums:
            inverses = self._numbers(row)[1]
            factors = itertools.product([inverses[i] for i in range(height)], self._of_columns(0))
            sums.carried = [
                x * scale * inverse for x, (inverse, scale) in zip(sums.carried, factors, strict=True)
            ]
        return sums.carried

    def _chunk_sums(self, row: Val, height: int, cursor: Val) -> list[Val]:
        """A row's result does not depend on which others share its tile."""
        k, vectors, pairs = self.k, self.spec.vectors, self._numbers(row)[0]
        is_plain = pairs.load(height).differs(pairs.load(height))
        plain_rows = is_plain.bits_as(Type("u", height))
        with k.when(plain_rows.differs(-1), block.zeros(self.job, height * vectors)) as paired:
            with k.when(self.is_first, paired.carried) as first:
                by_column = [-x for x in self._of_columns(1)]
                first.carried = [x - pairs[i] for i in range(height) for x in by_column]
            paired.carried = self._triples(row, first.carried)
        with k.when(plain_rows.differs(0), paired.carried) as mended:
            lines, stop = [self._scaled_row(row + i) for i in range(height)], self.start + self.length
            masks = [k.splat(is_plain[i], self.lanes) for i in range(height) for _ in range(vectors)]
            totals = [k.select(mask, 0.0, total) for mask, total in zip(masks, mended.carried, strict=True)]
            with k.loop(self.start, stop, 1, [self.chunk, cursor, *totals], nonempty=True) as step:
                start, cursor, *totals = step.carried
                weights = block.side_by_side(self.job, start, vectors)
                added = block.accumulate(self.job, totals, [line + step.index for line in lines], weights)
                totals = [k.select(*choice) for choice in zip(masks, added, totals, strict=True)]
                step.carried = [start + self.width, block.prefetch_ahead(cursor, self.fetch_step), *totals]
            mended.carried = step.carried[2:]
        return mended.carried

    def _triples(self, row: Val, totals: list[Val]) -> list[Val]:
        k, count, height = self.k, len(totals), len(totals) // self.spec.vectors
        end, fetch = (self.chunk + self.length * self.width).pointing_to(U8), self.row_fetch * height
        cursor = end + self.length // TRIPLE * self.row_fetch * row
        changed = [*totals, self.chunk, cursor, self._scaled_row(row) + self.start]
        given = [end, k.max((fetch + (LINE_BYTES - 1)) // LINE_BYTES, 1), k.min(fetch, LINE_BYTES)]
        given += [self.pitch * (4 * odd) for odd in range(1, height, 2)]
        constraints = [f"=&{{zmm{n}}}" for n in range(count)] + ["=&r"] * 3 + [*map(str, range(len(changed)))]
        constraints += ["r"] * len(given) + [f"~{{zmm{n}}}" for n in range(count, 32)]
        constraints += ["~{rax}", "~{memory}", "~{flags}"]
        results = "{" + ", ".join(str(x.type) for x in changed) + "}"
        code, operands = ";".join(_loop(height, self.spec.vectors)), ", ".join(map(str, changed + given))
        call = k.emit(F32, f'call {results} asm sideeffect "{code}", "{",".join(constraints)}"({operands})')
        return [k.emit(x.type, f"extractvalue {results} {call.name}, {n}") for n, x in enumerate(totals)]


def _loop(rows: int, vectors: int) -> Iterator[str]:
    """The innermost loop, in assembly, for an even number of rows. The totals are the first registers.

    LLVM would choose `vbroadcastss`, which takes an adder's turn where `vpbroadcastd` is only a load. Loads
    run a row ahead, which keeps all four pipes fed beside another thread. So it reads one triple too many.
    """
    registers, count = (f"%zmm{n}" for n in range(32)), rows * vectors
    totals = [list(itertools.islice(registers, vectors)) for _ in range(rows)]
    w0, w1, w2, lefts, rights = (list(itertools.islice(registers, vectors)) for _ in range(5))
    xs = [list(itertools.islice(registers, TRIPLE)) for _ in range(2)]
    weights, cursor, line = (f"${count + n}" for n in range(3))
    end, fetches, fetch_stride, *odd_pitches = (f"${2 * (count + 3) + n}" for n in range(3 + rows // 2))

    def load_row(i: int) -> Iterator[str]:
        power = i % rows & -(i % rows)  # An address may scale its index by a power of two.
        index = f",{odd_pitches[i // power // 2]},{power}" if power else ""
        for step, x in enumerate(xs[i % 2], TRIPLE * (i // rows)):
            yield f"vpbroadcastd {4 * step}({line}{index}), {x}"

    def load_weights(step: int, targets: list[str]) -> Iterator[str]:
        return (f"vmovups {64 * n}({weights}), {w}" for n, w in enumerate(targets, step * vectors))

    def multiply_add(firsts: list[str], seconds: list[str], row: list[str]) -> Iterator[str]:
        return (f"vfmadd231ps {', '.join(operands)}" for operands in zip(firsts, seconds, row, strict=True))

    yield from (*load_row(0), *load_weights(0, w0 + w1 + w2), ".p2align 5", "1:")
    for i, row in enumerate(totals):
        (x0, x1, x2), is_last = xs[i % 2], i == rows - 1
        yield from load_row(i + 1)
        for j in range(vectors):
            yield from (f"vaddps {x0}, {w1[j]}, {lefts[j]}", f"vaddps {x1}, {w0[j]}, {rights[j]}")
        yield from load_weights(TRIPLE, w0 + w1) if is_last else ()
        yield from multiply_add([x2] * vectors, w2, row)
        yield from load_weights(TRIPLE + 2, w2) if is_last else ()
        yield from multiply_add(lefts, rights, row)
    yield f"movq {fetches}, %rax"
    yield from ("2:", f"prefetcht1 ({cursor})", f"addq {fetch_stride}, {cursor}", "decq %rax", "jnz 2b")
    yield from (f"addq $${64 * TRIPLE * vectors}, {weights}", f"addq $${4 * TRIPLE}, {line}")
    yield from (f"cmpq {end}, {weights}", "jb 1b")
