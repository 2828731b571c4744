import itertools

import ml_dtypes
import numpy as np
import pytest
from kernel_checks import Check, every_isa, images, inside

import tallow
from tallow.ir.formula import scalar, where
from tallow.ir.guards import SizeFacts
from tallow.ir.scalar_ops import SCALAR_OPS
from tallow.ir.types import TensorType
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose.slicing import flip, pad
from tallow.ops.interpreter import interpret
from tallow.ops.movement import Gather, Repeat
from tallow.ops.quantized import to_byte
from tallow.runtime.graph_runner import GraphRunner

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", ml_dtypes.bfloat16, "float32", "float64"]
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 2, -3, 100, -100, 3e4, np.inf, -np.inf, np.nan]


def both(build, *arrays, isa=None):
    """Pairs of a kernel's result and the reference's."""
    g = GraphBuilder(SizeFacts())
    graph = g.finish(
        build(g, *(g.input(f"x{i}", TensorType(x.dtype, x.shape)) for i, x in enumerate(arrays)))
    )
    with tallow.profile() as profile:
        results = GraphRunner(graph, threads=1, isa=isa, guard_pages="after").run(*arrays)
    is_native = not any(step.on_host for step in profile.steps)
    assert is_native or (isa == "generic" and any(x.dtype == np.float16 for x in (*arrays, *results)))
    return list(zip(results, interpret(graph, arrays), strict=True))


def applying(*names):
    return lambda g, *xs: [g.pointwise(lambda *terms, name=name: scalar(name, *terms), *xs) for name in names]


