"""Renders scalar formulas on vectors.

In registers a bool is one bit, and a 16-bit float is a float32 that has been rounded to it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tallow.ir.formula import Formula, Instruction
from tallow.ir.types import BOOL, FLOAT16
from tallow.targets.cpu.codegen import double_math, vector_math
from tallow.targets.cpu.codegen.builder import BIT, F32, F64, I32, I64, Builder, Type, Val
from tallow.targets.cpu.isa import Isa

_U16 = Type("u", 16)
_OPERATORS: dict[str, Callable[..., Val]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "lt": operator.lt,
    "le": operator.le,
    "eq": Val.equals,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}
_FLOAT_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "round": "rint"}


def can_render(formula: Formula, isa: Isa) -> bool:
    dtypes = {*formula.inputs, *(step.dtype for step in formula.instructions)}
    dtypes = {dtype for dtype in dtypes if not _is_bfloat(dtype)}
    if any(dtype.kind not in "fiub" or dtype.itemsize > 8 or dtype.isbuiltin == 2 for dtype in dtypes):
        return False
    return FLOAT16 not in dtypes or isa.name != "generic"  # The baseline CPU can't convert float16.


def _is_bfloat(dtype: np.dtype) -> bool:
    return dtype.name == "bfloat16"


def memory_type(dtype: np.dtype) -> Type:
    return _U16 if _is_bfloat(dtype) else Type.of(dtype)


def from_memory(stored: Val, dtype: np.dtype) -> Val:
    if _is_bfloat(dtype):
        return (stored.to(I32) << 16).bits_as(F32.times(stored.type.lanes))
    return stored.differs(0) if dtype == BOOL else stored.to(F32) if dtype == FLOAT16 else stored


def to_memory(value: Val, dtype: np.dtype) -> Val:
    if _is_bfloat(dtype):
        bits = value.bits_as(I32.times(value.type.lanes))
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return value.k.select(value.differs(value), 0x7FC0, nearest_even).to(_U16)
    return value.to(Type.of(dtype))


def render(k: Builder, formula: Formula, inputs: Sequence[Val]) -> Val:
    """The inputs are vectors of one length."""
    lanes = inputs[0].type.lanes

    def run(step: Instruction, operands: list[Val]) -> Val:
        is_half = step.dtype == FLOAT16 or _is_bfloat(step.dtype)
        type_ = BIT if step.dtype == BOOL else F32 if is_half else Type.of(step.dtype)
        if step.op == "constant":
            return k.lift(step.value.item(), type_.times(lanes))
        if step.op == "cast":
            result = operands[0].differs(0) if step.dtype == BOOL else operands[0].to(type_)
        elif step.op == "where":
            result = k.select(*operands)
        elif type_ == BIT and step.op in ("add", "max"):
            result = operands[0] | operands[1]
        elif step.op in _OPERATORS:
            result = _OPERATORS[step.op](*operands)
        elif step.op in ("min", "max"):
            result = extreme(step.op, *operands)
        else:
            result = (_on_floats if type_.kind == "f" else _on_integers)(step.op, *operands)
        return from_memory(to_memory(result, step.dtype), step.dtype) if is_half else result

    return formula.interpret(inputs, run)


def extreme(kind: str, a: Val, b: Val) -> Val:
    """The minimum or maximum. NaN wins from either side."""
    result = a.k.min(a, b) if kind == "min" else a.k.max(a, b)
    return a.k.select(a.differs(a), a, result) if a.type.kind == "f" else result


def elementary(name: str, x: Val, *others: Val) -> Val:
    """A function such as `exp`: our own where we have one, else the system's."""
    own: dict[str, Any] = vector_math.FUNCTIONS if x.type.bits == 32 else double_math.FUNCTIONS
    return own[name](x, *others) if name in own else vector_math.from_system(name, x, *others)


def _with_divisor_sign(remainder: Val, divisor: Val) -> Val:
    opposed = remainder.differs(0) & ((remainder < 0) ^ (divisor < 0))
    return remainder.k.select(opposed, remainder + divisor, remainder)


def _on_floats(op: str, a: Val, *others: Val) -> Val:
    if op in _FLOAT_INTRINSICS:
        return a.k.intrinsic(_FLOAT_INTRINSICS[op], a)
    if op == "div":
        return a / others[0]
    if op == "mod":
        remainder = _with_divisor_sign(elementary("fmod", a, *others), *others)
        return a.k.intrinsic("copysign", remainder, *others)
    return elementary(op, a, *others)


def _on_integers(op: str, a: Val, *others: Val) -> Val:
    k, signed = a.k, a.type.kind == "i"
    if op in ("floor", "ceil", "round"):
        return a
    if op == "abs":
        return k.select(a < 0, -a, a)
    if not others:
        return _on_floats(op, a.to(F64)).to(a.type.element)
    (b,) = others
    if op in ("shl", "shr"):
        shifted = (operator.lshift if op == "shl" else operator.rshift)(a, b & (a.type.bits - 1))
        beyond = a >> (a.type.bits - 1) if signed and op == "shr" else 0
        return k.select(b.below(a.type.bits), shifted, beyond)
    if op == "pow":
        return _integer_power(a, b)
    # Dividing by 0, or the lowest integer by -1, would trap.
    negates = b.equals(-1) & int(signed)
    divisor = k.select(b.equals(0) | negates, 1, b)
    if a.type.bits < 64:  # Vectors can only divide floats, and these are wide enough to be exact.
        real = F32 if a.type.bits < 32 else F64
        quotient = (a.to(real) / divisor.to(real)).to(a.type.element)
    else:
        quotient = a / divisor
    quotient = k.select(negates, -a, quotient)
    remainder = a - quotient * b
    result = quotient if op == "div" else remainder if op == "fmod" else _with_divisor_sign(remainder, b)
    return k.select(b.equals(0), 0, result)


def _integer_power(base: Val, exponent: Val) -> Val:
    k = base.k
    longest = k.fold_lanes(exponent, operator.or_)
    bits = base.type.bits - k.intrinsic("ctlz", longest, k.lift(0, BIT)).to(I64)
    with k.loop(0, bits, 1, [k.lift(1, base.type), base, exponent]) as bit:
        result, square, left = bit.carried
        bit.carried = [k.select((left & 1).equals(1), result * square, result), square * square, left >> 1]
    return k.select((exponent < 0) & (base.differs(1) & base.differs(-1)), 0, bit.carried[0])
