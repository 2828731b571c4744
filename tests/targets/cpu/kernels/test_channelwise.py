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
    assert "transposing copy" in check.algorithms


@every_isa
def test_a_maximum_keeps_a_nan_and_ignores_padding(isa):
    pool = Pool((2, 2), (1, 1), (1, 1), (1, 1), "max", (3, 3))
    x = whole(1, 19, 6, 6) - 10
    x[0, 7, 2, 2] = np.nan
    (y,) = Check(lambda g, x: g.apply(pool, x), images(19), isa=isa).run(x)
    assert np.argwhere(np.isnan(y)).tolist() == [[0, 7, 1, 1]]
    assert np.nanmax(y) < 0
