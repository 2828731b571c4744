"""Scalar formulas in a kernel, with the meanings that `ir.scalar_ops` gives their operations."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from tallow.ir.formula import Formula, Instruction
from tallow.ir.scalar_ops import COMPARISONS
from tallow.ir.types import BOOL, FLOAT16
from tallow.targets.gpu.codegen import elementary
from tallow.targets.gpu.codegen.builder import Builder, Val
from tallow.targets.gpu.codegen.types import F32, I32, I64, STORED, U32, type_of

_ARITHMETIC = {"add", "sub", "mul", "abs", *COMPARISONS}
_BITWISE = {"and", "or", "xor", "not", "min", "max"}
_ON_BOOLS = {"add", "mul", *_BITWISE, *COMPARISONS}
_ON_INT64 = {"neg", *_ARITHMETIC, *_BITWISE}
_SUPPORTED = {
    F32: {"floor", "ceil", "round", *_ARITHMETIC, *elementary.FUNCTIONS},
    I64: _ON_INT64,
    **dict.fromkeys((I32, U32), _ON_INT64 | {"div", "fmod", "mod", "shl", "shr"}),
}


def is_supported(op: str, dtype: np.dtype) -> bool:
    return op in ("where", "cast", "constant") or op in (
        _ON_BOOLS if dtype == BOOL else _SUPPORTED[type_of(dtype)]
    )


@functools.lru_cache(1024)
def missing(formula: Formula) -> str | None:
    """What in the formula no kernel can do."""
    dtypes = [*formula.inputs, *(step.dtype for step in formula.instructions)]
    if odd := [dtype for dtype in dtypes if dtype not in STORED]:
        return f"arithmetic on {odd[0]}"
    for step in formula.instructions:
        if step.operands and not is_supported(step.op, dtype := dtypes[step.operands[-1]]):
            return f"{step.op} of {dtype}"
    return None


def loop_iterations(formula: Formula) -> int:
    """The most that its functions make for one element."""
    return sum({"pow": 8, "fmod": 33, "mod": 33}.get(step.op, 0) for step in formula.instructions)


def literal(k: Builder, value: object, dtype: np.dtype) -> Val:
    return k.lift(np.asarray(value, dtype).item(), type_of(dtype))


def _narrowed(x: Val, dtype: np.dtype) -> Val:
    if dtype == FLOAT16:
        return elementary.to_half(x)
    spare = 32 - 8 * dtype.itemsize
    return (x << spare) >> spare if dtype.kind in "iu" and spare > 0 else x


def _divide(op: str, a: Val, b: Val) -> Val:
    """Zero for a zero divisor. Some drivers get the remainder of a negative number wrong."""
    k, is_signed = a.k, a.type == I32
    divisor = k.select(b.equals(0) | b.equals(-1) if is_signed else b.equals(0), 1, b)
    result = k.select(b.equals(-1), -a, a // divisor) if is_signed else a // divisor
    if op != "div":
        result = a - result * b
    if op == "mod" and is_signed:
        result = k.select(result.differs(0) & ((result ^ b) < 0), result + b, result)
    return k.select(b.equals(0), 0, result)


def _on_integers(op: str, a: Val, *others: Val) -> Val:
    k = a.k
    if op in ("div", "fmod", "mod"):
        return _divide(op, a, *others)
    if op in ("shl", "shr"):
        count = others[0].bits_as(U32)
        shifted = k.emit(op, a.type, a, k.min(count, 31))
        return shifted if (op, a.type) == ("shr", I32) else k.select(count < 32, shifted, 0)
    if op == "abs":
        return a if a.type == U32 else k.select(a < 0, -a, a)
    return k.apply(op, a, *others)


def operation(op: str, dtype: np.dtype, *operands: Val) -> Val:
    """One of `SCALAR_OPS` on operands of `dtype`."""
    k = operands[0].k
    if op == "where":
        return k.select(operands[0].differs(0), *operands[1:])
    if op in COMPARISONS:
        holds = k.apply(op, *operands)
        return (holds & elementary.ordered(*operands) if dtype.kind == "f" else holds).to(U32)
    if dtype == BOOL:
        return operands[0] ^ 1 if op == "not" else k.apply("or" if op == "add" else op, *operands)
    if dtype.kind != "f":
        return _narrowed(_on_integers(op, *operands), dtype)
    function = elementary.FUNCTIONS.get(op)
    return _narrowed(function(*operands) if function else k.apply(op, *operands), dtype)


def _cast(x: Val, target: np.dtype) -> Val:
    if target == BOOL:
        return (~elementary.is_zero(x) if x.type == F32 else x.differs(0)).to(U32)
    if x.type == F32 and target.kind != "f":
        x = x.to(I64)  # Narrower integers then wrap as they do in C.
    return _narrowed(x.to(type_of(target)), target)


@functools.lru_cache(1024)
def as_function(formula: Formula) -> Callable[..., Val]:
    """A function of the formula's inputs, of which there is at least one. None of it may be `missing`."""

    def body(*inputs: Val) -> Val:
        k = inputs[0].k

        def run(step: Instruction, operands: list[tuple[Val, np.dtype]]) -> tuple[Val, np.dtype]:
            if step.op == "constant":
                return literal(k, step.value, step.dtype), step.dtype
            if step.op == "cast":
                return _cast(operands[0][0], step.dtype), step.dtype
            return operation(step.op, operands[-1][1], *(x for x, _ in operands)), step.dtype

        return formula.interpret(list(zip(inputs, formula.inputs, strict=True)), run)[0]

    return lambda *inputs: inputs[0].k.call(body, *inputs, name="formula")
