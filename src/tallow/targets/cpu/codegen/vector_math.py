"""Elementary functions on float32 vectors, each within a few units in the last place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tallow.targets.cpu.codegen.builder import F32, F64, I32, I64, Type, Val

# Coefficients run from the constant term up. Each set is a minimax or least-squares fit for relative error.
_EXP = (1.0, 1.0, 0.49999988, 0.16666518, 0.041669533, 0.0083689215, 0.0013751409)  # On +-log(2)/2.
_EXP2 = (1.0, 0.69314698, 0.24022242, 0.055507337, 0.0096715126, 0.0013264727)  # On +-1/2.
_ERF = (  # x P(x^2) / Q(x^2), up to the limit where the function rounds to 1.
    3.9,
    (1.1283791, 0.18966796, 0.052668232, 0.003738395, 0.00028506343, 2.066466e-06),
    (1.0, 0.50142163, 0.11381943, 0.014914375, 0.0011573883, 3.827001e-05),
)
_ERF_LIMIT = 3.87  # Of its pieces.
_TANH = (
    9.0,
    (1.0, 0.13381024, 0.0034955859, 2.0609046e-05, 1.3354617e-08),
    (1.0, 0.4671434, 0.025876973, 0.00032856312, 7.776539e-07),
)
_ATAN = (
    1.0,
    -0.33333153,
    0.19993773,
    -0.14211054,
    0.10666,
    -0.07552204,
    0.043211732,
    -0.016367843,
    0.0029206697,
)
# log(2) in two parts; the first has so few bits that its product with an exponent is exact.
_LOG2_HIGH = 355 / 512
_LOG2_LOW = math.log(2) - _LOG2_HIGH
# Likewise pi, in doubles. The last term is what the double nearest to pi lacks.
_PI_HIGH = round(math.pi * 2**28) / 2**28
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)
_MAX_ANGLE = 2.0**23
DOUBLE_SHIFTER = 1.5 * 2**52


def polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    total = x.k.lift(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = x.k.fma(total, x, coefficient)
    return total


def _split_exponent(x: Val) -> tuple[Val, Val]:
    """`rest` and `half_power`, where exp(x) is 2 * exp(rest) * half_power."""
    k = x.k
    x = k.min(89.0, k.max(-87.5, x))  # In this order NaN passes through.
    # Adding 1.5 * 2^23 rounds to a whole number and leaves it in the low bits. The 126 more make
    # those bits the exponent field of 2^(n - 1), which exists even for n = 128.
    shifter = 1.5 * 2**23 + 126
    shifted = k.fma(x, 1 / math.log(2), shifter)
    n = shifted - shifter
    rest = k.fma(n, -_LOG2_LOW, k.fma(n, -_LOG2_HIGH, x))
    return rest, (shifted.bits_as(I32.times(x.type.lanes)) << 23).bits_as(x.type)


def exp(x: Val) -> Val:
    """Results below 2e-38 are zero."""
    rest, half_power = _split_exponent(x)
    return polynomial(rest, [2 * coefficient for coefficient in _EXP]) * half_power


def exp_of_negative(x: Val) -> Val:
    """For x <= 0, in two thirds of the multiplications. It errs by 2e-7 of exp(0), as suits a softmax."""
    k, shifter = x.k, 1.5 * 2**23 + 127
    x = k.max(-88.0, x)
    shifted = k.fma(x, 1 / math.log(2), shifter)
    rest = k.fma(x, 1 / math.log(2), shifter - shifted)
    return polynomial(rest, _EXP2) * (shifted.bits_as(I32.times(x.type.lanes)) << 23).bits_as(x.type)


def expm1(x: Val) -> Val:
    rest, half_power = _split_exponent(x)
    small = x.k.fma(rest * rest, polynomial(rest, [1 / math.factorial(n) for n in range(2, 8)]), rest)
    return x.k.fma(half_power, small, half_power - 0.5) * 2


def _split_mantissa(x: Val) -> tuple[Val, Val]:
    """The exponent, and a mantissa from sqrt(1/2) to sqrt(2)."""
    root_half = 0x3F3504F3
    moved = x.bits_as(I32.times(x.type.lanes)) - root_half
    return (moved >> 23).to(F32), ((moved & 0x7FFFFF) + root_half).bits_as(x.type)


def log(x: Val) -> Val:
    k = x.k
    exponent, mantissa = _split_mantissa(x)
    s = (mantissa - 1) / (mantissa + 1)
    series = s * polynomial(s * s, [2 / n for n in (1, 3, 5, 7, 9)])
    result = k.fma(exponent, _LOG2_HIGH, k.fma(exponent, _LOG2_LOW, series))
    result = k.select(x < math.inf, result, x)
    return k.select(x.equals(0), -math.inf, k.select(x < 0, math.nan, result))


def log1p(x: Val) -> Val:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + x.k.select(lost.equals(lost), lost, 0.0)


def sigmoid(x: Val) -> Val:
    return 1 / (exp(-x) + 1)


def _saturating(x: Val, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Val:
    k, square = x.k, x * x
    inside = x * polynomial(square, numerator) / polynomial(square, denominator)
    inside = k.min(1.0, k.max(-1.0, inside))
    return k.select(square > limit * limit, k.intrinsic("copysign", k.lift(1.0, x.type), x), inside)


@functools.cache
def _erf_pieces() -> np.ndarray:
    """[power, n]: polynomials of `x - n / 4`. They start at exactly 0, and end at exactly 1."""
    nodes = np.cos(np.pi * (np.arange(6) + 0.5) / 6) / 8
    pieces = np.empty((6, 16))
    for n, points in enumerate([np.linspace(0, 1 / 8, 6), *[nodes] * 15]):
        values = [math.erf(n / 4 + point) for point in points]
        pieces[:, n] = np.linalg.solve(np.vander(points, increasing=True), values)
    pieces[0, 0], pieces[0, 15] = 0, pieces[0, 15] + math.erfc(_ERF_LIMIT)
    return pieces


def erf(x: Val) -> Val:
    """AVX-512 looks up coefficients in registers, which takes half the multiplications and no division."""
    k, words = x.k, I32.times(x.type.lanes)
    if not (k.has_avx512 and x.type.lanes == 16):
        return _saturating(x, *_ERF)
    size, shifter = k.min(_ERF_LIMIT, k.intrinsic("fabs", x)), 1.5 * 2**21  # Adding it rounds to a quarter.
    piece = size + shifter
    rest, total = size - (piece - shifter), k.lift(0, x.type)
    for step, table in enumerate(_erf_pieces()[::-1]):
        look_up = "llvm.x86.avx512.permvar.sf.512"
        coefficient = k.call(look_up, x.type, k.vector(table.tolist(), F32), piece.bits_as(words))
        total = k.fma(total, rest, coefficient) if step else coefficient
    return k.intrinsic("copysign", total, x)


@functools.cache
def _gelu_pieces() -> np.ndarray:
    """[power, n]: `erf(x / sqrt(2)) / 2` in polynomials of `x - n / 4`. The last ones are exactly a half."""
    nodes = np.cos(np.pi * (np.arange(5) + 0.5) / 5) / 8
    values = [[math.erf((n / 4 + node) / math.sqrt(2)) / 2 for n in range(32)] for node in nodes]
    pieces = np.linalg.solve(np.vander(nodes, increasing=True), values)
    pieces[:, 23:] = np.array([0.5, 0, 0, 0, 0])[:, None]
    return pieces


def gelu(x: Val) -> Val:
    """As `x / 2 + |x| erf(|x| / sqrt(2)) / 2`, which has no sign to restore and no argument to scale."""
    k, half = x.k, x * 0.5
    if not (k.has_avx512 and x.type.lanes == 16):
        square = x * x
        above, below = ([term / 2**n for n, term in enumerate(terms)] for terms in _ERF[1:])
        even = (
            square * polynomial(square, [term / math.sqrt(8) for term in above]) / polynomial(square, below)
        )
        # Past its limit the fraction is too large, or NaN.
        return half + k.min(even, k.intrinsic("fabs", half))
    size = k.intrinsic("fabs", x)
    piece = (k.min(7.0, size) + 1.5 * 2**21).bits_as(I32.times(16))
    to_quarters, every_lane, as_set = k.lift(0x28, I32), k.lift(-1, Type("u", 16)), k.lift(4, I32)
    rest = total = k.call(
        "llvm.x86.avx512.mask.reduce.ps.512", x.type, size, to_quarters, size, every_lane, as_set
    )
    for step, table in enumerate(_gelu_pieces()[::-1].tolist()):
        low, high = k.vector(table[:16], F32), k.vector(table[16:], F32)
        coefficient = k.call("llvm.x86.avx512.vpermi2var.ps.512", x.type, low, piece, high)
        total = k.fma(total, rest, coefficient) if step else coefficient
    return k.fma(size, total, half)


def tanh(x: Val) -> Val:
    return _saturating(x, *_TANH)


def from_system(name: str, *arguments: Val) -> Val:
    """The C maths library's function in double precision, lane by lane."""
    k, type_ = arguments[0].k, arguments[0].type
    with k.loop(0, type_.lanes, 1, [arguments[0]]) as lane:
        value = k.call(name, F64, *(argument[lane.index].to(F64) for argument in arguments)).to(type_.element)
        lane.carried = [k.emit(type_, f"insertelement {lane.carried[0]}, {value}, {lane.index}")]
    return lane.carried[0]


