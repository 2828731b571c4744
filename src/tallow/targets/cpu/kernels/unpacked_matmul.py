"""A matrix product that reads both sides where they lie, for any type of number."""

from __future__ import annotations

import numpy as np

from tallow.targets.cpu.codegen.builder import F64, Type, Val
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import Strided, each_unit, grid_parameters
from tallow.targets.cpu.parameters import Parameters, named_sizes


class UnpackedMatMul(Kernel):
    """A unit is a tile of rows by a part of the columns. It adds runs of the depth up in scratch.

    Short runs make a single row read the right side as a few long streams.
    """

    dtype: np.dtype
    batch: int
    rows: int
    vectors: int

    def parameters(self) -> Parameters:
        matrix = Strided.parameters(self.batch + 1, Type.of(self.dtype))  # Dense along the last axis.
        return {
            **dict.fromkeys(("left", "right", "result"), matrix),
            **named_sizes("rows", "depth", "columns", "run", "part"),
            "grid": grid_parameters(self.batch + 2),  # The batch, parts, and tiles.
        }

    def emit(self, job: Job) -> None:
        k, a, item = job.k, job.arguments, Type.of(self.dtype)
        lanes, wide = 32 * job.isa.lanes // max(item.bits, 32), F64 if item.kind == "f" else item
        left, right, result = Strided(a.left), Strided(a.right), Strided(a.result)
        depth, run, part, sums = a.depth, a.run, a.part, job.scratch.pointing_to(wide)

        def add_block(column: Val, masks: list[Val | None]) -> None:
            start, zeros = right.at(*batch, span.index) + (first + column), [k.lift(0, item.times(lanes))]
            stop = k.min(span.index + run, depth)
            with k.loop(span.index, stop, 1, [start, *zeros * self.rows * len(masks)], nonempty=True) as step:
                line, *totals = step.carried
                ys = [(line + j * lanes).load(lanes, mask) for j, mask in enumerate(masks)]
                pairs = [(x, y) for x in (k.splat(row[step.index], lanes) for row in rows) for y in ys]
                step.carried = [line + right.strides[-1]] + [
                    k.fma(x, y, total) if item.kind == "f" else x * y + total
                    for (x, y), total in zip(pairs, totals, strict=True)
                ]
            for at, total in enumerate(step.carried[1:]):
                place = sums + (part * (at // len(masks)) + column + at % len(masks) * lanes)
                place.store(place.load(lanes) + total.to(wide))

        with each_unit(job) as (*batch, piece, tile):
            top, first = tile * self.rows, piece * part
            height, width = k.min(a.rows - top, self.rows), k.min(a.columns - first, part)
            rows = [left.at(*batch, top + k.min(height - 1, i)) for i in range(self.rows)]
            with k.loop(0, part * self.rows, lanes) as each:
                (sums + each.index).store(k.lift(0, wide.times(lanes)))
            with k.loop(0, depth, run) as span:
                whole = width - width % (self.vectors * lanes)
                with k.loop(0, whole, self.vectors * lanes) as block:
                    add_block(block.index, [None] * self.vectors)
                with k.loop(whole, width, lanes) as block:
                    add_block(block.index, [k.first_lanes(width - block.index, lanes)])
            with k.loop(0, height) as row:
                source, target = sums + row.index * part, result.at(*batch, top + row.index) + first
                k.sweep(
                    0,
                    width,
                    lanes,
                    lambda at, mask: (target + at).store((source + at).load(lanes).to(item), mask),
                )
