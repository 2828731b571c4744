"""Attention with its scores kept in scratch: one kernel for blocks of queries, and one for a few."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tallow.ir.sizes import Dim
from tallow.ops.attention import ZeroRows
from tallow.targets.cpu.codegen.builder import F32, F64, I32, Operand, Val
from tallow.targets.cpu.codegen.formulas import render
from tallow.targets.cpu.codegen.vector_math import exp, exp_of_negative
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.covering import cover
from tallow.targets.cpu.kernels.operands import Epilogue, Strided, each_unit, grid_parameters, share
from tallow.targets.cpu.kernels.summation import MAX_FLOAT32_RUNS, Summation
from tallow.targets.cpu.kernels.transposes import transpose_square
from tallow.targets.cpu.parameters import SIZE, Parameters, named_sizes

AHEAD = 16  # Rows of k and v that a single query asks for early: one head of a cache is no dense stream.
KEY_CHUNK = 144  # Keys whose scores stay in cache; a multiple of every block height and vector length.
OVER_KEYS = Summation(KEY_CHUNK, wide=True)
_SPARE = 16  # Rows past the last feature, which a register block or a transpose may touch.


class AttentionKernel(Kernel):
    """Tensors are `Strided` over [*batch, rows], and dense along a row. An operand is never a "row"."""

    batch: int
    scores: Epilogue
    causal: bool
    zero_rows: ZeroRows
    over_depth: Summation

    def parameters(self) -> Parameters:
        tensor = Strided.parameters(self.batch + 1)
        return {
            **named_sizes("keys", "depth", "width", "diagonal"),
            "in_blocks": SIZE,  # So many queries are for `AttendBlocks`, and the rest for `AttendRows`.
            **dict.fromkeys(("q", "k", "v", "result"), tensor),
            "operands": [tensor] * len(self.scores.modes),
            "grid": grid_parameters(self.batch + 1),  # The batch, and queries or groups of their blocks.
        }


class _Emitter:
    def __init__(self, spec: AttentionKernel, job: Job) -> None:
        self.spec, self.job, self.k, self.lanes = spec, job, job.k, job.isa.lanes
        a = job.arguments
        self.in_blocks, self.keys, self.depth, self.width = a.in_blocks, a.keys, a.depth, a.width
        self.diagonal = a.diagonal
        self.q, self.key, self.v, self.result = map(Strided, (a.q, a.k, a.v, a.result))
        self.operands = list(map(Strided, a.operands))

    def seen_by(self, query: Val) -> Val:
        """How many keys the query sees."""
        k = self.k
        return k.max(k.min(query + self.diagonal + 1, self.keys), 0) if self.spec.causal else self.keys

    def shift(self, peak: Val) -> Val:
        """What is taken from scores before `exp`. Scores that are all -inf then sum to zero."""
        return self.k.select(peak.equals(-math.inf), 0.0, peak)

    def guarded(self, weight: Val) -> Val:
        """What multiplies the values. Where the model makes NaN weights zero, only their total keeps NaN."""
        return self.k.max(weight, 0.0) if self.spec.zero_rows == "undefined" else weight

    def normalized(self, total: Val) -> Callable[[Val], Val]:
        if self.spec.zero_rows == "undefined":
            # Weights of zero still pass on a NaN among the values. Adding zero keeps the sign positive.
            factor = self.k.select(total > 0, 1 / total, 0.0)
            return lambda x: self.k.fma(x, factor, 0.0)
        zero, factor = (total if self.spec.zero_rows == "masked" else self.keys).equals(0), 1 / total
        return lambda x: self.k.select(zero, 0.0, x * factor)


class AttendBlocks(AttentionKernel):
    """Each lane is a query, so the softmax needs no sum across lanes and k is read in place.

    Keys pass in chunks; what has been summed is scaled down whenever a chunk raises the maximum.
    A group of blocks takes each chunk in turn, so that only the first waits for memory.
    """

    rows: int  # Of the register block.
    vectors: int

    def emit(self, job: Job) -> None:
        _BlockEmitter(self, job).emit()

    def scratch_floats(self, depth: Dim, width: Dim, lanes: int, blocks: Dim) -> Dim:
        side = self.vectors * lanes
        shared = (width + self.rows) * KEY_CHUNK + 2 * side + KEY_CHUNK * side * (1 + len(self.staged))
        return shared + blocks * side * _state_rows(depth, width)

    @property
    def staged(self) -> list[int]:
        """The operands that are transposed into scratch."""
        return [position for position, mode in enumerate(self.scores.modes) if mode == "full"]


def _state_rows(depth: Any, width: Any) -> Any:
    """What a block keeps from chunk to chunk. A row holds a float32 for each query."""
    return 5 + 2 * _SPARE + depth + 3 * width


class _BlockEmitter(_Emitter):
    spec: AttendBlocks

    def __init__(self, spec: AttendBlocks, job: Job) -> None:
        super().__init__(spec, job)
        self.rows, self.side = spec.rows, spec.vectors * self.lanes
        self.raised, self.decays, self.scores = (job.scratch + i * self.side for i in range(3))
        chunk = KEY_CHUNK * self.side
        self.staged = {position: self.scores + i * chunk for i, position in enumerate(spec.staged, 1)}
        self.panels = self.scores + (1 + len(self.staged)) * chunk
        self.states = self.panels + (self.width + self.rows) * KEY_CHUNK

    def emit(self) -> None:
        k, side = self.k, self.side
        with each_unit(self.job) as (*self.batch, part):
            blocks = (self.in_blocks + (side - 1)) // side
            start, stop = share(self.job, blocks, self.job.arguments.grid.sizes[-1], part)
            most = self.seen_by(k.min(stop * side, self.in_blocks) - 1)
            with k.loop(
                0, most, KEY_CHUNK, nonempty=True
            ) as chunk:  # Without keys, results are still stored.
                with k.loop(0, stop - start, nonempty=True) as each:
                    # Backwards, so that the block which packs the values is the one that sees most of them.
                    self._choose(stop - 1 - each.index, k.select(most > KEY_CHUNK, each.index, 0))
                    self._attend(
                        chunk.index, leads=each.index.equals(0), ends=chunk.index + KEY_CHUNK >= most
                    )

    def _choose(self, index: Val, slot: Val) -> None:
        side = self.side
        self.top = index * side
        self.count = self.k.min(self.in_blocks - self.top, side)
        self.peaks = self.states + slot * _state_rows(self.depth, self.width) * side
        self.carried_peaks, self.turned_q = self.peaks + side, self.peaks + 2 * side
        self.totals = self.turned_q + (self.depth + _SPARE) * side
        self.sums = self.totals + side
        self.carried = (self.sums + (self.width + _SPARE) * side).pointing_to(F64)

    def _attend(self, first: Val, *, leads: Val, ends: Val) -> None:
        k, side, seen = self.k, self.side, self.seen_by(self.top + self.count - 1)
        with k.when(first.equals(0)):
            self._turn_in(self.q, 0, self.depth, self.turned_q)
            self.peaks.store(k.lift(-math.inf, F32.times(side)))
            # The first chunk stores its sums without reading them.
            with k.loop(0, k.select(seen > 0, 1, self.width + 1), nonempty=True) as line:
                (self.totals + line.index * side).store(k.lift(0, F32.times(side)))
        with k.when(first < seen):
            length = k.min(seen - first, KEY_CHUNK)
            self._carry_in_float64(first // KEY_CHUNK, (first + length).equals(seen))
            for position, target in self.staged.items():
                self._turn_in(self.operands[position], first, length, target)
            vectors, widths = (self.count + (self.lanes - 1)) // self.lanes, range(self.spec.vectors, 0, -1)
            block.by_height(k, vectors, widths, lambda n: self._score(n, first, length, leads))
            with k.when(leads):
                self._pack_values(first, length)
            block.by_height(k, vectors, widths, lambda n: self._gather(n, first, length))
        with k.when(ends):
            self._turn_out()

    def _pack_values(self, first: Val, length: Val) -> None:
        """As [panels, keys, rows]. In place, a column of v would crowd into a few sets of the cache."""
        k, rows, whole = self.k, self.rows, self.width - self.width % self.rows
        mask = k.first_lanes(self.width - whole, rows)
        with k.loop(0, length, nonempty=True) as key:
            source, target = self.v.at(*self.batch, first + key.index), self.panels + key.index * rows
            with k.loop(0, whole, rows) as at:
                (target + at.index * KEY_CHUNK).store((source + at.index).load(rows))
            with k.when(whole < self.width):
                (target + whole * KEY_CHUNK).store((source + whole).load(rows, mask))

    def _carry_in_float64(self, chunks_done: Val, is_last: Val) -> None:
        """Moves the totals and the sums into float64 every so many chunks, and back before the last."""
        k, lanes, side = self.k, self.lanes, self.side
        is_due, is_first = (chunks_done % MAX_FLOAT32_RUNS).equals(0), chunks_done.equals(MAX_FLOAT32_RUNS)
        with (
            k.when((chunks_done >= MAX_FLOAT32_RUNS) & (is_due | is_last)),
            k.loop(0, self.count, lanes) as group,
        ):
            peak, carried_peak = (self.peaks + group.index).load(lanes), self.carried_peaks + group.index
            decay = self.guarded(exp(carried_peak.load(lanes) - self.shift(peak))).to(F64)
            carried_peak.store(peak)
            with k.loop(group.index, (self.width + 1) * side, side) as at:
                narrow, wide = self.totals + at.index, self.carried + at.index
                total = k.select(is_first, 0.0, wide.load(lanes) * decay) + narrow.load(lanes).to(F64)
                wide.store(total)
                narrow.store(k.select(is_last, total.to(F32), 0.0))

    def _query_rows(self, tensor: Strided, group: Val) -> list[Val]:
        """Lanes past the last query repeat it."""
        start, step = tensor.at(*self.batch, self.top), tensor.strides[-1]
        return [start + self.k.min(group + lane, self.count - 1) * step for lane in range(self.lanes)]

    def _turn_in(self, tensor: Strided, first: Operand, length: Val, target: Val) -> None:
        with self.k.loop(0, self.count, self.lanes, nonempty=True) as group:
            rows = self._query_rows(tensor, group.index)

            def square(at: Val, mask: Val | None) -> None:
                vectors = transpose_square([(row + (at + first)).load(self.lanes, mask) for row in rows])
                corner = target + (at * self.side + group.index)
                for line, vector in enumerate(vectors):
                    (corner + line * self.side).store(vector)

            cover(self.job, length, self.lanes, square)

    def _turn_out(self) -> None:
        with self.k.loop(0, self.count, self.lanes, nonempty=True) as group:
            rows = self._query_rows(self.result, group.index)
            normalized = self.normalized((self.totals + group.index).load(self.lanes))

            def square(at: Val, mask: Val | None) -> None:
                corner = self.sums + (at * self.side + group.index)
                sums = [(corner + line * self.side).load(self.lanes) for line in range(self.lanes)]
                vectors = transpose_square(list(map(normalized, sums)))
                # Backwards, so that the last query's own lane overwrites those that repeat it.
                for row, vector in zip(rows[::-1], vectors[::-1], strict=True):
                    (row + at).store(vector, mask)

            cover(self.job, self.width, self.lanes, square)

    def _product(
        self, vectors: int, lines: list[Val], step: int, steps: Val, panel: Val, summation: Summation
    ) -> list[list[Val]]:
        """A row of `vectors` for each of the `lines`."""

        def add_steps(start: Operand, stop: Val, state: list[Val]) -> list[Val]:
            with self.k.loop(start, stop, 1, state) as each:
                row, *totals = each.carried
                scalars = [line + each.index * step for line in lines]
                totals = block.accumulate(
                    self.job, totals, scalars, block.side_by_side(self.job, row, vectors)
                )
                each.carried = [row + self.side, *totals]
            return each.carried

        totals = summation.add_up(steps, add_steps, block.zeros(self.job, len(lines) * vectors), [panel])[1:]
        return [totals[at : at + vectors] for at in range(0, len(totals), vectors)]

    def _by_rows(self, vectors: int, count: Val, emit: Callable[[Val, int], None]) -> None:
        """Covers `count` with register blocks. Only the widest kind, which does most, has lower ones."""
        heights = sorted({self.rows, 4, 2}, reverse=True) if vectors == self.spec.vectors else [self.rows]
        with self.k.loop(0, count, self.rows) as each:
            block.by_height(self.k, count - each.index, heights, functools.partial(emit, each.index))

    def _load(self, row: Val, vectors: int) -> list[Val]:
        return [x.load(self.lanes) for x in block.side_by_side(self.job, row, vectors)]

    def _score(self, vectors: int, first: Val, length: Val, leads: Val) -> None:
        k, keys, step = self.k, self.key.at(*self.batch, first), self.key.strides[-1]
        is_light = self.spec.scores.is_light
        block.spill(self.job, self._load(self.peaks, vectors), self.raised)

        def multiply(key: Val, height: int) -> None:
            self._fetch(self.key, first + key + self.rows, self.depth, level=1)
            self._fetch(self.v, first + key, k.select(leads, self.width, 0), level=2)
            places = [k.min(key + i, length - 1) for i in range(height)]
            lines = [keys + place * step for place in places]
            rows = self._product(vectors, lines, 1, self.depth, self.turned_q, self.spec.over_depth)
            if is_light:
                self._finish_scores(first, places, rows)
            else:
                for place, row in zip(places, rows, strict=True):
                    block.spill(self.job, row, self.scores + place * self.side)

        self._by_rows(vectors, length, multiply)
        if not is_light:
            with k.loop(0, length, nonempty=True) as key:
                self._finish_scores(
                    first, [key.index], [self._load(self.scores + key.index * self.side, vectors)]
                )

    def _fetch(self, tensor: Strided, first: Val, size: Val, level: int) -> None:
        """One head's rows are far apart, and the CPU does not foresee them."""
        start = tensor.at(*self.batch, first)
        with self.k.loop(0, size, block.LINE) as at:
            for i in range(self.rows):
                (start + (tensor.strides[-1] * i + at.index)).prefetch(level=level)

    def _finish_scores(self, first: Val, keys: Sequence[Val], products: list[list[Val]]) -> None:
        """Stores the scores of some keys, and in `raised` the highest so far."""
        k, lanes, modes = self.k, self.lanes, self.spec.scores.modes
        starts = [operand.at(*self.batch) for operand in self.operands]
        operands = {i: k.splat(starts[i].load(), lanes) for i, mode in enumerate(modes) if mode == "scalar"}
        for j, column in enumerate(zip(*products, strict=True)):
            peak = (self.raised + j * lanes).load(lanes)
            reach = k.max(k.min(self.top + j * lanes + self.diagonal - first, KEY_CHUNK), -KEY_CHUNK)
            for key, product in zip(keys, column, strict=True):
                at = key * self.side + j * lanes
                for i, mode in enumerate(modes):
                    if mode == "full":
                        operands[i] = (self.staged[i] + at).load(lanes)
                    elif mode == "column":
                        operands[i] = k.splat(starts[i][first + key], lanes)
                score = render(
                    k, self.spec.scores.formula, [product, *(operands[i] for i in range(len(modes)))]
                )
                if self.spec.causal:
                    score = k.select((key - reach).to(I32) <= k.vector(range(lanes), I32), score, -math.inf)
                (self.scores + at).store(score)
                peak = k.max(score, peak)
            (self.raised + j * lanes).store(peak)

    def _weigh(self, vectors: int, length: Val) -> None:
        """Turns scores into weights."""
        k, job, peaks = self.k, self.job, self._load(self.raised, vectors)
        shifts = list(map(self.shift, peaks))
        with k.loop(0, length, 1, block.zeros(job, vectors), nonempty=True) as key:
            row = self.scores + key.index * self.side
            weights = [
                exp_of_negative(x - shift) for x, shift in zip(self._load(row, vectors), shifts, strict=True)
            ]
            block.spill(job, list(map(self.guarded, weights)), row)
            key.carried = list(map(operator.add, key.carried, weights))
        decays = [exp(x - shift) for x, shift in zip(self._load(self.peaks, vectors), shifts, strict=True)]
        block.spill(job, list(map(k.fma, self._load(self.totals, vectors), decays, key.carried)), self.totals)
        block.spill(job, list(map(self.guarded, decays)), self.decays)
        block.spill(job, peaks, self.peaks)

    def _gather(self, vectors: int, first: Val, length: Val) -> None:
        self._weigh(vectors, length)

        def multiply(feature: Val, height: int) -> None:
            lines = [self.panels + feature * KEY_CHUNK + i for i in range(height)]
            rows = self._product(vectors, lines, self.rows, length, self.scores, Summation())

            def store(*, adds: bool) -> None:
                decays = self._load(self.decays, vectors)
                for i, row in enumerate(rows):
                    target = self.sums + feature * self.side + i * self.side
                    sums = list(map(self.k.fma, self._load(target, vectors), decays, row)) if adds else row
                    block.spill(self.job, sums, target)

            self.k.either(first > 0, lambda: store(adds=True), lambda: store(adds=False))

        self._by_rows(vectors, self.width, multiply)