def unless_rare(result: Val, is_rare: Val, name: str, *arguments: Val) -> Val:
    """`result`, with the system's function in the lanes that it does not cover."""
    k = result.k
    with k.when(is_rare.bits_as(Type("u", is_rare.type.lanes)).differs(0), [result]) as branch:
        branch.carried = [k.select(is_rare, from_system(name, *arguments), result)]
    return branch.carried[0]


def _sine(x: Val, half_turns: float) -> Val:
    """sin(x + half_turns * pi), in doubles."""
    k, x = x.k, x.to(F64)
    shifted = k.fma(x, 1 / math.pi, half_turns) + DOUBLE_SHIFTER
    n = shifted - DOUBLE_SHIFTER - half_turns
    rest = k.fma(n, -_PI_LOW, k.fma(n, -_PI_HIGH, x))
    sine = rest * polynomial(rest * rest, [(-1) ** i / math.factorial(2 * i + 1) for i in range(7)])
    bits = I64.times(x.type.lanes)
    return (sine.bits_as(bits) ^ (shifted.bits_as(bits) << 63)).bits_as(x.type)


def _periodic(name: str, x: Val, result: Val) -> Val:
    return unless_rare(result.to(F32), x.k.intrinsic("fabs", x) > _MAX_ANGLE, name, x)


