"""Products with a side that is shorter than a vector."""

import numpy as np
import pytest
from kernel_checks import Check, best_isa, every_isa, whole
from targets.cpu.sequence.checks import TypedCheck

from tallow.ops.builder import constant
from tallow.ops.compose.arithmetic import add, elementwise, matmul, swap_last
from tallow.ops.compose.einsum import einsum


@best_isa
@pytest.mark.parametrize(
    "dtype, left, right",
    [
        ("f4", ("n", 3), (3, 3)),
        ("f4", (2, "n", 4), (2, 4, 1)),
        ("f4", (4, 4), (2, 4, "n")),
        ("f4", ("n", 2, 1), (1, 4)),
        ("f8", ("n", 2), (2, 2)),
        ("i4", ("n", 3), (3, 2)),
    ],
)
def test_tiny_products(isa, dtype, left, right):
    def build(g, a, b, c):
        return add(g, y := matmul(g, a, b), g.slice(c, 0, 0, y.shape[-1]))

    check = TypedCheck(build, (dtype, *left), (dtype, *right), (dtype, 2000), tolerance=3e-7, isa=isa)
    for n in *range(18), 1999:
        check.at(n=n)
    assert "tiny matmul" in check.algorithms


@every_isa
@pytest.mark.parametrize("rows", [1, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_a_batch_of_matrices_by_a_few_vectors(isa, rows):
    def build(g, a, b, c):
        return elementwise(g, "max", matmul(g, a, swap_last(g, b)), c)

    check = Check(build, ("b", rows, "k"), ("b", "n", "k"), ("b", 1, "n"), isa=isa)
    for b, k, n in (1, 1, 1), (0, 16, 3), (2, 0, 3), (3, 16, 9), (2, 37, 131), (1, 4099, 5):
        check.at(b=b, k=k, n=n)
    for size in range(1, 34):
        check.at(b=2, k=size, n=35 - size)
    assert "matrix by vector" in check.algorithms


@pytest.mark.parametrize("batch", [1, 2])
def test_a_few_fixed_vectors(batch):
    def build(g, x):
        return matmul(g, constant(whole(batch, 3, 37)), swap_last(g, x))

    check = Check(build, (batch, "n", 37)).at(n=11).at(n=1)
    assert "matrix by vector" in check.algorithms


def test_a_batch_of_columns():
    check = Check(matmul, ("b", "m", 33), ("b", 33, 1)).at(b=3, m=17).at(b=1, m=1)
    assert check.algorithms == {"matrix by vector"}
    check = Check(lambda g, x, w: einsum(g, "bld,bl->bd", [x, w]), (3, 19, 37), (3, 19))
    x, w = whole(3, 19, 37), whole(3, 19)
    np.testing.assert_array_equal(check.run(x, w)[0], np.einsum("bld,bl->bd", x, w))
    assert check.algorithms == {"unpacked matmul"}
