"""Stages the input of a convolution with few input channels.

A job copies the band that it needs into scratch, with its padding. The window is then a flat list of
offsets, and neighbouring output pixels are a fixed distance apart.

For Winograd's method along y, a tile's rows are transformed as they are copied. Each point of the tile is
then like a row of outputs whose window has one line for each phase of the stride.
"""

from __future__ import annotations

from tallow.targets.cpu.codegen.builder import I64, Val
from tallow.targets.cpu.kernel import NO_JOB, Job
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.operands import Strided, advance, unravel
from tallow.targets.cpu.parameters import SIZE, Parameters, named_sizes
from tallow.targets.shared.winograd import Tiling

DIRECT = Tiling(1, 1)
SPILL_FLOATS = 1024  # The start of scratch has room for the results of one block.


def scratch_floats(depth: int, lines: int, pitch: int) -> int:
    """A block's vectors may reach past the last line, into room that is read but not used."""
    return SPILL_FLOATS + 2 * depth + (lines + 1) * pitch + 3 * block.LINE


class Band:
    """The input is `planes` planes whose pixels are `pixel` floats.

    That is one plane per channel for NCHW, and a single plane for NHWC.
    """

    @staticmethod
    def parameters() -> Parameters:
        sizes = ("input_size", "output_size", "kernel_size", "strides", "dilations", "before")
        return {
            "source": Strided.parameters(3),  # Over [batch, plane, y].
            **named_sizes("planes", "pixel"),
            **dict.fromkeys((*sizes, "block_size", "blocks"), [SIZE] * 2),  # Along y and x.
            **named_sizes("staged_rows", "pitch"),
        }

    def __init__(self, job: Job, tiling: Tiling) -> None:
        self.job, self.tiling, k, a = job, tiling, job.k, job.arguments.band
        self.source, self.planes, self.pixel = Strided(a.source), a.planes, a.pixel
        self.source_size, size, self.kernel_size = a.input_size, a.output_size, a.kernel_size
        self.strides, self.dilations, self.before = a.strides, a.dilations, a.before
        most, blocks, self.staged_rows, self.pitch = a.block_size, a.blocks, a.staged_rows, a.pitch
        self.image, *place = unravel(job.index, [self.planes, *blocks])
        self.top, self.left = (index * extent for index, extent in zip(place, most, strict=True))
        self.height, self.width = k.min(most[0], size[0] - self.top), k.min(most[1], size[1] - self.left)
        self.depth = self.planes * self.kernel_size[0] * self.kernel_size[1] * self.pixel
        self.offsets = (job.scratch + SPILL_FLOATS).pointing_to(I64)
        self.zeros = job.scratch + (((self.depth * 2 + 15) & -16) + SPILL_FLOATS)
        self.staged = self.zeros + self.pitch
        with k.when(job.previous.equals(NO_JOB)):
            self._list_offsets()
            with k.loop(0, self.pitch, job.isa.lanes) as at:
                (self.zeros + at.index).store(block.zeros(job, 1)[0])
        self._stage()

    def _list_offsets(self) -> None:
        k, grid = self.job.k, [self.planes, *self.kernel_size, self.pixel]
        with k.loop(0, self.depth, 1, [k.lift(0)] * 4) as tap:
            plane, y, x, channel = tap.carried
            line = plane * self.staged_rows + y * self.dilations[0]
            self.offsets[tap.index] = line * self.pitch + x * self.dilations[1] * self.pixel + channel
            tap.carried = advance(k, tap.carried, grid)

    def _stage(self) -> None:
        k, (down, across), tiling = self.job.k, self.strides, self.tiling
        top, skip = self.top * down - self.before[0], (self.left * across - self.before[1]) * self.pixel
        inside = -skip, self.source_size[1] * self.pixel - skip

        def stage_lines(line: Val, row: Val) -> None:
            rows = [top + row + down * point for point in range(tiling.points)]
            sources = [
                k.select(
                    y.below(self.source_size[0]),
                    self.source.at(self.image, plane.index, y) + skip,
                    self.zeros,
                )
                for y in rows
            ]
            self._copy(sources, self.staged + (plane.index * self.staged_rows + line) * self.pitch, *inside)

        with k.loop(0, self.planes, nonempty=True) as plane:
            if tiling == DIRECT:
                needed = (self.height - 1) * down + (self.kernel_size[0] - 1) * self.dilations[0] + 1
                with k.loop(0, needed, nonempty=True) as row:
                    stage_lines(row.index, row.index)
            else:
                with (
                    k.loop(0, self.height, tiling.outputs, nonempty=True) as y,
                    k.loop(0, down, nonempty=True) as phase,
                ):
                    stage_lines(self._line(y.index) + phase.index, y.index * down + phase.index)

    def _copy(self, sources: list[Val], target: Val, start: Val, stop: Val) -> None:
        """Only the floats from `start` to `stop` exist. The others are padding."""
        k, lanes = self.job.k, self.job.isa.lanes

        def copy(mask: Val | None) -> None:
            values = self.tiling.transform_input(
                [(source + at.index).load(lanes, mask) for source in sources]
            )
            for point, value in enumerate(values):
                (target + self.pitch * self.strides[0] * point + at.index).store(value)

        with k.loop(0, self.pitch, lanes, nonempty=True) as at:
            k.either(
                (at.index >= start) & (at.index + lanes <= stop),
                lambda: copy(None),
                lambda: copy(k.first_lanes(stop - at.index, lanes) & ~k.first_lanes(start - at.index, lanes)),
            )

    def fetch_below(self, y: Val, x: Val, rows: int, pixels: int) -> None:
        """Asks for what the next band will stage for the same part of its block."""
        k, (down, across) = self.job.k, self.strides
        span = (self.kernel_size[0] - 1) * self.dilations[0] + 1 + down * (self.tiling.kernel_size - 1)
        top = (self.top + self.height + y - 1) * down + span
        left, floats = (self.left + x) * across * self.pixel, pixels * across * self.pixel
        with k.loop(0, self.planes, nonempty=True) as plane, k.loop(0, rows * down, nonempty=True) as row:
            source = self.source.at(self.image, plane.index, top - self.before[0] + row.index) + left
            with k.loop(0, floats, block.LINE, nonempty=True) as at:
                (source + at.index).prefetch(level=2)

    def _line(self, y: Val) -> Val:
        return y // self.tiling.outputs * self.tiling.points * self.strides[0]

    def corners(self, y: Val, x: Val, count: int) -> list[Val]:
        """Where the windows start for the block's output pixel (y, x) and those below, or a tile's points."""
        first = self.staged + (self._line(y) * self.pitch + x * self.strides[1] * self.pixel)
        return [first + self.strides[0] * self.pitch * i for i in range(count)]
