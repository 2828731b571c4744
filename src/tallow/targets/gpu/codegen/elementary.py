"""Functions of float32 with NumPy's meaning, for where a GPU's own are undefined or too coarse.

A shader compiler may assume that no float is NaN or infinite, so those are told by their bits, and are
only ever selected, never computed by an instruction outside its domain.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tallow.targets.gpu.codegen.builder import Operand, Val, device_function
from tallow.targets.gpu.codegen.types import F32, I32, U32

_INFINITY, _SIGN, _LEAST_NORMAL, _FRACTION = 0x7F800000, 0x80000000, 0x800000, 0x7FFFFF
# log(2) in two parts; the first has so few bits that its product with an exponent is exact.
_LOG2_HIGH = 355 / 512
_LOG2_LOW = math.log(2) - _LOG2_HIGH
_TWO_OVER_PI = (0, 0, 0xA2F9836E, 0x4E441529, 0xFC2757D1, 0xF534DDC0, 0xDB629599, 0x3C439041, 0xFE5163AB)


def magnitude_bits(x: Val) -> Val:
    return x.bits_as(U32) & (_SIGN - 1)


def is_negative(x: Val) -> Val:
    """By its sign bit."""
    return x.bits_as(U32) >= _SIGN


def is_zero(x: Val) -> Val:
    return magnitude_bits(x).equals(0)


def is_nan(x: Val) -> Val:
    return magnitude_bits(x) > _INFINITY


def is_finite(x: Val) -> Val:
    return magnitude_bits(x) < _INFINITY


def is_minus_infinity(x: Val) -> Val:
    return x.bits_as(U32).equals(_SIGN | _INFINITY)


def ordered(a: Val, b: Val) -> Val:
    return a.k.max(magnitude_bits(a), magnitude_bits(b)) <= _INFINITY


def _with_sign(size: Val, like: Val) -> Val:
    return (magnitude_bits(size) | (like.bits_as(U32) & _SIGN)).bits_as(F32)


def _keep_nan(x: Val, result: Val) -> Val:
    return x.k.select(is_nan(x), x, result)


def _rounded(x: Val) -> Val:
    return x.k.apply("round", x)


def _power_of_two(n: Val) -> Val:
    return ((n + 127) << 23).bits_as(F32)


def _polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    """From the constant term up."""
    total: Operand = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = x.k.fma(x, total, coefficient)
    return x.k.lift(total, F32)


def neg(x: Val) -> Val:
    return (x.bits_as(U32) ^ _SIGN).bits_as(F32)


@device_function
def minimum(a: Val, b: Val) -> Val:
    return a.k.select(ordered(a, b), a.k.select(b < a, b, a), math.nan)


@device_function
def maximum(a: Val, b: Val) -> Val:
    return a.k.select(ordered(a, b), a.k.select(b > a, b, a), math.nan)


@device_function
def divide(a: Val, b: Val) -> Val:
    """The hardware's error must not put 6 / 3 below 2, and its divisors end at 2^126."""
    k = a.k
    scale = k.select(magnitude_bits(b) > 0x7E000000, k.lift(0.125, F32), 1)
    quotient = (a * scale) / (b * scale)
    whole = _rounded(quotient)
    exact = (magnitude_bits(a) < 0x4B800000) & b.equals(_rounded(b)) & (whole * b).equals(a) & is_finite(b)
    return k.select(is_zero(b), a * _with_sign(k.lift(math.inf, F32), b), k.select(exact, whole, quotient))


@device_function
def fmod(a: Val, b: Val) -> Val:
    """Long division of the significands, since a rounded quotient loses the remainder."""
    k, top, bottom = a.k, magnitude_bits(a), magnitude_bits(b)
    divisor = (bottom & _FRACTION) | _LEAST_NORMAL
    rest = k.variable(((top & _FRACTION) | _LEAST_NORMAL) % divisor)
    left = k.variable(k.select(top < bottom, 0, (top >> 23) - (bottom >> 23)))
    with k.while_(lambda: left.value > 0):
        step = k.min(left.value, 8)
        rest.value = (rest.value << step) % divisor
        left.value -= step
    result = _with_sign(rest.value.to(F32) * 2.0**-23 * (bottom & _INFINITY).bits_as(F32), a)
    is_undefined = ~is_finite(a) | is_nan(b) | (bottom < _LEAST_NORMAL)
    return k.select(is_undefined, math.nan, k.select(top < bottom, a, result))


@device_function
def mod(a: Val, b: Val) -> Val:
    k, rest = a.k, fmod(a, b)
    return k.select(
        is_zero(rest), _with_sign(rest, b), k.select(is_negative(rest) ^ is_negative(b), rest + b, rest)
    )


@device_function
def sqrt(x: Val) -> Val:
    k = x.k
    return k.select(
        is_zero(x), x, k.select(is_negative(x), math.nan, k.select(is_finite(x), k.apply("sqrt", x), x))
    )


