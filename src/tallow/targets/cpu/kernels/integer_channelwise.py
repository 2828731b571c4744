"""Depthwise convolution and pooling of bytes, on the loops of `channelwise`.

A last vector that the channels would not fill moves back to overlap the one before it, since masks of bytes
are slow without AVX-512. Only channels that may be fewer than a vector holds are `ragged`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from tallow.targets.cpu.codegen.builder import I32, PTR, U8, Type, Val
from tallow.targets.cpu.kernel import Job
from tallow.targets.cpu.kernels import block
from tallow.targets.cpu.kernels.block import joined
from tallow.targets.cpu.kernels.byte_tables import Lookup
from tallow.targets.cpu.kernels.channelwise import Channelwise, Run
from tallow.targets.cpu.kernels.dots import Dot, add_products, steps_per_word
from tallow.targets.cpu.kernels.integer_gemm import as_operand, minus_zero_point
from tallow.targets.cpu.kernels.operands import Output
from tallow.targets.cpu.kernels.requantize import IntegerOutput
from tallow.targets.cpu.parameters import Address, Parameters

Load = Callable[[Val, int], Val]  # From a line of the window and a column of its reach, the bytes there.


def pack_integer_filters(weights: np.ndarray, zeros: tuple[int, ...], steps: int, lanes: int) -> np.ndarray:
    """[channels, *lines, x] to int32 [vector, words * x + 1, lanes].

    A word holds the weights of several lines, less their zero points. The last row sums each channel's.
    """
    channels, width = len(weights), weights.shape[-1]
    centred = weights.reshape(channels, -1, width) - np.array(zeros or [0], np.int16)[:, None, None]
    starts = np.maximum(np.minimum(np.arange(0, channels, lanes), channels - lanes), 0)
    chosen = centred[np.minimum(starts[:, None] + np.arange(lanes), channels - 1)]
    lines = np.pad(chosen, [(0, 0), (0, 0), (0, -chosen.shape[2] % steps), (0, 0)]).astype(f"i{4 // steps}")
    woven = lines.reshape(len(starts), lanes, -1, steps, width).transpose(0, 2, 4, 1, 3)
    words = np.ascontiguousarray(woven).view(np.int32).reshape(len(starts), -1, lanes)
    return np.concatenate([words, chosen.sum((2, 3), np.int32)[:, None]], 1)


class IntegerChannelwise(Channelwise):
    """Sums are of the differences from a zero point. A maximum is of the bytes, `width` at once."""

    dot: Dot = "portable"
    lines: int = 1  # Of the window.
    width: int = 0
    lookup: Lookup | None = None

    @property
    def element(self) -> Type:
        return Type.of(self.epilogue.formula.dtype) if self.kind == "max" else U8

    def lanes(self, job: Job) -> int:
        return self.width or job.isa.lanes

    def parameters(self) -> Parameters:
        return {
            **super().parameters(),
            "filters": Address(I32) if self.kind == "weighted" else None,
            "zero": None if self.kind == "max" else Address(U8),
            "table": Address(U8) if self.lookup else None,
        }

    def _output(self, job: Job) -> Output:
        return (
            Output(job, self.epilogue)
            if self.kind == "max"
            else IntegerOutput(job, self.epilogue, self.lookup)
        )

    def _padding(self, job: Job) -> Val:
        if self.kind == "max":
            return job.k.lift(-128 if self.element.kind == "i" else 0, self.element.times(self.width))
        return job.k.splat(job.arguments.zero.load(), job.isa.lanes)

    def _compute(self, job: Job, run: Run, row: list[Val], first: Val) -> None:
        k, lanes = job.k, self.lanes(job)
        channel = first if self.ragged else k.min(first, run.channels - lanes)
        mask = k.first_lanes(run.channels - first, lanes) if self.ragged else None

        def load(line: Val, index: int) -> Val:
            entries = (run.table + line * self.pitch).pointing_to(PTR)
            return (entries[index].pointing_to(self.element) + channel).load(lanes, mask)

        start = run.padding
        if isinstance(output := run.output, IntegerOutput):
            start = output.biased(self._start(job, run, first), channel, mask)
        totals = [start] * self.pixels
        if self.kind == "weighted":
            totals = self._weighted_sums(job, self._filters(run, first), load, totals)
        else:
            totals = self._pooled(job, load, totals)
        rows = [row]
        while len(rows) < self.pixels:
            rows.append(run.output.moved(rows[-1], 1))
        if not isinstance(output, IntegerOutput):
            for i, (total, (result,)) in enumerate(zip(totals, rows, strict=True)):
                with k.when(run.pixels > i):
                    (result + channel).store(total, mask)
            return

        def spilled() -> None:
            block.spill(job, totals, scratch := job.scratch.pointing_to(I32))
            with k.loop(0, run.pixels, nonempty=True) as each:
                total = (scratch + each.index * lanes).load(lanes)
                output.write(total, output.moved(row, each.index), channel, mask)

        if self.ragged or not output.is_light:
            return spilled()
        k.either(run.pixels.equals(self.pixels), lambda: output.row_writer(1, channel)(totals, rows), spilled)

    @property
    def _filter_words(self) -> int:
        return self.kernel_size * -(-self.lines // steps_per_word(self.dot))

    def _filters(self, run: Run, first: Val) -> Val:
        return run.filters + first * (self._filter_words + 1)

    def _start(self, job: Job, run: Run, first: Val) -> Val:
        """What takes the zero point away from the sums."""
        if self.kind == "sum":
            return run.padding.to(I32) * -(self.lines * self.kernel_size)
        sums = (self._filters(run, first) + self._filter_words * job.isa.lanes).load(job.isa.lanes)
        return sums * minus_zero_point(self.dot, run.padding)

    def _pooled(self, job: Job, load: Load, totals: list[Val]) -> list[Val]:
        k = job.k
        with k.loop(0, self.lines, 1, totals) as line:
            for index, column in enumerate(self.reach):
                x = load(line.index, index)
                for i, _ in self.readers(column):
                    total = line.carried[i]
                    line.carried[i] = k.max(x, total) if self.kind == "max" else total + x.to(I32)
        return line.carried

    def _weighted_sums(self, job: Job, filters: Val, load: Load, totals: list[Val]) -> list[Val]:
        k, lanes, steps = job.k, job.isa.lanes, steps_per_word(self.dot)

        def add_lines(totals: list[Val], word: Val, count: int) -> list[Val]:
            weights, totals = filters + word * (self.kernel_size * lanes), list(totals)
            factor = functools.cache(lambda j: (weights + j * lanes).load(lanes))
            for index, column in enumerate(self.reach):
                words = _woven([load(word * steps + line, index) for line in range(count)], steps)
                for i, j in self.readers(column):
                    totals[i] = add_products(self.dot, totals[i], as_operand(self.dot, words), factor(j))
            return totals

        whole, rest = divmod(self.lines, steps)
        if whole:
            with k.loop(0, whole, 1, totals) as each:
                each.carried = add_lines(each.carried, each.index, steps)
            totals = each.carried
        return add_lines(totals, k.lift(whole), rest) if rest else totals


def _woven(lines: list[Val], steps: int) -> Val:
    """A word for each channel, from a vector of bytes for each line. Where a line is missing, any will do."""
    k, lanes, last = lines[0].k, lines[0].type.lanes, len(lines) - 1
    if not last:
        return lines[0].to(I32)
    low, high = joined(lines[:2]), joined((lines[2:] * 2)[:2] or lines)
    picks = [min(step, last) * lanes + lane for lane in range(lanes) for step in range(steps)]
    return k.shuffle(low, high, picks).to(Type("u", 32 // steps)).bits_as(I32.times(lanes))
