import ml_dtypes
import numpy as np
import pytest
from kernel_checks import IMAGES, Check, conv, images, whole

from tallow.ops.builder import constant
from tallow.ops.linear import MatMul
from tallow.targets.cpu.isa import chosen_isa
from tallow.targets.cpu.kernels import bfloat

needs_bfloat = pytest.mark.skipif(not bfloat.is_available(chosen_isa()), reason="this CPU has no bfloat16")


def rounded(array):
    return array.astype(ml_dtypes.bfloat16).astype(np.float64)


@needs_bfloat
@pytest.mark.parametrize("depth, columns", [(1, 5), (31, 33), (32, 64), (1201, 67)])
def test_matmul(depth, columns):
    def build(g, x):
        return g.apply(MatMul(), x, constant(whole(depth, columns)))

    check = Check(build, ("m", depth), precision="bf16")
    for rows in (*range(14), 301):
        check.at(m=rows)
    assert check.algorithms == {"packed matmul, bfloat16"}


@needs_bfloat
@pytest.mark.parametrize(
    "layer", [{"stride": 2}, {"window": (1, 1)}, {"window": (1, 1), "groups": 3}], ids=str
)
def test_convolution(layer):
    check = Check(
        lambda g, x: conv(g, x, 57, **layer), images(111 if "groups" in layer else 39), precision="bf16"
    ).on_images(IMAGES[:8])
    assert any(algorithm.endswith(", bfloat16") for algorithm in check.algorithms)


@needs_bfloat
def test_both_sides_round_to_nearest_even():
    x, weight = np.random.default_rng(0).standard_normal((2, 37, 37), np.float32)
    x[0, 0], weight[0, 0], weight[5, 9] = 1 + 2**-8, 1 + 3 * 2**-8, np.nan
    (y,) = Check(lambda g, x: g.apply(MatMul(), x, constant(weight)), x.shape, precision="bf16").run(x)
    np.testing.assert_allclose(y, rounded(x) @ rounded(weight), atol=1e-5)


def test_without_the_instructions_it_stays_float32():
    check = Check(
        lambda g, x: g.apply(MatMul(), x, constant(whole(7, 9))), (5, 7), precision="bf16", isa="generic"
    )
    assert check.at().algorithms == {"packed matmul"}