@device_function
def exp(x: Val) -> Val:
    k = x.k
    inside = k.min(k.max(x, -104), 89)
    n = _rounded(inside * (1 / math.log(2)))
    # The minimum changes no value, but keeps a compiler from adding the parts of log(2) up again.
    rest = k.fma(n, -_LOG2_LOW, k.min(k.fma(n, -_LOG2_HIGH, inside), 1))
    half = n.to(I32) >> 1
    result = k.apply("exp", rest) * _power_of_two(half) * _power_of_two(n.to(I32) - half)
    return _keep_nan(x, k.select(x > 88.722835, math.inf, result))


@device_function
def expm1(x: Val) -> Val:
    series = x.k.fma(x * x, _polynomial(x, [1 / math.factorial(n) for n in range(2, 9)]), x)
    return x.k.select(magnitude_bits(x) < 0x3F000000, series, exp(x) - 1)


def _log_series(s: Val) -> Val:
    """log((1 + s) / (1 - s)) for |s| up to 0.2."""
    return s.k.fma(s * (s * s), _polynomial(s * s, [2 / n for n in (3, 5, 7, 9)]), s * 2)


@device_function
def log(x: Val) -> Val:
    k, bits, root_half = x.k, x.bits_as(U32), 0x3F3504F3
    is_subnormal = bits < _LEAST_NORMAL
    moved = k.select(is_subnormal, bits.to(F32), x).bits_as(I32) - root_half
    n = ((moved >> 23) - k.select(is_subnormal, k.lift(149, I32), 0)).to(F32)
    mantissa = ((moved & _FRACTION) + root_half).bits_as(F32)  # From sqrt(1/2) to sqrt(2).
    result = k.fma(n, _LOG2_HIGH, k.fma(n, _LOG2_LOW, _log_series((mantissa - 1) / (mantissa + 1))))
    return k.select(
        is_zero(x), -math.inf, k.select(is_negative(x), math.nan, k.select(is_finite(x), result, x))
    )


@device_function
def log1p(x: Val) -> Val:
    return x.k.select(magnitude_bits(x) < 0x3EA00000, _log_series(x / (x + 2)), log(x + 1))


@device_function
def power(a: Val, b: Val) -> Val:
    """Small whole exponents are multiplied out, so that exact powers come out exact."""
    k = a.k
    is_whole = ~is_finite(b) | b.equals(_rounded(b))
    is_small = is_whole & (magnitude_bits(b) <= 0x42800000)  # 64.
    size, square = k.variable(1), k.variable(abs(a))
    left = k.variable(k.select(is_small, abs(b), 0).to(U32))
    with k.while_(lambda: left.value > 0):
        size.value = k.select((left.value & 1).equals(1), size.value * square.value, size.value)
        square.value *= square.value
        left.value >>= 1
    with k.when(is_small & is_negative(b)):
        size.value = divide(1, size.value)
    with k.when(~is_small & abs(a).differs(1)):
        size.value = exp(b * log(abs(a)))
    may_be_odd = is_whole & (magnitude_bits(b) < 0x4B800000)
    is_odd = (k.select(may_be_odd, b, 0).to(I32) & 1).equals(1)
    result = k.select(is_odd, _with_sign(size.value, a), size.value)
    result = k.select(~ordered(a, b) | (~is_whole & is_finite(a) & (a < 0)), math.nan, result)
    return k.select(is_zero(b) | a.bits_as(U32).equals(0x3F800000), 1, result)


@device_function
def tanh(x: Val) -> Val:
    k = x.k
    grown = expm1(k.min(abs(x), 10) * 2)
    return _keep_nan(x, _with_sign(k.select(abs(x) > 9.1, 1, k.min(grown / (grown + 2), 1)), x))


@device_function
def sigmoid(x: Val) -> Val:
    small = exp(-abs(x))
    return _keep_nan(x, x.k.select(x < 0, small, 1) / (small + 1))


@device_function
def erf(x: Val) -> Val:
    """Taylor's series below 1; above it, formula 7.1.26 of Abramowitz and Stegun."""
    k = x.k
    size = k.min(abs(x), 5)
    square = size * size
    near = _polynomial(square, [(-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(10)])
    t = 1 / k.fma(size, 0.3275911, 1)
    far = t * _polynomial(t, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429))
    result = k.select(size < 1, size * (2 / math.sqrt(math.pi)) * near, 1 - far * k.apply("exp", -square))
    return _keep_nan(x, _with_sign(result, x))


def gelu(x: Val) -> Val:
    return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)


@device_function
def _multiply_high(a: Val, b: Val) -> Val:
    first = (a >> 16) * (b & 0xFFFF) + (((a & 0xFFFF) * (b & 0xFFFF)) >> 16)
    second = (a & 0xFFFF) * (b >> 16) + (first & 0xFFFF)
    return (a >> 16) * (b >> 16) + (first >> 16) + (second >> 16)


@device_function
def _bits_of_two_over_pi(first: Val) -> Val:
    """32 bits, from the one that is `first` - 64 places after the point."""
    k, place, shift = first.k, first >> 5, first & 31
    high = low = k.lift(0)
    for index in range(1, len(_TWO_OVER_PI) - 1):
        high, low = (
            k.select(place.equals(index), _TWO_OVER_PI[index + more], old)
            for more, old in enumerate((high, low))
        )
    return (high << shift) | ((low >> 1) >> (31 - shift))


