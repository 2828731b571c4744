"""Fusing pointwise ops into a kernel does not change what they compute."""

import ml_dtypes
import numpy as np
import pytest
from kernel_checks import Check, every_isa, whole

from tallow.ir.types import FLOAT32
from tallow.ops.builder import constant
from tallow.ops.compose.arithmetic import elementwise, matmul
from tallow.ops.reductions import Softmax


def through(g, x, dtype):
    return g.cast(g.cast(x, np.dtype(dtype)), FLOAT32)


@every_isa
@pytest.mark.parametrize(
    "dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4, np.float16]
)
def test_a_product_that_is_rounded_to_a_narrow_dtype(isa, dtype):
    def build(g, x):
        return through(g, matmul(g, x, constant(whole(8, 20) * np.float32(1.125))), dtype)

    assert "packed matmul" in Check(build, ("m", 8), isa=isa, on_host=["Pointwise"]).at(m=5).algorithms


def test_attention_whose_scores_are_rounded_to_float8():
    def build(g, q, k, v):
        return matmul(g, g.apply(Softmax(1), through(g, matmul(g, q, k), ml_dtypes.float8_e4m3fn)), v)

    Check(build, (5, 8), (8, 7), (7, 3), tolerance=1e-6, on_host=["Pointwise"]).at()


@every_isa
def test_each_product_is_rounded_before_it_is_added(isa):
    def build(g, x, y):
        return elementwise(g, "sub", elementwise(g, "mul", x, x), elementwise(g, "mul", y, y))

    x = np.random.default_rng(0).standard_normal(100, np.float32)
    (difference,) = Check(build, ("n",), ("n",), isa=isa).run(x, x)
    assert not difference.any()
