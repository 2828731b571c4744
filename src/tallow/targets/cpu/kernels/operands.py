"""What many kernels take as arguments: strided tensors, a share of the work, and an epilogue."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

from tallow.ir.formula import Formula
from tallow.targets.cpu.codegen.builder import F32, Builder, Operand, Type, Val
from tallow.targets.cpu.codegen.formulas import render
from tallow.targets.cpu.kernel import Job
from tallow.targets.cpu.parameters import SIZE, Address, Fields, Parameters

# How an operand moves: with the lanes of a vector, from one vector's row to the next, both or neither.
Mode = Literal["scalar", "column", "row", "full"]

# Costlier epilogues are not unrolled over a register block: they would spill it and compile slowly.
MAX_UNROLLED_COST = 10


class Strided:
    """A tensor: where it starts, and the strides of its leading axes in elements."""

    @staticmethod
    def parameters(rank: int, pointee: Type = F32) -> Parameters:
        return {"start": Address(pointee), "strides": [SIZE] * rank}

    def __init__(self, fields: Fields) -> None:
        self.start: Val = fields.start
        self.strides: list[Val] = fields.strides

    def at(self, *indices: Operand) -> Val:
        """The pointer for the leading axes' `indices`."""
        pointer = self.start
        for index, stride in zip(indices, self.strides, strict=False):
            pointer = pointer + stride * index
        return pointer


def unravel(index: Val, sizes: Sequence[Val]) -> list[Val]:
    """Splits a flat index over `sizes` in C order."""
    indices = []
    for size in reversed(sizes[1:]):
        indices.append(index % size)
        index = index // size
    return [index, *reversed(indices)] if sizes else []


def advance(k: Builder, indices: Sequence[Val], sizes: Sequence[Val]) -> list[Val]:
    """The next indices in C order, without dividing."""
    following, carry = [], k.lift(1)
    for index, size in zip(indices[:0:-1], sizes[:0:-1], strict=True):
        wraps = (index + carry).equals(size)
        following.append(k.select(wraps, 0, index + carry))
        carry = wraps.to(index.type)
    return [indices[0] + carry, *reversed(following)] if indices else []


def share(job: Job, units: Val, jobs: Val, index: Val | None = None) -> tuple[Val, Val]:
    """The start and stop of this job's part of `units`.

    The larger parts are spread among the smaller, so that each thread's range of jobs is even too.
    """
    index = job.index if index is None else index
    each, extra = units // jobs, units % jobs
    return each * index + extra * index // jobs, each * (index + 1) + extra * (index + 1) // jobs


def grid_parameters(rank: int) -> Parameters:
    return {"jobs": SIZE, "sizes": [SIZE] * rank}


@contextmanager
def each_unit(job: Job) -> Iterator[list[Val]]:
    """Loops over this job's part of the argument `grid`."""
    jobs, sizes = job.arguments.grid.jobs, job.arguments.grid.sizes
    units = job.k.lift(1)
    for size in sizes:
        units = units * size
    start, stop = share(job, units, jobs)
    with job.k.loop(start, stop, 1, unravel(start, sizes)) as unit:
        yield unit.carried
        unit.carried = advance(job.k, unit.carried, sizes)


class Epilogue(NamedTuple):
    """A formula of a kernel's result and of further operands."""

    formula: Formula
    modes: tuple[Mode, ...] = ()

    @property
    def is_light(self) -> bool:
        return self.formula.cost <= MAX_UNROLLED_COST


class Output:
    """Applies the epilogue and stores to the argument `output`.

    Vectors run along the last axis, which has no stride argument.
    """

    @staticmethod
    def parameters(epilogue: Epilogue, rank: int) -> Parameters:
        formula = epilogue.formula
        result, *operands = (
            Strided.parameters(rank, Type.of(x)) for x in (formula.dtype, *formula.inputs[1:])
        )
        return {"result": result, "operands": operands}

    def __init__(self, job: Job, epilogue: Epilogue) -> None:
        self.k, self.epilogue, self.lanes = job.k, epilogue, job.isa.lanes
        self.result = Strided(job.arguments.output.result)
        self.operands = list(map(Strided, job.arguments.output.operands))

    def skip(self, columns: Val) -> None:
        """Counts columns from `columns` on."""
        for tensor, mode in zip([self.result, *self.operands], ["full", *self.epilogue.modes], strict=True):
            if mode in ("column", "full"):
                tensor.start = tensor.start + columns

    def row(self, *indices: Operand) -> list[Val]:
        """Pointers to one row of the result and of each operand."""
        moving = [mode in ("row", "full") for mode in self.epilogue.modes]
        pairs = zip(self.operands, moving, strict=True)
        return [self.result.at(*indices), *(x.at(*indices) if moves else x.start for x, moves in pairs)]

    def moved(self, row: Sequence[Val], steps: Operand, axis: int = -1) -> list[Val]:
        """The row that lies `steps` further along `axis`."""
        tensors, modes = [self.result, *self.operands], ["full", *self.epilogue.modes]
        return [
            pointer + tensor.strides[axis] * steps if mode in ("row", "full") else pointer
            for pointer, tensor, mode in zip(row, tensors, modes, strict=True)
        ]

    def shared(self, column: Operand, mask: Val | None = None) -> list[Val | None]:
        """The operands that all rows have in common at `column`, loaded once for them."""
        return [
            self._load(operand.start, mode, column, mask) if mode in ("scalar", "column") else None
            for operand, mode in zip(self.operands, self.epilogue.modes, strict=True)
        ]

    def _load(self, row: Val, mode: Mode, column: Operand, mask: Val | None) -> Val:
        if mode in ("scalar", "row"):
            return self.k.splat(row.load(), self.lanes)
        return (row + column).load(self.lanes, mask)

    def finish(
        self,
        value: Val,
        row: Sequence[Val],
        column: Operand,
        mask: Val | None,
        shared: Sequence[Val | None] = (),
    ) -> Val:
        operands = [
            self._load(pointer, mode, column, mask) if loaded is None else loaded
            for pointer, mode, loaded in zip(
                row[1:], self.epilogue.modes, shared or [None] * len(row), strict=False
            )
        ]
        return render(self.k, self.epilogue.formula, [value, *operands])

    def write(
        self,
        value: Val,
        row: Sequence[Val],
        column: Operand,
        mask: Val | None,
        shared: Sequence[Val | None] = (),
    ) -> None:
        (row[0] + column).store(self.finish(value, row, column, mask, shared), mask)