@device_function
def _sine(x: Val, quarter_turns: Val) -> Val:
    """sin(abs(x) + quarter_turns * pi / 2). Whole quarter turns are taken away in integers, at any size."""
    k, bits = x.k, magnitude_bits(x)
    rest, quadrant = k.variable(abs(x)), k.variable(quarter_turns)
    with k.when(is_finite(x) & (abs(x) > 0.78)):
        m, first = (bits & _FRACTION) | _LEAST_NORMAL, (bits >> 23) - 88
        upper, middle, lower = (_bits_of_two_over_pi(first + more) for more in (0, 32, 64))
        low = m * middle + _multiply_high(m, lower)
        turn = m * upper + _multiply_high(m, middle) + (low < m * middle).to(U32)
        nearest = (turn + (1 << 29)) >> 30
        left = (turn - (nearest << 30) + (low >> 31)).bits_as(I32).to(F32)
        rest.value = k.fma(low.bits_as(I32).to(F32), 2.0**-32, left) * (2 * math.pi / 2**32)
        quadrant.value += nearest
    r = rest.value
    sine = k.fma(
        r * (r * r), _polynomial(r * r, [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 5)]), r
    )
    cosine = _polynomial(r * r, [(-1) ** n / math.factorial(2 * n) for n in range(6)])
    size = k.select((quadrant.value & 1).equals(1), cosine, sine)
    return k.select(is_finite(x), k.select((quadrant.value & 2).equals(2), neg(size), size), math.nan)


def sin(x: Val) -> Val:
    return (_sine(x, x.k.lift(0)).bits_as(U32) ^ (x.bits_as(U32) & _SIGN)).bits_as(F32)


def cos(x: Val) -> Val:
    return _sine(x, x.k.lift(1))


def tan(x: Val) -> Val:
    return sin(x) / cos(x)


@device_function
def atan(x: Val) -> Val:
    k = x.k
    size = k.min(abs(x), 1e30)
    is_steep, is_flat = size > math.sqrt(2) + 1, size <= math.sqrt(2) - 1
    t = k.select(is_flat, size, k.select(is_steep, -1, size - 1) / k.select(is_steep, size, size + 1))
    base = k.select(is_flat, 0, k.select(is_steep, k.lift(math.pi / 2, F32), math.pi / 4))
    series = k.fma(t * (t * t), _polynomial(t * t, [(-1) ** n / (2 * n + 1) for n in range(1, 9)]), t)
    return _keep_nan(x, _with_sign(base + series, x))


def asin(x: Val) -> Val:
    return atan(divide(x, sqrt((1 - x) * (x + 1))))


def acos(x: Val) -> Val:
    return atan(sqrt(divide(1 - x, x + 1))) * 2


@device_function
def cosh(x: Val) -> Val:
    root = exp(abs(x) * 0.5)
    return root * 0.5 * root + exp(-abs(x)) * 0.5


def sinh(x: Val) -> Val:
    grown = expm1(abs(x))
    return _with_sign(
        x.k.select(magnitude_bits(x) < 0x41200000, (grown + grown / (grown + 1)) * 0.5, cosh(x)), x
    )


def asinh(x: Val) -> Val:
    k, size = x.k, abs(x)
    near = log1p(size + size * size / (k.apply("sqrt", size * size + 1) + 1))
    return _with_sign(k.select(magnitude_bits(x) > 0x46000000, log(size) + math.log(2), near), x)


def acosh(x: Val) -> Val:
    k, near = x.k, log1p(x - 1 + sqrt((x - 1) * (x + 1)))
    return k.select(is_nan(x) | (x < 1), math.nan, k.select(x > 8192, log(x) + math.log(2), near))


def atanh(x: Val) -> Val:
    return _with_sign(log1p(divide(abs(x) * 2, 1 - abs(x))) * 0.5, x)


@device_function
def to_half(x: Val) -> Val:
    """The nearest float16, ties to even."""
    k, bits = x.k, magnitude_bits(x)
    normal = ((bits + 0xFFF + ((bits >> 13) & 1)) & 0xFFFFE000).bits_as(F32)
    size = k.select(bits < 0x38800000, _rounded(abs(x) * 2.0**24) * 2.0**-24, normal)
    return _keep_nan(x, _with_sign(k.select(bits >= 0x477FF000, math.inf, size), x))


_SAME_NAME: list[Callable[..., Val]] = [neg, fmod, mod, sqrt, exp, expm1, log, log1p, tanh, sigmoid, erf]
_SAME_NAME += [gelu, sin, cos, tan, asin, acos, atan, sinh, cosh, asinh, acosh, atanh]
# By their names among the scalar ops.
FUNCTIONS = {function.__name__: function for function in _SAME_NAME}
FUNCTIONS |= {"min": minimum, "max": maximum, "div": divide, "pow": power}
