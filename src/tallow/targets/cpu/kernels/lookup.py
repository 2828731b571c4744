"""Kernels that read at positions given by another tensor. Both take a dense [outer, axis, inner]."""

from __future__ import annotations

from dataclasses import dataclass

from tallow.targets.cpu.codegen.builder import F32, I64, Type, Val
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import each_unit

RUN = 64  # Positions in a unit of work where `inner` is 1.


@dataclass(frozen=True)
class Take(Kernel):
    """Arguments: input, indices, result; the axis's size, indices, inner; the grid [outer, runs of indices]."""

    item_bytes: int
    index_bytes: int
    single: bool  # Whether `inner` is 1.

    def emit(self, job: Job) -> None:
        k, item = job.k, Type("u", 8 * self.item_bytes)
        lanes, run = 4 * job.isa.lanes // self.item_bytes, RUN if self.single else 1
        source, indices, result = (
            job.address(item),
            job.address(Type("i", 8 * self.index_bytes)),
            job.address(item),
        )
        size, count, inner = job.sizes(3)
        with each_unit(job, 2) as (outer, part), k.loop(part * run, k.min((part + 1) * run, count)) as each:
            given = indices[each.index].to(I64)
            index = k.select(given < 0, given + size, given)
            read, write = (
                source + (outer * size + index) * inner,
                result + (outer * count + each.index) * inner,
            )

            def copy() -> None:
                if self.single:
                    write.store(read.load())
                else:
                    k.sweep(
                        0,
                        inner,
                        lanes,
                        lambda at, mask: (write + at).store((read + at).load(lanes, mask), mask),
                    )

            k.either(index.below(size), copy, lambda: job.report_bad_index(given, size))


@dataclass(frozen=True)
class Interpolate(Kernel):
    """Arguments: input, positions, weights, result; the axis's size, outputs, taps, inner; the grid as for `Take`."""

    single: bool

    def emit(self, job: Job) -> None:
        k, lanes, run = job.k, job.isa.lanes, RUN if self.single else 1
        source, positions, weights, result = job.address(), job.address(I64), job.address(), job.address()
        size, count, taps, inner = job.sizes(4)
        with each_unit(job, 2) as (outer, part), k.loop(part * run, k.min((part + 1) * run, count)) as each:

            def weighted_sum(at: Val | int, mask: Val | None, lanes: int = lanes) -> None:
                with k.loop(
                    each.index * taps, (each.index + 1) * taps, 1, [k.lift(0, F32.times(lanes))]
                ) as tap:
                    position = k.min(k.max(positions[tap.index], 0), size - 1)
                    x = (source + ((outer * size + position) * inner + at)).load(lanes, mask)
                    tap.carried = [k.fma(x, weights[tap.index], tap.carried[0])]
                (result + ((outer * count + each.index) * inner + at)).store(tap.carried[0], mask)

            if self.single:
                weighted_sum(0, None, lanes=0)
            else:
                k.sweep(0, inner, lanes, weighted_sum)
