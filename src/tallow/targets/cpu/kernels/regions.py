"""Pools regions of interest, channels last."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from tallow.errors import TallowError
from tallow.ops.regions import MAX_SAMPLES, image_error, region_error
from tallow.targets.cpu.codegen.builder import F32, F64, I64, Val
from tallow.targets.cpu.codegen.formulas import extreme
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import Strided, each_unit, grid_parameters
from tallow.targets.cpu.parameters import Address, Parameters, named_sizes

_BAD_REGION = -1  # In place of a fault's limit.


class _Side(NamedTuple):
    """One axis of a region."""

    start: Val
    bin_length: Val
    samples: Val  # In each bin.
    size: Val  # Of the image.

    @contextmanager
    def each_sample(self, bin_: Val) -> Iterator[tuple[Val, list[tuple[Val, Val]]]]:
        """Whether it lies in the image, and its two cells with their weights."""
        k, last = bin_.k, self.size - 1
        with k.loop(0, self.samples) as sample:
            share = bin_.to(F64) + (sample.index.to(F64) + 0.5) / self.samples.to(F64)
            at = self.start.to(F64) + share * self.bin_length.to(F64)
            clipped = k.min(k.max(at, 0.0), last.to(F64))
            low = clipped.to(I64)
            beyond = (clipped - low.to(F64)).to(F32)
            yield (
                (at >= -1.0) & (at <= self.size.to(F64)),
                [(low, 1 - beyond), (k.min(low + 1, last), beyond)],
            )


class AlignRegions(Kernel):
    """A unit is one row of a region's bins. Scratch holds a bin's channels."""

    kind: Literal["avg", "max"]
    centered: bool

    def parameters(self) -> Parameters:
        return {
            "image": Strided.parameters(3),  # Over [batch, y, x].
            "result": Strided.parameters(3),  # Over [region, y, x].
            "regions": Address(),
            "owners": Address(I64),
            "scale": Address(),
            **named_sizes("images", "height", "width", "channels", "columns", "ratio"),
            "grid": grid_parameters(2),  # Regions, and rows of bins.
        }

    def fault(self, index: int, limit: int) -> TallowError:
        return region_error(index) if limit == _BAD_REGION else image_error(index, limit)

    def _side(self, job: Job, ends: Val, bins: Val, size: Val) -> tuple[_Side, Val]:
        """The side, and whether it is sound."""
        k, a = job.k, job.arguments
        start, end = (ends[at] * a.scale.load() - 0.5 * self.centered for at in (0, 2))
        length = end - start if self.centered else k.max(1.0, end - start)
        each = length / bins.to(F32)
        samples = k.select(a.ratio > 0, a.ratio.to(F32), k.max(k.intrinsic("ceil", each), 0.0))
        is_sound = (k.intrinsic("fabs", start + length) < math.inf) & (samples * bins.to(F32) <= MAX_SAMPLES)
        return _Side(start, each, k.select(is_sound, samples.to(I64), 0), size), is_sound

    def emit(self, job: Job) -> None:
        k, a, lanes, totals = job.k, job.arguments, job.isa.lanes, job.scratch
        image, result, channels = Strided(a.image), Strided(a.result), a.channels

        def add_sample(taps: list[tuple[Val, Val]]) -> None:
            def add(at: Val, mask: Val | None) -> None:
                total = (totals + at).load(lanes)
                for cell, weight in taps:
                    x = (cell + at).load(lanes, mask)
                    total = (
                        k.fma(x, weight, total) if self.kind == "avg" else extreme("max", total, x * weight)
                    )
                (totals + at).store(total)

            k.sweep(0, channels, lanes, add)

        def pool(column: Val) -> None:
            count = down.samples * across.samples
            first = k.select(count > 0, k.lift(-math.inf if self.kind == "max" else 0, F32), 0.0)
            with k.loop(0, channels, lanes) as each:
                (totals + each.index).store(k.splat(first, lanes))
            with (
                down.each_sample(row) as (in_rows, rows),
                across.each_sample(column) as (in_columns, columns),
            ):
                is_inside = in_rows & in_columns
                with k.when(
                    is_inside if self.kind == "avg" else count > 0
                ):  # Outside, a maximum meets zeros.
                    add_sample(
                        [
                            (image.at(owner, y, x), k.select(is_inside, u * v, 0.0))
                            for y, u in rows
                            for x, v in columns
                        ]
                    )
            share = 1 / k.max(count, 1).to(F32) if self.kind == "avg" else 1
            target = result.at(region, row, column)
            k.sweep(
                0,
                channels,
                lanes,
                lambda at, mask: (target + at).store((totals + at).load(lanes) * share, mask),
            )

        def pool_row() -> None:
            with k.loop(0, a.columns) as column:
                pool(column.index)

        with each_unit(job) as (region, row):
            owner, corners = a.owners[region], a.regions + 4 * region
            across, is_wide = self._side(job, corners, a.columns, a.width)
            down, is_high = self._side(job, corners + 1, a.grid.sizes[1], a.height)
            exists = owner.below(a.images)
            k.either(
                exists & is_wide & is_high,
                pool_row,
                lambda: job.report_bad_index(
                    k.select(exists, region, owner), k.select(exists, _BAD_REGION, a.images)
                ),
            )
