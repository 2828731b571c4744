"""The commonest elementary functions on float64 vectors, each within a few units in the last place."""

from __future__ import annotations

import math
from collections.abc import Callable

from tallow.targets.cpu.codegen.builder import I64, Val
from tallow.targets.cpu.codegen.vector_math import DOUBLE_SHIFTER, polynomial, unless_rare

# Each constant is in parts. All but the last have so few bits that their products with a count are exact.
_LOG2 = (6.93147180369123816490e-01, 1.90821492927058770002e-10)
_HALF_PI = (1.57079632673412561417e00, 6.07710050630396597660e-11, 2.02226624879595063154e-21)
_MAX_EXPONENT, _MAX_ANGLE = 708.0, 2.0**18


def _words(x: Val) -> Val:
    return x.bits_as(I64.times(x.type.lanes))


def _size(x: Val) -> Val:
    return x.k.intrinsic("fabs", x)


def _reduced(x: Val, count: Val, parts: tuple[float, ...]) -> Val:
    for part in parts:
        x = x.k.fma(count, -part, x)
    return x


def _split_exponent(x: Val) -> tuple[Val, Val]:
    """`small` and `power`, where exp(x) is (1 + small) * power."""
    shifted = x.k.fma(x, 1 / math.log(2), DOUBLE_SHIFTER + 1023)
    rest = _reduced(x, shifted - (DOUBLE_SHIFTER + 1023), _LOG2)
    small = x.k.fma(rest * rest, polynomial(rest, [1 / math.factorial(n) for n in range(2, 14)]), rest)
    return small, (_words(shifted) << 52).bits_as(x.type)


def exp(x: Val) -> Val:
    small, power = _split_exponent(x)
    return unless_rare((small + 1) * power, _size(x) > _MAX_EXPONENT, "exp", x)


def tanh(x: Val) -> Val:
    small, power = _split_exponent(x.k.min(40.0, _size(x) * 2))
    grown = x.k.fma(small, power, power - 1)
    return x.k.intrinsic("copysign", grown / (grown + 2), x)


def log(x: Val) -> Val:
    k, root_half = x.k, 0x3FE6A09E667F3BCD
    moved = _words(x) - root_half
    exponent = ((moved >> 52) + _words(k.lift(DOUBLE_SHIFTER, x.type))).bits_as(x.type) - DOUBLE_SHIFTER
    beyond = ((moved & (2**52 - 1)) + root_half).bits_as(x.type) - 1
    s = beyond / (beyond + 2)
    series = k.fma(-s, beyond - s * s * polynomial(s * s, [2 / n for n in range(3, 23, 2)]), beyond)
    result = k.fma(exponent, _LOG2[0], k.fma(exponent, _LOG2[1], series))
    return unless_rare(result, ~((x > 1e-300) & (x < math.inf)), "log", x)


def _sine(name: str, x: Val, half_turns: float) -> Val:
    """sin(x + half_turns * pi)."""
    shifted = x.k.fma(x, 1 / math.pi, half_turns) + DOUBLE_SHIFTER
    rest = _reduced(x, (shifted - DOUBLE_SHIFTER - half_turns) * 2, _HALF_PI)
    series = polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 12)])
    sine = x.k.intrinsic("copysign", x.k.fma(rest * rest * rest, series, rest), rest)
    result = (_words(sine) ^ (_words(shifted) << 63)).bits_as(x.type)
    return unless_rare(result, (_size(x) > _MAX_ANGLE) | (_size(rest) < 1e-9), name, x)


def sin(x: Val) -> Val:
    return _sine("sin", x, 0.0)


def cos(x: Val) -> Val:
    return _sine("cos", x, 0.5)


def sigmoid(x: Val) -> Val:
    return 1 / (exp(-x) + 1)


def fmod(x: Val, y: Val) -> Val:
    """Exact with a fused multiply-add. The system takes quotients that were rounded up."""
    k, size, divisor = x.k, _size(x), _size(y)
    quotient = k.intrinsic("trunc", size / divisor)
    rest = k.intrinsic("fma", -quotient, divisor, size)
    is_usual = (quotient < 2.0**52) & (rest >= 0) & (divisor < math.inf)
    return unless_rare(k.intrinsic("copysign", rest, x), ~is_usual, "fmod", x, y)


FUNCTIONS: dict[str, Callable[..., Val]] = {
    each.__name__: each for each in (exp, tanh, log, sin, cos, sigmoid, fmod)
}
