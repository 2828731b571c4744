"""Every scalar operation, on the values where WGSL's own functions are undefined or coarse."""

import itertools

import numpy as np
import pytest

from tallow.ir.formula import Formula, scalar, where
from tallow.ir.scalar_ops import COMPARISONS, SCALAR_OPS
from tallow.targets.gpu.codegen import formulas
from tallow.targets.gpu.codegen.builder import Builder
from tallow.targets.gpu.codegen.types import F32, STORED
from tallow.targets.wgpu import wgsl
from targets.gpu.checks import Check

BINARY = {
    "add",
    "sub",
    "mul",
    "min",
    "max",
    "div",
    "fmod",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "shl",
    "shr",
    *COMPARISONS,
}
BITWISE = {"and", "or", "xor", "not", "shl", "shr"}
SIZES = [
    0,
    1e-30,
    1e-6,
    0.1,
    0.3125,
    0.5,
    0.9999,
    1,
    1.0001,
    1.5,
    2,
    2.5,
    3,
    6,
    7,
    22,
    64.5,
    80,
    89,
    355,
    1e4,
    1e10,
    3e37,
]
EDGES = np.array([*SIZES, *(-np.array(SIZES)), np.inf, -np.inf, np.nan], np.float32)


def together(names, dtype, **tolerance):
    """One shader that takes the operation's number as an input, since each pipeline costs time."""

    def chosen(which, a, b):
        results = [scalar(name, *(a, b)[: 1 + (name in BINARY)]).cast(a.dtype) for name in names]
        for number, result in enumerate(results[1:], 1):
            results[0] = where(which.equals(number), result, results[0])
        return results[0]

    check = Check(
        lambda g, *x: g.pointwise(chosen, *x),
        ("n",),
        ("n",),
        ("n",),
        dtypes=["i4", dtype, dtype],
        **tolerance,
    )

    def run(a, b):
        for number, name in enumerate(names):
            try:
                check.on(np.full(len(a), number, np.int32), a, b)
            except AssertionError as error:
                raise AssertionError(f"{name} of {dtype}") from error

    return run


def pairs(values):
    return [np.array(side, values.dtype) for side in zip(*itertools.product(values, repeat=2), strict=True)]


def test_float_functions_are_accurate_everywhere():
    rng = np.random.default_rng(0)
    spread = rng.standard_normal(3000) * 10 ** rng.uniform(-4, 2, 3000)
    x = np.concatenate([EDGES, spread, rng.uniform(-1.2, 1.2, 1000)], dtype=np.float32)
    names = sorted(set(SCALAR_OPS) - BINARY - BITWISE - {"where", "gelu"})
    together(names, "f4", rtol=1.5e-6, atol=1e-37)(x, x)
    together(["gelu"], "f4", rtol=1.5e-6, atol=5e-7)(x, x)  # Below zero it is a difference.


def test_float_operators():
    a, b = pairs(EDGES)
    together(["add", "sub", "mul", "min", "max", "fmod", "mod", *sorted(COMPARISONS)], "f4", atol=2e-38)(a, b)
    together(["div", "pow"], "f4", rtol=2e-5, atol=2e-38)(a, b)


def test_whole_quotients_and_powers_are_exact():
    a, b = pairs(np.arange(-7, 8, dtype=np.float32))
    Check(
        lambda g, a, b: g.pointwise(lambda a, b: scalar("pow", a * b / b, abs(b)), a, b), ("n",), ("n",)
    ).on(a, b)


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        return np.array([0, -0.4, 0.6, 1, 2.5, 1e-7, 6e-5, 100.7, 127], dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    wanted = [
        low,
        low + 1,
        -(2**32),
        -7,
        -1,
        0,
        1,
        2,
        7,
        8,
        31,
        32,
        33,
        100,
        2**31,
        2**40 + 2**16 + 1,
        high - 1,
        high,
    ]
    return np.array([n for n in wanted if low <= n <= high], dtype)


@pytest.mark.parametrize("name", ["int32", "uint32", "int64", "int8", "uint16", "bool"])
def test_integer_operators(name):
    dtype = np.dtype(name)
    names = [op for op in SCALAR_OPS if op != "where" and formulas.is_supported(op, dtype)]
    assert len(names) >= 11
    together(names, dtype)(*pairs(edges(dtype)))


@pytest.mark.parametrize("source", ["float32", "int64", "int8", "uint32"])
def test_casts(source):
    def round_trips(which, x):
        result = x.constant(0)
        for number, dtype in enumerate(STORED):
            result = where(which.equals(number), x.cast(dtype).cast(x.dtype), result)
        return result

    check = Check(lambda g, *x: g.pointwise(round_trips, *x), ("n",), ("n",), dtypes=["i4", source])
    values = edges(np.dtype(source))
    for number, dtype in enumerate(STORED):
        # A float beyond an integer's range has no defined cast to it.
        fits = np.abs(values.astype(float)) < np.finfo(dtype).max ** 0.5 if dtype.kind == "f" else slice(None)
        check.on(np.full(len(values[fits]), number, np.int32), values[fits])


def test_float16_rounds_as_numpy_does():
    rng = np.random.default_rng(0)
    ties = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)[::7] * np.float32(
        1 + 2**-11
    )
    x = np.concatenate(
        [EDGES, ties, [65504, 65519.9, 65520], rng.standard_normal(999) * 1e-6], dtype=np.float32
    )
    Check(lambda g, x: g.cast(x, np.dtype("f2")), ("n",)).on(x)


def test_narrow_types_keep_their_values_in_and_out():
    for dtype in STORED:
        Check(lambda g, x: g.concat([x, x], 0), ("n",), dtypes=[dtype]).on(edges(dtype))


def test_no_constant_in_a_shader_is_infinite():
    """WGSL makes that an error, which some compilers let pass."""
    k = Builder("sum")
    formulas.as_function(Formula.trace(lambda x: x + np.inf, [np.dtype("f4")]))(k.lift(1, F32))
    assert "from_bits(0x7f800000u)" in wgsl.render(k.finish().program)
