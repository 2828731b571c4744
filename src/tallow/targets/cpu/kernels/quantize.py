"""Dynamic quantisation of a dense tensor, in two steps with the same jobs."""

from __future__ import annotations

from collections.abc import Sequence

from tallow.targets.cpu.codegen.builder import F32, I32, U8, Val
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import share
from tallow.targets.cpu.parameters import SIZE, Address, Parameters

RUN = 64  # Elements that stay together in a job: a cache line of the result.
RANGE_STRIDE = 16  # Floats between the ranges of two jobs, so that they share no cache line.
_ROUNDER = 1.5 * 2**23  # Added to a float, it leaves the nearest integer in the low bits.
_ROUNDER_BITS = 0x4B400000


def _span(job: Job, count: Val, jobs: Val) -> tuple[Val, Val]:
    first, stop = share(job, (count + (RUN - 1)) // RUN, jobs)
    return job.k.min(first * RUN, count), job.k.min(stop * RUN, count)


class Levels:
    """The scale and the zero point with which uint8 spans a range that holds zero."""

    def __init__(self, low: Val, high: Val) -> None:
        self.scale = low.k.select(high.equals(low), 1.0, (high - low) / 255)
        self.zero = self._rounded(-low / self.scale, 0.0, 255.0)
        self._bounds = (-self.zero).to(F32), (255 - self.zero).to(F32)

    @staticmethod
    def _rounded(x: Val, lowest: Val | float, highest: Val | float) -> Val:
        moved = x.k.min(x.k.max(x, lowest), highest) + _ROUNDER
        return moved.bits_as(I32.times(x.type.lanes)) - _ROUNDER_BITS

    def steps(self, x: Val) -> Val:
        """How far the level of `x` is from the zero point."""
        return self._rounded(x / self.scale, *self._bounds)


class FindRange(Kernel):
    """Each job's lowest and highest element, or else zero."""

    def parameters(self) -> Parameters:
        return {"count": SIZE, "jobs": SIZE, "source": Address(), "ranges": Address()}

    def emit(self, job: Job) -> None:
        k, lanes, a = job.k, 4 * job.isa.lanes, job.arguments
        count, jobs, source, ranges = a.count, a.jobs, a.source, a.ranges

        def widen(at: Val, mask: Val | None, low: Val, high: Val) -> Sequence[Val]:
            x = (source + at).load(lanes, mask)
            return [k.min(x, low), k.max(x, high)]

        low, high = k.sweep(*_span(job, count, jobs), lanes, widen, [k.lift(0, F32.times(lanes))] * 2)
        ranges[job.index * RANGE_STRIDE] = k.fold_lanes(low, k.min)
        ranges[job.index * RANGE_STRIDE + 1] = k.fold_lanes(high, k.max)


class QuantizeToRange(Kernel):
    def parameters(self) -> Parameters:
        results = {"result": Address(U8), "scale": Address(), "zero_point": Address(U8)}
        return {**FindRange().parameters(), **results}

    def emit(self, job: Job) -> None:
        k, lanes, a = job.k, job.isa.lanes, job.arguments
        count, jobs, source, ranges = a.count, a.jobs, a.source, a.ranges
        result, scale_result, zero_result = a.result, a.scale, a.zero_point
        with k.loop(0, jobs * RANGE_STRIDE, RANGE_STRIDE, [k.lift(0, F32)] * 2) as part:
            low, high = part.carried
            part.carried = [k.min(ranges[part.index], low), k.max(ranges[part.index + 1], high)]
        levels = Levels(*part.carried)
        with k.when(job.index.equals(0)):
            scale_result.store(levels.scale)
            zero_result.store(levels.zero.to(U8))

        def quantize(at: Val, mask: Val | None) -> None:
            (result + at).store((levels.steps((source + at).load(lanes, mask)) + levels.zero).to(U8), mask)

        k.sweep(*_span(job, count, jobs), lanes, quantize)
