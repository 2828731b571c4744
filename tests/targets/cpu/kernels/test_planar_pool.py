import numpy as np
import pytest
from kernel_checks import Check, conv, every_isa, images, whole

from tallow.ops.compose import activations
from tallow.ops.compose.arithmetic import add
from tallow.ops.windows import Pool

# Rows shorter than a vector, around whole vectors before and after the stride, and more than one band.
SIZES = [(1, 13, 13), (0, 14, 14), (2, 15, 17), (1, 70, 67), (1, 14, 2100)]
SIZES += [(1, 13 + w % 3, w) for w in (14, 16, 31, 32, 33, 47, 64, 113)]
POOLS = [
    Pool((2, 2), (1, 1), (1, 1), (1, 1), "max", (3, 3)),
    Pool((2, 2), (1, 1), (0, 0), (0, 0), "max", (2, 2)),
    Pool((1, 1), (1, 1), (6, 6), (6, 6), "max", (13, 13)),
    Pool((3, 7), (2, 3), (0, 4), (2, 1), "max", (4, 5)),
    Pool((2, 1), (1, 1), (0, 0), (0, 0), "max", (2, 1)),
    Pool((1, 3), (2, 1), (0, 1), (2, 0), "mean", (3, 2)),
    Pool((2, 4), (1, 2), (1, 1), (1, 1), "mean", (1, 3), ((1, 1), (0, 1))),
]


@every_isa
@pytest.mark.parametrize("pool", POOLS, ids=lambda pool: f"{pool.kind}{pool.kernel_size}")
def test_a_planar_pool_takes_one_step(isa, pool):
    check = Check(lambda g, x: g.apply(pool, x), images(3), tolerance=1e-6, isa=isa).on_images(SIZES)
    assert len(check.algorithms) == 1


@every_isa
def test_a_planar_pool_on_tiny_pictures_with_an_epilogue(isa):
    pool = Pool((1, 1), (1, 1), (2, 2), (2, 2), "max", (5, 5))

    def build(g, x, bias):
        return activations.relu(g, add(g, add(g, g.apply(pool, x), x), bias))

    Check(build, images(3), (1, 3, "h", 1), isa=isa).on_images()


@every_isa
@pytest.mark.parametrize("pool", POOLS[:2], ids=["odd", "even"])
def test_nan_wins_from_every_cell_of_a_planar_pool(isa, pool):
    x = np.tile(whole(1, 1, 6, 21), (1, 6 * 21, 1, 1)) - 4
    np.fill_diagonal(x.reshape(6 * 21, -1), np.nan)
    x[..., -2:, :2] = -np.inf
    (y,) = Check(lambda g, x: g.apply(pool, x), images(6 * 21), isa=isa).run(x)
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pool.before, pool.after, strict=True)], constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, pool.kernel_size, (2, 3))
    np.testing.assert_array_equal(y, windows[:, :, ::2, ::2].max((4, 5)))


@every_isa
@pytest.mark.parametrize("outputs, layer", [(3, {"window": (11, 1)}), (6, {"window": (3, 5), "stride": 2})])
def test_a_filter_for_each_colour_stays_planar(isa, outputs, layer):
    check = Check(lambda g, x: conv(g, x, outputs, groups=3, **layer), images(3), isa=isa).on_images()
    assert "planar convolution" in check.algorithms
