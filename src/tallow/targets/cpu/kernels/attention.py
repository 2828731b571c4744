"""Attention with its scores kept in scratch: one kernel for blocks of queries, and one for a few."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from tallow.ops.attention import ZeroRows
from tallow.targets.cpu.codegen.builder import F32, I32, Operand, Val
from tallow.targets.cpu.codegen.formulas import render
from tallow.targets.cpu.codegen.vector_math import exp
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.covering import cover
from tallow.targets.cpu.kernels.elementwise import transpose_square
from tallow.targets.cpu.kernels.operands import Epilogue, Strided, each_unit

QUERY_VECTORS = 2  # In a block.
AHEAD = 16  # Rows of k and v that a single query asks for early: one head of a cache is no dense stream.
KEY_CHUNK = 144  # Keys whose scores stay in L1; a multiple of every block height and vector length.


class AttentionKernel(Kernel):
    """Tensors are `Strided` over [*batch, rows], and dense along a row. An operand is never a "row".

    Arguments: queries, keys, depth, width, the diagonal; q, k, v, the result and the operands; the
    grid [*batch, queries or their blocks].
    """

    batch: int
    scores: Epilogue
    causal: bool
    zero_rows: ZeroRows


class _Emitter:
    def __init__(self, spec: AttentionKernel, job: Job) -> None:
        self.spec, self.job, self.k, self.lanes = spec, job, job.k, job.isa.lanes
        self.queries, self.keys, self.depth, self.width, self.diagonal = job.sizes(5)
        tensors = [Strided(job, spec.batch + 1) for _ in range(4 + len(spec.scores.modes))]
        self.q, self.key, self.v, self.result, *self.operands = tensors

    def seen_by(self, query: Val) -> Val:
        """How many keys the query sees."""
        k = self.k
        return k.max(k.min(query + self.diagonal + 1, self.keys), 0) if self.spec.causal else self.keys

    def shift(self, peak: Val) -> Val:
        """What is taken from scores before `exp`. Scores that are all -inf then sum to zero."""
        return self.k.select(peak.equals(-math.inf), 0.0, peak)

    def normalized(self, total: Val) -> Callable[[Val], Val]:
        zero = self.keys.equals(0)
        if self.spec.zero_rows != "none":
            zero = total.equals(0) if self.spec.zero_rows == "masked" else ~(total > 0)
        factor = 1 / total
        return lambda x: self.k.select(zero, 0.0, x * factor)


class AttendBlocks(AttentionKernel):
    """Each lane is a query, so the softmax needs no sum across lanes and k and v are read in place.

    Keys pass in chunks; what has been summed is scaled down whenever a chunk raises the maximum.
    """

    rows: int  # Of the register block.

    def emit(self, job: Job) -> None:
        _BlockEmitter(self, job).emit()

    def scratch_rows(self) -> int:
        """Beside one for each feature of q and of v. A row holds a number for each query of the block."""
        return 64 + KEY_CHUNK * (1 + self.scores.modes.count("full"))


class _BlockEmitter(_Emitter):
    def __init__(self, spec: AttendBlocks, job: Job) -> None:
        super().__init__(spec, job)
        self.rows, self.side = spec.rows, QUERY_VECTORS * self.lanes
        self.peaks, self.totals, self.decays = (job.scratch + i * self.side for i in range(3))
        self.scores = job.scratch + 3 * self.side
        self.staged: dict[int, Val] = {}
        for position, mode in enumerate(spec.scores.modes):
            if mode == "full":
                self.staged[position] = self.scores + (1 + len(self.staged)) * KEY_CHUNK * self.side
        self.turned_q = self.scores + (1 + len(self.staged)) * KEY_CHUNK * self.side
        self.sums = self.turned_q + (self.depth + self.lanes) * self.side

    def emit(self) -> None:
        k, side = self.k, self.side
        with each_unit(self.job, self.spec.batch + 1) as (*self.batch, part):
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
                self._by_vectors(self._score, first, length)
                for position, target in self.staged.items():
                    self._turn_in(self.operands[position], first, length, target)
                self._by_vectors(self._weigh, first, length)
                self._by_vectors(self._gather, first, length)
            self._turn_out()

    def _by_vectors(self, emit: Callable[[int, Val, Val], None], first: Val, length: Val) -> None:
        vectors = (self.count + (self.lanes - 1)) // self.lanes
        block.by_height(self.k, vectors, range(QUERY_VECTORS, 0, -1), lambda n: emit(n, first, length))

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
        self, totals: list[Val], lines: list[Val], step: Operand, steps: Val, panel: Val, target: Val
    ) -> None:
        vectors = len(totals) // self.rows
        with self.k.loop(0, steps, 1, [self.k.lift(0), panel, *totals]) as each:
            offset, row, *totals = each.carried
            scalars, right = [line + offset for line in lines], block.side_by_side(self.job, row, vectors)
            each.carried = [
                offset + step,
                row + self.side,
                *block.accumulate(self.job, totals, scalars, right),
            ]
        for pointer, total in zip(self._block(target, vectors), each.carried[2:], strict=True):
            pointer.store(total)

    def _block(self, corner: Val, vectors: int) -> list[Val]:
        return [corner + (i * self.side + j * self.lanes) for i in range(self.rows) for j in range(vectors)]

    def _score(self, vectors: int, first: Val, length: Val) -> None:
        k, keys, step = self.k, self.key.at(*self.batch, first), self.key.strides[-1]
        with k.loop(0, length, self.rows, nonempty=True) as key:
            lines = [keys + k.min(key.index + i, length - 1) * step for i in range(self.rows)]
            totals = block.zeros(self.job, self.rows * vectors)
            self._product(totals, lines, 1, self.depth, self.turned_q, self.scores + key.index * self.side)

    def _weigh(self, vectors: int, first: Val, length: Val) -> None:
        """Turns scores into weights."""
        k, lanes, modes = self.k, vectors * self.lanes, self.spec.scores.modes
        starts = [operand.at(*self.batch) for operand in self.operands]
        scalars = {i: k.splat(starts[i].load(), lanes) for i, mode in enumerate(modes) if mode == "scalar"}
        reach = k.max(k.min(self.top + self.diagonal - first, KEY_CHUNK), -KEY_CHUNK)
        last_seen, earlier = k.vector(range(lanes), I32) + reach.to(I32), self.peaks.load(lanes)
        with k.loop(0, length, 1, [earlier], nonempty=True) as key:
            at, operands = key.index * self.side, dict(scalars)
            for i, mode in enumerate(modes):
                if mode == "full":
                    operands[i] = (self.staged[i] + at).load(lanes)
                elif mode == "column":
                    operands[i] = k.splat(starts[i][first + key.index], lanes)
            inputs = [(self.scores + at).load(lanes), *(operands[i] for i in range(len(modes)))]
            score = render(k, self.spec.scores.formula, inputs)
            if self.spec.causal:
                score = k.select(key.index.to(I32) <= last_seen, score, -math.inf)
            (self.scores + at).store(score)
            key.carried = [k.max(score, key.carried[0])]
        shift = self.shift(key.carried[0])
        decay = exp(earlier - shift)
        self.peaks.store(key.carried[0])
        self.decays.store(decay)
        with k.loop(0, length, 1, [k.lift(0, F32.times(lanes))], nonempty=True) as key:
            place = self.scores + (key.index * self.side)
            place.store(weight := exp(place.load(lanes) - shift))
            key.carried = [key.carried[0] + weight]
        self.totals.store(k.fma(self.totals.load(lanes), decay, key.carried[0]))

    def _gather(self, vectors: int, first: Val, length: Val) -> None:
        k, values = self.k, self.v.at(*self.batch, first)
        with k.loop(0, self.width, self.rows) as feature:
            target = self.sums + feature.index * self.side
            decays = [x.load(self.lanes) for x in block.side_by_side(self.job, self.decays, vectors)]
            earlier = [pointer.load(self.lanes) for pointer in self._block(target, vectors)]
            totals = [total * decays[i % vectors] for i, total in enumerate(earlier)]
            lines = [values + k.min(feature.index + i, self.width - 1) for i in range(self.rows)]
            self._product(totals, lines, self.v.strides[-1], length, self.scores, target)


class AttendRows(AttentionKernel):
    """One query at a time, as in decoding. Scratch holds its scores, rounded up to whole vectors."""

    def emit(self, job: Job) -> None:
        _RowEmitter(self, job).emit()


class _RowEmitter(_Emitter):
    def emit(self) -> None:
        k, job, lanes = self.k, self.job, self.lanes
        with each_unit(job, self.spec.batch + 1) as place:
            seen = self.seen_by(place[-1])
            with k.loop(0, seen, lanes, [k.lift(-math.inf, F32.times(lanes))]) as key:
                mask = k.first_lanes(seen - key.index, lanes)
                score = k.select(mask, self._scores(place, key.index, seen, mask), -math.inf)
                (job.scratch + key.index).store(score)
                key.carried = [k.max(score, key.carried[0])]
            shift = self.shift(k.fold_lanes(key.carried[0], k.max))
            with k.loop(0, seen, lanes, block.zeros(job, 1)) as key:
                (job.scratch + key.index).store(weight := exp((job.scratch + key.index).load(lanes) - shift))
                key.carried = [key.carried[0] + weight]
            normalized = self.normalized(k.fold_lanes(key.carried[0], operator.add))
            values, result, wide = self.v.at(*place[:-1]), self.result.at(*place), 4 * lanes

            def gather(at: Val, mask: Val | None) -> None:
                with k.loop(0, seen, 1, [k.lift(0, F32.times(wide))]) as key:
                    row = values + (key.index * self.v.strides[-1] + at)
                    for line in range(0, wide, block.LINE):
                        (row + (self.v.strides[-1] * AHEAD + line)).prefetch()
                    value = row.load(wide, mask)
                    key.carried = [k.fma(value, job.scratch[key.index], key.carried[0])]
                (result + at).store(normalized(key.carried[0]), mask)

            k.sweep(0, self.width, wide, gather)

    def _scores(self, place: list[Val], first: Val, seen: Val, mask: Val) -> Val:
        k, lanes, query = self.k, self.lanes, self.q.at(*place)
        keys, step = self.key.at(*place[:-1]), self.key.strides[-1]
        lines = [keys + k.min(first + lane, seen - 1) * step for lane in range(lanes)]

        def multiply(at: Val, mask: Val | None, *totals: Val) -> list[Val]:
            x = (query + at).load(lanes, mask)
            for line in lines:
                (line + (at + step * AHEAD)).prefetch()
            pairs = zip(lines, totals, strict=True)
            return [k.fma((line + at).load(lanes, mask), x, total) for line, total in pairs]

        products = block.sum_each(cover(self.job, self.depth, lanes, multiply, block.zeros(self.job, lanes)))
        operands = [
            k.splat(x.at(*place).load(), lanes)
            if mode == "scalar"
            else (x.at(*place) + first).load(lanes, mask)
            for x, mode in zip(self.operands, self.spec.scores.modes, strict=True)
        ]
        return render(k, self.spec.scores.formula, [products, *operands])