def edges(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind not in "iub":
        return np.array(SPECIAL, dtype)
    if dtype.kind == "b":
        return np.array([False, True, True])
    limits, small = np.iinfo(dtype), [0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 100, -1, -2, -7]
    return np.array([n for n in small if n >= limits.min] + [limits.min, limits.max, limits.max - 1], dtype)


def every_pair(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def assert_equal(names, pairs):
    for name, (actual, expected) in zip(names, pairs, strict=True):
        assert actual.dtype == expected.dtype
        if actual.dtype.kind not in "iub":
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_array_equal(actual, expected, str(name))


def assert_within(units, name, actual, *arguments):
    """In units of the last place, against double precision. What is subnormal may be zero."""
    with np.errstate(all="ignore"):
        exact = SCALAR_OPS[name](*(x.astype(np.float64) for x in arguments))
        rounded = exact.astype(np.float32)
        close = np.abs(actual - exact) <= np.maximum(units * np.spacing(np.abs(rounded)), 3e-38)
    wrong = ~(close | (actual == rounded) | (np.isnan(actual) & np.isnan(exact)))
    assert not wrong.any(), (name, [x[wrong][:4] for x in arguments], actual[wrong][:4], exact[wrong][:4])


@every_isa
def test_elementary_functions_over_the_whole_range(isa):
    units = {"exp": 3, "expm1": 3, "log": 3, "log1p": 4, "sigmoid": 4, "erf": 7, "tanh": 7, "sqrt": 0.51}
    units |= {"sin": 0.6, "cos": 0.6, "tan": 0.6}
    units |= dict.fromkeys(["asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"], 5)
    magnitudes = np.arange(0x00800000, 0x7F800000, 100_003, np.int32).view(np.float32)
    near_zeros = np.pi / 2 * np.arange(1, 5_000_000, 1001)
    parts = [magnitudes, -magnitudes, np.linspace(-10, 10, 20_001), np.linspace(-90, 90, 5001), near_zeros]
    x = np.concatenate([*parts, SPECIAL]).astype(np.float32)
    for (name, allowed), (actual, _) in zip(units.items(), both(applying(*units), x, isa=isa), strict=True):
        assert_within(allowed, name, actual, x)


@every_isa
def test_erf_is_exact_at_zero_and_far_from_it(isa):
    x = np.float32([0, 4, 10, 1e30, -4, -1e30])  # Or GELU would not vanish for large negative numbers.
    ((actual, _),) = both(applying("erf"), x, isa=isa)
    np.testing.assert_array_equal(actual, np.sign(x))


@every_isa
def test_gelu_errs_by_little_of_its_argument_and_is_exact_far_from_zero(isa):
    magnitudes = np.geomspace(1e-30, 3e38, 20_001)
    x = np.concatenate([np.linspace(-8, 8, 50_001), magnitudes, -magnitudes, SPECIAL]).astype(np.float32)
    ((actual, expected),) = both(applying("gelu"), x, isa=isa)
    near = np.abs(x) < 6
    assert (np.abs(actual[near] - expected[near]) <= 3e-7 * np.abs(x[near])).all()
    np.testing.assert_array_equal(actual[~near], np.where(x == -np.inf, np.nan, np.maximum(x, 0))[~near])


@every_isa
def test_powers(isa):
    rng = np.random.default_rng(0)
    bases, exponents = every_pair(np.array([*SPECIAL, 1e30, -1e-30, 1 + 2**-23, 2**24 + 2, -(2**31), 5, 10]))
    x = np.concatenate([bases, np.exp(rng.normal(0, 4, 20_000))]).astype(np.float32)
    y = np.concatenate([exponents, rng.normal(0, 6, 20_000)]).astype(np.float32)
    ((actual, _),) = both(applying("pow"), x, y, isa=isa)
    assert_within(0.6, "pow", actual, x, y)
    assert np.signbit(actual[(x == 0) & np.signbit(x) & (y == -3)]).all()
    ((actual, _),) = both(applying("pow"), *every_pair(np.arange(9, dtype=np.float32)), isa=isa)
    assert actual.tolist() == [a**b for a in range(9) for b in range(9)]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_at_its_edges(dtype):
    binary = ["add", "mul", "div", "mod", "fmod", "pow", "min", "lt", "xor", "shl", "shr"]
    assert_equal(binary, both(applying(*binary), *every_pair(edges(dtype))))
    assert_equal(["abs", "not"], both(applying("abs", "not"), edges(dtype)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_arithmetic_at_its_edges(dtype):
    binary, unary = ["sub", "mul", "div", "mod", "fmod", "min", "max", "le", "eq"], ["floor", "round", "neg"]
    assert_equal(binary, both(applying(*binary), *every_pair(edges(dtype))))
    assert_equal(unary, both(applying(*unary), edges(dtype)))


def test_logic():
    names = ["and", "or", "xor", "eq", "min", "max"]
    assert_equal(names, both(applying(*names), *every_pair(edges(bool))))


@pytest.mark.parametrize("source", [*INTEGERS, *FLOATS, "bool"])
def test_casts(source):
    x = edges(source)
    dtypes = list(map(np.dtype, ["bool", *FLOATS, "uint8", "int32", "int64"]))
    if x.dtype.kind not in "iub":  # Beyond an integer's range a cast is undefined.
        x = np.concatenate([x, np.linspace(0.99, 1.03, 257).astype(x.dtype)])
        inside_range = np.linspace(0, 200, 33).astype(x.dtype)
        assert_equal(dtypes[-3:], both(lambda g, x: [g.cast(x, each) for each in dtypes[-3:]], inside_range))
        dtypes = dtypes[:-3]
    assert_equal(dtypes, both(lambda g, x: [g.cast(x, each) for each in dtypes], x))


@every_isa
def test_a_chain_over_mixed_widths_at_every_tail(isa):
    def build(g, a, b, c):
        return [g.pointwise(lambda a, b, c: where(a, b.cast(c.dtype), c * 2) < 3, a, b, c)]

    rng = np.random.default_rng(0)
    for size in (2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33):
        arrays = rng.random(size) < 0.5, rng.integers(0, 7, size, np.int8), rng.random(size) * 3
        assert_equal([size], both(build, *arrays, isa=isa))


@every_isa
def test_broadcasting_along_each_axis(isa):
    def build(g, x, rows, columns):
        scale = constant(np.arange(19, dtype=np.float32).reshape(19, 1, 1))
        y = g.pointwise(lambda a, b, c, d: a * b + c - d, x, scale, rows, columns)
        return [y, g.pointwise(abs, inside(g, y))]

    Check(build, images(19), ("n", 1, "h", 1), (1, 1, 1, "w"), isa=isa).on_images()


@every_isa
def test_transposes_in_every_order(isa):
    def build(g, x):
        return [g.transpose(x, order) for order in itertools.permutations(range(3))]

    for shape in [("a", "b", "c"), ("a", 3, "c"), (2, "b", 2)]:
        check = Check(build, shape, isa=isa)
        for a, b, c in [(1, 1, 1), (0, 4, 2), (3, 17, 15), (16, 2, 32), (35, 5, 261)]:
            check.at(a=a, b=b, c=c)


@every_isa
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_a_short_innermost_axis_is_woven(isa, channels):
    def build(g, planes, pixels):
        shift = constant(np.arange(channels, dtype=np.float32))
        return [
            g.transpose(planes, (0, 2, 1)),
            g.transpose(g.pointwise(lambda a, b: a * b, pixels, shift), (0, 2, 1)),
            g.pointwise(lambda a, b: (a < b).cast(np.dtype("u1")), pixels, g.transpose(planes, (0, 2, 1))),
            g.apply(Repeat((1, 1, channels)), planes),
        ]

    check = Check(build, ("n", channels, "w"), ("n", "w", channels), isa=isa)
    for width in [*range(19), 33, 301]:
        check.at(n=1 + width % 3, w=width)


@every_isa
def test_gathering_along_the_last_axis_checks_every_index(isa):
    def build(g, x, indices):
        return [g.apply(Gather(1), x, indices)]

    x = np.arange(3 * 50, dtype=np.float32).reshape(3, 50)
    indices = np.r_[5:0:-1, 0:50, -50:0, 49, 49, -1, 0:50:3]
    assert_equal([isa], both(build, x, indices, isa=isa))
    for wrong in (np.r_[35:51], np.r_[-51:-35], np.r_[0:20, 2**40, 0:20], np.r_[0:16, 50]):
        with pytest.raises(tallow.InputError, match="out of range"):
            both(build, x, np.resize(wrong, len(indices)), isa=isa)


@pytest.mark.parametrize("dtype", ["bool", "int16", ml_dtypes.bfloat16, "float32", "int64"])
def test_movement_of_every_width(dtype):
    def build(g, x, indices):
        return [
            g.transpose(x, (2, 0, 1)),
            g.transpose(g.concat([x] * 4, 1), (0, 2, 1)),
            flip(g, x, 2),
            g.slice(x, 2, 1, 12, 3),
            g.concat([x, g.slice(x, 1, 2, 1), x], 1),
            pad(g, x, [0, 1, 2], [1, 0, 3]),
            g.expand(g.slice(x, 2, 4, 1), (3, 5, 70)),
            g.reshape(g.transpose(x, (1, 0, 2)), (15, 37)),
            g.apply(Repeat((1, 2, 3)), x),
            g.apply(Gather(1), x, indices),
            g.apply(Gather(2), x, indices),
        ]

    x = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 200, (3, 5, 37)).astype(dtype)
    assert_equal(range(11), both(build, x, np.array([[4, -5], [0, -1]])))


@every_isa
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int16"])
def test_narrow_integers_fill_whole_registers(isa, dtype):
    random = np.random.default_rng(0)
    for columns in 31, 64, 65, 203:
        a, b = random.integers(-99, 99, (2, 3, columns)).clip(0 if dtype == "bool" else -99).astype(dtype)

        def build(g, a, b, c):
            y = g.pointwise(lambda a, b, c: where(a.equals(c), b, scalar("xor", a, b)), a, b, c)
            return [g.concat([y, a], 1)]

        ((actual, _),) = both(build, a, b, a[:, :1].copy(), isa=isa)
        np.testing.assert_array_equal(actual, np.hstack([np.where(a == a[:, :1], b, a ^ b), a]), strict=True)


@every_isa
@pytest.mark.parametrize("dtype, zeros", [("uint8", [0, 131, 255]), ("int8", [-128, 3, 127])])
def test_floats_are_rounded_to_bytes_four_vectors_at_a_time(isa, dtype, zeros):
    numbers = np.float32([*SPECIAL, 3e9, -3e9, 7e4, -7e4, *np.arange(-260, 260, 0.5)])
    zero, limits = np.array(zeros, dtype)[:, None], np.iinfo(dtype)
    for columns in 63, 64, len(numbers):
        x = np.stack([np.roll(numbers, 7 * row)[:columns] for row in range(3)])
        ((actual, _),) = both(lambda g, x, zero: [g.pointwise(to_byte, x, zero)], x, zero, isa=isa)
        wanted = np.nan_to_num(np.rint(x) + zero, nan=limits.min).clip(limits.min, limits.max)
        np.testing.assert_array_equal(actual, wanted.astype(dtype), strict=True)
