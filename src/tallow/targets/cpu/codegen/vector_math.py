"""Elementary functions on float32 vectors, each within a few units in the last place."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tallow.targets.cpu.codegen.builder import F32, I32, Val

# Coefficients run from the constant term up. Each set is a minimax or least-squares fit for relative error.
_EXP = (1.0, 1.0, 0.49999988, 0.16666518, 0.041669533, 0.0083689215, 0.0013751409)  # On +-log(2)/2.
_ERF = (  # x P(x^2) / Q(x^2), up to the limit where the function rounds to 1.
    3.9,
    (1.1283791, 0.18966796, 0.052668232, 0.003738395, 0.00028506343, 2.066466e-06),
    (1.0, 0.50142163, 0.11381943, 0.014914375, 0.0011573883, 3.827001e-05),
)
_TANH = (
    9.0,
    (1.0, 0.13381024, 0.0034955859, 2.0609046e-05, 1.3354617e-08),
    (1.0, 0.4671434, 0.025876973, 0.00032856312, 7.776539e-07),
)
# log(2) in two parts; the first has so few bits that its product with an exponent is exact.
_LOG2_HIGH = 355 / 512
_LOG2_LOW = math.log(2) - _LOG2_HIGH


def _polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    total = x.k.lift(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = x.k.fma(total, x, coefficient)
    return total


def exp(x: Val) -> Val:
    """Results below 2e-38 are zero."""
    k = x.k
    x = k.min(89.0, k.max(-87.5, x))  # In this order NaN passes through.
    # Adding 1.5 * 2^23 rounds to a whole number and leaves it in the low bits. The 126 more make
    # those bits the exponent field of 2^(n - 1), which exists even for n = 128.
    shifter = 1.5 * 2**23 + 126
    shifted = k.fma(x, 1 / math.log(2), shifter)
    n = shifted - shifter
    rest = k.fma(n, -_LOG2_LOW, k.fma(n, -_LOG2_HIGH, x))
    half_power = (shifted.bits_as(I32.times(x.type.lanes)) << 23).bits_as(x.type)
    return _polynomial(rest, [2 * coefficient for coefficient in _EXP]) * half_power


def log(x: Val) -> Val:
    k, root_half = x.k, 0x3F3504F3
    moved = x.bits_as(I32.times(x.type.lanes)) - root_half
    exponent = (moved >> 23).to(F32)
    mantissa = ((moved & 0x7FFFFF) + root_half).bits_as(x.type)  # From sqrt(1/2) to sqrt(2).
    s = (mantissa - 1) / (mantissa + 1)
    series = s * _polynomial(s * s, [2 / n for n in (1, 3, 5, 7, 9)])
    result = k.fma(exponent, _LOG2_HIGH, k.fma(exponent, _LOG2_LOW, series))
    result = k.select(x < math.inf, result, x)
    return k.select(x.equals(0), -math.inf, k.select(x < 0, math.nan, result))


def sigmoid(x: Val) -> Val:
    return 1 / (exp(-x) + 1)


def _saturating(x: Val, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Val:
    k, square = x.k, x * x
    inside = x * _polynomial(square, numerator) / _polynomial(square, denominator)
    inside = k.min(1.0, k.max(-1.0, inside))
    return k.select(square > limit * limit, k.intrinsic("copysign", k.lift(1.0, x.type), x), inside)


def erf(x: Val) -> Val:
    return _saturating(x, *_ERF)


def tanh(x: Val) -> Val:
    return _saturating(x, *_TANH)


FUNCTIONS = {function.__name__: function for function in (exp, log, sigmoid, erf, tanh)}
