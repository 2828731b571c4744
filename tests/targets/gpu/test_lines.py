import numpy as np
import pytest
from kernel_checks import images, whole

import tallow
from tallow.ops.builder import constant
from tallow.ops.compose.norms import instance_norm, layer_norm
from tallow.ops.reductions import ArgReduce, Reduce, Softmax
from targets.gpu.checks import Check

SIZES = [(1, 1), (0, 3), (3, 2), (2, 255), (5, 257), (300, 7), (33, 1030)]


def with_specials(x):
    x = x.copy()
    x[0, 1], x[1, 2], x[2, 0], x[3], x[4] = np.nan, np.inf, -np.inf, -np.inf, -0.0
    return x


@pytest.mark.parametrize(
    "kind, axes, dtype",
    [
        ("sum", (1,), "f4"),
        ("mean", (0,), "f4"),
        ("max", (0, 1), "f4"),
        ("min", (1,), "i8"),
        ("prod", (0,), "i4"),
        ("max", (1,), "?"),
    ],
)
def test_reductions(kind, axes, dtype):
    check = Check(
        lambda g, x: g.apply(Reduce(kind, axes), x), ("m", "n"), dtypes=[dtype], rtol=1e-6 * (kind == "mean")
    )
    for m, n in [*SIZES, (3, 0)]:
        check.at(m=m, n=n)
    if dtype == "f4":
        check.on(with_specials(whole(6, 5)))


def test_long_lines_are_cut_to_keep_the_gpu_busy(pretend):
    pretend(cores=64)
    check = Check(lambda g, x: g.apply(Reduce("mean", (0, 2)), x), ("m", 3, "n"), rtol=1e-6)
    assert check.at(m=2, n=9).algorithms == {"reduce mean"}
    assert check.at(m=7, n=20011).algorithms == {"reduce mean", "reduce mean in parts", "combine parts"}


@pytest.mark.parametrize(
    "kind, axis, last, dtype",
    [("max", 1, False, "f4"), ("min", 0, True, "f4"), ("min", 1, False, "i4"), ("max", 1, True, "u4")],
)
def test_positions_of_extremes(kind, axis, last, dtype):
    check = Check(lambda g, x: g.apply(ArgReduce(kind, axis, last), x), ("m", "n"), dtypes=[dtype])
    for m, n in SIZES[2:]:
        check.on(whole(m, n).astype("i4").astype(dtype))
    if dtype == "f4":
        check.on(with_specials(whole(6, 5)))


@pytest.mark.parametrize("axis, log", [(1, False), (0, True)])
def test_softmax(axis, log):
    check = Check(lambda g, x: g.apply(Softmax(axis, log), x), ("m", "n"), rtol=1e-5, atol=1e-6)
    for m, n in SIZES:
        check.at(m=m, n=n)
    check.on(whole(4, 9) * 1000).on(with_specials(whole(6, 5)))


@pytest.mark.parametrize("centered", [True, False])
def test_layer_norm_of_values_far_from_zero(centered):
    def build(g, x, bias):
        return layer_norm(g, x, [1], constant(np.float32([[2]])), bias, 1e-5, centered=centered)

    check = Check(build, ("m", "n"), (1, "n"), atol=2e-4)
    for m, n in SIZES:
        check.on(whole(m, n) + 500, whole(1, n))


def test_instance_norm_of_small_and_large_images(pretend):
    pretend(cores=64)
    scale, bias = constant(whole(3)), constant(whole(3, seed=1))
    check = Check(lambda g, x: instance_norm(g, x, scale, bias, 1e-5), images(3), atol=1e-5).on_images()
    assert check.algorithms == {"normalize"}
    assert "combine parts" in check.at(n=1, h=257, w=263).algorithms


def test_a_loop_that_the_driver_would_cut_short_is_refused(pretend):
    pretend(loop_iterations=50)
    check = Check(lambda g, x: g.apply(Softmax(1), x), ("m", "n"), atol=1e-6).at(m=2, n=9)
    with pytest.raises(tallow.DeviceError, match="more than this driver's 50"):
        check.at(m=1, n=5000)
