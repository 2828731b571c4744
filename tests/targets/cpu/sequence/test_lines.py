"""Reductions, softmax, normalisation and lookups."""

import itertools

import numpy as np
import pytest
from kernel_checks import every_isa

import tallow
from tallow.ops.builder import constant
from tallow.ops.compose.norms import layer_norm
from tallow.ops.linear import Resample
from tallow.ops.movement import Gather
from tallow.ops.reductions import ArgReduce, Normalize, Reduce, Softmax
from targets.cpu.sequence.checks import TypedCheck, noise

SHAPES = [(1, 1, 1), (2, 17, 3), (3, 2, 33), (16, 16, 16), (2, 1100, 5), (1, 3, 1031)]
EMPTY = [(0, 3, 2), (3, 0, 2), (3, 2, 0)]


def sweep(build, dtype="f4", shapes=SHAPES + EMPTY, **options):
    check = TypedCheck(build, (dtype, "a", "b", "c"), **options)
    for a, b, c in shapes:
        check.at(a=a, b=b, c=c)
    return check


@every_isa
def test_float_lines_along_and_across_memory(isa):
    def build(g, x):
        ops = [Reduce("mean", (2,)), Reduce("sum", (1,)), Reduce("max", (1,)), Reduce("min", (2,))]
        norms = [layer_norm(g, x, [2], x, None, 1e-2), layer_norm(g, x, [1], None, x, 1e-2, centered=False)]
        return [g.apply(op, x) for op in (*ops, Softmax(1), Softmax(2, log=True))] + norms

    sweep(build, tolerance=3e-6, isa=isa)


@every_isa
def test_short_rows_are_normalised_in_groups(isa):
    def build(g, x):
        rows = [g.slice(x, 2, 0, length) for length in (13, 32, 67)]
        views = [rows[0], g.slice(rows[1], 1, 1, x.shape[1] - 1), rows[2]]
        return [layer_norm(g, y, [2], y, None, 1e-12, centered=i != 1) for i, y in enumerate(views)]

    check = TypedCheck(build, ("f4", "a", "b", 67), tolerance=3e-6, isa=isa)
    for a, b in [(0, 3), (1, 1), (3, 8), (2, 9), (1, 23), (5, 301)]:
        check.at(a=a, b=b)
    # A row's neighbours bear on nothing, and a constant row gives zeros.
    x = noise(1, 9, 67)
    x[0, 2], x[0, 3, 5], x[0, 4] = 1234.567, np.nan, x[0, 0]
    y = check.on(x).run(x)[2][0]
    assert not y[2].any() and np.isnan(y[3]).all() and y[4].tobytes() == y[0].tobytes()


def test_every_choice_of_axes_on_views():
    def build(g, x):
        views = [
            x,
            g.transpose(x, (2, 0, 1)),
            g.slice(x, 2, 0, (x.shape[2] + 1) // 2, 2),
            g.expand(g.slice(x, 1, 0, 1), x.shape),
        ]
        choices = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]
        return [g.apply(Reduce("max", axes), view) for view in views for axes in choices]

    sweep(build, shapes=SHAPES[:4])


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "i8", "u8", "f8", "?"])
def test_other_dtypes(dtype):
    kinds = {"?": ["max", "min"], "f8": ["max", "sum"]}.get(dtype, ["min", "prod", "mean"])
    ops = [Reduce(kind, (1 + i % 2,)) for i, kind in enumerate(kinds)]
    sweep(lambda g, x: [g.apply(op, x) for op in ops], dtype, tolerance=1e-14)


@every_isa
def test_ties_nan_and_infinities(isa):
    ops = [
        ArgReduce("max", 2),
        ArgReduce("min", 1, last=True),
        Reduce("max", (1,)),
        Reduce("min", (2,)),
        Softmax(1),
    ]
    check = sweep(lambda g, x: [g.apply(op, x) for op in ops], shapes=SHAPES[:3], tolerance=1e-6, isa=isa)
    x = noise(5, 19, 21).round()
    x[0, 3, 20] = x[0, 3, 4] = x[0, 18, 4] = np.nan
    x[1], x[2, 5], x[3, 7, 7], x[4] = -np.inf, -np.inf, np.inf, x[4] * 1e30
    check.on(x)


def test_long_sums_and_large_means_lose_nothing():
    check = TypedCheck(lambda g, x: [g.apply(Reduce("sum", (1,)), x)], ("f4", 1, "n"), tolerance=1e-6)
    check.on(np.full((1, 3_000_001), 0.1, "f4"))
    check = TypedCheck(lambda g, x: layer_norm(g, x, [1], None, None, 1e-5), ("f4", 3, "n"), tolerance=2e-4)
    check.on(noise(3, 777) + 1000)


@pytest.mark.parametrize("dtype, index_dtype", [("f4", "i8"), ("u1", "i4"), ("i8", "i1")])
def test_gathers(dtype, index_dtype):
    def build(g, x, flat):
        square = g.reshape(flat, (flat.shape[0], 1))
        turned = g.transpose(x, (1, 2, 0))
        return [g.apply(Gather(axis), *pair) for axis in range(3) for pair in ((x, square), (turned, flat))]

    check = TypedCheck(build, (dtype, "a", "b", "c"), (index_dtype, "n"))
    for shape, count in [((3, 4, 67), 70), ((3, 3, 3), 1), ((5, 3, 16), 0)]:
        check.on(noise(*shape, dtype=dtype), (np.arange(count) % 6 - 3).astype(index_dtype))
    for index in (3, -4, np.iinfo(index_dtype).min):
        with pytest.raises(tallow.TallowError, match=f"index {index} is out of range"):
            check.run(noise(3, 3, 3, dtype=dtype), np.array([0, index], index_dtype))


def test_interpolation_clamps_its_positions():
    positions, weights = constant(np.arange(140).reshape(70, 2) % 23 - 3), constant(noise(70, 2))
    sweep(
        lambda g, x: [g.apply(Resample(axis), x, positions, weights) for axis in range(3)],
        shapes=SHAPES[:4],
        tolerance=1e-6,
    )


def test_all_of_no_booleans_is_a_true_of_one():
    check = TypedCheck(lambda g, x: g.apply(Reduce("min", (1,)), x), ("?", 2, "n"))
    (result,) = check.run(np.zeros((2, 0), bool))
    assert result.tobytes() == bytes([1, 1])


@every_isa
@pytest.mark.parametrize("axis", [0, 1])
def test_a_constant_line_normalises_to_zero(isa, axis):
    check = TypedCheck(lambda g, x: g.apply(Normalize((axis,), 1e-12), x), ("f4", "m", "n"), isa=isa)
    (result,) = check.run(np.full((300, 768), 0.3, np.float32))
    assert not result.any()
