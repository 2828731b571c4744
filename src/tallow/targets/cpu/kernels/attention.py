"""Attention with its scores kept in scratch: one kernel for blocks of queries, and one for a few."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from tallow.ir.sizes import Dim
from tallow.ops.attention import ZeroRows
from tallow.targets.cpu.codegen.builder import F32, F64, I32, Operand, Val
from tallow.targets.cpu.codegen.formulas import render
from tallow.targets.cpu.codegen.vector_math import exp, exp_of_negative
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.covering import cover
from tallow.targets.cpu.kernels.elementwise import transpose_square
from tallow.targets.cpu.kernels.operands import Epilogue, Strided, each_unit, grid_parameters
from tallow.targets.cpu.kernels.summation import MAX_FLOAT32_RUNS, Summation
from tallow.targets.cpu.parameters import Parameters, named_sizes

AHEAD = 16  # Rows of k and v that a single query asks for early: one head of a cache is no dense stream.
KEY_CHUNK = 144  # Keys whose scores stay in cache; a multiple of every block height and vector length.
OVER_KEYS = Summation(KEY_CHUNK, wide=True)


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
            **named_sizes("queries", "keys", "depth", "width", "diagonal"),
            **dict.fromkeys(("q", "k", "v", "result"), tensor),
            "operands": [tensor] * len(self.scores.modes),
            "grid": grid_parameters(self.batch + 1),  # The batch, and queries or their blocks.
        }


class _Emitter:
    def __init__(self, spec: AttentionKernel, job: Job) -> None:
        self.spec, self.job, self.k, self.lanes = spec, job, job.k, job.isa.lanes
        a = job.arguments
        self.queries, self.keys, self.depth, self.width = a.queries, a.keys, a.depth, a.width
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
    """Each lane is a query, so the softmax needs no sum across lanes and k and v are read in place.

    Keys pass in chunks; what has been summed is scaled down whenever a chunk raises the maximum.
    """

    rows: int  # Of the register block.
    vectors: int

    def emit(self, job: Job) -> None:
        _BlockEmitter(self, job).emit()

    def scratch_rows(self, depth: Dim, width: Dim) -> Dim:
        """A row holds a float32 for each query of the block."""
        return 96 + KEY_CHUNK * (1 + self.scores.modes.count("full")) + depth + 3 * width


class _BlockEmitter(_Emitter):
    def __init__(self, spec: AttendBlocks, job: Job) -> None:
        super().__init__(spec, job)
        self.rows, self.side = spec.rows, spec.vectors * self.lanes
        self.peaks, self.carried_peaks, self.decays = (job.scratch + i * self.side for i in range(3))
        self.scores = job.scratch + 3 * self.side
        self.staged: dict[int, Val] = {}
        for position, mode in enumerate(spec.scores.modes):
            if mode == "full":
                self.staged[position] = self.scores + (1 + len(self.staged)) * KEY_CHUNK * self.side
        self.turned_q = self.scores + (1 + len(self.staged)) * KEY_CHUNK * self.side
        self.totals = self.turned_q + (self.depth + self.lanes) * self.side
        self.sums = self.totals + self.side
        # Past the last feature, a register block writes up to `rows` more and a transpose reads `lanes`.
        spare = max(self.rows, self.lanes)
        self.carried = (self.sums + (self.width + spare) * self.side).pointing_to(F64)

    def emit(self) -> None:
        k, side = self.k, self.side
        with each_unit(self.job) as (*self.batch, part):
            self.top = part * side
            self.count = k.min(self.queries - self.top, side)
            self._turn_in(self.q, 0, self.depth, self.turned_q)
            self.peaks.store(k.lift(-math.inf, F32.times(side)))
            self.totals.store(k.lift(0, F32.times(side)))
            with k.loop(0, self.width + self.rows) as feature:
                (self.sums + feature.index * side).store(k.lift(0, F32.times(side)))
            seen = self.seen_by(self.top + self.count - 1)
            with k.loop(0, seen, KEY_CHUNK) as chunk:
                first, length = chunk.index, k.min(seen - chunk.index, KEY_CHUNK)
                self._carry_in_float64(first // KEY_CHUNK, (first + length).equals(seen))
                self._by_vectors(self._score, first, length)
                for position, target in self.staged.items():
                    self._turn_in(self.operands[position], first, length, target)
                with k.loop(0, self.count, self.lanes, nonempty=True) as group:
                    self._weigh(group.index, first, length)
                self._by_vectors(self._gather, first, length)
            self._turn_out()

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

    def _by_vectors(self, emit: Callable[[int, Val, Val], None], first: Val, length: Val) -> None:
        vectors = (self.count + (self.lanes - 1)) // self.lanes
        block.by_height(
            self.k, vectors, range(self.side // self.lanes, 0, -1), lambda n: emit(n, first, length)
        )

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
        self, vectors: int, lines: list[Val], step: Operand, steps: Val, panel: Val, summation: Summation
    ) -> list[Val]:
        def add_steps(start: Operand, stop: Val, state: list[Val]) -> list[Val]:
            with self.k.loop(start, stop, 1, state) as each:
                offset, row, *totals = each.carried
                scalars, right = [line + offset for line in lines], block.side_by_side(self.job, row, vectors)
                totals = block.accumulate(self.job, totals, scalars, right)
                if isinstance(step, Val):
                    (lines[0] + step * self.rows + offset).prefetch()
                each.carried = [offset + step, row + self.side, *totals]
            return each.carried

        zeros = block.zeros(self.job, self.rows * vectors)
        return summation.add_up(steps, add_steps, zeros, [self.k.lift(0), panel])[2:]

    def _block(self, corner: Val, vectors: int) -> list[Val]:
        return [corner + (i * self.side + j * self.lanes) for i in range(self.rows) for j in range(vectors)]

    def _score(self, vectors: int, first: Val, length: Val) -> None:
        k, keys, step = self.k, self.key.at(*self.batch, first), self.key.strides[-1]
        with k.loop(0, length, self.rows, nonempty=True) as key:
            self._fetch(self.key, first + key.index + self.rows, self.depth, level=1)
            self._fetch(self.v, first + key.index, self.width, level=2)
            lines = [keys + k.min(key.index + i, length - 1) * step for i in range(self.rows)]
            totals = self._product(vectors, lines, 1, self.depth, self.turned_q, self.spec.over_depth)
            targets = self._block(self.scores + key.index * self.side, vectors)
            for target, total in zip(targets, totals, strict=True):
                target.store(total)

    def _fetch(self, tensor: Strided, first: Val, size: Val, level: int) -> None:
        """One head's rows are far apart, and the CPU does not foresee them."""
        start = tensor.at(*self.batch, first)
        with self.k.loop(0, size, block.LINE) as at:
            for i in range(self.rows):
                (start + (tensor.strides[-1] * i + at.index)).prefetch(level=level)

    def _weigh(self, group: Val, first: Val, length: Val) -> None:
        """Turns the scores of a vector of queries into weights."""
        k, lanes, modes = self.k, self.lanes, self.spec.scores.modes
        scores, peaks, totals = self.scores + group, self.peaks + group, self.totals + group
        starts = [operand.at(*self.batch) for operand in self.operands]
        scalars = {i: k.splat(starts[i].load(), lanes) for i, mode in enumerate(modes) if mode == "scalar"}
        reach = k.max(k.min(self.top + group + self.diagonal - first, KEY_CHUNK), -KEY_CHUNK)
        last_seen, earlier = k.vector(range(lanes), I32) + reach.to(I32), peaks.load(lanes)
        with k.loop(0, length, 1, [earlier], nonempty=True) as key:
            at, operands = key.index * self.side, dict(scalars)
            for i, mode in enumerate(modes):
                if mode == "full":
                    operands[i] = (self.staged[i] + (at + group)).load(lanes)
                elif mode == "column":
                    operands[i] = k.splat(starts[i][first + key.index], lanes)
            inputs = [(scores + at).load(lanes), *(operands[i] for i in range(len(modes)))]
            score = render(k, self.spec.scores.formula, inputs)
            if self.spec.causal:
                score = k.select(key.index.to(I32) <= last_seen, score, -math.inf)
            (scores + at).store(score)
            key.carried = [k.max(score, key.carried[0])]
        shift = self.shift(key.carried[0])
        decay = exp(earlier - shift)
        peaks.store(key.carried[0])
        (self.decays + group).store(self.guarded(decay))
        with k.loop(0, length, 1, block.zeros(self.job, 1), nonempty=True) as key:
            place = scores + (key.index * self.side)
            place.store(self.guarded(weight := exp_of_negative(place.load(lanes) - shift)))
            key.carried = [key.carried[0] + weight]
        totals.store(k.fma(totals.load(lanes), decay, key.carried[0]))

    def _gather(self, vectors: int, first: Val, length: Val) -> None:
        k, values = self.k, self.v.at(*self.batch, first)
        with k.loop(0, self.width, self.rows) as feature:
            lines = [values + k.min(feature.index + i, self.width - 1) for i in range(self.rows)]
            totals = self._product(vectors, lines, self.v.strides[-1], length, self.scores, Summation())
            decays = [x.load(self.lanes) for x in block.side_by_side(self.job, self.decays, vectors)]
            for i, target in enumerate(self._block(self.sums + feature.index * self.side, vectors)):
                target.store(k.fma(target.load(self.lanes), decays[i % vectors], totals[i]))


class AttendRows(AttentionKernel):
    """One query at a time, as in decoding. Scratch holds its scores, rounded up to whole vectors."""

    def emit(self, job: Job) -> None:
        _RowEmitter(self, job).emit()


class _RowEmitter(_Emitter):
    def emit(self) -> None:
        k, job, lanes = self.k, self.job, self.lanes
        with each_unit(job) as place:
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
