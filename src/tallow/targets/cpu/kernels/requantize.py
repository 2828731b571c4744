"""Stores the results of integer kernels: rounded to bytes a whole register at a time, and looked up."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tallow.ir.formula import Formula, Instruction
from tallow.ir.types import FLOAT32
from tallow.ops.quantized import rounding_at
from tallow.targets.cpu.codegen.builder import Operand, Val
from tallow.targets.cpu.codegen.saturating_packs import PACKING_ISAS, rounded_bytes
from tallow.targets.cpu.kernel import Job
from tallow.targets.cpu.kernels.block import joined
from tallow.targets.cpu.kernels.byte_tables import Lookup, look_up
from tallow.targets.cpu.kernels.operands import Epilogue, Output

MAX_UNROLLED_COST = 28  # Enough for a residual connection, with its two roundings.


def _without_round_trips(formula: Formula) -> Formula:
    """A float that is rounded to a byte and then read as a float again can stay one."""
    first, instructions = len(formula.inputs), list(formula.instructions)
    same: dict[int, int] = {}
    for at, step in enumerate(instructions):
        step = instructions[at] = step._replace(operands=tuple(same.get(x, x) for x in step.operands))
        if step.op == "cast" and step.dtype == FLOAT32 and rounding_at(formula, step.operands[0]):
            same[first + at] = instructions[step.operands[0] - first].operands[0]
    return Formula(formula.inputs, tuple(instructions), same.get(formula.result, formula.result))


def _without_bias(epilogue: Epilogue) -> tuple[Epilogue, int | None]:
    """If all that reads the sums adds an operand to each column's, they can start from that operand."""
    formula, first = epilogue.formula, len(epilogue.formula.inputs)
    readers = [at for at, step in enumerate(formula.instructions) if 0 in step.operands]
    if len(readers) != 1 or formula.result == 0 or (step := formula.instructions[readers[0]]).op != "add":
        return epilogue, None
    if not 0 < (other := max(step.operands)) < first or epilogue.modes[other - 1] != "column":
        return epilogue, None
    instructions = list(formula.instructions)
    instructions[readers[0]] = Instruction("cast", step.dtype, (0,))
    return epilogue._replace(formula=formula._replace(instructions=tuple(instructions))), other - 1


class IntegerOutput(Output):
    """Takes int32 sums that started `biased`. The result may then go through the argument `table`."""

    def __init__(self, job: Job, epilogue: Epilogue, lookup: Lookup | None) -> None:
        epilogue, self.bias = _without_bias(epilogue)
        super().__init__(job, epilogue._replace(formula=_without_round_trips(epilogue.formula)))
        self.lookup, self.table = lookup, job.arguments.table
        self.is_light = epilogue.formula.cost <= MAX_UNROLLED_COST
        rounding = rounding_at(formula := self.epilogue.formula, formula.result)
        zero = rounding[1] - 1 if rounding else -1  # Among the operands.
        packs = (
            job.isa.name in PACKING_ISAS
            and 0 <= zero < len(self.operands)
            and epilogue.modes[zero] == "scalar"
        )
        self.zero = self.operands[zero].start.load() if packs else None
        if rounding and packs:
            self.epilogue = self.epilogue._replace(formula=formula._replace(result=rounding[0]))

    def biased(self, start: Val, column: Val, mask: Val | None) -> Val:
        return (
            start
            if self.bias is None
            else start + (self.operands[self.bias].start + column).load(self.lanes, mask)
        )

    def _bytes(self, results: list[Val]) -> Val:
        """One register from up to four vectors of results."""
        if self.zero is None:
            register = joined(results + results[-1:] * (4 - len(results)))
        else:
            register = rounded_bytes(results, self.zero)
        return look_up(self.lookup, self.table, register) if self.lookup else register

    def row_writer(
        self, vectors: int, column: Val, columns: Val | None = None
    ) -> Callable[[Sequence[Val], Sequence[list[Val]]], None]:
        """A function that stores rows of sums, each `vectors` wide or else only so many `columns`."""
        k, lanes, width = self.k, self.lanes, vectors * self.lanes
        places = [column + j * lanes for j in range(vectors)]
        masks = [
            None if columns is None else k.first_lanes(columns - j * lanes, lanes) for j in range(vectors)
        ]
        shared = [self.shared(at, mask) for at, mask in zip(places, masks, strict=True)]
        for index, mode in enumerate(self.epilogue.modes):
            for loaded in shared if mode == "scalar" else ():
                loaded[index] = shared[0][index]
        whole_mask = None if columns is None else k.first_lanes(columns, width)

        def finished(totals: Sequence[Val], row: list[Val]) -> list[Val]:
            return [self.finish(totals[j], row, places[j], masks[j], shared[j]) for j in range(vectors)]

        def write(totals: Sequence[Val], rows: Sequence[list[Val]]) -> None:
            together = 4 // vectors
            for first in range(0, len(rows), together):
                part = rows[first : first + together]
                results = [finished(totals[(first + i) * vectors :], row) for i, row in enumerate(part)]
                if self.result.start.pointee.bits != 8:
                    for row, values in zip(part, results, strict=True):
                        for value, at, mask in zip(values, places, masks, strict=True):
                            (row[0] + at).store(value, mask)
                    continue
                register = self._bytes([value for values in results for value in values])
                for i, row in enumerate(part):
                    piece = k.shuffle(register, register, range(i * width, (i + 1) * width))
                    (row[0] + column).store(piece, whole_mask)

        return write

    def write(
        self,
        value: Val,
        row: Sequence[Val],
        column: Operand,
        mask: Val | None,
        shared: Sequence[Val | None] = (),
    ) -> None:
        result = self.finish(value, row, column, mask, shared)
        if self.result.start.pointee.bits == 8:
            register = self._bytes([result])
            result = self.k.shuffle(register, register, range(self.lanes))
        (row[0] + column).store(result, mask)
