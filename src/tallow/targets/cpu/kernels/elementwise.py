"""Pointwise formulas and strided copies."""

from __future__ import annotations

from functools import partial
from typing import Literal

from tallow.ir.formula import Formula
from tallow.targets.cpu.codegen.builder import I32, I64, PTR, Type, Val
from tallow.targets.cpu.codegen.formulas import from_memory, memory_type, render, to_memory
from tallow.targets.cpu.codegen.saturating_packs import rounded_bytes
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import Strided, each_unit, grid_parameters
from tallow.targets.cpu.kernels.transposes import each_tile, spaced, transpose_tile
from tallow.targets.cpu.parameters import SIZE, Fields, Parameters, named_sizes

# How a tensor is stepped through along the axis that vectors run along.
# "woven" is for `MultiRowMap`: rows lie next to each other, and the columns follow without a gap.
# A number is a small stride, whose elements are picked out of whole vectors.
Access = Literal["dense", "same", "strided", "woven"] | int


def _block_parameters(outer: int, items: list[Type]) -> Parameters:
    return {
        **named_sizes("rows", "columns", "block_rows", "block_columns"),
        "tensors": [Strided.parameters(outer + 2, item) for item in items],  # The result, then the inputs.
        "grid": grid_parameters(outer + 2),  # The outer axes, row blocks and column blocks.
    }


def _block_sizes(a: Fields) -> tuple[Val, Val, Val, Val]:
    return a.rows, a.columns, a.block_rows, a.block_columns


class Map(Kernel):
    """A formula over [*outer, rows, columns], in blocks of rows and columns."""

    formula: Formula
    access: tuple[Access, ...]  # The result's, then the inputs'.
    outer: int
    packing: int = 1  # Elements that fit in a float's lane.
    rounding: tuple[int, int] | None = None  # The formula's `rounding_at`, to store four vectors as one.

    def parameters(self) -> Parameters:
        return _block_parameters(
            self.outer, list(map(memory_type, (self.formula.dtype, *self.formula.inputs)))
        )

    def emit(self, job: Job) -> None:
        k, lanes, formula = job.k, job.isa.lanes, self.formula
        rows, columns, block_rows, block_columns = _block_sizes(job.arguments)
        tensors = list(map(Strided, job.arguments.tensors))
        with each_unit(job) as (*outer, row_block, column_block):
            top, left = row_block * block_rows, column_block * block_columns
            planes = [tensor.at(*outer) for tensor in tensors]
            with k.loop(top, k.min(top + block_rows, rows)) as row:
                starts = [plane + row.index * x.strides[-2] for plane, x in zip(planes, tensors, strict=True)]

                def lines_of(lanes: int) -> list[Line]:
                    parts = zip(starts, tensors, self.access, strict=True)
                    return [Line(start, tensor.strides[-1], access, lanes) for start, tensor, access in parts]

                def computed(
                    formula: Formula, lines: list[Line], column: Val, mask: Val | None = None
                ) -> Val:
                    pairs = zip(lines[1:], formula.inputs, strict=True)
                    return render(
                        k, formula, [from_memory(x.load(column, mask), dtype) for x, dtype in pairs]
                    )

                def vector(lines: list[Line], column: Val, mask: Val | None = None) -> None:
                    result = computed(formula, lines, column, mask)
                    lines[0].store(column, to_memory(result, formula.dtype), mask)

                def quantized(x: int, zero: int, column: Val) -> None:
                    unrounded = formula._replace(result=x)
                    floats = [computed(unrounded, lines, column + at) for at in range(0, step, lanes)]
                    lines[0].store(column, rounded_bytes(floats, lines[1 + zero].load(column, None)[0]), None)

                lines, start, right = lines_of(lanes), left, k.min(left + block_columns, columns)
                if self.packing > 1:  # Masks for so many lanes would be slow, so the rest goes as usual.
                    step = lanes * self.packing
                    start = left + ((right - left) & -step)
                    body = (
                        partial(quantized, *self.rounding)
                        if self.rounding
                        else partial(vector, lines_of(step))
                    )
                    with k.loop(left, start, step) as each:
                        body(each.index)
                k.sweep(start, right, lanes, partial(vector, lines))


