"""float16 storage."""

import numpy as np
import pytest
from kernel_checks import conv, whole

from tallow import DeviceError
from tallow.ops.builder import constant
from tallow.ops.compose.activations import relu
from tallow.ops.linear import MatMul
from targets.gpu.checks import Check


@pytest.fixture(autouse=True)
def needs_halves(gpu):
    if not gpu.profile.limits.has_halves:
        pytest.skip("this adapter has no shader-f16")


@pytest.mark.parametrize("has_halves", [True, False])
def test_every_float16_comes_back_as_it_went(pretend, has_halves):
    pretend(has_halves=has_halves)
    every = np.arange(65535, dtype="u2").view("f2")
    Check(lambda g, x: [g.pointwise(lambda x: -x, x), g.cast(x, np.dtype("f4"))], ("n",), dtypes=["f2"]).on(
        every
    )


def test_weights_and_activations_take_half_the_memory(gpu):
    def build(g, x):
        for seed in (1, 2):
            x = g.apply(MatMul(), x, constant(whole(256, 256, seed=seed) / 32))
        return x

    used = {}
    for precision in ("f32", "f16"):
        gpu.release_idle()
        before, check = gpu.memory().active, Check(build, (64, 256), atol=0.05, precision=precision).at()
        used[precision] = gpu.memory().active - before
        del check
    assert used["f16"] < 0.55 * used["f32"]


def test_sums_are_float32_and_what_lies_between_layers_is_float16():
    weights = [constant(np.ones((4099, 17), "f4")), constant(np.eye(17, dtype="f4"))]
    check = Check(
        lambda g, x: g.apply(MatMul(), relu(g, g.apply(MatMul(), x, weights[0])), weights[1]),
        (3, 4099),
        precision="f16",
    )
    assert (check.runner.run(np.ones((3, 4099), "f4"))[0] == 4100).all()  # A float16 sum would stop at 2048.


def test_convolutions_on_odd_images():
    check = Check(
        lambda g, x: conv(g, conv(g, x, 5), 3), ("n", 3, "h", "w"), rtol=2e-3, atol=2, precision="f16"
    )
    check.on_images()


def test_short_sums_keep_their_digits():
    def build(g, x):
        return g.apply(
            MatMul(),
            relu(g, g.apply(MatMul(), x, constant(np.float32([[4097, 1]])))),
            constant(np.eye(2, dtype="f4")),
        )

    Check(build, (3, 1), precision="f16").at()


def test_weights_out_of_range_are_refused():
    check = Check(
        lambda g, x: g.apply(MatMul(), x, constant(np.full((16, 4), 7e4, "f4"))), (1, 16), precision="f16"
    )
    with pytest.raises(DeviceError, match="beyond float16"):
        check.at()
