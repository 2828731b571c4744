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


def _span(job: Job, count: Val, jobs: Val) -> tuple[Val, Val]:
    first, stop = share(job, (count + (RUN - 1)) // RUN, jobs)
    return job.k.min(first * RUN, count), job.k.min(stop * RUN, count)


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
        low, high = part.carried
        scale = k.select(high.equals(low), 1.0, (high - low) / 255)

        def rounded(x: Val, lowest: Val | float, highest: Val | float) -> Val:
            return (k.min(k.max(x, lowest), highest) + _ROUNDER).bits_as(I32.times(x.type.lanes))

        zero = rounded(-low / scale, 0.0, 255.0) & 255
        with k.when(job.index.equals(0)):
            scale_result.store(scale)
            zero_result.store(zero.to(U8))
        lowest, highest = (-zero).to(F32), (255 - zero).to(F32)

        def quantize(at: Val, mask: Val | None) -> None:
            steps = rounded((source + at).load(lanes, mask) / scale, lowest, highest)
            (result + at).store((steps + zero).to(U8), mask)

        k.sweep(*_span(job, count, jobs), lanes, quantize)
