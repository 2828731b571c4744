"""A softmax over a KV cache in segments, and the merging of these."""

from __future__ import annotations

import math
import operator

from tallow.ops.kv_cache import PADDING
from tallow.targets.cpu.codegen.builder import F32, I32, I64, Val
from tallow.targets.cpu.codegen.vector_math import exp
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.kv_cache import PageTable
from tallow.targets.cpu.kernels.operands import Strided, each_unit, grid_parameters
from tallow.targets.cpu.parameters import Address, Parameters

SEGMENT = 256  # Positions.


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Partial:
    """A softmax over some positions, in memory: the weighted values, their weights by lane, and the peak."""

    @staticmethod
    def length(width: int, lanes: int) -> int:
        return round_up(width, lanes) + 2 * lanes

    def __init__(self, job: Job, start: Val, width: int) -> None:
        self.k, self.lanes, self.start, self.width = job.k, job.isa.lanes, start, width
        self._summed = round_up(width, self.lanes) + self.lanes
        self.total, self.peak = start + (self._summed - self.lanes), start + self._summed

    def clear(self) -> None:
        with self.k.loop(0, self._summed, self.lanes) as at:
            (self.start + at.index).store(self.k.lift(0, F32.times(self.lanes)))
        self.peak.store(self.k.lift(-math.inf, F32.times(self.lanes)))

    def copy(self, other: Partial) -> None:
        with self.k.loop(0, self._summed + self.lanes, self.lanes) as at:
            (self.start + at.index).store((other.start + at.index).load(self.lanes))

    def absorb(self, later: Partial) -> None:
        k, peaks = self.k, (self.peak.load(self.lanes), later.peak.load(self.lanes))
        self.peak.store(peak := k.max(*peaks))
        kept, added = (exp(each - shift_for(peak)) for each in peaks)
        with k.loop(0, self._summed, self.lanes) as at:
            own, other = self.start + at.index, later.start + at.index
            own.store(k.fma(own.load(self.lanes), kept, other.load(self.lanes) * added))

    def finish(self, result: Val) -> None:
        total = self.k.fold_lanes(self.total.load(self.lanes), operator.add)
        factor = self.k.select(total.equals(0), 0.0, 1 / total)

        def store(at: Val, mask: Val | None) -> None:
            (result + at).store((self.start + at).load(self.lanes) * factor, mask)

        self.k.sweep(0, self.width, self.lanes, store)


def shift_for(peak: Val) -> Val:
    """What is taken from scores before `exp`. Scores that are all -inf then sum to zero."""
    return peak.k.select(peak.equals(-math.inf), 0.0, peak)


def span_parameters() -> Parameters:
    return {
        "paging": PageTable.parameters(),
        "starts": Address(I32),
        "stops": Address(I32),
        "result": Strided.parameters(2),
        "partials": Strided.parameters(3),  # Tokens, query heads, and segments.
    }


def span_of(job: Job, paging: PageTable, token: Val) -> tuple[Val, Val, Val, Val]:
    """A token's sequence, start and stop, and whether it sees anything."""
    sequence, a = paging.sequence_of(token), job.arguments
    start, stop = a.starts[token].to(I64), a.stops[token].to(I64)
    return sequence, start, stop, sequence.differs(PADDING) & (start < stop)


class MergeSegments(Kernel):
    """Finishes the rows for which `AttendCache` stored a partial for each segment."""

    width: int

    def parameters(self) -> Parameters:
        return {**span_parameters(), "grid": grid_parameters(2)}  # Query heads, and tokens.

    def emit(self, job: Job) -> None:
        k, paging, merged = job.k, PageTable(job), Partial(job, job.scratch, self.width)
        result, partials = Strided(job.arguments.result), Strided(job.arguments.partials)
        with each_unit(job) as (head, token):
            _, start, stop, sees = span_of(job, paging, token)
            merged.clear()
            with k.when(sees), k.loop(start // SEGMENT, (stop + (SEGMENT - 1)) // SEGMENT) as segment:
                merged.absorb(Partial(job, partials.at(token, head, segment.index), self.width))
            merged.finish(result.at(token, head))