class AttendRows(AttentionKernel):
    """One query at a time, as in decoding. Scratch holds its scores, rounded up to whole vectors."""

    def emit(self, job: Job) -> None:
        _RowEmitter(self, job).emit()


class _RowEmitter(_Emitter):
    def emit(self) -> None:
        k, job, lanes = self.k, self.job, self.lanes
        with each_unit(job) as (*batch, query):
            place = [*batch, self.in_blocks + query]
            seen = self.seen_by(place[-1])
            with k.loop(0, seen, lanes, [k.lift(-math.inf, F32.times(lanes))]) as key:
                mask = k.first_lanes(seen - key.index, lanes)
                score = k.select(mask, self._scores(place, key.index, seen, mask), -math.inf)
                (job.scratch + key.index).store(score)
                key.carried = [k.max(score, key.carried[0])]
            shift = self.shift(k.fold_lanes(key.carried[0], k.max))

            def weigh(start: Operand, stop: Val, totals: list[Val]) -> list[Val]:
                with k.loop(start, stop, lanes, totals) as key:
                    score = job.scratch + key.index
                    score.store(self.guarded(weight := exp(score.load(lanes) - shift)))
                    key.carried = [key.carried[0] + weight]
                return key.carried

            (totals,) = OVER_KEYS.add_up(seen, weigh, block.zeros(job, 1), step=lanes)
            normalized = self.normalized(k.fold_lanes(totals, operator.add))
            values, result, wide = self.v.at(*place[:-1]), self.result.at(*place), 4 * lanes

            def gather(at: Val, mask: Val | None) -> None:
                def add_values(start: Operand, stop: Val, sums: list[Val]) -> list[Val]:
                    with k.loop(start, stop, 1, sums) as key:
                        row = values + (key.index * self.v.strides[-1] + at)
                        for line in range(0, wide, block.LINE):
                            (row + (self.v.strides[-1] * AHEAD + line)).prefetch()
                        key.carried = [k.fma(row.load(wide, mask), job.scratch[key.index], key.carried[0])]
                    return key.carried

                (sums,) = OVER_KEYS.add_up(seen, add_values, [k.lift(0, F32.times(wide))])
                (result + at).store(normalized(sums), mask)

            k.sweep(0, self.width, wide, gather)

    def _scores(self, place: list[Val], first: Val, seen: Val, mask: Val) -> Val:
        k, lanes, query = self.k, self.lanes, self.q.at(*place)
        keys, step = self.key.at(*place[:-1]), self.key.strides[-1]
        lines = [keys + k.min(first + lane, seen - 1) * step for lane in range(lanes)]

        def multiply(start: Operand, at: Val, mask: Val | None, *totals: Val) -> list[Val]:
            at += start
            x = (query + at).load(lanes, mask)
            for line in lines:
                (line + (at + step * AHEAD)).prefetch()
            pairs = zip(lines, totals, strict=True)
            return [k.fma((line + at).load(lanes, mask), x, total) for line, total in pairs]

        def add_features(start: Operand, stop: Val, totals: list[Val]) -> list[Val]:
            return cover(self.job, stop - start, lanes, functools.partial(multiply, start), totals)

        zeros = block.zeros(self.job, lanes)
        products = block.sum_each(self.spec.over_depth.add_up(self.depth, add_features, zeros, step=lanes))
        operands = [
            k.splat(x.at(*place).load(), lanes)
            if mode == "scalar"
            else (x.at(*place) + first).load(lanes, mask)
            for x, mode in zip(self.operands, self.spec.scores.modes, strict=True)
        ]
        return render(k, self.spec.scores.formula, [products, *operands])