class MultiRowMap(Kernel):
    """`Map` over a few rows at once, for an innermost axis that is too short for vectors: RGB, say."""

    formula: Formula
    access: tuple[Access, ...]
    outer: int
    rows: int
    shared: tuple[bool, ...]  # For each tensor, whether its rows are all the same one.

    def parameters(self) -> Parameters:
        return _block_parameters(
            self.outer, list(map(memory_type, (self.formula.dtype, *self.formula.inputs)))
        )

    def emit(self, job: Job) -> None:
        k, lanes, formula = job.k, job.isa.lanes, self.formula
        _, columns, _, block_columns = _block_sizes(job.arguments)
        tensors = list(map(Strided, job.arguments.tensors))
        with each_unit(job) as (*outer, _, column_block):
            result, *sources = (
                _Band(tensor.at(*outer), tensor.strides[-2:], access, 1 if shared else self.rows, lanes)
                for tensor, access, shared in zip(tensors, self.access, self.shared, strict=True)
            )

            def vectors(column: Val, mask: Val | None) -> None:
                left, rows = None if mask is None else columns - column, []
                bands = [source.load(column, mask, left) for source in sources]
                for row in range(self.rows):
                    inputs = list(map(from_memory, (band[row % len(band)] for band in bands), formula.inputs))
                    rows.append(to_memory(render(k, formula, inputs), formula.dtype))
                result.store(column, rows, mask, left)

            start = column_block * block_columns
            k.sweep(start, k.min(start + block_columns, columns), lanes, vectors)


def _picked(vectors: list[Val], picks: list[tuple[int, int]]) -> Val:
    """The vector whose lanes are these (vector, lane) pairs."""
    k, (first, *others) = vectors[0].k, dict.fromkeys(index for index, _ in picks)
    result = k.shuffle(vectors[first], vectors[first], [lane for _, lane in picks])
    for other in others:
        lanes = [len(picks) + lane if index == other else at for at, (index, lane) in enumerate(picks)]
        result = k.shuffle(result, vectors[other], lanes)
    return result


