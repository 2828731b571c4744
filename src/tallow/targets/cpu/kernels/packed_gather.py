"""Rows of a table in a storage format, as float32."""

from __future__ import annotations

from tallow.ir.storage import Blocks, Format
from tallow.targets.cpu.codegen.builder import F32, I32, I64, U8, Type, Val
from tallow.targets.cpu.codegen.halves import HALVES, load_floats
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import each_unit, grid_parameters
from tallow.targets.cpu.kernels.packed_panels import U32, PanelBlock
from tallow.targets.cpu.parameters import Address, Parameters, named_sizes

SCRATCH_BYTES = 3 * 16 * 4  # Three floats for each group of a block.


class TakePacked(Kernel):
    """The table is in panels of `width` rows. A width of 1 is the format itself."""

    format: Format
    width: int
    index_bytes: int

    def parameters(self) -> Parameters:
        return {
            "table": Address(U8),
            "indices": Address(Type("i", 8 * self.index_bytes)),
            "result": Address(),
            **named_sizes("size", "row_bytes", "depth"),
            "grid": grid_parameters(1),
        }

    def emit(self, job: Job) -> None:
        k, a = job.k, job.arguments
        table, indices, result, size, depth = a.table, a.indices, a.result, a.size, a.depth
        with each_unit(job) as (at,):
            given = indices[at].to(I64)
            index = k.select(given < 0, given + size, given)

            def take() -> None:
                panel, row = table + index // self.width * self.width * a.row_bytes, index % self.width
                emit = self._blocks if isinstance(self.format, Blocks) else self._floats
                emit(job, panel, row, result + at * depth, depth)

            k.either(index.below(size), take, lambda: job.report_bad_index(given, size))

    def _floats(self, job: Job, panel: Val, row: Val, target: Val, depth: Val) -> None:
        first, lanes = (
            panel.pointing_to(HALVES.get(self.format.name, F32)) + row,
            job.isa.lanes if self.width == 1 else 0,
        )
        whole = depth & -lanes if lanes else 0
        for start, stop, count in ((0, whole, lanes), (whole, depth, 0))[not lanes :]:
            with job.k.loop(start, stop, max(count, 1)) as at:
                (target + at.index).store(load_floats(first + at.index * self.width, count, job.isa))

    def _blocks(self, job: Job, panel: Val, row: Val, target: Val, depth: Val) -> None:
        k, stored = job.k, self.format
        assert isinstance(stored, Blocks)
        with k.loop(0, depth, stored.length, [panel]) as each:
            source = PanelBlock(stored, job.isa, each.carried[0], self.width, row)
            for group in range(stored.length // stored.group):
                for index, number in enumerate(source.with_factors(source.floats(group), group)):
                    if number is not None:
                        job.scratch[3 * group + index] = number
            left = k.min(depth - each.index, stored.length)
            with k.loop(0, left, 4) as first:
                values, numbers = (
                    _four_codes(source, first.index),
                    job.scratch + first.index // stored.group * 3,
                )
                values = (values - numbers[0] if stored.zero_point else values) * numbers[1]
                values = values + numbers[2] if stored.minimum else values
                _store(target + (each.index + first.index), values, left - first.index)
            each.carried = [each.carried[0] + stored.size * self.width]


def _store(target: Val, four: Val, count: Val) -> None:
    k = target.k
    k.either(count < 4, lambda: target.store(four, k.first_lanes(count, 4)), lambda: target.store(four))


def _four_codes(source: PanelBlock, first: Val) -> Val:
    """As the floats that they stand for before scaling. Their bits lie in one word of each plane."""
    k, stored, filled = first.k, source.stored, 0
    codes = k.lift(0, U32.times(4))
    for plane in stored.codes.planes:
        byte, shift = plane.place(first)
        inside = (plane.place(first % plane.span)[0] if plane.span else byte) - plane.offset & 3
        word = source.load(byte - inside, U32) >> (inside * 8 + shift).to(U32)
        places = [plane.place(index) for index in range(4)]
        shifts = k.vector([8 * (at - plane.offset) + bit for at, bit in places], U32)
        codes = codes | (k.splat(word, 4) >> shifts & (1 << plane.width) - 1) << filled
        filled += plane.width
    if not stored.levels:
        return ((codes ^ stored.codes.flip).to(I32) - stored.codes.zero).to(F32)
    levels, values = k.vector(stored.levels, F32), k.lift(0, F32.times(4))
    for lane in range(4):
        values = k.insert(values, lane, levels[codes[lane]])
    return values
