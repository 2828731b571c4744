"""Kernels that read at positions given by another tensor."""

from __future__ import annotations

from tallow.targets.cpu.codegen.builder import F32, I64, Operand, Type, Val
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import Strided, each_unit, grid_parameters
from tallow.targets.cpu.kernels.summation import Summation
from tallow.targets.cpu.parameters import Address, Parameters, named_sizes

VECTORS = 4  # That share the work of finding a tap.
RUN = 64  # Positions in a unit of work where `inner` is short.
ROWS = 4  # That share that work where `inner` is 1.


class Take(Kernel):
    """From a dense [outer, axis, inner]."""

    item_bytes: int
    index_bytes: int
    short: int  # `inner`, if that is too few for a loop, and else 0.

    def parameters(self) -> Parameters:
        item = Address(Type("u", 8 * self.item_bytes))
        return {
            "source": item,
            "indices": Address(Type("i", 8 * self.index_bytes)),
            "result": item,
            **named_sizes("size", "count", "inner"),  # The axis has `size` before, and `count` after.
            "grid": grid_parameters(2),  # Outer, and runs.
        }

    def emit(self, job: Job) -> None:
        k, a = job.k, job.arguments
        lanes, run = 4 * job.isa.lanes // self.item_bytes, RUN if self.short else 1
        source, indices, result, size, count, inner = a.source, a.indices, a.result, a.size, a.count, a.inner

        def take(outer: Val, at: Val) -> None:
            given = indices[at].to(I64)
            index = k.select(given < 0, given + size, given)
            read, write = source + (outer * size + index) * inner, result + (outer * count + at) * inner

            def copy() -> None:
                if self.short:
                    write.store(read.load(self.short))
                else:
                    k.sweep(
                        0,
                        inner,
                        lanes,
                        lambda at, mask: (write + at).store((read + at).load(lanes, mask), mask),
                    )

            k.either(index.below(size), copy, lambda: job.report_bad_index(given, size))

        def take_vector(outer: Val, at: Val, width: int) -> None:
            """Positions that all count from the start need no branch each, and a run of them is one load."""
            index, line = (indices + at).load(width).to(I64), source + outer * size
            target = result + (outer * count + at)

            def everywhere(mask: Val) -> Val:
                return mask.bits_as(Type("u", width)).equals(2**width - 1)

            def lane_by_lane() -> None:
                for lane in range(width):  # Loading a position again is quicker than taking it from its lane.
                    target[lane] = line[indices[at + lane].to(I64)]

            def in_range() -> None:
                is_run = everywhere(index.equals(k.vector(range(width), I64) + index[0]))
                k.either(is_run, lambda: target.store((line + index[0]).load(width)), lane_by_lane)

            k.either(everywhere(index.below(size)), in_range, lambda: one_by_one(outer, at, at + width))

        def one_by_one(outer: Val, start: Val, stop: Val) -> None:
            with k.loop(start, stop) as each:
                take(outer, each.index)

        with each_unit(job) as (outer, part):
            start, stop = part * run, k.min((part + 1) * run, count)
            if self.short == 1:
                whole = stop - ((stop - start) & (job.isa.lanes - 1))
                with k.loop(start, whole, job.isa.lanes) as each:
                    take_vector(outer, each.index, job.isa.lanes)
                start = whole
            one_by_one(outer, start, stop)


class TakeElements(Kernel):
    """From a dense [outer, size, inner], by indices that are a dense [outer, count, inner]."""

    item_bytes: int
    index_bytes: int
    single: bool  # Whether `inner` is 1.

    def parameters(self) -> Parameters:
        return Take(self.item_bytes, self.index_bytes, 0).parameters()

    def emit(self, job: Job) -> None:
        k, a, run = job.k, job.arguments, RUN if self.single else 1
        size, count, inner = a.size, a.count, 1 if self.single else a.inner
        with each_unit(job) as (outer, part):
            first = (outer * count + part * run) * inner
            line, indices, result = a.source + outer * size * inner, a.indices + first, a.result + first
            with k.loop(0, k.min(count - part * run, run) * inner) as each:
                given, column = indices[each.index].to(I64), 0 if self.single else each.index
                index = k.select(given < 0, given + size, given)
                k.either(
                    index.below(size),
                    lambda: (result + each.index).store(line[index * inner + column]),
                    lambda: job.report_bad_index(given, size),
                )


class Interpolate(Kernel):
    """Tensors are `Strided` over the axes of the grid, of which the one that is resampled is at `axis`."""

    rank: int
    axis: int
    single: bool  # Whether `inner` is 1. The axis is then the last, in runs, and the one before in `ROWS`.
    summation: Summation

    def parameters(self) -> Parameters:
        return {
            "source": Strided.parameters(self.rank),
            "positions": Address(I64),  # These two are [count, taps].
            "weights": Address(),
            "result": Strided.parameters(self.rank),
            **named_sizes("size", "count", "taps", "inner", "rows"),
            "grid": grid_parameters(self.rank),
        }

    def emit(self, job: Job) -> None:
        k, lanes, run, a = job.k, job.isa.lanes, RUN if self.single else 1, job.arguments
        source, positions, weights, result = Strided(a.source), a.positions, a.weights, Strided(a.result)
        size, count, taps, inner = a.size, a.count, a.taps, a.inner
        with each_unit(job) as place:
            first, place = place[self.axis] * run, [*place[: self.axis], k.lift(0), *place[self.axis + 1 :]]
            places = [place]
            if self.single and self.axis:
                places = [[*place[:-2], k.min(place[-2] * ROWS + i, a.rows - 1)] for i in range(ROWS)]
            reads, writes = ([tensor.at(*each) for each in places] for tensor in (source, result))

            def weighted_sum(index: Val, at: Val | int, mask: Val | None, lanes: int = 0) -> None:
                def add_taps(start: Operand, stop: Val, totals: list[Val]) -> list[Val]:
                    with k.loop(index * taps + start, index * taps + stop, 1, totals) as tap:
                        position = k.min(k.max(positions[tap.index], 0), size - 1)
                        offset, weight = position * source.strides[self.axis] + at, weights[tap.index]
                        pairs = zip(reads, tap.carried, strict=True)
                        tap.carried = [k.fma((x + offset).load(lanes, mask), weight, y) for x, y in pairs]
                    return tap.carried

                totals = self.summation.add_up(taps, add_taps, [k.lift(0, F32.times(lanes))] * len(reads))
                for write, total in zip(writes, totals, strict=True):
                    (write + (index * result.strides[self.axis] + at)).store(total, mask)

            if self.single:
                with k.loop(first, k.min(first + run, count)) as each:
                    weighted_sum(each.index, 0, None)
            else:
                wide = VECTORS * lanes
                with k.loop(0, inner & -wide, wide) as part:
                    weighted_sum(first, part.index, None, wide)
                k.sweep(inner & -wide, inner, lanes, lambda at, mask: weighted_sum(first, at, mask, lanes))
