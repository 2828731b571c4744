"""Integer convolution, pooling and tables, which must give their references' very bytes."""

import numpy as np
import pytest

from tallow.ir.types import FLOAT32
from tallow.ops.builder import constant
from tallow.ops.compose.quantized import integer_conv
from tallow.ops.quantized import IntegerConv, IntegerMean, IntegerPool, LookUp, to_byte
from tallow.ops.windows import Pool
from targets.cpu.sequence.checks import TypedCheck, noise

IMAGES = [(1, 1, 1), (0, 5, 5), (2, 3, 29), (1, 17, 8), *((1, 2 + w % 3, w) for w in range(2, 8))]
TABLE = constant(noise(256, dtype="u1"))


def layer(g, x, outputs, kernel_size=(3, 3), stride=1, dilation=1, groups=1, bits=8, zeros=False):
    weight = noise(outputs, x.shape[1] // groups, *kernel_size, dtype="i1") >> 8 - bits
    rank, half = len(kernel_size), tuple((size - 1) * dilation // 2 + size % 2 - 1 for size in kernel_size)
    before = tuple((size - 1) * dilation - after for size, after in zip(kernel_size, half, strict=True))
    op = IntegerConv((stride,) * rank, (dilation,) * rank, before, tuple(max(n, 0) for n in half), groups)
    weight_zero = constant(noise(outputs, dtype="i1")) if zeros else None
    return integer_conv(g, op, x, constant(weight), constant(77, "u1"), weight_zero)


def rounded(g, sums, zero=np.uint8(99), factor=2**-9):  # noqa: B008
    factors = constant(factor * (1 + noise(1, sums.shape[1], *[1] * (sums.rank - 2)) / 4), FLOAT32)
    return g.pointwise(lambda y, s, z: to_byte(y.cast(FLOAT32) * s, z), sums, factors, constant(zero))


def on_images(build, channels, isa, *more):
    """The result is channels last, as inside a network."""
    check = TypedCheck(
        lambda g, *inputs: g.transpose(build(g, *inputs), (0, 2, 3, 1)),
        *(("u1", "n", each, "h", "w") for each in (channels, *more)),
        isa=isa,
    )
    for n, h, w in IMAGES:
        check.at(n=n, h=h, w=w)
    return {name.split(" (")[0] for name in check.algorithms}


@pytest.mark.parametrize(
    "channels, outputs, options, algorithm",
    [
        (20, 64, {"kernel_size": (1, 1), "bits": 7}, "1x1 matmul"),
        (7, 43, {"kernel_size": (1, 1), "zeros": True}, "1x1 matmul"),
        (24, 24, {"stride": 2, "bits": 7}, "implicit GEMM"),
        (17, 5, {"kernel_size": (2, 3), "dilation": 2, "zeros": True}, "implicit GEMM"),
        (18, 36, {"groups": 2, "zeros": True}, "implicit GEMM"),
        (24, 24, {"groups": 12}, "implicit GEMM"),
        (3, 32, {"kernel_size": (7, 7), "stride": 2}, "matmul of patches"),
        (5, 9, {"kernel_size": (17, 3), "zeros": True}, "matmul of patches"),
        (43, 43, {"groups": 43, "bits": 7}, "depthwise"),
        (16, 16, {"groups": 16, "kernel_size": (5, 5), "stride": 2}, "depthwise"),
        (3, 3, {"groups": 3, "kernel_size": (6, 2), "dilation": 2, "zeros": True}, "depthwise"),
    ],
)
def test_convolution(isa, channels, outputs, options, algorithm):
    algorithms = on_images(lambda g, x: rounded(g, layer(g, x, outputs, **options)), channels, isa)
    assert f"integer {algorithm}" in algorithms
    assert "pointwise" not in algorithms


@pytest.mark.parametrize("groups", [1, 20])
@pytest.mark.parametrize("weight", [-128, -64, 64, 127])
def test_no_sum_saturates(isa, weight, groups):
    def build(g, x):
        weights = constant(np.full((20, 20 // groups, 3, 3), weight, "i1"))
        return integer_conv(g, IntegerConv((1, 1), (1, 1), (0, 0), (0, 0), groups), x, weights, None, None)

    (sums,) = TypedCheck(build, ("u1", 1, 20, 5, 9), isa=isa).run(np.full((1, 20, 5, 9), 255, "u1"))
    assert (sums == 255 * weight * 9 * 20 // groups).all()


@pytest.mark.parametrize(
    "shape, groups", [((4, 11), 1), ((18, 11), 18), ((6, 3, 4, 9), 1), ((17, 3, 4, 9), 17)]
)
def test_signals_and_volumes(shape, groups):
    def build(g, x):
        return layer(g, x, shape[0], (3,) * (len(shape) - 1), groups=groups)

    TypedCheck(build, ("u1", "n", *shape)).at(n=2)


@pytest.mark.parametrize("channels, kernel_size", [(3, (3, 3)), (18, (3, 2)), (6, (1, 1))])
def test_weights_and_zero_points_may_be_fed(channels, kernel_size):
    def build(g, *inputs):
        return integer_conv(g, IntegerConv((1, 1), (1, 1), (1, 0), (0, 0)), *inputs)

    types = ("i1", 2, channels, 5, 6), ("u1", 7, channels, *kernel_size), ("i1",), ("u1", 7)
    TypedCheck(build, *types).at()


@pytest.mark.parametrize("groups", [1, 40])
def test_a_residual_and_a_table_join_the_epilogue(isa, groups):
    def build(g, x, residual):
        y = rounded(g, layer(g, x, 40, groups=groups))
        y = g.pointwise(
            lambda y, r, zero: to_byte(y.cast(FLOAT32) * 0.5 + r.cast(FLOAT32) * 0.75 - 90, zero),
            *(y, residual, constant(3, "u1")),
        )
        return g.apply(LookUp(), y, TABLE)

    assert not {"pointwise", "look up bytes"} & on_images(build, 40, isa, 40)


@pytest.mark.parametrize("zero", [np.uint8(200), np.int8(-7)])
def test_rounding_saturates_and_takes_ties_to_even(isa, zero):
    factors = np.array([0.5, 1e30, -1e30, np.inf, np.nan, -0.5, 300, 1e-9], "f4")

    def build(g, x):
        weights = constant(np.ones((8, 1, 1), "i1"))
        sums = integer_conv(g, IntegerConv((1,), (1,), (0,), (0,)), x, weights, constant(128, "u1"), None)
        operands = sums, constant(factors[:, None]), constant(zero)
        return g.pointwise(lambda y, s, z: to_byte(y.cast(FLOAT32) * s, z), *operands)

    TypedCheck(build, ("u1", 1, 1, 256), isa=isa).on(np.arange(256, dtype="u1")[None, None])


@pytest.mark.parametrize("channels", [3, 21, 70])
def test_pooling(isa, channels):
    def build(g, x):
        geometry = (2, 1), (1, 1), (1, 1), (1, 1)
        peaks = g.apply(Pool(*geometry, "max", (3, 3)), x)
        return rounded(
            g, g.apply(IntegerPool(*geometry, "sum", (3, 3)), peaks, constant(230, "u1")), factor=0.2
        )

    assert {"integer max pooling", "integer sum pooling"} <= on_images(build, channels, isa)


def test_a_maximum_of_signed_bytes_in_channels_of_any_number():
    pool = Pool((1,), (1,), (1,), (1,), "max", (2,))
    check = TypedCheck(lambda g, x: g.apply(pool, x), ("i1", 2, "c", 9))
    check.at(c=1).at(c=67).at(c=128)


@pytest.mark.parametrize("channels", [5, 32])
@pytest.mark.parametrize("axes", [(1, 2), (3,)])
def test_means(isa, channels, axes):
    check = TypedCheck(lambda g, x: g.apply(IntegerMean(axes), x), ("u1", 2, "h", 7, channels), isa=isa)
    check.at(h=1).at(h=23)


def test_tables(isa):
    check = TypedCheck(
        lambda g, x: g.apply(LookUp(), g.slice(x, 1, 1, x.shape[1] - 1), TABLE), ("u1", 3, "n"), isa=isa
    )
    for length in (1, 2, 16, 17, 64, 66, 1001, 4100, 9000):
        check.at(n=length)
