"""Windows that keep channels apart: depthwise convolution and pooling, channels last."""

from __future__ import annotations

import functools
import math
from typing import Literal, NamedTuple

from tallow.targets.cpu.codegen.builder import F32, I64, PTR, Operand, Type, Val
from tallow.targets.cpu.codegen.formulas import extreme
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.operands import Epilogue, Output, Strided, each_unit, grid_parameters
from tallow.targets.cpu.kernels.summation import Summation
from tallow.targets.cpu.parameters import Address, Parameters, named_sizes

_GROUP = 8  # Pointers that are computed together.


class _Layers(NamedTuple):
    """The axis z of a volume."""

    size: Val
    kernel_size: Val
    stride: Val
    dilation: Val
    before: Val

    def at(self, output: Val, tap: Val) -> Val:
        return output * self.stride - self.before + tap * self.dilation


class Run(NamedTuple):
    """Neighbouring outputs in a row, and what all their channels share."""

    pixels: Val
    channels: Val
    lines: Val
    table: Val  # For each line of the window, a pointer to each column in its reach.
    filters: Val
    padding: Val
    output: Output


class Channelwise(Kernel):
    """Takes `pixels` neighbouring outputs down a band of rows, a slab of channels at a time.

    The rows that one window shares with the next are then still in L1.
    A `volume` has an axis z after the batch, in the tensors and in the grid.
    """

    kind: Literal["weighted", "max", "sum"]
    kernel_size: int  # These three are along x.
    stride: int
    dilation: int
    pixels: int
    epilogue: Epilogue
    ragged: bool  # Whether the channels may end in part of a vector.
    summation: Summation  # Over the window's lines.
    prefetches: bool = True
    volume: bool = False
    group: int = 1  # Neighbouring channels that each take a share of the others. It divides a vector.

    @property
    def reach(self) -> list[int]:
        """The input columns under a run of pixels."""
        return sorted(
            {i * self.stride + j * self.dilation for i in range(self.pixels) for j in range(self.kernel_size)}
        )

    def readers(self, column: int) -> list[tuple[int, int]]:
        """The pixels whose windows meet a column, each with its place in that window."""
        places = [(i, *divmod(column - i * self.stride, self.dilation)) for i in range(self.pixels)]
        return [(i, j) for i, j, between in places if not between and 0 <= j < self.kernel_size]

    @property
    def element(self) -> Type:
        return F32

    def lanes(self, job: Job) -> int:
        return job.isa.lanes

    @property
    def pitch(self) -> int:
        return -(-len(self.reach) // _GROUP) * _GROUP

    def scratch_floats(self, window_lines: int) -> int:
        """Without the row of padding, which is as long as the channels rounded up to 16."""
        return 16 * self.pixels + 2 * self.pitch * window_lines

    def parameters(self) -> Parameters:
        rank = 3 + self.volume
        return {
            "image": Strided.parameters(rank, self.element),  # Over [batch, y, x], like the output.
            **named_sizes("height", "width", "channels", "output_height", "output_width"),
            **named_sizes("kernel_height", "stride", "dilation"),  # Along y.
            **named_sizes("above", "before"),  # The padding.
            **named_sizes("band_rows", "slab_channels"),
            "layers": named_sizes(*_Layers._fields) if self.volume else None,
            "filters": Address() if self.kind == "weighted" else None,  # Panels of one vector.
            "output": Output.parameters(self.epilogue, rank),
            "grid": grid_parameters(rank),  # The batch, bands, and runs of pixels.
        }

    def emit(self, job: Job) -> None:
        k, lanes, reach, a = job.k, self.lanes(job), self.reach, job.arguments
        image, height, width, channels = Strided(a.image), a.height, a.width, a.channels
        output_height, output_width = a.output_height, a.output_width
        window_height, stride, dilation = a.kernel_height, a.stride, a.dilation
        above, before, band_rows, slab = a.above, a.before, a.band_rows, a.slab_channels
        layers = _Layers(*(getattr(a.layers, name) for name in _Layers._fields)) if self.volume else None
        window_lines = window_height * layers.kernel_size if layers else window_height
        filters = a.filters if self.kind == "weighted" else job.scratch
        output, size = self._output(job), self.element.bits // 8
        table = (job.scratch + 16 * self.pixels).pointing_to(I64)
        padding = (table + window_lines * self.pitch).pointing_to(self.element)
        neutral = self._padding(job)
        with k.loop(0, channels, lanes) as group:
            (padding + group.index).store(neutral)
        padded_reach = reach + reach[-1:] * (self.pitch - len(reach))
        steps = [k.vector(padded_reach[at : at + _GROUP], I64) for at in range(0, self.pitch, _GROUP)]
        distances = [step * (image.strides[-1] * size) for step in steps]

        last_tap = (window_height - 1) * dilation - above

        def point_at_picture(y: Val, picture: list[Val], rows: Val, entries: Val) -> None:
            with k.loop(0, window_height, nonempty=True) as tap:
                line = y * stride - above + tap.index * dilation
                start = image.at(*picture, line, left).to(I64)
                for index, (inside, distance) in enumerate(zip(across, distances, strict=True)):
                    pointers = k.select(inside, distance + start, padding.to(I64))
                    pointers = k.select(line.below(rows), pointers, padding.to(I64))
                    (entries + (tap.index * self.pitch + index * _GROUP)).store(pointers)

        def point_at(y: Val) -> None:
            if layers is None:
                return point_at_picture(y, outer, height, table)
            with k.loop(0, layers.kernel_size, nonempty=True) as tap:
                z, entries = layers.at(outer[1], tap.index), table + tap.index * window_height * self.pitch
                point_at_picture(y, [outer[0], z], k.select(z.below(layers.size), height, 0), entries)

        def compute(row: list[Val], channel: Val) -> None:
            if self.prefetches:
                with k.when((channel & (block.LINE_BYTES // size - 1)).equals(0)):
                    for column in reach[-self.pixels * self.stride :]:
                        (below + image.strides[-1] * column + channel).prefetch()
            self._compute(
                job, Run(pixels, channels, window_lines, table, filters, neutral, output), row, channel
            )

        with each_unit(job) as (*outer, band, run):
            newest = [outer[0], layers.at(outer[1], layers.kernel_size - 1)] if layers else outer
            x, top = run * self.pixels, band * band_rows
            left, pixels = x * self.stride - before, k.min(output_width - x, self.pixels)
            across = [(step + left).below(width) for step in steps]
            with k.loop(0, channels, slab, nonempty=True) as part:
                with k.loop(top, k.min(top + band_rows, output_height), nonempty=True) as y:
                    point_at(y.index)
                    row = output.row(*outer, y.index, x)
                    below = image.at(*newest, (y.index + 1) * stride + last_tap, left)
                    with k.loop(
                        part.index, k.min(part.index + slab, channels), lanes, nonempty=True
                    ) as group:
                        compute(row, group.index)

    def _output(self, job: Job) -> Output:
        return Output(job, self.epilogue)

    def _padding(self, job: Job) -> Val:
        return job.k.lift(-math.inf if self.kind == "max" else 0, F32.times(job.isa.lanes))

    def _compute(self, job: Job, run: Run, row: list[Val], channel: Val) -> None:
        """Stores one vector of channels for each pixel."""
        k, lanes, remaining = job.k, job.isa.lanes, run.channels - channel
        mask = k.first_lanes(remaining, lanes) if self.ragged else None
        weights = run.filters + channel * run.lines * (self.kernel_size * self.group)

        def add_lines(start: Operand, stop: Val, totals: list[Val]) -> list[Val]:
            with k.loop(start, stop, 1, totals, nonempty=True) as tap:
                entries = (run.table + tap.index * self.pitch).pointing_to(PTR)
                first = weights + tap.index * (self.kernel_size * self.group * lanes)
                factors = block.side_by_side(job, first, self.kernel_size * self.group)
                for member in range(self.group):
                    own = factors[member :: self.group]
                    tap.carried = self._add_line(job, tap.carried, entries, channel, mask, own, member)
            return tap.carried

        totals = self.summation.add_up(run.lines, add_lines, [run.padding] * self.pixels)
        self._write(job, run.output, totals, row, run.pixels, channel, remaining, mask)

    def _add_line(
        self,
        job: Job,
        totals: list[Val],
        entries: Val,
        channel: Val,
        mask: Val | None,
        weights: list[Val],
        member: int,
    ) -> list[Val]:
        totals, lanes = list(totals), job.isa.lanes
        factor = functools.cache(lambda j: weights[j].load(lanes))  # A wide window's would not fit registers.
        for index, column in enumerate(self.reach):
            x = (entries[index] + channel).load(lanes, mask, once=self.group > 1)
            if self.group > 1:
                x = job.k.shuffle(x, x, [lane - lane % self.group + member for lane in range(lanes)])
            for i, j in self.readers(column):
                total = totals[i]
                if self.kind == "weighted":
                    totals[i] = job.k.fma(x, factor(j), total)
                else:
                    totals[i] = extreme("max", x, total) if self.kind == "max" else total + x
        return totals

    def _write(
        self,
        job: Job,
        output: Output,
        totals: list[Val],
        row: list[Val],
        pixels: Val,
        channel: Val,
        remaining: Val,
        mask: Val | None,
    ) -> None:
        k, lanes = job.k, job.isa.lanes

        def whole() -> None:
            used = mask if job.isa.cheap_masks else None
            shared = output.shared(channel, used)
            for i, total in enumerate(totals):
                output.write(total, output.moved(row, i), channel, used, shared)

        def spilled() -> None:
            block.spill(job, totals, job.scratch)
            block.write_spilled(
                job, output, job.scratch, lanes, pixels, row, channel, k.min(remaining, lanes)
            )

        k.either(pixels.equals(self.pixels) & block.fills_block(job, remaining, 1), whole, spilled)
