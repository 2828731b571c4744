"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Literal

import numpy as np

from tallow.frontends.common.importers import Flag
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.dtypes import dtype_of
from tallow.frontends.onnx.registry import importer
from tallow.ir.formula import Term, scalar, where
from tallow.ir.graph import Value
from tallow.ir.types import BOOL, STRING, TensorType, is_half, is_ordinary
from tallow.ops.builder import constant
from tallow.ops.compose.arithmetic import elementwise, power

RoundMode = Literal["up", "down", "nearest"]

_SAME_NAME = (
    "Exp Expm1 Log Log1p Sqrt Erf Tanh Sigmoid Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh"
)
_ON_FLOATS: dict[str, Callable[[Term], Term]] = {
    **{name: functools.partial(scalar, name.lower()) for name in _SAME_NAME.split()},
    "Reciprocal": lambda x: 1 / x,
}
_UNARY: dict[str, Callable[[Term], Term]] = {
    "Abs": lambda x: x if x.dtype.kind == "u" else abs(x),
    "Neg": operator.neg,
    "Not": operator.invert,
    "BitwiseNot": operator.invert,
    "Sign": lambda x: where(x > 0, x.constant(1), where(x < 0, x.constant(-1), x)),
    "IsNaN": lambda x: ~x.equals(x),
}
_BINARY: dict[str, Callable[[Term, Term], Term]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Equal": Term.equals,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
}
# The kinds of dtype that an op takes, where they are not numbers of any kind.
_KINDS = {
    **dict.fromkeys(["Not", "And", "Or", "Xor"], "b"),
    **dict.fromkeys(["BitwiseNot", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift"], "iu"),
    **dict.fromkeys(["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Max", "Min"], "biufO"),
    **dict.fromkeys(["IsNaN", "IsInf"], "fV"),
}


def _check_kind(g: ImportContext, x: Value) -> None:
    if x.dtype.kind not in _KINDS.get(g.step.origin.kind, "iuf"):
        raise g.invalid(f"it can't take {x.dtype} tensors", "cast the input to a type that the op takes")


@importer(*_ON_FLOATS)
def float_function(g: ImportContext, x: Value) -> Value:
    _check_kind(g, x)
    function, real = _ON_FLOATS[g.step.origin.kind], x.dtype if x.dtype.kind == "f" else np.dtype(np.float64)
    return g.pointwise(lambda x: function(x.cast(real)).cast(x.dtype), x)


@importer(*_UNARY)
def unary(g: ImportContext, x: Value) -> Value:
    _check_kind(g, x)
    return g.pointwise(_UNARY[g.step.origin.kind], x)


@importer("Floor", "Ceil", "Round")
def rounding(g: ImportContext, x: Value) -> Value:
    return elementwise(g, g.step.origin.kind.lower(), x) if x.dtype.kind == "f" else x


@importer("IsInf")
def is_inf(g: ImportContext, x: Value, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Value:
    _check_kind(g, x)
    low, high = -math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan
    x = x if x.dtype.itemsize >= 4 else g.cast(x, np.dtype(np.float32))
    return g.pointwise(lambda x: x.equals(low) | x.equals(high), x)


def _placed(g: ImportContext, a: Value, b: Value, axis: int | None) -> Value:
    """Before opset 7, `axis` says where the second operand's axes lie among the first's."""
    if axis is None:
        return b
    return g.reshape(b, b.shape + (1,) * (a.rank - g.axis(axis, a.rank) - b.rank))


@importer(*_BINARY)
def binary(g: ImportContext, a: Value, b: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
    _check_kind(g, a)
    return g.pointwise(_BINARY[g.step.origin.kind], a, _placed(g, a, b, axis))


@importer("Pow")
def pow_(g: ImportContext, a: Value, b: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
    _check_kind(g, a)
    return power(g, a, _placed(g, a, b, axis))


@importer("Mod")
def mod(g: ImportContext, a: Value, b: Value, *, fmod: Flag = 0) -> Value:
    _check_kind(g, a)
    return elementwise(g, "fmod" if fmod else "mod", a, b)


@importer("BitShift")
def bit_shift(g: ImportContext, x: Value, amount: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    _check_kind(g, x)
    return elementwise(g, "shl" if direction == "LEFT" else "shr", x, amount)


@importer("Sum", "Max", "Min", "Mean")
def variadic(g: ImportContext, first: Value, *others: Value) -> Value:
    _check_kind(g, first)
    kind = g.step.origin.kind
    for other in others:
        first = elementwise(g, kind.lower() if kind in ("Max", "Min") else "add", first, other)
    return elementwise(g, "div", first, constant(len(others) + 1, first.dtype)) if kind == "Mean" else first


@importer("Where")
def select(g: ImportContext, condition: Value, yes: Value, no: Value) -> Value:
    return g.pointwise(where, condition, yes, no)


def cast_to(
    g: ImportContext, x: Value, dtype: np.dtype, saturate: int = 1, round_mode: RoundMode = "up"
) -> Value:
    if g.declared_dtype(x) == dtype:
        return x
    if all(is_ordinary(each) or is_half(each) for each in (x.dtype, dtype)):
        return g.convert(x, dtype)
    from tallow.frontends.onnx.importers.conversions import convert_array

    (result,) = g.host(convert_array, [x], [TensorType(dtype, x.shape)], dtype, bool(saturate), round_mode)
    return g.convert(result, dtype)


_CAST_NOTE = "a host step for strings and for types of 8 bits or fewer other than int8 and uint8"


@importer("Cast", note=_CAST_NOTE)
def cast(g: ImportContext, x: Value, *, to: int, saturate: int = 1, round_mode: RoundMode = "up") -> Value:
    return cast_to(g, x, dtype_of(to), saturate, round_mode)


@importer("CastLike", note=_CAST_NOTE)
def cast_like(
    g: ImportContext, x: Value, like: Value, *, saturate: int = 1, round_mode: RoundMode = "up"
) -> Value:
    return cast_to(g, x, g.declared_dtype(like), saturate, round_mode)


def _reinterpret(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return x.view(np.uint8) != 0 if dtype == BOOL else x.view(dtype)


@importer("BitCast", runs="host")
def bit_cast(g: ImportContext, x: Value, *, to: int) -> Value:
    x, dtype = g.cast(x, g.declared_dtype(x)), dtype_of(to)
    if x.dtype.itemsize != dtype.itemsize or STRING in (x.dtype, dtype):
        raise g.invalid(f"can't read the bits of {x.dtype} as {dtype}")
    return g.convert(g.host(_reinterpret, [x], [TensorType(dtype, x.shape)], dtype)[0], dtype)
