"""Pools pictures whose rows are dense, in one pass over memory."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Literal

from tallow.ir.formula import Formula
from tallow.targets.cpu.codegen.builder import BIT, F32, Builder, Val
from tallow.targets.cpu.codegen.formulas import from_memory, memory_type, render, to_memory
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.elementwise import Access, Line
from tallow.targets.cpu.kernels.operands import Strided, each_unit, grid_parameters
from tallow.targets.cpu.parameters import Parameters, named_sizes


def _maximum(terms: Sequence[Val]) -> Val:
    """NaN wins. One comparison finds it in either of two terms."""
    k = terms[0].k
    pairs = zip(terms[::2], [*terms[1::2], terms[-1]], strict=False)
    unordered = [k.emit(BIT.times(a.type.lanes), f"fcmp uno {a}, {b.name}") for a, b in pairs]
    return k.select(functools.reduce(operator.or_, unordered), math.nan, functools.reduce(k.max, terms))


def _overlapping(k: Builder, count: Val, lanes: int, body: Callable[[Val, Val | None], None]) -> None:
    """Covers a row in vectors. The last one steps back to end with the row, as masks are slow."""

    def whole() -> None:
        with k.loop(0, count, lanes, nonempty=True) as each:
            body(k.min(each.index, count - lanes), None)

    k.either(count >= lanes, whole, lambda: body(k.lift(0), k.first_lanes(count, lanes)))


class PlanarPool(Kernel):
    """Pools a band of rows down its columns into padded lines in scratch, and then along those lines.

    Scratch holds a line of padding, and then the band's. Each is `pitch` long.
    """

    kind: Literal["max", "sum"]
    window: tuple[int, int]
    across: Access  # How outputs step along a line.
    dilation: int  # Along x.
    epilogue: Formula
    access: tuple[Access, ...]  # Of the epilogue's further operands.

    def parameters(self) -> Parameters:
        dtypes = self.epilogue.dtype, *self.epilogue.inputs[1:]
        return {
            "image": Strided.parameters(3),
            "tensors": [Strided.parameters(4, memory_type(dtype)) for dtype in dtypes],  # The result first.
            **named_sizes("height", "width", "output_height", "output_width", "above", "before"),
            **named_sizes("row_stride", "row_dilation", "column_stride", "band_rows", "pitch"),
            "grid": grid_parameters(3),  # The batch, channels and bands.
        }

    def emit(self, job: Job) -> None:
        k, lanes, a, formula = job.k, job.isa.lanes, job.arguments, self.epilogue
        image, tensors, padding = Strided(a.image), list(map(Strided, a.tensors)), job.scratch
        height, width, output_height, output_width = a.height, a.width, a.output_height, a.output_width
        above, before, band_rows, pitch = a.above, a.before, a.band_rows, a.pitch
        row_stride, row_dilation, column_stride = a.row_stride, a.row_dilation, a.column_stride
        neutral = k.lift(-math.inf if self.kind == "max" else 0, F32.times(lanes))
        combined = _maximum if self.kind == "max" else functools.partial(functools.reduce, operator.add)

        def down(plane: Val, row: Val, line: Val) -> None:
            ys = [row * row_stride - above + row_dilation * tap for tap in range(self.window[0])]
            rows = [k.select(y.below(height), plane + y * image.strides[2], padding) for y in ys]

            def vector(column: Val, mask: Val | None) -> None:
                total = combined([(each + column).load(lanes, mask) for each in rows])
                (line + before + column).store(total if mask is None else k.select(mask, total, neutral))

            _overlapping(k, width, lanes, vector)

        def along(place: list[Val], line: Val) -> None:
            starts = [line + tap * self.dilation for tap in range(self.window[1])]
            taps = [Line(start, column_stride, self.across, lanes) for start in starts]
            result, *operands = (
                Line(tensor.at(*place), tensor.strides[-1], access, lanes)
                for tensor, access in zip(tensors, ("dense", *self.access), strict=True)
            )

            def vector(column: Val, mask: Val | None) -> None:
                others = map(from_memory, (each.load(column, mask) for each in operands), formula.inputs[1:])
                y = render(k, formula, [combined([tap.load(column, mask) for tap in taps]), *others])
                result.store(column, to_memory(y, formula.dtype), mask)

            _overlapping(k, output_width, lanes, vector)

        with k.loop(0, (band_rows + 1) * pitch, lanes) as each:
            (padding + each.index).store(neutral)
        with each_unit(job) as (batch, channel, band):
            top, plane = band * band_rows, image.at(batch, channel)
            count = k.min(band_rows, output_height - top)
            with k.loop(0, count, nonempty=True) as row:
                down(plane, top + row.index, padding + (row.index + 1) * pitch)
            with k.loop(0, count, nonempty=True) as row:
                along([batch, channel, top + row.index], padding + (row.index + 1) * pitch)
