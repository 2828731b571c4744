"""Scalar formulas: the one expression type for pointwise chains and epilogues, on every back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tallow.ir.scalar_ops import CHEAP, COMPARISONS, SCALAR_OPS
from tallow.ir.types import BOOL

T = TypeVar("T")


class Instruction(NamedTuple):
    op: str
    dtype: np.dtype  # Of the result.
    operands: tuple[int, ...] = ()  # Positions among the inputs followed by the instructions.
    literal: bytes = b""  # A constant's bits, which tell -0.0 from 0.0 and equal themselves for NaN.

    @property
    def value(self) -> Any:
        return np.frombuffer(self.literal, self.dtype)[0]


class Formula(NamedTuple):
    """A straight-line program from scalars to one scalar.

    Literals are compiled into kernels, so keep them to numbers that define the operation (the zero
    of Relu). Numbers that a model chooses (a slope) are inputs.
    """

    inputs: tuple[np.dtype, ...]
    instructions: tuple[Instruction, ...]
    result: int

    @staticmethod
    def trace(function: Callable[..., Term], dtypes: Sequence[np.dtype]) -> Formula:
        tape = _Tape(len(dtypes))
        result = function(*(Term(tape, position, dtype) for position, dtype in enumerate(dtypes)))
        return Formula(tuple(dtypes), tuple(tape.positions), result.position)

    @property
    def dtype(self) -> np.dtype:
        position = self.result - len(self.inputs)
        return self.inputs[self.result] if position < 0 else self.instructions[position].dtype

    @property
    def cost(self) -> int:
        """Roughly how many machine instructions it takes."""
        steps = [step.op for step in self.instructions if step.op != "constant"]
        return sum(1 if op in CHEAP or op == "cast" else 3 if op in ("div", "sqrt") else 20 for op in steps)

    def interpret(self, inputs: Sequence[T], run: Callable[[Instruction, list[T]], T]) -> T:
        """Walks the program over any kind of value: arrays, machine registers, shader source."""
        values = list(inputs)
        for instruction in self.instructions:
            values.append(run(instruction, [values[position] for position in instruction.operands]))
        return values[self.result]

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.interpret(arrays, _run_on_arrays)

    def inline(self, *terms: Term) -> Term:
        """Replays the program inside another one that is being traced."""
        tape = terms[0].tape

        def replay(instruction: Instruction, operands: list[Term]) -> Term:
            return tape.record(instruction._replace(operands=tuple(term.position for term in operands)))

        return self.interpret(terms, replay)


def _run_on_arrays(instruction: Instruction, operands: list[np.ndarray]) -> np.ndarray:
    if instruction.op == "constant":
        return np.asarray(instruction.value)
    result = operands[0] if instruction.op == "cast" else SCALAR_OPS[instruction.op](*operands)
    return np.asarray(result).astype(instruction.dtype, copy=False)


class _Tape:
    def __init__(self, inputs: int) -> None:
        self.inputs = inputs
        self.positions: dict[Instruction, int] = {}

    def record(self, instruction: Instruction) -> Term:
        position = self.positions.setdefault(instruction, self.inputs + len(self.positions))
        return Term(self, position, instruction.dtype)


def _operator(op: str, *, swapped: bool = False) -> Callable[[Term, Term | float], Term]:
    return (lambda a, b: scalar(op, b, a)) if swapped else (lambda a, b: scalar(op, a, b))


class Term:
    """A value in a formula that is being traced. A Python number takes the dtype of the term beside it."""

    __array_ufunc__ = None

    def __init__(self, tape: _Tape, position: int, dtype: np.dtype) -> None:
        self.tape, self.position, self.dtype = tape, position, dtype

    def constant(self, value: float, dtype: np.dtype | None = None) -> Term:
        dtype = self.dtype if dtype is None else dtype
        return self.tape.record(Instruction("constant", dtype, (), np.asarray(value).astype(dtype).tobytes()))

    def cast(self, dtype: np.dtype) -> Term:
        return self if dtype == self.dtype else self.tape.record(Instruction("cast", dtype, (self.position,)))

    def equals(self, other: Term | float) -> Term:
        return scalar("eq", self, other)

    def __neg__(self) -> Term:
        return scalar("neg", self)

    def __abs__(self) -> Term:
        return scalar("abs", self)

    def __invert__(self) -> Term:
        return scalar("not", self)

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")


def scalar(op: str, *operands: Term | float) -> Term:
    """Records one of `SCALAR_OPS`."""
    if op not in SCALAR_OPS:
        raise KeyError(f"{op!r} is not a scalar operation")
    first = int(op == "where")
    like = next(operand for operand in operands[first:] if isinstance(operand, Term))
    terms = [operand if isinstance(operand, Term) else like.constant(operand) for operand in operands]
    if any(term.dtype != like.dtype for term in terms[first:]) or (first and terms[0].dtype != BOOL):
        raise TypeError(f"{op} can't take {', '.join(term.dtype.name for term in terms)}")
    dtype = BOOL if op in COMPARISONS else like.dtype
    return like.tape.record(Instruction(op, dtype, tuple(term.position for term in terms)))


def where(condition: Term, yes: Term | float, no: Term | float) -> Term:
    return scalar("where", condition, yes, no)


def identity(dtype: np.dtype) -> Formula:
    return Formula((dtype,), (), 0)
