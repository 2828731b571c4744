"""Brings the two sides of an integer product into words."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tallow.targets.cpu.codegen.builder import I32, U8, Type, Val
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.dots import I8
from tallow.targets.cpu.kernels.operands import Strided, each_unit, grid_parameters
from tallow.targets.cpu.parameters import SIZE, Parameters, named_sizes

MAX_UNROLLED_MOVES = 16


def panel_lines(
    matrix: np.ndarray, batch_axes: int, tap_axes: int, steps: int, width: int
) -> Iterator[np.ndarray]:
    """Each panel of [*batch, *taps, *depth, columns] as [width, taps, depth], padded to whole words."""
    depth_axis = batch_axes + tap_axes
    taps, depth = math.prod(matrix.shape[batch_axes:depth_axis]), math.prod(matrix.shape[depth_axis:-1])
    for place in np.ndindex(matrix.shape[:batch_axes]):
        for first in range(0, matrix.shape[-1], width):
            part = np.moveaxis(matrix[place][..., first : first + width], -1, 0)
            lines = np.zeros((width, taps, -(-depth // steps) * steps), f"i{4 // steps}")
            lines[: len(part), :, :depth] = part.reshape(len(part), taps, depth)
            yield lines


def panel_of(lines: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """int32 [taps * words + 1, width]. The last row holds the sums of the columns."""
    words = lines.reshape(len(lines), lines[0].size).view(np.int32)
    return np.concatenate([words.T, sums[None]])


def pack_integer_panels(
    matrix: np.ndarray, batch_axes: int, tap_axes: int, steps: int, width: int
) -> np.ndarray:
    """The panels one after another."""
    each = panel_lines(matrix, batch_axes, tap_axes, steps, width)
    return np.array([panel_of(lines, lines.sum((1, 2), np.int32)) for lines in each], np.int32)


class PackIntegerPanels(Kernel):
    """`pack_integer_panels` for a matrix that changes from call to call."""

    steps: int
    vectors: int
    batch: int

    def parameters(self) -> Parameters:
        return {
            **named_sizes("depth", "columns"),
            "matrix": Strided.parameters(self.batch + 1, I8),  # Over [*batch, depth].
            "panels": Strided.parameters(self.batch + 1, I32),  # Over [*batch, panel].
            "grid": grid_parameters(self.batch + 1),  # The batch, and vectors of columns.
        }

    def emit(self, job: Job) -> None:
        k, lanes, bits, a = job.k, job.isa.lanes, 32 // self.steps, job.arguments
        depth, columns, matrix, panels = a.depth, a.columns, Strided(a.matrix), Strided(a.panels)
        with each_unit(job) as (*batch, vector):
            source = matrix.at(*batch) + vector * lanes
            first = panels.at(*batch, vector // self.vectors) + vector % self.vectors * lanes
            zero = k.lift(0, I32.times(lanes))
            with k.loop(0, depth, self.steps, [first, zero]) as row:
                target, sums = row.carried
                with k.loop(0, k.min(depth - row.index, self.steps), 1, [zero, sums]) as step:
                    line = source + (row.index + step.index) * matrix.strides[-1]
                    x = line.load(lanes, k.first_lanes(columns - vector * lanes, lanes)).to(I32)
                    placed = (x & (1 << bits) - 1) << (step.index * bits).to(I32)
                    step.carried = [step.carried[0] | placed, step.carried[1] + x]
                target.store(step.carried[0])
                row.carried = [target + self.vectors * lanes, step.carried[1]]
            row.carried[0].store(row.carried[1])


class PackIntegerRows(Kernel):
    """Writes each row of the left side as whole words."""

    steps: int
    rank: int

    def parameters(self) -> Parameters:
        rows = Strided.parameters(self.rank, U8)
        return {"depth": SIZE, "matrix": rows, "packed": rows, "grid": grid_parameters(self.rank)}

    def emit(self, job: Job) -> None:
        k, a, part, count = job.k, job.arguments, Type("u", 32 // self.steps), 16
        depth, matrix, packed = a.depth, Strided(a.matrix), Strided(a.packed)
        with each_unit(job) as place:
            source, target = matrix.at(*place), packed.at(*place).pointing_to(part)
            with k.when(depth > 0):
                target.pointing_to(I32)[(depth - 1) // self.steps] = 0

            def one_by_one() -> None:
                with k.loop(0, depth) as at:
                    target[at.index] = source[at.index].to(part)

            def overlapping() -> None:
                with k.loop(0, depth, count, nonempty=True) as each:
                    at = k.min(each.index, depth - count)
                    (target + at).store((source + at).load(count).to(part))

            k.either(depth < count, one_by_one, overlapping)


class PackPatches(Kernel):
    """Writes each window of a padded picture with few channels as one row of words.

    A line of the window is `run` bytes side by side. Whole vectors are moved, so both sides have spare room.
    """

    steps: int
    lines: int
    run: int

    @property
    def count(self) -> int:
        return 16 if self.run <= 16 or self.steps == 2 else 32

    @property
    def row_bytes(self) -> int:
        written = (self.lines - 1) * self.run + -(-self.run // self.count) * self.count
        return 4 * -(-max(written, self.lines * self.run + self.steps) // self.steps)

    def parameters(self) -> Parameters:
        tensors = {"windows": Strided.parameters(4, U8), "rows": Strided.parameters(2, U8)}
        # Windows are over [batch, y, x, line]; the rows and the grid over [batch, y].
        return {"width": SIZE, **tensors, "grid": grid_parameters(2)}

    def emit(self, job: Job) -> None:
        k, a, part = job.k, job.arguments, Type("u", 32 // self.steps)
        width, windows, rows, starts = (
            a.width,
            Strided(a.windows),
            Strided(a.rows),
            range(0, self.run, self.count),
        )
        with each_unit(job) as place, k.loop(0, width) as x:
            corner = windows.at(*place, x.index)
            row = (rows.at(*place) + x.index * self.row_bytes).pointing_to(part)

            def move(line: Val | int) -> None:
                for at in starts:
                    pixels = (corner + windows.strides[3] * line + at).load(self.count)
                    (row + line * self.run + at).store(pixels.to(part))

            if self.lines * len(starts) <= MAX_UNROLLED_MOVES:
                for line in range(self.lines):
                    move(line)
            else:
                with k.loop(0, self.lines) as each:
                    move(each.index)
            (row + self.lines * self.run).pointing_to(I32).store(0)