class _Band:
    """A few rows of a tensor. With a `mask` comes the number of columns that are `left`."""

    def __init__(self, start: Val, strides: list[Val], access: Access, rows: int, lanes: int) -> None:
        self.k, self.start, self.rows, self.lanes = start.k, start, rows, lanes
        self.is_woven = access == "woven"
        self.lines = [Line(start + strides[0] * row, strides[1], access, lanes) for row in range(rows)]

    def _run(self, column: Val, left: Val | None) -> list[tuple[Val, Val | None]]:
        """The pointers and masks of the vectors that cover these columns of woven rows."""
        first = self.start + column * self.rows
        return [
            (first + at, None if left is None else self.k.first_lanes(left * self.rows - at, self.lanes))
            for at in range(0, self.rows * self.lanes, self.lanes)
        ]

    def load(self, column: Val, mask: Val | None, left: Val | None) -> list[Val]:
        if not self.is_woven:
            return [line.load(column, mask) for line in self.lines]
        run = [pointer.load(self.lanes, own) for pointer, own in self._run(column, left)]
        return [
            _picked(run, [divmod(lane * self.rows + row, self.lanes) for lane in range(self.lanes)])
            for row in range(self.rows)
        ]

    def store(self, column: Val, rows: list[Val], mask: Val | None, left: Val | None) -> None:
        if not self.is_woven:
            for line, vector in zip(self.lines, rows, strict=True):
                line.store(column, vector, mask)
            return
        for index, (pointer, own) in enumerate(self._run(column, left)):
            places = range(index * self.lanes, (index + 1) * self.lanes)
            pointer.store(_picked(rows, [(at % self.rows, at // self.rows) for at in places]), own)


class Line:
    """One row of a tensor. Whole strided vectors move lane by lane, which beats gather instructions."""

    def __init__(self, start: Val, stride: Val, access: Access, lanes: int) -> None:
        self.k, self.start, self.stride, self.access, self.lanes = start.k, start, stride, access, lanes
        self.type = start.pointee.times(lanes)
        self.repeated = self.k.splat(start.load(), lanes) if access == "same" else None

    def _pointers(self, column: Val) -> list[Val]:
        pointers = [self.start + column * self.stride]
        while len(pointers) < self.lanes:
            pointers.append(pointers[-1] + self.stride)
        return pointers

    def _pointer_vector(self, column: Val) -> Val:
        offsets = (self.k.vector(range(self.lanes), I64) + column) * self.stride
        return self.k.emit(
            PTR.times(self.lanes), f"getelementptr {self.start.pointee}, {self.start}, {offsets}"
        )

    def load(self, column: Val, mask: Val | None) -> Val:
        k = self.k
        if self.repeated is not None:
            return self.repeated
        if self.access == "dense":
            return (self.start + column).load(self.lanes, mask)
        if isinstance(self.access, int):
            return self._pick(column, mask, self.access)
        vector = k.lift(0, self.type)
        if mask is not None:
            name = f"llvm.masked.gather.{self.type.suffix}.v{self.lanes}p0"
            return k.call(name, self.type, self._pointer_vector(column), k.lift(1, I32), mask, vector)
        for lane, pointer in enumerate(self._pointers(column)):
            vector = k.insert(vector, lane, pointer.load())
        return vector

    def _pick(self, column: Val, mask: Val | None, step: int) -> Val:
        """From `step` vectors, of which the last ends on the last element."""
        k, lanes = self.k, self.lanes
        starts = [min(i * lanes, (lanes - 1) * (step - 1)) for i in range(step)]
        masks: list[Val | None] = [None] * step
        if mask is not None:
            count = k.intrinsic("ctpop", mask.bits_as(Type("u", lanes)).to(I64))
            masks = [k.first_lanes((count - 1) * step + 1 - at, lanes) for at in starts]
        run = [
            (self.start + (column * step + at)).load(lanes, own)
            for at, own in zip(starts, masks, strict=True)
        ]
        return _picked(run, [(at // lanes, at - starts[at // lanes]) for at in range(0, lanes * step, step)])

    def store(self, column: Val, vector: Val, mask: Val | None) -> None:
        if self.access == "dense":
            (self.start + column).store(vector, mask)
        elif mask is not None:
            name = f"llvm.masked.scatter.{self.type.suffix}.v{self.lanes}p0"
            self.k.call(name, None, vector, self._pointer_vector(column), self.k.lift(1, I32), mask)
        else:
            for lane, pointer in enumerate(self._pointers(column)):
                pointer.store(vector[lane])


class TransposingCopy(Kernel):
    """Copies where the source is dense along rows and the result along columns."""

    outer: int
    item_bytes: int
    woven: int = 1  # Columns come in groups of so many, which have a stride of their own in the source.

    def parameters(self) -> Parameters:
        return {**_block_parameters(self.outer, [Type("u", 8 * self.item_bytes)] * 2), "within": SIZE}

    def emit(self, job: Job) -> None:
        k, lanes = job.k, max(job.isa.lanes // (2 if self.item_bytes == 8 else 1), self.woven)
        item = Type("f" if self.item_bytes >= 4 else "u", 8 * self.item_bytes)
        rows, columns, block_rows, block_columns = _block_sizes(job.arguments)
        result, source = map(Strided, job.arguments.tensors)
        result.start, source.start = result.start.pointing_to(item), source.start.pointing_to(item)
        result_step, source_step, within = result.strides[-2], source.strides[-1], job.arguments.within

        def tile(row: Val, height: int, column: Val, width: int) -> None:
            first = source_plane + (column // self.woven * source_step + column % self.woven * within + row)
            groups = spaced(first, source_step, max(width // self.woven, 1))
            reads = [line for group in groups for line in spaced(group, within, min(width, self.woven))]
            writes = spaced(result_plane + (row * result_step + column), result_step, height)
            for pointer in reads if height == width == lanes else ():
                (pointer + 128 // self.item_bytes).prefetch(level=2)  # For a later band of rows.
            transpose_tile(reads, writes)

        with each_unit(job) as (*outer, row_block, column_block):
            top, left = row_block * block_rows, column_block * block_columns
            bottom, right = k.min(top + block_rows, rows), k.min(left + block_columns, columns)
            result_plane, source_plane = result.at(*outer), source.at(*outer)
            each_tile(top, bottom, lanes, lambda *band: each_tile(left, right, lanes, partial(tile, *band)))
