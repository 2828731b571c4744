"""Convolutions with few output channels, such as an image network's last layer.

Output channels would leave most of a vector empty, so vectors run along the input channels and
their lanes are summed at the end.
"""

from __future__ import annotations

import functools

import numpy as np

from tallow.targets.cpu.codegen.builder import Operand, Val
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.operands import Epilogue, Output, Strided, share, unravel
from tallow.targets.cpu.kernels.summation import Summation
from tallow.targets.cpu.kernels.taps import TapTable
from tallow.targets.cpu.parameters import SIZE, Parameters, named_sizes

AHEAD = 24  # Pixels by which fetching the input leads.


def pack_filters(weight: np.ndarray, lanes: int) -> np.ndarray:
    """[outputs, inputs, *kernel_size] to [tap, group of inputs, outputs, lane], padded with zeros."""
    outputs, depth = weight.shape[:2]
    padded = np.pad(weight.reshape(outputs, depth, -1), [(0, 0), (0, -depth % lanes), (0, 0)])
    return padded.reshape(outputs, -1, lanes, padded.shape[-1]).transpose(3, 1, 0, 2)


class FewOutputs(Kernel):
    """Writes planes, one per channel. A dense vector serves as the packed filters of one output."""

    outputs: int
    pixels: int  # In a register block.
    space: int  # The spatial axes, or 0 for a 1x1 window.
    epilogue: Epilogue
    ragged_input: bool
    over_taps: Summation
    over_depth: Summation

    def parameters(self) -> Parameters:
        return {
            **named_sizes("area", "blocks"),  # An image's pixels, and its jobs.
            "depth": SIZE,
            "filters": Strided.parameters(1),  # Over the batch.
            # For a 1x1 window it is over [batch, pixel].
            "source": TapTable.parameters(self.space) if self.space else Strided.parameters(2),
            "output": Output.parameters(self.epilogue, 2),  # Over [batch, channel], with pixels as columns.
        }

    def emit(self, job: Job) -> None:
        k, lanes, a = job.k, job.isa.lanes, job.arguments
        area, blocks, depth = a.area, a.blocks, a.depth
        source = TapTable(job, a.source) if self.space else Strided(a.source)
        output = Output(job, self.epilogue)
        image, part = unravel(job.index, [blocks, blocks])
        (first, stop), filters = share(job, area, blocks, part), Strided(a.filters).at(image)
        count = stop - first
        pitch = (count + lanes) & -lanes
        if isinstance(source, TapTable):
            source.build(job.scratch + pitch * self.outputs, image * area + first, count)
            taps, step = source.taps, source.image.strides[-1] * source.strides[-1]
        else:
            taps, step = k.lift(1), source.strides[-1]

        def pointers(tap: Val, pixel: Val, number: int) -> list[Val]:
            if isinstance(source, TapTable):
                return source.pointers(tap, pixel, number)
            return [source.at(image, first + k.min(pixel + i, count - 1)) for i in range(number)]

        def add_channels(lines: list[Val], start: Operand, stop: Val, state: list[Val]) -> list[Val]:
            with k.loop(start, stop, lanes, state, nonempty=True) as group:
                mask = k.first_lanes(depth - group.index, lanes) if self.ragged_input else None
                weights, *totals = group.carried
                places = block.side_by_side(job, weights, self.outputs)
                factors = [place.load(lanes, mask) for place in places]
                for i, line in enumerate(lines):
                    x = (line + group.index).load(lanes, mask)
                    for j, factor in enumerate(factors):
                        totals[j * self.pixels + i] = k.fma(x, factor, totals[j * self.pixels + i])
                group.carried = [weights + self.outputs * lanes, *totals]
            return group.carried

        def add_taps(start: Operand, stop: Val, state: list[Val]) -> list[Val]:
            with k.loop(start, stop, 1, state, nonempty=True) as tap:
                body = functools.partial(add_channels, pointers(tap.index, pixel.index, self.pixels))
                tap.carried = self.over_depth.add_up(depth, body, tap.carried[1:], tap.carried[:1], lanes)
            return tap.carried

        with k.loop(0, count, self.pixels) as pixel:
            (newest,) = pointers(taps - 1, pixel.index, 1)
            with k.loop(0, depth, block.LINE) as line:
                for i in range(self.pixels):
                    (newest + step * (AHEAD + i) + line.index).prefetch(level=2)
            zeros = block.zeros(job, self.outputs * self.pixels)
            _, *totals = self.over_taps.add_up(taps, add_taps, zeros, [filters])
            for j in range(self.outputs):
                sums = block.sum_each(totals[j * self.pixels :][: self.pixels])
                (job.scratch + (pitch * j + pixel.index)).store(sums)
        block.write_spilled(job, output, job.scratch, pitch, self.outputs, output.row(image, 0), first, count)
