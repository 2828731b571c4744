"""The pointer table that makes a convolution a matrix product without an im2col buffer."""

from __future__ import annotations

from tallow.targets.cpu.codegen.builder import BIT, F32, I64, PTR, Type, Val
from tallow.targets.cpu.kernel import Job
from tallow.targets.cpu.kernels.operands import Strided, advance, unravel
from tallow.targets.cpu.parameters import SIZE, Address, Fields, Parameters

GROUP = 8  # Pixels whose pointers are computed together.
_NOWHERE = -(1 << 40)


def table_bytes(pixels: int, taps: int, rank: int) -> int:
    return (taps + rank + 1) * (-(-pixels // GROUP) + 2) * GROUP * 8


class TapTable:
    """For each position in the window and each output pixel, the address of the input pixel that it meets.

    Padding, and pixels past the job's last, point at zeros.
    """

    @staticmethod
    def parameters(rank: int, pointee: Type = F32) -> Parameters:
        per_axis = ("input_size", "output_size", "kernel_size", "strides", "dilations", "before")
        return {
            "zeros": Address(),
            "image": Strided.parameters(rank + 1, pointee),  # Over [batch, *space].
            **dict.fromkeys(per_axis, [SIZE] * rank),
        }

    def __init__(self, job: Job, a: Fields) -> None:
        self.job, self.zeros, self.image = job, a.zeros, Strided(a.image)
        self.sizes, self.space, self.kernel_size = a.input_size, a.output_size, a.kernel_size
        self.strides, self.dilations, self.before = a.strides, a.dilations, a.before
        self.rank = len(self.sizes)
        self.taps = job.k.lift(1)
        for size in self.kernel_size:
            self.taps = self.taps * size

    def build(
        self, memory: Val, first: Val, count: Val, channel: Val | int = 0, *, is_needed: Val | int = 1
    ) -> None:
        """Fills the table for `count` pixels, counted through the whole batch, unless `memory` holds it."""
        self.pitch = (count + (3 * GROUP - 1)) & -GROUP
        self.entries = memory.pointing_to(I64)
        with self.job.k.when(self.job.k.lift(is_needed, BIT)):
            self._fill(first, count, channel)

    def _fill(self, first: Val, count: Val, channel: Val | int) -> None:
        k = self.job.k
        corners, *places = [self.entries + (self.taps + i) * self.pitch for i in range(self.rank + 1)]
        grid = [self.taps, *self.space]  # The batch size is never compared with.
        with k.loop(0, self.pitch, 1, unravel(first, grid)) as pixel:
            image, *cells = pixel.carried
            corner = [cell * s - b for cell, s, b in zip(cells, self.strides, self.before, strict=True)]
            corners[pixel.index] = (self.image.at(image, *corner) + channel).to(I64)
            corner[0] = k.select(pixel.index < count, corner[0], _NOWHERE)
            for place, coordinate in zip(places, corner, strict=True):
                place[pixel.index] = coordinate
            pixel.carried = advance(k, pixel.carried, grid)

        with k.loop(0, self.taps, 1, [k.lift(0)] * self.rank) as tap:
            reach = [index * dilation for index, dilation in zip(tap.carried, self.dilations, strict=True)]
            shift = self.image.at(0, *reach).to(I64) - self.image.start.to(I64)
            with k.loop(0, self.pitch, GROUP) as group:
                target = (corners + group.index).load(GROUP) + shift
                for place, distance, size in zip(places, reach, self.sizes, strict=True):
                    inside = ((place + group.index).load(GROUP) + distance).below(size)
                    target = k.select(inside, target, self.zeros.to(I64))
                (self.entries + (tap.index * self.pitch + group.index)).store(target)
            tap.carried = advance(k, tap.carried, self.kernel_size)

    def pointers(self, tap: Val, pixel: Val, count: int) -> list[Val]:
        row = (self.entries + (tap * self.pitch + pixel)).pointing_to(PTR)
        return [row[i] for i in range(count)]