def sin(x: Val) -> Val:
    return _periodic("sin", x, _sine(x, 0.0))


def cos(x: Val) -> Val:
    return _periodic("cos", x, _sine(x, 0.5))


def tan(x: Val) -> Val:
    return _periodic("tan", x, _sine(x, 0.0) / _sine(x, 0.5))


def _odd(x: Val, of_size: Callable[[Val], Val]) -> Val:
    return x.k.intrinsic("copysign", of_size(x.k.intrinsic("fabs", x)), x)


def _angle(opposite: Val, adjacent: Val) -> Val:
    """In a right triangle."""
    k, is_steep = opposite.k, opposite > adjacent
    ratio = k.select(is_steep, adjacent, opposite) / k.select(is_steep, opposite, adjacent)
    angle = ratio * polynomial(ratio * ratio, _ATAN)
    return k.select(is_steep, math.pi / 2 - angle, angle)


def atan(x: Val) -> Val:
    return _odd(x, lambda size: _angle(size, x.k.lift(1.0, x.type)))


def asin(x: Val) -> Val:
    return _odd(x, lambda size: _angle(size, x.k.intrinsic("sqrt", (1 - size) * (1 + size))))


def acos(x: Val) -> Val:
    return _angle(x.k.intrinsic("sqrt", 1 - x), x.k.intrinsic("sqrt", 1 + x)) * 2


