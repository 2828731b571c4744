"""Arithmetic, comparisons and logic, element by element."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Literal

from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.pytorch.importers.scalars import trunc_term
from tallow.frontends.pytorch.operands import Operand, Scalar, countable, floating, tensor, unified
from tallow.frontends.pytorch.registry import importer
from tallow.ir.formula import Term, scalar, where
from tallow.ir.graph import Value
from tallow.ir.types import BOOL
from tallow.ops.compose import activations, arithmetic
from tallow.ops.compose.activations import like

Function = Callable[..., Term]


def _op(name: str) -> Function:
    return functools.partial(scalar, name)


def _is_nan(x: Term) -> Term:
    return ~x.equals(x)


def _sign(x: Term) -> Term:
    return (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


def _is_negative(x: Term) -> Term:
    """Also of -0."""
    return (x < 0) | (x.equals(0) & (1 / x < 0))


def _atan2(y: Term, x: Term) -> Term:
    both = abs(y).equals(abs(x))  # Two zeros or two infinities have no quotient.
    angle = scalar("atan", where(y.equals(0), 0, where(both, 1, abs(y / x))))
    angle = where(_is_negative(x), math.pi - angle, angle)
    return where(_is_nan(x), x, where(_is_negative(y), -angle, angle))


def _hypot(a: Term, b: Term) -> Term:
    large, small = scalar("max", abs(a), abs(b)), scalar("min", abs(a), abs(b))
    plain = where(large.equals(0), 0, large * scalar("sqrt", 1 + (small / large) * (small / large)))
    return where(abs(a).equals(math.inf) | abs(b).equals(math.inf), math.inf, plain)


def _log_add_exp(a: Term, b: Term) -> Term:
    plain = scalar("max", a, b) + scalar("log1p", scalar("exp", -abs(a - b)))
    return where(a.equals(b) & abs(a).equals(math.inf), a, plain)


def _rounding(function: Function) -> Function:
    return lambda x: function(x) if x.dtype.kind == "f" else x


_OF_FLOATS: dict[str, Function] = {
    **{
        name: _op(name)
        for name in [
            "sqrt",
            "exp",
            "log",
            "log1p",
            "expm1",
            "sigmoid",
            "tanh",
            "erf",
            "sin",
            "cos",
            "tan",
            "sinh",
            "cosh",
        ]
    },
    **{f"a{name} arc{name}": _op(f"a{name}") for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    "special_expit": _op("sigmoid"),
    "special_erf": _op("erf"),
    "rsqrt": lambda x: 1 / scalar("sqrt", x),
    "reciprocal": lambda x: 1 / x,
    "exp2": lambda x: scalar("pow", 2, x),
    "log2": lambda x: scalar("log", x) / math.log(2),
    "log10": lambda x: scalar("log", x) / math.log(10),
    "frac": lambda x: x - trunc_term(x),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "sinc": lambda x: where(x.equals(0), 1, scalar("sin", x * math.pi) / (x * math.pi)),
    "isnan": _is_nan,
    "isinf": lambda x: abs(x).equals(math.inf),
    "isposinf": lambda x: x.equals(math.inf),
    "isneginf": lambda x: x.equals(-math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
}
_OF_TWO_FLOATS: dict[str, Function] = {
    "true_divide.Tensor true_divide.Scalar": operator.truediv,
    "atan2 arctan2": _atan2,
    "hypot": _hypot,
    "logaddexp": _log_add_exp,
    "xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other": lambda x, y: where(
        x.equals(0) & y.equals(y), 0, x * scalar("log", y)
    ),
}
_OF_NUMBERS: dict[str, Function] = {
    "abs absolute": lambda x: abs(x) if x.dtype.kind != "u" else x,
    "neg negative": operator.neg,
    "square": lambda x: x * x,
    "sign sgn": _sign,
    "trunc fix": _rounding(trunc_term),
    **{name: _rounding(_op(name)) for name in ("floor", "ceil", "round")},
}
_OF_TWO_NUMBERS: dict[str, Function] = {
    "floor_divide floor_divide.Scalar": arithmetic.floor_divide_term,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": _op("mod"),
    "fmod.Tensor fmod.Scalar": _op("fmod"),
    "maximum max.other clamp_min.Tensor": _op("max"),
    "minimum min.other clamp_max.Tensor": _op("min"),
    "fmax": lambda a, b: where((a > b) | _is_nan(b), a, b),
    "fmin": lambda a, b: where((a < b) | _is_nan(b), a, b),
    **{
        " ".join(f"{name}.Tensor {name}.Scalar" for name in names.split()): function
        for names, function in {
            "eq": Term.equals,
            "ne not_equal": lambda a, b: ~a.equals(b),
            "lt less": operator.lt,
            "le less_equal": operator.le,
            "gt greater": operator.gt,
            "ge greater_equal": operator.ge,
        }.items()
    },
    **{
        f"__{short}shift__.Tensor __{short}shift__.Scalar bitwise_{side}_shift.Tensor "
        f"bitwise_{side}_shift.Tensor_Scalar": _op(f"sh{short}")
        for short, side in (("l", "left"), ("r", "right"))
    },
}


def _unary(function: Function, *, of_floats: bool) -> Callable[..., Value]:
    def compute(g: ImportContext, x: Value) -> Value:
        return g.pointwise(function, floating(g, x)[0] if of_floats else countable(g, x))

    return compute


def _binary(function: Function, convert: Callable[..., list[Value]]) -> Callable[..., Value]:
    def compute(g: ImportContext, a: Operand, b: Operand) -> Value:
        return g.pointwise(function, *convert(g, a, b))

    return compute


def _numbers(g: ImportContext, *operands: Operand) -> list[Value]:
    return [countable(g, x) for x in unified(g, *operands)]


def _truths(g: ImportContext, *operands: Operand) -> list[Value]:
    return [tensor(g, x, BOOL) for x in operands]


for _names, _function in (_OF_FLOATS | _OF_NUMBERS).items():
    importer(_names)(_unary(_function, of_floats=_names in _OF_FLOATS))
for _names, _function in (_OF_TWO_FLOATS | _OF_TWO_NUMBERS).items():
    importer(_names)(_binary(_function, floating if _names in _OF_TWO_FLOATS else _numbers))
for _name in ("and", "or", "xor"):
    importer(f"logical_{_name}")(_binary(_op(_name), _truths))
    importer(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar __{_name}__.Tensor __{_name}__.Scalar")(
        _binary(_op(_name), unified)
    )


@importer("bitwise_not")
def bitwise_not(g: ImportContext, x: Value) -> Value:
    return g.pointwise(operator.invert, x)


@importer("logical_not")
def logical_not(g: ImportContext, x: Value) -> Value:
    return bitwise_not(g, g.cast(x, BOOL))


def times(g: ImportContext, x: Value, factor: Scalar) -> Value:
    return x if factor == 1 else arithmetic.elementwise(g, "mul", x, tensor(g, factor, x.dtype))


@importer("mul.Tensor mul.Scalar multiply.Tensor multiply.Scalar")
def mul(g: ImportContext, a: Operand, b: Operand) -> Value:
    x, y = _numbers(g, a, b)
    return x if b == 1 else arithmetic.elementwise(g, "mul", x, y)


@importer("add.Tensor add.Scalar")
def add(g: ImportContext, a: Operand, b: Operand, alpha: Scalar = 1) -> Value:
    x, y = _numbers(g, a, b)
    return arithmetic.add(g, x, times(g, y, alpha))


@importer("sub.Tensor sub.Scalar subtract.Tensor subtract.Scalar")
def sub(g: ImportContext, a: Operand, b: Operand, alpha: Scalar = 1) -> Value:
    x, y = _numbers(g, a, b)
    return arithmetic.elementwise(g, "sub", x, times(g, y, alpha))


@importer("rsub.Tensor rsub.Scalar")
def rsub(g: ImportContext, a: Operand, b: Operand, alpha: Scalar = 1) -> Value:
    return sub(g, b, a, alpha)


@importer("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode divide.Tensor divide.Scalar")
def div(
    g: ImportContext, a: Operand, b: Operand, *, rounding_mode: Literal["floor", "trunc"] | None = None
) -> Value:
    if rounding_mode is None:
        x, y = floating(g, a, b)
        return x if b == 1 else g.pointwise(operator.truediv, x, y)
    if rounding_mode == "floor":
        return g.pointwise(arithmetic.floor_divide_term, *_numbers(g, a, b))
    return g.pointwise(lambda a, b: _rounding(trunc_term)(a / b), *_numbers(g, a, b))


_ROOTS: dict[float, Function] = {0.5: _op("sqrt"), -0.5: _OF_FLOATS["rsqrt"], -2: lambda x: 1 / (x * x)}


@importer("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(g: ImportContext, base: Operand, exponent: Operand) -> Value:
    x, y = _numbers(g, base, exponent)
    if x.dtype.kind == "f" and isinstance(exponent, int | float) and exponent in _ROOTS:
        return g.pointwise(_ROOTS[exponent], x)
    return arithmetic.power(g, x, y)


@importer("round.decimals")
def round_decimals(g: ImportContext, x: Value, *, decimals: int) -> Value:
    scale = like(x, 10.0 ** abs(decimals))
    if decimals < 0:
        return g.pointwise(lambda x, scale: scalar("round", x / scale) * scale, x, scale)
    return g.pointwise(lambda x, scale: scalar("round", x * scale) / scale, x, scale)


@importer("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def select(g: ImportContext, condition: Value, yes: Operand, no: Operand) -> Value:
    return g.pointwise(where, g.cast(condition, BOOL), *unified(g, yes, no))


@importer("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(g: ImportContext, x: Value, mask: Value, value: Operand) -> Value:
    return select(g, mask, tensor(g, value, x.dtype), x)


@importer("clamp clamp.Tensor clip clip.Tensor")
def clamp(g: ImportContext, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x, *bounds = _numbers(g, x, *(bound for bound in (min, max) if bound is not None))
    low, high = None if min is None else bounds[0], None if max is None else bounds[-1]
    if not any(isinstance(bound, Value) for bound in (min, max)):
        return activations.clip(g, x, low, high)
    for name, bound in (("max", low), ("min", high)):  # These pass on a NaN among the bounds.
        x = x if bound is None else arithmetic.elementwise(g, name, x, bound)
    return x


@importer("clamp_min")
def clamp_min(g: ImportContext, x: Value, min: Scalar) -> Value:
    return clamp(g, x, min)


@importer("clamp_max")
def clamp_max(g: ImportContext, x: Value, max: Scalar) -> Value:
    return clamp(g, x, None, max)


@importer("lerp.Scalar lerp.Tensor")
def lerp(g: ImportContext, start: Value, end: Value, weight: Operand) -> Value:
    def between(a: Term, b: Term, t: Term) -> Term:
        return where(abs(t) < 0.5, a + t * (b - a), b - (b - a) * (1 - t))

    return g.pointwise(between, *unified(g, start, end, weight))


@importer("addcmul")
def addcmul(g: ImportContext, x: Value, a: Value, b: Value, *, value: Scalar = 1) -> Value:
    x, a, b = unified(g, x, a, b)
    return g.pointwise(lambda x, a, b: x + a * b, x, times(g, a, value), b)


@importer("addcdiv")
def addcdiv(g: ImportContext, x: Value, a: Value, b: Value, *, value: Scalar = 1) -> Value:
    x, a, b = floating(g, x, a, b)
    return g.pointwise(lambda x, a, b: x + a / b, x, times(g, a, value), b)


@importer("nan_to_num")
def nan_to_num(
    g: ImportContext,
    x: Value,
    nan: float | None = None,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Value:
    if x.dtype.kind != "f":
        return x
    import ml_dtypes

    def replace(x: Term, nan: Term, high: Term, low: Term) -> Term:
        return where(x.equals(math.inf), high, where(x.equals(-math.inf), low, where(x.equals(x), x, nan)))

    most = float(ml_dtypes.finfo(g.declared_dtype(x)).max)
    numbers = nan or 0, most if posinf is None else posinf, -most if neginf is None else neginf
    return g.pointwise(replace, x, *(like(x, number) for number in numbers))


@importer("logit special_logit")
def logit(g: ImportContext, x: Value, eps: float | None = None) -> Value:
    (x,) = floating(g, x)
    if eps is not None:
        x = g.pointwise(lambda x, low: where(x < low, low, where(x > 1 - low, 1 - low, x)), x, like(x, eps))
    return g.pointwise(lambda x: scalar("log", x / (1 - x)), x)
