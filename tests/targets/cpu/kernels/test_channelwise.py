import numpy as np
import pytest
from kernel_checks import IMAGES, Check, conv, every_isa, images, whole

from tallow.ops.compose import activations
from tallow.ops.compose.arithmetic import add
from tallow.ops.windows import Pool

LARGER = [(n, h + 4, w + 4) for n, h, w in IMAGES]


@every_isa
@pytest.mark.parametrize(
    "channels, layer",
    [
        (32, {}),
        (19, {"stride": 2}),
        (3, {"window": (7, 7)}),
        (35, {"window": (2, 5), "dilation": 2, "stride": (3, 1), "pad": ((2, 8), (1, 3))}),
        (17, {"window": (2, 37), "pad": ((1, 18), (0, 18))}),
    ],
    ids=str,
)
def test_depthwise(isa, channels, layer):
    def build(g, x):
        return activations.clip(g, conv(g, x, channels, groups=channels, **layer), 0, 6)

    assert "depthwise" in Check(build, images(channels), isa=isa).on_images().algorithms


@every_isa
def test_depthwise_on_a_volume(isa):
    layer = {"stride": (2, 1, 2), "dilation": (2, 1, 1), "pad": ((3, 1, 0), (2, 0, 2))}

    def build(g, x):
        y = conv(g, x, 19, (3, 2, 3), groups=19, **layer)
        return add(g, y, g.slice(conv(g, x, 19, (3, 2, 3), groups=19, bias=False, **layer), 1, 0, 1))

    check = Check(build, ("n", 19, "d", "h", "w"), isa=isa)
    for index, (n, h, w) in enumerate(IMAGES):
        check.at(n=n, d=index % 6, h=h, w=w)
    assert "depthwise" in check.algorithms


@every_isa
def test_depthwise_on_a_signal_with_a_costly_epilogue(isa):
    def build(g, x):
        return activations.silu(g, conv(g, x, 19, (5,), groups=19))

    check = Check(build, ("n", 19, "w"), tolerance=1e-6, isa=isa)
    for n, _, w in IMAGES:
        check.at(n=n, w=w)


@every_isa
@pytest.mark.parametrize(
    "pool",
    [
        Pool((2, 2), (1, 1), (1, 1), (1, 1), "max", (3, 3)),
        Pool((1, 3), (2, 1), (0, 1), (2, 0), "mean", (3, 2)),
        Pool((2, 2), (1, 1), (1, 1), (1, 1), "mean", (3, 3), ((1, 1), (0, 1))),
        Pool((1, 1), (1, 1), (0, 20), (0, 20), "max", (2, 41)),
    ],
    ids=lambda pool: f"{pool.kind}{pool.kernel_size}",
)
def test_pooling(isa, pool):
    check = Check(lambda g, x: g.apply(pool, x), images(19), tolerance=1e-6, isa=isa).on_images(LARGER)
    assert check.algorithms & {"max pooling", "sum pooling"}
    assert "transposing copy" not in check.algorithms
    Check(lambda g, x: g.apply(pool, outside(g, x)), ("n", "h", "w", 19), tolerance=1e-6, isa=isa).on_images(
        LARGER
    )


@every_isa
def test_several_outputs_for_each_channel(isa):
    Check(lambda g, x: conv(g, outside(g, x), 33, groups=11), ("n", "h", "w", 11), isa=isa).on_images(
        IMAGES[:6]
    )


def outside(g, x):
    """An image whose channels are last in memory."""
    return g.transpose(x, (0, x.rank - 1, *range(1, x.rank - 1)))


@pytest.mark.parametrize("kind", ["max", "mean"])
@pytest.mark.parametrize(
    "size, stride, dilation", [(8, 1, 1), (37, 3, 2), (100, 1, 1), (120, 45, 1), (64, 64, 1)]
)
def test_a_wide_pool_takes_few_passes(kind, size, stride, dilation):
    pool = Pool((stride,), (dilation,), (3,), (0,), kind, (size,))
    for build, shape in (lambda g, x: x, (2, 3, "w")), (outside, (2, "w", 19)):
        check = Check(lambda g, x, build=build: g.apply(pool, build(g, x)), shape, tolerance=1e-6)
        for extra in 0, 1, 16 * stride, 1009:
            check.at(w=(size - 1) * dilation - 2 + extra)


@every_isa
@pytest.mark.parametrize("group, channels, size", [(2, 6, 3), (4, 36, 1), (8, 40, 3)])
def test_small_groups_keep_a_nan_to_themselves(isa, group, channels, size):
    def build(g, x):
        return conv(g, outside(g, x), channels, (size, size), groups=channels // group)

    check = Check(build, ("n", "h", "w", channels), isa=isa, winograd=False).on_images(IMAGES[:9])
    x = whole(1, 3, 3, channels)
    x[..., group] = np.nan
    assert np.isnan(check.run(x)[0]).any((0, 2, 3)).nonzero()[0].tolist() == list(range(group, 2 * group))


@every_isa
@pytest.mark.parametrize(
    "channels, outputs, groups, window, stride", [(12, 15, 3, (1, 1), 1), (2, 4, 2, (3, 2), 2)]
)
def test_planar_convolution(isa, channels, outputs, groups, window, stride):
    check = Check(lambda g, x: conv(g, x, outputs, window, stride, groups=groups), images(channels), isa=isa)
    check.on_images([(1, 3, 2), (0, 4, 4), (2, 5, 37), (1, 9, 131)])
    assert "planar convolution" in check.algorithms or isa in ("neon", "generic")


@every_isa
@pytest.mark.parametrize("window", [(2, 3, 2), (4, 3, 3)], ids=["at once", "axis by axis"])
def test_pooling_a_volume(isa, window):
    pool = Pool((2, 1, 2), (1, 1, 1), (1, 0, 0), (0, 1, 1), "mean", window)
    Check(lambda g, x: g.apply(pool, x), ("n", 5, 4, "h", "w"), tolerance=1e-6, isa=isa).on_images(LARGER)


@every_isa
@pytest.mark.parametrize("kind", ["max", "mean"])
def test_pooling_one_channel_runs_vectors_along_the_pixels(isa, kind):
    pool = Pool((1, 2), (2, 1), (2, 2), (1, 0), kind, (3, 5))
    check = Check(lambda g, x: g.apply(pool, x), images(1), tolerance=1e-6, isa=isa).on_images(LARGER)
    assert "transposing copy" not in check.algorithms


@every_isa
def test_a_maximum_keeps_a_nan_and_ignores_padding(isa):
    pool = Pool((2, 2), (1, 1), (1, 1), (1, 1), "max", (3, 3))
    x = whole(1, 19, 6, 6) - 10
    x[0, 7, 2, 2] = np.nan
    (y,) = Check(lambda g, x: g.apply(pool, x), images(19), isa=isa).run(x)
    assert np.argwhere(np.isnan(y)).tolist() == [[0, 7, 1, 1]]
    assert np.nanmax(y) < 0
