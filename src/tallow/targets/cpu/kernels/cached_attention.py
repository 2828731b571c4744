"""Attention over a paged KV cache, for decoding and for prompts alike.

A row is one query head of one token. The rows of a key head's group, and of neighbouring tokens of one
sequence, share each read of the cache. Positions are cut into segments at fixed multiples; each gives a
row a partial softmax, and those are merged in order. No sum depends on which rows go together, or on
which job has a segment, so a token's result is the same bits in any step.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tallow.targets.cpu.codegen import halves
from tallow.targets.cpu.codegen.builder import F32, I32, I64, PTR, Operand, Type, Val
from tallow.targets.cpu.codegen.formulas import elementary
from tallow.targets.cpu.codegen.vector_math import exp
from tallow.targets.cpu.isa import Isa
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.kv_cache import PageTable, check_index, item_type
from tallow.targets.cpu.kernels.operands import Strided, each_unit, grid_parameters
from tallow.targets.cpu.kernels.partial_softmax import (
    SEGMENT,
    Partial,
    round_up,
    shift_for,
    span_of,
    span_parameters,
)
from tallow.targets.cpu.kernels.transposes import transpose_square
from tallow.targets.cpu.parameters import Address, Parameters, named_sizes

STRIP = 32  # Positions that lie side by side in memory, however short the pages are.
MAX_ROWS = 48  # That share one pass over the cache.
STRIPS_AHEAD = 4  # How far reads are asked for early.
_SCORES_STRIDE = SEGMENT + block.LINE  # Keeps the rows of a register block out of one set of L1.


class AttendCache(Kernel):
    """A unit is a key head, a token and a part of its segments. With several parts it stores partials.

    The first token of a run works for the whole run, and the units of the others do nothing.
    """

    is_half: bool
    turned_slots: int | None  # The length of a page whose keys are turned.
    group: int
    depth: int
    width: int
    is_capped: bool
    has_bias: bool

    @property
    def run_length(self) -> int:
        return max(MAX_ROWS // self.group, 1)

    def parameters(self) -> Parameters:
        cache = Strided.parameters(3, item_type(self.is_half))
        return {
            **span_parameters(),
            "q": Strided.parameters(2),
            "keys": cache,
            "values": cache,
            "bias": Strided.parameters(2) if self.has_bias else None,
            "factors": Address(F32),  # Of a product, and then of its tanh.
            **named_sizes("reach"),  # The positions that pages and the bias cover.
            "grid": grid_parameters(3),
        }

    def scratch_layout(self, isa: Isa) -> dict[str, int]:
        """The length of each area in floats."""
        height, lanes = isa.blocks[0][0], isa.lanes
        rows, partial = self.run_length * self.group + height, Partial.length(self.width, lanes)
        lengths = {
            "starts": 2 * rows,
            "stops": 2 * rows,
            "strips": 2 * (2 * SEGMENT // STRIP + STRIPS_AHEAD),
            "queries": rows * self.depth,
            "scores": rows * _SCORES_STRIDE,
            "latest": height * partial,
            "merged": rows * partial,
            "staged": 0 if self.turned_slots else round_up(self.depth, lanes) * _tile(isa),
        }
        return {name: round_up(length, block.LINE) for name, length in lengths.items()}

    def emit(self, job: Job) -> None:
        _Emitter(self, job).emit()


def _tile(isa: Isa) -> int:
    """The keys that are scored for all rows before the next."""
    return max(isa.blocks[0][1] * isa.lanes, STRIP)


class _Emitter:
    def __init__(self, spec: AttendCache, job: Job) -> None:
        self.spec, self.job, self.k, self.lanes = spec, job, job.k, job.isa.lanes
        self.paging, self.tile, self.item = (
            PageTable(job, spec.turned_slots),
            _tile(job.isa),
            item_type(spec.is_half),
        )
        self.height, self.vectors = job.isa.blocks[0]
        self.heights = sorted({self.height, self.height // 2, spec.group % self.height} - {0}, reverse=True)
        areas, offset = {}, 0
        for name, length in spec.scratch_layout(job.isa).items():
            areas[name], offset = job.scratch + offset, offset + length
        self.areas = areas
        self.starts, self.stops = (areas[name].pointing_to(I64) for name in ("starts", "stops"))
        # The addresses of a segment's strips in the order of their use: keys, values, and the next keys.
        self.strips = areas["strips"].pointing_to(PTR)

    def emit(self) -> None:
        k, job = self.k, self.job
        with each_unit(job) as (self.head, self.token, part):
            sequence, start, _, sees = span_of(job, self.paging, self.token)
            is_first = (self.token % self.spec.run_length).equals(0)
            with k.when(is_first | ~self._continues(self.token - (~is_first).to(I64), self.token)):
                self._run(sequence, start, sees, part)

    def _continues(self, earlier: Val, token: Val) -> Val:
        """Within a run, spans move forwards and leave no gap: no row meets a slot that none of them sees."""
        sequence, start, stop, sees = span_of(self.job, self.paging, earlier)
        next_sequence, next_start, next_stop, _ = span_of(self.job, self.paging, token)
        follows = (
            (start <= next_start) & (next_start < next_stop) & (next_start <= stop) & (stop <= next_stop)
        )
        return sees & sequence.equals(next_sequence) & follows

    def _run(self, sequence: Val, start: Val, sees: Val, part: Val) -> None:
        k, a, length = self.k, self.job.arguments, self.spec.run_length
        _, tokens, parts = a.grid.sizes
        limit = k.min((self.token // length + 1) * length, tokens)
        with k.loop(self.token + 1, limit, 1, [limit]) as later:
            ends = k.select(self._continues(later.index - 1, later.index), limit, later.index)
            later.carried = [k.min(later.carried[0], ends)]
        (end,) = later.carried
        self.rows, self.is_whole, stop = (
            (end - self.token) * self.spec.group,
            parts.equals(1),
            a.stops[end - 1].to(I64),
        )
        with k.when(self.is_whole), k.loop(0, self.rows) as row:
            self._partial("merged", row.index).clear()
        with k.when(sees):
            for index, size in (sequence, self.paging.rows), (start, a.reach), (stop - 1, a.reach):
                check_index(self.job, index, size)
            first = start // SEGMENT
            count = (stop + (SEGMENT - 1)) // SEGMENT - first
            # Rounded up, so that a lone segment is the first part's.
            begin, finish = (first + (count * each + (parts - 1)) // parts for each in (part, part + 1))
            with k.when(begin < finish):
                self._load_rows()
                with k.loop(begin, finish, nonempty=True) as segment:
                    self._segment(sequence, segment.index, start, stop, segment.index.equals(begin))
        with k.when(self.is_whole), k.loop(0, self.rows) as row:
            self._partial("merged", row.index).finish(Strided(a.result).at(*self._indices(row.index)))

    def _indices(self, row: Val) -> tuple[Val, Val]:
        """The token and the query head."""
        return self.token + row // self.spec.group, self.head * self.spec.group + row % self.spec.group

    def _partial(self, area: str, row: Operand) -> Partial:
        start = self.areas[area] + row * Partial.length(self.spec.width, self.lanes)
        return Partial(self.job, start, self.spec.width)

    def _load_rows(self) -> None:
        k, a, lanes = self.k, self.job.arguments, self.lanes
        q, scale = Strided(a.q), a.factors[0]
        with k.loop(0, self.rows, nonempty=True) as row:
            token, head = self._indices(row.index)
            self.starts[row.index], self.stops[row.index] = a.starts[token].to(I64), a.stops[token].to(I64)
            source, target = q.at(token, head), self.areas["queries"] + row.index * self.spec.depth
            k.sweep(
                0,
                self.spec.depth,
                lanes,
                lambda at, mask: (target + at).store((source + at).load(lanes, mask) * scale, mask),
            )

    def _segment(self, sequence: Val, segment: Val, start: Val, stop: Val, is_first: Val) -> None:
        """From here on, positions count from the segment's first."""
        k, self.base = self.k, segment * SEGMENT
        low, high = self._within(start), self._within(stop)
        self.origin = low - low % self.tile
        self._list_strips(sequence, low, high, stop)
        with k.when(is_first):
            self._prefetch_first_strips()
        with k.loop(self.origin, high, self.tile, nonempty=True) as tile:
            if not self.spec.turned_slots:
                self._stage(tile.index, low, high)
            with k.loop(0, self.rows, self.height, nonempty=True) as top:
                first, last = self._block_span(top.index)
                with k.when((first < tile.index + self.tile) & (tile.index < last)):
                    self._by_height(top.index, functools.partial(self._score, top.index, tile.index))
        with k.loop(0, self.rows, self.height, nonempty=True) as top:
            first, last = self._block_span(top.index)
            with k.when(first < last):
                self._finish_block(segment, top.index, first, last)

    def _within(self, position: Val) -> Val:
        return self.k.max(self.k.min(position - self.base, SEGMENT), 0)

    def _block_span(self, top: Val) -> tuple[Val, Val]:
        bottom = self.k.min(top + self.height, self.rows) - 1
        return self._within(self.starts[top]), self._within(self.stops[bottom])

    def _by_height(self, top: Val, emit: Callable[[int], None]) -> None:
        block.by_height(self.k, self.rows - top, self.heights, emit)

    def _list_strips(self, sequence: Val, low: Val, high: Val, stop: Val) -> None:
        """In place of a strip of a tile that is not seen comes one that is."""
        k, spec, a = self.k, self.spec, self.job.arguments
        keys, values = Strided(a.keys), Strided(a.values)
        self.strip_count = (high - self.origin + (self.tile - 1)) // self.tile * (self.tile // STRIP)

        def strip_at(position: Val) -> tuple[Val, Val, Val]:
            page, slot = self.paging.place(sequence, position - position % STRIP)
            key = keys.at(page, self.head) + slot if spec.turned_slots else keys.at(page, self.head, slot)
            return page, key, values.at(page, self.head, slot)

        with k.loop(0, self.strip_count, nonempty=True) as strip:
            page, key, value = strip_at(
                self.base + k.max(k.min(self.origin + strip.index * STRIP, high - 1), low)
            )
            self.strips[strip.index], self.strips[self.strip_count + strip.index] = key, value
            check_index(self.job, page, self.paging.pages)
        with k.loop(0, STRIPS_AHEAD) as ahead:
            _, key, _ = strip_at(k.min(self.base + SEGMENT + ahead.index * STRIP, stop - 1))
            self.strips[2 * self.strip_count + ahead.index] = key

    def _strip(self, position: Val, skipped: Operand = 0) -> Val:
        return self.strips[(position - self.origin) // STRIP + skipped].pointing_to(self.item)

    def _load(self, pointer: Val, count: int | None = None) -> Val:
        """A vector of the cache, or its first `count` lanes."""
        mask = None if count is None or count >= self.lanes else self.k.first_lanes(count, self.lanes)
        loaded = pointer.load(self.lanes, mask)
        return loaded if pointer.pointee == F32 else halves.widen(loaded, self.job.isa)

    def _prefetch(self, start: Val, items: int) -> None:
        for at in range(0, items, 8 * block.LINE_BYTES // self.item.bits):
            (start + at).prefetch(level=2)

    def _prefetch_first_strips(self) -> None:
        """Nothing comes before these to ask for them, and in a short cache they are all there is."""
        k, spec, a = self.k, self.spec, self.job.arguments
        with k.loop(0, k.min(self.strip_count * 2, STRIPS_AHEAD), nonempty=True) as each:
            start = self.strips[each.index].pointing_to(self.item)
            of_keys = each.index < self.strip_count
            step = k.select(
                of_keys, spec.depth if spec.turned_slots else a.keys.strides[2], a.values.strides[2]
            )
            with k.loop(0, STRIP) as slot:
                self._prefetch(start + slot.index * step, min(spec.depth, spec.width))

    def _stage(self, tile: Val, low: Val, high: Val) -> None:
        """Turns a tile of keys. Those that are not seen repeat one that is, or are left as they were."""
        k, lanes, depth, step = self.k, self.lanes, self.spec.depth, self.job.arguments.keys.strides[2]
        with k.loop(k.max(tile, low - low % lanes), k.min(tile + self.tile, high), lanes) as group:
            slot, strip = group.index % STRIP, self._strip(group.index)
            ahead = self._strip(group.index, STRIPS_AHEAD) + slot * step
            first, last = (position - group.index + slot for position in (low, high - 1))
            lines = [strip + k.max(k.min(slot + lane, last), first) * step for lane in range(lanes)]
            corner = self.areas["staged"] + (group.index - tile)

            def square(at: Operand, count: int) -> None:
                for lane in range(lanes):
                    self._prefetch(ahead + lane * step + at, 1)
                vectors = transpose_square([self._load(line + at, count) for line in lines])
                for feature, vector in enumerate(vectors[:count]):
                    (corner + at * self.tile + feature * self.tile).store(vector)

            with k.loop(0, depth - depth % lanes, lanes) as features:
                square(features.index, lanes)
            if depth % lanes:
                square(depth - depth % lanes, depth % lanes)

    def _widest(self, height: int) -> int:
        """Vectors of a register block. A low one needs more of them to hide the latency of a sum."""
        return min(self.vectors * (2 if 2 * height <= self.height else 1), self.tile // self.lanes)

    def _multiply(
        self, totals: Sequence[Val], scalars: list[Val], vectors: Sequence[Callable[[], Val]]
    ) -> list[Val]:
        """One step of a product. Whichever side is shorter stays in registers."""
        k, totals, width = self.k, list(totals), len(vectors)
        left = functools.cache(lambda row: k.splat(scalars[row].load(), self.lanes))
        right = functools.cache(lambda column: vectors[column]())
        places = [(row, column) for row in range(len(scalars)) for column in range(width)]
        for row, column in places if len(scalars) >= width else sorted(places, key=lambda place: place[1]):
            totals[row * width + column] = k.fma(left(row), right(column), totals[row * width + column])
        return totals

    def _score(self, top: Val, tile: Val, height: int) -> None:
        k, lanes, depth, turned_slots = self.k, self.lanes, self.spec.depth, self.spec.turned_slots
        width = self._widest(height) * lanes
        queries = self.areas["queries"] + top * depth
        with k.loop(0, self.tile, width) as part:
            at = tile + part.index
            if turned_slots:
                offsets, step = range(0, width, STRIP), turned_slots
                starts = [self._strip(at, offset // STRIP) + at % STRIP for offset in offsets]
                aheads = [
                    self._strip(at, offset // STRIP + STRIPS_AHEAD) + at % STRIP * depth for offset in offsets
                ]
            else:
                starts, aheads, step = [self.areas["staged"] + part.index], [], self.tile
            each_width = width // len(starts)
            with k.loop(0, depth, 1, block.zeros(self.job, height * width // lanes)) as feature:
                for ahead in aheads:
                    self._prefetch(ahead + feature.index * each_width, each_width)
                lines = [
                    start + feature.index * step + j for start in starts for j in range(0, each_width, lanes)
                ]
                scalars = [queries + feature.index + row * depth for row in range(height)]
                feature.carried = self._multiply(
                    feature.carried, scalars, [functools.partial(self._load, line) for line in lines]
                )
            self._spill(feature.carried, height, self._scores(top) + at, _SCORES_STRIDE)

    def _scores(self, row: Val) -> Val:
        return self.areas["scores"] + row * _SCORES_STRIDE

    def _spill(self, totals: Sequence[Val], height: int, corner: Val, stride: int) -> None:
        width = len(totals) // height
        for row in range(height):
            block.spill(self.job, totals[row * width : (row + 1) * width], corner + row * stride)

    def _finish_block(self, segment: Val, top: Val, first: Val, last: Val) -> None:
        k, count = self.k, self.k.min(self.rows - top, self.height)
        with k.loop(0, count, nonempty=True) as row:
            self._weigh(top + row.index, self._partial("latest", row.index), first - first % self.lanes, last)
        self._by_height(top, functools.partial(self._gather, top, first, last))
        with k.loop(0, count, nonempty=True) as row:
            latest, partials = self._partial("latest", row.index), Strided(self.job.arguments.partials)
            self._mend(top + row.index, latest, first, last)
            kept = Partial(self.job, partials.at(*self._indices(top + row.index), segment), self.spec.width)
            k.either(
                self.is_whole,
                lambda: self._partial("merged", top + row.index).absorb(latest),
                lambda: kept.copy(latest),
            )

    def _mend(self, row: Val, partial: Partial, first: Val, last: Val) -> None:
        """A weight of zero makes NaN of an infinity that only other rows see. Such sums are done again."""
        k, lanes, step = self.k, self.lanes, self.job.arguments.values.strides[2]
        start, stop = self._within(self.starts[row]), self._within(self.stops[row])
        with k.when((first < start) | (stop < last)), k.loop(0, self.spec.width, lanes) as column:
            total = (partial.start + column.index).load(lanes)
            with k.when(total.differs(total).bits_as(Type("u", lanes)).differs(0)):
                mask = k.first_lanes(self.spec.width - column.index, lanes)
                with k.loop(start, stop, 1, block.zeros(self.job, 1)) as at:
                    line = self._strip(at.index, self.strip_count) + at.index % STRIP * step + column.index
                    weight, value = k.splat(self._scores(row)[at.index], lanes), line.load(lanes, mask)
                    value = halves.widen(value, self.job.isa) if self.spec.is_half else value
                    at.carried = [k.fma(weight, value, at.carried[0])]
                (partial.start + column.index).store(at.carried[0])

    def _weigh(self, row: Val, partial: Partial, first: Val, last: Val) -> None:
        """Turns a row's scores into weights. Those that only other rows of its block see become zeros."""
        k, lanes, scores = self.k, self.lanes, self._scores(row)
        start, stop = self._within(self.starts[row]), self._within(self.stops[row])
        if self.spec.is_capped or self.spec.has_bias:
            self._adjust(row, scores, start, stop)
        for begin, end in (first, start), (k.max(stop - stop % lanes, first), last + -last % lanes):
            with k.loop(begin, end, lanes) as at:
                is_seen = (k.vector(range(lanes), I32) + (at.index - start).to(I32)).below(
                    (stop - start).to(I32)
                )
                (scores + at.index).store(k.select(is_seen, (scores + at.index).load(lanes), -math.inf))
        with k.loop(first, last, lanes, [k.lift(-math.inf, F32.times(lanes))], nonempty=True) as at:
            at.carried = [k.max((scores + at.index).load(lanes), at.carried[0])]
        partial.peak.store(peak := k.splat(k.fold_lanes(at.carried[0], k.max), lanes))
        shift = shift_for(peak)
        with k.loop(first, last, lanes, block.zeros(self.job, 1), nonempty=True) as at:
            (scores + at.index).store(weight := exp((scores + at.index).load(lanes) - shift))
            at.carried = [at.carried[0] + weight]
        partial.total.store(at.carried[0])

    def _adjust(self, row: Val, scores: Val, start: Val, stop: Val) -> None:
        a, lanes = self.job.arguments, self.lanes
        bias = Strided(a.bias).at(*self._indices(row)) + self.base if self.spec.has_bias else None

        def adjust(at: Val, mask: Val | None) -> None:
            score = (scores + at).load(lanes)
            score = elementary("tanh", score) * a.factors[1] if self.spec.is_capped else score
            (scores + at).store(score if bias is None else score + (bias + at).load(lanes, mask))

        self.k.sweep(start, stop, lanes, adjust)

    def _gather(self, top: Val, first: Val, last: Val, height: int) -> None:
        """Sums the weighted values, in blocks of columns that are as even as can be."""
        vectors = -(-self.spec.width // self.lanes)
        columns = -(-vectors // -(-vectors // self._widest(height))) * self.lanes
        left = self.spec.width % columns
        with self.k.loop(0, self.spec.width - left, columns) as column:
            self._gather_columns(top, first, last, height, column.index, columns)
        if left:
            self._gather_columns(top, first, last, height, self.spec.width - left, left)

    def _gather_columns(
        self, top: Val, first: Val, last: Val, height: int, column: Operand, columns: int
    ) -> None:
        k, width, offsets = self.k, self.spec.width, range(0, columns, self.lanes)
        zeros, step = block.zeros(self.job, height * len(offsets)), self.job.arguments.values.strides[2]
        with k.loop(first - first % STRIP, last, STRIP, zeros, nonempty=True) as strip:
            values = self._strip(strip.index, self.strip_count) + column
            ahead = self._strip(strip.index, self.strip_count + STRIPS_AHEAD) + column
            weights = self._scores(top) + strip.index
            slots = k.max(first - strip.index, 0), k.min(last - strip.index, STRIP)
            with k.loop(*slots, 1, strip.carried, nonempty=True) as slot:
                self._prefetch(ahead + slot.index * step, columns)
                line, scalars = (
                    values + slot.index * step,
                    [weights + slot.index + row * _SCORES_STRIDE for row in range(height)],
                )
                loads = [functools.partial(self._load, line + at, columns - at) for at in offsets]
                slot.carried = self._multiply(slot.carried, scalars, loads)
            strip.carried = slot.carried
        self._spill(strip.carried, height, self.areas["latest"] + column, Partial.length(width, self.lanes))
