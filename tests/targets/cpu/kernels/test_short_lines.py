"""Reductions along lines that are shorter than a few vectors, or that lie a few side by side."""

import numpy as np
import pytest
from kernel_checks import best_isa, every_isa
from targets.cpu.sequence.checks import TypedCheck, noise

from tallow.ops.compose.arithmetic import reduce
from tallow.ops.reductions import ArgReduce, Softmax


@every_isa
def test_short_lines_of_any_length(isa):
    def build(g, x):
        lines = [reduce(g, "sum", x, [2]), reduce(g, "max", g.slice(x, 1, 1, x.shape[1] - 1), [2])]
        columns = g.concat([reduce(g, "mean", x, [2]), reduce(g, "min", x, [2])], 2)
        return *lines, columns, g.apply(ArgReduce("max", 2, last=True), x), g.apply(Softmax(2), x)

    check = TypedCheck(build, ("f4", 2, "n", "length"), tolerance=1e-6, isa=isa)
    for length in range(1, 35):
        x = noise(2, 15 + length * 5 % 23, length).round(1)
        x[0, 1, -1], x[0, 2, 0], x[1, -1] = np.nan, np.inf, -np.inf
        check.on(x)
    check.at(n=3001, length=10).at(n=1, length=3)


@best_isa
@pytest.mark.parametrize("dtype", ["u1", "i8", "f8"])
def test_short_lines_of_other_numbers(isa, dtype):
    def build(g, x):
        return reduce(g, "max", x, [1]), g.apply(ArgReduce("min", 1), x)

    check = TypedCheck(build, (dtype, "n", "length"), isa=isa)
    for length in 1, 3, 6, 12, 19, 32:
        check.at(n=37, length=length)


@best_isa
@pytest.mark.parametrize("columns", [2, 3])
def test_a_few_lines_side_by_side(isa, columns):
    def build(g, x):
        return reduce(g, "sum", x, [1]), g.apply(Softmax(1, log=True), x), g.apply(ArgReduce("max", 1), x)

    for length in "length", 5:
        check = TypedCheck(build, ("f4", "n", length, columns), tolerance=1e-6, isa=isa)
        check.at(n=1, length=1).at(n=37, length=7).at(n=2, length=131)


@pytest.mark.parametrize("dtype", ["?", "i4", "f4"])
def test_many_empty_lines_and_no_short_lines(dtype):
    check = TypedCheck(lambda g, x: reduce(g, "max", x, [1]), (dtype, "n", "length"))
    check.at(n=37, length=0).at(n=0, length=5).at(n=37, length=5)
