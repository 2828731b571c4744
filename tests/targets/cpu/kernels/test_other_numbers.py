"""Integers and float64, and shapes that would leave vectors empty."""

import numpy as np
import pytest
from kernel_checks import best_isa, every_isa
from targets.cpu.sequence.checks import TypedCheck, noise

from tallow.ir.formula import scalar
from tallow.ops.builder import constant
from tallow.ops.compose.arithmetic import elementwise, matmul, reduce
from tallow.ops.movement import Gather
from tallow.ops.pairwise import Pairwise
from tallow.ops.reductions import ArgReduce, Softmax


@best_isa
@pytest.mark.parametrize(
    "dtype, rows", [("f8", "m"), ("i4", "m"), ("i8", 1), ("u1", "m"), ("f4", 1), ("f4", 3)]
)
def test_unpacked_matmul(dtype, rows, isa):
    def build(g, a, b, c):
        return elementwise(g, "add", matmul(g, a, b), c)

    types = (dtype, 2, rows, "k"), (dtype, 2, "k", "n"), (dtype, "n")
    check = TypedCheck(build, *types, tolerance=1e-14 if dtype == "f8" else 1e-6, isa=isa)
    for m, k, n in (1, 1, 1), (0, 3, 3), (3, 0, 5), (2, 3, 0), (7, 17, 67), (13, 263, 131), (6, 5, 1091):
        check.at(m=m, k=k, n=n)
    assert "unpacked matmul" in check.algorithms


@best_isa
@pytest.mark.parametrize("name", ["exp", "tanh", "log", "sin", "cos"])
def test_float64_functions_are_within_a_few_ulps(name, isa):
    special = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e-200, 709.7, -708.2, 1e308, 1, 1 + 2**-52, 1e6]
    parts = [noise(999, dtype="f8") * scale for scale in (1e-9, 0.1, 1, 10, 200, 1e5)]
    x = np.concatenate([special, np.arange(-99, 99) * np.pi / 2, *parts])
    x[(x < -708.3) & (x > -746)] = 0  # Subnormal results are flushed.
    (y,) = TypedCheck(lambda g, x: elementwise(g, name, x), ("f8", "n"), isa=isa).run(x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(y, expected := getattr(np, name)(x), rtol=7e-16)
    assert (np.signbit(y) == np.signbit(expected))[expected == 0].all()


@best_isa
@pytest.mark.parametrize(
    "op, dtype", [("fmod", "f4"), ("fmod", "f8"), ("div", "i4"), ("div", "u4"), ("mod", "i2"), ("pow", "i8")]
)
def test_division_and_powers_are_exact(op, dtype, isa):
    check = TypedCheck(
        lambda g, x, y: g.pointwise(lambda *xs: scalar(op, *xs), x, y), *[(dtype, "n")] * 2, isa=isa
    )
    x, y = check.inputs(n=2003)
    check.on(x, y).on(x, (y % 7).astype(dtype)).on(x * y, y).on(x * 999_999 if dtype == "f4" else x, y)


@best_isa
@pytest.mark.parametrize("length", [2, 3, 5, 11])
def test_short_lines_and_small_strides(length, isa):
    def build(g, x):
        column = elementwise(g, "neg", g.slice(x, 2, length - 1, 1))
        totals = reduce(g, "sum", x, [2]), reduce(g, "max", x, [0, 2]), reduce(g, "mean", x, [0, 2])
        turned = g.apply(Gather(1), g.reshape(x, (x.shape[1], 2, length)), constant([-1, 0] * 40))
        return *totals, turned, g.apply(ArgReduce("max", 2), x), g.apply(Softmax(2), x), column

    check = TypedCheck(build, ("f4", 2, "n", length), tolerance=1e-6, isa=isa)
    for n in 0, 1, 8, 16, 37, 1024:
        check.on(abs(noise(2, n, length)))


@every_isa
def test_float64_remainders_near_a_multiple(isa):
    y = np.concatenate([noise(500, dtype="f8"), [0.1, 0.1, np.inf, 0, 3, 1e-300, np.nan, 2, -2]])
    x = np.concatenate([y[:500] * np.arange(500) ** 3, [1, -0.3, 5, 5, np.inf, 1e300, 1, -4, -0.0]])
    check = TypedCheck(lambda g, x, y: elementwise(g, "fmod", x, y), *[("f8", "n")] * 2, isa=isa)
    with np.errstate(all="ignore"):
        (found,), expected = check.run(x, y), np.fmod(x, y)
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[expected == 0].all()


@every_isa
def test_distances_in_float32_keep_close_points_apart(isa):
    op = Pairwise("squared distance", wide=False)
    check = TypedCheck(lambda g, a, b: g.apply(op, a, b), ("f4", "m", "k"), ("f4", "k", "n"), isa=isa)
    for m, k, n in (1, 1, 1), (3, 0, 2), (0, 2, 2), (9, 32, 67), (17, 33, 131), (2, 3001, 64):
        a, b = noise(m, k) * 0.01 + 1000, noise(k, n) * 0.01 + 1000
        a[1:] *= 1.37
        exact = ((a[:, :, None].astype("f8") - b) ** 2).sum(1)
        np.testing.assert_allclose(check.run(a, b)[0], exact, rtol=4e-7)