def atanh(x: Val) -> Val:
    return _odd(x, lambda size: log1p((size + size) / (1 - size)) * 0.5)


def sinh(x: Val) -> Val:
    def of_size(size: Val) -> Val:
        grown = expm1(size)
        return (grown + grown / (grown + 1)) * 0.5

    return unless_rare(_odd(x, of_size), x * x > 88.0**2, "sinh", x)


def cosh(x: Val) -> Val:
    grown = exp(x.k.intrinsic("fabs", x))
    return unless_rare((grown + 1 / grown) * 0.5, x * x > 88.0**2, "cosh", x)


def asinh(x: Val) -> Val:
    result = _odd(x, lambda size: log1p(size + x * x / (x.k.intrinsic("sqrt", x * x + 1) + 1)))
    return unless_rare(result, x * x > 1e36, "asinh", x)


def acosh(x: Val) -> Val:
    result = log1p(x - 1 + x.k.intrinsic("sqrt", x - 1) * x.k.intrinsic("sqrt", x + 1))
    return unless_rare(result, x > 1e36, "acosh", x)


def pow(x: Val, y: Val) -> Val:
    """In doubles, since the exponent multiplies the logarithm's error. Exact powers come out exact."""
    k, words = x.k, I32.times(x.type.lanes)
    size, size_of_y = k.intrinsic("fabs", x), k.intrinsic("fabs", y)
    exponent, mantissa = (part.to(F64) for part in _split_mantissa(size))
    s = (mantissa - 1) / (mantissa + 1)
    log2 = k.fma(s, polynomial(s * s, [2 / math.log(2) / n for n in range(1, 15, 2)]), exponent)
    product = k.min(200.0, k.max(-200.0, log2 * y.to(F64)))
    shifted = product + (DOUBLE_SHIFTER + 1023)
    rest = product - (shifted - (DOUBLE_SHIFTER + 1023))
    power = (shifted.bits_as(I64.times(x.type.lanes)) << 52).bits_as(shifted.type)
    result = (polynomial(rest, [math.log(2) ** n / math.factorial(n) for n in range(10)]) * power).to(F32)
    result = k.select(size.equals(0), k.select(y < 0, math.inf, y.equals(0).to(F32)), result)
    whole = y.to(I32)
    is_whole = whole.to(F32).equals(y)
    sign = k.select(is_whole, x.bits_as(words) & (whole << 31), 0)
    result = k.select((x < 0) & ~is_whole, math.nan, (result.bits_as(words) | sign).bits_as(x.type))
    return unless_rare(result, ~((size < math.inf) & (size_of_y < 2.0**30)), "pow", x, y)


def fmod(x: Val, y: Val) -> Val:
    """In doubles, where every step is exact unless the quotient is huge."""
    k, wide, divisor = x.k, x.to(F64), y.to(F64)
    quotient = k.intrinsic("trunc", wide / divisor)
    result = k.intrinsic("copysign", (wide - quotient * divisor).to(F32), x)
    is_usual = (k.intrinsic("fabs", quotient) < 2.0**26) & (k.intrinsic("fabs", y) < math.inf)
    return unless_rare(result, ~is_usual, "fmod", x, y)


_OWN: list[Callable[..., Val]] = [exp, expm1, log, log1p, pow, sigmoid, erf, sin, cos, tan, asin, acos, atan]
FUNCTIONS = {
    function.__name__: function for function in (*_OWN, gelu, sinh, cosh, tanh, asinh, acosh, atanh, fmod)
}
