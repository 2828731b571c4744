"""Follows small tensors that are computed from sizes alone, so that shapes stay symbolic."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tallow.ir import sizes
from tallow.ir.formula import Formula, Instruction
from tallow.ir.graph import Op, Value
from tallow.ir.guards import SizeFacts, at_least, differ, equal
from tallow.ir.sizes import Dim, Sym
from tallow.ir.types import TensorType
from tallow.ops.halves import Widen
from tallow.ops.interpreter import overflow_error
from tallow.ops.movement import Concat, Gather, Pad, Repeat
from tallow.ops.pointwise import Pointwise
from tallow.ops.reductions import Reduce
from tallow.ops.views import ViewOp

MAX_ELEMENTS = 64

_POLYNOMIAL: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "mod": operator.mod,
    "min": sizes.minimum,
    "max": sizes.maximum,
}


def is_small(type_: TensorType) -> bool:
    return sizes.is_static(type_.shape) and math.prod(sizes.static(type_.shape)) <= MAX_ELEMENTS


def elements_of(value: Value) -> np.ndarray | None:
    """An object array of numbers and sizes, if `value` is small and known before any data is."""
    if value.is_constant and value.dtype.kind in "iufb" and is_small(value.type):
        return value.data.astype(object)
    return value.elements


def fold_sizes(op: Op, inputs: Sequence[Value], output: TensorType, facts: SizeFacts) -> np.ndarray | None:
    """The elements of the op's output, if they follow from the elements of its inputs."""
    if all(value.elements is None for value in inputs) or not is_small(output):
        return None
    try:
        elements = _fold(op, inputs, output, facts)
    except sizes.TooIntricate:
        return None
    return elements if elements is not None and all(map(_is_simple, elements.flat)) else None


def _is_simple(size: Any) -> bool:
    """Whether it leaves room, under the limits of `sizes`, for the arithmetic of shapes and strides."""
    return not isinstance(size, Sym) or (len(size.terms) <= 32 and size.degree <= 16 and size.depth <= 100)


def _fold(op: Op, inputs: Sequence[Value], output: TensorType, facts: SizeFacts) -> np.ndarray | None:
    known: list[Any] = [elements_of(value) for value in inputs]
    if any(elements is None for elements in known) or output.dtype.kind not in "iufb":
        return None
    if isinstance(op, Widen):
        return known[0]
    if isinstance(op, Gather):
        if not inputs[1].is_constant:
            return None
        return op.reference(known[0], inputs[1].data)
    if isinstance(op, ViewOp | Concat | Pad | Repeat):
        return np.asarray(op.map_sizes(_fixed(facts)).reference(*known), object)
    if isinstance(op, Pointwise):
        element = np.frompyfunc(lambda *operands: _run(op.formula, operands, facts), len(known), 1)
        return np.asarray(element(*known), object)
    if isinstance(op, Reduce) and op.kind != "mean" and _is_wide_integer(output.dtype) and known[0].size:
        combine = _POLYNOMIAL[{"sum": "add", "prod": "mul"}.get(op.kind, op.kind)]
        result = known[0]
        for axis in op.axes:
            result = np.frompyfunc(combine, 2, 1).reduce(result, axis, keepdims=True)
        return np.asarray(np.frompyfunc(lambda x: _wrapped(x, output.dtype, facts), 1, 1)(result), object)
    return None


def _fixed(facts: SizeFacts) -> Callable[[Any], Any]:
    def fix(attribute: Any) -> Any:
        if type(attribute) is tuple:
            return tuple(map(fix, attribute))
        return facts.concrete(attribute) if isinstance(attribute, Sym) else attribute

    return fix


def _is_wide_integer(dtype: np.dtype) -> bool:
    return dtype.kind == "i" and dtype.itemsize >= 4


def _wrapped(size: Dim, dtype: np.dtype, facts: SizeFacts) -> Dim:
    """What is left of `size` in `dtype`. It nearly always fits, and then stays a polynomial."""
    limit = 1 << (8 * dtype.itemsize - 1)
    if all(facts.decide(at_least(room, 0), guess=True) for room in (size + limit, limit - 1 - size)):
        return size
    return sizes.call(_twos_complement, size, limit, natural=False)


def _twos_complement(number: int, limit: int) -> int:
    return (number + limit) % (2 * limit) - limit


def _run(formula: Formula, operands: Sequence[Any], facts: SizeFacts) -> Any:
    def step(instruction: Instruction, typed: list[tuple[Any, np.dtype]]) -> tuple[Any, np.dtype]:
        values, dtypes = [value for value, _ in typed], tuple(dtype for _, dtype in typed)
        alone = instruction._replace(operands=tuple(range(len(typed))))
        return _run_one(Formula(dtypes, (alone,), len(typed)), values, facts), instruction.dtype

    return formula.interpret(list(zip(operands, formula.inputs, strict=True)), step)[0]


def _run_one(formula: Formula, values: list[Any], facts: SizeFacts) -> Any:
    """One instruction. Truth values are always decided, so they are never symbolic."""
    op = formula.instructions[0].op
    if not any(isinstance(value, Sym) for value in values):
        return _compute(formula, *values)
    if op == "where":
        return values[1] if values[0] else values[2]
    if all(map(_is_wide_integer, formula.inputs)):
        a, b = values[0], values[-1]
        if op in ("add", "sub", "mul", "neg"):
            return _wrapped(_POLYNOMIAL[op](*values), formula.dtype, facts)
        if op in ("min", "max") or (op == "mod" and facts.decide(differ(b, 0), guess=True)):
            return _POLYNOMIAL[op](*values)
        if op in ("lt", "le"):
            return facts.decide(at_least(b, a + (op == "lt")))
        if op == "eq":
            return facts.decide(equal(a, b))
        if op == "cast" and _is_wide_integer(formula.dtype):
            return (
                a
                if formula.dtype.itemsize >= formula.inputs[0].itemsize
                else _wrapped(a, formula.dtype, facts)
            )
        if op == "div" and facts.decide(at_least(a, 0)) and facts.decide(at_least(b, 1)):
            return a // b
    if formula.dtype.kind == "b":
        return facts.decide(differ(sizes.call(_truth, formula, *values), 0))
    return sizes.call(_compute, formula, *values, natural=False)


def _compute(formula: Formula, *values: Any) -> Any:
    try:
        arrays = [np.asarray(x).astype(dtype) for x, dtype in zip(values, formula.inputs, strict=True)]
    except OverflowError:
        raise overflow_error() from None
    return formula.evaluate(*arrays).item()


def _truth(formula: Formula, *values: Any) -> int:
    return int(_compute(formula, *values))
